"""`trl-ext compare`: trains variants of a recipe over several seeds, and prints how they differ on held-out prompts.

Each variant is called an arm. `experiment/runner.py` trains the runs, and `runs/comparison.py` does the statistics.
"""

import re
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.experiment import runner
from trl_ext.recipe import loader, parsing
from trl_ext.runs import comparison, statistics
from trl_ext.runs.comparison import write_conclusion
from trl_ext.runs.folder import RUN_FILE, Arm, find_arms, move_baseline_first
from trl_ext.utils.redaction import redact_secrets
from trl_ext.utils.text import print_table, sanitise_text

_DEFAULT_NUM_GENERATIONS = 8
"""TRL's default `num_generations`."""


def run_compare(options: Namespace) -> None:
    """Train the runs that are missing, and print the conclusion and the tables."""
    if folders := _list_finished_runs(options):
        _compare_finished_runs(folders, options.by)
        return
    if options.seeds < 2:
        raise UsageError("One seed cannot tell a gain from luck. Set --seeds to 2 or more.")
    if options.jobs < 1:
        raise UsageError("--jobs must be at least 1.")
    base = loader.read_recipe_for_comparison(options.recipe, options.overrides)
    recipes = _arm_recipes(base, options)
    if not options.against:
        if not base.get("plugins"):
            raise UsageError("The recipe has no plugins to compare with plain GRPO. Name some with --against.")
        recipes.insert(0, _with_plugins(base, []))
    names = [name for name, _ in recipes]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(
            f"{redact_secrets(repeated[0])!r} would run twice: the recipe always runs. Leave it out of --against."
        )
    if options.by is not None:
        _check_measure(options.by, recipes)
    plans = [
        runner.ArmPlan(redact_secrets(name), _prepare_for_runs(values), _seeds(values, options.seeds))
        for name, values in recipes
    ]
    root = Path(str(base.get("output_dir") or "trainer_output"), "compare").expanduser()
    arms = move_baseline_first(runner.run_comparison(plans, root, options.jobs))
    _print_comparison(arms, options.by, [str(root)])


def _list_finished_runs(options: Namespace) -> list[str]:
    """Return the folders that the command names, if it names runs to compare and not a recipe to train."""
    words = [options.recipe or "", *options.overrides, *options.against]
    folders = [Path(word).expanduser() for word in words]
    if not all(words) or not all(folder.is_dir() for folder in folders):
        return []
    is_one_recipe = len(words) == 1 and ((folders[0] / RUN_FILE).is_file() or words[0] in loader.shipped_recipes())
    return [] if is_one_recipe else words


def _compare_finished_runs(folders: list[str], by: str | None) -> None:
    """Group the runs under these folders into arms, and print how those differ. Nothing is trained."""
    arms = find_arms(folders)
    if len(arms) < 2:
        raise UsageError(f"All these runs have the same settings ({arms[0].name}). Add runs that differ from them.")
    for run in (run for arm in arms for run in arm.runs if not run.metadata["finished"]):
        raise UsageError(f"The run in {run.path} has not finished. Wait for it, or leave it out.")
    if by is not None:
        comparison.check_measure_syntax(by)
    _print_comparison(arms, by, folders)


def _print_comparison(arms: list[Arm], by: str | None, folders: list[str]) -> None:
    """Print the conclusion and the tables. `folders` hold the runs."""
    measure = comparison.choose_measure(arms, by)
    if reason := comparison.why_incomparable(arms, measure):
        raise UsageError(f"The runs cannot be compared: {reason}")
    rows = comparison.compare_arms(arms, measure=measure)
    print(sanitise_text("\n".join(write_conclusion(arms, rows))))
    headers, cells = comparison.comparison_table(rows)
    first_cost = headers.index("generated")
    for part in (slice(1, first_cost), slice(first_cost, None)):  # one table would not fit 80 columns
        print_table(["", *headers[part]], [[row[0], *row[part]] for row in cells])
    for arm in arms:
        _print_correctness_reward(arm.name, arm.runs[0].metadata["recipe"])
    flag = f" --by {by}" if by else ""
    legend = comparison.comparison_legend(measure)
    print(sanitise_text(f"{legend}\nFor the curves, run: trl-ext report {shlex.join(folders)}{flag}"))


