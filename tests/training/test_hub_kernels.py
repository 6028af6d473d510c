"""Runs with the kernels that transformers takes from the Hub, and without. It has none for a CPU, so these are ours."""

import logging

import pytest
import torch
import transformers

from trl_ext.cli import main
from trl_ext.testing import make_trainer, relative_error, tiny_model, weight_update

kernels = pytest.importorskip("kernels")
pytestmark = [
    pytest.mark.self_test,
    pytest.mark.skipif(
        not hasattr(transformers.PreTrainedModel, "reset_kernels"),
        reason="this transformers uses no kernels by default",
    ),
]


class Silu(torch.nn.Module):
    can_torch_compile = True

    def forward(self, input):
        return torch.nn.functional.silu(input)


class Repository:
    def __init__(self, load):
        self.load = load


@pytest.fixture
def serve(monkeypatch):
    """Has transformers' default kernels include an activation for the CPU."""
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")

    def serve_with(for_training, for_inference):
        modes = {kernels.Mode.TRAINING: Repository(for_training), kernels.Mode.INFERENCE: Repository(for_inference)}
        kernels.register_kernel_mapping({"SiLU": {"cpu": modes}})

    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield serve_with


def offline():
    raise ValueError("Version 2 is not in the local cache. Download it first.")


def test_without_a_network_the_policy_the_reference_and_a_teacher_load_and_one_line_says_so(serve, recipe, caplog):
    path = recipe("use_cpu: true\nbeta: 0.1\nplugins: [on-policy-distillation: {teacher: project/model}]")
    serve(offline, offline)
    with caplog.at_level(logging.WARNING, "trl_ext"):
        assert main(["train", path]) == 0
    said = [message for message in caplog.messages if "kernels" in message]
    assert said == [
        "The Hub's kernels could not be loaded, so torch's own layers are used. Version 2 is not in the local cache"
    ]


def loaded(folder):
    tiny_model().save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def update_of(model):
    trainer = make_trainer(
        ["a", "b"], model=model, reward_funcs=lambda completion_ids, **_: [i[0] % 2 for i in completion_ids]
    )
    return weight_update(trainer), trainer.fast_paths.disabled


def test_a_model_that_first_wants_its_kernels_in_training_runs_without_them(serve, tmp_path):
    """So does one that was loaded on the CPU, and has since moved to a GPU."""
    serve(offline, lambda: Silu)
    assert relative_error(update_of(loaded(tmp_path))[0], update_of(tiny_model())[0]) < 1e-6


def test_the_self_test_runs_on_the_kernels_that_training_uses(serve, tmp_path):
    calls = []

    class ForTraining(Silu):
        def forward(self, input):
            calls.append(input.requires_grad)
            return torch.nn.functional.silu(input)

    class ForInference(Silu):
        def forward(self, input):
            assert not input.requires_grad, "this kernel has no backward pass"
            return torch.nn.functional.silu(input)

    serve(lambda: ForTraining, lambda: ForInference)
    update, paths_off = update_of(loaded(tmp_path))
    assert (paths_off, any(calls)) == ({}, True)
    assert relative_error(update, update_of(tiny_model())[0]) < 1e-6
