"""Captures the group sampler's decoding steps as CUDA graphs, and tells when they are out of date.

An eager step launches a thousand small kernels, and the GPU mostly waits for Python. A graph launches them all at once.
It runs no Python, so it keeps the addresses of its tensors and whatever the model's code decided during the capture.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from trl_ext.fast.compiling import LayerCompiler

Step = Callable[[], None]


class CapturedSteps:
    """The graphs of one model's steps, which are kept for as long as they are valid.

    A step that cannot be captured with compiled layers is captured without them. If that fails too, it runs eagerly.

    An optimiser changes weights in place, which a graph follows. But gathered weights, half-precision copies of weights
    and recurrent states are somewhere else in each call. A step is then captured again when it is first needed, which
    takes about as long as one eager step.
    """

    def __init__(self, model: Any, is_on: bool) -> None:
        self._model = model
        self._capturer = GraphCapturer(model.device) if is_on and GraphCapturer.supports(model.device) else None
        self._compiler = None if self._capturer is None else LayerCompiler(model)
        self._graphs: dict[Hashable, Step] = {}
        self._addresses: list[int] = []
        """Where the tensors were when `_graphs` were captured."""
        self._form: Hashable = None
        """Everything else that decides which kernels a step launches."""
        self._warmed_up: set[tuple[Hashable, Hashable]] = set()
        """Each form and key for which the step has run, so that capturing it compiles and checks nothing."""
        self._steps: Mapping[Hashable, Step] = {}
        """The steps that may be captured in the current call."""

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
        self._discard_graphs()
        self._capturer = GraphCapturer(self._model.device) if self._is_compiled else None
        self._compiler, self._warmed_up, self._steps = None, set(), {}
        message = f"group_sampler cannot run its steps {tried} ({cause}). It runs them {self.describe()}, more slowly."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def prepare(self, steps: Mapping[Hashable, Step], tensors: Iterable[Tensor]) -> None:
        """Start a call of the sampler, which may `get` these steps.

        Args:
            steps: Steps with equal keys must do the same. They may be run here, so all their slots must be idle.
            tensors: The tensors that the steps use and that may have moved, besides the model's own.
        """
        if self._capturer is None:
            return
        tensors = [*tensors, *_list_tensors(self._model)]
        addresses = [tensor.data_ptr() for tensor in tensors]
        form = _describe_settings(self._model), tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        if (addresses, form) != (self._addresses, self._form):
            self._discard_graphs()
            self._addresses, self._form = addresses, form
        while (capturer := self._capturer) is not None:
            self._steps = steps
            with self._fall_back_on_error():
                for key, step in steps.items():
                    if (form, key) not in self._warmed_up:
                        with self._use_compiled_layers():
                            capturer.warm_up(step)
                            self._graphs[key] = capturer.capture(step)
                        self._warmed_up.add((form, key))
            if self._capturer is capturer:
                break

    def get(self, key: Hashable) -> Step | None:
        """Return the graph of one of the prepared steps, or None if the step must run eagerly."""
        if key not in self._graphs and key in self._steps and self._capturer is not None:
            with self._fall_back_on_error(), self._use_compiled_layers():
                self._graphs[key] = self._capturer.capture(self._steps[key])
        return self._graphs.get(key)

    def _use_compiled_layers(self) -> AbstractContextManager[None]:
        return nullcontext() if self._compiler is None else self._compiler.use()

    @contextmanager
    def _fall_back_on_error(self) -> Iterator[None]:
        """If the block fails, fall back to a slower kind of step. A lack of memory counts only for the current call."""
        try:
            yield
        except torch.OutOfMemoryError:
            self._discard_graphs()
            self._steps = {}
            message = "group_sampler has no memory for a CUDA graph at the moment, so it samples more slowly."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        except Exception as error:  # from the compiler, the driver or the model
            self.fall_back(f"{type(error).__name__}: " + str(error).partition("\n")[0])

    def _discard_graphs(self) -> None:
        self._graphs.clear()
        if self._capturer is not None:
            self._capturer.discard_graphs()


class GraphCapturer:
    """Captures steps on one GPU. Their graphs share their working memory, so they must run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    def warm_up(self, step: Step) -> None:
        """Run the step twice, and raise if it cannot be captured."""
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    step()  # compiles, and runs the kernels' self-checks
                    with _forbid_waits():  # a wait during the capture itself could leave CUDA unusable
                        step()
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)
            torch.cuda.empty_cache()  # during the capture, torch cannot give up cached memory to make room

    def capture(self, step: Step) -> Step:
        """Return a function that replays the kernels of a step that has been warmed up. The step itself is not run."""
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would wait for the device and empty torch's memory cache, which is slow in every batch.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), ExitStack() as stack:
            if gc.isenabled():  # collecting another graph would spoil the capture
                gc.disable()
                stack.callback(gc.enable)
            # The casts of weights that autocast has cached must be neither taken into the graph nor out of it.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            # Other threads, such as a data loader's and NCCL's, may go on using CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            self._graphs.append(graph)
            stack.callback(graph.capture_end)
            step()
        return graph.replay

    def discard_graphs(self) -> None:
        """Give up all the graphs so far. None of them may be replayed afterwards.

        They go together, since deleting a graph frees a cuBLAS workspace that all graphs of its stream use (see
        https://github.com/pytorch/pytorch/issues/193402). The very first is never deleted, which keeps the pool's
        memory for later captures.
        """
        while len(self._graphs) > 1:
            self._graphs.pop().reset()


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


def _list_tensors(model: Any) -> Iterator[Tensor]:
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            yield from (tensor for tensor in table.values() if tensor is not None)


def _describe_settings(model: Any) -> Hashable:
    """Return the precision in which the model runs, and how its adapters apply."""
    device_type = model.device.type
    settings: list[Hashable] = [torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)]
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            settings += [module.disable_adapters, module.merged, *module.active_adapters]
            settings += getattr(module, "scaling", {}).values()
    return tuple(settings)
