"""Federated averaging."""

import optax

from fedjax_core._util._checks import check_instance
from fedjax_core.aggregators import AggregationFactory, MeanFactory

from .._round._compose import LearningProcess, compose
from .._round._local_training import Weighting, local_training
from .._round._parts import Broadcaster, ClientWork, optimizer_finalizer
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
    client_weighting: Weighting | None = None,
    broadcaster: Broadcaster | None = None,
) -> LearningProcess:
    """FedAvg (McMahan et al., 2017), with the server optimizer of Reddi et al. (2021).

    Args:
      model: What to train.
      client_optimizer: Starts afresh on each client in each round.
      server_optimizer: Gets the aggregate of `start - end` as its gradient. By default
        `optax.sgd(1.0)`, which averages the clients' models.
      batch_size: Examples a client step.
      epochs: Passes over a client's examples in a round.
      local_steps: In place of `epochs`: the steps of every client that has examples.
      shuffle: Whether each pass takes the examples in a new random order.
      aggregator: By default, `MeanFactory()`.
      client_weighting: `"examples"` or `"uniform"`. By default clients are weighted by examples,
        or uniformly under an unweighted aggregator.
      broadcaster: Sends the model to the clients. By default, as it is.
    """
    client_work = local_training(
        model,
        client_optimizer,
        batch_size=batch_size,
        epochs=epochs,
        local_steps=local_steps,
        shuffle=shuffle,
        client_weighting=weighting_for(aggregator, client_weighting),
    )
    return with_server(client_work, server_optimizer, aggregator, broadcaster)


def with_server(
    client_work: ClientWork,
    optimizer: optax.GradientTransformation | None,
    aggregator: AggregationFactory | None,
    broadcaster: Broadcaster | None,
) -> LearningProcess:
    """Joins client work to the other three parts of FedAvg."""
    return compose(
        Broadcaster() if broadcaster is None else broadcaster,
        client_work,
        MeanFactory() if aggregator is None else aggregator,
        optimizer_finalizer(optax.sgd(1.0) if optimizer is None else optimizer),
    )


def weighting_for(aggregator: AggregationFactory | None, asked: Weighting | None) -> Weighting:
    aggregator = MeanFactory() if aggregator is None else aggregator
    check_instance("aggregator", aggregator, AggregationFactory)
    if asked == "examples" and not aggregator.is_weighted:
        raise ValueError(
            f"client_weighting='examples' needs a weighted aggregator, but {aggregator!r} is "
            "unweighted. Leave client_weighting out, or use MeanFactory()."
        )
    if asked is None:
        return "examples" if aggregator.is_weighted else "uniform"
    return asked
