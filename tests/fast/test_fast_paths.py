"""Each fast path gives the plain path's update, or is off with a reason."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import masking_utils
from transformers.models.llama import modeling_llama

from trl_ext import UsageError
from trl_ext.fast.packing import PackedSequence, RolloutInput
from trl_ext.fast.paths import FAST_PATH_NAMES
from trl_ext.models.forward import ForwardRunner
from trl_ext.models.log_probs import LogProbStore
from trl_ext.testing import Recorder, make_trainer, relative_error, tiny_model, weight_update

pytestmark = pytest.mark.self_test

ROLLOUTS = {
    "What is one?": ["yes", "yes", "yes, but no", "no"],
    "What is two, then?": ["n", "never", "no!", "nix"],  # flat
    "3": ["yy", "", "negative", "y, sure"],
    "What is on": ["e?yes", "y", "nah", "yes indeed, it is"],  # runs into the first prompt
}
UPDATE_PATHS = ["dead_rows", "shared_prompt", "one_pass_head"]
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def lora(**more):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | more)


def only(*names):
    return {name: name in names for name in FAST_PATH_NAMES}


def train(fast, architecture="llama", config=None, adapter=True, script=ROLLOUTS, **settings):
    defaults = {
        "gradient_accumulation_steps": 2,
        "num_iterations": 2,
        "max_steps": 2,
        "learning_rate": 0.02,
        "temperature": 0.8,
    }
    model = tiny_model(architecture, **config or {})
    trainer = make_trainer(
        list(ROLLOUTS),
        script,
        model=model,
        fast=fast,
        **{"peft_config": lora() if adapter else None} | defaults | settings,
    )
    return weight_update(trainer), trainer


def paths_on(trainer):
    return [name for name in FAST_PATH_NAMES if name in trainer.fast_paths]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("adapter", [True, False], ids=["lora", "full"])
def test_each_path_gives_the_plain_update(architecture, adapter):
    plain, _ = train(False, architecture, adapter=adapter)
    for names in [*([name] for name in UPDATE_PATHS), UPDATE_PATHS]:
        update, trainer = train(only(*names), architecture, adapter=adapter)
        assert paths_on(trainer) == names
        assert relative_error(update, plain) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "adapter": False},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"config": {"attn_implementation": "eager"}},
        {"plugins": ["edge-advantage", {"clip-cov": {"lower": 0.1, "ratio": 0.1}}]},
        {"plugins": [{"clip-cov": {"lower": 0.1, "ratio": 0.1, "scope": "micro_batch"}}]},
        {"loss_type": "bnpo", "beta": 0.1},
    ],
    ids=str,
)
def test_the_paths_hold_under_other_settings(settings):
    update, trainer = train(True, **settings)
    assert "shared_prompt" in trainer.fast_paths
    assert relative_error(update, train(False, **settings)[0]) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "config", "on"),
    [
        ("mistral", {"sliding_window": 12}, FAST_PATH_NAMES),
        (
            "gemma2",
            {"final_logit_softcapping": 2.0, "sliding_window": 12, "attn_implementation": "eager"},
            FAST_PATH_NAMES,
        ),
        ("gemma2", {"layer_types": ["full_attention"] * 2, "attn_implementation": "eager"}, FAST_PATH_NAMES),
        ("granite", {"logits_scaling": 3.0}, FAST_PATH_NAMES),
        ("qwen3_moe", MOE | {"router_aux_loss_coef": 0.0}, FAST_PATH_NAMES),
        ("qwen3_moe", MOE | {"router_aux_loss_coef": 0.5}, ["one_pass_head", "group_sampler"]),
    ],
    ids=[
        "sliding window",
        "soft caps",
        "soft-capped attention",
        "scaled logits",
        "experts",
        "experts with router loss",
    ],
)
def test_an_unusual_model_is_right_or_off(architecture, config, on):
    settings = {"peft_config": lora(target_modules=["q_proj", "v_proj"]), "mask_truncated_completions": True}
    assert paths_on(train(True, architecture, config, script=None, max_steps=1, **settings)[1]) == list(on)
    plain, fast = (train(fast, architecture, config, **settings)[0] for fast in (False, True))
    assert relative_error(fast, plain) < 1e-4


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({"beta": 0.1}, "dead_rows is off: with beta above 0"),
        ({"entropy_coef": 0.1}, "one_pass_head is off: the entropy bonus"),
        ({"neftune_noise_alpha": 1.0}, "shared_prompt is off: NEFTune scales its noise"),
        ({"repetition_penalty": 1.2}, "group_sampler is off: generation uses repetition_penalty"),
        ({"fast": {"group_sampler": False}}, "fast paths on: dead_rows, shared_prompt, one_pass_head\n"),
    ],
)
def test_the_first_lines_say_why_a_path_is_off(capsys, settings, line):
    train(**{"fast": True, "script": None, "max_steps": 1} | settings)
    assert line in capsys.readouterr().out


def test_a_wholly_masked_completion_is_not_read():
    script = {"a?": ["y", "no", "y" * 40, "n"]}
    settings = {"mask_truncated_completions": True, "max_completion_length": 30}
    trainer, widths = make_trainer(script, fast=only("one_pass_head"), **settings), []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: widths.append(ids[0].shape[1]))
    assert relative_error(weight_update(trainer), weight_update(make_trainer(script, fast=False, **settings))) < 1e-4
    assert widths[-1] == len("a?no") + 1


def test_rows_share_their_prompt_under_dropout(monkeypatch):
    """The noise is made a smooth function of a token's own state, so that both paths draw the same."""
    settings = {"peft_config": lora(lora_dropout=0.3), "activation_checkpointing": True}
    without = train(True, **settings | {"peft_config": lora()})[0]
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda layer, x: x * (1 + layer.training * x.detach().sin() / 2))
    update, trainer = train(True, **settings)
    assert "shared_prompt" in trainer.fast_paths
    assert relative_error(update, train(False, **settings)[0]) < 1e-4
    assert relative_error(update, without) > 0.1


