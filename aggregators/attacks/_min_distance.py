"""Min-Max and Min-Sum, which stay as near to the honest clients as those are to each other."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._trees import widen

from .._factory import factory_class
from ._attack import Attack
from ._geometry import Geometry, from_geometry
from ._view import RoundView, distance, norm


@factory_class
class _Deviating(Attack):
    direction: Literal["std", "unit", "sign"] = "std"

    measured = ("strength",)

    def __post_init__(self) -> None:
        if self.direction not in ("std", "unit", "sign"):
            raise ValueError(
                f"`direction` must be 'std', 'unit' or 'sign', but got {self.direction!r}."
            )

    def forge(self, mean: ArrayTree, heading: ArrayTree, strength: Array) -> ArrayTree:
        return jax.tree.map(lambda m, h: m + strength * h, mean, heading)

    def _heading(self, view: RoundView) -> fc.Value:
        """The direction, at a length of 1 unless it is zero."""

        def against(along: ArrayTree) -> ArrayTree:
            along = jax.tree.map(jnp.sign, along) if self.direction == "sign" else along
            length = norm(along)
            return jax.tree.map(lambda x: -x / jnp.where(length > 0, length, 1), along)

        return fc.federated_map(against, (view.std if self.direction == "std" else view.mean,))


@factory_class
class MinMax(_Deviating):
    """Attackers stay within the honest clients' diameter (Shejwalkar and Houmansadr, 2021).

    They leave the honest mean as far as they can while no honest client is further from them than
    two honest clients are from each other. That distance is measured as `strength`.

    Attributes:
      direction: They go against the honest standard deviations (`"std"`), against the mean
        (`"unit"`), or against its signs (`"sign"`).
    """

    def observe(self, view: RoundView) -> dict[str, Any]:
        def furthest(honest: Geometry) -> Array:
            # Each honest client's distance is a quadratic in the strength.
            slack = jnp.maximum(honest.squared.max() - honest.squared_offsets, 0)
            roots = honest.along + jnp.sqrt(jnp.square(honest.along) + slack)
            return roots.min(where=honest.is_honest, initial=jnp.inf) * honest.unit

        heading = self._heading(view)
        return {"heading": heading, "strength": from_geometry(furthest, view, view.mean, heading)}


@factory_class
class MinSum(_Deviating):
    """As `MinMax`, but by the sum of squared distances to the honest clients.

    An attacker's sum is at most the largest honest client's. Such a sum grows with the distance
    from the mean alone, so the attackers go as far from it as the furthest honest client is.
    """

    def observe(self, view: RoundView) -> dict[str, Any]:
        def offset(value: ArrayTree, mean: ArrayTree, honest_weight: Array) -> Array:
            return jnp.where(honest_weight != 0, distance(widen(value), mean), 0)

        inputs = view.value, fc.federated_broadcast(view.mean), view.honest_weight
        furthest = fc.federated_max(fc.federated_map(offset, inputs))
        strength = fc.federated_map(lambda x: jnp.maximum(x, 0), furthest)
        return {"heading": self._heading(view), "strength": strength}
