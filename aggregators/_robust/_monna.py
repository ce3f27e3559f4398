"""Nearest-neighbour averaging around a trusted client."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fedjax_core._util._checks import check_integer
from fedjax_core._util._trees import scale_into_range

from .._factory import factory_class
from ._rows import Layout, Rows, row_sums, saturated
from ._server import Applied, Collected, FaultTolerant, ServerStep, applied


@factory_class
class MoNNAFactory(FaultTolerant):
    """The mean of the `n - f` values nearest to a trusted client's (Farhadkhani et al., 2023).

    That client is one of them. It measures `reference`, the index of the client that it trusted.

    Attributes:
      f: How many clients may be faulty. A round needs `2 * f + 1`.
      reference: That client's index into the population. In a round in which it is absent, or
        sends NaN or Inf, the client with the lowest index is trusted in its place.
    """

    f: int
    reference: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("reference", self.reference, 0)

    def check_population(self, population: int) -> None:
        if self.reference >= population:
            raise ValueError(
                f"`reference` is {self.reference}, which is no index into a population of "
                f"{population}."
            )

    def _server_step(self, layout: Layout, weight_type: Any, population: int | None) -> ServerStep:
        def apply(state: Any, cohort: Collected) -> Applied:
            rows, ids = cohort.rows, cohort.ids
            trusted = jnp.lexsort((ids, ids != self.reference, ~rows.usable))[0]
            mean = rows.mean_of(_nearest(rows, trusted, self.f))
            reference = jnp.where(rows.count > 0, ids[trusted], -1)
            return applied(state, mean, rows, layout, reference=reference)

        return ServerStep(tuple, apply)


@jax.jit
def _nearest(rows: Rows, trusted: Array, f: Array) -> Array:
    def squares(scale: Array | float) -> Array:
        def entry(x: Array, origin: Array) -> Array:
            return jnp.square(saturated(x - origin) * scale)

        return row_sums(entry, rows.values, rows.values[trusted])

    plain = squares(1.0)
    scales = scale_into_range(plain)
    # The trusted row is at a distance of zero. If all others are ordinary, they are read once.
    is_ordinary = jnp.sum(rows.usable & (scales != 1)) <= 1
    scaled = lax.cond(is_ordinary, lambda: plain, lambda: squares(scales[:, None]))
    order = jnp.lexsort((rows.fingerprints, scaled, -scales, ~rows.usable))
    return jnp.argsort(order) < rows.count - rows.still_hidden(f)
