"""Times a step through `trl-ext train`, through `trl_ext.GRPOTrainer` and through TRL, each in a new process.

A step is timed from one call of the reward function to the next. So it includes all that a command does between steps.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise, product
from pathlib import Path

import trl

import trl_ext
from benchmarks.speed.measuring import DTYPE, GPU, now, peak_megabytes, table
from benchmarks.speed.workload import MODEL, ROLLOUTS, build_trainer, fixed_rewards, lora, question_rows, step_settings

INPUTS = {"small": {"prompts": 1, "new_tokens": 24}, "large": {"prompts": 5, "new_tokens": 128}}
FEATURES = {
    "lora": {"use_peft": True},
    "all-weights": {"activation_checkpointing": True},
    "top-p": {"use_peft": True, "temperature": 0.8, "top_p": 0.95},
    "plugins": {"use_peft": True, "plugins": ["edge-advantage", "clip-cov"]},
}
"""Keys of a recipe. TRL runs without the plugins."""
SIDES = TRL, CLASS, COMMAND = "TRL", "the class", "the command"
MICRO_BATCH = 2 * ROLLOUTS if GPU else 4
_STAMPS = "BENCH_STAMPS"
"""The environment variable that names the file of `stamped_rewards`."""

parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.interfaces", description=__doc__)
parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS), help="by default, both")
parser.add_argument("--features", nargs="+", choices=FEATURES, default=["lora"], help="by default, lora")
parser.add_argument("--data", type=Path, help="JSON Lines with a `question` in each; by default, generated problems")
parser.add_argument("--model", default=MODEL)
parser.add_argument("--steps", type=int, default=1, help="how many to time. A run has one more")


def stamped_rewards(completions, completion_ids, flat, **_):
    with open(os.environ[_STAMPS], "a") as file:
        print(now(), peak_megabytes(), statistics.mean(map(len, completion_ids)), file=file)
    return fixed_rewards(completions, flat)


def train_in_python(side, model, rows, new_tokens, use_peft=False, **settings):
    """Do what the recipe of `_command` does."""
    trainer_class = trl.GRPOTrainer if side == TRL else trl_ext.GRPOTrainer
    if side == TRL:
        settings.pop("plugins", None)
    settings |= {"reward_funcs": stamped_rewards, "peft_config": lora() if use_peft else None}
    trainer = build_trainer(trainer_class, model, rows, MICRO_BATCH, new_tokens, **settings)
    trainer.train()
    trainer.save_model()


def _command(side, options, settings, folder):
    """The arguments of `python` that train one side."""
    rows, module = question_rows(options, seed=0), "benchmarks.speed.interfaces"
    if side != COMMAND:
        arguments = side, options.model, rows, options.new_tokens
        return ["-c", f"from {module} import train_in_python; train_in_python(*{arguments}, **{settings})"]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = step_settings(len(rows), MICRO_BATCH, options.new_tokens) | {
        "model_name_or_path": options.model,
        "dtype": str(DTYPE).removeprefix("torch."),
        "dataset_name": str(folder / "data.jsonl"),
        "reward_funcs": [f"{module}.stamped_rewards"],
        "output_dir": str(folder / "run"),
    }
    if settings.get("use_peft"):
        recipe |= {"lora_r": lora().r, "lora_alpha": lora().lora_alpha, "lora_dropout": lora().lora_dropout}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | settings))
    return ["-m", "trl_ext", "train", str(folder / "recipe.yaml")]


def measure(side, options, settings):
    """The seconds of a step and of the whole process, the peak megabytes, and the tokens in a completion."""
    with tempfile.TemporaryDirectory() as folder:
        stamps, command = Path(folder, "stamps"), _command(side, options, settings, Path(folder))
        start = time.perf_counter()
        result = subprocess.run(
            [sys.executable, *command], env=os.environ | {_STAMPS: str(stamps)}, capture_output=True, text=True
        )
        whole = time.perf_counter() - start
        if result.returncode:
            sys.exit(f"{result.stdout}{result.stderr}\nTraining through {side} failed.")
        times, megabytes, tokens = zip(
            *(map(float, line.split()) for line in stamps.read_text().splitlines()), strict=True
        )
    for line in result.stdout.splitlines():
        if " is off: " in line:
            print(f"{side}: {line}", file=sys.stderr)
    step = statistics.median(later - earlier for earlier, later in pairwise(times))
    return step, whole, megabytes[-1], statistics.mean(tokens)


def _lines(options):
    for name, feature in product(options.inputs, options.features):
        sized, results = argparse.Namespace(**vars(options), **INPUTS[name]), {}
        for side in SIDES:
            results[side] = measure(side, sized, FEATURES[feature] | {"max_steps": options.steps + 1})
            step, whole, megabytes, tokens = results[side]
            figures = (
                f"{step:.2f}",
                f"{results[TRL][0] / step:.2f}×",
                f"{whole:.1f}",
                f"{megabytes:,.0f}",
                f"{tokens:.1f}",
            )
            yield [f"{name}, {feature}", side, *figures]


if __name__ == "__main__":
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1.")
    headers = "a step, seconds", "speed against TRL", "the whole process, seconds", "peak MB", "tokens in a completion"
    table(["input", "through", *headers], _lines(options))
