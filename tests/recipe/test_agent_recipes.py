"""Recipes that name tools, an environment or a rollout function, through every command."""

import json
from pathlib import Path

import datasets
import pytest

from trl_ext.api.episodes import decode_solution_turns
from trl_ext.cli import main
from trl_ext.runs.folder import RunFolder
from trl_ext.testing import tiny_image
from trl_ext.testing.agents import tiny_processor, tiny_vision_model, tool_calling_model, tool_calling_tokenizer

CODE = '''
def add(n: int) -> int:
    """Add one.

    Args:
        n: To what.
    """
    return n + 1

def undocumented(n: int) -> int:
    return n

def called(completions, **_):
    return [float(any(message["role"] == "tool" for message in messages)) for messages in completions]

class Counter:
    def reset(self, **row):
        self.calls = 0
        return " Count!"

    def add(self, n: int) -> int:
        """Count a call.

        Args:
            n: Anything.
        """
        self.calls += 1
        return self.calls

    def get_reward(self):
        return float(self.calls > 0)

class Choosy(Counter):
    def reset(self, level, **row):
        pass

class Unready:
    pass

def two_turns(prompts, trainer):
    import torch

    ids = [[*torch.randint(5, 90, (2,)).tolist(), 7, 7, *torch.randint(5, 90, (1,)).tolist(), 1] for _ in prompts]
    return {
        "prompt_ids": [trainer.processing_class(prompt)["input_ids"] for prompt in prompts],
        "completion_ids": ids,
        "logprobs": None,
        "env_mask": [[1, 1, 0, 0, 1, 1]] * len(prompts),
        "turn_rewards": [[float(row[0] % 3 == 0), 0.0] for row in ids],
    }
'''
KINDS = {
    "tools": "tools: [code.py:add]\nreward_funcs: [code.py:called]\ntool_timeout: 30",
    "environment": "environment_factory: code.py:Counter\nreward_funcs: []",
    "rollout_func": "rollout_func: code.py:two_turns",
}
SHOWN = {
    "tools": ["Tools: add. A call may take 30 s", "u:0+0=<eos>a:"],
    "environment": ["Environment: Counter", "u:0+0= Count!<eos>a:"],
    "rollout_func": ["code.py:two_turns, which is not called here"],
}


@pytest.fixture
def agent_recipe(recipe):
    """As `recipe`, with a model that calls `add`."""
    for part in (tool_calling_model(), tool_calling_tokenizer()):
        part.save_pretrained("project/caller")
    Path("project/code.py").write_text(CODE)
    common = "model_name_or_path: caller\nmax_completion_length: 64\nlearning_rate: 1e-4\neval_dataset_name: data.jsonl"
    return lambda text: recipe(f"{common}\n{text}")


@pytest.mark.parametrize("kind", KINDS)
def test_check_train_and_eval(agent_recipe, kind, capsys):
    path = agent_recipe(f"{KINDS[kind]}\nplugins: [gigpo]")
    assert main(["check", path]) == 0
    output = capsys.readouterr().out
    assert [words for words in SHOWN[kind] if words not in output] == []

    assert main(["train", path]) == 0
    run = RunFolder(Path("out"))
    assert not run.metadata["outcomes"][0]["idle_reason"]
    assert max(len(row["turns"]) for group in run.groups for row in group["rows"]) > 1
    assert Path("out/model.safetensors").read_bytes() != Path("project/caller/model.safetensors").read_bytes()

    capsys.readouterr()
    assert main(["eval", "out", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert 0 < result["overall"]["pass@1"]["mean"] < 1
    assert result["rewards"][result["correctness_reward"]]["overall"]["mean"] >= result["overall"]["pass@1"]["mean"]
    means = [reward["overall"]["mean"] for reward in result["rewards"].values()]
    assert result["reward"]["overall"]["mean"] == pytest.approx(sum(means))


@pytest.mark.parametrize("kind", ["tools", "environment"])
def test_collected_episodes_are_played_again_as_solutions(agent_recipe, kind, capsys, caplog):
    path = agent_recipe(KINDS[kind])
    assert main(["collect", "project/caller", "--recipe", path, "-o", "solved.jsonl", "--samples", "16"]) == 0
    solutions = [
        text for line in Path("solved.jsonl").read_text().splitlines() for text in json.loads(line)["solution"]
    ]
    assert solutions
    assert all("[add " in decode_solution_turns(text)[0] for text in solutions)

    assert main(["train", path, "--dataset_name", "solved.jsonl", "--plugins", "rlep"]) == 0
    added = [row for group in RunFolder(Path("out")).groups for row in group["rows"] if row["origin"] == "rlep"]
    assert all(row["correct"] for row in added)
    assert max(len(row["turns"]) for row in added) > 1
    assert "struct" not in caplog.text


def test_an_environment_needs_no_data(agent_recipe, capsys):
    path = agent_recipe(f"{KINDS['environment']}\ndataset_name:\nprompt_column: prompt\nplugins: [rloo]")
    assert main(["train", path]) == 0
    assert {group["prompt"] for group in RunFolder(Path("out")).groups} == {"u: Count!<eos>a:"}
    assert main(["check", path, "--output_dir", "other", "--plugins", "vade"]) == 2
    assert "must choose or recognise tasks" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("tools: [add]", "Write file.py:add"),
        ("tools: [code.py:undocumented]", "cannot be described to the model"),
        ("tools: [code.py:add]\nenvironment_factory: code.py:Counter", "Two tools are named 'add'"),
        ("tools: [code.py:add]\ntool_timeout: 0", "tool_timeout is 0"),
        ("tools: [code.py:add]\nplugins: [hbpo]", "'hbpo' does not work with tools"),
        ("environment_factory: code.py:Unready", "has no `reset`"),
        ("environment_factory: code.py:Choosy", "'level'"),
        ("environment_factory: {a: code.py:Counter}", "'environment'"),
        ("rollout_func: code.py:add", "must take two arguments"),
    ],
)
def test_a_fault_is_named_before_the_weights_load(agent_recipe, keys, words, capsys):
    assert main(["check", agent_recipe(keys)]) == 2
    assert words in capsys.readouterr().err


def test_a_chat_template_without_tools_is_refused_with_the_cure(agent_recipe, capsys):
    assert main(["check", agent_recipe(KINDS["tools"]), "--model_name_or_path", "project/model"]) == 2
    assert "save a copy with a template that TRL knows" in capsys.readouterr().err


def test_a_recipe_with_images_trains_with_a_plugin_and_is_evaluated(recipe):

    for part in (tiny_vision_model(), tiny_processor()):
        part.save_pretrained("project/seer")
    rows = [{"question": f"q{i}", "image": tiny_image(i)} for i in range(4)]
    datasets.Dataset.from_list(rows).to_parquet("project/seen.parquet")
    keys = "model_name_or_path: seer\ndataset_name: seen.parquet\neval_dataset_name: seen.parquet\neval_accuracy: true"
    assert main(["train", recipe(f"{keys}\ngeneration_kwargs: {{suppress_tokens: [103]}}\nplugins: [rloo]")]) == 0
    run = RunFolder(Path("out"))
    assert [0 < entry["overall"]["pass@1"]["mean"] < 1 for entry in run.evals] == [True, True]
    assert all("[image]" in group["prompt"] for group in run.groups)
