"""Reads the layout of a text table from its first lines: delimiter, header and decimal mark."""

import collections
import contextlib
import csv
import dataclasses
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ._cells import NUMBER_LIKE, arrow
from ._sources import Options, folded, matching, warn

_SAMPLE_LINES = 200
_STAND_IN = "\x1f"  # For a longer delimiter, as the parsers split at one byte.
_DELIMITERS = "\t;|,"  # A tie goes to the one less likely to occur inside a cell.
_WITH_MARK = re.compile(r"[-+\u2212]?\d*([.,])\d+(?:[eE][-+]?\d+)?")
_LIKE_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")

Records = dict[int, list[str]]  # The cells of each row that has any, by its last line.


class NoHeader(ValueError):
    """The first row of a text table seems to be data."""


@dataclasses.dataclass
class Layout:
    path: Path
    options: Options
    delimiter: str
    names: list[str] = dataclasses.field(default_factory=list)  # An unnamed column has "".
    end: int = 0  # The last line above the data.
    decimal: str = "."
    has_row_names: bool = False

    @property
    def mark(self) -> str:
        return self.delimiter if len(self.delimiter.encode()) == 1 else _STAND_IN

    def marked(self, text: str) -> str:
        return text.replace(self.delimiter, self.mark)

    def reader(self, lines: Iterable[str], **dialect: Any) -> Any:
        quoting: Any = csv.QUOTE_NONE if self.options.ignore_quotes else csv.QUOTE_MINIMAL
        return csv.reader(lines, delimiter=self.mark, quoting=quoting, **dialect)


def find_layout(lines: list[str], path: Path, options: Options) -> Layout:
    if any("\0" in line for line in lines[:_SAMPLE_LINES]):
        raise ValueError(f"{path} is not UTF-8 text. If it is UTF-16, set `encoding` to utf-16.")
    if "".join(lines[:5]).lstrip().lower().startswith(("<!doctype", "<html", "<?xml")):
        raise ValueError(f"{path} is not a table, but a web page or XML. Download it again.")
    delimiters = [options.delimiter] if options.delimiter else _DELIMITERS
    samples = {d: _sample(lines, Layout(path, options, d)) for d in delimiters}
    layout = Layout(path, options, max(samples, key=lambda d: _fit(samples[d], d, options)))
    if not (records := samples[layout.delimiter]):
        raise ValueError(f"{path} is empty{' after `skip_rows`' if options.skip_rows else ''}.")
    if options.column_names:
        layout.names = [name.strip() for name in options.column_names]
        layout.end = _above_named_data(records, layout)
    else:
        layout.end = _header(records, path, options) if options.skip_rows is None else min(records)
        layout.names = [n.replace(layout.mark, layout.delimiter) for n in records[layout.end]]
    rows = {line: cells for line, cells in records.items() if line > layout.end}
    if not options.column_names and _has_row_names(rows, lines, layout):
        layout.names, layout.has_row_names = ["", *layout.names], True
    for name, count in collections.Counter(layout.names).items():
        if name and count > 1:
            where = f"{path}, row {layout.end}"
            raise ValueError(f"{where}: two columns are named {name!r}. Rename one.")
    layout.decimal = options.decimal or _decimal_mark(rows, layout)
    return layout


def _sample(lines: list[str], layout: Layout) -> Records:
    above, records = layout.options.skip_rows or 0, {}
    reader = layout.reader(map(layout.marked, lines[above:][:_SAMPLE_LINES]), skipinitialspace=True)
    with contextlib.suppress(csv.Error):  # With the wrong delimiter, a wide row is too long a cell.
        for cells in reader:
            records[above + reader.line_num] = [cell.strip() for cell in cells]
    return {line: cells for line, cells in records.items() if any(cells)}


def _fit(records: Records, delimiter: str, options: Options) -> tuple[int, bool]:
    """How many rows have the most common width, or that of `column_names`, if that is not 1."""
    widths = collections.Counter(len(cells) for cells in records.values() if len(cells) > 1)
    count = max(widths.values(), default=0) + widths[len(options.column_names)]
    return count, not count and delimiter == ","


def _above_named_data(records: Records, layout: Layout) -> int:
    """A file with `column_names` may still start with these names, or with a title."""
    line, width = min(records), len(layout.names)
    if list(map(folded, records[line])) == list(map(folded, layout.names)):
        return line
    if len(records[line]) == 1 and len(records[max(records)]) == width > 2:
        warn(f"{layout.path}, row {line}, has a single cell, and is skipped as a title.")
        return line
    return layout.options.skip_rows or 0


