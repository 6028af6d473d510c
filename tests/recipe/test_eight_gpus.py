"""The recipe `eight-gpus` is planned without vLLM or a GPU, and trains when it is scaled down."""

import contextlib
import json
import re
import shlex
from functools import partial
from pathlib import Path

import pytest

from tests.helpers import paper_cases
from tests.helpers.vllm_server import standing_in
from trl_ext.cli import main
from trl_ext.runs.folder import RunFolder
from trl_ext.testing import tiny_model
from trl_ext.testing.agents import agent_tokenizer
from trl_ext.testing.training import run_on_two_ranks


@pytest.fixture
def local(tmp_path, monkeypatch):
    """Flags that replace the recipe's model and data with local ones."""
    monkeypatch.chdir(tmp_path)
    agent_tokenizer().save_pretrained("model")
    rows = [{"problem": f"What is {i + 2} - {i}?", "solution": r"\boxed{2}", "answer": "2"} for i in range(128)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["--model_name_or_path", "model", "--dataset_name", "rows.jsonl", "--eval_dataset_name", "rows.jsonl"]


def test_check_plans_it_and_counts_the_engines_memory(local, capsys, caplog):
    paper_cases.config_of("Qwen3-8B").save_pretrained("model")
    assert main(["check", "eight-gpus", *local]) == 0
    out = capsys.readouterr().out
    assert [message for message in caplog.messages if "GiB" in message or "vllm" in message] == [
        "use_vllm needs a package that this machine lacks. To train: pip install 'trl-ext[vllm]'"
    ]
    command = shlex.split(re.search(r"Start it with:\n(.*)", out)[1])
    assert {"processed_logprobs", "--return-sampling-mask", "--enable-scale-out"} <= set(command)
    assert "--enable-lora" not in command
    tokens = int(re.search(r"× ([\d,]+) tokens", out)[1].replace(",", ""))
    weights, cache = map(float, re.search(r"needs (\S+) GiB of weights, and (\S+) GiB of keys", out).groups())
    assert weights == pytest.approx(2 * 8.19e9 / 2**30, abs=0.1)
    assert cache == pytest.approx(1024 * tokens * (36 * 2 * 8 * 128 * 2) / 2**30, abs=0.1)

    colocated = ["--vllm_mode", "colocate", "--no_generate_ahead", "--vllm_tensor_parallel_size"]
    assert main(["check", "eight-gpus", *local, *colocated, "2", "--gpu_memory", "null"]) == 0
    assert f"Of its 48.0 GiB on each GPU, vLLM needs 7.6 GiB of weights, and {cache / 4:.0f}" in capsys.readouterr().out
    assert main(["check", "eight-gpus", *local, *colocated, "3"]) == 2
    assert main(["check", "eight-gpus", *local, "--use_peft", "--lora_r", "24"]) == 0
    assert "--enable-lora --max-lora-rank 32" in capsys.readouterr().out
    assert main(["train", "eight-gpus", *local]) == 2


def train_on_each_rank(folder, flags):
    with contextlib.chdir(folder), standing_in(tiny_model(), agent_tokenizer()) as server:
        server.script = lambda prompt, sample: rf"\boxed{{{2 + (sample % 2 or ' 0?' in prompt)}}}" + "." * sample
        return main(["train", "eight-gpus", *flags, "--vllm_server_base_url", server.url])


@pytest.mark.slow
def test_it_trains_on_two_ranks_when_scaled_down(local, tmp_path):
    tiny_model().save_pretrained("model")
    small = {"use_cpu": True, "bf16": False, "dtype": "float32", "max_steps": 3, "max_completion_length": 24}
    small |= {"generation_batch_size": 32, "gradient_accumulation_steps": 4, "eval_limit": 4, "top_k": 20}
    small |= {"learning_rate": 1e-3, "shuffle_dataset": False, "eval_every": 2, "save_steps": 2}
    flags = [*local, *(f"--{key}={value}" for key, value in small.items())]
    assert run_on_two_ranks(partial(train_on_each_rank, tmp_path, flags)) == [0, 0]
    run = RunFolder(Path("runs/eight-gpus"))
    assert (run.metadata["processes"], run.metadata["settings"]["top_p"]) == (2, 0.95)
    assert all(norm > 0 for norm in run.series["grad_norm"].values())
    assert run.series["lag/logp_difference"][1] == 0 < run.series["lag/logp_difference"][3]
    assert run.series["dynamic-sampling/groups_dropped"][1] == 1
    assert [summary["step"] for summary in run.evals] == [0, 2, 3]
