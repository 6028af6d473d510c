"""A reference to write a method's formula against: one row at a time, from full logits, in float64."""

import copy
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trl_ext.testing.models import tiny_model, tiny_tokenizer
from trl_ext.testing.training import LEARNING_RATE, weights
from trl_ext.testing.vision import tiny_processor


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

    def turn_logps(self, question: str, texts: Sequence[str], image: Any = None) -> list[Tensor]:
        """For each turn of an episode, as `logps`. `texts` holds a turn, its tool's result, the next turn, and so on.

        For an `image`, build the policy from the trainer's vision-language model.
        """
        picture, pixels = "", {}
        if image is not None:
            seen = tiny_processor()(images=[image], text=["<image>"], return_tensors="pt")
            picture, pixels = "<image>" * seen["input_ids"].shape[1], {"pixel_values": seen["pixel_values"].double()}
        encode = tiny_processor().tokenizer.encode if picture else self._tokenizer.encode
        ids, spans = encode(f"u:{picture}{question}<eos>a:"), []
        for i, text in enumerate(texts):
            new = encode(f"t:{text}<eos>a:" if i % 2 else f"{text}<eos>")
            if i % 2 == 0:
                spans.append((len(ids), len(ids) + len(new)))
            ids += new
        distributions = self.model(input_ids=torch.tensor([ids]), **pixels).logits[0].log_softmax(dim=1)
        return [distributions[torch.arange(start - 1, end - 1), ids[start:end]] for start, end in spans]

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
