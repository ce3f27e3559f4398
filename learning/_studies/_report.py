"""A comparison as one page of HTML, with no script and nothing to fetch."""

from collections.abc import Iterable
from importlib.metadata import version

from . import _charts, _svg
from ._heat_map import heat_map
from ._summary import Grid
from ._svg import FAINT, FONT, INK, RULE, escaped
from ._text import COSTS, TITLES, Table, notes, setup, table

_TITLE = "Aggregators compared"
_SIZES = (
    " A model of {size:,} parameters, trained on {train_examples:,} examples and tested on "
    "{eval_examples:,}."
)
# Every rule names the class, so that a notebook's own page is left alone.
_STYLE = f"""
.fc-report {{ font: 15px/1.5 {FONT}; color: {INK}; background: #fff; max-width: 960px;
  margin: 0 auto; padding: 16px; overflow-wrap: anywhere; }}
.fc-report h1 {{ font-size: 26px; margin: 12px 0 4px; color: inherit; }}
.fc-report h2 {{ font-size: 18px; margin: 32px 0 8px; color: inherit; break-after: avoid; }}
.fc-report figure {{ margin: 0; break-inside: avoid; }}
.fc-report .aside {{ color: {FAINT}; font-size: 13px; margin: 6px 0; text-align: left; }}
.fc-report .scrolls {{ overflow-x: auto; }}
.fc-report .scrolls > svg {{ display: block; max-width: max(100%, 560px); height: auto; }}
.fc-report .panels {{ display: grid; gap: 8px 12px;
  grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); }}
.fc-report .panels svg {{ width: 100%; max-width: 400px; height: auto; }}
.fc-report .legend {{ display: flex; flex-wrap: wrap; gap: 2px 16px; font-size: 13px;
  margin: 0 0 10px; }}
.fc-report .legend svg {{ vertical-align: middle; margin-right: 4px; }}
.fc-report table {{ border-collapse: collapse; font-size: 13px; color: inherit; margin: 0;
  font-variant-numeric: tabular-nums; border-block: 1.5px solid {INK}; overflow-wrap: normal; }}
.fc-report tr {{ background: #fff !important; }}
.fc-report th, .fc-report td {{ padding: 4px 9px; text-align: right; font-weight: normal; }}
.fc-report td {{ white-space: nowrap; }}
.fc-report th:first-child {{ text-align: left; min-width: 9em; overflow-wrap: anywhere; }}
.fc-report thead th {{ border-bottom: 1px solid {INK}; font-weight: bold; }}
.fc-report tbody tr + tr {{ border-top: 1px solid {RULE}; }}
.fc-report ul {{ font-size: 13px; padding-left: 20px; }}
.fc-report code {{ font-size: 12px; color: {FAINT}; background: none; }}
"""


def document(grid: Grid) -> str:
    releases = ", ".join(f"{name} {version(name)}" for name in ("fedjax-core", "jax"))
    body = [f"<h1>{_TITLE}</h1>", *_sections(grid), _aside(f"Made with {releases}.")]
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{_TITLE}</title>\n<style>body {{ margin: 0; }}{_STYLE}</style>\n</head>",
            '<body>\n<main class="fc-report">',
            *body,
            "</main>\n</body>\n</html>\n",
        ]
    )


def fragment(grid: Grid) -> str:
    """For a notebook: the heat map, and the rest behind a click."""
    first, *rest = _sections(grid)
    more = f"<details><summary>Charts, costs and notes</summary>{''.join(rest)}</details>"
    return f'<style>{_STYLE}</style><div class="fc-report">{first}{more}</div>'


def _sections(grid: Grid) -> Iterable[str]:
    is_trained = grid.measure == "accuracy"
    yield _figure(
        _scrolling(heat_map(grid)),
        "Each cell is the mean ± the sample standard deviation over the seeds. A seed gives every "
        f"cell the same {'initial weights, cohorts' if is_trained else 'updates'} and attackers. "
        "The worst case is the row's worst mean. Runs that diverged count in the mean.",
    )
    if is_trained:
        panels = "".join(_charts.curves(grid, attack) for attack in grid.attacks)
        yield "<h2>Learning curves</h2>" + _figure(
            f'{_legend(grid)}<div class="panels">{panels}</div>',
            "One panel an attack. A line is the mean, and its band spans the seeds.",
        )
    if chart := _charts.against_bits(grid):
        yield f"<h2>{grid.measure.capitalize()} against bits</h2>" + _figure(
            _legend(grid) + _scrolling(chart),
            "Filled: without attackers. Hollow: the worst case, where it is known and finite. "
            "Aggregators that upload about the same number of bits are set side by side around it."
            + " Errors below 0.001 are drawn on the axis."
            * (not is_trained),
        )
    errors = table(grid, "error")
    timed = "a whole round, attack included" if is_trained else "the aggregator alone"
    yield "<h2>Costs</h2>" + _figure(
        _table([[row[0], *row[-len(COSTS) :]] for row in errors]),
        f"Bits are those that one client sends to the aggregator in a round. The time is the "
        f"median for {timed}, without compilation.",
    )
    if is_trained:
        yield f"<h2>{TITLES['error']}</h2>" + _figure(
            _table([row[: -len(COSTS)] for row in errors]),
            "The L2 distance from the aggregate to the mean of the honest clients' updates, "
            "averaged over the rounds, over the average norm of that mean.",
        )
    if remarks := [escaped(note) for note in notes(grid)]:
        yield f"<h2>Notes</h2>{_list(remarks)}"
    described = [*((e.label, e.description) for e in grid.entries), *grid.attacks.items()]
    items = [f"<b>{escaped(label)}</b> <code>{escaped(what)}</code>" for label, what in described]
    count, summary = len(grid.entries), setup(grid)
    if is_trained:
        summary += _SIZES.format_map(grid.settings)
    yield f"<h2>What ran</h2>{_aside(summary)}{_list(items[:count])}{_list(items[count:])}"


def _legend(grid: Grid) -> str:
    def key(series: int, label: str) -> str:
        line = _svg.tag("line", x1=0, x2=24, y1=7, y2=7, stroke=_svg.colour(series))
        drawn = _svg.tag("svg", line + _svg.marker(series, 12, 7, 4), width=24, height=14)
        return f"<span>{drawn}{escaped(label)}</span>"

    keys = (key(series, entry.label) for series, entry in enumerate(grid.entries))
    return f'<div class="legend">{"".join(keys)}</div>'


def _table(rows: Table) -> str:
    head = "".join(f'<th scope="col">{escaped(text)}</th>' for text in rows[0])
    body = "".join(
        f'<tr><th scope="row">{escaped(label)}</th>'
        + "".join(f"<td>{escaped(text)}</td>" for text in texts)
        + "</tr>\n"
        for label, *texts in rows[1:]
    )
    return _scrolling(f"<table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table>")


def _figure(markup: str, caption: str) -> str:
    return f'<figure>{markup}<figcaption class="aside">{escaped(caption)}</figcaption></figure>'


def _scrolling(markup: str) -> str:
    return f'<div class="scrolls">{markup}</div>'


def _aside(words: str) -> str:
    return f'<p class="aside">{escaped(words)}</p>'


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>"
