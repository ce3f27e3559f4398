"""Centered clipping."""

import functools
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

import fedjax_core as fc
from fedjax_core._util._checks import check_above_zero, check_count, check_float32

from .._factory import Output, build_process, factory_class, input_types, result_type
from .._leaves import cast_to
from .._norms import clip_by_l2_norm, widen
from ._rows import Layout, Rows, saturated
from ._server import Held, ServerFactory, Stage, measured


@factory_class
class CenteredClippingFactory(ServerFactory):
    """Moves a centre by the mean of the clipped offsets from it (Karimireddy et al., 2021).

    The centre is the result and the state. It starts at zero, and a round without clients leaves
    it where it is.

    Attributes:
      radius: The largest L2 norm, over all leaves, of one client's offset.
      iterations: The moves in a round. One streams; more hold all clients.
    """

    radius: float
    iterations: int = 1

    def __post_init__(self) -> None:
        check_above_zero(radius=self.radius)
        check_float32(radius=self.radius)
        check_count(iterations=self.iterations)

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        if self.iterations > 1:
            return super().create(value_type, weight_type)
        types = input_types(self, value_type, weight_type)
        layout = self._layout(types[0])

        def pull(value: ArrayTree, centre: ArrayTree) -> tuple[ArrayTree, Array, Array]:
            offset = _half_offset(widen(value), centre, self.radius * 1.0)
            is_finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(value)]).all()
            return offset, jnp.int32(is_finite), jnp.int32(~is_finite)

        def move(centre: ArrayTree, total: ArrayTree, count: Array) -> tuple[ArrayTree, ArrayTree]:
            centre = _moved(centre, total, count)
            return centre, cast_to(layout.value_type, centre)

        def step(centre: fc.Value, value: fc.Value) -> Output:
            pulls = fc.federated_map(pull, (value, fc.federated_broadcast(centre)))
            total, count, non_finite = fc.federated_sum(pulls)
            centre, result = fc.federated_map(move, (centre, total, count))
            return Output(centre, result, OrderedDict(non_finite_count=non_finite))

        return build_process(lambda: _origin(layout), step, types)

    def _stage(self, layout: Layout, weight_type: Any, population: int | None) -> Stage:
        def apply(centre: ArrayTree, held: Held) -> Output:
            row = _iterate(
                held.rows, layout.flatten(centre), self.radius * 1.0, int(self.iterations)
            )
            centre = layout.unflatten(row, narrow=False)
            return Output(centre, layout.unflatten(row), measured(held.rows))

        return Stage(lambda: _origin(layout), apply)


def _origin(layout: Layout) -> fc.Value:
    return fc.constant(0, fc.at_server(result_type(widen, layout.value_type)))


@jax.jit
def _half_offset(value: ArrayTree, centre: ArrayTree, radius: Array) -> ArrayTree:
    """Half of the clipped offset, since the whole of an unclipped one could overflow."""
    offset = jax.tree.map(lambda x, origin: x / 2 - origin / 2, value, centre)
    return clip_by_l2_norm(offset, radius / 2)[0]


def _moved(centre: ArrayTree, half_offsets: ArrayTree, count: Array) -> ArrayTree:
    def move(origin: Array, total: Array) -> Array:
        return saturated(origin + 2 * (total / jnp.maximum(count, 1).astype(total.dtype)))

    return jax.tree.map(move, centre, half_offsets)


@functools.partial(jax.jit, static_argnames="iterations")
def _iterate(rows: Rows, centre: Array, radius: Array, iterations: int) -> Array:
    def move(_: Array, centre: Array) -> Array:
        def add(i: Array, total: Array) -> Array:
            return total + jnp.where(
                rows.usable[i], _half_offset(rows.values[i], centre, radius), 0
            )

        total = lax.fori_loop(0, rows.usable.size, add, jnp.zeros_like(centre))
        return _moved(centre, total, rows.count)

    return lax.fori_loop(0, iterations, move, centre)
