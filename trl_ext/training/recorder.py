"""What `run.json` says of a run.

Diagnoses a run as it trains. It says a grave finding once, as soon as that is sure, and all of them at the end.

Keeps a run folder up to date as training goes: costs, metrics, held-out accuracy and a sample of groups.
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
from trl_ext.pipeline import hook_results, hooks
from trl_ext.rollouts import metrics
from trl_ext.runs import folder, statistics
from trl_ext.runs.folder import EVALS_FILE, GROUPS_FILE, METRICS_FILE, PRIVATE_GROUPS_FILE, RUN_FILE, to_json_safe
from trl_ext.runs.samples import IMAGE_PLACEHOLDER, SampleDecoder, sample_batch
from trl_ext.training.output_dir import OutputDir
from trl_ext.training.session import Session
from trl_ext.training.step import StepRunner
from trl_ext.utils.redaction import redact_secrets

_PACKAGES = ("trl-ext", "trl", "transformers", "accelerate", "peft", "datasets", "torch")
_OF_ONE_RUN = ("logging_dir", "local_rank")
"""Settings that transformers fills in afresh each time."""


def describe_setup(session: Session, recipe: Mapping[str, Any] | None) -> dict[str, Any]:
    """What is known before training. A run from Python has no recipe, and gets a likeness that tells runs apart."""
    args: Any = session.backend.args
    pipeline, scorer = session.pipeline, session.aggregator
    plugins = pipeline.registry.plugins if pipeline else {}
    settings = args.to_dict()
    about = {
        "seed": args.seed,
        "plugins": {name: _named(dict(plugin)) for name, plugin in plugins.items()},
        "recipe": _without_logins(_likeness(session, args, settings) if recipe is None else recipe),
        "from_python": recipe is None,
        "versions": _versions(tuple(plugins)),
        "processes": args.world_size,
        "settings": settings,
        "columns": sorted(getattr(session.backend.trainer_info.train_dataset, "column_names", None) or ()),
        "traits": {name: needs.traits for name, needs in pipeline.registry.needs.items()} if pipeline else {},
        "chooses_prompts": bool(
            pipeline and (pipeline.plugins_with("select_prompts") or pipeline.plugins_with("filter_prompts"))
        ),
    }
    about |= {key: redact_secrets(to_json_safe(about[key])) for key in ("plugins", "recipe", "settings")}
    rewards = {"rewards": scorer.weights, "correctness_reward": scorer.correctness_reward}
    return dict(to_json_safe(about | rewards))


def describe_progress(session: Session, finished: bool) -> dict[str, Any]:
    return {
        "finished": finished,
        "steps": session.backend.loop.max_steps,
        "fast_paths": [name for name in FAST_PATH_NAMES if name in session.forward.paths],
        "outcomes": [asdict(outcome) for outcome in (session.outcomes if finished else session.outcomes_so_far())],
    }


def _without_logins(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """With no mark in their place: whoever uses the saved recipe has an environment and a Hub login of their own."""
    kept = {key: value for key, value in recipe.items() if key not in ("env", "hub_token", "push_to_hub_token")}
    if loading := kept.get("model_init_kwargs"):
        kept["model_init_kwargs"] = {key: value for key, value in loading.items() if key != "token"}
    return kept


def _likeness(session: Session, args: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The model, the rewards and the plugins by name, and the settings that are not the defaults."""
    defaults = {field.name: field.default for field in fields(args)}
    changed = {key: value for key, value in settings.items() if defaults.get(key, MISSING) not in (value, MISSING)}
    plugins = []
    for name, plugin in (session.pipeline.registry.plugins if session.pipeline else {}).items():
        options = {option: _named(value) for option, value in plugin if option in plugin.model_fields_set}
        plugins.append({name: options} if options else name)
    return {
        "model_name_or_path": session.backend.policy.model.config.name_or_path,
        "reward_funcs": list(session.aggregator.weights),
        "plugins": plugins,
    } | {key: value for key, value in changed.items() if key not in _OF_ONE_RUN}


