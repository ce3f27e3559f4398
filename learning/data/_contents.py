"""What a data set holds."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping

import numpy as np

from ._columns import describe
from ._storage._memory import blocks, raw_bytes
from ._storage._spool import Column, take_rows
from ._storage._text import Text

CLASS_LISTS = "the class lists"


@dataclasses.dataclass(frozen=True)
class Contents:
    """Checked parts that nobody else can change. The rows run client after client."""

    columns: Mapping[str, Column]
    client_ids: np.ndarray
    sizes: np.ndarray
    classes: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    feature_names: tuple[str, ...] = ()
    fitted: tuple[str, ...] = ()

    def with_fitted(self, *phrases: str) -> "Contents":
        """Records that these things were computed from the examples."""
        return dataclasses.replace(self, fitted=tuple(dict.fromkeys(self.fitted + phrases)))

    def regrouped(self, client_ids: np.ndarray, sizes: np.ndarray, order: np.ndarray) -> "Contents":
        """The rows in `order`, under new owners."""
        columns = {name: take_rows(column, order) for name, column in self.columns.items()}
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
