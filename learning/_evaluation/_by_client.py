"""Federated evaluation."""

from collections.abc import Mapping
from typing import Any

import fedjax_core as fc
from fedjax_core._util._checks import check_instance
from fedjax_core._util._tracebacks import user_frames

from .._round._parts import Broadcaster
from ..data import FederatedDataset
from ..models._model import Model, as_weights
from ._client_metrics import ClientMetrics, gather, on_host
from ._measuring import TracedModel, checked_seed, evaluation_of, sums_at_clients
from ._pieces import Pieces


@user_frames
def evaluate_clients(
    model: Model,
    weights: Any,
    data: FederatedDataset,
    *,
    batch_size: int | None = None,
    seed: int = 0,
    broadcaster: Broadcaster | None = None,
    higher_is_better: Mapping[str, bool] | None = None,
) -> ClientMetrics:
    """The model's metrics for each client of `data`: with the pooled, mean and worst values.

    Args:
      model: As for `evaluate`.
      weights: As for `evaluate`.
      data: Every client is evaluated on all its examples.
      batch_size: As for `evaluate`.
      seed: As for `evaluate`.
      broadcaster: Sends the weights to the clients, from its initial state.
      higher_is_better: By metric, for the worst decile. A name that ends in `accuracy`, `loss` or
        `error` needs no entry. Any other metric without one has no worst decile.
    """
    check_instance("data", data, FederatedDataset)
    seed_array, pieces = checked_seed(model, seed, broadcaster), Pieces(data, batch_size, model)
    computation = evaluation_of(_by_client, model, pieces, broadcaster)
    parts = pieces.map(lambda cohort: on_host(computation(as_weights(weights), cohort, seed_array)))
    return gather(data.client_ids, pieces.owners, parts, higher_is_better)


def _by_client(model: TracedModel, broadcaster: Broadcaster | None) -> fc.Computation:
    @fc.federated_computation(model.weights_type, None, None)
    def evaluation_by_client(weights: fc.Value, cohort: fc.Value, seed: fc.Value) -> fc.Value:
        return sums_at_clients(model, broadcaster, weights, cohort, seed)[0]

    return evaluation_by_client
