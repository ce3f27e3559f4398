"""FLAME: clustering, clipping and noise, against backdoors."""

import dataclasses
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import fedjax_core as fc
from fedjax_core._util._checks import check_at_least_zero, check_flags, check_float32

from .._factory import factory_class
from .._server_model import ServerModel
from .._settings import check_seed, server_key
from ..privacy import normal_noise
from ._products import Products, cosine_distances, inner_products
from ._rows import Combined, Layout, Rows, saturated, shares
from ._server import Applied, Collected, Pairwise, ServerStep, applied


@factory_class
class FLAMEFactory(Pairwise):
    """The mean of the majority's cluster, clipped and with noise (Nguyen et al., 2022).

    It admits the first cluster that holds more than half of the clients, as their models are linked
    by cosine distance. It clips their updates to the median norm of all clients, and measures that
    as `clipping_norm`, with `admitted_count`. No epsilon holds, since the data sets the noise.

    It takes a client's model to be the server's model minus the update. Pass `cluster_updates=True`
    if the values are gradients, or if a wrapper rotates or reshapes them.

    Attributes:
      noise: The standard deviation of the noise, as a multiple of that norm.
      cluster_updates: Whether to take the cosines between the updates, and not between the models.
        It then needs no `ServerModel`, and takes values of any type.
      seed: Fixes the noise. By default it comes from fresh entropy.
    """

    noise: float = 0.001
    cluster_updates: bool = dataclasses.field(default=False, kw_only=True)
    seed: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_at_least_zero(noise=self.noise)
        check_float32(noise=self.noise)
        check_flags(cluster_updates=self.cluster_updates)
        check_seed(self.seed)

    def _server_step(self, layout: Layout, weight_type: Any, population: int | None) -> ServerStep:
        def initialize() -> Any:
            like = None if self.cluster_updates else fc.constant(0, layout.value_type)
            model = fc.federated_value(ServerModel(like), fc.SERVER)
            return OrderedDict(key=server_key(self.seed, "flame"), model=model)

        def apply(state: Any, cohort: Collected) -> Applied:
            rows, model = cohort.rows, None
            if not self.cluster_updates:
                model = layout.flatten(state["model"].trainable).astype(rows.values.dtype)
            updates, distances = _measure(rows, model)
            admitted = _majority(rows, distances)
            mean, bound = _clipped_mean(rows, updates, admitted)
            key, noise_key = jax.random.split(state["key"])
            noisy = mean + saturated(self.noise * bound) * normal_noise(noise_key, mean)
            return applied(
                OrderedDict(state, key=key),
                Combined(noisy, admitted),
                rows,
                layout,
                admitted_count=admitted.sum(dtype=jnp.int32),
                clipping_norm=bound.astype(jnp.float32),
            )

        return ServerStep(initialize, apply)


@jax.jit
def _measure(rows: Rows, model: Array | None) -> tuple[Products, Array]:
    """The updates' inner products, and the cosine distances between each `model - update`."""
    if model is None:
        updates = inner_products(rows.values, rows.usable)
        return updates, cosine_distances(updates)

    def with_model(block: Array, start: Array) -> Array:
        return jnp.vstack([block, lax.dynamic_slice_in_dim(model, start, block.shape[1])])

    both = inner_products(rows.values, jnp.append(rows.usable, True), with_model)
    updates, length = Products(both.scaled[:-1, :-1], both.scales[:-1]), both.lengths[-1]
    # A client's model is split into its parts along the server's model and across it.
    along = both.scaled[-1, :-1] / jnp.where(length > 0, length, 1)
    across = updates._replace(scaled=updates.scaled - along * along[:, None])
    own_length = saturated(length / both.scales[-1] * updates.scales)
    return updates, cosine_distances(across, own_length - along)


@jax.jit
def _majority(rows: Rows, distances: Array) -> Array:
    """HDBSCAN with `min_samples=1` and clusters of a majority, which is single linkage."""
    distances = jnp.where(jnp.eye(rows.usable.size, dtype=bool), 0, distances)
    distances = jnp.where(rows.usable & rows.usable[:, None], distances, jnp.inf)

    def by_way_of(i: Array, linked: Array) -> Array:
        return jnp.minimum(linked, jnp.maximum(linked[i], linked[i][:, None]))

    # The distance at which two rows come to be in one cluster.
    linked = lax.fori_loop(0, rows.usable.size, by_way_of, distances)
    reaches = jnp.sort(linked, axis=1)[:, rows.count // 2]
    return rows.usable & (linked[reaches.argmin()] <= reaches.min())


@jax.jit
def _clipped_mean(rows: Rows, updates: Products, admitted: Array) -> tuple[Array, Array]:
    lengths = saturated(updates.lengths / updates.scales)
    ascending = jnp.sort(jnp.where(rows.usable, lengths, jnp.inf))
    bound = ascending[(rows.count - 1) // 2] / 2 + ascending[rows.count // 2] / 2
    bound = jnp.where(rows.count > 0, bound, 0)
    factors = jnp.where(lengths > bound, bound / updates.lengths * updates.scales, 1)
    return rows.weighted_sum(shares(admitted.astype(bound.dtype)) * factors).row, bound
