"""`jit` for a function that calls computations."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._language._local import function_name, numerics
from .._types._types import TensorType
from .._values._conversion import to_array
from .._xla._jaxprs import is_top_level, trace
from ._executor import Executor, current_executor
from ._program import Program


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, but keeps what the selected executor does for a direct call.

    That is its compiler options, and moving a data set to the devices only once. Arguments and
    results are pytrees of arrays. Under the eager executor the function is simply called.
    """
    programs: dict[Hashable, tuple[Program, Any]] = {}

    @functools.wraps(function)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        executor = current_executor()
        if not isinstance(executor, Executor) or not is_top_level():
            return function(*args, **kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = list(map(_as_array, leaves))
        types = tuple((x.shape, x.dtype, getattr(x, "weak_type", False)) for x in arrays)
        key = tree, types, executor, numerics()
        if key not in programs:

            def flat(*arrays: Any) -> Any:
                args, kwargs = jax.tree.unflatten(tree, arrays)
                return function(*args, **kwargs)

            shapes = [jax.ShapeDtypeStruct(*type_, weak_type=weak) for *type_, weak in types]
            traced = trace(flat, *shapes)
            name, schedule = function_name(function), executor._schedule()
            program = Program(name, traced.flat, traced.captured, shapes, schedule)
            programs[key] = program, jax.tree.structure(traced.results)
        program, result_tree = programs[key]
        return jax.tree.unflatten(result_tree, program(arrays))

    return jitted


def _as_array(x: Any) -> Any:
    if not isinstance(x, np.ndarray | np.generic):
        return x if isinstance(x, jax.Array) else jnp.asarray(x)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    # As in a direct call, a number that does not fit is refused. JAX would wrap it around.
    return x if x.dtype == dtype else to_array(TensorType(dtype, x.shape), x, "an argument")
