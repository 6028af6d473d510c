"""With tools, an environment and images, the update is TRL's or the method's, on one rank and on two."""

import pytest
import trl

from tests.helpers.episode_cases import CASES, Nothing, rloo_update, trainer_for
from trl_ext.testing import relative_error, weight_update
from trl_ext.testing.training import run_on_two_ranks

TRL_RUNS = ["tools", "environment", "images"]  # its loop of tool calls fails on Llava's pixels
OFF_POLICY = {"beta": 0.1, "num_iterations": 2, "max_steps": 2, "loss_type": "grpo"}


@pytest.mark.parametrize("kind", TRL_RUNS)
@pytest.mark.parametrize("settings", [{}, OFF_POLICY], ids=["defaults", "off-policy"])
def test_a_plugin_that_changes_nothing_gives_trls_update(kind, settings):
    expected = weight_update(trainer_for(kind, trainer_class=trl.GRPOTrainer, **settings))
    assert relative_error(weight_update(trainer_for(kind, plugins=[Nothing()], **settings)), expected) < 1e-4


@pytest.mark.parametrize("kind", ["tools", "environment"])
def test_without_plugins_the_fast_paths_run_and_give_trls_update(kind, logged):
    stock, ours = trainer_for(kind, trainer_class=trl.GRPOTrainer), trainer_for(kind)
    assert relative_error(weight_update(ours), weight_update(stock)) < 1e-4
    assert "shared_prompt" in ours.fast_paths
    for metric in ("tools/call_frequency", "completions/mean_length", "reward", "num_tokens"):
        assert logged(ours, metric) == pytest.approx(logged(stock, metric), rel=1e-4)
    assert logged(ours, "entropy/trained") == pytest.approx(logged(stock, "entropy"), rel=1e-4)  # no row is dead


@pytest.mark.parametrize("kind", CASES)
def test_rloo_gives_its_formulas_update(kind):
    assert relative_error(weight_update(trainer_for(kind, plugins=["rloo"])), rloo_update(kind)) < 1e-4


@pytest.mark.slow
def test_both_hold_on_two_ranks():
    def updates():
        runs = {"trl": {"trainer_class": trl.GRPOTrainer}, "nothing": {"plugins": [Nothing()]}}
        runs["rloo"] = {"plugins": ["rloo"]}
        return {
            (kind, name): weight_update(trainer_for(kind, per_device_train_batch_size=4, **settings))
            for kind in CASES
            for name, settings in runs.items()
            if kind in TRL_RUNS or name == "rloo"
        }

    first, second = run_on_two_ranks(updates, [trainer_for])
    for kind in TRL_RUNS:
        assert relative_error(first[kind, "nothing"], first[kind, "trl"]) < 1e-4, kind
    for kind in CASES:
        assert relative_error(first[kind, "rloo"], rloo_update(kind)) < 1e-4, kind
        assert first[kind, "rloo"].equal(second[kind, "rloo"]), kind
