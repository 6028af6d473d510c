"""The update alone, with all weights trained, on dictated rows whose prompts are three times their completions."""

import math
import random
from functools import partial

import trl

import trl_ext
from benchmarks.speed.measuring import GPU, alternate
from benchmarks.speed.workload import ROLLOUTS, train

MEAN_COMPLETION, SPREAD = 48, 0.4


def dictated(options, seed):
    """Random tokens, with log-normal lengths of completions. No group is flat."""
    draw = random.Random(seed)

    def ids(count):
        return draw.choices(range(100, 10_000), k=count)

    lengths = [draw.lognormvariate(0, SPREAD) for _ in range(options.prompts * ROLLOUTS)]
    scale = MEAN_COMPLETION * len(lengths) / sum(lengths)
    prompts = [ids(3 * MEAN_COMPLETION) for _ in range(options.prompts)]
    return {
        "prompt_ids": [prompt for prompt in prompts for _ in range(ROLLOUTS)],
        "completion_ids": [ids(math.ceil(scale * length - 0.5)) for length in lengths],
        "logprobs": None,
    }


def measure(options):
    """The seconds and peak megabytes of each side. The optimiser's step is included."""

    def side(trainer_class, seed):
        settings = {"peft_config": None, "rollout_func": lambda *_: dictated(options, seed)}
        _, steps = train(options, trainer_class, seed, 16 if GPU else 4, steps=2 if GPU else 1, **settings)
        return steps[-1][:2]

    sides = {"TRL": partial(side, trl.GRPOTrainer), "trl-ext": partial(side, trl_ext.GRPOTrainer)}
    return alternate(sides, options.repeats)
