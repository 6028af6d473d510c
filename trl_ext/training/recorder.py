"""Writes the run folder during training.

`RunRecorder` records costs, metrics, held-out evaluations and a sample of the groups. `DiagnosisMonitor` diagnoses the
run from those records as they grow.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet
import transformers

from trl_ext import diagnosis
from trl_ext.api.plugin import History
from trl_ext.diagnosis.case import Case
from trl_ext.errors import PluginError, UsageError
from trl_ext.pipeline.hook_results import check_findings
from trl_ext.rollouts.metrics import compute_batch_metrics
from trl_ext.runs import folder
from trl_ext.runs.folder import EVALS_FILE, GROUPS_FILE, METRICS_FILE, PRIVATE_GROUPS_FILE, RUN_FILE, to_json_safe
from trl_ext.runs.samples import IMAGE_PLACEHOLDER, SampleDecoder, sample_batch
from trl_ext.runs.statistics import evaluation_metrics
from trl_ext.training.evaluation import Evaluation, print_held_out_change
from trl_ext.training.output_dir import OutputDir
from trl_ext.training.run_description import describe_progress, describe_setup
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
_SAMPLING_SETTINGS = (
    *("bf16", "chat_template_kwargs", "fp16", "generation_kwargs", "max_completion_length"),
    *("max_tool_calling_iterations", "min_p", "repetition_penalty", "reward_weights", "seed", "temperature"),
    *("top_k", "top_p", "trust_remote_code"),
)
"""The settings of a run from Python that `trl-ext eval` takes over."""


class RunRecorder(transformers.TrainerCallback):  # type: ignore[misc]
    """A trainer callback that keeps the run folder up to date. It runs on every rank, and writes on the first.

    If the folder holds an earlier run, or the run is resumed, the records are kept in memory until the first step has
    succeeded. A run that fails to start therefore destroys nothing.

    Args:
        delete_earlier_run: What `OutputDir.claim` yielded.
        evaluation: The held-out evaluation. It runs before training, after it, and as `eval_every` says.
        recipe: The recipe's values, or None for a run from Python. A run from Python continues if its records cannot
            be written.
        eval_keys: For a run from Python, the keys of a recipe that `trl-ext eval` needs, besides TRL's settings and the
            data. None stands for a value that a recipe cannot name.
    """

    def __init__(
        self,
        session: Session,
        output: OutputDir,
        delete_earlier_run: Callable[[], None] | None,
        evaluation: Evaluation | None,
        recipe: Mapping[str, Any] | None = None,
        eval_keys: Mapping[str, Any] | None = None,
    ) -> None:
        self.evals: list[dict[str, Any]] = []
        self.owns_folder = False
        """Whether this run has replaced whatever the folder held before."""
        self._session, self._backend, self._ranks = session, session.backend, session.backend.ranks
        self._recipe, self._evaluation, self._eval_keys = recipe, evaluation, eval_keys
        self._own_metrics: set[str] = set()
        """The metrics that this class computes. It hands them to TRL's log too, for the trackers."""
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
        if self._eval_keys is not None:
            self._setup["eval_recipe"] = self._describe_eval_recipe(self._eval_keys)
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
            self._record_own_metrics(record := self._costs | self._run_evaluation())
            if self.evals:
                self._backend.log.send_now(record)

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
            record |= (scores := self._run_evaluation())
            control.should_log |= bool(scores)
        self._record_own_metrics(record)
        for name, value in record.items():  # TRL logs the mean since its last log, which would not suit a total
            (self._backend.log.set if name in self._costs else self._backend.log.add)(name, value)
        self._take_over_folder()
        self._diagnose_if_due(step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        if others := {name: value for name, value in logs.items() if name not in self._own_metrics}:
            self._append_record(METRICS_FILE, others)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._take_over_folder()  # a resumed run may have had no step left

    # After training

    def finish(self) -> None:
        """Mark the run as finished in `run.json`. Call this once the model is saved."""
        if self._is_writing_rank:
            self._write_run_file(self._monitor.build_history(), finished=True)

    def show_results(self) -> None:
        """Print any held-out results, and log all the findings of the run's diagnosis."""
        if self.evals and self._ranks.index == 0:
            print_held_out_change(self.evals[0], self.evals[-1])
        if self._is_writing_rank:
            self._monitor.log_all_findings(self._metadata, self.evals)

    # What is recorded

    def _record_own_metrics(self, metrics: Mapping[str, float]) -> None:
        self._own_metrics |= metrics.keys()
        self._append_record(METRICS_FILE, metrics)

    def _describe_eval_recipe(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Return the recipe with which `trl-ext eval` repeats the evaluation of a run from Python."""
        settings = self._setup["settings"]
        sampling = {name: settings[name] for name in _SAMPLING_SETTINGS if settings.get(name) is not None}
        return dict(redact_secrets(to_json_safe(sampling | dict(keys))))

    def _save_held_out_rows(self) -> None:
        """Keep the held-out rows of a run from Python, for `trl-ext eval`. No recipe says where they came from."""
        if self._recipe is not None or self._evaluation is None or not self._can_write:
            return
        try:
            table = datasets.Dataset.from_list(self._evaluation.rows).data.table
            pyarrow.parquet.write_table(table, self._path / folder.HELD_OUT_FILE)
        except (OSError, pyarrow.ArrowException) as error:
            self._backend.log.warn(f"The held-out rows cannot be saved, so `trl-ext eval` must be given them: {error}")

    def _add_step_costs(self) -> None:
        token_counts = self._session.services.token_counts.pop_counts()
        for cost, amount in (token_counts | {"seconds": time.perf_counter() - self._step_start_time}).items():
            self._costs[cost] += amount

    def _compute_batch_metrics(self, step_runner: StepRunner) -> dict[str, float]:
        sampled, trained = step_runner.pipeline.sampled_groups, step_runner.groups
        has_groups = self._backend.args.num_generations > 1
        return compute_batch_metrics(sampled, trained, self._session.aggregator, has_groups)

    def _is_evaluation_due(self, step: int, max_steps: int) -> bool:
        interval = self._evaluation and self._evaluation.settings.eval_every
        if interval and interval < 1:
            interval = math.ceil(interval * max_steps)
        return step >= max_steps or bool(interval and step % interval == 0)

    def _run_evaluation(self) -> dict[str, float]:
        """Run and record the held-out evaluation, if the run has one, and return its metrics."""
        if self._evaluation is None:
            return {}
        self.evals.append({"step": self._backend.loop.step} | self._evaluation(self._session))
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
                self._save_held_out_rows()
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
            if step not in series.get(name, {}):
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
