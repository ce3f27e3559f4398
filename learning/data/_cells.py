"""Turns a table's cells into numbers, arrays and images. A bad cell is never silently NaN."""

import dataclasses
import functools
import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from fedjax_core._util._optional import require

from ._sources import check_unpacked
from ._storage import row_bytes

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", r"\N")
# Also what people take for numbers: 1,234.5, 12%, $5, <0.1 and (3).
NUMBER_LIKE = (
    "^[-+\u2212<>~($€£ ]*[.,]?[0-9][0-9.,'\u2019 \u00a0\u202f]*([eE][-+]?[0-9]+)?[%$€£) \u00a0-]*$"
)
_PROBE_ROWS = 100

Values = tuple[np.ndarray, np.ndarray | None]  # And which rows are missing, if any is.

_IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")


@functools.cache
def arrow() -> tuple[Any, Any]:
    return require("pyarrow", "data"), require("pyarrow.compute", "data")


@dataclasses.dataclass(frozen=True)
class Batch:
    """Some rows of a table, with what is needed to say where a cell is."""

    table: Any
    source: object
    row_number: Callable[[int], int]  # From a position here to the row that the user sees.
    decimal: str | None = None  # None for a format that has types.
    owner: str | None = None  # For a file that is one client.

    def where(self, row: int, column: str) -> str:
        return f"{self.source}, row {self.row_number(int(row))}, column {column!r}"


def is_string(kind: Any) -> bool:
    types = arrow()[0].types
    return types.is_string(kind) or types.is_large_string(kind)


def plain(column: Any) -> Any:
    """Categories as their values, and times and string views as strings."""
    pa = arrow()[0]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    is_time = pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type)
    if is_time or pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    return column


def counted_from(first: int) -> Callable[[int], int]:
    return lambda row: first + row + 1


def seem_numbers(cells: Any, counts: np.ndarray | None = None) -> bool:
    """Whether a tenth of the filled cells look like numbers. Then the others are mistakes."""
    pa, pc = arrow()
    if _cast_if_clean(cells, None) is not None:
        return True
    cells = pc.utf8_trim_whitespace(cells.fill_null(""))
    filled = ~as_mask(pc.is_in(cells, pa.array(MISSING, cells.type)))
    numbers = as_mask(pc.match_substring_regex(cells, NUMBER_LIKE))
    weights = np.ones(len(filled)) if counts is None else counts
    return bool(10 * weights[numbers].sum() >= weights[filled].sum())


def as_mask(values: Any) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)


def parse_numbers(cells: Any, batch: Batch, name: str, floats: str) -> Values:
    """Integers if the cells are written as such, or else floats. A missing one becomes 0."""
    pa, pc = arrow()
    values, missing = _cast_if_clean(cells, batch.decimal), None
    if values is None:
        cells, missing = _without_missing(cells)
        values = _cast_if_clean(cells, batch.decimal)
    if values is None:
        written, padded = _without_missing(pc.utf8_trim_whitespace(cells))
        missing = padded if missing is None else missing if padded is None else missing | padded
        cells = _tidied(written, batch.decimal)
        if cells.null_count:
            row = pc.index(cells.is_null(), True).as_py()
            raise not_a_number(batch, row, name, written[row].as_py())
        values = pc.cast(cells, pa.float64()).to_numpy()
    is_whole = all(np.all(part == np.rint(part)) for part in (values[:_PROBE_ROWS], values))
    if is_whole and not pc.any(pc.match_substring_regex(cells[:_PROBE_ROWS], "[.,eE]")).as_py():
        if np.abs(values).max() < 2**53:
            return values.astype(np.int64), missing
        if (exact := _cast(cells, "int64")) is not None:
            return exact, missing
    with np.errstate(over="ignore"):
        values = values.astype(floats)
    _check_finite(values, batch, name)
    return values, missing


