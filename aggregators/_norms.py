"""Norms over all the leaves of a value, in at least float32 and safe from overflow."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

from fedjax_core._util._trees import scale_into_range, widen


def extremes(value: ArrayTree) -> tuple[Array, Array]:
    """The smallest entry and the largest, in one pass. Both are NaN if any entry is.

    Without entries they are the wrong way round, so that no bound is exceeded. They have no
    gradient.
    """
    pairs = [_leaf_extremes(x) for x in jax.tree.leaves(widen(value))]
    lows, highs = (jnp.stack(column) for column in zip(*pairs, strict=True))
    # XLA would turn `lows.min()` into a chain, and copy that into each kernel that reads its end.
    lowest, highest = _leaf_extremes(lows)[0], _leaf_extremes(highs)[1]
    if jnp.issubdtype(lows.dtype, jnp.integer):
        return lowest, highest
    has_nan = jnp.isnan(lowest) | jnp.isnan(highest)
    return jnp.where(has_nan, jnp.nan, lowest), jnp.where(has_nan, jnp.nan, highest)


@jax.jit
def _leaf_extremes(x: Array) -> tuple[Array, Array]:
    if jnp.issubdtype(x.dtype, jnp.integer):
        limits = jnp.iinfo(x.dtype)
        return _min_and_max(x, x.dtype.type(limits.max), x.dtype.type(limits.min))

    def flip(bits: Array) -> Array:
        """Orders a float's bits as the floats are ordered, with NaN at the ends, and back."""
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    def key(x: Array) -> Array:
        return flip(jax.lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}"))

    # A CPU compares integers many at a time, and floats one by one.
    infinity = jnp.array(jnp.inf, x.dtype)
    low, high = _min_and_max(key(jax.lax.stop_gradient(x)), key(infinity), key(-infinity))
    return flip(low).view(x.dtype), flip(high).view(x.dtype)


def _min_and_max(x: Array, top: Any, bottom: Any) -> tuple[Array, Array]:
    def both(a: Any, b: Any) -> tuple[Array, Array]:
        return jnp.minimum(a[0], b[0]), jnp.maximum(a[1], b[1])

    return jax.lax.reduce((x, x), (top, bottom), both, tuple(range(x.ndim)))


def global_norm(value: ArrayTree, order: float) -> Array:
    """The norm of order 1, 2 or infinity. It is Inf if any entry is NaN or Inf."""
    leaves = jax.tree.leaves(widen(value))
    if order == 2:
        scaled, scale = _scaled_l2_norm(leaves)
        norm = scaled / scale
    elif order == 1:
        norm = _total([jnp.sum(jnp.abs(x)) for x in leaves])
    else:
        lowest, highest = extremes([jnp.float32(0), *leaves])
        norm = jnp.maximum(jnp.abs(lowest), highest)
    return jnp.where(jnp.isnan(norm), math.inf, norm)


def clip_by_l2_norm(value: ArrayTree, bound: Array) -> tuple[ArrayTree, Array, Array]:
    """The value scaled to a norm of at most `bound`, its old norm, and whether it changed.

    No scale bounds NaN or Inf, so such a value becomes zeros, and its norm is Inf.
    """
    scaled, scale = _scaled_l2_norm(jax.tree.leaves(widen(value)))
    is_finite = jnp.isfinite(scaled)
    is_over = is_finite & (scaled > bound * scale)
    # Two factors, because their product could underflow.
    first = jnp.where(is_over, scale, 1)
    second = jnp.where(is_over, bound / jnp.where(is_over, scaled, 1), 1)

    def clip(x: Array) -> Array:
        return (jnp.where(is_finite, x, 0) * first * second).astype(x.dtype)

    norm = jnp.where(is_finite, scaled / scale, math.inf)
    return jax.tree.map(clip, value), norm, is_over | ~is_finite


def _total(terms: list[Array]) -> Array:
    """The sum of scalars that are not negative, in a kernel of its own."""
    # Without `abs`, XLA turns this into a chain, and copies that into each kernel that reads it.
    return jnp.sum(jnp.abs(jnp.stack([jnp.float32(0), *terms])))


@jax.jit
def _scaled_l2_norm(leaves: list[Array]) -> tuple[Array, Array]:
    """The norm of `scale * leaves`, and that scale: a power of two that keeps squares in range."""

    def squares(scale: Array | float) -> Array:
        return _total([jnp.sum(jnp.square(x * scale)) for x in leaves])

    plain = squares(1.0)
    scale = scale_into_range(plain)
    # Ordinary values are read once.
    total = jax.lax.cond(scale == 1, lambda: plain, lambda: squares(scale))
    # The square root has no finite gradient at 0.
    return jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total))), scale
