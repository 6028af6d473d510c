"""Runs the tuned comparisons. Each public function returns its tables, by the names of their markers."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from benchmarks.results import tuned_protocol, tuned_tables
from benchmarks.results.summary import table
from benchmarks.results.tuned_arms import PASS_AT_1, RUNS, TunedArms
from benchmarks.results.tuned_protocol import COLLECTED, FIRST_CLAIMS, LONG_ROUTES, ROUTES, TEACHER, Claim, Combination
from trl_ext.experiment.runner import ArmPlan, run_comparison
from trl_ext.recipe import loader
from trl_ext.runs.comparison import compare_arms, format_difference
from trl_ext.runs.folder import Arm

Pairs = dict[str, tuple[Arm, Arm]]
"""For each plugin, its baseline's arm and its own."""


def first_round(jobs: int) -> dict[str, str]:
    arms = TunedArms(loader.read_recipe(tuned_protocol.FIRST_RECIPE), jobs)
    plain = [arms.add({}, rate) for rate in tuned_protocol.FIRST_RATES]
    arms.tune()
    start = arms.recipes[arms.best(plain, PASS_AT_1, plain[0])]["learning_rate"]

    plain += [arms.add({}, start * s.rate_factor, s.schedule) for s in tuned_protocol.FIRST_GRPO_SETTINGS]
    pairs, reported = _tune_and_run(
        arms, plain, start, FIRST_CLAIMS, tuned_protocol.FIRST_COMBINATIONS, tuned_protocol.FIRST_SEEDS
    )
    return {
        "first-round": tuned_tables.outcomes({ROUTES: (FIRST_CLAIMS, pairs)}, list(FIRST_CLAIMS.values())),
        "first-round-costs": tuned_tables.costs({ROUTES: reported}),
        "first-round-tuning": tuned_tables.tuning({ROUTES: (arms.tuned, reported)}),
    }


def controls(jobs: int) -> dict[str, str]:
    baseline = loader.read_recipe(tuned_protocol.FIRST_RECIPE) | tuned_protocol.CONTROL_BASELINE
    seeds = tuned_protocol.CONTROL_SEEDS
    plans = [ArmPlan(name, baseline | keys, seeds) for name, keys in tuned_protocol.CONTROLS.items()]
    rows = [
        [row.name, f"{row.final_score:.3f}", format_difference(row.differences["step"]) if row.differences else ""]
        for row in compare_arms(run_comparison(plans, RUNS, jobs), comparisons=1)
    ]
    return {"controls": table(["changed", "pass@1", "difference"], rows)}


def second_round(jobs: int) -> dict[str, str]:
    outcomes, costs, tuning = {}, {}, {}
    all_claims = list(FIRST_CLAIMS.values())
    for name, task in tuned_protocol.SECOND_TASKS.items():
        arms = TunedArms(loader.read_recipe(task.recipe) | dict(task.keys), jobs)
        plain = [arms.add({}, rate) for rate in task.rates]
        arms.tune()
        best = arms.best(plain, PASS_AT_1, plain[0])
        _prepare_plugin_inputs(name, arms.tuned[best])

        start = arms.recipes[best]["learning_rate"]
        seeds = tuned_protocol.SECOND_SEEDS
        pairs, costs[name] = _tune_and_run(arms, plain, start, task.claims, task.combinations, seeds)
        outcomes[name], tuning[name] = (task.claims, pairs), (arms.tuned, costs[name])
        all_claims += task.claims.values()
    return {
        "second-round": tuned_tables.outcomes(outcomes, all_claims),
        "second-round-costs": tuned_tables.costs(costs),
        "second-round-tuning": tuned_tables.tuning(tuning),
    }


def _tune_and_run(
    arms: TunedArms,
    plain: Sequence[str],
    start: float,
    claims: Mapping[str, Claim],
    combinations: Sequence[Combination],
    seeds: Sequence[int],
) -> tuple[Pairs, list[Arm]]:
    """Tune each plugin, and run the chosen arms on `seeds`. The first arm returned is plain GRPO's best for pass@1."""
    tried = {name: arms.add_settings(name, claim, start) for name, claim in claims.items()}
    arms.tune()
    tuned_grpo = arms.best(plain, PASS_AT_1, plain[0])
    baselines = {name: arms.best(plain, claim, plain[0]) for name, claim in claims.items()}
    chosen = {name: arms.best(tried[name], claim, baselines[name]) for name, claim in claims.items()}

    options = {name: arms.options(arm) for name, arm in chosen.items()}
    together = [arms.add({name: own or options.get(name, {}) for name, own in c.items()}, start) for c in combinations]
    arms.tune()
    combined = [arms.soonest(together, tuned_grpo)] if together else []

    reported = arms.run([tuned_grpo, *baselines.values(), *chosen.values(), *combined], seeds)
    return {name: (reported[baselines[name]], reported[chosen[name]]) for name in claims}, list(reported.values())


def _prepare_plugin_inputs(task: str, plain: Arm) -> None:
    """Make the teacher, or collect the correct paths, from a run of plain GRPO."""
    run = plain.runs[0].path
    if task == LONG_ROUTES:
        shutil.copytree(run, TEACHER, dirs_exist_ok=True)
    if task == ROUTES:
        COLLECTED.unlink(missing_ok=True)  # the run may have been repeated since they were collected
        command = ["collect", str(run), "-o", str(COLLECTED), "--column", "collected", "--eval_batch_size", "1024"]
        subprocess.run([sys.executable, "-m", "trl_ext", *command], check=True)
