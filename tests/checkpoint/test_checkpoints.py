import json
import math

import datasets
import numpy as np
import pytest
import torch
import trl

from trl_ext import Group, Plugin, PluginError, Rollout, UsageError
from trl_ext.checkpoint import manifest
from trl_ext.checkpoint.serialization import StateDecoder, StateEncoder
from trl_ext.testing import Recorder, make_trainer, weights

PROMPTS = [f"{'q' * (i % 3 + 1)}{i}" for i in range(5)]
ALL_BUT_VADE = [
    {"replay": {"min_cache_to_replay": 4, "num_replays": 3}},
    {"critique": {"template": "{critique}"}},
    {"dynamic-sampling": {"max_rounds": 2}},
    "edge-advantage",
    {"clip-cov": {"ratio": 0.05, "lower": 0.1}},
]


def parity(completion_ids, **_):
    return [float(ids[0] % 3 == 0) for ids in completion_ids]


def run(folder, plugins, resume=None, prompts=PROMPTS, **settings):
    defaults = {"max_steps": 8, "shuffle_dataset": True, "optim": "adamw_torch", "learning_rate": 0.01}
    saving = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1, "max_completion_length": 4}
    if plugins is not None:
        settings["plugins"] = plugins
    trainer = make_trainer(prompts, reward_funcs=parity, **(defaults | saving | settings))
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize("plugins", [[], ALL_BUT_VADE, ["vade", *ALL_BUT_VADE]], ids=["none", "five", "six"])
@pytest.mark.parametrize("iterations", [1, 2])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, plugins, iterations):
    whole = run(tmp_path / "whole", plugins, num_iterations=iterations)
    assert all(not outcome.idle_reason for outcome in whole.outcomes)
    resumed = run(tmp_path / "resumed", plugins, tmp_path / "whole" / "checkpoint-5", num_iterations=iterations)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert [outcome.effects for outcome in resumed.outcomes] == [outcome.effects for outcome in whole.outcomes]


def test_a_resume_after_an_epoch_that_ended_on_a_short_step(tmp_path):
    settings = {
        "per_device_train_batch_size": 2,
        "steps_per_generation": 6,
        "gradient_accumulation_steps": 4,
        "max_steps": 5,
    }
    whole = run(tmp_path / "whole", ["edge-advantage"], **settings)
    resumed = run(tmp_path / "resumed", ["edge-advantage"], tmp_path / "whole" / "checkpoint-2", **settings)
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_evaluation_calls_no_hook(tmp_path):
    recorder, held_out = Recorder(), datasets.Dataset.from_dict({"prompt": ["x", "y"]})
    trainer = run(
        tmp_path, [recorder], eval_dataset=held_out, eval_strategy="steps", eval_steps=1, max_steps=2, num_iterations=2
    )
    assert len(recorder.drawn) == 1
    assert sum("eval_reward" in entry for entry in trainer.state.log_history) == 2


def test_a_checkpoint_of_stock_trl_resumes_at_the_next_prompts(tmp_path, caplog):
    run(tmp_path, None, trainer_class=trl.GRPOTrainer, max_steps=1, shuffle_dataset=False)
    recorder = Recorder()
    run(tmp_path, [recorder], resume=True, max_steps=2, shuffle_dataset=False)
    assert [group.prompt_id for group in recorder.drawn[0]] == [2, 3]
    assert "start afresh" in caplog.text


def test_changes_since_the_checkpoint_are_reported_or_refused(tmp_path, caplog):
    run(tmp_path, ["vade", "edge-advantage"], max_steps=1)
    saved = tmp_path / "checkpoint-1"
    run(tmp_path, [{"vade": {"decay_idle": 0.5}}, "clip-cov"], saved, max_steps=2)
    for words in ("resumes with decay_idle=0.5", "'clip-cov' is not in the checkpoint", "'edge-advantage' was in"):
        assert words in caplog.text
    with pytest.raises(UsageError, match="same dataset"):
        run(tmp_path, ["vade"], saved, prompts=PROMPTS[:4])
    state = saved / "trl_ext" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 99}))
    manifest.write_manifest(saved)
    with pytest.raises(UsageError, match="newer trl-ext"):
        run(tmp_path, ["vade"], saved)


def test_state_that_cannot_be_saved_names_its_plugin(tmp_path):
    class Hoarder(Plugin):
        def state_dict(self):
            return {"file": object()}

        def load_state_dict(self, state): ...

    with pytest.raises(PluginError, match=r"'hoarder' failed in state_dict.*object cannot be saved"):
        run(tmp_path, [Hoarder()])


