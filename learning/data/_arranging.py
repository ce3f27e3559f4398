"""Arranging a source's columns as the `x` and `y` that models take."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from fedjax_core._util._checks import check_integer

from ._columns import describe, num_rows
from ._contents import Contents
from ._options import find_column
from ._storage import _spool
from ._storage._collector import Collector
from ._storage._memory import BLOCK_BYTES, aligned, blocks, frozen
from ._storage._threads import threaded_map

_INPUT_NAMES = ("x", "pixels", "image", "images", "img")
_MAX_CLASSES, _FEW_CLASSES = 100, 20
_CACHED_BYTES = 1 << 19


def reshaped(contents: Contents, shapes: Mapping[str, Sequence[int]], source: object) -> Contents:
    columns = dict(contents.columns)
    for name, shape in shapes.items():
        name = find_column(name, columns, "shapes", source)
        column, shape = columns[name], [check_integer("shapes", size, 1) for size in shape]
        if not isinstance(column, np.ndarray) or math.prod(column.shape[1:]) != math.prod(shape):
            raise ValueError(
                f"Column {name!r} is {describe(column)}, so it cannot have shape {shape}."
            )
        columns[name] = column.reshape(len(column), *shape)
    return dataclasses.replace(contents, columns=columns)


def with_label(
    contents: Contents, label: str, source: object, trusted: Sequence[str], is_training: bool
) -> Contents:
    """`y` is the label. `x` is the column of images if there is one, or else all the others.

    `trusted` columns hold categories, however many.
    """
    label = find_column(label, contents.columns, "label_column", source)
    y = as_classes(contents.columns[label], label)
    rest = {name: column for name, column in contents.columns.items() if name != label}
    features = {name: column for name, column in rest.items() if isinstance(column, np.ndarray)}
    if not features:
        raise ValueError(f"{source} has no column of features beside {label!r}.")
    classes = {name: names for name, names in contents.classes.items() if name != label}
    inputs = [n for n, c in features.items() if c.ndim > 2 or (c.ndim == 2 and n in _INPUT_NAMES)]
    if len(inputs) > 1:
        raise ValueError(f"Each of {inputs} could be the input. Keep one, with `drop_columns`.")
    if inputs:
        x, names = rest.pop(inputs[0]), contents.feature_names
    else:
        # A small test split has the classes of the whole source, which are no sign of ids.
        most = max(_FEW_CLASSES, num_rows(features) // 2) if is_training else _MAX_CLASSES
        guessed = {n: c for n, c in classes.items() if n in features and n not in trusted}
        _check_categories(guessed, min(most, _MAX_CLASSES), source)
        x, names = _stacked(features, classes, source)
        rest = {name: column for name, column in rest.items() if name not in features}
    if taken := {"x", "y"} & (rest.keys() | classes.keys()):
        raise ValueError(f"The name of column {taken.pop()!r} is needed. Rename or drop it.")
    if label in contents.classes:
        classes["y"] = contents.classes[label]
    return dataclasses.replace(
        contents, columns={"x": x, "y": y, **rest}, classes=classes, feature_names=names
    )


def as_classes(labels: object, name: str) -> np.ndarray:
    """One int32 a row, if the labels are whole numbers."""
    if not isinstance(labels, np.ndarray):
        raise ValueError(f"Column {name!r} holds free text, which cannot be a label.")
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.dtype == np.int32 or labels.ndim > 1:
        return labels
    collector = Collector()
    for block in blocks(labels):
        if not np.all((block == np.round(block)) & (np.abs(block.astype(float)) < 2**31)):
            return labels
        collector.add({name: block.astype(np.int32)}, name)
    return collector.finish().get(name, labels)[:]


def _check_categories(classes: Mapping[str, Sequence[str]], most: int, source: object) -> None:
    for name in classes:
        if (count := len(classes[name])) > most:
            raise ValueError(
                f"Column {name!r} of {source} has {count:,} different texts, such as "
                f"{classes[name][0][:40]!r}, so it looks like an id, a date or a note. List it in "
                "`drop_columns`, or in `class_columns` to make a feature of each text."
            )


def _stacked(
    features: Mapping[str, np.ndarray], classes: Mapping[str, Sequence[str]], source: object
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The columns side by side, with a 0 or 1 for each class of a column of classes."""
    names: list[str] = []
    places = {}
    for name, column in features.items():
        places[name] = len(names)
        if name in classes:
            names += [f"{name}={value}" for value in classes[name]]
        else:
            names += [f"{name}[{i}]" for i in range(column.shape[1])] if column.ndim > 1 else [name]
    rows, dtype = num_rows(features), jax.dtypes.canonicalize_dtype(np.float64)
    row_bytes = max(len(names), 1) * np.dtype(dtype).itemsize

    def filled(x: np.ndarray, start: int) -> np.ndarray:
        for name, column in features.items():
            values = column[start : start + len(x)]
            if name in classes:
                values = values[:, None] == np.arange(len(classes[name]))
            values = values.reshape(len(x), -1)
            x[:, places[name] : places[name] + values.shape[1]] = values
        return x

    if rows * row_bytes <= _spool.MEMORY_BYTES:
        x, step = aligned((rows, len(names)), dtype), max(_CACHED_BYTES // row_bytes, 1024)
        threaded_map(lambda i: filled(x[i : i + step], i), range(0, rows, step), rows)
        return frozen(x), tuple(names)
    collector, step = Collector(), BLOCK_BYTES // row_bytes + 1
    for start in range(0, rows, step):
        block = np.empty((min(step, rows - start), len(names)), dtype)
        collector.add({"x": filled(block, start)}, str(source))
    return collector.finish()["x"][:], tuple(names)
