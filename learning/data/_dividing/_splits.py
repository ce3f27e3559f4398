"""Holding out test data, and scaling it as the training data is scaled."""

import dataclasses

import numpy as np

from .._dataset import FederatedDataset
from .._storage._memory import BLOCK_BYTES, blocks, row_bytes
from .._transforms import filtered
from ._dealing import check_dataset, check_number, random_state, shuffled_within_groups

Pair = tuple[FederatedDataset, FederatedDataset]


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
    if check_number("test_fraction", fraction) >= 1:
        raise ValueError(f"`test_fraction` must be below 1, but got {fraction}.")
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
    # Measured from the first row, a constant feature has a deviation of exactly 0.
    origin = values[0].astype(np.float64)
    mean = origin + sum((block - origin).sum(axis=0) for block in blocks(values)) / len(values)
    squares = sum(np.square(block - mean).sum(axis=0) for block in blocks(values))
    if not np.isfinite(squares).all():
        raise ValueError(f"Column {column!r} holds NaN or Inf, so it cannot be standardised.")
    scale = np.where(squares > 0, np.sqrt(squares / len(values)), 1)

    def scaled(dataset: FederatedDataset) -> FederatedDataset:
        columns = dataset.map(
            lambda rows: rows | {column: (rows[column] - mean) / scale},
            batch_size=BLOCK_BYTES // max(row_bytes(values), 1) + 1,
        )._contents.columns
        contents = dataclasses.replace(dataset._contents, columns=columns)
        return dataset._with(contents.with_fitted("the features' means and deviations"))

    return scaled(train), scaled(test)


def _features(dataset: FederatedDataset, column: str) -> np.ndarray:
    check_dataset(dataset, "standardised")
    values = dataset._contents.columns.get(column)
    if not isinstance(values, np.ndarray) or not len(values):
        raise ValueError(f"`column` must name a column of numbers, but got {column!r}: {dataset}.")
    return values
