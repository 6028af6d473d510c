"""Plugins and fast paths on a pretend device: no tensor is left on the CPU, and no token hook waits for the device."""

import gc
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from peft import LoraConfig

from benchmarks.work import loss_counts, sampler_counts
from tests.helpers import pretend_device
from tests.helpers.device_cases import FAST_PATHS, OTHER_MODES, train, with_options
from tests.helpers.plugin_options import FOR_EPISODES, NAMES
from tests.helpers.taught_plugins import Distils, Revisits, Trails
from trl_ext import MovingAverage, Needs, Plugin, PluginError
from trl_ext.testing import relative_error
from trl_ext.utils import distributed

# Weights of batch scope, an objective on injected rows, and statistics of a whole update with a reference model.
REPRESENTATIVE = ["clip-cov", "luffy", "tba"]


def pytest_generate_tests(metafunc):
    if "bundled" in metafunc.fixturenames:
        plugins = (
            with_options(NAMES) + OTHER_MODES if metafunc.config.getoption("all") else with_options(REPRESENTATIVE)
        )
        metafunc.parametrize("bundled", plugins, ids=[next(iter(plugin)) for plugin in plugins])


def start_process():
    gc.freeze()
    pretend_device.install()


@pytest.fixture(scope="module")
def process():
    """One that has the device."""
    context = distributed.get_process_context(["trl_ext.testing"])  # the server is shared with the tests on two ranks
    with ProcessPoolExecutor(1, context, start_process) as pool:
        yield pool


@pytest.fixture
def on_device(process):
    """Calls `train` on the device."""
    return lambda plugins, **settings: process.submit(train, plugins, pretend_device.NAME, **settings).result()


def assert_trains_as_on_the_cpu(on_device, plugins, **settings):
    update, paths_off, idle = on_device(plugins, **settings)
    expected, expected_off, _ = train(plugins, **settings)
    assert paths_off == expected_off  # a path that raises in its trial is only switched off
    assert not idle
    assert relative_error(torch.tensor(update), torch.tensor(expected)) < 1e-4
    return FAST_PATHS - set(paths_off)


def test_all_four_fast_paths_run_on_it(on_device):
    assert assert_trains_as_on_the_cpu(on_device, [], max_steps=2) == FAST_PATHS


def test_a_plugin_runs_on_it_with_the_fast_paths(bundled, on_device, request):
    settings = {} if request.config.getoption("all") else {"max_steps": 2}
    if FOR_EPISODES.intersection(bundled):
        settings |= {"episodes": True, "peft_config": None}
    paths = assert_trains_as_on_the_cpu(on_device, [bundled], **settings)
    assert paths >= FAST_PATHS - {"dead_rows"}  # which a plugin may rule out


def test_plugins_run_on_it_without_the_fast_paths(on_device):
    plugins = with_options(["dcpo", "edge-advantage", "kl-cov"])
    assert not assert_trains_as_on_the_cpu(on_device, plugins, fast=False, peft_config=None, beta=0.1, max_steps=2)


@pytest.mark.parametrize("k", [0, 3])
@pytest.mark.slow
def test_other_models_and_further_steps_run_on_it(on_device, k):
    plugins = [Distils(model=MovingAverage(0.5), k=k), Trails(every=1), Revisits(when="after")]
    assert_trains_as_on_the_cpu(on_device, plugins, beta=0.1, max_steps=2)


def count_waits():
    on_cpu, on_device = torch.arange(2), torch.arange(2, device=pretend_device.NAME)
    uses = [
        lambda: on_device + on_device * 2,
        lambda: on_device.tolist(),
        lambda: on_cpu.to(on_device.device),
        lambda: torch.tensor([0, 1], device=on_device.device),
        lambda: on_device[on_cpu],
        lambda: on_device[[1, 0]],
    ]
    counts = []
    for use in uses:
        pretend_device.waits.clear()
        use()
        counts.append(pretend_device.waits.total())
    return counts


def test_it_counts_a_copy_in_either_direction_as_a_wait(process):
    assert process.submit(count_waits).result() == [0, 1, 1, 1, 1, 1]


def episodes(use_cpu):
    rollouts, _ = sampler_counts.dictated_step(turns=2, median=12, groups=1, use_cpu=use_cpu)
    return [rollout.completion_ids for rollout in rollouts]


def test_the_sampler_plays_the_same_episodes_on_it(process):
    assert process.submit(episodes, use_cpu=False).result() == episodes(use_cpu=True)


def test_token_weighting_takes_a_third_of_the_baselines_launches_and_no_pass_waits(process):
    counts = process.submit(loss_counts.count).result()
    assert 20 < counts.launches_per_pass <= loss_counts.BASELINE / 3
    assert counts.waits["passes"] == 0


@pytest.mark.slow
def test_a_pass_does_not_wait_for_its_hooks_its_old_log_probs_or_its_kl_penalty(process):
    settings = {"num_iterations": 2, "beta": 0.1, "peft_config": LoraConfig(r=2)}
    counts = process.submit(loss_counts.count, "micro_batch", **settings).result()
    assert counts.waits["passes"] == 0
    assert 0 < counts.waits["rest"] < counts.passes


FAULTS = {
    "a CPU tensor": ("left on the CPU", lambda tokens: torch.ones(tokens.mask.shape)),
    "a CPU table": ("left on the CPU", lambda tokens: torch.ones(99, 1)[tokens.rows]),
    ".item()": ("waits", lambda tokens: tokens.entropy.max().item()),
    ".tolist()": ("waits", lambda tokens: len(tokens.rows.tolist())),
    "an if": ("waits", lambda tokens: 1.0 if tokens.mask.any() else 0.0),
    "a boolean index": ("waits", lambda tokens: tokens.entropy[tokens.mask].mean()),
    "nonzero": ("waits", lambda tokens: len(tokens.mask.nonzero())),
}


class FaultyWeights(Plugin):
    fault: str
    scope: str

    def setup(self):
        return Needs(token_scope=self.scope)

    def token_weights(self, tokens):
        return tokens.entropy * FAULTS[self.fault][1](tokens)


class FaultyObjective(Plugin):
    fault: str

    def setup(self):
        return Needs(all_rows=True)

    def objective(self, tokens):
        return tokens.logps * FAULTS[self.fault][1](tokens)


FAULTY = [
    *(FaultyWeights(fault=fault, scope="batch") for fault in FAULTS),
    *(FaultyWeights(fault=".item()", scope=scope) for scope in ("row", "micro_batch")),
    *(FaultyObjective(fault=fault) for fault in ("a CPU tensor", "an if")),
]


@pytest.mark.parametrize("plugin", FAULTY, ids=repr)
def test_a_faulty_plugin_fails_on_it(plugin, on_device):
    with pytest.raises(PluginError, match=f"DeviceFault: .*{FAULTS[plugin.fault][0]}"):
        on_device([plugin], fast=False, peft_config=None, max_steps=1, max_completion_length=2)
