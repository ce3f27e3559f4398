"""Mime Lite."""

from collections import OrderedDict
from typing import Any

import jax
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_optimizer
from fedjax_core._util._trees import all_finite, select
from fedjax_core.aggregators import AggregationFactory

from .._round._client_rounds import new_clock, on_clients
from .._round._compose import LearningProcess
from .._round._local_training import Trainer, Weighting
from .._round._metrics import pooled
from .._round._parts import Broadcaster, ClientResult, ClientWork, Output, initial_state
from .._round._schedules import at_round
from ..models._model import Model, ModelWeights
from ._fed_avg import weighting_for, with_server


def mime_lite(
    model: Model,
    base_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    aggregate_gradients: bool | None = None,
    batch_size: int = 20,
    epochs: int = 1,
    local_steps: int | None = None,
    shuffle: bool = True,
    aggregator: AggregationFactory | None = None,
    client_weighting: Weighting | None = None,
    broadcaster: Broadcaster | None = None,
) -> LearningProcess:
    """Mime Lite (Karimireddy et al., 2021): clients share the state of one optimizer.

    Clients step with `base_optimizer` from the server's state of it, which they never advance.
    The server advances it once a round, with the mean of their full gradients at its weights.

    With `aggregate_gradients` the aggregator gets the pair `(update, full gradient)` as one value,
    so that it clips, noises, compresses or screens both. Without, the gradients take a plain mean.
    By default it is on just for a private aggregator. Other arguments are `fed_avg`'s.
    """
    check_optimizer("base_optimizer", base_optimizer)
    weighting = weighting_for(aggregator, client_weighting)
    trainer = Trainer(model, batch_size, epochs, local_steps, shuffle, weighting)
    is_private = aggregator is not None and aggregator.is_private
    together = is_private if aggregate_gradients is None else aggregate_gradients
    if is_private and not together:
        raise ValueError(
            "With aggregate_gradients=False, Mime's full gradients would go around the private "
            "aggregator and reach the model without noise. Leave `aggregate_gradients` out."
        )
    whole_pass = Trainer(model, batch_size, shuffle=shuffle)
    client_work = _client_work(trainer, whole_pass, base_optimizer, together)
    return with_server(client_work, server_optimizer, aggregator, broadcaster)


def _client_work(
    trainer: Trainer, whole_pass: Trainer, optimizer: optax.GradientTransformation, together: bool
) -> ClientWork:
    def train_client(
        start: ModelWeights, data: fc.Sequence, shared: Any, key: Array, round: Array
    ) -> Any:
        def from_shared_state(gradient: Any, trainable: Any) -> Any:
            return optimizer.update(gradient, at_round(shared, round), trainable)[0]

        train_key, gradient_key = jax.random.split(key)
        trained = trainer.train(optax.stateless(from_shared_state), start, data, train_key)
        gradient, _ = whole_pass.gradient(start, data, gradient_key)
        return trainer.report(trained, start, data, (trained.update(start), gradient))

    def next_fn(state: fc.Value, weights: fc.Value, data: fc.Value) -> Output:
        shared = fc.federated_broadcast(state.optimizer)
        clock, (result, sums) = on_clients(train_client, state, weights, data, shared)
        next_state = OrderedDict(clock, optimizer=state.optimizer)
        if together:
            return Output(next_state, result, pooled(sums))
        (update, gradient), weight, extras = result
        next_state["gradient"] = fc.federated_mean(gradient, weight)
        return Output(next_state, ClientResult(update, weight, extras), pooled(sums))

    def receive(state: Any, trainable: Any, aggregate: Any, is_valid: Array) -> tuple[Any, Any]:
        update, gradient = aggregate if together else (aggregate, state["gradient"])
        current = at_round(state["optimizer"], state["round"] - 1)
        _, advanced = optimizer.update(gradient, current, trainable)
        kept = select(is_valid & all_finite(gradient), advanced, state["optimizer"])
        return OrderedDict(key=state["key"], round=state["round"], optimizer=kept), update

    return ClientWork(
        trainer.model,
        next_fn,
        lambda weights: new_clock(optimizer=initial_state(optimizer, weights.trainable)),
        _upload_like=(lambda trainable: (trainable, trainable)) if together else None,
        _receive=receive,
    )
