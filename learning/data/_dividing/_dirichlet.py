"""The Dirichlet partition, which skews labels and sizes together."""

import numpy as np

from fedjax_core._util._checks import check_integer

from .._dataset import FederatedDataset
from ._dealing import (
    check_number,
    checked_num_clients,
    class_indices,
    random_state,
    regroup,
    shuffled_within_groups,
)


def partition_dirichlet(
    dataset: FederatedDataset,
    num_clients: int,
    *,
    alpha: float,
    label: str = "y",
    min_size: int = 1,
    seed: int = 0,
) -> FederatedDataset:
    """Deals all the examples to clients 0 to `num_clients - 1`, with skewed labels and sizes.

    Each class is divided among the clients in shares drawn from a symmetric Dirichlet
    distribution. Clients left short of `min_size` are then topped up from the others, where
    drawing again until all are large enough might never end.

    Args:
      dataset: Its examples are pooled, whoever owns them.
      num_clients: The number of clients to make.
      alpha: The concentration for each client. Near 0 a class goes to a single client; a large
        value divides it evenly.
      label: The column of classes.
      min_size: The fewest examples that a client gets. It may be 0.
      seed: The same seed gives the same partition.
    """
    min_size = check_integer("min_size", min_size, 0)
    num_clients = checked_num_clients(dataset, num_clients, min_size)
    alpha = check_number("alpha", alpha)
    classes = class_indices(dataset, label)
    rng = random_state(seed)

    owners = np.empty(len(classes), np.int64)
    by_class = shuffled_within_groups(classes, rng)
    for rows in np.split(by_class, np.cumsum(np.bincount(classes))[:-1]):
        bounds = np.cumsum(_dirichlet_shares(alpha, num_clients, rng))
        # Evenly spaced points at a random offset round each share up or down, favouring no client.
        points = (np.arange(len(rows)) + rng.random_sample()) / max(len(rows), 1)
        owners[rows] = np.searchsorted(bounds[:-1], points, side="right")
    _top_up(owners, classes, num_clients, min_size, rng)
    return regroup(dataset, owners, num_clients, rng)


def _dirichlet_shares(alpha: float, count: int, rng: np.random.RandomState) -> np.ndarray:
    # Gamma(alpha) is Gamma(alpha + 1) * U ** (1 / alpha). Only its logarithm survives a tiny alpha.
    alpha = min(max(alpha, 1e-100), 1e100)  # The shares are at their limits well before these.
    logs = np.log(rng.standard_gamma(alpha + 1, count)) - rng.standard_exponential(count) / alpha
    weights = np.exp(logs - logs.max())
    return weights / weights.sum()


def _top_up(
    owners: np.ndarray,
    classes: np.ndarray,
    num_clients: int,
    min_size: int,
    rng: np.random.RandomState,
) -> None:
    """Changes `owners` in as few places as will give every client `min_size` rows."""
    sizes = np.bincount(owners, minlength=num_clients)
    short = rng.permutation(np.flatnonzero(sizes < min_size))
    receivers = np.repeat(short, min_size - sizes[short])
    rank_in_client = np.arange(len(owners)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    spare = shuffled_within_groups(owners, rng)[rank_in_client >= min_size]
    moved = rng.permutation(spare)[: len(receivers)]
    # Dealt in class order, a top-up holds few classes and so does not wash out the skew.
    owners[moved[np.argsort(classes[moved], kind="stable")]] = receivers
