"""A recipe's model, prompts and rewards, loaded to sample from and not to train.

What `trl-ext collect` has found so far, kept so that it can be picked up again.

Samples a model over a training set for verified solutions, in a way that can be picked up again.
"""

import json
import math
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from trl_ext.api.episodes import encode_solution_turns
from trl_ext.api.types import Rollout
from trl_ext.errors import UsageError
from trl_ext.jobs import job
from trl_ext.jobs.job import Job
from trl_ext.pipeline.requirements import describe_threshold_problem
from trl_ext.recipe import launch, schema
from trl_ext.runs import folder
from trl_ext.trainer import get_session
from trl_ext.training.session import Session, sample_held_out_groups
from trl_ext.utils.images import has_images
from trl_ext.utils.patching import patch_attributes

_TRAINING_ONLY = (
    *("auto_find_batch_size", "beta", "deepspeed", "eval_strategy", "fsdp", "fsdp_config", "generation_batch_size"),
    *("gradient_accumulation_steps", "load_best_model_at_end", "parallelism_config", "plugins", "push_to_hub"),
    *("resume_from_checkpoint", "steps_per_generation", "sync_ref_model", "use_peft", "vllm_enable_sleep_mode"),
)
_MAX_VLLM_SEQUENCES = 4096
"""vLLM takes no more sequences at once than tokens, and TRL gives it this many tokens."""


@contextmanager
def load_for_sampling(values: Mapping[str, Any], held_out: bool) -> Iterator[tuple[job.Job, Session]]:
    """Sampling goes through a trainer, so that prompts, stop tokens and rewards are exactly those of training."""
    values = schema.validate_keys(launch.split_launcher(values)[0])
    kept = {key: value for key, value in values.items() if key not in _TRAINING_ONLY}
    with tempfile.TemporaryDirectory() as scratch:
        idle = {"output_dir": scratch, "report_to": "none", "max_steps": 1, "eval_every": None}
        idle |= {"num_generations": 2, "per_device_train_batch_size": 2, "eval_accuracy": held_out}
        at_once = values.get("eval_batch_size") or 64
        ready = job.prepare_job(kept | idle | {"eval_batch_size": at_once}, training=False)
        ready.log_length_warnings()
        # TRL gives a colocated vLLM room for per_device_train_batch_size × steps_per_generation rows of each rank.
        # A batch of that size would need as many prompts, so the steps are raised only while the trainer is built.
        rows = min(at_once, _MAX_VLLM_SEQUENCES // ready.args.vllm_tensor_parallel_size)
        with patch_attributes(ready.args, steps_per_generation=math.ceil(rows / 2) if ready.args.use_vllm else 1):
            session = get_session(ready.build_trainer())
        session.choose_fast_paths()
        yield ready, session


class ProgressFile:
    """A file beside the output. Its first record says what is being collected, and each other holds some prompts.

    Such a record has the number of its first prompt, and a checksum that covers the settings too. So it stands alone,
    whichever other lines are lost.
    """

    def __init__(self, output: Path, settings: list[Any]) -> None:
        self._output, self._settings = output, settings
        self._path = output.with_suffix(".progress.jsonl")
        self.found: list[list[str]] = []
        """The solutions of each prompt, up to the first that is missing."""
        try:
            if output.exists():  # another has just finished
                raise UsageError(f"{output} exists already. Move it, or choose another --output.")
            self._parts = self._read()
            records = [self._record(start, solutions) for start, solutions in sorted(self._parts.items())]
            folder.write_records(self._path, [{"settings": settings}, *records])  # without any damaged line
        except OSError as error:
            raise UsageError(f"Cannot write {self._path}: {error.strerror}. Choose another --output.") from None
        while self.saved_from(len(self.found)):
            self.found += self.saved_from(len(self.found))

    def saved_from(self, start: int) -> list[list[str]]:
        """The solutions that the file has for the prompts from `start` on, if any. They may lie beyond a lost line."""
        return self._parts.get(start, [])

    def add(self, solutions: list[list[str]]) -> None:
        """Those of the next prompts."""
        if solutions != self.saved_from(len(self.found)):
            folder.append_record(self._path, self._record(len(self.found), solutions))
        self.found += solutions

    def _record(self, start: int, solutions: list[list[str]]) -> dict[str, Any]:
        checksum = zlib.crc32(json.dumps([self._settings, start, solutions]).encode())
        return {"start": start, "solutions": solutions, "crc32": checksum}

    def _read(self) -> dict[int, list[list[str]]]:
        """The solutions in each good record, by the number of its first prompt."""
        lines = dict(folder.read_numbered_records(self._path))
        same_settings = lines.pop(1, None) == {"settings": self._settings}
        parts: dict[int, list[list[str]]] = {}
        damaged: list[int] = []
        start = 0
        for number, record in lines.items():
            if record is None or not folder.matches_schema(record, {"solutions": [[str]]}):
                damaged.append(number)
            elif record == self._record(record.get("start", 0), record["solutions"]):
                parts[record["start"]] = record["solutions"]
            elif same_settings and not damaged and list(record) == ["solutions"]:  # an older file has only its order
                parts[start] = record["solutions"]
                start += len(record["solutions"])
            else:
                damaged.append(number)
        if lines and not parts and not same_settings:
            raise UsageError(
                f"{self._path} is from another model, data or settings. Repeat that command, or delete the file."
            )
        folder.warn_of_damaged_lines(self._path, damaged if same_settings or not lines else [1, *damaged])
        return parts

    def finish(self, rows: Iterable[Mapping[str, Any]]) -> None:
        partial = self._output.with_suffix(".partial")
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(folder.to_json_safe(row), ensure_ascii=False) + "\n" for row in rows)
        partial.replace(self._output)
        self._path.unlink()


