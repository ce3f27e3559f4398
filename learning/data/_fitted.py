"""Preprocessing that is fitted on a table's training rows, and kept for test rows and new rows."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_core._util._files import replacing

from ._columns import Collector
from ._contents import SCALING, UNRECORDED, Contents
from ._dataset import FederatedDataset
from ._display import listing
from ._folder import read_versioned
from ._header import NoHeader
from ._load import printable_errors, read, source_name
from ._partitions import check_dataset
from ._preprocessing import moments, stacked
from ._sources import (
    ANY,
    LAYOUT_OPTIONS,
    TEXT_FILE_OPTIONS,
    VALUE_OPTIONS,
    Options,
    find_column,
    match_column,
    matching,
    warn,
)
from ._storage import blocks

IMPUTATION = "the means and most common classes that fill in missing values"
_FORMAT, _VERSION = "fedjax-core preprocessing", 1


@dataclasses.dataclass(frozen=True, repr=False)
class Preprocessing:
    """Fills in, encodes and scales a table's features, by what its training rows held.

    A missing number becomes its column's mean, and a missing class the most common one. A class
    that no training row had sets none of its column's features, with a warning. Then each
    feature is scaled to mean 0 and deviation 1. Make one with `fit` or `load`.

    >>> from fedjax_core.learning import data
    >>> table = {"site": ["a", "a", "b"], "age": [20, None, 40], "ill": ["no", "yes", "no"]}
    >>> train = data.load(table, client_column="site", label_column="ill", keep_missing=True)
    >>> preprocessing = Preprocessing.fit(train)
    >>> preprocessing.fills, preprocessing.classes
    ((30.0,), {'y': ('no', 'yes')})
    >>> preprocessing.read({"note": ["new"], "age": [None]}).tolist()
    [[0.0]]

    Attributes:
      columns: The columns of the table that the features are made from.
      classes: The classes of each such column of categories, and under "y" those of the label.
      feature_names: What each entry of `x` is.
      fills: For each feature, the value in place of a missing one, before scaling.
      means: For each feature, what is subtracted.
      scales: For each feature, what it is then divided by.
      shape: The shape of one example's `x`.
      reading: The keywords of `load` that also hold for new rows.
    """

    columns: tuple[str, ...]
    classes: dict[str, tuple[str, ...]]
    feature_names: tuple[str, ...]
    fills: tuple[float, ...]
    means: tuple[float, ...]
    scales: tuple[float, ...]
    shape: tuple[int, ...]
    reading: dict[str, Any]

    @classmethod
    def fit(
        cls, train: FederatedDataset, *, classes: Mapping[str, Sequence[str]] | None = None
    ) -> Preprocessing:
        """Fits it on every row of `train`, which `data.load` made with a `label_column`.

        The statistics are pooled over the clients without noise, as `fitted` then records.

        Args:
          train: The training rows alone. To leave a client out, pass a `select` of the others.
          classes: Class lists to use as they are, by column. Those of "y" name the labels, so
            `{"y": ["-1", "1"]}` numbers these from 0. By default a feature has the classes that
            its rows hold or that `data.load` was given, and the label has those of `train`.
        """
        contents, x = _checked(train, "train")
        names, owners = contents.feature_names, _owners(contents)
        lists = {name: contents.classes[name] for name in dict.fromkeys(owners.values())}
        counts = sum(np.count_nonzero(~np.isnan(block), axis=0) for block in blocks(x))
        sums = sum(np.nansum(block, axis=0, dtype=np.float64) for block in blocks(x))
        totals = dict(zip(names, np.ravel(sums).tolist(), strict=True))
        fills = {n: totals[n] / k for n, k in zip(names, np.ravel(counts), strict=True) if k}
        public = matching(contents.reading.get("given_classes", ()), lists)
        for column in lists.keys() - public:
            lists[column] = tuple(c for c in lists[column] if totals[f"{column}={c}"])
        for name, given in Options(classes=classes).classes.items():  # type: ignore[union-attr]
            lists[find_column(name, {*lists, "y"}, "classes", "`train`")] = tuple(given)
        labels = lists.pop("y", contents.classes.get("y"))

        features: dict[str, float] = {}
        for column in dict.fromkeys(owners.get(name, name) for name in names):
            if column in lists:
                own = [f"{column}={name}" for name in lists[column]]
                usual = max(own, key=lambda name: totals.get(name, 0), default=None)
                features |= {name: float(name == usual) for name in own}
            elif column in fills:
                features[column] = float(fills[column])
        columns = contents.reading.get("columns") or [owners.get(name, name) for name in names]
        used = {c: None for c in columns if lists.get(c) or {c, f"{c}[0]"} & features.keys()}
        if not used:
            raise ValueError("No training row has a value in any column of features.")
        if unused := [repr(column) for column in dict.fromkeys(columns) if column not in used]:
            warn(f"No training row has a value in {listing(unused, 10)}, so that is left out.")
        if x.ndim > 2 and len(features) != len(names):
            raise ValueError(f"The training rows give too few features for shape {x.shape[1:]}.")

        unscaled = cls(
            tuple(used),
            {name: lists[name] for name in lists if name in used}
            | ({"y": labels} if labels else {}),
            tuple(features),
            tuple(features.values()),
            (0.0,) * len(features),
            (1.0,) * len(features),
            x.shape[1:] if x.ndim > 2 else (len(features),),
            _rules(contents.reading, list(used)),
        )
        statistics = moments(unscaled._features(x, contents, "`train`"), "x")
        means, scales = (tuple(values.ravel().tolist()) for values in statistics)
        return dataclasses.replace(unscaled, means=means, scales=scales)

    def apply(self, dataset: FederatedDataset) -> FederatedDataset:
        """Prepares training or test rows. Their columns and classes are matched by name."""
        contents, x = _checked(dataset, "dataset")
        columns = {**contents.columns, "x": self._features(x, contents, "the data set")}
        if "y" in self.classes:
            columns["y"] = self._labels(dataset.columns["y"], contents.classes.get("y"))
        has_gaps = contents.reading.get("keep_missing") or self.reading.get("keep_missing")
        fitted = [IMPUTATION] * bool(has_gaps) + [SCALING]
        classes = {n: c for n, c in contents.classes.items() if n in columns} | self.classes
        prepared = dataclasses.replace(
            contents, columns=columns, classes=classes, feature_names=self.feature_names
        )
        return dataset._with(prepared.with_fitted(*fitted))

    def read(self, source: Any, **keywords: Any) -> np.ndarray:
        """Reads new rows, and returns their `x`: one row for each of theirs, in their order.

        The columns may be in any order, and all but `columns` are ignored. One that is absent is
        an error. So is a missing value, unless the training rows were read with `keep_missing`.
        A file without a header is taken to have the training file's `column_names`. An empty line
        is no row, unless the file has one column and more rows follow.

        Args:
          source: A table as for `data.load`, or a mapping from each column to its values.
          **keywords: `keep_missing`, or the keywords of `data.load` that describe a text file.
        """
        if unknown := keywords.keys() - {"keep_missing", *TEXT_FILE_OPTIONS}:
            raise TypeError(f"read takes `keep_missing` and {TEXT_FILE_OPTIONS}, not {unknown}.")
        rules = {name: self.reading[name] for name in VALUE_OPTIONS if name in self.reading}
        classes = {name: names for name, names in self.classes.items() if name != "y"}
        options = Options(keep_columns=self.columns, classes=classes, **rules)
        with printable_errors():
            contents = self._new_rows(source, options, keywords)._contents
            where = source_name(source)
            own = {n: find_column(n, contents.columns, "columns", where) for n in self.columns}
            lists = {n: contents.classes[own[n]] for n in own if n in classes}
            x, names = stacked({n: contents.columns[own[n]][:] for n in own}, lists, where)
            new = dataclasses.replace(contents, columns={}, classes=lists, feature_names=names)
            return self._features(x, new, where)

    def _new_rows(
        self, source: Any, options: Options, keywords: Mapping[str, Any]
    ) -> FederatedDataset:
        """The table as it is read. Without a header, it has the training file's layout."""
        given = {name: value for name, value in keywords.items() if value is not None}
        layout = {name: self.reading[name] for name in LAYOUT_OPTIONS if name in self.reading}
        options = dataclasses.replace(options, allows_new_classes=True, is_new_rows=True, **given)
        try:
            return read(source, options)
        except NoHeader:
            if "column_names" not in layout:
                raise
            return read(source, dataclasses.replace(options, **layout | given))

    def _features(self, x: np.ndarray, contents: Contents, source: str) -> np.ndarray:
        """`x` with our features in place of those of `contents`, filled in and scaled."""
        theirs, ours = _owners(contents), _owners(self)
        place = {name: i for i, name in enumerate(contents.feature_names)}
        first = {column: place[name] for name, column in reversed(theirs.items())}
        numbers = dict.fromkeys(name for name in place if name not in theirs)
        places, is_absent, known = [], [], set()
        for name in self.feature_names:
            column = match_column(ours.get(name, name), first if name in ours else numbers)
            if column is None:
                kind = "classes" if name in ours else "numbers"
                raise ValueError(
                    f"The training data had {kind} in column {ours.get(name, name)!r}, but "
                    f"{source} has no such column of {kind}."
                )
            known.add(own := column + name[len(ours.get(name, name)) :])
            # Where a class is absent, any other of its column shows which rows are missing.
            places.append(place[own] if own in place else first[column])
            is_absent.append(own not in place)
        used = set(matching(self.columns, first))
        unseen = [name for name in theirs if name not in known and theirs[name] in used]
        unseen_places, counts = [place[name] for name in unseen], np.zeros(len(unseen), int)
        fills, means, scales = map(np.array, (self.fills, self.means, self.scales))
        factors = np.where(is_absent, 0, 1).astype(x.dtype)

        def prepare(block: np.ndarray) -> np.ndarray:
            block = block.reshape(len(block), -1)
            counts[:] += np.count_nonzero(block[:, unseen_places] == 1, axis=0)
            block = block.take(places, axis=1) * factors
            np.copyto(block, fills, casting="same_kind", where=np.isnan(block))
            return ((block - means) / scales).reshape(-1, *self.shape)

        prepared = _by_blocks(prepare, x)
        if found := [f"{name!r} ({n:,})" for name, n in zip(unseen, counts, strict=True) if n]:
            warn(
                f"Some rows of {source} hold a class that no training row had, and so count as "
                f"none of that column's classes: {listing(found, 10)}."
            )
        return prepared

    def _labels(self, y: np.ndarray, names: Sequence[str] | None) -> np.ndarray:
        number = {name: i for i, name in enumerate(self.classes["y"])}
        values = np.unique(y)
        # Hugging Face gives unlabelled rows -1, which must not count from the end.
        found = [names[v] if names and 0 <= v < len(names) else str(v) for v in values.tolist()]
        if unknown := [name for name in found if name not in number]:
            raise ValueError(
                f"The label {unknown[0]!r} is not among the classes {list(number)[:20]}. To "
                "rename it, read the table with `label_map`."
            )
        numbers = np.array([number[name] for name in found], np.int32)
        return _by_blocks(lambda block: numbers[np.searchsorted(values, block)], y)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file, all or nothing, in place of any that is there."""
        fields = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}
        with replacing(Path(path).expanduser()) as partial:
            partial.write_text(json.dumps(fields, indent=2, allow_nan=False) + "\n", newline="\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Preprocessing:
        """Reads what `save` wrote."""
        file = Path(path).expanduser()
        with printable_errors():
            return read_versioned(file, _FORMAT, _VERSION, cls._from_fields, f"{file} is damaged")

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Preprocessing:
        names, shape = tuple(map(str, fields["feature_names"])), tuple(map(int, fields["shape"]))
        fills, means, scales = (tuple(map(float, fields[n])) for n in ("fills", "means", "scales"))
        if {len(fills), len(means), len(scales), math.prod(shape), len({*names})} != {len(names)}:
            raise ValueError("its lists differ in length, or repeat a feature")
        if not np.isfinite([fills, means, scales]).all() or min(*scales, *shape) <= 0:
            raise ValueError("a number is out of range")
        columns = tuple(map(str, fields["columns"]))
        classes = {name: tuple(map(str, c)) for name, c in fields["classes"].items()}
        Options(**fields["reading"])
        return cls(columns, classes, names, fills, means, scales, shape, fields["reading"])

    def __repr__(self) -> str:
        return f"Preprocessing(columns=[{listing(list(map(repr, self.columns)), 10)}])"


def can_be_fitted(dataset: FederatedDataset) -> bool:
    """Whether `x` holds the columns of a table as they were read."""
    return bool(dataset.feature_names) and not {SCALING, UNRECORDED} & set(dataset.fitted)


def _checked(dataset: FederatedDataset, name: str) -> tuple[Contents, np.ndarray]:
    check_dataset(dataset, "preprocessed")
    if not (can_be_fitted(dataset) and dataset.num_examples):
        raise ValueError(
            f"`{name}` must have rows of a table, read with `label_column` and not scaled since, "
            f"but is {dataset}."
        )
    names = collections.Counter(dataset.feature_names)
    if len(names) < len(dataset.feature_names):
        raise ValueError(f"Two features are named {names.most_common(1)[0][0]!r}. Rename a column.")
    return dataset._contents, dataset._contents.columns["x"][:]


def _owners(table: Contents | Preprocessing) -> dict[str, str]:
    """The column of each feature that stands for a class."""
    names = set(table.feature_names)
    features = (
        (f"{column}={c}", column) for column in table.classes for c in table.classes[column]
    )
    return {name: column for name, column in features if name in names}


def _rules(reading: Mapping[str, Any], columns: list[str]) -> dict[str, Any]:
    """What holds for new rows, which have these columns and perhaps no others."""
    rules = {name: reading[name] for name in (*VALUE_OPTIONS, *LAYOUT_OPTIONS) if name in reading}
    if codes := rules.get("missing_values"):
        rules["missing_values"] = {n: codes[n] for n in codes if n == ANY or matching([n], columns)}
    if "missing_as_class" in rules:
        rules["missing_as_class"] = matching(rules["missing_as_class"], columns)
    return json.loads(json.dumps(rules))


def _by_blocks(function: Callable[[np.ndarray], np.ndarray], array: np.ndarray) -> np.ndarray:
    collector = Collector()
    for block in blocks(array):
        collector.add({"x": function(block)}, "the prepared rows")
    return collector.finish()["x"][:]
