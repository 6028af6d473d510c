"""Divergences between the student's and the teacher's top-k log-probs, which lie along the last axis."""

import math

import torch
from torch import Tensor

_MOST_LOG_MASS = -1e-7
"""Keeps the tail's probability above 0 when the top k sum to 1, or to slightly more through rounding."""


def with_tail(top_logps: Tensor) -> Tensor:
    """Append one more log-prob, for all the other tokens together."""
    log_mass = top_logps.logsumexp(dim=-1, keepdim=True).clamp(max=_MOST_LOG_MASS)
    return torch.cat([top_logps, (-log_mass.expm1()).log()], dim=-1)


def divergence(student: Tensor, teacher: Tensor, mix: float, cap: float | None) -> Tensor:
    """Compute the divergence that `trl_ext.Divergence` defines, over only these entries."""
    if mix == 1:
        terms = _kl_terms(student, teacher)
    elif mix == 0:
        terms = _kl_terms(teacher, student)
    else:
        mixture = torch.logaddexp(student + math.log(1 - mix), teacher + math.log(mix))
        terms = (1 - mix) * _kl_terms(student, mixture) + mix * _kl_terms(teacher, mixture)
    if cap is not None:
        terms = terms.clamp(max=cap)
    return terms.sum(dim=-1)


def _kl_terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return each entry's term of KL(p‖q)."""
    return log_p.exp() * (log_p - log_q)
