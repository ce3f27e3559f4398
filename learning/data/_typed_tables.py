"""Reads tables whose columns have types: pandas, Arrow, Parquet and NumPy's `.npz`."""

import contextlib
import itertools
import math
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedjax_core._util._optional import require

from ._cells import Batch, arrow, counted_from, is_image, is_string
from ._sources import Options, check_not_empty, check_unpacked, match_column

_PARQUET_BATCH_BYTES = 128 << 20
_IMAGE_ROWS = 256  # Encoded images say nothing of their size.

_NPZ_BATCH_BYTES = 32 << 20
# As in Keras's x_train, or MedMNIST's train_images.
_NPZ_SPLIT = re.compile(r"(?:^(train|test|val|valid)_|_(train|test|val|valid)$)")


def is_table(value: Any) -> bool:
    return hasattr(value, "__arrow_c_stream__") and getattr(value, "ndim", 2) == 2


def frame_batch(frame: Any, source: str, options: Options, owner: Any = None) -> Batch:
    pa, pandas = arrow()[0], sys.modules.get("pandas")
    if pandas is not None and isinstance(frame, pandas.DataFrame):
        levels = [name for name in frame.index.names if name not in (None, *frame.columns)]
        frame = frame.reset_index([name for name in levels if name == options.client_column])
        arrays = [_from_series(frame.iloc[:, i], source) for i in range(frame.shape[1])]
        table = pa.table(arrays, names=list(map(str, frame.columns)))
    elif isinstance(frame, Mapping):
        table = _from_columns(frame, source)
    else:
        table = _without_index(pa.table(frame), options)
    # The user may write into the arrays behind a frame, but every column is copied later on.
    return Batch(table, source, counted_from(0), owner=owner)


def _from_columns(columns: Mapping[Any, Any], source: str) -> Any:
    pa, arrays = arrow()[0], {}
    for name, values in columns.items():
        try:
            is_array = hasattr(values, "__array__") and not np.ma.is_masked(values)
            values = _from_numpy(np.asarray(values)) if is_array else values
            arrays[str(name)] = pa.array(values, from_pandas=True)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise ValueError(f"Column {name!r} of {source} cannot be read: {error}") from None
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns of {source} must have equal lengths, but have {lengths}.")
    return pa.table(arrays)


def _from_series(series: Any, source: str) -> Any:
    pa = arrow()[0]
    if series.dtype == "category" and series.cat.categories.inferred_type == "interval":
        series = series.cat.rename_categories(str)  # The bins of `pandas.cut`.
    try:
        if len(series) and isinstance(series.iloc[0], np.ndarray) and series.iloc[0].ndim > 1:
            return _from_numpy(np.stack(series))
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        if not all(map(np.isscalar, series.dropna())):
            raise ValueError(
                f"Column {series.name!r} of {source} cannot be read: {error}"
            ) from None
        # Numbers mixed with text: as text, the odd cell gets named.
        return pa.array(series.astype("string"), from_pandas=True)


