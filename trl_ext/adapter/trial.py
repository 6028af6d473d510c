"""Tries each fast path against the plain one, on the user's own model, before training.

A few short rows show the gradient. Single rows as long as the run's longest, without gradient, pass the windows and
thresholds that the run will. All of it is about the work of training on one micro-batch of such rows.
"""

from collections.abc import Callable, Container, Iterator, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trl_ext.adapter.forward import Forward
from trl_ext.adapter.protocol import Backend
from trl_ext.fast import probes
from trl_ext.fast.packing import Row
from trl_ext.fast.paths import FastPaths, unusual_setup
from trl_ext.fast.sampler import Settings, sample

_TEXT = "One, two, three, four, five, six, seven, eight, nine and ten are the first ten numbers that a child learns."
_LENGTH = 4
"""Tokens that are scored in each row."""
_MOST_TOKENS = 32_768
_PROMPTS_SEEN = 1000
_USUAL_LENGTH = 1024
"""Stands in for a length that cannot be known beforehand."""
_MOVE_ROWS = ("dead_rows", "shared_prompt", "group_sampler")
"""The paths that give a row other neighbours than it has in TRL."""


class _DiffersError(Exception):
    pass


def tried(backend: Backend, forward: Forward, paths: FastPaths) -> FastPaths:
    """`paths`, less those that fail or differ on any rank."""
    if unusual_setup(backend.facts.setup):
        return paths
    trials = _Trials(backend, forward)
    own = {"shared_prompt": trials.shared_prompt, "one_pass_head": trials.head, "group_sampler": trials.sampler}
    moving = [name for name in _MOVE_ROWS if name in paths]
    faults: dict[str, str | None] = {}
    with _on_trial(backend.policy.model):
        if moving:
            faults = dict.fromkeys(moving, _fault(trials.padding))
        for name, trial in own.items():
            if name in paths and not faults.get(name):
                faults[name] = _fault(trial)
    everywhere = backend.ranks.gather(list(faults.items()))
    return replace(paths, off=paths.off | {name: fault for name, fault in everywhere if fault})


def _fault(trial: Callable[[], None]) -> str | None:
    try:
        trial()
    except _DiffersError as error:
        return f"in a trial on this model {error}"
    except Exception as error:  # whatever an unknown architecture may raise
        first_line = str(error).partition("\n")[0]
        return f"a trial on this model failed ({type(error).__name__}: {first_line})"
    return None


