"""The charts of a comparison, drawn by Matplotlib as SVG."""

import contextlib
import html
import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedjax_core._util._optional import require
from fedjax_core._util._text import printable

from ._choices import Column
from ._results import Results, Score
from ._tables import PERCENTAGES, scores, texts, title

_FAINT, _TROUBLE, _EMPTY = "#59636e", "#b3261e", "#eceef1"
_STYLE = {
    "svg.fonttype": "none",  # Text stays text, which a reader can select and search.
    "svg.hashsalt": "fedjax-core",
    "text.parse_math": False,  # A `$` in a label is a dollar sign.
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid.axis": "y",
    "grid.color": "#dfe3e8",
    "legend.frameon": False,
}
# Okabe and Ito's colours, which colour-blind readers tell apart, and three more.
_COLOURS = (
    *("#1c2128", "#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#d55e00", "#56b4e9", "#6a3d9a", "#8c8c1e", "#8c564b"),
)
_MARKERS = "os^Dvp"
_AXES = {
    "accuracy": "test accuracy (%)",
    "loss": "test loss",
    "error": "relative error",
    "attack_success": "attack success (%)",
}
COSTS = {"upload_bits": "upload bits", "seconds_per_round": "time", "epsilon": "epsilon"}
_COST_AXES = {
    "upload_bits": "bits that a client uploads in a round",
    "seconds_per_round": "milliseconds a round",
    "epsilon": "epsilon",
}
_SMALLEST_ERROR = 1e-3


def heat_map(results: Results) -> str:
    """Aggregators by attacks, as a coloured table, with each backdoor's success on its right."""
    measure, rows = results.measure, results.rows
    headers = [_wrapped(label, 14, 3) for label in (*results.attacks, "worst case")]
    main = len(headers)
    headers += [f"{_wrapped(x.label, 14, 3)}\nsuccess (%)" for x in results.backdoors]
    wide = 0.85 if max(len(x) for header in headers for x in header.split("\n")) < 12 else 1.15
    with _axes(wide * len(headers), 0.42 * len(rows)) as ax:
        own = [[*scores(results, x, measure).values(), results.worst(x, measure)] for x in rows]
        mesh = _coloured_cells(ax, own, measure, 0)
        if results.backdoors:
            own = [list(scores(results, row, "attack_success").values()) for row in rows]
            _coloured_cells(ax, own, "attack_success", main)
            ax.axvline(main, color="white", linewidth=7)
        ax.axvline(main - 1, color="white", linewidth=7)
        ax.set_xticks(np.arange(len(headers)) + 0.5, headers)
        ax.set_yticks(np.arange(len(rows)) + 0.5, [_wrapped(x.label, 44, 2) for x in rows])
        ax.get_xticklabels()[main - 1].set_weight("bold")
        ax.tick_params(length=0, labeltop=True, labelbottom=False)
        ax.set(frame_on=False, ylim=(len(rows), 0))
        heading = ax.set_title(_wrapped(results.summary(), 90, 3), size=9, color=_FAINT, pad=10)
        above = {"xycoords": heading, "xytext": (0, 4), "textcoords": "offset points"}
        ax.annotate(title(measure), (0.5, 1), ha="center", size=11, weight="bold", **above)
        height = 0.1 / (0.42 * len(rows))
        share = main / len(headers)
        below = ax.inset_axes((0.2 * share, -2.2 * height, 0.6 * share, height))
        scale = ax.figure.colorbar(mesh, below, orientation="horizontal", format="{x:g}")
        if measure == "accuracy":
            scale.set_ticks([0, 40, 60, 80, 100])
        scale.minorticks_off()
        scale.outline.set_visible(False)
        return _svg(ax, f"{title(measure)}, by aggregator and attack")