def _header(records: Records, path: Path, options: Options) -> int:
    """The row with the columns that the keywords name, or else the first that is no title."""
    # A title is emptier than the rows of data.
    filled = {line: sum(map(bool, cells)) for line, cells in records.items()}
    usual = max(statistics.multimode(filled.values()))
    full = [line for line in records if filled[line] >= max(usual - 1, min(usual, 2))][:10]
    above = [line for line in records if line < full[0]]
    wanted = set(map(folded, options.named_columns()))
    for line in full + above:
        if wanted and wanted <= set(map(folded, records[line])):
            return line

    numbers = {line: [c for c in records[line] if re.match(NUMBER_LIKE, c)] for line in full}
    line, widths = full[0], [len(records[line]) for line in full]
    # A title with delimiters in it has another width than the header and the data below it.
    if len(full) > 2 and widths[0] != widths[1] == widths[2]:
        line = full[1] if numbers[full[2]] and not numbers[full[1]] else line
    is_numbered = numbers[line] == list(map(str, range(max(len(numbers[line]), 3))))  # By pandas.
    if numbers[line] and not is_numbered:
        if above == [line - 1] and not records[line - 1][0]:  # An index's header, and no title.
            return line - 1
        raise NoHeader(
            f"{path}, row {line}, holds {numbers[line][0]!r}, so it seems to be data and no "
            f"header. Name the {len(records[line])} columns with `column_names`, or set "
            "`skip_rows` to the number of rows above the header."
        )
    may_be_header = any(filled[n] > 1 and len(records[n]) == len(records[line]) for n in above)
    below = {pair for n in records if n > line for pair in enumerate(records[n]) if pair[1]}
    may_be_data = 2 * len(below.intersection(enumerate(records[line]))) > len(records[line])
    # Above whole numbers, the names 0, 1, 2 that pandas writes could as well be a row of data.
    may_be_data |= is_numbered and bool(below) and all(cell.isdecimal() for _, cell in below)
    if may_be_header or may_be_data or (line > min(records) and not any(numbers.values())):
        warn(
            f"Row {line} of {path} is taken as the header. If it is not, set `skip_rows` or "
            "`column_names`."
        )
    return line


def _has_row_names(rows: Records, lines: list[str], layout: Layout) -> bool:
    """R writes no name over its row names, which are distinct, and quoted or counted from 1."""
    is_short = {len(cells) for cells in rows.values()} == {len(layout.names) + 1}
    if not is_short or not any(cells[-1] for cells in rows.values()):  # A trailing delimiter.
        return False
    firsts = [cells[0] for cells in rows.values()]
    is_quoted = lines[min(rows) - 1].startswith('"')
    is_counted = firsts == [str(i + 1) for i in range(len(rows))]
    if len(set(firsts)) < len(rows) or not (is_quoted or is_counted):
        return False
    if not (is_quoted and is_counted):
        warn(f"The header of {layout.path} is a name short, so the first cells are row names.")
    return True


def _decimal_mark(rows: Records, layout: Layout) -> str:
    options, names, votes, unclear = layout.options, layout.names, {".": 0, ",": 0}, None
    text = [options.client_column, *options.class_columns, *options.text_columns]
    numeric = set(options.columns_to_read(names)) - set(matching(text, names))
    for line, cells in rows.items():
        for name, cell in zip(names, cells, strict=False):
            if name in numeric and (match := _WITH_MARK.fullmatch(cell)):
                votes[match[1]] += not _LIKE_THOUSANDS.fullmatch(cell)
                unclear = unclear or f"{layout.path}, row {line}, column {name!r}, holds {cell!r}"
    if any(votes.values()) or layout.delimiter != ";":
        return max(votes, key=votes.__getitem__)
    if unclear:  # Semicolons are written where a point may well separate thousands.
        raise ValueError(f"{unclear}, which may be thousands or decimals. Set `decimal` to . or ,")
    return ","  # So a 1.234 further down is refused as well.


def named_columns(
    table: Any, lines: np.ndarray, layout: Layout, before: dict[int, str] | None
) -> dict[int, str]:
    """By position, without unnamed ones that are empty or an index. Earlier rows gave `before`."""
    options, kept = layout.options, {}
    mentioned = set(map(folded, (*options.named_columns(), *options.drop_columns)))
    for i, given in enumerate(layout.names):
        name = given or f"column_{i + 1}"
        if given or name in mentioned or i in (before or ()):
            kept[i] = name
        elif options.keep_columns or (i == 0 and layout.has_row_names):
            continue
        elif (row := _first_value(table[i], i == 0)) < 0:
            if i == 0:
                _warn_unless_counting(table[i], before is None, layout.path)
        elif before is None:
            kept[i] = name
        else:
            raise ValueError(
                f"{layout.path}, row {lines[row]}, has a value in column {i + 1}, which has no "
                f"name. Name it, or list {name!r} in `drop_columns`."
            )
    return kept


def _first_value(cells: Any, may_be_index: bool) -> int:
    """The first row that holds anything but spaces or an index, or else -1."""
    pc, filler = arrow()[1], r"^\s*\d{0,18}\s*$" if may_be_index else r"^\s*$"
    return pc.index(pc.match_substring_regex(cells, filler), False).as_py()


def _warn_unless_counting(cells: Any, is_start: bool, path: Path) -> None:
    pc = arrow()[1]
    cells = pc.utf8_trim_whitespace(cells)
    index = cells.filter(pc.not_equal(cells, "")).cast("int64").to_numpy()
    if np.any(np.diff(index) != 1) or (is_start and np.any(index[:1] > 1)):
        warn(
            f"The first column of {path} has no name, and is left out as an index, but does not "
            "count the rows. Name it, or list 'column_1' in `drop_columns`."
        )
