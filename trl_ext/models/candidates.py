"""Normalises a model's log-probs over the candidate sets that vLLM sampled from, as TRL does under top-k and top-p.

Only TRL's loss and its KL penalty use such log-probs. Hooks get log-probs over the whole vocabulary, as they do without
vLLM. The two differ by a set's *log-mass*: the log of the probability that the model gives to the whole set.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from torch import Tensor

from trl_ext.backend.records import Ids
from trl_ext.kernels.candidates import compute_candidate_logps
from trl_ext.kernels.divergence import HeadInputs
from trl_ext.kernels.head import GatherWeights
from trl_ext.utils.devices import upload_arrays
from trl_ext.utils.packed import RaggedIds


def pack_candidate_sets(completion_ids: Ids, sets: Sequence[Ids]) -> RaggedIds | None:
    """Pack the set of each token of a completion, with the sampled token first. None if no token has a set.

    A token that vLLM did not sample, such as one of a prefix, has an empty set.
    """
    counts = np.fromiter(map(len, sets), np.int32, len(completion_ids))
    if not counts.any():
        return None
    ids = np.fromiter(chain.from_iterable(sets), np.int32, int(counts.sum()))
    sampled, owners = np.array(completion_ids, np.int32), np.arange(len(counts)).repeat(counts)
    is_other, with_set = ids != sampled[owners], np.flatnonzero(counts)
    ids, owners = ids[is_other], owners[is_other]
    sizes = np.bincount(owners, minlength=len(counts)) + (counts > 0)
    return RaggedIds(np.insert(ids, owners.searchsorted(with_set), sampled[with_set]), sizes.astype(np.int32))


class CandidateScorer:
    """Computes log-probs over candidate sets during one forward pass.

    Pass it to `ForwardRunner.run` as the `head_observer`, and afterwards call `normalize`. If any rank does that in a
    pass, all must, since the backward pass may gather a sharded head.

    Args:
        sets: The sets of each of the pass's rollouts, or None for a rollout that has none.
    """

    def __init__(self, sets: Sequence[RaggedIds | None]) -> None:
        nothing = np.zeros(0, np.int32)
        packed = [row or RaggedIds(nothing, nothing) for row in sets] or [RaggedIds(nothing, nothing)]
        columns = [np.flatnonzero(row.counts) for row in packed]
        self._places = np.arange(len(packed)).repeat(list(map(len, columns))), np.concatenate(columns)
        counts = np.concatenate([row.counts for row in packed])
        self._sets = RaggedIds(np.concatenate([row.ids for row in packed]), counts[counts > 0])

    def __call__(self, head: HeadInputs, gather_weights: GatherWeights, hidden_index: Tensor) -> None:
        self._index = tuple(upload_arrays(self._places, hidden_index.device))
        hidden = head.hidden.index_select(0, hidden_index[self._index].to(head.hidden.device))
        self._logps = compute_candidate_logps(head._replace(hidden=hidden), self._sets, gather_weights)

    def normalize(self, logps: Tensor) -> Tensor:
        """Return the pass's `(B, T)` log-probs, with that of each token that has a set normalised over the set."""
        return logps.index_put(self._index, self._logps.to(logps))
