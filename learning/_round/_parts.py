"""The parts of an algorithm that `compose` joins, and the ones that most algorithms share."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_instance, check_optimizer
from fedjax_core._util._trees import all_finite, any_key
from fedjax_core.aggregators import UniformQuantizationFactory

from ..models._model import Model, ModelWeights
from ._steps import initial_state, take_step

Output = fc.MeasuredProcessOutput


def _no_state(weights: ModelWeights) -> tuple[()]:
    return ()


@dataclasses.dataclass(frozen=True)
class Broadcaster:
    """Sends the model to the clients. `Broadcaster()` sends it as it is.

    Attributes:
      next: `next(state, weights)`, written with intrinsics, returns a `fc.MeasuredProcessOutput`
        whose result is the `ModelWeights` at the clients.
      initialize: A local function from the initial `ModelWeights` to this part's state.
      settings: How it was made, as for `compose`, or `None`. A changed copy has none.
    """

    next: Callable[[fc.Value, fc.Value], Any] = lambda state, weights: Output(
        state, fc.federated_broadcast(weights), ()
    )
    initialize: Callable[[ModelWeights], Any] = _no_state
    settings: Mapping[str, Any] | None = dataclasses.field(default=None, init=False, compare=False)


class ClientResult(NamedTuple):
    """What each client sends.

    Attributes:
      update: Like the trainable weights, unless the work has an `upload_like`. It is
        `start - end`, so that it points like a gradient.
      weight: A float32 scalar. An unweighted aggregator does not see it.
      extras: The client's new non-trainable state, or `None`. It bypasses the aggregator and the
        finalizer: floats are averaged by `weight`, and integers and booleans take the largest.
        A leaf that is `None` is not sent, and stays as it is at the server.
    """

    update: Any
    weight: Any
    extras: Any = None


class Server(NamedTuple):
    """What a `server_step` gets, once the aggregator has run.

    Attributes:
      state: The client work's own state, at the server.
      trainable: The trainable weights before this round's step, at the server.
      aggregate: The aggregator's result, at the server.
      is_valid: A boolean at the server, which is false if the round is going to be skipped.
      is_private: Whether the aggregate comes from a differentially private mechanism.
      client_weight: Each client's weight, at the clients. It is 0 for a rejected client.
      direct: Under `local_training`, what each client gave `Trained.send` as `direct`. It is at
        the clients, for the step to aggregate, and is zeros for a rejected client.
    """

    state: Any
    trainable: fc.Value
    aggregate: fc.Value
    is_valid: fc.Value
    is_private: bool
    client_weight: fc.Value
    direct: Any = None


@dataclasses.dataclass(frozen=True)
class ClientWork:
    """What clients do with the model and their data. `local_training` makes the usual kinds.

    Attributes:
      model: Gives the initial weights, and is what `simulate` evaluates.
      next: `next(state, weights, data)`, written with intrinsics, returns a
        `fc.MeasuredProcessOutput` whose result is a `ClientResult` at the clients. Its
        measurements are the round's `train` metrics.
      initialize: A local function from the initial `ModelWeights` to this part's state.
      server_step: Is written with intrinsics, and runs between the aggregator and the finalizer.
        From a `Server`, whose `state` is the one that `next` gave, it gives the state for the next
        round and the update for the finalizer. By default that update is the aggregate.
      upload_like: From the trainable weights to a value with the shapes of what the aggregator
        gets, if that is not like them. The aggregator's state is made before any client has run.
      needs_population: Whether `initialize` also takes the number of clients, a Python int.
      is_timed: Whether `next` can take what the simulated clock says. In an asynchronous run, or
        one with partial work, `data` is then a tuple with the fields `data`, `age` and `progress`.
      local: The paths of weights that stay on the clients. The broadcaster, the aggregator, the
        finalizer, `server_step` and `upload_like` see `None` in their places.
      sparse: As for `local_training`, which selects those tables' rows, so they are not broadcast.
        With `local` or `sparse`, `next` also gets the server's whole weights, as a fourth argument.
      personalize: A local function `(weights, client_state, examples, key)`, which gives the
        weights and the examples that a client is scored with. If the work keeps a table, that is
        the entry `clients` of its state.
    """

    model: Model
    next: Callable[..., Any]
    initialize: Callable[..., Any] = _no_state
    _: dataclasses.KW_ONLY
    server_step: Callable[[Server], tuple[Any, Any]] | None = None
    upload_like: Callable[[Any], Any] | None = None
    needs_population: bool = False
    is_timed: bool = False
    local: frozenset[str] = frozenset()
    sparse: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    personalize: Callable[[ModelWeights, Any, Any, Array], tuple[ModelWeights, Any]] | None = None

    @property
    def keeps_weights(self) -> bool:
        """Whether a client's own weights follow from its row of a table."""
        return self.personalize is not None and self.needs_population


@dataclasses.dataclass(frozen=True)
class Finalizer:
    """Turns the aggregated update into new weights.

    Attributes:
      next: `next(state, trainable, update)`, all at the server, returns a
        `fc.MeasuredProcessOutput` whose result is the new trainable weights.
      initialize: A local function from the initial `ModelWeights` to this part's state.
    """

    next: Callable[[fc.Value, fc.Value, fc.Value], Any]
    initialize: Callable[[ModelWeights], Any] = _no_state


