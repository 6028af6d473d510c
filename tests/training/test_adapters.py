"""LoRA, an adapter that is already trained, and QLoRA, each with a KL penalty and an injected row."""

import contextlib
import copy

import peft
import pytest
import torch
import transformers

from tests.helpers.sampler_cases import RecordsAreTheModels, every_other
from trl_ext import Plugin, Request
from trl_ext.testing import make_trainer, relative_error, standardise, tiny_model, tiny_tokenizer, weights

pytestmark = pytest.mark.self_test

SCRIPT = {"a": ["no", "yes", "nah", "n"]}


def lora():
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)


def quantised(folder):
    tiny_model().save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    for module in model.modules():  # as on a CPU where an evaluation would repack the weights for inference
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = True
    return model


def logps(model, text):
    ids = torch.tensor([tiny_tokenizer()(f"a{text}<eos>")["input_ids"]])
    return model(ids).logits[0, :-1].float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]


@pytest.mark.self_test
def test_the_sampler_records_a_quantised_models_own_log_probs(tmp_path):
    check = RecordsAreTheModels()
    settings = {"peft_config": lora(), "reward_funcs": every_other, "max_steps": 2}
    trainer = make_trainer(["a", "bb"], model=quantised(tmp_path), plugins=[check], **settings)
    for parameter in filter(lambda weight: weight.requires_grad, trainer.model.parameters()):
        parameter.data = parameter.data.float()  # TRL keeps a quantised model's adapter in bf16
    check._model = trainer.model
    trainer.train()
    assert "group_sampler" in trainer.fast_paths
    assert check.most_turns == (1, 1)


@pytest.mark.parametrize("kind", ["lora", "trained", "qlora"])
def test_the_gradient_is_the_plain_formulas(kind, with_columns, tmp_path):
    """The reference is the base model, or a trained adapter as it was at the start."""
    torch.manual_seed(0)
    model = quantised(tmp_path) if kind == "qlora" else tiny_model()
    settings = (
        {"model": peft.get_peft_model(model, lora())} if kind == "trained" else {"model": model, "peft_config": lora()}
    )
    settings |= {"beta": 0.5, "use_bias_correction_kl": False, "per_device_train_batch_size": 4, "max_steps": 2}
    texts, errors = [*SCRIPT["a"], "yellow"], []

    class Compares(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            pairs = zip(texts, standardise([0, 1, 0, 0, 1]), reference, strict=True)
            terms = [
                (own := logps(trainer.model, t)) * -a + 0.5 * ((ref - own).exp() - (ref - own) - 1)
                for t, a, ref in pairs
            ]
            trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
            expected = torch.autograd.grad(torch.cat(terms).mean(), trained)
            errors.append(
                relative_error(
                    *(torch.cat([g.flatten() for g in side]) for side in ([p.grad for p in trained], expected))
                )
            )

    trainer = make_trainer(
        with_columns("a", solution=["yellow"]), SCRIPT, plugins=["rlep"], callbacks=[Compares()], **settings
    )
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()  # TRL keeps a quantised model's adapter in bf16
    with torch.no_grad(), contextlib.nullcontext() if kind == "trained" else trainer.model.disable_adapter():
        reference = [logps(trainer.model, text) for text in texts]
    trainer.train()
    assert len(errors) == 2
    assert max(errors) < 1e-4


def test_a_trained_adapter_resumes_exactly_with_its_reference(tmp_path):
    model = peft.get_peft_model(tiny_model(), lora())
    settings = {"beta": 0.5, "max_steps": 3, "save_strategy": "steps", "save_steps": 2, "plugins": ["edge-advantage"]}
    whole, resumed = (
        make_trainer(
            ["a"],
            SCRIPT,
            model=copy.deepcopy(model),
            per_device_train_batch_size=4,
            output_dir=tmp_path / name,
            **settings,
        )
        for name in "ab"
    )
    whole.train()
    resumed.train(resume_from_checkpoint=tmp_path / "a" / "checkpoint-2")
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("wrapped", [False, True], ids=["peft_config", "PeftModel"])
@pytest.mark.parametrize("start", ["pissa", "olora", "pissa_niter_4"])
@pytest.mark.parametrize("plugins", [[], ["rloo"]], ids=["TRL's loop", "plugins"])
def test_an_adapter_that_changes_the_base_weights_starts_as_its_own_reference(
    start, wrapped, plugins, logged, tmp_path
):
    def build(folder):
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=start)
        torch.manual_seed(0)
        given = {"model": peft.get_peft_model(tiny_model(), config)} if wrapped else {"peft_config": config}
        settings = {"beta": 0.5, "max_steps": 2, "save_strategy": "steps", "save_steps": 1, "fast": bool(plugins)}
        return make_trainer(["a"], SCRIPT, plugins=plugins, output_dir=tmp_path / folder, **given, **settings)

    whole, resumed = build("whole"), build("resumed")
    torch.testing.assert_close(logps(whole.model, "yes"), logps(tiny_model(), "yes"), atol=1e-4, rtol=0)
    whole.train()
    first, second = logged(whole, "kl")
    assert abs(first) < 1e-8 < 1e-5 < second
    resumed.train(resume_from_checkpoint=tmp_path / "whole" / "checkpoint-1")
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("more", [{"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [13, 26, 37]}])
def test_a_trained_adapter_on_the_embeddings_starts_as_its_own_reference(more, logged):
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | more))
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight) * weight.requires_grad
    trainer = make_trainer(["a"], SCRIPT, model=model, beta=0.5)
    trainer.train()
    assert logged(trainer, "kl") == pytest.approx([0], abs=1e-8)


