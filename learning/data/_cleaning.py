"""Applies the user's rules to a table's rows: codes for a missing value, labels, and dropping."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ._categories import encode_ids, hugging_face_classes
from ._cells import MISSING, Batch, arrow, as_mask, is_image, is_string, numbers_in, plain
from ._contents import Contents
from ._display import listing
from ._sources import ANY, Options, matching, warn

MISSING_CLASS = "missing"


def markers(options: Options, column: str) -> list[str]:
    """The texts that mean a missing value in this column."""
    classes = options.given_classes(column) or ()
    return [text for text in MISSING if text not in (*options.not_missing, *classes)]


def may_have_gaps(table: Any, options: Options) -> set[str]:
    """The columns whose missing values are kept: features with one number or class a row."""
    if not options.keep_missing:
        return set()
    names, types = table.column_names, arrow()[0].types
    owners = [options.client_column, options.split_column, options.label_among(names)]
    needed = matching([*owners, *options.text_columns], names)
    kinds = (getattr(kind, "storage_type", kind) for kind in table.schema.types)
    return {n for n, k in zip(names, kinds, strict=True) if not types.is_nested(k)} - {*needed}


class Cleaner:
    """Cleans batches before anything else looks at them, and counts the rows that it drops."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._rows = self._dropped = 0
        self._causes: collections.Counter[str] = collections.Counter()
        self._clients: set[Any] = set()
        self._has_named_label = False

    def clean(self, batch: Batch) -> Batch:
        options, table = self._options, batch.table
        rules = options.missing_values, options.missing_as_class, options.label_map
        if any(rules) and len(set(names := table.column_names)) == len(names):
            columns = dict(zip(names, table.columns, strict=True))
            label = options.label_among(names)
            for name in options.columns_to_read(names):
                columns[name] = self._rewritten(columns[name], name, name == label, batch)
            table = arrow()[0].table(columns, metadata=table.schema.metadata)
            batch = dataclasses.replace(batch, table=table)
        return self._complete_rows(batch) if options.drop_missing else batch

    def _rewritten(self, column: Any, name: str, is_label: bool, batch: Batch) -> Any:
        (pa, pc), options, cells = arrow(), self._options, plain(column)
        codes = [
            code
            for key, codes in options.missing_values.items()
            if key == ANY or matching([key], [name])
            for code in codes
        ]
        if codes and (is_code := _is_among(cells, codes, batch.decimal)).any():
            cells = pc.if_else(is_code, None, cells)
            column = pc.dictionary_encode(cells) if pa.types.is_dictionary(column.type) else cells
        if options.label_map and is_label:
            lacking = is_missing(cells, markers(options, name))
            # Hugging Face stores the numbers of the classes that the user knows by name.
            known = hugging_face_classes(batch.table.schema).get(name, ())
            stored = {old: str(i) for i, old in enumerate(known) if not old.isdecimal()}
            labels = {stored.get(old, old): new for old, new in options.label_map.items()}
            olds = [old for old in labels if old != ANY]
            self._has_named_label |= bool(_is_among(cells, olds, batch.decimal).any())
            column = cells = _mapped(cells, lacking, labels, batch.decimal)
        if matching(options.missing_as_class, [name]):
            lacking = is_missing(cells, markers(options, name))
            column = pc.if_else(lacking, MISSING_CLASS, cells.cast(pa.string()))
        return column

    def _complete_rows(self, batch: Batch) -> Batch:
        options, table = self._options, batch.table
        names, is_dropped = table.column_names, np.zeros(len(table), bool)
        checked = set(options.columns_to_read(names)) - may_have_gaps(table, options)
        texts = matching(options.text_columns, names)
        for name, cells in zip(names, table.columns, strict=True):
            if name in checked:
                lacking = is_missing(plain(cells), [] if name in texts else markers(options, name))
                self._causes[name] += int(lacking.sum())
                is_dropped |= lacking
        self._rows += len(table)
        if not is_dropped.any():
            return batch
        self._dropped += int(is_dropped.sum())
        self._clients.add(batch.owner)
        for name in matching([options.client_column], names):
            cells = plain(table[name]).filter(is_dropped)
            ids, codes, unnamed = encode_ids(cells, batch, name, markers(options, name))
            named = codes if unnamed is None else codes[~unnamed]
            self._clients.update(ids.take(np.unique(named)).to_pylist())
        kept = np.flatnonzero(~is_dropped)
        return dataclasses.replace(
            batch, table=table.take(kept), row_number=lambda row: batch.row_number(int(kept[row]))
        )

    def check_some_row_is_left(self, source: object) -> None:
        if self._dropped and self._dropped == self._rows:
            raise ValueError(f"{source} has no row without a missing value. {self._advice()}")

    def warn_of_dropped_rows(self, source: object, contents: Contents) -> None:
        if self._dropped:
            left = contents.client_ids[contents.sizes > 0].tolist()
            lost = sorted(self._clients - {None, *left}, key=str)
            clients = f" No row is left of the clients {listing(list(map(repr, lost)), 10)}."
            warn(
                f"Left out {self._dropped:,} of the {self._rows:,} rows of {source}, which lack a "
                f"value.{clients if lost else ''} {self._advice()}"
            )

    def warn_of_unused_label_map(self, source: object) -> None:
        labels = self._options.label_map
        if ANY in labels and not self._has_named_label:
            warn(
                f"No label of {source} is spelled as `label_map` names it, so every row gets "
                f"the label {labels[ANY]!r}."
            )

    def _advice(self) -> str:
        causes = [f"{name!r} ({n:,})" for name, n in self._causes.most_common() if n]
        advice = " To keep rows with gaps in their features, use `keep_missing`."
        return f"The gaps are in {listing(causes, 5)}.{advice * (not self._options.keep_missing)}"


