"""Runs a function on embedding tables of which only some rows are at hand."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from ._jaxprs import bind, inlined, inputs_reaching, needed_for, run_equations, trace

# Up to so many rows, comparing an index with all of them beats a binary search.
_FEW_ROWS = 256


@dataclasses.dataclass(frozen=True)
class SomeRows:
    """Stands for a table in a function's arguments.

    Attributes:
      name: For errors.
      size: The rows of the whole table.
      indices: Those at hand, in ascending order. An unused place holds `size`.
      values: Their entries.
    """

    name: str
    size: int
    indices: Array
    values: Array


def call_on_rows(function: Callable[..., Any], *arguments: Any) -> Any:
    """Gives `function(*arguments)`. A table gives NaN if a row is asked for that it lacks."""
    return _call(_look_up, function, arguments)


def rows_read(function: Callable[..., Any], hidden: Any, batch: Any, size: int) -> dict[str, Array]:
    """By name, the rows that `function(hidden, batch, mask)` reads of each `SomeRows`.

    Those are in `hidden`, of which only the shapes are needed. Each of the batch's `size` examples
    counts both as a real one and as padding. An index that has no row becomes the table's size.
    """
    leaves, structure = jax.tree.flatten(hidden)
    shapes = [x.values if isinstance(x, SomeRows) else x for x in leaves]

    def record(arrays: list[Array], *given: Any) -> dict[str, list[Array]]:
        def note(equation: JaxprEqn, table: SomeRows, indices: Array) -> Array:
            found[table.name].append(_wanted(equation, table, indices).ravel())
            return _look_up(equation, table, indices)

        found: dict[str, list[Array]] = {x.name: [] for x in leaves if isinstance(x, SomeRows)}
        pairs = zip(leaves, arrays, strict=True)
        own = [dataclasses.replace(x, values=y) if isinstance(x, SomeRows) else y for x, y in pairs]
        _call(note, function, (jax.tree.unflatten(structure, own), *given))
        return found

    traced = trace(record, shapes, batch, jax.ShapeDtypeStruct((size,), bool))
    jaxpr = traced.closed.jaxpr
    are_read = inputs_reaching(jaxpr, (), outputs=jaxpr.outvars)
    if any(are_read[: len(shapes)]):
        raise ValueError(
            "With `sparse`, the rows that the model reads must follow from the examples alone, but "
            "they depend on its weights or its random key. Put them into the data, as by drawing "
            "negative samples beforehand."
        )
    steps = needed_for(jaxpr, jaxpr.outvars, with_effects=False)

    def read(is_real: bool) -> Any:
        given = [*traced.captured, *jax.tree.leaves(batch), jnp.full(size, is_real)]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars[len(shapes) :]], given, strict=True))
        return traced.unflatten(run_equations(steps, known, jaxpr.outvars))

    found = [read(True), read(False)] if are_read[-1] else [read(True)]
    return {
        name: jnp.concatenate([jnp.zeros(0, jnp.int32), *(x for part in found for x in part[name])])
        for name in found[0]
    }


def _call(look_up: Callable[..., Array], function: Callable[..., Any], arguments: Any) -> Any:
    def whole(x: Any) -> Any:
        if not isinstance(x, SomeRows):
            return x
        return jax.ShapeDtypeStruct((x.size, *x.values.shape[1:]), x.values.dtype)

    def apply(equation: JaxprEqn, *operands: Any) -> list[Any]:
        name, tables = equation.primitive.name, [x for x in operands if isinstance(x, SomeRows)]
        if name == "copy":  # `inlined` writes one for what a call only hands back.
            return list(operands)
        if not tables:
            return bind(equation, *operands)
        if name == "convert_element_type":
            return [dataclasses.replace(tables[0], values=bind(equation, tables[0].values)[0])]
        if name == "gather" and isinstance(operands[0], SomeRows) and _takes_rows(equation):
            return [look_up(equation, *operands)]
        raise ValueError(
            f"`sparse` has `{tables[0].name}`, but the model also gives that whole array to "
            f"`{name}`. It may only look up rows, as in table[ids], outside loops and branches."
        )

    traced = trace(function, *jax.tree.map(whole, arguments)).rewritten(inlined)
    jaxpr, inputs = traced.closed.jaxpr, [*traced.captured, *jax.tree.leaves(arguments)]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    steps = needed_for(jaxpr, jaxpr.outvars, with_effects=True)
    return traced.unflatten(run_equations(steps, known, jaxpr.outvars, apply))


def _takes_rows(gather: JaxprEqn) -> bool:
    axes, sizes = gather.params["dimension_numbers"], gather.params["slice_sizes"]
    return axes.start_index_map == (0,) and sizes[0] == 1 and not axes.operand_batching_dims


def _wanted(gather: JaxprEqn, table: SomeRows, indices: Array) -> Array:
    """The rows that the gather reads. Where it fills in a value instead, the table's size."""
    indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
    rows = jnp.clip(indices, 0, table.size - 1)
    if gather.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        rows = jnp.where(rows == indices, rows, table.size)
    return rows.astype(jnp.int32)


def _look_up(gather: JaxprEqn, table: SomeRows, indices: Array) -> Array:
    wanted, count = _wanted(gather, table, indices), len(table.indices)
    method = "compare_all" if count <= _FEW_ROWS else "scan_unrolled"
    places = jnp.searchsorted(table.indices, wanted, method=method)
    is_filled = wanted == table.size
    is_there = is_filled | (table.indices[jnp.minimum(places, count - 1)] == wanted)
    unsorted = gather.params | {"indices_are_sorted": False, "unique_indices": False}
    places = jnp.where(is_filled, count, places)
    (rows,) = bind(gather.replace(params=unsorted), table.values, places)
    return rows * jnp.where(is_there.all(), 1, jnp.nan).astype(rows.dtype)
