"""Wrappers that rewrite a whole cohort at the server, before a rule sees it."""

import abc
import dataclasses
import functools
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import fedjax_core as fc
from fedjax_core._util._checks import check_integer

from .._factory import (
    AggregationFactory,
    Surrounding,
    call_text,
    check_is_factory,
    create_process,
)
from .._norms import clip_by_l2_norm, global_norm
from .._settings import check_seed, server_key
from .._weights import by_slot, next_with_weights
from ._distances import pairwise_distances
from ._rows import Layout, Rows, matmul, saturated, shares
from ._server import (
    Applied,
    Collected,
    FaultTolerant,
    Pairwise,
    ServerFactory,
    ServerStep,
    measured,
)

_MOST_UNROLLED = 8


class Preaggregation(Surrounding, ServerFactory):
    """Makes a new cohort from the clients' values, for `inner`. It is weighted if `inner` is."""

    @property
    def _least_clients(self) -> int:
        return self.inner._least_clients if isinstance(self.inner, ServerFactory) else 1

    @property
    def inner_factories(self) -> tuple[AggregationFactory, ...]:
        return ()  # What `inner` gets is made at the server, and is no client's upload.

    def check_cohort(self, num_clients: int) -> None:
        super().check_cohort(num_clients)
        self.inner.check_cohort(self._slots_after(num_clients))

    def _bytes_held(self, slots: int, row_bytes: int) -> int:
        """The collected rows, and those that `inner` gets with all that it needs for them."""
        inner = self.inner if isinstance(self.inner, ServerFactory) else None
        bytes_held = super()._bytes_held if inner is None else inner._bytes_held
        return slots * row_bytes + bytes_held(self._slots_after(slots), row_bytes)

    def _slots_after(self, slots: int) -> int:
        return slots

    @abc.abstractmethod
    def _around(self, inner: ServerStep) -> ServerStep:
        """Its own work, and then that of `inner`. The rows that it passes on are all finite."""

    def _server_step(self, layout: Layout, weight_type: Any, population: int | None) -> ServerStep:
        if isinstance(self.inner, ServerFactory):
            return self._around(self.inner._server_step(layout, weight_type, population))
        process = create_process(self.inner, layout.value_type, weight_type, population=population)
        reporting = next_with_weights(process)

        def apply(state: Any, cohort: Collected) -> Applied:
            # A client that sent NaN or Inf stays, as zeros, or it could make a round too small.
            values = jax.vmap(layout.unflatten)(cohort.rows.values)
            columns = values, *(jnp.where(cohort.rows.usable, x, 0) for x in cohort.weights)
            slots = {"ids": cohort.ids, "mask": cohort.rows.present}
            inputs = [fc.ClientValues(x, **slots) for x in columns]
            output = process.next(state, *inputs)
            if reporting is None:
                return Applied(*output)
            # A call of its own is dropped whole, unless an attack reads the weights.
            _, weights = reporting(state, *inputs)
            if isinstance(weights, fc.ClientValues):
                weights = weights.stacked
            else:  # A collected cohort has its empty slots last.
                weights = by_slot(weights, jnp.cumsum(cohort.rows.present) - 1)
            return Applied(*output)._replace(weights=jnp.where(cohort.rows.usable, weights, 0.0))

        return self._around(ServerStep(process.initialize, apply))


def bucketing_factory(
    size: int, inner: AggregationFactory, *, seed: int | None = None
) -> AggregationFactory:
    """Gives `inner` the means of random buckets of clients (Karimireddy, He and Jaggi, 2022).

    The buckets are drawn anew each round, from the state and the clients' ids. If `inner` uses
    weights, a bucket sends its weighted mean and its total weight.

    The inner rule needs enough buckets, so `bucketing(2) | krum(5)` needs 25 clients. Its
    measurements are under `bucketing`.

    If `inner` uses weights, a client of weight 0 is absent. If `inner` is no robust rule, it gets
    zeros of weight 0 for a value that holds NaN or Inf. Compression inside this wrapper happens at
    the server, and saves the clients nothing.

    Args:
      size: The clients in a bucket. The last may have fewer.
      inner: Aggregates the buckets. Each faulty client may spoil one, so keep its `f`.
      seed: Fixes the buckets. By default they come from fresh entropy.
    """
    check_integer("size", size, 1, 2**20)
    check_is_factory("inner", inner)
    check_seed(seed)
    if inner.needs_population:
        raise ValueError(
            f"{inner!r} keeps a table by client, but under bucketing_factory it would see only "
            "buckets, which change each round. Put the part that keeps the table outside."
        )
    return _Bucketing(int(size), inner, seed)


