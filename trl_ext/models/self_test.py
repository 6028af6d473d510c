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

from trl_ext.backend.records import Backend, Model
from trl_ext.errors import UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.fast.paths import FastPaths, why_setup_is_unsupported
from trl_ext.fast.routing import find_packing_problem
from trl_ext.fast.sampler import SamplingSettings, sample_completions
from trl_ext.models.forward import ForwardRunner
from trl_ext.utils.patching import without_dropout

_TEXTS = (
    "One, two, three, four, five, six, seven, eight, nine and ten are the first ten numbers that a child learns.",
    "A river starts in the hills, gathers the brooks on its way, and ends in the sea many days later.",
    "Bread needs flour, water, salt and time; the baker who hurries gets a brick for all his trouble.",
)
_LENGTH = 4
"""Tokens that are scored in each row."""
_MOST_TOKENS = 32_768
_PROMPTS_SEEN = 1000
_USUAL_LENGTH = 1024
"""Stands in for a length that cannot be known beforehand."""
_Check = Callable[["_Checks"], str | None]


def validate_fast_paths(backend: Backend, forward: ForwardRunner, paths: FastPaths) -> FastPaths:
    """`paths`, less those that fail or differ on any rank. A sharded model must have been wrapped by now."""
    setup = backend.trainer_info.setup
    if why_setup_is_unsupported(setup):
        return paths
    needs: dict[str, list[_Check]] = {
        "dead_rows": [_Checks.padding],
        "shared_prompt": [_Checks.padding, _Checks.packing, _Checks.shared_prompt],
        "one_pass_head": [_Checks.logits, _Checks.head],
        "group_sampler": [_Checks.padding, _Checks.packing, _Checks.sampler],
    }
    off = dict(paths.disabled)
    policy = backend.policy
    callable_model = (
        policy.no_grad_model(reference=False) if setup.is_sharded else _with_adapter_in_effect(policy.model)
    )
    with without_dropout(policy.model), callable_model as model:
        trial = _Trial(backend, forward, model, setup.is_sharded)
        for name, checks in needs.items():
            if name in paths and (fault := next(filter(None, map(trial.fault, checks)), None)):
                off[name] = fault
    return replace(paths, disabled=off)


class _Trial:
    """Runs each check once, on all ranks together."""

    def __init__(self, backend: Backend, forward: ForwardRunner, model: Model, is_sharded: bool) -> None:
        self._ranks, self._is_sharded = backend.ranks, is_sharded
        args, length = backend.args, _longest_row(backend)
        mixed = args.mixed_precision != "no" or args.tf32  # a launcher may have set it, without `bf16`
        is_exact = not mixed and all(p.dtype == torch.float32 for p in backend.policy.model.parameters())
        # In half precision, rounding may send one token to another expert. A true fault shows on every text.
        texts = _TEXTS[:1] if is_exact else _TEXTS
        self._checks = [_Checks(backend, forward, model, text, length, is_exact, is_sharded) for text in texts]
        self.fault = cache(self._fault)

    def _fault(self, check: _Check) -> str | None:
        faults = []
        for checks in self._checks:
            faults = [fault for fault in self._ranks.gather([self._outcome(check, checks)]) if fault]
            if not faults:
                return None
        return faults[0]

    def _outcome(self, check: _Check, checks: "_Checks") -> str | None:
        try:
            difference = check(checks)
        except Exception as error:  # whatever an unknown architecture may raise
            failure = f"{type(error).__name__}: " + str(error).partition("\n")[0]
            if self._is_sharded and not isinstance(error, NotImplementedError):
                raise UsageError(
                    f"A trial of the fast paths failed on this model ({failure}). Sharded weights cannot be trusted "
                    "after a broken pass. Set `fast: false`, or switch off shared_prompt and one_pass_head."
                ) from error
            return f"a trial on this model failed ({failure})"
        return difference and f"in a trial on this model {difference}"