def test_state_comes_back_equal(tmp_path):
    rollout = Rollout(tuple(range(40)), tuple(range(20)), "é", behaviour_logps=(-0.1,) * 20, meta={"k": [1, None]})
    plain = {1: (2, [3.5, math.inf]), (4, "x"): {True}, "big": [2**70] * 20, "g": Group(3, {"prompt": "p"}, (rollout,))}
    array, tensor = np.arange(6, dtype=np.int16).reshape(2, 3).T, torch.ones(2, dtype=torch.bfloat16)
    encoder = StateEncoder()
    encoder.write(encoder.encode([plain, array, tensor]), tmp_path / "state")
    decoder = StateDecoder(tmp_path / "state")
    loaded = decoder.decode(decoder.document)
    assert loaded[0] == plain
    np.testing.assert_array_equal(loaded[1], array, strict=True)
    torch.testing.assert_close(loaded[2], tensor)


@pytest.mark.parametrize("step", [3, 4, 5, 6])  # an epoch has four steps, and a batch lasts for two
@pytest.mark.parametrize("fast", [False, True])
def test_without_plugins_any_step_resumes_exactly_too(tmp_path, step, fast):
    settings = {"num_iterations": 2, "fast": fast, "max_steps": 10}
    whole = run(tmp_path / "whole", [], **settings)
    resumed = run(tmp_path / "resumed", [], tmp_path / "whole" / f"checkpoint-{step}", **settings)
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("step", [3, 4, 5])
@pytest.mark.parametrize("settings", [{"plugins": ["edge-advantage"]}, {"plugins": [], "fast": False}])
def test_a_streamed_dataset_resumes_exactly(tmp_path, step, settings):
    def stream():
        return datasets.Dataset.from_dict({"prompt": PROMPTS}).to_iterable_dataset()

    whole = run(tmp_path / "whole", prompts=stream(), num_iterations=2, **settings)
    saved = tmp_path / "whole" / f"checkpoint-{step}"
    resumed = run(tmp_path / "resumed", resume=saved, prompts=stream(), num_iterations=2, **settings)
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_an_evaluation_between_a_batchs_two_uses_changes_nothing_and_resumes(tmp_path):
    held_out = datasets.Dataset.from_dict({"prompt": ["x", "y"]})
    settings = {"num_iterations": 2, "max_steps": 2}
    evaluating = settings | {"eval_dataset": held_out, "eval_strategy": "steps", "eval_steps": 1}
    plain, whole = run(tmp_path / "plain", ["vade"], **settings), run(tmp_path / "whole", ["vade"], **evaluating)
    resumed = run(tmp_path / "resumed", ["vade"], tmp_path / "whole" / "checkpoint-1", **evaluating)
    for other in (whole, resumed):
        assert torch.equal(weights(other.model), weights(plain.model))
        np.testing.assert_array_equal(other.plugins["vade"].state_dict(), plain.plugins["vade"].state_dict())


def test_extra_draws_neither_shorten_the_run_nor_shift_its_prompts_on_resume(tmp_path):
    class Greedy(Plugin):
        def edit_groups(self, groups, run):
            return groups + run.draw(3)

    recorders, settings = [Recorder(), Recorder()], {"prompts": list("abcdefgh"), "max_steps": 6}
    run(tmp_path / "whole", [Greedy(), recorders[0]], **settings)
    run(tmp_path / "resumed", [Greedy(), recorders[1]], tmp_path / "whole" / "checkpoint-3", **settings)
    whole, resumed = ([[group.prompt for group in batch] for batch in recorder.drawn] for recorder in recorders)
    assert (len(whole), whole[3:]) == (6, resumed)
    assert (tmp_path / "whole" / "checkpoint-6").is_dir()


def test_the_draws_of_start_update_are_the_same_after_a_resume_within_a_batch(tmp_path):
    draws = []

    class Draws(Plugin):
        def start_update(self, run):
            draws.append(run.rng.random())

    run(tmp_path / "whole", [Draws()], num_iterations=2, max_steps=2)
    run(tmp_path / "resumed", [Draws()], tmp_path / "whole" / "checkpoint-1", num_iterations=2, max_steps=2)
    assert draws[0] != draws[1] == draws[2]


def test_state_of_a_newer_plugin_is_refused(tmp_path, monkeypatch):
    trainer = run(tmp_path, ["vade"], max_steps=1)
    monkeypatch.setattr(type(trainer.plugins["vade"]), "state_version", 0)
    with pytest.raises(UsageError, match="newer version of plugin 'vade'"):
        run(tmp_path, ["vade"], True)
