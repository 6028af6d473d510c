"""One function, `run_NAME`, for each command except `compare`.

The functions import torch and TRL late, after the recipe has been read. That way a bad file is reported at once, and
the recipe's `env` is set before any library reads its environment variables.
"""

import inspect
import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from trl_ext.errors import UsageError
from trl_ext.recipe import loader
from trl_ext.runs import folder
from trl_ext.utils.text import print_table, sanitise_text

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from trl_ext.utils.imports import EntryPointCatalogue

_BASIC_METRICS = ("reward", "reward_std", "completions/mean_length")
"""The metrics that every GRPO run logs."""
_PROBLEM_SHOWN_BY_METRIC = {
    "grad_norm": "a broken gradient",
    "completions/clipped_ratio": "truncation",
    "entropy": "entropy collapse",
}
"""Optional metrics, each with the problem that cannot be detected without it."""


def run_train(options: Namespace) -> None:
    """Train a recipe in this process, or replace this process with a launcher that starts one for each device."""
    values = loader.read_recipe(options.recipe, options.overrides)
    loader.apply_env(values)
    from trl_ext.jobs.job import prepare_job, train_job
    from trl_ext.recipe.launch import split_launcher

    values, launcher = split_launcher(values)
    if launcher:
        prepare_job(values, processes=launcher.processes)  # fail here: a launcher would hide the error and its status
        launcher.run(["train", *filter(None, [options.recipe]), *options.overrides])
    train_job(prepare_job(values))


def run_check(options: Namespace) -> None:
    """Make the checks of `train` and give its warnings, and print what the run would do."""
    values = loader.read_recipe(options.recipe, options.overrides)
    loader.apply_env(values)
    from trl_ext.jobs import memory_estimate, preview
    from trl_ext.jobs.job import prepare_job
    from trl_ext.recipe.launch import split_launcher

    values, launcher = split_launcher(values)
    job = prepare_job(values, options.offline, launcher.processes if launcher else None, only_plans=True)
    job.plan.log_warnings()
    if not options.offline:
        job.verify_checkpoint_to_resume()
    job.log_length_warnings()
    preview.print_preview(job)
    memory_estimate.print_memory_estimate(job, launcher.settings if launcher else {})
    print("The recipe is valid" + (", as far as can be told without its model and data." if options.offline else "."))


def run_eval(options: Namespace) -> None:
    """Evaluate a model on a recipe's held-out set. Only the result goes to stdout."""
    try:
        values = loader.read_recipe_for_model(options.model, options.recipe, options.overrides)
    except loader.IncompleteRunError as error:
        run = folder.RunFolder(Path(options.model).expanduser())
        recorded = list(filter(folder.is_evaluation_record, run.evals))
        if options.overrides or not recorded:
            raise
        print(f"{error} Until then, this is the run's own evaluation at step {recorded[-1]['step']}.", file=sys.stderr)
        _print_evaluation(recorded[-1], options.json)
        return
    loader.apply_env(values)
    from trl_ext.jobs import collect

    with redirect_stdout(sys.stderr), collect.load_for_sampling(values, held_out=True) as (job, session):
        assert job.evaluation is not None
        summary = job.evaluation(session)
    if len(job.reward_weights) > 1:
        print(job.describe_correctness(), file=sys.stderr if options.json else sys.stdout)
    _print_evaluation(summary, options.json)


def _print_evaluation(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"format": folder.RECORD_FORMAT} | summary, indent=2))
        return
    from trl_ext.training import evaluation

    evaluation.print_summary(summary)
    print(f"95% intervals. Samples of each prompt: {summary['samples']}, at temperature {summary['temperature']:g}.")
    if summary["unscorable"]:
        print(f"{summary['unscorable']} prompts have no reference answer, and are left out.")


