"""Small functions of arrays and pytrees."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# Copying an array of fewer entries costs about as much as calling a kernel for it.
_SMALL_SIZE = 4096


def any_key() -> Array:
    """A key whose value does not matter, because nothing reads it or `reseed` replaces it."""
    return jax.random.key(0, impl="threefry2x32")


def is_key(leaf: Any) -> bool:
    """Whether an array, a shape or a tensor type is of random keys."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def wide(dtype: Any) -> Any:
    """The dtype to sum in. Half precision would stop growing after a few hundred terms."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
    return jnp.float32 if is_narrow else dtype


def widen(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(wide(x.dtype)), tree)


def wide_zeros(like: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.promote_types(x.dtype, "float32")), like)


def cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, like: x.astype(like.dtype), tree, like)


def select(condition: Array, yes: Any, no: Any) -> Any:
    def choose(a: Any, b: Any) -> Array:
        # `where` is a call with broadcasts, and one for each leaf slows tracing and compiling.
        is_alike = is_flag and jax.typeof(a) == jax.typeof(b)
        return jax.lax.select(condition, a, b) if is_alike else jnp.where(condition, a, b)

    is_flag = jnp.shape(condition) == () and jnp.result_type(condition) == jnp.bool_
    return jax.tree.map(choose, yes, no)


def all_finite(tree: Any) -> Array:
    """Whether no entry is NaN or Inf."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    # XLA compiles a kernel for each shape, so biases and scales are checked as one array.
    large, small = [], collections.defaultdict(list)
    for x in floats:
        if isinstance(x.size, int) and x.size < _SMALL_SIZE:
            small[x.dtype].append(jax.lax.reshape(x, (x.size,)))
        else:
            large.append(x)
    joined = (jax.lax.concatenate(arrays, 0) for arrays in small.values())
    return all_of([_is_finite(x) for x in (*large, *joined)])


def all_of(flags: list[Array]) -> Array:
    """Whether every scalar is true. XLA would copy a chain of `&` into each of its readers."""
    # Without a step between them, XLA turns the stack and its reduction back into that chain.
    return ~jnp.any(~jnp.array(flags, bool))


@jax.jit
def _is_finite(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return jnp.all(jnp.isfinite(x))

    def both(a: Any, b: Any) -> tuple[Array, Array]:
        return a[0] & b[0], a[1] & b[1]

    # On a CPU, XLA splits `all(isfinite(x))` into four kernels, but keeps a pair in one.
    axes = tuple(range(x.ndim))
    above, below = jax.lax.reduce((x > -jnp.inf, x < jnp.inf), (True, True), both, axes)
    return above & below


def scale_into_range(squares: Array) -> Array:
    """A power of two for the entries whose sum of squares this is. It is 1 if the sum is sound."""
    limits = jnp.finfo(squares.dtype)
    step = 2.0 ** (limits.maxexp * 3 // 4)
    is_tiny = squares < limits.tiny / limits.eps**2
    return jnp.where(jnp.isinf(squares), 1 / step, jnp.where(is_tiny, step, 1)).astype(
        squares.dtype
    )
