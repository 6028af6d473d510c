"""Decides whether packed passes run on compiled layers, and keeps the compiler of each model that they run."""

from contextlib import AbstractContextManager, nullcontext

from trl_ext.backend.facade import Backend
from trl_ext.backend.records import Model
from trl_ext.fast.compiling import LayerCompiler, why_compiling_is_off
from trl_ext.fast.paths import FastPaths

DEVICE_TYPES = ("cuda",)
"""Where the layers are compiled. On a CPU the matrix products take most of the time, so it would gain little."""


class CompiledLayers:
    """The compiled layers of the policy and of its reference model."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._compilers: dict[Model, LayerCompiler] = {}
        self._failure: str | None = None

    @property
    def is_on(self) -> bool:
        return self._backend.device.type in DEVICE_TYPES and self._why_off() is None

    def switch_off(self, reason: str) -> None:
        self._failure = reason

    def describe(self, paths: FastPaths) -> list[str]:
        """Return the log line that says whether the layers are compiled. On a CPU there is none."""
        if self._backend.device.type not in DEVICE_TYPES:
            return []
        reason = self._why_off() if "shared_prompt" in paths else "shared_prompt is off"
        return [f"the update's layers are not compiled: {reason}" if reason else "the update's layers are compiled"]

    def compiler_for(self, model: Model) -> LayerCompiler:
        """Return the compiler of a model that has no distributed wrapper."""
        if model not in self._compilers:
            self._compilers[model] = LayerCompiler(model)
        return self._compilers[model]

    def use(self, model: Model) -> AbstractContextManager[None]:
        """Return a context in which the model's layers run compiled, if they can."""
        return self.compiler_for(model).use() if self.is_on else nullcontext()

    def _why_off(self) -> str | None:
        if self._backend.trainer_info.setup.is_sharded:  # the self-test cannot compare gradients there
            return "FSDP or DeepSpeed manages the weights"
        return self._failure or why_compiling_is_off()
