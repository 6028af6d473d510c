"""Where the trainer takes its prompts from: a stream, a dataset that is set late, or a sampler of its own."""

import datasets
import pytest

from tests.helpers.inline_plugins import ROLLOUTS, trainer_with
from trl_ext import GRPOTrainer, UsageError
from trl_ext.testing import Recorder, make_trainer, relative_error, weight_update


def test_a_streamed_dataset_trains_as_an_indexed_one_does():
    data = datasets.Dataset.from_dict({"prompt": list(ROLLOUTS), "answer": ["y", "y"]})
    indexed, streamed = (
        weight_update(make_trainer(rows, ROLLOUTS, plugins=["edge-advantage"]))
        for rows in (data, data.to_iterable_dataset())
    )
    assert relative_error(streamed, indexed) == 0


def test_a_dataset_that_is_swapped_in_later_is_the_one_trained_on():
    recorder = Recorder()
    trainer = make_trainer(["old", "older"], ROLLOUTS, plugins=[recorder])
    trainer.train_dataset = datasets.Dataset.from_dict({"prompt": list(ROLLOUTS), "answer": ["y", "y"]})
    trainer.train()
    assert [group.prompt for group in recorder.trained[0]] == list(ROLLOUTS)


def test_a_subclass_keeps_its_own_sampler_or_is_refused():
    class LastTwo(GRPOTrainer):
        def _get_train_sampler(self, dataset=None):
            return [1] * 4 + [2] * 4

    update = weight_update(make_trainer(["unused", *ROLLOUTS], ROLLOUTS, trainer_class=LastTwo))
    assert relative_error(update, weight_update(trainer_with())) < 1e-4
    with pytest.raises(UsageError, match="_get_train_sampler"):
        trainer_with("vade", trainer_class=LastTwo)
