"""From the reward functions' scores to verdicts and advantages."""

import functools
import math

import pytest

from tests.helpers.inline_plugins import trainer_with
from trl_ext import Plugin, UsageError
from trl_ext.testing import Recorder, make_trainer, weight_update

SCRIPT = {"a": ["hello", "no", "y", "n"], "b": ["n"] * 4}
both_loops = pytest.mark.parametrize("fast", [False, True])


def test_correctness_follows_the_named_reward_and_its_threshold():
    def graded(completions, scale, **_):
        return [scale * (completion[0] == "y") for completion in completions]

    class Judge:
        def __call__(self, completions, **_):
            return [0.7 * (len(completion) > 2) for completion in completions]

    funcs = [functools.partial(graded, scale=1), functools.partial(graded, scale=2), Judge()]
    recorder = Recorder()
    trainer_with(recorder, reward_funcs=funcs, correctness_reward="Judge", correct_threshold=0.7).train()
    rollouts = recorder.drawn[0][0].rollouts
    assert [rollout.correct for rollout in rollouts] == [True, False, True, False]
    assert rollouts[3].rewards == {"graded": 1, "graded_2": 2, "Judge": 0}
    with pytest.raises(UsageError, match="matches 2"):
        trainer_with(reward_funcs=funcs, correctness_reward="graded")


def test_an_infinite_reward_names_its_function():
    def boundless(completions, **_):
        return [math.inf] * len(completions)

    with pytest.raises(UsageError, match="'boundless' returned inf"):
        trainer_with(reward_funcs=boundless).train()


def test_equal_rewards_give_no_advantage_at_all():
    assert not weight_update(trainer_with(reward_funcs=lambda completions, **_: [0.1] * len(completions))).any()


@both_loops
def test_an_infinite_reward_is_named(fast):
    def endless(completions, **_):
        return [0.0] * 7 + [-math.inf]

    with pytest.raises(UsageError, match="'endless' returned -inf"):
        make_trainer(list(SCRIPT), SCRIPT, reward_funcs=endless, fast=fast).train()


def test_a_lone_correct_rollout_has_no_advantage():
    class KeepsCorrect(Plugin):
        def edit_groups(self, groups):
            return [group.with_rollouts([row for row in group.rollouts if row.correct]) for group in groups]

    recorder = Recorder()
    make_trainer(list(SCRIPT), SCRIPT, plugins=[KeepsCorrect(), recorder]).train()
    assert [(row.reward, row.advantage) for group in recorder.trained[0] for row in group.rollouts] == [(1, 0)]
