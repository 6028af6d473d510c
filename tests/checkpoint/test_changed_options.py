"""Resuming in the middle of a batch, after a plugin's options have changed in its code or in the recipe."""

from collections.abc import Callable
from dataclasses import field, make_dataclass
from typing import Any

import pytest
import torch
from pydantic import Field, create_model

from trl_ext import Plugin
from trl_ext.critics import TemplateCritic
from trl_ext.testing import Recorder, make_trainer, weights


class Base(Plugin):
    name = "mine"

    def shape_advantages(self, groups):
        return groups


class InOrder(frozenset):
    """A set as another process may show it."""

    def __new__(cls, order):
        made = super().__new__(cls, order)
        made.order = order
        return made

    def __repr__(self):
        return f"frozenset({{{', '.join(map(repr, self.order))}}})"


def plugin(given=(), **fields):
    return create_model("Mine", __base__=Base, **fields)(**dict(given))


def critic(given=(), **fields):
    fields |= {"function": (Callable, Field(default_factory=lambda: lambda: 0)), "tag": (str, "<a> it's")}
    return create_model("Judge", __base__=TemplateCritic, **fields)(**dict(given))


def limits(given=(), **defaults):
    fields = [(name, int, field(default=value)) for name, value in defaults.items()]
    return make_dataclass("Limits", fields, frozen=True)(**dict(given))


def version(given=(), judge=None, bounds=None, words="abc", **fields):
    nested = {"judges": (Any, {"a": [judge or critic()]}), "bounds": (Any, bounds or limits(low=1))}
    return plugin(given, words=(Any, InOrder(words)), **nested, **({"old": (int, 1)} | fields))


def run(folder, mine, resume=None):
    """The trainer, and whether it generated a batch."""
    recorder = Recorder()
    trainer = make_trainer(
        ["a", "b", "c"],
        plugins=[mine, recorder],
        reward_funcs=lambda completion_ids, **_: [float(ids[0] % 2) for ids in completion_ids],
        output_dir=str(folder),
        **{"num_iterations": 2, "max_steps": 2, "max_completion_length": 3},
        **{"save_strategy": "no" if resume else "steps", "save_steps": 1},
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer, bool(recorder.drawn)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder / "checkpoint-1", weights(run(folder, version())[0].model)


SAME = {
    "gained": version(new=(float, 1), made=(list, Field(default_factory=list)), given={"new": 1.0}),
    "lost": plugin(),
    "gained by a critic": version(judge=critic(new=(int, 3))),
    "gained by a dataclass": version(bounds=limits(low=1, high=2)),
    "a set in another order": version(words="cab"),
}
CHANGED = {
    "new and set": version(new=(int, 1), given={"new": 2}),
    "another default": version(old=(int, 2)),
    "new and set in a critic": version(judge=critic({"new": 4}, new=(int, 3))),
    "set in a critic": version(judge=critic({"patience": 9})),
    "new and set in a dataclass": version(bounds=limits({"high": 3}, low=1, high=2)),
    "another set": version(words="abd"),
}


@pytest.mark.parametrize("case", SAME)
def test_options_that_mean_the_same_resume_exactly(tmp_path, caplog, unbroken, case):
    resumed, generated = run(tmp_path, SAME[case], unbroken[0])
    assert not generated
    assert torch.equal(weights(resumed.model), unbroken[1])
    assert "resumes with" not in caplog.text


@pytest.mark.parametrize("case", CHANGED)
def test_a_changed_option_is_named_and_the_batch_is_generated_again(tmp_path, caplog, unbroken, case):
    assert run(tmp_path, CHANGED[case], unbroken[0])[1]
    assert caplog.text.count("resumes with") == 1
