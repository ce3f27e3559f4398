"""The covariance-bound agnostic filter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._factory import factory_class
from ._distances import ByDistance
from ._rows import Combined, Rows, shares
from ._spectrum import measurable, outlier_scores


@factory_class
class CAFFactory(ByDistance):
    """A mean that is filtered along the directions of most variance (Allouah et al., 2025).

    Weights start at 1. Each pass scores the clients by their squared offsets along the covariance's
    top eigenvector, and multiplies each weight by `1 - score / largest score`. It stops when the
    weights add up to at most `n - 2 * f`, and gives the mean of the pass with the least eigenvalue.

    Attributes:
      f: How many clients may be faulty. A round needs `2 * f + 1`.
    """

    f: int

    def _combine(self, rows: Rows) -> Combined:
        return rows.weighted_sum(shares(_filtered(rows, self.f)))


class _Filter(NamedTuple):
    weights: Array
    best_weights: Array
    least_variance: Array


@jax.jit
def _filtered(rows: Rows, f: Array) -> Array:
    distances, counts, f = measurable(rows, f)

    def goes_on(state: _Filter) -> Array:
        return (state.weights.sum() > jnp.maximum(counts.sum() - 2 * f, 0)) & (f > 0)

    def one_pass(state: _Filter) -> _Filter:
        variance, scores = outlier_scores(distances.squared, state.weights)
        best = jnp.where(variance < state.least_variance, state.weights, state.best_weights)
        # Each pass ends one client's weight, or all if they agree.
        weights = jnp.where(scores.max() > 0, state.weights * (1 - scores), 0)
        return _Filter(weights, best, jnp.minimum(variance, state.least_variance))

    ones = counts.astype(distances.squared.dtype)
    start = _Filter(ones, ones, jnp.array(jnp.inf, ones.dtype))
    return distances.by_slot(lax.while_loop(goes_on, one_pass, start).best_weights)
