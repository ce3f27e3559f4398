"""The metrics of a run round by round: as records, as text, and as a table or a plot."""

import collections
import csv
import functools
import html
import json
import math
import numbers
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_between
from fedjax_core._util._optional import require
from fedjax_core._util._text import printable
from fedjax_core._util._trees import is_key

from .._evaluation import direction
from ._accounting import round_up

Record = dict[str, Any]

EPSILONS = "epsilon", "hypothetical_epsilon"
# The driver writes these, so a process's own metrics must not take their place.
_RESERVED = frozenset({"round", "eval", *EPSILONS})
# Marks what JSON has no form for.
_TAG = "$"


def as_record(round_number: int, metrics: Any, clock: Record | None = None) -> Record:
    """A round's entry in the history. Metrics without a name of their own go under `metrics`."""
    clock = clock or {}
    reserved = _RESERVED.union(clock)
    fields = to_host(metrics._asdict() if hasattr(metrics, "_asdict") else metrics)
    if not isinstance(fields, dict):
        fields = {"metrics": fields}
    elif not reserved.isdisjoint(fields):
        clashing = [name for name in fields if name in reserved or name == "metrics"]
        fields["metrics"] = {name: fields.pop(name) for name in clashing}
    return blank_if_untrained({"round": round_number, **clock, **fields})


def to_host(metrics: Any) -> Any:
    """Python numbers in dicts, lists and tuples. It waits for the device."""
    if isinstance(metrics, dict):
        return {name: to_host(field) for name, field in metrics.items()}
    if isinstance(metrics, list | tuple):
        return getattr(metrics, "_make", type(metrics))(map(to_host, metrics))
    if isinstance(metrics, jax.Array) and is_key(metrics):
        metrics = jax.random.key_data(metrics)
    if metrics is None or isinstance(metrics, jax.Array | np.ndarray | np.generic | numbers.Number):
        return np.asarray(metrics).tolist()
    if isinstance(metrics, fc.ClientValues | fc.Sequence):
        return [to_host(value) for value in metrics]
    fields = jax.tree.leaves_with_path(metrics, is_leaf=lambda x: x is not metrics)
    if any(field is metrics for _, field in fields):
        raise TypeError(f"Metrics must be numbers or arrays, but one is {metrics!r:.100}.")
    return {jax.tree_util.keystr(path, simple=True): to_host(field) for path, field in fields}


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each number, with a path such as `eval/accuracy`."""
    if isinstance(value, Mapping | list | tuple):
        for name, field in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(field, f"{path}/{name}" if path else str(name))
    elif value is not None:
        yield path, value


def training_metric(record: Record, name: str) -> Any:
    """One of a learning algorithm's `train` metrics, or `None` if the process has no such one."""
    train = record.get("train")
    return train.get(name) if isinstance(train, dict) else None


def blank_if_untrained(record: Record) -> Record:
    """Puts NaN for the means of a round without examples. As 0, they would look perfect."""
    if training_metric(record, "num_examples") != 0:
        return record
    means = [name for name, value in record["train"].items() if isinstance(value, float)]
    return record | {"train": record["train"] | dict.fromkeys(means, math.nan)}


def csv_cell(value: Any) -> Any:
    """Numbers as they are, and text in a form that a spreadsheet does not run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def strict_json(value: Any) -> str:
    """For other programs. JSON has no NaN or Inf, so they become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: finite(field) for name, field in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(value), default=str)


def encode(record: Record) -> str:
    """One line, from which `decode` gives an equal record."""
    return json.dumps(_tagged(record), separators=(",", ":"))


