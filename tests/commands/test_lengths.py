"""Prompts and solutions that do not fit are found before the first step."""

import json
import re
from pathlib import Path

import datasets
import pytest
import torch
import transformers

from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.testing import make_trainer, tiny_model, tiny_tokenizer, weight_update

LATE = ["a", "b", "c", "d", "e", "f" * 40]


def short(architecture):
    return tiny_model(architecture, max_position_embeddings=32)


def table(prompts, **more):
    return datasets.Dataset.from_dict({"prompt": prompts, "answer": ["y"] * len(prompts)} | more)


def right_then_wrong(prompt, sample, visit):
    return "yn"[sample % 2]


@pytest.mark.parametrize(
    ("dataset", "settings", "row"),
    [
        (table(LATE), {}, 5),
        (table(LATE), {"fast": False}, 5),
        (table(LATE), {"plugins": ["dynamic-sampling"]}, 5),
        (table(LATE).select([0, 1, 5, 2]), {}, 2),
        (table(LATE).to_iterable_dataset(), {}, 5),
        (
            table(list("abcdef")).with_transform(
                lambda b: b | {"prompt": [p.replace("f", "f" * 40) for p in b["prompt"]]}
            ),
            {},
            5,
        ),
        (table([[{"role": "user", "content": text[:27]}] for text in LATE]), {}, 5),  # too long only with the template
    ],
    ids=["plain", "TRL's loop", "a plugin", "selected", "a stream", "a transform", "chats"],
)
def test_a_late_prompt_past_a_table_of_positions_is_refused_before_the_first_step(dataset, settings, row):
    trainer = make_trainer(dataset, model=short("gpt2"), **{"max_steps": 3} | settings)
    with pytest.raises(UsageError, match=rf"1 of .* training prompts.* 32 tokens \(n_positions\).* Row {row} "):
        trainer.train()
    assert trainer.state.global_step == 0


def test_so_is_a_held_out_prompt():
    held_out = {"eval_dataset": {"hard": table(LATE)}, "eval_strategy": "steps"}
    with pytest.raises(UsageError, match=r"1 of 6 held-out hard prompts.* Row 5 "):
        make_trainer(LATE[:2], model=short("gpt2"), **held_out).train()


@pytest.mark.parametrize(
    ("architecture", "prompts", "steps", "warning"),
    [
        ("llama", LATE, 3, "positions that the model never learned"),
        ("gpt2", LATE, 2, "too short to reach that row"),
        ("gpt2", ["a", "b" * 21], 1, "no room for max_completion_length (12). Row 1 (counted from 0) has 21 tokens"),
        ("gpt2", ["a", "b" * 20], 1, None),
    ],
)
def test_a_run_that_can_work_is_only_warned(caplog, architecture, prompts, steps, warning):
    trainer = make_trainer(prompts, right_then_wrong, model=short(architecture), max_steps=steps)
    assert weight_update(trainer).any()
    warnings = [message for message in caplog.messages if "context" in message]
    assert [warning in message for message in warnings] == ([True] if warning else [])


@pytest.mark.parametrize("settings", [{}, {"fast": False}, {"plugins": ["rloo"]}])
def test_completions_stop_at_the_end_of_a_table_of_positions(logged, settings):
    trainer = make_trainer(["a", "b" * 28], model=short("gpt2"), **settings)
    trainer.train()
    assert logged(trainer, "completions/max_length") == [4]


def test_a_prompt_beyond_what_was_read_of_a_stream_gets_a_message(monkeypatch):
    monkeypatch.setattr("trl_ext.preflight.lengths._FIRST_ROWS", 2)
    with pytest.raises(UsageError, match="At step 2 a prompt has 40 tokens"):
        make_trainer(table(LATE).to_iterable_dataset(), model=short("gpt2"), max_steps=3).train()


