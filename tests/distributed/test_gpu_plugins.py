"""Every installed plugin on a GPU, against the same run on the CPU, where other tests hold it to its formula."""

import pytest
import torch

from tests.helpers.device_cases import OTHER_MODES, train, with_options
from tests.helpers.plugin_options import (
    DRIFTING,
    FOR_EPISODES,
    NAMES,
    ON_EPISODES,
    ON_IMAGES,
    OPTIONS,
    REFUSED_ON_EPISODES,
)
from trl_ext.testing import relative_error, tiny_image
from trl_ext.testing.short_runs import ROWS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:The Triton kernel", "error:Variable-length FlashAttention"),
]
GPU = "cuda"
ON_TEXT = with_options(NAMES) + OTHER_MODES


def name_of(plugin):
    return next(iter(plugin))


def assert_trains_as_on_the_cpu(plugin, **settings):
    """Returns the plugins that did nothing."""
    update, paths_off, idle = train([plugin], GPU, **settings)
    expected, expected_off, expected_idle = train([plugin], **settings)
    assert (paths_off, idle) == (expected_off, expected_idle)
    assert relative_error(torch.tensor(update), torch.tensor(expected)) < 1e-4
    return idle


@pytest.mark.parametrize("plugin", ON_TEXT, ids=name_of)
def test_on_text_with_lora(plugin):
    assert not assert_trains_as_on_the_cpu(plugin) or name_of(plugin) in FOR_EPISODES


@pytest.mark.parametrize(
    "plugin", with_options(sorted(set(NAMES) - REFUSED_ON_EPISODES), OPTIONS | ON_EPISODES), ids=name_of
)
def test_on_episodes(plugin):
    settings = {"episodes": True, "peft_config": None, "max_steps": 4} | DRIFTING.get(name_of(plugin), {})
    assert not assert_trains_as_on_the_cpu(plugin, **settings) or name_of(plugin) not in FOR_EPISODES


@pytest.mark.parametrize("plugin", with_options(NAMES, OPTIONS | ON_IMAGES), ids=name_of)
def test_on_images_without_the_fast_paths(plugin):
    rows = [row | {"image": tiny_image(i)} for i, row in enumerate(ROWS)]
    assert_trains_as_on_the_cpu(plugin, prompts=rows, keyed_generate=True, fast=False, peft_config=None, max_steps=4)


@pytest.mark.parametrize("plugin", ON_TEXT, ids=name_of)
def test_in_bf16_with_checkpointing(plugin):
    """Rounding changes what is sampled, so there is no update to compare with."""
    update, paths_off, idle = train([plugin], GPU, bf16=True, activation_checkpointing=True, peft_config=None)
    assert 0 < torch.tensor(update).norm() < torch.inf
    assert paths_off.keys() <= {"dead_rows"}  # which a plugin may rule out
    assert not idle or name_of(plugin) in FOR_EPISODES
