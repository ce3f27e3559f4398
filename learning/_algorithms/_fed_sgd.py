"""FedSGD."""

from typing import Any

import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_optimizer
from fedjax_core.aggregators import AggregationFactory

from .._round._client_rounds import plain_client_work
from .._round._compose import LearningProcess
from .._round._local_training import Trainer, Weighting
from .._round._parts import Broadcaster
from ..models._model import Model, ModelWeights
from ._fed_avg import weighting_for, with_server


def fed_sgd(
    model: Model,
    server_optimizer: optax.GradientTransformation,
    *,
    batch_size: int = 20,
    local_steps: int | None = None,
    shuffle: bool = True,
    aggregator: AggregationFactory | None = None,
    client_weighting: Weighting | None = None,
    broadcaster: Broadcaster | None = None,
) -> LearningProcess:
    """FedSGD (McMahan et al., 2017): each client sends its mean gradient at the server's weights.

    The mean is over all the client's examples, taken `batch_size` at a time, or over only
    `local_steps` batches: with 1 it is the gradient of one batch. Other arguments are `fed_avg`'s.
    """
    check_optimizer("server_optimizer", server_optimizer)
    weighting = weighting_for(aggregator, client_weighting)
    trainer = Trainer(model, batch_size, 1, local_steps, shuffle, weighting)

    def client_gradient(start: ModelWeights, data: fc.Sequence, key: Array, round: Array) -> Any:
        gradient, measured = trainer.gradient(start, data, key)
        return trainer.report(measured, start, data, gradient)

    client_work = plain_client_work(model, client_gradient)
    return with_server(client_work, server_optimizer, aggregator, broadcaster)
