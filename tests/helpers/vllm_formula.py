"""The update of a run on a vLLM server, written out plainly: under truncated sampling, a batch ahead, or both."""

import copy
import math

import torch

from tests.helpers.vllm_server import find_candidates
from trl_ext.testing import PlainPolicy, standardise

TRUNCATED = {"top_k": 20, "top_p": 0.9}


class Formula:
    """Follows the batches that a `Recorder` saw. It takes only their tokens, rewards and origins from them.

    Args:
        drift: What the server adds to its log-probs.
        prompts_ahead: How many of a later batch's first groups were sampled before the previous update.
    """

    def __init__(self, model=None, temperature=1.0, drift=0.0, prompts_ahead=0, top_k=0, top_p=1.0):
        self.policy = PlainPolicy(model)
        self._temperature, self._drift, self._prompts_ahead = temperature, drift, prompts_ahead
        self._filters = top_k, top_p
        self._earlier_model, self._stored = None, {}
        self.kinds = set()

    def update(self, recorder):
        for drawn, trained in zip(recorder.drawn, recorder.trained, strict=True):
            is_first = self._earlier_model is None
            lagging = {row.id for group in drawn[: 0 if is_first else self._prompts_ahead] for row in group.rollouts}
            terms = [
                self._loss(row, advantage, row.id in lagging)
                for group in trained
                for row, advantage in zip(group.rollouts, standardise(group.total_rewards), strict=True)
            ]
            for row in (row for group in drawn for row in group.rollouts):
                self._stored[row.id] = self._behaviour(row, row.id in lagging)
            self._earlier_model = copy.deepcopy(self.policy.model)
            self.policy.step(torch.cat(terms).mean())
        return self.policy.update

    def _loss(self, row, advantage, lags):
        """PPO's loss of each token."""
        kind = "lagging" if lags and row.origin == "policy" else row.origin
        self.kinds.add(kind)
        weight = 1.0
        if kind == "lagging":
            candidates = self._candidates(self._earlier_model, row)
            log_ratio = self._logps(self.policy.model, row, candidates) - self._reported(row, candidates)
        elif kind == "policy":
            logps = self._logps(self.policy.model, row, self._candidates(self.policy.model, row))
            log_ratio, weight = logps - logps.detach(), math.exp(-self._drift * len(logps))
        else:
            logps = self._logps(self.policy.model, row)
            log_ratio = logps - (self._stored[row.id] if kind == "replay" else logps.detach())
        ratio = log_ratio.exp()
        return -weight * torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)

    def _behaviour(self, row, lags):
        """What a replay of the row is compared with: the sampler's log-probs, over the whole vocabulary."""
        logps = self._logps(self.policy.model, row).detach()
        if not lags:
            return logps
        candidates = self._candidates(self._earlier_model, row)
        return self._reported(row, candidates) + logps - self._logps(self.policy.model, row, candidates).detach()

    def _reported(self, row, candidates):
        return self._logps(self._earlier_model, row, candidates).detach() + self._drift

    def _candidates(self, model, row):
        if self._filters == (0, 1.0):
            return None
        return find_candidates(self._logits(model, row), list(row.completion_ids), *self._filters)

    def _logps(self, model, row, candidates=None):
        logits = self._logits(model, row)
        logits = logits if candidates is None else logits.masked_fill(~candidates, -torch.inf)
        return logits.log_softmax(dim=1)[range(len(logits)), row.completion_ids]

    def _logits(self, model, row):
        logits = model(torch.tensor([row.prompt_ids + row.completion_ids])).logits
        return logits[0, len(row.prompt_ids) - 1 : -1] / self._temperature
