"""Gives the faults of rewards and rollouts a message, and raises it on every rank, in TRL's own loop as well."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import trl

from trl_ext.backend import reward_funcs_whole_groups as whole_groups
from trl_ext.backend.reward_funcs import RewardGuard
from trl_ext.backend.tokenization_thoughts import ReasoningRestorer
from trl_ext.errors import UsageError
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.patching import patch_attributes, record_results


def checked_rewards(trainer: Any, watch: RewardGuard, calculate: Callable[..., Any], *columns: list[Any]) -> Any:
    """The scores from `calculate`, which is TRL's `_calculate_rewards` and takes the `columns`."""
    guarded = partial(_calculate_together, trainer, watch, calculate)
    scores = (
        whole_groups.score_whole_groups(trainer, watch, guarded, columns)
        if watch.split_group_size
        else guarded(*columns)
    )
    if infinite := torch.isinf(scores).nonzero().tolist():
        row, column = infinite[0]
        raise UsageError(
            f"At step {trainer.state.global_step} the reward function {trainer.reward_func_names[column]!r} returned "
            f"{scores[row, column]}. Return a number that fits a float32, or None for a row that it cannot score."
        )
    watch.review(scores)
    return scores


def _calculate_together(trainer: Any, watch: RewardGuard, calculate: Callable[..., Any], *columns: list[Any]) -> Any:
    """TRL ends its scoring with a collective. A rank that fails before it must meet the others there first."""
    ranks, module = Ranks(trainer.accelerator), trl.trainer.grpo_trainer
    gather, gathered = module.gather, []

    def gather_unless_failed(scores: Any) -> Any:
        gathered.append(True)
        ranks.sync_errors()
        return gather(scores)

    with patch_attributes(module, gather=gather_unless_failed), watch.supervising():
        try:
            return calculate(*columns)
        except Exception as error:
            if not gathered:
                ranks.sync_errors(error)
            raise


@contextmanager
def checked_rollouts(trainer: Any, thoughts: ReasoningRestorer) -> Iterator[None]:
    """A `rollout_func` may fail on one rank, or give an empty completion. The prompts are noted for the graders."""
    function = trainer.rollout_func

    def checked(*args: Any, **kwargs: Any) -> Any:
        with Ranks(trainer.accelerator).propagate_errors():
            output = function(*args, **kwargs)
            refuse_empty(output.get("completion_ids", ()), "rollout_func", "Give it an end token at least.")
            _check_env_mask(output)
        thoughts.record_prompts(output.get("prompt_ids", ()))
        return output

    replacement = checked if function else None
    with patch_attributes(trainer, rollout_func=replacement), record_results(trainer, "_tokenize_prompts") as tokenized:
        yield
    if tokenized and not function:
        thoughts.record_prompts(tokenized[0][0])


@contextmanager
def checked_resets(trainer: Any) -> Iterator[None]:
    """Wraps TRL's generation and scoring. An environment may fail on one rank, before the ranks first meet."""
    if not trainer.environment_factories:
        yield
        return
    generate = trainer._generate

    def generate_once_all_are_reset(prompts: Any) -> Any:
        resetting.close()
        return generate(prompts)

    with patch_attributes(trainer, _generate=generate_once_all_are_reset), ExitStack() as resetting:
        resetting.enter_context(Ranks(trainer.accelerator).propagate_errors())
        resetting.enter_context(trainer._tool_guard.guarding_resets())
        yield


def _check_env_mask(output: Mapping[str, Any]) -> None:
    if output.get("env_mask") is None:
        return
    if list(map(len, output["env_mask"])) != list(map(len, output.get("completion_ids", ()))):
        raise UsageError(
            "rollout_func's env_mask does not have the lengths of its completion_ids. Give one entry for each token: "
            "1 if the policy wrote it, and 0 if not."
        )


def refuse_empty(completions: Sequence[Sequence[int]], source: str, cure: str) -> None:
    if not all(map(len, completions)):
        raise UsageError(f"{source} gave a completion without any token, which cannot be trained on. {cure}")