def is_missing(cells: Any, texts: list[str]) -> np.ndarray:
    """Which rows are null, NaN or one of `texts`, or hold a list with such an item."""
    pa, pc = arrow()
    if isinstance(cells.type, pa.FixedShapeTensorType):
        cells = cells.combine_chunks().storage
    if is_image(cells.type):
        cells = pc.struct_field(cells, "bytes")
    lacking = np.array(as_mask(cells.is_null(nan_is_null=True)))
    if is_string(cells.type):
        lacking |= as_mask(pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(texts, cells.type)))
    elif hasattr(cells.type, "value_field"):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(cells)), lengths)
        lacking[rows[is_missing(pc.list_flatten(cells), [])]] = True
    return lacking


def _is_among(cells: Any, codes: Iterable[str], decimal: str | None) -> np.ndarray:
    """Numbers are compared by their values, so -9999 also finds -9999.0."""
    pa, pc = arrow()
    found, numbers = np.zeros(len(cells), bool), []
    for code in codes:
        with contextlib.suppress(ValueError):
            numbers.append(float(code))
    if pa.types.is_boolean(cells.type):
        cells, codes = cells.cast(pa.string()), [code.lower() for code in codes]
    if is_string(cells.type):
        found |= as_mask(pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(codes, cells.type)))
    if numbers and (values := numbers_in(cells, decimal)) is not None:
        found |= np.isin(values, np.array(numbers, values.dtype))
    return found


def _mapped(cells: Any, lacking: np.ndarray, labels: Mapping[str, str], decimal: str | None) -> Any:
    pa, pc = arrow()
    mapped = cells.cast(pa.string())
    if ANY in labels:
        mapped = pc.if_else(lacking, mapped, labels[ANY])
    for new in dict.fromkeys(labels.values()):
        olds = [old for old in labels if labels[old] == new and old != ANY]
        mapped = pc.if_else(_is_among(cells, olds, decimal), new, mapped)
    return mapped
