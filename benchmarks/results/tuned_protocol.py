"""The protocol of the tuned comparisons: what each plugin claims, and how it and plain GRPO are tuned.

The first round was written down before its plugins ran on the task, and was not changed afterwards:

1. Plain GRPO runs at three learning rates, on the tuning seeds. The one with the best pass@1 is the starting rate.
2. Plain GRPO and each plugin then try three more settings, on the same seeds.
3. A plugin takes the best of its three settings, by the measure that it claims to improve. Its baseline is the best of
   plain GRPO's six settings, by the same measure.
4. Both run once on the reported seeds. Intervals are corrected for the number of claims in the plugin's family.

The first round found no gain. The controls and the second round were designed afterwards. So the second round is
reported on new seeds, and its intervals are corrected for a family's claims in both rounds. On each of its tasks, plain
GRPO tries three learning rates and each plugin tries three settings, on the same tuning seeds as in the first round.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.results.critics import CRITICS
from benchmarks.results.forms import ROOT

TUNING_SEEDS = (101, 102)


@dataclass(frozen=True)
class Setting:
    """One configuration to try during tuning."""

    options: Mapping[str, Any] = field(default_factory=dict)
    rate_factor: float = 1.0
    """Multiplies the starting learning rate."""
    schedule: str = "constant"


RATE_SETTINGS = (Setting(rate_factor=0.7), Setting(), Setting(rate_factor=1.4, schedule="linear"))
"""The settings of a plugin that has no option to tune."""


@dataclass(frozen=True)
class Claim:
    """What a plugin's paper says that it improves, and the settings that it is tuned over."""

    family: str
    settings: Sequence[Setting] = RATE_SETTINGS
    measure: str = "pass@1"
    budget: str = "step"
    """The cost that is held equal when the measure is compared."""
    keeps_entropy: bool = False
    """Whether the paper also claims to keep entropy high."""
    given: str = ""
    """What the plugin is given that plain GRPO is not, in words."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """The recipe keys that supply it."""


Combination = Mapping[str, Mapping[str, Any]]
"""Plugins and their options, run at the starting rate. A plugin without options uses those that its tuning chose.

Of a round's combinations, the one that matches plain GRPO on the fewest tokens is reported.
"""


def vary(option: str, values: Sequence[Any], **fixed: Any) -> list[Setting]:
    """Return one setting for each value of the option."""
    return [Setting(fixed | {option: value}) for value in values]


# The first round

FIRST_RECIPE, FIRST_SEEDS = "routes-text", range(1, 7)
FIRST_RATES = (5e-4, 1e-3, 2e-3)
FIRST_GRPO_SETTINGS = (Setting(rate_factor=0.7), Setting(rate_factor=1.4), Setting(rate_factor=1.4, schedule="linear"))
FIRST_CLAIMS = {
    "edge-advantage": Claim("edge"),
    # Each prompt is visited five times, so replay starts at its second visit, and SPEAR warms up for 20 steps.
    "replay": Claim("replay", vary("num_replays", (2, 4, 8), min_cache_to_replay=8)),
    "spear": Claim("replay", vary("coefficient", (0.3, 1, 3), warmup_batches=20, replay_size=32, baseline_size=160)),
    "remix": Claim("replay", vary("share", (0.2, 0.4, 0.6), mixing_batches=80), budget="generated_tokens"),
    "text2grad": Claim(
        "critique",
        vary("span_weight", (0.3, 1, 3), critic=f"{CRITICS}:first_bad_move"),
        given="a critic that quotes the first invalid move",
    ),
    "dynamic-sampling": Claim("curriculum"),
    "vade": Claim("curriculum", vary("decay_selected", (0.2, 0.6, 0.9))),
    # The paper's ratio would select less than one token here, and its bounds assume a vocabulary of 150,000.
    "clip-cov": Claim("entropy", vary("ratio", (0.003, 0.01, 0.03), lower=0.5), measure="pass@8", keeps_entropy=True),
    "on-policy-distillation": Claim(
        "teachers", vary("coefficient", (0.1, 0.3, 1), teacher="task:routes-teacher"), given="a teacher"
    ),
}
FIRST_COMBINATIONS: Sequence[Combination] = (
    {"text2grad": {}, "edge-advantage": {}},
    {"remix": {}, "text2grad": {}},
    {"vade": {}, "edge-advantage": {}},
)

# The controls, which test whether a bug caused the first round's null results

CONTROL_SEEDS = range(11, 14)
CONTROL_BASELINE = {"plugins": [], "learning_rate": 1e-3}
"""Plain GRPO, as the first round tuned it."""
_REMIX = {"plugins": [{"remix": {"mixing_batches": 80, "share": 0.6}}]}
CONTROLS: dict[str, dict[str, Any]] = {
    "plain GRPO, 0.001 constant": {},
    "TRL's own loop and sampling (`fast: false`)": {"fast": False},
    "64 prompts a batch, not 16": {"per_device_train_batch_size": 512},
    "6 prompts a batch": {"per_device_train_batch_size": 48},
    "`remix`, with 6 fresh prompts and 10 replayed": _REMIX,
    "the same, at half the learning rate": _REMIX | {"learning_rate": 5e-4},
}
"""The recipe keys that each control changes in the baseline."""

# The second round

SECOND_SEEDS = range(11, 17)
TEACHER = ROOT / "teacher"
"""Plain GRPO's policy after 240 steps, on the first tuning seed."""
COLLECTED = ROOT / "collected.jsonl"
"""Correct paths, sampled from plain GRPO's policy after 80 steps on that seed."""


