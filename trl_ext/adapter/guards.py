"""Gives the faults of rewards and rollouts a message, and raises it on every rank, in TRL's own loop as well."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import trl

from trl_ext.adapter.ranks import Ranks
from trl_ext.errors import UsageError
from trl_ext.patching import patched


def checked_rewards(trainer: Any, calculate: Callable[[], Any]) -> Any:
    """TRL ends its scoring with a collective. A rank that fails before it must meet the others there first."""
    ranks, module = Ranks(trainer.accelerator), trl.trainer.grpo_trainer
    gather, gathered = module.gather, []

    def gather_unless_failed(scores: Any) -> Any:
        gathered.append(True)
        ranks.agree()
        return gather(scores)

    with patched(module, gather=gather_unless_failed):
        try:
            scores = calculate()
        except Exception as error:
            if not gathered:
                ranks.agree(error)
            raise
    for row, column in torch.isinf(scores).nonzero()[:1].tolist():
        raise UsageError(
            f"At step {trainer.state.global_step} the reward function {trainer.reward_func_names[column]!r} returned "
            f"{scores[row, column]}. Return a number that fits a float32, or None for a row that it cannot score."
        )
    return scores


@contextmanager
def checked_rollouts(trainer: Any) -> Iterator[None]:
    """A `rollout_func` may fail on one rank, or give an empty completion."""
    function = trainer.rollout_func

    def checked(*args: Any, **kwargs: Any) -> Any:
        with Ranks(trainer.accelerator).together():
            output = function(*args, **kwargs)
            refuse_empty(output.get("completion_ids", ()), "rollout_func", "Give it an end token at least.")
        return output

    with patched(trainer, rollout_func=function and checked):
        yield


def refuse_empty(completions: Sequence[Sequence[int]], source: str, cure: str) -> None:
    if not all(map(len, completions)):
        raise UsageError(f"{source} gave a completion without any token, which cannot be trained on. {cure}")
