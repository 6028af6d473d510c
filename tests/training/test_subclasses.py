"""What a subclass of the trainer changes is honoured or refused, and never ignored."""

import pytest
import trl

from trl_ext import GRPOTrainer, UsageError
from trl_ext.testing import make_trainer, relative_error, weight_update

SCRIPT = {"a?": ["yes", "no", "not so", "y"], "bb?": ["n", "yeah", "nope", "nah"]}


class Generation:
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        batch["advantages"].clamp_(min=0)
        return batch


class Inputs:
    def _prepare_inputs(self, batch):
        inputs = super()._prepare_inputs(batch)
        return inputs | {"advantages": inputs["advantages"].clamp(min=0)}


class Loss:
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs | {"advantages": inputs["advantages"].sign()})


class Forward:
    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        logps, *rest = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        return 2 * logps, *rest


class Loader:
    def get_train_dataloader(self):
        loader = super().get_train_dataloader()
        return [[row | {"answer": "n"} for row in batch] for batch in loader]


def update(*bases, **settings):
    return weight_update(make_trainer(SCRIPT, trainer_class=type("Mine", bases, {}), **settings))


@pytest.mark.parametrize("change", [Generation, Inputs, Loss, Forward, Loader])
def test_without_plugins_a_subclass_gets_trls_result(change):
    expected = update(change, trl.GRPOTrainer)
    assert relative_error(update(trl.GRPOTrainer), expected) > 0.1
    assert relative_error(update(change, GRPOTrainer), expected) < 1e-4
    assert relative_error(update(GRPOTrainer, type("Theirs", (change, trl.GRPOTrainer), {})), expected) < 1e-4


def test_so_does_a_method_that_is_replaced_on_the_instance():
    trainer = make_trainer(SCRIPT)
    inherited = trainer._generate_and_score_completions

    def generate(inputs):
        batch = inherited(inputs)
        return batch | {"advantages": batch["advantages"].clamp(min=0)}

    trainer._generate_and_score_completions = generate
    assert relative_error(weight_update(trainer), update(Generation, trl.GRPOTrainer)) < 1e-4


def test_with_plugins_a_changed_batch_is_refused():
    with pytest.raises(UsageError, match="_generate_and_score_completions changes 'advantages'"):
        update(Generation, GRPOTrainer, plugins=["rloo"])
    with pytest.raises(UsageError, match="base class's own _generate_and_score_completions"):
        update(GRPOTrainer, type("Theirs", (Generation, trl.GRPOTrainer), {}), plugins=["rloo"])


def test_with_plugins_a_subclass_that_only_looks_at_the_batch_trains():
    class Looks:
        def _generate_and_score_completions(self, inputs):
            return dict(super()._generate_and_score_completions(inputs))

    assert relative_error(update(Looks, GRPOTrainer, plugins=["rloo"]), update(GRPOTrainer, plugins=["rloo"])) == 0


def test_with_plugins_its_own_forward_pass_is_used_and_its_own_loss_gets_a_warning(caplog):
    assert (
        relative_error(update(Forward, GRPOTrainer, plugins=["rloo"]), 2 * update(GRPOTrainer, plugins=["rloo"])) < 1e-4
    )
    update(Loss, GRPOTrainer, plugins=["rloo"])
    assert "own _compute_loss gets the core's batches" in caplog.text
