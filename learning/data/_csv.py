"""Reads CSV and TSV files. Every cell is read as text, so that `007` stays what it is."""

import codecs
import collections
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedjax_core._util._optional import require

from ._cells import MISSING, NUMBER_LIKE, Batch, arrow
from ._sources import Options, check_unpacked, folded, open_unpacked

_DELIMITERS = "\t;|,"  # A tie goes to the one less likely to occur inside a cell.
_WITH_MARK = re.compile(r"[-+\u2212]?\d*([.,])\d+(?:[eE][-+]?\d+)?")
_LIKE_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")

Record = tuple[int, list[str]]  # Its last line, and its cells.

_READ_CHARACTERS, _READS = 1 << 17, 240  # A block is about 30 MB.
_SAMPLE_CHARACTERS, _SAMPLE_LINES = 1 << 20, 200


@dataclasses.dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # An unnamed column has "".
    lines_before_data: int
    decimal: str
    keeps_spaces: bool  # Free text needs them. Otherwise they may pad a quoted cell.


def _find_layout(lines: list[str], path: Path, options: Options) -> Layout:
    """Reads it from the first lines."""
    if any("\0" in line for line in lines):
        raise ValueError(f"{path} is not UTF-8 text. If it is UTF-16, set `encoding` to utf-16.")
    if "".join(lines[:5]).lstrip().lower().startswith(("<!doctype", "<html", "<?xml")):
        raise ValueError(f"{path} is not a table, but a web page or XML. Download it again.")
    skipped = options.skip_rows or 0
    delimiter = options.delimiter or _likeliest_delimiter(lines, skipped, path)
    if not (records := _records(lines, skipped, delimiter, path)):
        raise ValueError(f"{path} is empty{' after `skip_rows`' if skipped else ''}.")
    if options.column_names:
        names, end = [name.strip() for name in options.column_names], skipped
        if list(map(folded, records[0][1])) == list(map(folded, names)):
            end = records[0][0]
    else:
        end, names = (
            records[0] if options.skip_rows is not None else _header(records, path, options)
        )
    counts = collections.Counter(filter(None, names))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"{path}, row {end}: two columns are named {repeated[0]!r}. Rename one.")
    rows = [record for record in records if record[0] > end]
    decimal = options.decimal or _decimal_mark(rows, names, delimiter, path, options)
    return Layout(delimiter, names, end, decimal, bool(options.text_columns))


