"""A comparison in words and in tables of text."""

import math
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from .._runs._accounting import round_up
from ._summary import Entry, Grid, Score

TITLES = {
    "accuracy": "Final test accuracy (%)",
    "error": "Distance from the honest mean, relative to its norm",
}
COSTS = ("upload bits", "epsilon", "ms a round")
Table = list[list[str]]


def printable(text: str) -> str:
    """Spells out what would move a terminal's cursor, or is not allowed in XML."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def width(text: str) -> int:
    """In a terminal's columns."""
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def number(value: float, measure: str) -> str:
    if measure == "accuracy":
        return f"{100 * value:.1f}"
    if value < 1e-5:  # Rounding alone.
        return "0"
    return f"{value:.2g}" if value < 0.01 or value >= 1e4 else f"{value:.{2 * (value < 100)}f}"


def lines(score: Score, measure: str) -> tuple[str, str]:
    """A cell's main text, and what qualifies it."""
    count = score.failed or score.diverged
    status = score.status if count == score.seeds else f"{count}/{score.seeds} {score.status}"
    if score.mean is None or not math.isfinite(score.mean):
        return status if count else "inf" if score.mean == math.inf else "unknown", ""
    if count:
        return number(score.mean, measure), status
    spread = "" if score.std is None else f"± {number(score.std, measure)}"
    return number(score.mean, measure), spread


def cost_texts(grid: Grid, entry: Entry) -> list[str]:
    bits, epsilon, seconds = entry.costs.upload_bits, grid.epsilon(entry), grid.seconds(entry)
    milliseconds = 1000 * (seconds or 0)
    return [
        "-" if bits is None else f"{bits:,}",
        "-" if epsilon is None else round_up(epsilon),
        "-" if seconds is None else f"{milliseconds:,.{2 * (milliseconds < 100)}f}",
    ]


def table(grid: Grid, measure: str) -> Table:
    """A header, and a row for each aggregator. The costs stand beside the errors."""
    is_ranked, has_costs = measure == grid.measure, measure == "error"
    rows = [["", *grid.attacks, *["worst case"] * is_ranked, *COSTS * has_costs]]
    for entry in grid.entries:
        scores = [entry.score(attack, measure) for attack in grid.attacks]
        scores += [entry.worst(measure)] * is_ranked
        texts = [_joined(score, measure) for score in scores]
        rows.append([entry.label, *texts, *cost_texts(grid, entry) * has_costs])
    return rows


def _joined(score: Score, measure: str) -> str:
    main, more = lines(score, measure)
    if score.diverged and more:
        return f"{main} ({more})"
    return f"{main} {more}".strip() if measure == "accuracy" else main


def setup(grid: Grid) -> str:
    """One sentence on what ran."""
    settings = grid.settings
    clients = _counted(settings["population"], "client")
    if list(grid.attacks) != [grid.baseline]:
        clients += f" ({_counted(settings['attackers'], 'attacker')})"
    rounds, seeds = _counted(settings["rounds"], "round"), _counted(len(settings["seeds"]), "seed")
    if not settings["trained"]:
        return f"No training: {clients}, {settings['size']:,} numbers each, {rounds}, {seeds}."
    cohort = settings["clients_per_round"]
    about = "a Poisson sample of about " * (settings["sampling"] == "poisson")
    drawn = "all" if cohort == settings["population"] else f"{about}{cohort:,}"
    return f"{clients}, {drawn} in each of {rounds}; {seeds}."


def notes(grid: Grid) -> Iterator[str]:
    """Why runs failed, diverged or skipped rounds, and what an epsilon means."""
    troubled: dict[tuple[str, str], dict[str, list[str]]] = {}
    for entry in grid.entries:
        for attack, runs in entry.outcomes.items():
            for problem in dict.fromkeys((r.status, r.message) for r in runs if r.message):
                troubled.setdefault(problem, {}).setdefault(entry.label, []).append(attack)
    for (status, message), cells in troubled.items():
        places = (
            label if len(attacks) == len(grid.attacks) else f"{label} under {', '.join(attacks)}"
            for label, attacks in cells.items()
        )
        title = "Caution" if status == "ok" else status.capitalize()
        yield f"{title}: {'; '.join(places)}. {message}"
    for entry in grid.entries:
        if entry.costs.privacy.note:
            yield f"{entry.label}: {entry.costs.privacy.note}"


def as_text(grid: Grid) -> str:
    parts = [setup(grid)]
    for measure in dict.fromkeys([grid.measure, "error"]):
        parts.append(f"{TITLES[measure]}\n{_aligned(table(grid, measure))}")
    wrapped = [textwrap.fill(printable(note), 100, subsequent_indent="  ") for note in notes(grid)]
    return "\n\n".join([*parts, "\n".join(wrapped)] if wrapped else parts)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    rows = [[printable(text) for text in row] for row in rows]
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        gaps = [" " * (most - width(text)) for text, most in zip(row, widths, strict=True)]
        return "  ".join([row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])])

    return "\n".join(map(line, rows))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
