"""Bucketing."""

import dataclasses
import functools
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fedjax_core._util._checks import check_integer

from .._factory import AggregationFactory, Output, call_text, check_is_factory
from .._seeds import check_seed, server_key
from ._preaggregation import Preaggregation
from ._rows import Layout, Rows, saturated, shares
from ._server import Held, Stage, measured

_MOST_UNROLLED = 8


def bucketing_factory(
    size: int, inner: AggregationFactory, *, seed: int | None = None
) -> AggregationFactory:
    """Gives `inner` the means of random buckets of clients (Karimireddy, He and Jaggi, 2022).

    The buckets are drawn anew each round, from the state and the clients' ids. If `inner` uses
    weights, a bucket sends its weighted mean and its total weight.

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

    def _stage(self, layout: Layout, weight_type: Any, population: int | None) -> Stage:
        if weight_type is not None:
            weight_type = jnp.promote_types(getattr(weight_type, "dtype", weight_type), "float32")
        return super()._stage(layout, weight_type, population)

    def _around(self, inner: Stage) -> Stage:
        def initialize() -> Any:
            return OrderedDict(key=server_key(self.seed, "bucketing"), inner_agg=inner.initialize())

        def apply(state: Any, held: Held) -> Output:
            key, round_key = jax.random.split(state["key"])
            buckets = _buckets(held, round_key, self.size, self.uses_weights)
            inner_state, result, measurements = inner.apply(state["inner_agg"], buckets)
            state = OrderedDict(key=key, inner_agg=inner_state)
            return Output(state, result, measured(held.rows, bucketing=measurements))

        return Stage(initialize, apply)

    def __repr__(self) -> str:
        return call_text("bucketing_factory", self.size, self.inner, seed=self.seed)


@functools.partial(jax.jit, static_argnames=("size", "uses_weights"))
def _buckets(held: Held, key: Array, size: int, uses_weights: bool) -> Held:
    rows, slots = held.rows, held.ids.size
    count = -(-slots // size)
    draws = jax.vmap(lambda id_: jax.random.bits(jax.random.fold_in(key, id_)))(held.ids)
    shuffled = jnp.lexsort((held.ids, draws, ~rows.present))
    places = jnp.arange(count * size).reshape(count, size)
    members = shuffled[jnp.minimum(places, slots - 1)]
    present = places < jnp.sum(rows.present)
    usable = present & rows.usable[members]

    def of_members(weights: Array) -> Array:
        wide = jnp.promote_types(weights.dtype, jnp.float32)
        return jnp.where(usable, weights[members].astype(wide), 0)

    weights = of_members(held.weights[0]) if uses_weights else usable
    parts = shares(weights.astype(rows.values.dtype))

    def add(i: Array, means: Array) -> Array:
        values = jnp.where(usable[:, i, None], rows.values[members[:, i]], 0)
        return means + parts[:, i, None] * values

    zeros = jnp.zeros((count, rows.values.shape[1]), rows.values.dtype)
    means = lax.fori_loop(0, size, add, zeros, unroll=min(size, _MOST_UNROLLED))
    return Held(
        Rows.of(saturated(means), present.any(axis=1), usable.any(axis=1)),
        jnp.arange(count, dtype=jnp.int32),
        tuple(of_members(weights).sum(axis=1) for weights in held.weights),
    )
