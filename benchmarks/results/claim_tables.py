"""The tables of a round of claims. Each takes its arms by ground, and names the grounds if there are several."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from benchmarks.results.claims import Trial
from benchmarks.results.critics import CRITICS
from benchmarks.results.forms import ROOT
from benchmarks.results.parts import marked, table
from benchmarks.results.protocol import ENTROPY
from trl_ext.runs import comparison
from trl_ext.runs.comparison import compare_arms, format_difference, format_ratio, judge_difference
from trl_ext.runs.folder import Arm

_BUDGETS = {"step": "steps", "generated_tokens": "generated tokens"}
Rows = list[list[str]]


def verdicts(
    grounds: Mapping[str, tuple[Mapping[str, Trial], Mapping[str, tuple[Arm, Arm]]]], made: Sequence[Trial]
) -> str:
    """An interval is corrected for all the claims of its family among `made`."""
    rows: dict[str, Rows] = {ground: [] for ground in grounds}
    for ground, (trials, pairs) in grounds.items():
        for name, trial in trials.items():
            count = sum(1 + other.holds_entropy for other in made if other.family == trial.family)
            rows[ground] += _verdicts(name, trial, *pairs[name], count)
    return _table(["family", "plugin", "given", "claim", "tuned GRPO → with it", "difference", ""], rows)


def costs(grounds: Mapping[str, Sequence[Arm]]) -> str:
    """Against the first arm of each ground."""
    rows: dict[str, Rows] = {ground: [] for ground in grounds}
    for ground, arms in grounds.items():
        for arm, row in zip(arms, compare_arms(arms), strict=True):
            generated, injected, seconds = row.costs.values()
            tokens, to_match = f"{generated / 1000:.0f}k + {injected / 1000:.0f}k", format_ratio(row.tokens_to_match)
            rows[ground].append([_shown(arm), *_finals(arm), tokens, f"{seconds:.0f}", to_match])
    return _table(
        ["", "pass@1", "pass@8", "entropy", "tokens generated + injected", "seconds", "tokens to match"], rows
    )


def tuning(grounds: Mapping[str, tuple[Mapping[str, Arm], Sequence[Arm]]]) -> str:
    """Every arm that was tried, against the first of those that were then reported."""
    rows: dict[str, Rows] = {ground: [] for ground in grounds}
    for ground, (tuned, reported) in grounds.items():
        chosen = [arm.name for arm in reported]
        for name, arm in tuned.items():
            to_match = format_ratio(compare_arms([tuned[chosen[0]], Arm(name, arm.runs)])[1].tokens_to_match)
            rows[ground].append([_shown(arm), *_finals(arm), to_match, "chosen" * (name in chosen)])
    return _table(["", "pass@1", "pass@8", "entropy", "tokens to match", ""], rows)


def _verdicts(name: str, trial: Trial, base: Arm, arm: Arm, count: int) -> Rows:
    plain, own = compare_arms([base, arm], count, trial.measure)
    words = f"{trial.measure} at equal {_BUDGETS[trial.budget]}"
    found = [(words, plain.final_score, own.final_score, own.differences[trial.budget])]
    if trial.holds_entropy:
        means = [fmean(map(ENTROPY.of, side.runs)) for side in (base, arm)]
        found.append((ENTROPY.words, *means, comparison.estimate_difference(arm, base, ENTROPY.of, count)))
    rows = []
    for claim, before, after, change in found:
        outcome = marked(judge_difference(change), judge_difference(change) in ("better", "worse"))
        figures = f"{before:.3f} → {after:.3f}", format_difference(change), outcome
        rows.append([trial.family, f"`{name}`", trial.given, claim, *figures])
    return rows


def _table(headers: Sequence[str], grounds: Mapping[str, Rows]) -> str:
    if len(grounds) == 1:
        return table(headers, *grounds.values())
    return table(["on", *headers], [[ground, *row] for ground, rows in grounds.items() for row in rows])


def _finals(arm: Arm) -> list[str]:
    """pass@1, pass@8 if eight were sampled, and entropy."""
    measured = arm.runs[0].evals[-1]["overall"]
    scores = [
        f"{compare_arms([arm], measure=k)[0].final_score:.3f}" if k in measured else "" for k in ("pass@1", "pass@8")
    ]
    return [*scores, f"{fmean(map(ENTROPY.of, arm.runs)):.3f}"]


def _shown(arm: Arm) -> str:
    return f"`{arm.name.replace(f'{CRITICS}:', '').replace(f'{ROOT}/', '')}`"
