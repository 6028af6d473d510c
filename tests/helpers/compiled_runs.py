"""Runs with compiled layers, on a CPU too, and stock TRL's runs to compare them with."""

import pytest
import torch
import trl
from peft import LoraConfig

from trl_ext.fast import compiling
from trl_ext.models import compiled_layers
from trl_ext.testing import make_trainer, tiny_model, weight_update
from trl_ext.trainer import get_session

ROLLOUTS = {
    "What is one?": ["yes", "yes", "yes, but no", "no"],
    "What is two, then?": ["n", "y", "no!", "nix"],
    "3": ["yy", "", "negative", "y, sure"],
    "What is on": ["e?yes", "y", "nah", "yes indeed"],
}


def without_kernels(graph, inputs):
    """Does all that Inductor does to the forward and backward graphs, but then runs torch's own operators."""
    return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)


def switch_on(monkeypatch, compile_graph=without_kernels):
    monkeypatch.setattr(compiled_layers, "DEVICE_TYPES", ("cpu", "cuda"))
    if compile_graph:
        monkeypatch.setattr(compiling, "_compile_graph", compile_graph)


def lora(**more):
    return LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | more)


def build(model=None, **settings):
    defaults = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_steps": 2,
        "learning_rate": 0.02,
        "activation_checkpointing": True,
    }
    if "trainer_class" not in settings:
        defaults["fast"] = {"group_sampler": False}
    torch.manual_seed(0)
    return make_trainer(ROLLOUTS, model=model or tiny_model(), **defaults | settings)


def trls_update(model=None, **settings):
    return weight_update(build(model, trainer_class=trl.GRPOTrainer, **settings))


def count_graphs(trainer, model=None):
    """The number of graphs of the policy's layers, or this model's, which must still be compiled."""
    layers = get_session(trainer).forward.compiled_layers
    compiler = layers.compiler_for(trainer.accelerator.unwrap_model(model or trainer.model))
    assert layers.is_on
    assert compiler.problem is None
    return compiler.num_graphs


def on_each_rank():
    with pytest.MonkeyPatch.context() as monkeypatch:
        switch_on(monkeypatch)
        results = []
        for adapter in (lora(), None):
            trainer = build(peft_config=adapter)
            results.append((weight_update(trainer), trls_update(peft_config=adapter), count_graphs(trainer)))
    return results
