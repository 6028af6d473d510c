"""The sentences that open a comparison: which arm leads, how sure that is, and how many seeds to run."""

import math
from collections.abc import Sequence

from trl_ext.runs import comparison
from trl_ext.runs import comparison_measures as measures
from trl_ext.runs.comparison import ArmResult
from trl_ext.runs.folder_arms import Arm


def write_conclusion(arms: Sequence[Arm], rows: Sequence[ArmResult]) -> list[str]:
    """Return a headline, and then its details. `rows` is the comparison of `arms`, whose first is the baseline.

    The leader is the arm that ends highest. It is tested against the baseline and against the runner-up.
    """
    measure, places = rows[0].measure, comparison._result_decimal_places(rows)
    words = measures.measure_label(measure)
    ends = [f"{row.final_score:.{places}f}" for row in rows]
    if len(arms) == 1:
        start = comparison._mean_at_evaluation(0, arms[0], measure)
        return [f"With {arms[0].name}, held-out {words} went from {start:.{places}f} to {ends[0]}."]
    leader, runner_up, *_ = sorted(range(len(arms)), key=lambda index: -rows[index].final_score)
    rivals = [index for index in dict.fromkeys([0, runner_up]) if index != leader]
    sentences: list[str] = []
    for rival in rivals:
        # Any arm might have led, so the runner-up's interval allows for every pair of arms.
        pairs = 0 if 0 in (leader, rival) else len(arms) * (len(arms) - 1) // 2
        comparisons = max(pairs, (len(arms) - 1) * len(comparison.BUDGETS))
        row = comparison.compare_arms([arms[rival], arms[leader]], comparisons, measure)[1]
        claim, advice = _describe_lead(row, arms[rival].name, is_level=ends[leader] == ends[rival])
        figures = f"Held-out {words} ends at {ends[leader]} against {ends[rival]}."
        sentences += [f"{claim} {figures} {advice}"] if sentences else [claim, f"{figures} {advice}"]
    return sentences


def _describe_lead(row: ArmResult, rival: str, is_level: bool) -> tuple[str, str]:
    """Return what can be claimed of the leader, whose `row` has `rival` as its baseline, and the evidence or advice."""
    gap, verdict, seeds = row.differences["step"], row.verdicts["step"], row.seeds_needed
    leads = f"{row.name} ends level with {rival}" if is_level else f"{row.name} leads {rival}"
    if gap is None:
        return f"{leads}, but they ran for different steps.", "To compare them at equal steps, train with eval_every."
    evidence = f"At equal steps the difference is {comparison.format_difference(gap, comparison._result_decimal_places([row]), row.span)}."
    if verdict in ("better", "worse"):
        joint = "and" if verdict == "better" and not is_level else "but"
        return f"{leads}, {joint} at equal steps it is {verdict} with 95% confidence.", evidence
    if verdict == "no clear difference":
        advice = f"If the gap and the spread between seeds hold, even {comparison._MAX_SEEDS} seeds may not settle it."
        return f"{leads}, with {verdict} at equal steps.", f"{evidence} {advice}"
    if seeds:
        advice = f"{evidence} Run {seeds} seeds of each: that should settle it, if the gap and the spread hold."
    elif math.isinf(gap.high):
        advice = "Run 3 seeds of each to confirm a large gap, and 5 or more for a small one."
    else:
        advice = f"{evidence} Run {row.seeds + 3} seeds of each or more: the gap is small beside their spread."
    return f"{leads}, but you {verdict} which is better.", advice
