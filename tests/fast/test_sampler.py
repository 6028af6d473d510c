"""The group sampler against the model's own distribution, and against `generate`."""

import random
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig

from benchmarks.work import sampler_counts
from tests.helpers import traced_steps
from tests.helpers.rollout_funcs import caller
from tests.helpers.sampler_cases import (
    PROMPTS,
    STOPS,
    RecordsAreTheModels,
    assert_all_are_the_models,
    assert_is_the_models,
    counting_positions,
    every_other,
    settings_of,
    shrunk,
    tokens_of,
)
from trl_ext.backend.multi_turn import TurnSampler
from trl_ext.errors import UsageError
from trl_ext.fast import prefill, sampling_weights
from trl_ext.fast.sampler import Sampler
from trl_ext.testing import Recorder, make_trainer, tiny_model
from trl_ext.trainer import get_session

pytestmark = pytest.mark.self_test

LONG_PROMPT = tuple(random.Random(0).choices(range(2, 100), k=24))


def beginnings(sequences):
    return {ids[:end] for ids in sequences for end in range(1, len(ids) + 1)}


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2"])
def test_greedy_output_is_generates_and_the_records_are_the_models(architecture, monkeypatch):
    monkeypatch.setattr(sampling_weights, "_LEAST_WEIGHTS", 0)
    model = tiny_model(architecture).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide a path that drops them
            parameter.data = torch.arange(len(parameter)).cos() / 20
    samples = Sampler(model).sample(PROMPTS, settings_of(model, do_sample=False), key=0)
    assert len({len(ids) for ids, _ in samples}) > 1  # so rows retire while others go on
    for prompt, (ids, record) in zip(PROMPTS, samples, strict=True):
        whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20, eos_token_id=STOPS)
        assert ids == tuple(whole[0, len(prompt) :].tolist())
        assert_is_the_models(record, model, prompt, ids)


FAMILIES = ["llama", "qwen3", "qwen3_moe", "gemma3_text", "mistral", "olmo3", "gpt_oss", "qwen3_5_text", "gemma3"]


@pytest.mark.parametrize("architecture", FAMILIES)
@pytest.mark.parametrize("weights", ["LoRA", pytest.param("all", marks=pytest.mark.long)])
def test_it_is_on_for_each_family_and_follows_windows_sinks_and_states(architecture, weights):
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    settings = {"peft_config": lora} if weights == "LoRA" else {}
    check, model = (
        RecordsAreTheModels(),
        shrunk(architecture, **({"vocab_size": 103} if architecture != "gemma3" else {})),
    )
    trainer = make_trainer(
        ["a", "as long as a window is"], model=model, plugins=[check], max_completion_length=20, **settings
    )
    check._model = trainer.model
    trainer.train()
    assert "group_sampler" in trainer.fast_paths, trainer.fast_paths.disabled
    assert check.most_turns == (1,)


@pytest.mark.parametrize("architecture", ["mistral", "qwen3_5_text", "lfm2"])
def test_a_prefill_in_several_passes_changes_nothing(architecture, monkeypatch):
    monkeypatch.setattr(prefill, "_MAX_QUERIES", 10)
    layers = {"layer_types": ["conv", "full_attention"] * 2} if architecture == "lfm2" else {}
    model, prompts = shrunk(architecture, **layers), [*PROMPTS, LONG_PROMPT, LONG_PROMPT, (*LONG_PROMPT[:15], 4, 4)]
    prefilled, _ = counting_positions(model)
    samples = Sampler(model).sample(prompts, settings_of(model, do_sample=True, max_new_tokens=5), key=0)
    assert_all_are_the_models(samples, model, prompts)
    assert max(prefilled) == (10 if architecture == "mistral" else len(LONG_PROMPT) - 1)


