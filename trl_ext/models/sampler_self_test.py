"""The group sampler's part of the self-test, which `trl_ext.models.self_test` runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING

import torch

from trl_ext.api.episodes import Ids
from trl_ext.api.types import LogProbs
from trl_ext.backend.facade import Backend
from trl_ext.fast.packing import RolloutInput
from trl_ext.fast.sampler import Sampler
from trl_ext.fast.sampling_settings import SamplingSettings
from trl_ext.models.forward import ForwardRunner

if TYPE_CHECKING:
    from trl_ext.models.self_test import Check, Checks

_COMPARED_ROWS = 3
"""How many of a call's short prompts are compared with a forward pass."""


def find_sampler_problem(
    backend: Backend, forward: ForwardRunner, find_problem: "Callable[[Check], str | None]"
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


def _check_sampler(sampler: Sampler, checks: "Checks") -> str | None:
    """Check that the log-probs and entropy that the sampler records are those of a forward pass."""
    backend = checks.backend
    try:
        with backend.ranks.propagate_errors(), backend.weights.gather(), backend.policy.autocast():
            samples_by_call = _sample_at_each_batch_size(sampler, checks)
    except Exception as error:  # unlike a failed pass through FSDP or DeepSpeed, this leaves the weights in order
        return f"the sampler failed ({type(error).__name__}: {next(iter(str(error).splitlines()), '')})"
    long, *short = [item for samples in samples_by_call for item, _ in samples]
    # The long input runs separately, so that the short ones are not padded to its length.
    passes = zip(checks.run_no_grad([long], ()), checks.run_no_grad(short, ()), strict=True)
    expected_rows = iter(torch.stack([torch.cat(pair) for pair in passes], dim=1).cpu())
    for samples in samples_by_call:
        expected = torch.cat([next(expected_rows)[:, : len(record.logps)] for _, record in samples], dim=1)
        recorded = torch.cat([torch.tensor([record.logps, record.entropy]) for _, record in samples], dim=1)
        if difference := checks.compare(list(recorded), list(expected)):
            return difference
    return None


def _sample_at_each_batch_size(sampler: Sampler, checks: "Checks") -> list[list[tuple[RolloutInput, LogProbs]]]:
    """Sample a few tokens with the run's settings, in one call for each step that the run's batches will replay.

    Returns:
        Some samples of each call. The very first is that of the long prompt.
    """
    backend = checks.backend
    settings = SamplingSettings.from_generation_config(
        backend.policy.model, backend.trainer_info.setup.generation_config
    )
    settings = replace(settings, max_new_tokens=len(checks.long_input.completion_ids))
    rows_per_rank = backend.args.generation_batch_size // backend.ranks.count
    sizes = sampler.list_batch_sizes(rows_per_rank) if sampler.graphs.is_on else [1 + len(checks.short_inputs)]
    samples_by_call: list[list[tuple[RolloutInput, LogProbs]]] = []
    # The largest call comes first, so that the later ones fit the buffers for which the steps were captured.
    for size in reversed(sizes):
        long: list[Ids] = [] if samples_by_call else [checks.long_input.prompt_ids]
        prompts = long + [item.prompt_ids for item in islice(cycle(checks.short_inputs), size - len(long))]
        samples = sampler.sample(prompts, settings, key=0)
        rows = sorted({*range(len(long)), *range(size)[-_COMPARED_ROWS:]})
        samples_by_call.append([(RolloutInput(prompts[row], samples[row][0]), samples[row][1]) for row in rows])
    return samples_by_call
