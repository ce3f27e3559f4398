"""Metrics client by client, and their summaries."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._optional import require

from ._ranking import (
    OUTPUTS,
    RANKING_METRICS,
    Outputs,
    Scores,
    by_owner,
    joined_scores,
    pooled_ranking,
    scores_of,
)
from ._sums import Sums


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ClientMetrics:
    """A model's metrics over the clients of a data set. Each attribute is a dict by metric.

    A client has no value for a metric if it has no examples, or if that metric's denominator is 0.
    It is then NaN in `per_client`, and is left out of the summaries. The same holds for the `auc`
    and the `average_precision` of a client that has only one class. A client whose loss really is
    NaN is not left out, and makes the summaries NaN.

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
    _scores: Scores | None = None

    @functools.cached_property
    def pooled(self) -> dict[str, float]:
        totals = {name: _divide(top.sum(), bottom.sum()) for name, top, bottom in self._ratios()}
        if self._scores is not None:
            totals |= {k: x for k, x in pooled_ranking(self._scores).items() if k not in self._sums}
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
            if not len(values) and name not in self._sums:  # No client has both classes.
                continue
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
        yield from self._rankings

    @functools.cached_property
    def _rankings(self) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """As ratios over 1, or over 0 for a client with one class. A model's own name wins."""
        if self._scores is None:
            return []
        metrics, has_both = by_owner(self._scores, len(self._ids))
        return [(name, x, has_both) for name, x in metrics.items() if name not in self._sums]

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
        if name in RANKING_METRICS:
            raise KeyError(f"There is no worst decile of `{name}`: no client has two classes.")
        raise KeyError(
            f"There is no worst decile of `{name}`. If it is a metric, say which way is better: "
            f"pass higher_is_better={{{name!r}: True}}, or False."
        )


class Measured(NamedTuple):
    """The sums of a cohort's real clients, as arrays, and any scores of their examples."""

    sums: Sums
    scores: Scores | None


def on_host(measured: fc.ClientValues) -> Measured:
    real = np.asarray(measured.mask)
    sums = jax.tree.map(lambda x: np.asarray(x)[real], measured.stacked)
    outputs = sums.pop(OUTPUTS, None)
    return Measured(sums, None if outputs is None else scores_of(Outputs(*outputs)))


def gather(
    ids: np.ndarray,
    owners: np.ndarray,
    parts: Iterable[Measured],
    directions: Mapping[str, bool] | None,
) -> ClientMetrics:
    """Adds up the sums of each client's pieces, in float64."""
    parts = list(parts)
    sums = jax.tree.map(
        lambda *xs: np.bincount(owners, np.concatenate(xs), len(ids)), *(x.sums for x in parts)
    )
    starts = np.cumsum([0, *(len(x.sums["num_examples"]) for x in parts)])
    ranked = [
        x.scores._replace(owners=owners[start + x.scores.owners])
        for x, start in zip(parts, starts, strict=False)
        if x.scores is not None
    ]
    # A `personalize` that makes more examples than a client has may leave some without room.
    is_whole = ranked and sum(len(x.scores) for x in ranked) == sums["num_examples"].sum()
    scores = joined_scores(ranked) if is_whole else None
    names = [name for name in sums if name != "num_examples"]
    names += RANKING_METRICS if scores is not None else ()
    for name, value in (directions or {}).items():
        if name not in names or not isinstance(value, bool):
            raise ValueError(
                f"`higher_is_better` must map some of the metrics {names} to True or False, "
                f"but has {name!r}: {value!r}."
            )
    return ClientMetrics(ids, sums, dict(directions or {}), scores)


def joined(parts: Sequence[ClientMetrics]) -> ClientMetrics:
    """The metrics of different clients, as if one evaluation had given them all."""
    ids, measured = np.concatenate([x._ids for x in parts]), [(x._sums, x._scores) for x in parts]
    return gather(ids, np.arange(len(ids)), map(Measured._make, measured), None)


def direction(name: str, given: bool | None) -> bool | None:
    """Whether a higher value of the metric is better, or `None` if nothing says."""
    if given is not None:
        return given
    gains = "accuracy", *RANKING_METRICS
    return name.endswith(gains) if name.endswith((*gains, "loss", "error")) else None


def _divide(top: Any, bottom: Any) -> Any:
    return top / np.where(bottom == 0, np.nan, bottom)


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else math.nan
