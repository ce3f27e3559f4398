"""The few pieces of SVG that the charts are made of. All text passes through `escaped`."""

import html
import math
from typing import Any

from ._text import printable, width

INK, FAINT, RULE = "#1c2128", "#59636e", "#dfe3e8"
FONT = "Helvetica, Arial, sans-serif"
# Okabe and Ito's colours, which colour-blind readers tell apart, and three more.
_COLOURS = (
    *("#1c2128", "#0072b2", "#e69f00", "#009e73", "#cc79a7"),
    *("#d55e00", "#56b4e9", "#6a3d9a", "#8c8c1e", "#8c564b"),
)
# Corners, the angle of the first in degrees, and a radius that evens out the areas.
_SHAPES = ((24, 0, 1.0), (4, 45, 1.25), (3, -90, 1.4), (4, 0, 1.3), (3, 90, 1.4), (5, -90, 1.15))


def escaped(text: str) -> str:
    return html.escape(printable(text))


def tag(name: str, content: str = "", **attributes: Any) -> str:
    """An element around markup."""
    settings = "".join(
        f' {key.replace("_", "-")}="{round(x, 2) if isinstance(x, float) else escaped(str(x))}"'
        for key, x in attributes.items()
    )
    return f"<{name}{settings}>{content}</{name}>" if content else f"<{name}{settings}/>"


def text(x: float, y: float, words: str, most: int = 200, **attributes: Any) -> str:
    """Text around the height `y`. If it is cut to `most` characters, a tooltip has it all."""
    shown = shortened(words, most)
    tooltip = "" if shown == printable(words) else tag("title", escaped(words))
    return tag("text", escaped(shown) + tooltip, x=x, y=y, dy="0.35em", **attributes)


def shortened(words: str, most: int) -> str:
    words = printable(words)
    return words if len(words) <= most else f"{words[: most - 1]}…"


def text_width(words: str, size: float, most: int = 200) -> float:
    """A generous estimate, since fonts differ."""
    shown = shortened(words, most)
    broad = sum(c.isupper() or c in "mw%@" for c in shown)
    return size * (0.54 * width(shown) + 0.25 * broad)


def figure(wide: float, high: float, title: str, parts: list[str]) -> str:
    wide, high = math.ceil(wide), math.ceil(high)
    paper = tag("rect", width=wide, height=high, fill="#fff")
    return tag(
        "svg",
        "\n".join(["", paper, *parts, ""]),
        xmlns="http://www.w3.org/2000/svg",
        width=wide,
        height=high,
        viewBox=f"0 0 {wide} {high}",
        role="img",
        aria_label=title,
        font_family=FONT,
        font_size=12,
        fill=INK,
    )


def colour(series: int) -> str:
    return _COLOURS[series % len(_COLOURS)]


def marker(series: int, x: float, y: float, radius: float, *, hollow: bool = False) -> str:
    """Series differ in shape as well as in colour, so that they survive printing in grey."""
    corners, start, scale = _SHAPES[series % len(_SHAPES)]
    angles = (math.radians(start + 360 * i / corners) for i in range(corners))
    outline = points(
        (x + radius * scale * math.cos(a), y + radius * scale * math.sin(a)) for a in angles
    )
    fill = "#fff" if hollow else colour(series)
    return tag(
        "polygon",
        points=outline,
        fill=fill,
        stroke=colour(series),
        stroke_width=1.3 if hollow else 0,
    )


def points(pairs: Any) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in pairs)
