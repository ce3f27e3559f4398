"""Checks the columns that users and readers give, and joins their batches in dtypes for JAX."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._storage import (
    Column,
    SharedFile,
    Spool,
    Text,
    TextSpool,
    aligned,
    frozen,
    is_aligned,
    memory_budget,
    take_rows,
    threaded_map,
)

Columns = dict[str, np.ndarray]


def as_columns(columns: Any, owner: str = "") -> Columns:
    """Returns numeric arrays of one length. `owner` says in errors whose columns they are."""
    if not isinstance(columns, Mapping):
        raise TypeError(
            f"The columns{owner} must be a mapping such as {{'x': x, 'y': y}}, "
            f"but got {type(columns).__name__}."
        )
    if not columns:
        raise ValueError("A data set needs at least one column.")
    arrays = {}
    for name, values in columns.items():
        if not isinstance(name, str):
            raise TypeError(f"Column names{owner} must be strings, but got {name!r}.")
        arrays[name] = _as_numeric_array(values, f"Column {name!r}{owner}")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns{owner} must have equal lengths, but have {lengths}.")
    return arrays


def _as_numeric_array(values: Any, subject: str) -> np.ndarray:
    if np.ma.is_masked(values):
        raise ValueError(f"{subject} has masked entries. Fill them in, with `.filled(value)`.")
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{subject} has rows of different shapes. Pad them to one.") from None
    dtype = array.dtype
    is_number = dtype.kind == "b" or (jnp.issubdtype(dtype, jnp.number) and dtype.kind != "m")
    if not is_number or dtype.type in (np.longdouble, np.clongdouble):
        found = {"O": "Python objects", "S": "bytes", "T": "text", "U": "text"}.get(dtype.kind)
        raise TypeError(
            f"{subject} must hold numbers of at most 64 bits, but holds {found or dtype}. "
            "Encode it as numbers, or leave it out."
        )
    if array.ndim == 0:
        raise ValueError(f"{subject} must have one entry a row, but is the single value {array}.")
    return array


def num_rows(columns: Mapping[str, Any]) -> int:
    return len(next(iter(columns.values())))


def concatenate_clients(clients: Mapping[Any, Columns]) -> Columns:
    """Joins the clients' columns end to end, checking that they agree on names and shapes."""
    # An empty list reads as float64 rows of no shape, which must not decide either.
    deciding = {owner: columns for owner, columns in clients.items() if num_rows(columns)}
    if not deciding:
        return max(clients.values(), key=lambda columns: sum(a.ndim for a in columns.values()))
    first_owner, first = next(iter(deciding.items()))
    for owner, columns in clients.items():
        if columns.keys() != first.keys():
            raise ValueError(
                f"Client {owner!r} has the columns {list(columns)}, "
                f"but client {first_owner!r} has {list(first)}."
            )
        for name, array in columns.items():
            if len(array) and array.shape[1:] != first[name].shape[1:]:
                raise ValueError(
                    f"Column {name!r} has rows of shape {array.shape[1:]} for client {owner!r}, "
                    f"but {first[name].shape[1:]} for client {first_owner!r}."
                )
    return {name: _join(name, [c[name] for c in deciding.values()]) for name in first}


def _join(name: str, parts: list[np.ndarray]) -> np.ndarray:
    joined = np.concatenate(parts)
    if joined.dtype.kind == "f" and all(part.dtype.kind in "biu" for part in parts):
        raise TypeError(
            f"Column {name!r} is uint64 for some clients and signed for others, which would "
            "round it to floats. Give it one dtype."
        )
    return joined


def _as_column(name: str, values: Any) -> Column:
    """Like a column of `as_columns`, but one string or byte string a row is accepted too."""
    if isinstance(values, Text):
        return values
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "OSTU":
        values = values.tolist()
    if isinstance(values, list) and set(map(type, values)) in ({str}, {bytes}):
        return Text.of(values)
    return _as_numeric_array(values, f"Column {name!r}")


def describe(column: Column) -> str:
    """The type of one row, such as `float32[28,28]`."""
    if isinstance(column, Text):
        return column.kind
    return f"{column.dtype}{list(column.shape[1:]) or ''}".replace(" ", "")


def stored(
    name: str, column: np.ndarray, order: np.ndarray | None, is_immutable: bool
) -> np.ndarray:
    """The rows in `order`, aligned, read-only and in a dtype that JAX keeps."""
    dtype = _narrow_dtype(column)
    if (extreme := _outside(column, dtype)) is not None:
        raise _does_not_fit(name, str(extreme), dtype)
    if order is not None:
        return take_rows(_narrowed(name, column), order)
    if is_immutable and column.dtype == dtype and is_aligned(column):
        return column
    return frozen(_convert(name, column, aligned(column.shape, dtype)))


def _narrowed(name: str, column: np.ndarray) -> np.ndarray:
    """The column in a dtype that JAX keeps, unless it holds integers that need 64 bits."""
    dtype = _narrow_dtype(column)
    if _outside(column, dtype) is not None:
        dtype = column.dtype.newbyteorder("=")
    return (
        column if column.dtype == dtype else _convert(name, column, np.empty(column.shape, dtype))
    )


def _narrow_dtype(column: np.ndarray) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(column.dtype.newbyteorder("=")))


