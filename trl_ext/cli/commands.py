"""One function for each command but `compare`.

Each function imports what it needs itself. TRL takes seconds to import, and libraries read their environment variables
on import, so a recipe is read and its `env` is set first.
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
from trl_ext.utils.text import print_table, sanitise_text

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

    from trl_ext.utils.imports import EntryPointCatalogue


def run_train(options: Namespace) -> None:
    values = loader.read_recipe(options.recipe, options.overrides)
    loader.apply_env(values)
    from trl_ext.jobs import job
    from trl_ext.jobs.job import train_job  # TRL takes seconds to import, so the file's faults come first
    from trl_ext.recipe import launch

    values, launcher = launch.split_launcher(values)
    if launcher:
        job.prepare_job(values, processes=launcher.processes)  # a launcher would bury the message and status
        launcher.run(["train", options.recipe, *options.overrides])
    train_job(job.prepare_job(values))


def run_check(options: Namespace) -> None:
    values = loader.read_recipe(options.recipe, options.overrides)
    loader.apply_env(values)
    from trl_ext.jobs import (
        job,
        memory_estimate,
        preview,  # TRL takes seconds to import, so the file's faults come first
    )
    from trl_ext.recipe import launch

    values, launcher = launch.split_launcher(values)
    prepared = job.prepare_job(values, options.offline, processes=launcher.processes if launcher else None)
    prepared.plan.log_warnings()
    if not options.offline:
        prepared.verify_checkpoint_to_resume()
    prepared.log_length_warnings()
    preview.print_preview(prepared)
    memory_estimate.print_memory_estimate(prepared, launcher.settings if launcher else {})
    print("The recipe is valid" + (", as far as can be told without its model and data." if options.offline else "."))


def run_eval(options: Namespace) -> None:
    values = loader.read_recipe_for_model(options.model, options.recipe, options.overrides)
    loader.apply_env(values)
    from trl_ext.jobs import (
        collect,  # TRL takes seconds to import, so the input's faults come first
        evaluation,
    )
    from trl_ext.runs import folder

    with redirect_stdout(sys.stderr), collect.load_for_sampling(values, held_out=True) as (job, session):
        assert job.evaluation is not None
        summary = job.evaluation(session)
    if len(job.reward_weights) > 1:
        print(job.describe_correctness(), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps({"format": folder.RECORD_FORMAT} | summary, indent=2))
        return
    evaluation.print_summary(summary)
    print(f"95% intervals. Samples of each prompt: {summary['samples']}, at temperature {summary['temperature']:g}.")
    if summary["unscorable"]:
        print(f"{summary['unscorable']} prompts have no reference answer, and are left out.")


def run_collect(options: Namespace) -> None:
    path = Path(options.output).expanduser()
    if path.suffix != ".jsonl":
        raise UsageError(f"The result is JSON Lines, but --output is {path}. Give it a name that ends in .jsonl.")
    if path.exists():
        raise UsageError(f"{path} exists already. Move it, or choose another --output.")
    if not 1 <= options.min_correct <= options.samples or (options.keep is not None and options.keep < 1):
        raise UsageError("--min_correct must be from 1 to --samples, and --keep at least 1.")
    most_correct = options.samples if options.max_correct is None else options.max_correct
    if most_correct < options.min_correct:
        raise UsageError(f"--max_correct must be at least --min_correct ({options.min_correct}), or nothing is kept.")
    if options.column in ("prompt", "answer"):
        raise UsageError(f"--column {options.column} would overwrite what the rewards read. Choose another.")
    values = loader.read_recipe_for_model(options.model, options.recipe, options.overrides)
    loader.apply_env(values)
    from trl_ext.experiment.runner import compute_fingerprint
    from trl_ext.jobs import collect  # TRL takes seconds to import, so the input's faults come first
    from trl_ext.jobs.collect import ProgressFile
    from trl_ext.utils.locks import hold_lock

    refusal = f"Another trl-ext collect is writing {path}. Wait, or choose another --output."
    with hold_lock(path.with_suffix(".progress.lock"), refusal):
        progress = ProgressFile(path, [compute_fingerprint(values), str(values.get("seed")), options.samples])
        with collect.load_for_sampling(values, held_out=False) as (job, session):
            if len(job.reward_weights) > 1:
                print(job.describe_correctness(), flush=True)
            found = collect.collect_solutions(job, session, options.samples, progress)
        wanted = range(options.min_correct, most_correct + 1)
        kept = [list(dict.fromkeys(texts))[: options.keep] if len(texts) in wanted else [] for texts in found]
        pairs = zip(job.train_set, kept, strict=True)
        progress.finish({**row, options.column: texts} for row, texts in pairs if texts or not options.drop_unsolved)
    print(f"Wrote {path}: {sum(map(len, kept)):,} solutions, for {sum(map(bool, kept)):,} of {len(kept):,} prompts.")


_BASIC_METRICS = ("reward", "reward_std", "completions/mean_length")
_PROBLEM_SHOWN_BY_METRIC = {
    "grad_norm": "a broken gradient",
    "completions/clipped_ratio": "truncation",
    "entropy": "entropy collapse",
}


def run_diagnose(options: Namespace) -> None:
    from trl_ext import diagnosis
    from trl_ext.diagnosis.case import reward_names
    from trl_ext.runs.folder import to_json_safe

    case, source = diagnosis.open_run(Path(options.run).expanduser())
    entries = diagnosis.diagnose(case, source)
    missing = [name for name in _BASIC_METRICS if name not in case.series]
    missing += [] if reward_names(case.series) else ["rewards/NAME/mean"]
    if missing and not entries and not case.metadata:
        raise UsageError(
            f"{source} cannot be diagnosed: it has no {' or '.join(missing)}, by any name that TRL, Unsloth or "
            f"ms-swift uses. It logs {', '.join(sorted(case.series))}."
        )
    if options.json:
        print(json.dumps(to_json_safe(entries), indent=2))
        return
    grave = sum(entry["grave"] for entry in entries)
    found = f"{len(entries)} finding{'s' * (len(entries) > 1)}, {grave} grave" if entries else "no findings"
    if not entries and case.trend("reward") is None:
        found = "too little has been logged to judge it (10 steps and 3 logs are needed)"
    print(sanitise_text(f"{source}, at step {case.step}: {found}."))
    for entry in entries:
        print(f"\n{diagnosis.format_finding(entry)}")
    unseen = [f"{problem} (no {name})" for name, problem in _PROBLEM_SHOWN_BY_METRIC.items() if name not in case.series]
    unseen += [f"what {name} would show" for name in missing]
    if not any(name.startswith(("held_out/", "eval_reward")) for name in case.series):
        unseen.append("overfitting (no held-out scores)")
    if unseen:
        print(f"\nNot checked, for lack of metrics: {'; '.join(unseen)}.")


def run_report(options: Namespace) -> None:
    from trl_ext.report import render_page
    from trl_ext.runs import comparison
    from trl_ext.runs.folder import find_arms

    path = Path(options.output or Path(options.runs[0], "report.html")).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"The report is a web page, but --output is {path}. Give it a name that ends in .html.")
    if options.by is not None:
        comparison.check_measure_syntax(options.by)
    text = render_page(find_arms(options.runs), options.by)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file with --output.") from None
    print(f"Wrote {path}")


def run_new(options: Namespace) -> None:
    from trl_ext.scaffold import create_plugin_package

    folder = create_plugin_package(Path(options.name), options.kind)
    print(f"Wrote the plugin {folder.name} in {folder}. There, run:\n")
    print('  pip install -e ".[test]"\n  pytest\n  trl-ext compare recipe.yaml')


def run_schema(options: Namespace) -> None:
    from trl_ext.recipe.validation import build_json_schema

    print(json.dumps(build_json_schema(), indent=1))


def run_plugins(options: Namespace) -> None:
    from trl_ext.pipeline import hooks

    known = hooks.installed_plugins()
    if options.name:
        entries = [describe_plugin(known.normalise_name(options.name), known)]
    else:
        entries = [_describe_plugin_or_error(name, known) for name in known.names]
    if options.json:
        print(json.dumps(entries, indent=2, default=str))
    elif options.name:
        _print_plugin(entries[0])
    else:
        print_table(("plugin", "what it does", "options", "paper and source"), map(_plugin_table_row, entries))
        print("trl-ext plugins NAME explains a plugin's options, and where it departs from its paper.")


def describe_plugin(name: str, known: "EntryPointCatalogue") -> dict[str, Any]:
    from trl_ext.pipeline import hooks
    from trl_ext.pipeline.hooks import implemented_hooks

    kind = hooks.load_plugin_class(name, known)
    return {
        "name": name,
        "summary": inspect.cleandoc(kind.__doc__ or "").partition("\n")[0],
        "paper": kind.paper,
        "sourcing": kind.sourcing,
        "departures": list(kind.departures),
        "hooks": implemented_hooks(kind),
        "options": {option: _describe_option(field) for option, field in kind.model_fields.items()},
    }


def _describe_plugin_or_error(name: str, known: "EntryPointCatalogue") -> dict[str, Any]:
    try:
        return describe_plugin(name, known)
    except UsageError as error:  # one broken plugin must not hide the others
        return {"name": name, "error": str(error)}
    except Exception as error:  # such as from an option's default factory
        return {"name": name, "error": str(known.make_error(name, f"{type(error).__name__}: {error}"))}


def _describe_option(field: "FieldInfo") -> dict[str, Any]:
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
