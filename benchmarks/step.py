"""A whole step at TRL's default LoRA dropout, generation included, and its peak memory."""

from functools import partial

import trl

import trl_ext
from benchmarks.measuring import GPU, alternate, table
from benchmarks.workload import ROLLOUTS, lora, train


def flatten_head_input(model):
    """On a CPU, a frozen head that is given a slice of the hidden states copies its weight once for each row."""
    head = model.get_output_embeddings()
    forward = head.forward
    head.forward = lambda hidden: forward(hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])


def measure(options, seed, **settings):
    adapter = lora(trl.ModelConfig.lora_dropout)
    trainer, [(seconds, megabytes, _)] = train(options, seed=seed, peft_config=adapter, **settings)
    return seconds, megabytes, trainer.state.log_history[0]["completions/mean_length"]


def best_micro_batch(options, trainer_class):
    """This also warms the side up."""
    rows = options.prompts * ROLLOUTS
    sizes = [size for size in ((16, 32, 64, 128) if GPU else (4, 8, 16)) if rows % size == 0]
    if GPU:
        measure(options, 0, trainer_class=trainer_class, micro_batch=sizes[0])  # compiles the kernels
    seconds = {size: measure(options, 0, trainer_class=trainer_class, micro_batch=size)[0] for size in sizes}
    print(
        f"{trainer_class.__module__}, seconds by micro-batch: { ({k: round(v, 1) for k, v in seconds.items()}) }\n",
        flush=True,
    )
    return min(seconds, key=seconds.get)


def run(options):
    stock, ours = (
        {"trainer_class": c, "micro_batch": best_micro_batch(options, c)}
        for c in (trl.GRPOTrainer, trl_ext.GRPOTrainer)
    )
    sides = {  # TRL does the same work whatever the rewards are
        "TRL": stock,
        "TRL, CPU slowdown removed": stock | {"prepare": flatten_head_input},
        "trl-ext, no flat group": ours,
        "trl-ext, half of the groups flat": ours | {"flat_share": 0.5},
    }
    if ours["micro_batch"] != stock["micro_batch"]:
        sides["trl-ext, no flat group, TRL's micro-batch"] = ours | {"micro_batch": stock["micro_batch"]}
    results = alternate({name: partial(measure, options, **side) for name, side in sides.items()}, options.repeats)
    plain, repaired = results["TRL"][0], results["TRL, CPU slowdown removed"][0]
    table(
        ["", "micro-batch", "seconds", "against TRL", "against the repaired TRL", "peak MB", "tokens a row"],
        [
            [
                name,
                sides[name]["micro_batch"],
                f"{s:.2f}",
                f"{plain / s:.2f}×",
                f"{repaired / s:.2f}×",
                f"{mb:,.0f}",
                f"{tokens:.0f}",
            ]
            for name, (s, mb, tokens) in results.items()
        ],
    )
