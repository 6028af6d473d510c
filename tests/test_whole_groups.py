"""A reward that compares a group's rows sees them all, or the user is warned."""

import os

import datasets
import pytest

from trl_ext import Plugin, UsageError
from trl_ext.adapter.backend.trainer import session_of
from trl_ext.adapter.held_out import sample_groups
from trl_ext.rewards import exact_answer
from trl_ext.testing import make_trainer
from trl_ext.testing.ranks import on_two_ranks


class Refills(Plugin):
    def edit_groups(self, groups, run):
        return groups + run.draw(1) + run.draw(3)


def observe(action="train", **settings):
    """How many rows of its prompt each row was scored with, and the warnings of a split."""
    sizes, warnings = set(), []

    def vote(prompts, completions, **_):
        sizes.update(map(prompts.count, prompts))
        return [float(completion == "y") for completion in completions]

    settings = {"reward_funcs": vote, "max_steps": 2} | settings
    trainer = make_trainer(list("abcdefgh"), lambda _, i, __: "yn"[i % 2], **settings)
    trainer._reward_watch._warn = warnings.append
    if action == "train":
        trainer.train()
    elif action == "evaluate":
        trainer.evaluate(datasets.Dataset.from_dict({"prompt": list("ab")}))
    else:
        sample_groups(
            session_of(trainer), [{"prompt": prompt} for prompt in "abc"], samples=6, temperature=None, at_once=4
        )
    return sizes, [warning for warning in warnings if "split over ranks" in warning]


def test_held_out_groups_are_scored_whole():
    assert observe("held out") == ({6}, [])


def test_on_two_ranks():
    def verdicts(completions, **_):
        return ["good" if os.environ["RANK"] == "1" else 1.0] * len(completions)

    def scenarios():
        with pytest.raises(UsageError, match="'verdicts' returned 'good'"):  # also on the rank that had numbers
            observe(reward_funcs=verdicts)
        return {
            "split": observe(per_device_train_batch_size=2),
            "split in TRL's loop": observe(per_device_train_batch_size=2, fast=False),
            "split evaluation": observe("evaluate", per_device_eval_batch_size=2),
            "cured": observe(per_device_train_batch_size=2, steps_per_generation=2),
            "refills": observe(plugins=[Refills()], max_steps=1),
            "held out": observe("held out"),
            "built in": observe(per_device_train_batch_size=2, reward_funcs=exact_answer),
        }

    for seen in on_two_ranks(scenarios):
        for name in ("split", "split in TRL's loop", "split evaluation"):
            sizes, (warning,) = seen[name]
            assert sizes == {2}
            assert ("per_device_eval_batch_size" if "evaluation" in name else "steps_per_generation") in warning
        assert seen["cured"] == seen["refills"] == ({4}, [])
        assert seen["held out"] == ({6}, [])
        assert seen["built in"] == (set(), [])
