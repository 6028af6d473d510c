"""The group sampler's part of the self-test, which `trl_ext.models.self_test` runs."""

from typing import TYPE_CHECKING

import torch

from trl_ext.fast.packing import RolloutInput
from trl_ext.fast.sampler import SamplingSettings, sample_completions

if TYPE_CHECKING:
    from trl_ext.models.self_test import Check, Checks


def list_sampler_checks(shared: "type[Checks]") -> "list[Check]":
    """Return the checks that the group sampler must pass, in order. `shared` has those that other paths need too."""
    return [shared.check_padding, shared.check_packing, check_sampler]


def check_sampler(checks: "Checks") -> str | None:
    """Check that the log-probs and entropy that the group sampler records are those of a forward pass."""
    policy = checks.backend.policy
    prompts = [item.prompt_ids for item in (*checks.short_inputs, checks.long_input)]
    settings = SamplingSettings(len(checks.long_input.completion_ids), frozenset(), policy.temperature)
    with policy.autocast():
        samples = sample_completions(policy.model, prompts, settings, key=0)
    inputs = [RolloutInput(prompt, ids) for prompt, (ids, _) in zip(prompts, samples, strict=True)]
    # The long input runs separately, so that the short ones are not padded to its length.
    short, long = checks.run_no_grad(inputs[:-1], ()), checks.run_no_grad(inputs[-1:], ())
    expected = [torch.cat(pair) for pair in zip(short, long, strict=True)]
    recorded = torch.tensor([(record.logps, record.entropy) for _, record in samples], device=expected[0].device)
    return checks.compare([recorded[:, 0], recorded[:, 1]], expected)