def numbers_in(cells: Any, decimal: str | None) -> np.ndarray | None:
    """Floats with NaN for each cell that is no number, or None if the column can hold none."""
    pa, pc = arrow()
    if is_string(cells.type):
        if (values := _cast_if_clean(cells, decimal)) is not None:
            return values
        cells = _tidied(pc.utf8_trim_whitespace(cells), decimal)
    elif pa.types.is_floating(cells.type):
        return cells.to_numpy()
    elif not (pa.types.is_integer(cells.type) or pa.types.is_decimal(cells.type)):
        return None
    return cells.cast(pa.float64(), safe=False).to_numpy()


def _cast_if_clean(cells: Any, decimal: str | None) -> np.ndarray | None:
    pc = arrow()[1]
    if decimal == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    # A cast that fails is slow for each bad cell, so a few are tried first.
    values = None if cells.null_count or _cast(cells[:_PROBE_ROWS]) is None else _cast(cells)
    return values if values is not None and np.isfinite(values).all() else None


def _cast(cells: Any, dtype: str = "float64") -> np.ndarray | None:
    pa, pc = arrow()
    try:
        return pc.cast(cells, dtype).to_numpy()
    except pa.ArrowInvalid:
        return None


def _without_missing(cells: Any) -> tuple[Any, np.ndarray | None]:
    pa, pc = arrow()
    is_missing = pc.is_in(cells, pa.array([*MISSING, None], cells.type))
    if not pc.any(is_missing).as_py():
        return cells, None
    return pc.if_else(is_missing, "0", cells), as_mask(is_missing)


def _tidied(cells: Any, decimal: str | None) -> Any:
    """Cells that Arrow can cast, with a null for each that is no plain number."""
    pc, mark = arrow()[1], decimal or "."
    cells = pc.replace_substring(cells, "\u2212", "-")
    pattern = rf"^[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?$"
    cells = pc.if_else(pc.match_substring_regex(cells, pattern), cells, None)
    return pc.utf8_ltrim(pc.replace_substring(cells, ",", ".") if mark == "," else cells, "+")


def not_a_number(batch: Batch, row: int, name: str, cell: str) -> ValueError:
    other = "." if batch.decimal == "," else ","
    hint = ""
    if batch.decimal and other in cell and cell.replace(other, "").lstrip("-+").isdecimal():
        hint = f"If {other!r} is the decimal mark, say so with `decimal`. "
    return ValueError(
        f"{batch.where(row, name)}, holds {cell[:60]!r}, which is not a plain number. {hint}"
        "Correct the cell, or list the column in `drop_columns`, or in `class_columns` if it holds "
        "categories. If the cell stands for a missing value, list it in `missing_values`."
    )


def _check_finite(values: np.ndarray, batch: Batch, name: str) -> None:
    if np.isinf(values).any():
        row = int(np.isinf(values).reshape(len(values), -1).any(axis=1).argmax())
        raise ValueError(f"{batch.where(row, name)}, is infinite, or too large for {values.dtype}.")


def is_image(kind: Any) -> bool:
    """Hugging Face's `struct<bytes, path>`."""
    return arrow()[0].types.is_struct(kind) and kind.get_field_index("bytes") >= 0


def _typed_values(column: Any, batch: Batch, name: str) -> Values:
    pa, pc = arrow()
    column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if is_image(column.type):
        return _images(pc.struct_field(column, "bytes"), batch, name)
    declared = None
    if isinstance(column.type, pa.FixedShapeTensorType):
        if column.type.permutation not in (None, list(range(len(column.type.shape)))):
            raise ValueError(
                f"Column {name!r} of {batch.source} has permuted axes. Store it plain."
            )
        declared, column = column.type.shape, column.storage
    if pa.types.is_floating(column.type):
        is_filled = column.null_count and not pa.types.is_float16(column.type)
        # A null becomes NaN either way, but sooner by filling.
        values = (column.fill_null(np.nan) if is_filled else column).to_numpy(zero_copy_only=False)
        return values, None if (is_finite := np.isfinite(values)).all() else ~is_finite
    present = np.flatnonzero(as_mask(column.is_valid())) if column.null_count else None
    items = column if present is None else column.drop_null()
    shape = [len(items)]
    while hasattr(items, "value_lengths") and not pa.types.is_map(items.type):
        lengths = pc.list_value_length(items).fill_null(-1).to_numpy()
        if len(uneven := np.flatnonzero(lengths != lengths[:1])):
            row = int(uneven[0]) // (len(items) // shape[0])
            raise ValueError(
                f"{batch.where(row if present is None else present[row], name)}, has a list of "
                f"{lengths[uneven[0]]} items and not {lengths[0]}. Pad the lists, or see "
                "`drop_columns`."
            )
        shape.append(int(lengths.max(initial=0)))
        items = items.flatten()
    values, missing = _flat_numbers(items, batch, name)
    values = values.reshape([shape[0], *(declared or shape[1:])])
    if missing is not None:
        missing = np.asarray(missing.reshape(shape[0], -1).any(axis=1))
    if present is not None:
        check_unpacked(batch.source, len(column) * row_bytes(values))
        values = _spread(values, present, len(column), 0)
        missing = _spread(
            np.zeros(shape[0], bool) if missing is None else missing, present, len(column), True
        )
    return values, missing


