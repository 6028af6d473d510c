"""vLLM's correction under top-k and top-p, against the stand-in server."""

import pytest
import torch
import trl

from tests.helpers.episode_cases import double
from tests.helpers.vllm_formula import TRUNCATED, Formula
from tests.helpers.vllm_server import SCRIPT, vllm_server  # noqa: F401 (the fixture `server`)
from trl_ext import Needs, Plugin, Request, UsageError
from trl_ext.backend import trl_api
from trl_ext.recipe import schema
from trl_ext.testing import (
    PlainPolicy,
    Recorder,
    call,
    make_trainer,
    relative_error,
    standardise,
    tiny_model,
    weight_update,
)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fast": False, "beta": 0.3, "num_iterations": 2, "max_steps": 4},
        {"beta": 0.3, "steps_per_generation": 2, "per_device_train_batch_size": 4, "temperature": 0.7},
        {"entropy_coef": 0.05, "vllm_importance_sampling_mode": "token_truncate", "top_p": 1.0},
        {"loss_type": "cispo", "epsilon_high": 2.0, "mask_truncated_completions": True, "max_completion_length": 4},
    ],
    ids=["plain", "two iterations, padded", "two updates", "entropy bonus", "cispo"],
)
def test_where_no_plugin_acts_the_update_is_trls(server, settings):
    server.drift = -0.05
    settings = {"max_steps": 2} | TRUNCATED | settings | server.settings
    plugins = [] if "steps_per_generation" in settings else [Recorder()]  # with plugins, updates are split differently
    ours = weight_update(make_trainer(list(SCRIPT), plugins=plugins, **settings))
    settings.pop("fast", None)
    assert (
        relative_error(ours, weight_update(make_trainer(list(SCRIPT), trainer_class=trl.GRPOTrainer, **settings)))
        < 1e-4
    )
    whole_vocabulary = weight_update(make_trainer(list(SCRIPT), **settings | {"top_k": 0, "top_p": 1.0}))
    assert relative_error(ours, whole_vocabulary) > 0.05


def test_episodes_get_trls_update(server):
    server.script = lambda context, n: ("yes" if "t:0" in context else "no") if "t:" in context else call("double", n=n)
    settings = {"tools": [double], **TRUNCATED, **server.settings}
    ours = weight_update(make_trainer(["q1", "q2"], plugins=[Recorder()], **settings))
    assert (
        relative_error(ours, weight_update(make_trainer(["q1", "q2"], trainer_class=trl.GRPOTrainer, **settings)))
        < 1e-4
    )


def test_with_plugins_that_refill_inject_and_replay_the_update_is_the_formula(server, with_columns):
    server.drift, recorder = -0.03, Recorder()
    plugins = ["dynamic-sampling", "rlep", {"replay": {"min_cache_to_replay": 4, "replay_strategy": "all"}}, recorder]
    data = with_columns(["a", "flat", "bb", "level"], solution=["yy"] * 4)
    update = weight_update(make_trainer(data, plugins=plugins, max_steps=3, **TRUNCATED, **server.settings))
    formula = Formula(drift=-0.03, **TRUNCATED)
    assert relative_error(update, formula.update(recorder)) < 1e-4
    assert formula.kinds == {"policy", "rlep", "replay"}
    assert max(map(len, recorder.drawn)) > 2


class Reinforce(Plugin):
    def setup(self):
        return Needs(all_rows=True, token_scope="row")

    def objective(self, tokens):
        return -tokens.advantages * tokens.logps


@pytest.mark.parametrize(
    ("mode", "weight"),
    [
        ("sequence_mask", lambda length: 0.0 if length > 3 else torch.e ** (0.3 * length)),
        ("sequence_truncate", lambda length: min(torch.e ** (0.3 * length), 3.0)),
        ("token_truncate", lambda _: torch.e**0.3),
    ],
)
def test_a_plugins_loss_sees_the_whole_vocabulary_and_is_corrected_once(server, mode, weight):
    server.drift, policy = -0.3, PlainPolicy()
    pairs = zip(standardise([1, 0, 0, 0]), SCRIPT["a"], strict=True)
    policy.step(-torch.cat([a * weight(len(text) + 1) * policy.logps("a", text) for a, text in pairs]).mean())
    settings = {"vllm_importance_sampling_mode": mode, **TRUNCATED, **server.settings}
    assert relative_error(weight_update(make_trainer(["a"], plugins=[Reinforce()], **settings)), policy.update) < 1e-4


