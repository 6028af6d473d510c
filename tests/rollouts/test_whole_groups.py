"""A reward that compares a group's rows sees them all, on any number of ranks."""

import os
from collections import Counter

import datasets
import pytest
import torch

from trl_ext import Plugin, UsageError
from trl_ext.rewards import exact_answer
from trl_ext.testing import PlainPolicy, Tally, make_trainer, relative_error, standardise, weight_update
from trl_ext.testing.training import run_on_two_ranks
from trl_ext.trainer import get_session
from trl_ext.training.session import sample_held_out_groups


class Refills(Plugin):
    def edit_groups(self, groups, run):
        return groups + run.draw(1) + run.draw(3)


def observe(action="train", **settings):
    """How many rows of its prompt each row was scored with."""
    sizes = set()

    def vote(prompts, completions, **_):
        sizes.update(map(prompts.count, prompts))
        return [float(completion == "y") for completion in completions]

    settings = {"reward_funcs": vote, "max_steps": 2} | settings
    trainer = make_trainer(list("abcdefgh"), lambda _, i, __: "yn"[i % 2], **settings)
    if action == "train":
        trainer.train()
    elif action == "evaluate":
        trainer.evaluate(datasets.Dataset.from_dict({"prompt": list("ab")}))
    else:
        sample_held_out_groups(
            get_session(trainer), [{"prompt": prompt} for prompt in "abc"], samples=6, temperature=None, at_once=4
        )
    return sizes


# Two ranks get two rows each of "b", and a vote within either half would have another winner.
BALLOTS = {"a": ["y", "n", "n", "o"], "b": ["y", "n", "o", "n"], "c": ["o", "o", "y", "n"]}


def voted(**settings):
    """The update under a majority vote and a built-in reward, and the column that the vote logged."""

    async def vote(prompts, completions, log_extra, **_):
        rows = list(zip(prompts, completions, strict=True))
        winners = [Counter(c for p, c in rows if p == prompt).most_common(1)[0][0] for prompt in prompts]
        log_extra("winner", winners)
        return [float(winner == completion) for winner, completion in zip(winners, completions, strict=True)]

    rewards = {"reward_funcs": [vote, exact_answer], "reward_weights": [1.0, 0.5]}
    trainer = make_trainer(BALLOTS, per_device_train_batch_size=6, **rewards, **settings)
    return weight_update(trainer), "".join(trainer._logs["extra"]["winner"])


def test_held_out_groups_are_scored_whole():
    assert observe("held out") == {6}


def test_on_two_ranks():
    def verdicts(completions, **_):
        return ["good" if os.environ["RANK"] == "1" else 1.0] * len(completions)

    def of_environments(environments, **_):
        return [0.0] * len(environments)

    def of_keywords(prompts, **given):
        return [0.0 for _ in given.get("environments") or prompts]

    def scenarios():
        with pytest.raises(UsageError, match="'verdicts' returned 'good'"):  # also on the rank that had numbers
            observe(reward_funcs=verdicts, per_device_train_batch_size=2)
        with pytest.raises(UsageError, match=r"'of_environments' cannot get whole groups.*steps_per_generation"):
            observe(reward_funcs=of_environments, environment_factory=Tally, per_device_train_batch_size=2)
        with pytest.raises(UsageError, match=r"reads `environments`.*steps_per_generation"):
            observe(reward_funcs=of_keywords, environment_factory=Tally, per_device_train_batch_size=2)
        assert observe(per_device_train_batch_size=2, environment_factory=Tally, max_steps=1) == {4}
        assert observe("evaluate", per_device_eval_batch_size=2) == {4}
        assert observe(plugins=[Refills()], max_steps=1) == {4}
        assert observe("held out") == {6}
        return voted(), voted(fast=False)

    policy, terms = PlainPolicy(), []
    for (prompt, texts), winner in zip(BALLOTS.items(), "nno", strict=True):
        advantages = standardise([(text == winner) + 0.5 * (text == "y") for text in texts])
        terms += [a * policy.logps(prompt, text) for a, text in zip(advantages, texts, strict=True)]
    policy.step(-torch.cat(terms).mean())
    for results in run_on_two_ranks(scenarios):
        for update, winners in results:
            assert relative_error(update, policy.update) < 1e-4
            assert winners == "nnnnnnnnoooo"
