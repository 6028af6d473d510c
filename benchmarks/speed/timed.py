"""The table of times beside TRL's."""

from benchmarks.speed import agent_step, overhead, step, update
from benchmarks.speed.measuring import table


def _line(name, stock, ours):
    """Each side is its seconds, and perhaps its peak megabytes."""
    memory = [f"{side[1]:,.0f}" if len(side) > 1 else "" for side in (stock, ours)]
    return [name, f"{stock[0]:.1f}", f"{ours[0]:.1f}", f"{stock[0] / ours[0]:.2f}×", *memory]


def _lines(options):
    steps = step.measure(options)
    yield _line("a step, no group flat", steps["TRL"], steps["no flat group"])
    yield _line("a step, half of the groups flat", steps["TRL"], steps["half flat"])
    yield _line("the same, against the repaired TRL", steps["repaired TRL"], steps["half flat"])
    yield _line("the update alone, all weights trained", *update.measure(options).values())
    yield _line("an agent step with 4 turns", *agent_step.measure(options).values())
    yield _line(
        "outside the model, 2,048 rows of 18,000 tokens",
        *([seconds] for seconds in overhead.measure_stubbed_step(options)),
    )


def run(options):
    table(["", "TRL, seconds", "trl-ext, seconds", "speed", "TRL, peak MB", "trl-ext, peak MB"], _lines(options))
