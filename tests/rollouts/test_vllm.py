"""TRL's real vLLM client, against a stand-in server on loopback that samples from a copy of the tiny model."""

import math

import peft
import pytest
import torch

from tests.helpers.episode_cases import double
from tests.helpers.inline_plugins import Ladder
from tests.helpers.vllm_server import SCRIPT, script, vllm_server  # noqa: F401 (the fixture `server`)
from trl_ext import Plugin, Request, UsageError
from trl_ext.testing import (
    PlainPolicy,
    Recorder,
    call,
    make_trainer,
    relative_error,
    standardise,
    weight_update,
)


def test_what_was_sampled_at_another_temperature_gets_no_correction(server):
    """As under local generation. What the server reports of those rows is far from the policy's log-probs."""

    def by_temperature(prompt, *_):
        return "yes" if server.temperatures[-1] in (0, 2) else "no"

    server.script = by_temperature
    settings = {"plugins": [Ladder()], "temperature": 0.7}
    remote = weight_update(make_trainer(list(SCRIPT), **settings, **server.settings))
    assert sorted(server.temperatures) == [0, 0, 0.5, 0.5, 0.7, 0.7, 2, 2]
    local = weight_update(make_trainer(dict.fromkeys(SCRIPT, ("no", "yes", "no", "yes")), **settings))
    assert relative_error(remote, local) < 1e-4


@pytest.mark.parametrize("plugin", ["rlep", "critique", "golf", {"replay": {"min_cache_to_replay": 4}}], ids=str)
def test_a_faithful_server_gives_the_update_of_local_generation(server, with_columns, plugin):
    """So the correction is 1 on sampled rows at temperature 0.6, and on a 50-token row that the server never saw."""
    data = with_columns(SCRIPT, solution=["y" * 49] * 2)
    settings = {
        "plugins": [plugin],
        "temperature": 0.6,
        "max_completion_length": 50,
        "max_steps": 2,
        "learning_rate": 0.01,
    }
    remote = weight_update(make_trainer(data, **settings, **server.settings))
    assert relative_error(remote, weight_update(make_trainer(data, script, **settings))) < 1e-4


def test_a_drifting_server_is_corrected_as_trl_corrects_it(server):
    faithful = weight_update(make_trainer(list(SCRIPT), plugins=[Recorder()], **server.settings))
    server.drift = -0.05
    ours = weight_update(make_trainer(list(SCRIPT), plugins=[Recorder()], **server.settings))
    assert relative_error(ours, weight_update(make_trainer(list(SCRIPT), fast=False, **server.settings))) < 1e-4
    assert relative_error(ours, faithful) > 0.05


def test_a_loss_that_reads_the_samplers_log_probs_is_corrected_once(server):
    server.drift = -0.05
    update = weight_update(make_trainer(SCRIPT, plugins=["dppo"], **server.settings))
    assert relative_error(update, math.exp(0.05) * weight_update(make_trainer(SCRIPT))) < 1e-4


CLIP_COV = {"clip-cov": {"scope": "batch", "ratio": 1, "lower": 0.1, "upper": 100}}
NO_CORRECTION = {"vllm_importance_sampling_correction": False}


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("raw_logprobs", {"plugins": ["dppo"], "temperature": 0.6} | NO_CORRECTION),
        ("raw_logprobs", {"plugins": [CLIP_COV], "temperature": 0.2} | NO_CORRECTION),
        ("raw_logprobs", {"plugins": ["rloo"], "temperature": 0.6}),
        ("raw_logprobs", {"fast": False, "temperature": 0.6}),
        ("processed_logits", {"plugins": ["dppo"]}),
        (None, {"plugins": ["dppo"], "temperature": 0.6}),
    ],
    ids=["dppo", "clip-cov", "the correction", "TRL's loop", "logits", "unknown"],
)
def test_log_probs_that_are_not_the_samplers_give_the_update_of_local_generation(server, caplog, mode, settings):
    server.mode = mode
    remote = weight_update(make_trainer(list(SCRIPT), **settings, **server.settings))
    assert relative_error(remote, weight_update(make_trainer(SCRIPT, **settings))) < 1e-4
    assert ("vllm_importance_sampling_correction is off" in caplog.text) != (settings.items() >= NO_CORRECTION.items())


