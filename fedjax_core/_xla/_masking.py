"""Runs a function of a padded batch as if the batch held only its real rows."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from ._rows import REDUCTIONS, Edit, RowAnalysis, Unmaskable, callee, check_constants


def without_padding(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any, Array], Any]:
    """Turns `function(shared, rows)` into a function of `(shared, rows, mask)`.

    `rows` are arrays with the batch on their first axis, whose real rows come first. The result
    is that of `function` on the real rows alone, with any values in the padding's places.

    A function that treats each row alone is called as it is. Sums and means across the batch, of
    which BatchNorm is made, are masked. Any other is compiled for each number of real rows.
    """
    row_by_row: set[Hashable] = set()

    def unpadded(shared: Any, rows: Any, mask: Array) -> Any:
        leaves, tree = jax.tree.flatten((shared, rows))
        signature, size = (tree, *map(jax.typeof, leaves)), len(mask)
        if size == 1 or signature in row_by_row:
            return function(shared, rows)
        sizes = (size, *((2, size + 1) if size > 2 else (3, 4)))
        closed, shapes = _trace(function, shared, rows, size)
        try:
            others = [_trace(function, shared, rows, n) for n in sizes[1:]]
        except Exception as error:
            warnings.warn(
                f"The model takes batches of {size}, but not of every size ({error!r:.200}). If it "
                "computes anything across the batch, a short batch's padding is part of that.",
                RuntimeWarning,
                stacklevel=2,
            )
            row_by_row.add(signature)
            return function(shared, rows)
        traces, analysis = [closed, *(trace for trace, _ in others)], RowAnalysis(sizes)
        try:
            check_constants([trace.consts for trace in traces])
            edits = analysis.edits([trace.jaxpr for trace in traces])
        except Unmaskable as reason:
            warnings.warn(
                f"The model's rows depend on each other: {reason}. To keep a short batch's padding "
                f"out, it is compiled for each batch size from 1 to {size}, which is slow.",
                RuntimeWarning,
                stacklevel=2,
            )
            return _by_count(function, shared, rows, mask, shapes)
        if not edits:
            row_by_row.add(signature)
        results = _run(closed, edits, mask, analysis.strides, *leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return unpadded


def _trace(function: Callable[..., Any], shared: Any, rows: Any, size: int) -> tuple[Any, Any]:
    resized = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), rows)
    # A new function each time: JAX's cache would keep what an earlier trace captured.
    return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(shared, resized)


def _run(
    closed: Any, edits: dict[int, Edit], mask: Array, strides: dict[int, int], *arguments: Any
) -> list[Any]:
    """Evaluates a jaxpr, with the edits."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for position, equation in enumerate(jaxpr.eqns):
        primitive, operands = equation.primitive, list(map(read, equation.invars))
        masked_axes, slopes, inner = edits.get(position, Edit({}, {}, {}))
        for i, slope in slopes.items():
            padding = jnp.sum(~mask, dtype=jnp.int32)
            operands[i] = operands[i] - (slope * padding).astype(equation.invars[i].aval.dtype)
        for i, axis in masked_axes.items():
            operands[i] = _masked(operands[i], axis, mask, strides, REDUCTIONS[primitive.name])
        if inner:
            call: Any = functools.partial(_run, callee(equation), inner, mask, strides)
            if "policy" in equation.params:
                call = jax.checkpoint(call, policy=equation.params["policy"])
            results: Any = call(*operands)
        else:
            with equation.ctx.manager:
                results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _masked(x: Array, axis: int, mask: Array, strides: dict[int, int], neutral: str) -> Array:
    length = x.shape[axis]
    if length != len(mask):
        mask = mask[np.arange(length) // strides[length] % len(mask)]
    lowest, highest = _limits(x.dtype)
    fill = {"zero": 0, "one": 1, "lowest": lowest, "highest": highest}[neutral]
    kept = jax.lax.broadcast_in_dim(mask, x.shape, (axis,))
    return jax.lax.select(kept, x, jnp.full_like(x, fill))


def _limits(dtype: Any) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    return (False, True) if dtype == np.bool_ else (-np.inf, np.inf)


def _by_count(function: Callable[..., Any], shared: Any, rows: Any, mask: Array, like: Any) -> Any:
    def on_first(count: int) -> Any:
        result = function(shared, jax.tree.map(lambda x: x[:count], rows))
        return jax.tree.map(_grown, result, like)

    branches = [functools.partial(on_first, n + 1) for n in range(len(mask))]
    return jax.lax.switch(mask.sum() - 1, branches)


def _grown(x: Array, like: Any) -> Array:
    missing = [(0, full - size) for size, full in zip(jnp.shape(x), like.shape, strict=True)]
    return jnp.pad(x, missing, mode="edge") if jnp.shape(x) != like.shape else x
