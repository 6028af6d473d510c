"""Running sums in the forms that some plugins need. Each function gives recipe keys, and makes the files they name."""

import json
import shutil
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders

from benchmarks.results.critics import PRAISE
from trl_ext import tasks

ROOT = Path("runs/results").resolve()


def in_lines() -> dict[str, Any]:
    """The same weights, but each digit is read as a line. So an answer is a list, or a row of sentences."""
    folder = shutil.copytree(tasks.located("task:running-sums"), ROOT / "lines", dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    line_ends = [decoders.Replace(digit, f"{digit}\n") for digit in string.digits]
    tokenizer.decoder = decoders.Sequence([*line_ends, decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    return {"model_name_or_path": str(folder), "reward_funcs": ["benchmarks/results/forms.py:lines_right"]}


def lines_right(completions: Sequence[str], answer: Sequence[str], **_: Any) -> list[float]:
    """The share of the answer's digits that stand in their line. Each line too many takes one away."""
    shares = []
    for completion, digits in zip(completions, answer, strict=True):
        lines = completion.split()
        right = sum(line == digit for line, digit in zip(lines, digits, strict=False))
        shares.append((right - len(lines[len(digits) :])) / len(digits))
    return shares


def praised() -> dict[str, Any]:
    """The held-out prompts with praise in front, as a model that `fcp` has trained needs them."""
    rows = [row | {"prompt": f"<EF>{PRAISE}</EF>{row['prompt']}"} for row in tasks.build("running-sums")["test"]]
    ROOT.mkdir(parents=True, exist_ok=True)
    (path := ROOT / "praised.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return {"eval_dataset_name": str(path)}
