"""Carries out each round of claims, and returns the blocks of the page that it fills."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from benchmarks.results import claim_tables, claims, second_claims
from benchmarks.results.second_claims import COLLECTED, LONG, SHORT, TEACHER
from benchmarks.results.tuned_arms import PASS_AT_1, TunedArms
from trl_ext.recipe import loader
from trl_ext.runs.folder import Arm

Pairs = dict[str, tuple[Arm, Arm]]
"""For each plugin, its baseline and its own arm."""


def first_round(jobs: int) -> dict[str, str]:
    arms = TunedArms(loader.read_recipe(claims.RECIPE), jobs)
    plain = [arms.add({}, rate) for rate in claims.RATES]
    arms.tune()
    start = arms.recipes[arms.best(plain, PASS_AT_1, plain[0])]["learning_rate"]

    plain += [arms.add({}, start * setting.rate, setting.schedule) for setting in claims.NEARBY]
    pairs, reported = _trials(arms, plain, start, claims.TRIALS, claims.COMBINATIONS, claims.SEEDS)
    return {
        "claims": claim_tables.verdicts({SHORT: (claims.TRIALS, pairs)}, list(claims.TRIALS.values())),
        "claim-costs": claim_tables.costs({SHORT: reported}),
        "claim-tuning": claim_tables.tuning({SHORT: (arms.tuned, reported)}),
    }


def second_round(jobs: int) -> dict[str, str]:
    found, costs, tuning = {}, {}, {}
    for name, ground in second_claims.GROUNDS.items():
        arms = TunedArms(loader.read_recipe(ground.recipe) | dict(ground.keys), jobs)
        plain = [arms.add({}, rate) for rate in ground.rates]
        arms.tune()
        best = arms.best(plain, PASS_AT_1, plain[0])
        _hand_on(name, arms.tuned[best])

        start = arms.recipes[best]["learning_rate"]
        pairs, costs[name] = _trials(arms, plain, start, ground.trials, ground.combinations, second_claims.SEEDS)
        found[name], tuning[name] = (ground.trials, pairs), (arms.tuned, costs[name])
    made = [trial for trials in (claims.TRIALS, *(own for own, _ in found.values())) for trial in trials.values()]
    return {
        "second-claims": claim_tables.verdicts(found, made),
        "second-costs": claim_tables.costs(costs),
        "second-tuning": claim_tables.tuning(tuning),
    }


def _trials(
    arms: TunedArms,
    plain: Sequence[str],
    start: float,
    trials: Mapping[str, claims.Trial],
    combinations: Sequence[claims.Combination],
    seeds: Sequence[int],
) -> tuple[Pairs, list[Arm]]:
    """Tunes each plugin, and runs the chosen arms on `seeds`. Plain GRPO's best for pass@1 is the first of them."""
    tried = {name: arms.add_trial(name, trial, start) for name, trial in trials.items()}
    arms.tune()
    tuned_grpo = arms.best(plain, PASS_AT_1, plain[0])
    baselines = {name: arms.best(plain, trial, plain[0]) for name, trial in trials.items()}
    chosen = {name: arms.best(tried[name], trial, baselines[name]) for name, trial in trials.items()}

    options = {name: arms.options(arm) for name, arm in chosen.items()}
    together = [arms.add({name: own or options.get(name, {}) for name, own in c.items()}, start) for c in combinations]
    arms.tune()
    combined = [arms.soonest(together, tuned_grpo)] if together else []

    reported = arms.run([tuned_grpo, *baselines.values(), *chosen.values(), *combined], seeds)
    return {name: (reported[baselines[name]], reported[chosen[name]]) for name in trials}, list(reported.values())


def _hand_on(ground: str, plain: Arm) -> None:
    """Make the teacher, or the collected walks, from a run of plain GRPO."""
    run = plain.runs[0].path
    if ground == LONG:
        shutil.copytree(run, TEACHER, dirs_exist_ok=True)
    if ground == SHORT:
        COLLECTED.unlink(missing_ok=True)  # the run may have been made afresh since
        command = ["collect", str(run), "-o", str(COLLECTED), "--column", "collected", "--eval_batch_size", "1024"]
        subprocess.run([sys.executable, "-m", "trl_ext", *command], check=True)
