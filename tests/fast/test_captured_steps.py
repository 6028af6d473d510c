"""Decoding steps that are captured once and replayed: as traces on a CPU, and as CUDA graphs where there is a GPU."""

from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from benchmarks.work import sampler_counts
from tests.helpers import traced_steps
from tests.helpers.sampler_cases import PROMPTS, assert_all_are_the_models, settings_of, shrunk, tokens_of
from trl_ext.fast import decoding, graphs, sampling_weights
from trl_ext.fast.sampler import Sampler
from trl_ext.testing import make_trainer, tiny_model
from trl_ext.trainer import get_session

pytestmark = pytest.mark.self_test

RAGGED = {"do_sample": True, "max_new_tokens": 70, "eos_token_id": [1, 20, 40]}
FILTERS = {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.01}


def llama_with_lora():
    model = tiny_model()
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False)).eval()


MODELS = {
    "llama": llama_with_lora,
    "gemma3": lambda: shrunk("gemma3"),
    "gpt_oss": lambda: shrunk("gpt_oss", experts_implementation="batched_mm"),  # grouped products need bf16
    "qwen3_5": lambda: shrunk("qwen3_5_text"),
}


@pytest.mark.parametrize(("name", "options"), [("llama", FILTERS), *((name, {}) for name in MODELS)])
def test_one_trace_replayed_for_a_ragged_generation_gives_exactly_the_eager_samples(name, options, monkeypatch):
    model = MODELS[name]()
    settings, prompts = settings_of(model, **RAGGED, **options), [*PROMPTS, *PROMPTS[:4]]
    plain = Sampler(model).sample(prompts, settings, key=5)
    assert max(map(len, tokens_of(plain))) > 48 > 16 > min(map(len, tokens_of(plain)))

    captured = traced_steps.install(monkeypatch, batch_sizes=(8,))
    sampler = Sampler(model)
    replayed = sampler.sample(prompts, settings, key=5)
    assert (len(captured), sampler.graphs.is_on) == (1, True)
    assert tokens_of(replayed) == tokens_of(plain)
    if not options:
        assert_all_are_the_models(replayed, model, prompts)
    # Products of other shapes round differently, so the exact comparison is with eager steps of the same shapes.
    monkeypatch.setattr(graphs.GraphCapturer, "capture", lambda self, step: step)
    assert replayed == Sampler(model).sample(prompts, settings, key=5)


def test_a_capture_lasts_until_something_that_it_assumed_changes(monkeypatch):
    captured, model = traced_steps.install(monkeypatch), MODELS["llama"]()
    sampler, settings = Sampler(model), settings_of(model, do_sample=True, max_new_tokens=5)
    adapter = next(module for module in model.modules() if hasattr(module, "lora_B"))
    weight = adapter.lora_B["default"].weight

    def count_captures(prompts=PROMPTS):
        captured.clear()
        assert_all_are_the_models(sampler.sample(prompts, settings, key=0), model, prompts)
        return len(captured)

    assert count_captures() == 2
    weight.data.mul_(3)
    assert count_captures() == count_captures(PROMPTS[:2]) == 0
    weight.data = weight.data * -1
    assert count_captures() == 1
    adapter.scaling["default"] *= 2
    assert count_captures() == 2
    with model.disable_adapter():
        assert count_captures(PROMPTS[:2]) == 1
    assert count_captures() == 1
    assert count_captures([(3,) * 40]) == 1  # needs a wider page table


@pytest.mark.parametrize("moving", ["states", "casts"])
def test_tensors_that_move_cost_one_capture_for_each_size_that_a_call_needs(moving, monkeypatch):
    monkeypatch.setattr(sampling_weights, "_LEAST_CAST_WEIGHTS", 0)
    captured, warmed_up = traced_steps.install(monkeypatch), []
    monkeypatch.setattr(graphs.GraphCapturer, "warm_up", lambda _, step: warmed_up.append(step()))
    model = MODELS["qwen3_5" if moving == "states" else "llama"]()
    sampler, settings = Sampler(model), settings_of(model, do_sample=True, max_new_tokens=5)
    with torch.autocast("cpu", enabled=moving == "casts"):
        samples = [sampler.sample(PROMPTS, settings, key=0) for _ in range(2)]  # the traces keep the old tensors' place
    assert ([step.size for step in captured], len(warmed_up)) == ([8, 2, 8], 2)
    assert samples[0] == samples[1]


def test_a_capture_without_enough_memory_is_tried_again_in_the_next_call(monkeypatch):
    captured, model = traced_steps.install(monkeypatch), tiny_model().eval()
    sampler, settings = Sampler(model), settings_of(model, do_sample=True)
    out_of_memory = mock.patch.object(graphs.GraphCapturer, "capture", side_effect=torch.OutOfMemoryError)
    with out_of_memory, pytest.warns(RuntimeWarning, match="no memory for a CUDA graph"):
        samples = sampler.sample(PROMPTS, settings, key=0)
    assert tokens_of(sampler.sample(PROMPTS, settings, key=0)) == tokens_of(samples)
    assert len(captured) == 2