_EARLY_CHECK_SCORES = 256
"""The settings are judged after about so many, to save a long collection, and again at the end."""


def collect_solutions(job: Job, session: Session, samples: int, progress: ProgressFile) -> list[list[str]]:
    """For each prompt, the completions that finished and are correct."""
    dataset, at_once = job.train_set, job.extras.eval_batch_size or 1
    if not isinstance(dataset, Sized) or has_images(dataset[0]):  # type: ignore[index]
        raise UsageError("collect needs a dataset that is not streamed and has no images.")
    size, total = max(at_once // samples, 1), len(dataset)
    starts = range(len(progress.found), total, size)
    early = starts.start + _EARLY_CHECK_SCORES // (size * samples) * size
    reward, scores, fault = job.correctness_reward, set[float | None](), None
    are_finished: list[bool] = []  # of the correct completions
    with tqdm(desc="collect", total=total, initial=len(progress.found), unit="prompt") as bar:
        for start in starts:
            if kept := progress.saved_from(start):  # it lay beyond a damaged line
                progress.add(kept)
                bar.update(len(kept))
                continue
            rows = [job.train_set[i] for i in range(start, min(start + size, total))]
            groups = sample_held_out_groups(session, rows, samples, None, at_once, start)
            solved = [[row for row in group.rollouts if row.correct and row.finished] for group in groups]
            progress.add([[_solution_text(row, session) for row in of_group] for of_group in solved])
            bar.update(len(rows))
            scores.update(rollout.rewards[reward] for group in groups for rollout in group.rollouts)
            are_finished += [row.finished for group in groups for row in group.rollouts if row.correct]
            if start in (early, starts[-1]) and not fault:
                fault = describe_threshold_problem(
                    reward, scores, job.extras.correct_threshold
                ) or _find_truncation_problem(are_finished)
                if fault:
                    session.backend.log.warn(f"The collected solutions may not be the ones that you want. {fault}")
    return progress.found


def _find_truncation_problem(are_finished: list[bool]) -> str | None:
    cut_off = are_finished.count(False)
    if cut_off <= len(are_finished) / 2:
        return None
    return (
        f"{cut_off:,} of {len(are_finished):,} correct completions so far were cut off, and those are not kept. "
        "Raise max_completion_length."
    )


def _solution_text(row: Rollout, session: Session) -> str:
    """Of an episode, only the policy's turns are kept. Playing them again gives the tools' results."""
    calls_a_tool = any(message.get("tool_calls") for message in row.messages)  # which control tokens may mark
    if len(row.turns) < 2 and not calls_a_tool:
        return row.text
    decode = session.backend.generation.tokenizer.decode
    turns = [list(row.completion_ids[turn.start : turn.end]) for turn in row.turns]
    return encode_solution_turns([decode(ids, clean_up_tokenization_spaces=False) for ids in turns])
