"""What the built-in models share: layers, and checks of their inputs and settings."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_core._util._checks import check_integer

Shape = int | Sequence[int]
Layer = dict[str, Array]

glorot = jax.nn.initializers.glorot_uniform(dtype=jnp.float32)


def sizes(name: str, given: Shape, count: int | None = None) -> tuple[int, ...]:
    """One positive integer or several, as a tuple."""
    items = given if isinstance(given, Sequence) else [given]
    if count is not None and len(items) != count:
        raise ValueError(f"`{name}` must be {count} integers, but got {given!r}.")
    return tuple(check_integer(name, size, 1) for size in items)


def affine(key: Array, *shape: int) -> Layer:
    """A Glorot-uniform kernel and a zero bias."""
    return {"w": glorot(key, shape), "b": jnp.zeros(shape[-1], jnp.float32)}


def dense(layer: Layer, x: Array) -> Array:
    return x @ layer["w"] + layer["b"]


def scale_pixels(x: Array) -> Array:
    """Bytes are pixels, and run from 0 to 1."""
    return x.astype(jnp.float32) / 255 if x.dtype == jnp.uint8 else x


def flattened(x: Array, features: int) -> Array:
    if math.prod(x.shape[1:]) != features:
        raise ValueError(
            f"The model takes {features} features, but an example has shape {x.shape[1:]}."
        )
    return scale_pixels(x).reshape(len(x), features)


def check_dropout(rate: Any) -> None:
    if not isinstance(rate, jax.core.Tracer) and not 0 <= rate < 1:
        raise ValueError(f"A `dropout` rate must be at least 0 and below 1, but got {rate}.")


def drop(x: Array, rate: float, key: Array | None) -> Array:
    """Dropout. Without a key it is off."""
    if key is None:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
