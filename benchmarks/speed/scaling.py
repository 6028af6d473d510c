"""How the core's and the plugins' own time and memory grow with ten times the work. The model is tiny."""

import io
import tempfile
import tracemalloc
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import datasets
import torch

from benchmarks.speed.measuring import alternate, now, own_time, table
from benchmarks.speed.overhead import PLUGINS
from trl_ext import Rollout
from trl_ext.testing import make_trainer, tiny_model
from trl_ext.trainer import get_session

BASE = {"rows": 64, "tokens": 16, "buffer rows": 0, "prompts": 10_000}
SIZES = {"rows": 256, "tokens": 100, "buffer rows": 4_000, "prompts": 100_000}


def work(sizes):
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


def megabytes(sizes):
    """The peak of Python's and NumPy's allocations, which hold all of the core's and the plugins' state."""
    tracemalloc.start()
    work(sizes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def run(options):
    work(BASE)  # a warm-up
    rows = []
    for name, size in SIZES.items():
        cases = {n: BASE | {name: n} for n in (size, 10 * size)}
        results = alternate(
            {n: partial(lambda sizes, _: [work(sizes)], case) for n, case in cases.items()}, options.repeats
        )
        seconds, memory = [results[n][0] for n in cases], [megabytes(case) for case in cases.values()]
        changes = [f"{a:.2f} → {b:.2f} ({b / a:.1f}×)" for a, b in (seconds, memory)]
        rows.append([name, f"{size:,} → {10 * size:,}", *changes])
    table(["ten times the", "", "own seconds", "peak MB"], rows)
