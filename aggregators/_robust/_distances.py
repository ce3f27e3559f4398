"""Rules that choose clients by their distances from each other.

The distances stay accurate when rows are nearly equal, huge or tiny.
"""

import functools
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fedjax_core._util._checks import check_integer

from .._factory import factory_class
from ._coordinatewise import mean_around_median, sort_columns
from ._rows import Combined, Rows, matmul, over_blocks, row_sums
from ._server import FaultTolerant, Pairwise, Rule

# A centre is replaced if it is further from a majority than 4 times that majority's radius.
_MOST_SQUARED_OFFSET = 16
# A new centre is nearer by a factor of hundreds, so these cross the whole range of a float.
_MOST_CENTRES = 32
# The search for the least diameter reads 2**f matrices of distances, `f` times each.
_MOST_SEARCHED, _SEARCHED_AT_ONCE = 2**26, 2**20


def magnitudes(rows: Rows) -> tuple[Array, Array]:
    """Each row's mean absolute entry, and their median, which a minority cannot make large."""
    largest = jnp.finfo(rows.values.dtype).max
    sizes = jnp.minimum(row_sums(jnp.abs, rows.values), largest) / rows.values.shape[1]
    sizes = jnp.where(rows.usable, sizes, largest)
    return sizes, jnp.sort(sizes)[jnp.maximum(rows.count - 1, 0) // 2]


def scale_for(magnitude: Array) -> Array:
    """A power of two that brings the magnitude near 1. Multiplying by it is exact."""
    most = jnp.finfo(magnitude.dtype).maxexp - 8
    return jnp.ldexp(jnp.ones_like(magnitude), jnp.clip(-jnp.frexp(magnitude)[1], -most, most))


class Distances(NamedTuple):
    """Between all rows, listed by fingerprint so that the clients' order breaks no tie.

    The usable rows come first. The largest float stands for a distance to any other row, and for
    one that overflows.
    """

    squared: Array  # Up to a common factor.
    ascending: Array  # The same, with each row sorted.
    slots: Array  # The slot of each row in the list.

    def by_slot(self, listed: Array) -> Array:
        """An array whose last axis follows the list, in the order of the slots."""
        return listed[..., jnp.argsort(self.slots)]


class _Search(NamedTuple):
    squared: Array
    ascending: Array
    centre: Array
    tries_left: Array


def pairwise_distances(rows: Rows) -> Distances:
    """By a matrix product of the rows' offsets from a centre.

    Its error grows with those offsets, so the centre must be among the honest rows. It is the row
    of median magnitude, unless the distances show a majority to be far from that.
    """
    slots = jnp.lexsort((rows.fingerprints, ~rows.usable))
    usable = rows.usable[slots]
    sizes, typical = magnitudes(rows)
    scale = scale_for(typical)
    largest = jnp.finfo(scale.dtype).max

    def measure(search: _Search) -> _Search:
        products = _offset_products(rows.values, slots[search.centre], scale)[slots][:, slots]
        lengths = jnp.diagonal(products)
        squared = (lengths[:, None] + lengths) - (products + products.T)
        is_known = jnp.isfinite(squared) & usable & usable[:, None]
        squared = jnp.where(is_known, jnp.maximum(squared, 0), largest)
        squared = jnp.where(jnp.eye(slots.size, dtype=bool), 0, squared)
        ascending = sort_columns(squared).T
        radii = ascending[:, rows.count // 2]
        best = jnp.argmin(radii)
        is_far = squared[search.centre, best] / _MOST_SQUARED_OFFSET > radii[best]
        return _Search(squared, ascending, best, jnp.where(is_far, search.tries_left - 1, 0))

    unknown = jnp.zeros((slots.size, slots.size), scale.dtype)
    start = _Search(unknown, unknown, jnp.argmax(sizes[slots] == typical), jnp.int32(_MOST_CENTRES))
    found = lax.while_loop(lambda search: search.tries_left > 0, measure, start)
    return Distances(found.squared, found.ascending, slots)


def _offset_products(values: Array, centre: Array, scale: Array) -> Array:
    def add(total: Array, block: Array, start: Array, is_new: Array) -> Array:
        factor = jnp.where(is_new, scale, 0)
        origin = lax.dynamic_slice(values, (centre, start.astype(centre.dtype)), (1, factor.size))
        offsets = block * factor - origin * factor
        return total + matmul(offsets, offsets.T)

    return over_blocks(add, jnp.zeros((values.shape[0],) * 2, values.dtype), values)


class ByDistance(Pairwise, FaultTolerant, Rule):
    """Judges the clients by the distances between them."""


class BySearch(ByDistance):
    """Searches among subsets of the clients."""

    _limit: ClassVar[tuple[int, str]]  # The largest `f`, and the rule to use beyond it.

    def __post_init__(self) -> None:
        most, alternative = self._limit
        if check_integer("f", self.f, 0, None) > most:
            raise ValueError(
                f"`f` must be from 0 to {most}, as the search takes time exponential in it, but "
                f"got {self.f}. For more, use {alternative}."
            )


@factory_class
class KrumFactory(ByDistance):
    """The value of the client with the lowest score (Blanchard et al., 2017).

    A score is the sum of squared distances to the `n - f - 2` nearest other clients.

    Attributes:
      f: How many clients may be faulty. A round needs `2 * f + 3`.
    """

    f: int
    _least = 2, 3

    def _combine(self, rows: Rows) -> Combined:
        ranks = _krum_ranks(rows, self.f)
        return Combined(rows.values[jnp.argmin(ranks)], ranks == 0)


@factory_class
class MultiKrumFactory(ByDistance):
    """The mean of the `n - f` clients with the lowest Krum scores (Blanchard et al., 2017).

    Attributes:
      f: How many clients may be faulty. A round needs `2 * f + 3`.
    """

    f: int
    _least = 2, 3

    def _combine(self, rows: Rows) -> Combined:
        return rows.mean_of(_krum_ranks(rows, self.f) < rows.count - rows.still_hidden(self.f))


@factory_class
class BulyanFactory(ByDistance):
    """Krum, again and again, then a mean around the median (El Mhamdi et al., 2018).

    Each Krum takes one client from those that are left, until it has `n - 2 * f`. In each
    coordinate, the `n - 4 * f` of their values that are nearest their median are averaged.

    The last picks have fewer clients left than Krum is defined for. They count at least one
    neighbour.

    Attributes:
      f: How many clients may be faulty. A round needs `4 * f + 3`.
    """

    f: int
    _least = 4, 3

    def _combine(self, rows: Rows) -> Combined:
        chosen = rows._replace(usable=_repeated_krum(rows, self.f))
        return Combined(mean_around_median(chosen, 2 * rows.still_hidden(self.f)), chosen.usable)


@factory_class
class MinimumDiameterFactory(BySearch):
    """The mean of the `n - f` clients whose largest distance is least (El Mhamdi et al., 2018).

    The search is exact, and takes time exponential in `f`. So a cohort may have at most
    `8192 / 2**(f / 2)` slots: 1,448 for `f = 5`, 256 for 10 and 45 for 15.

    Attributes:
      f: How many clients may be faulty, at most 15. A round needs `2 * f + 1`.
    """

    f: int
    _limit = 15, "MultiKrumFactory"

    def _check_slots(self, slots: int) -> None:
        if slots > (most := math.isqrt(_MOST_SEARCHED >> int(self.f))):
            raise ValueError(
                f"{self!r} can search at most {most:,} clients, but the cohort has {slots:,} "
                "slots. Use fewer clients, a smaller `f`, or MultiKrumFactory."
            )

    def _combine(self, rows: Rows) -> Combined:
        return rows.mean_of(_least_diameter(rows, int(self.f)))


def _krum_scores(ascending: Array, is_left: Array, f: Array) -> Array:
    """From each row's distances in ascending order, and which of them are to rows still left."""
    # The nearest is the row itself. With fewer rows than Krum is defined for, one other counts.
    counted = jnp.maximum(jnp.sum(is_left[0]) - f - 1, 2)
    is_counted = is_left & (jnp.cumsum(is_left, axis=1) <= counted)
    scores = jnp.sum(jnp.where(is_counted, ascending, 0), axis=1)
    return jnp.minimum(scores, jnp.finfo(scores.dtype).max)


@jax.jit
def _krum_ranks(rows: Rows, f: Array) -> Array:
    """Each slot's place, from the lowest score to the highest. Unusable rows come last."""
    distances = pairwise_distances(rows)
    is_usable = jnp.arange(rows.usable.size) < rows.count
    scores = _krum_scores(distances.ascending, is_usable[None], rows.still_hidden(f))
    return distances.by_slot(jnp.argsort(jnp.argsort(jnp.where(is_usable, scores, jnp.inf))))


@jax.jit
def _repeated_krum(rows: Rows, f: Array) -> Array:
    distances, f = pairwise_distances(rows), rows.still_hidden(f)
    order = jnp.argsort(distances.squared, axis=1)

    def take_best(_: Array, is_left: Array) -> Array:
        scores = _krum_scores(distances.ascending, is_left[order], f)
        return is_left.at[jnp.argmin(jnp.where(is_left, scores, jnp.inf))].set(False)

    is_usable = jnp.arange(rows.usable.size) < rows.count
    return distances.by_slot(
        is_usable & ~lax.fori_loop(0, rows.count - 2 * f, take_best, is_usable)
    )


@functools.partial(jax.jit, static_argnames="f")
def _least_diameter(rows: Rows, f: int) -> Array:
    """Only dropping an end of the longest distance can shorten it. So `f` such choices suffice."""
    distances, slots = pairwise_distances(rows), rows.usable.size

    def among(is_left: Array) -> Array:
        return jnp.where(is_left & is_left[:, None], distances.squared, -1)

    def left_after(choices: Array) -> Array:
        def drop(i: Array, is_left: Array) -> Array:
            lengths = among(is_left)
            one = jnp.argmax(lengths.max(axis=1))
            end = jnp.where((choices >> i) & 1, jnp.argmax(lengths[one]), one)
            return is_left.at[end].set(False)

        return lax.fori_loop(0, rows.still_hidden(f), drop, jnp.arange(slots) < rows.count)

    at_once = 1 if jax.export.is_symbolic_dim(slots) else max(_SEARCHED_AT_ONCE // slots**2, 1)
    diameters = lax.map(
        lambda choices: among(left_after(choices)).max(),
        jnp.arange(2**f),
        batch_size=min(2 ** (at_once.bit_length() - 1), 2**f),
    )
    return distances.by_slot(left_after(jnp.argmin(diameters)))