def optimizer_finalizer(optimizer: optax.GradientTransformation) -> Finalizer:
    """Takes one step of an optax optimizer, with the aggregated update as its gradient."""
    check_optimizer("server_optimizer", optimizer)

    def server_step(state: Any, trainable: Any, update: Any) -> Output:
        trainable, state = take_step(optimizer, update, state, trainable, None)
        measured = OrderedDict(update_non_finite=jnp.int32(~all_finite(update)))
        return Output(state, trainable, measured)

    return Finalizer(
        next=lambda *inputs: fc.federated_map(server_step, inputs),
        initialize=lambda weights: initial_state(optimizer, weights.trainable),
    )


def quantizing_broadcaster(
    bits: Any, *, threshold: int = 0, stochastic: bool = True
) -> Broadcaster:
    """Sends the trainable weights as `UniformQuantizationFactory` rounds them.

    All clients get the same rounding, drawn anew in each round. The server keeps its exact
    weights, and non-trainable state is sent as it is. The measurement `bits` is one client's
    download, scales included: an int32, or a float32 from 2**31 on.

    Args:
      bits: From 1 to 16. One number, or a structure like the trainable weights' with one number
        for each leaf or for each group of leaves.
      threshold: Only leaves of more than this many entries are quantized.
      stochastic: Whether to round at random, without bias, and not to the nearest level.
    """
    settings = {"broadcaster": "quantizing_broadcaster", **locals()}
    quantizer = UniformQuantizationFactory(bits, threshold=threshold, stochastic=stochastic)

    def quantize(key: Array, weights: ModelWeights) -> Output:
        next_key, key = jax.random.split(key)
        rounded = weights._replace(trainable=quantizer.quantize(weights.trainable, key))
        size = quantizer.upload_bits(fc.type_of(weights.trainable))
        size += _plain_bits(fc.type_of(weights.non_trainable))
        measured = OrderedDict(bits=np.int32(size) if size < 2**31 else np.float32(size))
        return Output(next_key, rounded, measured)

    def send(state: fc.Value, weights: fc.Value) -> Output:
        state, rounded, measured = fc.federated_map(quantize, (state, weights))
        return Output(state, fc.federated_broadcast(rounded), measured)

    broadcaster = Broadcaster(send, lambda weights: any_key())  # The seed replaces the key.
    object.__setattr__(broadcaster, "settings", settings)
    return broadcaster


def _plain_bits(type_: fc.Type) -> int:
    broadcast = fc.federated_computation(fc.federated_broadcast, fc.at_server(type_))
    return fc.communication(broadcast).broadcast


def stateful_client_work(
    model: Model,
    next: Callable[..., Any],
    initialize_client: Callable[[ModelWeights], Any],
    initialize: Callable[[ModelWeights, int], Any] = lambda weights, population: (),
    *,
    personalize: Callable[[ModelWeights, Any, Any, Array], tuple[ModelWeights, Any]] | None = None,
) -> ClientWork:
    """Client work in which each client gets back, by id, the state that it last returned.

    The states are a table in the process's state, which `get_client_states` reads. So the process
    needs `for_population`, which `simulate` calls, and which refuses a table that cannot fit.
    A cohort that holds a client twice is refused. Without `personalize`, the table counts as the
    server's: its rows are counted as sent, and no epsilon is reported.

    Args:
      model: Gives the initial weights, and is what `simulate` evaluates.
      next: `next(state, client_state, weights, data)`, written with intrinsics, returns a
        `fc.MeasuredProcessOutput` whose result is `(ClientResult, client_state)` at the clients.
      initialize_client: A local function from the initial `ModelWeights` to every client's first
        state. A key in it is replaced by one for each client.
      initialize: A local function from the initial `ModelWeights` and the number of clients, a
        Python int, to `state`, which is at the server.
      personalize: As for `ClientWork`.
    """
    check_instance("model", model, Model)
    is_local = personalize is not None

    def next_fn(state: fc.Value, *inputs: fc.Value) -> Output:
        own = fc.federated_gather(state.clients, local=is_local)
        server, result, measurements = next(state.server, own, *inputs)
        if len(result) != 2:
            raise TypeError(
                "The result of stateful client work must be a pair: the ClientResult, and the "
                f"client's new state. Got {len(result)} items."
            )
        sent, own = result
        table = fc.federated_scatter(state.clients, own, local=is_local)
        return Output(OrderedDict(server=server, clients=table), sent, measurements)

    def first_state(weights: ModelWeights, population: int) -> Any:
        row = jax.tree.map(jnp.asarray, initialize_client(weights))
        _check_table_fits(row, population)
        table = jax.tree.map(lambda x: jnp.broadcast_to(x, (population, *x.shape)), row)
        return OrderedDict(server=initialize(weights, population), clients=table)

    return ClientWork(model, next_fn, first_state, needs_population=True, personalize=personalize)


def _check_table_fits(row: Any, population: int) -> None:
    if not (leaves := jax.tree.leaves(row)):
        raise ValueError(f"`initialize_client` must give at least one array, but gave {row!r}.")
    row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
    if 2 * population * row_bytes > (memory := fc.device_memory()):
        raise ValueError(
            f"The clients' states need a table of {population * row_bytes / 1e9:,.1f} GB: "
            f"{population:,} clients, with {row_bytes:,} bytes each. A round holds it twice, and "
            f"the device has {memory / 1e9:,.1f} GB. Use fewer clients, a smaller model, fewer "
            "`local` weights, or an algorithm whose clients keep no state, such as mime_lite or "
            "fed_recon."
        )
