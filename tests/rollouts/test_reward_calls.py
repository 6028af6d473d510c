"""Reward functions within a trainer: what they may return, and what they see of a model's reasoning."""

import functools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from trl.rewards import accuracy_reward, reasoning_accuracy_reward, think_format_reward

from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.rewards import answer_format, exact_answer, math_answer
from trl_ext.testing import Recorder, make_trainer

SCRIPT = {"a": ["y", "n", "y", "n"]}
CHAT = [{"role": "user", "content": "Q"}]
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}a:OPENING{% endif %}"
THOUGHTS = [r"\boxed{12}?</think>\boxed{14}", r"\boxed{14}?</think>12", r"Perhaps \boxed{14}. No,", "Hm.</think>14"]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (["1"] * 4, "'1' for a completion"),
        ([{"score": 1}] * 4, "{'score': 1} for a completion"),
        ([[1.0, 0.0]] * 4, r"\[1.0, 0.0\] for a completion"),
        (dict.fromkeys(range(4), 1.0), ".*not a list"),
        (1.0, "1.0, which is not a list"),
        (torch.tensor(1.0), ".*not a list"),
        (None, "None, which is not a list"),
        ([1.0] * 3, "3 scores for 4 completions"),
    ],
    ids=str,
)
def test_a_reward_that_returns_no_scores_is_named(output, words):
    def plain(**_):
        return output

    async def waiting(**_):
        return output

    for func, settings in [(plain, {"fast": False}), (waiting, {"plugins": [Recorder()]})]:
        with pytest.raises(UsageError, match=f"'{func.__name__}' returned {words}"):
            make_trainer(SCRIPT, reward_funcs=func, **settings).train()


def test_the_command_exits_with_2(recipe, capsys):
    path = recipe("reward_funcs: [bad.py:verdicts]")
    Path(path).with_name("bad.py").write_text("def verdicts(completions, **_): return ['good'] * len(completions)")
    assert main(["train", path]) == 2
    assert "'verdicts' returned 'good'" in " ".join(capsys.readouterr().err.split())


def test_arrays_tensors_bools_and_generators_are_scores():
    kinds = [np.array, torch.tensor, tuple, iter, lambda values: torch.tensor(values)[:, None].float()]
    funcs = [lambda completions, kind=kind, **_: kind([c == "y" for c in completions]) for kind in kinds]
    recorder = Recorder()
    make_trainer(SCRIPT, reward_funcs=funcs, plugins=[recorder]).train()
    assert [row.reward for row in recorder.drawn[0][0].rollouts] == [5, 0, 5, 0]


def scores(funcs, texts, opening="<think>\n", special=(), prompt=CHAT, response_template=None, **settings):
    """What each function gives to the texts, from a policy whose chat template ends with `opening`."""

    def rollout_func(prompts, trainer):
        ids = [tokenizer(text)["input_ids"] + [tokenizer.eos_token_id] for text in texts]
        return {"prompt_ids": [tokenizer(f"Qa:{opening}")["input_ids"]] * 4, "completion_ids": ids, "logprobs": None}

    rows = [{"prompt": prompt, "answer": "14", "solution": "14"}]
    if special:  # the scripted model knows only characters
        settings["rollout_func"] = rollout_func
    trainer = make_trainer(rows, lambda _, i, __: texts[i], reward_funcs=funcs, max_completion_length=80, **settings)
    tokenizer = trainer.processing_class
    tokenizer.chat_template = TEMPLATE.replace("OPENING", opening)
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    tokenizer.response_template = response_template
    trainer.model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trainer.train()
    return [list(trainer._logs["rewards"][name]) for name in trainer.reward_func_names]


@pytest.mark.parametrize("fast", [False, True])
def test_a_template_that_opens_the_reasoning(fast):
    seen = []

    def wrapper(completions, answer, **_):
        seen.extend(completion[0]["content"] for completion in completions)
        return math_answer(completions, answer)

    funcs = [wrapper, exact_answer, answer_format, functools.partial(think_format_reward)]
    assert scores(funcs, THOUGHTS, fast=fast) == [[1, 0, 0, 1], [1, 0, 0, 1], [1, 0, 0, 0], [1, 1, 0, 1]]
    assert seen == THOUGHTS  # users' functions get TRL's text
    assert type(pickle.loads(pickle.dumps(seen[0]))) is str


def test_a_plain_prompt_that_opens_the_reasoning():
    assert scores([math_answer, think_format_reward], THOUGHTS, prompt="Q<think>") == [[1, 0, 0, 1], [1, 1, 0, 1]]


@pytest.mark.parametrize(("opener", "closer"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
@pytest.mark.parametrize("in_prompt", [False, True])
def test_markers_that_decoding_drops(opener, closer, in_prompt):
    texts = [("" if in_prompt else opener) + text.replace("</think>", closer) for text in THOUGHTS]
    funcs = [math_answer, think_format_reward]
    assert scores(funcs, texts, opener if in_prompt else "", [opener, closer]) == [[1, 0, 0, 1], [1, 1, 0, 1]]


def test_reasoning_in_a_channel_of_its_own():
    switch = "<|end|><|start|>assistant<|channel|>final<|message|>"
    texts = ["<|channel|>analysis<|message|>" + text.replace("</think>", switch) for text in THOUGHTS]
    assert scores([exact_answer], texts, "", ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]) == [[1, 0, 0, 1]]


def test_reasoning_that_the_tokenizer_parses_out(monkeypatch):
    def grade(solution, content):
        return float(content == r"\boxed{14}"), "", ""

    monkeypatch.setattr("trl.rewards.accuracy_rewards._grader.grade", grade)  # its process is slow to start
    fields = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {"close": "<eos>"}}
    template = {"defaults": {"role": "assistant"}, "start_anchor": "a:", "fields": fields}
    funcs = [math_answer, think_format_reward, reasoning_accuracy_reward]
    assert scores(funcs, THOUGHTS, response_template=template) == [[1, 0, 0, 1], [1, 1, 0, 1], [1, 0, 0, 0]]


def own_format(completions, **_):
    return [float(completion[0]["content"].startswith("<think>")) for completion in completions]


@pytest.mark.parametrize(
    ("func", "texts", "opening", "words"),
    [
        (own_format, THOUGHTS, "<think>", "The prompt opens <think>"),
        (think_format_reward, ["14"] * 4, "<think></think>\n", "closes the reasoning in the prompt"),
        (math_answer, ["14"] * 4, "<think>", "raise max_completion_length"),
        (accuracy_reward, THOUGHTS, "<think>", "Use reasoning_accuracy_reward"),
        (math_answer, THOUGHTS, "<think>", None),
        (own_format, ["14"] * 4, "", None),
    ],
)
def test_a_reward_that_the_template_defeats_is_named_once(func, texts, opening, words, caplog, monkeypatch):
    monkeypatch.setattr("trl.rewards.accuracy_rewards._grader.grade", lambda *_: (1.0, "", ""))
    scores([func], texts, opening, max_steps=2)
    warnings = [message for message in caplog.messages if repr(func.__name__) in message]
    assert [words in message for message in warnings] == ([True] if words else [])
