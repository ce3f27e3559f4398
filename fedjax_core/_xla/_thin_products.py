"""Speeds up the weight gradient of a layer with few outputs, such as a classifier's last.

XLA's CPU kernels vectorise along a product's last axis. With ten classes there, they take three
times as long as for the transposed product.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import primitives

_THIN, _LONG = 16, 128


def is_thin_gradient(lhs: Any, rhs: Any, *, dimension_numbers: Any, **params: Any) -> bool:
    """Whether a `dot_general` of these types is `thin.T @ long`, as JAX writes such a gradient."""
    if dimension_numbers != (((0,), (0,)), ((), ())) or not lhs.ndim == rhs.ndim == 2:
        return False
    if not all(isinstance(size, int) for size in (*lhs.shape, *rhs.shape)):
        return False
    return (
        lhs.dtype == rhs.dtype == jnp.float32 and 1 < lhs.shape[1] < _THIN <= _LONG <= rhs.shape[1]
    )


def multiply_thin(lhs: Array, rhs: Array, **params: Any) -> Array:
    # The barriers stop XLA from folding the transposes before and after into the product.
    params["dimension_numbers"] = ((1,), (0,)), ((), ())
    product = primitives.dot_general_p.bind(lax.optimization_barrier(lhs.T), rhs, **params)
    return lax.optimization_barrier(product)
