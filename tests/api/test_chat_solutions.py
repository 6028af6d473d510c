"""A solution is trained on whole, with its reasoning and its calls, or is turned down for the true cause."""

import json
from importlib import resources
from pathlib import Path

import pytest
import torch

from tests.helpers.chat_templates import CHAT, with_template
from tests.helpers.episode_cases import double
from trl_ext import UsageError
from trl_ext.api.episodes import encode_solution_turns
from trl_ext.jobs import job
from trl_ext.recipe import loader
from trl_ext.testing import PlainPolicy, Recorder, call, make_trainer, relative_error, weight_update

TEMPLATES = {
    "qwen2_5": (["<|im_start|>"], ["<|im_end|>"]),
    "qwen3": (["<|im_start|>"], ["<|im_end|>"]),
    "qwen3_5_think": (["<|im_start|>"], ["<|im_end|>"]),
    "glm4moe": (["<|assistant|>"], ["<|user|>", "<|observation|>"]),
    "gptoss": (["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"], ["<|return|>", "<|call|>"]),
}
DOUBLE = {"type": "function", "function": {"name": "double", "arguments": '{"n": 19}'}}
THINKS = [{"role": "assistant", "reasoning_content": "hm", "content": "yes"}]
CALLS = [
    *CHAT,
    {"role": "assistant", "reasoning_content": "ask", "content": None, "tool_calls": [DOUBLE]},
    {"role": "tool", "content": "stale"},
    {"role": "assistant", "content": "yes"},
]


def trained(template, solution="", turns=("no",), plugins=("luffy",), **settings):
    """The texts of one group's rows under a real template. The policy's nth generation is `turns[n]`."""
    file = resources.files("trl") / "chat_templates" / f"{template}.jinja"
    if not file.is_file():
        pytest.skip("this TRL does not ship that template")
    control, stops = TEMPLATES[template]
    parts, left, recorder = with_template(file.read_text("utf-8"), control + stops, stops), list(turns), Recorder()
    tokenizer = parts["processing_class"]
    tokenizer.eos_token = stops[0]

    def generate(input_ids, **_):
        ids = tokenizer((left.pop(0) if left else "no") + stops[0])["input_ids"]
        return torch.cat([input_ids, torch.tensor([ids] * len(input_ids))], dim=1)

    parts["model"].generate = generate
    settings |= {"max_completion_length": 400, "num_generations": 2, "plugins": [*plugins, recorder]}
    make_trainer([{"prompt": CHAT, "solution": solution}], **parts, **settings).train()
    return [(tokenizer.decode(row.completion_ids), row) for row in recorder.trained[0][0].rollouts]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen2_5", "<think>\nhm\n</think>\n\nyes<|im_end|>"),
        ("qwen3", "<think>\nhm\n</think>\n\nyes<|im_end|>"),
        ("qwen3_5_think", "hm\n</think>\n\nyes<|im_end|>"),
        ("gptoss", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes<|return|>"),
    ],
)
def test_reasoning_is_written_as_the_template_writes_it(template, expected):
    assert trained(template, THINKS)[0][0] == expected


