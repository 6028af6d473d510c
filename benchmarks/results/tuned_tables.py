"""The tables of the tuned comparisons. Each takes its arms by task, and names the tasks if there are several."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from benchmarks.results.critics import CRITICS
from benchmarks.results.forms import ROOT
from benchmarks.results.protocol import ENTROPY
from benchmarks.results.summary import bold_if, table
from benchmarks.results.tuned_protocol import Claim
from trl_ext.runs import comparison
from trl_ext.runs.comparison import compare_arms, format_difference, format_ratio, judge_difference
from trl_ext.runs.folder import Arm

_BUDGETS = {"step": "steps", "generated_tokens": "generated tokens"}
Rows = list[list[str]]


def outcomes(
    tasks: Mapping[str, tuple[Mapping[str, Claim], Mapping[str, tuple[Arm, Arm]]]], all_claims: Sequence[Claim]
) -> str:
    """Tabulate each claim's result. Its interval is corrected for the claims of its family in `all_claims`."""
    rows: dict[str, Rows] = {task: [] for task in tasks}
    for task, (claims, pairs) in tasks.items():
        for name, claim in claims.items():
            count = sum(1 + other.keeps_entropy for other in all_claims if other.family == claim.family)
            rows[task] += _outcome_rows(name, claim, *pairs[name], count)
    return _table(["family", "plugin", "given", "claim", "tuned GRPO → with it", "difference", ""], rows)


def costs(tasks: Mapping[str, Sequence[Arm]]) -> str:
    """Tabulate each arm's costs, relative to its task's first arm."""
    rows: dict[str, Rows] = {task: [] for task in tasks}
    for task, arms in tasks.items():
        for arm, row in zip(arms, compare_arms(arms), strict=True):
            generated, injected, seconds = row.costs.values()
            tokens, to_match = f"{generated / 1000:.0f}k + {injected / 1000:.0f}k", format_ratio(row.tokens_to_match)
            rows[task].append([_shown(arm), *_finals(arm), tokens, f"{seconds:.0f}", to_match])
    return _table(
        ["", "pass@1", "pass@8", "entropy", "tokens generated + injected", "seconds", "tokens to match"], rows
    )


def tuning(tasks: Mapping[str, tuple[Mapping[str, Arm], Sequence[Arm]]]) -> str:
    """Tabulate every arm that was tried, relative to the first arm that was reported."""
    rows: dict[str, Rows] = {task: [] for task in tasks}
    for task, (tuned, reported) in tasks.items():
        chosen = [arm.name for arm in reported]
        for name, arm in tuned.items():
            to_match = format_ratio(compare_arms([tuned[chosen[0]], Arm(name, arm.runs)])[1].tokens_to_match)
            rows[task].append([_shown(arm), *_finals(arm), to_match, "chosen" * (name in chosen)])
    return _table(["", "pass@1", "pass@8", "entropy", "tokens to match", ""], rows)


def _outcome_rows(name: str, claim: Claim, base: Arm, arm: Arm, count: int) -> Rows:
    plain, own = compare_arms([base, arm], count, claim.measure)
    words = f"{claim.measure} at equal {_BUDGETS[claim.budget]}"
    found = [(words, plain.final_score, own.final_score, own.differences[claim.budget])]
    if claim.keeps_entropy:
        means = [fmean(map(ENTROPY.of, side.runs)) for side in (base, arm)]
        found.append((ENTROPY.words, *means, comparison.estimate_difference(arm, base, ENTROPY.of, count)))
    rows = []
    for measure, before, after, change in found:
        outcome = judge_difference(change)
        is_clear = outcome in ("better", "worse")
        figures = (
            f"{before:.3f} → {after:.3f}",
            bold_if(format_difference(change), is_clear),
            bold_if(outcome, is_clear),
        )
        rows.append([claim.family, f"`{name}`", claim.given, measure, *figures])
    return rows


def _table(headers: Sequence[str], tasks: Mapping[str, Rows]) -> str:
    if len(tasks) == 1:
        return table(headers, *tasks.values())
    return table(["on", *headers], [[task, *row] for task, rows in tasks.items() for row in rows])


def _finals(arm: Arm) -> list[str]:
    """pass@1, pass@8 if eight were sampled, and entropy."""
    measured = arm.runs[0].evals[-1]["overall"]
    scores = [
        f"{compare_arms([arm], measure=k)[0].final_score:.3f}" if k in measured else "" for k in ("pass@1", "pass@8")
    ]
    return [*scores, f"{fmean(map(ENTROPY.of, arm.runs)):.3f}"]


def _shown(arm: Arm) -> str:
    return f"`{arm.name.replace(f'{CRITICS}:', '').replace(f'{ROOT}/', '')}`"
