"""A whole step at TRL's default LoRA dropout, generation included, and its peak memory."""

from functools import partial

import trl

import trl_ext
from benchmarks.speed.measuring import GPU, alternate
from benchmarks.speed.workload import ROLLOUTS, lora, train


def flatten_head_input(model):
    """On a CPU, a frozen head that is given a slice of the hidden states copies its weight once for each row."""
    head = model.get_output_embeddings()
    forward = head.forward
    head.forward = lambda hidden: forward(hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])


def one_step(options, seed, **settings):
    adapter = lora(trl.ModelConfig.lora_dropout)
    _, [(seconds, megabytes, _)] = train(options, seed=seed, peft_config=adapter, **settings)
    return seconds, megabytes


def trls_best_micro_batch(options):
    rows = options.prompts * ROLLOUTS
    sizes = [size for size in ((16, 32, 64, 128) if GPU else (4, 8)) if rows % size == 0]
    if GPU:  # compiles the kernels
        for trainer_class in (trl.GRPOTrainer, trl_ext.GRPOTrainer):
            one_step(options, 0, trainer_class=trainer_class, micro_batch=sizes[0])
    return min(sizes, key=lambda size: one_step(options, 0, trainer_class=trl.GRPOTrainer, micro_batch=size)[0])


def measure(options):
    """The seconds and peak megabytes of each side, at the micro-batch that suits TRL."""
    size = {"micro_batch": trls_best_micro_batch(options)}
    stock, ours = size | {"trainer_class": trl.GRPOTrainer}, size | {"trainer_class": trl_ext.GRPOTrainer}
    sides = {  # TRL does the same work whatever the rewards are
        "TRL": stock,
        "repaired TRL": stock | {"prepare": flatten_head_input},
        "no flat group": ours,
        "half flat": ours | {"flat_share": 0.5},
    }
    return alternate({name: partial(one_step, options, **side) for name, side in sides.items()}, options.repeats)
