"""A reference to write a method's formula against: one row at a time, from full logits, in float64."""

import copy
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trl_ext.testing.models import tiny_model, tiny_tokenizer
from trl_ext.testing.training import LEARNING_RATE, weights


def standardise(rewards: Sequence[float]) -> list[float]:
    """GRPO's advantages for one group."""
    return [(reward - statistics.fmean(rewards)) / (statistics.stdev(rewards) + 1e-4) for reward in rewards]


class PlainPolicy:
    """A copy of the tiny model, trained by hand as `make_trainer` would train it."""

    def __init__(self, model: Any = None) -> None:
        self.model = (tiny_model() if model is None else copy.deepcopy(model)).double()
        for module in self.model.modules():  # a trainer patches `forward` with a closure over the original model
            vars(module).pop("forward", None)
        self._tokenizer = tiny_tokenizer()
        self._start = weights(self.model)

    def logps(self, prompt: str, completion: str, temperature: float = 1.0) -> Tensor:
        """Of each character of the completion, and of the end token after it."""
        distributions, ids = self._distributions(prompt, completion)
        return (distributions / temperature).log_softmax(dim=1)[torch.arange(len(ids)), ids]

    def entropy(self, prompt: str, completion: str) -> Tensor:
        distributions, _ = self._distributions(prompt, completion)
        return -(distributions.exp() * distributions).sum(dim=1)

    def step(self, loss: Any) -> None:
        """One step of gradient descent."""
        self.model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter -= LEARNING_RATE * parameter.grad

    @property
    def update(self) -> Tensor:
        """How far the weights have moved, to compare with `weight_update`."""
        return weights(self.model) - self._start

    def _distributions(self, prompt: str, completion: str) -> tuple[Tensor, list[int]]:
        before, ids = (self._tokenizer(text)["input_ids"] for text in (prompt, completion + "<eos>"))
        logits = self.model(torch.tensor([before + ids])).logits[0, len(before) - 1 : -1]
        return logits.log_softmax(dim=1), ids
