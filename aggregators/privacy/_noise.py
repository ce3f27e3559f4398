"""Gaussian noise."""

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array


def normal_like(value: ArrayTree, key: Array) -> ArrayTree:
    """An independent standard normal for every entry."""
    leaves, tree = jax.tree.flatten(value)
    if not leaves:
        return value
    # One draw for all the leaves, because each draw takes most of a second to compile.
    sizes = [x.size for x in leaves]
    pieces = jax.lax.split(jax.random.normal(key, (sum(sizes),), jnp.result_type(*leaves)), sizes)
    shaped = [n.reshape(x.shape).astype(x.dtype) for n, x in zip(pieces, leaves, strict=True)]
    return jax.tree.unflatten(tree, shaped)
