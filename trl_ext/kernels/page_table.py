"""Which pages each row of a decoding step attends to, and the plan by which torch reads them.

torch cannot attend to pages in place, so it gathers them first. On a CPU that costs as much as attention itself. So
neighbouring rows that share half or more of their pages form a team, whose pages are gathered once for all of them. And
only a few teams are gathered at a time, so that they stay in the processor's cache. Triton needs no plan.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trl_ext.kernels.dispatch import is_readable

_TEAM_SIZE = 4
"""The most rows in a team. Each computes scores for the others' own tokens too, so larger teams gain nothing."""
_READ_COST = 24
"""Gathering and reading a page takes a CPU about as long as attending to it from this many queries."""
_MIN_TEAM_BYTES = 2**20
"""Below this many bytes for a layer, forming teams costs more than it saves."""
_CPU_BYTES_PER_THREAD = 2 * 2**20
_DEVICE_BYTES = 2**28
"""The most bytes that are gathered at a time, on a CPU and on any other device."""


class ReadPlan(NamedTuple):
    """How torch reads the pages of B rows, in T teams that have K pages each."""

    new_pages: Tensor
    """`(B,)`: where each row's new token is stored."""
    is_idle: Tensor
    """`(B, 1, 1)`: the rows of length 0."""
    members: Tensor | None
    """`(T, rows in a team)`: the rows of each team, padded with its last. None if each row is a team of its own."""
    seats: tuple[Tensor, Tensor] | None
    """Each row's index into `members`."""
    reads: list[tuple[slice, Tensor, Tensor]]
    """Some teams, their flattened pages, and a `(teams, 1, queries or 1, K)` bias that is −∞ where a query is blind."""


class PageTable:
    """The pages of B rows in one decoding step. All layers use the same table, and each step needs a new one.

    Args:
        pages: `(B, W)` int32: the page of each of a row's tokens. Rows may share all pages but that of the new token.
            Page 0 belongs to no row, and may be overwritten. Entries beyond a row's length may be any numbers.
        lengths: `(B,)` int32: each row's number of tokens, including the new one.
    """

    def __init__(self, pages: Tensor, lengths: Tensor) -> None:
        self.pages, self.lengths = pages, lengths
        self._plans: dict[tuple[int | None, int, torch.dtype], ReadPlan] = {}

    def plan(self, window: int | None, group: int, pool: Tensor) -> ReadPlan:
        """Return the plan for a layer with this window and pool, in which `group` query heads share a key head."""
        key = window, group, pool.dtype
        if key not in self._plans:
            self._plans[key] = self._make_plan(window, group, pool)
        return self._plans[key]

    def _make_plan(self, window: int | None, group: int, pool: Tensor) -> ReadPlan:
        pages, last = self.pages, self.lengths[:, None].long() - 1
        own = pages.gather(1, last.clamp(min=0)).masked_fill_(last < 0, 0)
        positions = torch.arange(min(pages.shape[1], window or pages.shape[1]), device=pages.device)
        if len(positions) < pages.shape[1]:
            positions = positions + (last + 1 - len(positions)).clamp_(min=0)
            pages = pages.gather(1, positions)
        visible = positions <= last
        # An unused page may hold NaN, which a weight of 0 would not remove. So the row's own page is read in its place.
        pages = pages.where(visible, own)
        page_bytes, teams = math.prod(pool.shape[1:]) * pool.element_size(), None
        if is_readable(pages) and pages.numel() * page_bytes >= _MIN_TEAM_BYTES:
            teams = _form_teams(pages, visible, group)
        members, seats, pages, visible = teams or (None, None, pages, visible[:, None])
        bias = pool.new_zeros(visible.shape).masked_fill_(~visible, -math.inf)[:, None]
        most_bytes = _CPU_BYTES_PER_THREAD * torch.get_num_threads() if pages.is_cpu else _DEVICE_BYTES
        count = max(most_bytes // (pages.shape[1] * page_bytes), torch.get_num_threads() if pages.is_cpu else 1)
        runs = [slice(first, first + count) for first in range(0, len(pages), count)]
        reads = [(run, pages[run].flatten(), bias[run]) for run in runs]
        return ReadPlan(own[:, 0].long(), (last < 0)[:, None], members, seats, reads)


def _form_teams(
    pages: Tensor, visible: Tensor, group: int
) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor, Tensor] | None:
    """Join rows into teams, given their `(B, W)` pages, of which the first ones are `visible`.

    Returns:
        None if teams would be slower. Otherwise `ReadPlan.members`, `ReadPlan.seats`, each team's `(T, K)` pages, and
        the `(T, queries, K)` mask of those that a query sees. The pages that all members share come first.
    """
    counts = visible.sum(dim=1)
    in_common = ((pages[1:] == pages[:-1]) & visible[1:] & visible[:-1]).cumprod(dim=1).sum(dim=1).tolist()
    teams: list[list[int]] = []
    prefixes: list[int] = []
    for row, (count, common) in enumerate(zip(counts.tolist(), [0, *in_common], strict=True)):
        if 2 * common >= count > 0 and len(teams[-1]) < _TEAM_SIZE:
            teams[-1].append(row)
            prefixes[-1] = min(prefixes[-1], common)
        else:
            teams.append([row])
            prefixes.append(count)
    size = max(map(len, teams))
    members, shared = torch.tensor([team + team[-1:] * (size - len(team)) for team in teams]), torch.tensor(prefixes)
    most_shared, most_own = max(prefixes), int((counts[members] - shared[:, None]).max())
    cost = len(teams) * (most_shared + size * most_own) * (_READ_COST + size * group)
    if size == 1 or cost >= pages.numel() * (_READ_COST + group):
        return None
    columns = (shared[:, None] + torch.arange(most_own))[:, None]
    own_pages = pages[members[:, :, None], columns.clamp(max=pages.shape[1] - 1)]
    sees_own = (columns < counts[members][:, :, None])[:, None] & torch.eye(size, dtype=torch.bool)[:, :, None]
    sees_shared = (torch.arange(most_shared) < shared[:, None])[:, None].expand(-1, size, -1)
    seats = torch.tensor([(number, seat) for number, team in enumerate(teams) for seat in range(len(team))])
    return (
        members,
        (seats[:, 0], seats[:, 1]),
        torch.cat([pages[members[:, 0], :most_shared], own_pages.flatten(1)], dim=1),
        torch.cat([sees_shared, sees_own.flatten(2)], dim=2).repeat_interleave(group, dim=1),
    )