def _arm_recipes(base: dict[str, Any], options: Namespace) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and the recipe of each arm: the base recipe, and then one for each value of `--against`."""
    recipes = [(_arm_name(base.get("plugins")), base)]
    for text in options.against:
        if re.match(r"\w+=", text):
            recipes.append((text, loader.with_setting(base, text)))
        elif text.endswith((".yaml", ".yml")):
            recipes.append((text.rpartition(".")[0], loader.read_recipe(text, options.overrides)))
        else:
            plugins = [] if text == "none" else parsing.parse_yaml(text if text[:1] == "[" else f"[{text}]", text)
            recipes.append(_with_plugins(base, plugins))
    return recipes


def _with_plugins(base: dict[str, Any], plugins: Any) -> tuple[str, dict[str, Any]]:
    """Return the name and the recipe of the arm that has these plugins in place of the base recipe's.

    Plain GRPO cannot learn from one generation per prompt, so in that case it gets TRL's default number.
    """
    values = base | {"plugins": plugins}
    if not plugins and parsing.parse_override(base.get("num_generations"), "num_generations") == 1:
        name = f"plain GRPO, num_generations: {_DEFAULT_NUM_GENERATIONS}"
        return name, values | {"num_generations": _DEFAULT_NUM_GENERATIONS}
    return _arm_name(plugins), values


def _arm_name(plugins: Any) -> str:
    """Name an arm after its plugins, with paths relative to the working directory."""
    name = loader.format_one_line(parsing.parse_override(plugins, "plugins") or "plain GRPO")
    return name.replace(f"{Path.cwd()}/", "")


def _check_measure(measure: str, recipes: list[tuple[str, dict[str, Any]]]) -> None:
    """Check `--by` before any training. Finished runs can be compared by any reward, but only by a k they measured."""
    comparison.check_measure_syntax(measure)
    k = comparison.parse_pass_at_k(measure)
    if k in (None, 1):
        return
    from trl_ext.recipe import schema  # TRL takes seconds to import

    for name, values in recipes:
        keys = schema.validate_keys({key: values.get(key) for key in ("eval_k", "eval_samples", "eval_temperature")})
        samples = keys["eval_samples"] or statistics.default_eval_samples(is_greedy=keys["eval_temperature"] == 0)
        if k not in (keys["eval_k"] or statistics.default_eval_ks(samples)):
            raise UsageError(
                f"{name} would not measure {measure}. Add {k} to eval_k, with eval_samples of {k} or more."
            )


def _prepare_for_runs(values: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe with its paths absolute, and with the overrides that the runner inspects parsed.

    `eval_every` defaults to 0.1, because comparing arms at equal budgets needs several evaluations of each run.
    """
    plugins = parsing.parse_override(values.get("plugins"), "plugins") or []
    parsed = {key: parsing.parse_override(values[key], key) for key in ("use_cpu", "reward_funcs") if key in values}
    values = values | parsed | {"plugins": plugins, "eval_every": values.get("eval_every") or 0.1}
    return loader.resolve_paths(values, Path())


def _seeds(values: dict[str, Any], count: int) -> range:
    """Return `count` consecutive seeds, starting with the recipe's."""
    first = parsing.parse_override(values.get("seed", 42), "seed")
    if not isinstance(first, int):
        raise UsageError(f"`seed` is {first!r}, but must be a whole number.")
    return range(first, first + count)


def _print_correctness_reward(arm: str, recipe: dict[str, Any]) -> None:
    """Say which reward decides correctness in an arm, if the arm has several rewards."""
    funcs = [entry.name for entry in parsing.parse_reward_entries(recipe.get("reward_funcs"))]
    rewards = [name for name in (recipe.get("reward_model_name_or_path"), *funcs) if name]
    if len(rewards) > 1:
        reward = recipe.get("correctness_reward") or f"{rewards[0]}, the first by default (correctness_reward),"
        print(sanitise_text(f"{arm}: {reward} decides what is correct."))
