"""The estimate of memory in `trl-ext check`, against the bytes of a tiny model's real tensors."""

import json
import re
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trl_ext.backend import trl_api
from trl_ext.cli import main
from trl_ext.jobs import job, memory_estimate
from trl_ext.jobs.memory_estimate import Sharding
from trl_ext.jobs.model import ModelSize
from trl_ext.recipe import launch, loader
from trl_ext.testing import tiny_model
from trl_ext.trainer import get_session

CAPACITY = 80 * memory_estimate.GIB


def estimated(path, config=None, row=8):
    """The job, and the parts of its estimate by name."""
    values, launcher = launch.split_launcher(loader.read_recipe(path))
    ready = job.prepare_job(values, offline=True, processes=launcher and launcher.processes)
    config = config or transformers.AutoConfig.from_pretrained("project/model")
    policy = ModelSize.from_config(config, trl_api.get_peft_config(ready.model_args))
    others = {name: ModelSize.from_config(config) for name in memory_estimate.auxiliary_model_sources(ready)}
    sharding = Sharding.from_settings(ready.values, launcher.settings if launcher else {}, ready.args.world_size)
    return ready, {
        part.name: part
        for part in memory_estimate.MemoryEstimate(ready, sharding, policy, others, row, CAPACITY).parts()
    }


def test_a_launchers_mixed_precision_counts_though_bf16_is_off(recipe, capsys, monkeypatch):
    monkeypatch.setattr(memory_estimate, "_gpu_capacity", lambda _: (CAPACITY, "It has"))
    for precision in ("no", "bf16"):
        Path("launch.yaml").write_text(f"distributed_type: 'NO'\nnum_processes: 1\nmixed_precision: '{precision}'\n")
        assert main(["check", recipe("bf16: false"), "--config_file", "launch.yaml"]) == 0
        assert ("working copies" in capsys.readouterr().out) == (precision == "bf16")


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


class PeakBytes(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors that operations made."""

    def __init__(self, known):
        super().__init__()
        self.alive, self.peak = {tensor.untyped_storage().data_ptr(): 0 for tensor in known}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if storage.data_ptr() not in self.alive:
                self.alive[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, storage.data_ptr())
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize(
    "text",
    [
        "beta: 0.1\nplugins: [sdpo]",
        "beta: 0.1\nuse_peft: true\nplugins: [on-policy-distillation: {teacher: model}]",
        pytest.param("dtype: bfloat16\noptim: sgd\nplugins: [humanline]", marks=pytest.mark.long),
    ],
)
def test_what_stays_in_memory_is_what_a_real_run_holds(recipe, text):
    path = recipe(f"{text}\nbf16: false\nmax_steps: 1")
    _, parts = estimated(path)
    trainer, gradients = job.prepare_job(loader.read_recipe(path)).build_trainer(), []

    class Gradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(nbytes(weight.grad for weight in model.parameters() if weight.grad is not None))

    trainer.add_callback(Gradients())
    trainer.train()
    others = get_session(trainer).services.auxiliary_models
    states = [tensor for state in trainer.optimizer.state.values() for tensor in state.values() if tensor.dim()]
    real = {"weights": nbytes(trainer.model.parameters()), "gradients": gradients[0], "optimiser": nbytes(states)}
    real["reference model"] = nbytes(trainer.ref_model.parameters()) if trainer.ref_model else 0
    real["others"] = sum(nbytes(copy.values()) for copy in others.copies._weights.values())
    real["others"] += sum(nbytes(model.parameters()) for model in others._frozen.values())
    counted = {name: parts[name].updating if name in parts else 0 for name in real}
    assert counted | {"others": sum(part.updating for name, part in parts.items() if ": " in name)} == real
    assert real["others"]


@pytest.mark.long
def test_quantised_weights_are_those_of_bitsandbytes(recipe):
    path = recipe("use_peft: true\nload_in_4bit: true\nbf16: false")
    weights = list(job.prepare_job(loader.read_recipe(path)).build_trainer().model.parameters())
    scales = [weight.quant_state.absmax for weight in weights if getattr(weight, "quant_state", None)]
    assert estimated(path)[1]["weights"].updating == nbytes(weights) + nbytes(scales)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("qwen3", "bfloat16"), *(pytest.param("llama", name, marks=pytest.mark.long) for name in ("float32", "bfloat16"))],
)
def test_activations_are_a_little_above_the_peak_of_a_real_pass(recipe, architecture, dtype, checkpoints):
    shape = {"num_hidden_layers": 6, "hidden_size": 128, "head_dim": 32, "intermediate_size": 384}
    model = tiny_model(architecture, **shape).to(getattr(torch, dtype)).train()
    model.config.architectures = [type(model).__name__]
    if checkpoints:
        model.gradient_checkpointing_enable()
    path = recipe(f"dtype: {dtype}\nbf16: false\nactivation_checkpointing: {checkpoints}")
    _, parts = estimated(path, model.config, row=32)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    with PeakBytes([*model.parameters(), *(weight.grad for weight in model.parameters())]) as watch:
        model.model(torch.ones(8, 32, dtype=torch.long), use_cache=False).last_hidden_state.sum().backward()
    assert 1 <= parts["activations"].updating / watch.peak < 1.3


def test_keys_and_values_are_those_of_a_real_cache(recipe):
    cache = tiny_model()(torch.ones(8, 5, dtype=torch.long), use_cache=True).past_key_values
    real = nbytes(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
    assert estimated(recipe(), row=5)[1]["keys and values"].generating == real


SYNCED = "accelerator_config: {gradient_accumulation_kwargs: {sync_each_batch: true}}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("accelerate_config: ddp", (2, 4, 4, 2)),
        ("accelerate_config: zero1", (2, 2, 12 / 4, 2)),
        ("accelerate_config: deepspeed", (2, 2 / 4, 12 / 4, 2)),
        ("accelerate_config: deepspeed\noffload_optimizer_device: cpu", (2, 2 / 4, 0, 2)),
        ("accelerate_config: zero3", (2 / 4, 2 / 4, 12 / 4, 2 / 4)),
        ("deepspeed: zero.json", (2 / 4, 2 / 4, 12 / 4, 2 / 4)),
        (f"accelerate_config: fsdp\n{SYNCED}", (4 / 4, 4 / 4, 8 / 4, 2 / 4)),
        ("accelerate_config: fsdp", (4 / 4, 4 / 4 + 2, 8 / 4, 2 / 4)),
        (f"fsdp: true\nfsdp_config: {{reshard_after_forward: false}}\n{SYNCED}", (4, 4 / 4, 8 / 4, 2)),
    ],
)
def test_the_bytes_of_a_parameter_on_each_of_four_gpus(recipe, tmp_path, text, expected):
    """Of the weights, the gradients, Adam and the reference model, in mixed precision."""
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    _, parts = estimated(
        recipe(f"{text}\nnum_processes: 4\ndtype: bfloat16\nbeta: 0.1\ngradient_accumulation_steps: 2")
    )
    names, count = ("weights", "gradients", "optimiser", "reference model"), tiny_model().num_parameters()
    assert tuple(parts[name].updating / count if name in parts else 0 for name in names) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("vllm_enable_sleep_mode: true", (0.3, 0)), ("", (0.3, 0.3)), ("vllm_mode: server", None)],
)
def test_vllm_takes_its_share_while_it_is_awake(recipe, text, expected):
    _, parts = estimated(recipe(f"use_vllm: true\n{text}"))
    assert "keys and values" not in parts
    assert (parts["vLLM"][1:] if "vLLM" in parts else None) == (expected and tuple(CAPACITY * x for x in expected))


@pytest.fixture
def large(recipe, tmp_path):
    """The recipe's model gets a configuration of 0.4 billion parameters, whose weights `check` never reads."""
    file = tmp_path / "project" / "model" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"intermediate_size": 2**21}))
    return recipe


