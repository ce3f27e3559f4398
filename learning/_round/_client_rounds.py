"""What client work does around each client's own function: keys, screening and metrics."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import fedjax_core as fc
from fedjax_core._util._trees import all_finite, any_key, select

from ..models._model import Model, ModelWeights
from ._extras import float_changes
from ._metrics import Sums, pooled
from ._parts import ClientResult, ClientWork, Output


def new_clock(**more_state: Any) -> OrderedDict[str, Any]:
    """A state for `on_clients`. The process's seed replaces its key."""
    return OrderedDict(key=any_key(), round=jnp.int32(0), **more_state)


def on_clients(
    function: Callable[..., Any], state: fc.Value, *inputs: fc.Value
) -> tuple[OrderedDict[str, fc.Value], fc.Value]:
    """The next round's clock, and `function(*inputs, key, round)` at each client."""
    keys = fc.federated_split_key(fc.federated_map(jax.random.fold_in, (state.key, state.round)))
    results = fc.federated_map(function, (*inputs, keys, fc.federated_broadcast(state.round)))
    return OrderedDict(key=state.key, round=state.round + 1), results


def screened(
    start: ModelWeights, result: ClientResult, sums: Sums, checked: Any
) -> tuple[ClientResult, Sums]:
    """Unless `checked` and the extras are finite, a client is counted, and sends nothing."""
    unchanged = None if result.extras is None else start.non_trainable
    is_finite = all_finite((checked, float_changes(result.extras, unchanged)))
    zeros, no_sums = jax.tree.map(jnp.zeros_like, (result.update, sums))
    result, sums = select(is_finite, (result, sums), (ClientResult(zeros, 0.0, unchanged), no_sums))
    return result, OrderedDict(sums, rejected_clients=jnp.int32(~is_finite))


def plain_client_work(model: Model, function: Callable[..., Any]) -> ClientWork:
    """Work in which `function(weights, data, key, round)` gives what `screened` does."""

    def next_fn(state: fc.Value, weights: fc.Value, data: fc.Value) -> Output:
        clock, (result, sums) = on_clients(function, state, weights, data)
        return Output(clock, result, pooled(sums))

    return ClientWork(model, next_fn, lambda weights: new_clock())
