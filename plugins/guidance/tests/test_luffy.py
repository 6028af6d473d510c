import pytest
import torch

from trl_ext import UsageError
from trl_ext.kernels import clipped_surrogate
from trl_ext.testing import PlainPolicy, Recorder, make_trainer, relative_error, standardise, weight_update
from trl_ext_guidance.luffy import guided_loss

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["y", "nope", "n", "never"], "aye": ["p"]}


def shaped(logps):
    return logps.exp() / (logps.exp() + 0.1)


@pytest.mark.parametrize("rows_at_once", [8, 1])
def test_the_solution_and_an_end_token_replace_row_zero(with_columns, rows_at_once, logged):
    policy, loss = PlainPolicy(), 0
    for prompt, first in [("a", "yellow"), ("bb", "y")]:  # the second has no solution
        for row, text in enumerate([first, *SCRIPT[prompt][1:]]):
            logps = policy.logps(prompt, text)
            loss -= ((row == 0) - 0.25) * (shaped(logps) if text == "yellow" else logps).sum() / (8 * 12)
    policy.step(loss)
    batches = {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": 8 // rows_at_once}
    data = with_columns(["a", "bb"], solution=["yellow", None])
    trainer = make_trainer(data, SCRIPT, plugins=["luffy"], loss_type="dr_grpo", scale_rewards="none", **batches)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert logged(trainer, "luffy/rows_replaced") == [1]


@pytest.mark.parametrize(("solution", "ratio"), [("yellow", 0.3), ("yellow, and far too long", 0.2)])
def test_the_policy_finishes_a_partial_solution_and_only_the_prefix_is_shaped(solution, ratio, with_columns):
    policy = PlainPolicy()
    logps = policy.logps("a", "yep")
    loss = -0.75 * (shaped(logps[:2]).sum() + logps[2:].sum())
    policy.step((loss + 0.25 * sum(policy.logps("a", text).sum() for text in SCRIPT["a"][1:])) / (4 * 12))
    plugins = [{"luffy": {"min_prefix_ratio": ratio, "max_prefix_ratio": ratio}}]
    settings = {"loss_type": "dr_grpo", "scale_rewards": "none", "per_device_train_batch_size": 4}
    trainer = make_trainer(with_columns("a", solution=[solution]), SCRIPT, plugins=plugins, **settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_a_solution_is_text_that_is_scored_like_any_other_or_left_out_if_too_long(with_columns):
    recorder, data = Recorder(), with_columns(["a", "bb"], solution=["n<eos>", '["y, and far too long"]'])
    make_trainer(data, SCRIPT, plugins=["luffy", recorder]).train()
    rows = [group.rollouts[0] for group in recorder.trained[0]]
    assert [(r.text, len(r.completion_ids), r.finished, r.correct) for r in rows] == [
        ("n<eos>", 7, True, False),
        ("y", 2, True, True),  # the policy's own
    ]


def test_a_column_without_any_solution_is_refused(with_columns):
    with pytest.raises(UsageError, match="'solution', which is empty in every row"):
        make_trainer(with_columns(["a", "bb"], solution=["", None]), plugins=["luffy"])


@pytest.mark.vectors("luffy")
def test_the_authors_loss(case, tensors, assert_matches):
    given, options, expected = tensors(case["inputs"]), case["options"], case["outputs"]
    logps, mask, guided = given["logps"], given["mask"], given["off_policy_mask"].bool()
    advantages, clip = torch.tensor(expected["advantages"]).double()[:, None], options["clip"] or torch.inf
    ours = mask & guided.any(dim=1, keepdim=True) & (guided | (options["clip"] is None))
    weight = torch.tensor(1.0).double() / (mask.shape[1] if options["aggregation"] == "sum-over-width" else mask.sum())
    terms = guided_loss(logps, given["old_logps"], advantages, guided, options["gamma"])
    loss = clipped_surrogate(terms.log_ratio, terms.advantages, weight, ours, terms.lower, terms.upper)
    loss = loss + clipped_surrogate(logps - given["old_logps"], advantages, weight, mask & ~ours, 1 - clip, 1 + clip)
    loss.backward()
    assert_matches(loss, expected["loss"])
    assert_matches(logps.grad, expected["grad_logps"])


def test_without_shaping_the_solution_is_trained_as_any_row(with_columns):
    update = weight_update(
        make_trainer(with_columns("a", solution=["yellow"]), SCRIPT, plugins=[{"luffy": {"shaping": False}}])
    )
    policy, pairs = PlainPolicy(), zip(["yellow", *SCRIPT["a"][1:]], standardise([1, 0, 0, 0]), strict=True)
    policy.step(-torch.cat([advantage * policy.logps("a", text) for text, advantage in pairs]).mean())
    assert relative_error(update, policy.update) < 1e-4
