"""The direction in which clients differ most, from the distances between them alone.

A covariance has the eigenvalues of the matrix of inner products, which has a row for each client
and not for each entry. So they are found exactly, however large the values are.
"""

import jax
import jax.numpy as jnp
from jax import Array

from ._distances import Distances, pairwise_distances
from ._rows import Rows, matmul, shares

# They tell apart any two eigenvalues that differ in float32.
_SQUARINGS = 30


def measurable(rows: Rows, f: int | Array) -> tuple[Distances, Array, Array]:
    """The distances, which rows in their list count, and how many of those may be faulty.

    A row so far from the majority that its distance overflows is given away, as one with NaN is.
    """
    distances = pairwise_distances(rows)
    radii = distances.ascending[:, jnp.maximum(rows.count - 1, 0) // 2]
    counts = rows.usable[distances.slots] & (radii < jnp.finfo(radii.dtype).max)
    return distances, counts, rows._replace(usable=distances.by_slot(counts)).still_hidden(f)


def largest_variance(squared: Array, weights: Array) -> Array:
    """The top eigenvalue of the rows' weighted covariance, up to a factor that `squared` fixes."""
    products, total = _products(squared, weights)
    return _top_eigenpair(products)[0] * total


def outlier_scores(squared: Array, weights: Array) -> tuple[Array, Array]:
    """That eigenvalue, and each row's squared offset along its eigenvector, the largest being 1.

    A row of weight 0 scores 0, and so do all rows if they are equal.
    """
    products, total = _products(squared, weights)
    value, vector = _top_eigenpair(products)
    # The product is accurate in the tiny entries too, which the eigenvector itself is not.
    offsets = jnp.abs(matmul(products, vector))
    offsets = offsets / jnp.sqrt(jnp.where(weights > 0, weights, 1))
    scores = jnp.square(offsets / jnp.where(offsets.max() > 0, offsets.max(), 1))
    # A division that XLA turns into a product may fall short of 1.
    return value * total, jnp.where((offsets == offsets.max()) & (offsets > 0), 1, scores)


def _products(squared: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted inner products of the offsets from the mean, over their trace; and the trace."""
    parts = shares(weights)
    quarters = jnp.where((parts > 0) & (parts > 0)[:, None], squared / 4, 0)  # No sum overflows.
    means = matmul(quarters, parts)
    total, roots = matmul(means, parts), jnp.sqrt(parts)
    products = (means + means[:, None] - quarters - total) * roots * roots[:, None]
    return products / jnp.where(total > 0, total, 1), total


def _top_eigenpair(matrix: Array) -> tuple[Array, Array]:
    if not jax.export.is_symbolic_dim(matrix.size):
        values, vectors = jnp.linalg.eigh(matrix)
        return values[-1], vectors[:, -1]

    # A saved program takes cohorts of any size, which JAX's `eigh` cannot.
    def square(_: Array, power: Array) -> Array:
        power = matmul(power, power)
        return power / jnp.maximum(jnp.trace(power), jnp.finfo(power.dtype).tiny)

    projector = jax.lax.fori_loop(0, _SQUARINGS, square, matrix)
    return jnp.sum(projector * matrix), projector[jnp.diagonal(projector).argmax()]