def test_raw_log_probs_still_correct_at_a_temperature_of_1(server):
    server.mode, server.drift = "raw_logprobs", -0.05
    update = weight_update(make_trainer(SCRIPT, plugins=["dppo"], **server.settings))
    assert relative_error(update, math.exp(0.05) * weight_update(make_trainer(SCRIPT))) < 1e-4


def test_a_log_prob_of_minus_infinity_is_no_reason_to_weight_a_token(server):
    server.first = -9999.0
    update = weight_update(make_trainer(SCRIPT, plugins=["dppo"], **server.settings))
    assert relative_error(update, weight_update(make_trainer(SCRIPT))) < 1e-4


def test_a_temperature_that_vllm_refuses_is_never_sent(server):
    class Hot(Plugin):
        def shape_requests(self, requests, group):
            return [*requests[:3], Request(group.prompt, temperature=2.5)]

    for settings in ({"temperature": 2.5}, {"generation_kwargs": {"temperature": 2.5}}):
        with pytest.raises(UsageError, match=r"temperature of 2\.5, and vLLM takes at most 2"):
            make_trainer(list(SCRIPT), **settings, **server.settings)
    with pytest.raises(UsageError, match=r"request has a temperature of 2\.5"):
        make_trainer(list(SCRIPT), plugins=[Hot()], **server.settings).train()
    assert not server.calls


