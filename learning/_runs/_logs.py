"""CSV, JSON Lines and TensorBoard logs that follow the history as it grows.

A resumed run writes them anew from its checkpoint, so each round is there once, whatever a killed
process had logged beyond it.
"""

import contextlib
import csv
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from fedjax_core._util._files import replacing
from fedjax_core._util._optional import require

from ._history import History
from ._records import Record, flatten, strict_json

FORMATS = "csv", "jsonl", "tensorboard"
DEFAULT_FORMATS = "csv", "jsonl"


class _TextLog:
    """Appends to one file, which it makes in one step with its first rounds."""

    name: str

    def __init__(self, folder: Path) -> None:
        self.path = folder / self.name

    def is_foreign(self, records: Sequence[Record]) -> bool:
        """Whether the file holds anything but the log of the run with this history."""
        if not self.path.exists():
            return False
        with open(self.path, newline="", encoding="utf-8") as file:
            whole_lines = (line for line in file if line.endswith("\n"))
            try:
                pairs = zip(records, self._read(whole_lines), strict=False)
                agreed = [_trained(self._as_read(ours)) == _trained(row) for ours, row in pairs]
            except (ValueError, csv.Error):
                return True
        return not agreed or not all(agreed)

    def rewrite(self, records: Sequence[Record]) -> None:
        with replacing(self.path) as path, open(path, "w", newline="", encoding="utf-8") as file:
            self._begin(file, records)
            self._write(file, records)

    def append(self, records: Sequence[Record], start: int) -> None:
        with open(self.path, "a", newline="", encoding="utf-8") as file:
            self._write(file, records[start:])

    def close(self) -> None:
        pass

    def _begin(self, file: TextIO, records: Sequence[Record]) -> None:
        pass

    def _write(self, file: TextIO, records: Sequence[Record]) -> None:
        raise NotImplementedError

    def _read(self, lines: Iterable[str]) -> Iterator[dict[str, Any]]:
        raise NotImplementedError

    def _as_read(self, record: Record) -> dict[str, Any]:
        raise NotImplementedError


def _trained(row: dict[Any, Any]) -> dict[str, Any]:
    """The columns that a resume never changes."""
    return {name: x for name, x in row.items() if str(name).split("/")[0] in ("round", "train")}


class _Csv(_TextLog):
    name = "history.csv"

    def _begin(self, file: TextIO, records: Sequence[Record]) -> None:
        self._columns = dict.fromkeys(History(records).columns)
        csv.writer(file).writerow(self._columns)

    def _write(self, file: TextIO, records: Sequence[Record]) -> None:
        csv.DictWriter(file, self._columns).writerows(dict(flatten(x)) for x in records)

    def append(self, records: Sequence[Record], start: int) -> None:
        if any(path not in self._columns for x in records[start:] for path, _ in flatten(x)):
            self.rewrite(records)  # The first evaluation brings new columns.
        else:
            super().append(records, start)

    def _read(self, lines: Iterable[str]) -> Iterator[dict[str, Any]]:
        return csv.DictReader(lines)

    def _as_read(self, record: Record) -> dict[str, Any]:
        return {path: str(value) for path, value in flatten(record)}


class _JsonLines(_TextLog):
    name = "history.jsonl"

    def _write(self, file: TextIO, records: Sequence[Record]) -> None:
        file.writelines(f"{strict_json(record)}\n" for record in records)

    def _read(self, lines: Iterable[str]) -> Iterator[dict[str, Any]]:
        return (dict(flatten(json.loads(line))) for line in lines)

    def _as_read(self, record: Record) -> dict[str, Any]:
        return dict(flatten(json.loads(strict_json(record))))


class _TensorBoard:
    """An event for each round. The file's name says which run it is of."""

    def __init__(self, folder: Path, run_name: str) -> None:
        self._event = require("tensorboardX.proto.event_pb2", "tensorboard").Event
        self._open = require("tensorboardX.record_writer", "tensorboard").RecordWriter
        self.path, self._run_name = folder, run_name
        self._writer: Any = None

    def is_foreign(self, records: Sequence[Record]) -> bool:
        return False

    def rewrite(self, records: Sequence[Record]) -> None:
        self.close()
        for old in self.path.glob(f"events.out.tfevents.*.{self._run_name}"):
            old.unlink()
        # A running TensorBoard reads a file only onwards, and then turns to a later name.
        name = f"events.out.tfevents.{time.time():.6f}.{self._run_name}"
        self._writer = self._open(str(self.path / name))
        first = self._event(wall_time=time.time(), file_version="brain.Event:2")
        self._writer.write(first.SerializeToString())
        self.append(records, 0)

    def append(self, records: Sequence[Record], start: int) -> None:
        for record in records[start:]:
            event = self._event(wall_time=time.time(), step=record["round"])
            for path, value in flatten(record):
                if path != "round" and not isinstance(value, complex):
                    event.summary.value.add(tag=path, simple_value=value)
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def check_formats(formats: Any) -> tuple[str, ...]:
    names = (formats,) if isinstance(formats, str) or not isinstance(formats, Iterable) else formats
    names = tuple(dict.fromkeys(names))
    if not names or any(name not in FORMATS for name in names):
        raise ValueError(f"`log_formats` must be some of {FORMATS}, but got {formats!r}.")
    return names


class Logs:
    """The logs in one folder. It refuses at once if one of their files is another run's."""

    def __init__(
        self, folder: Path, formats: Sequence[str], run_name: str, records: Sequence[Record]
    ) -> None:
        text_logs = {"csv": _Csv, "jsonl": _JsonLines}
        self._logs = [
            text_logs[name](folder) if name in text_logs else _TensorBoard(folder, run_name)
            for name in formats
        ]
        self._written = 0
        for log in self._logs:
            if log.is_foreign(records):
                raise FileExistsError(
                    f"{log.path} is not a log of this run, and would be replaced. Move it, or "
                    "choose another folder."
                )

    def update(self, records: Sequence[Record], *, anew: bool = False) -> None:
        """Adds the rounds that the logs lack, or writes them all `anew`."""
        start, self._written = 0 if anew else self._written, 0  # After a failure, start over.
        for log in self._logs:
            try:
                if start == 0:
                    log.rewrite(records)
                else:
                    log.append(records, start)
            except OSError as error:
                problem = f"Cannot write the log {log.path}: {error.strerror or error}."
                raise OSError(error.errno, problem) from error
        self._written = len(records)

    def close(self) -> None:
        for log in self._logs:
            with contextlib.suppress(OSError):  # `update` has flushed, or has said why not.
                log.close()
