"""Measures `generate_ahead` against a stand-in vLLM server: the time of a step, and how well a run learns.

For the timing, the server waits as long as an update takes, as if it had GPUs of its own. For learning, it samples.
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
import transformers

from benchmarks.speed.measuring import table
from tests.helpers.vllm_server import SCRIPT, standing_in
from trl_ext import tasks
from trl_ext.cli import main
from trl_ext.testing import make_trainer, tiny_model

PLUGINS = {
    "no plugins": ([], {}),
    "`dynamic-sampling` and `edge-advantage`, with `top_p`": (
        ["dynamic-sampling", "edge-advantage"],
        {"top_p": 0.95, "top_k": 20},
    ),
    "`vade`, which chooses the prompts": (["vade"], {}),
}
_LENGTH = 200


def time_step(generation_seconds, generate_ahead, plugins, settings, steps=6):
    """The median seconds between two steps."""

    class Stamps(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            stamps.append(time.perf_counter())

    def describe(prompt, ids, body):  # the server's model must not take the trainer's cores
        logps = {"tokens": [f"token_id:{i}" for i in ids], "token_logprobs": [-4.0] * len(ids)}
        sets = [[i, *range(3, 12)] for i in ids]
        reported = logps | {"top_logprobs": [{}] * len(ids)}
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": reported, "sampling_mask": sets}

    stamps = []
    with standing_in() as server:
        server.load_weights, server._describe = lambda _: None, describe
        server.script = lambda _, sample: SCRIPT["a"][sample % 4].ljust(_LENGTH - 1, "abcdefgh"[sample])
        server.before_sampling = lambda: time.sleep(generation_seconds)
        make_trainer(
            [f"p{i}" for i in range(64)],
            model=tiny_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=6, head_dim=64),
            plugins=plugins,
            generate_ahead=generate_ahead,
            callbacks=[Stamps()],
            num_generations=8,
            gradient_accumulation_steps=4,
            activation_checkpointing=True,
            max_completion_length=_LENGTH,
            max_steps=steps,
            learning_rate=1e-6,
            **settings | server.settings,
        ).train()
    return statistics.median(later - earlier for earlier, later in pairwise(stamps))


def time_steps():
    update = time_step(0, False, [], {})
    for name, (plugins, settings) in PLUGINS.items():
        without, ahead = (time_step(update, is_on, plugins, settings) for is_on in (False, True))
        yield [name, f"{update:.2f}", f"{without:.2f}", f"{ahead:.2f}", f"{without / ahead:.2f}×"]


def learn(seed, generate_ahead, flags):
    """The held-out pass@1 of the recipe `proving-ground`, before and after training."""
    folder = tasks.resolve_model_path("task:running-sums")
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    with standing_in(model, tokenizer) as server, tempfile.TemporaryDirectory() as output:
        server.script = None
        keys = server.settings | {
            "output_dir": output,
            "seed": seed,
            "generate_ahead": generate_ahead,
            "eval_every": 64,
        }
        assert not main(["train", "proving-ground", *(f"--{key}={value}" for key, value in keys.items()), *flags])
        evals = map(json.loads, Path(output, "evals.jsonl").read_text().splitlines())
        return [summary["overall"]["pass@1"]["mean"] for summary in evals]


def compare_learning(seeds, flags):
    for generate_ahead in (False, True):
        starts, ends = zip(*(learn(seed, generate_ahead, flags) for seed in range(1, seeds + 1)), strict=True)
        figures = (
            f"{statistics.mean(starts):.3f}",
            ", ".join(f"{end:.3f}" for end in ends),
            f"{statistics.mean(ends):.3f}",
        )
        yield [str(generate_ahead).lower(), *figures]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.generate_ahead", description=__doc__)
    parser.add_argument("part", choices=("time", "learning"))
    parser.add_argument("--seeds", type=int, default=3)
    options, recipe_flags = parser.parse_known_args()
    torch.set_num_threads(1)
    if options.part == "time":
        table(["run", "generation, seconds", "a step without, seconds", "with", "speed"], list(time_steps()))
    else:
        lines = list(compare_learning(options.seeds, recipe_flags))
        table(["generate_ahead", "pass@1 before", "after, by seed", "mean"], lines)
