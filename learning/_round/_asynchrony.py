"""The broadcaster of an asynchronous algorithm, which keeps the versions of the model in use."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_instance, check_integer

from ..models._model import ModelWeights
from ._parts import Broadcaster, Output
from ._timing import Timed

_LARGEST_BUFFER = 2**20


class Versions(NamedTuple):
    """The state of an asynchronous broadcaster.

    Attributes:
      table: The trainable weights as they were sent, with a row for each version. It starts with
        one row. The driver adds rows as it needs them, and says which version goes where.
      inner: The state of the broadcaster that sends each version.
    """

    table: Any
    inner: Any


@dataclasses.dataclass(frozen=True)
class AsynchronousBroadcaster(Broadcaster):
    """Its `next` also takes the round's `Timed`."""

    buffer_size: int = dataclasses.field(kw_only=True)


def asynchronous_broadcaster(
    buffer_size: int, broadcaster: Broadcaster | None = None
) -> Broadcaster:
    """Makes an algorithm asynchronous: each client gets the model as it was when it started.

    Under `simulate`, `clients_per_round` clients are then at work at any time, and a round takes
    the next `buffer_size` updates that arrive. `Client.age` counts the server's steps since a
    client started. Only trainable weights have versions: running statistics are the newest.

    Args:
      buffer_size: The updates in each step of the server.
      broadcaster: Changes each version once, for all the clients that start from it.
    """
    size = check_integer("buffer_size", buffer_size, 1, _LARGEST_BUFFER)
    settings = {"broadcaster": "asynchronous_broadcaster", "size": size, "inner": broadcaster}
    inner = Broadcaster() if broadcaster is None else broadcaster
    check_instance("broadcaster", inner, Broadcaster)
    if isinstance(inner, AsynchronousBroadcaster):
        raise ValueError("`broadcaster` is asynchronous already. Give the one inside it.")

    def initialize(weights: ModelWeights) -> Versions:
        table = jax.tree.map(lambda x: jnp.zeros_like(x)[None], weights.trainable)
        return Versions(table, inner.initialize(weights))

    def send(state: fc.Value, weights: fc.Value, timed: Timed) -> Output:
        kept, newest, measured = (
            Output(state.inner, weights, ())
            if broadcaster is None
            else _sent_at_server(inner, state.inner, weights)
        )
        table, last = fc.federated_map(_stored, (state.table, newest.trainable, timed.newest_row))
        rows = fc.federated_map(lambda row: row[None], timed.row)
        own = fc.federated_map(_only, fc.federated_select(rows, last, table, _row))
        received = ModelWeights(own, fc.federated_broadcast(newest.non_trainable))
        return Output(Versions(table, kept), fc.federated_zip(received), measured)

    made = AsynchronousBroadcaster(send, initialize, buffer_size=size)  # type: ignore[arg-type]
    object.__setattr__(made, "settings", settings)
    return made


def _sent_at_server(broadcaster: Broadcaster, state: fc.Value, weights: fc.Value) -> fc.Value:
    """The broadcaster's output, with the weights that all clients would get at the server."""

    def send(state: fc.Value, weights: fc.Value) -> Output:
        output = Output(*broadcaster.next(state, weights))
        if not fc.federated_zip(output.result).type_signature.all_equal:  # type: ignore[attr-defined]
            raise ValueError(
                "An asynchronous algorithm keeps one copy of each version of the model, but this "
                "`broadcaster` sends each client other weights. Use one that sends all the same."
            )
        return output

    sending = fc.federated_computation(send, state.type_signature, weights.type_signature)
    return fc.federated_map(lambda *inputs: sending(*inputs), (state, weights))


def _stored(table: Any, newest: Any, row: Array) -> tuple[Any, np.int32]:
    """The table with the newest version in it, and the number of its last row."""
    put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=row, axis=0)
    return jax.tree.map(put, table, newest), np.int32(len(jax.tree.leaves(table)[0]) - 1)


def _row(table: Any, row: Array) -> Any:
    return jax.tree.map(lambda x: x[row], table)


def _only(rows: fc.Sequence) -> Any:
    return jax.tree.map(lambda x: x[0], rows.padded()[0])


def has_versions(state: Any) -> bool:
    """Whether it is the state of an asynchronous algorithm."""
    return isinstance(state, Mapping) and isinstance(state.get("broadcaster"), Versions)


def with_rows(state: Any, rows: int, axis: int = 0) -> Any:
    """The state, with room for so many versions of the model. `axis` is that of the versions."""
    versions = state["broadcaster"]
    leaves = jax.tree.leaves(versions.table)
    if (present := leaves[0].shape[axis]) == rows:
        return state
    needed = sum(x.size * x.dtype.itemsize for x in leaves) // present * rows
    if 2 * needed > (memory := fc.device_memory()):
        raise ValueError(
            f"The clients at work need {rows:,} versions of the model, which take "
            f"{needed / 1e9:,.1f} GB. A run holds them twice, and the device has "
            f"{memory / 1e9:,.1f} GB. Use fewer `clients_per_round`, a larger `buffer_size`, or a "
            "`deadline` for the slowest clients."
        )
    table = _resized(versions.table, rows, axis)
    return OrderedDict(state, broadcaster=versions._replace(table=table))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _resized(table: Any, rows: int, axis: int) -> Any:
    def resized(x: Array) -> Array:
        ends = [(0, rows - size if i == axis else 0, 0) for i, size in enumerate(x.shape)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), ends)

    return jax.tree.map(resized, table)
