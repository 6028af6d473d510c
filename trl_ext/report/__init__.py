"""Build the HTML report: one self-contained page with the runs' comparison, findings, curves and sample groups.

`page_data` collects what the page shows as JSON, and `page.js` draws it in the browser.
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
from trl_ext.report.stock_runs import StockRun
from trl_ext.runs import comparison
from trl_ext.runs.folder import Arm, RunFolder, move_baseline_first, to_json_safe
from trl_ext.runs.statistics import HELD_OUT_PREFIX
from trl_ext.utils.redaction import redact_secrets

_MAX_POINTS = 300
"""The most points in one curve."""
_OVERVIEW_TITLES = {
    "held_out/pass@1": "Held-out pass@1",
    "reward": "Reward of the policy's own rollouts",
    "eval_reward": "Reward on TRL's eval_dataset",
    "entropy": "Entropy",
    "entropy/trained": "Entropy of the tokens trained on",
    "frac_reward_zero_std": "Fraction of sampled groups with zero variance",
    "flat_trained": "Fraction of trained groups with zero variance",
    "live_rows": "Rollouts with a non-zero advantage",
    "completions/mean_length": "Mean completion length in tokens",
    "completions/clipped_ratio": "Fraction of completions that were cut off",
}
"""The metrics in the overview, and the titles of their charts."""


def render_page(arms: Sequence[Arm], by: str | None = None) -> str:
    """Return the HTML of the report. `by` is the measure to compare by, or None for the default.

    Text from users and models enters the page only as JSON. The script shows it as plain text, and never as markup.
    """
    files = resources.files(__name__)
    parts = {name: (files / f"page.{name}").read_text(encoding="utf-8") for name in ("html", "css", "js")}
    parts["plotly"] = get_plotlyjs()
    parts["data"] = json.dumps(to_json_safe(page_data(arms, by)), separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(r"/\* (css|js|plotly|data) \*/", lambda slot: parts[slot[1]], parts["html"])


def page_data(arms: Sequence[Arm], by: str | None = None) -> dict[str, Any]:
    """Return everything that the page shows. `by` is the measure to compare by, or None for the default."""
    metrics = list(dict.fromkeys(name for arm in arms for run in arm.runs for name in run.series))
    plugins = dict.fromkeys(plugin for arm in arms for plugin in arm.runs[0].metadata["plugins"])
    compared = _comparison_data(arms, by)
    measure = compared.get("measure", comparison.PASS_AT_1)
    titles = {HELD_OUT_PREFIX + measure: f"Held-out {comparison.measure_label(measure)}"} | _OVERVIEW_TITLES
    titles |= {f"rewards/{name}/mean": f"Mean of the reward {name}" for name in reward_names(dict.fromkeys(metrics))}
    sections = {"Overview": [name for name in titles if name in metrics]}
    sections |= {
        title: [name for name in metrics if name.startswith(f"{prefix}/")]
        for title, prefix in [("Held out", "held_out"), *zip(plugins, plugins, strict=True)]
    }
    shown = {name for section_metrics in sections.values() for name in section_metrics}
    return {
        "findings": [redact_secrets(entry) for arm in arms for entry in _arm_findings(arm)],
        "comparison": compared,
        "sections": [[title, section_metrics] for title, section_metrics in sections.items() if section_metrics],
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
    """Return each finding that any of the arm's runs has, once. Its text comes from a run where it is grave, if any."""
    occurrences: dict[tuple[str, str | None, int], list[tuple[RunFolder, dict[str, Any]]]] = {}
    for run in arm.runs:
        seen: Counter[tuple[str, str | None]] = Counter()
        case = run.case if isinstance(run, StockRun) else diagnosis.case_from_folder(run)
        for entry in diagnosis.diagnose(case, run.path):
            key = entry["name"], entry["plugin"]
            seen[key] += 1  # two rewards may both be constant
            occurrences.setdefault((*key, seen[key]), []).append((run, entry))
    findings = []
    for found in occurrences.values():
        run, entry = max(found, key=lambda pair: pair[1]["grave"])
        where = arm.name + run.label + f"; in {len(found)} of {len(arm.runs)} seeds" * (len(arm.runs) > 1)
        shown = {key: entry[key] for key in ("name", "grave", "evidence")}
        findings.append(shown | {"where": where, "lines": diagnosis.advice_lines(entry)})
    return findings


def _comparison_data(arms: Sequence[Arm], by: str | None) -> dict[str, Any]:
    """Return the conclusion and the table of the comparison, or a note on why there is none.

    Unfinished runs are left out, because they would lower the budget at which all runs are compared. So are runs with
    fewer than two evaluations.
    """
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
    if reason := comparison.why_incomparable(kept, measure):
        return {"conclusion": [], "note": f"No comparison: {reason}"}
    results = comparison.compare_arms(kept, measure=measure)
    conclusion = comparison.write_conclusion(kept, results)
    if left_out:
        names = "; ".join(arm.name + run.label for arm in arms for run in arm.runs if run in left_out)
        conclusion.append(f"Left out because they are unfinished or have fewer than two held-out evaluations: {names}.")
    headers, rows = comparison.comparison_table(results)
    note = comparison.comparison_legend(measure)
    return {"conclusion": conclusion, "headers": headers, "rows": rows, "note": note, "measure": measure}


def _curve_data(arm: Arm, metric: str) -> dict[str, list[float | None]] | None:
    """Return a metric's mean, minimum and maximum over the seeds at each step, and what had been spent by then.

    A held-out metric also gets its interval over prompts. A long run is averaged down to `_MAX_POINTS` points.
    """
    runs = [run for run in arm.runs if metric in run.series]
    if not runs:
        return None
    steps = np.array(sorted({step for run in runs for step in run.series[metric]}))
    values = np.array([[run.series[metric].get(step, np.nan) for step in steps.tolist()] for run in runs])
    columns = {"mean": np.nanmean(values, 0), "low": np.nanmin(values, 0), "high": np.nanmax(values, 0)}
    for budget in comparison.BUDGETS:
        spent = [[run.series.get(budget, {}).get(step, np.nan) for step in steps.tolist()] for run in runs]
        columns[budget] = np.ma.masked_invalid(spent).mean(axis=0).filled(np.nan)  # a stock run counts only steps
    if metric.startswith(HELD_OUT_PREFIX) and (
        intervals := comparison.prompt_intervals(runs, metric[len(HELD_OUT_PREFIX) :])
    ):
        bounds = np.array([intervals.get(step, (np.nan, np.nan)) for step in steps.tolist()])
        columns["prompts_low"], columns["prompts_high"] = bounds.T
    windows = min(len(steps), _MAX_POINTS)
    return {
        key: to_json_safe([float(f"{window.mean():.5g}") for window in np.array_split(column, windows)])
        for key, column in columns.items()
    }


def _run_data(run: RunFolder, with_groups: bool) -> dict[str, Any]:
    metadata = {key: run.metadata[key] for key in ("seed", "finished", "recipe", "versions")}
    return {**redact_secrets(metadata), "label": run.label, "groups": run.groups if with_groups else []}
