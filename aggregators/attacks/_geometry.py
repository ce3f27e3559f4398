"""The distances among a round's honest clients, for attacks that must not stand out by them."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from chex import ArrayTree
from jax import Array
from jax.flatten_util import ravel_pytree

import fedjax_core as fc
from fedjax_core._util._trees import widen

from ._view import RoundView


class Geometry(NamedTuple):
    """By slot, with zeros for all but the honest clients. Lengths are multiples of `unit`."""

    is_honest: Array
    is_attacker: Array
    squared: Array  # The squared distances between clients.
    squared_offsets: Array  # Those from the origin.
    along: Array  # The inner products of the offsets with `direction`.
    direction: Array
    unit: Array  # The largest entry of any offset, so that no square overflows.


def from_geometry(
    strength: Callable[[Geometry], Array], view: RoundView, origin: fc.Value, direction: fc.Value
) -> fc.Value:
    """`strength(geometry)` at the server, or 0 without honest clients. It holds all clients."""

    def measure(cohort: fc.Sequence, origin: ArrayTree, direction: ArrayTree) -> Array:
        if cohort.max_length == 0:
            return jnp.float32(0)
        (values, honest_weight, is_attacker), is_real = cohort.padded()
        is_honest, direction = is_real & (honest_weight != 0), _flat(direction)
        offsets = jnp.where(is_honest[:, None], values - _flat(origin), 0)
        unit = jnp.abs(offsets).max(initial=jnp.finfo(offsets.dtype).tiny)
        offsets = offsets / unit
        products = jnp.matmul(offsets, offsets.T, precision="highest")
        lengths = jnp.diagonal(products)
        squared = jnp.maximum(lengths + lengths[:, None] - products - products.T, 0)
        squared = jnp.where(is_honest & is_honest[:, None], squared, 0)
        along = jnp.matmul(offsets, direction, precision="highest")
        honest = Geometry(
            is_honest, is_real & is_attacker, squared, lengths, along, direction, unit
        )
        return jnp.float32(jnp.where(is_honest.any(), strength(honest), 0))

    clients = fc.federated_map(_flat, (view.value,)), view.honest_weight, view.is_attacker
    return fc.federated_map(measure, (fc.federated_collect(clients), origin, direction))


def _flat(value: ArrayTree) -> Array:
    return ravel_pytree(widen(value))[0]
