"""The parts of an algorithm that `compose` joins, and the ones that most algorithms share."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_optimizer
from fedjax_core._util._trees import all_finite

from ..models._model import Model, ModelWeights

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
    """

    next: Callable[[fc.Value, fc.Value], Any] = lambda state, weights: Output(
        state, fc.federated_broadcast(weights), ()
    )
    initialize: Callable[[ModelWeights], Any] = _no_state


class ClientResult(NamedTuple):
    """What each client sends.

    Attributes:
      update: Like the trainable weights. It is `start - end`, so that it points like a gradient.
      weight: A float32 scalar. An unweighted aggregator does not see it.
      extras: The client's new non-trainable state, or `None`. It bypasses the aggregator and the
        finalizer: floats are averaged by `weight`, and integers and booleans take the largest.
    """

    update: Any
    weight: Any
    extras: Any = None


@dataclasses.dataclass(frozen=True)
class ClientWork:
    """What clients do with the model and their data.

    Attributes:
      model: Gives the initial weights, and is what `simulate` evaluates.
      next: `next(state, weights, data)`, written with intrinsics, returns a
        `fc.MeasuredProcessOutput` whose result is a `ClientResult` at the clients. Its
        measurements are the round's `train` metrics.
      initialize: A local function from the initial `ModelWeights` to this part's state.
    """

    model: Model
    next: Callable[[fc.Value, fc.Value, fc.Value], Any]
    initialize: Callable[[ModelWeights], Any] = _no_state
    _: dataclasses.KW_ONLY
    # From the trainable weights to what the aggregator gets, if that is not like them.
    _upload_like: Callable[[Any], Any] | None = None
    # A local step at the server, between the aggregator and the finalizer. From the state that
    # `next` gave, the trainable weights, the aggregate and whether that is valid, it gives the
    # state for the next round and the update.
    _receive: Callable[[Any, Any, Any, Array], tuple[Any, Any]] | None = None
    # For work that keeps a table by client: the same work, for a population of some size.
    _sized: Callable[[int], "ClientWork"] | None = None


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
        changes, state = optimizer.update(update, state, trainable)
        measured = OrderedDict(update_non_finite=jnp.int32(~all_finite(update)))
        return Output(state, optax.apply_updates(trainable, changes), measured)

    return Finalizer(
        next=lambda *inputs: fc.federated_map(server_step, inputs),
        initialize=lambda weights: initial_state(optimizer, weights.trainable),
    )


def initial_state(optimizer: optax.GradientTransformation, trainable: Any) -> Any:
    """The optimizer's first state, in the dtypes that a step gives it.

    A float32 setting promotes the state of half-precision weights, but a state keeps one type.
    """
    state = optimizer.init(trainable)
    widest = jax.dtypes.canonicalize_dtype(float).itemsize
    if all(x.dtype.itemsize >= widest for x in jax.tree.leaves(trainable)):
        return state
    _, stepped = jax.eval_shape(optimizer.update, trainable, state, trainable)
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, stepped)
