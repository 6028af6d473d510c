"""Each check of `check_plugin` fails on a plugin with just that fault."""

import random
import statistics
import warnings

import numpy as np
import pytest
import torch
from pydantic import PrivateAttr

from trl_ext import Needs, Plugin, Rollout, UsageError
from trl_ext.testing import FakeRun, check_pair, check_plugin, make_group, make_tokens
from trl_ext.testing.advisories import ADVISORIES
from trl_ext.testing.conformance import CHECKS


class Sound(Plugin):
    """Has state, randomness and a token hook. Each subclass spoils one thing."""

    _batches: int = PrivateAttr(0)

    def setup(self):
        return Needs(token_scope="row")

    def shape_advantages(self, groups, run):
        self._batches += 1
        run.count("groups", len(groups))
        return [g.with_rollouts([r.scaled(self._factor(g, run) / self._batches) for r in g.rollouts]) for g in groups]

    def token_weights(self, tokens, run):
        return run.noise(tokens) * self._level(tokens)

    def state_dict(self):
        return self._batches

    def load_state_dict(self, state):
        self._batches = state

    def _factor(self, group, run):
        return 1 + run.rng.random()

    def _level(self, tokens):
        return tokens.entropy


def spoilt(**methods):
    return type("Spoilt", (Sound,), {"__module__": __name__, **methods})()


def rewards(group):
    return [row.reward for row in group.rollouts]


def known(group):
    return [reward for reward in rewards(group) if reward is not None]


class WithATable(Sound):
    _table = PrivateAttr(default_factory=lambda: torch.ones(9))

    def _level(self, tokens):
        return self._table[: tokens.mask.shape[1]]


class CountsOnly(Plugin):
    def end_step(self, run):
        run.count("nothing", 1)


class CountsNone(Plugin):
    def token_weights(self, tokens, run):
        run.count("tokens_weighted", 0)
        return tokens.entropy


FAULTS = {
    "an error": ("trains", spoilt(_factor=lambda *_: {}["missing"])),
    "no effect": ("has_effect", CountsOnly()),
    "an effect that is counted as none": ("has_effect", CountsNone()),
    "python's generator": ("deterministic", spoilt(_factor=lambda *_: 1 + random.random())),
    "numpy's generator": ("deterministic", spoilt(_factor=lambda *_: 1 + np.random.rand())),
    "torch's generator": ("deterministic", spoilt(_level=lambda self, tokens: torch.rand_like(tokens.logps))),
    "unsaved state": ("resumes", spoilt(load_state_dict=lambda self: None)),
    "a sum over None": ("odd_groups", spoilt(_factor=lambda self, group, run: 1 + sum(rewards(group)))),
    "no successes": (
        "odd_groups",
        spoilt(_factor=lambda self, group, run: 1 / statistics.fmean([r for g in run.drawn for r in known(g)] or [1])),
    ),
    ".item()": ("no_host_sync", spoilt(_level=lambda self, tokens: tokens.mask.max().item())),
    "a boolean index": ("no_host_sync", spoilt(_level=lambda self, tokens: tokens.mask[tokens.mask].max())),
    "a CPU tensor": ("no_host_sync", spoilt(_level=lambda self, tokens: torch.ones(tokens.mask.shape))),
    "a table from setup": ("no_host_sync", WithATable()),
    "a mean over the micro-batch": ("micro_batches", spoilt(_level=lambda self, tokens: tokens.entropy.mean())),
    "a setting of one rank": ("two_ranks", spoilt(_factor=lambda self, _, run: run.args.world_size)),
}


@pytest.mark.slow
def test_a_sound_plugin_passes_and_is_left_untouched():
    plugin = Sound()
    with warnings.catch_warnings(action="error", category=UserWarning):
        check_plugin(plugin)
    assert plugin.state_dict() == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_own_check(fault, request):
    check, plugin = FAULTS[fault]
    others = () if request.config.getoption("all") else set(CHECKS) - {check}  # with --all, the earlier ones must pass
    with pytest.raises(AssertionError, match=f"fails the check '{check}'"):
        check_plugin(plugin, skip=others)


def adding(change):
    """A plugin that adds the solution to each group, as `change` makes it."""

    def edit_groups(self, groups, run):
        rows = [change(run.rollout_from_text(g.prompt, g.row["solution"]), g, run) for g in groups]
        return [group.with_rollouts([*group.rollouts, row]) for group, row in zip(groups, rows, strict=True)]

    return type("Adding", (Plugin,), {"__module__": __name__, "edit_groups": edit_groups})()


