"""What a run records, and `trl-ext eval` on it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from trl_ext.cli import main
from trl_ext.errors import UsageError
from trl_ext.runs import folder
from trl_ext.runs.folder import RunFolder
from trl_ext.testing import tiny_tokenizer, weights

EVALUATED = "eval_dataset_name: data.jsonl\neval_every: 2\neval_samples: 4\neval_by: [answer]\nlogging_steps: 1\n"
EDITOR = """
import torch
from trl_ext import Plugin, Request

class Editor(Plugin):
    def edit_groups(self, groups, run):
        first = groups[0]
        told = run.rollout_from_text(first.prompt, "ab").replace(meta={"critique": "why"})
        hinted = run.generate([Request(first.prompt, prefix=(6, 7, 8))])  # one token is left to generate
        return [first.with_rollouts([told, *hinted, *first.rollouts[1:]])]

    def shape_advantages(self, groups):
        return [g.with_rollouts([r.replace(advantage=r.advantage + 5) for r in g.rollouts]) for g in groups]

    def token_weights(self, tokens):
        return (torch.arange(tokens.mask.shape[1]) * 0.5).expand(tokens.mask.shape)
"""


def saved(name):
    return weights(transformers.AutoModelForCausalLM.from_pretrained(name))


@pytest.mark.parametrize("fast", [True, False])
def test_evaluation_leaves_training_as_it_was_and_tokens_are_counted(recipe, fast):
    noisy = "import random\ndef first_token(completions, **_): return [random.random() * 2 for _ in completions]"
    Path(recipe()).with_name("rewards.py").write_text(noisy)
    assert main(["train", recipe(f"fast: {fast}"), "--output_dir", "bare"]) == 0
    assert main(["train", recipe(f"fast: {fast}\nenv: {{A_KEY: hunter2}}\nhub_token: hunter2\n{EVALUATED}")]) == 0
    assert torch.equal(saved("bare"), saved("out"))
    run = RunFolder(Path("out"))
    assert [record["step"] for record in run.evals] == list(run.series["held_out/pass@4"]) == [0, 2, 3]
    assert run.series["generated_tokens"][3] == 8 * sum(run.series["completions/mean_length"].values())
    assert (run.seed, run.metadata["finished"], run.metadata["recipe"]["learning_rate"]) == (42, True, 0.01)
    assert run.metadata["versions"]["transformers"] == transformers.__version__
    assert not any("hunter2" in path.read_text() for path in Path("out").glob("*.json*"))
    logged = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in logged if "held_out/pass@1" in entry] == [2, 3]


def test_the_sample_shows_what_a_plugin_did_and_its_tokens_are_charged(recipe):
    path = recipe("plugins: [editor.py:Editor]\nmax_steps: 1\nshuffle_dataset: false\nlogging_steps: 1")
    Path(path).with_name("editor.py").write_text(EDITOR)
    assert main(["train", path]) == 0
    run = RunFolder(Path("out"))
    edited, dropped = run.groups
    assert [row["fate"] for row in dropped["rows"]] == ["dropped"] * 4
    assert [(row["origin"], row["fate"]) for row in edited["rows"]] == [
        *[("editor", "trained")] * 2,
        *[("policy", "trained")] * 3,
        ("policy", "replaced"),
    ]
    told = edited["rows"][0]
    assert (told["tokens"], told["weights"], told["notes"]) == (["a", "b", "<eos>"], [0, 0.5, 1], {"critique": "why"})
    assert told["advantage_before"] is None
    assert sum(row["advantage"] for row in edited["rows"][:5]) == pytest.approx(25)
    assert sum(row["advantage_before"] for row in edited["rows"][2:]) == pytest.approx(0)
    assert run.series["injected_tokens"][1] == 3 + 3
    assert run.series["generated_tokens"][1] == 8 * run.series["completions/mean_length"][1] + 1


def test_a_resumed_run_has_the_records_of_an_unbroken_one(recipe):
    path = recipe(f"{EVALUATED}max_steps: 4\nsave_strategy: steps\nsave_steps: 2\nplugins: [critique]")
    assert main(["train", path]) == 0
    shutil.copytree("out", "again", ignore=shutil.ignore_patterns("checkpoint-4"))
    with Path("again", folder.METRICS_FILE).open("a") as file:
        file.write('{"format": 1, "st')
    assert main(["train", path, "--output_dir", "again", "--resume_from_checkpoint"]) == 0
    whole, resumed = RunFolder(Path("out")), RunFolder(Path("again"))
    assert (resumed.evals, resumed.groups) == (whole.evals, whole.groups)
    for name in ("generated_tokens", "injected_tokens", "reward"):
        assert resumed.series[name] == whole.series[name]


@pytest.mark.parametrize("adapter", ["", "use_peft: true\nlearning_rate: 0.1"])
def test_eval_of_a_run_repeats_its_last_evaluation(recipe, capsys, adapter):
    assert main(["train", recipe(f"{EVALUATED}eval_batch_size: 16\neval_k: [3]\n{adapter}")]) == 0
    capsys.readouterr()
    assert main(["eval", "out", "--json"]) == 0
    first, *_, last = RunFolder(Path("out")).evals
    assert json.loads(capsys.readouterr().out)["by"] == last["by"] != first["by"]
    assert list(last["overall"]) == ["prompts", "pass@1", "pass@3"]


def test_an_earlier_run_is_kept_resumed_or_wholly_replaced(recipe, capsys):
    path = recipe("use_peft: true\nsave_strategy: steps")
    assert main(["train", path]) == 0
    first = Path("out/adapter_model.safetensors").read_bytes()
    assert main(["train", path]) == 2
    assert "holds an earlier run" in capsys.readouterr().err
    assert main(["train", path, "--resume_from_checkpoint"]) == 0  # there is no step left to take
    assert Path("out/adapter_model.safetensors").read_bytes() == first
    assert main(["train", path, "--overwrite_output_dir", "--model_name_or_path", "out/checkpoint-3"]) == 2
    assert main(["train", recipe(), "--overwrite_output_dir"]) == 0
    assert not [*Path("out").glob("adapter*"), *Path("out").glob("checkpoint*")]


def test_eval_of_a_bare_model_matches_greedy_decoding(recipe, capsys):
    recipe()
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained("project/model"), tiny_tokenizer()
    rows = []
    for i, prompt in enumerate(["a", "bc", "def"]):
        token = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1].argmax()
        rows.append({"prompt": prompt, "answer": int(token) + (i == 2), "kind": "[bold]" if i else "x"})
    Path("test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("r.py").write_text(
        "def same(completion_ids, answer, **_): return [c[0] == a for c, a in zip(completion_ids, answer)]"
    )
    flags = "--eval_dataset_name test.jsonl --reward_funcs r.py:same --eval_temperature 0 --max_completion_length 2"
    assert main(["eval", "project/model", *flags.split(), "--eval_by", "kind"]) == 0
    words = " ".join(capsys.readouterr().out.split())
    assert all(part in words for part in ("all 3 0.667", "kind = [bold] 2 0.500", "kind = x 1 1.000"))


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 2, "step": 1}\n', "newer trl-ext"), ('{"format": 1}\nstep\n', "line 2")]
)
def test_a_record_that_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / folder.METRICS_FILE).write_text(text)
    with pytest.raises(UsageError, match=message):
        folder.read_records(tmp_path / folder.METRICS_FILE)
