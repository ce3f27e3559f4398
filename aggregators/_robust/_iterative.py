"""Rules that move a point towards the clients in steps: geometric median and centered clipping."""

import dataclasses
import functools
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

import fedjax_core as fc
from fedjax_core._util._checks import check_above_zero, check_count, check_flags, check_float32
from fedjax_core._util._trees import all_finite, widen

from .._factory import Output, build_process, factory_class, input_types, result_type
from .._norms import clip_by_l2_norm
from .._value_types import cast_to
from ._distances import magnitudes, scale_for
from ._rows import Combined, Layout, Rows, matmul, row_sums, saturated, shares
from ._server import Applied, Collected, Rule, ServerFactory, ServerStep, measured

# A row that is this many times larger than the median row has no part in the starting point.
_MOST_AT_START = 100


@factory_class
class GeometricMedianFactory(Rule):
    """The point of least total distance, by smoothed Weiszfeld steps (Pillutla et al., 2022).

    Each step moves to the mean weighted by `1 / max(smoothing, distance)`. The first starts from
    the mean. A few steps cannot come back from any distance, so that mean leaves out the clients
    whose mean absolute entry is over 100 times the median client's.

    Those clients still count in every step. Nearer attackers leave a trace that shrinks by about
    `f / (n - f)` a step, so use more steps if nearly half of the clients may attack.

    Attributes:
      iterations: The number of steps.
      smoothing: A distance below this counts as this.
      start_at_zero: Whether to start from zero, as ByzFL and Karimireddy et al. (2022) do.
    """

    iterations: int = 8
    smoothing: float = 1e-6
    start_at_zero: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_count(iterations=self.iterations)
        check_above_zero(smoothing=self.smoothing)
        check_float32(smoothing=self.smoothing)
        check_flags(start_at_zero=self.start_at_zero)

    def _combine(self, rows: Rows) -> Combined:
        smoothing = jnp.asarray(self.smoothing, rows.values.dtype)
        return _weiszfeld(rows, smoothing, int(self.iterations), bool(self.start_at_zero))


@functools.partial(jax.jit, static_argnames=("iterations", "start_at_zero"))
def _weiszfeld(rows: Rows, smoothing: Array, iterations: int, start_at_zero: bool) -> Combined:
    sizes, typical = magnitudes(rows)
    # Each row has a scale of its own, so that no square overflows. Distances share one unit.
    usual = jnp.maximum(typical, smoothing)
    scales, unit = scale_for(jnp.maximum(sizes, usual)), scale_for(usual)
    floor = jnp.maximum(smoothing * unit, jnp.finfo(sizes.dtype).tiny)
    starts = rows.usable & (sizes / _MOST_AT_START <= typical) & (not start_at_zero)

    def weights_at(point: Array, values: Array) -> Array:
        # Unless the scales seem to change, XLA keeps a scaled copy of the matrix.
        point, own = lax.optimization_barrier((point, scales[:, None]))
        squares = row_sums(lambda x, z: jnp.square(x * own - z * own), values, point)
        distances = jnp.sqrt(squares) * (unit / scales)
        distances = jnp.where(rows.usable, jnp.maximum(distances, floor), jnp.inf)
        return jnp.where(rows.usable, distances.min() / distances, 0)

    def iterate(values: Array) -> Array:
        def step(_: Array, point: Array) -> Array:
            return mean(weights_at(point, values))

        def mean(weights: Array) -> Array:
            return saturated(matmul(shares(weights), values))

        return lax.fori_loop(0, iterations, step, mean(starts.astype(values.dtype)))

    median = rows.with_finite_values(iterate)
    return Combined(median, weights_at(median, rows.values))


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
            is_finite = all_finite(value)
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

    def _server_step(self, layout: Layout, weight_type: Any, population: int | None) -> ServerStep:
        def apply(centre: ArrayTree, cohort: Collected) -> Applied:
            row = _iterate(
                cohort.rows, layout.flatten(centre), self.radius * 1.0, int(self.iterations)
            )
            centre = layout.unflatten(row, narrow=False)
            return Applied(centre, layout.unflatten(row), measured(cohort.rows))

        return ServerStep(lambda: _origin(layout), apply)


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
