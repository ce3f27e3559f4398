"""FedProx."""

from typing import Any

import jax
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_optimizer
from fedjax_core._util._trees import cast_like
from fedjax_core.aggregators import AggregationFactory

from .._round._client_rounds import plain_client_work
from .._round._compose import LearningProcess
from .._round._local_training import Trainer, Weighting
from .._round._parts import Broadcaster
from ..models._model import Model, ModelWeights
from ._fed_avg import weighting_for, with_server
from ._settings import check_number


def fed_prox(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    proximal_strength: Any,
    batch_size: int = 20,
    epochs: int = 1,
    local_steps: int | None = None,
    shuffle: bool = True,
    aggregator: AggregationFactory | None = None,
    client_weighting: Weighting | None = None,
    broadcaster: Broadcaster | None = None,
) -> LearningProcess:
    """FedProx (Li et al., 2020): FedAvg whose clients are pulled towards the server's model.

    `proximal_strength * (weights - server's weights)` is added to each gradient, before the client
    optimizer sees it. The reported loss leaves that term out. Other arguments are `fed_avg`'s.
    """
    check_number("proximal_strength", proximal_strength)
    check_optimizer("client_optimizer", client_optimizer)
    weighting = weighting_for(aggregator, client_weighting)
    trainer = Trainer(model, batch_size, epochs, local_steps, shuffle, weighting)

    def train_client(start: ModelWeights, data: fc.Sequence, key: Array, round: Array) -> Any:
        def pull(gradient: Any, trainable: Any) -> Any:
            drift = jax.tree.map(lambda w, anchor: w - anchor, trainable, start.trainable)
            pulled = jax.tree.map(lambda g, d: g + proximal_strength * d, gradient, drift)
            return cast_like(pulled, gradient)

        optimizer = optax.chain(optax.stateless(pull), client_optimizer)
        trained = trainer.train(optimizer, start, data, key, round)
        return trainer.report(trained, start, data)

    client_work = plain_client_work(model, train_client)
    return with_server(client_work, server_optimizer, aggregator, broadcaster)
