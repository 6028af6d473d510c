"""Pairs of plugins in which one could quietly undo the other."""

import pytest

from trl_ext import UsageError
from trl_ext.testing import Recorder, make_trainer

REPLACE = {"edge-correction": {"reflect": 0, "inject": 0, "replace": 1}}


def train(with_columns, prompts, plugins, steps=1):
    """A prompt has as many correct rollouts, of four, as it has letters y."""
    recorder, data = Recorder(), with_columns(prompts, solution=["yes"] * len(prompts))
    script = lambda prompt, sample, _: "y" if sample < prompt.count("y") else "n"  # noqa: E731
    trainer = make_trainer(data, script, plugins=[*plugins, recorder], max_steps=steps)
    trainer.train()
    return trainer, [[(group.prompt, len(group.rollouts)) for group in batch] for batch in recorder.trained]


def test_gates_and_rates_rest_on_what_the_policy_drew(with_columns, logged):
    trainer, batches = train(with_columns, ["none", "yy"], [REPLACE, "ahpo", "rlep", "dcpo"])
    assert batches == [[("none", 5), ("yy", 5), ("none", 1)]]
    assert logged(trainer, "dcpo/alpha") == pytest.approx([0.1 / (0.1 + 2 / 8)])


def test_an_added_group_does_not_fill_its_prompts_place(with_columns):
    _, batches = train(with_columns, ["a", "b", "yy", "yyy"], ["ahpo", "dynamic-sampling"])
    assert batches == [[("a", 1), ("b", 1), ("yy", 4), ("yyy", 4)]]


def test_a_refill_from_a_bank_does_and_later_editors_see_it(with_columns):
    _, batches = train(with_columns, ["Ayy", "Byy", "a", "b", "Cyy", "Dyy"], ["vcrl", "rlep", "dynamic-sampling"], 2)
    assert batches == [[("Ayy", 5), ("Byy", 5)]] * 2


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        (["edge-correction", "rltf"], "List 'rltf' first"),
        (["luffy", "vcrl"], "List 'vcrl' first"),
        (["luffy", "reflect-retry"], "train_attempts"),
    ],
)
def test_a_plugin_that_would_be_undone_is_refused(with_columns, plugins, message):
    with pytest.raises(UsageError, match=message):
        train(with_columns, ["a", "b"], plugins)
