"""The geometric median."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from fedjax_core._util._checks import check_above_zero, check_count, check_flags, check_float32

from .._factory import factory_class
from ._columns import matmul, row_sums
from ._distances import magnitudes, scale_for
from ._rows import Rows, saturated, shares
from ._server import Rule

# A row that is this many times larger than the median row has no part in the starting point.
_MOST_AT_START = 100


@factory_class
class GeometricMedianFactory(Rule):
    """The point of least total distance, by smoothed Weiszfeld steps (Pillutla et al., 2022).

    Each step moves to the mean weighted by `1 / max(smoothing, distance)`. The first starts from
    the mean. A few steps cannot come back from any distance, so that mean leaves out the clients
    whose mean absolute entry is over 100 times the median client's.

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

    def _combine(self, rows: Rows) -> Array:
        smoothing = jnp.asarray(self.smoothing, rows.values.dtype)
        return _weiszfeld(rows, smoothing, int(self.iterations), bool(self.start_at_zero))


@functools.partial(jax.jit, static_argnames=("iterations", "start_at_zero"))
def _weiszfeld(rows: Rows, smoothing: Array, iterations: int, start_at_zero: bool) -> Array:
    sizes, typical = magnitudes(rows)
    # Each row has a scale of its own, so that no square overflows. Distances share one unit.
    usual = jnp.maximum(typical, smoothing)
    scales, unit = scale_for(jnp.maximum(sizes, usual)), scale_for(usual)
    floor = jnp.maximum(smoothing * unit, jnp.finfo(sizes.dtype).tiny)
    starts = rows.usable & (sizes / _MOST_AT_START <= typical) & (not start_at_zero)

    def iterate(values: Array) -> Array:
        def step(_: Array, point: Array) -> Array:
            # Unless the scales seem to change, XLA keeps a scaled copy of the matrix.
            point, own = lax.optimization_barrier((point, scales[:, None]))
            squares = row_sums(lambda x, z: jnp.square(x * own - z * own), values, point)
            distances = jnp.sqrt(squares) * (unit / scales)
            distances = jnp.where(rows.usable, jnp.maximum(distances, floor), jnp.inf)
            return mean(jnp.where(rows.usable, distances.min() / distances, 0))

        def mean(weights: Array) -> Array:
            return saturated(matmul(shares(weights), values))

        return lax.fori_loop(0, iterations, step, mean(starts.astype(values.dtype)))

    return rows.with_finite_values(iterate)
