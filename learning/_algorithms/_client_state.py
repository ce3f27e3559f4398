"""Client work whose clients keep a state between rounds."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

import fedjax_core as fc
from fedjax_core._util._checks import check_instance

from .._round._parts import ClientWork, Output
from ..models._model import Model, ModelWeights, as_weights


def stateful_client_work(
    model: Model,
    next: Callable[[fc.Value, fc.Value, fc.Value, fc.Value], Any],
    initialize_client: Callable[[ModelWeights], Any],
    initialize: Callable[[ModelWeights, int], Any] = lambda weights, population: (),
) -> ClientWork:
    """Client work in which each client gets back, by id, the state that it last returned.

    The states are a table in the process's state, which `get_client_states` reads. So the process
    needs `for_population`, which `simulate` calls, and which refuses a table that cannot fit.
    A cohort that holds a client twice is refused, and no epsilon is reported for such work.

    Args:
      model: Gives the initial weights, and is what `simulate` evaluates.
      next: `next(state, client_state, weights, data)`, written with intrinsics, returns a
        `fc.MeasuredProcessOutput` whose result is `(ClientResult, client_state)` at the clients.
      initialize_client: A local function from the initial `ModelWeights` to every client's first
        state. A key in it is replaced by one for each client.
      initialize: A local function from the initial `ModelWeights` and the number of clients, a
        Python int, to `state`, which is at the server.
    """
    check_instance("model", model, Model)

    def next_fn(state: fc.Value, weights: fc.Value, data: fc.Value) -> Output:
        own = fc.federated_gather(state.clients)
        server, result, measurements = next(state.server, own, weights, data)
        if len(result) != 2:
            raise TypeError(
                "The result of stateful client work must be a pair: the ClientResult, and the "
                f"client's new state. Got {len(result)} items."
            )
        sent, own = result
        table = fc.federated_scatter(state.clients, own)
        return Output(OrderedDict(server=server, clients=table), sent, measurements)

    def sized(population: int) -> ClientWork:
        _check_table_fits(jax.eval_shape(initialize_client, as_weights(model._shapes)), population)

        def rows(leaf: Any) -> Any:
            return jnp.broadcast_to(leaf, (population, *jnp.shape(leaf)))

        def first_state(weights: ModelWeights) -> Any:
            table = jax.tree.map(rows, initialize_client(weights))
            return OrderedDict(server=initialize(weights, population), clients=table)

        return ClientWork(model, next_fn, first_state, _sized=sized)

    return ClientWork(model, next_fn, _needs_population, _sized=sized)


def _needs_population(weights: ModelWeights) -> NoReturn:
    raise ValueError(
        "Only `compose` can size the table of stateful client work, so it cannot go inside other "
        "client work. Put the other work inside its `next`."
    )


def _check_table_fits(row: Any, population: int) -> None:
    if not (leaves := jax.tree.leaves(row)):
        raise ValueError(f"`initialize_client` must give at least one array, but gave {row!r}.")
    row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
    if 2 * population * row_bytes > (memory := fc.device_memory()):
        raise ValueError(
            f"The clients' states need a table of {population * row_bytes / 1e9:,.1f} GB: "
            f"{population:,} clients, with {row_bytes:,} bytes each. A round holds it twice, and "
            f"the device has {memory / 1e9:,.1f} GB. Use fewer clients, a smaller model, or an "
            "algorithm whose clients keep no state, such as mime_lite."
        )