@dataclasses.dataclass(frozen=True, repr=False)
class _Bucketing(Preaggregation):
    size: int
    inner: AggregationFactory
    seed: int | None

    @property
    def _least_clients(self) -> int:
        return (super()._least_clients - 1) * self.size + 1

    def _slots_after(self, slots: int) -> int:
        return -(-slots // self.size)

    def _server_step(self, layout: Layout, weight_type: Any, population: int | None) -> ServerStep:
        if weight_type is not None:
            weight_type = jnp.promote_types(getattr(weight_type, "dtype", weight_type), "float32")
        return super()._server_step(layout, weight_type, population)

    def _around(self, inner: ServerStep) -> ServerStep:
        def initialize() -> Any:
            return OrderedDict(key=server_key(self.seed, "bucketing"), inner_agg=inner.initialize())

        def apply(state: Any, cohort: Collected) -> Applied:
            key, round_key = jax.random.split(state["key"])
            buckets, members, parts = _buckets(cohort, round_key, self.size, self.uses_weights)
            inner_state, result, measurements, weights = inner.apply(state["inner_agg"], buckets)
            if weights is not None:
                zeros = jnp.zeros(cohort.ids.shape, parts.dtype)
                weights = zeros.at[members].add(weights[:, None] * parts)
            state = OrderedDict(key=key, inner_agg=inner_state)
            return Applied(state, result, measured(cohort.rows, bucketing=measurements), weights)

        return ServerStep(initialize, apply)

    def __repr__(self) -> str:
        return call_text("bucketing_factory", self.size, self.inner, seed=self.seed)


@functools.partial(jax.jit, static_argnames=("size", "uses_weights"))
def _buckets(
    cohort: Collected, key: Array, size: int, uses_weights: bool
) -> tuple[Collected, Array, Array]:
    """The buckets, the slots of each one's members, and their shares in it."""
    rows, slots = cohort.rows, cohort.ids.size
    count = -(-slots // size)
    draws = jax.vmap(lambda id_: jax.random.bits(jax.random.fold_in(key, id_)))(cohort.ids)
    shuffled = jnp.lexsort((cohort.ids, draws, ~rows.present))
    places = jnp.arange(count * size).reshape(count, size)
    members = shuffled[jnp.minimum(places, slots - 1)]
    present = places < jnp.sum(rows.present)
    usable = present & rows.usable[members]

    def of_members(weights: Array) -> Array:
        wide = jnp.promote_types(weights.dtype, jnp.float32)
        return jnp.where(usable, weights[members].astype(wide), 0)

    weights = of_members(cohort.weights[0]) if uses_weights else usable
    parts = shares(weights.astype(rows.values.dtype))

    def add(i: Array, means: Array) -> Array:
        values = jnp.where(usable[:, i, None], rows.values[members[:, i]], 0)
        return means + parts[:, i, None] * values

    zeros = jnp.zeros((count, rows.values.shape[1]), rows.values.dtype)
    means = lax.fori_loop(0, size, add, zeros, unroll=min(size, _MOST_UNROLLED))
    buckets = Collected(
        Rows.of(saturated(means), present.any(axis=1), usable.any(axis=1)),
        jnp.arange(count, dtype=jnp.int32),
        tuple(of_members(weights).sum(axis=1) for weights in cohort.weights),
    )
    return buckets, members, parts


def nearest_neighbor_mixing_factory(f: int, inner: AggregationFactory) -> AggregationFactory:
    """Replaces each value with the mean of the `n - f` nearest to it (Allouah et al., 2023).

    A client is its own nearest neighbour. It keeps its id and its weight.

    The inner measurements are under `mixing`. Weights of 0, NaN and inner compression are treated
    as by `bucketing_factory`.

    Args:
      f: How many clients may be faulty. A round needs `2 * f + 1`.
      inner: Aggregates the mixed values.
    """
    return _Mixing(f, inner)


def adaptive_robust_clipping_factory(f: int, inner: AggregationFactory) -> AggregationFactory:
    """Clips the `floor(2 * f * (n - f) / n)` longest values to the next (Allouah et al., 2025).

    It measures `clipping_norm` and `clipped_count`, and the inner measurements are under
    `clipping`. Weights of 0, NaN and inner compression are treated as by `bucketing_factory`.

    Args:
      f: How many clients may be faulty. A round needs `2 * f + 1`.
      inner: Aggregates the clipped values.
    """
    return _AdaptiveClipping(f, inner)


@dataclasses.dataclass(frozen=True, repr=False)
class _AgainstMinority(FaultTolerant, Preaggregation):
    f: int
    inner: AggregationFactory

    def __post_init__(self) -> None:
        super().__post_init__()
        check_is_factory("inner", self.inner)


class _Mixing(Pairwise, _AgainstMinority):
    def _around(self, inner: ServerStep) -> ServerStep:
        def apply(state: Any, cohort: Collected) -> Applied:
            mixed, parts = _mixed(cohort.rows, self.f)
            state, result, measurements, weights = inner.apply(state, cohort._replace(rows=mixed))
            weights = None if weights is None else matmul(weights, parts)
            return Applied(state, result, measured(cohort.rows, mixing=measurements), weights)

        return ServerStep(inner.initialize, apply)

    def __repr__(self) -> str:
        return call_text("nearest_neighbor_mixing_factory", self.f, self.inner)


class _AdaptiveClipping(_AgainstMinority):
    def _around(self, inner: ServerStep) -> ServerStep:
        def apply(state: Any, cohort: Collected) -> Applied:
            rows, bound, count = _clipped(cohort.rows, self.f)
            state, result, measurements, weights = inner.apply(state, cohort._replace(rows=rows))
            own = measured(rows, clipping=measurements, clipping_norm=bound, clipped_count=count)
            return Applied(state, result, own, weights)

        return ServerStep(inner.initialize, apply)

    def __repr__(self) -> str:
        return call_text("adaptive_robust_clipping_factory", self.f, self.inner)


@jax.jit
def _mixed(rows: Rows, f: Array) -> tuple[Rows, Any]:
    """The mixed rows, and the share of each slot in each of them."""
    distances = pairwise_distances(rows)
    neighbours = rows.count - rows.still_hidden(f)
    reach = distances.ascending[:, neighbours - 1, None]
    is_inside, is_on_edge = distances.squared < reach, distances.squared == reach
    places = jnp.sum(is_inside, axis=1, keepdims=True) + jnp.cumsum(is_on_edge, axis=1)
    is_near = is_inside | (is_on_edge & (places <= neighbours))
    is_near = distances.by_slot(distances.by_slot(is_near).T).T
    means, parts = rows.mean_of(is_near & rows.usable[:, None])
    return Rows.of(means, rows.present, rows.usable), parts


@jax.jit
def _clipped(rows: Rows, f: Array) -> tuple[Rows, Array, Array]:
    count, f = rows.count, rows.still_hidden(f)
    norms = jnp.where(rows.usable, jax.vmap(lambda row: global_norm(row, 2))(rows.values), 0)
    bound = jnp.sort(norms, descending=True)[_clipped_count(f, jnp.maximum(count, 1))]
    values = jax.vmap(lambda row: clip_by_l2_norm(row, bound)[0])(rows.values)
    clipped = Rows.of(values, rows.present, rows.usable)
    return clipped, bound.astype(jnp.float32), jnp.sum(norms > bound, dtype=jnp.int32)


def _clipped_count(f: Array, n: Array) -> Array:
    """`2 * f * (n - f) // n`. The product may wrap around, but the guess's remainder does not."""
    guess = (2.0 * f * (n - f) / n).astype(n.dtype)
    return guess + (2 * f * (n - f) - guess * n) // n
