"""The time of a step outside the model, on long rows: stock TRL's, and ours with three plugins."""

import gc
import io
import time
from contextlib import redirect_stdout

import transformers
import trl

from benchmarks.speed.measuring import alternate
from benchmarks.speed.stubbed import Stub, stubbed_trainer

ROWS, TOKENS = 2_048, 18_000
PLUGINS = ["dynamic-sampling", "edge-advantage", "clip-cov"]
FAST = {"group_sampler": False}
"""As under vLLM, the plugins' log-probs take a pass without gradient."""
SIDES = {"TRL": {"trainer_class": trl.GRPOTrainer}, "trl-ext": {"plugins": PLUGINS, "fast": FAST}}


class Step(transformers.TrainerCallback):
    """Keeps the CPU `seconds` of the step, less the stub's."""

    def __init__(self, stub):
        self._stub = stub

    def on_step_begin(self, *args, **kwargs):
        gc.collect()
        self._start = time.process_time() - self._stub.seconds

    def on_step_end(self, *args, **kwargs):
        self.seconds = time.process_time() - self._stub.seconds - self._start


def seconds(side, rows):
    stub = Stub()
    step = Step(stub)
    with stub.in_place(), redirect_stdout(io.StringIO()):
        stubbed_trainer(stub, rows, TOKENS, callbacks=[step], **SIDES[side]).train()
    return step.seconds


def measure(options, rows=ROWS) -> tuple[float, float]:
    """TRL's seconds, and ours."""
    results = alternate({side: lambda _, side=side: [seconds(side, rows)] for side in SIDES}, options.repeats)
    return results["TRL"][0], results["trl-ext"][0]