def test_the_reference_adapter_has_the_dtype_of_the_trained_one():
    """ZeRO 3 cannot gather weights of mixed dtypes."""
    model = peft.get_peft_model(tiny_model().bfloat16(), lora(), autocast_adapter_dtype=False)
    trainer = make_trainer(["a"], SCRIPT, model=model, beta=0.5)
    dtypes = {weight.dtype for name, weight in trainer.model.named_parameters() if ".ref." in name}
    assert dtypes == {torch.bfloat16}


def test_a_reference_adapter_of_the_users_own_is_kept(logged):
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=4, target_modules="all-linear"))
    model.add_adapter("ref", lora())
    trainer = make_trainer(["a"], SCRIPT, model=model, beta=0.5)
    trainer.train()
    assert logged(trainer, "kl")[0] > 1e-5


@pytest.mark.parametrize("saved_with", ["pissa", True])
def test_resuming_warns_if_the_saved_reference_adapter_changed_the_base_weights(saved_with, tmp_path, caplog):
    def build():
        model = peft.get_peft_model(tiny_model(), peft.LoraConfig(r=4, init_lora_weights="pissa"))
        saving = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 1}
        return make_trainer(["a"], SCRIPT, model=model, beta=0.5, max_steps=2, **saving)

    first = build()
    first.model.peft_config["ref"].init_lora_weights = saved_with  # release 74e4672 left "pissa" there
    first.train()
    build().train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert ("changed a second time" in caplog.text) == (saved_with == "pissa")


@pytest.mark.parametrize("start", ["pissa", "olora", "pissa_niter_1"])
def test_an_adapter_that_changes_the_base_weights_loads_as_the_model_that_was_trained(start, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=start)
    trainer = make_trainer(["a"], SCRIPT, peft_config=config, beta=0.5)
    trainer.train()
    trainer.save_model(tmp_path)
    loaded = peft.PeftModel.from_pretrained(tiny_model(), tmp_path)
    torch.testing.assert_close(logps(loaded, "yes"), logps(trainer.model, "yes"), atol=1e-4, rtol=0)


def test_a_hundred_samplings_leave_a_quantised_base_as_it_was(tmp_path):
    class Samples(Plugin):
        def end_step(self, run):
            for _ in range(100):
                run.generate([Request("a", max_tokens=1)])

    trainer = make_trainer(["a", "b"], model=quantised(tmp_path), peft_config=lora(), plugins=[Samples()])
    frozen = {p: p.detach().clone() for p in trainer.model.parameters() if not p.requires_grad}
    trainer.train()
    assert all(torch.equal(parameter, before) for parameter, before in frozen.items())


@pytest.mark.parametrize("fast", [False, True])
def test_generating_in_mid_step_is_the_same_under_checkpointing_and_leaves_it_on(fast):
    seen = []

    class Generates(Plugin):
        def edit_groups(self, groups, run):
            def state():
                return trainer.model.training, [
                    getattr(m, "gradient_checkpointing", None) for m in trainer.model.modules()
                ]

            before = state()
            seen.append((run.generate([Request("hello")])[0].completion_ids, any(before[1])))
            assert state() == before == (True, before[1])
            return groups

    for checkpointing in (False, True):
        settings = {"activation_checkpointing": checkpointing, "fast": fast, "top_k": 1}
        trainer = make_trainer(["a", "b"], peft_config=lora(), plugins=[Generates()], **settings)
        trainer.train()
    assert seen == [(seen[0][0], False), (seen[0][0], True)]
