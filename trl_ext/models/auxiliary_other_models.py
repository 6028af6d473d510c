"""The models that plugins read besides the policy: loading them, and running them without gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from trl_ext import tasks
from trl_ext.api.plugin_models import Frozen
from trl_ext.backend.records import Backend, Model
from trl_ext.errors import UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.models.auxiliary import PolicyCopies
from trl_ext.models.forward import ForwardRunner
from trl_ext.models.log_probs_reading import InferenceModel, compute_log_probs
from trl_ext.models.remote import ServedModel
from trl_ext.pipeline.batch import split_evenly
from trl_ext.pipeline.compatibility_other_models import INITIAL_POLICY, ModelTable


class AuxiliaryModels:
    """Each is known by its key in the run's `ModelTable`."""

    def __init__(self, backend: Backend, forward: ForwardRunner, table: ModelTable) -> None:
        self._backend, self._forward = backend, forward
        self._loaded: dict[str, Model] = {}
        self._served: dict[str, ServedModel] = {}
        moving = {key: model for key, model in table.models.items() if not isinstance(model, Frozen)}
        if moving:
            backend.weights.check_snapshots_supported(table.owner(next(iter(moving))))
        self.copies = PolicyCopies(backend, moving)
        for key, model in table.models.items():
            if isinstance(model, Frozen) and model.source is not None:
                if model.is_served:
                    self._served[key] = ServedModel(model.source)
                else:
                    self._loaded[key] = backend.weights.load_frozen_model(tasks.resolve_model_path(model.source))

    def compute_logps(
        self, key: str, rows: Sequence[RolloutInput], temperature: float | None = None
    ) -> list[NDArray[np.float32]]:
        """Each row's log-probs, on every rank."""
        if key in self._served:
            return self._ask_server(key, rows, temperature)
        if not rows:
            return []
        with self.open(key, rows) as reader, self._backend.policy.use_temperature(temperature, reader.model):
            return [logps for logps, _ in compute_log_probs(self._backend, self._forward, reader, rows)]

    @contextmanager
    def open(self, key: str, rows: Sequence[RolloutInput]) -> Iterator[InferenceModel]:
        """The model, ready to read any of these rows. Every rank must give the same."""
        policy = self._backend.policy
        if key in self._served:
            raise UsageError(f"The model {key} is a server, which gives no whole distributions. Name its folder.")
        if key in self._loaded:
            with policy.no_grad_model(reference=False):
                yield self._stranger(key, rows)
        elif key == INITIAL_POLICY:
            with policy.no_grad_model(reference=True) as model:
                yield InferenceModel(model)
        else:
            with self.copies.swap_into_policy(key), policy.no_grad_model(reference=False) as model:
                yield InferenceModel(model)

    def _stranger(self, key: str, rows: Sequence[RolloutInput]) -> InferenceModel:
        """The fast paths were tried on the policy alone, so a model of its own reads padded rows."""
        policy, model = self._backend.policy, self._loaded[key]
        config = policy.unwrap(model).config
        if config.model_type != policy.model.config.model_type and any(row.images for row in rows):
            raise UsageError(
                f"The model {key} is a {config.model_type}, and cannot read images that were prepared for the policy's "
                f"{policy.model.config.model_type}. Choose one of the policy's architecture."
            )
        size = config.get_text_config().vocab_size
        is_narrower = size < policy.model.config.get_text_config().vocab_size
        return InferenceModel(model, is_tried=False, vocabulary=size if is_narrower else None)

    def _ask_server(
        self, key: str, rows: Sequence[RolloutInput], temperature: float | None
    ) -> list[NDArray[np.float32]]:
        if temperature not in (None, 1):
            raise UsageError(f"The model {key} is a server, which gives log-probs at temperature 1 alone.")
        ranks = self._backend.ranks
        with ranks.propagate_errors():
            own = self._served[key].compute_logps(split_evenly(rows, ranks.count)[ranks.index])
        return ranks.gather([np.array(logps, dtype=np.float32) for logps in own])
