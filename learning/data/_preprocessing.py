"""Prepares a data set for a model: test splits, scaling, and `x` and `y`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from fedjax_core._util._checks import check_between, check_integer

from ._columns import Collector, describe, num_rows
from ._contents import SCALING, Contents, filtered
from ._dataset import FederatedDataset
from ._partitions import check_dataset, random_state, shuffled_within_groups
from ._sources import LEAST_LIMIT, MAX_RATIO, find_column
from ._storage import (
    BLOCK_BYTES,
    aligned,
    blocks,
    frozen,
    memory_budget,
    row_bytes,
    threaded_map,
)

Pair = tuple[FederatedDataset, FederatedDataset]

_INPUT_NAMES = ("x", "pixels", "image", "images", "img")
_MAX_CATEGORIES, _FEW_CATEGORIES = 100, 20
_CACHED_BYTES = 1 << 19


def split_clients(dataset: FederatedDataset, test_fraction: float = 0.2, *, seed: int = 0) -> Pair:
    """Returns `(train, test)` with different clients, and at least one in each."""
    fraction, count = _checked_fraction(dataset, test_fraction), len(dataset)
    if count < 2:
        raise ValueError("split_clients needs two clients or more. Use split_examples.")
    held_out = min(max(round(fraction * count), 1), count - 1)
    ids = dataset.client_ids[random_state(seed).permutation(count)]
    return dataset.select(ids[held_out:]), dataset.select(ids[:held_out])


def split_examples(dataset: FederatedDataset, test_fraction: float = 0.2, *, seed: int = 0) -> Pair:
    """Returns `(train, test)` with the same clients, holding out random examples of each.

    A client's share is rounded up or down at random, and it keeps at least one example to train
    on. Rows keep their order.
    """
    fraction, rng = _checked_fraction(dataset, test_fraction), random_state(seed)
    sizes = dataset.sizes
    if sizes.max() < 2:
        raise ValueError("split_examples needs a client with two examples. Use split_clients.")
    held_out = np.floor(fraction * sizes + rng.random_sample(len(sizes))).astype(np.int64)
    held_out = np.minimum(held_out, np.maximum(sizes - 1, 0))
    if not held_out.any():
        held_out[sizes.argmax()] = 1
    owners = np.repeat(np.arange(len(sizes)), sizes)
    ranks = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
    is_test = np.zeros(len(owners), bool)
    is_test[shuffled_within_groups(owners, rng)] = ranks < held_out[owners]
    train, test = (dataset._with(filtered(dataset._contents, m)) for m in (~is_test, is_test))
    return train, test


def _checked_fraction(dataset: FederatedDataset, fraction: float) -> float:
    check_dataset(dataset, "split")
    check_between(0, 1, "()", test_fraction=fraction)
    return float(fraction)


def standardize(train: FederatedDataset, test: FederatedDataset, *, column: str = "x") -> Pair:
    """Gives each feature mean 0 and deviation 1 in `train`, and scales `test` in the same way.

    The statistics are pooled over all the training clients, and no privacy guarantee covers
    them, as the results' `fitted` records. A constant feature is only centred.
    """
    values, other = (_features(dataset, column) for dataset in (train, test))
    same_classes = all(test.classes.get(name, own) == own for name, own in train.classes.items())
    same_names = train.feature_names == test.feature_names
    if not (same_classes and same_names and values.shape[1:] == other.shape[1:]):
        raise ValueError(
            f"`test` has other features in {column!r}, or other classes, than `train`. "
            "Load the test data with classes=train.classes, and the same columns in the same order."
        )
    mean, scale = moments(values, column)

    def scaled(dataset: FederatedDataset) -> FederatedDataset:
        columns = dataset.map(
            lambda rows: rows | {column: (rows[column] - mean) / scale},
            batch_size=BLOCK_BYTES // max(row_bytes(values), 1) + 1,
        )._contents.columns
        contents = dataclasses.replace(dataset._contents, columns=columns)
        return dataset._with(contents.with_fitted(SCALING))

    return scaled(train), scaled(test)


def moments(values: np.ndarray, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean, and its deviation or else 1."""
    # Measured from the first row, a constant feature has a deviation of exactly 0.
    origin = values[0].astype(np.float64)
    mean = origin + sum((block - origin).sum(axis=0) for block in blocks(values)) / len(values)
    squares = sum(np.square(block - mean).sum(axis=0) for block in blocks(values))
    if not np.isfinite(squares).all():
        raise ValueError(
            f"Column {column!r} holds NaN or Inf, so it cannot be standardised. "
            "`Preprocessing` fills in a table's missing values."
        )
    return mean, np.where(squares > 0, np.sqrt(squares / len(values)), 1)


