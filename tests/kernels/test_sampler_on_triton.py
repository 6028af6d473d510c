"""The real sampler, with the Triton kernels in the place of their torch paths."""

import pytest

from tests.helpers.kernel_checks import DEVICE
from tests.helpers.sampler_cases import PROMPTS, assert_all_are_the_models, settings_of, shrunk, tokens_of
from trl_ext.fast.sampler import Sampler
from trl_ext.kernels import dispatch

pytest.importorskip("triton")


@pytest.mark.skipif(DEVICE == "cuda", reason="the tests of captured steps cover a GPU")
@pytest.mark.usefixtures("forced")
@pytest.mark.filterwarnings("error:The Triton kernel")
@pytest.mark.long
@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma3"])
def test_it_draws_the_same_tokens_and_records_the_models_log_probs(architecture, monkeypatch):
    model, prompts = shrunk(architecture), [PROMPTS[0], tuple(range(2, 30)), tuple(range(2, 30))]
    settings = settings_of(model, do_sample=True, max_new_tokens=3, top_k=0, top_p=0.9)
    samples = Sampler(model).sample(prompts, settings, key=5)
    assert {name for name, *_ in dispatch._chosen} == {"paged_attention", "sample_tokens"}
    assert_all_are_the_models(samples, model, prompts)
    monkeypatch.setenv("TRL_EXT_KERNELS", "torch")
    assert tokens_of(samples) == tokens_of(Sampler(model).sample(prompts, settings, key=5))
