"""Runs that test whether the first round's nulls come from a fault. Each changes tuned plain GRPO in one way."""

from typing import Any

from benchmarks.results import claims, second_claims
from benchmarks.results.forms import ROOT
from benchmarks.results.parts import table
from trl_ext.experiment.runner import ArmPlan, run_comparison
from trl_ext.recipe import loader
from trl_ext.runs.comparison import compare_arms, format_difference

_TUNED = {"plugins": [], "learning_rate": 1e-3}
_REMIX = {"plugins": [{"remix": {"mixing_batches": 80, "share": 0.6}}]}
_CONTROLS: dict[str, dict[str, Any]] = {
    "plain GRPO, 0.001 constant": {},
    "TRL's own loop and sampling (`fast: false`)": {"fast": False},
    "64 prompts a batch, not 16": {"per_device_train_batch_size": 512},
    "6 prompts a batch": {"per_device_train_batch_size": 48},
    "`remix`, with 6 fresh prompts and 10 replayed": _REMIX,
    "the same, at half the learning rate": _REMIX | {"learning_rate": 5e-4},
}


def blocks(jobs: int) -> dict[str, str]:
    values, seeds = loader.read_recipe(claims.RECIPE) | _TUNED, second_claims.SEEDS[:3]
    arms = run_comparison(
        [ArmPlan(name, values | keys, seeds) for name, keys in _CONTROLS.items()], ROOT / "claims", jobs
    )
    rows = [
        [row.name, f"{row.final_score:.3f}", format_difference(row.differences["step"]) if row.differences else ""]
        for row in compare_arms(arms, comparisons=1)
    ]
    return {"controls": table(["changed", "pass@1", "difference"], rows)}
