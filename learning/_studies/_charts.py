"""Learning curves, and the trade between accuracy and bits."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from . import _svg
from ._summary import Entry, Grid
from ._svg import FAINT, RULE, colour, marker, points, tag, text

_SMALLEST_ERROR = 1e-3  # Smaller errors are drawn on the axis.
_DODGE = 13


@dataclasses.dataclass(frozen=True)
class _Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    scale: Callable[[float], float] = float

    def share(self, value: float) -> float:
        low, high = self.scale(self.low), self.scale(self.high)
        return (self.scale(min(max(value, self.low), self.high)) - low) / (high - low)


@dataclasses.dataclass(frozen=True)
class _Plot:
    wide: int
    high: int
    across: _Axis
    up: _Axis
    top: int = 28

    def x(self, value: float) -> float:
        return 48 + self.across.share(value) * (self.wide - 62)

    def y(self, value: float) -> float:
        return self.high - 42 - self.up.share(value) * (self.high - 42 - self.top)

    def frame(self) -> list[str]:
        left, right, floor = self.x(self.across.low), self.x(self.across.high), self.y(self.up.low)
        small, parts = {"font_size": "11", "fill": FAINT}, []
        for value, words in self.up.ticks.items():
            y = self.y(value)
            parts.append(tag("line", x1=left, x2=right, y1=y, y2=y, stroke=RULE))
            parts.append(text(left - 6, y, words, 20, text_anchor="end", **small))
        parts.append(tag("line", x1=left, x2=right, y1=floor, y2=floor, stroke=FAINT))
        for value, words in self.across.ticks.items():
            x = self.x(value)
            parts.append(tag("line", x1=x, x2=x, y1=floor, y2=floor + 4, stroke=FAINT))
            parts.append(text(x, floor + 13, words, 20, text_anchor="middle", **small))
        middle = (floor + self.top) / 2
        return [
            *parts,
            text((left + right) / 2, floor + 31, self.across.title, text_anchor="middle"),
            text(-middle, 10, self.up.title, text_anchor="middle", transform="rotate(-90)"),
        ]


_ACCURACY = _Axis("test accuracy (%)", 0, 1, {x / 100: str(x) for x in range(0, 101, 20)})


def curves(grid: Grid, attack: str) -> str:
    """Each aggregator's mean accuracy by round, in a band from the lowest seed to the highest."""
    rounds = grid.settings["rounds"]
    step = next(s for p in range(10) for s in (10**p, 2 * 10**p, 5 * 10**p) if rounds <= 5 * s)
    ticks = {float(number): _short(number) for number in range(0, rounds + 1, step)}
    plot = _Plot(300, 240, _Axis("round", 0, rounds, ticks), _ACCURACY)
    bands, strokes = [], []
    for series, entry in enumerate(grid.entries):
        numbers, accuracies = entry.curves(attack)
        if not numbers or not np.isfinite(accuracies).all():
            continue
        low, mean, high = (
            [(plot.x(n), plot.y(x)) for n, x in zip(numbers, fold(accuracies, axis=0), strict=True)]
            for fold in (np.min, np.mean, np.max)
        )
        shade = colour(series)
        bands.append(tag("polygon", points=points(low + high[::-1]), fill=shade, opacity=0.1))
        line = tag("polyline", points=points(mean), fill="none", stroke=shade, stroke_width=1.4)
        # Staggered, so that curves that coincide can still be told apart.
        spacing = max(3, len(mean) // 4)
        marks = [
            marker(series, *at, 2.8) for at in mean[len(mean) - 1 - series % spacing :: -spacing]
        ]
        strokes.append(tag("g", tag("title", _svg.escaped(entry.label)) + line + "".join(marks)))
    title = text(48, 11, attack, 32, font_size=13, font_weight="bold")
    parts = [title, *plot.frame(), *bands, *strokes]
    return _svg.figure(plot.wide, plot.high, f"Accuracy by round under {attack}", parts)


def against_bits(grid: Grid) -> str:
    """Each aggregator without attackers (filled) and in its worst case (hollow), or nothing."""
    shown = [
        (series, entry.costs.upload_bits, ends)
        for series, entry in enumerate(grid.entries)
        if entry.costs.upload_bits and (ends := _ends(grid, entry))
    ]
    if not shown:
        return ""
    bits = [count for _, count, _ in shown]
    across = _log_axis("bits that a client uploads in a round", min(bits) / 1.5, max(bits) * 1.8)
    up = _ACCURACY
    if grid.measure == "error":
        errors = [max(x, _SMALLEST_ERROR) for *_, ends in shown for x in ends.values()]
        up = _log_axis("relative error", min(errors) / 1.2, max(errors) * 1.2)
    plot = _Plot(620, 320, across, up, top=12)
    parts = plot.frame()
    places = _dodged([plot.x(count) for count in bits])
    for x, (series, _, ends) in zip(places, shown, strict=True):
        heights = {is_worst: plot.y(value) for is_worst, value in ends.items()}
        top, foot = min(heights.values()), max(heights.values())
        drawn = [
            tag("title", _svg.escaped(grid.entries[series].label)),
            tag("line", x1=x, x2=x, y1=top, y2=foot, stroke=colour(series), opacity=0.45),
            *(marker(series, x, y, 4.2, hollow=is_worst) for is_worst, y in heights.items()),
        ]
        parts.append(tag("g", "".join(drawn)))
    return _svg.figure(plot.wide, plot.high, f"{up.title} against upload bits", parts)


def _ends(grid: Grid, entry: Entry) -> dict[bool, float]:
    """By whether it is the worst case, each value that can be drawn."""
    scores = {True: entry.worst(grid.measure)}
    if grid.baseline is not None:
        scores[False] = entry.score(grid.baseline, grid.measure)
    known = {is_worst: s.mean for is_worst, s in scores.items() if s.mean is not None}
    return {is_worst: mean for is_worst, mean in known.items() if math.isfinite(mean)}


def _dodged(places: Sequence[float]) -> list[float]:
    """Spreads out, around their place, the points that would hide each other."""
    groups: list[list[int]] = []
    for i in sorted(range(len(places)), key=places.__getitem__):
        if not groups or places[i] - places[groups[-1][0]] > _DODGE / 2:
            groups.append([])
        groups[-1].append(i)
    spread = list(places)
    for group in groups:
        step = min(_DODGE, 100 / len(group))
        for rank, i in enumerate(sorted(group)):
            spread[i] = places[group[0]] + step * (rank - (len(group) - 1) / 2)
    return spread


def _log_axis(title: str, low: float, high: float) -> _Axis:
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    leads = (1, 2, 5) if len(decades) <= 5 else (1,)
    values = [lead * 10.0**power for power in decades[:: 1 + len(decades) // 9] for lead in leads]
    ticks = {value: _short(value) for value in values if low <= value <= high}
    return _Axis(title, low, high, ticks or {low: _short(low), high: _short(high)}, math.log)


def _short(value: float) -> str:
    for suffix, unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if unit <= value < 1000 * unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"
