"""Federated reconstruction."""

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


def fed_recon(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    local: str | Sequence[str] | Callable[[str], bool],
    reconstruction_optimizer: optax.GradientTransformation,
    reconstruction_epochs: int = 1,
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
    """Federated reconstruction (Singhal et al., 2021): clients keep nothing between rounds.

    A client rebuilds its `local` weights from their initial values, with `reconstruction_optimizer`
    on its support set: its first, third, fifth example and so on. It then trains only the shared
    weights on the other examples, its query set, whose size is its weight.

    Evaluation does the same with a client's test examples, and scores the query set. So it suits
    clients that never trained. With `local_steps`, each of the `reconstruction_epochs` is so many
    steps. Other arguments are `fed_avg`'s, but `example_privacy` is refused.
    """
    settings = {"algorithm": "fed_recon", **locals()}
    if not isinstance(reconstruction_epochs, int | np.integer) or reconstruction_epochs < 1:
        raise ValueError(
            f"`reconstruction_epochs` must be a whole number from 1, but got "
            f"{reconstruction_epochs!r}."
        )
    if not hasattr(optimizer := reconstruction_optimizer, "update"):
        raise TypeError(f"`reconstruction_optimizer` must be an optimizer, but got {optimizer!r}.")
    if example_privacy is not None:
        raise ValueError(
            "One more example would move others between the support set and the query set, so "
            "fed_recon cannot have `example_privacy`. Use fed_rep, or a private aggregator."
        )

    def reconstruct(client: Client) -> Client:
        support_key, query_key = jax.random.split(client.key)
        support = client.replace(data=client.data.shard(2, 0), key=support_key)
        rebuilt = support.train(optimizer, only="local", epochs=reconstruction_epochs)
        return client.replace(weights=rebuilt.weights, data=client.data.shard(2, 1), key=query_key)

    def client_step(client: Client) -> Trained:
        return reconstruct(client).train(client_optimizer, only="shared")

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
        client_step=client_step,
        sparse=sparse,
        keep_local=False,
        personalize=reconstruct,
    )
    return compose(broadcaster, work, aggregator, server_optimizer, settings=settings)
