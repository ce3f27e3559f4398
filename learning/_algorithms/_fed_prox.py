"""FedProx."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import optax

from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.privacy import DPSGD

from .._round import (
    Broadcaster,
    Client,
    LearningProcess,
    Trained,
    compose,
    local_training,
    proximal,
)
from ..models._model import Model
from ..models._paths import without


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
    client_weighting: Literal["examples", "uniform"] | None = None,
    broadcaster: Broadcaster | None = None,
    example_privacy: DPSGD | None = None,
    local: str | Sequence[str] | Callable[[str], bool] | None = None,
    sparse: Mapping[str, int] | None = None,
) -> LearningProcess:
    """FedProx (Li et al., 2020): FedAvg whose clients are pulled towards the server's model.

    `proximal_strength * (weights - server's weights)` is added to each gradient, before the client
    optimizer sees it. The reported loss leaves that term out, and `local` weights are not pulled.
    Other arguments are `fed_avg`'s.
    """
    settings = {"algorithm": "fed_prox", **locals()}
    towards = proximal(client_optimizer, proximal_strength)

    def client_step(client: Client) -> Trained:
        return client.train(towards(without(client.weights.trainable, local)))

    work = local_training(
        model,
        client_optimizer,
        batch_size=batch_size,
        epochs=epochs,
        local_steps=local_steps,
        shuffle=shuffle,
        client_weighting=client_weighting,
        aggregator=aggregator,
        local=local,
        sparse=sparse,
        example_privacy=example_privacy,
        client_step=client_step,
    )
    return compose(broadcaster, work, aggregator, server_optimizer, settings=settings)
