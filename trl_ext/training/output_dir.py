"""Protects `output_dir`, so that a new run neither overwrites another run there nor mixes its files with that run's.

The same rules apply to runs from a recipe and from Python.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trl_ext.checkpoint.manifest import DISCARDED_PREFIX, delete_path, list_checkpoints, verify_checkpoint
from trl_ext.errors import UsageError
from trl_ext.runs import folder
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.locks import hold_lock

_LOCK_FILE = "_trl_ext.lock"
_RUN_PATTERNS = (
    "checkpoint-[0-9]*",
    folder.RUN_FILE,
    "config.json",
    "adapter_config.json",
    "trainer_state.json",
    "model*.safetensors*",
    "adapter_model.safetensors",
)
"""The files that show that a folder holds a run, in the order in which they are deleted.

If the deletion is interrupted, any remaining checkpoint still has its records, and a remaining `run.json` its model.
"""
_RECORD_PATTERNS = (
    folder.METRICS_FILE,
    folder.EVALS_FILE,
    folder.GROUPS_FILE,
    folder.PRIVATE_GROUPS_FILE,
    folder.HELD_OUT_FILE,
    "completions/completions_*.parquet",
)


@dataclass(frozen=True)
class OutputDir:
    """The `output_dir` of a run that is about to start."""

    path: Path
    resume: str | Path | bool | None
    """The value of `resume_from_checkpoint`."""
    model_name: str
    """The name or path of the model to train, which overwriting must not delete."""
    overwrite: bool
    has_own_records: bool = False
    """Whether the same trainer has trained here before. It may then replace its records, but not saved weights."""

    def check(self, is_first_rank: bool) -> None:
        """Raise the errors that `claim` would raise, so that they come before the model loads."""
        if is_first_rank and (self.path / _LOCK_FILE).exists():
            with self._hold_lock():
                pass
        self._check_earlier_run()

    @contextmanager
    def claim(self, ranks: Ranks) -> Iterator[Callable[[], None] | None]:
        """Lock the folder against other jobs during the block. Every rank must call this.

        Yields:
            A function that deletes the earlier run that this run replaces, or None if there is no such run.

        Raises:
            UsageError: Another job is using the folder, or it holds an earlier run that may not be overwritten.
        """
        with ExitStack() as stack:
            with ranks.propagate_errors():
                if ranks.index == 0:
                    stack.enter_context(self._hold_lock())
                    self._check_earlier_run()
            yield self._delete_earlier_run if self._find_earlier_run() else None

    def find_resumed_records(self) -> Path | None:
        """Return the run folder whose records a resumed run continues, or None if there is none."""
        if not self.resume:
            return None
        source = self.path if self._resumes_in_place() else Path(str(self.resume)).expanduser().resolve().parent
        return source if (source / folder.RUN_FILE).is_file() else None

    def find_newer_checkpoint(self) -> Path | None:
        """Return the folder's newest complete checkpoint, if the run resumes from another of its checkpoints."""
        if self.resume is True or not self._resumes_in_place():
            return None
        complete = (path for path in list_checkpoints(self.path) if not verify_checkpoint(path, slice(0)))
        newest = next(complete, None)
        return None if newest is None or newest.resolve() == Path(str(self.resume)).expanduser().resolve() else newest

    def _hold_lock(self) -> AbstractContextManager[None]:
        message = (
            f"{self.path} is in use: another job is still running there. "
            "Wait for it, stop it, or set another output_dir."
        )
        return hold_lock(self.path / _LOCK_FILE, message)

    def _resumes_in_place(self) -> bool:
        """Return whether the run resumes from a checkpoint of this folder, which may be reached through a symlink."""
        if isinstance(self.resume, bool) or not self.resume:
            return bool(self.resume)
        checkpoint = Path(self.resume).expanduser()
        return self.path.resolve() in (checkpoint.parent.resolve(), checkpoint.resolve().parent)

    def _find_earlier_run(self) -> list[Path]:
        """Return the files of an earlier run in the folder. A run that failed before its first step does not count."""
        files = [] if self._resumes_in_place() else self._glob(_RUN_PATTERNS)
        if files != [self.path / folder.RUN_FILE]:
            return files
        records = folder.read_records(self.path / folder.METRICS_FILE, folder.is_metrics_record)
        took_a_step = any(record["step"] for record in records)
        return files if took_a_step and not self.has_own_records else []

    def _check_earlier_run(self) -> None:
        files, model = self._find_earlier_run(), Path(self.model_name)
        if files and not self.overwrite:
            resume_note = f", and {self.resume} is not one of its checkpoints" if self.resume else ""
            raise UsageError(
                f"{self.path} holds an earlier run ({files[0].name}){resume_note}. Set another output_dir, continue "
                "that run (resume_from_checkpoint=True), or replace it (overwrite_output_dir=True)."
            )
        if files and self.model_name and model.exists() and model.resolve().is_relative_to(self.path.resolve()):
            raise UsageError(f"Overwriting {self.path} would delete the model {model}. Set another output_dir.")

    def _delete_earlier_run(self) -> None:
        """Delete the earlier run with its records, so that the new `run.json` is never found beside old records."""
        for path in self._glob((f"{DISCARDED_PREFIX}*", *_RUN_PATTERNS, *_RECORD_PATTERNS)):
            delete_path(path)

    def _glob(self, patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.path.glob(pattern))]
