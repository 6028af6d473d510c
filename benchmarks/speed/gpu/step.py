"""Whole steps in bf16 with LoRA, generation included, beside TRL's."""

import statistics
from itertools import pairwise

import torch
import trl

import trl_ext
from benchmarks.speed.gpu.timing import time_steps
from benchmarks.speed.gpu.workload import DEFAULT_LORA, LORA
from benchmarks.speed.measuring import now

_WARM_UP_TOKENS = 4


def run_first(size, report):
    """With empty caches, and with TRL's default LoRA dropout."""
    ours = _time_from_the_start(size, report, "first start")
    stock = time_steps(size, report, trl.GRPOTrainer, DEFAULT_LORA, 3, optim="adamw_torch")
    _compare(report, "step", ours, stock, stock.steady)


def run_again(size, report):
    """In a new process, with the caches that `run_first` has filled."""
    _time_from_the_start(size, report, "later start")


def _time_from_the_start(size, report, target):
    """Record all that a run takes beyond its steady steps. That is more than compiling and capturing alone."""
    timing = time_steps(size, report, trl_ext.GRPOTrainer, DEFAULT_LORA, 4, optim="adamw_torch")
    excess = sum(max(seconds - timing.steady, 0) for seconds in timing.steps)
    basis = f"{timing.before_steps:.1f} s before the first step, and {excess:.1f} s of slower steps"
    report.figure(target, timing.before_steps + excess, basis)
    return timing


def run_long(size, report):
    """TRL's step takes minutes, so it generates only its first tokens, and the rest are charged at their rate."""
    short_cut = _ShortCut([_WARM_UP_TOKENS, max(size.long_new_tokens // 32, _WARM_UP_TOKENS)])
    ours, stock = _time_long_steps(size, report, short_cut)
    remark = f", of which {short_cut.seconds_saved:.0f} s are EXTRAPOLATED from {short_cut.describe()}"
    _compare(report, "long-step", ours, stock, stock.steady + short_cut.seconds_saved, remark)


def run_long_in_full(size, report):
    ours, stock = _time_long_steps(size, report, _ShortCut([_WARM_UP_TOKENS]))
    _compare(report, "long-step", ours, stock, stock.steady)


def _time_long_steps(size, report, short_cut):
    size = size.with_long_rows()
    ours = time_steps(size, report, trl_ext.GRPOTrainer, LORA, 2, plugins=["edge-advantage", "clip-cov"])
    return ours, time_steps(size, report, trl.GRPOTrainer, LORA, 2, short_cut.apply)


def _compare(report, target, ours, stock, trl_seconds, remark=""):
    report.note(f"tokens in a completion: {ours.mean_length:.0f}; TRL {stock.mean_length:.0f}")
    # A sampler that ended its rows early would look fast. Chance alone moves this ratio by about 0.07.
    report.check("the completions' mean length, from TRL's", abs(ours.mean_length / stock.mean_length - 1), 0.3)
    report.figure(target, trl_seconds / ours.steady, f"{ours.steady:.2f} s; TRL {trl_seconds:.2f} s{remark}")


class _ShortCut:
    """Stops each of the first calls of `generate` after its limit of tokens, and returns random completions instead.

    Those have the usual lengths. Tokens only get dearer as the cache grows, so `seconds_saved` is less than the rest
    of the latest call would have taken.
    """

    def __init__(self, limits):
        self._limits = iter(limits)
        self.seconds_saved = 0.0

    def describe(self):
        return f"{1000 * self._token_seconds:.1f} ms a token over its first {self._num_tokens}"

    def apply(self, model):
        generate = model.generate

        def generate_briefly(input_ids, generation_config, **inputs):
            inputs |= {"input_ids": input_ids, "generation_config": generation_config}
            limit, times = next(self._limits, None), []
            if limit is None:
                return generate(**inputs)

            def has_enough(ids, *_, **__):
                times.append(now())
                return ids.new_full(ids.shape[:1], len(times) >= limit, dtype=torch.bool)

            generate(**inputs, stopping_criteria=[has_enough])
            ids = torch.randint(model.config.vocab_size, (len(input_ids), generation_config.max_new_tokens))
            has_ended = torch.isin(ids, torch.tensor(generation_config.eos_token_id)).cumsum(dim=1) > 0
            longest = int((~has_ended[:, :-1]).sum(dim=1).max()) + 1
            self._num_tokens = len(times)
            self._token_seconds = statistics.median(later - earlier for earlier, later in pairwise(times))
            self.seconds_saved = self._token_seconds * (longest - len(times))
            return torch.cat([input_ids, ids[:, :longest].to(input_ids.device)], dim=1)

        model.generate = generate_briefly