def test_check_shows_the_parts_and_warns_of_a_gpu_that_is_too_small(large, capsys, caplog):
    path = large("plugins: [sgpo]\nbf16: false")
    assert main(["check", path, "--gpu_memory", "80"]) == 0
    printed = capsys.readouterr()
    assert "on one GPU, with passes of 8 × 8 tokens" in printed.out
    assert "is an estimate" in printed.out
    rows = {name: figures for name, *figures in re.findall(r"(?m)^ +(\S.*?) +([\d.]+) +([\d.]+) *$", printed.out)}
    assert (rows["weights"], rows["optimiser"], rows["sgpo: judge"]) == (["1.5"] * 2, ["3.0"] * 2, ["1.5"] * 2)
    total = float(rows.pop("total")[1])
    assert total == pytest.approx(sum(float(updating) for _, updating in rows.values()), abs=0.2)
    assert "may need" not in caplog.text

    assert main(["check", path, "--gpu_memory", str(total - 1)]) == 0
    assert f"may need about {total} GiB on a GPU while updating" in caplog.text


def test_the_gpu_of_the_machine_counts_before_that_of_the_recipe(large, caplog, monkeypatch):
    path = large("gpu_memory: 80\nuse_vllm: true")
    monkeypatch.setattr("trl_ext.jobs.model.find_spec", lambda name: True)
    gpu = SimpleNamespace(total_memory=2 * memory_estimate.GIB)
    cuda = SimpleNamespace(is_available=lambda: True, get_device_properties=lambda index: gpu)
    monkeypatch.setattr("trl_ext.jobs.memory_estimate.torch", SimpleNamespace(cuda=cuda))
    assert main(["check", path]) == 0
    assert "This machine's GPU has 2.0." in caplog.text
    assert "vLLM needs about 0.8 GiB for the weights and one full context, and gets 0.6" in caplog.text


@pytest.mark.parametrize("flags", [["--use_cpu"], ["--offline"], ["--gpu_memory", "null"]])
def test_without_a_gpu_or_a_model_there_is_no_estimate(recipe, capsys, flags):
    assert main(["check", recipe("gpu_memory: 80"), *flags]) == 0
    assert ("Memory" in capsys.readouterr().out) == (torch.cuda.is_available() and "null" in flags)