def test_each_choice_of_tokens_has_its_own_graph(monkeypatch):
    model, choices = tiny_model().eval(), [{}, {"eos_token_id": [4, 5]}, {"top_k": 3}, {"temperature": 0.4}]
    calls = [(settings_of(model, do_sample=True, **choice), {}) for choice in choices]
    calls += [(settings_of(model, do_sample=False), {}), (calls[0][0], {"temperatures": [0, 1, 2, 0.5, 1, 1, 3]})]
    expected = [tokens_of(Sampler(model).sample(PROMPTS, settings, key=2, **more)) for settings, more in calls]
    captured, sampler = traced_steps.install(monkeypatch, batch_sizes=(8,)), Sampler(model)
    assert [tokens_of(sampler.sample(PROMPTS, settings, key=2, **more)) for settings, more in calls * 2] == expected * 2
    assert len(captured) == 5  # greedy decoding is a temperature of 0 for each row


def test_a_step_that_cannot_be_captured_runs_eagerly_and_says_so(monkeypatch):
    traced_steps.install(monkeypatch)
    model = tiny_model().eval()
    model.model.norm.register_forward_hook(lambda _, __, output: output if output.isfinite().all() else None)
    sampler = Sampler(model)
    with pytest.warns(RuntimeWarning, match="cannot run its steps as CUDA graphs.* It runs them eagerly"):
        samples = sampler.sample(PROMPTS, settings_of(model, do_sample=True), key=0)
    assert_all_are_the_models(samples, model, PROMPTS)


def test_a_capture_that_fails_with_compiled_layers_is_tried_without_them(monkeypatch):
    captured = traced_steps.install(monkeypatch, batch_sizes=(8,))
    model = tiny_model().eval()
    sampler = Sampler(model)
    sampler.graphs._compiler.problem = None
    monkeypatch.setattr(sampler.graphs._compiler, "use", lambda: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError.* It runs them as CUDA graphs, without compiled layers"):
        samples = sampler.sample(PROMPTS, settings_of(model, do_sample=True), key=0)
    assert len(captured) == 1
    assert_all_are_the_models(samples, model, PROMPTS)


@pytest.mark.parametrize("wrong_size", [None, 2, 8])
def test_a_captured_step_that_fails_the_self_test_gives_way_to_the_eager_one(wrong_size, monkeypatch, capsys, recwarn):
    traced_steps.install(monkeypatch)
    capture = graphs.GraphCapturer.capture

    def capture_wrongly(self, step):
        with monkeypatch.context() as patch:
            if step.size == wrong_size:
                attend = decoding.DecodingAttention.attend
                patch.setattr(decoding.DecodingAttention, "attend", lambda *args: 1.1 * attend(*args))
            return capture(self, step)

    monkeypatch.setattr(graphs.GraphCapturer, "capture", capture_wrongly)
    trainer = make_trainer(["a", "b"])
    trainer.train()
    assert "group_sampler" in trainer.fast_paths
    assert get_session(trainer).forward.sampler.graphs.is_on == (wrong_size is None)
    assert any("its log-probs differed" in str(warning.message) for warning in recwarn) == (wrong_size is not None)
    assert f"runs its steps {'eagerly' if wrong_size else 'as CUDA graphs'}" in capsys.readouterr().out


def test_the_host_makes_at_most_three_calls_for_each_token():
    assert 1 < sampler_counts.host_calls_per_token() <= 3


@pytest.mark.slow
def test_the_host_waits_at_most_once_in_32_tokens():
    assert 0 < sampler_counts.waits_per_token() <= 1 / 32


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_cuda_graphs_give_the_cpus_samples_and_outlive_the_cache(name):
    model = MODELS[name]()
    settings, prompts = settings_of(model, **RAGGED), PROMPTS * 3
    expected = tokens_of(Sampler(model).sample(prompts, settings, key=5))
    sampler, obstacles = Sampler(model.cuda()), []
    for _ in range(2):
        samples = sampler.sample(prompts, settings, key=5)
        assert sampler.describe().endswith("as CUDA graphs, with compiled layers")
        assert_all_are_the_models(samples, model, prompts)
        assert sum(map(tuple.__eq__, tokens_of(samples), expected)) >= len(prompts) - 1  # a draw can be a near tie
        # These take the freed cache's place.
        obstacles += [torch.full((2**power,), torch.nan, device="cuda") for power in range(8, 20) for _ in range(4)]
