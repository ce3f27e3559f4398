"""Divide and conquer: spectral filtering on a random sample of the coordinates."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import fedjax_core as fc
from fedjax_core._util._checks import check_between, check_count

from .._factory import factory_class
from .._settings import check_seed, server_key
from ._rows import Layout, Rows
from ._server import Applied, Collected, FaultTolerant, Pairwise, ServerStep, applied
from ._spectrum import measurable, outlier_scores


@factory_class
class DnCFactory(Pairwise, FaultTolerant):
    """The mean without the outliers in the main direction (Shejwalkar and Houmansadr, 2021).

    Each iteration draws coordinates, scores the clients by their squared offsets along the
    direction of most variance in those, and rejects the highest. It sees no other coordinates.

    Attributes:
      f: How many clients may be faulty. A round needs `2 * f + 1`, and more than it may reject.
      iterations: A client must pass all of them.
      sample_size: The coordinates that an iteration draws, or all if there are fewer.
      filter_fraction: An iteration rejects this times `f` clients, rounded up.
      seed: Fixes the coordinates. By default they come from fresh entropy.
    """

    f: int
    iterations: int = 1
    sample_size: int = 10_000
    filter_fraction: float = 1.0
    seed: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(iterations=self.iterations, sample_size=self.sample_size)
        check_between(0, 100, "(]", filter_fraction=self.filter_fraction)
        check_seed(self.seed)

    @property
    def _rejected(self) -> int:
        return math.ceil(round(self.filter_fraction * self.f, 6))

    @property
    def _least_clients(self) -> int:
        return max(super()._least_clients, int(self.iterations) * self._rejected + 1)

    def _server_step(self, layout: Layout, weight_type: Any, population: int | None) -> ServerStep:
        def apply(key: Array, cohort: Collected) -> Applied:
            keys = jax.random.split(key, self.iterations + 1)
            passed = _passed(cohort.rows, keys[1:], self._rejected, int(self.sample_size))
            return applied(keys[0], cohort.rows.mean_of(passed), cohort.rows, layout)

        return ServerStep(lambda: server_key(self.seed, "dnc"), apply)


@functools.partial(jax.jit, static_argnames="sample_size")
def _passed(rows: Rows, keys: Array, rejected: Array, sample_size: int) -> Array:
    def passes(key: Array) -> Array:
        sample = rows
        if sample_size < (size := rows.values.shape[1]):
            # A sequence is shuffled lazily, where `jax.random.choice` would sort all coordinates.
            drawn = fc.Sequence.from_arrays(jnp.arange(size)).shuffle(key).take(sample_size)
            sample = rows._replace(values=rows.values[:, drawn.padded()[0]])
        distances, counts, hidden = measurable(sample, rejected)
        _, scores = outlier_scores(distances.squared, counts.astype(rows.values.dtype))
        ranks = jnp.argsort(jnp.argsort(jnp.where(counts, scores, jnp.inf)))
        return distances.by_slot(ranks < counts.sum() - hidden)

    return lax.map(passes, keys).all(axis=0)
