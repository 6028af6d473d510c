"""Times the steps of either trainer, and reports whatever trl-ext ran on slower code than it should."""

import itertools
import statistics
from typing import NamedTuple

import torch
import trl
from torch._dynamo.utils import counters

from benchmarks.speed.gpu.workload import build_model, texts, trainer_for
from benchmarks.speed.measuring import now, peak_megabytes, reset_peak_memory
from benchmarks.speed.workload import Steps, fixed_rewards
from trl_ext.trainer import get_session


class Timing(NamedTuple):
    before_steps: float
    """The seconds from the call of `train` to its first step."""
    steps: list[float]
    """The seconds of each step."""
    megabytes: float
    """The last step's peak."""
    mean_length: float
    """Of the completions after the first step."""

    @property
    def steady(self):
        """The seconds of a step, without the first, which warms up."""
        return statistics.median(self.steps[1:])


class _ReportedSteps(Steps):
    """Notes each step as it ends. Its gauge counts the graphs that torch compiles, which belong in the first step."""

    def __init__(self, report, side):
        super().__init__(gauge=lambda: counters["stats"]["unique_graphs"])
        self._report, self._side, self.starts = report, side, []

    def on_step_begin(self, *args, **kwargs):
        super().on_step_begin(*args, **kwargs)
        self.starts.append(now())

    def reward(self, **columns):
        self._generation = now() - self.starts[-1]
        return fixed_rewards(**columns)

    def on_step_end(self, *args, **kwargs):
        super().on_step_end(*args, **kwargs)
        seconds, megabytes, graphs = self.figures[-1]
        name = f"step {len(self.figures) - 1}" if len(self.figures) > 1 else "warm-up"
        parts = [f"{seconds:.2f} s", f"{self._generation:.2f} s until the rewards", f"{megabytes:,.0f} MB"]
        self._report.note(f"{self._side}, {name}: {', '.join(parts + [f'{graphs} graphs compiled'] * bool(graphs))}")


def time_steps(size, report, trainer_class, adapter, steps, prepare=None, **settings):
    """Train a new model in bf16, with no flat group. The first of the steps is a warm-up."""
    torch.compiler.reset()
    reset_peak_memory()  # collects the trainer before, and its model
    torch.cuda.empty_cache()
    is_trl = trainer_class is trl.GRPOTrainer
    held_before, model = peak_megabytes(), build_model(size, adapter)
    # Random weights draw all tokens about alike, so the share of end tokens sets how long a completion is.
    model.generation_config.eos_token_id = list(range(1, size.model["vocab_size"], size.new_tokens))
    timer, prompts = _ReportedSteps(report, "TRL" if is_trl else "trl-ext"), texts(size.prompts, size.prompt_tokens, 0)
    trainer = trainer_for(size, trainer_class, model, prompts, reward_funcs=timer.reward, max_steps=steps, **settings)
    trainer.add_callback(timer)
    if is_trl:
        _shorten_warm_up(trainer)
    if prepare:
        prepare(model)
    start = now()
    trainer.train()
    if not is_trl:
        _report_fast_paths(report, trainer, is_sampling="rollout_func" not in settings)
    seconds, megabytes, _ = zip(*timer.figures, strict=True)
    mean_length = statistics.mean(entry["completions/mean_length"] for entry in trainer.state.log_history[1:steps])
    return Timing(timer.starts[0] - start, list(seconds), megabytes[-1] - held_before, mean_length)


def _shorten_warm_up(trainer):
    """TRL pads a step's micro-batches to one shape. So two of them warm it up, and the rest can be skipped."""
    compute_loss, calls = trainer.compute_loss, itertools.count()

    def compute_or_skip(*arguments, **keywords):
        if trainer.state.global_step == 0 and next(calls) >= 2:
            return torch.zeros((), device=trainer.args.device, requires_grad=True)
        return compute_loss(*arguments, **keywords)

    trainer.compute_loss = compute_or_skip


def _report_fast_paths(report, trainer, is_sampling):
    for name, reason in trainer.fast_paths.disabled.items():
        if is_sampling or name != "group_sampler":
            report.fallback(f"{name} is off: {reason}")
    forward = get_session(trainer).forward
    if "group_sampler" in trainer.fast_paths:
        report_sampler(report, forward.sampler)


def report_sampler(report, sampler):
    is_at_full_speed = sampler.describe().endswith("with compiled layers")
    (report.note if is_at_full_speed else report.fallback)(sampler.describe())
