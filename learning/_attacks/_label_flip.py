"""Flipped labels, as a data set."""

from collections.abc import Iterable

import numpy as np

from fedjax_core._util._checks import check_instance, check_integer
from fedjax_core.aggregators.attacks import Attackers

from ..data import FederatedDataset


def flip_labels(
    data: FederatedDataset,
    attackers: Attackers | Iterable[int] | float,
    *,
    num_classes: int | None = None,
    label: str = "y",
) -> FederatedDataset:
    """The data set in which each attacker's label `y` has become `num_classes - 1 - y`.

    Args:
      data: The population.
      attackers: As for `aggregators.attacks`, and the same clients as there: indices into
        `data.client_ids`, a fraction, or `Attackers`, which also takes your own ids.
      num_classes: By default, one more than the largest label of any client.
      label: The column of classes.
    """
    check_instance("data", data, FederatedDataset)
    if label not in data.columns:
        raise ValueError(f"`label` must be one of {list(data.columns)}, but got {label!r}.")
    labels = data.columns[label]
    if labels.dtype.kind not in "iub":
        raise TypeError(f"Only classes can be flipped, but `{label}` is {labels.dtype}.")
    lowest, highest = int(labels.min(initial=0)), int(labels.max(initial=0))
    most = 1 if labels.dtype == bool else np.iinfo(labels.dtype).max
    last = highest if num_classes is None else check_integer("num_classes", num_classes, 2) - 1
    if lowest < 0 or not highest <= last <= most:
        raise ValueError(
            f"`{label}` must hold classes from 0 to {last}, but it is {labels.dtype} and runs "
            f"from {lowest} to {highest}."
        )
    is_attacker = np.zeros(data.num_clients, bool)
    is_attacker[Attackers(attackers).indices(data.num_clients)] = True
    rows, flipped = np.repeat(is_attacker, data.sizes), np.array(labels)
    flipped[rows] = last - labels[rows].astype(np.int64)
    return data.map(lambda columns: {**columns, label: flipped})
