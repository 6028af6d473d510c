"""With the default fast paths, an architecture gets stock TRL's update and its own log-probs, past its thresholds."""

import pytest

from benchmarks.reliability.sweep.comparing import compare
from benchmarks.reliability.sweep.models import ARCHITECTURES

pytestmark = pytest.mark.self_test

QUICK = [
    ("ministral3", "default"),  # scales queries by their position
    ("llama", "longrope rope"),  # changes frequencies with the length of the batch
    ("phimoe", "linear rope"),  # does the like, under a name that promises otherwise
    ("deepseek_v32", "default"),  # attends to its top-scoring tokens
    ("cpmant", "default"),  # sees the padding
]
UNCOMPARED = {
    "not built": {"gemma3n", "gemma4_assistant", "musicgen", "musicgen_melody"},
    "stock TRL": {"gemma4_unified_assistant", "llama4", "llama4_text", "mllama"},
}


def pytest_generate_tests(metafunc):
    if "any_architecture" in metafunc.fixturenames:
        metafunc.parametrize("any_architecture", ARCHITECTURES if metafunc.config.getoption("all") else ["qwen3_moe"])


@pytest.mark.parametrize(("architecture", "variant"), QUICK)
def test_a_model_that_minds_positions_or_lengths(architecture, variant):
    (outcome,) = compare(architecture, only=variant).values()
    assert (outcome.obstacle, outcome.fault) == (None, None)
    if architecture == "ministral3":  # it needs no path switched off
        assert len(outcome.paths) == 4


def test_every_variant_that_stock_trl_trains(any_architecture):
    outcomes = compare(any_architecture)
    assert {name: outcome.fault for name, outcome in outcomes.items() if outcome.fault} == {}
    if obstacle := outcomes["default"].obstacle:
        assert any_architecture in UNCOMPARED[obstacle.split(":")[0]], obstacle
        pytest.skip(obstacle)
