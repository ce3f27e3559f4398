"""Scores each client of a data set with the weights that an algorithm gives that client."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_instance, check_integer

from .._scores._client_metrics import ClientMetrics, gather, on_host
from .._scores._ranking import cohorts_to_score
from .._scores._sums import Sums
from .._scores._traced import TracedModel, batch_size_for, first_alike, server_key
from ..data import FederatedDataset
from ..models._model import ModelWeights
from ._parts import ClientWork
from ._population import rows_for


def client_scorer(
    work: ClientWork,
    data: FederatedDataset,
    batch_size: int | None = None,
    seed: int = 0,
    higher_is_better: Mapping[str, bool] | None = None,
) -> Callable[[Any], ClientMetrics]:
    """A function from a process's state to the metrics. It is traced when it is first called."""
    check_instance("data", data, FederatedDataset)
    if data.num_examples == 0:
        raise ValueError("The evaluation data has no examples.")
    seed_array = np.uint32(check_integer("seed", seed, 0, MAX_SEED))
    size = batch_size_for(data, batch_size, work.model)
    compiled: list[fc.Computation] = []

    def client_sums(
        weights: ModelWeights, table: Any, row: Array, given: fc.Sequence, key: Array
    ) -> Sums:
        examples = given
        if work.personalize is not None:
            own_key, key = jax.random.split(key)
            kept = jax.tree.map(lambda column: column[row], table)
            weights, examples = work.personalize(weights, kept, given, own_key)
        cohort_type = fc.at_clients(fc.type_of(examples))
        traced = TracedModel(work.model, data, size, cohort_type, examples is given)
        return traced.client_sums(weights, examples, key)

    @functools.cache
    def is_ranked() -> bool:
        cohort_type = fc.type_of(data.cohort([], capacity=1))
        return TracedModel(work.model, data, size, cohort_type).is_ranked

    def evaluation(server: fc.Value, cohort: fc.Value, seed: fc.Value) -> fc.Value:
        weights, table, rows = fc.federated_broadcast(server)
        row = fc.federated_map(lambda rows, i: rows[i], (rows, fc.federated_client_ids()))
        keys = fc.federated_split_key(server_key(seed))
        return fc.federated_map(client_sums, (weights, table, row, cohort, keys))

    def score(state: Any) -> ClientMetrics:
        table, rows = (), np.zeros(data.num_clients, np.int32)
        if work.keeps_weights:
            table = state["client_work"]["clients"]
            rows = rows_for(data, state["population"]["ids"], "data")
        server, parts = (state["model_weights"], table, rows), []
        for cohort in cohorts_to_score(data, is_ranked):
            if not compiled:
                types = fc.at_server(fc.type_of(server)), None, None
                computation = fc.federated_computation(evaluation, *types)
                compiled.append(first_alike(computation, (server, cohort, seed_array)))
            parts.append(on_host(compiled[0](server, cohort, seed_array)))
        return gather(data.client_ids, np.arange(data.num_clients), parts, higher_is_better)

    return score
