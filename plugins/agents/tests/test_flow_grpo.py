import pytest
import torch

from trl_ext import UsageError
from trl_ext.testing import (
    FakeRun,
    PlainPolicy,
    make_episodes,
    make_trainer,
    relative_error,
    standardise,
    tiny_tokenizer,
    weight_update,
)
from trl_ext_agents import spread
from trl_ext_agents.flow_grpo import FlowGrpo

EPISODES = [
    [("plan:", "yes")],
    [("plan:", "look"), ("saw 1, plan:", "go"), ("saw 22, plan:", "no")],
    [("plan:", "go"), ("saw 3, plan:", "go on"), ("lost, plan:", "n")],
    [("plan:", "look"), ("saw 1, plan:", "y")],
]
"""Each turn's prompt, which holds none of the earlier turns, and its reply."""
REWARDS = [1, 0, 0, 1]


def planner(prompts, trainer):
    encode = tiny_tokenizer().encode
    replies = [[encode(f"{reply}<eos>") for _, reply in turns] for turns in EPISODES]
    return {
        "prompt_ids": [encode(prompt) for prompt in prompts],
        "completion_ids": [[token for ids in own for token in [*ids, *encode("|")]] for own in replies],
        "env_mask": [[flag for ids in own for flag in [1] * len(ids) + [0]] for own in replies],
        "turn_prompt_ids": [[encode(prompt) for prompt, _ in turns] for turns in EPISODES],
        "logprobs": None,
    }


def update(options, **settings):
    settings |= {"rollout_func": planner, "reward_funcs": lambda **_: REWARDS, "max_completion_length": 30}
    return weight_update(make_trainer(["task"], plugins=[{"flow-grpo": options}], **settings))


def test_each_turn_is_a_sample_under_its_own_prompt_with_its_episodes_reward():
    policy, turns = PlainPolicy(), [turn for episode in EPISODES for turn in episode]
    advantages = standardise([reward for reward, episode in zip(REWARDS, EPISODES, strict=True) for _ in episode])
    policy.step(-torch.cat([a * policy.logps(*turn) for a, turn in zip(advantages, turns, strict=True)]).mean())
    assert relative_error(update({}), policy.update) < 1e-4


def test_the_papers_form_is_a_mean_over_tokens_then_turns_then_episodes():
    policy = PlainPolicy()
    means = [sum(policy.logps(*turn).mean() for turn in episode) / len(episode) for episode in EPISODES]
    policy.step(-sum(a * mean for a, mean in zip(standardise(REWARDS), means, strict=True)) / 4)
    actual = update({"episode_mean": "episodes", "loss_mean": "nested"}, loss_type="grpo")
    assert relative_error(actual, policy.update) < 1e-4


@pytest.mark.vectors("flow-grpo")
def test_the_authors_advantages(case, monkeypatch):
    monkeypatch.setattr(spread, "EPSILON", case["options"]["epsilon"])
    plugin, groups = FlowGrpo(), []
    for rewards, turns in zip(case["inputs"]["rewards"], case["inputs"]["turns"], strict=True):
        groups.append(make_episodes([[0] * (n - 1) + [reward] for reward, n in zip(rewards, turns, strict=True)]))
    results = plugin.estimate_advantages(groups, FakeRun(plugin, scale_rewards=case["options"]["scale_rewards"]))
    for result, expected in zip(results, case["outputs"]["advantages"], strict=True):
        assert result == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "cure"), [({"loss_mean": "nested"}, "loss_type: grpo"), ({"episode_mean": "episodes"}, "plain GRPO")]
)
def test_a_form_that_cannot_work_is_refused(options, cure):
    with pytest.raises(UsageError, match=cure):
        update(options)
