"""The picture of docs/results.md."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from trl_ext.runs.comparison import ArmResult, judge_difference, learning_curve
from trl_ext.runs.folder import Arm

_COLOURS = {"better": "#0b7a53", "worse": "#c2410c", "no clear difference": "#6b7280"}


def draw(arms: Sequence[Arm], rows: Sequence[ArmResult], path: Path) -> None:
    figure = Figure(figsize=(11, max(4, 1.2 + 0.26 * len(rows))), layout="constrained")
    forest, curves = figure.subplots(1, 2)
    compared = [row for row in rows if row.differences]
    for place, row in enumerate(compared):
        change = row.differences["step"]
        forest.errorbar(
            change.mean, place, xerr=change.high - change.mean, fmt="o", color=_COLOURS[judge_difference(change)]
        )
    forest.axvline(0, color="black", linewidth=0.8)
    forest.set_yticks(range(len(compared)), [row.name for row in compared])
    forest.invert_yaxis()
    forest.set_xlabel("held-out pass@1 less plain GRPO's, at equal steps")
    for arm in (arm for arm in arms if arm is arms[0] or arm.name == "best-combination"):
        tokens, accuracy = np.array(
            [learning_curve(run, "generated_tokens", "injected_tokens") for run in arm.runs]
        ).swapaxes(0, 1)
        curves.plot(tokens.mean(axis=0) / 1000, accuracy.mean(axis=0), label=arm.name)
        curves.fill_between(tokens.mean(axis=0) / 1000, accuracy.min(axis=0), accuracy.max(axis=0), alpha=0.2)
    curves.axhline(rows[0].final_score, color="black", linewidth=0.8, linestyle=":")
    curves.set(xlabel="thousands of tokens, generated and injected", ylabel="held-out pass@1 (band: all seeds)")
    curves.legend(loc="lower right", frameon=False)
    for axes in (forest, curves):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
