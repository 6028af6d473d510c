"""`one_pass_head` gives the update of TRL's head with less work: trained, capped, within a wrapper, and sharded."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from peft import LoraConfig

from benchmarks.speed import head as benchmark
from tests.helpers import sharded_runs, stacks
from trl_ext import UsageError
from trl_ext.fast.packing import IGNORE_INDEX
from trl_ext.fast.paths import FAST_PATH_NAMES
from trl_ext.kernels import head
from trl_ext.kernels.head import LogitTransform
from trl_ext.testing import make_trainer, relative_error, tiny_model, weight_update
from trl_ext.testing.agents import tiny_vision_model
from trl_ext.testing.training import run_on_two_ranks
from trl_ext.trainer import get_session

pytestmark = pytest.mark.self_test

# A pass has more tokens than the 32 whose terms the tiny model's head can keep.
ROLLOUTS = {"What is one?": ["yes, surely", "y", "not at all", "no"], "3": ["yy", "", "negative", "y, or so"]}
HEAD_ALONE = {name: name == "one_pass_head" for name in FAST_PATH_NAMES}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.5}
LORA = partial(LoraConfig, r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
long = partial(pytest.param, marks=pytest.mark.long)


def with_bias():
    model = tiny_model("phi")
    model.lm_head.bias.data = torch.arange(model.config.vocab_size).cos()
    return model


def capped(cap=2.0):
    return tiny_model("gemma2", final_logit_softcapping=cap, attn_implementation="eager")


def wrapped(architecture, text, vision, **more):
    """A multimodal model around the text config of a tiny one."""
    text = tiny_model().config.to_diff_dict() | text
    del text["model_type"]
    config = transformers.AutoConfig.for_model(architecture, text_config=text, vision_config=vision, **more)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config)


def gemma(architecture, **text):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 8, "patch_size": 4, "projection_dim": 32, "vision_use_head": False}
    return wrapped(architecture, text | {"rope_parameters": None}, vision)


def qwen_vl():
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}}
    return wrapped("qwen2_vl", rope, {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2})


def assert_same_update(build, monkeypatch, **settings):
    def trainer_with(fast):
        more = {"peft_config": settings["peft_config"]()} if "peft_config" in settings else {}
        return make_trainer(ROLLOUTS, model=build(), fast=fast, **{"temperature": 0.8} | settings | more)

    plain, trainer = weight_update(trainer_with(False)), trainer_with(HEAD_ALONE)
    calls, run = [], head.sweep_head
    monkeypatch.setattr(head, "sweep_head", lambda *arguments: calls.append(trainer.model.training) or run(*arguments))
    update = weight_update(trainer)
    assert trainer.fast_paths.disabled.get("one_pass_head") is None
    assert any(calls)
    assert relative_error(update, plain) < 1e-4


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        pytest.param(with_bias, {}, id="bias"),
        pytest.param(capped, {}, id="tied and capped"),
        pytest.param(partial(tiny_model, "qwen3_moe", **EXPERTS), {}, id="router loss"),
        long(capped, {"peft_config": LORA}, id="frozen and capped"),
        long(partial(tiny_model, "granite", logits_scaling=3.0), {}, id="scaled"),
        long(tiny_model, {"peft_config": partial(LORA, modules_to_save=["lm_head"])}, id="a copy beside an adapter"),
        long(tiny_model, {"cast_lm_head_to_fp32": True, "activation_checkpointing": True}, id="fp32 head"),
    ],
)
def test_the_update_is_that_of_trls_head(build, settings, monkeypatch):
    assert_same_update(build, monkeypatch, **settings)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(partial(gemma, "paligemma", final_logit_softcapping=2.0), id="capped by its text config"),
        long(partial(gemma, "gemma3"), id="gemma3"),
        long(tiny_vision_model, id="llava"),
        long(qwen_vl, id="qwen2_vl"),
    ],
)
def test_text_through_a_multimodal_wrapper(build, monkeypatch):
    assert_same_update(build, monkeypatch)


@pytest.mark.parametrize("dtype", [torch.float32, long(torch.bfloat16)], ids=str)
def test_in_bf16_a_trained_head_is_as_near_to_the_fp32_update_as_trls(dtype):
    def update(fast, **settings):
        model = capped(8.0).bfloat16().to(dtype if settings else torch.float32)
        return weight_update(make_trainer(ROLLOUTS, model=model, fast=fast, learning_rate=1.0, **settings))

    exact = update(False)
    ours, trls = (relative_error(update(fast, bf16=True), exact) for fast in (HEAD_ALONE, False))
    assert 1e-3 < ours < 1.2 * trls


def test_a_head_with_padding_rows_is_left_to_trl():
    """Like Inkling, this model cuts those rows from its logits. Our kernel would count them in the softmax."""

    def padded():
        size = tiny_model().config.vocab_size
        model = tiny_model(vocab_size=size + 30, unpadded_vocab_size=size)
        model.lm_head.register_forward_hook(lambda _, __, logits: logits[..., :size])
        return model

    trainer = make_trainer(ROLLOUTS, model=padded())
    assert (
        relative_error(weight_update(trainer), weight_update(make_trainer(ROLLOUTS, model=padded(), fast=False))) < 1e-4
    )
    assert "padding rows of its head" in trainer.fast_paths.disabled["one_pass_head"]
    with pytest.raises(UsageError, match=r"compares two models.*unpadded_vocab_size"):
        make_trainer(ROLLOUTS, model=padded(), plugins=["sdpo"])


def probe(model, change=None):
    def on_output(_, __, output):
        if change and "logits" in output:
            output.logits = change(output.logits)

    model.register_forward_hook(on_output)
    trainer = make_trainer(ROLLOUTS, model=model.bfloat16(), temperature=0.7)
    get_session(trainer).forward.head.check_logit_transform(trainer.model, (5, 6, 7))


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (tiny_model, lambda logits: 1000 * (logits / 1000).tanh()),
        (tiny_model, lambda logits: logits.clamp(min=-100)),
        (tiny_model, lambda logits: logits * 1.05),
        (partial(capped, 30.0), lambda logits: logits.clamp(max=28)),
        (partial(capped, 30.0), lambda logits: 30 * (logits / 30).atanh().mul(2).clamp(-1, 1)),
    ],
    ids=["a high cap", "a floor", "a scale", "a second cap", "a hard cap"],
)
def test_the_probe_finds_what_no_config_names_in_bf16(build, change):
    with pytest.raises(NotImplementedError, match="does not scale and cap its logits as its config says"):
        probe(build(), change)


@pytest.mark.parametrize("cap", [0.3, 30.0])
def test_the_probe_passes_a_cap_that_is_worked_out_in_bf16(cap):
    model = capped(cap)
    model.lm_head.register_forward_hook(lambda _, __, output: output.bfloat16())  # as FSDP's mixed precision does
    probe(model)


def test_a_pass_without_a_scored_token_gives_a_trained_head_a_gradient_of_zero():
    trainer, ids = make_trainer(ROLLOUTS, model=with_bias()), torch.tensor([[5, 6]])
    session = get_session(trainer)
    with session.forward.head.use_kernel():
        output = session.backend.policy.forward_packed(
            trainer.model, torch.full_like(ids, IGNORE_INDEX), {"input_ids": ids}
        )
    output.logps.sum().backward()
    assert not any(parameter.grad.any() for parameter in trainer.model.parameters())


def test_a_second_backward_pass_gives_the_gradient_again():
    hidden, weight = torch.arange(24.0).view(6, 4).cos(), torch.arange(80.0).view(20, 4).sin().requires_grad_()
    total = head.trainable_head(hidden, weight, torch.arange(6), None, LogitTransform(1.0))[0].sum()
    first, second = (torch.autograd.grad(total, weight, retain_graph=True)[0] for _ in range(2))
    assert first.data_ptr() != second.data_ptr()
    torch.testing.assert_close(second, first)


@pytest.mark.parametrize(
    ("kind", "tokens", "ours", "trls"),
    [("frozen", 64, 2, 3), ("soft-capped", 64, 2, 3), ("trained", 32, 3, 4), ("trained", 64, 3.5, 4)],
)
def test_the_head_takes_fewer_products_and_less_memory_than_trls(kind, tokens, ours, trls):
    sides = benchmark.sides(4096, 32, 2, tokens // 2, kind, "cpu", torch.float32)
    work = {name: benchmark.count(sides[name], torch.ones(2, tokens // 2, 32)) for name in ("trl-ext", "TRL")}
    assert [side.multiplications / (tokens * 4096 * 32) for side in work.values()] == [ours, trls]
    assert work["trl-ext"].peak_bytes < work["TRL"].peak_bytes


def test_prompts_and_padding_do_not_reach_the_kernel(monkeypatch):
    trainer, counts, run = make_trainer(ROLLOUTS, fast=HEAD_ALONE), [], head.sweep_head
    monkeypatch.setattr(head, "sweep_head", lambda hidden, *rest: counts.append(len(hidden)) or run(hidden, *rest))
    trainer.train()
    assert counts[-1] == sum(len(text) + 1 for texts in ROLLOUTS.values() for text in texts)


def by_length(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


SHARDED = {
    "bias": (with_bias, {"beta": 0.1}),
    "tied and capped": (capped, {"activation_checkpointing": True}),
    "frozen": (with_bias, {"peft_config": LORA(), "beta": 0.1}),
    "llava": (tiny_vision_model, {}),  # under FSDP 2 its head is a unit by itself
    "own loop": (tiny_vision_model, {"plugins": [], "max_steps": 1, "reward_funcs": by_length}),
    "one step": (capped, {"max_steps": 1, "learning_rate": 1.0}),  # far larger than the rounding of bf16 weights
}
ON_TWO_RANKS = {
    **{name: (name, {"fast": HEAD_ALONE}) for name in SHARDED if name not in ("own loop", "one step")},
    "llava, in TRL's own loop": ("own loop", {"fast": False}),
    "llava, with TRL's head": ("llava", {"fast": False}),
    "bf16": ("one step", {"fast": HEAD_ALONE, "bf16": True}),
    "bf16, with TRL's head": ("one step", {"fast": False, "bf16": True}),
}


def sharded_run(folder, name, **settings):
    """At first only one rank has more tokens than it can keep the terms of. In the second step, one has no rows."""

    def script(prompt, sample, visit):
        return "abcdefghij" * 3 + "klm" if sample == 1 else "no"[: sample - 1]

    steps = {"plugins": [sharded_runs.Resized(sizes=(4, 1, 7))], "max_steps": 3, "max_completion_length": 40}
    return sharded_runs.build(folder / name, script, **steps | SHARDED[name][1] | settings)


class Probing(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_begin(self, *args, **kwargs):
        get_session(self.trainer).forward.head.check_logit_transform(self.trainer.model_wrapped, (5, 6, 7))


def on_each_rank(stack, folder):
    """The weights after each run."""
    weights = {}
    tiny_vision_model()  # a model's class that is first imported while ZeRO 3 loads it can be built only once
    with stacks.cpus_as_accelerators(stack) if stack != "ddp" else nullcontext():
        for case, (name, settings) in ON_TWO_RANKS.items():
            trainer = sharded_run(folder, name, **settings, **stacks.settings_of(stack) if stack != "ddp" else {})
            if name in ("bias", "one step"):  # the others show that no earlier call need gather the head
                trainer.add_callback(Probing(trainer))
            weights[case] = sharded_runs.train(trainer, folder / f"{stack}, {case}", stack).weights
            assert ("one_pass_head" in trainer.fast_paths) == bool(settings["fast"]), trainer.fast_paths.disabled
    return weights


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    """The models' folder, and for each model its weights before and after a run with TRL's head."""
    folder, runs = tmp_path_factory.mktemp("models"), {}
    for name, (build, _) in SHARDED.items():
        build().bfloat16().float().save_pretrained(folder / name)
        trainer = sharded_run(folder, name, fast=False)
        before = sharded_runs.saved_weights(trainer, tmp_path_factory.mktemp("before"))
        runs[name] = before, sharded_runs.train(trainer, tmp_path_factory.mktemp("after")).weights
    return folder, runs


@pytest.mark.stacks
@pytest.mark.parametrize("stack", ["fsdp2", *map(long, ["ddp", "fsdp1", "zero1", "zero2", "zero3"])])
def test_two_ranks_give_the_update_of_one_with_trls_head(stack, on_one_rank):
    (folder, runs), errors = on_one_rank, {}
    for case, weights in run_on_two_ranks(partial(on_each_rank, stack, folder))[0].items():
        before, expected = runs[ON_TWO_RANKS[case][0]]
        errors[case] = relative_error(weights - before, expected - before)
    assert 1e-3 < errors.pop("bf16") < 1.2 * errors.pop("bf16, with TRL's head") < 0.1
    assert {case: error for case, error in errors.items() if not error < 1e-4} == {}
