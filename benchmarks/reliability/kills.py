"""Kills training at random moments, and checks that each resumed run ends with the unbroken run's weights.

Run it as `python -m benchmarks.reliability.kills [COUNT [RUN ...]]`, with a RUN of `RECIPES`. Every other kill
waits for a save to be under way.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from trl_ext.checkpoint import manifest
from trl_ext.utils import distributed

SHARED = """
model_name_or_path: model
dataset_name: data.jsonl
reward_funcs: [rewards.py:by_chance]
use_cpu: true
dtype: float32
num_generations: 4
per_device_train_batch_size: 8
num_iterations: 2
max_steps: 12
activation_checkpointing: false
save_steps: 1
save_total_limit: 1
"""
RECIPES = {
    "one-turn": """
learning_rate: 1e-2
max_completion_length: 4
plugins:
  - vade
  - vcrl: {threshold: 0.3}
  - replay: {min_cache_to_replay: 4}
  - spear: {replay_size: 2}
  - kl-cov: {ratio: 0.1}
""",
    "teacher": """
learning_rate: 1e-2
max_completion_length: 4
plugins:
  - sdpo: {solution_template: "{solution}"}
""",
    "further-steps": """
learning_rate: 1e-2
max_completion_length: 4
plugins:
  - pipo: {window: 2}
  - humanline: {sync_every: 3}
""",
    "agent": """
environment_factory: trl_ext.testing:Tally
correctness_reward: Tally
learning_rate: 1e-4 # more would make this model forget its calls
max_completion_length: 64
max_tool_calling_iterations: 3
plugins: [arpo, gigpo]
""",
}
REWARDS = "def by_chance(completion_ids, **_): return [float(ids[0] % 3 == 0) for ids in completion_ids]"


def _prepare(home: Path, run: str) -> None:
    from trl_ext.testing import agents, tiny_model, tiny_tokenizer

    parts = (
        (agents.tool_calling_model(), agents.tool_calling_tokenizer())
        if run == "agent"
        else (tiny_model(), tiny_tokenizer())
    )
    for part in parts:
        part.save_pretrained(home / "model")
    rows = "".join(json.dumps({"prompt": f"q{i}"}) + "\n" for i in range(5))
    for name, text in {"recipe.yaml": SHARED + RECIPES[run], "rewards.py": REWARDS, "data.jsonl": rows}.items():
        (home / name).write_text(text)


def _train(output: Path, flag: str) -> None:
    from trl_ext.cli import main

    with output.with_suffix(".log").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    sys.exit(main(["train", str(output.parent / "recipe.yaml"), "--output_dir", str(output), flag]))


def _start(target, *arguments):
    context = distributed.get_process_context(["trl_ext.jobs.job", "trl_ext.recipe.launch", "trl_ext.testing"])
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


def _launch(output: Path):
    """As a job would be started again: from a whole checkpoint if there is one. Returns once training has begun."""
    resumable = any(not manifest.verify_checkpoint(path) for path in manifest.list_checkpoints(output))
    process = _start(_train, output, "--resume_from_checkpoint" if resumable else "--overwrite_output_dir")
    while process.is_alive() and not (output / "run.json").exists():
        time.sleep(0.005)
    return process


def _finish(process, output: Path) -> bytes:
    process.join()
    if process.exitcode:
        raise SystemExit(output.with_suffix(".log").read_text())
    return (output / "model.safetensors").read_bytes()


def _is_saving(output: Path) -> bool:
    return any(not (path / manifest.MANIFEST_NAME).exists() for path in manifest.list_checkpoints(output))


def main(count: int, run: str) -> None:
    rng, moments = random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        _start(_prepare, home, run).join()
        process, start = _launch(home / "unbroken"), time.monotonic()
        expected, seconds = _finish(process, home / "unbroken"), time.monotonic() - start
        if expected == (home / "model" / "model.safetensors").read_bytes():
            raise SystemExit("The unbroken run did not move the weights.")
        outcomes = json.loads((home / "unbroken" / "run.json").read_text())["outcomes"]
        if run != "one-turn" and any(outcome["idle_reason"] for outcome in outcomes):
            raise SystemExit(f"A plugin had no effect, so its state is not put to the test: {outcomes}")
        for trial in range(10 * count):
            if moments.total() == count:
                break
            output = home / f"run-{trial}"
            process = _launch(output)
            time.sleep(rng.uniform(0, seconds))
            while moments.total() % 2 and process.is_alive() and not _is_saving(output):
                time.sleep(0.0005)
            process.kill()
            process.join()
            if process.exitcode != -signal.SIGKILL:  # it had finished already
                continue
            moments["in a save" if _is_saving(output) else "elsewhere"] += 1
            if _finish(_launch(output), output) != expected:
                raise SystemExit(f"After kill number {moments.total()}, the resumed run ended with other weights.")
    if moments.total() < count:
        raise SystemExit(f"Only {moments.total()} kills met a running job.")
    print(f"{run}: {count} kills, {moments['in a save']} in a save. Every resumed run has the unbroken run's weights.")


if __name__ == "__main__":
    for name in sys.argv[2:] or RECIPES:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 50, name)
