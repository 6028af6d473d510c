"""The update alone, beside TRL's: steps on given rows of ragged lengths, with gradient checkpointing."""

import random

import torch
import transformers
import trl

import trl_ext
from benchmarks.speed.gpu.timing import time_steps
from benchmarks.speed.gpu.workload import LORA, trained
from benchmarks.speed.workload import ROLLOUTS
from trl_ext.testing import relative_error

GRADIENT_LIMIT = 0.15
"""Rounding to bf16 moves either side's gradient by about 0.04. The `update` stage has the tight check."""


def run_lora(size, report):
    _compare(size, report, LORA)


def run_all_weights(size, report):
    _compare(size, report, None)


def run_large(size, report):
    _compare(size.with_large_model(), report, LORA)


def time_updates(size, report, trainer_class, adapter, seeds, callback):
    """One step for each seed, on that seed's rows."""
    size = size.with_long_rows()
    batches = iter([_completions(size, seed) for seed in seeds])

    def give_rows(prompts, trainer):
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": prompt_ids, "completion_ids": next(batches), "logprobs": None}

    return time_steps(size, report, trainer_class, adapter, len(seeds), callbacks=[callback], rollout_func=give_rows)


def _completions(size, seed):
    """Random tokens. The lengths are log-normal, and their median is 0.37 of the limit."""
    draw, longest = random.Random(seed), size.new_tokens
    lengths = [min(longest, int(longest * draw.lognormvariate(-1, 0.6)) + 1) for _ in range(size.prompts * ROLLOUTS)]
    return [draw.choices(range(2, size.model["vocab_size"]), k=length) for length in lengths]


class _Gradient(transformers.TrainerCallback):
    """Keeps every 101st element of the last step's gradient."""

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 == state.max_steps:
            self.sample = torch.cat([parameter.grad.flatten()[::101] for parameter in trained(model)]).cpu()


def _compare(size, report, adapter):
    gradients = {trl_ext.GRPOTrainer: _Gradient(), trl.GRPOTrainer: _Gradient()}
    ours, stock = (time_updates(size, report, side, adapter, (0, 1), keep) for side, keep in gradients.items())
    error = relative_error(*(keep.sample.double() for keep in gradients.values()))
    report.check("the timed step's gradient, from TRL's", error, GRADIENT_LIMIT)
    seconds, trl_seconds = ours.steady, stock.steady
    report.figure(report.stage, trl_seconds / seconds, f"{seconds:.2f} s; TRL {trl_seconds:.2f} s")
    basis = f"{ours.megabytes:,.0f} MB; TRL {stock.megabytes:,.0f} MB"
    report.figure(f"{report.stage} memory", ours.megabytes / max(stock.megabytes, 1), basis)
