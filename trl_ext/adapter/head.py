"""The fast path `one_pass_head`: the model's body, and then our kernel in the place of its head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trl_ext.adapter.protocol import Backend, Model, Output
from trl_ext.fast.packing import IGNORED
from trl_ext.kernels import one_pass_head
from trl_ext.patching import patched


class OwnHead:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def score(self, model: Model, labels: Tensor, inputs: Mapping[str, Any]) -> Output:
        """Log-probs and entropy in the shape of `labels`, which holds the token that each position predicts."""
        policy = self._backend.policy
        head, scored = policy.unwrap(model).get_output_embeddings(), labels != IGNORED
        hidden = policy.head_inputs(model, inputs)[scored]
        logps, entropy = one_pass_head(hidden, head.weight, labels[scored], head.bias, policy.temperature)

        def in_place(values: Tensor) -> Tensor:
            return values.new_zeros(labels.shape).masked_scatter(scored, values)

        return Output(in_place(logps), in_place(entropy))

    @torch.no_grad()
    def probe(self, model: Model, ids: tuple[int, ...]) -> None:
        """The kernel can follow a scale on the logits, but not a cap, which only large logits reveal."""
        ramp = torch.tensor([1.0, 1024.0], device=self._backend.device)
        head = self._backend.policy.unwrap(model).get_output_embeddings()
        with patched(head, forward=lambda hidden: hidden[..., :1] * 0 + ramp), self._backend.policy.autocast():
            logits = model(input_ids=torch.tensor([ids], device=ramp.device), use_cache=False).logits[0, -1]
        if not torch.isclose(logits[1], 1024 * logits[0], rtol=1e-5):
            raise NotImplementedError("the model does more to its logits than scale them")
