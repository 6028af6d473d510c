import functools
import gc
import json
import os
import shutil
import tempfile
from pathlib import Path

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # read when the hub's client is imported
os.environ["TRACKIO_DIR"] = tempfile.mkdtemp()  # read when TRL imports trackio

import accelerate.utils.imports
import datasets
import pytest
import torch

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and tests run side by side
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
# accelerate parses a package's metadata at every such question, which takes a fifth of a tiny run.
accelerate.utils.imports._is_package_available = functools.cache(accelerate.utils.imports._is_package_available)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="every pair of plugins, and other long variants")
    parser.addoption("--stacks", action="store_true", help="FSDP and DeepSpeed, as `make test-stacks` runs them")


def pytest_configure(config):
    config.addinivalue_line("markers", "stacks: runs only with --stacks, and needs DeepSpeed on the path")


def pytest_generate_tests(metafunc):
    """`@pytest.mark.vectors("name")` runs a test once for each `case` of that file."""
    if marker := metafunc.definition.get_closest_marker("vectors"):
        folder = Path(os.environ.get("TRL_EXT_VECTORS") or Path(__file__).parent / "tests" / "vectors")
        cases = json.loads((folder / f"{marker.args[0]}.json").read_text(encoding="utf-8"))["cases"]
        metafunc.parametrize("case", cases, ids=[case.get("name", str(i)) for i, case in enumerate(cases)])


def pytest_collection_finish():
    gc.freeze()  # each `train` collects garbage, which would spend a quarter of a second on the imported modules


def pytest_unconfigure():
    gc.unfreeze()
    shutil.rmtree(os.environ["TRACKIO_DIR"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("long") and not item.config.getoption("all"):
        pytest.skip("`make test-all` runs it")
    if item.get_closest_marker("stacks") and not item.config.getoption("stacks"):
        pytest.skip("`make test-stacks` runs it")


_passed_self_test = set()


@pytest.fixture(autouse=True)
def _one_self_test_for_each_set_up(request, monkeypatch):
    """The fast paths' self-test takes a third of a tiny run, so skip it for a set-up that has already passed it."""
    if request.node.get_closest_marker("self_test"):
        return
    from trl_ext.models import self_test
    from trl_ext.training import session

    def validate_once(backend, forward, paths):
        model, precision = backend.policy.model, backend.args.mixed_precision
        set_up = type(model), model.config.to_json_string(), model.dtype, precision, tuple(paths.disabled)
        result = paths if set_up in _passed_self_test else self_test.validate_fast_paths(backend, forward, paths)
        if result == paths:
            _passed_self_test.add(set_up)
        return result

    monkeypatch.setattr(session, "validate_fast_paths", validate_once)


@pytest.fixture
def logged():
    """A metric's value at each step that logged it."""
    return lambda trainer, metric: [entry[metric] for entry in trainer.state.log_history if metric in entry]


@pytest.fixture
def surrogate():
    """PPO's clipped loss for each token."""

    def loss(log_ratio, advantages, low=0.2, high=0.2):
        ratio = log_ratio.exp()
        return -(ratio * advantages).minimum(ratio.clamp(1 - low, 1 + high) * advantages)

    return loss


@pytest.fixture
def with_columns():
    """A dataset of these prompts, whose answer is "y", with more columns."""
    return lambda prompts, **more: datasets.Dataset.from_dict(
        {"prompt": [*prompts], "answer": ["y"] * len(prompts)} | more
    )


@pytest.fixture
def shown():
    """Groups as lists of their rows' texts."""
    return lambda groups: [[rollout.text for rollout in group.rollouts] for group in groups]


@pytest.fixture
def tensors():
    """A case's inputs: the mask as booleans, the rest as float64, and `logps` ready to take a gradient."""

    def convert(inputs):
        result = {k: None if v is None else torch.tensor(v, dtype=torch.float64) for k, v in inputs.items()}
        return result | {"mask": result["mask"].bool(), "logps": result["logps"].requires_grad_()}

    return convert


@pytest.fixture
def assert_matches():
    """Compare a tensor, or a list of numbers, with a case's outputs."""

    def check(actual, expected):
        actual, expected = (torch.as_tensor(x, dtype=torch.float64).detach() for x in (actual, expected))
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)

    return check
