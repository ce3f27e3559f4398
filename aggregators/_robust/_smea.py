"""Smallest maximum eigenvalue averaging."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._factory import factory_class
from ._distances import BySearch
from ._rows import Combined, Rows
from ._spectrum import largest_variance, measurable

# Each subset takes about `slots**3` steps.
_MOST_STEPS = 2**34
_SUBSETS_AT_ONCE = 16


@factory_class
class SMEAFactory(BySearch):
    """The mean of the `n - f` clients of least variance in any direction (Allouah et al., 2023).

    It tries every subset, so `comb(slots, f) * slots**3` may be at most `2**34`. That allows 362
    slots for `f = 1`, 128 for 2, 68 for 3, 35 for 5, and 23 for 11.

    For larger cohorts, use `CAFFactory`.

    Attributes:
      f: How many clients may be faulty, at most 11. A round needs `2 * f + 1`.
    """

    f: int
    _limit = 11, "CAFFactory"

    def _check_slots(self, slots: int) -> None:
        subsets = math.comb(slots, min(self.f, slots // 2))
        if subsets * slots**3 > _MOST_STEPS:
            raise ValueError(
                f"{self!r} would try {subsets:,} subsets of {slots:,} slots, but may try at most "
                f"{_MOST_STEPS // slots**3:,}. Use fewer clients, a smaller `f`, or CAFFactory."
            )

    def _combine(self, rows: Rows) -> Combined:
        return rows.mean_of(_least_variance(rows, int(self.f)))


@functools.partial(jax.jit, static_argnames="f")
def _least_variance(rows: Rows, f: int) -> Array:
    distances, counts, removed = measurable(rows, f)
    places = jnp.cumsum(counts) - 1
    # Row `k` holds comb(c, k) for each c.
    binomials = [jnp.ones(counts.size + 1, jnp.int32)]
    for _ in range(f):
        binomials.append(jnp.cumsum(binomials[-1]) - binomials[-1])
    subsets = jnp.stack(binomials)[removed, counts.sum()]

    def kept_in(number: Array) -> Array:
        """By the combinatorial number system, which numbers the subsets of the first rows first."""
        is_kept = counts
        for k in range(f, 0, -1):
            place = jnp.sum(binomials[k] <= number) - 1
            is_kept &= (places != place) | (k > removed)
            number -= jnp.where(k > removed, 0, binomials[k][place])
        return is_kept

    def variance_of(number: Array) -> Array:
        return largest_variance(distances.squared, kept_in(number).astype(rows.values.dtype))

    def search(turn: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        numbers = jnp.minimum(turn * _SUBSETS_AT_ONCE + jnp.arange(_SUBSETS_AT_ONCE), subsets - 1)
        variances = jnp.append(best[0], jax.vmap(variance_of)(numbers))
        return variances.min(), jnp.append(best[1], numbers)[variances.argmin()]

    start = jnp.array(jnp.inf, rows.values.dtype), jnp.zeros((), int)
    _, number = lax.fori_loop(0, -(-subsets // _SUBSETS_AT_ONCE), search, start)
    return distances.by_slot(kept_in(number))
