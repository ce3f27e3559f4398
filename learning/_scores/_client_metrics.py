"""Metrics client by client, and their summaries."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._optional import require

from ._sums import Sums


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ClientMetrics:
    """A model's metrics over the clients of a data set. Each attribute is a dict by metric.

    A client has no value for a metric if it has no examples, or if that metric's denominator is 0.
    It is then NaN in `per_client`, and is left out of the summaries.

    Attributes:
      pooled: Over all the examples, so that large clients count for more. With `num_examples`.
      per_client: A dict from each client's id to its value. With `num_examples`.
      mean_over_clients: The mean of the clients' values, in which each client counts the same.
      worst_decile: The mean over the worst tenth of the clients, rounded up, for each metric on
        its own: the lowest accuracies, and the highest losses and errors.
    """

    _ids: np.ndarray
    _sums: Sums  # Of float64 arrays with one entry a client.
    _higher_is_better: Mapping[str, bool]

    @functools.cached_property
    def pooled(self) -> dict[str, float]:
        totals = {name: _divide(top.sum(), bottom.sum()) for name, top, bottom in self._ratios()}
        count = int(self._sums["num_examples"].sum())
        return {name: float(value) for name, value in totals.items()} | {"num_examples": count}

    @functools.cached_property
    def per_client(self) -> dict[str, dict[Any, float]]:
        ids = self._ids.tolist()
        return {name: dict(zip(ids, x.tolist(), strict=True)) for name, x in self._table().items()}

    @functools.cached_property
    def mean_over_clients(self) -> dict[str, float]:
        return {name: _mean(values) for name, values in self._defined().items()}

    @functools.cached_property
    def worst_decile(self) -> dict[str, float]:
        worst = _WorstDecile()
        for name, values in self._defined().items():
            if (is_gain := direction(name, self._higher_is_better.get(name))) is not None:
                # NaN sorts last, so a client whose value is NaN is always among the worst.
                ranked = values[np.argsort(-values if is_gain else values)]
                worst[name] = _mean(ranked[-math.ceil(len(values) / 10) :])
        return worst

    def to_dataframe(self) -> Any:
        """`per_client` as a pandas DataFrame, with a row for each client."""
        pandas = require("pandas", "plot")
        return pandas.DataFrame(self._table(), pandas.Index(self._ids, name="client"))

    def _ratios(self) -> Iterable[tuple[str, np.ndarray, np.ndarray]]:
        for name, pair in self._sums.items():
            if isinstance(pair, tuple):
                yield name, pair[0], self._sums["num_examples"] if pair[1] is None else pair[1]

    def _table(self) -> dict[str, np.ndarray]:
        values = {name: _divide(top, bottom) for name, top, bottom in self._ratios()}
        return values | {"num_examples": self._sums["num_examples"].astype(np.int64)}

    def _defined(self) -> dict[str, np.ndarray]:
        return {name: _divide(top, bottom)[bottom != 0] for name, top, bottom in self._ratios()}

    def __repr__(self) -> str:
        sizes, width = self._sums["num_examples"], max(map(len, self.mean_over_clients))
        lines = [
            f"ClientMetrics of {len(sizes):,} clients, {np.sum(sizes == 0):,} of them empty:",
            f"{'':{width}}  {'pooled':>9}  mean_over_clients  worst_decile",
        ]
        for name, mean in self.mean_over_clients.items():
            worst = f"{self.worst_decile[name]:.4g}" if name in self.worst_decile else "-"
            lines.append(f"{name:{width}}  {self.pooled[name]:9.4g}  {mean:17.4g}  {worst:>12}")
        return "\n".join(lines)


class _WorstDecile(dict[str, float]):
    def __missing__(self, name: str) -> float:
        raise KeyError(
            f"There is no worst decile of `{name}`. If it is a metric, say which way is better: "
            f"pass higher_is_better={{{name!r}: True}}, or False."
        )


def on_host(sums: fc.ClientValues) -> Sums:
    """The real clients' sums, as arrays."""
    real = np.asarray(sums.mask)
    return jax.tree.map(lambda x: np.asarray(x)[real], sums.stacked)


def gather(
    ids: np.ndarray,
    owners: np.ndarray,
    parts: Iterable[Sums],
    directions: Mapping[str, bool] | None,
) -> ClientMetrics:
    """Adds up the sums of each client's pieces, in float64."""
    sums = jax.tree.map(lambda *xs: np.bincount(owners, np.concatenate(xs), len(ids)), *parts)
    names = [name for name in sums if name != "num_examples"]
    for name, value in (directions or {}).items():
        if name not in names or not isinstance(value, bool):
            raise ValueError(
                f"`higher_is_better` must map some of the metrics {names} to True or False, "
                f"but has {name!r}: {value!r}."
            )
    return ClientMetrics(ids, sums, dict(directions or {}))


def direction(name: str, given: bool | None) -> bool | None:
    """Whether a higher value of the metric is better, or `None` if nothing says."""
    if given is not None:
        return given
    return name.endswith("accuracy") if name.endswith(("accuracy", "loss", "error")) else None


def _divide(top: Any, bottom: Any) -> Any:
    return top / np.where(bottom == 0, np.nan, bottom)


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else math.nan
