"""Samples groups only until enough of them are complete, and returns the others unfinished, for `Run.draw_until`.

An unfinished group has either no rollouts yet, or `num_generations` unscored ones. Each of those holds its tokens so
far, and in `behaviour_logps` the log-prob that each token had when it was sampled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trl_ext.api.types import Group, LogProbs, Rollout
from trl_ext.backend.facade import Backend
from trl_ext.errors import UsageError
from trl_ext.models.log_probs import LogProbStore, make_cache_key
from trl_ext.rollouts.generator import RolloutGenerator, TokenCounts
from trl_ext.utils.images import has_images
from trl_ext.utils.packed import get_packed_field


class _Place(NamedTuple):
    group: int
    rollout: int


class PartialDraw:
    """One call of `Run.draw_until`. Every rank must make it, with the same groups."""

    def __init__(
        self, backend: Backend, generator: RolloutGenerator, log_probs: LogProbStore, token_counts: TokenCounts
    ) -> None:
        self._backend, self._generator = backend, generator
        self._log_probs, self._token_counts = log_probs, token_counts
        self._records: dict[_Place, LogProbs] = {}
        """What the sampler recorded of the rollouts that began in this call."""

    def sample(self, groups: Sequence[Group], count: int) -> tuple[list[Group], list[Group]]:
        """Return the first `count` groups that are complete, scored, and the other groups. Both keep their order."""
        if any(has_images(group.row) for group in groups):
            raise UsageError("Only the group sampler can stop a draw early, and it reads no images. Remove the plugin.")
        groups = list(groups)
        if sum(map(self._is_complete, groups)) < count:
            groups = self._continue_groups(groups, count)
        chosen = [i for i, group in enumerate(groups) if self._is_complete(group)][:count]
        return self._score(groups, chosen), [group for i, group in enumerate(groups) if i not in chosen]

    def _room(self, rollout: Rollout) -> int:
        """Return how many more tokens the rollout may get."""
        limit = self._backend.generation.find_completion_limit(len(rollout.prompt_ids))
        return 0 if rollout.finished else max(limit - len(rollout.completion_ids), 0)

    def _is_complete(self, group: Group) -> bool:
        return bool(group.rollouts) and not any(map(self._room, group.rollouts))

    def _continue_groups(self, groups: list[Group], count: int) -> list[Group]:
        """Sample more tokens for every rollout that has room, until `count` groups are complete."""
        rollouts = [list(group.rollouts) or self._start_rollouts(group) for group in groups]
        places = [_Place(i, j) for i, own in enumerate(rollouts) for j, row in enumerate(own) if self._room(row)]
        running, owners = [rollouts[i][j] for i, j in places], np.array([place.group for place in places])

        def is_enough(has_ended: NDArray[np.bool_]) -> bool:
            return len(groups) - len(np.unique(owners[~has_ended])) >= count

        sampler = self._log_probs.sampler
        assert sampler is not None
        contexts = [rollout.prompt_ids + rollout.completion_ids for rollout in running]
        samples = sampler.sample_until(contexts, list(map(self._room, running)), is_enough)
        for place, before, (new_ids, record) in zip(places, running, samples, strict=True):
            if not new_ids:
                continue
            logps = np.concatenate([get_packed_field(before, "behaviour_logps"), get_packed_field(record, "logps")])
            rollout = self._generator.make_rollout(before.prompt_ids, before.completion_ids + new_ids, text="")
            rollouts[place.group][place.rollout] = rollout.replace(behaviour_logps=logps)
            self._token_counts.generated += len(new_ids)
            if not before.completion_ids:
                self._records[place] = record
        return [group.with_rollouts(own) for group, own in zip(groups, rollouts, strict=True)]

    def _start_rollouts(self, group: Group) -> list[Rollout]:
        prompt_ids = tuple(self._backend.generation.tokenize(group.prompt))
        return [Rollout(prompt_ids, (), finished=False, behaviour_logps=())] * self._backend.args.num_generations

    def _score(self, groups: list[Group], indices: list[int]) -> list[Group]:
        """Score the groups at these indices. Only a rollout that began in an earlier call keeps `behaviour_logps`."""
        results = []
        for i, scored in zip(indices, self._generator.score_sampled([groups[i] for i in indices]), strict=True):
            rollouts = list(scored.rollouts)
            for j, sampled in enumerate(groups[i].rollouts):
                if record := self._records.get(_Place(i, j)):
                    self._log_probs.recorded[make_cache_key(sampled)] = record
                else:
                    rollouts[j] = rollouts[j].replace(behaviour_logps=get_packed_field(sampled, "behaviour_logps"))
            results.append(scored.with_rollouts(rollouts))
        return results
