"""Random keys held in state."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._util._trees import is_key

# `fold_in(key, i)` equals `split(key)[i]`, so each use of a key first moves to its own domain.
CLIENT_DOMAIN = np.uint32(0xC11E2750)
_RESEED_DOMAIN = np.uint32(0x5EED5EED)


def reseed(state: Any, key: Array | int) -> Any:
    """Replaces every key in `state` by an independent one that follows from `key`, or a seed."""
    root = _root(key)
    used = 0

    def replace(leaf: Any) -> Any:
        nonlocal used
        if not is_key(leaf):
            return leaf
        # Threefry is a keyed function, so keys need only differ for their streams to be unrelated.
        serials = used + 1 + np.arange(math.prod(leaf.shape), dtype=np.uint32).reshape(leaf.shape)
        used += serials.size
        words = root + np.stack([serials, np.zeros_like(serials)], axis=-1).astype(np.uint32)
        return jax.random.wrap_key_data(words, impl="threefry2x32")

    return jax.tree.map(replace, state)


def _root(key: Any) -> Array:
    """Two words that no key made by `jax.random.key(seed)` has."""
    if is_key(key) and key.shape == ():
        return jax.random.key_data(jax.random.fold_in(key, _RESEED_DOMAIN))
    if is_key(key) or np.ndim(key) != 0:
        raise TypeError("reseed needs one typed key, as jax.random.key makes, or an integer seed.")
    if not isinstance(key, jax.core.Tracer):
        if not 0 <= operator.index(key) < 2**32:
            raise ValueError(f"A seed must be from 0 to 2**32 - 1, but got {key}.")
        key = np.uint32(key)
    return jnp.stack([_RESEED_DOMAIN, key.astype(jnp.uint32)])
