import itertools
import math
import random

import pytest
import torch

from trl_ext import UsageError
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update
from trl_ext_advantages.max_at_k import best_of_k_rewards

SCRIPT = {"a": ["yes", "no", "maybe", "n"], "bb": ["y", "never", "nah", "yo"]}


def by_length(completions, **_):
    return [len(text) / 4 for text in completions]


def by_subsets(rewards, k, drifts):
    subsets = list(itertools.combinations(range(len(rewards)), k))
    worth = {s: (1 + sum(drifts[j] for j in s)) * max(rewards[j] for j in s) for s in subsets}
    return [sum(worth[s] for s in subsets if i in s) / len(subsets) for i in range(len(rewards))]


def test_the_closed_form_is_the_sum_over_subsets():
    rng = random.Random(0)
    for n in range(1, 8):
        for k, drifting in itertools.product(range(1, n + 1), (0, 1)):
            rewards = [rng.choice([-1, 0, 0.3, 0.3, 1]) for _ in range(n)]
            drifts = [drifting * rng.uniform(-0.5, 0.5) for _ in range(n)]
            assert best_of_k_rewards(rewards, k, drifts) == pytest.approx(by_subsets(rewards, k, drifts))


def test_rows_that_tie_in_the_formula_tie_exactly():
    assert len(set(best_of_k_rewards([0.1] * 7, 3))) == 1
    assert len(set(best_of_k_rewards([0.1, 0.2, 0.7, 0.7, 0.7, 0.7, 0.7], 3))) == 1  # any three hold a best one


@pytest.mark.parametrize("max_drift", [None, 0.3])
def test_two_updates_follow_the_formula(max_drift, surrogate):
    policy = PlainPolicy()
    old = {(p, text): policy.logps(p, text).detach() for p, texts in SCRIPT.items() for text in texts}
    for _ in range(2):
        losses = []
        for prompt, texts in SCRIPT.items():
            moved = [policy.logps(prompt, text) - old[prompt, text] for text in texts]
            drifts = [min(max(math.expm1(d.sum().item()), -0.3), 0.3) if max_drift else 0 for d in moved]
            losses += map(surrogate, moved, standardise(by_subsets(by_length(texts), 2, drifts)))
        policy.step(torch.cat(losses).mean())
    settings = {"num_iterations": 2, "max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    trainer = make_trainer(SCRIPT, plugins=[{"max-at-k": {"max_drift": max_drift}}], reward_funcs=by_length, **settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.parametrize("last", ["yep", "nah"], ids=["as drawn", "once shaped"])
def test_drift_gives_a_flat_group_no_advantage(last):
    script, settings = {"a": SCRIPT["a"], "bb": ["y", "yes", "yo", last]}, {"num_iterations": 2, "max_steps": 2}
    updates = [
        weight_update(make_trainer(script | {"bb": texts}, plugins=[{"max-at-k": {"max_drift": 0.3}}], **settings))
        for texts in (script["bb"], ["n", "nah", "no", "nix"])
    ]
    assert relative_error(*updates) < 1e-4


def test_it_says_that_standardising_undoes_it_on_two_valued_rewards(caplog):
    make_trainer(SCRIPT, plugins=["max-at-k"]).train()
    assert "scale_rewards: none" in caplog.text


@pytest.mark.parametrize(("options", "message"), [({"k": 4}, "would tie"), ({"max_drift": 0.2}, "num_iterations")])
def test_what_could_teach_nothing_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(SCRIPT, plugins=[{"max-at-k": options}])
