"""Where the time of a decoding step and of an update goes at 1.5B: the top kernels, and the card's idle share."""

from collections import Counter
from contextlib import redirect_stdout

import torch
import transformers
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

import trl_ext
from benchmarks.speed.gpu.decoding import FEW_TOKENS, Decoder
from benchmarks.speed.gpu.given_rows import time_updates
from benchmarks.speed.gpu.timing import report_sampler
from benchmarks.speed.gpu.workload import LORA
from benchmarks.speed.measuring import GPU, now, table

TOP = 30


class _Kernels(transformers.TrainerCallback):
    """Sums the seconds and the calls of each kernel, between `start` and `stop`, or in a trainer's last step."""

    def __init__(self):
        self.seconds, self.calls = Counter(), Counter()

    def start(self):
        self._profiler = torch.profiler.profile(activities=[ProfilerActivity.CUDA if GPU else ProfilerActivity.CPU])
        self._profiler.start()

    def stop(self, weight=1.0):
        now()
        self._profiler.stop()
        # `key_averages` would first build a Python object for each of several hundred thousand events.
        for event in self._profiler.profiler.kineto_results.events():
            if event.device_type() == (DeviceType.CUDA if GPU else DeviceType.CPU) and not event.is_user_annotation():
                self.seconds[event.name()] += weight * event.duration_ns() / 1e9
                self.calls[event.name()] += weight

    def on_step_begin(self, args, state, *_, **__):
        if state.global_step + 1 == state.max_steps:
            self.start()

    def on_step_end(self, args, state, *_, **__):
        if state.global_step == state.max_steps:
            self.stop()


def run(size, report):
    _profile_token(size, report, "a token with LoRA", LORA)
    kernels = _Kernels()
    # The last two steps have the same rows. One gives the time, and the other the kernels.
    timing = time_updates(size, report, trl_ext.GRPOTrainer, LORA, (0, 1, 1), kernels)
    _write(report, "an update with LoRA", kernels, timing.steps[1])
    _profile_token(size, report, "a token without LoRA", None)


def _profile_token(size, report, title, adapter):
    torch.compiler.reset()
    decoder = Decoder(size, adapter)
    for depth, place in ((0, ""), (2 * size.long_new_tokens, ", deep in the rows")):
        decoder.start(depth)
        kernels, seconds, tokens = _Kernels(), decoder.token_seconds(), decoder.timed_tokens
        for length, sign in ((FEW_TOKENS, -1), (FEW_TOKENS + tokens, 1)):  # what a call does only once cancels
            kernels.start()
            decoder.sample(length)
            kernels.stop(sign / tokens)
        _write(report, title + place, kernels, seconds)
    report_sampler(report, decoder.sampler)


def _write(report, title, kernels, seconds):
    """`seconds` is measured without the profiler, which slows the host."""
    busy = kernels.seconds.total()
    summary = (
        f"{title}: {1000 * seconds:,.2f} ms, with {kernels.calls.total():,.0f} kernels that take "
        f"{1000 * busy:,.2f} ms, so the card is idle for {1 - busy / seconds:.0%}"
    )
    rows = [
        [f"{1000 * own:.3f}", f"{own / seconds:.1%}", f"{kernels.calls[name]:,.0f}", f"`{_shorten(name)}`"]
        for name, own in kernels.seconds.most_common(TOP)
    ]
    with report.path.with_name("profile.md").open("a", encoding="utf-8") as file, redirect_stdout(file):
        print(f"## {summary}{'' if GPU else ' (a rehearsal: these figures mean nothing)'}\n")
        table(["ms", "share", "calls", "kernel"], rows)
    report.note(f"{summary}; profile.md lists them")


def _shorten(name):
    """torch's elementwise kernels differ only far into their names."""
    for noise in ("void ", "at::native::", "(anonymous namespace)::", "at::", "c10::"):
        name = name.replace(noise, "")
    return name[:160]
