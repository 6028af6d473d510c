"""The share of a step that the core and four plugins take, outside the model."""

import statistics

import trl_ext
from benchmarks.speed.measuring import own_time, table
from benchmarks.speed.workload import ROLLOUTS, train

PLUGINS = [
    "vade",
    {"replay": {"min_cache_to_replay": ROLLOUTS, "replay_strategy": "max_variance_k"}},
    "edge-advantage",
    "clip-cov",
]


def run(options):
    with own_time() as gauge:
        trainer, steps = train(
            options, trl_ext.GRPOTrainer, 0, ROLLOUTS, steps=options.repeats + 1, gauge=gauge, plugins=PLUGINS
        )
    assert not any(outcome.idle_reason for outcome in trainer.outcomes)
    plain = steps[0][0]  # replay adds its rows from the second step on
    own = statistics.median(seconds for _, _, seconds in steps[1:])
    table(
        ["own seconds, with replayed rows", "seconds of a step without them", "share"],
        [[f"{own:.3f}", f"{plain:.2f}", f"{own / plain:.2%}"]],
    )
