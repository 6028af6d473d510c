"""Compiled layers give TRL's update from a few graphs, or give way to the plain layers and say so."""

import runpy

import peft
import pytest
import torch
import transformers
import trl
from torch.multiprocessing.reductions import StorageWeakRef

from tests.helpers import compiled_runs
from tests.helpers.compiled_runs import build, count_graphs, lora, switch_on, trls_update
from tests.helpers.taught_plugins import Distils
from trl_ext import Frozen, MovingAverage
from trl_ext.fast import compiling
from trl_ext.fast.compiling import LayerCompiler
from trl_ext.fast.packing import PackedSequence, RolloutInput
from trl_ext.fast.routing import route_attention
from trl_ext.testing import relative_error, tiny_model, tiny_tokenizer, weight_update, weights
from trl_ext.testing.training import run_on_two_ranks
from trl_ext.training import session

long = pytest.mark.long
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.0}


@pytest.fixture(autouse=True)
def _compile_on_a_cpu(monkeypatch):
    switch_on(monkeypatch)


@pytest.fixture
def with_inductor(_compile_on_a_cpu, monkeypatch):
    monkeypatch.undo()
    switch_on(monkeypatch, compile_graph=None)


@pytest.mark.slow
def test_six_graphs_give_trls_update_with_lora_and_a_reference(capsys):
    """The self-test compiles two with gradients and two without. The passes add two for the disabled adapter."""
    settings = {"peft_config": lora(), "beta": 0.1, "num_iterations": 2, "max_steps": 4}
    trainer = build(tiny_model("qwen2", num_hidden_layers=3), **settings)
    update = weight_update(trainer)
    assert "the update's layers are compiled" in capsys.readouterr().out
    assert count_graphs(trainer) == 6
    assert relative_error(update, trls_update(tiny_model("qwen2", num_hidden_layers=3), **settings)) < 1e-4


@long
@pytest.mark.parametrize(
    ("architecture", "config", "settings", "graphs"),
    [
        ("llama", {}, {}, 4),
        ("llama", {}, {"activation_checkpointing": False}, 4),
        ("llama", {}, {"activation_checkpointing_kwargs": {"use_reentrant": True}, "peft_config": lora()}, 4),
        ("llama", {}, {"peft_config": lora(layers_to_transform=[1], target_modules=["q_proj"])}, 8),
        ("qwen3", {}, {}, 4),
        ("mistral", {"sliding_window": 6}, {}, 4),
        ("olmo3", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}, {}, 8),
        ("gemma3_text", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}, {}, 8),
        ("gemma2", {"attn_implementation": "eager", "sliding_window": 6}, {}, 8),
        ("phi", {}, {}, 4),  # attention and the MLP side by side
    ],
    ids=[
        *("all weights", "no checkpointing", "reentrant", "a frozen first layer"),
        *("qwen3", "mistral", "olmo3", "gemma3", "gemma2", "phi"),
    ],
)
def test_other_models_and_settings_give_trls_update(architecture, config, settings, graphs):
    trainer = build(tiny_model(architecture, **config), **settings)
    update = weight_update(trainer)
    assert count_graphs(trainer) <= graphs
    assert relative_error(update, trls_update(tiny_model(architecture, **config), **settings)) < 1e-4


@long
def test_a_reference_model_is_compiled_too(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    trainer = build(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), beta=0.5)
    expected = trls_update(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), beta=0.5)
    assert relative_error(weight_update(trainer), expected) < 1e-4
    assert (count_graphs(trainer), count_graphs(trainer, trainer.ref_model)) == (4, 2)


@long
def test_qlora_gives_trls_update(tmp_path):
    def quantised():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")

    def train(**settings):
        trainer = build(quantised(), peft_config=lora(), beta=0.1, **settings)
        for module in trainer.model.modules():  # or an evaluation would repack the weights for inference
            vars(module).update({"support_avx512bf16_for_cpu": False} if hasattr(module, "quant_state") else {})
        for weight in trainer.model.parameters():  # TRL keeps a quantised model's adapter in bf16
            weight.data = weight.data.float() if weight.requires_grad else weight.data
        return weight_update(trainer), trainer

    tiny_model(hidden_size=64, head_dim=16).save_pretrained(tmp_path)
    update, trainer = train()
    assert count_graphs(trainer) == 6
    assert relative_error(update, train(trainer_class=trl.GRPOTrainer)[0]) < 1e-4


@long
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_teacher_gives_the_update_of_plain_layers(is_frozen, tmp_path):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    teacher = Frozen(str(tmp_path)) if is_frozen else MovingAverage(0.5)
    compiled, plain = (
        {"plugins": [Distils(model=teacher, added=True)], "peft_config": lora(), "max_steps": 3, "fast": fast}
        for fast in ({"group_sampler": False}, False)
    )
    trainer = build(**compiled)
    assert relative_error(weight_update(trainer), weight_update(build(**plain))) < 1e-4
    assert count_graphs(trainer) <= 6


