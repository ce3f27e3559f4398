"""Client ids: checking them, grouping rows by them and looking them up.

Integers are held as int64. Strings are held as objects, because NumPy's fixed-width text would
copy the whole population to compare it with one longer id.
"""

import functools
import operator
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

import numpy as np

_BISECTED_NAMES = 1000


def as_id_array(ids: Any) -> np.ndarray:
    """Returns `ids` as a vector of int64 or of string objects, without changing any id."""
    if hasattr(ids, "__array__"):
        if np.ma.is_masked(ids):
            raise ValueError("Some client ids are masked. Give every row an id.")
        array = np.asarray(ids)
        if array.ndim != 1:
            raise ValueError(f"Client ids must be a flat list, but have shape {array.shape}.")
        if array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64):
            return array.astype(np.int64, copy=False)
        if array.dtype == object and set(map(type, array.tolist())) == {str}:
            return array
        # `tolist` would turn nanosecond times into integers.
        return _from_list(list(array) if array.dtype.kind in "mM" else array.tolist())
    if isinstance(ids, str | bytes | set | frozenset | Mapping) or not isinstance(ids, Iterable):
        raise TypeError(f"Client ids must be a list or an array, but got {type(ids).__name__}.")
    return _from_list(list(ids))


def _from_list(ids: list[Any]) -> np.ndarray:
    # NumPy would make [7, "7"] two equal strings and [1, True] two equal integers.
    samples = dict(zip(map(type, ids), ids, strict=True)).values()
    strings = [sample for sample in samples if isinstance(sample, str)]
    others = [sample for sample in samples if not isinstance(sample, str)]
    for sample in others:
        if not _is_integer(sample):
            fix = " Decode the ids first." if isinstance(sample, bytes) else ""
            raise TypeError(f"A client id must be an integer or a string, but got {sample!r}.{fix}")
    if strings and others:
        raise TypeError(
            "Client ids must be all integers or all strings, "
            f"but got both {others[0]!r} and {strings[0]!r}."
        )
    if strings:
        return np.array(ids, dtype=object)
    try:
        return np.fromiter(map(operator.index, ids), np.int64, len(ids))
    except OverflowError:
        raise ValueError(
            f"Client id {max(map(int, ids), key=abs)} does not fit in int64. "
            "Give the ids as strings."
        ) from None


def _is_integer(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return not isinstance(value, bool)


def group_rows(row_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Returns the sorted distinct ids, their row counts, and the row order that groups them.

    The order is stable, and is None if the rows are in that order already.
    """
    if row_ids.dtype != object:
        return _group_integers(row_ids)
    # Hashing every row and sorting only the distinct names beats sorting the rows' strings.
    rows = row_ids.tolist()
    names = sorted(set(rows))
    ranks = {name: rank for rank, name in enumerate(names)}
    _, sizes, order = _group_integers(np.fromiter(map(ranks.get, rows), np.int64, len(rows)))
    return np.array(names, dtype=object), sizes, order


def _group_integers(row_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    order = None
    if np.any(row_ids[1:] < row_ids[:-1]):
        order = stable_order(row_ids)
        row_ids = row_ids[order]
    starts = np.flatnonzero(np.concatenate([[True], row_ids[1:] != row_ids[:-1]]))
    return row_ids[starts], np.diff(starts, append=len(row_ids)), order


def stable_order(keys: np.ndarray) -> np.ndarray:
    """The row numbers, sorted by integer key and then by position."""
    if not len(keys) or len(keys) >= 2**32 or not 0 <= keys.min() <= keys.max() < 2**31:
        return np.argsort(keys, kind="stable")
    # NumPy sorts plain values with SIMD, several times faster than it finds a stable order.
    pairs = np.left_shift(keys, 32, dtype=np.int64)
    pairs |= np.arange(len(keys))
    pairs.sort()
    pairs &= 2**32 - 1
    return pairs


class ClientIndex:
    """Finds ids in a sorted population, in time that follows their number.

    Bisecting strings is five times slower than hashing them, but the hash table costs half a
    second for a million clients. So it is built, once, only after many look-ups.
    """

    def __init__(self, population: np.ndarray) -> None:
        self._population = population
        is_integer = population.dtype != object
        self._is_range = is_integer and int(population[-1]) - int(population[0]) < len(population)
        self._looked_up = 0

    @functools.cached_property
    def _index_by_name(self) -> dict[str, int]:
        return dict(zip(self._population.tolist(), range(len(self._population)), strict=True))

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Returns the index of each id."""
        if not len(ids):
            return np.zeros(0, np.intp)
        if ids.dtype != self._population.dtype:
            raise self._unknown(ids.item(0))
        self._looked_up += len(ids)
        if ids.dtype == object and self._looked_up > _BISECTED_NAMES:
            indices = np.fromiter(
                map(self._index_by_name.get, ids.tolist(), repeat(-1)), np.intp, len(ids)
            )
            missing = indices < 0
        elif self._is_range:
            indices = ids - self._population[0]
            missing = (ids < self._population[0]) | (ids > self._population[-1])
        else:
            indices = np.searchsorted(self._population, ids)
            missing = self._population.take(indices, mode="clip") != ids
        if missing.any():
            raise self._unknown(ids[missing].item(0))
        return indices

    def _unknown(self, id: object) -> ValueError:
        kind = "strings" if self._population.dtype == object else "integers"
        first, last = self._population.item(0), self._population.item(-1)
        return ValueError(
            f"No client has the id {id!r}. The ids of this data set are {kind} from "
            f"{first!r} to {last!r}: see its `client_ids`."
        )