def decode(line: str | bytes) -> Record:
    return json.loads(line, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    if isinstance(value, dict):
        if all(isinstance(name, str) and name != _TAG for name in value):
            return {name: _tagged(field) for name, field in value.items()}
        return {_TAG: "dict", "items": [[_tagged(x) for x in item] for item in value.items()]}
    if isinstance(value, tuple):
        names = {"names": value._fields} if hasattr(value, "_fields") else {}
        return {_TAG: "tuple", "items": [_tagged(item) for item in value], **names}
    if isinstance(value, complex):
        return {_TAG: "complex", "items": [value.real, value.imag]}
    return [_tagged(item) for item in value] if isinstance(value, list) else value


def _untagged(fields: dict[str, Any]) -> Any:
    match fields.get(_TAG):
        case "dict":
            return dict(fields["items"])
        case "tuple" if "names" in fields:
            return _named_tuple(tuple(fields["names"]))(*fields["items"])
        case "tuple":
            return tuple(fields["items"])
        case "complex":
            return complex(*fields["items"])
    return fields


@functools.cache
def _named_tuple(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Fields", names, rename=True)


Series = Mapping[int, Any]

_PANELS_A_ROW = 3
_MOST_MARKERS = 50
_MOST_ROWS = 30
_SPARK_WIDTH, _SPARK_HEIGHT = 120, 20
_COUNTS = "num_", "rejected_"


class History(Sequence[Record]):
    """One nested dict of Python numbers a round: `round` (from 1), the metrics, and any `eval`.

    A private run's records also hold `epsilon`, and those of a run with a `System` hold `time` and
    `clock`. A path such as `"eval/accuracy"` names a column, for `column` or as an index.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self._records = list(records)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        return self.column(index) if isinstance(index, str) else self._records[index]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, History) or len(self) != len(other):
            return False
        # As text, NaN equals NaN.
        return all(a == b or encode(a) == encode(b) for a, b in zip(self, other, strict=True))

    @property
    def columns(self) -> list[str]:
        """The paths of all the metrics."""
        return list(dict.fromkeys(path for record in self for path, _ in flatten(record)))

    def column(self, path: str) -> dict[int, Any]:
        """One metric by round, for the rounds that have it."""
        return _pick(_by_column(self), path)

    def time_to(
        self, column: str, target: float, *, higher_is_better: bool | None = None
    ) -> float | None:
        """The simulated time of the first round that measured `target` or better, or `None`.

        Args:
          column: Such as `"eval/accuracy"`. Rounds that were not evaluated cannot count.
          target: The value to reach.
          higher_is_better: Not needed for an accuracy, an AUC, a loss or an error.
        """
        check_between(-math.inf, math.inf, "[]", target=target)
        series = _by_column(self)
        times, values = _axis(series, "time"), _pick(series, column)
        if (is_gain := direction(column, higher_is_better)) is None:
            raise ValueError(f"Say which way `{column}` is better, with `higher_is_better`.")
        reached = (n for n, x in values.items() if (x >= target if is_gain else x <= target))
        return next((times[number] for number in reached if number in times), None)

    def to_dataframe(self) -> Any:
        """A pandas table with a row for each round, indexed by `round`. Gaps are NaN."""
        rows = [dict(flatten(record)) for record in self]
        table = require("pandas", "plot").DataFrame(rows, columns=self.columns or ["round"])
        return table.set_index("round")

    def plot(self, *columns: str, ax: Any = None, x: str = "round") -> Any:
        """Draws metrics against the round or the time, and returns the Matplotlib figure.

        A round in which no example was trained on leaves a gap in the training metrics.

        Args:
          columns: By default, the model's metrics and epsilon. Columns such as
            `train/loss` and `eval/loss` share a panel.
          ax: Axes to draw them all on, in place of a new figure.
          x: The column along the horizontal axis, such as `"time"`.
        """
        series = _by_column(map(blank_if_untrained, self))
        chosen = {path: _pick(series, path) for path in columns or _main_columns(series)}
        return _plot(chosen, ax, x, _axis(series, x))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a row for each round. A metric that a round lacks is left blank."""
        columns = self.columns
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([map(csv_cell, columns), *csv_rows(self, columns)])

    def __repr__(self) -> str:
        return f"History({len(self)} rounds; columns: {printable(', '.join(self.columns))})"

    def _repr_html_(self) -> str:
        table = _as_html(_by_column(map(blank_if_untrained, self)))
        return f"<div><b>{len(self)} round{'s' * (len(self) != 1)}</b>{table}</div>"


def csv_rows(records: Iterable[Record], columns: Collection[str]) -> Iterable[list[Any]]:
    """Each record's cells in these columns, blank where it has none."""
    rows = (dict(flatten(record)) for record in records)
    return ([csv_cell(row.get(path, "")) for path in columns] for row in rows)


def _by_column(records: Iterable[Record]) -> dict[str, dict[int, Any]]:
    series: dict[str, dict[int, Any]] = {}
    for record in records:
        for path, value in flatten(record):
            series.setdefault(path, {})[record["round"]] = value
    return series


def _pick(series: dict[str, dict[int, Any]], path: str) -> dict[int, Any]:
    if path not in series:
        raise KeyError(f"The history has no `{path}`. It has: {', '.join(series)}.")
    return series[path]


def _axis(series: dict[str, dict[int, Any]], path: str) -> dict[int, Any]:
    if path == "time" and path not in series:
        raise KeyError("The history has no `time`. Give `simulate` a `system`.")
    return _pick(series, path)


def _main_columns(paths: Collection[str]) -> list[str]:
    """The model's own metrics and epsilon; or all the single numbers, if nothing is trained."""
    parts = ("train/", "eval/") if any(path.startswith("train/") for path in paths) else ("",)

    def is_main(path: str) -> bool:
        name = path.rpartition("/")[2]
        is_count = name == "round" or name.isdigit() or name.startswith(_COUNTS)
        return path == "epsilon" or (path.startswith(parts) and not is_count)

    return list(filter(is_main, paths))


def _plot(columns: Mapping[str, Series], ax: Any, x: str, along: Series) -> Any:
    if not columns:
        raise ValueError("The history has no metric that is plotted by default. Name the columns.")
    pyplot = require("matplotlib.pyplot", "plot")
    panels: dict[str, list[str]] = {}
    for path in columns:
        is_measure = path.startswith(("train/", "eval/")) and not path[-1].isdigit()
        panels.setdefault(path.rpartition("/")[2] if is_measure else path, []).append(path)
    if ax is not None:
        _draw(ax, ", ".join(panels), columns, x, along)
        return ax.figure
    across = min(len(panels), _PANELS_A_ROW)
    down = math.ceil(len(panels) / across)
    figure = pyplot.figure(figsize=(4 * across, 3 * down), layout="constrained")
    for number, (name, paths) in enumerate(panels.items(), 1):
        own = {path: columns[path] for path in paths}
        _draw(figure.add_subplot(down, across, number), name, own, x, along)
    return figure


def _draw(ax: Any, name: str, columns: Mapping[str, Series], x: str, along: Series) -> None:
    for path, series in columns.items():
        marker = "o" if len(series) <= _MOST_MARKERS else None
        label, places = _plain_label(path), [along.get(number, math.nan) for number in series]
        ax.plot(places, list(series.values()), label=label, marker=marker, markersize=3)
    ax.set(xlabel=_plain_label(x), ylabel=_plain_label(name))
    if x == "round":
        ax.xaxis.get_major_locator().set_params(integer=True)
    ax.grid(alpha=0.3)
    ax.legend()


def _plain_label(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")


def _as_html(columns: Mapping[str, Series]) -> str:
    """A row for each metric, with its first and last values and its course."""
    paths = [x for x in dict.fromkeys([*_main_columns(columns), *columns]) if x != "round"]
    rows = ["<tr><th></th><th>first</th><th>last</th><th>by round</th></tr>"]
    for path in paths[:_MOST_ROWS]:
        values = list(columns[path].values())
        cells = _number(path, values[0]), _number(path, values[-1]), _sparkline(values)
        name = f'<th style="text-align:left">{html.escape(printable(path))}</th>'
        rows.append(f"<tr>{name}{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
    if len(paths) > _MOST_ROWS:
        rows.append(f'<tr><td colspan="4">and {len(paths) - _MOST_ROWS} more columns</td></tr>')
    return f"<table>{''.join(rows)}</table>"


def _number(path: str, value: Any) -> str:
    if path in EPSILONS:
        return round_up(value)
    return f"{value:.4g}" if isinstance(value, float) else html.escape(str(value))


def _sparkline(values: list[Any]) -> str:
    spaced = values[:: math.ceil(len(values) / _SPARK_WIDTH)]
    finite = {i: x for i, x in enumerate(spaced) if isinstance(x, int | float) and math.isfinite(x)}
    if len(finite) < 2:
        return ""
    top, bottom = max(finite.values()), min(finite.values())
    across, down = _SPARK_WIDTH / (len(spaced) - 1), (_SPARK_HEIGHT - 2) / (top - bottom or 1)
    points = " ".join(f"{i * across:.0f},{1 + (top - x) * down:.1f}" for i, x in finite.items())
    line = f'<polyline points="{points}" fill="none" stroke="currentColor"/>'
    return f'<svg width="{_SPARK_WIDTH}" height="{_SPARK_HEIGHT}">{line}</svg>'
