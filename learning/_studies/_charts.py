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

from ._results import Results, title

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
_AXES = {"accuracy": "test accuracy (%)", "loss": "test loss", "error": "relative error"}
_SMALLEST_ERROR = 1e-3


def heat_map(results: Results) -> str:
    """Aggregators by attacks, as a coloured table."""
    measure = results.measure
    headers = [_wrapped(label, 14, 3) for label in (*results.attacks, "worst case")]
    scores = [results.scores(row, measure) for row in results.rows]
    means = [[score.mean if score.is_finite else math.nan for score in row] for row in scores]
    values = _plotted(np.array(means, float), measure)
    wide = 0.85 if max(len(x) for header in headers for x in header.split("\n")) < 12 else 1.15
    with _axes(wide * len(headers), 0.42 * len(scores)) as ax:
        shades = require("matplotlib", "plot").colormaps["YlGnBu"].resampled(48)
        shades = shades if measure == "accuracy" else shades.reversed()
        mesh = ax.pcolormesh(
            values,
            cmap=shades.with_extremes(bad=_EMPTY),
            norm=_norm(values, measure),
            edgecolors="white",
        )
        for (i, j), value in np.ndenumerate(values):
            main, more = scores[i][j].texts(measure)
            is_dark = not math.isnan(value) and sum(mesh.to_rgba(value)[:3]) < 1.55
            ink = "white" if is_dark else _TROUBLE if scores[i][j].status != "ok" else "black"
            style = {"ha": "center", "va": "center_baseline", "color": ink}
            size = 8 if math.isnan(value) else 10
            ax.text(j + 0.5, i + (0.36 if more else 0.5), main, size=size, **style)
            ax.text(j + 0.5, i + 0.73, more, size=7.5, **style)
        ax.axvline(len(results.attacks), color="white", linewidth=7)
        ax.set_xticks(np.arange(len(headers)) + 0.5, headers)
        ax.set_yticks(
            np.arange(len(scores)) + 0.5, [_wrapped(x.label, 44, 2) for x in results.rows]
        )
        ax.get_xticklabels()[-1].set_weight("bold")
        ax.tick_params(length=0, labeltop=True, labelbottom=False)
        ax.set(frame_on=False, ylim=(len(scores), 0))
        heading = ax.set_title(_wrapped(results.summary(), 90, 3), size=9, color=_FAINT, pad=10)
        above = {"xycoords": heading, "xytext": (0, 4), "textcoords": "offset points"}
        ax.annotate(title(measure), (0.5, 1), ha="center", size=11, weight="bold", **above)
        height = 0.1 / (0.42 * len(scores))
        below = ax.inset_axes((0.2, -2.2 * height, 0.6, height))
        scale = ax.figure.colorbar(mesh, below, orientation="horizontal", format="{x:g}")
        if measure == "accuracy":
            scale.set_ticks([0, 40, 60, 80, 100])
        scale.minorticks_off()
        scale.outline.set_visible(False)
        return _svg(ax, f"{title(measure)}, by aggregator and attack")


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


def curves(results: Results, attack: str) -> str:
    """Each aggregator's mean by round, in a band from the lowest seed to the highest."""
    with _axes(2.5, 1.8) as ax:
        for i, row in enumerate(results.rows):
            rounds, values = row.curves(attack)
            if rounds and np.isfinite(values).all():
                values, style = _plotted(values, results.measure), _series(i)
                band = values.min(axis=0), values.max(axis=0)
                ax.fill_between(rounds, *band, color=style["color"], alpha=0.1, linewidth=0)
                # The markers are staggered, so that curves that coincide can be told apart.
                spacing = max(3, len(rounds) // 4)
                ax.plot(rounds, values.mean(axis=0), markevery=(i % spacing, spacing), **style)
        ax.set(xlabel="round", xlim=(0, results.settings["rounds"]))
        ax.locator_params("x", integer=True, nbins=5, steps=[1, 2, 5, 10])
        ax.set_title(_wrapped(attack, 32, 2), loc="left", size=10, weight="bold")
        _measure_axis(ax, results.measure)
        return _svg(ax, f"{results.measure.capitalize()} by round under {attack}")


def against_bits(results: Results) -> str:
    """Each aggregator without attackers (filled) and in its worst case (hollow), or nothing."""
    measure, rows = results.measure, results.rows
    with _axes(5.8, 2.7) as ax:
        shifted = require("matplotlib.transforms", "plot").offset_copy
        ax.set_xscale("log")
        for i, row in enumerate(rows):
            ends = {"white": row.worst(measure)}
            if results.baseline is not None:
                ends[_series(i)["color"]] = row.score(results.baseline, measure)
            ends = {fill: score for fill, score in ends.items() if score.is_finite}
            if not (bits := row.upload_bits) or not ends:
                continue
            # Aggregators with about the same bits stand side by side, and do not hide each other.
            near = [j for j, x in enumerate(rows) if 0.97 < (x.upload_bits or 0) / bits < 1 / 0.97]
            shift = min(9, 80 / len(near)) * (near.index(i) - (len(near) - 1) / 2)
            style = _series(i) | {"transform": shifted(ax.transData, ax.figure, shift, 0, "points")}
            values = _plotted(np.array([score.mean for score in ends.values()]), measure)
            ax.plot([bits] * len(values), values, alpha=0.45, **style | {"marker": ""})
            for fill, value in zip(ends, values, strict=True):
                ax.plot(bits, value, markerfacecolor=fill, **style | {"markersize": 6})
            ax.update_datalim([(bits * side, y) for side in (0.6, 1.7) for y in values])
        if not ax.lines:
            return ""
        ticker = require("matplotlib.ticker", "plot")
        ax.set_xlabel("bits that a client uploads in a round")
        ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        if np.ptp(np.log10(ax.dataLim.intervalx)) < 4:
            ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        _measure_axis(ax, measure)
        return _svg(ax, f"{_AXES[measure]} against upload bits")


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
    return 100 * values if measure == "accuracy" else values


def _measure_axis(ax: Any, measure: str) -> None:
    low, high = ax.dataLim.intervaly
    if measure == "accuracy":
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
    if measure == "error":
        return colours.LogNorm(0.01, 10)
    low, high = (known.min(), known.max()) if known.size else (0, 1)
    # A run that diverged must not take all the shades.
    return colours.Normalize(low, min(high, 10 * low) if low > 0 else high)


def _wrapped(text: str, width: int, lines: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=lines, placeholder="…")
