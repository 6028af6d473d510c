"""Scoring, by TRL, of rows that it did not draw; and the reward functions' names."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from trl.trainer.utils import get_callable_name

from trl_ext.api.types import Rollout
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.images import prompt_with_images
from trl_ext.utils.patching import patch_attributes


def get_reward_names(reward_funcs: Any) -> list[str]:
    """The names that TRL will give the reward functions, found without loading a reward model."""
    names = []
    for func in reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]:
        source = getattr(getattr(func, "config", None), "name_or_path", func)
        if source is not None:
            names.append(source.split("/")[-1] if isinstance(source, str) else get_callable_name(source))
    return names


class TrlScoring:
    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks

    @property
    def weights(self) -> dict[str, float]:
        names = deduplicate_names(self._trainer.reward_func_names)
        return dict(zip(names, self._trainer.reward_weights.tolist(), strict=True))

    @property
    def parameter_names(self) -> set[str]:
        functions = [func for func in self._trainer.reward_funcs if not isinstance(func, torch.nn.Module)]
        return {name for func in functions for name in inspect.signature(func).parameters}

    def score(self, rows: list[dict[str, Any]], rollouts: Sequence[Rollout]) -> list[list[float]]:
        """The rows pass as a `rollout_func`'s, so that they are decoded exactly as sampled ones are."""
        trainer, prompts = self._trainer, [prompt_with_images(row) for row in rows]
        prompt_ids = [list(row.prompt_ids) for row in rollouts]
        completion_ids = [list(row.completion_ids) for row in rollouts]
        given = {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}
        with (
            patch_attributes(trainer, rollout_func=lambda *_: given, use_vllm=False, tools=[]),
            # TRL's metrics describe the policy's own rollouts, so these rows write theirs to scratch.
            patch_attributes(
                trainer,
                _metrics=defaultdict(lambda: defaultdict(list)),
                _pending_metrics=defaultdict(list),
                _pending_extra_logs=defaultdict(list),
            ),
            patch_attributes(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen),
        ):
            completions = trainer._generate(prompts)[3]
            for i, rollout in enumerate(rollouts):
                if rollout.episode is not None and rollout.episode.messages is not None:
                    completions[i] = copy.deepcopy(list(rollout.messages))
            scores_of_all_ranks = trainer._calculate_rewards(rows, prompts, completions, completion_ids)
        return self._ranks.shard(scores_of_all_ranks.tolist())


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Repeated names, such as two partials of one function, become `name`, `name_2` and so on."""
    result: list[str] = []
    for name in names:
        candidates = (name if n == 1 else f"{name}_{n}" for n in range(1, 2 * len(names) + 1))
        result.append(next(c for c in candidates if c not in result and (c == name or c not in names)))
    return result
