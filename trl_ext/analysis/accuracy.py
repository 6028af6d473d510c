"""From verdicts on held-out samples to pass@k, overall and by column."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from trl_ext.analysis.intervals import pass_at_k, proportion

Verdicts = Sequence[bool | None]


def default_ks(samples: int) -> list[int]:
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def summarise(verdicts: Sequence[Verdicts], ks: Sequence[int], columns: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """`verdicts` holds each prompt's samples, and each of `columns` one value for each prompt.

    A prompt none of whose samples could be scored is left out. Among scored samples an unscorable one is a miss, or a
    policy could raise its accuracy by giving answers that cannot be read.
    """
    scored = [i for i, row in enumerate(verdicts) if any(verdict is not None for verdict in row)]
    by = {}
    for column, values in columns.items():
        parts = defaultdict(list)
        for i in scored:
            parts[str(values[i])].append(verdicts[i])
        by[column] = {value: _scores(parts[value], ks) for value in sorted(parts, key=_natural)}
    return {
        "samples": len(verdicts[0]),
        "unscorable": len(verdicts) - len(scored),
        "overall": _scores([verdicts[i] for i in scored], ks),
        "by": by,
    }


def metrics(summary: Mapping[str, Any]) -> dict[str, float]:
    """The means, under the names that they are logged by. Columns give pass@1 only."""
    overall = {f"held_out/{name}": value["mean"] for name, value in summary["overall"].items() if name != "prompts"}
    return overall | {
        f"held_out/{column}={value}": scores["pass@1"]["mean"]
        for column, parts in summary["by"].items()
        for value, scores in parts.items()
    }


def table(summary: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    parts = {"all": summary["overall"]}
    parts |= {f"{column} = {value}": s for column, values in summary["by"].items() for value, s in values.items()}
    names = [name for name in summary["overall"] if name != "prompts"]
    rows = [[part, str(s["prompts"]), *(describe(s[name]) for name in names)] for part, s in parts.items()]
    return ["held out", "prompts", *names], rows


def describe(estimate: Mapping[str, float]) -> str:
    return "{mean:.3f} [{low:.3f}, {high:.3f}]".format_map(estimate)


def _scores(verdicts: Sequence[Verdicts], ks: Sequence[int]) -> dict[str, Any]:
    result: dict[str, Any] = {"prompts": len(verdicts)}
    for k in sorted({1, *ks}) if verdicts else ():
        scores = [pass_at_k(len(row), row.count(True), k) for row in verdicts]
        result[f"pass@{k}"] = proportion(scores, len(verdicts[0]) // k)._asdict()
    return result


def _natural(text: str) -> list[tuple[int, str]]:
    """So that "level 2" comes before "level 10"."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", text)]
