"""Keeps the ranks in step through TRL's loop of tool calls, in which each has as many turns as its longest episode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trl_ext.utils.distributed import Ranks
from trl_ext.utils.patching import patch_attributes


@contextmanager
def turn_by_turn(trainer: Any, ranks: Ranks, sit_out: Callable[[], None]) -> Iterator[None]:
    """The ranks meet before each turn. One whose episodes have ended calls `sit_out` for each turn of the others."""
    generate = trainer._generate_single_turn

    def any_goes_on(own: bool) -> bool:
        ranks.sync_errors()
        return any(ranks.gather([own]))

    def generate_in_step(*args: Any, **kwargs: Any) -> Any:
        any_goes_on(True)
        return generate(*args, **kwargs)

    with patch_attributes(trainer, _generate_single_turn=generate_in_step):
        yield
    while any_goes_on(False):
        sit_out()
