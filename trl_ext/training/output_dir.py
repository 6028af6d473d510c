"""Keeps another run in `output_dir` from being lost, or mixed up with a new one, however either was started."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.runs import folder
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.locks import hold_lock

_LOCK = "_trl_ext.lock"
_OF_A_RUN = (
    *("checkpoint-[0-9]*", folder.RUN_FILE, "config.json", "adapter_config.json", "trainer_state.json"),
    *("model*.safetensors*", "adapter_model.safetensors"),
)
"""In the order of removal. Wherever that is cut short, a checkpoint has its records, and `run.json` its model."""
_RECORDS = (
    folder.METRICS_FILE,
    folder.EVALS_FILE,
    folder.GROUPS_FILE,
    folder.PRIVATE_GROUPS_FILE,
    "completions/completions_*.parquet",
)


@dataclass(frozen=True)
class OutputDir:
    """The folder of a run that is about to start."""

    path: Path
    resume: str | Path | bool | None
    model_name: str
    overwrite: bool
    has_own_records: bool = False
    """Whether the same trainer has trained here before. It may replace those records, but no weights."""

    def check(self, is_first_rank: bool) -> None:
        """Refuse early what `claimed` would refuse."""
        if is_first_rank and (self.path / _LOCK).exists():
            with self._locked():
                pass
        self._check_other_run()

    @contextmanager
    def claim(self, ranks: Ranks) -> Iterator[Callable[[], None] | None]:
        """Keep other runs out, and yield what removes any run that this one replaces. Every rank must call this."""
        with ExitStack() as stack:
            with ranks.propagate_errors():
                if ranks.index == 0:
                    stack.enter_context(self._locked())
                    self._check_other_run()
            yield self._clear if self._other_run() else None

    def find_resumed_records(self) -> Path | None:
        """The run folder whose records this run carries on."""
        if not self.resume:
            return None
        home = self.path if self._resumes_in_place() else Path(str(self.resume)).expanduser().resolve().parent
        return home if (home / folder.RUN_FILE).is_file() else None

    def find_newer_checkpoint(self) -> Path | None:
        """The newest checkpoint here, if the run goes back to an earlier one."""
        if self.resume is True or not self._resumes_in_place():
            return None
        newest = next(
            (path for path in manifest.list_checkpoints(self.path) if not manifest.verify_checkpoint(path, slice(0))),
            None,
        )
        return None if newest is None or newest.resolve() == Path(str(self.resume)).expanduser().resolve() else newest

    def _locked(self) -> AbstractContextManager[None]:
        cure = "Wait for it, stop it, or set another output_dir."
        return hold_lock(self.path / _LOCK, f"{self.path} is in use: another job is still running there. {cure}")

    def _resumes_in_place(self) -> bool:
        """Whether the checkpoint is one of this folder's. Either it or its name here may be a link."""
        if isinstance(self.resume, bool) or not self.resume:
            return bool(self.resume)
        checkpoint = Path(self.resume).expanduser()
        return self.path.resolve() in (checkpoint.parent.resolve(), checkpoint.resolve().parent)

    def _other_run(self) -> list[Path]:
        """Its files. A run that failed before its first step has left nothing to lose."""
        found = [] if self._resumes_in_place() else self._files(_OF_A_RUN)
        if found != [self.path / folder.RUN_FILE]:
            return found
        took_a_step = any(
            record["step"] for record in folder.read_records(self.path / folder.METRICS_FILE, folder.is_metrics_record)
        )
        return found if took_a_step and not self.has_own_records else []

    def _check_other_run(self) -> None:
        found, model = self._other_run(), Path(self.model_name)
        if found and not self.overwrite:
            whose = f", and {self.resume} is not one of its checkpoints" if self.resume else ""
            raise UsageError(
                f"{self.path} holds an earlier run ({found[0].name}){whose}. Set another output_dir, go on with that "
                "run (resume_from_checkpoint=True), or replace it (overwrite_output_dir=True)."
            )
        if found and self.model_name and model.exists() and model.resolve().is_relative_to(self.path.resolve()):
            raise UsageError(f"Overwriting {self.path} would delete the model {model}. Set another output_dir.")

    def _clear(self) -> None:
        """Remove the earlier run. Its records go too, so that the new `run.json` never stands beside them."""
        for path in self._files((f"{manifest.DISCARDED_PREFIX}*", *_OF_A_RUN, *_RECORDS)):
            manifest.delete_path(path)

    def _files(self, patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.path.glob(pattern))]
