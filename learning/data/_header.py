"""Reads the layout of a text table from its first lines: delimiter, header and decimal mark."""

import collections
import contextlib
import csv
import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ._cells import NUMBER_LIKE, arrow, as_mask
from ._sources import Options, folded, matching, warn

_SAMPLE_LINES = 200
STAND_IN = "\x1f"  # For a longer delimiter, as the parsers split at one byte.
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
        return self.delimiter if len(self.delimiter.encode()) == 1 else STAND_IN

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
    samples = (_sample(lines, Layout(path, options, delimiter)) for delimiter in delimiters)
    _, layout, records = max(samples, key=lambda sample: sample[0])
    if not records:
        raise ValueError(f"{path} is empty{' after `skip_rows`' if options.skip_rows else ''}.")
    end, names = _header(records, path, options)
    rows = {line: cells for line, cells in records.items() if line > end}
    # R writes no name over its row names, which are distinct, and quoted or counted from 1.
    is_short = {len(cells) for cells in rows.values()} == {len(names) + 1}
    if is_short and any(cells[-1] for cells in rows.values()) and not options.column_names:
        firsts, is_quoted = [c[0] for c in rows.values()], lines[min(rows) - 1].startswith('"')
        is_counted = firsts == [str(i + 1) for i in range(len(rows))]
        if len(set(firsts)) == len(rows) and (is_quoted or is_counted):
            names, layout.has_row_names = ["", *names], True
            if not (is_quoted and is_counted):
                warn(f"The header of {path} is a name short, so the first cells are row names.")
    if repeated := [name for name, n in collections.Counter(names).items() if name and n > 1]:
        raise ValueError(f"{path}, row {end}: two columns are named {repeated[0]!r}. Rename one.")
    layout.names, layout.end = names, end
    return dataclasses.replace(layout, decimal=options.decimal or _decimal_mark(rows, layout))


def _sample(lines: list[str], layout: Layout) -> tuple[float, Layout, Records]:
    """Starts with a score: the number of rows that have the most common width, if that is not 1."""
    above, records = layout.options.skip_rows or 0, {}
    reader = layout.reader(map(layout.marked, lines[above:][:_SAMPLE_LINES]), skipinitialspace=True)
    with contextlib.suppress(csv.Error):  # With the wrong delimiter, a wide row is too long a cell.
        for cells in filter(lambda cells: any(map(str.strip, cells)), reader):
            cells = [cell.replace(layout.mark, layout.delimiter).strip() for cell in cells]
            records[above + reader.line_num] = cells
    widths = collections.Counter(len(cells) for cells in records.values() if len(cells) > 1)
    score = max(widths.values(), default=0.5 * (layout.delimiter == ","))
    return score + widths[len(layout.options.column_names)], layout, records


def _header(records: Records, path: Path, options: Options) -> tuple[int, list[str]]:
    """The row with the columns that the keywords name, or else the first that is no title."""
    line, cells = next(iter(records.items()))
    if names := [name.strip() for name in options.column_names]:
        if is_title := len(cells) == 1 and len(records[max(records)]) == len(names) > 2:
            warn(f"{path}, row {line}, has a single cell, and is skipped as a title.")
        is_header = list(map(folded, cells)) == list(map(folded, names))
        return line if is_header or is_title else options.skip_rows or 0, names
    if options.skip_rows is not None:
        return line, cells
    filled = {line: sum(map(bool, cells)) for line, cells in records.items()}
    usual = max((count, n) for n, count in collections.Counter(filled.values()).items())[1]
    full = [line for line, n in filled.items() if n >= max(usual - 1, min(usual, 2))][:10]
    wanted = set(map(folded, options.named_columns()))
    for candidate in (*full, *range(line, full[0])) if wanted else ():
        if wanted <= set(map(folded, records.get(candidate, ()))):
            return candidate, records[candidate]
    numbers = [[cell for cell in records[row] if re.match(NUMBER_LIKE, cell)] for row in full]
    # A title with a delimiter in it has other cells than the two rows that follow.
    a, b, c = [len(records[row]) for row in full[:3]] if len(full) > 2 else [0, 0, 0]
    first = int(a != b == c and not numbers[1] and bool(numbers[2]))
    is_by_pandas = numbers[first] == list(map(str, range(max(len(numbers[first]), 3))))
    if numbers[first] and not is_by_pandas:
        if full[0] == line + 1 and not cells[0]:  # No title starts so, but an index's header does.
            return line, cells
        raise NoHeader(
            f"{path}, row {full[first]}, holds {numbers[first][0]!r}, so it seems to be data and "
            f"no header. Name the {len(records[full[first]])} columns with `column_names`, or set "
            "`skip_rows` to the number of rows above the header."
        )
    if full[first] > line and not any(numbers):
        warn(f"Row {full[first]} of {path} is taken as the header. If it is not, set `skip_rows`.")
    return full[first], records[full[first]]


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
    pc, options, kept = arrow()[1], layout.options, {}
    mentioned = set(map(folded, (*options.named_columns(), *options.drop_columns)))
    for i, given in enumerate(layout.names):
        name = given or f"column_{i + 1}"
        if given or name in mentioned or i in (before or ()):
            kept[i] = name
        elif not (options.keep_columns or (i == 0 and layout.has_row_names)):
            cells = pc.utf8_trim_whitespace(table[i])
            is_value = ~as_mask(pc.match_substring_regex(cells, "^$" if i else r"^\d{0,18}$"))
            if is_value.any() and before is not None:
                raise ValueError(
                    f"{layout.path}, row {lines[is_value.argmax()]}, has a value in column "
                    f"{i + 1}, which has no name. Name it, or list {name!r} in `drop_columns`."
                )
            if is_value.any():
                kept[i] = name
                continue
            index = cells.filter(pc.not_equal(cells, "")).cast("int64").to_numpy()
            if np.any(np.diff(index) != 1) or (before is None and np.any(index[:1] > 1)):
                warn(
                    f"The first column of {layout.path} has no name, and is left out as an index, "
                    f"but does not count the rows. Name it, or list {name!r} in `drop_columns`."
                )
    return kept