def _features(dataset: FederatedDataset, column: str) -> np.ndarray:
    check_dataset(dataset, "standardised")
    values = dataset._contents.columns.get(column)
    if not isinstance(values, np.ndarray) or not len(values):
        raise ValueError(f"`column` must name a column of numbers, but got {column!r}: {dataset}.")
    return values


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
    reading = contents.reading
    if inputs:
        x, names = rest.pop(inputs[0]), contents.feature_names
    else:
        # A small test split has the classes of the whole source, which are no sign of ids.
        most = max(_FEW_CATEGORIES, num_rows(features) // 2) if is_training else _MAX_CATEGORIES
        guessed = {n: c for n, c in classes.items() if n in features and n not in trusted}
        _check_categories(guessed, min(most, _MAX_CATEGORIES), source)
        x, names = stacked(features, classes, source)
        reading = {**reading, "columns": list(features)}
        rest = {name: column for name, column in rest.items() if name not in features}
    if taken := {"x", "y"} & (rest.keys() | classes.keys()):
        raise ValueError(f"The name of column {taken.pop()!r} is needed. Rename or drop it.")
    if label in contents.classes:
        classes["y"] = contents.classes[label]
    columns = {"x": x, "y": y, **rest}
    return dataclasses.replace(
        contents, columns=columns, classes=classes, feature_names=names, reading=reading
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


def stacked(
    features: Mapping[str, np.ndarray], classes: Mapping[str, Sequence[str]], source: object
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The columns side by side, with a 0 or 1 for each class of a column of classes.

    A missing class gives NaN for each.
    """
    names: list[str] = []
    places = {}
    for name, column in features.items():
        places[name] = len(names)
        if name in classes:
            names += [f"{name}={value}" for value in classes[name]]
        else:
            names += [f"{name}[{i}]" for i in range(column.shape[1])] if column.ndim > 1 else [name]
    rows, dtype = num_rows(features), jax.dtypes.canonicalize_dtype(np.float64)
    width = max(len(names), 1) * np.dtype(dtype).itemsize

    if rows * width > max(LEAST_LIMIT, MAX_RATIO * sum(c.nbytes for c in features.values())):
        widest = max(features, key=lambda name: len(classes.get(name, ())))
        raise ValueError(
            f"With a feature for each class of column {widest!r}, {source} would take "
            f"{rows * width:,} bytes, over the limit of {LEAST_LIMIT >> 30} GiB and "
            f"{MAX_RATIO} times its columns. List that column in `drop_columns`."
        )

    def filled(x: np.ndarray, start: int) -> np.ndarray:
        for name, column in features.items():
            values = column[start : start + len(x)]
            if name in classes:
                codes, values = values, values[:, None] == np.arange(len(classes[name]))
                values = np.where(codes[:, None] < 0, np.nan, values) if codes.min() < 0 else values
            values = values.reshape(len(x), -1)
            x[:, places[name] : places[name] + values.shape[1]] = values
        return x

    if rows * width <= memory_budget():
        x, step = aligned((rows, len(names)), dtype), max(_CACHED_BYTES // width, 1024)
        threaded_map(lambda i: filled(x[i : i + step], i), range(0, rows, step), rows)
        return frozen(x), tuple(names)
    collector, step = Collector(), BLOCK_BYTES // width + 1
    for start in range(0, rows, step):
        block = np.empty((min(step, rows - start), len(names)), dtype)
        collector.add({"x": filled(block, start)}, str(source))
    return collector.finish()["x"][:], tuple(names)
