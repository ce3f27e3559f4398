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

from ._history import EPSILONS, History, Record, csv_cell, csv_rows, flatten, strict_json

FORMATS = "csv", "jsonl", "tensorboard"
DEFAULT_FORMATS = "csv", "jsonl"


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
        kinds = {"csv": _Csv, "jsonl": _JsonLines}
        self._logs: list[Any] = [kinds[name](folder, records) for name in formats if name in kinds]
        if "tensorboard" in formats:
            self._logs.append(_TensorBoard(folder, run_name))
        self._written = 0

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
            if isinstance(log, _TensorBoard):
                with contextlib.suppress(OSError):  # `update` has flushed, or has said why not.
                    log.close()


class _Csv:
    def __init__(self, folder: Path, records: Sequence[Record]) -> None:
        self.path = folder / "history.csv"
        self._columns: dict[str, None] = {}
        ours = ({csv_cell(path): str(x) for path, x in _lasting(record)} for record in records)
        _check_is_ours(self.path, ours, csv.DictReader(_whole_lines(self.path)))

    def rewrite(self, records: Sequence[Record]) -> None:
        self._columns = dict.fromkeys(History(records).columns)
        with replacing(self.path) as path:
            History(records).to_csv(path)

    def append(self, records: Sequence[Record], start: int) -> None:
        new = records[start:]
        if any(path not in self._columns for path in History(new).columns):
            self.rewrite(records)  # The first evaluation brings new columns.
            return
        with _open(self.path, "a") as file:
            csv.writer(file).writerows(csv_rows(new, self._columns))


class _JsonLines:
    def __init__(self, folder: Path, records: Sequence[Record]) -> None:
        self.path = folder / "history.jsonl"
        ours = (dict(_lasting(json.loads(strict_json(record)))) for record in records)
        theirs = (dict(flatten(json.loads(line))) for line in _whole_lines(self.path))
        _check_is_ours(self.path, ours, theirs)

    def rewrite(self, records: Sequence[Record]) -> None:
        with replacing(self.path) as path:
            self._write(path, records)

    def append(self, records: Sequence[Record], start: int) -> None:
        self._write(self.path, records[start:])

    def _write(self, path: Path, records: Sequence[Record]) -> None:
        with _open(path, "a") as file:
            file.writelines(f"{strict_json(record)}\n" for record in records)


class _TensorBoard:
    """An event for each round. The file's name says which run it is of."""

    def __init__(self, folder: Path, run_name: str) -> None:
        self._library = require("tensorboardX.event_file_writer", "tensorboard")
        self.path, self._run_name = folder, run_name
        self._writer: Any = None

    def rewrite(self, records: Sequence[Record]) -> None:
        self.close()
        for old in self.path.glob(f"events.out.tfevents.*.{self._run_name}"):
            old.unlink()
        # A running TensorBoard reads a file only onwards, and then turns to a later name.
        suffix = f".{time.time_ns()}.{self._run_name}"
        self._writer = self._library.EventsWriter(str(self.path / "events"), suffix)
        self.append(records, 0)

    def append(self, records: Sequence[Record], start: int) -> None:
        for record in records[start:]:
            event = self._library.event_pb2.Event(wall_time=time.time(), step=record["round"])
            for path, value in flatten(record):
                if path != "round" and isinstance(value, int | float):
                    event.summary.value.add(tag=path, simple_value=value)
            self._writer.write_event(event)
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _open(path: Path, mode: Any) -> TextIO:
    return open(path, mode, newline="", encoding="utf-8")


def _whole_lines(path: Path) -> Iterator[str]:
    """A killed process may have left half a line at the end."""
    with _open(path, "r") as file:
        yield from (line for line in file if line.endswith("\n"))


def _lasting(record: Record) -> Iterator[tuple[str, Any]]:
    """The numbers that no resume changes. An old log may have 0 where the history has NaN."""
    kept = {name: field for name, field in record.items() if name not in ("eval", *EPSILONS)}
    return ((path, value) for path, value in flatten(kept) if value == value)


def _check_is_ours(path: Path, ours: Iterable[Any], theirs: Iterable[Any]) -> None:
    """Raises if the file holds anything but the log of the run whose rows are `ours`."""
    if not path.exists():
        return
    with contextlib.suppress(ValueError, RecursionError, csv.Error):
        agreed = [a.items() <= b.items() for a, b in zip(ours, theirs, strict=False)]
        if agreed and all(agreed):
            return
    raise FileExistsError(
        f"{path} is not a log of this run, and would be replaced. Move it, or choose another "
        "folder."
    )
