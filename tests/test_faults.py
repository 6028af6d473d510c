"""Where stock TRL says nothing or crashes, and small faults that users of other trainers have reported."""

import math

import datasets
import pytest

from trl_ext import Plugin, UsageError
from trl_ext.testing import Recorder, make_trainer, tiny_tokenizer

SCRIPT = {"a": ["hello", "no", "y", "n"], "b": ["n"] * 4}
both_loops = pytest.mark.parametrize("fast", [False, True])


@both_loops
def test_an_infinite_reward_is_named(fast):
    def endless(completions, **_):
        return [0.0] * 7 + [-math.inf]

    with pytest.raises(UsageError, match="'endless' returned -inf"):
        make_trainer(list(SCRIPT), SCRIPT, reward_funcs=endless, fast=fast).train()


@both_loops
@pytest.mark.parametrize(("prompts", "message"), [(["a"], "has 1 prompts, but one batch takes 2"), ([], "is empty")])
def test_too_little_data_is_refused(fast, prompts, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(datasets.Dataset.from_dict({"prompt": prompts}), fast=fast, per_device_train_batch_size=8)


@both_loops
@pytest.mark.parametrize("prompts", [["a"], []])
def test_a_stream_that_cannot_fill_a_batch_is_refused(fast, prompts):
    with pytest.raises(UsageError, match=r"is empty|one batch takes 2"):
        make_trainer(datasets.IterableDataset.from_generator(lambda: ({"prompt": p} for p in prompts)), fast=fast)


@both_loops
def test_an_empty_completion_is_named(fast):
    def rollout_func(prompts, _):
        return {"prompt_ids": [[5]] * 8, "completion_ids": [[5, 1]] * 7 + [[]], "logprobs": None}

    with pytest.raises(UsageError, match="rollout_func gave a completion without any token"):
        make_trainer(list(SCRIPT), rollout_func=rollout_func, fast=fast).train()


def test_ids_that_would_encode_otherwise_survive_replay_and_use_as_a_prefix():
    recorder, letters = Recorder(), tuple(tiny_tokenizer()("hello")["input_ids"])
    correction = {"reflect": 1, "inject": 0, "replace": 0, "interjection": "!"}
    plugins = [{"replay": {"min_cache_to_replay": 4}}, {"edge-correction": correction}, recorder]
    trainer = make_trainer(list(SCRIPT), lambda p, i, _: SCRIPT.get(p, "nnnn")[i % 4], plugins=plugins, max_steps=2)
    trainer.processing_class.add_tokens(["hello"])
    assert len(trainer.processing_class("hello")["input_ids"]) == 1
    trainer.train()
    rows = [row for group in recorder.trained[1] for row in group.rollouts if row.text.startswith("hello")]
    assert {(row.origin, row.completion_ids[:5]) for row in rows} == {("replay", letters), ("edge-correction", letters)}


def test_a_lone_correct_rollout_has_no_advantage():
    class KeepsCorrect(Plugin):
        def edit_groups(self, groups):
            return [group.with_rollouts([row for row in group.rollouts if row.correct]) for group in groups]

    recorder = Recorder()
    make_trainer(list(SCRIPT), SCRIPT, plugins=[KeepsCorrect(), recorder]).train()
    assert [(row.reward, row.advantage) for group in recorder.trained[0] for row in group.rollouts] == [(1, 0)]


@pytest.mark.parametrize(("scope", "rows", "held"), [("batch", 40, 1), ("batch", 10, 1), ("micro_batch", 10, 4)])
def test_kl_cov_holds_one_of_400_tokens_in_each_scope(scope, rows, held, logged):
    settings = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 40 // rows, "num_iterations": 2}
    plugins = [{"kl-cov": {"ratio": 2e-4, "scope": scope}}]
    trainer = make_trainer(
        list("abcdefghij"),
        lambda p, i, _: "yn"[i % 2] * (6 + 2 * i),
        plugins=plugins,
        max_completion_length=13,
        **settings,
    )
    trainer.train()
    assert logged(trainer, "kl-cov/tokens_held") == [held]
