"""`generate_ahead`, against the stand-in server."""

import os
import signal
import threading
import time

import datasets
import peft
import pytest
import torch
import transformers
from urllib3.util import Retry

from tests.helpers.episode_cases import double
from tests.helpers.vllm_formula import TRUNCATED, Formula
from tests.helpers.vllm_server import SCRIPT, standing_in, vllm_server  # noqa: F401 (the fixture `server`)
from trl_ext import Needs, Plugin, Request, Snapshot, UsageError
from trl_ext.errors import ServerError
from trl_ext.testing import Recorder, call, make_trainer, relative_error, weight_update
from trl_ext.testing.training import run_on_two_ranks
from trl_ext.utils.distributed import get_process_context

PROMPTS = [f"p{i}" for i in range(12)]
REPLAY = {"replay": {"min_cache_to_replay": 4, "replay_strategy": "all"}}


def mixed(prompt, sample):
    return SCRIPT["a"][sample]


def ahead(server, prompts=PROMPTS, **settings):
    return make_trainer(prompts, generate_ahead=True, **{"max_steps": 3} | server.settings | settings)


def prompt_ids(batches):
    return [[group.prompt_id for group in groups] for groups in batches]


class KeepsAll(Plugin):
    """Having a planning hook, it makes the next batch start only once the current one is built."""

    def filter_prompts(self, candidates):
        return candidates


@pytest.mark.parametrize("planning", [[], [KeepsAll()]], ids=["early", "late"])
@pytest.mark.parametrize("filters", [{}, TRUNCATED], ids=["whole", "truncated"])
def test_with_plugins_that_refill_inject_and_replay_the_update_is_the_formula(server, with_columns, filters, planning):
    server.drift, recorder = -0.03, Recorder()
    data = with_columns(["a", "flat", "bb", "level"], solution=["yy"] * 4)
    plugins = [*planning, "dynamic-sampling", "rlep", REPLAY, recorder]
    update = weight_update(ahead(server, data, plugins=plugins, max_steps=4, **filters))
    formula = Formula(drift=-0.03, prompts_ahead=2, **filters)
    assert relative_error(update, formula.update(recorder)) < 1e-4
    assert formula.kinds == {"policy", "lagging", "rlep", "replay"}
    assert relative_error(update, Formula(drift=-0.03, **filters).update(recorder)) > 0.05


@pytest.mark.parametrize("settings", [{"fast": False}, {"vllm_importance_sampling_correction": False, **TRUNCATED}])
def test_the_lag_is_corrected_without_plugins_and_without_trls_correction(server, settings):
    server.script, recorder = mixed, Recorder()
    ahead(server, plugins=[recorder], **settings).train()
    filters = {key: value for key, value in settings.items() if key in TRUNCATED}
    expected = Formula(prompts_ahead=2, **filters).update(recorder)
    assert relative_error(weight_update(ahead(server, **settings)), expected) < 1e-4


def test_the_server_samples_during_the_update_and_gets_weights_only_when_it_is_idle(server):
    is_updating = threading.Event()

    class Marks(Plugin):
        def token_weights(self, tokens, run):
            assert not run.on_policy
            is_updating.set()
            return torch.ones_like(tokens.logps)

        def end_step(self):
            is_updating.clear()

    def wait_for_an_update():
        if server.calls:
            assert is_updating.wait(60)

    server.script, server.before_sampling = mixed, wait_for_an_update
    ahead(server, plugins=[KeepsAll(), Marks()], max_steps=4).train()
    assert server.events == ["weights", "sampled", "sampled", *["weights", "sampled"] * 2, "weights"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_iterations": 2, "max_steps": 6}, {"steps_per_generation": 1, "gradient_accumulation_steps": 2}],
    ids=str,
)
def test_batch_hooks_see_what_they_see_without_it(server, settings):
    def run(generate_ahead):
        seen = []

        class Notes(Plugin):
            def count_prompts(self, count, run):
                seen.append(("count", run.step, run.progress, len(run.drawn), run.rng.random()))
                return count

            def shape_requests(self, requests, group, run):
                seen.append(("requests", group.prompt_id, run.rng.random()))
                return requests

            def start_update(self, run):
                run.rng.random()

            def edit_groups(self, groups, run):
                seen.append(("edit", run.step, prompt_ids([groups]), run.rng.random()))
                return groups

            def end_step(self, drawn):
                seen.append(("end", prompt_ids([drawn])))

        arguments = {"max_steps": 3, "shuffle_dataset": True} | settings | server.settings
        make_trainer(PROMPTS, plugins=[Notes()], generate_ahead=generate_ahead, **arguments).train()
        return seen

    assert run(generate_ahead=True) == run(generate_ahead=False)


