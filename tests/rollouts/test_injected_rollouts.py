"""Rows that plugins write from a text: they start and end as the policy's own do, and are whole or left out."""

from importlib import resources

import pytest

from tests.helpers.chat_templates import CHAT, with_template
from trl_ext import Plugin, UsageError
from trl_ext.testing import Recorder, make_trainer, relative_error, tiny_tokenizer, weight_update

WRONG = ["n", "no", "nah", "nix"]
REPLACE = {"reflect": 0, "inject": 0, "replace": 1}
WRITERS = {
    "luffy": {},
    "rlep": {},
    "tempsamp": {},
    "ahpo": {},
    "edge-correction": REPLACE,
    "expo": {"answer_template": "{answer}"},
    "rltf": {"mode": "feedback_modelling", "critic": {"type": "template", "template": "{solution}"}},
}


def wrong(prompt, sample, _):
    return WRONG[sample % 4]


def written_rows(recorder, name):
    rows = [row for group in recorder.trained[0] for row in group.rollouts if row.origin == name]
    return [row for row in rows if row.text not in WRONG]


def gemma():
    turns = "{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    template = turns + "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    return with_template(template, ["<start_of_turn>", "<end_of_turn>"], ["<end_of_turn>"])


@pytest.mark.parametrize("name", WRITERS)
def test_a_written_row_ends_in_the_templates_end_of_turn(name):
    recorder, parts = Recorder(), gemma()
    rows = [{"prompt": CHAT, "solution": "yes"}]
    make_trainer(rows, wrong, plugins=[{name: WRITERS[name]}, recorder], **parts).train()
    endings = {parts["processing_class"].decode(row.completion_ids[-1:]) for row in written_rows(recorder, name)}
    assert endings == {"<end_of_turn>"}


def luffys_row(prompt, solution, parts):
    recorder = Recorder()
    settings = {"reward_funcs": lambda completions, **_: [0.0] * len(completions), "max_completion_length": 40}
    make_trainer([{"prompt": prompt, "solution": solution}], plugins=["luffy", recorder], **settings, **parts).train()
    (row,) = written_rows(recorder, "luffy")
    assert row.finished
    return parts["processing_class"].decode(row.completion_ids)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("a", "yes<eos>"), ("<start_of_turn>user\na<end_of_turn>\n<start_of_turn>model\n", "yes<end_of_turn>")],
)
def test_plain_text_ends_in_the_end_token_unless_it_is_a_rendered_chat(prompt, expected):
    assert luffys_row(prompt, "yes", gemma()) == expected


@pytest.mark.parametrize(
    ("template", "control", "stops", "solution", "expected"),
    [
        ("gemma3", ["<start_of_turn>"], ["<end_of_turn>"], "yes", "yes<end_of_turn>"),
        ("llama3", ["<|start_header_id|>", "<|end_header_id|>"], ["<|eot_id|>"], "yes", "yes<|eot_id|>"),
        ("phi3", ["<|user|>", "<|assistant|>"], ["<|end|>"], "yes", "yes<|end|>"),
        ("glm4moe", ["<|assistant|>"], ["<|user|>"], "yes", "yes<|user|>"),
        ("qwen3", ["<|im_start|>"], ["<|im_end|>"], "<think>a</think>b", "<think>a</think>b<|im_end|>"),
        ("qwen3_5_think", ["<|im_start|>"], ["<|im_end|>"], "<think>\na</think>b", "a</think>b<|im_end|>"),
        ("qwen3_5_think", ["<|im_start|>"], ["<|im_end|>"], "yes", "\n</think>\n\nyes<|im_end|>"),
        (
            "gptoss",
            ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"],
            ["<|return|>"],
            "yes",
            "<|channel|>final<|message|>yes<|return|>",
        ),
    ],
)
def test_a_row_is_a_turn_of_the_real_template(template, control, stops, solution, expected):
    file = resources.files("trl") / "chat_templates" / f"{template}.jinja"
    if not file.is_file():
        pytest.skip("this TRL does not ship that template")
    assert luffys_row(CHAT, solution, with_template(file.read_text("utf-8"), control + stops, stops)) == expected


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("length", "fits"), [(11, True), (12, False)])
def test_a_text_that_does_not_fit_is_left_out_and_counted(name, length, fits, logged, caplog):
    recorder, text = Recorder(), "y" * length
    rows = [{"prompt": "a", "solution": text, "answer": text}]

    def script(prompt, *place):  # expo's explanation has room for its end token alone
        return "" if "The final answer is" in prompt else wrong(prompt, *place)

    trainer = make_trainer(rows, script, plugins=[{name: WRITERS[name]}, recorder])
    trainer.train()
    written = written_rows(recorder, name)
    assert bool(written) == fits
    assert all(row.finished and row.text.endswith(text) for row in written)
    assert bool(logged(trainer, f"{name}/texts_too_long")) != fits
    assert ("longer than max_completion_length (12)" in caplog.text) != fits


