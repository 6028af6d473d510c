"""Writes the run folder during training.

`RunRecorder` records costs, metrics, held-out evaluations and a sample of the groups. `DiagnosisMonitor` diagnoses the
run from those records as they grow. The functions at the end build the contents of `run.json`.
"""

import math
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, asdict, fields
from functools import cache
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import transformers
from pydantic import BaseModel

from trl_ext import diagnosis
from trl_ext.api.plugin import History
from trl_ext.diagnosis.case import Case
from trl_ext.errors import PluginError, UsageError
from trl_ext.fast.paths import FAST_PATH_NAMES
from trl_ext.pipeline.hook_results import check_findings
from trl_ext.pipeline.hooks import installed_plugins
from trl_ext.rollouts.metrics import compute_batch_metrics
from trl_ext.runs import folder
from trl_ext.runs.folder import EVALS_FILE, GROUPS_FILE, METRICS_FILE, PRIVATE_GROUPS_FILE, RUN_FILE, to_json_safe
from trl_ext.runs.samples import IMAGE_PLACEHOLDER, SampleDecoder, sample_batch
from trl_ext.runs.statistics import evaluation_metrics
from trl_ext.training.output_dir import OutputDir
from trl_ext.training.session import Session
from trl_ext.training.step import StepRunner
from trl_ext.utils.redaction import redact_secrets

_RECORD_VALIDATORS = {
    METRICS_FILE: folder.is_metrics_record,
    EVALS_FILE: folder.is_evaluation_record,
    GROUPS_FILE: folder.is_group_record,
}
"""The files that have one record on each line, and the function that recognises an undamaged record of each."""
_SAMPLED_BATCHES = 12
"""About how many batches of a run have a sample of their groups recorded."""
_DECODING_CONTEXT = 4
"""How many earlier tokens are decoded along with a token, and the most tokens that one character may take."""
_DIAGNOSIS_GROWTH = 1.05
"""A diagnosis reads the whole history, so the next one waits until the step count has grown by this factor."""
_CORE_PACKAGES = ("trl-ext", "trl", "transformers", "accelerate", "peft", "datasets", "torch")
_GENERATED_SETTINGS = ("logging_dir", "local_rank")
"""Settings that transformers fills in by itself for each run."""