def run_collect(options: Namespace) -> None:
    """Write a copy of the training set that has the model's correct completions as its solutions."""
    path = Path(options.output).expanduser()
    if path.suffix != ".jsonl":
        raise UsageError(f"The result is JSON Lines, but --output is {path}. Give it a name that ends in .jsonl.")
    if path.exists():
        raise UsageError(f"{path} exists already. Move it, or choose another --output.")
    if not 1 <= options.min_correct <= options.samples or (options.keep is not None and options.keep < 1):
        raise UsageError("--min_correct must be from 1 to --samples, and --keep at least 1.")
    max_correct = options.samples if options.max_correct is None else options.max_correct
    if max_correct < options.min_correct:
        raise UsageError(f"--max_correct must be at least --min_correct ({options.min_correct}), or nothing is kept.")
    if options.column in ("prompt", "answer"):
        raise UsageError(f"--column {options.column} would overwrite what the rewards read. Choose another.")
    values = loader.read_recipe_for_model(options.model, options.recipe, options.overrides)
    loader.apply_env(values)
    from trl_ext.experiment.runner import compute_fingerprint
    from trl_ext.jobs import collect
    from trl_ext.utils.locks import hold_lock

    busy_message = f"Another trl-ext collect is writing {path}. Wait, or choose another --output."
    with hold_lock(path.with_suffix(".progress.lock"), busy_message):
        progress = collect.ProgressFile(path, [compute_fingerprint(values), str(values.get("seed")), options.samples])
        with collect.load_for_sampling(values, held_out=False) as (job, session):
            if len(job.reward_weights) > 1:
                print(job.describe_correctness(), flush=True)
            found = collect.collect_solutions(job, session, options.samples, progress)
        allowed_counts = range(options.min_correct, max_correct + 1)
        kept = [list(dict.fromkeys(texts))[: options.keep] if len(texts) in allowed_counts else [] for texts in found]
        pairs = zip(job.train_set, kept, strict=True)
        progress.finish({**row, options.column: texts} for row, texts in pairs if texts or not options.drop_unsolved)
    print(f"Wrote {path}: {sum(map(len, kept)):,} solutions, for {sum(map(bool, kept)):,} of {len(kept):,} prompts.")


def run_diagnose(options: Namespace) -> None:
    """Print the findings about a run, and what could not be checked because a metric is missing."""
    from trl_ext import diagnosis
    from trl_ext.diagnosis.case import reward_names

    case, source = diagnosis.open_run(Path(options.run).expanduser())
    findings = diagnosis.diagnose(case, source)
    missing = [name for name in _BASIC_METRICS if name not in case.series]
    missing += [] if reward_names(case.series) else ["rewards/NAME/mean"]
    if missing and not findings and not case.metadata:
        raise UsageError(
            f"{source} cannot be diagnosed: it has no {' or '.join(missing)}, by any name that TRL, Unsloth or "
            f"ms-swift uses. It logs {', '.join(sorted(case.series))}."
        )
    if options.json:
        print(json.dumps(folder.to_json_safe(findings), indent=2))
        return
    grave = sum(finding["grave"] for finding in findings)
    headline = f"{len(findings)} finding{'s' * (len(findings) > 1)}, {grave} grave" if findings else "no findings"
    if not findings and case.trend("reward") is None:
        headline = "too little has been logged to judge it (10 steps and 3 logs are needed)"
    print(sanitise_text(f"{source}, at step {case.step}: {headline}."))
    for finding in findings:
        print(f"\n{diagnosis.format_finding(finding)}")
    unchecked = [
        f"{problem} (no {name})" for name, problem in _PROBLEM_SHOWN_BY_METRIC.items() if name not in case.series
    ]
    unchecked += [f"what {name} would show" for name in missing]
    if not any(name.startswith(("held_out/", "eval_reward")) for name in case.series):
        unchecked.append("overfitting (no held-out scores)")
    if unchecked:
        print(f"\nNot checked, for lack of metrics: {'; '.join(unchecked)}.")


def run_report(options: Namespace) -> None:
    """Write one HTML page about some runs or a comparison."""
    from trl_ext.report import render_page
    from trl_ext.report.stock_runs import find_report_arms
    from trl_ext.runs import comparison

    first = Path(options.runs[0]).expanduser()
    path = Path(options.output or (first.parent if first.is_file() else first) / "report.html").expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The report is a web page, but --output is {path}. Give it a name that ends in .html.")
    if options.by is not None:
        comparison.check_measure_syntax(options.by)
    text = render_page(find_report_arms(options.runs), options.by)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file with --output.") from None
    print(f"Wrote {path}")


