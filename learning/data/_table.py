"""Makes a data set from the batches of a table: a role for each column, and rows by client."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from ._categories import Classes, Names, encode_ids, hugging_face_classes, warn_of_lookalikes
from ._cells import (
    NUMBER_LIKE,
    Batch,
    arrow,
    checked_values,
    is_string,
    parse_numbers,
    plain,
    seem_numbers,
)
from ._cleaning import Cleaner, markers, may_have_gaps
from ._client_ids import as_id_array
from ._columns import Collector
from ._contents import CLASS_LISTS, Contents
from ._display import listing
from ._sources import (
    ANY,
    LAYOUT_OPTIONS,
    VALUE_OPTIONS,
    Options,
    check_unpacked,
    find_column,
    folded,
    match_column,
    matching,
    warn,
)
from ._storage import mapping_of, take_rows, threaded_map

Role = Literal["client", "split", "dropped", "numbers", "classes", "text"]
_SAMPLE_ROWS = 1000
# What Python, pandas, SAS, SPSS and Excel also write for no value, but which may be a name.
_DOUBTFUL_IDS = ("None", "none", "Null", "NAN", "NaT", "na", ".", "-", "#NULL!", "#REF!", "#VALUE!")

# The ids, their sizes, and the rows to take unless they are all in order.
Grouping = tuple[np.ndarray, np.ndarray, np.ndarray | None]


class Table:
    """Takes batches one by one. `first` decides the columns, and which hold numbers.

    Unless it `is_own`, it comes from the training split, which has been checked.
    """

    def __init__(self, first: Batch, options: Options, owners: Iterable[Any], is_own: bool) -> None:
        columns = first.table.column_names
        if len(set(columns)) < len(columns):
            raise ValueError(f"Two columns of {first.source} have the same name. Rename one.")
        self._options, self._source = options, first.source
        declared = _declared_roles(columns, first.source, options)
        given, label = _given_classes(options, columns), options.label_among(columns)
        self._roles = {
            n: declared.get(n) or ("numbers" if options.is_new_rows else _inferred_role(column))
            for n, column in zip(columns, first.table.columns, strict=True)
        }
        self._known = hugging_face_classes(first.table.schema)
        new_labels = list(dict.fromkeys(options.label_map.values()))
        if label is not None and new_labels:
            self._known.pop(label, None)
            if not all(re.match(NUMBER_LIKE, name) for name in new_labels):
                self._roles[label] = declared[label] = "classes"
        for name in given.keys() - declared.keys():
            if name not in self._known or is_string(first.table[name].type):
                self._roles[name] = "classes"

        def classes(name: str) -> Classes:
            known, leading = given.get(name), new_labels if name == label else ()
            if options.allows_new_classes and name != label:
                known, leading = None, known or ()
            guessed_from = first if is_own and name not in declared and name not in given else None
            return Classes(name, markers(options, name), known, leading, guessed_from)

        self._classes = {n: classes(n) for n, role in self._roles.items() if role == "classes"}
        self._may_have_gaps = may_have_gaps(first.table, options)
        kept = *VALUE_OPTIONS, *LAYOUT_OPTIONS
        self._reading = {name: value for name in kept if (value := getattr(options, name))}
        self._reading["given_classes"] = list(given)
        self._ids = {n: Names() for n, role in self._roles.items() if role in ("client", "split")}
        self._floats = np.dtype(jax.dtypes.canonicalize_dtype(np.float64)).name
        self._collector = Collector()
        self._owners = dict.fromkeys(owners, 0)
        self._sizes: collections.Counter[object] = collections.Counter()

    def add(self, batch: Batch) -> None:
        cells = _aligned_columns(batch, self._roles, self._source, self._options)

        def convert(name: str) -> tuple[Any, ...]:
            return self._convert(name, plain(cells[name]), batch)

        converted = threaded_map(convert, cells, len(batch.table) * min(len(cells), 10))
        for name, column in self._classes.items():
            column.note_categories(cells[name], batch)
        self._check_complete(batch, {n: c[-1] for n, c in zip(cells, converted, strict=True)})
        columns = {}
        for name, (*names, values, _) in zip(cells, converted, strict=True):
            if names:
                (self._classes.get(name) or self._ids[name]).add(names[0], values)
            else:
                columns[name] = values
        before = self._collector.nbytes
        self._collector.add(columns, str(batch.source))
        self._sizes[batch.source] += self._collector.nbytes - before
        check_unpacked(batch.source, self._sizes[batch.source])
        self._owners[batch.owner] = self._owners.get(batch.owner, 0) + len(batch.table)

    def _convert(self, name: str, cells: Any, batch: Batch) -> tuple[Any, ...]:
        """Any names, then the values, then which rows have none."""
        role = self._roles[name]
        if role == "numbers":
            read = parse_numbers if is_string(cells.type) else checked_values
            values, lacking = read(cells, batch, name, self._floats)
            if (
                lacking is not None
                and not arrow()[0].types.is_floating(cells.type)
                and values.ndim == 1
            ):
                values = np.where(lacking, np.nan, values.astype(self._floats, copy=False))
            return values, lacking
        if role == "text":
            lacking = cells.is_null().to_numpy() if cells.null_count else None
            return cells.to_numpy(), lacking
        if role == "classes":
            return self._classes[name].read(cells, batch)
        return encode_ids(cells, batch, name, markers(self._options, name))

    def _check_complete(self, batch: Batch, lacking: dict[str, Any]) -> None:
        rows = {n: int(mask.argmax()) for n, mask in lacking.items() if mask is not None}
        rows = {name: row for name, row in rows.items() if name not in self._may_have_gaps}
        if not rows:
            return
        name = min(rows, key=rows.__getitem__)
        cell = batch.table[match_column(name, batch.table.column_names)][rows[name]].as_py()
        shown = f" ({cell!r})" if isinstance(cell, str) and cell.strip() else ""
        fixes = ["Fill it in"]
        if name in may_have_gaps(
            batch.table, dataclasses.replace(self._options, keep_missing=True)
        ):
            fixes.append("keep such rows with `keep_missing`")
        if not self._options.is_new_rows:
            fixes.append(
                "leave out such rows with `drop_missing`, or the column with `drop_columns`"
            )
        if shown and self._roles[name] != "numbers":
            fixes.append("list the text in `not_missing` if it is a name")
        raise ValueError(
            f"{batch.where(rows[name], name)}, has a missing value{shown}. {', or '.join(fixes)}."
        )

    def finish(self, source: object, other_splits: Iterable[Batch]) -> Contents:
        open_ended = {n: column for n, column in self._classes.items() if column.given is None}
        for batch in other_splits if open_ended else ():
            for name, column in open_ended.items():
                if own := match_column(name, batch.table.column_names):
                    column.note(plain(batch.table[own]), batch)
        by_role = {self._roles[name]: names for name, names in self._ids.items()}
        clients = by_role.get("client") or self._owners
        ids, sizes, order = grouping(clients, by_role.get("split"), self._options, source)
        columns = self._collector.finish(order, None if order is None else _taking(order))
        names = {}
        for name, column in self._classes.items():
            columns[name], names[name] = column.numbered(order, source)
        if not columns:
            raise ValueError(f"No column of {source} is left.")
        names |= {n: c for n, c in self._known.items() if self._roles.get(n) == "numbers"}
        columns = {name: columns[name] for name in self._roles if name in columns}
        fitted = (CLASS_LISTS,) if open_ended else ()
        return Contents(columns, ids, sizes, names, fitted=fitted, reading=self._reading)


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
    cleaner = Cleaner(options)

    def cleaned(batches: Iterable[Batch], cleaner: Cleaner) -> Iterator[Batch]:
        return (batch for batch in map(cleaner.clean, batches) if len(batch.table))

    first = next(cleaned(training, Cleaner(options)), None)
    table = None if first is None else Table(first, options, owners, is_own=False)
    is_empty = True
    for batch in cleaned(batches, cleaner):
        table, is_empty = table or Table(batch, options, owners, is_own=True), False
        table.add(batch)
    cleaner.check_some_row_is_left(source)
    if table is None or is_empty:
        raise ValueError(f"{source} has no rows of data.")
    contents = table.finish(source, cleaned(other_splits, Cleaner(options)))
    cleaner.warn_of_dropped_rows(source, contents)
    cleaner.warn_of_unused_label_map(source)
    return contents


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
    known = dict.fromkeys(columns)
    if options.is_new_rows:
        absent = [name for name in options.keep_columns if match_column(name, known) is None]
        if absent:
            hint = " If that is several columns, set `delimiter`." * (len(columns) == 1)
            raise ValueError(
                f"{source} lacks {listing(list(map(repr, absent)), 10)}, which the training data "
                f"had. Its columns are {listing(list(map(repr, columns)), 30)}.{hint}"
            )
    for option in ("keep_columns", "missing_values"):
        for name in (name for name in getattr(options, option) if name != ANY):
            find_column(name, known, option, source)
    if both := matching(options.keep_columns, matching(options.drop_columns, known)):
        raise ValueError(f"Column {both[0]!r} is named by `keep_columns` and by `drop_columns`.")
    if options.label_map and options.label_column is None and not options.label_among(known):
        raise ValueError("`label_map` needs `label_column`.")
    declared: list[tuple[str, Role, Any]] = [
        ("client_column", "client", [options.client_column]),
        ("split_column", "split", [options.split_column]),
        ("drop_columns", "dropped", options.drop_columns),
        ("class_columns", "classes", options.class_columns),
        ("missing_as_class", "classes", options.missing_as_class),
        ("text_columns", "text", options.text_columns),
    ]
    roles: dict[str, Role] = {}
    for option, role, names in declared:
        for name in (name for name in names if name is not None):
            if roles.setdefault(find_column(name, known, option, source), role) != role:
                raise ValueError(f"Column {name!r} is named by `{option}` and by another option.")
    if options.label_column is not None:
        label = find_column(options.label_column, columns, "label_column", source)
        if roles.get(label, "classes") != "classes":
            raise ValueError(f"Column {label!r} is named by `label_column` and by another option.")
    unread = known.keys() - set(options.columns_to_read(columns))
    return roles | dict.fromkeys(unread, "dropped")


def _inferred_role(column: Any) -> Role:
    types = arrow()[0].types
    step = -(-len(column) // _SAMPLE_ROWS)
    sample = plain(column[:0])
    if is_string(sample.type):
        sample = plain(column).take(np.arange(0, len(column), step)) if step > 1 else plain(column)
    if types.is_binary(sample.type) or types.is_large_binary(sample.type):
        return "text"
    is_category = types.is_dictionary(column.type)
    if is_string(sample.type) and (is_category or not seem_numbers(sample)):
        return "classes"
    return "numbers"


def _aligned_columns(
    batch: Batch, roles: dict[str, Role], first: object, options: Options
) -> dict[str, Any]:
    """The batch's columns by the names of the first, whatever their order and letter case."""
    own = batch.table.column_names
    names = {match_column(name, roles) or name: name for name in own}
    if len(names) < len(own):
        raise ValueError(f"Two columns of {batch.source} have the same name. Rename one.")
    wanted = [name for name, role in roles.items() if role != "dropped"]
    odd = [name for name in wanted if name not in names]
    odd += [name for name in names if name not in roles and not options.keep_columns]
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
        read_ids = functools.partial(_ids, names, options.client_column, source)
    else:
        listed = as_id_array([0 if owner is None else owner for owner in clients])
        names, ranks = np.unique(listed, return_inverse=True)
        read_ids, owners = names.view, np.repeat(ranks, list(clients.values()))
    rows = None if splits is None else _rows_of_split(splits, options, source)
    owners = owners if rows is None else owners[rows]

    def order() -> np.ndarray | None:
        if not np.any(owners[1:] < owners[:-1]):
            return rows
        return _by_owner(owners) if rows is None else rows[_by_owner(owners)]

    steps = order, read_ids, lambda: np.bincount(owners, minlength=len(names))
    ordered, ids, sizes = threaded_map(lambda step: step(), steps, len(owners))
    if splits is None:
        return ids, sizes, ordered
    return ids[sizes > 0], sizes[sizes > 0], ordered


def _by_owner(owners: np.ndarray) -> np.ndarray:
    """A stable order. Arrow sorts a small range by counting, so it is given ten bits at a time."""
    pa, pc = arrow()
    order = pc.sort_indices(pa.array(owners.astype(np.uint16) & 1023))
    for shift in range(10, int(owners.max()).bit_length(), 10):
        digits = pa.array((owners >> shift).astype(np.uint16) & 1023)
        order = order.take(pc.sort_indices(digits.take(order)))
    return order.to_numpy().view(np.int64)


def _ids(names: Any, column: str | None, source: object) -> np.ndarray:
    ids = names.to_numpy(zero_copy_only=False)
    if ids.dtype != object:
        return as_id_array(ids)
    warn_of_lookalikes(ids, f"clients in {source}")
    pa, pc = arrow()
    for name in names.filter(pc.is_in(names, pa.array([*_DOUBTFUL_IDS, column], names.type)))[:1]:
        warn(
            f"{name.as_py()!r} is read as a client in {source}. If it stands for a missing id, "
            "or repeats the header, list it in `missing_values`."
        )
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