class _Trials:
    """Each public method raises an error if its path cannot be trusted."""

    def __init__(self, backend: Backend, forward: Forward) -> None:
        self._backend, self._forward, self._policy = backend, forward, backend.policy
        args = backend.args
        mixed = args.bf16 or args.fp16 or args.tf32
        self._exact = not mixed and all(p.dtype == torch.float32 for p in backend.policy.model.parameters())
        self._length = _longest_row(backend)
        text = tuple(backend.generation.tokenizer(_TEXT, add_special_tokens=False)["input_ids"]) or (0,)
        self._ids = ids = text * (max(self._length, 16) // len(text) + 1)
        self._short = [Row(ids[:6], ids[6:10]), Row(ids[:6], ids[12:14]), Row(ids[9:13], ids[13:16], left_pad=2)]
        start = self._length - _LENGTH
        self._long = Row(ids[:start], ids[start : self._length])
        self._plain = cache(lambda: self._with_gradient(()))
        self._probe_packing = cache(self._check_packing)

    def padding(self) -> None:
        """A row's result must not depend on how long the other rows of its pass are."""
        middle = self._length // 2
        for row in (self._short[0], Row(self._ids[:middle], self._ids[middle : middle + _LENGTH])):
            padded = self._scored([row], (), width=max(self._length - len(row.prompt_ids), _LENGTH))
            self._compare(padded, self._scored([row], ()), "with the length of the batch")

    def shared_prompt(self) -> None:
        self._compare(self._with_gradient(["shared_prompt"]), self._plain())
        self._probe_packing()
        self._compare(self._scored([self._long], ["shared_prompt"]), self._scored([self._long], ()))

    def head(self) -> None:
        self._compare(self._with_gradient(["one_pass_head"]), self._plain())
        self._forward.head.probe(self._policy.model, self._ids[:_LENGTH])

    def sampler(self) -> None:
        prompts = [row.prompt_ids for row in (*self._short, self._long)]
        with self._policy.autocast():
            samples = sample(
                self._policy.model, prompts, Settings(_LENGTH, frozenset(), self._policy.temperature), key=0
            )
        rows = [Row(prompt, ids) for prompt, (ids, _) in zip(prompts, samples, strict=True)]
        short, long = self._scored(rows[:-1], ()), self._scored(rows[-1:], ())  # apart, to spare the padding
        expected = [torch.cat(pair) for pair in zip(short, long, strict=True)]
        recorded = torch.tensor([(record.logps, record.entropy) for _, record in samples], device=expected[0].device)
        self._compare([recorded[:, 0], recorded[:, 1]], expected)
        self._probe_packing()

    def _check_packing(self) -> None:
        length = min(self._length * self._backend.args.per_device_train_batch_size, _MOST_TOKENS)
        with self._policy.autocast():
            probes.check_tokens_are_independent(
                self._policy.model, self._ids[:8], length, 1e-4 if self._exact else 0.03
            )

    def _compare(self, actual: list[Tensor], expected: list[Tensor], how: str = "from the plain path's") -> None:
        # Half precision differs this much by the order of its sums alone.
        tolerances = (1e-4, 1e-4, 1e-3) if self._exact else (0.05, 0.05, 0.3)
        for name, tolerance, a, b in zip(
            ("log-probs", "entropy", "gradient"), tolerances, actual, expected, strict=False
        ):
            if not (a - b).norm() <= tolerance * b.norm():
                raise _DiffersError(f"its {name} differed {how}")

    @torch.no_grad()
    def _scored(self, rows: list[Row], paths: Container[str], width: int = _LENGTH) -> list[Tensor]:
        """Log-probs and entropy."""
        logps, entropy, _ = self._forward.run(self._policy.model, rows, width, paths)
        return [logps[:, :_LENGTH], entropy[:, :_LENGTH]]

    def _with_gradient(self, paths: Container[str]) -> list[Tensor]:
        """Log-probs, entropy, and the gradient of the first trained weight, which has come through every layer."""
        model = self._policy.model
        logps, entropy, _ = self._forward.run(model, self._short, _LENGTH, paths)
        first = next(parameter for parameter in model.parameters() if parameter.requires_grad)
        signs = torch.arange(logps.numel(), device=logps.device).view_as(logps).cos()
        (gradient,) = torch.autograd.grad(logps, first, signs)  # in evaluation mode, no checkpoint runs a layer again
        return [logps.detach(), entropy.detach(), gradient.float()]


def _longest_row(backend: Backend) -> int:
    """About the most tokens that a row of this run holds, within the model's context."""
    length = _longest_prompt(backend) + (backend.args.max_completion_length or _USUAL_LENGTH)
    context = getattr(backend.policy.model.config, "max_position_embeddings", None) or 0
    if context > 0:  # past a table of positions, a GPU would stop the process. RoBERTa's table starts at 2.
        length = min(length, context - 2 - (backend.args.pad_to_multiple_of or 0))
    return max(min(length, _MOST_TOKENS), 2 * _LENGTH)


def _longest_prompt(backend: Backend) -> int:
    """In tokens, among prompts from all over the dataset, with half as much again for a template and those unseen."""
    dataset = backend.facts.train_set
    if not isinstance(dataset, Sized):  # reading a stream could use it up
        return _USUAL_LENGTH
    rows = range(0, len(dataset), len(dataset) // _PROMPTS_SEEN + 1)
    longest = max((str(backend.facts.train_set[i].get("prompt", "")) for i in rows), key=len, default="")
    return len(backend.generation.tokenizer(longest, add_special_tokens=False, verbose=False)["input_ids"]) * 3 // 2


@contextmanager
def _on_trial(model: Any) -> Iterator[None]:
    """Without dropout, and with any fresh adapter made non-zero, since a zero one would hide a path that skips it."""
    modes = {module: module.training for module in model.modules()}
    zeros = {p: p.data for name, p in model.named_parameters() if "lora_" in name and p.requires_grad and not p.any()}
    generator = torch.Generator().manual_seed(0)
    for parameter, data in zeros.items():
        parameter.data = (0.02 * torch.randn(data.shape, generator=generator)).to(data)
    model.eval()
    try:
        yield
    finally:
        for parameter, data in zeros.items():
            parameter.data = data
        for module, mode in modes.items():
            module.training = mode
