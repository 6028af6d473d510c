"""TRL's colocate mode on a fake engine that keeps vLLM's rules, and what `check` says about its context."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.helpers.episode_cases import double
from tests.helpers.inline_plugins import Ladder
from tests.helpers.vllm_engine import SCRIPT, Engine, Params, faked
from trl_ext import Plugin, Request
from trl_ext.backend.records import SamplingOptions
from trl_ext.backend.vllm import ColocatedVllm
from trl_ext.cli import main
from trl_ext.testing import Recorder, call, make_trainer, relative_error, weight_update
from trl_ext.testing.training import run_on_two_ranks

COLOCATED = {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_correction": False}
IN_A_RECIPE = "use_vllm: true\nvllm_mode: colocate\nvllm_importance_sampling_correction: false\n"


@pytest.fixture
def engines():
    with faked() as started:
        yield started


class Asks(Plugin):
    """Adds to the first group what the policy writes for these prompts, as an answer to the group's own."""

    prompts: tuple[str, ...]

    def edit_groups(self, groups, run):
        rows = run.generate([Request(prompt, max_tokens=2 + i) for i, prompt in enumerate(self.prompts)])
        first = groups[0]
        return [first.with_rollouts([*first.rollouts, *(row.under(first.drawn[0]) for row in rows)]), *groups[1:]]


def update(plugins, **settings):
    return weight_update(make_trainer(list(SCRIPT), plugins=plugins, **COLOCATED | settings))


def test_each_request_has_its_own_budget(engines):
    update([Asks(prompts=("c", "d", "e"))])
    assert engines[0].asked[8:] == [("c", 2), ("d", 3), ("e", 4)]


def test_each_request_has_its_own_temperature(engines):
    update([Ladder()], temperature=0.7)
    assert engines[0].temperatures == [0.7, 0, 0.5, 2] * 2


def test_an_engine_that_two_ranks_share_gets_the_budgets_of_both():
    engine = Engine(None, 4)
    generation = SimpleNamespace(llm=engine, tensor_parallel_size=2, return_sampling_mask=False)
    colocated = ColocatedVllm(generation, SimpleNamespace(index=3, count=4))
    with colocated.use_sampling_options([SamplingOptions(budget) for budget in [1, 2, 3, 4, 5, 6, 7, None]]):
        engine.generate([{"prompt_token_ids": [5]}] * 4, sampling_params=Params(max_tokens=9), use_tqdm=False)
    assert [budget for _, budget in engine.asked] == [5, 6, 7, 9]


def test_a_request_that_cannot_fit_is_counted_and_neither_scored_nor_trained_on(engines, logged, caplog):
    scored = []

    def reward(completions, **_):
        scored.extend(completions)
        return [float(text.startswith("y")) for text in completions]

    settings = {"vllm_max_model_length": 20, "reward_funcs": reward, "beta": 0.1, "max_steps": 2}
    trainer = make_trainer(list(SCRIPT), plugins=[Asks(prompts=("c" * 19, "d" * 20))], **COLOCATED, **settings)
    assert relative_error(weight_update(trainer), update([Asks(prompts=("c" * 19,))], **settings)) < 1e-5
    assert "" not in scored
    assert logged(trainer, "asks/requests_skipped") == [1, 1]
    assert logged(trainer, "asks/generated_tokens") == [1, 1]
    assert sum("requests_skipped" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    "plugin",
    [
        *("critique", "golf", "rise", "clpo", "expo", "policy-rollout", "rltf"),
        {"critique": {"critic": "policy"}},
        {"reflect-retry": {"train_attempts": True}},
    ],
    ids=str,
)
def test_a_plugin_whose_every_request_is_skipped_leaves_plain_grpo(engines, with_columns, logged, plugin):
    data = with_columns(SCRIPT, solution=["y" * 40] * 2)
    trainer = make_trainer(data, plugins=[plugin], vllm_max_model_length=40, max_completion_length=38, **COLOCATED)
    assert relative_error(weight_update(trainer), update([Recorder()])) < 1e-5
    (name,) = trainer.plugins
    assert logged(trainer, f"{name}/requests_skipped")[0] > 0


@pytest.mark.parametrize(("plugins", "loss_type"), [([], "grpo"), ([], "dr_grpo"), (["rise"], "grpo")], ids=str)
def test_skipped_requests_count_in_no_denominator(engines, plugins, loss_type):
    settings = {"vllm_max_model_length": 30, "loss_type": loss_type}
    skipping = update(plugins or [Asks(prompts=("x" * 99,) * 4)], **settings)
    assert relative_error(skipping, update([Recorder()], **settings)) < 1e-5


def test_without_vllm_train_names_the_extra(recipe, capsys):
    with mock.patch("trl_ext.jobs.model.find_spec", return_value=None):
        assert main(["train", recipe(IN_A_RECIPE)]) != 0
    assert "pip install 'trl-ext[vllm]'" in capsys.readouterr().err


def test_a_skipped_request_does_not_take_the_place_of_a_sampled_row(engines, logged):
    plugin = {"edge-correction": {"reflect": 1, "inject": 0, "replace": 0, "interjection": "Wait, " * 5}}
    trainer = make_trainer(
        list(SCRIPT), plugins=[plugin], vllm_max_model_length=32, max_completion_length=31, **COLOCATED
    )
    assert relative_error(weight_update(trainer), update([Recorder()])) < 1e-5
    assert logged(trainer, "edge-correction/requests_skipped") == [5]


