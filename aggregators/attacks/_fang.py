"""The attacks of Fang et al. (2020) with full knowledge, on Krum and on the trimmed mean."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array
from jax.flatten_util import ravel_pytree

import fedjax_core as fc
from fedjax_core._util._checks import check_between, check_float32
from fedjax_core._util._trees import widen

from .._factory import factory_class
from ._attack import Attack
from ._geometry import Geometry, from_geometry
from ._view import RoundView

_LEAST_STRENGTH = 1e-5


@factory_class
class FangKrum(Attack):
    """Attackers send `-strength` times the signs of the honest mean, so that Krum picks them.

    The strength starts at the paper's upper bound. It is halved until Krum, with the round's number
    of attackers as `f`, would pick one of them, or until it is below 1e-5. It is measured.
    """

    measured = ("strength",)

    def forge(self, signs: ArrayTree, strength: Array) -> ArrayTree:
        return jax.tree.map(lambda x: -strength * x, signs)

    def observe(self, view: RoundView) -> dict[str, Any]:
        signs = fc.federated_map(functools.partial(jax.tree.map, jnp.sign), (view.mean,))
        origin = fc.constant(0, view.mean.type_signature)
        return {"signs": signs, "strength": from_geometry(_picked_by_krum, view, origin, signs)}


def _picked_by_krum(honest: Geometry) -> Array:
    is_honest, is_attacker, signs = honest.is_honest, honest.is_attacker, honest.direction
    is_other = ~jnp.eye(is_honest.size, dtype=bool)
    is_counted = jnp.arange(is_honest.size) < jnp.maximum(is_honest.sum() - 2, 1)

    def scores(distances: Array, among: Array) -> Array:
        nearest = jnp.sort(jnp.where(is_other & among, distances, jnp.inf), axis=1)
        return nearest.sum(axis=1, where=is_counted & jnp.isfinite(nearest))

    def lowest(scores: Array, among: Array) -> Array:
        return scores.min(where=among, initial=jnp.inf)

    def is_too_strong(strength: Array) -> Array:
        apart = honest.squared_offsets + strength * (
            2 * honest.along + strength * jnp.vdot(signs, signs)
        )
        apart = jnp.where(is_honest[:, None] & is_attacker, apart[:, None], 0)
        krum = scores(honest.squared + apart + apart.T, is_honest | is_attacker)
        is_picked = lowest(krum, is_attacker) < lowest(krum, is_honest)
        return ~is_picked & jnp.isfinite(strength) & (strength * honest.unit >= _LEAST_STRENGTH)

    spread = lowest(scores(jnp.sqrt(honest.squared), is_honest), is_honest)
    spread /= jnp.maximum(is_honest.sum() - is_attacker.sum() - 1, 1)
    bound = (spread + jnp.sqrt(honest.squared_offsets.max())) / signs.size**0.5
    return jax.lax.while_loop(is_too_strong, lambda strength: strength / 2, bound) * honest.unit


@factory_class
class FangTrimmedMean(Attack):
    """In each entry, attackers go just beyond all honest clients, against their mean's sign.

    Each draws uniformly between the honest extreme and that times or over `factor`, whichever is
    further out. It is meant for the trimmed mean and the median.
    """

    factor: float | Array = 2.0

    def __post_init__(self) -> None:
        check_between(1, math.inf, "[)", factor=self.factor)
        check_float32(factor=self.factor)

    def forge(
        self, mean: ArrayTree, lowest: ArrayTree, highest: ArrayTree, key: Array
    ) -> ArrayTree:
        (centre, unravel), (low, _), (high, _) = map(ravel_pytree, (mean, lowest, highest))
        edge = jnp.where(centre > 0, low, high)
        is_towards_zero = (centre > 0) == (edge > 0)
        end = jnp.where(is_towards_zero, edge / self.factor, edge * self.factor)
        return unravel(edge + (end - edge) * jax.random.uniform(key, edge.shape, edge.dtype))

    def observe(self, view: RoundView) -> dict[str, Any]:
        def among_honest(extreme: Callable[[Any], fc.Value], other: float) -> fc.Value:
            def mask(value: ArrayTree, weight: Array) -> ArrayTree:
                return jax.tree.map(lambda x: jnp.where(weight != 0, x, other), widen(value))

            return extreme(fc.federated_map(mask, (view.value, view.honest_weight)))

        return {
            "lowest": among_honest(fc.federated_min, math.inf),
            "highest": among_honest(fc.federated_max, -math.inf),
        }
