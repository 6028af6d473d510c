"""Tries each fast path against the plain one, on the user's own model, before training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trl_ext.adapter.forward import forward
from trl_ext.adapter.ranks import Ranks
from trl_ext.fast.packing import Row
from trl_ext.fast.paths import FastPaths
from trl_ext.fast.sampler import Settings, sample

_TEXT = "One, two, three, four, five, six, seven, eight, nine and ten are the first ten numbers that a child learns."
_LENGTH = 4


def tried(trainer: Any, paths: FastPaths) -> FastPaths:
    """`paths`, less those that fail or differ on any rank."""
    ids = tuple(trainer._tokenizer(_TEXT, add_special_tokens=False)["input_ids"] * 16)[:16] or (0,) * 16
    rows = [Row(ids[:6], ids[6:10]), Row(ids[:6], ids[12:14]), Row(ids[9:13], ids[13:16], left_pad=2)]
    plain = cache(lambda: _results(trainer, rows, ()))
    trials: dict[str, Callable[[], tuple[list[Tensor], list[Tensor]]]] = {
        "shared_prompt": lambda: (_results(trainer, rows, ["shared_prompt"]), plain()),
        "one_pass_head": lambda: (_results(trainer, rows, ["one_pass_head"]), plain()),
        "group_sampler": lambda: _sampled_and_scored(trainer, [row.prompt_ids for row in rows]),
    }
    with _on_trial(trainer.model):
        faults = [(name, _fault(trainer, trial)) for name, trial in trials.items() if name in paths]
    return replace(
        paths, off=paths.off | {name: fault for name, fault in Ranks(trainer.accelerator).gather(faults) if fault}
    )


def _fault(trainer: Any, trial: Callable[[], tuple[list[Tensor], list[Tensor]]]) -> str | None:
    args, model = trainer.args, trainer.model
    exact = not (args.bf16 or args.fp16 or args.tf32) and all(p.dtype == torch.float32 for p in model.parameters())
    tolerances = (1e-4, 1e-4, 1e-3) if exact else (0.05, 0.05, 0.3)  # half precision differs this much by order alone
    try:
        pairs = zip(("log-probs", "entropy", "gradient"), tolerances, *trial(), strict=False)
    except Exception as error:  # whatever an unknown architecture may raise
        return (
            f"a trial on this model failed ({type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''})"
        )
    for name, tolerance, actual, expected in pairs:
        if not (actual - expected).norm() <= tolerance * expected.norm():
            return f"in a trial on this model its {name} differed from the plain path's"
    return None


def _results(trainer: Any, rows: list[Row], paths: Any) -> list[Tensor]:
    """Log-probs, entropy, and the gradient of the first trained weight, which has come through every layer."""
    model = trainer.model
    logps, entropy, _ = forward(trainer, model, rows, _LENGTH, paths)
    first = next(parameter for parameter in model.parameters() if parameter.requires_grad)
    signs = torch.arange(logps.numel(), device=logps.device).view_as(logps).cos()
    (gradient,) = torch.autograd.grad(logps, first, signs)  # in evaluation mode, no checkpoint runs a layer again
    return [logps.detach(), entropy.detach(), gradient.float()]


def _sampled_and_scored(trainer: Any, prompts: list[tuple[int, ...]]) -> tuple[list[Tensor], list[Tensor]]:
    with torch.no_grad(), trainer.accelerator.autocast():
        samples = sample(trainer.model, prompts, Settings(_LENGTH, frozenset(), trainer.temperature), key=0)
        rows = [Row(prompt, ids) for prompt, (ids, _) in zip(prompts, samples, strict=True)]
        logps, entropy, _ = forward(trainer, trainer.model, rows, _LENGTH, ())
    recorded = torch.tensor([(record.logps, record.entropy) for _, record in samples], device=logps.device)
    return [recorded[:, 0], recorded[:, 1]], [logps, entropy]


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
