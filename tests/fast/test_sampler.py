"""The group sampler against the model's own distribution, and against `generate`."""

import random
from collections import Counter

import pytest
import torch
from peft import LoraConfig
from transformers import GenerationConfig

from benchmarks.work import sampler_counts
from tests.helpers.rollout_funcs import caller
from trl_ext import LogProbs, Plugin
from trl_ext.backend.multi_turn import TurnSampler
from trl_ext.fast import kv_cache, sampler
from trl_ext.fast.sampler import SamplingSettings, sample_completions
from trl_ext.testing import Recorder, make_trainer, tiny_model

pytestmark = pytest.mark.self_test

PROMPTS = [(5, 9, 20), (7,), (5, 9, 20), (5, 9), (30, 31, 32, 33, 34, 35, 36), (8, 8), (40, 3, 3, 3)]
STOPS = list(range(1, 103, 9))


def settings_of(model, **config):
    return SamplingSettings.from_generation_config(
        model, GenerationConfig(**{"max_new_tokens": 20, "eos_token_id": STOPS, "top_k": 0} | config)
    )


@torch.no_grad()
def assert_is_the_models(record, model, prompt, ids):
    logps = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(dim=1)
    assert record.logps == pytest.approx(logps[range(len(ids)), ids].tolist(), abs=1e-4)
    assert record.entropy == pytest.approx((-logps.exp() * logps).sum(dim=1).tolist(), abs=1e-4)


def counting_positions(model):
    """A list that gets the number of positions in each pass."""
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


def beginnings(sequences):
    return {ids[:end] for ids in sequences for end in range(1, len(ids) + 1)}


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2"])
def test_greedy_output_is_generates_and_the_records_are_the_models(architecture, monkeypatch):
    monkeypatch.setattr(kv_cache, "_GROWTH", 3)
    monkeypatch.setattr(sampler, "_LEAST_WEIGHTS", 0)
    model = tiny_model(architecture).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide a path that drops them
            parameter.data = torch.arange(len(parameter)).cos() / 20
    samples = sample_completions(model, PROMPTS, settings_of(model, do_sample=False), key=0)
    assert len({len(ids) for ids, _ in samples}) > 1  # so rows retire while others go on
    for prompt, (ids, record) in zip(PROMPTS, samples, strict=True):
        whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20, eos_token_id=STOPS)
        assert ids == tuple(whole[0, len(prompt) :].tolist())
        assert_is_the_models(record, model, prompt, ids)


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
    seen = Counter(ids for ids, _ in sample_completions(model, [prompt] * count, settings, key=11))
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
    whole = [ids for ids, _ in sample_completions(model, PROMPTS, settings, key=3)]
    assert [ids for ids, _ in sample_completions(model, PROMPTS[2:5], settings, key=3, first_row=2)] == whole[2:5]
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
        sample_completions(model, PROMPTS, settings_of(model, do_sample=True), key=0)


# Waiting for the device


def test_on_a_cpu_no_row_runs_past_its_end_or_its_budget():
    model, budgets = tiny_model().eval(), [3, 1, 50, 2, 20, 5, 4]
    settings, sizes = settings_of(model, do_sample=True), counting_positions(model)
    samples = sample_completions(model, PROMPTS, settings, key=3, budgets=budgets)
    assert sum(sizes[1:]) == sum(len(ids) - 1 for ids, _ in samples)
    whole = [ids for ids, _ in sample_completions(model, PROMPTS, settings, key=3)]
    assert [ids for ids, _ in samples] == [ids[:budget] for ids, budget in zip(whole, budgets, strict=True)] != whole


def test_rows_that_run_on_between_waits_give_the_same_samples_and_still_retire(monkeypatch):
    model = tiny_model().eval()
    settings, budgets = settings_of(model, do_sample=True, max_new_tokens=60), [60, 60, 2] * 7
    expected = [ids for ids, _ in sample_completions(model, PROMPTS * 3, settings, key=3, budgets=budgets)]
    monkeypatch.setattr(sampler, "_tokens_between_waits", lambda device: 4)
    sizes = counting_positions(model)
    assert [ids for ids, _ in sample_completions(model, PROMPTS * 3, settings, key=3, budgets=budgets)] == expected
    assert sum(sizes[1:]) == sum(len(ids) + -len(ids) % 4 - 1 for ids in expected)


# Turns


def next_contexts(rng, rows):
    """Most go on, some twice or alike. Some are cut, or changed in the middle, as a chat template might do."""
    contexts = []
    for row in rng.choices(rows, k=rng.randint(4, 9)):
        place = rng.randrange(1, len(row))
        start = rng.choice([row, row, row, row[:place], (*row[:place], 2, *row[place:]), row[place:]])
        contexts.append(start + rng.choice([(), (50, 51), (50, 51, 52, 53, 54, 55, 56), (50, 60)]))
    return contexts