def test_a_prefix_is_not_corrected_and_the_tokens_after_it_are(server):
    class Starts(Plugin):
        def shape_requests(self, group, run):
            return [Request(group.prompt, run.tokenize(start)) for start in ("y", "nn", "n", "no")]

    server.drift = -0.05
    policy = PlainPolicy()
    pairs = zip(standardise([1, 0, 0, 0]), ("y", "nn", "n", "no"), strict=True)
    rows = [a * policy.logps("a", f"{start}yup") for a, start in pairs]
    policy.step(-torch.cat([torch.cat([row[:-4], math.exp(0.05) * row[-4:]]) for row in rows]).mean())
    trainer = make_trainer(["a"], plugins=[Starts()], vllm_importance_sampling_mode="token_truncate", **server.settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_every_hint_and_its_budget_reach_the_server_and_equal_prompts_stay_two_groups(server):
    class Hints(Plugin):
        def end_step(self, run):
            run.generate([Request(f"hint {i}", max_tokens=30) for i in range(4)])

    recorder = Recorder()
    make_trainer(["a", "a"], plugins=[Hints(), recorder], **server.settings).train()
    assert server.calls == [(["a", "a"], 4, 12), ([f"hint {i}" for i in range(4)], 1, 30)]
    assert [group.prompt_id for group in recorder.trained[0]] == [0, 1]


def test_an_empty_completion_is_named(server):
    server.longest = 0
    with pytest.raises(UsageError, match="vLLM gave a completion without any token"):
        make_trainer(list(SCRIPT), **server.settings).train()


def test_each_request_reaches_the_server_with_its_own_budget_or_what_the_context_leaves(server):
    server.context, rows = 20, []
    requests = [Request("c", max_tokens=2), Request("d"), Request("e", max_tokens=2), Request("f" * 17)]

    class Asks(Plugin):
        def end_step(self, run):
            rows.extend(run.generate([*requests, Request("g" * 20)]))

    make_trainer(["a"], plugins=[Asks()], **server.settings).train()
    assert [row.text for row in rows] == ["yu", "yup", "yu", "yup", ""]
    assert [row.finished for row in rows] == [False, True, False, False, False]
    assert sorted(server.calls[1:4]) == [(["c", "e"], 1, 2), (["d"], 1, 12), (["f" * 17], 1, 3)]


def test_the_servers_own_context_cuts_the_policys_completions_and_refuses_a_prompt_that_fills_it(server, logged):
    server.context = 13
    trainer = make_trainer(["a", "c" * 11], **server.settings)
    trainer.train()
    assert sorted(server.calls) == [(["a"], 4, 12), (["c" * 11], 4, 2)]
    with pytest.raises(UsageError, match=r"server's maximum length of 13 tokens .* Row 1 "):
        make_trainer(["a", "c" * 13], **server.settings).train()


def test_a_server_gets_at_most_1024_prompts_at_once(server):
    vllm = make_trainer(["a"], **server.settings).vllm_generation
    vllm.logprobs = None  # which spares the stand-in its model
    prompts = [[3 + i // 50, 3 + i % 50] for i in range(1025)]
    echoed, completions, *_ = vllm.generate([ids for ids in prompts for _ in range(2)], None, 2)
    assert sorted(len(call[0]) for call in server.calls) == [1, 1024]
    assert (echoed[::2], len(completions)) == (prompts, 2050)


def calls_or_answers(context, sample):
    """The first turn of sample n calls a tool with n, and each result above 2 gets a wrong answer."""
    if "<eos>t:" in context:
        return "yes" if int(context.rpartition("<eos>t:")[2].removesuffix("<eos>a:")) <= 2 else "no"
    return call("double", n=sample)


@pytest.mark.parametrize("plugin", ["rloo", "gigpo", {"critique": {"critique_type": "simple"}}], ids=str)
def test_episodes_from_a_faithful_server_give_the_update_of_local_generation(server, plugin):
    """So the correction is 1 on every turn, and no tool's result enters it."""

    def locally(prompt, sample, _):
        return [call("double", n=sample), "yes" if sample <= 1 else "no"]

    settings = {"plugins": [plugin], "tools": [double], "temperature": 0.6, "max_steps": 2, "learning_rate": 0.01}
    server.script = calls_or_answers
    remote = weight_update(make_trainer(["q1", "q2"], **settings, **server.settings))
    assert relative_error(remote, weight_update(make_trainer(["q1", "q2"], locally, **settings))) < 1e-4


def test_a_drifting_server_is_corrected_on_episodes_as_trl_corrects_it(server):
    server.script, server.drift = calls_or_answers, -0.02
    settings = {"tools": [double], **server.settings}
    ours = weight_update(make_trainer(["q1", "q2"], plugins=[Recorder()], **settings))
    assert relative_error(ours, weight_update(make_trainer(["q1", "q2"], fast=False, **settings))) < 1e-4


def test_a_branch_keeps_its_given_turns_whatever_the_server_samples(server):
    class Branches(Plugin):
        def end_step(self, drawn, run):
            rows.extend(
                zip(drawn[0].rollouts, run.branch([(drawn[0], row, 1) for row in drawn[0].rollouts]), strict=True)
            )

    server.script, rows = calls_or_answers, []
    make_trainer(["q1"], plugins=[Branches()], tools=[double], **server.settings).train()
    assert [row.completion_ids == branch.completion_ids for row, branch in rows] == [True] * 4


def test_a_result_that_would_pass_the_servers_context_ends_only_its_episode(server):
    def long(n: int) -> str:
        """Repeat.

        Args:
            n: How often.
        """
        return "0" * (1 + 30 * n)

    server.context, recorder = 64, Recorder()
    server.script = lambda context, sample: calls_or_answers(context, sample).replace("double", "long")
    make_trainer(["q1"], plugins=[recorder], tools=[long], max_completion_length=200, **server.settings).train()
    assert [len(row.turns) for row in recorder.drawn[0][0].rollouts] == [2, 2, 1, 1]


def test_a_server_that_disagrees_with_the_trainer_is_diagnosed(server, caplog):
    for server.drift in (0.0, -0.3):
        make_trainer(list(SCRIPT), max_steps=2, **server.settings).train()
        assert ("sampler-mismatch (grave)" in caplog.text) == bool(server.drift)


def lora(**settings):
    return {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear", **settings), "learning_rate": 0.1}


@pytest.mark.parametrize(("enable_lora", "start"), [(True, True), (False, True), (False, "pissa")])
def test_an_adapter_reaches_the_server_alone_or_merged(server, enable_lora, start):
    """From the second step on, a server with other weights than the policy's would change the correction."""
    server.enable_lora = enable_lora
    settings = {"plugins": ["critique"], "max_steps": 3, "beta": 0.1}

    def update(*arguments, **more):
        torch.manual_seed(0)
        return weight_update(make_trainer(*arguments, **settings, **lora(init_lora_weights=start), **more))

    assert relative_error(update(list(SCRIPT), **server.settings), update(list(SCRIPT), script)) < 1e-4
    reset, load = "/reset_prefix_cache", "/v1/load_lora_adapter"
    calls = [path for path in server.other_paths if path in (reset, load)]
    assert calls == ([reset, load, load, load] if enable_lora else [reset] * 3)


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"trainable_token_indices": [5]}], ids=str)
def test_an_adapter_that_is_more_than_its_matrices_is_not_sent_alone(server, settings):
    server.enable_lora = True
    with pytest.raises(UsageError, match=rf"{next(iter(settings))}.*without --enable-lora"):
        make_trainer(list(SCRIPT), **lora(**settings), **server.settings)