class RunRecorder(transformers.TrainerCallback):  # type: ignore[misc]
    """A trainer callback that keeps the run folder up to date. It runs on every rank, and writes on the first.

    If the folder holds an earlier run, or the run is resumed, the records are kept in memory until the first step has
    succeeded. A run that fails to start therefore destroys nothing.

    Args:
        delete_earlier_run: What `OutputDir.claim` yielded.
        recipe: The recipe's values, or None for a run from Python. A run from Python continues if its records cannot
            be written.
        evaluate: Returns a summary of a held-out evaluation. It is called before training, after it, and as
            `eval_every` says.
        eval_every: The number of steps between evaluations. A value below 1 is a fraction of the run.
    """

    def __init__(
        self,
        session: Session,
        output: OutputDir,
        delete_earlier_run: Callable[[], None] | None,
        recipe: Mapping[str, Any] | None = None,
        evaluate: Callable[[], dict[str, Any]] | None = None,
        eval_every: float | None = None,
    ) -> None:
        self.evals: list[dict[str, Any]] = []
        self.owns_folder = False
        """Whether this run has replaced whatever the folder held before."""
        self._session, self._backend, self._ranks = session, session.backend, session.backend.ranks
        self._recipe, self._evaluate, self._eval_every = recipe, evaluate, eval_every
        self._path, self._resumed_folder = output.path, output.find_resumed_records()
        self._delete_earlier_run = delete_earlier_run
        self._is_writing_rank: bool = session.backend.args.should_save
        self._can_write = True
        self._monitor = DiagnosisMonitor(session, self._path)
        self._costs: dict[str, float] = dict.fromkeys(folder.COST_FIELDS, 0)
        """The run's totals of tokens and seconds so far."""
        self._step_start_time, self._next_sample_step = 0.0, 0.0
        self._pending_records: dict[str, list[dict[str, Any]]] = {}
        """By file name, the records that wait in memory until this run owns the folder."""
        self._setup: dict[str, Any] = {}
        """The part of `run.json` that does not change during training."""
        self._metadata: dict[str, Any] = {}
        """The latest contents of `run.json`."""
        if newer := output.find_newer_checkpoint():
            self._backend.log.warn(
                f"{newer} is not the checkpoint that this run resumes from, but it is newer. Until the run has passed "
                "that step, resume_from_checkpoint=True would choose it. Move it away, or set another output_dir."
            )

    # The trainer's events

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Continue a resumed run's records, or start new ones with an evaluation of the starting model."""
        self._setup = describe_setup(self._session, self._recipe)
        records = self._read_resumed_records(state.global_step)
        metrics, groups = records[METRICS_FILE], records[GROUPS_FILE]
        self._pending_records, self.evals = records, list(records[EVALS_FILE])
        for record in metrics:
            self._monitor.add_metrics(record)
        if records_with_costs := [record for record in metrics if "seconds" in record]:
            self._costs = {cost: records_with_costs[-1][cost] for cost in folder.COST_FIELDS}
        next_sample_step = groups[-1]["step"] + state.max_steps / _SAMPLED_BATCHES if groups else 0
        self._next_sample_step, has_metrics = self._ranks.broadcast((next_sample_step, bool(metrics)))
        if self._ranks.broadcast(self._resumed_folder is None and self._delete_earlier_run is None):
            self._take_over_folder()
        if not has_metrics:
            self._append_record(METRICS_FILE, self._costs | self._run_evaluation())

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step_start_time = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Record the step. This runs before the step's checkpoint is saved, so the records never lag behind it."""
        step_runner, step = self._session.step_runner, state.global_step
        self._add_step_costs()
        record = dict(self._costs)
        if step_runner is not None:
            self._record_groups_if_due(step_runner, step, state.max_steps)
            record |= self._compute_batch_metrics(step_runner)
        if self._is_evaluation_due(step, state.max_steps):
            scores = self._run_evaluation()
            for name, value in scores.items():
                self._backend.log.add(name, value)
                control.should_log = True
            record |= scores
        self._append_record(METRICS_FILE, record)
        self._take_over_folder()
        self._diagnose_if_due(step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        self._append_record(METRICS_FILE, logs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._take_over_folder()  # a resumed run may have had no step left

    # After training

    def finish(self) -> None:
        """Mark the run as finished in `run.json`. Call this once the model is saved."""
        if self._is_writing_rank:
            self._write_run_file(self._monitor.build_history(), finished=True)

    def show_findings(self) -> None:
        """Log all the findings of the run's diagnosis."""
        if self._is_writing_rank:
            self._monitor.log_all_findings(self._metadata, self.evals)

    # What is recorded

    def _add_step_costs(self) -> None:
        token_counts = self._session.services.token_counts.pop_counts()
        for cost, amount in (token_counts | {"seconds": time.perf_counter() - self._step_start_time}).items():
            self._costs[cost] += amount

    def _compute_batch_metrics(self, step_runner: StepRunner) -> dict[str, float]:
        sampled, trained = step_runner.pipeline.sampled_groups, step_runner.groups
        has_groups = self._backend.args.num_generations > 1
        return compute_batch_metrics(sampled, trained, self._session.aggregator, has_groups)

    def _is_evaluation_due(self, step: int, max_steps: int) -> bool:
        interval = self._eval_every
        if interval and interval < 1:
            interval = math.ceil(interval * max_steps)
        return step >= max_steps or bool(interval and step % interval == 0)

    def _run_evaluation(self) -> dict[str, float]:
        """Run and record the held-out evaluation, if the run has one, and return its metrics."""
        if self._evaluate is None:
            return {}
        self.evals.append({"step": self._backend.loop.step} | self._evaluate())
        self._append_record(EVALS_FILE, self.evals[-1])
        return evaluation_metrics(self.evals[-1])

    def _diagnose_if_due(self, step: int) -> None:
        """Rewrite `run.json` and warn of new grave findings, after an evaluation and at growing intervals."""
        was_evaluated = bool(self.evals) and self.evals[-1]["step"] == step
        if self._is_writing_rank and (was_evaluated or self._monitor.is_due(step)):
            history = self._monitor.build_history()
            self._write_run_file(history, finished=False)
            self._monitor.warn_of_grave_findings(self._metadata, history, self.evals)

    def _record_groups_if_due(self, step_runner: StepRunner, step: int, max_steps: int) -> None:
        """Record some of the current batch's groups, as plain GRPO would have had them and as they were trained on."""
        if step_runner.groups and step >= self._next_sample_step and step_runner.has_trained_on_all_rollouts:
            self._next_sample_step = step + max_steps / _SAMPLED_BATCHES
            pipeline = step_runner.pipeline
            grpo_groups = pipeline.add_grpo_advantages(pipeline.sampled_groups)
            decoder = SampleDecoder(self._decode_each_token, self._decode_with_image_placeholders)
            for record in sample_batch(grpo_groups, step_runner.groups, step_runner.gather_token_weights(), decoder):
                self._append_record(GROUPS_FILE, record)

    def _decode_each_token(self, ids: Sequence[int]) -> list[str]:
        """Return the text that each token adds. A character that takes several tokens goes to the last of them."""
        decode = self._backend.generation.tokenizer.decode
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            context_start = max(start - _DECODING_CONTEXT, 0)
            before, after = (decode(list(ids[context_start:stop])) for stop in (start, end))
            is_complete = not after.endswith("\ufffd") or end == len(ids) or end - start >= _DECODING_CONTEXT
            pieces.append(after[len(before) :] if is_complete else "")
            start = end if is_complete else start
        return pieces

    def _decode_with_image_placeholders(self, ids: Sequence[int]) -> str:
        """Decode the ids, with one placeholder for each stretch of image tokens."""
        image_id = getattr(self._backend.policy.model.config, "image_token_id", None)
        stretches = groupby(ids, key=lambda token: token == image_id)
        decode = self._backend.generation.tokenizer.decode
        return "".join(IMAGE_PLACEHOLDER if is_image else decode(list(tokens)) for is_image, tokens in stretches)

    # Reading and writing the files

    def _read_resumed_records(self, last_step: int) -> dict[str, list[dict[str, Any]]]:
        """Return each file's records up to `last_step`. They are empty on other ranks than the writing one."""
        kept: dict[str, list[dict[str, Any]]] = {name: [] for name in _RECORD_VALIDATORS}
        with self._ranks.propagate_errors():
            if self._resumed_folder and self._is_writing_rank:
                for name, is_valid in _RECORD_VALIDATORS.items():
                    records = folder.read_records(self._resumed_folder / self._file_name(name), is_valid)
                    kept[name] = [record for record in records if record["step"] <= last_step]
        return kept

    def _take_over_folder(self) -> None:
        """Delete any earlier run, and write the pending records. Later calls do nothing.

        Every rank must call this, so that none saves a checkpoint before the deletion is done.
        """
        if not self._pending_records:
            return
        with self._ranks.propagate_errors():
            if self._is_writing_rank:
                if self._delete_earlier_run:
                    self._delete_earlier_run()
                self._write_run_file(self._monitor.build_history(), finished=False)
                for name, records in self._pending_records.items():
                    self._write_file(folder.write_records, name, records)
        self._pending_records, self.owns_folder = {}, True

    def _write_run_file(self, history: History, finished: bool) -> None:
        findings = self._monitor.collect_plugin_findings(history) if history.step else []
        progress = describe_progress(self._session, finished)
        self._metadata = progress | {"findings": redact_secrets(findings)} | self._setup
        self._write_file(folder.write_records, RUN_FILE, [self._metadata])

    def _append_record(self, name: str, record: Mapping[str, Any]) -> None:
        line = {"step": self._backend.loop.step} | dict(redact_secrets(record) if name == GROUPS_FILE else record)
        if name == METRICS_FILE and self._is_writing_rank:
            self._monitor.add_metrics(line)
        if self._pending_records:
            self._pending_records[name].append(line)
        elif self._is_writing_rank:
            self._write_file(folder.append_record, name, line)

    def _write_file(self, write: Callable[[Path, Any], None], name: str, contents: Any) -> None:
        """Call `write` on a file of the run folder. If that fails in a run from Python, warn and stop recording."""
        try:
            if self._can_write:
                write(self._path / self._file_name(name), contents)
        except OSError as error:
            if self._recipe is not None:
                raise
            self._can_write = False
            self._backend.log.warn(f"Training goes on without a run folder: {error}. Set another output_dir.")

    def _file_name(self, name: str) -> str:
        """Return the name on disk. A run from Python keeps its sampled groups in `PRIVATE_GROUPS_FILE`."""
        return PRIVATE_GROUPS_FILE if name == GROUPS_FILE and self._recipe is None else name


class DiagnosisMonitor:
    """Diagnoses a run while it trains, on the rank that writes the run folder.

    It warns of each grave finding once, as soon as it appears, and logs all findings when the run ends.
    """

    def __init__(self, session: Session, run_folder: Path) -> None:
        self._session, self._log, self._run_folder = session, session.backend.log, run_folder
        self._series: dict[str, dict[int, float]] = {}
        """Each metric's values, by step."""
        self._next_diagnosis_step = 0.0
        self._reported_findings: set[tuple[str | None, str]] = set()
        self._failed_plugins: set[str] = set()

    def add_metrics(self, record: Mapping[str, Any]) -> None:
        """Add one record of the metrics file to the history."""
        for name, values in folder.to_metric_series([record]).items():
            self._series.setdefault(name, {}).update(values)

    def is_due(self, step: int) -> bool:
        return step >= self._next_diagnosis_step

    def build_history(self) -> History:
        """Return the metrics so far, with those that TRL has not logged yet, so that `logging_steps` delays nothing."""
        step, series = self._session.backend.loop.step, dict(self._series)
        for name, values in folder.to_metric_series([{"step": step, **self._log.pending_metrics()}]).items():
            series[name] = series.get(name, {}) | values
        return History(series=series, step=step)

    def collect_plugin_findings(self, history: History) -> list[dict[str, Any]]:
        """Call each plugin's `diagnose` hook, and return the findings in the form that `run.json` stores.

        A hook that raises an error gets a warning and is not called again. It does not stop the run.
        """
        pipeline, records = self._session.pipeline, []
        if pipeline is None:
            return []
        for name in pipeline.plugins_with("diagnose"):
            if name in self._failed_plugins:
                continue
            try:
                findings = pipeline.registry.call(name, "diagnose", check_findings, history=history)
            except (PluginError, UsageError) as error:
                self._failed_plugins.add(name)
                self._log.warn(f"{str(error).rstrip('.')}. Training goes on without its findings.")
            else:
                records += [to_json_safe(asdict(finding)) | {"plugin": name} for finding in findings]
        return records

    def warn_of_grave_findings(
        self, metadata: Mapping[str, Any], history: History, evals: Sequence[Mapping[str, Any]]
    ) -> None:
        """Diagnose the run, and warn of each grave finding that is new. `metadata` is the contents of `run.json`."""
        self._next_diagnosis_step = history.step * _DIAGNOSIS_GROWTH
        with self._catch_diagnosis_errors():
            for finding in diagnosis.diagnose(Case.from_run(metadata, history.series, evals), self._run_folder):
                if finding["grave"] and (key := (finding["plugin"], finding["name"])) not in self._reported_findings:
                    self._reported_findings.add(key)
                    self._log.warn(f"At step {history.step}, {diagnosis.format_finding(finding)}")

    def log_all_findings(self, metadata: Mapping[str, Any], evals: Sequence[Mapping[str, Any]]) -> None:
        with self._catch_diagnosis_errors():
            case = Case.from_run(metadata, self.build_history().series, evals)
            for finding in diagnosis.diagnose(case, self._run_folder):
                self._log.info(diagnosis.format_finding(finding))

    @contextmanager
    def _catch_diagnosis_errors(self) -> Iterator[None]:
        """Turn any error in the block into a warning, and suspend the periodic diagnosis.

        A diagnosis reads whatever reward functions log, and loads every installed plugin. Neither may end a run.
        """
        try:
            yield
        except Exception as error:
            self._next_diagnosis_step = math.inf
            self._log.warn(f"The run could not be diagnosed ({type(error).__name__}: {error}). It is not affected.")


# The contents of `run.json`


def describe_setup(session: Session, recipe: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the entries of `run.json` that are known before training, with secrets removed."""
    args: Any = session.backend.args
    pipeline, aggregator = session.pipeline, session.aggregator
    plugins = pipeline.registry.plugins if pipeline else {}
    settings = args.to_dict()
    setup = {
        "seed": args.seed,
        "plugins": {name: _replace_objects_with_names(dict(plugin)) for name, plugin in plugins.items()},
        "recipe": _drop_credentials(_approximate_recipe(session, args, settings) if recipe is None else recipe),
        "from_python": recipe is None,
        "versions": _collect_versions(tuple(plugins)),
        "processes": args.world_size,
        "settings": settings,
        "columns": sorted(getattr(session.backend.trainer_info.train_dataset, "column_names", None) or ()),
        "traits": {name: needs.traits for name, needs in pipeline.registry.needs.items()} if pipeline else {},
        "chooses_prompts": bool(
            pipeline and (pipeline.plugins_with("select_prompts") or pipeline.plugins_with("filter_prompts"))
        ),
    }
    setup |= {key: redact_secrets(to_json_safe(setup[key])) for key in ("plugins", "recipe", "settings")}
    rewards = {"rewards": aggregator.weights, "correctness_reward": aggregator.correctness_reward}
    return dict(to_json_safe(setup | rewards))


def describe_progress(session: Session, finished: bool) -> dict[str, Any]:
    """Return the entries of `run.json` that change during training."""
    return {
        "finished": finished,
        "steps": session.backend.loop.max_steps,
        "fast_paths": [name for name in FAST_PATH_NAMES if name in session.forward.paths],
        "outcomes": [asdict(outcome) for outcome in (session.outcomes if finished else session.summarize_plugins())],
    }


def _approximate_recipe(session: Session, args: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a run from Python in the form of a recipe, so that runs can be told apart.

    The result names the model, the reward functions and the plugins, and has the settings that are not the defaults.
    """
    defaults = {field.name: field.default for field in fields(args)}
    changed = {key: value for key, value in settings.items() if defaults.get(key, MISSING) not in (value, MISSING)}
    plugins = []
    for name, plugin in (session.pipeline.registry.plugins if session.pipeline else {}).items():
        options = {key: _replace_objects_with_names(value) for key, value in plugin if key in plugin.model_fields_set}
        plugins.append({name: options} if options else name)
    return {
        "model_name_or_path": session.backend.policy.model.config.name_or_path,
        "reward_funcs": list(session.aggregator.weights),
        "plugins": plugins,
    } | {key: value for key, value in changed.items() if key not in _GENERATED_SETTINGS}


def _drop_credentials(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe without its `env` and its Hub tokens.

    They get no placeholder, since whoever reruns the saved recipe has an environment and a Hub login of their own.
    """
    kept = {key: value for key, value in recipe.items() if key not in ("env", "hub_token", "push_to_hub_token")}
    if init_kwargs := kept.get("model_init_kwargs"):
        kept["model_init_kwargs"] = {key: value for key, value in init_kwargs.items() if key != "token"}
    return kept


def _replace_objects_with_names(value: Any) -> Any:
    """Replace each function or object in a plugin's option with its name, if its text has a memory address.

    The address differs from run to run, which would make equal options look different.
    """
    if isinstance(value, Mapping):
        return {key: _replace_objects_with_names(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_objects_with_names(item) for item in value]
    if isinstance(value, BaseModel):
        return _replace_objects_with_names(dict(value))
    if " at 0x" in str(value) and not isinstance(value, str):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return redact_secrets(value)  # a dataclass's secret fields must be found before it is converted to text


_package_version = cache(version)


@cache
def _collect_versions(plugins: tuple[str, ...]) -> dict[str, str]:
    """Return the versions of Python, of the core packages, and of the packages that provide these plugins."""
    installed = installed_plugins()
    entry_points = [point for name in plugins for point in installed.get_entry_points(name)]
    packages = (*_CORE_PACKAGES, *sorted({point.dist.name for point in entry_points if point.dist}))
    return {"python": platform.python_version()} | {name: _package_version(name) for name in packages}