def _flat_numbers(items: Any, batch: Batch, name: str) -> Values:
    pa = arrow()[0]
    if pa.types.is_decimal(items.type) or pa.types.is_null(items.type):
        items = items.cast(pa.float64())
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if not any(is_kind(items.type) for is_kind in kinds):
        raise ValueError(
            f"Column {name!r} of {batch.source} holds {items.type}, which cannot be read as "
            "numbers. Leave it out with `drop_columns`."
        )
    if items.null_count:
        valid = as_mask(items.is_valid())
        values, missing = _flat_numbers(items.drop_null(), batch, name)
        present = np.flatnonzero(valid)
        if missing is not None:
            valid[present[missing]] = False
        return _spread(values, present, len(items), 0), ~valid
    values = items.to_numpy(zero_copy_only=False)
    is_clean = values.dtype.kind != "f" or np.isfinite(values).all()
    return values, None if is_clean else ~np.isfinite(values)


def _spread(values: np.ndarray, present: np.ndarray, rows: int, filler: Any) -> np.ndarray:
    spread = np.full((rows, *values.shape[1:]), filler, values.dtype)
    spread[present] = values
    return spread


def checked_values(column: Any, batch: Batch, name: str, floats: str) -> Values:
    """NaN counts as missing, and infinity as a mistake. Doubles become `floats`."""
    if arrow()[0].types.is_float64(column.type):
        column = column.cast(floats)
    values, missing = _typed_values(column, batch, name)
    if missing is not None:
        _check_finite(values, batch, name)
    return values, missing


def _images(files: Any, batch: Batch, name: str) -> Values:
    pillow, images = require("PIL.Image", "data"), list[np.ndarray]()
    present = np.flatnonzero(as_mask(files.is_valid()))
    turn_upright = require("PIL.ImageOps", "data").exif_transpose
    with warnings.catch_warnings():
        warnings.simplefilter("error", pillow.DecompressionBombWarning)
        for row, contents in zip(present.tolist(), files.drop_null().to_pylist(), strict=True):
            try:
                with pillow.open(io.BytesIO(contents), formats=_IMAGE_FORMATS) as image:
                    turn_upright(image, in_place=True)  # As Hugging Face's own decoder does.
                    mode = {"P": "RGB", "1": "L"}.get(image.mode)
                    images.append(np.asarray(image.convert(mode) if mode else image))
            except (OSError, SyntaxError, ValueError, Warning, pillow.DecompressionBombError) as e:
                cause = "unknown format" if isinstance(e, pillow.UnidentifiedImageError) else e
                raise ValueError(f"{batch.where(row, name)}, is no sound image: {cause}") from None
            check_unpacked(batch.source, len(files) * images[0].nbytes)
            if images[-1].shape != images[0].shape:
                raise ValueError(
                    f"{batch.where(row, name)}, is an image of shape {images[-1].shape}, but "
                    f"earlier ones have {images[0].shape}. Give all one size and colour mode."
                )
    stacked = np.stack(images) if images else np.zeros(0, np.uint8)
    if not files.null_count:
        return stacked, None
    return _spread(stacked, present, len(files), 0), as_mask(files.is_null())
