"""The bounds of a secure sum: checked, and fitted to each leaf of the value."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_number

from .._checks import named_leaves


def check_finite(**bounds: Any) -> None:
    for name, bound in bounds.items():
        if check_number(name, bound) and not math.isfinite(bound):
            raise ValueError(f"`{name}` must be finite, but got {bound}.")


def is_known(bound: Any) -> bool:
    """Whether a bound is a number now, and not only when the computation runs."""
    return not isinstance(bound, fc.Value | jax.core.Tracer)


def is_integer(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def summable_dtypes(value_type: fc.Type, who: str) -> list[Any]:
    """Each leaf's dtype, if all are integer or floating."""
    dtypes = []
    for path, leaf in named_leaves(value_type):
        if not isinstance(leaf, fc.TensorType) or not (
            is_integer(leaf.dtype) or jnp.issubdtype(leaf.dtype, jnp.floating)
        ):
            raise TypeError(f"{who} needs integers or floats, but `{path}` is {leaf}.")
        dtypes.append(leaf.dtype)
    return dtypes


def bound_for_each_leaf(name: str, bound: Any, value_type: fc.Type) -> list[Any]:
    """From one scalar for all leaves, or a struct like the value's, matched by name."""
    names = _field_names(name, bound)
    if names is None:
        return [bound for _ in named_leaves(value_type)]
    if isinstance(value_type, fc.StructType) and len(names) == len(value_type):
        by_name = None not in names and None not in value_type.names
        if not by_name or set(names) == set(value_type.names):
            fields = list(bound.values() if isinstance(bound, Mapping) else bound)
            fields = [fields[names.index(n)] for n in value_type.names] if by_name else fields
            pairs = zip(fields, value_type, strict=True)
            return [leaf for pair in pairs for leaf in bound_for_each_leaf(name, *pair)]
    raise TypeError(
        f"`{name}` must be one scalar, or a struct with the fields of {value_type}, "
        f"but got {bound!r}."
    )


def _field_names(name: str, bound: Any) -> list[str | None] | None:
    if isinstance(bound, fc.Value):
        placed = bound.type_signature
        if not isinstance(placed, fc.FederatedType) or placed.placement is not fc.SERVER:
            raise TypeError(f"`{name}` must be a constant or at SERVER, but got {placed}.")
        return list(placed.member.names) if isinstance(placed.member, fc.StructType) else None
    if isinstance(bound, Mapping):
        return list(bound)
    if isinstance(bound, list | tuple):
        return list(getattr(bound, "_fields", [None] * len(bound)))
    return None


def fit_bound(name: str, bound: Any, dtype: Any) -> Any:
    """A scalar bound in the dtype that a leaf of `dtype` is compared in."""
    wide = dtype if is_integer(dtype) else jnp.promote_types(dtype, jnp.float32)
    if isinstance(bound, fc.Value):
        given: Any = bound.type_signature
        (own,) = summable_dtypes(given.member, f"`{name}`")
        if given.member.shape != () or (is_integer(dtype) and own != dtype):
            raise TypeError(f"`{name}` must be a scalar of the value's {dtype}, but got {given}.")
        return bound if own == wide else _converted(bound, wide)
    check_finite(**{name: bound})
    if is_integer(dtype) and not isinstance(bound, int) and not is_integer(jnp.result_type(bound)):
        raise TypeError(f"`{name}` must be an integer for values of {dtype}, but got {bound!r}.")
    if not is_known(bound):
        return bound.astype(wide)
    if is_integer(dtype):
        # A bound beyond the dtype admits every value on its side.
        limits = jnp.iinfo(dtype)
        is_upper = name.startswith("upper")
        bound = min(int(bound), limits.max) if is_upper else max(int(bound), limits.min)
        fits = limits.min <= bound <= limits.max
    else:
        floats = jnp.finfo(wide)
        fits = bound == 0 or float(floats.tiny) <= abs(float(bound)) <= float(floats.max)
    if not fits:
        raise ValueError(f"`{name}` is {bound}, which is beyond the range of {wide}.")
    return np.asarray(bound, wide)


def _converted(bound: fc.Value, dtype: Any) -> fc.Value:
    def convert(bound: jax.Array) -> jax.Array:
        return bound.astype(dtype)

    with _keeping(dtype):
        return fc.federated_map(convert, bound)


def place(bound: Any, placement: Any) -> fc.Value:
    """A bound, which is a constant or at the server, at `placement`."""
    if isinstance(bound, fc.Value):
        return bound if placement is fc.SERVER else fc.federated_broadcast(bound)
    with _keeping(bound.dtype):
        return fc.federated_value(bound, placement)


def _keeping(dtype: Any) -> Any:
    """A context in which a 64-bit dtype is not narrowed, whether or not it can be run."""
    return jax.enable_x64(jax.enable_x64.value or dtype.itemsize == 8)
