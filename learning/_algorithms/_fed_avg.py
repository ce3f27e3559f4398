"""Federated averaging."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import optax

from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.privacy import DPSGD

from .._round import Broadcaster, LearningProcess, compose, local_training
from ..models._model import Model


def fed_avg(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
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
    """FedAvg (McMahan et al., 2017), with the server optimizer of Reddi et al. (2021).

    Args:
      model: What to train.
      client_optimizer: Starts afresh on each client in each round. Random keys in its state are
        replaced by ones that follow from the seed, the round and the client, so a `key` that you
        give to optax has no effect. One that cannot step without the loss gets the batch's mean.
      server_optimizer: Gets the aggregate of `start - end` as its gradient. By default
        `optax.sgd(1.0)`, which averages the clients' models.
      batch_size: Examples a client step.
      epochs: Passes over a client's examples in a round.
      local_steps: In place of `epochs`: the steps of every client that has examples. Each round
        starts a new pass, so without `shuffle` a few steps see only a client's first rows.
      shuffle: Whether each pass takes the examples in a new random order.
      aggregator: By default, `MeanFactory()`.
      client_weighting: `"examples"` or `"uniform"`. By default clients are weighted by examples,
        or uniformly under an unweighted aggregator.
      broadcaster: Sends the model to the clients. By default, as it is.
      example_privacy: Makes the `local_steps` steps of DP-SGD, which protect each example.
      local: The weights and running statistics that stay on each client: paths or glob patterns,
        or a function from a path to a bool. The last layers give FedPer (Arivazhagan et al., 2019),
        the first ones LG-FedAvg (Liang et al., 2020), and BatchNorm's FedBN (Li et al., 2021).
      sparse: For the path of each embedding table, the most rows that one client touches. A client
        downloads, trains and uploads only the rows that the model looks up for its examples. The
        rows may not depend on the weights or on a key, and `train/sparse_rows` counts them. It
        cannot be combined with `broadcaster` or `example_privacy`.
    """
    settings = {"algorithm": "fed_avg", **locals()}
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
    )
    return compose(broadcaster, work, aggregator, server_optimizer, settings=settings)
