"""Makes pooling and its gradient fast on a CPU, as elementwise work on slices of the images.

Ties and NaN are treated as JAX treats them: of equal entries, the first gets the gradient. Large or
dilated windows are left to XLA.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, primitives

from .._util._trees import wide
from ._kernels import apart
from ._rewriting import Rule

# The program holds one operation for each place in the window. XLA's own gradient of max pooling
# is so slow that this pays for larger windows than in the forward pass.
_MOST_PLACES = 9
_MOST_PLACES_IN_GRADIENT = 64


def _pool(combine: Callable[..., Array], neutral: float, operand: Array, **params: Any) -> Array:
    """Computes `reduce_window_max` and its kin."""
    window, strides = params["window_dimensions"], params["window_strides"]

    def pool(padded: Array) -> Array:
        slices = _slices(padded.astype(wide(operand.dtype)), window, strides)
        return functools.reduce(combine, slices).astype(operand.dtype)

    return apart(pool, _pad(operand, neutral, params["padding"]))


def _pad(operand: Array, neutral: float, padding: Sequence[tuple[int, int]]) -> Array:
    if not np.any(padding):
        return operand
    value = np.array(neutral, operand.dtype)
    return apart(lambda x: lax.pad(x, value, [(*edges, 0) for edges in padding]), operand)


def _slices(padded: Array, window: Sequence[int], strides: Sequence[int]) -> Iterator[Array]:
    """For each place in the window, in row-major order, what every window holds there."""
    span = (np.subtract(padded.shape, window) // strides * strides + 1).tolist()
    for place in np.ndindex(*window):
        yield lax.slice(padded, place, list(map(operator.add, place, span)), strides)


def scatter_to_winners(source: Array, operand: Array, **params: Any) -> Array:
    """Computes `select_and_scatter_add`: adds each window's `source` where its extreme lies."""
    window, strides = params["window_dimensions"], params["window_strides"]
    # It is all elementwise work. XLA vectorises only the innermost axis, so that should be one
    # that is not pooled.
    unpooled = [i for i, size in enumerate(source.shape) if window[i] == strides[i] == 1 < size]
    order = sorted(range(source.ndim), key=lambda axis: axis in unpooled[-1:])
    settings = ([values[i] for i in order] for values in (window, strides, params["padding"]))
    source, operand = source.transpose(order), operand.transpose(order)
    return _scatter(source, operand, params["select_prim"], *settings).transpose(np.argsort(order))


def _scatter(
    source: Array,
    operand: Array,
    keeps: Primitive,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Array:
    padded = _pad(operand, -np.inf if keeps is primitives.ge_p else np.inf, padding)
    winners = apart(lambda x: _find_winners(x, keeps, window, strides), padded)
    # Cut each window into tiles the size of the stride. A tile of the result then takes one tile
    # from each of a few neighbouring windows.
    reach = (np.subtract(window, 1) // strides).tolist()
    source, winners = (_pad(x, 0, [(n, n) for n in reach]) for x in (source, winners))
    total = _spread_over_tiles(source, winners, window, strides, reach)
    sizes = zip(padding, operand.shape, total.shape, strict=True)
    edges = [(-low, low + size - covered, 0) for (low, _), size, covered in sizes]
    return lax.pad(total, np.zeros((), total.dtype), edges)


def _find_winners(
    padded: Array, keeps: Primitive, window: Sequence[int], strides: Sequence[int]
) -> Array:
    """The row-major place of each window's extreme, with XLA's treatment of ties and NaN."""
    best, *rivals = _slices(padded, window, strides)
    winners = lax.full_like(best, 0, np.int32)
    for place, rival in enumerate(rivals, start=1):
        kept = keeps.bind(best, rival)
        best, winners = jnp.where(kept, best, rival), jnp.where(kept, winners, place)
    return winners


def _spread_over_tiles(
    source: Array, winners: Array, window: Sequence[int], strides: Sequence[int], reach: list[int]
) -> Array:
    """Each entry of a tile sums the sources of the windows whose winner it is."""
    places = np.arange(math.prod(window), dtype=np.int32).reshape(window)
    places = np.pad(places, [(0, stride) for stride in strides], constant_values=-1)
    counts = np.subtract(source.shape, reach)
    grid_shape = np.ravel([(count, 1) for count in counts])
    tile_shape = np.ravel([(1, stride) for stride in strides])
    # Axes of length 1 would lead XLA to layouts that it cannot vectorise.
    needed = grid_shape * tile_shape > 1
    grid_shape, tile_shape = grid_shape[needed], tile_shape[needed]

    def share(source: Array, winners: Array, back: tuple[int, ...]) -> Array:
        tile = places[*(slice(n * s, n * s + s) for n, s in zip(back, strides, strict=True))]
        start = np.subtract(reach, back)
        source, winners = (
            lax.slice(x, start.tolist(), (start + counts).tolist()).reshape(grid_shape)
            for x in (source, winners)
        )
        return jnp.where(winners == tile.reshape(tile_shape), source, 0)

    def spread(source: Array, winners: Array) -> Array:
        shares = (share(source, winners, back) for back in np.ndindex(*np.add(reach, 1)))
        return functools.reduce(lax.add, shares)

    return apart(spread, source, winners).reshape(counts * strides)


def _is_small(most: int, operand: Any, *_: Any, **params: Any) -> bool:
    window = params["window_dimensions"]
    dilations = (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
    return (
        all(isinstance(size, int) for size in window)
        and math.prod(window) <= most
        and all(dilation == 1 for dilation in dilations)
        and jnp.issubdtype(operand.dtype, jnp.floating)
    )


def _forward_rule(primitive: Primitive, combine: Callable[..., Array], neutral: float) -> Rule:
    suits = functools.partial(_is_small, _MOST_PLACES)
    return Rule(primitive, functools.partial(_pool, combine, neutral), suits=suits)


POOLING_RULES = (
    _forward_rule(primitives.reduce_window_max_p, lax.max, -np.inf),
    _forward_rule(primitives.reduce_window_min_p, lax.min, np.inf),
    _forward_rule(primitives.reduce_window_sum_p, lax.add, 0),
    Rule(
        primitives.select_and_scatter_add_p,
        scatter_to_winners,
        suits=functools.partial(_is_small, _MOST_PLACES_IN_GRADIENT),
    ),
)
