"""The clients' values as the server holds them: one matrix, with a row for each slot."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

import fedjax_core as fc
from fedjax_core._util._trees import widen

# Entries in a block. A CPU wants it in the cache; an accelerator wants few, large kernels.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**17, 2**26
_NARROWEST_BLOCK = 64
_FOLDS = 16


@dataclasses.dataclass(frozen=True)
class Layout:
    """Turns values of one type into rows, and back."""

    value_type: fc.Type

    def flatten(self, value: ArrayTree) -> Array:
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(value)])

    def unflatten(self, row: Array, *, narrow: bool = True) -> ArrayTree:
        """The value in its own dtypes or, if not `narrow`, in at least float32."""
        like = jax.eval_shape(lambda: fc.constant(0, self.value_type))
        leaves, tree = jax.tree.flatten(like if narrow else jax.eval_shape(widen, like))
        pairs = zip(lax.split(row, [x.size for x in leaves]), leaves, strict=True)
        return jax.tree.unflatten(
            tree, [part.reshape(x.shape).astype(x.dtype) for part, x in pairs]
        )


class Combined(NamedTuple):
    """What a rule makes of the rows."""

    row: Array
    weights: Array | None = None  # Of each slot, up to a common factor.


class Rows(NamedTuple):
    """Make it with `Rows.of`. A row that is not usable may hold anything."""

    values: Array  # In at least float32.
    present: Array  # Whether the slot has a client.
    usable: Array  # Whether it has a client, and all that the client sent is finite.
    fingerprints: Array  # A number that follows from the row's entries, and is finite if they are.

    @classmethod
    def of(cls, values: Array, present: Array, usable: Array) -> Self:
        fingerprints = _fingerprints(values)
        return cls(values, present, present & usable & jnp.isfinite(fingerprints), fingerprints)

    @property
    def count(self) -> Array:  # type: ignore[override]
        """The number of usable rows."""
        return jnp.sum(self.usable, dtype=jnp.int32)

    @property
    def non_finite_count(self) -> Array:
        return jnp.sum(self.present & ~self.usable, dtype=jnp.int32)

    def still_hidden(self, f: int | Array) -> Array:
        """How many of `f` faulty clients may be usable. NaN and Inf give a client away."""
        return jnp.maximum(f - self.non_finite_count, 0)

    def with_finite_values(self, function: Callable[[Array], Array]) -> Array:
        """`function` of the matrix, for one that gives the unusable rows a weight of 0."""

        def of_a_copy(values: Array) -> Array:
            return function(jnp.where(self.usable[:, None], values, 0))

        if is_small(self.values):
            return of_a_copy(self.values)
        return lax.cond(jnp.isfinite(self.fingerprints).all(), function, of_a_copy, self.values)

    def mean_of(self, chosen: Array) -> Combined:
        """The mean of the usable rows that `chosen` marks, or several means. Of none, it is 0."""
        return self.weighted_sum(shares((chosen & self.usable).astype(self.values.dtype)))

    def weighted_sum(self, weights: Array) -> Combined:
        """For weights that are 0 where a row is not usable."""
        return Combined(self.with_finite_values(lambda values: matmul(weights, values)), weights)


def saturated(mean: Array) -> Array:
    """Rounding can carry a mean of the largest floats past them. This brings it back."""
    largest = jnp.finfo(mean.dtype).max
    return jnp.clip(mean, -largest, largest)


def shares(weights: Array) -> Array:
    """Weights that add up to 1 along the last axis, so that no weighted sum overflows."""
    total = jnp.sum(weights, axis=-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


@jax.jit
def _fingerprints(values: Array) -> Array:
    """A fixed, irregular projection, whose coefficients are too small for it to overflow."""
    bits = lax.iota(jnp.uint32, values.shape[1])
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x2C1B3C6D)
    coefficients = (1 + bits.astype(values.dtype) / 2.0**32) / (4.0 * values.shape[1])
    return matmul(values, coefficients)


def matmul(left: Array, right: Array) -> Array:
    """The product in full precision, which is not the default on a GPU or TPU."""
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def is_small(matrix: Array) -> bool:
    """Whether the plainest program will do. So it must if the number of rows is not yet known."""
    return jax.export.is_symbolic_dim(matrix.size) or matrix.size <= _CPU_BLOCK


def row_sums(entry: Callable[..., Array], *arrays: Array) -> Array:
    """`entry(*arrays).sum(axis=1)`, for arrays that have the same columns.

    On a CPU, XLA shares an elementwise sum of slices among the cores, but not a reduction.
    """
    width = arrays[0].shape[1] // _FOLDS

    def part(start: int, stop: int | None) -> Array:
        return entry(*(x[..., start:stop] for x in arrays))

    if width == 0 or is_small(arrays[0]):
        return entry(*arrays).sum(axis=1)
    rest = part(_FOLDS * width, None).sum(axis=1)
    folded: Any = sum(part(i * width, (i + 1) * width) for i in range(_FOLDS))
    return matmul(folded, jnp.ones(width, folded.dtype)) + rest


def over_blocks(step: Callable[[Any, Array, Array, Array], Any], carry: Any, matrix: Array) -> Any:
    """Folds `step(carry, block, start, is_new)` over blocks of columns.

    The last block overlaps the one before it. `is_new` marks the columns that were not yet seen.
    """
    rows, columns = matrix.shape

    def in_blocks_of(entries: int) -> Callable[[], Any]:
        width = min(columns, max(entries // rows, _NARROWEST_BLOCK))

        def body(i: Array, carry: Any) -> Any:
            start = jnp.minimum(i * width, columns - width)
            block = lax.dynamic_slice_in_dim(matrix, start, width, 1, allow_negative_indices=False)
            return step(carry, block, start, start + jnp.arange(width) >= i * width)

        return lambda: lax.fori_loop(0, -(-columns // width), body, carry)

    if is_small(matrix):
        return step(carry, matrix, jnp.zeros((), int), jnp.ones(columns, bool))
    return lax.platform_dependent(
        cpu=in_blocks_of(_CPU_BLOCK), default=in_blocks_of(_ACCELERATOR_BLOCK)
    )
