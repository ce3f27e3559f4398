"""What a comparison gives: its cells, its tables as text, and a report in one page of HTML."""

import csv
import dataclasses
import html
import io
import os
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from fedjax_core._util._files import check_folder, replacing
from fedjax_core._util._text import printable

from .._runs._identity import versions
from . import _charts
from ._results import Results, Table, add_metric, title

_HEADING = "Aggregators compared"
# What a spreadsheet would read as a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"[\s\x00-\x1f]*([=+\-@＝＋－＠].*|[\d\s.,:/%$()e+-]*\d[\s.%)]*|true|false)|[\t\r\n].*",  # noqa: RUF001
    re.IGNORECASE | re.DOTALL,
)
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


class Comparison:
    """What `compare` and `compare_on_updates` give. It prints as tables, and shows in a notebook.

    `comparison["median", "sign_flip"]` is the one of its `cells` that has these labels.
    """

    def __init__(self, results: Results, reused: int) -> None:
        self._results, self._reused = results, reused

    @property
    def settings(self) -> dict[str, Any]:
        """What all the cells share, and `reused_runs`: how many were read from the folder."""
        return {**self._results.settings, "reused_runs": self._reused}

    @property
    def cells(self) -> list[dict[str, Any]]:
        """A dict for each aggregator and attack: the rows of `results.csv`, or of a DataFrame."""
        results = self._results
        return [results.cell(row, attack) for row in results.rows for attack in results.attacks]

    @property
    def runs(self) -> list[dict[str, Any]]:
        """A dict for each aggregator, attack and seed, with its metrics and its `curve`."""
        runs = []
        for row in self._results.rows:
            for attack, outcomes in row.outcomes.items():
                for seed, outcome in zip(self.settings["seeds"], outcomes, strict=True):
                    run = {"aggregator": row.label, "attack": attack, "seed": seed}
                    run |= dataclasses.asdict(outcome)
                    for name, value in run.pop("metrics").items():
                        add_metric(run, name, value)
                    runs.append(run)
        return runs

    def __getitem__(self, labels: tuple[str, str]) -> dict[str, Any]:
        results = self._results
        for row in results.rows:
            for attack in results.attacks:
                if (row.label, attack) == labels:
                    return results.cell(row, attack)
        raise KeyError(
            f"No cell is {labels!r}. Name one of {[row.label for row in results.rows]} "
            f"and one of {results.attacks}."
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `results.csv`, `report.html` and `heat-map.svg`, in place of any earlier ones.

        The charts need the `plot` extra. Without it the report has tables alone.
        """
        path = check_folder("folder", folder)
        path.mkdir(parents=True, exist_ok=True)

        def write(name: str, text: str) -> None:
            with replacing(path / name) as partial:
                partial.write_bytes(text.encode(errors="backslashreplace"))

        write("results.csv", _as_csv(self.cells))
        try:
            heat_map = _charts.heat_map(self._results)
            write("heat-map.svg", f"{heat_map}\n")
        except ModuleNotFoundError as error:
            heat_map = None
            (path / "heat-map.svg").unlink(missing_ok=True)  # It would show earlier results.
            message = f"The results are saved, but without heat-map.svg and the charts. {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        write("report.html", _document(self._results, heat_map))

    def __repr__(self) -> str:
        results = self._results
        evaluated = [x for x in results.metrics if x != "loss" and not x.startswith("train/")]
        tables = {x: results.table(x) for x in (results.measure, *evaluated, "error")}
        for line, costs in zip(tables["error"], results.costs(), strict=True):
            line += costs[1:]
        parts = [printable(results.summary())]
        parts += [f"{printable(title(x))}\n{aligned(table)}" for x, table in tables.items()]
        notes = [textwrap.fill(printable(x), 100, subsequent_indent="  ") for x in results.notes()]
        return "\n\n".join([*parts, "\n".join(notes)] if notes else parts)

    def _repr_html_(self) -> str:
        try:
            heat_map = _charts.heat_map(self._results)
        except ModuleNotFoundError:
            heat_map = None
        first, *rest = _sections(self._results, heat_map)
        more = f"<details><summary>Charts, costs and notes</summary>{''.join(rest)}</details>"
        return f'<style>{_STYLE}</style><div class="fc-report">{first}{more}</div>'


def aligned(table: Table) -> str:
    """For a terminal. The first column is flush left, and the others are flush right."""

    def width(text: str) -> int:
        wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
        return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)

    def line(texts: list[str]) -> str:
        gaps = [" " * (most - width(text)) for text, most in zip(texts, widths, strict=True)]
        return "  ".join([texts[0] + gaps[0], *map(str.__add__, gaps[1:], texts[1:])])

    table = [list(map(printable, texts)) for texts in table]
    widths = [max(map(width, column)) for column in zip(*table, strict=True)]
    return "\n".join(map(line, table))


def _as_csv(cells: list[dict[str, Any]]) -> str:
    def kept(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _NOT_TEXT.fullmatch(value) else value

    # Quoted text is not split by a spreadsheet that also takes `;` as a separator.
    writer = csv.writer(file := io.StringIO(newline=""), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(kept, line) for line in (cells[0], *map(dict.values, cells)))
    return file.getvalue()


def _document(results: Results, heat_map: str | None) -> str:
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
    measure, is_trained = results.measure, results.settings["trained"]
    caption = (
        "Each cell is the mean ± the sample standard deviation over the seeds. A seed gives every "
        f"cell the same {'initial weights, cohorts' if is_trained else 'updates'} and attackers. "
        "The worst case is the row's worst mean. Runs that diverged count in the mean."
    )
    if heat_map is None:
        yield _section(title(measure), _table(results.table(measure)), caption)
    else:
        yield _section("", _scrolling(heat_map), caption)
        yield from _chart_sections(results)
    yield _section(
        "Costs",
        _table(results.costs()),
        "Bits are those that one client sends to the aggregator in a round. The time is the median "
        f"for {'a whole round, attack included' if is_trained else 'the aggregator alone'}, "
        "without compilation.",
    )
    if is_trained:
        yield _section(
            title("error"),
            _table(results.table("error")),
            "The L2 distance from the aggregate to the mean of the honest clients' updates, "
            "averaged over the rounds, over the average norm of that mean.",
        )
    for name in results.metrics:
        if name != measure:
            yield _section(title(name), _table(results.table(name)))
    if notes := list(map(_escaped, results.notes())):
        yield f"<h2>Notes</h2>{_list(notes)}"
    summary = results.summary()
    if is_trained:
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
    legend = _scrolling(_charts.legend(results))
    if results.settings["trained"]:
        panels = "".join(_charts.curves(results, attack) for attack in results.attacks)
        yield _section(
            "Learning curves",
            f'{legend}<div class="panels">{panels}</div>',
            "There is one panel for each attack. A line is the mean, and its band spans the seeds.",
        )
    if chart := _charts.against_bits(results):
        yield _section(
            f"{results.measure.capitalize()} against bits",
            legend + _scrolling(chart),
            "A filled marker is without attackers. A hollow one is the worst case, where that is "
            "known and finite. Aggregators that upload about the same number of bits are set side "
            "by side." + " Errors below 0.001 are drawn at 0.001." * (results.measure == "error"),
        )


def _section(heading: str, markup: str, caption: str = "") -> str:
    # HTML knows this namespace, and the page is then free of addresses.
    markup = markup.replace(' xmlns:xlink="http://www.w3.org/1999/xlink"', "")
    below = f'<figcaption class="aside">{_escaped(caption)}</figcaption>' * bool(caption)
    return f"<h2>{_escaped(heading)}</h2>" * bool(heading) + f"<figure>{markup}{below}</figure>"


def _table(table: Table) -> str:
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