def _outside(column: np.ndarray, dtype: np.dtype) -> int | None:
    """An integer of the column that `dtype` cannot hold."""
    if dtype.kind in "iu" and column.size and not np.can_cast(column.dtype, dtype):
        for extreme in (int(column.min()), int(column.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                return extreme
    return None


def _convert(name: str, column: np.ndarray, out: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(all="ignore", over="raise"):
            out[...] = column
    except FloatingPointError:
        finite = column[np.isfinite(column)]
        raise _does_not_fit(name, str(finite[np.abs(finite).argmax()]), out.dtype) from None
    return out


def _does_not_fit(name: str, value: str, dtype: np.dtype) -> ValueError:
    return ValueError(
        f"Column {name!r} holds {value}, which does not fit in {dtype}. "
        "Rescale the column, or keep 64 bits with jax.enable_x64."
    )


def checked_width(columns: Columns) -> Columns:
    for name, column in columns.items():
        if jax.dtypes.canonicalize_dtype(column.dtype) != column.dtype:
            raise ValueError(
                f"Column {name!r} is {column.dtype}, which JAX would silently narrow here. "
                "Turn on jax.enable_x64, or rescale or drop the column with the data set's `map`."
            )
    return columns


def to_device(columns: Columns) -> dict[str, jax.Array]:
    """Returns the columns as concrete JAX arrays, even when called under a trace."""
    with jax.ensure_compile_time_eval():
        return {name: jax.device_put(column) for name, column in checked_width(columns).items()}


class Collector:
    """Joins batches that agree on names and shapes. It may keep their arrays until `finish`.

    Attributes:
      nbytes: The size of all that was added. A row counts as at least a byte.
    """

    def __init__(self) -> None:
        self._spools: dict[str, Any] = {}
        self._types: dict[str, str] = {}
        self._first, self.nbytes = "", 0

    def add(self, batch: Mapping[str, Any], where: str) -> int:
        """Returns the batch's number of rows. `where` names it in errors."""
        try:
            columns = {name: _prepared(name, values) for name, values in batch.items()}
        except (TypeError, ValueError) as error:
            raise ValueError(f"In {where}: {error}") from None
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of {where} must have equal lengths, but have {lengths}.")
        if not any(lengths.values()):
            return 0
        if not self._spools:
            self._start(columns, where)
        if columns.keys() != self._spools.keys():
            raise ValueError(
                f"The columns are {list(columns)} in {where}, "
                f"but {list(self._spools)} in {self._first}."
            )
        for name, column in columns.items():
            self._append(name, column, where)
            self.nbytes += max(column.nbytes, len(column))
        return next(iter(lengths.values()))

    def _start(self, columns: dict[str, Column], where: str) -> None:
        self._first, self._types = where, {name: describe(c) for name, c in columns.items()}
        # Shared out by size, so that all the columns leave memory at about the same time.
        sizes = [column.nbytes + 1 for column in columns.values()]
        total, shared = sum(sizes), SharedFile(len(columns))
        for (name, column), size in zip(columns.items(), sizes, strict=True):
            limit = memory_budget() * size // total
            # Only a small column shares a file, as it is then joined in memory.
            file = shared if shared.is_needed and 16 * size < total else None
            if isinstance(column, Text):
                self._spools[name] = TextSpool(column.is_bytes, limit, file)
            else:
                self._spools[name] = Spool(column.shape[1:], column.dtype, limit, file)

    def _append(self, name: str, column: Column, where: str) -> None:
        spool = self._spools[name]
        if isinstance(column, Text):
            agrees = column.kind == self._types[name]
        else:
            agrees = isinstance(spool, Spool) and column.shape[1:] == spool.row_shape
        if not agrees:
            raise ValueError(
                f"Column {name!r} is {describe(column)} in {where}, but {self._types[name]} in "
                f"{self._first}. Every row needs the same shape."
            )
        if isinstance(column, np.ndarray) and column.dtype != spool.dtype:
            dtype = np.result_type(column.dtype, spool.dtype)
            if dtype.kind == "f" and {column.dtype.kind, spool.dtype.kind} <= set("iu"):
                raise ValueError(f"Column {name!r} is both uint64 and signed, in {where}.")
            dtype = dtype if dtype.kind in "iu" else jax.dtypes.canonicalize_dtype(dtype)
            if dtype != spool.dtype:
                spool = self._spools[name] = spool.converted(dtype)
        spool.append(column)

    def finish(
        self, order: np.ndarray | None = None, take: Callable[[Any], Column] | None = None
    ) -> dict[str, Column]:
        """Read-only columns with all the rows, or with those in `order`, which `take` gathers."""
        spools, self._spools = self._spools, {}
        shared, is_large = SharedFile(len(spools)), self.nbytes > memory_budget()
        take = take or (lambda column: take_rows(column, order))  # type: ignore[arg-type]

        def finished(spool: Any) -> Column:
            return shared.pooled(
                spool.finish() if order is None else take(spool.joined()), is_large
            )

        columns = threaded_map(finished, spools.values(), self.nbytes // 16)
        return dict(zip(spools, columns, strict=True))


def _prepared(name: str, values: Any) -> Column:
    if not isinstance(name, str):
        raise TypeError(f"Column names must be strings, but got {name!r}.")
    column = _as_column(name, values)
    return column if isinstance(column, Text) else _narrowed(name, column)