def _from_numpy(array: np.ndarray) -> Any:
    pa = arrow()[0]
    values = pa.array(np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1))
    for size in reversed(array.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def _without_index(table: Any, options: Options) -> Any:
    """pandas saves an unnamed index as a column, which would become a feature."""
    names = [name for name in table.column_names if name.startswith("__index_level_")]
    table = table.drop_columns([name for name in names if name != options.client_column])
    return table.rename_columns([n.strip() for n in table.column_names]).replace_schema_metadata(
        table.schema.metadata
    )


def parquet_batches(path: Path, options: Options) -> Iterator[Batch]:
    pa, parquet, done, unpacked = arrow()[0], require("pyarrow.parquet", "data"), 0, 0
    check_not_empty(path)
    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
            # Runs of one value take almost no room, so the values are counted too.
            size = sum(max(c.total_uncompressed_size, 4 * c.num_values) for c in chunks)
            check_unpacked(path, size)
            rows = max(_PARQUET_BATCH_BYTES * file.metadata.num_rows // max(size, 1), 1)
            rows = min(rows, max(_PARQUET_BATCH_BYTES // max(_widest_row(path, file), 1), 1))
            if any(map(is_image, file.schema_arrow.types)):
                rows = min(rows, _IMAGE_ROWS)
            for part in file.iter_batches(min(rows, max(file.metadata.num_rows, 1))):
                check_unpacked(path, unpacked := unpacked + sum(map(_plain_bytes, part)))
                table = _without_index(pa.table(part), options)
                yield Batch(table, path, counted_from(done))
                done += len(part)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The system's own, such as a refused permission.
            raise
        raise ValueError(f"{path} is truncated, damaged or not Parquet: {error}") from None


def _widest_row(path: Path, file: Any) -> int:
    """The bytes of a row with each column's longest text. Parquet stores a repeated text once."""
    pa, pc = arrow()
    kinds = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    names = [field.name for field in file.schema_arrow if field.type in kinds]
    widest = 0
    with require("pyarrow.parquet", "data").ParquetFile(
        path, metadata=file.metadata, read_dictionary=names, pre_buffer=False, buffer_size=1 << 20
    ) as coded:
        for group in range(file.num_row_groups) if names else ():
            # The first row of a group comes with the group's whole dictionary.
            for row in itertools.islice(coded.iter_batches(1, [group], names), 1):
                texts = [column.dictionary for column in row if pa.types.is_dictionary(column.type)]
                widest = max(widest, sum(pc.max(pc.binary_length(t)).as_py() or 0 for t in texts))
    return widest + sum(column.length for column in file.schema)


def _plain_bytes(column: Any) -> int:
    """A column's size once its categories are spelled out in every row."""
    pa, pc = arrow()
    if pa.types.is_dictionary(column.type) and is_string(column.type.value_type):
        return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
    return column.nbytes


def npz_splits(path: Path) -> list[str]:
    """The splits that the arrays' names give, if all of them give one."""
    with _open_npz(path) as archive:
        splits = [_split_and_column(name)[0] for name in archive.namelist()]
    return sorted(map(str, set(splits))) if all(splits) else []


def npz_batches(path: Path, options: Options, split: str | None = None) -> Iterator[Batch]:
    """Each array is a column. Arrays of objects are pickles, and are refused."""
    pa = arrow()[0]
    with _open_npz(path) as archive, contextlib.ExitStack() as files:
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        arrays, dropped = {}, []
        for member in archive.infolist():
            its_split, name = _split_and_column(member.filename)
            name = name if split else member.filename.removesuffix(".npy")
            if split and its_split != split:
                continue
            if match_column(name, options.drop_columns):
                dropped.append(name)
            else:
                file = files.enter_context(archive.open(member))
                arrays[name] = _NpzArray(file, member.file_size, f"Array {name!r} of {path}")
        lengths = {name: array.shape[0] for name, array in arrays.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"The arrays of {path} must have one row an example, but have lengths {lengths}. "
                "Leave out the others with `drop_columns`."
            )
        rows = max(lengths.values(), default=0)
        step = max(_NPZ_BATCH_BYTES // max(sum(array.row_bytes for array in arrays.values()), 1), 1)
        for start in range(0, rows, step):
            count = min(step, rows - start)
            columns = {name: _from_numpy(array.read(count)) for name, array in arrays.items()}
            columns |= dict.fromkeys(dropped, pa.nulls(count))
            yield Batch(pa.table(columns), path, counted_from(start))


def _split_and_column(member: str) -> tuple[str | None, str]:
    name = member.removesuffix(".npy")
    match = _NPZ_SPLIT.search(name)
    return (match[1] or match[2], _NPZ_SPLIT.sub("", name, 1)) if match else (None, name)


@contextlib.contextmanager
def _open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    check_not_empty(path)
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated, damaged or not an .npz file: {error}.") from None


class _NpzArray:
    """A `.npy` member, read some rows at a time."""

    def __init__(self, file: IO[bytes], size: int, subject: str) -> None:
        npy = np.lib.format
        try:
            is_first = npy.read_magic(file) == (1, 0)
            header = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
        except ValueError:
            raise ValueError(f"{subject} is not a NumPy array.") from None
        self.shape, is_fortran, self._dtype = header
        if self._dtype.kind not in "biufSU" or not self.shape or 0 in self.shape[1:]:
            kind = "pickled objects, which are never read" if self._dtype.hasobject else self._dtype
            raise ValueError(
                f"{subject} has shape {self.shape} and holds {kind}. A column needs rows of "
                "numbers or text. Save it so, or leave it out with `drop_columns`."
            )
        self.row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        if (declared := self.shape[0] * self.row_bytes) != size - file.tell():
            raise ValueError(
                f"{subject} declares {declared:,} bytes but holds {size - file.tell():,}."
            )
        self._file, self._subject = file, subject
        self._whole = (
            self._values(self.shape[0]).reshape(self.shape, order="F") if is_fortran else None
        )

    def _values(self, rows: int) -> np.ndarray:
        data = self._file.read(rows * self.row_bytes)
        if len(data) < rows * self.row_bytes:
            raise ValueError(f"{self._subject} is truncated.")
        return np.frombuffer(data, self._dtype)

    def read(self, rows: int) -> np.ndarray:
        if self._whole is None:
            return self._values(rows).reshape(rows, *self.shape[1:])
        part, self._whole = self._whole[:rows], self._whole[rows:]
        return part
