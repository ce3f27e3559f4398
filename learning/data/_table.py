"""Makes a data set from the batches of a table: a role for each column, and rows by client."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import numpy as np

from ._categories import Classes, Names, encode_ids, hugging_face_classes, warn_of_lookalikes
from ._cells import Batch, arrow, checked_values, is_string, parse_numbers, plain, seem_numbers
from ._client_ids import as_id_array, stable_order
from ._columns import Collector
from ._contents import CLASS_LISTS, Contents
from ._sources import Options, check_unpacked, find_column, folded, match_column
from ._storage import mapping_of, take_rows, threaded_map

Role = Literal["client", "split", "dropped", "numbers", "classes", "text"]
_SAMPLE_ROWS = 1000

# The ids, their sizes, and the rows to take unless they are all in order.
Grouping = tuple[np.ndarray, np.ndarray, np.ndarray | None]


class Table:
    """Takes batches one by one. `first` decides the columns, and which hold numbers."""

    def __init__(self, first: Batch, options: Options, owners: Iterable[Any]) -> None:
        columns = first.table.column_names
        if len(set(columns)) < len(columns):
            raise ValueError(f"Two columns of {first.source} have the same name. Rename one.")
        self._options, self._source = options, first.source
        given = _given_classes(options, columns)
        declared = _declared_roles(columns, first.source, options)
        self._roles = {n: declared.get(n) or _inferred_role(first.table[n]) for n in columns}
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
        self._sizes: collections.Counter[object] = collections.Counter()

    def add(self, batch: Batch) -> None:
        cells = _aligned_columns(batch, self._roles, self._source)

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
        before = self._collector.nbytes
        self._collector.add(columns, str(batch.source))
        self._sizes[batch.source] += self._collector.nbytes - before
        check_unpacked(batch.source, self._sizes[batch.source])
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
        columns, names = (
            self._collector.finish(order, None if order is None else _taking(order)),
            {},
        )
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


def _given_classes(options: Options, columns: list[str]) -> dict[str, tuple[str, ...]]:
    """`classes` by the table's own names. A loaded data set calls its label `y`."""
    given = {}
    for name, names in (options.classes or {}).items():
        is_label = name == "y" and options.label_column is not None
        column = find_column(
            str(options.label_column) if is_label else name, columns, "classes", "the table"
        )
        given[column] = tuple(names)
    return given


def _declared_roles(columns: list[str], source: object, options: Options) -> dict[str, Role]:
    declared: list[tuple[str, Role, Any]] = [
        ("client_column", "client", [options.client_column]),
        ("split_column", "split", [options.split_column]),
        ("drop_columns", "dropped", options.drop_columns),
        ("class_columns", "classes", options.class_columns),
        ("text_columns", "text", options.text_columns),
    ]
    roles: dict[str, Role] = {}
    for option, role, names in declared:
        for name in (name for name in names if name is not None):
            if roles.setdefault(find_column(name, columns, option, source), role) != role:
                raise ValueError(f"Column {name!r} is named by `{option}` and by another option.")
    if options.label_column is not None:
        label = find_column(options.label_column, columns, "label_column", source)
        if roles.get(label, "classes") != "classes":
            raise ValueError(f"Column {label!r} is named by `label_column` and by another option.")
    return roles


def _inferred_role(column: Any) -> Role:
    types = arrow()[0].types
    step = -(-len(column) // _SAMPLE_ROWS)
    sample = plain(column[:0])
    if is_string(sample.type):
        sample = plain(column).take(np.arange(0, len(column), step))
    if types.is_binary(sample.type) or types.is_large_binary(sample.type):
        return "text"
    is_category = types.is_dictionary(column.type)
    if is_string(sample.type) and (is_category or not seem_numbers(sample)):
        return "classes"
    return "numbers"


def _aligned_columns(batch: Batch, roles: dict[str, Role], first: object) -> dict[str, Any]:
    """The batch's columns by the names of the first, whatever their order and letter case."""
    names = {match_column(name, roles) or name: name for name in batch.table.column_names}
    wanted = [name for name, role in roles.items() if role != "dropped"]
    odd = [n for n in wanted if n not in names] + [n for n in names if n not in roles]
    if odd:
        raise ValueError(f"Column {odd[0]!r} is in only one of {first} and {batch.source}.")
    return {name: batch.table[names[name]] for name in wanted}


def grouping(
    clients: Names | dict[Any, int], splits: Names | None, options: Options, source: object
) -> Grouping:
    """`clients` is the column of ids, or the length of each owner's run of rows."""
    read_ids: Callable[[], np.ndarray]
    if isinstance(clients, Names):
        names, owners = clients.finish()
        read_ids = functools.partial(_ids, names, source)
    else:
        listed = as_id_array([0 if owner is None else owner for owner in clients])
        names, ranks = np.unique(listed, return_inverse=True)
        read_ids, owners = names.view, np.repeat(ranks, list(clients.values()))
    rows = None if splits is None else _rows_of_split(splits, options, source)
    owners = owners if rows is None else owners[rows]

    def order() -> np.ndarray | None:
        if not np.any(owners[1:] < owners[:-1]):
            return rows
        return stable_order(owners) if rows is None else rows[stable_order(owners)]

    steps = order, read_ids, lambda: np.bincount(owners, minlength=len(names))
    ordered, ids, sizes = threaded_map(lambda step: step(), steps, len(owners))
    if splits is None:
        return ids, sizes, ordered
    return ids[sizes > 0], sizes[sizes > 0], ordered


def _ids(names: Any, source: object) -> np.ndarray:
    ids = names.to_numpy(zero_copy_only=False)
    if ids.dtype != object:
        return as_id_array(ids)
    warn_of_lookalikes(ids, f"clients in {source}")
    return ids


def _rows_of_split(splits: Names, options: Options, source: object) -> np.ndarray:
    names, codes = splits.finish()
    names = list(map(str, names.to_pylist()))
    spellings = {folded(name): name for name in names}  # "Train" and "train" are one split.
    wanted = folded(options.choose_split(spellings.values(), source))
    return np.flatnonzero(np.array([folded(name) == wanted for name in names])[codes])


def _taking(order: np.ndarray) -> Callable[[Any], Any]:
    """Like `take_rows`. Arrow gathers single numbers in half the time, given narrow indices."""
    pa, pc = arrow()
    indices = pa.array(order.astype(np.int32 if order.max() < 2**31 else np.int64))

    def take(column: Any) -> Any:
        is_flat = isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf"
        if not is_flat or mapping_of(column) is not None:
            return take_rows(column, order)
        return pc.take(pa.array(column), indices, boundscheck=False).to_numpy()

    return take
