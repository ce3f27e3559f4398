"""Secure sums of values that are first clipped to a range, and the checks of such ranges."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_number
from fedjax_core._util._trees import all_of

from .._norms import extremes
from .._value_types import check_known_sizes, named_leaves
from ._codes import CODE_BITS, MAX_CLIENTS, FloatCode, IntegerCode, limb_maxima


class Range(NamedTuple):
    """Bounds as `fit_bound` gives them, and the code for the values between them."""

    lower: Any
    upper: Any
    code: Any


def secure_quantized_sum(client_value: Any, lower_bound: Any, upper_bound: Any) -> fc.Value:
    """Clips each entry to a range, turns it into at most 32 bits, and sums those exactly.

    It is used inside a federated computation. This simulates the arithmetic of secure
    aggregation, and is not cryptography. Floats are rounded onto 2**32 points, and a NaN makes
    its whole leaf NaN. Integers stay exact, unless their range is wider than 32 bits. An integer
    total that its dtype cannot hold raises, and so do more than 2**20 clients.

    Args:
      client_value: Integers or floats at the clients.
      lower_bound: One scalar, or one for each leaf; constant or at the server.
      upper_bound: Likewise.
    """
    who = "secure_quantized_sum"
    value = fc.federated_zip(client_value)
    placed: Any = value.type_signature
    if placed.placement is not fc.CLIENTS:
        raise TypeError(f"{who} needs `client_value` at CLIENTS, but got {placed}.")
    leaves = zip(
        summable_dtypes(placed.member, who),
        bound_for_each_leaf("lower_bound", lower_bound, placed.member),
        bound_for_each_leaf("upper_bound", upper_bound, placed.member),
        strict=True,
    )
    shared: dict[Any, Range] = {}
    ranges = []
    for dtype, lower, upper in leaves:
        if (key := (dtype, id(lower), id(upper))) not in shared:
            bounds = fit_bound("lower_bound", lower, dtype), fit_bound("upper_bound", upper, dtype)
            shared[key] = range_of(*bounds, dtype, CODE_BITS)
        ranges.append(shared[key])
    return sum_in_ranges(value, ranges, who)


def range_of(lower: Any, upper: Any, dtype: Any, max_bits: int) -> Range:
    known = is_known(lower) and is_known(upper)
    if known and lower > upper:
        raise ValueError(f"The lower bound, {lower}, is above the upper bound, {upper}.")
    if not is_integer(dtype):
        return Range(lower, upper, FloatCode(dtype))
    bits = (int(upper) - int(lower)).bit_length() if known else 8 * dtype.itemsize
    return Range(lower, upper, IntegerCode(dtype, min(max(bits, 1), max_bits)))


def sum_in_ranges(value: fc.Value, ranges: list[Range], who: str) -> fc.Value:
    """The secure sum of a value, with a range for each leaf."""
    if not ranges:
        return fc.federated_sum(value)
    distinct = list({id(r): r for r in ranges}.values())
    positions = {id(r): i for i, r in enumerate(distinct)}
    codes = [(r.code, positions[id(r)]) for r in ranges]
    # Worked out once and sent, since clients and server must agree on every bit of a grid.
    grids = fc.federated_zip([_grid(r, who) for r in distinct])
    placed: Any = value.type_signature
    like = fc.constant(0, fc.at_server(check_known_sizes(placed.member, who)))

    def encode(value: ArrayTree, grids: Any) -> Any:
        return [
            (code.encode(x, grids[i]), [] if is_integer(x.dtype) else [_has_nan(x)])
            for x, (code, i) in zip(jax.tree.leaves(value), codes, strict=True)
        ]

    def decode(totals: Any, clients: Array, grids: Any, like: Any) -> tuple[ArrayTree, Array]:
        leaves, fits = [], []
        for (limbs, nans), (code, i) in zip(totals, codes, strict=True):
            total, is_held = code.decode(limbs, clients, grids[i])
            leaves.append(jnp.where(nans[0] > 0, jnp.nan, total) if nans else total)
            fits.append(is_held)
        return jax.tree.unflatten(jax.tree.structure(like), leaves), all_of(fits)

    clients = count(fc.federated_value(np.int32(1), fc.CLIENTS))
    too_many = f"{who} is exact for at most {MAX_CLIENTS:,} clients a round, but got more."
    clients = fc.federated_check(clients, clients <= MAX_CLIENTS, too_many)
    maxima = [(limb_maxima(code.bits), [] if is_integer(code.dtype) else [1]) for code, _ in codes]
    sent = fc.federated_map(encode, (value, fc.federated_broadcast(grids)))
    totals = fc.federated_secure_sum(sent, maxima)
    total, fits = fc.federated_map(decode, (totals, clients, grids, like))
    if not any(is_integer(code.dtype) for code, _ in codes):
        return total
    overflow = f"The total of {who} overflows {placed.member}. Sum a wider integer type."
    return fc.federated_check(total, fits, overflow)


def count(flags: fc.Value) -> fc.Value:
    """How many clients send an int32 1, at one bit each."""
    return fc.federated_secure_sum(flags, 1)


def _grid(range_: Range, who: str) -> fc.Value:
    def is_range(lower: Array, upper: Array) -> Array:
        return jnp.isfinite(lower) & jnp.isfinite(upper) & (lower <= upper)

    bounds = place(range_.lower, fc.SERVER), place(range_.upper, fc.SERVER)
    grid = fc.federated_map(range_.code.grid, bounds)
    if is_known(range_.lower) and is_known(range_.upper):
        return grid
    problem = f"{who} got a bound that is not finite, or a lower bound above the upper one."
    return fc.federated_check(grid, fc.federated_map(is_range, bounds), problem)


def _has_nan(x: Array) -> Array:
    return jnp.isnan(extremes(x)[0]).astype(jnp.int32)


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
