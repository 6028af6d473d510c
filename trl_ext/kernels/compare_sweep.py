"""The sweep of a comparison over chunks of tokens, which its torch path and its Triton twin share.

No entry's share of a divergence is known before both normalisers are. So a chunk keeps both heads' outputs on the whole
vocabulary, and none is computed twice: there is one product for each head, and one for the hidden states' gradient.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from trl_ext.kernels.compare_tiles import HeadInputs, Outputs, Pair, overwrite, parts, project, project_into
from trl_ext.kernels.divergence import Gradient, Picked
from trl_ext.kernels.divergence_tiles import DivergenceFormula, Steps, logps_at
from trl_ext.kernels.head_tiles import without_autocast
from trl_ext.kernels.head_training import GatherWeights


def sweep_divergence(
    own: HeadInputs, other: HeadInputs, formula: DivergenceFormula, gathering: GatherWeights, steps: Steps
) -> Tensor:
    pair = Pair(own, other)
    gradient = Gradient(own, other, pair)
    sums = torch.empty_like(pair.normalisers[0])
    with torch.no_grad(), without_autocast(own.hidden):
        for tokens, ours, theirs in _chunks(own, other, pair):
            sums[tokens] = steps.add_up(ours, theirs, formula, gradient.is_wanted)
            gradient.take(tokens, ours.values)

    def terms_anew(own: HeadInputs, other: HeadInputs, tokens: slice, tile: slice) -> Tensor:
        ours = Outputs(project(own, tokens, tile), own.curve, pair.normalisers[0, tokens])
        theirs = Outputs(project(other, tokens, tile), other.curve, pair.normalisers[1, tokens])
        steps.write_terms(ours, theirs, formula, sums[tokens])
        return ours.values

    return gradient.attach(sums[:, 0].contiguous(), terms_anew, gathering, None)


def sweep_top_k(
    own: HeadInputs, other: HeadInputs, k: int, of_other: bool, gathering: GatherWeights, steps: Steps
) -> tuple[Tensor, Tensor]:
    pair = Pair(own, other)
    gradient = Gradient(own, other, pair)
    shape = len(own.hidden), min(k, pair.size)
    ids = own.hidden.new_empty(shape, dtype=torch.int64)
    logps, other_logps, slopes = (pair.normalisers.new_ones(shape) for _ in range(3))
    with torch.no_grad(), without_autocast(own.hidden):
        for tokens, ours, theirs in _chunks(own, other, pair):
            steps.normalise(ours)
            steps.normalise(theirs)
            ids[tokens] = (theirs if of_other else ours).values.topk(shape[1], dim=1).indices  # a curve keeps the order
            other_logps[tokens], _ = logps_at(theirs, ids[tokens])
            logps[tokens], slope = logps_at(ours, ids[tokens])
            if slope is not None:
                slopes[tokens] = slope
            if gradient.is_wanted:
                steps.write_probabilities(ours)
                overwrite(ours.values, ids[tokens], torch.zeros_like(logps[tokens]))
                gradient.take(tokens, ours.values)

    def terms_anew(own: HeadInputs, other: HeadInputs, tokens: slice, tile: slice) -> Tensor:
        ours = Outputs(project(own, tokens, tile), own.curve, pair.normalisers[0, tokens])
        steps.write_probabilities(ours)
        return ours.values

    return gradient.attach(logps, terms_anew, gathering, Picked(ids, logps.exp(), slopes)), other_logps


def _chunks(own: HeadInputs, other: HeadInputs, pair: Pair) -> Iterator[tuple[slice, Outputs, Outputs]]:
    """Some tokens, and both sides' outputs for them, not yet normalised. Each chunk is written over the one before."""
    count = len(own.hidden)
    rooms = [side.hidden.new_empty(min(count, pair.chunk_tokens), pair.size) for side in (own, other)]
    for tokens in parts(count, pair.chunk_tokens):
        both = []
        for side, room, normaliser in zip((own, other), rooms, pair.normalisers, strict=True):
            outputs = Outputs(room[: tokens.stop - tokens.start], side.curve, normaliser[tokens])
            for entries in pair.products(side):
                project_into(outputs.values[:, entries], side, tokens, entries)
            both.append(outputs)
        yield tokens, both[0], both[1]
