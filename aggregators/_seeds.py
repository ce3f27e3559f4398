"""The first key of a random factory."""

import secrets
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_integer


def check_seed(seed: Any) -> None:
    if seed is not None and not isinstance(seed, jax.core.Tracer):
        check_integer("seed", seed, 0, MAX_SEED)


def server_key(seed: int | None, use: str) -> fc.Value:
    """A key for the state, where `fc.reseed` can replace it. Without a seed it is fresh entropy.

    One seed gives independent keys for different uses.
    """
    words = [secrets.randbits(32), secrets.randbits(32)] if seed is None else [0, seed]

    def first_key() -> Array:
        data = jnp.stack([jnp.uint32(word) for word in words])
        key = jax.random.wrap_key_data(data, impl="threefry2x32")
        return jax.random.fold_in(key, np.uint32(zlib.crc32(use.encode())))

    return fc.federated_eval(first_key, fc.SERVER)


def split_key(key: fc.Value) -> fc.Value:
    """The next round's key and this round's, at the server."""

    def advance(key: Array) -> tuple[Array, ...]:
        return tuple(jax.random.split(key))

    return fc.federated_map(advance, key)