def run_new(options: Namespace) -> None:
    """Create a plugin package in a new folder."""
    from trl_ext.scaffold import create_plugin_package

    package = create_plugin_package(Path(options.name), options.kind)
    print(f"Wrote the plugin {package.name} in {package}. There, run:\n")
    print('  pip install -e ".[test]"\n  pytest\n  trl-ext compare recipe.yaml')


def run_schema(options: Namespace) -> None:
    """Print the JSON Schema of recipes."""
    from trl_ext.recipe.validation import build_json_schema

    print(json.dumps(build_json_schema(), indent=1))


def run_plugins(options: Namespace) -> None:
    """List the installed plugins, or describe one of them."""
    from trl_ext.pipeline import hooks

    catalogue = hooks.installed_plugins()
    if options.name:
        entries = [describe_plugin(catalogue.normalise_name(options.name), catalogue)]
    else:
        entries = [_describe_plugin_or_error(name, catalogue) for name in catalogue.names]
    if options.json:
        print(json.dumps(entries, indent=2, default=str))
    elif options.name:
        _print_plugin(entries[0])
    else:
        print_table(("plugin", "what it does", "options", "paper and source"), map(_plugin_table_row, entries))
        print("trl-ext plugins NAME explains a plugin's options, and where it departs from its paper.")


def describe_plugin(name: str, catalogue: "EntryPointCatalogue") -> dict[str, Any]:
    """Return the description of a plugin that `trl-ext plugins --json` prints."""
    from trl_ext.pipeline import hooks

    plugin_class = hooks.load_plugin_class(name, catalogue)
    return {
        "name": name,
        "summary": inspect.cleandoc(plugin_class.__doc__ or "").partition("\n")[0],
        "paper": plugin_class.paper,
        "sourcing": plugin_class.sourcing,
        "departures": list(plugin_class.departures),
        "hooks": hooks.implemented_hooks(plugin_class),
        "options": {option: _describe_option(field) for option, field in plugin_class.model_fields.items()},
    }


def _describe_plugin_or_error(name: str, catalogue: "EntryPointCatalogue") -> dict[str, Any]:
    """Return the description of a plugin, or the error if it cannot be loaded."""
    try:
        return describe_plugin(name, catalogue)
    except UsageError as error:  # one broken plugin must not hide the others
        return {"name": name, "error": str(error)}
    except Exception as error:  # such as from an option's default factory
        return {"name": name, "error": str(catalogue.make_error(name, f"{type(error).__name__}: {error}"))}


def _describe_option(field: "FieldInfo") -> dict[str, Any]:
    """Return the description of an option, with any choices, and its default unless it is required."""
    option = {"description": " ".join((field.description or "").split())}
    choices = {"choices": list(get_args(field.annotation))} if get_origin(field.annotation) is Literal else {}
    if field.is_required() or field.default_factory_takes_validated_data:
        return option | choices | ({} if field.is_required() else {"default": "(from other options)"})
    return option | choices | {"default": field.get_default(call_default_factory=True)}


def _format_default(option: dict[str, Any]) -> str:
    value = option.get("default", "(required)")
    return value if isinstance(value, str) and "\n" not in value else json.dumps(value, default=str)


def _plugin_table_row(entry: dict[str, Any]) -> tuple[str, ...]:
    if "error" in entry:
        return entry["name"], entry["error"], "", ""
    defaults = {name: _format_default(option) for name, option in entry["options"].items()}
    options = "".join(f"{name}: {text if len(text) < 24 else '...'}\n" for name, text in defaults.items())
    return entry["name"], entry["summary"], options, f"{entry['paper']}\n({entry['sourcing'] or 'source not stated'})\n"


def _print_plugin(entry: dict[str, Any]) -> None:
    print(f"{entry['name']}: {entry['summary']}")
    print(f"Paper:  {entry['paper']}\nSource: {entry['sourcing']}\nHooks:  {', '.join(entry['hooks'])}")
    rows = [
        (
            name,
            _format_default(option),
            option["description"]
            + (f" One of: {', '.join(map(str, option['choices']))}." if "choices" in option else ""),
        )
        for name, option in entry["options"].items()
    ]
    print_table(("option", "default", "meaning"), rows)
    if entry["departures"]:
        print("Departures from the paper:", *entry["departures"], sep="\n- ")