def _coloured_cells(ax: Any, cells: list[list[Score]], measure: str, left: int) -> Any:
    """Draws them from the column `left` on, and gives their mesh."""
    means = [[score.mean if score.is_finite else math.nan for score in row] for row in cells]
    values = _plotted(np.array(means, float), measure)
    name = {"accuracy": "YlGnBu", "attack_success": "OrRd"}.get(measure, "YlGnBu_r")
    shades = require("matplotlib", "plot").colormaps[name].resampled(48).with_extremes(bad=_EMPTY)
    edges = left + np.arange(values.shape[1] + 1), np.arange(len(values) + 1)
    norm = _norm(values, measure)
    mesh = ax.pcolormesh(*edges, values, cmap=shades, norm=norm, edgecolors="white")
    for (i, j), value in np.ndenumerate(values):
        main, more = texts(cells[i][j], measure)
        is_dark = not math.isnan(value) and sum(mesh.to_rgba(value)[:3]) < 1.55
        ink = "white" if is_dark else _TROUBLE if cells[i][j].status != "ok" else "black"
        style = {"ha": "center", "va": "center_baseline", "color": ink}
        size = 8 if math.isnan(value) else 10
        ax.text(left + j + 0.5, i + (0.36 if more else 0.5), main, size=size, **style)
        ax.text(left + j + 0.5, i + 0.73, more, size=7.5, **style)
    return mesh


def legend(results: Results) -> str:
    with _axes(0.01, 0.01) as ax:
        lines = [ax.plot([], [], **_series(i))[0] for i in range(len(results.rows))]
        labels = [_wrapped(row.label, 40, 2) for row in results.rows]
        columns = max(1, 110 // (max(map(len, labels)) + 8))
        # Set afterwards, because Matplotlib leaves out labels that start with an underscore.
        key = ax.legend(lines, ["-"] * len(lines), loc="center", ncols=columns)
        for text, label in zip(key.get_texts(), labels, strict=True):
            text.set_text(label)
        ax.set_axis_off()
        return _svg(ax, "The aggregators' colours and markers")


def curves(results: Results, column: Column, measure: str) -> str:
    """Each aggregator's mean by round, in a band from the lowest seed to the highest."""
    attack, last = column.label, results.settings["rounds"]
    with _axes(2.5, 1.8) as ax:
        if len(attacked := np.array(column.rounds(last))) < last:
            for stretch in np.split(attacked, np.flatnonzero(np.diff(attacked) > 1) + 1):
                ax.axvspan(stretch[0] - 1, stretch[-1], color=_EMPTY, linewidth=0, zorder=0)
        for i, row in enumerate(results.rows):
            rounds, values = row.curves(attack, measure)
            if rounds and np.isfinite(values).all():
                values, style = _plotted(values, measure), _series(i)
                band = values.min(axis=0), values.max(axis=0)
                ax.fill_between(rounds, *band, color=style["color"], alpha=0.1, linewidth=0)
                # The markers are staggered, so that curves that coincide can be told apart.
                spacing = max(3, len(rounds) // 4)
                ax.plot(rounds, values.mean(axis=0), markevery=(i % spacing, spacing), **style)
        ax.set(xlabel="round", xlim=(0, last))
        ax.locator_params("x", integer=True, nbins=5, steps=[1, 2, 5, 10])
        heading = f"{attack}: success" if measure == "attack_success" else attack
        ax.set_title(_wrapped(heading, 32, 2), loc="left", size=10, weight="bold")
        _measure_axis(ax, measure)
        return _svg(ax, f"{measure.replace('_', ' ').capitalize()} by round under {attack}")


def against_cost(results: Results, measure: str, cost: str) -> str:
    """Each aggregator in its worst case (filled) and without attackers (hollow), or nothing."""
    rows, scale = results.rows, 1000 if cost == "seconds_per_round" else 1
    costs = np.array([results.costs(row)[cost] or math.nan for row in rows], float) * scale
    if not len(known := costs[np.isfinite(costs)]):
        return ""
    beyond = 4 * known.max()  # Where an infinite epsilon is drawn.
    if cost == "epsilon":
        costs[~np.isfinite(costs)] = beyond
    with _axes(2.5, 1.8) as ax:
        shifted = require("matplotlib.transforms", "plot").offset_copy
        ax.set_xscale("log")
        for i, (row, x) in enumerate(zip(rows, costs, strict=True)):
            worst, style = results.worst(row, measure), _series(i) | {"markersize": 5}
            ends = {style["color"]: worst}
            if results.baseline in results.attacks_with(measure):
                ends = {"white": row.score(str(results.baseline), measure)} | ends
            if math.isnan(x) or not (ends := {k: s for k, s in ends.items() if s.is_finite}):
                continue
            # Aggregators of about the same cost stand side by side, and do not hide each other.
            near = np.flatnonzero(np.abs(np.log(costs / x)) < (0.03 if scale == 1 else 1e-9))
            shift = min(7, 42 / len(near)) * (near.tolist().index(i) - (len(near) - 1) / 2)
            style["transform"] = shifted(ax.transData, ax.figure, shift, 0, "points")
            values = _plotted(np.array([score.mean for score in ends.values()]), measure)
            ax.plot([x] * len(values), values, ":", alpha=0.5, **style | {"marker": ""})
            if worst.mean is not None and worst.std:
                bar = _plotted(worst.mean + worst.std * np.array([-1, 1]), measure)
                bar = bar.clip(0, 100) if measure in PERCENTAGES else bar
                ax.plot([x, x], bar, **style | {"marker": "_"})
                values = np.append(values, bar)
            for fill, value in zip(ends, values, strict=False):
                ax.plot(x, value, markerfacecolor=fill, **style)
            ax.update_datalim([(x * side, y) for side in (0.6, 1.7) for y in values])
        if not ax.lines:
            return ""
        _measure_axis(ax, measure)
        _cost_axis(ax, cost, beyond)
        return _svg(ax, f"Worst {_AXES[measure]} against {COSTS[cost]}")


def _cost_axis(ax: Any, cost: str, beyond: float) -> None:
    ticker = require("matplotlib.ticker", "plot")
    ax.set_xlabel(_COST_AXES[cost])
    ax.xaxis.set_major_formatter(ticker.EngFormatter(sep="") if cost == "upload_bits" else "{x:g}")
    if (decades := np.ptp(np.log10(ax.dataLim.intervalx))) < 3:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 2 else (1, 3)))
    if cost == "epsilon" and (limits := ax.get_xlim())[1] > beyond:
        ticks = [x for x in ax.get_xticks() if limits[0] <= x <= beyond / 2]
        ax.set_xticks([*ticks, beyond], [*(f"{x:g}" for x in ticks), "∞"])


