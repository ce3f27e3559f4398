"""The metrics of a run, round by round."""

import csv
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fedjax_core._util._optional import require

from ._display import as_html, main_columns, plot_columns
from ._records import Record, as_shown, encode, flatten


class History(Sequence[Record]):
    """One nested dict of Python numbers a round: `round` (from 1), the metrics, and any `eval`.

    A private run's records also hold `epsilon`. A path such as `"eval/accuracy"` names a column,
    for `column` or as an index.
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
        return self._pick(self._series(), path)

    def _series(self, read: Callable[[Record], Any] = flatten) -> dict[str, dict[int, Any]]:
        series: dict[str, dict[int, Any]] = {}
        for record in self:
            for path, value in read(record):
                series.setdefault(path, {})[record["round"]] = value
        return series

    def _pick(self, series: dict[str, dict[int, Any]], path: str) -> dict[int, Any]:
        if path not in series:
            raise KeyError(f"The history has no `{path}`. It has: {', '.join(series)}.")
        return series[path]

    def to_dataframe(self) -> Any:
        """A pandas table with a row for each round, indexed by `round`. Gaps are NaN."""
        rows = [dict(flatten(record)) for record in self]
        table = require("pandas", "plot").DataFrame(rows, columns=self.columns or ["round"])
        return table.set_index("round")

    def plot(self, *columns: str, ax: Any = None) -> Any:
        """Draws metrics against the round, and returns the Matplotlib figure.

        A round in which no example was trained on leaves a gap in the training metrics.

        Args:
          columns: By default, the model's metrics and epsilon. Columns such as
            `train/loss` and `eval/loss` share a panel.
          ax: Axes to draw them all on, in place of a new figure.
        """
        series = self._series(as_shown)
        chosen = {path: self._pick(series, path) for path in columns or main_columns(series)}
        return plot_columns(chosen, ax)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a row for each round. A metric that a round lacks is left blank."""
        columns = self.columns
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(dict(flatten(record)) for record in self)

    def __repr__(self) -> str:
        return f"History({len(self)} rounds; columns: {', '.join(self.columns)})"

    def _repr_html_(self) -> str:
        table = as_html(self._series(as_shown))
        return f"<div><b>{len(self)} round{'s' * (len(self) != 1)}</b>{table}</div>"
