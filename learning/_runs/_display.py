"""A history as a plot, and as a table in a notebook."""

import html
import math
from collections.abc import Collection, Mapping
from typing import Any

from fedjax_core._util._optional import require

from ._accounting import round_up

Series = Mapping[int, Any]

_PANELS_A_ROW = 3
_MOST_MARKERS = 50
_MOST_ROWS = 30
_SPARK_WIDTH, _SPARK_HEIGHT = 120, 20
_COUNTS = "num_", "rejected_"


def main_columns(paths: Collection[str]) -> list[str]:
    """The model's own metrics, and epsilon."""
    return [
        path
        for path in paths
        if path == "epsilon"
        or (
            path.startswith(("train/", "eval/"))
            and path.count("/") == 1
            and not path.partition("/")[2].startswith(_COUNTS)
        )
    ]


def plot_columns(columns: Mapping[str, Series], ax: Any) -> Any:
    if not columns:
        raise ValueError("The history has no metric that is plotted by default. Name the columns.")
    pyplot = require("matplotlib.pyplot", "plot")
    panels: dict[str, list[str]] = {}
    for path in columns:
        panels.setdefault(path.removeprefix("train/").removeprefix("eval/"), []).append(path)
    if ax is not None:
        _draw(ax, ", ".join(panels), columns)
        return ax.figure
    across = min(len(panels), _PANELS_A_ROW)
    down = math.ceil(len(panels) / across)
    figure = pyplot.figure(figsize=(4 * across, 3 * down), layout="constrained")
    for number, (name, paths) in enumerate(panels.items(), 1):
        _draw(figure.add_subplot(down, across, number), name, {x: columns[x] for x in paths})
    return figure


def _draw(ax: Any, name: str, columns: Mapping[str, Series]) -> None:
    for path, series in columns.items():
        marker = "o" if len(series) <= _MOST_MARKERS else None
        ax.plot(list(series), list(series.values()), label=path, marker=marker, markersize=3)
    ax.set(xlabel="round", ylabel=name)
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.grid(alpha=0.3)
    ax.legend()


def as_html(columns: Mapping[str, Series]) -> str:
    """A row for each metric, with its first and last values and its course."""
    paths = [x for x in dict.fromkeys([*main_columns(columns), *columns]) if x != "round"]
    rows = ["<tr><th></th><th>first</th><th>last</th><th>by round</th></tr>"]
    for path in paths[:_MOST_ROWS]:
        values = list(columns[path].values())
        cells = _number(path, values[0]), _number(path, values[-1]), _sparkline(values)
        name = f'<th style="text-align:left">{html.escape(path)}</th>'
        rows.append(f"<tr>{name}{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
    if len(paths) > _MOST_ROWS:
        rows.append(f'<tr><td colspan="4">and {len(paths) - _MOST_ROWS} more columns</td></tr>')
    return f"<table>{''.join(rows)}</table>"


def _number(path: str, value: Any) -> str:
    if path.endswith("epsilon"):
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
