"""Federated k-means."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import fedjax_core as fc
from fedjax_core.aggregators import AggregationFactory, SumFactory

from .._round import (
    Broadcaster,
    Client,
    Finalizer,
    LearningProcess,
    Trained,
    compose,
    local_training,
)
from ..models._model import Model


def fed_kmeans(
    centroids: Any,
    *,
    column: str = "x",
    batch_size: int = 256,
    aggregator: AggregationFactory | None = None,
    broadcaster: Broadcaster | None = None,
) -> LearningProcess:
    """Mini-batch k-means (Sculley, 2010), in which a round's clients are the mini-batch.

    A centroid is the mean of its first value and of all the points ever assigned to it. The
    centroids are the trainable weights, their counts are `state["finalizer"]`, and the loss is a
    point's squared distance from its nearest centroid.

    Args:
      centroids: The first ones, along a leading axis, or a function that draws them from a key.
      column: The column that holds the points.
      batch_size: How many points are assigned at a time. It does not affect the result.
      aggregator: Gets, by centroid, the sum of `centroid - point` and the number of points. By
        default `SumFactory()`. One that gives a mean, with every client at weight 1, divides both
        by the cohort's size, so that the first centroids count for more. A count that noise makes
        negative adds nothing.
      broadcaster: Sends the centroids to the clients. By default, as they are.
    """
    settings = {"algorithm": "fed_kmeans", **locals()}

    def nearest(centroids: Array, batch: Any) -> tuple[Array, Array, Array]:
        """For each point: its nearest centroid, `centroid - point`, and the squared distance."""
        points = _points(batch, column, centroids)
        squares = jnp.square(centroids - points[:, None]).reshape(len(points), len(centroids), -1)
        distances = squares.sum(axis=-1)
        index = jnp.argmin(distances, axis=1)
        return index, centroids[index] - points, jnp.min(distances, axis=1)

    def client_step(client: Client) -> Trained:
        def assign(batch: Any, mask: Array) -> tuple[Any, Array]:
            index, offsets, distances = nearest(client.weights.trainable, batch)
            size = len(client.weights.trainable)
            index = jnp.where(mask, index, size)  # Padding falls outside, and is dropped.
            parts = offsets, jnp.ones(len(mask), offsets.dtype)
            return tuple(jax.ops.segment_sum(part, index, size) for part in parts), distances

        return client.sum(assign)

    work = local_training(
        Model(_initializer(centroids), lambda c, batch, mask, key: nearest(c, batch)[2]),
        None,
        batch_size=batch_size,
        shuffle=False,
        client_weighting="uniform",
        client_step=client_step,
        upload_like=lambda centroids: (centroids, _ones(centroids)),
    )
    move = Finalizer(lambda *inputs: fc.federated_map(_move, inputs), lambda w: _ones(w.trainable))
    aggregator = SumFactory() if aggregator is None else aggregator
    return compose(broadcaster, work, aggregator, move, settings=settings)


def _ones(centroids: Array) -> Array:
    return jnp.ones(len(centroids), centroids.dtype)


def _move(
    counts: Array, centroids: Array, aggregate: tuple[Array, Array]
) -> fc.MeasuredProcessOutput:
    offsets, assigned = aggregate
    counts += jnp.maximum(assigned, 0)  # Noise can make a count negative.
    divisors = jnp.expand_dims(counts, tuple(range(1, centroids.ndim)))
    return fc.MeasuredProcessOutput(counts, centroids - offsets / divisors, ())


def _initializer(centroids: Any) -> Callable[[Array], Array]:
    def checked(given: Any) -> Array:
        array = jnp.asarray(given)
        if array.ndim == 0 or array.size == 0:
            raise ValueError(
                f"`centroids` needs one row for each cluster, but has shape {array.shape}."
            )
        if not isinstance(array, jax.core.Tracer) and not jnp.isfinite(array).all():
            raise ValueError("`centroids` must be finite, but holds NaN or Inf.")
        return array.astype(jnp.promote_types(array.dtype, jnp.float32))

    if callable(centroids):
        return lambda key: checked(centroids(key))
    first = checked(centroids)
    return lambda key: first


def _points(batch: Any, column: str, centroids: Array) -> Array:
    if not isinstance(batch, Mapping) or column not in batch:
        found = list(batch) if isinstance(batch, Mapping) else "no named columns"
        raise ValueError(f"k-means needs the column `{column}`, but the data has {found}.")
    if (shape := batch[column].shape[1:]) != centroids.shape[1:]:
        raise ValueError(
            f"A centroid has shape {centroids.shape[1:]}, but a point in `{column}` has {shape}."
        )
    return batch[column].astype(centroids.dtype)
