"""Samples from a model without training it, for `trl-ext eval` and `trl-ext collect`.

`collect` keeps the correct completions of each training prompt. It saves its progress, so that it can be resumed.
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
from trl_ext.jobs.job import Job, prepare_job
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
    *("generate_ahead", "warmup_steps"),
)
"""The keys that are dropped from a recipe when it is used only for sampling."""
_MAX_VLLM_SEQUENCES = 4096
"""vLLM requires `max_num_seqs` to be at most `max_num_batched_tokens`, which TRL sets to this value."""

_EARLY_CHECK_SCORES = 256
"""After about this many completions, and again at the end, `collect` warns of settings that lose solutions."""


@contextmanager
def load_for_sampling(values: Mapping[str, Any], held_out: bool) -> Iterator[tuple[Job, Session]]:
    """Load a recipe's model, data and rewards, and yield the job and a session to sample with.

    A trainer is built, though never trained, so that prompts, stop tokens and rewards are exactly those of training.

    Args:
        values: The recipe.
        held_out: Whether to load the held-out set and prepare its evaluation, in place of the training set.
    """
    values = schema.validate_keys(launch.split_launcher(values)[0])
    sampling_values = {key: value for key, value in values.items() if key not in _TRAINING_ONLY}
    with tempfile.TemporaryDirectory() as scratch:
        overrides = {"output_dir": scratch, "report_to": "none", "max_steps": 1, "eval_every": None}
        overrides |= {"num_generations": 2, "per_device_train_batch_size": 2, "eval_accuracy": held_out}
        batch_size = values.get("eval_batch_size") or 64
        job = prepare_job(sampling_values | overrides | {"eval_batch_size": batch_size}, training=False)
        job.log_length_warnings()
        # TRL gives a colocated vLLM room for per_device_train_batch_size × steps_per_generation sequences per rank.
        # A batch of that size would need as many prompts, so the steps are raised only while the trainer is built.
        sequences = min(batch_size, _MAX_VLLM_SEQUENCES // job.args.vllm_tensor_parallel_size)
        with patch_attributes(job.args, steps_per_generation=math.ceil(sequences / 2) if job.args.use_vllm else 1):
            session = get_session(job.build_trainer())
        session.choose_fast_paths()
        yield job, session


class ProgressFile:
    """The solutions collected so far, in a JSON Lines file beside the output.

    The first record holds the `settings` that identify the collection. Each later record holds the solutions of some
    consecutive prompts, the index of the first of those prompts, and a checksum that also covers the settings. A record
    therefore stays usable, whichever other lines are lost.
    """

    def __init__(self, output: Path, settings: list[Any]) -> None:
        self._output, self._settings = output, settings
        self._path = output.with_suffix(".progress.jsonl")
        self.found: list[list[str]] = []
        """The solutions of each prompt, up to the first prompt that has not been collected."""
        try:
            if output.exists():  # another process finished it before this one got the lock
                raise UsageError(f"{output} exists already. Move it, or choose another --output.")
            self._saved = self._read()
            records = [self._record(start, solutions) for start, solutions in sorted(self._saved.items())]
            folder.write_records(self._path, [{"settings": settings}, *records])  # this drops any damaged lines
        except OSError as error:
            raise UsageError(f"Cannot write {self._path}: {error.strerror}. Choose another --output.") from None
        while self.saved_from(len(self.found)):
            self.found += self.saved_from(len(self.found))

    def saved_from(self, start: int) -> list[list[str]]:
        """Return the solutions in the saved record that begins at prompt `start`, or an empty list."""
        return self._saved.get(start, [])

    def add(self, solutions: list[list[str]]) -> None:
        """Add the solutions of the next prompts, and save them unless the file already has them."""
        if solutions != self.saved_from(len(self.found)):
            folder.append_record(self._path, self._record(len(self.found), solutions))
        self.found += solutions

    def _record(self, start: int, solutions: list[list[str]]) -> dict[str, Any]:
        checksum = zlib.crc32(json.dumps([self._settings, start, solutions]).encode())
        return {"start": start, "solutions": solutions, "crc32": checksum}

    def _read(self) -> dict[int, list[list[str]]]:
        """Return the solutions in each intact record, by the index of its first prompt. Warns of damaged lines."""
        lines = dict(folder.read_numbered_records(self._path))
        same_settings = lines.pop(1, None) == {"settings": self._settings}
        saved: dict[int, list[list[str]]] = {}
        damaged: list[int] = []
        start = 0
        for number, record in lines.items():
            if record is None or not folder.matches_schema(record, {"solutions": [[str]]}):
                damaged.append(number)
            elif record == self._record(record.get("start", 0), record["solutions"]):
                saved[record["start"]] = record["solutions"]
            elif same_settings and not damaged and list(record) == ["solutions"]:  # the format without checksums
                saved[start] = record["solutions"]
                start += len(record["solutions"])
            else:
                damaged.append(number)
        if lines and not saved and not same_settings:
            raise UsageError(
                f"{self._path} is from another model, data or settings. Repeat that command, or delete the file."
            )
        folder.warn_of_damaged_lines(self._path, damaged if same_settings or not lines else [1, *damaged])
        return saved

    def finish(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write the output file atomically, and delete the progress file."""
        partial = self._output.with_suffix(".partial")
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(folder.to_json_safe(row), ensure_ascii=False) + "\n" for row in rows)
        partial.replace(self._output)
        self._path.unlink()