@long
def test_two_ranks_give_trls_update():
    path = compiled_runs.__file__
    first, second = run_on_two_ranks(lambda: runpy.run_path(path)["on_each_rank"]())
    for (update, expected, graphs), (other_update, _, _) in zip(first, second, strict=True):
        assert torch.equal(update, other_update)
        assert relative_error(update, expected) < 1e-4
        assert graphs == 4


# Single passes


def run_packed(model, compiler, length=9):
    """The last hidden states of two rollouts that share a prompt."""
    packed = PackedSequence([RolloutInput((3, 4, 5), tuple(range(start, start + length))) for start in (6, 7)], "cpu")
    with route_attention(model), compiler.use():
        inputs = {"input_ids": packed.ids, "position_ids": packed.positions, "trl_ext_layout": packed}
        return model.get_decoder()(**inputs, use_cache=False).last_hidden_state


def assert_gradient_follows_dropout(adapter):
    """With the same seed the masks are the same, so the gradient must be the slope of the loss."""
    model = tiny_model(attention_dropout=0.3).double()
    model = peft.get_peft_model(model, adapter).double().train()
    model.activation_checkpointing_enable()
    compiler, trained = LayerCompiler(model), [weight for weight in model.parameters() if weight.requires_grad]

    def loss(seed=0):
        torch.manual_seed(seed)
        return run_packed(model, compiler).sin().sum()

    gradients = torch.autograd.grad(loss(), trained)
    norm, ends = torch.cat([gradient.flatten() for gradient in gradients]).norm(), []
    for step in (1e-3, -2e-3):
        for weight, gradient in zip(trained, gradients, strict=True):
            weight.data += step * gradient / norm
        ends.append(loss().item())
    assert (ends[0] - ends[1]) / 2e-3 == pytest.approx(norm.item(), rel=1e-3)
    assert abs(loss(seed=1).item() - ends[1]) > 0.01
    assert (compiler.problem, compiler.num_graphs) == (None, 2)


def test_recomputing_repeats_the_dropout():
    assert_gradient_follows_dropout(lora(lora_dropout=0.3))


@long
def test_recomputing_repeats_inductors_dropout(with_inductor):
    assert_gradient_follows_dropout(lora(lora_dropout=0.3))


def test_a_checkpointed_layer_stores_only_its_input_and_skips_its_last_product():
    model = tiny_model(num_hidden_layers=3).train()
    model.activation_checkpointing_enable()
    compiler, outputs = LayerCompiler(model), []

    def attend(*arguments):
        output = plain_attend(*arguments)
        outputs.append(StorageWeakRef(output.untyped_storage()))
        return output

    plain_attend = PackedSequence.attend
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(PackedSequence, "attend", attend)
        run_packed(model, compiler).sum().backward()  # compiles
        outputs.clear()
        loss = run_packed(model, compiler, length=20).sum()
        assert [output.expired() for output in outputs] == [True] * 3
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss.backward()
    products = [event for event in profile.events() if event.name == "aten::mm"]
    assert len(products) == 3 * (6 + 2 * 7)  # six of the seven are computed again, and each has two gradients
    assert (len(outputs), compiler.num_graphs) == (6, 2)


@long
def test_offloading_takes_each_layers_input_off_the_device():
    """A copy stands in for the host's memory."""
    model, inputs, gradients = tiny_model(num_hidden_layers=3).train(), [], []

    def offloading(*arguments, **keywords):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            return torch.utils.checkpoint.checkpoint(*arguments, **keywords)

    compiler = LayerCompiler(model)
    for layer in model.model.layers[1:]:
        layer.register_forward_pre_hook(lambda _, given: inputs.append(StorageWeakRef(given[0].untyped_storage())))
    for function in (torch.utils.checkpoint.checkpoint, offloading):
        inputs.clear()
        model._set_gradient_checkpointing(True, function)
        loss = run_packed(model, compiler).sin().sum()
        assert [reference.expired() for reference in inputs] == [function is offloading] * 2
        gradients.append(torch.autograd.grad(loss, model.model.embed_tokens.weight)[0])
    assert torch.equal(*gradients)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("architecture", ["llama", pytest.param("qwen3_next", marks=long)])
def test_decoding_steps_with_a_cache_match_the_plain_layers(architecture):
    hybrid = MOE | {"layer_types": ["linear_attention", "full_attention"] * 2, "mlp_only_layers": [0, 1, 2, 3]}
    model = tiny_model(architecture, num_hidden_layers=4, **hybrid if architecture != "llama" else {}).eval()
    compiler = LayerCompiler(model)
    for rows in (3, 5):
        ids = torch.randint(2, 50, (rows, 6))
        with torch.no_grad():
            expected, cache = model(ids).logits, model(ids[:, :4], use_cache=True).past_key_values
            with compiler.use():
                steps = [model(ids[:, i : i + 1].clone(), past_key_values=cache).logits for i in (4, 5)]
        torch.testing.assert_close(torch.cat(steps, dim=1), expected[:, 4:], atol=1e-4, rtol=1e-4)
    assert compiler.problem is None
    assert compiler.num_graphs <= (2 if architecture == "llama" else 4)