def write(path, prompts, **more):
    rows = table(prompts, **more).rename_column("prompt", "question")
    Path("project", path).write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset_name: late.jsonl", "1 of 6 training prompts (16.7%), the model's context of 32 tokens"),
        ("eval_dataset_name: late.jsonl\neval_accuracy: true", "1 of 6 held-out prompts"),
        (
            "dataset_name: late.jsonl\nuse_vllm: true\nvllm_mode: colocate\nvllm_max_model_length: 24",
            "maximum length of 24 tokens (vllm_max_model_length)",
        ),
    ],
)
def test_a_recipe_is_refused_before_weights_load(recipe, capsys, monkeypatch, command, text, message):
    short("gpt2").config.save_pretrained("project/model")
    write("late.jsonl", LATE)
    monkeypatch.setattr("trl_ext.jobs.model.find_spec", lambda package: True)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *a, **k: pytest.fail("weights loaded"))
    assert main([command, recipe(text)]) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert message in error
    assert "Row 5 (counted from 0) has 40 tokens" in error


def test_held_out_rows_past_eval_limit_are_not_refused(recipe):
    short("gpt2").config.save_pretrained("project/model")
    write("late.jsonl", LATE)
    assert main(["check", recipe("eval_dataset_name: late.jsonl\neval_accuracy: true\neval_limit: 5")]) == 0


@pytest.mark.parametrize(("command", "more"), [("check", ""), ("train", ""), ("train", "eval_strategy: epoch")])
def test_each_warning_comes_once(recipe, caplog, command, more):
    short("llama").save_pretrained("project/model")
    write("late.jsonl", LATE, solution=["yes", "yes", "yes", "yes!", "yes!", None])
    data = "dataset_name: late.jsonl\neval_dataset_name: late.jsonl\neval_accuracy: true\neval_samples: 1"
    assert main([command, recipe(f"{data}\nplugins: [luffy]\nmax_steps: 1\n{more}")]) == 0
    for words in ("1 of 6 training prompts", "1 of 6 held-out prompts", "(4) is too short for 2 of 5 solutions (40%)"):
        assert caplog.text.count(words) == 1


def test_the_trainer_says_when_no_solution_fits(caplog):
    rows = [{"prompt": prompt, "solution": ["y" * 12, "y" * 20]} for prompt in "ab"]  # the end token counts
    make_trainer(rows, right_then_wrong, plugins=["luffy"]).train()
    assert "max_completion_length (12) is too short for 4 of 4 solutions (100%)" in caplog.messages[0]
    assert "None fits, so luffy will have no solution to train on" in caplog.messages[0]
    assert "takes 21 tokens" in caplog.messages[0]


def test_a_large_dataset_is_measured_from_few_rows(caplog, monkeypatch):
    calls, tokenize = [], type(tiny_tokenizer()).__call__
    monkeypatch.setattr(type(tiny_tokenizer()), "__call__", lambda *a, **k: calls.append(1) or tokenize(*a, **k))
    prompts = ["a", "b", "c", "d" * 25] * 25_000
    prompts[77_777] = "e" * 40
    make_trainer(table(prompts), right_then_wrong, model=short("llama")).train()
    assert re.search(r"about 25% of the training prompts.* Row 77,777 ", caplog.text)
    assert len(calls) < 3000


def test_the_architectures_that_are_refused_do_fail_past_their_context(request):
    from trl_ext.backend.tokenization import _POSITION_TABLES, find_context_limit

    args = make_trainer(["a"]).args
    for name in sorted(_POSITION_TABLES) if request.config.getoption("--all") else ["gptj", "mpt", "opt"]:
        settings = {"vocab_size": 9, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        settings |= {"pad_token_id": 0, "rotary_dim": 4, "decoder_layers": 1, "attention_types": [[["global"], 2]]}
        settings["decoder_attention_heads"] = 4
        settings["max_seq_len" if name == "mpt" else "max_position_embeddings"] = 16
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **settings))
        assert find_context_limit(model.config, args).tokens == 16
        model(torch.full((1, 14), 5))
        with pytest.raises((IndexError, RuntimeError)):
            model(torch.full((1, 17), 5))


def test_scaled_rotary_positions_lengthen_the_context(caplog):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 32}
    model = tiny_model(max_position_embeddings=32, rope_parameters=rope)
    make_trainer(["a", "b" * 60], right_then_wrong, model=model).train()
    assert "context of 64 tokens" in caplog.text
