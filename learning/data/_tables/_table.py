"""From batches of a table to the contents of a data set."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from .._contents import CLASS_LISTS, Contents
from .._options import Options, match_column
from .._storage._collector import Collector
from .._storage._threads import threaded_map
from ._arrays import checked_values
from ._batch import Batch
from ._classes import Classes, hugging_face_classes
from ._grouping import grouping, taking
from ._names import Names, encode_ids
from ._numbers import parse_numbers
from ._roles import aligned_columns, declared_roles, given_classes, inferred_role, is_string, plain


class Table:
    """Takes batches one by one. `first` decides the columns, and which hold numbers."""

    def __init__(self, first: Batch, options: Options, owners: Iterable[Any]) -> None:
        columns = first.table.column_names
        if len(set(columns)) < len(columns):
            raise ValueError(f"Two columns of {first.source} have the same name. Rename one.")
        self._options, self._source = options, first.source
        given = given_classes(options, columns)
        declared = declared_roles(columns, first.source, options)
        self._roles = {n: declared.get(n) or inferred_role(first.table[n]) for n in columns}
        self._known = hugging_face_classes(first.table.schema)
        for name in given.keys() - declared.keys():
            if name not in self._known or is_string(first.table[name].type):
                self._roles[name] = "classes"
        self._classes = {
            name: Classes(name, given.get(name), None if name in declared | given else first)
            for name, role in self._roles.items()
            if role == "classes"
        }
        self._ids = {n: Names() for n, role in self._roles.items() if role in ("client", "split")}
        self._floats = np.dtype(jax.dtypes.canonicalize_dtype(np.float64)).name
        self._collector, self._rows = Collector(), 0
        self._owners = dict.fromkeys(owners, 0)

    def add(self, batch: Batch) -> None:
        cells = aligned_columns(batch, self._roles, self._source)

        def convert(name: str) -> tuple[Any, ...]:
            return self._convert(name, plain(cells[name]), batch)

        converted = threaded_map(convert, cells, len(batch.table))
        for name, column in self._classes.items():
            column.note_categories(cells[name], batch)
        kept = self._kept_rows(batch, {n: c[-1] for n, c in zip(cells, converted, strict=True)})
        columns = {}
        for name, (*names, values, _) in zip(cells, converted, strict=True):
            values = values if kept is None else values[kept]
            if names:
                (self._classes.get(name) or self._ids[name]).add(names[0], values)
            else:
                columns[name] = values
        self._collector.add(columns, str(batch.source))
        count = len(batch.table) if kept is None else int(kept.sum())
        self._owners[batch.owner] = self._owners.get(batch.owner, 0) + count
        self._rows += count

    def _convert(self, name: str, cells: Any, batch: Batch) -> tuple[Any, ...]:
        """Any names, then the values, then which rows have none."""
        role = self._roles[name]
        if role == "numbers":
            read = parse_numbers if is_string(cells.type) else checked_values
            return read(cells, batch, name, self._floats)
        if role == "text":
            lacking = cells.is_null().to_numpy() if cells.null_count else None
            return cells.to_numpy(), lacking
        if role == "classes":
            return self._classes[name].read(cells, batch)
        return encode_ids(cells, batch, name)

    def _kept_rows(self, batch: Batch, lacking: dict[str, Any]) -> np.ndarray | None:
        lacking = {name: rows for name, rows in lacking.items() if rows is not None}
        if not lacking:
            return None
        if self._options.drop_missing:
            return ~np.logical_or.reduce(list(lacking.values()))
        name = min(lacking, key=lambda name: lacking[name].argmax())
        row = int(lacking[name].argmax())
        cell = batch.table[match_column(name, batch.table.column_names)][row].as_py()
        shown = f" ({cell!r})" if isinstance(cell, str) and cell.strip() else ""
        raise ValueError(
            f"{batch.where(row, name)}, has a missing value{shown}. Fill it in, or leave out such "
            "rows with `drop_missing`, or the column with `drop_columns`."
        )

    def finish(self, source: object, other_splits: Iterable[Batch]) -> Contents:
        if not self._rows:
            raise ValueError(f"{source} has no row without a missing value.")
        open_ended = {n: column for n, column in self._classes.items() if column.given is None}
        for batch in other_splits if open_ended else ():
            for name, column in open_ended.items():
                if own := match_column(name, batch.table.column_names):
                    column.note(plain(batch.table[own]), batch)
        by_role = {self._roles[name]: names for name, names in self._ids.items()}
        clients = by_role.get("client") or self._owners
        ids, sizes, order = grouping(clients, by_role.get("split"), self._options, source)
        columns, names = self._collector.finish(order, None if order is None else taking(order)), {}
        for name, column in self._classes.items():
            columns[name], names[name] = column.numbered(order, source)
        if not columns:
            raise ValueError(f"No column of {source} is left.")
        names |= {n: c for n, c in self._known.items() if self._roles.get(n) == "numbers"}
        columns = {name: columns[name] for name in self._roles if name in columns}
        return Contents(columns, ids, sizes, names, fitted=(CLASS_LISTS,) if open_ended else ())


def read_table(
    batches: Iterable[Batch],
    source: object,
    options: Options,
    other_splits: Iterable[Batch] = (),
    owners: Iterable[Any] = (),
    training: Iterable[Batch] = (),
) -> Contents:
    """`owners` are the clients that the batches come from, in order. Some may have no rows.

    Another split gets the columns of the `training` split, in the same order.
    """
    first = next((batch for batch in training if len(batch.table)), None)
    table = None if first is None else Table(first, options, owners)
    for batch in batches:
        if len(batch.table):
            table = table or Table(batch, options, owners)
            table.add(batch)
    if table is None:
        raise ValueError(f"{source} has no rows of data.")
    return table.finish(source, other_splits)
