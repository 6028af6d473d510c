"""Runs a model's own decoder layers through `torch.compile`, which fuses their norms, rotations, casts and activations.

Attention cannot be compiled, since it depends on the lengths of the rollouts or on a cache. So a layer is compiled in
two halves, and attention runs between them as it otherwise would. Both halves come from tracing the layer's `forward`
with a stand-in for attention. For the first, the stand-in stops the layer and hands over its arguments. For the second
it returns the result, and the compiler drops the work that led up to it. A graph break at attention would give twice
as many graphs, each compiled for whichever length came first.

Weights are inputs of the graphs, and the number of tokens is a variable. So the same two graphs serve all layers that
are alike, and every length. Dynamo compiles two more when anything else changes, such as the grad mode or the adapter.

With gradient checkpointing, a layer keeps only its input, as in transformers. The second half is checkpointed inside
its graph, so that the backward pass recomputes only what it needs. That leaves out the MLP's last matrix product.
"""

import operator
import os
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from trl_ext.fast.recomputing import borrow_from_checkpoint
from trl_ext.utils.patching import patch_attributes

_OLDEST_TORCH = "2.11"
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
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # an attention layer sets and resets a global variable
}
_AUTOGRAD_SETTINGS = {
    "force_non_lazy_backward_lowering": True,  # once the backward pass has begun, it is too late to fall back
    "backward_pass_autocast": "off",
    "donated_buffer": False,  # it rules out `retain_graph`
    "graphsafe_rng_functionalization": False,  # it gives dropout generators of its own, which no checkpoint restores
}
_INDUCTOR_SETTINGS = {
    "deterministic": True,  # timings must not choose between kernels that round differently
    "shape_padding": False,  # it is chosen by timing too
    "triton.mix_order_reduction": False,  # it compiles again when the length crosses a threshold
}


