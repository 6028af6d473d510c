"""No plugin turns rounding into a gradient: noise in the last bit of the hidden states must not change the update."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.helpers.device_cases import OTHER_MODES, train, with_options
from tests.helpers.plugin_options import DRIFTING, NAMES, ON_EPISODES, OPTIONS, REFUSED_ON_EPISODES
from trl_ext import Needs, Plugin, Surrogate
from trl_ext.testing import relative_error
from trl_ext.testing.short_runs import make_short_run

ALWAYS = {"d3s", "kl-cov"}
"""These choose tokens by rank, or take a sign. The others run with `--all`."""


def cases(plugins):
    names = [next(iter(plugin)) for plugin in plugins]
    return [
        pytest.param(name, plugin, id=name, marks=() if name in ALWAYS else pytest.mark.long)
        for name, plugin in zip(names, plugins, strict=True)
    ]


def add_noise(monkeypatch):
    """Have every pass round differently, as differently packed passes do on a GPU."""
    generator, forward = torch.Generator().manual_seed(0), LlamaRMSNorm.forward

    def with_noise(self, hidden):
        return forward(self, hidden) * (1 + 2e-7 * torch.randn(hidden.shape, generator=generator))

    monkeypatch.setattr(LlamaRMSNorm, "forward", with_noise)


@pytest.fixture
def noisy_model(monkeypatch):
    add_noise(monkeypatch)


@pytest.fixture
def error_from_rounding(monkeypatch):
    def measure(plugin, **settings):
        exact, _, _ = train([plugin], **settings)
        add_noise(monkeypatch)
        noisy, _, _ = train([plugin], **settings)
        return relative_error(torch.tensor(noisy), torch.tensor(exact))

    return measure


@pytest.mark.parametrize(("name", "plugin"), cases(with_options(NAMES) + OTHER_MODES))
def test_on_text(name, plugin, error_from_rounding):
    assert 0 < error_from_rounding(plugin) < 1e-4


@pytest.mark.parametrize(
    ("name", "plugin"), cases(with_options(sorted(set(NAMES) - REFUSED_ON_EPISODES), OPTIONS | ON_EPISODES))
)
def test_on_episodes(name, plugin, error_from_rounding):
    settings = {"episodes": True, "peft_config": None, "max_steps": 4} | DRIFTING.get(name, {})
    assert 0 < error_from_rounding(plugin, **settings) < 1e-4


def ratios_at_each_step(**settings):
    """Whether every importance ratio was exactly 1, as `objective` and `start_update` saw it, by optimiser step."""
    exact = {}

    class Looks(Plugin):
        def setup(self):
            return Needs(all_rows=True, token_scope="row")

        def start_update(self, tokens, run):
            is_one = torch.equal(tokens.logps[tokens.mask], tokens.old_logps[tokens.mask])
            exact[run.current_step] = exact.get(run.current_step, True) and is_one

        def objective(self, tokens, run):
            self.start_update(tokens, run)
            return Surrogate(tokens.logps - tokens.old_logps, tokens.advantages)

    resume = settings.pop("resume", None)
    settings |= {"max_steps": 4, "reward_funcs": lambda completions, **_: [i % 2 for i in range(len(completions))]}
    make_short_run([Looks()], **settings).train(resume_from_checkpoint=resume)
    return list(exact.values())


@pytest.mark.usefixtures("noisy_model")
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("shape", [{}, {"num_iterations": 1, "steps_per_generation": 4}], ids=["reused", "split"])
def test_the_ratio_is_exactly_one_until_the_policy_moves(shape, bf16):
    assert ratios_at_each_step(bf16=bf16, **shape) == [True, False, True, False]


@pytest.mark.usefixtures("noisy_model")
def test_a_step_at_a_learning_rate_of_zero_does_not_move_the_policy_across_a_resume(tmp_path):
    settings = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 1, "save_strategy": "steps"}
    assert ratios_at_each_step(output_dir=tmp_path / "a", save_steps=1, **settings) == [True, True, True, False]
    for step, expected in ((1, [True, True, False]), (3, [False])):
        folders = {"output_dir": tmp_path / f"from-{step}", "resume": tmp_path / "a" / f"checkpoint-{step}"}
        assert ratios_at_each_step(**folders, **settings) == expected
