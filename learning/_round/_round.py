"""One round of learning, in the federated language."""

from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core._util._trees import all_finite, select

from ..models._model import ModelVersions, ModelWeights, as_weights
from ..models._paths import completed, excluding
from . import _sparse
from ._asynchrony import AsynchronousBroadcaster
from ._extras import holds_data, merge_extras
from ._optimizers import at_round
from ._parts import Broadcaster, ClientWork, Finalizer, Output, Server
from ._timing import Timed


class Parts(NamedTuple):
    broadcaster: Broadcaster
    client_work: ClientWork
    aggregator: aggregators.AggregationFactory
    finalizer: Finalizer


def build_round(
    parts: Parts, population: int | None, owners: np.ndarray | None, versions: ModelVersions
) -> tuple[fc.Computation, fc.Computation]:
    """The computations `initialize(seed)` and `next(state, cohort)`.

    `owners` are the clients' ids as words, if the clients keep weights of their own.
    """
    broadcaster, client_work, aggregator, finalizer = parts
    aggregation = _aggregation(aggregator, upload_type(parts), population)
    local, unsent = client_work.local, client_work.local.union(client_work.sparse)
    is_private = aggregator.is_private or bool(aggregators.private_mechanisms(aggregation))
    if is_private:
        refuse_weights(aggregator)

    def initial_weights(seed: Array) -> ModelWeights:
        return client_work.model._initial_weights(jax.random.key(seed, impl="threefry2x32"))

    def initial_work(weights: ModelWeights) -> Any:
        if client_work.needs_population:
            return client_work.initialize(weights, population)
        return client_work.initialize(weights)

    @fc.federated_computation(fc.at_server(jnp.uint32))
    def initialize(seed: fc.Value) -> fc.Value:
        weights = fc.federated_map(initial_weights, seed)
        state = OrderedDict(
            round=fc.federated_value(np.int32(0), fc.SERVER),
            model_weights=weights,
            broadcaster=fc.federated_map(broadcaster.initialize, _excluding(weights, unsent)),
            client_work=fc.federated_map(initial_work, weights),
            aggregator=aggregation.initialize(),
            finalizer=fc.federated_map(finalizer.initialize, _excluding(weights, local)),
        )
        if owners is not None:
            known = OrderedDict(ids=owners, has_trained=np.zeros(len(owners), bool))
            state["population"] = fc.federated_value(known, fc.SERVER)
        return fc.federated_map(fc.reseed, (state, seed))

    def aggregate(state: Any, upload: fc.Value, weight: fc.Value) -> Any:
        model = client_work.model
        if not client_work.sparse:
            return _aggregate(aggregation, state, upload, weight)
        if not _sparse.is_averaged(aggregator):
            dense = fc.federated_map(lambda x: _sparse.dense(model, x), (upload,))
            return _aggregate(aggregation, state, dense, weight)
        others = fc.federated_map(_sparse.without_rows, (upload,))
        output = Output(*_aggregate(aggregation, state, others, weight))
        counted = weight if aggregator.is_weighted else fc.federated_value(1.0, fc.CLIENTS)
        return output._replace(result=_sparse.with_mean_rows(model, output.result, upload, counted))

    # The state of an asynchronous algorithm grows with the versions of the model that are in use.
    is_asynchronous = isinstance(broadcaster, AsynchronousBroadcaster)

    @fc.federated_computation(None if is_asynchronous else initialize.type_signature.result, None)
    def run_round(state: fc.Value, cohort: fc.Value) -> tuple[fc.Value, fc.Value]:
        timed = Timed.of(cohort, is_asynchronous)
        _check_cohort(cohort := timed.data)
        versions.record(cohort.type_signature)
        whole = state.model_weights
        weights = _excluding(whole, local)
        sent = broadcaster.next(
            state.broadcaster, _excluding(whole, unsent), *[timed] * is_asynchronous
        )
        data: Any = timed if client_work.is_timed and not timed.is_plain else cohort
        worked = client_work.next(state.client_work, sent.result, data, *[whole] * bool(unsent))
        upload, weight, extras = worked.result
        with_model = aggregators.ServerModel(*weights).put_in(state.aggregator)
        aggregated = aggregate(with_model, upload, weight)

        if is_private:
            _refuse_extras(extras)
            # Skipping an empty round would reveal that it was empty.
            total_weight = fc.federated_value(1.0, fc.SERVER)
        else:
            counted = weight if aggregator.is_weighted else fc.federated_value(1.0, fc.CLIENTS)
            total_weight = fc.federated_sum(counted)
        is_valid = fc.federated_map(_is_valid, (aggregated.result, total_weight))

        work_state, update = worked.state, aggregated.result
        if client_work.server_step is not None:
            server = Server(work_state, weights.trainable, update, is_valid, is_private, weight)
            work_state, update = client_work.server_step(server)
            is_valid = fc.federated_map(_is_valid, (update, is_valid))

        scheduled = fc.federated_map(at_round, (state.finalizer, state.round))
        stepped = finalizer.next(scheduled, weights.trainable, update)
        new, old = (stepped.result, stepped.state), (weights.trainable, state.finalizer)
        (trainable, finalizer_state), skipped = fc.federated_map(
            _step_if_valid, (new, old, is_valid)
        )
        non_trainable = merge_extras(
            weights.non_trainable, sent.result.non_trainable, extras, weight, is_valid
        )
        next_state = OrderedDict(
            round=state.round + 1,
            model_weights=ModelWeights(trainable, non_trainable),
            broadcaster=sent.state,
            client_work=work_state,
            aggregator=aggregated.state,
            finalizer=finalizer_state,
        )
        if local:
            next_state["model_weights"] = fc.federated_map(
                completed, (next_state["model_weights"], whole)
            )
        if owners is not None:
            ids, has_trained = state.population
            has_trained = fc.federated_scatter(
                has_trained, fc.federated_value(True, fc.CLIENTS), local=True
            )
            next_state["population"] = OrderedDict(ids=ids, has_trained=has_trained)
        metrics = OrderedDict(
            train=worked.measurements,
            broadcaster=sent.measurements,
            aggregator=aggregated.measurements,
            finalizer=stepped.measurements,
            skipped=skipped,
        )
        return fc.federated_zip(next_state), fc.federated_zip(metrics)

    return initialize, run_round