class _Checks:
    """On one text. Each public method says what is wrong, if anything. It runs all its passes whatever it finds."""

    def __init__(
        self,
        backend: Backend,
        forward: ForwardRunner,
        model: Model,
        text: str,
        length: int,
        is_exact: bool,
        is_sharded: bool,
    ) -> None:
        self._backend, self._forward, self._policy, self._model = backend, forward, backend.policy, model
        self._length, self._is_exact, self._is_sharded = length, is_exact, is_sharded
        once = tuple(backend.generation.tokenizer(text, add_special_tokens=False)["input_ids"]) or (0,)
        self._ids = ids = once * (max(length, 16) // len(once) + 1)
        self._short = [
            RolloutInput(ids[:6], ids[6:10]),
            RolloutInput(ids[:6], ids[12:14]),
            RolloutInput(ids[9:13], ids[13:16], left_pad=2),
        ]
        self._long = RolloutInput(ids[: length - _LENGTH], ids[length - _LENGTH : length])
        self._plain = cache(lambda: self._on_short_rows(()))

    def padding(self) -> str | None:
        """A row's result must not depend on how long the other rows of its pass are."""
        middle, faults = self._length // 2, []
        for row in (self._short[0], RolloutInput(self._ids[:middle], self._ids[middle : middle + _LENGTH])):
            padded = self._scored([row], (), width=max(self._length - len(row.prompt_ids), _LENGTH))
            faults.append(self._difference(padded, self._scored([row], ()), "with the length of the batch"))
        return faults[0] or faults[1]

    def packing(self) -> str | None:
        length = min(self._length * self._backend.args.per_device_train_batch_size, _MOST_TOKENS)
        tolerance = 1e-4 if self._is_exact else 0.03
        ids = torch.tensor(self._ids[:8], device=self._backend.device)
        with self._policy.autocast():
            return find_packing_problem(self._model, self._policy.model, ids, length, tolerance)

    def shared_prompt(self) -> str | None:
        short = self._difference(self._on_short_rows(["shared_prompt"]), self._plain())
        long = self._difference(self._scored([self._long], ["shared_prompt"]), self._scored([self._long], ()))
        return short or long

    def logits(self) -> None:
        self._forward.head.check_logit_transform(self._model, self._ids[:_LENGTH])

    def head(self) -> str | None:
        return self._difference(self._on_short_rows(["one_pass_head"]), self._plain())

    def sampler(self) -> str | None:
        prompts = [row.prompt_ids for row in (*self._short, self._long)]
        with self._policy.autocast():
            samples = sample_completions(
                self._model, prompts, SamplingSettings(_LENGTH, frozenset(), self._policy.temperature), key=0
            )
        rows = [RolloutInput(prompt, ids) for prompt, (ids, _) in zip(prompts, samples, strict=True)]
        short, long = self._scored(rows[:-1], ()), self._scored(rows[-1:], ())  # apart, to spare the padding
        expected = [torch.cat(pair) for pair in zip(short, long, strict=True)]
        recorded = torch.tensor([(record.logps, record.entropy) for _, record in samples], device=expected[0].device)
        return self._difference([recorded[:, 0], recorded[:, 1]], expected)

    def _difference(
        self, actual: list[Tensor], expected: list[Tensor], how: str = "from the plain path's"
    ) -> str | None:
        # Half precision differs this much by the order of its sums alone.
        tolerances = (1e-4, 1e-4, 1e-3) if self._is_exact else (0.05, 0.05, 0.3)
        names = ("log-probs", "entropy", "gradient")
        for name, tolerance, a, b in zip(names, tolerances, actual, expected, strict=False):
            # A confident model's log-probs are near 0, and their rounding is not. So each counts as one nat at least.
            size = b.norm() if name == "gradient" else b.abs().clamp(min=1).norm()
            if not (a - b).norm() <= tolerance * size:
                return f"its {name} differed {how}"
        return None

    @torch.no_grad()
    def _scored(self, rows: list[RolloutInput], paths: Container[str], width: int = _LENGTH) -> list[Tensor]:
        """Log-probs and entropy."""
        logps, entropy, _ = self._forward.run(self._model, rows, width, paths)
        return [logps[:, :_LENGTH], entropy[:, :_LENGTH]]

    def _on_short_rows(self, paths: Container[str]) -> list[Tensor]:
        """Log-probs, entropy, and the gradient of the first trained weight, which has come through every layer."""
        if self._is_sharded:  # FSDP and DeepSpeed would add the gradient to the first step's
            return self._scored(self._short, paths)
        logps, entropy, _ = self._forward.run(self._model, self._short, _LENGTH, paths)
        weights = (*self._model.get_decoder().parameters(), *self._model.parameters())  # not a vision tower's
        first = next(weight for weight in weights if weight.requires_grad)
        signs = torch.arange(logps.numel(), device=logps.device).view_as(logps).cos()
        (gradient,) = torch.autograd.grad(logps, first, signs)  # in evaluation mode, no checkpoint runs a layer again
        return [logps.detach(), entropy.detach(), gradient.float()]


def _longest_row(backend: Backend) -> int:
    """About the most tokens that a row of this run holds, within the model's context."""
    length = _longest_prompt(backend) + (backend.args.max_completion_length or _USUAL_LENGTH)
    context = getattr(backend.policy.model.config.get_text_config(), "max_position_embeddings", None) or 0
    if context > 0:  # past a table of positions, a GPU would stop the process. RoBERTa's table starts at 2.
        length = min(length, context - 2 - (backend.args.pad_to_multiple_of or 0))
    return max(min(length, _MOST_TOKENS), 2 * _LENGTH)


def _longest_prompt(backend: Backend) -> int:
    """In tokens, among prompts from all over the dataset, with half as much again for a template and those unseen."""
    dataset = backend.trainer_info.train_dataset
    if not isinstance(dataset, Sized):  # reading a stream could use it up
        return _USUAL_LENGTH
    rows = range(0, len(dataset), len(dataset) // _PROMPTS_SEEN + 1)
    longest = max((str(backend.trainer_info.train_dataset[i].get("prompt", "")) for i in rows), key=len, default="")
    return len(backend.generation.tokenizer(longest, add_special_tokens=False, verbose=False)["input_ids"]) * 3 // 2


@contextmanager
def _with_adapter_in_effect(model: Any) -> Iterator[Model]:
    """With any fresh adapter made non-zero, since a zero one would hide a path that skips it."""
    zeros = {p: p.data for name, p in model.named_parameters() if "lora_" in name and p.requires_grad and not p.any()}
    generator = torch.Generator().manual_seed(0)
    for parameter, data in zeros.items():
        parameter.data = (0.02 * torch.randn(data.shape, generator=generator)).to(data)
    try:
        yield model
    finally:
        for parameter, data in zeros.items():
            parameter.data = data
