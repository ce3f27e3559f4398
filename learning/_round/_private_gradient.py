"""The gradient of one step of DP-SGD: a Poisson batch, a clip for each example, and noise."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import fedjax_core as fc
from fedjax_core._util._trees import any_key, cast_like, widen
from fedjax_core._xla._per_example import factored, how_rows_mix
from fedjax_core.aggregators.privacy import DPSGD, normal_noise

from .._scores._sums import Sums, add_sums, batch_sums
from ..models._model import Model, ModelWeights
from ._poisson import fold_poisson_batch

# The most numbers that the gradients of the examples in hand may have.
_MOST_ENTRIES = 1 << 25


def private_gradient(
    privacy: DPSGD, model: Model, like: ModelWeights, data: fc.Sequence, batch_size: int
) -> Callable[[ModelWeights, Array, Array], tuple[Any, Sums]]:
    """A function of the weights, the model's key and a secret one. Its sums have no noise.

    The model sees one example at a time, so nothing that it does can let one affect another.
    """
    _check_model(model, like, data.element_spec)

    def differentiate(weights: ModelWeights, example: Any, key: Array) -> tuple[Any, Sums]:
        def loss(trainable: Any) -> tuple[Array, Sums]:
            batch, mask = jax.tree.map(lambda x: x[None], example), jnp.ones(1, bool)
            current = weights._replace(trainable=trainable)
            sums = batch_sums(model._apply(current, batch, mask, key, training=True), mask)
            return sums["loss"][0], sums

        return jax.grad(loss, has_aux=True)(weights.trainable)

    shapes = like, data.element_spec, any_key()
    of_example: Any = factored(differentiate, *shapes)
    width = _width(batch_size, jax.eval_shape(of_example, *shapes)[0])

    def gradient(weights: ModelWeights, model_key: Array, secret: Array) -> tuple[Any, Sums]:
        def of_position(position: Array) -> Any:
            return of_example(weights, data[position], jax.random.fold_in(model_key, position))

        def clipped(positions: Array, mask: Array) -> Any:
            factors, sums = jax.vmap(of_position)(positions)
            return _clipped_sum(widen(factors), sums, mask, privacy.clip)

        def add(total: Any, positions: Array, mask: Array) -> Any:
            return add_sums(total, clipped(positions, mask))

        batch_key, noise_key = jax.random.split(secret)
        piece = jax.eval_shape(clipped, jnp.zeros(width, jnp.int32), jnp.zeros(width, bool))
        zeros = jax.tree.map(jnp.zeros_like, piece)
        products, sums = fold_poisson_batch(data.length, batch_size, width, batch_key, zeros, add)
        total, stddev = of_example.assemble(products), privacy.stddev(data.length)
        expected = jnp.clip(data.length, 1, batch_size)
        noise = normal_noise(noise_key, total)
        mean = jax.tree.map(lambda x, n: (x + stddev * n) / expected, total, noise)
        return cast_like(mean, weights.trainable), OrderedDict(sums, num_batches=jnp.int32(1))

    return gradient


def _width(batch_size: int, factors: Any) -> int:
    """How many examples to take at a time. Half as many are wasted at the end of each batch."""
    deviation = math.sqrt(batch_size)
    if jax.default_backend() == "cpu":
        width = 1 << int(math.log2(2.5 * deviation))
    else:
        width = batch_size + math.ceil(2 * deviation)
    return max(1, min(width, _MOST_ENTRIES // sum(x.size for x in jax.tree.leaves(factors))))


def _clipped_sum(
    factors: list[tuple[Array, ...]], sums: Sums, mask: Array, clip: Any
) -> tuple[list[Array], Sums]:
    """Sums over the first axis. An example whose loss or gradient is not finite adds nothing."""

    def squares(x: Array) -> Array:
        # The last term makes up for squares that underflow, which a large factor would reveal.
        rows = x.reshape(len(x), -1)
        return jnp.sum(jnp.square(rows), axis=1) + rows.shape[1] * jnp.finfo(x.dtype).tiny

    by_leaf = jnp.stack([math.prod(map(squares, leaf)) for leaf in factors])
    norms = jnp.sqrt(jnp.sum(by_leaf, axis=0))
    is_finite = jnp.isfinite(norms) & jnp.isfinite(sums["loss"][0])
    counts = mask & is_finite
    scales = jnp.where(counts, jnp.minimum(1, clip / norms), 0)

    def counted(x: Array) -> Array:
        return jnp.where(counts.reshape(-1, *[1] * (x.ndim - 1)), x, 0)

    def total(first: Array, second: Array | None = None) -> Array:
        if second is None:
            return jnp.tensordot(scales.astype(first.dtype), counted(first), 1, precision="highest")
        scaled = counted(first) * scales[:, None].astype(first.dtype)
        return jnp.matmul(scaled.T, counted(second), precision="highest")

    sums = jax.tree.map(lambda x: jnp.sum(counted(x), dtype=x.dtype), sums)
    sums["rejected_examples"] = jnp.sum(mask & ~is_finite, dtype=jnp.int32)
    return [total(*leaf) for leaf in factors], sums


def _check_model(model: Model, weights: ModelWeights, example: Any) -> None:
    if any(map(jnp.iscomplexobj, jax.tree.leaves(weights.trainable))):
        raise TypeError("`example_privacy` needs real weights, but the model has complex ones.")
    # Its warning about padding would only precede the error below.
    quiet = dataclasses.replace(model, _padding="removed")

    def apply(shared: tuple[ModelWeights, Array], rows: Any) -> Any:
        (weights, key), (batch, mask) = shared, rows
        output = quiet._apply(weights, batch, mask, key, training=True)
        return output.losses, output.metrics

    mixing = how_rows_mix(apply, (weights, any_key()), (example, jnp.bool_(True)))
    if mixing is not None:
        raise ValueError(
            f"`example_privacy` needs one gradient for each example, but the model mixes the rows "
            f"of a batch: {mixing}. Use one that treats each row alone, for example with GroupNorm "
            "in place of BatchNorm."
        )