def _likeliest_delimiter(lines: list[str], skipped: int, path: Path) -> str:
    scores = dict.fromkeys(_DELIMITERS, 0)
    for delimiter in _DELIMITERS:
        # With the wrong one, a wide row is a single cell, and too long for the parser.
        with contextlib.suppress(ValueError):
            scores[delimiter] = _regularity(_records(lines, skipped, delimiter, path))
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def _records(lines: list[str], skipped: int, delimiter: str, path: Path) -> list[Record]:
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
    try:
        records = [(skipped + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"{path}, row {skipped + reader.line_num}, is not CSV: {error}.") from None
    return [record for record in records if any(record[1])]


def _regularity(records: list[Record]) -> int:
    """How many rows have the most common number of cells, if that is more than one."""
    widths = collections.Counter(len(cells) for _, cells in records if len(cells) > 1)
    return max(widths.values(), default=0)


def _header(records: list[Record], path: Path, options: Options) -> Record:
    """The first row that is about as full as the data. A title is emptier."""
    filled = [sum(map(bool, cells)) for _, cells in records]
    counts = collections.Counter(filled)
    usual = max(counts, key=lambda count: (counts[count], count))
    named = {folded(name) for name in (options.client_column, options.label_column) if name}
    full = [r for r, n in zip(records, filled, strict=True) if n >= max(usual - 1, min(usual, 2))]
    for record in full[:10]:
        if named and named <= set(map(folded, record[1])):
            return record
    # A title with a delimiter in it has other cells than the two rows that follow.
    widths = [len(cells) for _, cells in full[:3]]
    is_title = len(widths) == 3 and widths[0] != widths[1] == widths[2] and not _numbers(full[1])
    line, cells = full[1] if is_title and _numbers(full[2]) else full[0]
    numbers = _numbers((line, cells))
    is_numbered = len(numbers) > 2 and numbers == [
        str(i) for i in range(len(numbers))
    ]  # By pandas.
    if numbers and not is_numbered:
        raise ValueError(
            f"{path}, row {line}, holds {numbers[0]!r}, so it seems to be data and no header. Name "
            f"the {len(cells)} columns with `column_names`, or set `skip_rows` to the number of "
            "rows above the header."
        )
    return line, cells


def _numbers(record: Record) -> list[str]:
    return [cell for cell in record[1] if re.match(NUMBER_LIKE, cell) and cell not in MISSING]


def _decimal_mark(
    rows: list[Record], names: list[str], delimiter: str, path: Path, options: Options
) -> str:
    text = [options.client_column or "", *options.drop_columns, *options.class_columns]
    ignored = set(map(folded, [*text, *options.text_columns]))
    places = [i for i, name in enumerate(names) if folded(name) not in ignored]
    votes: collections.Counter[str] = collections.Counter()
    unclear = None
    for line, cells in rows:
        for i in places:
            if i < len(cells) and (match := _WITH_MARK.fullmatch(cells[i])):
                if not _LIKE_THOUSANDS.fullmatch(cells[i]):
                    votes[match[1]] += 1
                elif unclear is None:
                    unclear = f"{path}, row {line}, column {names[i]!r}, holds {cells[i]!r}"
    # Semicolons are written where a point may well separate thousands.
    if unclear and not votes and delimiter == ";":
        raise ValueError(f"{unclear}, which may be thousands or decimals. Set `decimal` to . or ,")
    if not votes and delimiter == ";":
        return ","  # So a 1.234 further down is refused as well.
    return "," if votes[","] > votes["."] else "."


def csv_batches(path: Path, options: Options) -> Iterator[Batch]:
    with _open_text(path, options) as text:
        lines = _first_lines(text, options.skip_rows or 0)
        layout = _find_layout(lines, path, options)
        done, kept = 0, None
        for block, quotes in _blocks(text, "".join(lines[layout.lines_before_data :])):
            row_number = functools.partial(_row_number, path, options, layout, done)
            table = _parse(block, quotes, layout) or _parse_untidy(block, layout, path, options)
            done += len(table)
            table, positions = _without_blank_rows(table)
            if len(table):
                kept = kept or _kept_columns(table, layout.names)
                table = table.select(list(kept)).rename_columns(list(kept.values()))
                locate = functools.partial(row_number, positions)
                yield Batch(table, path, locate, layout.decimal)


@contextlib.contextmanager
def _open_text(path: Path, options: Options) -> Iterator[IO[str]]:
    try:
        encoding = codecs.lookup(options.encoding or "utf-8").name
    except LookupError:
        raise ValueError(f"`encoding` {options.encoding!r} is not known.") from None
    try:
        with (
            open_unpacked(path) as file,
            io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding) as text,
        ):
            yield text
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.upper()} text ({getattr(error, 'reason', error)}). If it is "
            "a table, set `encoding`, for example to cp1252 or utf-16."
        ) from None


def _first_lines(text: IO[str], skipped: int) -> list[str]:
    lines, size = list(itertools.islice(text, skipped)), 0
    for line in itertools.islice(text, _SAMPLE_LINES):
        lines.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    return lines


def _blocks(text: IO[str], start: str) -> Iterator[tuple[bytes, int]]:
    """UTF-8 blocks that end outside quotes, each with its number of quotes."""
    parts = [start.encode()]
    while True:
        # Small reads stay in the processor's cache while they are decoded and encoded.
        reads = itertools.islice(iter(functools.partial(text.read, _READ_CHARACTERS), ""), _READS)
        parts += [*map(str.encode, reads), text.readline().encode()]
        quotes = sum(
            int(np.count_nonzero(np.frombuffer(part, np.uint8) == ord('"'))) for part in parts
        )
        while quotes % 2 and (line := text.readline()):
            parts.append(line.encode())
            quotes += line.count('"')
        if not any(parts):
            return
        block, parts = b"".join(parts), []
        yield block, quotes


