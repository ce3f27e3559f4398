"""FedSGD."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import optax

from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.privacy import DPSGD

from .._round import Broadcaster, LearningProcess, compose, local_training, optimizer_finalizer
from ..models._model import Model


def fed_sgd(
    model: Model,
    server_optimizer: optax.GradientTransformation,
    *,
    batch_size: int = 20,
    local_steps: int | None = None,
    shuffle: bool = True,
    aggregator: AggregationFactory | None = None,
    client_weighting: Literal["examples", "uniform"] | None = None,
    broadcaster: Broadcaster | None = None,
    example_privacy: DPSGD | None = None,
    local: str | Sequence[str] | Callable[[str], bool] | None = None,
    sparse: Mapping[str, int] | None = None,
) -> LearningProcess:
    """FedSGD (McMahan et al., 2017): each client sends its mean gradient at the server's weights.

    The mean is over all the client's examples, taken `batch_size` at a time, or over only
    `local_steps` batches: with 1 it is the gradient of one batch. Other arguments are `fed_avg`'s,
    but clients take no step, so only running statistics can be `local`.
    """
    settings = {"algorithm": "fed_sgd", **locals()}
    work = local_training(
        model,
        None,
        batch_size=batch_size,
        local_steps=local_steps,
        shuffle=shuffle,
        client_weighting=client_weighting,
        aggregator=aggregator,
        local=local,
        sparse=sparse,
        example_privacy=example_privacy,
        client_step=lambda client: client.gradient(),
    )
    finalizer = optimizer_finalizer(server_optimizer)
    return compose(broadcaster, work, aggregator, finalizer, settings=settings)