def test_a_prefix_and_a_request_at_another_temperature_are_not_corrected(server):
    class Shapes(Plugin):
        def shape_requests(self, requests, group, run):
            return [Request(group.prompt, run.tokenize("n")), Request(group.prompt, temperature=0.5), *requests[2:]]

        def edit_groups(self, groups, run):
            rows = groups[0].rollouts
            seen.append((rows, [result.logps for result in run.logprobs(rows)]))
            return groups

    server.drift, seen = -1.0, []
    ahead(server, plugins=[Shapes()], max_steps=2, learning_rate=0.0).train()
    (prefixed, hot, plain, _), logps = seen[1]
    assert hot.behaviour_logps is None
    assert prefixed.behaviour_logps == pytest.approx([logps[0][0], *(logp - 1 for logp in logps[0][1:])], abs=1e-5)
    assert plain.behaviour_logps == pytest.approx([logp - 1 for logp in logps[2]], abs=1e-5)


def test_a_snapshot_from_a_planning_hook_is_of_the_policy_that_begins_that_batch(server):
    class Snaps(Plugin):
        def setup(self):
            return Needs(models={"old": Snapshot()})

        def count_prompts(self, count, run):
            run.snapshot("old")
            return count

        def end_step(self, drawn, run):
            rows = drawn[0].rollouts[:1]
            pairs.append((run.logprobs(rows)[0].logps, run.logprobs(rows, model="old")[0].logps))

    server.script, pairs = mixed, []
    ahead(server, plugins=[Snaps()]).train()
    assert all(current == pytest.approx(old, abs=1e-5) for current, old in pairs)
    assert len(pairs) == 3


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_streamed_dataset_is_read_in_its_order_and_a_batch_ahead(server, accumulation):
    server.script, recorder = mixed, Recorder()
    stream = datasets.Dataset.from_list([{"prompt": p, "answer": "y"} for p in PROMPTS[:6]]).to_iterable_dataset()
    sizes = {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 8 // accumulation}
    ahead(server, stream, plugins=[recorder], max_steps=5, **sizes).train()
    assert [group.prompt for groups in recorder.drawn for group in groups] == [*PROMPTS[:6], *PROMPTS[:4]]
    lags = [groups[0].rollouts[0].behaviour_logps is not None for groups in recorder.drawn]
    assert lags == [False, True, True, False, True]  # the stream starts again


def test_an_episodes_first_turn_is_sampled_ahead(server):
    server.script = lambda context, n: ("yes" if "t:0" in context else "no") if "t:" in context else call("double", n=n)
    settings = {"tools": [double], "max_steps": 2, "learning_rate": 0.0}
    trainer = ahead(server, PROMPTS[:4], **settings)
    trainer.train()
    assert [n for _, n, _ in server.calls].count(4) == 2
    assert trainer.state.log_history[1]["lag/logp_difference"] < 1e-5


def test_an_adapter_alone_goes_to_the_server_and_the_lag_is_logged(server):
    def train(enable_lora):
        torch.manual_seed(0)
        server.enable_lora = enable_lora
        trainer = ahead(server, peft_config=peft.LoraConfig(r=4, target_modules="all-linear"))
        return weight_update(trainer), [log["lag/logp_difference"] for log in trainer.state.log_history[:3]]

    server.script = mixed
    alone, lags = train(enable_lora=True)
    assert "weights" not in server.events
    assert relative_error(alone, train(enable_lora=False)[0]) < 1e-4
    assert lags[0] == 0 < min(lags[1:])


def saving(folder):
    return {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 2, "shuffle_dataset": True}


@pytest.mark.parametrize(
    "plugins",
    [[], ["vade"], *(pytest.param([name], marks=pytest.mark.long) for name in ("dynamic-sampling", "remix", "depo"))],
    ids=str,
)
def test_a_resumed_run_samples_the_prompts_that_were_in_flight(server, tmp_path, plugins):
    server.script = lambda prompt, sample: "no" if prompt == "p3" else mixed(prompt, sample)
    whole, resumed = Recorder(), Recorder()
    settings = {"max_steps": 8, "per_device_train_batch_size": 16, **saving(tmp_path)}
    ahead(server, plugins=[*plugins, whole], **settings).train()
    ahead(server, plugins=[*plugins, resumed], **settings).train(resume_from_checkpoint=tmp_path / "checkpoint-4")
    assert prompt_ids(resumed.drawn) == prompt_ids(whole.drawn)[4:]
    assert prompt_ids(resumed.trained) == prompt_ids(whole.trained)[4:]


def train_until_killed(folder):
    class Kills(Plugin):
        def start_update(self, run):
            if run.step == 3:
                os.kill(os.getpid(), signal.SIGKILL)

    with standing_in() as server:
        server.script = mixed
        ahead(server, plugins=[Kills()], max_steps=5, **saving(folder)).train()


@pytest.mark.slow
def test_a_killed_run_resumes_without_losing_a_prompt(server, tmp_path):
    process = get_process_context(["trl_ext.testing"]).Process(target=train_until_killed, args=(tmp_path,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    server.script, whole, resumed = mixed, Recorder(), Recorder()
    ahead(server, plugins=[whole], max_steps=5, shuffle_dataset=True).train()
    ahead(server, plugins=[resumed], max_steps=5, **saving(tmp_path)).train(resume_from_checkpoint=True)
    assert prompt_ids(resumed.trained) == prompt_ids(whole.trained)[2:]


class Counts(Plugin):
    """Its state changes before its request to the server, as a checkpoint in the middle of a batch would show."""

    _edits: int = 0

    def edit_groups(self, groups, run):
        self._edits += 1
        run.generate([Request("hint")])
        return groups

    def state_dict(self):
        return self._edits

    def load_state_dict(self, state):
        self._edits = state


@pytest.mark.parametrize("failure", ["dies", "hangs"])
@pytest.mark.parametrize("requests_served", [5, 6], ids=["in a request ahead", "in a plugin's request"])
def test_a_server_that_fails_gives_a_clear_error_and_a_checkpoint(
    server, tmp_path, monkeypatch, failure, requests_served
):
    monkeypatch.setattr(Retry, "get_backoff_time", lambda _: 0)
    is_over = threading.Event()

    def fail_in_the_end():
        if len(server.calls) >= requests_served:
            is_over.wait(60 if failure == "hangs" else 0)
            return 500, {"error": "EngineDeadError"}
        return None

    server.script, server.before_sampling, first, second = mixed, fail_in_the_end, Recorder(), Recorder()
    settings = {"output_dir": str(tmp_path), "max_steps": 5, "vllm_server_timeout": 1.5}
    message = f"{'hangs' if failure == 'hangs' else 'has stopped working'}.*saved at step \\d: continue it"
    with pytest.raises(ServerError, match=message):
        ahead(server, plugins=[KeepsAll(), Counts(), first], **settings).train()
    is_over.set()

    server.before_sampling, counts = lambda: None, Counts()
    ahead(server, plugins=[KeepsAll(), counts, second], **settings).train(resume_from_checkpoint=True)
    assert prompt_ids(first.trained + second.trained) == [[2 * i, 2 * i + 1] for i in range(5)]
    assert counts.state_dict() == 5


def test_a_slow_server_that_makes_progress_is_waited_for(server):
    server.counts_tokens, server.before_sampling = True, lambda: time.sleep(0.7)
    trainer = ahead(server, max_steps=2, vllm_server_timeout=0.3)
    trainer.train()
    assert trainer.state.global_step == 2


def test_a_run_that_stops_early_does_not_wait_for_the_server(server):
    class Stops(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    def pool_threads():  # which would keep the process alive
        return {thread for thread in threading.enumerate() if "ThreadPool" in thread.name}

    is_over, before = threading.Event(), pool_threads()
    server.before_sampling = lambda: server.calls and is_over.wait(60) and None
    ahead(server, plugins=[KeepsAll()], callbacks=[Stops()]).train()
    assert len(server.calls) == 1
    assert not pool_threads() - before
    is_over.set()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_vllm": False}, "Set use_vllm to true and vllm_mode to server"),
        ({"vllm_mode": "colocate"}, "Set use_vllm to true and vllm_mode to server"),
        ({"rollout_func": print}, "does not work with an environment or a rollout_func"),
        ({"plugins": ["partial-rollouts"]}, "only trl-ext's own sampler"),
        ({"temperature": 0.7, "top_p": 0.9, "vllm_importance_sampling_correction": False}, "Set top_k too"),
    ],
)
def test_what_cannot_be_right_is_refused_before_the_server_is_asked(server, settings, message):
    with pytest.raises(UsageError, match=message):
        ahead(server, **settings)
    assert not server.other_paths


def test_a_server_whose_log_probs_are_not_the_samplers_is_refused(server):
    server.mode = "raw_logprobs"
    with pytest.raises(UsageError, match=r"generate_ahead corrects .* `--logprobs-mode processed_logprobs`"):
        ahead(server, temperature=0.7)


@pytest.mark.slow
def test_two_ranks_give_the_formula_and_both_learn_of_a_dead_server(tmp_path):
    def train():
        Retry.get_backoff_time = lambda _: 0
        rows = [{"prompt": prompt, "solution": "yy"} for prompt in ("a", "flat", "bb", "level")]
        with standing_in() as server:
            server.drift, recorder = -0.03, Recorder()
            settings = {"plugins": ["dynamic-sampling", "rlep", REPLAY, recorder], "per_device_train_batch_size": 4}
            update = weight_update(ahead(server, rows, **settings, **TRUNCATED))
            error = relative_error(update, Formula(drift=-0.03, prompts_ahead=2, **TRUNCATED).update(recorder))
            server.calls, server.before_sampling = [], lambda: len(server.calls) > 2 and (500, {})
            with pytest.raises(ServerError, match="saved at step"):
                ahead(server, output_dir=str(tmp_path), max_steps=5, per_device_train_batch_size=4).train()
            return error

    assert max(run_on_two_ranks(train)) < 1e-4
    assert list(tmp_path.glob("checkpoint-*/trl_ext_files.json"))
