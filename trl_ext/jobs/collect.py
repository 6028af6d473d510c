"""What `trl-ext collect` has found so far, kept so that it can be picked up again."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.runs import folder
from trl_ext.runs import folder_shapes as shapes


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
            if record is None or not shapes.matches_schema(record, {"solutions": [[str]]}):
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