def test_it_samples_without_dropout_and_leaves_the_model_in_its_mode():
    model = tiny_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5).train()
    samples = Sampler(model).sample(PROMPTS, settings_of(model, do_sample=True), key=0)
    assert all(module.training for module in model.modules())
    assert_all_are_the_models(samples, model.eval(), PROMPTS)


def test_under_autocast_weights_are_cast_once_for_a_call_and_stay_as_they_were(monkeypatch):
    model = get_peft_model(tiny_model(tie_word_embeddings=True), LoraConfig(r=4, init_lora_weights=False)).eval()
    settings, weights = settings_of(model, do_sample=True), dict(model.named_parameters())
    monkeypatch.setattr(sampling_weights, "_LEAST_CAST_WEIGHTS", 0)
    sampler, dtypes = Sampler(model), set()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda layer, _: dtypes.add(layer.weight.dtype))
    for _ in range(2):
        with torch.autocast("cpu"):
            samples = sampler.sample(PROMPTS, settings, key=0)
            assert dtypes == {torch.bfloat16}
            with monkeypatch.context() as patch:
                patch.setattr(sampling_weights.SamplingWeights, "_cast", lambda *_: {})
                assert Sampler(model).sample(PROMPTS, settings, key=0) == samples
        dtypes.clear()
        for name, weight in model.named_parameters():
            assert weight is weights[name]
            weight.data.mul_(1.1)  # a copy that is kept must follow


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
    seen = Counter(ids for ids, _ in Sampler(model).sample([prompt] * count, settings, key=11))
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
    whole = [ids for ids, _ in Sampler(model).sample(PROMPTS, settings, key=3)]
    assert [ids for ids, _ in Sampler(model).sample(PROMPTS[2:5], settings, key=3, first_row=2)] == whole[2:5]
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


def test_the_generation_config_of_gemmas_checkpoints_is_accepted():
    model = tiny_model()
    expected = settings_of(model)
    model.generation_config.cache_implementation = "hybrid"
    assert settings_of(model) == expected


def test_an_empty_prompt_is_refused():
    model = tiny_model()
    with pytest.raises(UsageError, match="A prompt has no tokens"):
        Sampler(model).sample([(5,), ()], settings_of(model), key=0)


def test_a_diverged_model_is_an_error():
    model = tiny_model()
    model.lm_head.weight.data[4] = torch.nan
    with pytest.raises(RuntimeError, match="not finite"):
        Sampler(model).sample(PROMPTS, settings_of(model, do_sample=True), key=0)


# Waiting for the device


def test_on_a_cpu_no_row_runs_past_its_end_or_its_budget():
    model, budgets = tiny_model().eval(), [3, 1, 50, 2, 20, 5, 4]
    settings, (_, decoded) = settings_of(model, do_sample=True), counting_positions(model)
    samples = tokens_of(Sampler(model).sample(PROMPTS, settings, key=3, budgets=budgets))
    assert sum(decoded) == sum(map(len, samples))
    whole = tokens_of(Sampler(model).sample(PROMPTS, settings, key=3))
    assert samples == [ids[:budget] for ids, budget in zip(whole, budgets, strict=True)] != whole


def test_rows_that_end_between_waits_give_the_same_samples_and_leave_at_the_next(monkeypatch):
    model = tiny_model("gpt2", n_positions=67).eval()  # a row that ran on would pass the last position
    settings, budgets = settings_of(model, do_sample=True, max_new_tokens=60, eos_token_id=[1, 51]), [60, 60, 2] * 7
    prompts, budgets = [*PROMPTS * 3, LONG_PROMPT * 2], [*budgets, 19]
    expected = tokens_of(Sampler(model).sample(prompts, settings, key=3, budgets=budgets))
    assert len(expected[-1]) == 19
    traced_steps.chunk_as_on_a_gpu(monkeypatch)
    _, decoded = counting_positions(model)
    assert tokens_of(Sampler(model).sample(prompts, settings, key=3, budgets=budgets)) == expected
    assert sum(decoded) == sum(next(end for end in (16, 48, 60) if len(ids) <= end) for ids in expected)


