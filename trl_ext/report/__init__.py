"""What the page shows, as plain data.

One HTML page about runs, which holds all that it needs.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
from plotly.offline import get_plotlyjs

from trl_ext import diagnosis
from trl_ext.diagnosis.case import reward_names
from trl_ext.runs import comparison, statistics
from trl_ext.runs.comparison import write_conclusion
from trl_ext.runs.folder import Arm, RunFolder, move_baseline_first, to_json_safe
from trl_ext.utils.redaction import redact_secrets

_MAX_POINTS = 300
_OVERVIEW_TITLES = {
    "held_out/pass@1": "Held-out pass@1",
    "reward": "Reward of the policy's own rollouts",
    "entropy": "Entropy",
    "entropy/trained": "Entropy of the tokens trained on",
    "frac_reward_zero_std": "Share of sampled groups with zero variance",
    "flat_trained": "Share of trained groups with zero variance",
    "live_rows": "Rollouts with an advantage",
    "completions/mean_length": "Tokens in a completion",
    "completions/clipped_ratio": "Share of completions that were cut off",
}


def page_data(arms: Sequence[Arm], by: str | None = None) -> dict[str, Any]:
    names = list(dict.fromkeys(name for arm in arms for run in arm.runs for name in run.series))
    plugins = dict.fromkeys(plugin for arm in arms for plugin in arm.runs[0].metadata["plugins"])
    compared = _comparison_data(arms, by)
    measure = compared.get("measure", comparison.PASS_AT_1)
    titles = {statistics.HELD_OUT_PREFIX + measure: f"Held-out {comparison.measure_label(measure)}"} | _OVERVIEW_TITLES
    titles |= {f"rewards/{name}/mean": f"Mean of the reward {name}" for name in reward_names(dict.fromkeys(names))}
    sections = {"Overview": [name for name in titles if name in names]}
    sections |= {
        title: [name for name in names if name.startswith(f"{prefix}/")]
        for title, prefix in [("Held out", "held_out"), *zip(plugins, plugins, strict=True)]
    }
    shown = {name for listed in sections.values() for name in listed}
    return {
        "findings": [redact_secrets(entry) for arm in arms for entry in _arm_findings(arm)],
        "comparison": compared,
        "sections": [[title, listed] for title, listed in sections.items() if listed],
        "titles": titles,
        "arms": [
            {
                "name": arm.name,
                "curves": {name: curve for name in sorted(shown) if (curve := _curve_data(arm, name))},
                "runs": [_run_data(run, with_groups=i == 0 or len(arms) <= 4) for i, run in enumerate(arm.runs)],
            }
            for arm in arms
        ],
    }


def _arm_findings(arm: Arm) -> list[dict[str, Any]]:
    """Each that any of the arm's runs has, in the words of a run in which it is gravest."""
    alike: dict[tuple[str, str | None, int], list[tuple[RunFolder, dict[str, Any]]]] = {}
    for run in arm.runs:
        seen: Counter[tuple[str, str | None]] = Counter()
        for entry in diagnosis.diagnose(diagnosis.case_from_folder(run), run.path):
            key = entry["name"], entry["plugin"]
            seen[key] += 1  # two rewards may both be constant
            alike.setdefault((*key, seen[key]), []).append((run, entry))
    findings = []
    for found in alike.values():
        run, entry = max(found, key=lambda pair: pair[1]["grave"])
        where = f"{arm.name}, seed {run.seed}" + f"; in {len(found)} of {len(arm.runs)} seeds" * (len(arm.runs) > 1)
        shown = {key: entry[key] for key in ("name", "grave", "evidence")}
        findings.append(shown | {"where": where, "lines": diagnosis.advice_lines(entry)})
    return findings


def _comparison_data(arms: Sequence[Arm], by: str | None) -> dict[str, Any]:
    """A run that stopped early would drag its arm's budget down, so it is left out, as is one with nothing to show."""
    left_out = [
        run for arm in arms for run in arm.runs if not run.metadata["finished"] or not comparison.is_evaluated(run)
    ]
    kept = [Arm(arm.name, runs) for arm in arms if (runs := [run for run in arm.runs if run not in left_out])]
    if not kept:
        return {
            "conclusion": [],
            "note": "No comparison: no run has finished with two held-out evaluations (eval_every).",
        }
    kept = move_baseline_first(kept)
    measure = comparison.choose_measure(kept, by)
    if obstacle := comparison.why_incomparable(kept, measure):
        return {"conclusion": [], "note": f"No comparison: {obstacle}"}
    compared = comparison.compare_arms(kept, measure=measure)
    conclusion = write_conclusion(kept, compared)
    if left_out:
        names = "; ".join(f"{arm.name}, seed {run.seed}" for arm in arms for run in arm.runs if run in left_out)
        conclusion.append(f"Left out, as unfinished or without two held-out evaluations: {names}.")
    headers, rows = comparison.comparison_table(compared)
    note = comparison.comparison_legend(measure)
    return {"conclusion": conclusion, "headers": headers, "rows": rows, "note": note, "measure": measure}


def _curve_data(arm: Arm, name: str) -> dict[str, list[float | None]] | None:
    """The mean, lowest and highest over the seeds that have each step. A long run is averaged over windows."""
    runs = [run for run in arm.runs if name in run.series]
    if not runs:
        return None
    steps = np.array(sorted({step for run in runs for step in run.series[name]}))
    values = np.array([[run.series[name].get(step, np.nan) for step in steps.tolist()] for run in runs])
    columns = {"mean": np.nanmean(values, 0), "low": np.nanmin(values, 0), "high": np.nanmax(values, 0)}
    for budget in comparison.BUDGETS:
        spent = np.array([[run.series[budget].get(step, np.nan) for step in steps.tolist()] for run in runs])
        columns[budget] = np.nanmean(spent, 0)
    if name.startswith(statistics.HELD_OUT_PREFIX) and (
        known := comparison.prompt_intervals(runs, name[len(statistics.HELD_OUT_PREFIX) :])
    ):
        bounds = np.array([known.get(step, (np.nan, np.nan)) for step in steps.tolist()])
        columns["prompts_low"], columns["prompts_high"] = bounds.T
    windows = min(len(steps), _MAX_POINTS)
    return {
        key: to_json_safe([float(f"{w.mean():.5g}") for w in np.array_split(c, windows)]) for key, c in columns.items()
    }


def _run_data(run: RunFolder, with_groups: bool) -> dict[str, Any]:
    about = {key: run.metadata[key] for key in ("seed", "finished", "recipe", "versions")}
    return {**redact_secrets(about), "groups": run.groups if with_groups else []}


def render_page(arms: Sequence[Arm], by: str | None = None) -> str:
    """Text from users and models reaches the page only as JSON, which its script shows with `textContent`."""
    files = resources.files(__name__)
    parts = {name: (files / f"page.{name}").read_text(encoding="utf-8") for name in ("html", "css", "js")}
    parts["plotly"] = get_plotlyjs()
    parts["data"] = json.dumps(to_json_safe(page_data(arms, by)), separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(r"/\* (css|js|plotly|data) \*/", lambda slot: parts[slot[1]], parts["html"])
