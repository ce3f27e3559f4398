"""What a sweep gives."""

import dataclasses
import html
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from fedjax_core._util._optional import require

from .._evaluation._client_metrics import direction
from .._runs import Run
from .._runs._accounting import round_up
from .._runs._records import as_shown
from ._sweep_grid import Point

ALONE = (
    "Each epsilon is for its run alone. None covers the sweep as a whole, or a run that was chosen "
    "for its results: runs with one seed draw the same noise, which can be cancelled between them."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepRun(Run):
    """A `Run`, with the `settings` and the `seed` that it had."""

    settings: Point
    seed: int


class Sweep(Sequence[SweepRun]):
    """The runs of a sweep: for each combination of settings in turn, one a seed.

    A run has `settings`, `seed`, `history`, `state` and `privacy`.
    """

    def __init__(self, runs: Iterable[SweepRun]) -> None:
        self._runs = list(runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: Any) -> Any:
        return self._runs[index]

    @property
    def table(self) -> list[dict[str, Any]]:
        """A row for each run: its settings and seed, its last round's metrics, and its failures.

        `rejected_clients` and `skipped_rounds` count over all rounds. A training metric is NaN if
        no example was behind it.
        """
        return [{**run.settings, "seed": run.seed, **_outcome(run)} for run in self]

    def best(self, metric: str = "eval/loss", *, higher_is_better: bool | None = None) -> Point:
        """The settings with the best mean over the seeds. One with a NaN run is never the best.

        Args:
          metric: A column of `table`.
          higher_is_better: Not needed for a name that ends in `accuracy`, `loss` or `error`.
        """
        rows, is_gain = self.table, direction(metric, higher_is_better)
        if metric not in rows[0]:
            raise KeyError(f"The table has no `{metric}`. It has: {', '.join(rows[0])}.")
        if is_gain is None:
            raise ValueError(f"Say which way `{metric}` is better, with `higher_is_better`.")
        by_point: dict[Any, list[float]] = {}
        for run, row in zip(self, rows, strict=True):
            by_point.setdefault(tuple(run.settings.items()), []).append(row[metric])
        means = {
            point: statistics.fmean(values)
            for point, values in by_point.items()
            if not any(map(math.isnan, values))
        }
        if not means:
            raise ValueError(f"Every setting has a run whose `{metric}` is NaN.")
        return dict((max if is_gain else min)(means, key=means.__getitem__))

    def to_dataframe(self) -> Any:
        """`table` as a pandas DataFrame."""
        return require("pandas", "plot").DataFrame(self.table)

    def _cells(self) -> list[list[str]]:
        rows = self.table
        return [list(rows[0]), *([_text(*item) for item in row.items()] for row in rows)]

    @property
    def _is_private(self) -> bool:
        return self[0].privacy is not None

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in cells]
        return "\n".join(lines + [ALONE] * self._is_private)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head, *body = self._cells()
        rows = "".join(row("td", cells) for cells in body)
        table = f"<table><thead>{row('th', head)}</thead><tbody>{rows}</tbody></table>"
        return table + f"<p>{ALONE}</p>" * self._is_private


def _outcome(run: Run) -> dict[str, Any]:
    counts = ("/num_examples", "/num_batches", "/rejected_clients")
    shown = {
        path: value
        for path, value in as_shown(run.history[-1])
        if path.split("/")[0] in ("train", "eval", "epsilon") and not path.endswith(counts)
    }
    trained = [record["train"] for record in run.history if isinstance(record["train"], dict)]
    return shown | {
        "rejected_clients": sum(metrics.get("rejected_clients", 0) for metrics in trained),
        "skipped_rounds": sum(record["skipped"] for record in run.history),
    }


def _text(name: str, value: Any) -> str:
    if name == "epsilon":
        return round_up(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)
