"""The group sampler against the model's own distribution, and against `generate`."""

from collections import Counter

import pytest
import torch
from transformers import GenerationConfig

from trl_ext.fast import cache, narrow
from trl_ext.fast.sampler import Settings, sample
from trl_ext.testing import Recorder, make_trainer, tiny_model

PROMPTS = [(5, 9, 20), (7,), (5, 9, 20), (5, 9), (30, 31, 32, 33, 34, 35, 36), (8, 8), (40, 3, 3, 3)]
STOPS = list(range(1, 103, 9))


def settings_of(model, **config):
    return Settings.of(model, GenerationConfig(**{"max_new_tokens": 20, "eos_token_id": STOPS, "top_k": 0} | config))


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2"])
def test_greedy_output_is_generates_and_the_records_are_the_models(architecture, monkeypatch):
    monkeypatch.setattr(cache, "_GROWTH", 3)
    monkeypatch.setattr(narrow, "_LEAST_WEIGHTS", 0)
    model = tiny_model(architecture).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide a path that drops them
            parameter.data = torch.arange(len(parameter)).cos() / 20
    samples = sample(model, PROMPTS, settings_of(model, do_sample=False), key=0)
    assert len({len(ids) for ids, _ in samples}) > 1  # so rows retire while others go on
    for prompt, (ids, record) in zip(PROMPTS, samples, strict=True):
        whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20, eos_token_id=STOPS)
        assert ids == tuple(whole[0, len(prompt) :].tolist())
        logps = model(whole).logits[0, len(prompt) - 1 : -1].log_softmax(dim=1)
        assert record.logps == pytest.approx(logps[range(len(ids)), ids].tolist(), abs=1e-4)
        assert record.entropy == pytest.approx((-logps.exp() * logps).sum(dim=1).tolist(), abs=1e-4)


def distribution(model, ids, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The filters from their definitions, in the order of `generate`."""
    ranked, tokens = (
        (model(torch.tensor([ids])).logits[0, -1].double() / temperature).softmax(dim=0).sort(descending=True)
    )
    ranked = ranked[: top_k or None] / ranked[: top_k or None].sum()
    ranked = ranked[(ranked.cumsum(dim=0) - ranked < top_p) & (ranked >= min_p * ranked[0])]
    return dict(zip(tokens.tolist(), (ranked / ranked.sum()).tolist(), strict=False))


@torch.no_grad()
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"temperature": 1.4, "top_k": 30, "top_p": 0.8, "min_p": 0.25},
    ],
    ids=str,
)
def test_pairs_of_tokens_come_as_often_as_the_model_says(options):
    model, count, prompt = (
        tiny_model(vocab_size=300, initializer_range=0.4).eval(),
        20_000,
        (5, 9),
    )  # two blocks of tokens
    settings = settings_of(model, do_sample=True, max_new_tokens=2, eos_token_id=[], **options)
    seen = Counter(ids for ids, _ in sample(model, [prompt] * count, settings, key=11))
    expected = {
        (first, second): count * p * q
        for first, p in distribution(model, prompt, **options).items()
        for second, q in distribution(model, (*prompt, first), **options).items()
    }
    assert set(seen) <= set(expected)
    cells = [(seen[pair], mean) for pair, mean in expected.items() if mean >= 10]
    if (rest := count - sum(mean for _, mean in cells)) > 1:
        cells.append((count - sum(observed for observed, _ in cells), rest))
    chi_square = sum((observed - mean) ** 2 / mean for observed, mean in cells)
    assert len(cells) > 3
    assert torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), torch.tensor(chi_square / 2)) > 1e-3


def test_a_draw_does_not_depend_on_the_other_rows():
    model = tiny_model().eval()
    settings = settings_of(model, do_sample=True)
    whole = [ids for ids, _ in sample(model, PROMPTS, settings, key=3)]
    assert [ids for ids, _ in sample(model, PROMPTS[2:5], settings, key=3, first_row=2)] == whole[2:5]
    assert whole[0] != whole[2]


@pytest.mark.parametrize("fast", [True, False])
def test_the_recipe_overrides_the_models_top_k_and_either_stop_token_finishes(fast):
    model, recorder = tiny_model(), Recorder()
    model.generation_config.update(do_sample=True, top_k=1, eos_token_id=STOPS)
    trainer = make_trainer(["a", "b"], model=model, plugins=[recorder], fast=fast)
    trainer.train()
    rollouts = [rollout for group in recorder.drawn[0] for rollout in group.rollouts]
    assert ("group_sampler" in trainer.fast_paths) == fast
    assert len({rollout.completion_ids for rollout in rollouts}) == 8
    assert len({rollout.completion_ids[-1] for rollout in rollouts if rollout.finished}) > 1


def test_a_diverged_model_is_an_error():
    model = tiny_model()
    model.lm_head.weight.data[4] = torch.nan
    with pytest.raises(RuntimeError, match="not finite"):
        sample(model, PROMPTS, settings_of(model, do_sample=True), key=0)