def _parse(block: bytes, quotes: int, layout: Layout) -> Any:
    """Arrow's reading, or None if the block has something that Arrow refuses or overlooks."""
    pa, reader = arrow()[0], require("pyarrow.csv", "data")
    may_be_padded = quotes and not layout.keeps_spaces and b" " in block
    if quotes % 2 or (may_be_padded and f'{layout.delimiter} "'.encode() in block):
        return None
    names = list(map(str, range(len(layout.names))))
    try:
        return reader.read_csv(
            pa.BufferReader(block),
            reader.ReadOptions(column_names=names),
            reader.ParseOptions(delimiter=layout.delimiter, newlines_in_values=quotes > 0),
            reader.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None


def _parse_untidy(block: bytes, layout: Layout, path: Path, options: Options) -> Any:
    pa = arrow()[0]
    check_unpacked(path, 8 * len(layout.names) * block.count(b"\n"))  # Short rows are padded.
    try:
        rows = [cells for _, cells in _rows(io.StringIO(block.decode()), layout, path, 0)]
    except ValueError:  # Read from the top, the same fault gets its row number.
        _row_number(path, options, layout, 0, None, 2**62)
        raise
    columns = zip(*rows, strict=True) if rows else [()] * len(layout.names)
    return pa.table({str(i): pa.array(cells, pa.string()) for i, cells in enumerate(columns)})


def _rows(text: IO[str], layout: Layout, path: Path, above: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that Arrow would give, made as wide as the header, with their line numbers."""
    width = len(layout.names)
    named = max(i for i, name in enumerate(layout.names, 1) if name or i == 1)
    # Strict parsing, which notices an open quote, would also refuse a space after a closing one.
    padding = re.compile(f'" +(?={re.escape(layout.delimiter)}|$)')
    trims = not layout.keeps_spaces
    lines = (padding.sub('"', line) for line in text) if trims and layout.delimiter != " " else text
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=trims, strict=True)
    start = above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells[width:])) or (
                len(cells) < named and "".join(cells).strip()
            ):
                raise ValueError(
                    f"{path}, row {start}, has {len(cells)} cells, but there are {named} columns. "
                    f"Complete or remove the row, quote cells that hold {layout.delimiter!r}, or "
                    "check `delimiter` and `skip_rows`."
                )
            if len(cells) == width or "".join(cells).strip():
                yield start, (cells + [""] * width)[:width]
            start = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, row {start}, has a stray or unclosed quote: {error}.") from None


def _row_number(
    path: Path, options: Options, layout: Layout, done: int, positions: Any, row: int
) -> int:
    """Reads the file again, which only an error needs."""
    wanted = done + (row if positions is None else positions[row].as_py())
    with _open_text(path, options) as text:
        above = len(list(itertools.islice(text, layout.lines_before_data)))
        rows = itertools.islice(_rows(text, layout, path, above), wanted, None)
        return next(rows, (above + wanted + 1, []))[0]


def _without_blank_rows(table: Any) -> tuple[Any, Any]:
    """Also gives the positions of the remaining rows, if any row went."""
    pc, is_blank = arrow()[1], True
    for column in table.columns:
        is_blank = pc.and_(is_blank, pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)))
        if not pc.any(is_blank).as_py():
            return table, None
    positions = pc.indices_nonzero(pc.invert(is_blank))
    return table.take(positions), positions


def _kept_columns(table: Any, names: list[str]) -> dict[int, str]:
    """Leaves out unnamed columns that are empty, or are the row numbers of pandas or R."""
    pc, kept = arrow()[1], {}
    for i, name in enumerate(names):
        filler = r"^\s*\d*\s*$" if i == 0 else r"^\s*$"
        if name or not pc.all(pc.match_substring_regex(table[i], filler)).as_py():
            kept[i] = name or f"column_{i + 1}"
    return kept
