"""Arms that are tuned on some seeds, and reported on others."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.results.forms import ROOT
from benchmarks.results.protocol import PLAIN
from benchmarks.results.tuned_protocol import TUNING_SEEDS, Claim
from trl_ext.experiment.runner import ArmPlan, run_comparison
from trl_ext.recipe import loader
from trl_ext.runs.comparison import compare_arms
from trl_ext.runs.folder import Arm

PASS_AT_1 = Claim("")
RUNS = ROOT / "tuned"


class TunedArms:
    """Recipes by name, each run once on the tuning seeds, and on the reported ones if it is chosen."""

    def __init__(self, values: Mapping[str, Any], jobs: int) -> None:
        self._values, self._jobs = values, jobs
        self.recipes: dict[str, dict[str, Any]] = {}
        self.tuned: dict[str, Arm] = {}

    def add(
        self, plugins: Mapping[str, Mapping[str, Any]], rate: float, schedule: str = "constant", **keys: Any
    ) -> str:
        listed = [{name: dict(options)} for name, options in plugins.items()]
        keys |= {"plugins": listed, "learning_rate": float(f"{rate:.2g}"), "lr_scheduler_type": schedule}
        name = f"{loader.format_one_line(listed).replace(': {}', '') or PLAIN}, {keys['learning_rate']:g} {schedule}"
        self.recipes[name] = {**self._values, **keys}
        return name

    def add_settings(self, name: str, claim: Claim, rate: float) -> list[str]:
        """Add an arm for each of the claim's settings, around this starting rate, and return their names."""
        return [self.add({name: s.options}, rate * s.rate_factor, s.schedule, **claim.keys) for s in claim.settings]

    def options(self, name: str) -> dict[str, Any]:
        """Return the options of the arm's only plugin."""
        return next(iter(self.recipes[name]["plugins"][0].values()))

    def tune(self) -> None:
        self.tuned = self.run(list(self.recipes), TUNING_SEEDS)

    def run(self, names: Sequence[str], seeds: Sequence[int]) -> dict[str, Arm]:
        plans = [ArmPlan(name, self.recipes[name], seeds) for name in dict.fromkeys(names)]
        return {arm.name: arm for arm in run_comparison(plans, RUNS, self._jobs)}

    def best(self, names: Sequence[str], claim: Claim, against: str) -> str:
        def gain(name: str) -> float:
            row = compare_arms([self.tuned[against], Arm(name, self.tuned[name].runs)], measure=claim.measure)[1]
            difference = row.differences[claim.budget]  # None if it spent too little to lie near an evaluation
            return -math.inf if difference is None else difference.mean

        return max(names, key=gain)

    def soonest(self, names: Sequence[str], against: str) -> str:
        """Return the arm that reaches the pass@1 of `against` on the fewest tokens."""
        rows = compare_arms([self.tuned[name] for name in (against, *names)])[1:]
        return min(rows, key=lambda row: (row.tokens_to_match, -row.final_score)).name
