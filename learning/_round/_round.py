"""One round of learning, in the federated language."""

from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._trees import all_finite, select
from fedjax_core.aggregators import AggregationFactory

from ..models._model import ModelWeights, as_weights
from ._extras import merge_extras
from ._parts import Broadcaster, ClientWork, Finalizer
from ._schedules import at_round


class Parts(NamedTuple):
    broadcaster: Broadcaster
    client_work: ClientWork
    aggregator: AggregationFactory
    finalizer: Finalizer


def build_round(parts: Parts, population: int | None) -> tuple[fc.Computation, fc.Computation]:
    """The computations `initialize(seed)` and `next(state, cohort)`."""
    broadcaster, client_work, aggregator, finalizer = parts
    model = client_work.model
    aggregation = _aggregation(aggregator, upload_type(client_work), population)

    def initial_weights(seed: Array) -> ModelWeights:
        return model._initial_weights(jax.random.key(seed, impl="threefry2x32"))

    @fc.federated_computation(fc.at_server(jnp.uint32))
    def initialize(seed: fc.Value) -> fc.Value:
        weights = fc.federated_map(initial_weights, seed)
        state = OrderedDict(
            round=fc.federated_value(np.int32(0), fc.SERVER),
            model_weights=weights,
            broadcaster=fc.federated_map(broadcaster.initialize, weights),
            client_work=fc.federated_map(client_work.initialize, weights),
            aggregator=aggregation.initialize(),
            finalizer=fc.federated_map(finalizer.initialize, weights),
        )
        return fc.federated_map(fc.reseed, (state, seed))

    @fc.federated_computation(initialize.type_signature.result, None)
    def run_round(state: fc.Value, cohort: fc.Value) -> tuple[fc.Value, fc.Value]:
        _check_cohort(cohort)
        weights = state.model_weights
        sent = broadcaster.next(state.broadcaster, weights)
        worked = client_work.next(state.client_work, sent.result, cohort)
        update, weight, extras = worked.result
        uploads = (update, weight) if aggregator.is_weighted else (update,)
        aggregated = aggregation.next(state.aggregator, *uploads)

        if aggregator.is_private:
            _refuse_extras(extras)
            # Skipping an empty round would reveal that it was empty.
            non_trainable, total_weight = weights.non_trainable, fc.federated_value(1.0, fc.SERVER)
        else:
            non_trainable = merge_extras(
                weights.non_trainable, sent.result.non_trainable, extras, weight
            )
            counted = weight if aggregator.is_weighted else fc.federated_value(1.0, fc.CLIENTS)
            total_weight = fc.federated_sum(counted)
        is_valid = fc.federated_map(_is_valid, (aggregated.result, total_weight))
        work_state, update, is_valid = receive(
            client_work, worked.state, weights.trainable, aggregated.result, is_valid
        )
        scheduled = fc.federated_map(at_round, (state.finalizer, state.round))
        stepped = finalizer.next(scheduled, weights.trainable, update)
        (weights, finalizer_state), skipped = fc.federated_map(
            _step_unless_void,
            (
                (ModelWeights(stepped.result, non_trainable), _at_server(stepped.state)),
                (weights, state.finalizer),
                is_valid,
            ),
        )
        next_state = OrderedDict(
            round=state.round + 1,
            model_weights=weights,
            broadcaster=sent.state,
            client_work=work_state,
            aggregator=aggregated.state,
            finalizer=finalizer_state,
        )
        metrics = OrderedDict(
            train=worked.measurements,
            broadcaster=sent.measurements,
            aggregator=aggregated.measurements,
            finalizer=stepped.measurements,
            skipped=skipped,
        )
        return fc.federated_zip(next_state), fc.federated_zip(metrics)

    return initialize, run_round


def receive(
    work: ClientWork, state: Any, trainable: fc.Value, aggregate: fc.Value, is_valid: fc.Value
) -> tuple[Any, ...]:
    """The client work's state for the next round, the finalizer's update, and its validity."""
    if (function := work._receive) is None:
        return state, aggregate, is_valid

    def received(state: Any, trainable: Any, aggregate: Any, is_valid: Array) -> Any:
        state, update = function(state, trainable, aggregate, is_valid)
        return state, update, is_valid & all_finite(update)

    return tuple(fc.federated_map(received, (state, trainable, aggregate, is_valid)))


def _aggregation(
    aggregator: AggregationFactory, update: fc.Type, population: int | None
) -> fc.AggregationProcess:
    types = (update, jnp.float32) if aggregator.is_weighted else (update,)
    tables = {"population": population} if aggregator.needs_population else {}
    process = aggregator.create(*types, **tables)
    if process.is_weighted != aggregator.is_weighted:
        raise TypeError(
            f"{aggregator!r} has is_weighted={aggregator.is_weighted}, but its process says "
            "otherwise. A factory that takes weights must override `is_weighted`."
        )
    output = process.next.type_signature.result
    assert isinstance(output, fc.StructType)
    if not fc.at_server(update).is_assignable_from(output["result"]):
        raise TypeError(f"{aggregator!r} gives no single update, so it cannot train a model.")
    return process


def upload_type(work: ClientWork) -> fc.Type:
    """The type of what each client gives the aggregator."""
    model = work.model
    trainable = as_weights(model._shapes).trainable
    leaves = jax.tree.leaves_with_path(trainable)
    if not leaves:
        raise ValueError(f"The model has nothing to train: its `init` gives {model._shapes!r}.")
    for path, leaf in leaves:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(
                f"The trainable weight `{jax.tree_util.keystr(path)}` is {leaf.dtype}, which has "
                "no gradient. Return ModelWeights(trainable, non_trainable) from `init`, with "
                "counters and keys in `non_trainable`."
            )
    like = work._upload_like
    return fc.type_of(trainable if like is None else jax.eval_shape(like, trainable))


def _check_cohort(cohort: fc.Value) -> None:
    if getattr(cohort.type_signature, "placement", None) is not fc.CLIENTS:
        raise TypeError(
            "`next` needs the clients' data, as `dataset.cohort(ids)` gives it, "
            f"but got {str(cohort.type_signature)[:200]}."
        )


def _refuse_extras(extras: fc.Value | None) -> None:
    if extras is not None and _holds_data(extras.type_signature):
        raise ValueError(
            "A private aggregator protects only the update, but clients also send non-trainable "
            f"state ({str(extras.type_signature)[:200]}), which would reach the model without "
            "noise. Use a model without such state, for example GroupNorm in place of BatchNorm."
        )


def _holds_data(type_: fc.Type) -> bool:
    """Whether it has any leaf but keys, which the server never takes from clients."""
    if isinstance(type_, fc.FederatedType):
        return _holds_data(type_.member)
    if isinstance(type_, fc.TensorType):
        return not jnp.issubdtype(type_.dtype, jax.dtypes.prng_key)
    return not isinstance(type_, fc.StructType) or any(map(_holds_data, type_))


def _at_server(value: Any) -> Any:
    return value if jax.tree.leaves(value) else fc.federated_value(value, fc.SERVER)


def _is_valid(aggregate: Any, total_weight: Array) -> Array:
    return all_finite(aggregate) & (total_weight != 0)


def _step_unless_void(new: Any, old: Any, is_valid: Array) -> tuple[Any, Array]:
    return select(is_valid, new, old), jnp.int32(~is_valid)
