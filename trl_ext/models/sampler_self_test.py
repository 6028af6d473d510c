"""The group sampler's part of the self-test, which `trl_ext.models.self_test` runs."""

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Protocol

import torch
from torch import Tensor

from trl_ext.api.types import LogProbs
from trl_ext.backend.facade import Backend
from trl_ext.fast.packing import RolloutInput
from trl_ext.fast.sampler import Sampler
from trl_ext.fast.sampling_settings import SamplingSettings
from trl_ext.models.forward import ForwardRunner

_COMPARED_ROWS = 3
"""How many of a call's short prompts are compared with a forward pass."""
_Sample = tuple[RolloutInput, LogProbs]


class Checks(Protocol):
    """What the sampler's check needs of the self-test's `Checks`."""

    backend: Backend
    short_inputs: list[RolloutInput]
    long_input: RolloutInput

    def run_no_grad(self, inputs: list[RolloutInput], paths: Container[str]) -> list[Tensor]: ...

    def compare(self, actual: list[Tensor], expected: list[Tensor]) -> str | None: ...


def find_sampler_problem(
    backend: Backend, forward: ForwardRunner, find_problem: Callable[[Callable[[Checks], str | None]], str | None]
) -> str | None:
    """Return the reason that the group sampler must be off, or None. Every rank must call this.

    The eager step is checked first. If a captured step then fails, the sampler falls back to a slower kind of step.

    Args:
        find_problem: Runs a check on all ranks.
    """
    with backend.weights.gather():  # offloaded weights show their device only then
        graphs = forward.sampler.graphs
    eager = Sampler(backend.policy.model, use_graphs=False) if graphs.is_on else forward.sampler
    if problem := find_problem(partial(_check_sampler, eager)):
        return problem
    while any(backend.ranks.gather([graphs.is_on])):
        if (problem := find_problem(partial(_check_sampler, forward.sampler))) is None:
            return None
        if graphs.is_on:
            graphs.fall_back(problem)
    return None


def _check_sampler(sampler: Sampler, checks: Checks) -> str | None:
    """Check that the log-probs and entropy that the sampler records are those of a forward pass."""
    backend = checks.backend
    try:
        with backend.ranks.propagate_errors(), backend.weights.gather(), backend.policy.autocast():
            batches = list(_sample_at_each_batch_size(sampler, checks))
    except Exception as error:  # unlike a failed pass through FSDP or DeepSpeed, this leaves the weights in order
        return f"the sampler failed ({type(error).__name__}: {next(iter(str(error).splitlines()), '')})"
    num_passes = max(backend.ranks.gather([len(batches)]))  # with sharded weights, all ranks must run equally many
    differences = [_compare_with_forward_pass(batch, checks) for batch in islice(cycle(batches), num_passes)]
    return next(filter(None, differences), None)


def _sample_at_each_batch_size(sampler: Sampler, checks: Checks) -> Iterator[list[_Sample]]:
    """Sample a few tokens with the run's settings, in one call for each step that the run's batches will replay.

    Yields:
        For each call, the long prompt's sample and then, separately, some samples of the short prompts.
    """
    backend = checks.backend
    config = backend.trainer_info.setup.generation_config
    settings = SamplingSettings.from_generation_config(backend.policy.model, config)
    settings = replace(settings, max_new_tokens=len(checks.long_input.completion_ids))
    rows_per_rank = backend.args.generation_batch_size // backend.ranks.count
    sizes = sampler.list_batch_sizes(rows_per_rank) if sampler.graphs.is_on else [1 + len(checks.short_inputs)]
    # The largest call comes first, so that the later ones fit the buffers for which the steps were captured.
    for size in reversed(sizes):
        prompts = [item.prompt_ids for item in (checks.long_input, *islice(cycle(checks.short_inputs), size - 1))]
        samples = zip(prompts, sampler.sample(prompts, settings, key=0), strict=True)
        long, *short = [(RolloutInput(prompt, ids), record) for prompt, (ids, record) in samples]
        yield [long]
        yield short[-_COMPARED_ROWS:]


def _compare_with_forward_pass(samples: list[_Sample], checks: Checks) -> str | None:
    recorded = torch.cat([torch.tensor([record.logps, record.entropy]) for _, record in samples], dim=1)
    padded = torch.stack(checks.run_no_grad([item for item, _ in samples], ()), dim=1).cpu()
    expected = [values[:, : len(item.completion_ids)] for values, (item, _) in zip(padded, samples, strict=True)]
    return checks.compare(list(recorded), list(torch.cat(expected, dim=1)))
