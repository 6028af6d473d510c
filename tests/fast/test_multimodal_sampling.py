"""The group sampler on text through a multimodal wrapper. tests/distributed/test_sampling.py has whole runs."""

import pytest
import torch
import transformers

from benchmarks.reliability.sweep import models
from tests.helpers import traced_steps
from tests.helpers.sampler_cases import PROMPTS, assert_all_are_the_models, settings_of, tokens_of
from trl_ext.fast.sampler import Sampler
from trl_ext.testing import tiny_model

IMAGE, IMAGE_START = 126, 127


def qwen_vl():
    settings = models.settings_of("qwen2_5_vl") | {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START}
    settings["vision_config"] |= {"depth": 1, "out_hidden_size": 32, "window_size": 56}
    settings["text_config"]["rope_parameters"]["mrope_section"] = [2, 1, 1]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen2_5_vl", **settings)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()


def test_the_positions_of_an_image_do_not_leak_into_the_sampler_or_back():
    model = qwen_vl()
    ids, vision = torch.tensor([[5, IMAGE_START, *[IMAGE] * 9, 7, 8]]), model.config.vision_config
    image = {
        "pixel_values": torch.randn(36, 3 * vision.temporal_patch_size * vision.patch_size**2),
        "image_grid_thw": torch.tensor([[1, 6, 6]]),
        "mm_token_type_ids": (ids == IMAGE).int(),
    }

    def logits_after_the_image():
        greedy = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(input_ids=ids, **image, **greedy).logits)

    sampler, settings = Sampler(model), settings_of(model, do_sample=True, max_new_tokens=6)
    samples = sampler.sample(PROMPTS, settings, key=0)
    assert_all_are_the_models(samples, model, PROMPTS)
    logits = logits_after_the_image()
    assert model.model.rope_deltas.item() != 0
    assert sampler.sample(PROMPTS, settings, key=0) == samples
    assert torch.equal(logits_after_the_image(), logits)


@pytest.mark.parametrize("is_traced", [False, True])
def test_suppressed_tokens_are_never_drawn_but_count_in_the_records(is_traced, monkeypatch):
    if is_traced:
        traced_steps.install(monkeypatch, batch_sizes=(8,))
    model, suppressed = tiny_model().eval(), [*range(2, 103, 2), 500]
    sampler = Sampler(model)
    options = {"do_sample": True, "max_new_tokens": 6, "suppress_tokens": suppressed}
    samples = sampler.sample(PROMPTS, settings_of(model, **options, temperature=0.5), key=0)
    assert not {token for ids in tokens_of(samples) for token in ids} & set(suppressed)
    model.lm_head.weight.data /= 0.5
    assert_all_are_the_models(samples, model, PROMPTS)

    # The filters apply to the tokens that are left, as in `generate`.
    ((ids, _),) = sampler.sample(PROMPTS[:1], settings_of(model, **options, top_k=1), key=0)
    expected = model.generate(torch.tensor(PROMPTS[:1]), **options, top_k=1)[0, len(PROMPTS[0]) :]
    assert ids == tuple(expected[: len(ids)].tolist())