def _excluding(weights: fc.Value, paths: frozenset[str]) -> fc.Value:
    return fc.federated_map(lambda w: excluding(w, paths), (weights,)) if paths else weights


def upload_type(parts: Parts) -> fc.Type:
    """The type of what each client gives the aggregator."""
    work = parts.client_work
    shapes = work.model._shapes
    trainable = as_weights(shapes).trainable
    if not (leaves := jax.tree.leaves_with_path(trainable)):
        raise ValueError(f"The model has nothing to train: its `init` gives {shapes!r}.")
    for path, leaf in leaves:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(
                f"The trainable weight `{jax.tree_util.keystr(path)}` is {leaf.dtype}, which has "
                "no gradient. Return ModelWeights(trainable, non_trainable) from `init`, with "
                "counters and keys in `non_trainable`."
            )
    like, trainable = work.upload_like, excluding(trainable, work.local)
    if _sparse.is_averaged(parts.aggregator):
        trainable = excluding(trainable, work.sparse)
    return fc.type_of(trainable if like is None else jax.eval_shape(like, trainable))


def _aggregation(
    aggregator: aggregators.AggregationFactory, upload: fc.Type, population: int | None
) -> fc.AggregationProcess:
    types = (upload, jnp.float32) if aggregator.is_weighted else (upload,)
    tables = {"population": population} if aggregator.needs_population else {}
    process = aggregator.create(*types, **tables)
    if process.is_weighted != aggregator.is_weighted:
        raise TypeError(
            f"{aggregator!r} has is_weighted={aggregator.is_weighted}, but its process says "
            "otherwise. A factory that takes weights must override `is_weighted`."
        )
    output = process.next.type_signature.result
    assert isinstance(output, fc.StructType)
    if not fc.at_server(upload).is_assignable_from(output["result"]):
        raise TypeError(f"{aggregator!r} gives no single update, so it cannot train a model.")
    return process


def _aggregate(process: fc.AggregationProcess, state: Any, upload: Any, weight: Any) -> Any:
    try:
        return process.next(state, *((upload, weight) if process.is_weighted else (upload,)))
    except TypeError as error:
        error.add_note(
            "If the clients' updates are not like the trainable weights, give the client work "
            "an `upload_like`."
        )
        raise


def _check_cohort(cohort: fc.Value) -> None:
    if getattr(cohort.type_signature, "placement", None) is not fc.CLIENTS:
        raise TypeError(
            "`next` needs the clients' data, as `dataset.cohort(ids)` gives it, "
            f"but got {str(cohort.type_signature)[:200]}."
        )


def refuse_weights(private: aggregators.AggregationFactory) -> None:
    if private.uses_weights:
        raise ValueError(
            "A private aggregator cannot be weighted, because nothing bounds or hides the weights. "
            "Use the private factory without a weighted one around it: it already gives a mean."
            f"\n  got: {private!r}"
        )


def _refuse_extras(extras: Any) -> None:
    if holds_data(extras):
        raise ValueError(
            "A private aggregator protects only the update, but clients also send non-trainable "
            f"state ({str(extras.type_signature)[:200]}), which would reach the model without "
            "noise. Use a model without such state, for example GroupNorm in place of BatchNorm."
        )


def _is_valid(update: Any, support: Array) -> Array:
    return all_finite(update) & (support != 0)


def _step_if_valid(new: Any, old: Any, is_valid: Array) -> tuple[Any, Array]:
    return select(is_valid, new, old), jnp.int32(~is_valid)