class KeepsMixed(Plugin):
    def keep_group(self, group):
        return len(set(group.verdicts)) == 2


class FavoursTheCorrect(Plugin):
    def shape_advantages(self, groups):
        return [g.with_rollouts([r.scaled(2 if r.correct else 1) for r in g.rollouts]) for g in groups]


class DividesBySpread(Plugin):
    def estimate_advantages(self, groups):
        spread = min(statistics.pstdev(group.total_rewards) for group in groups) or 1
        return [[(r - statistics.fmean(g.total_rewards)) / spread for r in g.total_rewards] for g in groups]


class PunishesFailure(Plugin):
    def shape_advantages(self, groups):
        return [g.with_rollouts([r.replace(advantage=r.advantage - 0.1) for r in g.rollouts]) for g in groups]


def ended_by_hand(row, group, run):
    return Rollout(row.prompt_ids, (*row.completion_ids[:-1], 1), row.text, origin=run.name, advantage=1.0)


DOUBTS = {
    "a length that counts tools' results": (
        "tool_results",
        "length of tools' results",
        spoilt(_factor=lambda self, group, run: 1 / max(len(row.completion_ids) for row in group.rollouts)),
    ),
    "no update on a judge's scores": ("graded_rewards", "update is 0", KeepsMixed()),
    "undeclared verdicts": ("graded_rewards", "depends on correct_threshold", FavoursTheCorrect()),
    "a division by next to nothing": ("advantage_scale", "will dominate", DividesBySpread()),
    "a stump": (
        "whole_rows",
        "cut short",
        adding(lambda row, *_: row.replace(mask=[True] * len(row.mask), advantage=1.0)),
    ),
    "the tokenizer's end token": ("whole_rows", "does not end", adding(ended_by_hand)),
    "a signal in dropped groups": ("beside_a_filter", "update is 0", PunishesFailure()),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_silent_fault_gets_a_warning_and_no_error(doubt):
    check, words, plugin = DOUBTS[doubt]
    with pytest.warns(UserWarning, match=f"fails the check '{check}'.*{words}"):
        check_plugin(plugin, skip={*CHECKS, *ADVISORIES} - {check})


class DrawsAndDrops(Plugin):
    """Drops every group that it draws, and keeps a row for each."""

    def edit_groups(self, groups, run):
        return groups + [g.sibling([g.rollouts[0].replace(origin=run.name)]) for g in run.draw(2)]


class DropsEverything(Plugin):
    def edit_groups(self, groups):
        return []


@pytest.mark.parametrize(
    ("plugin", "words"), [(DrawsAndDrops(), "outlive their dropped prompts"), (DropsEverything(), "update is 0")]
)
def test_a_pair_in_which_one_undoes_the_other_fails(plugin, words):
    with pytest.raises(AssertionError, match=words):
        check_pair(plugin, "ahpo")


def test_a_run_that_is_too_short_to_resume_does_not_pass():
    with pytest.raises(AssertionError, match="too short"):
        check_plugin(Sound(), max_steps=2, skip=["has_effect"])


def test_every_check_has_a_fault_and_a_misspelt_one_is_refused():
    assert {check for check, _ in FAULTS.values()} == set(CHECKS)
    assert {check for check, _, _ in DOUBTS.values()} == set(ADVISORIES)
    with pytest.raises(UsageError, match="Did you mean 'two_ranks'"):
        check_plugin(Sound(), skip=["two-ranks"])


def test_built_groups_are_like_drawn_ones():
    run = FakeRun(prompts={"a": ["yes", "no", "?", "no"]})
    assert run.draw([0]) == [make_group([1, 0, None, 0])]


def test_built_tokens_are_padded_and_take_a_gradient():
    tokens = make_tokens([[-1, -2], [-3]], [2, [5]], old_logps=[[0, 0], [-1]])
    (tokens.advantages * (tokens.logps - tokens.old_logps) * tokens.mask).sum().backward()
    assert tokens.logps.grad.tolist() == [[2, 2], [5, 0]]
    assert tokens.old_logps.tolist() == [[0, 0], [-1, 0]]


def test_a_fake_run_keeps_its_metrics():
    run = FakeRun(step=3, progress=0.5)
    for value in (1, 3):
        run.log("mean", value)
        run.count("sum", torch.tensor(value))
        assert run.metrics == {"mean": (1 + value) / 2, "sum": 1 + 3 * (value == 3)}
    assert (run.step, run.progress) == (3, 0.5)
