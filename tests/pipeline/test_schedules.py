"""A schedule that does not end within the run gets a warning, and one that just does gets none."""

import datasets
import pytest
import trl

from trl_ext import Plugin
from trl_ext.cli import main
from trl_ext.pipeline.hooks import resolve_plugins
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.testing import make_trainer

ROWS = datasets.Dataset.from_dict({"prompt": ["a"] * 8, "answer": ["y"] * 8})


@pytest.mark.parametrize(
    ("plugin", "option", "longest", "others"),
    [
        ("spear", "warmup_batches", 6, {}),
        ("spear", "tool_bonus_batches", 6, {"tool_bonus": "cosine", "warmup_batches": 0}),
        ("remix", "mixing_batches", 5, {"convex_from": 0}),
        ("remix", "convex_from", 5, {"mixing_batches": 1}),
        ("pipo", "window", 5, {}),
        ("tba", "slope_steps", 12, {}),
        ("tba", "cut_over", 12, {}),
        ("humanline", "sync_every", 11, {}),
        ("vcrl", "early_steps", 11, {}),
        ("thinktuning", "decay_steps", 22, {"share": 0.5, "final_share": 0, "stop_share": 0.25}),
    ],
)
def test_a_plugin_warns_from_the_first_length_that_does_not_end(plugin, option, longest, others, tmp_path, caplog):
    """The run has 3 epochs of 2 batches, with 2 steps on each."""
    sizes = {"num_generations": 4, "per_device_train_batch_size": 16, "num_iterations": 2, "num_train_epochs": 3}
    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, beta=0.1, **sizes)
    for length in (longest, longest + 1):
        Pipeline(resolve_plugins([{plugin: {option: length} | others}]), args, ROWS)
        warnings = [message for message in caplog.messages if "outlasts this run" in message]
        assert [option in warning for warning in warnings] == [True] * (length > longest)


@pytest.mark.parametrize(
    ("text", "warns"),
    [
        ("warmup_steps: 3", True),
        ("warmup_steps: 2", False),
        ("warmup_steps: 0.5", False),
        ("warmup_steps: 9\nlr_scheduler_type: constant", False),
        ("warmup_steps: 9\nmax_steps: -1", False),  # offline, the epochs have no length
    ],
)
def test_check_warns_of_a_warm_up_that_never_ends(recipe, caplog, text, warns):
    assert main(["check", recipe(text), "--offline"]) == 0
    assert ("Lower warmup_steps" in caplog.text) == warns


def test_the_trainer_warns_of_the_warm_up_too(caplog):
    make_trainer(["a", "b"], warmup_steps=5, max_steps=2, lr_scheduler_type="linear")
    assert "learning_rate: a schedule of 6 steps outlasts this run of 2." in caplog.text


@pytest.mark.parametrize(("prompts", "max_steps"), [(8, 3), (6, 4)], ids=["whole steps", "a short last step"])
def test_run_epochs_is_how_often_the_prompts_are_really_sampled(prompts, max_steps):
    """A step takes two batches of two prompts, so with six prompts an epoch's last step has only one batch."""
    sampled, predicted = [], set()

    class CountsPrompts(Plugin):
        def end_step(self, drawn, run):
            sampled.extend(drawn)
            predicted.add(run.epochs)

    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "steps_per_generation": 1}
    make_trainer(list("abcdefgh"[:prompts]), plugins=[CountsPrompts()], max_steps=max_steps, **sizes).train()
    assert predicted == {len(sampled) / prompts}
