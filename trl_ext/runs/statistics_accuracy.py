"""From verdicts on held-out samples to pass@k, overall and by column."""

from collections.abc import Mapping, Sequence
from typing import Any

from trl_ext.runs import statistics as mean_rewards
from trl_ext.runs import statistics_breakdown as breakdown
from trl_ext.runs.statistics_intervals import pass_at_k, proportion_interval

HELD_OUT_PREFIX = "held_out/"
Correctness = Sequence[bool | None]


def default_eval_samples(is_greedy: bool) -> int:
    return 1 if is_greedy else 8


def default_eval_ks(samples: int) -> list[int]:
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def summarise_accuracy(
    verdicts: Sequence[Correctness], ks: Sequence[int], columns: breakdown.Columns
) -> dict[str, Any]:
    """`verdicts` holds each prompt's samples, and each of `columns` one value for each prompt.

    A prompt whose verdicts are None has no reference answer, and is left out.
    """
    scored = [i for i, row in enumerate(verdicts) if None not in row]
    counts = {"samples": len(verdicts[0]), "unscorable": len(verdicts) - len(scored)}
    return counts | breakdown._break_down(
        scored, columns, lambda prompts: _estimate_pass_at_ks([verdicts[i] for i in prompts], ks)
    )


def evaluation_metrics(summary: Mapping[str, Any]) -> dict[str, float]:
    """An evaluation's means, its rewards' too, under the names that they are logged by. Columns give pass@1 only."""
    means = {name: value["mean"] for name, value in summary["overall"].items() if name != "prompts"}
    means |= {name: reward["overall"]["mean"] for name, reward in mean_rewards.scored_rewards(summary).items()}
    for column, parts in summary["by"].items():
        means |= {f"{column}={value}": scores["pass@1"]["mean"] for value, scores in parts.items()}
    return {HELD_OUT_PREFIX + name: mean for name, mean in means.items()}


def accuracy_table(summary: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    parts = breakdown._label_subsets(summary)
    names = [name for name in summary["overall"] if name != "prompts"]
    rows = [[part, str(s["prompts"]), *(_format_accuracy(s[name]) for name in names)] for part, s in parts.items()]
    return ["held out", "prompts", *names], rows


def _format_accuracy(estimate: Mapping[str, float]) -> str:
    return "{mean:.3f} [{low:.3f}, {high:.3f}]".format_map(estimate)


def _estimate_pass_at_ks(verdicts: Sequence[Correctness], ks: Sequence[int]) -> dict[str, Any]:
    result: dict[str, Any] = {"prompts": len(verdicts)}
    for k in sorted({1, *ks}) if verdicts else ():
        scores = [pass_at_k(len(row), row.count(True), k) for row in verdicts]
        result[f"pass@{k}"] = proportion_interval(scores, len(verdicts[0]) // k)._asdict()
    return result
