"""What token weighting asks of a device, counted in a step of the real trainer with EDGE and Clip-Cov.

A pass is counted without its model: from the log-probs to the loss and back to their gradient, with the uploads and the
metrics. The rest of the token weighting is counted apart: EDGE, Clip-Cov's choice of tokens, and reading metrics.
"""

import io
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

from benchmarks.work import counting
from tests.helpers import pretend_device
from trl_ext.backend.loop import TrlLoop
from trl_ext.models import log_probs
from trl_ext.models.forward import ForwardRunner
from trl_ext.pipeline import token_hooks
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.testing import make_trainer, tiny_model
from trl_ext.training.step import StepRunner
from trl_ext.utils import distributed

MICRO_BATCH, PROMPT_TOKENS = 8, 10
BASELINE = 172.2
"""`count().launches_per_pass` at commit fb1f24c: 700 launches in five passes, and 161 for the rest."""

_PARTS = {
    "passes": [(TrlLoop, "backward")],
    "rest": [
        *((StepRunner, name) for name in ("_run_and_log_passes", "_raise_plugin_errors", "_log_plugin_metrics")),
        (token_hooks, "compute_batch_weights"),
        (Pipeline, "_shape_advantages"),
    ],
    "model": [(ForwardRunner, "run")],
    None: [(log_probs, "compute_log_probs")],
}
"""The functions in which each part of the count is made. The innermost call decides, and None is not counted."""


class Counts(NamedTuple):
    passes: int
    launches: Counter
    """For each of `_PARTS`: the operators that compute on the device, or copy to it or from it."""
    waits: Counter
    """The same for reads of the device, and for copies to it that block."""

    @property
    def launches_per_pass(self):
        """Without the model's, and with the rest shared among the passes."""
        return (self.launches["passes"] + self.launches["rest"]) / self.passes


def _is_launch(operator, *tensors):
    """Views and allocations launch nothing."""
    if operator.is_view or operator is torch.ops.aten._unsafe_view.default or "empty" in str(operator):
        return False
    return any(isinstance(tensor, pretend_device.OnDevice) for tensor in tree_leaves(tensors))


class _Counter(TorchDispatchMode, TrainerCallback):
    """Counts for the current `part`, unless that is None."""

    def __init__(self):
        super().__init__()
        self.part, self.passes, self.launches, self.waits = None, 0, Counter(), Counter()

    def on_step_begin(self, *args, **kwargs):  # only the last step counts, which has no checks of the start-up
        self.passes, self.launches, self.waits = 0, Counter(), Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if self.part and _is_launch(operator, args, result):
            self.launches[self.part] += 1
        return result

    def switch(self, part):
        """Count for another part from here on, and return the one before."""
        if self.part:
            self.waits[self.part] += pretend_device.waits.total()
            self.launches[self.part] += pretend_device.waits["a copy"]  # `torch.tensor` passes this mode by
        pretend_device.waits.clear()
        before, self.part = self.part, part
        return before

    def during(self, owner, name, part):
        """Return a patch that counts for `part` during each call of the owner's function."""
        function = getattr(owner, name)

        def counted(*args, **kwargs):
            before = self.switch(part)
            result = function(*args, **kwargs)
            self.switch(before)
            if owner is ForwardRunner and before == "passes":
                self.passes += 1
                result.logps.register_hook(self._enter_the_model)
            return result

        return mock.patch.object(owner, name, counted)

    def _enter_the_model(self, _):
        self.switch("model")


def count(scope="batch", **settings):
    """Return the `Counts` of a run's second step, on 128 given rollouts. This process must have the pretend device."""
    (rows, rewards), counter = counting.batch(PROMPT_TOKENS), _Counter()
    given = {"prompt_ids": [list(r.prompt_ids) for r in rows], "completion_ids": [list(r.completion_ids) for r in rows]}
    trainer = make_trainer(
        [str(group) for group in range(counting.GROUPS)],
        model=tiny_model(num_hidden_layers=1),
        plugins=["edge-advantage", {"clip-cov": {"scope": scope, "ratio": 0.01}}],
        reward_funcs=lambda **_: rewards,
        rollout_func=lambda *_: given | {"logprobs": None},
        num_generations=counting.ROLLOUTS,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=len(rows) // MICRO_BATCH,
        max_completion_length=max(len(row.completion_ids) for row in rows),
        callbacks=[counter],
        max_steps=2,
        use_cpu=False,
        **settings,
    )
    with ExitStack() as stack, redirect_stdout(io.StringIO()), counter:
        for part, functions in _PARTS.items():
            for owner, name in functions:
                stack.enter_context(counter.during(owner, name, part))
        trainer.train()
    assert not any(outcome.idle_reason for outcome in trainer.outcomes)
    return Counts(counter.passes, counter.launches, counter.waits)


def launches_over_baseline():
    """Count in a new process, since the pretend device cannot be removed from one."""
    context = distributed.get_process_context(["trl_ext.testing"])
    with ProcessPoolExecutor(1, context, pretend_device.install) as process:
        return process.submit(count).result().launches_per_pass / BASELINE