@dataclass(frozen=True)
class Task:
    """A recipe, the learning rates that plain GRPO tries on it, and the plugins that are compared there."""

    recipe: str
    rates: Sequence[float]
    claims: Mapping[str, Claim]
    keys: Mapping[str, Any] = field(default_factory=dict)
    combinations: Sequence[Combination] = ()


ROUTES, LONG_ROUTES = "routes", "routes, 240 steps"
SECOND_TASKS = {
    # Entropy only falls in a longer run.
    LONG_ROUTES: Task(
        "routes-text",
        (3.5e-4, 5e-4, 7e-4),
        {"clip-cov": Claim("entropy", vary("ratio", (0.005, 0.01, 0.02)), measure="pass@8", keeps_entropy=True)},
        keys={"max_steps": 240, "eval_every": 120},
    ),
    ROUTES: Task(
        "routes-text",
        (7e-4, 1e-3, 1.4e-3),
        {
            "text2grad": Claim(
                "critique",
                vary("span_weight", (1, 3, 10), critic=f"{CRITICS}:arrivals_and_bad_move"),
                given="a critic that also praises each move onto a waypoint",
            ),
            "rlep": Claim(
                "replay",
                vary("num_replays", (1, 2, 4), column="collected"),
                given="an earlier run's correct paths",
                keys={"dataset_name": str(COLLECTED), "eval_dataset_name": "task:routes-text"},
            ),
            "on-policy-distillation": Claim(
                "teachers",
                vary("coefficient", (0.3, 1, 3), teacher=str(TEACHER)),
                given="a longer run's policy as its teacher",
            ),
        },
        combinations=({"text2grad": {}, "edge-advantage": {}}, {"text2grad": {}, "vade": {"decay_selected": 0.9}}),
    ),
    # Seven groups in ten have zero variance here, and only one in four on routes.
    "running sums": Task(
        "proving-ground", (1.5e-3, 2e-3, 3e-3), {"dynamic-sampling": Claim("curriculum")}, keys={"eval_every": 8}
    ),
    "routes, graded": Task(
        "routes-graded",
        (5e-4, 7e-4, 1e-3),
        {"max-at-k": Claim("advantages", vary("k", (2, 3, 4)), measure="pass@8")},
    ),
}
