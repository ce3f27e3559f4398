"""Partitions that ignore the labels."""

import dataclasses

import numpy as np

from fedjax_core._util._checks import check_integer

from .._client_ids import as_id_array, group_rows
from .._dataset import FederatedDataset
from ._dealing import check_dataset, check_number, checked_num_clients, random_state, regroup


def partition_iid(
    dataset: FederatedDataset, num_clients: int, *, seed: int = 0
) -> FederatedDataset:
    """Shuffles all the examples and deals them to clients 0 to `num_clients - 1`.

    The clients' sizes differ by at most one.
    """
    num_clients = checked_num_clients(dataset, num_clients, min_size=1)
    rng = random_state(seed)
    owners = rng.permutation(dataset.num_examples) % num_clients
    return regroup(dataset, owners, num_clients, rng)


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
    num_clients = checked_num_clients(dataset, num_clients, min_size)
    sigma, rng = check_number("sigma", sigma, may_be_zero=True), random_state(seed)
    normal = rng.standard_normal(num_clients)
    weights = np.exp(min(sigma, 1e100) * (normal - normal.max()))
    spare = dataset.num_examples - num_clients * min_size
    bounds = np.cumsum(weights)
    sizes = min_size + np.diff(np.rint(bounds / bounds[-1] * spare), prepend=0).astype(np.int64)
    owners = rng.permutation(np.repeat(np.arange(num_clients), sizes))
    return regroup(dataset, owners, num_clients, rng)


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
