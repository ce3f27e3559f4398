"""What a data set holds, and how its examples are filtered and mapped."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedjax_core._util._checks import check_integer

from ._columns import Collector, describe, num_rows
from ._storage import Column, SharedFile, Text, blocks, raw_bytes, release, take_rows

CLASS_LISTS = "the class lists"
SCALING = "the features' means and deviations"
# What a saved folder stands for if it does not say, as those of the first release do not.
UNRECORDED = "any scaling or class lists that the data set was saved with"


@dataclasses.dataclass(frozen=True)
class Contents:
    """Checked parts that nobody else can change. The rows run client after client."""

    columns: Mapping[str, Column]
    client_ids: np.ndarray
    sizes: np.ndarray
    classes: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    feature_names: tuple[str, ...] = ()
    fitted: tuple[str, ...] = ()
    # How a table was read, as plain data, so that new rows can be read in the same way.
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def with_fitted(self, *phrases: str) -> "Contents":
        """Records that these things were computed from the examples."""
        return dataclasses.replace(self, fitted=tuple(dict.fromkeys(self.fitted + phrases)))

    def regrouped(self, client_ids: np.ndarray, sizes: np.ndarray, order: np.ndarray) -> "Contents":
        """The rows in `order`, under new owners."""
        shared = SharedFile(len(self.columns))
        columns = {name: shared.pooled(take_rows(c, order)) for name, c in self.columns.items()}
        return dataclasses.replace(self, columns=columns, client_ids=client_ids, sizes=sizes)

    def fingerprint(self) -> str:
        types = {name: describe(column) for name, column in self.columns.items()}
        digest = hashlib.sha256(
            json.dumps([self.client_ids.tolist(), types], sort_keys=True).encode()
        )
        arrays = [self.sizes]
        for _, column in sorted(self.columns.items()):
            arrays += [column.offsets, column.buffer] if isinstance(column, Text) else [column]
        for array in arrays:
            for block in blocks(array):
                digest.update(raw_bytes(block))
        return digest.hexdigest()


def rows_of(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The row numbers of these clients, one client after another."""
    return np.arange(sizes.sum()) + np.repeat(starts - (np.cumsum(sizes) - sizes), sizes)


def filtered(contents: Contents, mask: Any) -> Contents:
    mask, rows = np.asarray(mask), num_rows(contents.columns)
    if mask.dtype != bool or mask.shape != (rows,):
        raise ValueError(
            f"filter needs one boolean for each of the {rows} examples, such as "
            f"columns['y'] < 10, but got {mask.dtype}{list(mask.shape)}."
        )
    order = np.flatnonzero(mask)
    if not len(order):
        raise ValueError("The filter keeps no example.")
    sizes = np.diff(np.searchsorted(order, np.cumsum(contents.sizes)), prepend=0)
    return contents.regrouped(contents.client_ids, sizes, order)


def mapped(contents: Contents, function: Callable[..., Any], batch_size: int | None) -> Contents:
    rows = num_rows(contents.columns)
    if not rows:
        raise ValueError("map needs a data set that has examples.")
    step = rows if batch_size is None else check_integer("batch_size", batch_size, 1)
    collector, first = Collector(), None
    for start in range(0, rows, step):
        given = {name: c[start : start + step] for name, c in contents.columns.items()}
        result = function(dict(given))
        if not isinstance(result, Mapping) or not result:
            raise TypeError(f"map needs a function that returns columns by name, not {result!r}.")
        sources = {
            name: next((source for source in given if given[source] is values), None)
            for name, values in result.items()
        }
        if sources != (first := first or sources):
            raise ValueError("map's function must treat each column alike in every batch.")
        # Copied, as the function may write into the same array next time.
        new = {name: _copy(result[name]) for name, source in sources.items() if source is None}
        where = f"map's result from row {start}"
        if new and (count := collector.add(new, where)) != num_rows(given):
            raise ValueError(
                f"map's function got {num_rows(given)} rows but returned {count}. "
                "To drop rows, use `filter`."
            )
        for column in contents.columns.values():
            if isinstance(column, np.ndarray):
                release(column)
    made = collector.finish()
    kept = {name: source for name, source in sources.items() if source is not None}
    # The classes of features that are no column of their own stay with `x`.
    features = contents.feature_names if kept.get("x") == "x" else ()
    classes = {n: c for n, c in contents.classes.items() if features and n not in contents.columns}
    classes |= {name: contents.classes[s] for name, s in kept.items() if s in contents.classes}
    columns = {
        name: contents.columns[kept[name]] if name in kept else made[name] for name in sources
    }
    return dataclasses.replace(contents, columns=columns, classes=classes, feature_names=features)


def _copy(values: Any) -> Any:
    return values.copy() if isinstance(values, np.ndarray) else values
