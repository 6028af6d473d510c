"""Samples a model over a training set for verified solutions, in a way that can be picked up again."""

import json
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from trl_ext.adapter import support
from trl_ext.adapter.held_out import sample_groups
from trl_ext.analysis import folder
from trl_ext.errors import UsageError
from trl_ext.jobs.job import Job


class Progress:
    """A file beside the output. Its first record says what is being collected, and each other holds some prompts."""

    def __init__(self, output: Path, settings: list[Any]) -> None:
        self._output, self._path = output, output.with_suffix(".progress.jsonl")
        records = folder.read(self._path)
        if len(records) > 1 and records[0].get("settings") != settings:
            raise UsageError(
                f"{self._path} is from another model, data or settings. Repeat that command, or delete the file."
            )
        self.found: list[list[str]] = [texts for record in records[1:] for texts in record["solutions"]]
        try:
            folder.write(self._path, [{"settings": settings}, *records[1:]])  # without any half-written line
        except OSError as error:
            raise UsageError(f"Cannot write {self._path}: {error.strerror}. Choose another --output.") from None

    def add(self, solutions: list[list[str]]) -> None:
        folder.append(self._path, {"solutions": solutions})
        self.found += solutions

    def finish(self, rows: Iterable[Mapping[str, Any]]) -> None:
        partial = self._output.with_suffix(".partial")
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(folder.plain(row), ensure_ascii=False) + "\n" for row in rows)
        partial.replace(self._output)
        self._path.unlink()


def sample(job: Job, trainer: Any, samples: int, progress: Progress) -> list[list[str]]:
    """For each prompt, the completions that finished and are correct."""
    dataset, at_once = job.train_set, job.extras.eval_batch_size or 1
    if not isinstance(dataset, Sized) or support.has_images(dataset[0]):  # type: ignore[index]
        raise UsageError("collect needs a dataset that is not streamed and has no images.")
    size, total = max(at_once // samples, 1), len(dataset)
    with tqdm(desc="collect", total=total, initial=len(progress.found), unit="prompt") as bar:
        for start in range(len(progress.found), total, size):
            rows = [job.train_set[i] for i in range(start, min(start + size, total))]
            groups = sample_groups(trainer, rows, samples, None, at_once, start)
            progress.add([[r.text for r in group.rollouts if r.correct and r.finished] for group in groups])
            bar.update(len(rows))
    return progress.found
