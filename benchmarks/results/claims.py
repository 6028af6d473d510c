"""The protocol of the task `routes-text`: what each plugin claims, and how it and plain GRPO are tuned.

A trial is written down before its plugin runs on the task, and is not changed afterwards.

1. Plain GRPO runs at `RATES`, on the tuning seeds. The one with the best pass@1 is the starting rate.
2. Every arm then gets three more settings, on the same seeds: plain GRPO too, whose are `NEARBY`.
3. An arm takes the best of its three by its claim. Its baseline is the best of plain GRPO's six by that same claim.
4. Both run once on `SEEDS`. Intervals are corrected for the claims of one family.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.results.critics import CRITICS

TUNING_SEEDS, SEEDS = (101, 102), range(1, 7)
RECIPE = "routes-text"
RATES = (5e-4, 1e-3, 2e-3)


@dataclass(frozen=True)
class Setting:
    options: Mapping[str, Any] = field(default_factory=dict)
    rate: float = 1.0
    """Times the starting rate."""
    schedule: str = "constant"


NEARBY = (Setting(rate=0.7), Setting(rate=1.4), Setting(rate=1.4, schedule="linear"))
BY_RATE = (Setting(rate=0.7), Setting(), Setting(rate=1.4, schedule="linear"))
"""For a plugin that has no option to tune."""


@dataclass(frozen=True)
class Trial:
    family: str
    settings: Sequence[Setting] = BY_RATE
    measure: str = "pass@1"
    budget: str = "step"
    """What is equal when the measure is compared."""
    holds_entropy: bool = False
    """Whether it also claims to keep entropy up."""
    given: str = ""
    """What it is given that plain GRPO is not."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """The recipe keys that give it that."""


def varying(option: str, values: Sequence[Any], **fixed: Any) -> list[Setting]:
    return [Setting(fixed | {option: value}) for value in values]


_ANNOTATOR = f"{CRITICS}:first_bad_move"
TRIALS = {
    "edge-advantage": Trial("edge"),
    # A prompt comes round five times, so replay starts at its second visit, and SPEAR warms up for 20 steps.
    "replay": Trial("replay", varying("num_replays", (2, 4, 8), min_cache_to_replay=8)),
    "spear": Trial("replay", varying("coefficient", (0.3, 1, 3), warmup_batches=20, replay_size=32, baseline_size=160)),
    "remix": Trial("replay", varying("share", (0.2, 0.4, 0.6), mixing_batches=80), budget="generated_tokens"),
    "text2grad": Trial(
        "critique",
        varying("span_weight", (0.3, 1, 3), critic=_ANNOTATOR),
        given="a critic that quotes the first move along no edge",
    ),
    "dynamic-sampling": Trial("curriculum"),
    "vade": Trial("curriculum", varying("decay_selected", (0.2, 0.6, 0.9))),
    # The paper's ratio is under one token of these batches, and its window is for a vocabulary of 150,000.
    "clip-cov": Trial(
        "entropy", varying("ratio", (0.003, 0.01, 0.03), lower=0.5), measure="pass@8", holds_entropy=True
    ),
    "on-policy-distillation": Trial(
        "teachers", varying("coefficient", (0.1, 0.3, 1), teacher="task:routes-teacher"), given="a teacher"
    ),
}

Combination = Mapping[str, Mapping[str, Any]]
"""Plugins and their options, at the starting rate. One without options has those that its own trial chose.

Of a round's combinations, the one that matches plain GRPO soonest is reported.
"""
COMBINATIONS: Sequence[Combination] = (
    {"text2grad": {}, "edge-advantage": {}},
    {"remix": {}, "text2grad": {}},
    {"vade": {}, "edge-advantage": {}},
)
