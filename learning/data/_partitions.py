"""Partitions, which deal a data set's examples to new clients."""

import dataclasses

import numpy as np

from fedjax_core._util._checks import MAX_SEED, check_above_zero, check_at_least_zero, check_integer

from ._client_ids import as_id_array, group_rows, stable_order
from ._dataset import FederatedDataset

_MAX_CLIENTS = 10**8


def _checked_num_clients(dataset: FederatedDataset, num_clients: int, min_size: int) -> int:
    check_dataset(dataset)
    num_clients = check_integer("num_clients", num_clients, 1)
    if num_clients * min_size > dataset.num_examples:
        raise ValueError(
            f"{num_clients} clients of size {min_size} or more need {num_clients * min_size} "
            f"examples, but the data set has {dataset.num_examples}. Use fewer clients."
        )
    return check_integer("num_clients", num_clients, 1, _MAX_CLIENTS)


def random_state(seed: int) -> np.random.RandomState:
    # RandomState, unlike Generator, promises the same stream in every release of NumPy.
    return np.random.RandomState(np.random.MT19937(check_integer("seed", seed, 0, MAX_SEED)))


def _class_indices(dataset: FederatedDataset, label: str) -> np.ndarray:
    columns = dataset._contents.columns
    if label not in columns:
        raise ValueError(f"`label` must be one of the columns {list(columns)}, but got {label!r}.")
    labels = columns[label][:]
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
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


def _regroup(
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


def partition_iid(
    dataset: FederatedDataset, num_clients: int, *, seed: int = 0
) -> FederatedDataset:
    """Shuffles all the examples and deals them to clients 0 to `num_clients - 1`.

    The clients' sizes differ by at most one.
    """
    num_clients = _checked_num_clients(dataset, num_clients, min_size=1)
    rng = random_state(seed)
    owners = rng.permutation(dataset.num_examples) % num_clients
    return _regroup(dataset, owners, num_clients, rng)


def partition_lognormal(
    dataset: FederatedDataset,
    num_clients: int,
    *,
    sigma: float = 1.0,
    min_size: int = 1,
    seed: int = 0,
) -> FederatedDataset:
    """Deals random examples to clients 0 to `num_clients - 1`, in log-normal amounts.

    Args:
      dataset: Its examples are pooled, whoever owns them.
      num_clients: The number of clients to make.
      sigma: The standard deviation of the logarithm of a client's share. 0 gives equal sizes.
      min_size: Each client gets this many examples, and then its share of the rest.
      seed: The same seed gives the same partition.
    """
    min_size = check_integer("min_size", min_size, 0)
    num_clients = _checked_num_clients(dataset, num_clients, min_size)
    check_at_least_zero(sigma=sigma)
    rng = random_state(seed)
    normal = rng.standard_normal(num_clients)
    weights = np.exp(min(float(sigma), 1e100) * (normal - normal.max()))
    spare = dataset.num_examples - num_clients * min_size
    bounds = np.cumsum(weights)
    sizes = min_size + np.diff(np.rint(bounds / bounds[-1] * spare), prepend=0).astype(np.int64)
    owners = rng.permutation(np.repeat(np.arange(num_clients), sizes))
    return _regroup(dataset, owners, num_clients, rng)


def partition_by_column(dataset: FederatedDataset, column: str) -> FederatedDataset:
    """Makes a client of each value of a column, which is then dropped. Rows keep their order.

    The ids are the column's integers, its text, or the names of its `classes`. `load` reads
    `007` as the number 7, unless the column is its `client_column` or in its `class_columns`.
    """
    check_dataset(dataset)
    contents = dataset._contents
    if column not in contents.columns or len(contents.columns) == 1:
        raise ValueError(
            f"`column` must be one of the columns {list(contents.columns)}, and not the only one, "
            f"but got {column!r}."
        )
    values = contents.columns[column][:]
    if values.ndim != 1 or values.dtype.kind not in "biuO" or not len(values):
        raise ValueError(
            f"Column {column!r} must hold one integer or string a row, but is "
            f"{values.dtype}{list(values.shape)}."
        )
    if column in contents.classes:
        values = np.array(contents.classes[column], object)[values]
    elif isinstance(values[0], bytes):
        values = np.array([value.decode() for value in values], object)
    ids, sizes, order = group_rows(as_id_array(values + 0 if values.dtype == bool else values))
    rest = dataclasses.replace(
        contents,
        columns={name: c for name, c in contents.columns.items() if name != column},
        classes={name: c for name, c in contents.classes.items() if name != column},
        client_ids=ids,
        sizes=sizes,
    )
    return dataset._with(rest if order is None else rest.regrouped(ids, sizes, order))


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
    num_clients = _checked_num_clients(dataset, num_clients, min_size)
    check_above_zero(alpha=alpha)
    classes = _class_indices(dataset, label)
    rng = random_state(seed)

    owners = np.empty(len(classes), np.int64)
    by_class = shuffled_within_groups(classes, rng)
    for rows in np.split(by_class, np.cumsum(np.bincount(classes))[:-1]):
        bounds = np.cumsum(_dirichlet_shares(float(alpha), num_clients, rng))
        # Evenly spaced points at a random offset round each share up or down, favouring no client.
        points = (np.arange(len(rows)) + rng.random_sample()) / max(len(rows), 1)
        owners[rows] = np.searchsorted(bounds[:-1], points, side="right")
    _top_up(owners, classes, num_clients, min_size, rng)
    return _regroup(dataset, owners, num_clients, rng)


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
    num_clients = _checked_num_clients(dataset, num_clients, each)
    classes, rng = _class_indices(dataset, label), random_state(seed)
    num_shards = num_clients * each
    shard_of_rank = np.arange(len(classes)) * num_shards // len(classes)
    owners = np.empty(len(classes), np.int64)
    owners[shuffled_within_groups(classes, rng)] = (
        rng.permutation(num_shards)[shard_of_rank] // each
    )
    return _regroup(dataset, owners, num_clients, rng)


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
    num_clients = _checked_num_clients(dataset, num_clients, each)
    classes, rng = _class_indices(dataset, label), random_state(seed)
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
    return _regroup(dataset, owners, num_clients, rng)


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
