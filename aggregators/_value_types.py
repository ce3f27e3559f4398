"""The types that factories are given: their leaves, their sizes, and checks of them."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree

import fedjax_core as fc
from fedjax_core._util._checks import check_count


def named_leaves(type_: fc.Type, path: str = "value") -> Iterator[tuple[str, fc.Type]]:
    """Each part of a type that is not a struct, with its path."""
    if not isinstance(type_, fc.StructType):
        yield path, type_
        return
    for i, (name, field) in enumerate(zip(type_.names, type_, strict=True)):
        yield from named_leaves(field, f"{path}[{i}]" if name is None else f"{path}.{name}")


def check_value_type(spec: Any) -> fc.Type:
    value_type = fc.to_type(spec)
    if not all(isinstance(leaf, fc.TensorType) for _, leaf in named_leaves(value_type)):
        raise TypeError(
            f"`value_type` must be one client's unplaced tensors, but got {value_type}."
        )
    return value_type


def check_weight_type(spec: Any) -> fc.Type:
    weight = fc.to_type(spec)
    if not _is_of(weight, jnp.integer, jnp.floating) or getattr(weight, "shape", None) != ():
        raise TypeError(f"`weight_type` must be an integer or floating scalar, but got {weight}.")
    return weight


def check_floating(value_type: fc.Type, who: str, kind: Any = jnp.floating) -> fc.Type:
    """Returns the type, if all its leaves are floating."""
    for path, leaf in named_leaves(value_type):
        if not _is_of(leaf, kind):
            raise TypeError(
                f"{who} needs floating values, but `{path}` is {leaf}. "
                "Aggregate counters apart, for example with SumFactory."
            )
    return value_type


def check_known_sizes(value_type: fc.Type, who: str) -> fc.Type:
    """Returns the type, if no leaf has a `?` in its shape."""
    for path, leaf in named_leaves(value_type):
        shape = getattr(leaf, "shape", None)
        if shape is None or None in shape:
            raise TypeError(f"{who} needs tensors of known shape, but `{path}` is {leaf}.")
    return value_type


def check_total(result: fc.Value, who: str) -> fc.Value:
    """Returns an inner factory's result, if it is tensors that `who` can go on with."""
    placed: Any = result.type_signature
    if not all(isinstance(leaf, fc.TensorType) for _, leaf in named_leaves(placed.member)):
        raise TypeError(
            f"{who} needs an inner factory that gives one value, such as a sum, but got a result "
            f"of {placed}. A sample, as from reservoir sampling, cannot go inside it."
        )
    return result


def _is_of(leaf: fc.Type, *kinds: Any) -> bool:
    return isinstance(leaf, fc.TensorType) and any(jnp.issubdtype(leaf.dtype, k) for k in kinds)


def tensors(value_type: fc.Type) -> list[fc.TensorType]:
    return [leaf for _, leaf in named_leaves(value_type) if isinstance(leaf, fc.TensorType)]


def size_of(tensor: fc.TensorType) -> int:
    return math.prod(size or 0 for size in tensor.shape or ())


def bytes_of(value_type: fc.Type) -> int:
    return sum(size_of(tensor) * tensor.dtype.itemsize for tensor in tensors(value_type))


def cast_to(value_type: fc.Type, value: ArrayTree) -> ArrayTree:
    """The value with each leaf in the dtype that `value_type` has for it."""
    leaves, tree = jax.tree.flatten(value)
    pairs = zip(leaves, tensors(value_type), strict=True)
    return jax.tree.unflatten(tree, [x.astype(tensor.dtype) for x, tensor in pairs])


def check_table_fits(who: str, population: int, row_type: fc.Type, remedy: str) -> None:
    """For a table in the state, with one row for each client."""
    check_count(population=population)
    row_bytes = bytes_of(row_type)
    table_bytes, memory = int(population) * row_bytes, fc.device_memory()
    if 2 * table_bytes > memory:
        raise ValueError(
            f"{who} needs a table of {table_bytes / 1e9:,.1f} GB, for "
            f"{population:,} clients of {row_bytes:,} bytes. A round holds the old table and the "
            f"new one, and the device has {memory / 1e9:,.1f} GB. {remedy}"
        )