@pytest.mark.parametrize(("wrong_texts", "is_on"), [(2, True), (3, False)])
def test_in_half_precision_a_difference_must_show_on_every_text(wrong_texts, is_on, monkeypatch):
    """Rounding can send one token to another expert, which is no fault of a path."""
    packed, texts = ForwardRunner._run_packed, []

    def with_a_slip(forward, model, rows, *others):
        output = packed(forward, model, rows, *others)
        if rows[0].prompt_ids[:3] not in texts:
            texts.append(rows[0].prompt_ids[:3])
        return output._replace(logps=output.logps + (len(texts) <= wrong_texts))

    monkeypatch.setattr(ForwardRunner, "_run_packed", with_a_slip)
    trainer = make_trainer(list(ROLLOUTS), model=tiny_model().bfloat16(), fast=only("shared_prompt"))
    trainer.train()
    assert ("shared_prompt" in trainer.fast_paths) == is_on


def test_a_confident_model_in_half_precision_keeps_its_sampler():
    """Its samples have log-probs near 0, beside which any rounding is large."""
    model = tiny_model().bfloat16()
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size, dtype=torch.bfloat16))
    model.lm_head.bias.data[5] = 12
    trainer = make_trainer(list(ROLLOUTS), model=model, fast=only("group_sampler"))
    trainer.train()
    assert paths_on(trainer) == ["group_sampler"]


def test_a_misspelt_path_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'shared_prompt'"):
        train({"shared_promt": False})


def test_the_trial_catches_a_fault_that_a_fresh_adapter_would_hide():
    model = get_peft_model(tiny_model(), lora(init_lora_weights=True))
    mixing = model.base_model.model.model.layers[0].mlp.up_proj.lora_B["default"]
    mixing.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))  # so tokens meet outside attention
    trainer = make_trainer(list(ROLLOUTS), model=model, learning_rate=0.0)
    assert not weight_update(trainer).any()
    assert paths_on(trainer) == ["dead_rows", "one_pass_head"]
    assert "depends on its place or on its neighbours" in trainer.fast_paths.disabled["shared_prompt"]


def test_a_misspelt_path_is_not_on():
    trainer = make_trainer(list(ROLLOUTS))
    assert "misspelt" not in trainer.fast_paths
    trainer.train()
    assert "misspelt" not in trainer.fast_paths
    assert "dead_rows" in trainer.fast_paths


def window_only_in_the_mask(model, monkeypatch):
    window = masking_utils.sliding_window_overlay(24)
    mask = partial(masking_utils.create_causal_mask, and_mask_function=window)
    monkeypatch.setattr(modeling_llama, "create_causal_mask", mask)


def queries_scaled_late_in_the_sequence(model, _):
    """As Llama 4 does, by place and not by position. No row is that long, but a pass with shared prompts is."""

    def scale(_, __, queries):
        return queries * (1 + 0.07 * (torch.arange(queries.shape[1]) >= 64)[:, None]).to(queries)

    model.model.layers[1].self_attn.q_proj.register_forward_hook(scale)


def cap_on_the_logits(model, _):
    def cap(_, __, output):
        if "logits" in output:
            output.logits = 30 * (output.logits / 30).tanh()

    model.register_forward_hook(cap)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("quirk", "on"),
    [
        (window_only_in_the_mask, ["dead_rows", "one_pass_head"]),
        (queries_scaled_late_in_the_sequence, ["dead_rows", "one_pass_head"]),
        (cap_on_the_logits, ["dead_rows", "shared_prompt"]),
    ],
)
def test_a_quirk_that_no_config_names_is_found_even_in_half_precision(quirk, on, dtype, monkeypatch):
    model = tiny_model().to(dtype)
    model.lm_head.requires_grad_(False)
    quirk(model, monkeypatch)
    fast = {"group_sampler": quirk is not cap_on_the_logits}  # which follows any cap, as `generate` does
    trainer = make_trainer(list(ROLLOUTS), model=model, fast=fast)
    trainer.train()
    assert paths_on(trainer) == on