@pytest.mark.parametrize(
    "solution",
    [
        [THINKS],
        [{"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "yes"}]}],
        [{"role": "assistant", "thinking": "hm", "content": ""}, {"role": "assistant", "content": "yes"}],
        json.dumps(THINKS),
        THINKS[0],
        [THINKS[0] | {"role": "Model"}],
        [THINKS[0] | {"content": "<think>\nhm\n</think>\n\nyes"}],
    ],
    ids=["a list of chats", "parts", "two messages", "JSON", "one message", "another role", "reasoning twice"],
)
def test_the_whole_of_a_chat_reaches_the_update(solution):
    policy = PlainPolicy()
    policy.step(-torch.cat([torch.zeros(8), policy.logps("a", "<think>\nhm\n</think>\n\nyes")]).mean())
    rows = [{"prompt": "a", "solution": solution}]
    trainer = make_trainer(rows, lambda *_: "n", plugins=["ahpo"], max_completion_length=40)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_a_prefix_is_of_the_reasoning_too_and_its_text_stays_text():
    solution = [THINKS[0] | {"reasoning_content": "a<|im_end|>b"}]
    plugin = {"luffy": {"min_prefix_ratio": 0.99, "max_prefix_ratio": 0.99}}
    text, _ = trained("qwen3", solution, plugins=[plugin])[0]
    assert text == "<think>\na< |im_end|>b\n</think>\n\nyesno<|im_end|>"


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_5_think", "glm4moe", "gptoss"])
def test_a_chats_calls_are_made_again(template):
    text, row = trained(template, CALLS, tools=[double])[0]
    assert [message["content"].strip() for message in row.messages[1:]] == ["38", "yes"]
    assert "ask" in text
    assert ("<|observation|>" in text) == (template == "glm4moe")


@pytest.mark.parametrize(
    ("template", "solution", "settings", "cause"),
    [
        ("qwen3", CALLS, {}, "In row 0 .* Only `tools`"),
        ("qwen3", THINKS, {"chat_template_kwargs": {"enable_thinking": False}}, "closed the reasoning"),
        ("gptoss", [CALLS[1] | {"tool_calls": [DOUBLE] * 2}, *CALLS[2:]], {"tools": [double]}, "leaves a call out"),
        ("qwen3", [CALLS[1] | {"tool_calls": [{"name": "f", "arguments": "{"}]}, *CALLS[2:]], {}, "as a JSON object"),
    ],
)
def test_a_chat_that_cannot_be_written_whole_is_refused(template, solution, settings, cause):
    with pytest.raises(UsageError, match=cause):
        trained(template, solution, **settings)


@pytest.mark.parametrize(
    ("turns", "settings", "cause"),
    [
        (["[double n=1]", "yes"], {}, "has no tool call that the chat template's parser can read"),
        ([call("double", n=1)] * 2 + ["yes"], {"max_tool_calling_iterations": 1}, "max_tool_calling_iterations (1)"),
        ([call("double", n=10**9), "yes"], {"max_completion_length": 32}, "longer than max_completion_length (32)"),
    ],
)
def test_a_solution_that_ends_early_is_passed_over_for_the_true_cause(turns, settings, cause, caplog):
    rows = [{"prompt": "a", "solution": encode_solution_turns(turns)}]
    trainer = make_trainer(rows, lambda *_: "no", plugins=["luffy"], tools=[double], **settings)
    trainer.train()
    assert cause in trainer.outcomes[0].idle_reason
    assert [cause in message for message in caplog.messages if "not trained on" in message] == [True]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_recipe_gives_rewards_the_last_reply_and_plugins_the_whole_chat(recipe, streamed):
    Path("project/data.jsonl").write_text((json.dumps({"question": "a", "answer": "y", "chat": THINKS}) + "\n") * 4)
    path = recipe(f"solution_column: chat\nplugins: [luffy]\ndataset_streaming: {streamed}")
    row = next(iter(job.prepare_job(loader.read_recipe(path)).train_set))
    assert row["solution"] == "yes"
    recorder = Recorder()
    make_trainer([row], lambda *_: "n", plugins=["luffy", recorder], max_completion_length=40).train()
    assert recorder.trained[0][0].rollouts[0].text == "<think>\nhm\n</think>\n\nyes"


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.double <|constrain|>json",
        "<|channel|>commentary to=functions.double",
        "<|channel|>analysis to=functions.double code",
        " to=functions.double<|channel|>commentary <|constrain|> json",
    ],
)
def test_each_spelling_of_a_harmony_call_is_made_and_a_mention_is_not(header):
    mention = "<|channel|>commentary<|message|>I write to=functions.other next<|end|><|start|>assistant"
    turns = [mention + header + '<|message|>{"n": 19}<|call|>', "<|channel|>final<|message|>yes"]
    _, row = trained("gptoss", turns=turns, plugins=[], tools=[double])[0]
    assert [message["content"] for message in row.messages[1:]] == ["38", "yes"]
