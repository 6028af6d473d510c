"""Keeps the group sampler from drawing `suppress_tokens`, as TRL asks for the image token of any multimodal model.

The recorded log-probs and entropy must still be those of a forward pass, in which these tokens have their share.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Draw = tuple[Tensor, Tensor, Tensor]
"""Each row's token, its log-prob, and the entropy."""


def draw_without(suppressed: Tensor, draw: Callable[[Tensor], Draw], logits: Tensor, temperature: float) -> Draw:
    """Call `draw` on the `(B, V)` logits, which are overwritten, so that it never takes one of the `suppressed` ids."""
    scores = logits.index_select(1, suppressed).float() / temperature
    tokens, logps, entropy = draw(logits.index_fill_(1, suppressed, -torch.inf))
    allowed_score = logits.gather(1, tokens[:, None]).float() / temperature - logps[:, None]
    # A draw from the whole vocabulary first chooses between the allowed tokens as one, and each suppressed token.
    log_shares = torch.cat([allowed_score, scores], dim=1).log_softmax(dim=1)
    shares = log_shares.exp()
    return tokens, logps + log_shares[:, 0], shares[:, 0] * entropy + torch.special.entr(shares).sum(dim=1)
