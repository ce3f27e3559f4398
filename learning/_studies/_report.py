"""A comparison as one page of HTML."""

import html
from collections.abc import Iterable, Iterator

from fedjax_core._util._text import printable

from .._runs._identity import versions
from . import _charts
from ._results import Results
from ._tables import Table, tables

_HEADING = "Aggregators compared"
# Every rule names the class, so that a notebook's own page is left alone.
_STYLE = """
.fc-report { font: 15px/1.5 Helvetica, Arial, sans-serif; color: #1c2128; background: #fff;
  max-width: 960px; margin: 0 auto; padding: 16px; overflow-wrap: anywhere; }
.fc-report h1 { font-size: 26px; margin: 12px 0 4px; color: inherit; }
.fc-report h2 { font-size: 18px; margin: 32px 0 8px; color: inherit; break-after: avoid; }
.fc-report figure { margin: 0; break-inside: avoid; }
.fc-report .aside { color: #59636e; font-size: 13px; margin: 6px 0; text-align: left; }
.fc-report .scrolls { overflow-x: auto; }
.fc-report .scrolls > svg { display: block; max-width: max(100%, 560px); height: auto; }
.fc-report .panels { display: grid; gap: 8px 12px;
  grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); }
.fc-report .panels svg { width: 100%; max-width: 400px; height: auto; }
.fc-report table { border-collapse: collapse; font-size: 13px; color: inherit; margin: 0;
  font-variant-numeric: tabular-nums; border-block: 1.5px solid #1c2128; overflow-wrap: normal; }
.fc-report tr { background: #fff !important; }
.fc-report th, .fc-report td { padding: 4px 9px; text-align: right; font-weight: normal; }
.fc-report td { white-space: nowrap; }
.fc-report th:first-child { text-align: left; min-width: 9em; overflow-wrap: anywhere; }
.fc-report thead th { border-bottom: 1px solid #1c2128; font-weight: bold; }
.fc-report tbody tr + tr { border-top: 1px solid #dfe3e8; }
.fc-report ul { font-size: 13px; padding-left: 20px; }
.fc-report code { font-size: 12px; color: #59636e; background: none; }
"""


def notebook_view(results: Results, heat_map: str | None) -> str:
    first, *rest = _sections(results, heat_map)
    more = f"<details><summary>Charts, costs and notes</summary>{''.join(rest)}</details>"
    return f'<style>{_STYLE}</style><div class="fc-report">{first}{more}</div>'


def document(results: Results, heat_map: str | None) -> str:
    """It has no script, and fetches nothing."""
    releases = ", ".join(f"{name} {version}" for name, version in versions().items())
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_HEADING}</title>\n<style>body {{ margin: 0; }}{_STYLE}</style>\n</head>",
        f'<body>\n<main class="fc-report">\n<h1>{_HEADING}</h1>',
        *_sections(results, heat_map),
        _aside(f"Made with {releases}."),
        "</main>\n</body>\n</html>\n",
    ]
    return "\n".join(lines)


def _sections(results: Results, heat_map: str | None) -> Iterator[str]:
    """Without a heat map, as when Matplotlib is missing, there are tables alone."""
    (_, main), *others = tables(results).items()
    if heat_map is None:
        yield _table_section(main)
    else:
        yield _section("", _scrolling(heat_map), main.caption)
    for name, table in others:
        yield _table_section(table)
        if name == "summary" and heat_map is not None:
            yield from _chart_sections(results)
    if notes := list(map(_escaped, results.notes())):
        yield f"<h2>Notes</h2>{_list(notes)}"
    summary = results.summary()
    if results.settings["trained"]:
        summary += (
            " A model of {size:,} parameters, trained on {train_examples:,} examples and tested on "
            "{eval_examples:,}."
        ).format_map(results.settings)
    yield f"<h2>What ran</h2>{_aside(summary)}"
    for described in (results.rows, results.columns):
        yield _list(
            f"<b>{_escaped(x.label)}</b> <code>{_escaped(x.description)}</code>" for x in described
        )


def _chart_sections(results: Results) -> Iterator[str]:
    legend, measure = _scrolling(_charts.legend(results)), results.measure

    def section(heading: str, caption: str, *groups: Iterable[str]) -> str:
        rows = "".join(f'<div class="panels">{x}</div>' for x in map("".join, groups) if x)
        return rows and _section(heading, legend + rows, caption)

    measures = [measure, *["attack_success"] * bool(results.backdoors)]
    yield section(
        "The worst case against its cost",
        "A filled marker is the worst case, where that is known and finite, and its bar is the "
        "standard deviation over the seeds. A hollow one is without attackers. Aggregators of "
        "about the same cost are set side by side. Those without an epsilon are at ∞, and the "
        "notes name any attacks under which an epsilon does not hold."
        + " Errors below 0.001 are drawn at 0.001."
        * (measure == "error"),
        *([_charts.against_cost(results, x, cost) for cost in _charts.COSTS] for x in measures),
    )
    if results.settings["trained"]:
        yield section(
            "Learning curves",
            "There is one panel for each attack. A line is the mean, and its band spans the seeds. "
            "If the attackers act in some rounds only, those are shaded.",
            [_charts.curves(results, column, measure) for column in results.columns]
            + [_charts.curves(results, column, "attack_success") for column in results.backdoors],
        )


def _table_section(table: Table) -> str:
    return _section(table.title, _table(table.lines), table.caption)


def _section(heading: str, markup: str, caption: str = "") -> str:
    # HTML knows this namespace, and the page is then free of addresses.
    markup = markup.replace(' xmlns:xlink="http://www.w3.org/1999/xlink"', "")
    below = f'<figcaption class="aside">{_escaped(caption)}</figcaption>' * bool(caption)
    return f"<h2>{_escaped(heading)}</h2>" * bool(heading) + f"<figure>{markup}{below}</figure>"


def _table(table: list[list[str]]) -> str:
    head = "".join(f'<th scope="col">{_escaped(text)}</th>' for text in table[0])
    body = "".join(
        f'<tr><th scope="row">{_escaped(label)}</th>'
        + "".join(f"<td>{_escaped(text)}</td>" for text in texts)
        + "</tr>\n"
        for label, *texts in table[1:]
    )
    return _scrolling(f"<table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table>")


def _scrolling(markup: str) -> str:
    return f'<div class="scrolls">{markup}</div>'


def _aside(text: str) -> str:
    return f'<p class="aside">{_escaped(text)}</p>'


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>"


def _escaped(text: str) -> str:
    return html.escape(printable(text))
