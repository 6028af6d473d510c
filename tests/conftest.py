import json
import subprocess
import sys

import pytest

from trl_ext.testing import tiny_model, tiny_tokenizer

BASE = """
model_name_or_path: model
dataset_name: data.jsonl
prompt_column: question
reward_funcs: [rewards.py:first_token]
num_generations: 4
per_device_train_batch_size: 8
max_completion_length: 4
max_steps: 3
learning_rate: 1e-2
save_strategy: no
dtype: float32
"""
REWARDS = """
def first_token(completion_ids, **_):
    return [float(ids[0] % 3 == 0) for ids in completion_ids]
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Writes a recipe that extends a working one, in a folder other than the working directory."""
    folder = tmp_path / "project"
    model = tiny_model()
    model.generation_config.repetition_penalty = 1.1  # which TRL's settings override
    model.save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    rows = [json.dumps({"question": f"{i}+{i}=", "answer": 2 * i}) for i in range(4)]
    for name, text in {"data.jsonl": "\n".join(rows), "rewards.py": REWARDS, "working.yaml": BASE}.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(tmp_path)

    def write(text=""):
        (folder / "recipe.yaml").write_text(f"extends: working.yaml\noutput_dir: out\n{text}")
        return str(folder / "recipe.yaml")

    return write


@pytest.fixture
def on_two_ranks():
    """Runs a script under torchrun, on loopback."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
    launch += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
    return lambda *script: subprocess.run([*launch, *script], check=True, timeout=600)
