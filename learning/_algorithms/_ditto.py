"""Ditto."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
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
from ..models._model import Model, ModelWeights
from ..models._paths import without

_DOMAIN = 0xD1770  # Keeps the personal model's key apart from those that `train` splits off.


def ditto(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    proximal_strength: Any,
    personal_epochs: int = 1,
    batch_size: int = 20,
    epochs: int = 1,
    local_steps: int | None = None,
    shuffle: bool = True,
    aggregator: AggregationFactory | None = None,
    client_weighting: Literal["examples", "uniform"] | None = None,
    broadcaster: Broadcaster | None = None,
    example_privacy: DPSGD | None = None,
    local: str | Sequence[str] | Callable[[str], bool] | None = None,
) -> LearningProcess:
    """Ditto (Li et al., 2021): beside FedAvg's model, each client trains one of its own.

    A personal model starts as the initial one, and is what its client is scored with. In each
    visit it trains for `personal_epochs`, and is pulled towards the model that the client has just
    received, by `proximal_strength` times their difference. With `local_steps`, each of those
    epochs is so many steps. Other arguments are `fed_avg`'s, and so are the server's model and the
    training metrics.
    """
    settings = {"algorithm": "ditto", **locals()}
    if not isinstance(personal_epochs, int | np.integer) or personal_epochs < 1:
        raise ValueError(
            f"`personal_epochs` must be a whole number from 1, but got {personal_epochs!r}."
        )
    towards = proximal(client_optimizer, proximal_strength)

    def unfrozen(weights: ModelWeights) -> ModelWeights:
        return without(weights, lambda path: path in model.frozen)

    def personalize(client: Client) -> Client:
        own = jax.tree.map(lambda base, x: base if x is None else x, client.weights, client.state)
        return client.replace(weights=own)

    def client_step(client: Client) -> Trained:
        personal = personalize(client).replace(key=jax.random.fold_in(client.key, _DOMAIN))
        trained = personal.train(towards(client.weights.trainable), epochs=personal_epochs)
        return client.train(client_optimizer).send(state=unfrozen(trained.weights))

    work = local_training(
        model,
        client_optimizer,
        batch_size=batch_size,
        epochs=epochs,
        local_steps=local_steps,
        shuffle=shuffle,
        client_weighting=client_weighting,
        aggregator=aggregator,
        example_privacy=example_privacy,
        local=local,
        client_step=client_step,
        initialize_client=unfrozen,
        personalize=personalize,
    )
    return compose(broadcaster, work, aggregator, server_optimizer, settings=settings)