# Falling back


def scaling_results(change):
    """A compiler that runs the graph as it is, and gets its results wrong."""

    def compile_graph(graph, inputs):
        return lambda *arguments: [change(result) for result in graph(*arguments)]

    return compile_graph


def no_compiler(graph, inputs):
    raise OSError("no C compiler")


@pytest.mark.filterwarnings("ignore:The model's layers run uncompiled")
@pytest.mark.parametrize(
    ("compile_graph", "reason"),
    [
        (no_compiler, "compiling failed (OSError: no C compiler)"),
        (scaling_results(lambda x: 2 * x - x.detach() if torch.is_tensor(x) else x), "its gradient differed"),
        pytest.param(
            scaling_results(lambda x: x if torch.is_grad_enabled() or not torch.is_tensor(x) else 2 * x),
            "its log-probs differed",
            marks=long,
        ),
    ],
    ids=["an error", "a wrong gradient", "wrong without gradients"],
)
def test_a_faulty_compiler_gives_way_to_the_plain_layers(compile_graph, reason, monkeypatch, capsys):
    monkeypatch.setattr(compiling, "_compile_graph", compile_graph)
    trainer = build(activation_checkpointing=False, max_steps=1)
    update = weight_update(trainer)
    assert f"layers are not compiled: in the self-test on this model {reason}" in capsys.readouterr().out
    assert "shared_prompt" in trainer.fast_paths
    assert relative_error(update, trls_update(activation_checkpointing=False, max_steps=1)) < 1e-4


@long
@pytest.mark.parametrize("good_graphs", [0, 1])
def test_a_failure_in_the_middle_of_a_training_pass_leaves_the_update_right(good_graphs, monkeypatch):
    monkeypatch.setattr(session, "validate_compiled_layers", lambda *_: None)
    compiled = []

    def fails_later(graph, inputs):
        compiled.append(graph)
        return (no_compiler if len(compiled) > good_graphs else compiled_runs.without_kernels)(graph, inputs)

    monkeypatch.setattr(compiling, "_compile_graph", fails_later)
    settings = {"peft_config": lora()}
    with pytest.warns(RuntimeWarning, match="run uncompiled, since compiling failed: OSError: no C compiler"):
        update = weight_update(build(**settings))
    assert relative_error(update, trls_update(**settings)) < 1e-4


@long
def test_dora_cannot_be_traced_and_gets_trls_update_from_the_plain_layers():
    with pytest.warns(RuntimeWarning, match="run uncompiled"):
        update = weight_update(build(peft_config=lora(use_dora=True)))
    assert relative_error(update, trls_update(peft_config=lora(use_dora=True))) < 1e-4


def test_torchs_own_switch_turns_compiling_off(monkeypatch, capsys):
    monkeypatch.setattr(LayerCompiler, "use", None)
    with torch._dynamo.config.patch(disable=True):  # as TORCH_COMPILE_DISABLE=1 does
        build(max_steps=1).train()
    assert "the update's layers are not compiled: TORCH_COMPILE_DISABLE" in capsys.readouterr().out


# With Inductor


@long
@pytest.mark.parametrize("use_cpu", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_inductor_resumes_exactly_with_dropout(use_cpu, with_inductor, tmp_path):
    settings = {"peft_config": lora(lora_dropout=0.1), "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    whole = build(output_dir=tmp_path / "whole", use_cpu=use_cpu, **settings)
    whole.train()
    resumed = build(output_dir=tmp_path / "resumed", use_cpu=use_cpu, **settings)
    resumed.train(resume_from_checkpoint=tmp_path / "whole" / "checkpoint-2")
    assert count_graphs(resumed) == 6
    # On a GPU, attention adds up its gradients in no fixed order.
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0 if use_cpu else 1e-5)


@pytest.mark.parametrize(("adapter", "bf16"), [(True, True), (False, False)], ids=["lora in bf16", "all in fp32"])
@pytest.mark.parametrize(
    "use_cpu", [pytest.param(True, marks=long), pytest.param(False, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)
def test_inductor_gives_trls_update(use_cpu, adapter, bf16, with_inductor):
    def settings(bf16):
        return {
            "model": tiny_model("qwen3"),
            "peft_config": lora() if adapter else None,
            "use_cpu": use_cpu,
            "bf16": bf16,
        }

    trainer = build(**settings(bf16))
    update, exact = weight_update(trainer), trls_update(**settings(False))
    assert count_graphs(trainer) == 4
    assert relative_error(update, exact) < (2 * relative_error(trls_update(**settings(True)), exact) if bf16 else 1e-4)