@pytest.mark.parametrize("plugin", ["dppo", "rec", {"kl-cov": {"ratio": 0.3}}], ids=str)
def test_with_a_faithful_server_a_plugins_loss_gives_the_update_of_local_generation(server, plugin):
    settings = {"plugins": [plugin], "num_iterations": 2, "max_steps": 2, "learning_rate": 0.01}
    remote = weight_update(make_trainer(list(SCRIPT), **settings, **TRUNCATED, **server.settings))
    assert relative_error(remote, weight_update(make_trainer(SCRIPT, **settings))) < 1e-4


def test_a_prefix_has_no_candidate_set_and_the_tokens_after_it_do(server):
    class Starts(Plugin):
        def shape_requests(self, group, run):
            return [Request(group.prompt, run.tokenize(start)) for start in ("y", "nn", "n", "no")]

    recorder = Recorder()
    update = weight_update(make_trainer(["a"], plugins=[Starts(), recorder], **TRUNCATED, **server.settings))
    formula, terms = Formula(**TRUNCATED), []
    model = formula.policy.model
    for row, advantage in zip(recorder.trained[0][0].rollouts, standardise([1, 0, 0, 0]), strict=True):
        candidates = formula._candidates(model, row)
        candidates[:-4] = True
        terms.append(-advantage * formula._logps(model, row, candidates))
    formula.policy.step(torch.cat(terms).mean())
    assert relative_error(update, formula.policy.update) < 1e-4


def test_a_partly_used_batch_keeps_its_candidate_sets_across_a_resume(server, tmp_path):
    settings = {"plugins": ["rloo"], "num_iterations": 3, "max_steps": 3, "beta": 0.3, **TRUNCATED, **server.settings}
    settings |= {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1}
    whole = weight_update(make_trainer(list(SCRIPT), **settings))
    resumed = weight_update(make_trainer(list(SCRIPT), **settings), resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert torch.equal(whole, resumed)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (TRUNCATED, "--return-sampling-mask"),
        ({"generation_kwargs": {"top_p": 0.9}}, "Set top_k too"),
        ({"generation_kwargs": {"presence_penalty": 0.5}, **TRUNCATED}, "presence_penalty"),
    ],
)
def test_log_probs_that_cannot_be_compared_do_not_shrink_the_update(server, caplog, settings, advice):
    server.offers_candidates = False
    update = weight_update(make_trainer(list(SCRIPT), plugins=["dppo"], **settings, **server.settings))
    assert relative_error(update, weight_update(make_trainer(SCRIPT))) < 1e-4
    assert advice in caplog.text


def test_where_trl_refuses_a_setting_its_message_gives_one_that_works(server):
    values = {"top_p": 0.95, "use_cpu": True, "bf16": False, **server.settings}
    with pytest.raises(UsageError, match="top_k=512"):
        schema.build_section(trl_api.TrlGRPOConfig, values)
    trainer = make_trainer(list(SCRIPT), plugins=["rloo"], top_p=0.95, top_k=50, **server.settings)
    assert weight_update(trainer).any()
    assert trainer.args.vllm_importance_sampling_correction


def test_a_server_that_returns_candidate_sets_needs_top_k(server):
    server.offers_candidates = True
    with pytest.raises(UsageError, match="Set top_k, such as to 512, or start the server without"):
        make_trainer(["a", "bb"], **server.settings)


def test_such_a_server_takes_a_greedy_request(server):
    class Asks(Plugin):
        def end_step(self, run):
            rows.extend(run.generate([Request("a", max_tokens=4, temperature=0)]))

    server.script, rows = None, []
    make_trainer(["a", "bb"], plugins=[Asks()], **TRUNCATED, **server.settings).train()
    logits = tiny_model()(torch.tensor([rows[0].prompt_ids + rows[0].completion_ids])).logits[0]
    assert list(rows[0].completion_ids) == logits[len(rows[0].prompt_ids) - 1 : -1].argmax(dim=1).tolist()