def _named(value: Any) -> Any:
    """An option, with each function or other object as its name. What those print differs from run to run."""
    if isinstance(value, Mapping):
        return {key: _named(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_named(item) for item in value]
    if isinstance(value, BaseModel):
        return _named(dict(value))
    if " at 0x" in str(value) and not isinstance(value, str):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return redact_secrets(value)  # a dataclass, before it becomes text


@cache
def _versions(plugins: tuple[str, ...]) -> dict[str, str]:
    installed = hooks.installed_plugins()
    homes = sorted({point.dist.name for name in plugins for point in installed.get_entry_points(name) if point.dist})
    return {"python": platform.python_version()} | {name: _version(name) for name in (*_PACKAGES, *homes)}


_version = cache(version)


_GROWTH = 1.05
"""A look reads the whole history, so the next one comes once that has grown by this factor."""


class DiagnosisMonitor:
    """Runs on the rank that writes the run folder."""

    def __init__(self, session: Session, home: Path) -> None:
        self._session, self._log, self._home = session, session.backend.log, home
        self._series: dict[str, dict[int, float]] = {}
        self._next_look = 0.0
        self._said: set[tuple[str | None, str]] = set()
        self._broken: set[str] = set()

    def see(self, record: Mapping[str, Any]) -> None:
        """Take in one line of the metrics."""
        for name, values in folder.to_metric_series([record]).items():
            self._series.setdefault(name, {}).update(values)

    def is_due(self, step: int) -> bool:
        return step >= self._next_look

    def history(self) -> History:
        """With what TRL has gathered since it last logged, so that `logging_steps` delays no finding."""
        step, series = self._session.backend.loop.step, dict(self._series)
        for name, values in folder.to_metric_series([{"step": step, **self._log.pending_metrics()}]).items():
            series[name] = series.get(name, {}) | values
        return History(series=series, step=step)

    def plugins_findings(self, history: History) -> list[dict[str, Any]]:
        """As `run.json` holds them. A fault in this hook is no reason to lose a run."""
        pipeline, found = self._session.pipeline, []
        if pipeline is None:
            return []
        for name in pipeline.plugins_with("diagnose"):
            if name in self._broken:
                continue
            try:
                findings = pipeline.registry.call(name, "diagnose", hook_results.check_findings, history=history)
            except (PluginError, UsageError) as error:
                self._broken.add(name)
                self._log.warn(f"{str(error).rstrip('.')}. Training goes on without its findings.")
            else:
                found += [folder.to_json_safe(asdict(finding)) | {"plugin": name} for finding in findings]
        return found

    def look(self, about: Mapping[str, Any], history: History, evals: Sequence[Mapping[str, Any]]) -> None:
        self._next_look = history.step * _GROWTH
        with self._sparing_the_run():
            for entry in diagnosis.diagnose(Case.from_run(about, history.series, evals), self._home):
                if entry["grave"] and (key := (entry["plugin"], entry["name"])) not in self._said:
                    self._said.add(key)
                    self._log.warn(f"At step {history.step}, {diagnosis.format_finding(entry)}")

    def conclude(self, about: Mapping[str, Any], evals: Sequence[Mapping[str, Any]]) -> None:
        with self._sparing_the_run():
            for entry in diagnosis.diagnose(Case.from_run(about, self.history().series, evals), self._home):
                self._log.info(diagnosis.format_finding(entry))

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        """A diagnosis reads whatever rewards log, and every installed plugin's remedies. Neither may end a run."""
        try:
            yield
        except Exception as error:
            self._next_look = math.inf
            self._log.warn(f"The run could not be diagnosed ({type(error).__name__}: {error}). It is not affected.")


_SAMPLED_BATCHES = 12
_CONTEXT = 4
_LINE_FILES = {
    METRICS_FILE: folder.is_metrics_record,
    EVALS_FILE: folder.is_evaluation_record,
    GROUPS_FILE: folder.is_group_record,
}


class RunRecorder(transformers.TrainerCallback):  # type: ignore[misc]
    """Runs on every rank, and writes on the first. What a folder holds of an earlier run stays until a step has worked.

    Args:
        make_room: Removes an earlier run that this one replaces.
        recipe: None for a run from Python. That one goes on if it cannot write its records.
        evaluate: Gives a summary of held-out accuracy. It is called before training, after it, and `every` steps.
        every: A number of steps, or a share of the run below 1.
    """

    def __init__(
        self,
        session: Session,
        output: OutputDir,
        make_room: Callable[[], None] | None,
        recipe: Mapping[str, Any] | None = None,
        evaluate: Callable[[], dict[str, Any]] | None = None,
        every: float | None = None,
    ) -> None:
        self._session, self._backend = session, session.backend
        self._recipe, self._evaluate, self._every = recipe, evaluate, every
        self._earlier, self._path = output.find_resumed_records(), output.path
        self._writes: bool = session.backend.args.should_save
        self._costs: dict[str, float] = dict.fromkeys(folder.COST_FIELDS, 0)
        self._started, self._next_sample = 0.0, 0.0
        self._make_room, self._ranks = make_room, session.backend.ranks
        self._unwritten: dict[str, list[dict[str, Any]]] = {}
        """Each file's records, for as long as the folder is still the earlier run's."""
        self._monitor, self._can_write = DiagnosisMonitor(session, self._path), True
        self._set_up: dict[str, Any] = {}
        self._about: dict[str, Any] = {}
        self.evals: list[dict[str, Any]] = []
        self.owns_folder = False
        if ahead := output.find_newer_checkpoint():
            self._backend.log.warn(
                f"{ahead} is not the checkpoint that this run resumes from. Until the run has passed it, "
                "resume_from_checkpoint without a path would take it. Move it away, or set another output_dir."
            )

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._set_up = describe_setup(self._session, self._recipe)
        kept: dict[str, list[dict[str, Any]]] = {name: [] for name in _LINE_FILES}
        with self._ranks.propagate_errors():
            if self._earlier and self._writes:
                for name, is_whole in _LINE_FILES.items():
                    records = folder.read_records(self._earlier / self._file(name), is_whole)
                    kept[name] = [record for record in records if record["step"] <= state.global_step]
        self._unwritten, self.evals = kept, list(kept[EVALS_FILE])
        for record in kept[METRICS_FILE]:
            self._monitor.see(record)
        if totals := [record for record in kept[METRICS_FILE] if "seconds" in record]:
            self._costs = {cost: totals[-1][cost] for cost in folder.COST_FIELDS}
        next_sample = kept[GROUPS_FILE][-1]["step"] + state.max_steps / _SAMPLED_BATCHES if kept[GROUPS_FILE] else 0
        self._next_sample, has_records = self._ranks.broadcast((next_sample, bool(kept[METRICS_FILE])))
        if self._ranks.broadcast(self._earlier is None and self._make_room is None):
            self._take_over()
        if not has_records:
            self._append(METRICS_FILE, self._costs | self._held_out())

    def _take_over(self) -> None:
        """Make the folder this run's. No rank goes on to save a checkpoint before that is done."""
        if not self._unwritten:
            return
        with self._ranks.propagate_errors():
            if self._writes:
                if self._make_room:
                    self._make_room()
                self._describe(finished=False)
                for name, records in self._unwritten.items():
                    self._store(folder.write_records, name, records)
        self._unwritten, self.owns_folder = {}, True

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Before any checkpoint of this step, so that the records never lag behind one."""
        driver, step = self._session.step_runner, state.global_step
        spent = self._session.services.token_counts.pop_counts() | {"seconds": time.perf_counter() - self._started}
        for cost, amount in spent.items():
            self._costs[cost] += amount
        record = dict(self._costs)
        if driver is not None:
            record |= self._batch(driver, step, state.max_steps)
        every = self._every and (math.ceil(self._every * state.max_steps) if self._every < 1 else self._every)
        if step >= state.max_steps or (every and step % every == 0):
            for name, value in (scores := self._held_out()).items():
                self._backend.log.add(name, value)
                control.should_log = True
            record |= scores
        self._append(METRICS_FILE, record)
        self._take_over()
        was_evaluated = bool(self.evals) and self.evals[-1]["step"] == step
        if self._writes and (was_evaluated or self._monitor.is_due(step)):
            history = self._monitor.history()
            self._write_about(history, finished=False)
            self._monitor.look(self._about, history, self.evals)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._take_over()  # a resumed run may have had no step left

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        self._append(METRICS_FILE, logs)

    def finish(self) -> None:
        """Call it once the model is saved."""
        self._describe(finished=True)

    def show_findings(self) -> None:
        if self._writes:
            self._monitor.conclude(self._about, self.evals)

    def _batch(self, driver: StepRunner, step: int, steps: int) -> dict[str, float]:
        """The metrics of the current batch. Now and then a sample of its groups is written too."""
        if driver.groups and step >= self._next_sample and driver.has_trained_on_all_rollouts:
            self._next_sample = step + steps / _SAMPLED_BATCHES
            pipeline = driver.pipeline
            plain = pipeline.add_grpo_advantages(pipeline.sampled_groups)
            for entry in sample_batch(
                plain, driver.groups, driver.gather_token_weights(), SampleDecoder(self._pieces, self._text)
            ):
                self._append(GROUPS_FILE, entry)
        has_groups = self._backend.args.num_generations > 1
        return metrics.compute_batch_metrics(
            driver.pipeline.sampled_groups, driver.groups, self._session.aggregator, has_groups
        )

    def _pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each token adds to those before it. A character of several tokens goes to the last."""
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            first = max(start - _CONTEXT, 0)
            before, after = (self._backend.generation.tokenizer.decode(list(ids[first:stop])) for stop in (start, end))
            whole = not after.endswith("\ufffd") or end == len(ids) or end - start >= _CONTEXT
            pieces.append(after[len(before) :] if whole else "")
            start = end if whole else start
        return pieces

    def _text(self, ids: Sequence[int]) -> str:
        image_id = getattr(self._backend.policy.model.config, "image_token_id", None)
        runs = groupby(ids, key=lambda token: token == image_id)
        decode = self._backend.generation.tokenizer.decode
        return "".join(IMAGE_PLACEHOLDER if is_image else decode(list(run)) for is_image, run in runs)

    def _held_out(self) -> dict[str, float]:
        if self._evaluate is None:
            return {}
        self.evals.append({"step": self._backend.loop.step} | self._evaluate())
        self._append(EVALS_FILE, self.evals[-1])
        return statistics.evaluation_metrics(self.evals[-1])

    def _describe(self, finished: bool) -> None:
        if self._writes:
            self._write_about(self._monitor.history(), finished)

    def _write_about(self, history: History, finished: bool) -> None:
        findings = self._monitor.plugins_findings(history) if history.step else []
        self._about = describe_progress(self._session, finished) | {"findings": redact_secrets(findings)} | self._set_up
        self._store(folder.write_records, RUN_FILE, [self._about])

    def _append(self, name: str, record: Mapping[str, Any]) -> None:
        line = {"step": self._backend.loop.step} | dict(redact_secrets(record) if name == GROUPS_FILE else record)
        if name == METRICS_FILE and self._writes:
            self._monitor.see(line)
        if self._unwritten:
            self._unwritten[name].append(line)
        elif self._writes:
            self._store(folder.append_record, name, line)

    def _file(self, name: str) -> str:
        return PRIVATE_GROUPS_FILE if name == GROUPS_FILE and self._recipe is None else name

    def _store(self, write: Callable[[Path, Any], None], name: str, contents: Any) -> None:
        try:
            if self._can_write:
                write(self._path / self._file(name), contents)
        except OSError as error:
            if self._recipe is not None:
                raise
            self._can_write = False
            self._backend.log.warn(f"Training goes on without a run folder: {error}. Set an output_dir of its own.")
