import math
from statistics import fmean, stdev

import pytest
import torch

from trl_ext import UsageError
from trl_ext.testing import PlainPolicy, make_trainer, relative_error, standardise, weight_update
from trl_ext_advantages.hbpo import Curve, intra_advantages

AFTER = {"a4:": ["y", "yes!!"], "a8:": ["n", "yep"], "b4:": ["n", "no"], "b8:": ["no", "n"]}
PLUGIN = {"hbpo": {"budgets": [4, 8], "prefix": "{budget}:"}}


def has_y(completions, **_):
    return [float("y" in text) for text in completions]


def f(x):
    return 4 * math.cos(math.pi * x / 24)


@pytest.mark.parametrize(("options", "weight"), [({"intra_weight": 1}, 1), ({}, 0)])
def test_each_budget_has_its_prefix_its_reward_and_its_own_baseline(options, weight, logged):
    rows = {
        "a": {"4:y": f(4), "4:yes!!": f(8) - 4 / 12, "8:n": 0, "8:yep": f(8)},
        "b": dict.fromkeys(["4:n", "4:no", "8:no", "8:n"], 0),  # all wrong: only the paper's term pushes it down
    }
    policy, terms = PlainPolicy(), []
    for prompt, rewards in rows.items():
        for text, inter in zip(rewards, standardise([*rewards.values()]), strict=True):
            intra = fmean(reward for other, reward in rewards.items() if other[0] == text[0]) - f(int(text[0]))
            terms.append((inter + weight * intra) * policy.logps(prompt, text))
    policy.step(-torch.cat(terms).mean())
    plugin = {"hbpo": PLUGIN["hbpo"] | options}
    trainer = make_trainer(["a", "b"], AFTER, plugins=[plugin], reward_funcs=has_y)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4
    assert logged(trainer, "reward") == [3 / 8]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_generations": 3, "per_device_train_batch_size": 6}, "cannot be split evenly"),
        ({"max_completion_length": 8}, "below max_completion_length"),
        ({"rollout_func": print}, "rollout_func"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(["a", "b"], plugins=[PLUGIN], **settings)


@pytest.mark.vectors("hbpo")
def test_the_authors_rewards_and_advantages(case):
    """Their code takes π as 3.1416, caps a short answer's reward by the over-budget line too, and doubles A_intra."""
    given, options, expected = case["inputs"], case["options"], case["outputs"]
    curve = Curve(options["max_length"], options["beta"], options["alpha"])
    rows = zip(given["correct"], given["lengths"], given["budgets"], strict=True)
    rewards = [min(curve.reward(c, n, b), curve.at(n) - curve.alpha * abs(n - b)) for c, n, b in rows]
    assert rewards == pytest.approx(expected["rewards"], rel=1e-4, abs=1e-6)  # the tolerance that the file states
    for group in set(given["group_ids"]):
        own, budgets, theirs = (
            [value for value, g in zip(column, given["group_ids"], strict=True) if g == group]
            for column in (rewards, given["budgets"], expected["advantages"])
        )
        pairs = zip(own, intra_advantages(own, budgets, curve), strict=True)
        ours = [(reward - fmean(own)) / (stdev(own) + 1e-6) + 2 * intra for reward, intra in pairs]
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
