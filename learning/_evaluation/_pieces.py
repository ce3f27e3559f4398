"""Walks over all of a data set in bounded pieces."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_instance, check_integer

from ..data import FederatedDataset
from ..data._dataset import from_contents
from ..models._model import Model

Data = FederatedDataset | Mapping[str, Any]

_MAX_BATCH = 256
_MAX_SHORT_SIZES = 32
_PIECE_ROWS = 2048

# So that evaluating a data set again does not send it to the device again.
_cuts: weakref.WeakKeyDictionary[FederatedDataset, dict[int, FederatedDataset]] = (
    weakref.WeakKeyDictionary()
)


class Pieces:
    """A data set whose large clients are cut into pieces, each of which runs as a client.

    So one huge client uses every device, need not fit on any, and is not summed in one float32.

    Attributes:
      owners: For each piece, the position of its client in `data`.
    """

    def __init__(self, data: Data, batch_size: int | None, model: Model | None = None) -> None:
        if isinstance(data, Mapping):
            data = FederatedDataset.from_clients({0: data})
        check_instance("data", data, FederatedDataset)
        if data.num_examples == 0:
            raise ValueError("The evaluation data has no examples.")
        self.data = data
        self.batch_size = batch_size_for(data, batch_size, model)
        rows = max(_PIECE_ROWS // self.batch_size, 1) * self.batch_size
        counts = np.maximum(-(-data.sizes // rows), 1)
        self.owners = np.repeat(np.arange(data.num_clients), counts)
        self._cut = data if counts.max() == 1 else _cut(data, rows, self.owners, counts)
        self._resident = list(self._cut._pieces()) if data.on_device else None

    def example(self) -> fc.ClientValues:
        """A cohort of the right type."""
        return self._resident[0] if self._resident else self._cut.cohort([], capacity=1)

    def map(self, function: Callable[[fc.ClientValues], Any]) -> Iterator[Any]:
        """`function` of each cohort of pieces, in order."""
        if self._resident:
            return map(function, self._resident)
        # Without the wait, the whole data set would queue up on the device.
        return map(jax.block_until_ready, map(function, self._cut._pieces()))


def batch_size_for(data: FederatedDataset, asked: int | None, model: Model | None = None) -> int:
    if asked is None:
        asked = min(_MAX_BATCH, 1 << (data.num_examples // data.num_clients).bit_length())
        # Removing the padding takes one trace of the model for each size of a short batch.
        while (
            model
            and model._padding == "removed"
            and len(short_sizes(data, asked)) > _MAX_SHORT_SIZES
        ):
            asked //= 2
    # Rows beyond the largest client could only be padding. A model may squeeze a lone row away.
    return min(check_integer("batch_size", asked, 1), max(int(data.sizes.max()), 2))


def short_sizes(data: FederatedDataset, batch_size: int) -> frozenset[int]:
    """The sizes of the clients' last batches."""
    return frozenset(np.unique(data.sizes % batch_size).tolist())


def _cut(
    data: FederatedDataset, rows: int, owners: np.ndarray, counts: np.ndarray
) -> FederatedDataset:
    """The same columns, under one id a piece."""
    known = _cuts.setdefault(data, {})
    if rows not in known:
        ids = np.arange(len(owners))
        before = rows * (ids - (np.cumsum(counts) - counts)[owners])
        sizes = np.minimum(data.sizes[owners] - before, rows)
        contents = dataclasses.replace(data._contents, client_ids=ids, sizes=sizes)
        known[rows] = from_contents(contents, "device" if data.on_device else "host")
    return known[rows]
