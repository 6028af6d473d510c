"""Counts what one checkpointed layer costs a GPU in a forward and backward pass, plain and compiled. It needs no GPU.

    python -m benchmarks.work.layer_counts

The layer has the shape of Qwen2.5-1.5B's, in bf16. Inductor writes Triton kernels for it as for an H100, and they are
counted and not run. Attention is left out, since it is the same on both sides. A kernel's bytes are those of its
arguments, so a tensor that is updated in place counts twice only on the plain side.
"""

import re
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import peft
import torch
import transformers
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trl_ext.fast.compiling import LayerCompiler
from trl_ext.fast.routing import route_attention

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
counts = Counter()


def record(tensors):
    counts["kernels"] += 1
    counts["bytes"] += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors if torch.is_tensor(x))


class CountOperators(TorchDispatchMode):
    """Counts torch's own operators. It skips the arithmetic of products, which would take minutes on a CPU."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(operator).startswith(("aten.mm.", "aten.addmm.")):
            rows, weight = args[-2:]
            result = kwargs["out"] if "out" in kwargs else rows.new_empty(len(rows), weight.shape[1])
            counts["flops"] += 2 * rows.numel() * weight.shape[1]
        else:
            result = operator(*args, **kwargs)
        if not operator.is_view and not re.search("empty|_unsafe_view", str(operator)):
            record(tree_leaves((args, result)))
        return result


class NoAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value):
        ctx.save_for_backward(query, key, value)
        return query.new_empty(query.shape[2], query.shape[1], query.shape[3])

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.empty_like, ctx.saved_tensors))


@contextmanager
def count_triton_kernels():
    """Has Inductor plan for a GPU though the tensors are on the CPU, and count each launch in place of running it."""
    kernel = SimpleNamespace(run=lambda *arguments, **_: record(arguments))
    patches = {
        "torch._inductor.async_compile.AsyncCompile.triton": lambda *_, **__: kernel,
        "torch._inductor.runtime.hints.DeviceProperties.create": lambda _: H100,
        "torch._inductor.fx_passes.post_grad.is_gpu": lambda _: True,
        "torch.utils._triton.triton_hash_with_backend": lambda: "",
    }
    with ExitStack() as stack:
        stack.enter_context(torch._inductor.config.patch(cpu_backend="triton", force_disable_caches=True))
        for name, replacement in patches.items():
            stack.enter_context(mock.patch(name, replacement))
        yield


def build_model(adapter, **shape):
    config = transformers.Qwen2Config(vocab_size=8, num_hidden_layers=1, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = (peft.get_peft_model(model, adapter) if adapter else model).train()
    model.activation_checkpointing_enable()
    return model


def run_layer(model, compiler, tokens, counter):
    """Return the counts of one pass, with the most bytes that it held at once."""
    decoder, positions = model.get_decoder(), torch.arange(tokens)[None]
    hidden = torch.zeros(1, tokens, model.config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    layout = SimpleNamespace(attend=lambda layer, query, key, value, *_: NoAttention.apply(query, key, value))
    inputs = {"position_embeddings": decoder.rotary_emb(hidden, positions), "trl_ext_layout": layout}
    for weight in model.parameters():
        weight.grad = None
    counts.clear()
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with route_attention(model), compiler.use() if compiler else nullcontext(), profiler, counter:
        with torch.autocast("cpu", torch.bfloat16):
            output = decoder.layers[0](hidden, **inputs)
        output.backward(torch.empty_like(output))
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return counts + Counter(peak=max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")))


def count_layer(adapter, compiled, tokens=4096, **shape):
    """Return the kernels of a pass, and the bytes moved, the FLOPs and the peak bytes that each token adds."""
    model = build_model(adapter, **SHAPE | shape)
    compiler = LayerCompiler(model) if compiled else None
    with count_triton_kernels():
        run_layer(model, compiler, 16, nullcontext())
        short, long = (run_layer(model, compiler, length, CountOperators()) for length in (tokens, 2 * tokens))
    assert not compiled or (compiler.problem, compiler.num_graphs) == (None, 2)
    return {"kernels": long["kernels"]} | {
        key: (long[key] - short[key]) // tokens for key in ("bytes", "flops", "peak")
    }


def main():
    adapters = {
        "LoRA": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        "LoRA with dropout": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", lora_dropout=0.05),
        "all weights": None,
    }
    print("| trained | layer | kernels | kB moved for a token | MFLOP for a token | peak kB for a token |")
    print("|---|---|---|---|---|---|")
    for name, adapter in adapters.items():
        for side in ("plain", "compiled"):
            kernels, moved, flops, peak = count_layer(adapter, side == "compiled").values()
            print(
                f"| {name} | {side} | {kernels} | {moved / 1e3:,.0f} | {flops / 1e6:.0f} | {peak / 1e3:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
