"""Aggregators by attacks, as a coloured table."""

import math

import numpy as np

from . import _svg
from ._summary import Grid, Score
from ._svg import FAINT, INK, tag, text, text_width
from ._text import TITLES, lines, setup

# From the worst to the best. Lightness alone orders them, so they read in grey too.
_RAMP = np.array([(255, 247, 214), (199, 233, 180), (101, 194, 191), (32, 128, 184), (26, 52, 124)])
_ERROR_DECADES = 1, -2  # The ends of the scale of errors, as powers of ten.
_TROUBLE, _EMPTY = "#b3261e", "#eceef1"
_MARGIN, _HIGH, _GAP, _APART = 12, 40, 2, 10
_LONGEST_ROW, _LONGEST_COLUMN = 44, 20


def heat_map(grid: Grid) -> str:
    measure, headers = grid.measure, [*grid.attacks, "worst case"]
    left = _MARGIN + max(text_width(entry.label, 13, _LONGEST_ROW) for entry in grid.entries)
    wide = max(78.0, *(text_width(header, 12, _LONGEST_COLUMN) + 8 for header in headers))
    starts = [left + i * wide + _APART * (i == len(grid.attacks)) for i in range(len(headers))]
    top = 78
    parts = [
        text(1, 19, TITLES[measure], font_size=14, font_weight="bold"),
        text(1, 38, setup(grid), fill=FAINT),
    ]
    for x, header in zip(starts, headers, strict=True):
        weight = "bold" if x == starts[-1] else "normal"
        style = {"text_anchor": "middle", "font_weight": weight}
        parts.append(text(x + (wide - _GAP) / 2, top - 12, header, _LONGEST_COLUMN, **style))
    for i, entry in enumerate(grid.entries):
        y = top + i * _HIGH
        style = {"text_anchor": "end", "font_size": "13"}
        parts.append(text(left - 10, y + (_HIGH - _GAP) / 2, entry.label, _LONGEST_ROW, **style))
        scores = [*(entry.score(attack, measure) for attack in grid.attacks), entry.worst(measure)]
        for x, score in zip(starts, scores, strict=True):
            parts += _cell(x, y, wide - _GAP, score, measure)
    bottom = top + len(grid.entries) * _HIGH
    right = max(starts[-1] + wide, left + 220, text_width(setup(grid), 12), 400) + _MARGIN
    parts += _scale(left, bottom + 12, measure)
    return _svg.figure(right, bottom + 48, f"{TITLES[measure]}, by aggregator and attack", parts)


def _cell(x: float, y: float, wide: float, score: Score, measure: str) -> list[str]:
    high, (main, more) = _HIGH - _GAP, lines(score, measure)
    if score.mean is None or not math.isfinite(score.mean):
        fill, ink, size = _EMPTY, _TROUBLE, 11.5
    else:
        (fill, ink), size = _shade(_merit(score.mean, measure), measure), 13.5
    centre, middle = x + wide / 2, y + high / 2
    parts = [
        tag("rect", x=x, y=y, width=wide, height=high, rx=2, fill=fill),
        text(centre, middle - 6 * bool(more), main, text_anchor="middle", font_size=size, fill=ink),
    ]
    if more:
        ink = _TROUBLE if score.diverged and ink == INK else ink
        parts.append(text(centre, middle + 9, more, text_anchor="middle", font_size=10.5, fill=ink))
    return parts


def _merit(value: float, measure: str) -> float:
    """From 0 for the worst to 1 for the best."""
    if measure == "error":
        worst, best = _ERROR_DECADES
        value = (worst - math.log10(max(value, 1e-30))) / (worst - best)
    return min(max(value, 0.0), 1.0)


def _shade(merit: float, measure: str) -> tuple[str, str]:
    """A colour, and one for text on it."""
    # Accuracies that are worth telling apart are high ones, so they get more of the ramp.
    place, stops = merit**2 if measure == "accuracy" else merit, np.linspace(0, 1, len(_RAMP))
    fill = "".join(f"{round(np.interp(place, stops, channel)):02x}" for channel in _RAMP.T)
    return f"#{fill}", "#fff" if place > 0.68 else INK


def _scale(x: float, y: float, measure: str) -> list[str]:
    steps, step = 50, 4
    fills = (_shade(i / (steps - 1), measure)[0] for i in range(steps))
    parts = [
        tag("rect", x=x + i * step, y=y, width=step + 0.5, height=9, fill=fill)
        for i, fill in enumerate(fills)
    ]
    marks = (
        ["0", "25", "50", "75", "100%"] if measure == "accuracy" else ["≥10", "1", "0.1", "≤0.01"]
    )
    for i, mark in enumerate(marks):
        at = x + steps * step * i / (len(marks) - 1)
        parts.append(text(at, y + 20, mark, text_anchor="middle", font_size=10.5, fill=FAINT))
    return parts
