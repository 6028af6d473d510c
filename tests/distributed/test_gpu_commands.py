"""The commands on a GPU, each in the precision that a user would get."""

import json
import re
import socket
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from trl_ext.cli import main
from trl_ext.testing import check_plugin, relative_error
from trl_ext.testing.advisories import ADVISORIES
from trl_ext.testing.conformance import CHECKS

pytestmark = pytest.mark.filterwarnings("error:The Triton kernel", "error:Variable-length FlashAttention")
RUN = """
plugins: [vade, critique, replay: {min_cache_to_replay: 4}, dynamic-sampling, edge-advantage, clip-cov: {lower: 0}]
eval_dataset_name: data.jsonl
eval_accuracy: true
beta: 0.04
max_steps: 3
save_strategy: steps
save_steps: 1
logging_steps: 1
"""
PRECISIONS = {
    "mixed bf16": "",
    "mixed fp16": "fp16: true",
    "bf16 with LoRA": "dtype: bfloat16\nuse_peft: true",
    "4 bits": "dtype: bfloat16\nuse_peft: true\nload_in_4bit: true",
    "8 bits": "dtype: bfloat16\nuse_peft: true\nload_in_8bit: true",
}


def saved(folder):
    (file,) = Path(folder).glob("*model.safetensors")
    return torch.cat([tensor.double().flatten() for _, tensor in sorted(load_file(file).items())])


def last_forward_pass(folder):
    """What the last step logged of its rows and its loss, none of which rests on that step's backward pass."""
    entry = json.loads(Path(folder, "checkpoint-3", "trainer_state.json").read_text())["log_history"][-1]
    return {name: entry[name] for name in ("loss", "kl", "reward", "entropy", "num_tokens", "learning_rate")}


def assert_resumes(path):
    """Take the last step of the run in `out` again, several times, from the checkpoint before it.

    A GPU's backward pass adds in no fixed order, so even those repeats differ. That is the card's noise, and a fault of
    ours would be common to them all. So the forward pass must be the same, and the update as close as the repeats are.
    """
    repeats = [f"again-{number}" for number in range(3)]
    for folder in repeats:
        assert main(["train", path, "--output_dir", folder, "--resume_from_checkpoint", "out/checkpoint-2"]) == 0
        assert last_forward_pass(folder) == pytest.approx(last_forward_pass("out"), rel=1e-5)
    start = saved("out/checkpoint-2")
    whole, *resumed = (saved(folder) - start for folder in ("out", *repeats))
    noise = max(relative_error(one, other) for one, other in combinations(resumed, 2))
    assert min(relative_error(update, whole) for update in resumed) <= 1e-4 + 2 * noise, f"the card's noise is {noise}"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed bf16", "bf16 with LoRA"])
def test_on_a_cpu_a_run_in_half_precision_resumes_exactly(recipe, precision):
    path = recipe(f"{RUN}use_cpu: true\nbf16: true\n{PRECISIONS[precision]}")
    assert main(["train", path]) == 0
    assert_resumes(path)
    assert torch.equal(saved("again-0"), saved("out"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_run_is_checked_trained_resumed_and_used(recipe, capsys, precision):
    if "bits" in precision:
        pytest.importorskip("bitsandbytes")
    path = recipe(RUN + PRECISIONS[precision])
    assert main(["check", path]) == 0
    assert "This machine's GPU has" in capsys.readouterr().out

    assert main(["train", path]) == 0
    assert "rows added" in capsys.readouterr().out
    assert_resumes(path)

    capsys.readouterr()
    assert main(["eval", "out", "--json"]) == 0
    assert 0 <= json.loads(capsys.readouterr().out)["overall"]["pass@1"]["mean"] <= 1
    assert main(["collect", "out", "-o", "kept.jsonl", "--samples", "8"]) == 0
    assert len(Path("kept.jsonl").read_text().splitlines()) == 4
    assert main(["diagnose", "out"]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("stack", ["fsdp", "deepspeed"])
def test_a_shipped_launcher_trains_on_one_gpu(recipe, stack):
    if stack == "deepspeed":
        pytest.importorskip("deepspeed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = f"accelerate_config: {stack}\nnum_processes: 1\nmain_process_port: {free.getsockname()[1]}\n"
    subprocess.run([sys.executable, "-m", "trl_ext", "train", recipe(RUN + launch)], check=True, timeout=300)
    assert 0 < relative_error(saved("out"), saved("project/model")) < 1


@pytest.mark.gpu
def test_runs_on_the_cpu_can_be_compared_beside_a_gpu(recipe):
    path = recipe("use_cpu: true\neval_dataset_name: data.jsonl\noptim: adamw_torch\nmax_steps: 2")
    assert main(["compare", path, "--against", "rloo", "--seeds", "2", "--jobs", "4"]) == 0


@pytest.mark.gpu
def test_a_plugin_can_be_checked_on_two_cpu_ranks_beside_a_gpu():
    check_plugin("rloo", skip={*CHECKS, *ADVISORIES} - {"two_ranks"})


@pytest.mark.gpu
def test_the_proving_ground_is_learned_in_bf16(tmp_path, capsys):
    settings = ["--use_cpu", "false", "--bf16", "true", "--eval_every", "64", "--output_dir", str(tmp_path / "run")]
    assert main(["train", "proving-ground", "--plugins", "ahpo", *settings]) == 0
    line = re.search(r"pass@1: ([\d.]+) at step 0, ([\d.]+) after", capsys.readouterr().out)
    assert float(line[2]) > float(line[1]) + 0.3