def test_a_shaped_request_that_cannot_fit_is_no_wrong_answer(engines, logged):
    class Hints(Plugin):
        def shape_requests(self, requests, group, run):
            return [*requests[:3], Request("h" * 20)]

    recorder = Recorder()
    trainer = make_trainer(["a"], plugins=[Hints(), recorder], vllm_max_model_length=20, **COLOCATED)
    trainer.train()
    rows = recorder.drawn[0][0].rollouts
    assert [row.text for row in recorder.trained[0][0].rollouts] == SCRIPT["a"][:3]
    assert [(row.reward, any(row.mask)) for row in rows] == [(1, True), (0, True), (0, True), (None, False)]
    assert logged(trainer, "reward") == [pytest.approx(1 / 3)]
    assert logged(trainer, "completions/skipped_ratio") == [0.25]


def test_a_sleeping_engine_is_woken_and_given_the_weights_once_for_each_batch(engines):
    plugins = [Asks(prompts=("c",)), "critique"]
    asleep = update(plugins, vllm_enable_sleep_mode=True, max_steps=2)
    batch = ["wake weights", "push", "wake kv_cache", *["generate"] * 3, "sleep"]
    assert engines[0].events == ["sleep", *batch, *batch]
    assert torch.equal(asleep, update(plugins, max_steps=2))


def test_a_request_between_batches_leaves_the_engine_asleep(engines):
    class AsksLate(Plugin):
        def start_update(self, run):
            run.generate([Request("c")])

    update([AsksLate()], vllm_enable_sleep_mode=True)
    one_call = ["wake weights", "push", "wake kv_cache", "generate", "sleep"]
    assert engines[0].events == ["sleep", *one_call, *one_call]


def test_a_sleeping_engine_stays_awake_through_every_turn_and_gives_the_update_of_local_generation(engines):
    settings = {"plugins": ["gigpo"], "tools": [double]}
    asleep = update(vllm_enable_sleep_mode=True, **settings)
    assert engines[0].events == ["sleep", "wake weights", "push", "wake kv_cache", "generate", "generate", "sleep"]
    local = make_trainer(list(SCRIPT), lambda _, n, __: [call("double", n=n), "no" if n else "yes"], **settings)
    assert relative_error(asleep, weight_update(local)) < 1e-4


def test_two_ranks_make_the_same_calls_when_one_skips_a_request(request):
    if not request.config.getoption("--all"):
        pytest.skip("needs --all")

    def train(**settings):
        with faked() as started:
            plugins = [Asks(prompts=("c", "d" * 20))]
            result = update(plugins, vllm_max_model_length=20, vllm_enable_sleep_mode=True, **settings)
        return result, started[0].events

    (first, first_events), (_, second_events) = run_on_two_ranks(lambda: train(per_device_train_batch_size=4))
    assert first_events == second_events
    assert relative_error(first, train()[0]) < 1e-4


@pytest.mark.parametrize(
    "command", [["eval", "--eval_dataset_name", "project/data.jsonl"], ["collect", "--output", "a.jsonl"]]
)
def test_eval_and_collect_size_the_engine_for_their_batch_and_keep_it_awake(engines, recipe, command):
    path = recipe(f"{IN_A_RECIPE}vllm_enable_sleep_mode: true\neval_batch_size: 24")
    assert main([command[0], "project/model", "--recipe", path, *command[1:]]) == 0
    assert engines[0].max_num_seqs == 24
    assert "sleep" not in engines[0].events


def test_check_gives_the_context_that_a_run_then_needs(engines, recipe, capsys, caplog):
    """The fake engine's "yup" is cut at 3 tokens, so all its completions are of full length."""
    rows = [{"question": question, "answer": "4"} for question in ("2+2=", "the longest question", "1+3=", "4+0=")]
    Path("project/data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("project/rewards.py").write_text("def first_token(completions, **_): return [0.0] * len(completions)")
    path = recipe(f"{IN_A_RECIPE}max_completion_length: 3\nmax_steps: 2\nplugins: [critique, rloo]")
    assert main(["check", path]) == 0
    (needed,) = map(int, re.findall(r"Context for \w+: about (\d+) tokens", capsys.readouterr().out))
    assert "may need" not in caplog.text

    assert main(["train", path]) == 0
    longer_verdict = len("correct") - len("wrong")  # no attempt of this run is correct
    assert needed == max(len(text) + budget for text, budget in engines[0].asked) + longer_verdict
    assert main(["check", path, "--vllm_max_model_length", "23", "--output_dir", "other"]) == 0
    warning = f"critique may need about {needed} tokens, which is more than vLLM's maximum length of 23 tokens"
    assert warning in caplog.text


def test_check_measures_every_bundled_plugin_that_generates_and_calls_no_critic(engines, recipe, capsys):
    rows = [{"question": f"{i}+1=", "answer": "4", "solution": "s" * (1 + 300 * (i == 2))} for i in range(4)]
    Path("project/data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("project/critic.py").write_text("def review(**_): open('called', 'w').close()")
    least = {"critique: {critic: project/critic.py:review}": 512, "policy-rollout": 300, "golf": 300}
    least |= dict.fromkeys(["rltf", "rise", "reflect-retry", "clpo", "expo", "edge-correction"], 100)
    for plugin, tokens in least.items():
        assert main(["check", recipe(f"{IN_A_RECIPE}max_completion_length: 100\nplugins: [{plugin}]")]) == 0
        (needed,) = re.findall(r"Context for [\w-]+: about ([\d,]+) tokens", capsys.readouterr().out)
        assert int(needed.replace(",", "")) > tokens, plugin
    assert not Path("called").exists()
