"""The placed arguments and results of a call, and its one cohort."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._types._analysis import (
    count_leaves,
    field_path,
    is_per_client,
    member_of,
    mismatch,
    named_leaves,
    pack,
)
from .._types._types import FederatedType, SequenceType, StructType, Type, contains
from ._clients import ClientValues, Cohort, Stacked, in_cohort, raise_failures
from ._conversion import (
    check_sequence,
    describe,
    from_leaves,
    pad_rows,
    split_leaves,
    split_struct,
    to_array,
    to_columns,
    to_leaves,
)
from ._sequence import Rows


def to_inputs(arguments: Iterable[tuple[str, Type, Any]]) -> tuple[list[Any], Cohort | None]:
    """Flattens `(name, type, value)` triples. A leaf that differs by client is `Stacked`."""
    parts = [part for argument in arguments for part in _placed_parts(*argument)]
    cohort = _common_cohort([(path, x) for path, type_, x in parts if is_per_client(type_)])
    leaves = []
    for path, type_, value in parts:
        member = member_of(type_)
        if not is_per_client(type_):
            if isinstance(value, ClientValues):
                raise mismatch(
                    f"`{path}` takes one value, not one a client.", type_, describe(value)
                )
            leaves += to_leaves(member, value, path)
        elif isinstance(value, ClientValues):
            leaves += _from_stacked(member, value.stacked, path)
        else:
            assert cohort is not None
            leaves += [spread(leaf, cohort) for leaf in _from_list(member, value, path)]
    return leaves, cohort


def from_outputs(type_: Type, leaves: Iterator[Any], cohort: Cohort) -> Any:
    """Puts a call's results into their containers."""
    if isinstance(type_, StructType):
        return type_._container.unflatten([from_outputs(t, leaves, cohort) for t in type_])
    own = list(itertools.islice(leaves, count_leaves(type_)))
    if not is_per_client(type_):
        return from_leaves(member_of(type_), own)
    unwrapped = (x.leaves[0] if x.tree.num_nodes == 1 else x for x in own)
    return in_cohort(pack(type_, unwrapped), cohort)


def stack_sequences(type_: SequenceType, sequences: Iterable[Any], path: str) -> Stacked:
    """Joins the clients' sequences into shared columns."""
    clients = [to_columns(type_.element, x, f"{path}[{i}]") for i, x in enumerate(sequences)]
    lengths = np.array([length for _, length in clients], np.int32)
    # An empty client does not know its `?` sizes.
    filled = [arrays for arrays, length in clients if length]
    columns = []
    for pieces in zip(*filled or [to_columns(type_.element, [], path)[0]], strict=True):
        if len({piece.shape[1:] for piece in pieces}) > 1:
            raise TypeError(f"The `?` sizes of `{path}`, a {type_}, differ between clients.")
        numpy = np if all(isinstance(piece, np.ndarray) for piece in pieces) else jnp
        columns.append(pad_rows(numpy.concatenate(pieces)))
    starts = np.cumsum(lengths, dtype=np.int32) - lengths
    max_length = 1 << max(int(lengths.max(initial=0)) - 1, 31).bit_length()
    return Stacked.ragged(pack(type_.element, iter(columns)), starts, lengths, max_length)


def _placed_parts(path: str, type_: Type, value: Any) -> Iterator[tuple[str, Type, Any]]:
    if isinstance(type_, StructType) and contains(type_, FederatedType):
        for i, field in enumerate(split_struct(type_, value, path)):
            yield from _placed_parts(field_path(path, type_, i), type_[i], field)
        return
    is_list = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
    if is_per_client(type_) and not is_list and not isinstance(value, ClientValues):
        fix = "Pass a list with one item a client, or fc.ClientValues."
        raise mismatch(f"`{path}` needs a value for each client.", type_, describe(value), fix)
    yield path, type_, value


