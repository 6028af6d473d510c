"""The fast path `one_pass_head`: the trainer's head, with our kernel in it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from trl_ext.backend.records import Backend, Model
from trl_ext.errors import UsageError
from trl_ext.kernels.comparing import HeadInputs
from trl_ext.kernels.head import trainable_head
from trl_ext.kernels.head_tiles import LogitTransform
from trl_ext.kernels.head_training import GatherWeights
from trl_ext.utils.patching import patch_attributes

_RAMP = (-4096.0, -32.0, -1.0, 1.0, 4.0, 32.0, 4096.0)
"""Outputs of a head: below the usual caps, near them, and far beyond. Each is exact in half precision."""
_ROUNDING = 0.02
"""A model may scale and cap in bf16. That rounds up to five times, each time by at most 2⁻⁸."""


class OnePassHead:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def use_kernel(self) -> AbstractContextManager[None]:
        """Within it, each of the policy's forward passes uses our kernel. The backward pass may come later."""
        return self._backend.policy.use_head_kernel(trainable_head)

    @contextmanager
    def use_kernel_with_callback(
        self, watch: Callable[[HeadInputs, GatherWeights], None], tokens: int
    ) -> Iterator[None]:
        """As `installed`, for one pass that scores this many tokens. `watch` gets what the kernel does."""
        seen = []

        def kernel(
            hidden: Tensor,
            weight: Tensor,
            targets: Tensor,
            bias: Tensor | None,
            curve: LogitTransform,
            gathering: GatherWeights,
        ) -> tuple[Tensor, Tensor]:
            seen.append(len(hidden))
            if seen == [tokens]:
                watch(HeadInputs(hidden, weight, bias, curve), gathering)
            return trainable_head(hidden, weight, targets, bias, curve, gathering)

        with self._backend.policy.use_head_kernel(kernel):
            yield
        if seen != [tokens]:
            raise UsageError(
                "A plugin compares two models at the trainer's head, and this trainer computes log-probs in another "
                "way. Use trl_ext.GRPOTrainer's own."
            )

    @torch.no_grad()
    def check_logit_transform(self, model: Model, ids: tuple[int, ...]) -> None:
        """The model must scale and cap its logits as the kernel does, and do nothing else to them.

        Only large logits reveal a cap. So fixed numbers stand in for the head's output, and nothing is left to chance.
        """
        policy, tokens = self._backend.policy, torch.tensor([ids], device=self._backend.device)
        curve, ramp = self._curve(model, tokens), torch.tensor(_RAMP, device=tokens.device)
        head = policy.unwrap(model).get_output_embeddings()
        with patch_attributes(head, forward=lambda hidden: ramp.repeat(*hidden.shape[:-1], 1)), policy.autocast():
            logits = model(input_ids=tokens, use_cache=False).logits[0, -1].float() / policy.temperature
        capped = ramp if curve.cap is None else curve.cap * (ramp / curve.cap).tanh()
        if not torch.allclose(logits, curve.scale * capped, rtol=_ROUNDING):
            raise NotImplementedError("the model does not scale and cap its logits as its config says")

    def _curve(self, model: Model, tokens: Tensor) -> LogitTransform:
        """The one that the trainer's head hands to the kernel."""
        curves = []

        def note(
            hidden: Tensor,
            weight: Tensor,
            targets: Tensor,
            bias: Tensor | None,
            curve: LogitTransform,
            gathering: GatherWeights,
        ) -> tuple[Tensor, Tensor]:
            curves.append(curve)
            return hidden.new_zeros(len(targets)), hidden.new_zeros(len(targets))

        with self._backend.policy.use_head_kernel(note):
            self._backend.policy.forward_packed(model, tokens, {"input_ids": tokens})
        return curves[0]
