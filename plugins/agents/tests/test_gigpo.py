import pytest
import torch

from trl_ext import UsageError
from trl_ext.testing import (
    FakeRun,
    PlainPolicy,
    Tally,
    call,
    make_episodes,
    make_trainer,
    relative_error,
    standardise,
    weight_update,
)
from trl_ext_agents import spread
from trl_ext_agents.gigpo import Gigpo, discounted_returns

ADDED = [[1, 2], [3], [1, 1, 1], [2]]
"""What each episode adds, before it says "ok". A call that makes the total 3 earns 1."""


def episode(numbers):
    texts = []
    for i, n in enumerate(numbers):
        texts += [call("add", n=n), str(sum(numbers[: i + 1]))]
    return [*texts, "ok"]


def of_turns(group, advantages):
    return [[own[turn.start] for turn in row.turns] for row, own in zip(group.rollouts, advantages, strict=True)]


@pytest.mark.parametrize("scale", ["none", "group"])
def test_each_turn_is_compared_with_the_others_from_its_state(scale):
    def compared(values):
        return standardise(values) if scale == "group" else [value - sum(values) / len(values) for value in values]

    won, *_, lost = compared([1] * (3 + 2 + 4) + [0] * 2)  # an episode counts once for each turn
    at_0, at_1, at_2 = compared([0.9, 1, 0.81, 0]), compared([1, 0.9]), compared([1, 0])  # the returns, by total
    steps = [[at_0[0], at_1[0], 0], [at_0[1], 0], [at_0[2], at_1[1], at_2[0], 0], [at_0[3], at_2[1]]]
    policy, terms = PlainPolicy(), []
    for numbers, of_episode, of_steps in zip(ADDED, [won, won, won, lost], steps, strict=True):
        turns = zip(policy.turn_logps("q", episode(numbers)), of_steps, strict=True)
        terms += [(of_episode + 0.5 * step) * logps for logps, step in turns]
    policy.step(-torch.cat(terms).mean())
    script = {"q": [episode(numbers)[::2] for numbers in ADDED]}
    settings = {"environment_factory": Tally, "reward_funcs": None, "scale_rewards": scale}
    trainer = make_trainer(script, plugins=[{"gigpo": {"gamma": 0.9, "omega": 0.5}}], **settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_a_group_of_equal_rewards_still_favours_the_shorter_way():
    script = {"q": [episode(numbers)[::2] for numbers in ([3], [1, 2], [3], [1, 2])]}
    trainer = make_trainer(script, plugins=["gigpo"], environment_factory=Tally, reward_funcs=None)
    policy, terms = PlainPolicy(), []
    for numbers, step in zip(([3], [1, 2]) * 2, standardise([1, 0.95] * 2), strict=True):
        first, *later = policy.turn_logps("q", episode(numbers))
        terms += [step * first, 0 * torch.cat(later)]
    policy.step(-torch.cat(terms).mean())
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.vectors("gigpo")
def test_the_authors_advantages(case, monkeypatch):
    options, given, expected = dict(case["options"]), case["inputs"], case["outputs"]
    monkeypatch.setattr(spread, "EPSILON", options.pop("epsilon"))
    scale = options.pop("scale_rewards")
    plugin, groups = Gigpo(**options), list(map(make_episodes, given["turn_rewards"], given["turn_states"]))
    results = plugin.estimate_advantages(groups, FakeRun(plugin, scale_rewards=scale))
    for i, (group, result) in enumerate(zip(groups, results, strict=True)):
        for j, advantages in enumerate(of_turns(group, result)):
            assert advantages == pytest.approx(expected["advantages"][i][j], rel=1e-4, abs=1e-5)
            returns = discounted_returns(given["turn_rewards"][i][j], plugin.gamma)
            assert returns == pytest.approx(expected["returns"][i][j], rel=1e-4, abs=1e-5)


def test_equal_returns_give_exactly_0_and_a_batch_of_flat_groups_no_huge_advantage():
    plugin, equal = Gigpo(), make_episodes([[0, 0, 10]] * 8, [["a", "b", "c"]] * 8)
    assert of_turns(equal, *plugin.estimate_advantages([equal], FakeRun(plugin))) == [[0, 0, 0]] * 8
    flat = make_episodes([[1], [0, 1]], [["a"], ["a", "b"]])
    first, second = of_turns(flat, *plugin.estimate_advantages([flat], FakeRun(plugin, scale_rewards="batch")))
    assert (first[0], second[0]) == pytest.approx((1, -1), abs=0.01)


def test_it_says_when_it_lacks_what_it_reads(caplog):
    make_trainer({"a": ["yes", "no", "n", "y"]}, plugins=["gigpo"]).train()
    assert "the rollouts are not episodes" in caplog.text
    script = {"q": [[call("add", n=n), "yes"] for n in range(4)]}
    make_trainer(script, plugins=["gigpo"], environment_factory=Tally).train()
    assert "do not add up" in caplog.text
    with pytest.raises(UsageError, match="Give states as texts"):
        make_trainer(script, plugins=[{"gigpo": {"similarity": 0.9}}], environment_factory=Tally).train()
