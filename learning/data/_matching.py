"""Deals a test set to the clients of a training set."""

import numpy as np

from ._dataset import FederatedDataset
from ._partitions import check_dataset, random_state, shuffled_within_groups


def partition_like(
    dataset: FederatedDataset, train: FederatedDataset, *, label: str | None = "y", seed: int = 0
) -> FederatedDataset:
    """Deals the examples to the clients of `train`, so that each gets its own mix of classes.

    A client's share of each class is its share in `train`, to within one example. A class that
    `train` lacks is dealt in proportion to the clients' sizes. No example is left out.

    Args:
      dataset: Its examples are pooled, whoever owns them.
      train: Has the clients.
      label: The column of classes. `None` goes by the clients' sizes alone.
      seed: The same seed gives the same partition.
    """
    check_dataset(dataset)
    check_dataset(train, "matched")
    if train.num_examples == 0:
        raise ValueError("`train` has no examples, so its clients have no shares.")
    rng, (theirs, own) = random_state(seed), (_labels(x, label) for x in (train, dataset))
    if label and dataset.classes.get(label) != train.classes.get(label):
        raise ValueError(f"The classes of {label!r} differ. Load both with classes=train.classes.")
    holders = np.repeat(np.arange(train.num_clients), train.sizes)
    by_class, owners = np.argsort(theirs, kind="stable"), np.zeros(len(own), np.int64)
    values, classes, counts = np.unique(own, return_inverse=True, return_counts=True)
    starts, ends = (np.searchsorted(theirs[by_class], values, side) for side in ("left", "right"))
    groups = np.split(shuffled_within_groups(classes, rng), np.cumsum(counts)[:-1])
    for rows, start, end in zip(groups, starts, ends, strict=False):
        # Evenly spaced picks among the class's training rows, which run client after client.
        pool = holders[by_class[start:end]] if end > start else holders
        places = (np.arange(len(rows)) * len(pool) + rng.randint(len(pool))) // len(rows)
        owners[rows] = pool[places]
    sizes, order = np.bincount(owners, minlength=len(train)), shuffled_within_groups(owners, rng)
    return dataset._with(dataset._contents.regrouped(train.client_ids, sizes, order))


def _labels(data: FederatedDataset, label: str | None) -> np.ndarray:
    if label is None:
        return np.zeros(data.num_examples, int)
    column = data._contents.columns.get(label)
    if column is None or (labels := column[:]).ndim != 1 or labels.dtype.kind not in "biuO":
        raise ValueError(
            f"Both data sets need a column {label!r} with one class a row. Name another with "
            "`label`, or give label=None to go by the clients' sizes."
        )
    return labels
