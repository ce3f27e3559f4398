"""Reads CSV and TSV files. Every cell is read as text, so that `007` stays what it is."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_core._util._optional import require

from ._cells import Batch, arrow, as_mask
from ._header import STAND_IN, Layout, find_layout, named_columns
from ._sources import Options, check_unpacked, open_text, warn

_BLOCK_CHARACTERS, _SAMPLE_CHARACTERS = 1 << 23, 1 << 20

Rows = tuple[Any, np.ndarray, int]  # A table, the line of each row, and the last line read.


def csv_batches(path: Path, options: Options) -> Iterator[Batch]:
    with open_text(path, options.encoding) as text:
        head = [*itertools.islice(text, (options.skip_rows or 0) + 3)]
        head += text.readlines(_SAMPLE_CHARACTERS)
        layout = find_layout(head, path, options)
        block, end, columns = "".join(head[layout.end :]), layout.end, None
        size = _BLOCK_CHARACTERS * min(len(layout.names) // 64 + 1, 8)  # A column needs many rows.
        while block := block + text.read(size) + text.readline():
            table, lines, end = _by_arrow(block, end, layout) or _by_python(
                block, text, end, layout
            )
            block, (table, lines) = "", _without_blank_rows(table, lines, layout)
            if len(table):
                columns = named_columns(table, lines, layout, columns)
                table = table.select(list(columns)).rename_columns(list(columns.values()))
                yield Batch(table, path, lines.item, layout.decimal)


def _by_arrow(block: str, above: int, layout: Layout) -> Rows | None:
    """None if Arrow refuses the block, or might misread it: it takes any quote for a sound one."""
    pa, reader, width = arrow()[0], require("pyarrow.csv", "data"), len(layout.names)
    data, mark, options = layout.marked(block).encode(), layout.mark, layout.options
    codes = np.frombuffer(b"".join([b"\n", data, b"\n"[block.endswith("\n") :]]), np.uint8)
    ends, quotes = (np.flatnonzero(codes == ord(character)) for character in '\n"')
    quotes = quotes[:0] if options.ignore_quotes else quotes
    outside = codes[np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])].tobytes()
    is_unquoted = np.searchsorted(quotes, ends) % 2 == 0
    if len(quotes) % 2 or outside.strip(f'{mark}\n"'.encode()) or (outside and mark == STAND_IN):
        return None
    if has_breaks := not is_unquoted.all():  # Stray quotes may join rows that are whole.
        is_full = np.diff(np.searchsorted(np.flatnonzero(codes == ord(mark)), ends)) == width - 1
        if (is_full[:-1] & is_full[1:] & ~is_unquoted[1:-1]).any():
            return None
    names, lines = list(map(str, range(width))), above + 1 + np.flatnonzero(is_unquoted[:-1])
    parsing = reader.ParseOptions(delimiter=mark, quote_char=len(quotes) > 0 and '"')
    parsing.newlines_in_values, parsing.ignore_empty_lines = has_breaks, options.is_new_rows
    reading = reader.ReadOptions(column_names=names, block_size=min(max(width, 64), 1024) << 14)
    types = reader.ConvertOptions(column_types=dict.fromkeys(names, "string"), check_utf8=False)
    with contextlib.suppress(pa.ArrowInvalid):
        table = reader.read_csv(pa.py_buffer(data), reading, parsing, types)
        return (table, lines, above + len(ends) - 1) if len(table) == len(lines) else None
    return None


def _by_python(block: str, rest: Iterable[str], above: int, layout: Layout) -> Rows:
    """Slower, but strict about quotes and lenient about padding. A cell may go on in `rest`."""
    path, mark, width = layout.path, layout.mark, len(layout.names)
    own, trims = io.StringIO(block).readlines(), not layout.options.text_columns
    check_unpacked(path, 8 * width * len(own))  # Short rows are padded.
    lines = map(layout.marked, itertools.chain(own, rest))
    if trims and mark != " ":  # Strict parsing would refuse a space after a closing quote.
        lines = map(functools.partial(re.compile(f'" +(?={re.escape(mark)}|$)').sub, '"'), lines)
    reader = layout.reader(lines, skipinitialspace=trims, strict=True)
    named = max(i for i, name in enumerate(layout.names, 1) if name or i == 1)
    rows, line = {}, above + 1
    try:
        for cells in reader:
            text, last = "".join(cells), above + reader.line_num
            if any(map(str.strip, cells[width:])) or (len(cells) < named and text.strip()):
                raise ValueError(
                    f"{path}, row {line}, has {len(cells)} cells, but there are {named} columns. "
                    f"Complete or remove the row, quote cells that hold {layout.delimiter!r}, or "
                    "check `delimiter`, `column_names` and `skip_rows`."
                )
            if text.count(mark) == (last - line) * (len(cells) - 1) > 0:
                warn(
                    f"{path}, rows {line} to {last}, look like rows of their own, but quotes join "
                    "them. If those are stray quotes, correct them or set `ignore_quotes`."
                )
            if len(cells) >= named:
                rows[line] = [c.replace(mark, layout.delimiter) for c in cells]
                rows[line] += [""] * (width - len(cells))
            if (line := last + 1) > above + len(own):
                break
    except csv.Error as error:
        raise ValueError(
            f"{path}, row {line}, has a stray or unclosed quote: {error}. Correct it, or set "
            "`ignore_quotes` if quotes are ordinary characters in this file."
        ) from None
    pa = arrow()[0]
    columns = {str(i): pa.array([row[i] for row in rows.values()], "string") for i in range(width)}
    return pa.table(columns), np.array(list(rows), int), line - 1


def _without_blank_rows(table: Any, lines: np.ndarray, layout: Layout) -> tuple[Any, np.ndarray]:
    pc, options, is_blank = arrow()[1], layout.options, np.ones(len(table), bool)
    for column in table.columns:
        is_blank &= as_mask(pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)))
        if not is_blank.any():
            return table, lines
    # Among new rows, skipping one would shift the predictions for those that follow.
    if options.is_new_rows and options.keep_missing:
        warn(f"{layout.path}, row {lines[is_blank.argmax()]}, is empty, and is filled in wholly.")
        return table, lines
    if options.is_new_rows:
        is_blank = np.logical_and.accumulate(is_blank[::-1])[::-1]
    return table.filter(~is_blank), lines[~is_blank]