@contextlib.contextmanager
def _axes(width: float, height: float) -> Iterator[Any]:
    """Axes of so many inches, in our style whatever the user's settings of Matplotlib are."""
    style, figure = (require(f"matplotlib.{name}", "plot") for name in ("style", "figure"))
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The reader's own fonts draw the text.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield figure.Figure((width, height)).add_axes((0, 0, 1, 1))


def _svg(ax: Any, description: str) -> str:
    """One `svg` element around the axes and all their text."""
    for artist in ax.figure.findobj():
        artist.set_clip_on(False)  # Markers on the edge stay whole.
    file, metadata = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
    ax.figure.savefig(file, format="svg", bbox_inches="tight", metadata=metadata)
    element = file.getvalue().partition("<svg ")[2].rstrip()
    return f'<svg role="img" aria-label="{html.escape(printable(description))}" {element}'


def _series(index: int) -> dict[str, Any]:
    """Series differ in shape as well as in colour, so that they survive printing in grey."""
    colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.1}


def _plotted(values: np.ndarray, measure: str) -> np.ndarray:
    if measure == "error":
        return np.maximum(values, _SMALLEST_ERROR)
    return 100 * values if measure in PERCENTAGES else values


def _measure_axis(ax: Any, measure: str) -> None:
    low, high = ax.dataLim.intervaly
    if measure in PERCENTAGES:
        ax.set_ylim(min(0, low), max(100, high))
    elif 0 < 100 * low < high:
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
    ax.set_ylabel(_AXES[measure])
    ax.autoscale_view()
    ax.minorticks_off()
    ax.grid(axis="y")


def _norm(values: np.ndarray, measure: str) -> Any:
    colours, known = require("matplotlib.colors", "plot"), values[np.isfinite(values)]
    if measure == "accuracy":  # High accuracies are worth telling apart, so they get more shades.
        return colours.PowerNorm(2, 0, 100)
    if measure == "attack_success":
        return colours.Normalize(0, 100)
    if measure == "error":
        return colours.LogNorm(0.01, 10)
    low, high = (known.min(), known.max()) if known.size else (0, 1)
    # A run that diverged must not take all the shades.
    return colours.Normalize(low, min(high, 10 * low) if low > 0 else high)


def _wrapped(text: str, width: int, lines: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=lines, placeholder="…")