@pytest.mark.parametrize(("prompt_length", "on"), [(10, list(FAST_PATH_NAMES)), (200, ["one_pass_head"])])
def test_the_trial_goes_as_far_as_the_runs_prompts(prompt_length, on):
    def scale_in_long_batches(_, __, cos_and_sin):
        return tuple(part * (1.3 if part.shape[1] > 200 else 1) for part in cos_and_sin)

    model = tiny_model()
    model.lm_head.requires_grad_(False)
    model.model.rotary_emb.register_forward_hook(scale_in_long_batches)
    trainer = make_trainer(["a", "b" * prompt_length], model=model, per_device_train_batch_size=4)
    trainer.train()
    assert paths_on(trainer) == on


def test_a_group_reads_its_prompt_once():
    packing = PackedSequence(
        [
            RolloutInput((1, 2, 3, 4), (5, 6)),
            RolloutInput((1, 2, 9), (7,)),
            RolloutInput((1, 2, 3, 4), (8,)),
            RolloutInput((1, 2, 3, 4), (5, 6)),
        ],
        "cpu",
    )
    columns = zip(*(part[0].tolist() for part in (packing.positions, packing.ids, packing.labels)), strict=True)
    assert list(columns) == [
        (0, 1, -100),
        (1, 2, -100),
        (2, 3, -100),
        (3, 4, 5),
        (4, 5, 6),
        (3, 4, 8),
        (1, 2, -100),
        (2, 9, 7),
    ]


def first_token(completion_ids, **_):
    return [float(ids[0] % 3 == 0) for ids in completion_ids]


def test_the_sampler_serves_plugins_and_spares_them_a_forward_pass(monkeypatch):
    plugins = [{"critique": {"critique_type": "simple", "template": "{critique}"}}]
    plugins += [{"clip-cov": {"lower": 0.1, "ratio": 0.1}}, "edge-advantage", "replay"]
    recorder = Recorder()
    trainer = make_trainer(list(ROLLOUTS), plugins=[*plugins, recorder], reward_funcs=first_token)
    monkeypatch.setattr(type(trainer.model), "_sample", lambda *a, **k: pytest.fail("generate was used"))
    scored = []
    forward = LogProbStore._compute
    monkeypatch.setattr(LogProbStore, "_compute", lambda s, rows, **k: scored.extend(rows) or forward(s, rows, **k))
    trainer.train()
    rewrites = [r.completion_ids for group in recorder.trained[0] for r in group.rollouts if not r.fresh]
    assert [row.completion_ids for row in scored] == rewrites  # which were sampled under another prompt
    assert len(rewrites) == 2


def test_what_the_sampler_records_gives_the_update_and_entropy_of_a_forward_pass(logged):
    def half_flat(prompts, completion_ids, **_):
        return [
            score * (prompt == "What is one?")
            for prompt, score in zip(prompts, first_token(completion_ids), strict=True)
        ]

    plugins, recorder = ["edge-advantage", {"clip-cov": {"lower": 0.1, "ratio": 0.1}}], Recorder()
    settings = {
        "reward_funcs": half_flat,
        "num_generations": 8,
        "per_device_train_batch_size": 32,
        "gradient_accumulation_steps": 1,
    }
    settings |= {"max_steps": 1, "num_iterations": 1}
    update, trainer = train(True, script=None, plugins=[*plugins, recorder], **settings)
    rollouts = [rollout for group in recorder.drawn[0] for rollout in group.rollouts]
    given = {
        "prompt_ids": [r.prompt_ids for r in rollouts],
        "completion_ids": [r.completion_ids for r in rollouts],
        "logprobs": None,
    }
    plain, plain_trainer = train(False, script=None, plugins=plugins, rollout_func=lambda *_: given, **settings)
    assert paths_on(trainer) == list(FAST_PATH_NAMES)
    assert relative_error(update, plain) < 1e-4
    assert logged(trainer, "entropy") == pytest.approx(logged(plain_trainer, "entropy/trained"), rel=1e-5)


def test_a_lora_run_in_bf16_leaves_the_base_weights_bit_identical():
    model = tiny_model().bfloat16()
    before = [(parameter, parameter.clone()) for parameter in model.parameters()]
    settings = {"peft_config": lora(), "reward_funcs": first_token, "max_steps": 5, "activation_checkpointing": True}
    trainer = make_trainer(list(ROLLOUTS), model=model, bf16=True, **settings)
    assert weight_update(trainer).any()
    assert paths_on(trainer) == list(FAST_PATH_NAMES)
    assert all(torch.equal(parameter, copy) for parameter, copy in before)
    assert model.training
    assert model.is_activation_checkpointing
    assert model.config._attn_implementation == "sdpa"


def test_the_trial_allows_for_the_mixed_precision_that_a_launcher_sets(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    trainer = make_trainer(list(ROLLOUTS), bf16=False)
    trainer.train()
    assert trainer.accelerator.mixed_precision == "bf16"
    assert trainer.fast_paths.disabled == {}
