"""A fence against XLA's loop fusion that holds on every supported version of JAX."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax


def unfused(function: Callable[..., Array], *args: Array) -> Array:
    """Returns `function(*args)`, computed apart from the operations before and after it.

    A pad or a gather that is fused with a reshape works out an index for each element, which on a
    CPU is several times slower than a copy. JAX 0.10 fuses across a barrier, but not across a
    branch whose condition a barrier has hidden.
    """
    result = jax.eval_shape(function, *args)

    def never_taken(first: Array, *_: Array) -> Array:
        return lax.full_like(first, 0, result.dtype, result.shape)

    return lax.cond(lax.optimization_barrier(np.True_), function, never_taken, *args)
