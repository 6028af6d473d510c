"""Work on the host that must not grow with the number of micro-steps, and what must hold although it is skipped."""

from collections import Counter

import pytest
from transformers import TrainerCallback

from trl_ext import GRPOTrainer, Plugin
from trl_ext.testing import make_trainer, tiny_model

SCRIPT = {str(group): ["yes", "no", "not so", "y"] for group in range(4)}
SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}


def walks_in_a_step(micro_batch):
    """How often the second step visits a module deep in the model, to set its mode or only to list it."""
    model, walks = tiny_model(), Counter()

    class Counted(type(model.model.norm)):
        def train(self, mode=True):
            walks["train"] += 1
            return super().train(mode)

        def named_modules(self, *args, **kwargs):
            walks["list"] += 1
            return super().named_modules(*args, **kwargs)

    class Clears(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            walks.clear()

    model.model.norm.__class__ = Counted
    split = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 16 // micro_batch}
    make_trainer(SCRIPT, model=model, callbacks=[Clears()], max_steps=2, **split).train()
    return walks


def test_more_micro_steps_and_passes_do_not_walk_through_the_model_more_often():
    few = walks_in_a_step(micro_batch=8)
    assert few["train"]
    assert walks_in_a_step(micro_batch=1) == few


class EvaluatesInItsForwardPass(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, *args, **kwargs):
        results = super()._get_per_token_logps_and_entropies(model, *args, **kwargs)
        model.eval()
        assert not model.model.norm.training
        model.train()
        return results


@pytest.mark.parametrize("where", ["callback", "hook", "forward pass"])
def test_every_pass_runs_in_training_mode_whoever_changes_the_mode(where):
    model, modes = tiny_model(), []

    class Callback(TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            model.train(where != "callback")

    class Hook(Plugin):
        def start_update(self, tokens):
            model.train(where != "hook")
            modes.clear()

    kind = EvaluatesInItsForwardPass if where == "forward pass" else GRPOTrainer
    model.model.norm.register_forward_hook(lambda module, *_: modes.append(module.training))
    make_trainer(SCRIPT, model=model, trainer_class=kind, plugins=[Hook()], callbacks=[Callback()], **SPLIT).train()
    assert len(modes) > 1
    assert all(modes)
