"""One small run that any plugin can take part in. As a script under torchrun, it runs every installed one."""

import os
import sys
import zlib
from pathlib import Path

import datasets
import torch

from trl_ext.engine.discovery import installed
from trl_ext.testing import make_trainer, weight_update

RANKS = int(os.environ.get("WORLD_SIZE", 1))
SHORT = 8  # steps, which span two epochs
OPTIONS = {  # only where a default assumes a far longer run
    "replay": {"min_cache_to_replay": 4},
    "spear": {"replay_size": 2, "warmup_batches": 4},
    "clip-cov": {"ratio": 0.05, "lower": 0.1},
    "edge-correction": {"max_tokens": 3, "interjection": "!"},
    "rltf": {
        "critic": {"type": "policy", "max_tokens": 3, "request": "{response}?"},
        "template": "{question}{critique}",
    },
    "critique": {"template": "{question}{response}{critique}", "critique_type": "simple"},
    "golf": {"template": "{question}{failures}", "failure_template": "{response}"},
    "bapo": {"positive_share": 0.6},
}
ROWS = [
    {"prompt": "q" * (i % 3 + 1) + str(i), "answer": "y", "solution": f"y{i}", "difficulty": i // 2} for i in range(5)
]


def mixed(prompts, completions, **_):
    """One prompt is always solved. The others are solved by their solutions, and by chance."""
    pairs = zip(prompts, completions, strict=True)
    return [float(p == "q0" or text[:1] == "y" or zlib.crc32(text.encode()) % 4 == 0) for p, text in pairs]


def trainer(*names, reward=mixed, data=lambda rows: rows, **settings):
    defaults = {
        "plugins": [{name: OPTIONS.get(name)} for name in names],
        "reward_funcs": reward,
        "max_completion_length": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2 // RANKS,
        "num_iterations": 2,
        "max_steps": 14,
        "learning_rate": 0.02,
    }
    return make_trainer(data(datasets.Dataset.from_list(ROWS)), **(defaults | settings))


if __name__ == "__main__":
    torch.save(
        {name: weight_update(trainer(name, max_steps=SHORT)) for name in installed()},
        Path(sys.argv[1], os.environ["RANK"]),
    )
    torch.distributed.destroy_process_group()
