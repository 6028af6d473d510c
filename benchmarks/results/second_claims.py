"""A second round of claims, written after `claims.py` had given only nulls and their causes had been looked for.

So it is judged on new seeds, and its intervals are corrected for a family's claims in both rounds. On each ground,
plain GRPO tries three learning rates and each plugin three settings, on the same tuning seeds as before.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.results.claims import Combination, Trial, varying
from benchmarks.results.critics import CRITICS
from benchmarks.results.forms import ROOT

SEEDS = range(11, 17)
TEACHER, COLLECTED = ROOT / "teacher", ROOT / "collected.jsonl"
"""From the first tuning seed of plain GRPO: the policy after 240 steps, and the right walks of the one after 80."""


@dataclass(frozen=True)
class Ground:
    recipe: str
    rates: Sequence[float]
    trials: Mapping[str, Trial]
    keys: Mapping[str, Any] = field(default_factory=dict)
    combinations: Sequence[Combination] = ()


SHORT, LONG = "routes", "routes, 240 steps"
GROUNDS = {
    # Entropy has to fall before there is any to keep.
    LONG: Ground(
        "routes-text",
        (3.5e-4, 5e-4, 7e-4),
        {"clip-cov": Trial("entropy", varying("ratio", (0.005, 0.01, 0.02)), measure="pass@8", holds_entropy=True)},
        keys={"max_steps": 240, "eval_every": 120},
    ),
    SHORT: Ground(
        "routes-text",
        (7e-4, 1e-3, 1.4e-3),
        {
            "text2grad": Trial(
                "critique",
                varying("span_weight", (1, 3, 10), critic=f"{CRITICS}:arrivals_and_bad_move"),
                given="a critic that also praises each move onto a waypoint",
            ),
            "rlep": Trial(
                "replay",
                varying("num_replays", (1, 2, 4), column="collected"),
                given="the right walks of an earlier run",
                keys={"dataset_name": str(COLLECTED), "eval_dataset_name": "task:routes-text"},
            ),
            "on-policy-distillation": Trial(
                "teachers",
                varying("coefficient", (0.3, 1, 3), teacher=str(TEACHER)),
                given="a longer run's policy as its teacher",
            ),
        },
        combinations=({"text2grad": {}, "edge-advantage": {}}, {"text2grad": {}, "vade": {"decay_selected": 0.9}}),
    ),
    # Seven groups in ten are flat here, and one in four on routes.
    "running sums": Ground(
        "proving-ground", (1.5e-3, 2e-3, 3e-3), {"dynamic-sampling": Trial("curriculum")}, keys={"eval_every": 8}
    ),
    "routes, graded": Ground(
        "routes-graded",
        (5e-4, 7e-4, 1e-3),
        {"max-at-k": Trial("advantages", varying("k", (2, 3, 4)), measure="pass@8")},
    ),
}