def collect_solutions(job: Job, session: Session, samples: int, progress: ProgressFile) -> list[list[str]]:
    """Sample `samples` completions of each training prompt, and return those that are finished and correct.

    Prompts that `progress` already has are not sampled again. The result has one list of solutions for each prompt.
    """
    dataset, batch_size = job.train_set, job.extras.eval_batch_size or 1
    if not isinstance(dataset, Sized) or has_images(dataset[0]):  # type: ignore[index]
        raise UsageError("collect needs a dataset that is not streamed and has no images.")
    prompts_per_chunk, total = max(batch_size // samples, 1), len(dataset)
    starts = range(len(progress.found), total, prompts_per_chunk)
    early_check_start = starts.start + _EARLY_CHECK_SCORES // (prompts_per_chunk * samples) * prompts_per_chunk
    reward, scores, problem = job.correctness_reward, set[float | None](), None
    are_finished: list[bool] = []  # one flag for each correct completion
    with tqdm(desc="collect", total=total, initial=len(progress.found), unit="prompt") as bar:
        for start in starts:
            if saved := progress.saved_from(start):  # a record that followed a damaged line
                progress.add(saved)
                bar.update(len(saved))
                continue
            rows = [job.train_set[i] for i in range(start, min(start + prompts_per_chunk, total))]
            groups = sample_held_out_groups(session, rows, samples, None, batch_size, start)
            solved = [
                [rollout for rollout in group.rollouts if rollout.correct and rollout.finished] for group in groups
            ]
            progress.add([[_solution_text(rollout, session) for rollout in rollouts] for rollouts in solved])
            bar.update(len(rows))
            scores.update(rollout.rewards[reward] for group in groups for rollout in group.rollouts)
            are_finished += [rollout.finished for group in groups for rollout in group.rollouts if rollout.correct]
            if start in (early_check_start, starts[-1]) and not problem:
                problem = describe_threshold_problem(reward, scores, job.extras.correct_threshold)
                problem = problem or _find_truncation_problem(are_finished)
                if problem:
                    session.backend.log.warn(f"The collected solutions may not be the ones that you want. {problem}")
    return progress.found


def _find_truncation_problem(are_finished: list[bool]) -> str | None:
    """Describe the problem if more than half of the correct completions were truncated, or else return None."""
    cut_off = are_finished.count(False)
    if cut_off <= len(are_finished) / 2:
        return None
    return (
        f"{cut_off:,} of {len(are_finished):,} correct completions so far were cut off, and those are not kept. "
        "Raise max_completion_length."
    )


def _solution_text(rollout: Rollout, session: Session) -> str:
    """Return a rollout as the text of a solution.

    Of an episode only the policy's turns are kept, since replaying them reproduces the tools' results.
    """
    # A tool call may be marked by special tokens, which `rollout.text` leaves out.
    calls_a_tool = any(message.get("tool_calls") for message in rollout.messages)
    if len(rollout.turns) < 2 and not calls_a_tool:
        return rollout.text
    decode = session.backend.generation.tokenizer.decode
    turns = [list(rollout.completion_ids[turn.start : turn.end]) for turn in rollout.turns]
    return encode_solution_turns([decode(ids, clean_up_tokenization_spaces=False) for ids in turns])
