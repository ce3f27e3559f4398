"""The lengths of rows and the angles between them, for rows of any size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ._rows import matmul, over_blocks, row_sums, saturated


class Lengths(NamedTuple):
    """Each length is `scaled / scales`, which may itself be beyond the range of a float."""

    scaled: Array
    scales: Array  # Powers of two: small for the huge rows, large for the tiny ones, or else 1.

    @property
    def plain(self) -> Array:
        return saturated(self.scaled / self.scales)


def row_lengths(values: Array, usable: Array, origin: Array | None = None) -> Lengths:
    """Of the usable rows, or of their offsets from `origin`. Ordinary rows are read once."""
    limits, origins = jnp.finfo(values.dtype), [] if origin is None else [origin]

    def squares(scale: Array | float) -> Array:
        def entry(x: Array, z: Array | float = 0.0) -> Array:
            return jnp.square(saturated(x - z) * scale)

        return jnp.where(usable, row_sums(entry, values, *origins), 0)

    plain, step = squares(1.0), 2.0 ** (limits.maxexp * 3 // 4)
    is_huge, is_tiny = jnp.isinf(plain), plain < limits.tiny / limits.eps**2
    scales = jnp.where(is_huge, 1 / step, jnp.where(is_tiny, step, 1)).astype(values.dtype)
    # One tiny row may be the origin itself.
    is_ordinary = ~is_huge.any() & (jnp.sum(is_tiny & usable) <= len(origins))
    total = lax.cond(is_ordinary, lambda: plain, lambda: squares(scales[:, None]))
    return Lengths(jnp.sqrt(total), scales)


def cosine_distances(values: Array, usable: Array, origin: Array | None = None) -> Array:
    """One minus the cosine, between the rows or their offsets from `origin`. For zeros it is 1."""
    lengths = row_lengths(values, usable, origin)
    has_direction = usable & (lengths.scaled > 0)
    factors = 1 / jnp.where(has_direction, lengths.scaled, 1)
    if origin is not None:
        # Offsets that point nearly the same way differ in digits that a cosine would lose.
        own = row_lengths(origin[None], jnp.ones(1, bool))
        common = origin * own.scales / jnp.where(own.scaled > 0, own.scaled, 1)

    def add(total: Array, block: Array, start: Array, is_new: Array) -> Array:
        def part(row: Array) -> Array:
            return lax.dynamic_slice_in_dim(row, start, is_new.size)

        block = block if origin is None else saturated(block - part(origin))
        units = block * lengths.scales[:, None] * factors[:, None]
        units = jnp.where(is_new, units if origin is None else units + part(common), 0)
        return total + matmul(units, units.T)

    products = over_blocks(add, jnp.zeros((usable.size,) * 2, values.dtype), values)
    halves = jnp.diagonal(products) / 2
    distances = jnp.maximum(halves + halves[:, None] - (products + products.T) / 2, 0)
    return jnp.where(has_direction & has_direction[:, None], distances, 1)
