"""FedRep."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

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
)
from ..models._model import Model


def fed_rep(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    local: str | Sequence[str] | Callable[[str], bool],
    head_epochs: int = 1,
    batch_size: int = 20,
    epochs: int = 1,
    local_steps: int | None = None,
    shuffle: bool = True,
    aggregator: AggregationFactory | None = None,
    client_weighting: Literal["examples", "uniform"] | None = None,
    broadcaster: Broadcaster | None = None,
    example_privacy: DPSGD | None = None,
    sparse: Mapping[str, int] | None = None,
) -> LearningProcess:
    """FedRep (Collins et al., 2021): a shared representation, and a head for each client.

    A client first trains only its `local` head, for `head_epochs`, and then only the shared
    weights, for `epochs`. With `local_steps`, each of the head's epochs is so many steps. The
    training metrics are those of the second stage. Other arguments are `fed_avg`'s.
    """
    settings = {"algorithm": "fed_rep", **locals()}
    if not isinstance(head_epochs, int | np.integer) or head_epochs < 1:
        raise ValueError(f"`head_epochs` must be a whole number from 1, but got {head_epochs!r}.")

    def client_step(client: Client) -> Trained:
        head_key, body_key = jax.random.split(client.key)
        head = client.replace(key=head_key).train(
            client_optimizer, only="local", epochs=head_epochs
        )
        return client.replace(weights=head.weights, key=body_key).train(
            client_optimizer, only="shared"
        )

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
        sparse=sparse,
    )
    return compose(broadcaster, work, aggregator, server_optimizer, settings=settings)