@pytest.mark.parametrize(("architecture", "between_waits"), [("llama", 1), ("gpt2", 4)])
def test_a_lasting_cache_reads_only_what_is_new_and_changes_no_sample(architecture, between_waits, monkeypatch):
    monkeypatch.setattr(kv_cache, "_GROWTH", 3)
    monkeypatch.setattr(kv_cache, "_BLOCK", 3)
    monkeypatch.setattr(sampler, "_tokens_between_waits", lambda device: between_waits)
    model, rng = tiny_model(architecture).eval(), random.Random(0)
    settings, sizes = settings_of(model, do_sample=True, max_new_tokens=10), counting_positions(model)
    lasting, contexts, held = kv_cache.KVCache(persistent=True), PROMPTS, set()
    for turn in range(6):
        sizes.clear()
        samples = sample_completions(model, contexts, settings, key=turn, cache=lasting)
        assert sizes[0] == len(beginnings(contexts) - held | set(contexts))  # each end is read, for its logits
        assert [ids for ids, _ in samples] == [
            ids for ids, _ in sample_completions(model, contexts, settings, key=turn)
        ]
        rows = []
        for context, (ids, record) in zip(contexts, samples, strict=True):
            assert_is_the_models(record, model, context, ids)
            rows.append(context + ids)
        contexts, held = next_contexts(rng, rows), beginnings(row[:-1] for row in rows)


def test_an_episode_of_six_turns_prefills_at_most_its_length():
    assert sampler_counts.prefilled_over_length() <= 1.2


def test_episodes_read_no_position_twice_and_sample_none_that_trl_would_cut():
    rollouts, dictation = sampler_counts.dictated_step(turns=3, median=10, max_completion_length=95)
    assert {len(rollout.completion_ids) for rollout in rollouts if not rollout.finished} == {95}
    spans = [span for rollout in rollouts for span in rollout.episode.spans]
    assert dictation.decoded == sum(end - start - 1 for start, end in spans)
    prompts = sampler_counts.GROUPS * sampler_counts.PROMPT
    assert dictation.prefilled + dictation.decoded <= prompts + sum(len(row.completion_ids) for row in rollouts)


def played(prompts, **settings):
    """The first batch's episodes, as a tiny model samples them."""
    recorder = Recorder()
    trainer = make_trainer(prompts, plugins=[recorder], **(caller() | settings))
    trainer.train()
    assert "group_sampler" in trainer.fast_paths
    return [rollout for group in recorder.drawn[0] for rollout in group.rollouts]


def test_budgets_change_no_episode_even_if_one_prompt_continues_another(monkeypatch):
    question = [{"role": "user", "content": "a"}]
    longer = [*question, {"role": "assistant", "content": "so far"}, {"role": "user", "content": "on"}]
    prompts = [{"prompt": question}, {"prompt": longer}]
    settings = {"max_completion_length": 16, "num_generations": 8, "per_device_train_batch_size": 16}
    rollouts = played(prompts, **settings)
    assert any(len(row.turns) > 1 and not row.finished for row in rollouts[8:])
    monkeypatch.setattr(TurnSampler, "_remaining_tokens", lambda self, context: 16)
    assert played(prompts, **settings) == rollouts


def test_each_step_samples_from_its_own_weights_and_frees_the_cache_before_the_rewards(monkeypatch):
    caches, start, checked = set(), kv_cache.KVCache.start, []
    monkeypatch.setattr(kv_cache.KVCache, "start", lambda self, *args: caches.add(self) or start(self, *args))

    def reward(completions, **_):
        assert not any(own._layers for own in caches)
        return [float(row % 2) for row in range(len(completions))]

    class Check(Plugin):
        def end_step(self, drawn, trained, run):
            rollouts = [rollout for group in drawn for rollout in group.rollouts]
            for rollout, record in zip(rollouts, run.logprobs(rollouts), strict=True):
                for begin, end in rollout.episode.spans:
                    turn = LogProbs(record.logps[begin:end], record.entropy[begin:end])
                    context = rollout.prompt_ids + rollout.completion_ids[:begin]
                    assert_is_the_models(turn, trainer.model, context, rollout.completion_ids[begin:end])
            checked.append(max(len(rollout.turns) for rollout in rollouts))

    trainer = make_trainer(["a", "bb"], plugins=[Check()], reward_funcs=reward, max_steps=2, **caller())
    trainer.train()
    assert "group_sampler" in trainer.fast_paths
    assert len(checked) == 2
    assert min(checked) > 2


def test_a_tool_that_generates_without_the_adapter_does_not_get_the_episodes_cache():
    results, settings = [], caller()
    ids = torch.tensor([settings["processing_class"].encode("u:a<eos>a:")])  # the episodes' own prompt
    asked = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    asked["generation_config"] = GenerationConfig(max_new_tokens=6, do_sample=False)

    def double(n: int) -> str:
        """Ask the base model.

        Args:
            n: Any number.
        """
        with trainer.model.disable_adapter():
            sizes.clear()
            trainer.model.generate(**asked)
            results.append(sizes[0])
        return "ok"

    lora = LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    sizes = counting_positions(settings["model"])
    trainer = make_trainer(["a"], peft_config=lora, **(settings | {"tools": [double]}))
    trainer.train()
    assert "group_sampler" in trainer.fast_paths
    assert set(results) == {ids.numel()}
