import dataclasses
import math

import pytest
import torch

from trl_ext.testing import FakeRun, PlainPolicy, Recorder, make_tokens, make_trainer, relative_error, weight_update
from trl_ext_objectives.rec import Rec

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["n", "nope", "nix", "non"]}
ROWS = [(prompt, text) for prompt, texts in SCRIPT.items() for text in texts]
ADVANTAGES = [0.75, -0.25, -0.25, -0.25, 0, 0, 0, 0]
TWICE = {"scale_rewards": "none", "num_iterations": 2, "max_steps": 2}


def one_side(a, ratio):
    return ratio <= 1.02 if a >= 0 else ratio >= 0.98


LOSSES = {  # of the advantage, the log-probs, their change, and the ratio without gradient
    "one-side": ({"clip_mode": "one-side"}, lambda a, logps, d, ratio: -a * logps * one_side(a, ratio)),
    "two-side, weighted": (
        {"clip_mode": "two-side", "weight": "importance_sampling"},
        lambda a, logps, d, ratio: -a * ratio * logps * ((ratio - 1).abs() <= 0.02),
    ),
    "by sequence": (
        {"clip_mode": "one-side", "level": "sequence"},
        lambda a, logps, d, ratio: -a * logps * one_side(a, ratio.log().mean().exp()),
    ),
    "red-weight": ({"weight": "advantage", "temperature": 2}, lambda a, logps, *_: -a * math.exp(a / 2) * logps),
    "opmd": ({"regularizer": "k2"}, lambda a, logps, d, _: -a * logps + 0.1 * d**2),
    "asymre": ({"regularizer": "forward-kl"}, lambda a, logps, *_: -(a + 0.1) * logps),
    "opmd by sequence": (
        {"regularizer": "sequence-k2"},
        lambda a, logps, d, _: (-a * logps.sum() + 0.05 * d.sum() ** 2)[None],
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_two_updates_follow_the_formula(name):
    options, loss = LOSSES[name]
    policy = PlainPolicy()
    old = [policy.logps(*row).detach() for row in ROWS]
    for _ in range(2):
        rows = zip(ADVANTAGES, [policy.logps(*row) for row in ROWS], old, strict=True)
        policy.step(torch.cat([loss(a, new, new - was, (new.detach() - was).exp()) for a, new, was in rows]).mean())
    trainer = make_trainer(SCRIPT, plugins=[Rec(epsilon_low=0.02, epsilon_high=0.02, **options)], **TWICE)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_red_drop_keeps_as_many_failures_as_successes_and_all_rows_in_the_denominator():
    recorder = Recorder()
    update = weight_update(make_trainer(SCRIPT, plugins=[Rec(drop=True), recorder], scale_rewards="none"))
    (kept,) = [row.text for group in recorder.trained[0] for row in group.rollouts if row.advantage < 0]
    policy = PlainPolicy()
    policy.step(
        0.5 * (policy.logps("a", kept).sum() - policy.logps("a", "yes").sum()) / sum(len(t) + 1 for _, t in ROWS)
    )
    assert relative_error(update, policy.update) < 1e-4


def test_an_unscorable_row_is_not_imitated():
    assert not weight_update(make_trainer({"a": ["?"] * 4}, plugins=[Rec(regularizer="forward-kl")])).any()


def test_the_soft_baseline():
    policy, baselines = PlainPolicy(), {"a": 0.5 * math.log((math.exp(2) + 3) / 4), "bb": 0}
    policy.step(-torch.cat([((t == "yes") - baselines[p]) * policy.logps(p, t) for p, t in ROWS]).mean() / 1.5)
    assert relative_error(weight_update(make_trainer(SCRIPT, plugins=[Rec(soft_baseline=0.5)])), policy.update) < 1e-4


@pytest.mark.vectors("rec")
def test_the_authors_losses(case, tensors, assert_matches):
    run = FakeRun()
    for variant in case["variants"]:
        given, options = tensors(case["inputs"]), dict(variant["options"])
        options |= {"temperature": options.pop("temp"), "regularizer_coef": options["regularizer_coef"] or 0.1}
        given["advantages"] = given["advantages"][:, None].expand_as(given["mask"])
        losses = Rec(**options).objective(dataclasses.replace(make_tokens([[0]]), **given), run)
        loss = losses[given["mask"]].mean()
        loss.backward()
        assert_matches(loss, variant["outputs"]["loss"])
        assert_matches(given["logps"].grad, variant["outputs"]["grad_logps"])


@pytest.mark.parametrize(("temperature", "warns"), [(1, True), (10, False)])
def test_a_weight_that_would_drown_the_batch_gets_a_warning(temperature, warns, caplog):
    plugins = [{"rec": {"weight": "advantage", "temperature": temperature}}]
    reward = lambda completions, **_: [10.0 * (text == "y") for text in completions]  # noqa: E731
    make_trainer({"a": ["y", "n", "n", "n"]}, plugins=plugins, reward_funcs=reward, scale_rewards="none").train()
    assert ("Raise `temperature`" in caplog.text) == warns
