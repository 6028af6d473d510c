import pytest
import torch

from trl_ext.testing import PlainPolicy, make_trainer, relative_error, weight_update
from trl_ext_objectives.nft import likelihood_loss, row_weight, success_rate

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["y", "yep", "yo", "yeah"]}  # the second is skipped


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(("weighting", "omega", "floor"), [("failure_rate", 0.75, 1.0), ("grpo", 3**0.5, 1.2)])
def test_two_updates_have_the_gradient_of_the_formula(level, weighting, omega, floor):
    policy, q = PlainPolicy(), 0.25
    old = [policy.logps("a", text).detach() for text in SCRIPT["a"]]
    for _ in range(2):
        loss = 0
        for text, before in zip(SCRIPT["a"], old, strict=True):
            moved = policy.logps("a", text) - before
            moved = moved if level == "token" else moved.sum()
            ratio = moved.detach().exp()
            slope = -1 if text == "yes" else 0.5 * q * ratio / ((1 - q) * ((1 - q * ratio) / (1 - q)).clamp(min=floor))
            loss += (omega * slope * moved.clamp(max=10)).sum()
        policy.step(loss / (8 * 12 if level == "token" else 8))
    plugin = {"nft": {"level": level, "weighting": weighting, "floor": floor, "negative_weight": 0.5}}
    trainer = make_trainer(SCRIPT, plugins=[plugin], loss_type="dr_grpo", num_iterations=2, max_steps=2)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_on_policy_it_is_dr_grpo():
    plain = weight_update(make_trainer(SCRIPT, loss_type="dr_grpo", scale_rewards="none"))
    assert relative_error(weight_update(make_trainer(SCRIPT, plugins=["nft"], loss_type="dr_grpo")), plain) < 1e-4


@pytest.mark.vectors("nft")
def test_the_authors_loss(case, tensors, assert_matches):
    given, options, expected = tensors(case["inputs"]), case["options"], case["outputs"]
    correct, ids, mask = given["correct"].bool(), given["group_ids"], given["mask"]
    rates = [success_rate(correct[ids == group].tolist()) for group in ids]
    assert_matches(rates, expected["correct_rate"])
    weighting = ["none", "failure_rate", "grpo"][options["normalize"]]
    weights = [row_weight(c, q, weighting, options["neg_weight"]) for c, q in zip(correct, rates, strict=True)]
    log_ratio = torch.where(mask, given["logps"] - given["old_logps"], 0.0)
    if options["ratio_type"] != "token":
        log_ratio, mask = log_ratio.sum(dim=1, keepdim=True), 1000
    columns = (log_ratio.new_tensor(values)[:, None] for values in (weights, rates))
    loss = (likelihood_loss(log_ratio, *columns, options["clamp_negative"]) * mask).sum() / 1000
    loss.backward()
    assert_matches(loss, expected["loss"])
    assert_matches(given["logps"].grad, expected["grad_logps"])
