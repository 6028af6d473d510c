"""A stand-in for CUDA graphs on a CPU: a step is traced once on fake tensors, and the trace is replayed.

As in a graph, a shape that changes, a read of a tensor's value, or a Python value that should have changed either fails
the trace or gives wrong tokens. The trace also keeps the memory that each tensor had when it was traced.
"""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from trl_ext.fast import compiling, graphs, kv_cache, sampler

_count_chunk_steps = sampler._count_chunk_steps


def chunk_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(sampler, "_count_chunk_steps", lambda _, steps: _count_chunk_steps(torch.device("cuda"), steps))


def install(monkeypatch, batch_sizes=(2, 8)):
    """Make every `Sampler` work as on a GPU, without compiled layers. Returns a list that gets each captured step."""
    captured, pools = [], []

    class Tracer:
        def __init__(self, device):
            pass

        supports = staticmethod(lambda device: True)

        def discard_graphs(self):
            pass

        def warm_up(self, step):
            assert step.buffers.sequences[2].max() <= 0, "a slot is not idle"
            step()

        def capture(self, step):
            number = step.buffers.step.clone()  # the tracer really runs an `add_` that has no fake operand
            trace = make_fx(lambda: step(), tracing_mode="fake", _allow_non_fake_inputs=True)()
            step.buffers.step.copy_(number)
            for node in trace.graph.find_nodes(op="get_attr"):
                tensor = getattr(trace, node.target)
                if not any(tensor is pool for pool in pools):  # the Triton kernel looks the pool's address up
                    delattr(trace, node.target)
                    setattr(trace, node.target, tensor.detach())
            captured.append(step)
            return trace

    class NoCompiler(compiling.LayerCompiler):
        def __init__(self, model):
            self.problem, self._layers = "a test", []

    class Pages(kv_cache.Pages):
        def __init__(self, key, value):
            super().__init__(key, value)
            pools.append(self.pool)

    monkeypatch.setattr(graphs, "GraphCapturer", Tracer)
    monkeypatch.setattr(graphs, "LayerCompiler", NoCompiler)
    monkeypatch.setattr(kv_cache, "Pages", Pages)
    monkeypatch.setattr(sampler, "BATCH_SIZES", batch_sizes)
    chunk_as_on_a_gpu(monkeypatch)
    return captured
