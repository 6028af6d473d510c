"""ARPO's replay: a group in which every rollout failed gets one earlier success."""

from collections.abc import Sequence
from statistics import fmean, pstdev

from pydantic import Field, PrivateAttr

from trl_ext import Buffer, BufferSize, Group, Needs, Plugin, Rollout, Run


def has_failed(scores: Sequence[float], std_below: float, mean_below: float) -> bool:
    """Whether a group's scores are all about equal, and low."""
    return bool(scores) and pstdev(scores) < std_below and fmean(scores) < mean_below


def _scores(rows: Sequence[Rollout], run: Run) -> list[float]:
    """Return the correctness reward of each rollout that has one."""
    scores = [row.rewards.get(run.correctness_reward) for row in rows]
    return [score for score in scores if score is not None]


class Arpo(Plugin):
    """Swaps an earlier success of the same prompt into a group that has none."""

    paper = "ARPO: End-to-End Policy Optimization for GUI Agents with Experience Replay, arXiv 2505.16282"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "The buffer has a token limit, and is saved with checkpoints.",
        "The paper filters out unsolvable tasks. Do that beforehand, with `trl-ext collect --drop_unsolved`.",
    )

    buffer_size: int = Field(8, ge=1)
    """How many successes are kept for each prompt. The oldest are evicted first."""
    success_threshold: float = 0.1
    """A rollout is stored if the correctness reward gave it more than this."""
    std_below: float = Field(0.05, gt=0)
    """A group counts as failed only if the standard deviation of its correctness reward is below this."""
    mean_below: float = 0.2
    """A group counts as failed only if the mean of its correctness reward is below this."""
    max_buffer_tokens: BufferSize = 20_000_000

    _buffer: Buffer = PrivateAttr()
    _checked: bool = PrivateAttr(False)

    def setup(self, run: Run) -> Needs:
        self.load_state_dict({})
        run.explain_idle("no previously solved prompt came up again with every rollout failing")
        if run.epochs is not None and run.epochs <= 1:
            run.warn(f"replay starts at a prompt's second visit, but this run lasts {run.epochs:.3g} epochs.")
        return Needs(indexed_data=True, traits=("acts on first attempts", "retries or replaces rows"))

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        for i, group in enumerate(groups):
            scores = _scores(group.rollouts, run)
            stored = self._buffer.get(group.prompt_id)
            if stored and group.fresh and has_failed(scores, self.std_below, self.mean_below):
                success = stored[run.rng.integers(len(stored))]
                groups[i] = group.replacing([group.fresh[0]], [success.replace(origin=run.name)])
                run.count("rows_replaced", 1)
                run.log("age", run.step - success.step)
        return groups

    def end_step(self, drawn: list[Group], run: Run) -> None:
        self._check_thresholds(drawn, run)
        for group in drawn:
            self._buffer.add(group.prompt_id, [row for row in group.rollouts if self._is_success(row, run)])
        self._buffer.report(run)

    def state_dict(self) -> dict[int, list[Rollout]]:
        return dict(self._buffer)

    def load_state_dict(self, state: dict[int, list[Rollout]]) -> None:
        self._buffer = Buffer(self.max_buffer_tokens, self.buffer_size, state)

    def _is_success(self, row: Rollout, run: Run) -> bool:
        score = row.rewards[run.correctness_reward]
        return score is not None and score > self.success_threshold

    def _check_thresholds(self, drawn: list[Group], run: Run) -> None:
        """Warn if the thresholds do not suit the first batch that has scores other than 0 and 1."""
        name = run.correctness_reward
        scores = {score for group in drawn for score in _scores(group.rollouts, run)}
        if self._checked or scores <= {0.0, 1.0}:
            return
        self._checked = True
        if min(scores) > self.success_threshold or min(scores) >= self.mean_below:
            fault = "it cannot tell a failure from a success"
        elif max(scores) <= self.success_threshold and len(scores) > 1:
            fault = "no rollout counts as a success"
        else:
            return
        run.warn(
            f"{name!r} gave scores from {min(scores):g} to {max(scores):g}, so {fault}. This plugin ignores "
            "correct_threshold: set its own success_threshold, mean_below and std_below."
        )