def _common_cohort(values: list[tuple[str, Any]]) -> Cohort | None:
    if not values:
        return None
    # A plain list has no ids of its own, so it follows the first `ClientValues`.
    first_path, first = min(values, key=lambda named: not isinstance(named[1], ClientValues))
    cohort = first._cohort if isinstance(first, ClientValues) else Cohort(None, None, len(first))
    for path, value in values:
        if value is first:
            continue
        if isinstance(value, ClientValues):
            unit, ours, theirs = "slots", cohort.capacity, value.capacity
        else:
            unit, ours, theirs = "clients", len(cohort.real_slots), len(value)
        if ours != theirs:
            raise ValueError(
                f"A call has one cohort, but `{first_path}` has {ours} {unit} and `{path}` has "
                f"{theirs}. Give every argument at CLIENTS one item for each client."
            )
        if isinstance(value, ClientValues):
            problem = (
                f"A call has one cohort, but `{first_path}` and `{path}` differ in their client "
                f"ids or empty slots. Build `{path}` with the `ids` and `mask` of `{first_path}`."
            )
            raise_failures([problem], _differ(cohort, value._cohort))
    return cohort


def _differ(first: Cohort, second: Cohort) -> Any:
    if first.ids is second.ids and first.mask is second.mask:
        return np.zeros(1, bool)
    arrays = [first.occupied(), second.occupied(), first.client_ids(), second.client_ids()]
    mask, other_mask, ids, other_ids = (
        x if isinstance(x, jax.core.Tracer) else np.asarray(x) for x in arrays
    )
    return ((mask != other_mask) | (mask & (ids != other_ids))).any(keepdims=True)


def _from_stacked(member: Type, stacked: Any, path: str) -> list[Stacked]:
    leaves = []
    parts = split_leaves(member, stacked, path)
    for (where, leaf), part in zip(named_leaves(member, path), parts, strict=True):
        if isinstance(part, list | tuple) and not isinstance(
            getattr(leaf, "element", None), StructType
        ):
            fix = "ClientValues takes arrays with a client axis. Pass a list of clients as it is."
            raise mismatch(f"`{where}` holds a struct of arrays.", leaf, describe(part), fix)
        if not isinstance(leaf, SequenceType):
            leaves.append(Stacked.of(to_array(leaf, part, where, stacked=True), True))
        elif isinstance(part, Stacked):
            leaves.append(_checked_sequences(leaf, part, where))
        else:  # Equally long sequences, as arrays of clients by elements.
            slots = range(len(jax.tree.leaves(part)[0]))
            rows = (jax.tree.map(lambda x, i=i: x[i], part) for i in slots)
            leaves.append(stack_sequences(leaf, rows, where))
    return leaves


def _checked_sequences(type_: SequenceType, stacked: Stacked, path: str) -> Stacked:
    rows = stacked.unstack(lambda x: x)
    if not isinstance(rows, Rows) or all(
        isinstance(x, Array) for x in jax.tree.leaves(rows.columns)
    ):
        check_sequence(type_, stacked, path)
        return stacked
    # Columns that are still on the host may need narrowing, which must be checked.
    leaves, parts = (
        named_leaves(type_.element, path),
        split_leaves(type_.element, rows.columns, path),
    )
    columns = (
        to_array(leaf, part, where, stacked=True)
        for (where, leaf), part in zip(leaves, parts, strict=True)
    )
    return Stacked.ragged(pack(type_.element, columns), rows.start, rows.count, rows.limit)


def _from_list(member: Type, items: Any, path: str) -> list[Stacked]:
    if not contains(member, SequenceType):
        return [Stacked.of(column, True) for column in to_columns(member, items, path)[0]]
    rows = [split_leaves(member, item, f"{path}[{i}]") for i, item in enumerate(items)]
    return [
        stack_leaf(leaf, [row[i] for row in rows], where)
        for i, (where, leaf) in enumerate(named_leaves(member, path))
    ]


def stack_leaf(leaf: Type, values: list[Any], path: str) -> Stacked:
    """Stacks one leaf's value for each client."""
    if isinstance(leaf, SequenceType):
        return stack_sequences(leaf, values, path)
    return Stacked.of(to_array(leaf, values, path, stacked=True), True)


def spread(stacked: Stacked, cohort: Cohort) -> Stacked:
    """Moves the values of the real clients to their slots."""
    if cohort.mask is None:
        return stacked

    def to_slots(x: Any) -> Array:
        return jnp.zeros((cohort.capacity, *x.shape[1:]), x.dtype).at[cohort.real_slots].set(x)

    return stacked.with_own(to_slots)
