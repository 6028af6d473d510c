"""Scores whole groups where TRL has dealt a group's rows to several ranks, since a reward may compare them."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from trl_ext.backend.reward_funcs import RewardGuard
from trl_ext.backend.reward_funcs_reward_calls import is_bundled
from trl_ext.errors import UsageError
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.patching import patch_attributes


def score_whole_groups(
    trainer: Any, watch: RewardGuard, calculate: Callable[..., Any], columns: Sequence[list[Any]]
) -> Any:
    """The scores of all ranks' rows, as `calculate` gives them. Every rank must call it.

    `columns` are the arguments of `calculate`, each with one entry for each of this rank's rows. Functions that score
    a row by itself get those. For the others the ranks exchange their rows, and each scores some whole groups.
    """
    ranks, size, funcs = Ranks(trainer.accelerator), watch.split_group_size, trainer.reward_funcs
    with patch_attributes(trainer, reward_funcs=[func if is_bundled(func) else _zeros for func in funcs]):
        scores = calculate(*columns)

    with ranks.propagate_errors():
        try:
            own = pickle.dumps(list(zip(*columns, watch.thoughts.endings_of(len(columns[0])), strict=True)))
        except Exception as error:  # a rollout_func may return any object for the rewards
            raise UsageError(f"Rows cannot be sent to the rank that scores them: {error}. {watch.cure}") from None
    rows = [row for of_rank in ranks.gather([own]) for row in pickle.loads(of_rank)]
    share = [row for start in ranks.shard(range(0, len(rows), size)) for row in rows[start : start + size]]
    *regrouped, endings = map(list, zip(*share, strict=True))
    logged_before = set(trainer._pending_extra_logs)
    others = [_zeros if is_bundled(func) else func for func in funcs]
    with (
        patch_attributes(trainer, reward_funcs=others, environments=trainer.environments and _OnOtherRanks(watch.cure)),
        patch_attributes(watch.thoughts, endings=endings),
    ):
        scores = scores + calculate(*regrouped)[: len(rows)]
    # The last ranks may have repeated a group to get equal shares. TRL joins what they logged in rank order.
    for name in set(trainer._pending_extra_logs) - logged_before:
        del trainer._pending_extra_logs[name][max(len(rows) - ranks.index * len(share), 0) :]
    return scores


class _OnOtherRanks:
    """Stands in for `environments`, to refuse a function that takes them from `**kwargs` when it reads them."""

    def __init__(self, cure: str) -> None:
        self._cure = cure

    def __getitem__(self, _: Any = None) -> Any:
        raise UsageError(f"A reward function reads `environments`, but its group is spread over ranks. {self._cure}")

    __len__ = __getitem__


def _zeros(prompts: Sequence[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)
