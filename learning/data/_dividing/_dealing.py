"""What the partitions share."""

import math
import numbers

import numpy as np

from fedjax_core._util._checks import MAX_SEED, check_integer

from .._client_ids import stable_order
from .._dataset import FederatedDataset


def checked_num_clients(dataset: FederatedDataset, num_clients: int, min_size: int) -> int:
    check_dataset(dataset)
    num_clients = check_integer("num_clients", num_clients, 1)
    if num_clients * min_size > dataset.num_examples:
        raise ValueError(
            f"{num_clients} clients of size {min_size} or more need {num_clients * min_size} "
            f"examples, but the data set has {dataset.num_examples}. Use fewer clients."
        )
    return num_clients


def random_state(seed: int) -> np.random.RandomState:
    # RandomState, unlike Generator, promises the same stream in every release of NumPy.
    return np.random.RandomState(np.random.MT19937(check_integer("seed", seed, 0, MAX_SEED)))


def class_indices(dataset: FederatedDataset, label: str) -> np.ndarray:
    columns = dataset._contents.columns
    if label not in columns:
        raise ValueError(f"`label` must be one of the columns {list(columns)}, but got {label!r}.")
    labels = columns[label][:]
    if labels.ndim != 1:
        raise ValueError(
            f"Column {label!r} must hold one class a row, but its rows have shape "
            f"{labels.shape[1:]}. Name a column of classes with `label`."
        )
    values, classes = np.unique(labels, return_inverse=True)
    if labels.dtype.kind not in "biuO":
        not_whole = values[~np.isfinite(values) | (values != np.round(values))]
        if len(not_whole):
            raise ValueError(
                f"Column {label!r} must hold classes, which are whole numbers, but holds "
                f"{not_whole[0]!s}. Name a column of classes with `label`."
            )
    return classes


def shuffled_within_groups(groups: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Returns row numbers sorted by group, in random order within each group."""
    rows = rng.permutation(len(groups))
    return rows[stable_order(groups[rows])]


def regroup(
    dataset: FederatedDataset, owners: np.ndarray, num_clients: int, rng: np.random.RandomState
) -> FederatedDataset:
    sizes = np.bincount(owners, minlength=num_clients)
    order = shuffled_within_groups(owners, rng)
    ids = np.arange(num_clients, dtype=np.int64)
    return dataset._with(dataset._contents.regrouped(ids, sizes, order))


def check_dataset(dataset: FederatedDataset, verb: str = "partitioned") -> None:
    if not isinstance(dataset, FederatedDataset):
        raise TypeError(
            f"Only a FederatedDataset can be {verb}, but got {type(dataset).__name__}. "
            "To pool plain columns, pass FederatedDataset.from_clients({0: columns})."
        )


def check_number(name: str, value: float, *, may_be_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, but got {value!r}.")
    if not (0 < value < math.inf or (may_be_zero and value == 0)):
        least = "at least 0" if may_be_zero else "positive"
        raise ValueError(f"`{name}` must be {least} and finite, but got {value}.")
    return float(value)
