"""The lengths of rows and the angles between them, for rows of any size."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fedjax_core._util._trees import scale_into_range

from ._rows import matmul, over_blocks


class Products(NamedTuple):
    """The inner products of rows, each of which was first multiplied by its scale."""

    scaled: Array
    scales: Array  # Powers of two, which are 1 unless a row's squares overflow or underflow.

    @property
    def lengths(self) -> Array:
        """Of the scaled rows."""
        return jnp.sqrt(jnp.maximum(jnp.diagonal(self.scaled), 0))


def inner_products(
    matrix: Array, usable: Array, rows_of: Callable[[Array, Array], Array] = lambda block, _: block
) -> Products:
    """Of `rows_of(block, start)`, over blocks of columns. Ordinary rows are read once."""

    def measure(search: tuple[Products, Array, Array]) -> tuple[Products, Array, Array]:
        _, scales, tries_left = search

        def add(total: Array, block: Array, start: Array, is_new: Array) -> Array:
            rows = rows_of(block, start) * jnp.where(is_new, scales[:, None], 0)
            return total + matmul(rows, rows.T)

        products = over_blocks(add, zeros, matrix)
        products = jnp.where(usable & usable[:, None], (products + products.T) / 2, 0)
        better = jnp.where(usable, scale_into_range(4 * jnp.diagonal(products)), 1)
        return Products(products, scales), better, (tries_left - 1) * (better != 1).any()

    zeros, ones = jnp.zeros((usable.size,) * 2, matrix.dtype), jnp.ones(usable.size, matrix.dtype)
    start = Products(zeros, ones), ones, jnp.int32(2)
    return lax.while_loop(lambda search: search[2] > 0, measure, start)[0]


def cosine_distances(products: Products, along: Array | float = 0.0) -> Array:
    """One minus the cosine, between rows that have the further coordinate `along`. For zeros, 1.

    It keeps its digits when that coordinate dwarfs the others, and all cosines are nearly 1.
    """
    lengths = jnp.hypot(along, products.lengths)
    is_zero = lengths == 0
    lengths = jnp.where(is_zero, 1, lengths)
    across, along = products.scaled / lengths / lengths[:, None], along / lengths
    squares = jnp.diagonal(across)
    chords = jnp.square(along - along[:, None]) + (squares + squares[:, None]) - (across + across.T)
    return jnp.where(is_zero | is_zero[:, None], 1, jnp.maximum(chords / 2, 0))
