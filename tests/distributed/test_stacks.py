"""FSDP and DeepSpeed on two ranks, against one plain rank on the CPU. A stack takes one launch.

`make test-stacks` has the two on CPUs, and `make test-gpu` on GPUs.
"""

from functools import cache, partial

import pytest
import torch

from tests.helpers import sharded_runs
from tests.helpers.stacks import STACKS
from trl_ext.testing.training import run_on_two_ranks

pytestmark = pytest.mark.stacks
IN_CI = ("fsdp2", "zero3")


def pytest_generate_tests(metafunc):
    if "stack" in metafunc.fixturenames:
        metafunc.parametrize("stack", STACKS if metafunc.config.getoption("all") else IN_CI)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sharded_runs.save_model(folder)
    return folder


@pytest.fixture(scope="module")
def on_one_rank(model_folder, tmp_path_factory):
    """Gives the weights before a scenario, and its result."""

    @cache
    def run(name, uses_generate):
        trainer = sharded_runs.build(model_folder, **({"uses_generate": uses_generate} | sharded_runs.SCENARIOS[name]))
        before = sharded_runs.saved_weights(trainer, tmp_path_factory.mktemp("before"))
        return before, sharded_runs.train(trainer, tmp_path_factory.mktemp("after"))

    return run


@pytest.mark.parametrize("name", sharded_runs.SCENARIOS)
def test_every_plugin_of_the_scenarios_has_an_effect(name, on_one_rank):
    _, result = on_one_rank(name, False)
    for plugin, effects in result.effects.items():
        assert any(effects.values()), plugin
    replaces_generate = sharded_runs.SCENARIOS[name].keys() & {"uses_generate", "uses_server", "case", "script"}
    assert ("group_sampler" in result.paths_off) == bool(replaces_generate)


def test_two_sharded_ranks_give_the_update_of_one(stack, on_one_rank, model_folder, tmp_path, subtests):
    on_each_rank = partial(sharded_runs.on_each_rank, stack, model_folder, tmp_path)
    (first, refusals), (second, _) = run_on_two_ranks(on_each_rank)
    for (name, variant), result in first.items():
        before, expected = on_one_rank(name, stack == "fsdp1")  # under FSDP 1 the group sampler is off
        with subtests.test(f"{name}, {variant}"):
            error = (result.weights - expected.weights).norm() / (expected.weights - before).norm()
            if variant == "bf16":  # the one rank ran in float32, and rounding makes up to 5%
                assert 1e-3 < error < 0.1
            else:
                assert error < 1e-4
                assert result.losses == pytest.approx(expected.losses, abs=1e-4)
            assert result.effects == expected.effects
            assert not result.paths_off.keys() & {"shared_prompt", "one_pass_head"}
            assert result.paths_off.get("group_sampler") == expected.paths_off.get("group_sampler")
            for held in (result.held, second[name, variant].held):
                assert held == pytest.approx(expected.held / 2, rel=0.02)
            if variant == "resumed":
                assert result.steps_taken == expected.steps_taken - sharded_runs.STOPS[name]
                assert torch.equal(result.weights, first[name, "whole"].weights)
    if stack.startswith("zero"):
        assert list(refusals) == ["old"]
        assert "DeepSpeed 0.18.9" in refusals["old"]
