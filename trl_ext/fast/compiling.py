"""Runs a model's own decoder layers through `torch.compile`, which fuses their norms, rotations, casts and activations.

Attention cannot be compiled, since it depends on the lengths of the rollouts or on a cache. So a layer is compiled as
two graphs, and attention runs between them as it otherwise would. Both come from tracing the layer's `forward` with a
stand-in for attention. For the first graph the stand-in stops the layer, and hands over its arguments. For the second
it returns the result, and the compiler drops the work that led up to it. A graph break at attention would give twice
as many graphs, each compiled for whichever length came first.

Weights are inputs of the graphs, and the number of tokens is a variable. So the same two graphs serve all layers that
are alike, and every length. Dynamo compiles two more when anything else changes, such as the grad mode or the adapter.
"""

import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from trl_ext.utils.patching import patch_attributes

_STAND_IN_ATTENTION = "trl_ext_stand_in"
_TYPICAL_SIZES = (128, 4096)
"""The rows of a decoding step, and the tokens of a packed pass, for which Inductor chooses its kernels.

It would otherwise go by the first call, and a resumed run would round differently from an uninterrupted one.
"""
_MAX_GRAPHS = 32
"""A model that needs more has layers that all differ, and compiling them would cost more time than it saves."""
_DYNAMO_SETTINGS = {
    "recompile_limit": 2 * _MAX_GRAPHS,
    "suppress_errors": False,
    "optimize_ddp": False,  # it cuts a graph at DDP's buckets, which helps only if the graph is a whole model
    "skip_nnmodule_hook_guards": False,  # a layer with a hook must not use the graphs of a layer without
    "skip_fsdp_guards": False,
}
_AUTOGRAD_SETTINGS = {
    "force_non_lazy_backward_lowering": True,  # once the backward pass has begun, it is too late to fall back
    "backward_pass_autocast": "off",
    "donated_buffer": False,  # it rules out `retain_graph`
}
_INDUCTOR_SETTINGS = {
    "deterministic": True,  # timings must not choose between kernels that round differently
    "triton.mix_order_reduction": False,  # it compiles again when the length crosses a threshold
}


class LayerCompiler:
    """Compiles the decoder layers of one model, for one use: either packed passes or decoding steps.

    If a layer cannot be compiled, there is one warning, and the plain layers take over in the middle of that call.
    """

    def __init__(self, model: Any) -> None:
        self._config = model.config.get_text_config()
        self._layers = [m for m in model.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]
        self.problem: str | None = None if self._layers else "the model has no standard decoder layers"
        """The reason that the layers are not compiled, or None."""
        self.num_graphs = 0
        # Dynamo keeps graphs with a function's code, and limits their number. So each compiler has its own copy.
        run_layer = types.FunctionType(_run_layer.__code__.replace(), globals())
        self._run_compiled = torch.compile(run_layer, backend=self._compile, fullgraph=True, dynamic=False)
        AttentionInterface.register(_STAND_IN_ATTENTION, _stand_in)

    @contextmanager
    def use(self) -> Iterator[None]:
        """Within the block, run the layers compiled. Their attention must be routed (`route_attention`)."""
        with ExitStack() as stack:
            for layer in self._layers:
                if "forward" not in vars(layer):  # another library may have replaced it
                    stack.enter_context(patch_attributes(layer, forward=partial(self._forward, layer)))
            yield

    def _forward(self, layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Stand in for one layer's `forward`."""
        if self.problem or hidden.shape[:2] == (1, 1):  # a single token would need graphs of its own
            return type(layer).forward(layer, hidden, *args, **kwargs)
        run = partial(self._run_half, layer, (hidden, *args), kwargs)
        module, arguments, keywords = run(None)
        attend = type(module).forward if _has_cache(kwargs) else AttentionInterface()[self._config._attn_implementation]
        return run(attend(module, *arguments, **keywords))

    def _run_half(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], attended: Any) -> Any:
        """Return the result of `_run_layer`, compiled if possible."""
        with ExitStack() as stack:
            stack.enter_context(patch_attributes(layer, gradient_checkpointing=False))
            stack.enter_context(patch_attributes(self._config, _attn_implementation_internal=_STAND_IN_ATTENTION))
            # A cache is indexed by the layer's number, so the whole module that reads it stays outside the graphs.
            for child in layer.children() if _has_cache(kwargs) else ():
                if hasattr(child, "layer_idx"):
                    stack.enter_context(patch_attributes(child, forward=types.MethodType(_stand_in, child)))
            if self.problem is None:
                try:
                    _mark_tokens_dynamic(args[0].shape[:2], tree_leaves((args, kwargs, attended)))
                    with torch._dynamo.config.patch(_DYNAMO_SETTINGS):
                        return self._run_compiled(layer, args, kwargs, attended)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # from Dynamo, Inductor, the C compiler or the driver
                    self._give_up(getattr(error, "inner_exception", error))
            return _run_layer(layer, args, kwargs, attended)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self.num_graphs += 1
        if self.num_graphs > _MAX_GRAPHS:
            raise NotImplementedError(f"the layers need more than {_MAX_GRAPHS} different graphs")
        with torch._functorch.config.patch(_AUTOGRAD_SETTINGS):
            return _compile_graph(graph, inputs)

    def _give_up(self, error: BaseException) -> None:
        self.problem = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
        message = f"The model's layers could not be compiled, so they run more slowly: {self.problem}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compile a graph with Inductor, which keeps the result on disk for later runs."""
    compiled: Callable[..., Any] = torch._inductor.compile(graph, inputs, _INDUCTOR_SETTINGS)
    return compiled


class _ReachedAttention(Exception):
    """Stops a layer at its attention."""


def _run_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], attended: Any) -> Any:
    """Return the layer's output, given the result of its attention. Given None, return how it calls its attention."""
    exchange = [attended]
    try:
        output = type(layer).forward(layer, *args, **kwargs, trl_ext_exchange=exchange)
    except _ReachedAttention:
        return exchange[0]
    return output


def _stand_in(module: Any, *arguments: Any, trl_ext_exchange: list[Any], **keywords: Any) -> Any:
    """Take the result of attention out of `trl_ext_exchange`. If it is None, leave the arguments there instead."""
    attended = trl_ext_exchange.pop()
    if attended is None:
        trl_ext_exchange.append((module, arguments, keywords))
        raise _ReachedAttention
    return attended


def _has_cache(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None


def _mark_tokens_dynamic(shape: torch.Size, values: list[Any]) -> None:
    """Tell Dynamo that the number of tokens varies, in each tensor that has the `(rows, length)` of the layer's input.

    These are the first two dimensions, or the next two for the multimodal rotary embeddings of Qwen's vision models.
    """
    for tensor in values:
        if isinstance(tensor, Tensor) and shape in (tensor.shape[:2], tensor.shape[1:3]):
            for dim, (size, typical) in enumerate(zip(shape, _TYPICAL_SIZES, strict=True), tensor.shape[:2] != shape):
                if size > 1:
                    torch._dynamo.mark_dynamic(tensor, int(dim), hint_override=typical)
