from itertools import groupby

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
from trl_ext_agents.mt_grpo import MtGrpo

THREE, ONE = call("add", n=3), call("add", n=1)
EPISODES = [[THREE, "3", "yes"], [THREE, "3", ONE, "4", "no"], [ONE, "1", "yo"], ["nah"]]
SCRIPT = {"q": [texts[::2] for texts in EPISODES]}


@pytest.mark.parametrize("options", [{}, {"turn_reward_funcs": ["Tally"]}], ids=["turns", "functions"])
def test_only_the_first_turn_is_credited_with_the_turn_level_reward(options):
    """The environment pays for reaching 3, and the reward function twice over for an answer that starts with "y"."""
    turn, outcome, merged = standardise([1, 1, 0, 0]), standardise([2, 0, 2, 0]), standardise([3, 1, 2, 0])
    policy, terms = PlainPolicy(), []
    for i, texts in enumerate(EPISODES):
        first, *later = policy.turn_logps("q", texts)
        terms.append((outcome[i] + 0.5 * turn[i] if later else merged[i]) * first)
        terms += [outcome[i] * logps for logps in later]
    policy.step(-torch.cat(terms).mean())
    plugin = {"mt-grpo": {"turn_advantage_coef": 0.5, **options}}
    trainer = make_trainer(SCRIPT, plugins=[plugin], environment_factory=Tally, reward_weights=[2.0])
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


@pytest.mark.vectors("mt-grpo")
def test_the_authors_advantages(case):
    """Rows whose first reply is a complaint about the format are left out, as the departures say."""
    given, size = case["inputs"], case["options"]["num_generations"]
    plugin = MtGrpo(turn_advantage_coef=case["options"]["turn_advantage_coef"])
    rewards = [
        [of_turn, *[0] * (len(replies) - 1), outcome] if replies else [of_turn + outcome]
        for of_turn, outcome, replies in zip(
            given["turn_reward"], given["outcome_reward"], given["reply_is_result"], strict=True
        )
    ]
    groups = [make_episodes(rewards[start : start + size]) for start in range(0, len(rewards), size)]
    rows = [row for group in groups for row in group.rollouts]
    results = [own for of_group in plugin.estimate_advantages(groups, FakeRun(plugin)) for own in of_group]
    compared = [i for i, replies in enumerate(given["reply_is_result"]) if replies[:1] != [False]]
    assert len(compared) >= 6
    for i in compared:
        runs = groupby(zip(given["mask"][i], case["outputs"]["advantages"][i], strict=True))
        expected = [value for (is_own, value), _ in runs if is_own]
        actual = [results[i][turn.start] for turn in rows[i].turns] if len(expected) > 1 else [results[i]]
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_equal_outcomes_stay_equal_when_the_turn_level_reward_is_taken_off_a_rounded_total():
    group, plugin = make_episodes([[0.7, 100.1], [0.2, 100.1], [0.1, 100.1]]), MtGrpo()
    rounded = [row.replace(reward=torch.tensor(row.reward).item()) for row in group.rollouts]
    (advantages,) = plugin.estimate_advantages([group.with_rollouts(rounded)], FakeRun(plugin))
    assert [own[-1] for own in advantages] == [0, 0, 0]


def test_it_says_when_it_has_no_turn_level_reward(caplog):
    make_trainer(SCRIPT, plugins=["mt-grpo"], tools=[Tally().add]).train()
    assert "Set turn_reward_funcs" in caplog.text
    with pytest.raises(UsageError, match="names 'tally', but the run's rewards are"):
        make_trainer(SCRIPT, plugins=[{"mt-grpo": {"turn_reward_funcs": ["tally"]}}], environment_factory=Tally).train()


@pytest.mark.parametrize(("episode", "warns"), [([THREE, ONE, "no"], False), ([ONE, call("add", n=2), "no"], True)])
def test_it_says_when_the_first_turn_gets_a_later_turns_reward(episode, warns, caplog):
    make_trainer({"q": [episode, ["yes"]]}, plugins=["mt-grpo"], environment_factory=Tally).train()
    assert ("credits those to the first turn alone" in caplog.text) == warns
