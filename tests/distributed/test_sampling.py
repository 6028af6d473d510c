"""The group sampler on two ranks, under DDP, FSDP 2 and DeepSpeed. A stack takes one launch.

test_stacks.py has it sample for plugins, for teachers and in resumed runs.
"""

from functools import partial

import pytest

from tests.helpers import sampling_runs
from trl_ext.testing import relative_error
from trl_ext.testing.training import run_on_two_ranks

STACKS = [
    "ddp",
    *(pytest.param(stack, marks=pytest.mark.stacks) for stack in ("fsdp2", "zero3")),
    *(pytest.param(stack, marks=[pytest.mark.stacks, pytest.mark.long]) for stack in ("zero1", "zero2")),
]
RECORDED = {"images in some batches": [1, 0, 1, 0], "no room": [0, 0], "no room later": [1, 0], "not gathered": [0, 0]}
REASONS = {"no room": "would not fit", "not gathered": "ds3_gather_for_generation is false"}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sampling_runs.save_models(folder)
    return folder


@pytest.fixture(scope="module")
def on_one_rank(model_folder, tmp_path_factory):
    return {
        name: sampling_runs.observe(model_folder, tmp_path_factory.mktemp("run"), **settings)
        for name, settings in sampling_runs.SCENARIOS.items()
    }


def check_run(stack, name, seen):
    assert REASONS[name] in seen.why_off if name in REASONS else seen.why_off is None
    assert any("do not fit" in warning for warning in seen.warnings) == (name == "no room later")
    if name == "a tool's image":  # the sampler takes the turns before it
        assert 0 < min(seen.recorded) < 1
    else:
        assert seen.recorded == RECORDED.get(name, [1, 1])
    tolerance = 0.03 if "bf16" in name else 1e-5
    assert max(seen.errors) < tolerance
    for recorded, entropy, metrics in zip(seen.recorded, seen.entropies, seen.metrics, strict=True):
        assert metrics.get("entropy") == (pytest.approx(entropy, abs=tolerance) if recorded == 1 else None)
        assert metrics["entropy/trained"] == pytest.approx(entropy, abs=10 * tolerance)
    assert seen.counts["collectives in the sampler"] == 0 < seen.counts["collectives"]
    assert seen.counts["pages afterwards"] == 0
    if stack in ("fsdp2", "zero3") and name not in sampling_runs.FALLBACKS[stack]:
        assert seen.counts["whole weights afterwards"] == 0 < seen.counts["whole weights in the sampler"]
    assert bool(seen.counts["replays"]) == (name == "traced")


@pytest.mark.parametrize("stack", STACKS)
def test_two_ranks_sample_from_the_current_weights(stack, on_one_rank, model_folder, tmp_path, subtests):
    first, second = run_on_two_ranks(partial(sampling_runs.on_each_rank, stack, model_folder, tmp_path))
    for name in first:
        with subtests.test(name):
            for seen in (first[name], second[name]):
                if name in sampling_runs.FAULTS:
                    assert "only here" in seen
                else:
                    check_run(stack, name, seen)
            if expected := on_one_rank.get(name):
                assert first[name].tokens == expected.tokens
                assert relative_error(first[name].weights - expected.start, expected.weights - expected.start) < 1e-4
    assert first["episodes"].turns != second["episodes"].turns
