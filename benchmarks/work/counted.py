"""The table of counted work. The tests hold each line to its limit."""

from benchmarks.speed.measuring import table
from benchmarks.work import batch_memory, counting, loss_counts, partial_rollouts, sampler_counts


def run(_):
    with_plugins = counting.positions_over_floor(plugins=("edge-advantage", "clip-cov"))
    worst = max(counting.positions_over_trls(paths, prompt) for paths in counting.CHOICES for prompt in (10, 200))
    largest = max(counting.work().passes) / max(counting.work(paths=None).passes)
    stock_positions, stock_pairs = counting.positions_over_floor(paths=None), counting.pairs_over_needed(paths=None)
    lines = [
        ("positions in an update, over the floor", counting.positions_over_floor(), 1.1, stock_positions),
        ("the same with `edge-advantage` and `clip-cov`, and no sampler", with_plugins, 2.5, None),
        ("positions over TRL's, for the worst choice of paths", worst, 1, None),
        ("positions in the largest pass, over TRL's", largest, 1, None),
        ("attention pairs, over those that the shared prompt needs", counting.pairs_over_needed(), 1.25, stock_pairs),
        ("the busiest of 8 ranks over the mean, in positions", counting.busiest_over_mean(8), 1.1, None),
        (
            "positions prefilled in an episode of 6 turns, over its length",
            sampler_counts.prefilled_over_length(),
            1.2,
            None,
        ),
        ("waits for the device in the sampler, for each token", sampler_counts.waits_per_token(), 1 / 32, None),
        ("calls from the host in the sampler, for each token", sampler_counts.host_calls_per_token(), 3, None),
        ("KV cache held, over each prompt and live token once", sampler_counts.held_over_needed(), 1.15, None),
        ("the same with completions of up to 192 tokens", sampler_counts.held_over_needed(128, 192), "", None),
        (
            "launches of a pass's loss with those two plugins, over fb1f24c's",
            loss_counts.launches_over_baseline(),
            1 / 3,
            None,
        ),
        ("decoding steps with `partial-rollouts`, over those without", partial_rollouts.steps_over_plain(), 0.5, None),
        ("bytes of the global batch, for each token", batch_memory.bytes_per_token(), 32, None),
    ]
    table(
        ["measure", "trl-ext", "limit", "TRL"],
        [
            [name, f"{ours:.3g}", limit and f"{limit:.3g}", f"{stock:.3g}" if stock else ""]
            for name, ours, limit, stock in lines
        ],
    )
