"""Arrow columns that have types: numbers, nested lists and encoded images."""

import io
import warnings
from typing import Any

import numpy as np

from fedjax_core._util._optional import require

from ._batch import Batch, arrow
from ._numbers import Values, as_mask, check_finite

_IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")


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
        check_finite(values, batch, name)
    return values, missing


def _images(files: Any, batch: Batch, name: str) -> Values:
    pillow, images = require("PIL.Image", "data"), list[np.ndarray]()
    present = np.flatnonzero(as_mask(files.is_valid()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", pillow.DecompressionBombWarning)
        for row, contents in zip(present.tolist(), files.drop_null().to_pylist(), strict=True):
            try:
                with pillow.open(io.BytesIO(contents), formats=_IMAGE_FORMATS) as image:
                    mode = {"P": "RGB", "1": "L"}.get(image.mode)
                    images.append(np.asarray(image.convert(mode) if mode else image))
            except (OSError, SyntaxError, ValueError, Warning, pillow.DecompressionBombError) as e:
                cause = "unknown format" if isinstance(e, pillow.UnidentifiedImageError) else e
                raise ValueError(f"{batch.where(row, name)}, is no sound image: {cause}") from None
            if images[-1].shape != images[0].shape:
                raise ValueError(
                    f"{batch.where(row, name)}, is an image of shape {images[-1].shape}, but "
                    f"earlier ones have {images[0].shape}. Give all one size and colour mode."
                )
    stacked = np.stack(images) if images else np.zeros(0, np.uint8)
    if not files.null_count:
        return stacked, None
    return _spread(stacked, present, len(files), 0), as_mask(files.is_null())
