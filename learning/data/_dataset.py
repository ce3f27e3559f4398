"""A population of clients, stored as flat columns plus offsets."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import ArrayLike

import fedjax_core as fc
from fedjax_core._util._text import printable

from ._client_ids import ClientIndex, as_id_array, group_rows
from ._cohorts import Cohorts, capacity_for
from ._columns import Columns, as_columns, concatenate_clients, describe, num_rows, stored
from ._contents import Contents, filtered, mapped, rows_of
from ._display import as_html, plot_labels, plot_sizes
from ._folder import write_folder

Ids = Iterable[int | str] | ArrayLike


class FederatedDataset:
    """Examples that belong to clients. Build one with `from_arrays`, `from_clients` or `load`.

    A data set is immutable: it copies any input that could change, and the arrays that it hands
    out are read-only. Clients are in the sorted order of their ids, and a client's rows keep the
    order they came in. Unless `jax.enable_x64` is on, 64-bit columns narrow to 32 bits, and a
    value that does not fit is an error.

    >>> data = FederatedDataset.from_arrays({"y": [1, 2, 3]}, ["b", "a", "b"])
    >>> data.client("b")
    {'y': array([1, 3], dtype=int32)}
    """

    _contents: Contents
    _index: ClientIndex
    _cohorts: Cohorts

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "Build a data set with FederatedDataset.from_arrays(columns, client_ids) "
            "or FederatedDataset.from_clients(clients)."
        )

    @classmethod
    def from_arrays(cls, columns: Mapping[str, ArrayLike], client_ids: Ids) -> FederatedDataset:
        """Groups rows by their owner.

        If the ids are already sorted, a JAX array is shared and not copied, as it cannot change.

        Args:
          columns: Numeric arrays by name, each with one entry a row.
          client_ids: The owner of each row: all integers or all strings.
        """
        arrays, row_ids = as_columns(columns), as_id_array(client_ids)
        if len(row_ids) != num_rows(arrays):
            raise ValueError(
                f"from_arrays needs one client id a row, but got {len(row_ids)} ids "
                f"for {num_rows(arrays)} rows."
            )
        if not len(row_ids):
            raise ValueError("A data set needs at least one client, but the columns have no rows.")
        immutable = [name for name, values in columns.items() if isinstance(values, jax.Array)]
        return assemble(arrays, *group_rows(row_ids), immutable=immutable)

    @classmethod
    def from_clients(cls, clients: Mapping[Any, Any]) -> FederatedDataset:
        """Joins clients, given as a mapping from each id to that client's columns.

        A client with no rows may be given as empty columns, as `[]` or as `{}`.
        """
        if not isinstance(clients, Mapping):
            raise TypeError(
                f"from_clients needs a mapping from client id to columns, but got "
                f"{type(clients).__name__}. To number a list, pass dict(enumerate(clients))."
            )
        ids = as_id_array(list(clients))
        given = dict(zip(ids.tolist(), clients.values(), strict=True))
        owners = sorted(given)
        checked = {
            owner: as_columns(given[owner], f" of client {owner!r}")
            for owner in owners
            if not isinstance(given[owner], list | Mapping) or given[owner]
        }
        if not checked:
            raise ValueError("A data set needs at least one client that has columns.")
        sizes = np.array([num_rows(checked[owner]) if owner in checked else 0 for owner in owners])
        return assemble(concatenate_clients(checked), np.array(owners, ids.dtype), sizes)

    @property
    def client_ids(self) -> np.ndarray:
        """The ids in sorted order: int64, or `str` objects."""
        return self._contents.client_ids.view()

    @property
    def sizes(self) -> np.ndarray:
        """The number of examples of each client, in the order of `client_ids`."""
        return self._contents.sizes.view()

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Every example, client after client. Text is an array of `str` or `bytes` objects."""
        return {name: column[:] for name, column in self._contents.columns.items()}

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        """For each column that was read from text labels: the name of class 0, 1 and so on."""
        return dict(self._contents.classes)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """What each entry of `x` is, if `x` was made from the columns of a table."""
        return self._contents.feature_names

    @property
    def fitted(self) -> tuple[str, ...]:
        """What was computed from the examples to prepare them, such as "the class lists".

        These things reach a model without noise, so every statement of an epsilon names them.
        Whatever a function that you pass to `map` has taken from the data is not known here.
        Class lists that you give to `load` are not listed. A folder that was saved without this
        list is assumed to have had scaling and class lists fitted.
        """
        return self._contents.fitted

    @property
    def num_clients(self) -> int:
        return len(self._contents.client_ids)

    @property
    def num_examples(self) -> int:
        return num_rows(self._contents.columns)

    def __len__(self) -> int:
        return self.num_clients

    @functools.cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the ids, sizes and columns, the same in every process and release."""
        return self._contents.fingerprint()

    def client(self, id: int | str) -> dict[str, np.ndarray]:
        """Returns one client's columns."""
        (index,) = self._index.find(as_id_array([id]))
        start = self._cohorts.starts[index]
        rows = slice(start, start + self._contents.sizes[index])
        return {name: column[rows] for name, column in self._contents.columns.items()}

    def cohort(self, ids: Ids, *, capacity: int | None = None) -> fc.ClientValues:
        """Returns these clients' numeric columns, as the argument of a federated computation.

        If the data set is `on_device`, no example is copied. Otherwise only these clients' rows
        are read. The cohort's own `ids` are indices into `client_ids`.

        Args:
          ids: Client ids as they were given. They may repeat, and there may be none.
          capacity: The number of slots; cohorts of one capacity share a compiled program. By
            default it is the next power of two, and at least 8.
        """
        return self._cohort_at(self._index.find(as_id_array(ids)), capacity)

    def cohorts(
        self, id_lists: Iterable[Ids], *, capacity: int | Callable[[int], int] | None = None
    ) -> Iterator[fc.ClientValues]:
        """Yields `cohort(ids)` for each list. On the host, a thread packs two cohorts ahead.

        Args:
          id_lists: The ids of each cohort.
          capacity: As for `cohort`, or a function of a cohort's number of clients.
        """

        def request(ids: Ids) -> tuple[np.ndarray, int]:
            indices = self._index.find(as_id_array(ids))
            slots = capacity(len(indices)) if callable(capacity) else capacity
            return indices, capacity_for(len(indices), slots)

        return self._cohorts.ahead(map(request, id_lists))

    def _cohort_at(self, indices: np.ndarray, capacity: int | None = None) -> fc.ClientValues:
        return self._cohorts.make(indices, capacity_for(len(indices), capacity))

    def _pieces(self) -> Iterator[fc.ClientValues]:
        return self._cohorts.pieces()

    @property
    def on_device(self) -> bool:
        """Whether all the columns go to the device, as they do if they fit."""
        return self._cohorts.on_device

    def keep_on(self, place: Literal["device", "host", "auto"]) -> FederatedDataset:
        """The same data, held whole on the device, or on the host and sent a cohort at a time."""
        if place not in ("device", "host", "auto"):
            raise ValueError(f"`place` must be 'device', 'host' or 'auto', but got {place!r}.")
        return from_contents(self._contents, place, vars(self).get("fingerprint"), self)

    def select(self, ids: Ids) -> FederatedDataset:
        """Only these clients."""
        indices = np.unique(self._index.find(as_id_array(ids)))
        if not len(indices):
            raise ValueError("A data set needs at least one client, but `ids` is empty.")
        sizes = self.sizes[indices]
        order = rows_of(self._cohorts.starts[indices], sizes)
        return self._with(self._contents.regrouped(self.client_ids[indices], sizes, order))

    def filter(self, keep: Callable[[dict[str, np.ndarray]], ArrayLike]) -> FederatedDataset:
        """Only the examples for which `keep(columns)` is true. A client may be left with none."""
        return self._with(filtered(self._contents, keep(self.columns)))

    def map(
        self,
        function: Callable[[dict[str, np.ndarray]], Mapping[str, ArrayLike]],
        *,
        batch_size: int | None = None,
    ) -> FederatedDataset:
        """Replaces the columns by `function(columns)`, which must keep the rows and their order.

        Args:
          function: Gets NumPy arrays. A column that it returns as it came is not copied.
          batch_size: The most rows to pass at once, which bounds the memory. By default, all.
        """
        return self._with(mapped(self._contents, function, batch_size))

    def _with(self, contents: Contents) -> FederatedDataset:
        return from_contents(contents, self._cohorts.place, like=self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a new folder, all or nothing, which `load` maps into memory without reading."""
        write_folder(self._contents, self.fingerprint, Path(path).expanduser())

    def plot_sizes(self, *, ax: Any = None) -> Any:
        """Draws a histogram of the clients' sizes, and returns its Matplotlib axes."""
        return plot_sizes(self._contents, ax)

    def plot_labels(
        self, label: str | None = None, *, max_clients: int = 50, ax: Any = None
    ) -> Any:
        """Draws each client's mix of labels, and returns the Matplotlib axes.

        Args:
          label: The column of classes. By default `y`, or else `label`.
          max_clients: A larger population shows this many clients, evenly spaced.
          ax: The axes to draw on. By default, those of a new figure.
        """
        return plot_labels(self._contents, label, max_clients, ax)

    def __repr__(self) -> str:
        columns = ", ".join(f"{name}={describe(c)}" for name, c in self._contents.columns.items())
        return (
            f"FederatedDataset(num_clients={self.num_clients}, num_examples={self.num_examples}, "
            f"sizes={self.sizes.min()}..{self.sizes.max()}, columns=<{printable(columns)}>)"
        )

    def _repr_html_(self) -> str:
        return as_html(self._contents)


def from_contents(
    contents: Contents,
    place: str = "auto",
    fingerprint: str | None = None,
    like: FederatedDataset | None = None,
) -> FederatedDataset:
    """If the ids are those of `like`, its index serves again."""
    like = like if like is not None and like._contents.client_ids is contents.client_ids else None
    ids = contents.client_ids.copy() if like is None else contents.client_ids
    sizes = contents.sizes.astype(np.int64)
    ids.flags.writeable = sizes.flags.writeable = False
    dataset = object.__new__(FederatedDataset)
    dataset._contents = dataclasses.replace(contents, client_ids=ids, sizes=sizes)
    dataset._index = ClientIndex(ids) if like is None else like._index
    dataset._cohorts = Cohorts(dataset._contents, place)
    if fingerprint is not None:
        vars(dataset)["fingerprint"] = fingerprint
    return dataset


def assemble(
    columns: Columns,
    client_ids: np.ndarray,
    sizes: np.ndarray,
    order: np.ndarray | None = None,
    immutable: Sequence[str] = (),
) -> FederatedDataset:
    """Builds a data set from checked parts. Taken in `order`, the rows run client after client."""
    own = {name: stored(name, c, order, name in immutable) for name, c in columns.items()}
    return from_contents(Contents(own, client_ids, sizes))