# Turns


def next_contexts(rng, rows):
    """Most go on, some twice or alike. Some are cut, or changed in the middle, as a chat template might do."""
    contexts = []
    for row in rng.choices(rows, k=rng.randint(4, 9)):
        place = rng.randrange(1, len(row))
        start = rng.choice([row, row, row, row[:place], (*row[:place], 2, *row[place:]), row[place:]])
        contexts.append(start + rng.choice([(), (50, 51), (50, 51, 52, 53, 54, 55, 56), (50, 60)]))
    return contexts


@pytest.mark.parametrize(("architecture", "as_on_a_gpu"), [("llama", False), ("gpt2", True)])
def test_a_kept_cache_reads_only_what_is_new_and_changes_no_sample(architecture, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        traced_steps.chunk_as_on_a_gpu(monkeypatch)
    model, rng = tiny_model(architecture).eval(), random.Random(0)
    settings, (prefilled, _) = settings_of(model, do_sample=True, max_new_tokens=10), counting_positions(model)
    sampler, contexts, held = Sampler(model), PROMPTS, set()
    sampler.sample(contexts, settings, key=0)  # learns the cache's shapes, with a pass of its own
    for turn in range(6):
        prefilled.clear()
        samples = sampler.sample(contexts, settings, key=turn, keep_cache=True)
        assert sum(prefilled) == len(beginnings(context[:-1] for context in contexts) - held)
        assert tokens_of(samples) == tokens_of(Sampler(model).sample(contexts, settings, key=turn))
        assert_all_are_the_models(samples, model, contexts)
        rows = [context + ids for context, (ids, _) in zip(contexts, samples, strict=True)]
        contexts, held = next_contexts(rng, rows), beginnings(row[:-1] for row in rows)


def test_an_episode_of_six_turns_prefills_at_most_its_length():
    assert sampler_counts.prefilled_over_length() <= 1.2


def test_episodes_read_no_position_twice_and_sample_none_that_trl_would_cut():
    rollouts, dictation = sampler_counts.dictated_step(turns=3, median=10, max_completion_length=95)
    assert {len(rollout.completion_ids) for rollout in rollouts if not rollout.finished} == {95}
    spans = [span for rollout in rollouts for span in rollout.episode.spans]
    without_room = sum(row.episode.spans[-1][1] < 95 for row in rollouts if not row.finished)  # each gets one token
    assert dictation.decoded == sum(end - start for start, end in spans) + without_room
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


@pytest.mark.parametrize("captured", [False, True])
def test_each_step_samples_from_its_own_weights_and_frees_the_cache_before_the_rewards(captured, monkeypatch):
    if captured:
        traced_steps.install(monkeypatch, batch_sizes=(8,))

    def reward(completions, **_):
        layers = get_session(trainer).forward.sampler._cache._layers
        assert [pages.pool.untyped_storage().nbytes() for pages in layers] == [0] * len(layers) != []
        return every_other(completions)

    check = RecordsAreTheModels()
    trainer = make_trainer(["a", "bb"], plugins=[check], reward_funcs=reward, max_steps=2, **caller())
    check._model = trainer.model
    trainer.train()
    assert "group_sampler" in trainer.fast_paths
    assert get_session(trainer).forward.sampler.graphs.is_on == captured
    assert len(check.most_turns) == 2
    assert min(check.most_turns) > 2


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
            results.append(trainer.model.generate(**asked).tolist())
        return "ok"

    lora = LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    trainer = make_trainer(["a"], peft_config=lora, **(settings | {"tools": [double]}))
    with trainer.model.disable_adapter():
        expected = trainer.model.generate(**asked).tolist()
    assert trainer.model.generate(**asked).tolist() != expected
    trainer.train()
    assert "group_sampler" in trainer.fast_paths
    assert results == [expected] * len(results) != []
