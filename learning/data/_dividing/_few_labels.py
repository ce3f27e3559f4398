"""Partitions in which each client sees only a few classes."""

import numpy as np

from fedjax_core._util._checks import check_integer

from .._dataset import FederatedDataset
from ._dealing import (
    checked_num_clients,
    class_indices,
    random_state,
    regroup,
    shuffled_within_groups,
)


def partition_shards(
    dataset: FederatedDataset,
    num_clients: int,
    *,
    shards_per_client: int = 2,
    label: str = "y",
    seed: int = 0,
) -> FederatedDataset:
    """Sorts the examples by label, cuts them into equal shards and deals those out at random.

    This is the "pathological non-IID" partition of McMahan et al., "Communication-Efficient
    Learning of Deep Networks from Decentralized Data", 2017. Shards differ in size by at most
    one, and a shard may straddle two classes.
    """
    each = check_integer("shards_per_client", shards_per_client, 1)
    num_clients = checked_num_clients(dataset, num_clients, each)
    classes, rng = class_indices(dataset, label), random_state(seed)
    num_shards = num_clients * each
    shard_of_rank = np.arange(len(classes)) * num_shards // len(classes)
    owners = np.empty(len(classes), np.int64)
    owners[shuffled_within_groups(classes, rng)] = (
        rng.permutation(num_shards)[shard_of_rank] // each
    )
    return regroup(dataset, owners, num_clients, rng)


def partition_labels(
    dataset: FederatedDataset,
    num_clients: int,
    *,
    labels_per_client: int,
    label: str = "y",
    seed: int = 0,
) -> FederatedDataset:
    """Gives each client examples of exactly `labels_per_client` classes.

    Classes have equally many clients, as far as their sizes allow, and each class is divided
    evenly among its clients.
    """
    each = check_integer("labels_per_client", labels_per_client, 1)
    num_clients = checked_num_clients(dataset, num_clients, each)
    classes, rng = class_indices(dataset, label), random_state(seed)
    counts = np.bincount(classes)
    wanted = np.full(num_clients, each)
    holders = _holders_by_class(counts, num_clients, each, rng)
    owners = np.empty(len(classes), np.int64)
    by_class = np.split(shuffled_within_groups(classes, rng), np.cumsum(counts)[:-1])
    for kind in rng.permutation(len(counts)):
        # Serving those who lack the most classes first always leaves enough for the later ones.
        chosen = np.argsort(rng.random_sample(num_clients) - wanted)[: holders[kind]]
        wanted[chosen] -= 1
        owners[by_class[kind]] = np.resize(chosen, counts[kind])
    return regroup(dataset, owners, num_clients, rng)


def _holders_by_class(
    counts: np.ndarray, num_clients: int, each: int, rng: np.random.RandomState
) -> np.ndarray:
    """How many clients hold each class: as even as can be, and at most one for each example."""
    most, total = np.minimum(counts, num_clients), num_clients * each
    subject = f"{num_clients} clients with `labels_per_client` {each}"
    if total < len(counts):
        raise ValueError(f"{subject} cannot hold all {len(counts)} classes. Raise either number.")
    if total > most.sum():
        raise ValueError(
            f"{subject} need more than the {len(counts)} classes offer, of which the smallest "
            f"has {counts.min()} examples. Lower either number."
        )
    kinds = np.repeat(np.arange(len(counts)), most)
    turns = np.arange(len(kinds)) - np.repeat(np.cumsum(most) - most, most)
    first = np.argsort(turns + rng.random_sample(len(turns)))[:total]
    return np.bincount(kinds[first], minlength=len(counts))