@pytest.mark.parametrize("name", ["luffy", "rlep", "tempsamp", "edge-correction"])
@pytest.mark.parametrize(("solution", "warns"), [("so y", True), ("yes", False)])
def test_solutions_that_the_reward_rejects_get_a_warning(name, solution, warns, caplog):
    make_trainer([{"prompt": "a", "solution": solution}], wrong, plugins=[{name: WRITERS[name]}]).train()
    assert ("Check that 'solution' states its answer" in caplog.text) == warns


def test_of_several_solutions_those_that_fit_are_used():
    recorder, rows = Recorder(), [{"prompt": "a", "solution": ["y" * 20, "yes", "y" * 30, "yep"]}]
    make_trainer(rows, wrong, plugins=["rlep", recorder]).train()
    assert [row.text for row in written_rows(recorder, "rlep")] == ["yes", "yep"]


def test_the_summary_blames_the_limit_and_not_the_column():
    trainer = make_trainer([{"prompt": "a", "solution": "y" * 20}], wrong, plugins=["luffy"])
    trainer.train()
    assert trainer.outcomes[0].idle_reason == "its texts were longer than max_completion_length (12)"


def test_a_stump_that_an_outside_plugin_adds_is_not_trained_on():
    class Adds(Plugin):
        def edit_groups(self, groups, run):
            return [g.with_rollouts([*g.rollouts, run.rollout_from_text(g.prompt, "y" * 20)]) for g in groups]

    script = {"a": ["yes", "no", "n", "nah"]}
    update = weight_update(make_trainer(script, plugins=[Adds()]))
    assert relative_error(update, weight_update(make_trainer(script))) < 1e-4


def rollout_with_a_field(prompts, trainer):
    tokenizer = tiny_tokenizer()
    completions = [tokenizer(f"{WRONG[i % 4]}<eos>")["input_ids"] for i in range(len(prompts))]
    ids = {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}
    return ids | {"passed": [0.0] * len(prompts)}


def luffy_under_a_rollout_func(reward):
    rows = [{"prompt": "a", "solution": "yes"}]
    return make_trainer(rows, plugins=["luffy"], rollout_func=rollout_with_a_field, reward_funcs=reward)


@pytest.mark.parametrize(
    "reward", [lambda passed, **_: passed, lambda **given: [float(bool(value)) for value in given["passed"]]]
)
def test_a_field_that_a_written_row_lacks_is_named(reward, caplog):
    luffy_under_a_rollout_func(reward).train()
    assert "a reward gets None as their 'passed'" in caplog.text


def test_it_is_named_if_the_reward_raises_too():
    with pytest.raises(UsageError, match=r"TypeError.*None as their 'passed'"):
        luffy_under_a_rollout_func(lambda passed, **_: [2 * value for value in passed]).train()


def test_a_field_that_no_reward_needs_is_not(caplog):
    trainer = luffy_under_a_rollout_func(lambda completions, **_: [float(text == "yes") for text in completions])
    assert weight_update(trainer).any()
    assert "passed" not in caplog.text
