"""Captures the group sampler's decoding steps as CUDA graphs, and tells when they are out of date.

An eager step launches a thousand small kernels, and the GPU mostly waits for Python. A graph launches them all at once.
It runs no Python, so it keeps the addresses of its tensors and whatever the model's code decided during the capture.
"""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from trl_ext.fast.compiling import LayerCompiler

Step = Callable[[], None]
Key = TypeVar("Key", bound=Hashable)


class CapturedSteps:
    """The graphs of one model's steps, which are kept for as long as they are valid.

    A step that cannot be captured with compiled layers is captured without them. If that fails too, it runs eagerly.
    """

    def __init__(self, model: Any, is_on: bool) -> None:
        self._model = model
        self._capturer = GraphCapturer(model.device) if is_on and GraphCapturer.supports(model.device) else None
        self._compiler = None if self._capturer is None else LayerCompiler(model)
        self._graphs: dict[Hashable, Step] = {}
        self._assumptions: Hashable = None

    @property
    def is_on(self) -> bool:
        return self._capturer is not None

    @property
    def _is_compiled(self) -> bool:
        return self._compiler is not None and self._compiler.problem is None

    def describe(self) -> str:
        """Say how the steps run."""
        if self._capturer is None:
            return "eagerly"
        return f"as CUDA graphs, {'with' if self._is_compiled else 'without'} compiled layers"

    def fall_back(self, cause: str) -> None:
        """Give up compiled layers or, if there are none, graphs. The warning gives this cause."""
        tried = self.describe()
        self._forget()
        if not self._is_compiled:
            self._capturer = None
        self._compiler = None
        message = f"group_sampler cannot run its steps {tried} ({cause}). It runs them {self.describe()}, more slowly."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def get(self, steps: Mapping[Key, Step], tensors: Iterable[Tensor]) -> dict[Key, Step] | None:
        """Return a graph for each of these steps, or None if they must run eagerly.

        Args:
            steps: Steps with equal keys must do the same. They may be run here, so all their slots must be idle.
            tensors: The tensors that the steps use and that may have moved, besides the model's own.
        """
        if self._capturer is None:
            return None
        assumptions = _describe_model_state(self._model), tuple((tensor.data_ptr(), tensor.shape) for tensor in tensors)
        if assumptions != self._assumptions:
            self._forget()
            self._assumptions = assumptions
        while self._capturer is not None:
            try:
                for key, step in steps.items():
                    if key not in self._graphs:
                        with nullcontext() if self._compiler is None else self._compiler.use():
                            self._graphs[key] = self._capturer.capture(step)
                return {key: self._graphs[key] for key in steps}
            except Exception as error:  # from the compiler, the driver or the model
                self.fall_back(f"{type(error).__name__}: " + str(error).partition("\n")[0])
        return None

    def _forget(self) -> None:
        self._graphs.clear()
        if self._capturer is not None:
            self._capturer.start_new_pool()


class GraphCapturer:
    """Captures steps on one GPU. Their graphs share their working memory, so they must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self.start_new_pool()

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    def start_new_pool(self) -> None:
        """Give later graphs new working memory. torch cannot reuse a pool once all its graphs are deleted."""
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, step: Step) -> Step:
        """Run the step twice to warm it up, and return a function that replays its kernels."""
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    step()  # compiles, and runs the kernels' self-checks
                    with _forbid_waits():  # a wait during the capture itself could leave CUDA unusable
                        step()
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            # The casts of weights that autocast has cached must be neither taken into the graph nor out of it.
            torch.clear_autocast_cache()
            try:
                # Other threads, such as a data loader's and NCCL's, may go on using CUDA.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    step()
            finally:
                torch.clear_autocast_cache()
        return graph.replay


@contextmanager
def _forbid_waits() -> Iterator[None]:
    """Within the block, make any operation that waits for the GPU raise an error."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _describe_model_state(model: Any) -> Hashable:
    """Return what a graph assumes about the model: its precision, where its tensors are, and which adapters apply.

    An optimiser changes weights in place, which a graph follows. Gathering sharded weights or swapping in a teacher's
    moves them, and the step must then be captured again.
    """
    device_type = model.device.type
    state: list[Hashable] = [torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)]
    for module in model.modules():
        tensors = chain(module._parameters.values(), module._buffers.values())
        state += [(tensor.data_ptr(), tensor.dtype) for tensor in tensors if tensor is not None]
        if isinstance(module, BaseTunerLayer):
            state += [module.disable_adapters, module.merged, *module.active_adapters]
            state += getattr(module, "scaling", {}).values()
    return tuple(state)
