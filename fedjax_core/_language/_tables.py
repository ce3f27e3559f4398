"""Intrinsics that read and write parts of a value at the server."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._types._analysis import (
    has_dtype,
    known_shape,
    leaves_of,
    map_tensors,
    member_of,
    mismatch,
    placed_like,
)
from .._types._types import CLIENTS, SERVER, SequenceType, StructType, TensorType, Type
from .._values._sequence import Sequence
from ._aggregations import to_server
from ._intrinsics import federated_client_ids, placed_at, to_local
from ._nodes import Collect, Node, Ref, Var
from ._tracing import coerce
from ._value import Value, map_refs, move

# The step that hands the rows to a scatter with `local=True`. Its name is saved with a graph.
KEEP = "federated_keep"


def federated_select(
    client_keys: Any, max_key: Any, server_val: Any, select_fn: Callable[[Any, Array], Any]
) -> Value:
    """Gives each client the sequence of `select_fn(server_val, key)` for its keys.

    `client_keys` is `{int32[n]}@CLIENTS`. A key outside 0 to `max_key`, at the server, raises.
    """
    call = "federated_select"
    keys = placed_at(client_keys, CLIENTS, call, "client_keys")
    shape = known_shape(member_of(keys.type))
    if not has_dtype(keys.type, jnp.int32) or shape is None or len(shape) != 1:
        problem = f"{call} needs `client_keys` to be a vector of int32, of known size."
        raise mismatch(problem, "{int32[n]}@CLIENTS", keys.type)
    source = placed_at(server_val, SERVER, call, "server_val")
    limit = coerce(max_key, placed_like(TensorType(jnp.int32), source.type), "max_key", call)
    local = to_local(select_fn, [member_of(source.type), TensorType(jnp.int32)], call)

    def select(keys: Array, max_key: Array, source: Any) -> tuple[Sequence, Array]:
        rows = jax.vmap(lambda key: local.on_trees(source, key))(keys)
        outside = jnp.any((keys < 0) | (keys > max_key))
        return Sequence.from_arrays(rows), _counts(outside)

    arguments = [keys, *(move(ref, CLIENTS, call, is_sent=False) for ref in (limit, source))]
    problem = f"{call} got a key outside its range, 0 to max_key."
    downloaded = StructType([local.result_type] * shape[0])
    return Value(map_refs(call, select, arguments, checks=(problem,), downloaded=downloaded))


def federated_gather(table: Any, *, local: bool = False) -> Value:
    """Gives each client its own row of a table at the server: `T[n]@SERVER -> {T}@CLIENTS`.

    A table's arrays have one row for each client of the population. With `local`, it stands for
    what the clients store themselves, so `communication` counts no download.
    """
    call = "federated_gather"
    ref, row = _table(table, call)

    def gather(table: Any, client: Array) -> tuple[Any, Array]:
        rows = jax.tree.map(lambda column: column[client], table)
        return rows, _counts(_is_outside(table, client))

    arguments = [move(ref, CLIENTS, call, is_sent=False), federated_client_ids()._ref]
    checks, downloaded = (_no_row(call, ref),), None if local else row
    return Value(map_refs(call, gather, arguments, checks=checks, downloaded=downloaded))


def federated_scatter(table: Any, value: Any, *, local: bool = False) -> Value:
    """The table, with each client's row replaced by its value. A repeated id raises.

    It streams: the compiling executor writes each row as soon as the client has made it.

    With `local`, the table stands for what the clients store themselves. `communication` then
    counts no upload, and epsilon leaves the table out as long as only `federated_gather` reads it.
    """
    call = "federated_scatter"
    ref, row = _table(table, call)
    rows = placed_at(value, CLIENTS, call)
    rows = coerce(Value(rows), placed_like(row, rows.type), "value", call)

    def scatter(table: Any, collected: Sequence) -> tuple[Any, Array]:
        (ids, rows), mask = collected.padded()
        targets = jnp.where(mask, ids, jax.tree.leaves(table)[0].shape[0])
        updated = jax.tree.map(lambda old, new: old.at[targets].set(new, mode="drop"), table, rows)
        return updated, scatter_failures(table, ids, mask)

    checks = (_no_row(call, ref), f"{call} got duplicate client ids: each row has one writer.")
    sent = placed_at((federated_client_ids(), Value(rows)), CLIENTS, call)
    collect = Collect(KEEP if local else "federated_collect")
    collected = to_server(collect, sent, result=SequenceType(member_of(sent.type)))._ref
    return Value(map_refs(call, scatter, [ref, collected], checks=checks))


def scatter_failures(table: Any, ids: Array, mask: Array) -> Array:
    """The counts of a scatter's checks: an id without a row, and a repeated one."""
    size = jax.tree.leaves(table)[0].shape[0]
    ordered = jnp.sort(jnp.where(mask, ids, size))
    repeated = jnp.any((ordered[1:] == ordered[:-1]) & (ordered[1:] < size))
    return _counts(jnp.any(mask & _is_outside(table, ids)), repeated)


def scatter_parts(node: Node) -> tuple[tuple[Var, ...], tuple[Var, ...]] | None:
    """If the step is a scatter, the table's leaves and those of the clients' new rows."""
    if node.name != "federated_scatter":
        return None
    table, collected = node._arguments
    return table.vars, collected.vars[0].node.inputs[1:]


def _table(table: Any, call: str) -> tuple[Ref, Type]:
    """The table, and the type of one row."""
    ref = placed_at(table, SERVER, call, "table")
    leaves = leaves_of(member_of(ref.type))
    sizes = {leaf.shape[0] if isinstance(leaf, TensorType) and leaf.shape else 0 for leaf in leaves}
    if len(sizes) != 1 or 0 in sizes:
        problem = f"{call} needs `table` to hold arrays with one row for each client."
        raise mismatch(problem, "one leading size, the population", ref.type)
    return ref, map_tensors(lambda t: TensorType(t.dtype, (t.shape or ())[1:]), member_of(ref.type))


def _is_outside(table: Any, ids: Array) -> Array:
    return (ids < 0) | (ids >= jax.tree.leaves(table)[0].shape[0])


def _no_row(call: str, table: Ref) -> str:
    return f"{call} got a client id that is out of range: {table.type} has no row for it."


def _counts(*failures: Array) -> Array:
    return jnp.stack(failures).astype(jnp.int32)
