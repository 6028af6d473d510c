"""Retrospective sampling: phases of longer and longer prompts, which carry the unsolved ones forward."""

from itertools import pairwise
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Run, UsageError


def pool(phases: NDArray[np.int64], phase: int, counts: NDArray[np.int64], carry_up_to: float) -> NDArray[np.bool_]:
    """Return a mask of this phase's prompts, and of earlier ones whose accuracy so far is at most `carry_up_to`."""
    correct, scored = counts.T
    is_unsolved = (scored > 0) & (correct <= carry_up_to * scored)
    is_carried = (phases < phase) & is_unsolved
    allowed: NDArray[np.bool_] = (phases == phase) | is_carried
    return allowed


def carry_chances(counts: NDArray[np.int64], floor: float) -> NDArray[np.float64]:
    """Return each prompt's probability of being carried, floor / max(accuracy, floor), or 0 if it has no score."""
    correct, scored = counts.T
    return np.where(scored > 0, floor / np.maximum(correct / np.maximum(scored, 1), floor), 0.0)


class RetrospectiveSampling(Plugin):
    """Trains on short prompts first, and carries those that it never solved into the later phases."""

    paper = "QwenLong-L1, arXiv 2505.17667"
    sourcing = "the paper's text; the authors publish no code for it"
    departures = (
        "Accuracy is as seen in training, and not the base model's. A prompt that was never drawn is not carried.",
        "The default rule is that of the paper's experiments. Its method's weights need `accuracy_floor`, for which "
        "the paper gives no value.",
        "Phases share the run's steps equally, and prompts past the last limit join the last phase.",
    )

    length_limits: Annotated[tuple[float, ...], Field(min_length=2)] | None = None
    """The longest prompt of each phase, in tokens; the paper's are 20000 and 60000. By default, two halves."""
    length_column: str | None = None
    """A numeric column to use in place of the prompt's length."""
    carry_up_to: float = Field(0.0, ge=0, le=1)
    """The highest accuracy at which a prompt is carried forward."""
    accuracy_floor: float | None = Field(None, gt=0, le=1)
    """If set, earlier prompts are sampled in proportion to 1 / max(accuracy, this), instead of by `carry_up_to`."""

    _counts: NDArray[np.int64] = PrivateAttr()
    """Shape `(prompts, 2)`: the number of correct rollouts so far, and the number of scored ones."""
    _phases: NDArray[np.int64] | None = PrivateAttr()

    def setup(self, run: Run) -> Needs:
        if any(first >= second for first, second in pairwise(self.length_limits or ())):
            raise UsageError("length_limits must rise.")
        if self.carry_up_to and self.accuracy_floor is not None:
            raise UsageError("carry_up_to and accuracy_floor are two rules for the same choice. Remove one.")
        self._counts, self._phases = np.zeros((run.dataset_size, 2), dtype=np.int64), None
        if self.length_column and run.dataset_size:
            self._phases = self._assign(run.numbers(self.length_column))
        return Needs(verdicts=True, indexed_data=True)

    def filter_prompts(self, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        if self._phases is None:  # the tokenizer comes with the model
            lengths = [len(run.tokenize(Group(i, row, ()).prompt)) for i, row in enumerate(run.dataset)]
            self._phases = self._assign(np.array(lengths, dtype=float))
        phase = int(run.progress * (self._phases.max() + 1))
        allowed = pool(self._phases, phase, self._counts, self.carry_up_to)
        if self.accuracy_floor is not None:  # the sampler moves past a skipped prompt, so this acts as a weight
            is_lucky = run.rng.random(len(allowed)) < carry_chances(self._counts, self.accuracy_floor)
            allowed |= (self._phases < phase) & is_lucky
        run.log("phase", phase + 1)
        run.log("carried_prompts", int((allowed & (self._phases < phase)).sum()))
        run.count("draws_narrowed", not allowed.all())
        return candidates[allowed[candidates]]

    def end_step(self, drawn: list[Group]) -> None:
        for group in drawn:
            self._counts[group.prompt_id] += sum(group.verdicts), len(group.verdicts)

    def state_dict(self) -> NDArray[np.int64]:
        return self._counts

    def load_state_dict(self, state: NDArray[np.int64]) -> None:
        self._counts = state

    def _assign(self, lengths: NDArray[np.float64]) -> NDArray[np.int64]:
        """Return each prompt's phase, counted from 0. Empty phases are not counted."""
        used, phases = np.unique(np.searchsorted(self._limits(lengths), lengths), return_inverse=True)
        if len(used) < 2:
            raise UsageError(
                f"all prompts, of lengths {lengths.min():g} to {lengths.max():g}, fall in one phase. "
                "Change length_limits or length_column."
            )
        return phases

    def _limits(self, lengths: NDArray[np.float64]) -> list[float]:
        """Return the length limit of each phase but the last. The default is the median, kept below the maximum."""
        if self.length_limits is not None:
            return list(self.length_limits[:-1])
        shorter = lengths[lengths < lengths.max()]
        if len(shorter) == 0:
            return []
        return [min(float(np.median(lengths)), float(shorter.max()))]
