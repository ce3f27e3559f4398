"""Rules that treat each coordinate on its own, and the sorting that they need.

Columns are sorted by a network of comparisons, which runs on many of them at once. `jnp.sort` takes
one column at a time, and is a hundred times slower on a CPU.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._factory import factory_class
from ._rows import Combined, Rows, is_small, matmul, over_blocks, shares
from ._server import FaultTolerant, Rule

# Up to here the network is written out as one kernel. Its compile time grows faster than it does.
_MOST_UNROLLED = 128
_LEAST_FENCED = 16


@factory_class
class MedianFactory(Rule):
    """The median of each coordinate (Yin et al., 2018).

    For an even number of clients it is halfway between the two middle values.
    """

    def _combine(self, rows: Rows) -> Combined:
        return Combined(_trimmed_mean(rows, (rows.count - 1) // 2))


@factory_class
class TrimmedMeanFactory(FaultTolerant, Rule):
    """Each coordinate's mean, without its `f` lowest and `f` highest values (Yin et al., 2018).

    Attributes:
      f: How many clients may be faulty. A round needs `2 * f + 1`.
    """

    f: int

    def _combine(self, rows: Rows) -> Combined:
        return Combined(_trimmed_mean(rows, rows.still_hidden(self.f)))


@factory_class
class MeanAroundMedianFactory(FaultTolerant, Rule):
    """Each coordinate's mean, without the `f` values furthest from its median (Xie et al., 2018).

    Of two values that are equally far, the lower is kept.

    Attributes:
      f: How many clients may be faulty. A round needs `2 * f + 1`.
    """

    f: int

    def _combine(self, rows: Rows) -> Combined:
        return Combined(mean_around_median(rows, rows.still_hidden(self.f)))


@jax.jit
def _trimmed_mean(rows: Rows, trimmed: Array) -> Array:
    return mean_of_ranks(rows, trimmed, rows.count - trimmed)


@jax.jit
def mean_around_median(rows: Rows, dropped: Array) -> Array:
    count, dtype = rows.count, rows.values.dtype
    kept = jnp.maximum(count - dropped, 1)
    ranks = jnp.arange(rows.usable.size)

    def of_sorted(block: Array) -> Array:
        halves = block / 2  # Their differences cannot overflow.
        middle = halves[(count - 1) // 2] / 2 + halves[count // 2] / 2
        # The values that are kept are a run. It moves up for as long as that brings it nearer.
        above = jnp.take(halves, ranks + kept, axis=0, mode="clip")
        moves = (middle - halves > above - middle).astype(dtype)
        start = matmul((ranks < dropped).astype(dtype), moves)
        is_kept = (start <= ranks[:, None]) & (ranks[:, None] < start + kept)
        return matmul(jnp.ones(ranks.size, dtype) / kept, jnp.where(is_kept, block, 0))

    return map_sorted(of_sorted, rows)


def mean_of_ranks(rows: Rows, start: Array, stop: Array) -> Array:
    """In each column, the mean of the usable values from rank `start` up to `stop`."""
    slots, dtype = rows.values.shape[0], rows.values.dtype
    ranks = jnp.arange(slots)
    weights = shares(((start <= ranks) & (ranks < stop)).astype(dtype))
    if is_small(rows.values) or slots > _MOST_UNROLLED:
        return map_sorted(lambda block: matmul(weights, block), rows)
    floors = _floors(rows)
    keys = _sorted([_keys(rows.values[i], floors[i]) for i in range(slots)], rows.count >> 31)
    return sum(
        (_floats(key, dtype) * weights[i] for i, key in enumerate(keys)), jnp.zeros((), dtype)
    )


def map_sorted(function: Callable[[Array], Array], rows: Rows) -> Array:
    """One number for each column, from `function` of blocks of sorted columns.

    The usable values come first. The largest float stands for each of the others.
    """
    floors = _floors(rows)[:, None]

    def step(result: Array, block: Array, start: Array, is_new: Array) -> Array:
        ordered = _floats(_sorted_in_a_loop(_keys(block, floors)), block.dtype)
        return lax.dynamic_update_slice_in_dim(result, function(ordered), start, 0)

    return over_blocks(step, jnp.zeros(rows.values.shape[1], rows.values.dtype), rows.values)


def sort_columns(matrix: Array) -> Array:
    """For a matrix that is finite."""
    return _floats(_sorted_in_a_loop(_keys(matrix, ~_largest_key(matrix.dtype))), matrix.dtype)


def _sorted(keys: list[Array], zero: Array) -> list[Array]:
    """Batcher's odd-even merge sort. The compiler must not know that `zero` is."""
    half = len(keys) // 2
    if not half:
        return keys
    halves = _sorted(keys[:half], zero), _sorted(keys[half:], zero)
    if half < _LEAST_FENCED:
        return _merged(*halves)
    # LLVM spends seconds on analysing deep chains of integer minima. This cuts them.
    return _merged(*([key ^ zero for key in part] for part in halves))


def _merged(left: list[Array], right: list[Array]) -> list[Array]:
    if not left or not right:
        return left + right
    if len(left) == len(right) == 1:
        return [lax.min(left[0], right[0]), lax.max(left[0], right[0])]
    (first, *even), odd = _merged(left[::2], right[::2]), _merged(left[1::2], right[1::2])
    pairs = [key for a, b in zip(odd, even, strict=False) for key in _merged([a], [b])]
    return [first, *pairs, *odd[len(even) :], *even[len(odd) :]]


def _sorted_in_a_loop(keys: Array) -> Array:
    """A bitonic sort, whose program has the same size for any number of rows."""
    slots = keys.shape[0]
    if jax.export.is_symbolic_dim(slots):
        return lax.sort(keys, dimension=0)
    own = jnp.arange(slots, dtype=jnp.int32)

    def compare(keys: Array, flipped: Array) -> tuple[Array, None]:
        partner = jnp.where(own ^ flipped < slots, own ^ flipped, own)
        other = keys.at[partner].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where((own < partner)[:, None], lax.min(keys, other), lax.max(keys, other)), None

    flips = [
        flipped
        for level in range((slots - 1).bit_length())
        for flipped in (2 ** (level + 1) - 1, *(2**bit for bit in reversed(range(level))))
    ]
    return lax.scan(compare, keys, jnp.array(flips, jnp.int32))[0]


def _floors(rows: Rows) -> Array:
    """For each row, a key that its own are raised to: the largest float's if it is not usable."""
    largest = _largest_key(rows.values.dtype)
    return jnp.where(rows.usable, ~largest, largest)


def _keys(values: Array, floor: Array) -> Array:
    """Integers in the order of the floats. A CPU compares them twice as fast."""
    largest = _largest_key(values.dtype)
    return jnp.clip(_flip(lax.bitcast_convert_type(values, largest.dtype)), floor, largest)


def _floats(keys: Array, dtype: jnp.dtype) -> Array:
    return lax.bitcast_convert_type(_flip(keys), dtype)


def _largest_key(dtype: jnp.dtype) -> Array:
    return jnp.finfo(dtype).max.view(f"int{8 * dtype.itemsize}")


def _flip(bits: Array) -> Array:
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & jnp.iinfo(bits.dtype).max)