class LayerCompiler:
    """Compiles the decoder layers of one model, for one use: either packed passes or decoding steps.

    If a layer cannot be compiled, there is one warning, and the plain layers take over in the middle of that call.
    """

    def __init__(self, model: Any) -> None:
        self._config = model.config.get_text_config()
        layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
        self._hub_modules_by_layer = {layer: _find_hub_modules(layer) for layer in layers}
        self.problem = why_compiling_is_off()
        """The reason that the layers are not compiled, or None."""
        if not layers or any("forward" in vars(layer) for layer in layers):
            self.problem = "the model's decoder layers are not transformers' own"
        self._backend = _CountingBackend()
        # Dynamo keeps graphs with a function's code, and limits their number. So each compiler has its own copy.
        run_half = types.FunctionType(_run_half.__code__.replace(), globals())
        self._run_compiled_half = torch.compile(run_half, backend=self._backend, fullgraph=True, dynamic=False)
        AttentionInterface.register(_STAND_IN_ATTENTION, _stand_in)

    @property
    def num_graphs(self) -> int:
        """The number of graphs that have been compiled, or read from Inductor's cache on disk."""
        return self._backend.num_graphs

    def first_trained_weights(self) -> list[Tensor]:
        """Return the trainable weights of the first layer that has any."""
        by_layer = ([w for w in layer.parameters() if w.requires_grad] for layer in self._hub_modules_by_layer)
        return next(filter(None, by_layer), [])

    @contextmanager
    def use(self, always_checkpoint: bool = False) -> Iterator[None]:
        """Within the block, run the layers compiled. The backward pass may run after the block has ended.

        Their attention must be routed (`route_attention`), unless they are given a transformers cache.

        Args:
            always_checkpoint: Run the layers as with gradient checkpointing, even if the model does not have it on.
        """
        with ExitStack() as stack:
            for layer in self._hub_modules_by_layer if self.problem is None else ():
                forward = partial(self._forward, layer, always_checkpoint or layer.gradient_checkpointing)
                stack.enter_context(patch_attributes(layer, forward=forward))
            yield

    def _forward(self, layer: Any, checkpoints: bool, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for one layer's `forward`."""
        run_plain = partial(type(layer).forward, layer, hidden, *args, **kwargs)
        if self.problem or hidden.shape[:2] == (1, 1):  # a single token would need graphs of its own
            return run_plain()
        if hidden.requires_grad != torch.is_grad_enabled():  # the first layer must not need graphs of its own
            if torch.is_grad_enabled() and not any(weight.requires_grad for weight in layer.parameters()):
                with torch.no_grad():
                    return self._forward(layer, checkpoints, hidden, *args, **kwargs)
            hidden = hidden.detach().requires_grad_(torch.is_grad_enabled())
        run_half = partial(self._run_half, layer, args, kwargs)
        attention = None if _has_cache(kwargs) else AttentionInterface().get(self._config._attn_implementation)

        def attend(states: Tensor) -> Any:
            module, arguments, keywords = run_half(states, None)
            return (attention or type(module).forward)(module, *arguments, **keywords)

        try:
            if checkpoints and torch.is_grad_enabled():
                own_checkpoint = getattr(layer, "_gradient_checkpointing_func", checkpoint)  # it may offload
                with borrow_from_checkpoint(own_checkpoint, lambda x: attend(x)[0], hidden) as (states, output):
                    return run_half(states, (output, None), recompute=True)
            attended = attend(hidden)
            if attention is None:  # the cache has moved on, so from here on only the second half may run again
                run_plain = partial(run_half, hidden, attended, compiled=False)
            return run_half(hidden, attended)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # from Dynamo, Inductor, the C compiler or the driver
            cause = getattr(error, "inner_exception", error)
            problem = f"{type(cause).__name__}: " + str(cause).strip().partition("\n")[0]
        output = run_plain()  # raises the error again, unless it came from compiling
        self.problem = problem
        warnings.warn(f"The model's layers run uncompiled, since compiling failed: {problem}", RuntimeWarning, 2)
        return output

    def _run_half(
        self,
        layer: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        hidden: Tensor,
        attended: Any,
        recompute: bool = False,
        compiled: bool = True,
    ) -> Any:
        """Put the stand-ins in place, and return the result of the function `_run_half`."""
        forwards = {module: type(module).forward for module in self._hub_modules_by_layer[layer]}
        forwards = {module: forward for module, forward in forwards.items() if "forward" in vars(module)}
        if _has_cache(kwargs):  # it is indexed by the layer's number, so the whole module that reads it stays outside
            forwards |= {child: _stand_in for child in layer.children() if hasattr(child, "layer_idx")}
        with ExitStack() as stack:
            stack.enter_context(patch_attributes(layer, gradient_checkpointing=False))
            stack.enter_context(patch_attributes(self._config, _attn_implementation_internal=_STAND_IN_ATTENTION))
            stack.enter_context(torch._dynamo.config.patch(_DYNAMO_SETTINGS))
            for module, forward in forwards.items():
                stack.enter_context(patch_attributes(module, forward=types.MethodType(forward, module)))
            args = (hidden, *args)
            _mark_tokens_dynamic(hidden.shape[:2], tree_leaves((args, kwargs, attended)))
            return (self._run_compiled_half if compiled else _run_half)(layer, args, kwargs, attended, recompute)


class _CountingBackend:
    """Compiles Dynamo's graphs. Dynamo never lets go of a backend, so this must not refer to the model."""

    num_graphs = 0

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        if self.num_graphs == _MAX_GRAPHS:
            raise NotImplementedError(f"the layers need more than {_MAX_GRAPHS} different graphs")
        self.num_graphs += 1
        if torch.is_grad_enabled():
            for module in graph.modules():  # a checkpoint's body is a module of its own
                if isinstance(module, torch.fx.GraphModule):
                    _scale_lora_weights(module)
        with torch._functorch.config.patch(_AUTOGRAD_SETTINGS):
            return _compile_graph(graph, inputs)


def _scale_lora_weights(module: torch.fx.GraphModule) -> None:
    """Move LoRA's scaling from the output of each B matrix onto the matrix.

    The backward pass would otherwise hold a scaled copy of the gradient of each output, which raises its peak memory.
    """
    graph = module.graph
    for scaled in graph.find_nodes(op="call_function", target=operator.mul):
        product, scaling = scaled.args
        if getattr(product, "target", None) is not torch.nn.functional.linear or not isinstance(scaling, int | float):
            continue
        if product.args[2:] == (None,) and "lora_b" in product.args[1].name.lower() and len(product.users) == 1:
            with graph.inserting_before(product):
                product.update_arg(1, graph.call_function(operator.mul, (product.args[1], scaling)))
            scaled.replace_all_uses_with(product)
            graph.erase_node(scaled)
    module.recompile()


def _compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compile a graph with Inductor, which keeps the result on disk for later runs."""
    compiled: Callable[..., Any] = torch._inductor.compile(graph, inputs, _INDUCTOR_SETTINGS)
    return compiled


class _ReachedAttention(Exception):
    """Stops a layer at its attention."""


def _run_half(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], attended: Any, recompute: bool) -> Any:
    """Return the layer's output, given the result of its attention. Given None, return how it calls its attention."""

    def run() -> Any:
        exchange = [attended]
        try:
            output = type(layer).forward(layer, *args, **kwargs, trl_ext_exchange=exchange)
        except _ReachedAttention:
            return exchange[0]
        if exchange:
            raise NotImplementedError("a layer has no attention")
        return output

    return checkpoint(run, use_reentrant=False) if recompute else run()


def _stand_in(module: Any, *arguments: Any, trl_ext_exchange: list[Any], **keywords: Any) -> Any:
    """Take the result of attention out of `trl_ext_exchange`. If it is None, leave the arguments there instead."""
    attended = trl_ext_exchange.pop()  # raises if a layer attends twice
    if attended is None:
        trl_ext_exchange.append((module, arguments, keywords))
        raise _ReachedAttention
    return attended


def why_compiling_is_off() -> str | None:
    """Return the reason that no model's layers are compiled in this process, or None."""
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCH_COMPILE_DISABLE or TORCHDYNAMO_DISABLE is set"
    if torch.__version__ < _OLDEST_TORCH:
        return f"compiling them needs torch {_OLDEST_TORCH} or later"
    return None


def _has_cache(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("cache") is not None or kwargs.get("past_key_values") is not None


def _find_hub_modules(layer: Any) -> list[Any]:
    """Return the norms, activations and rotations whose `forward` a kernel from the Hub may replace.

    Inductor can fuse only their own `forward` with its neighbours, so that is what is compiled.
    """
    functions = [function for module in layer.modules() for function in getattr(module, "_kernel_funcs", {}).values()]
    modules = [module for module in (*layer.modules(), *functions) if hasattr(module, "kernel_layer_name")]
    return [module for module in modules if not list(module.children())]


def _mark_tokens_dynamic(shape: torch.Size, values: list[Any]) -> None:
    """Tell Dynamo that the number of tokens varies, in each tensor that has the `(rows, length)` of the layer's input.

    These are the first two dimensions, or the next two for the multimodal rotary embeddings of Qwen's vision models.
    """
    for tensor in values:
        if isinstance(tensor, Tensor) and shape in (tensor.shape[:2], tensor.shape[1:3]):
            first = 0 if tensor.shape[:2] == shape else 1
            for dim, (size, typical) in enumerate(zip(shape, _TYPICAL_SIZES, strict=True), first):
                if size > 1:
                    torch._dynamo.mark_dynamic(tensor, dim, hint_override=typical)
