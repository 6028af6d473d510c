"""The time and memory that trl-ext and its plugins take outside the model."""

import gc
import io
import statistics
import tempfile
import time
import tracemalloc
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import datasets
import torch
import transformers
import trl

import trl_ext
from benchmarks.speed.measuring import alternate, now, own_time, table
from benchmarks.speed.stubbed import Stub, stubbed_trainer
from benchmarks.speed.workload import ROLLOUTS, train
from trl_ext import Rollout
from trl_ext.testing import make_trainer, tiny_model
from trl_ext.trainer import get_session

# The share of a real step

PLUGINS = [
    "vade",
    {"replay": {"min_cache_to_replay": ROLLOUTS, "replay_strategy": "max_variance_k"}},
    "edge-advantage",
    "clip-cov",
]


def run_share(options):
    """Print the share of a step that the core and four plugins take."""
    with own_time() as gauge:
        trainer, steps = train(
            options, trl_ext.GRPOTrainer, 0, ROLLOUTS, steps=options.repeats + 1, gauge=gauge, plugins=PLUGINS
        )
    assert not any(outcome.idle_reason for outcome in trainer.outcomes)
    plain = steps[0][0]  # replay adds its rows from the second step on
    own = statistics.median(seconds for _, _, seconds in steps[1:])
    table(
        ["own seconds, with replayed rows", "seconds of a step without them", "share"],
        [[f"{own:.3f}", f"{plain:.2f}", f"{own / plain:.2%}"]],
    )


# Growth with ten times the work

BASE = {"rows": 64, "tokens": 16, "buffer rows": 0, "prompts": 10_000}
SIZES = {"rows": 256, "tokens": 100, "buffer rows": 4_000, "prompts": 100_000}


def own_seconds(sizes):
    """The own seconds of two steps and of saving the plugins' state."""
    model = tiny_model(hidden_size=8, num_attention_heads=2, num_hidden_layers=1, initializer_range=0.5)
    model.lm_head.bias = torch.nn.Parameter(-30.0 * (torch.arange(model.config.vocab_size) == 1))  # no end token
    trainer = make_trainer(
        datasets.Dataset.from_dict({"prompt": [f"{i}?" for i in range(sizes["prompts"])]}),
        model=model,
        plugins=PLUGINS,
        reward_funcs=lambda completions, **_: [float(row % 2) for row in range(len(completions))],
        num_generations=8,
        per_device_train_batch_size=32,
        gradient_accumulation_steps=sizes["rows"] // 32,
        max_completion_length=sizes["tokens"],
        max_steps=2,
    )
    stored = [Rollout((3,), range(3, 67), rewards={"r": 0.0}, reward=0.0, behaviour_logps=(-1.0,) * 64)] * 16
    trainer.plugins["replay"].load_state_dict(dict.fromkeys(range(-sizes["buffer rows"] // 16, 0), stored))
    with own_time() as gauge, tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        trainer.train()
        assert "group_sampler" in trainer.fast_paths  # or generation would count as own time
        start = now()
        get_session(trainer).save(Path(folder))
        return gauge() + now() - start


def peak_megabytes(sizes):
    """The peak of Python's and NumPy's allocations, which hold all of the core's and the plugins' state."""
    tracemalloc.start()
    own_seconds(sizes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def run_scaling(options):
    """Print how time and memory outside the model grow with ten times the work. The model is tiny."""
    own_seconds(BASE)  # a warm-up
    rows = []
    for name, size in SIZES.items():
        cases = {n: BASE | {name: n} for n in (size, 10 * size)}
        results = alternate(
            {n: partial(lambda sizes, _: [own_seconds(sizes)], case) for n, case in cases.items()}, options.repeats
        )
        seconds, memory = [results[n][0] for n in cases], [peak_megabytes(case) for case in cases.values()]
        changes = [f"{a:.2f} → {b:.2f} ({b / a:.1f}×)" for a, b in (seconds, memory)]
        rows.append([name, f"{size:,} → {10 * size:,}", *changes])
    table(["ten times the", "", "own seconds", "peak MB"], rows)


# Long rollouts on a stubbed model, beside TRL

ROWS, TOKENS = 2_048, 18_000
STUBBED_PLUGINS = ["dynamic-sampling", "edge-advantage", "clip-cov"]
FAST = {"group_sampler": False}
"""As under vLLM, the plugins' log-probs take a pass without gradient."""
SIDES = {"TRL": {"trainer_class": trl.GRPOTrainer}, "trl-ext": {"plugins": STUBBED_PLUGINS, "fast": FAST}}


class StepTimer(transformers.TrainerCallback):
    """Keeps the CPU `seconds` of the step, less the stub's."""

    def __init__(self, stub):
        self._stub = stub

    def on_step_begin(self, *args, **kwargs):
        gc.collect()
        self._start = time.process_time() - self._stub.seconds

    def on_step_end(self, *args, **kwargs):
        self.seconds = time.process_time() - self._stub.seconds - self._start


def stubbed_step_seconds(side, rows):
    stub = Stub()
    step = StepTimer(stub)
    with stub.in_place(), redirect_stdout(io.StringIO()):
        stubbed_trainer(stub, rows, TOKENS, callbacks=[step], **SIDES[side]).train()
    return step.seconds


def measure_stubbed_step(options, rows=ROWS) -> tuple[float, float]:
    """TRL's seconds, and ours."""
    results = alternate(
        {side: lambda _, side=side: [stubbed_step_seconds(side, rows)] for side in SIDES}, options.repeats
    )
    return results["TRL"][0], results["trl-ext"][0]
