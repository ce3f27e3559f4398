"""Reads CSV and TSV files. Every cell is read as text, so that `007` stays what it is.

Arrow reads a tidy block of lines. It cannot take rows of unequal length, and it accepts any quote,
so other blocks go to Python's slower parser. Both give one row for each row or empty line.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedjax_core._util._optional import require

from ._cells import Batch, arrow, as_mask
from ._header import Layout, find_layout, named_columns
from ._sources import Options, check_unpacked, open_text, warn

_BLOCK_CHARACTERS, _SAMPLE_CHARACTERS = 1 << 23, 1 << 20
_TIDY_QUOTES = r"""
    [^"]*+ (?:
        (?: (?<![^{mark}\n]) " [^"]*+ (?:""[^"]*+)*+ " (?![^{mark}\n])  # Around a whole cell,
          | (?<=[^{mark}\n ]) "                                         # or within one, as in 5".
        ) [^"]*+
    )*+
"""


def csv_batches(path: Path, options: Options) -> Iterator[Batch]:
    with open_text(path, options.encoding) as text:
        head = [*itertools.islice(text, (options.skip_rows or 0) + 3)]
        head += text.readlines(_SAMPLE_CHARACTERS)
        layout = find_layout(head, path, options)
        line, columns = layout.end + 1, None
        for block in _blocks("".join(head[layout.end :]), text, layout):
            table, lines = _parse(block, text, line, layout)
            line, lines = lines[-1], lines[:-1]
            is_blank = _blank_rows(table)
            if options.is_new_rows and is_blank.any():
                is_blank = _skipped_new_rows(is_blank, block, lines, layout)
            if is_blank.any():
                table, lines = table.filter(~is_blank), lines[~is_blank]
            if len(table):
                columns = named_columns(table, lines, layout, columns)
                table = table.select(list(columns)).rename_columns(list(columns.values()))
                yield Batch(table, path, lines.item, layout.decimal)


def _blocks(start: str, text: IO[str], layout: Layout) -> Iterator[str]:
    """Whole lines. Each column of a block has a fixed cost, so a wide table gets longer blocks."""
    sizes = [_BLOCK_CHARACTERS] * min(len(layout.names) // 64 + 1, 16)
    while block := "".join([start, *map(text.read, sizes), text.readline()]):
        yield layout.marked(block)
        start = ""


def _parse(block: str, rest: Iterable[str], line: int, layout: Layout) -> tuple[Any, np.ndarray]:
    """The rows that start in `block`, and the line of each, followed by that of the next row."""
    pa, pc = arrow()
    has_quotes = '"' in block and not layout.options.ignore_quotes
    table = _by_arrow(block, has_quotes, layout)
    may_span_lines = has_quotes and (table is None or len(table) <= block.count("\n", 0, -1))
    if table is None:
        table = _by_python(block, rest, line, layout)
    lines = np.arange(line, line + len(table) + 1)
    if may_span_lines:
        lines[1:] += np.cumsum(_count("\n", table))
        _warn_of_joined_rows(table, lines, layout)
    if has_quotes and layout.mark != layout.delimiter:
        columns = [pc.replace_substring(c, layout.mark, layout.delimiter) for c in table.columns]
        table = pa.table(columns, table.column_names)
    return table, lines


def _by_arrow(block: str, has_quotes: bool, layout: Layout) -> Any:
    """None if Arrow refuses the block, or might misread its quotes."""
    pa, reader = arrow()[0], require("pyarrow.csv", "data")
    tidy = _TIDY_QUOTES.format(mark=re.escape(layout.mark))
    if has_quotes and not re.fullmatch(tidy, block, re.VERBOSE):
        return None
    names = list(map(str, range(len(layout.names))))
    try:
        return reader.read_csv(
            pa.py_buffer(block.encode()),
            reader.ReadOptions(column_names=names, block_size=min(max(len(names), 64), 8192) << 14),
            reader.ParseOptions(
                delimiter=layout.mark,
                quote_char=has_quotes and '"',
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
            ),
            reader.ConvertOptions(column_types=dict.fromkeys(names, "string"), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None


def _by_python(block: str, rest: Iterable[str], first: int, layout: Layout) -> Any:
    """Strict about quotes and lenient about padding. The last row may go on in `rest`."""
    pa, own, width = arrow()[0], io.StringIO(block).readlines(), len(layout.names)
    check_unpacked(layout.path, 8 * width * len(own))  # Short rows are padded.
    lines: Iterable[str] = itertools.chain(own, map(layout.marked, rest))
    trims = not layout.options.text_columns
    if trims and layout.mark != " ":  # Strict parsing would refuse a space after a closing quote.
        padding = re.compile(f'" +(?={re.escape(layout.mark)}|$)')
        lines = (padding.sub('"', line) for line in lines)
    reader = layout.reader(lines, skipinitialspace=trims, strict=True)
    named = max(i for i, name in enumerate(layout.names, 1) if name or i == 1)
    rows, limit = [], csv.field_size_limit(2**31 - 1)
    try:
        while reader.line_num < len(own):
            line = first + reader.line_num
            cells = next(reader)
            if "".join(cells if len(cells) < named else cells[width:]).strip():
                raise ValueError(
                    f"{layout.path}, row {line}, has {len(cells)} cells, but there are {named} "
                    f"columns. Complete or remove the row, quote cells that hold "
                    f"{layout.delimiter!r}, or check `delimiter`, `column_names` and `skip_rows`."
                )
            rows.append(cells + [""] * (width - len(cells)))
    except csv.Error as error:
        raise ValueError(
            f"{layout.path}, row {line}, has a stray or unclosed quote: {error}. Correct it, or "
            "set `ignore_quotes` if quotes are ordinary characters in this file."
        ) from None
    finally:
        csv.field_size_limit(limit)
    return pa.table({str(i): pa.array([row[i] for row in rows], "string") for i in range(width)})


def _count(character: str, table: Any) -> Any:
    """How often it occurs in the cells of each row."""
    return sum(arrow()[1].count_substring(column, character).to_numpy() for column in table.columns)


def _warn_of_joined_rows(table: Any, lines: np.ndarray, layout: Layout) -> None:
    """Two stray quotes can pass for a pair. The cell between them then holds whole rows."""
    spanning = np.flatnonzero(np.diff(lines) > 1)
    marks = _count(layout.mark, table.take(spanning))
    rows, left_over = np.divmod(marks, max(len(layout.names) - 1, 1))
    for row in spanning[(rows > 0) & (rows < np.diff(lines)[spanning]) & (left_over == 0)][:1]:
        warn(
            f"{layout.path}, rows {lines[row]} to {lines[row + 1] - 1}, look like rows of their "
            "own, but quotes join them. If the quotes are stray, set `ignore_quotes`."
        )


def _blank_rows(table: Any) -> np.ndarray:
    pc, is_blank = arrow()[1], np.ones(len(table), bool)
    for column in table.columns:
        is_blank &= as_mask(pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)))
        if not is_blank.any():
            break
    return is_blank


def _skipped_new_rows(
    is_blank: np.ndarray, block: str, lines: np.ndarray, layout: Layout
) -> np.ndarray:
    """The blank rows to skip. To skip one that has cells would shift the later predictions."""
    texts = block.split("\n")
    is_skipped = np.array([not texts[i].strip(" ") for i in lines - lines[0]])
    is_last = len(block) < _BLOCK_CHARACTERS
    is_trailing = np.logical_and.accumulate(is_blank[::-1])[::-1] & is_last
    if len(layout.names) == 1:  # An empty line is then an empty cell.
        is_skipped &= is_trailing
    if not layout.options.keep_missing:
        return is_skipped | is_trailing
    if len(empty := lines[is_blank & ~is_skipped]):
        warn(f"{layout.path}, row {empty[0]}, is empty, and is filled in wholly.")
    return is_skipped
