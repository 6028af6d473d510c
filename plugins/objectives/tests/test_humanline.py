import pytest
import torch
import trl
from datasets import Dataset

from trl_ext.kernels import clipped_surrogate
from trl_ext.pipeline.hooks import resolve_plugins
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update
from trl_ext_objectives.humanline import Humanline, clamped_surrogate

TEXTS = ["yes", "no", "nah", "n"]
ADVANTAGES = torch.tensor(standardise([1, 0, 0, 0])).repeat_interleave(torch.tensor([4, 3, 4, 2]))


def logps(policy):
    return torch.cat([policy.logps("a", text) for text in TEXTS])


@pytest.mark.parametrize(("sync_every", "beta"), [pytest.param(1, 0, marks=pytest.mark.long), (2, 0.5)])
def test_the_ratio_and_the_penalty_follow_the_weights_before_the_last_synced_step(sync_every, beta, surrogate):
    """One batch serves all five steps, so reference log-probs that were kept from its start would show."""
    policy, clamped = PlainPolicy(), 0
    reference = logps(policy).detach()
    for step in range(1, 6):
        current = logps(policy)
        gap = current - reference
        clamped += ((ADVANTAGES > 0) & (gap < -0.05) | (ADVANTAGES < 0) & (gap > 0.1)).sum()
        loss = surrogate(gap.clamp(-0.05, 0.1), ADVANTAGES) + beta * ((-gap).exp() + gap - 1)
        if step % sync_every == 0:
            reference = current.detach()
        policy.step(loss.mean())
    assert clamped

    plugin = Humanline(log_ratio_low=-0.05, log_ratio_high=0.1, sync_every=sync_every)
    settings = {"num_iterations": 5, "max_steps": 5, "beta": beta, "use_bias_correction_kl": False}
    assert relative_error(weight_update(make_trainer({"a": TEXTS}, plugins=[plugin], **settings)), policy.update) < 1e-4


def test_a_run_that_ends_before_the_reference_moves_is_warned(caplog):
    make_trainer({"a": TEXTS}, plugins=[{"humanline": {"sync_every": 12}}], max_steps=12)
    assert "Lower sync_every" in caplog.text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1),
        ({"num_iterations": 16}, 3),
        ({"num_iterations": 2, "steps_per_generation": 128, "gradient_accumulation_steps": 4}, 12),
    ],
)
def test_by_default_the_reference_moves_as_often_within_a_batch_as_in_the_paper(settings, expected, tmp_path):
    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, **settings)
    needs = Pipeline(resolve_plugins(["humanline"]), args, Dataset.from_list([{"prompt": "a"}] * 128)).registry.needs
    assert needs["humanline"].models["reference"].every == expected


@pytest.mark.vectors("humanline-grpo")
def test_the_authors_loss(case, tensors, assert_matches):
    given, options = tensors(case["inputs"]), case["options"]
    mask, gap = given["mask"], given["logps"] - given["ref_logps"]
    clamp, epsilons = (options["log_epsilon_P"], options["log_epsilon_R"]), (options["epsilon"],) * 2
    ours = clamped_surrogate(gap, given["advantages"][:, None], clamp, epsilons)
    total = clipped_surrogate(ours.log_ratio, ours.advantages, mask.double(), mask, ours.lower, ours.upper)
    loss = (total + options["beta"] * ((-gap).exp() + gap - 1)[mask].sum()) / mask.sum()
    loss.backward()
    assert_matches(loss, case["outputs"]["loss"])
    assert_matches(given["logps"].grad, case["outputs"]["grad_logps"])
