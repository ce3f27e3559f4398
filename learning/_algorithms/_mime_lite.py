"""Mime Lite."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

import fedjax_core as fc
from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.privacy import DPSGD

from .._round import (
    Broadcaster,
    Client,
    LearningProcess,
    Server,
    Trained,
    compose,
    local_training,
    optimizer_finalizer,
)
from ..models._model import Model
from ..models._paths import without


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
    client_weighting: Literal["examples", "uniform"] | None = None,
    broadcaster: Broadcaster | None = None,
    example_privacy: DPSGD | None = None,
    local: str | Sequence[str] | Callable[[str], bool] | None = None,
) -> LearningProcess:
    """Mime Lite (Karimireddy et al., 2021): clients share the state of one optimizer.

    Clients step with `base_optimizer` from the server's state of it, which they never advance.
    The server advances it once a round, with the mean of their full gradients at its weights.

    With `aggregate_gradients` the aggregator gets the pair `(update, full gradient)` as one value,
    so that it clips, noises, compresses or screens both. Without, the gradients take a plain mean.
    By default it is on just for a private aggregator. Other arguments are `fed_avg`'s, but
    `example_privacy` is refused. The server has no state for `local` weights, so each of their
    steps starts from the optimizer's first state.
    """
    settings = {"algorithm": "mime_lite", **locals()}
    if not hasattr(base_optimizer, "update"):
        raise TypeError(f"`base_optimizer` must be an optax optimizer, but got {base_optimizer!r}.")
    if example_privacy is not None:
        raise ValueError(
            "Mime's full gradients read every example outside the noisy steps, so it cannot have "
            "`example_privacy`. Use scaffold or fed_prox against drift."
        )
    is_private = isinstance(aggregator, AggregationFactory) and aggregator.is_private
    together = is_private if aggregate_gradients is None else aggregate_gradients
    if is_private and not together:
        raise ValueError(
            "With aggregate_gradients=False, Mime's full gradients would go around the private "
            "aggregator and reach the model without noise. Leave `aggregate_gradients` out."
        )
    base = optimizer_finalizer(base_optimizer)

    def client_step(client: Client) -> Trained:
        train_key, gradient_key = jax.random.split(client.key)
        optimizer, state = base_optimizer, client.shared
        if local is not None:
            optimizer = _beside(base_optimizer, lambda tree: without(tree, local))
            state = state, base.initialize(client.weights)
        trained = client.replace(key=train_key).train(optimizer, fixed_state=state)
        full = client.replace(key=gradient_key, epochs=1, local_steps=None).gradient().update
        return trained.send((trained.update, full)) if together else trained.send(direct=full)

    def server_step(server: Server) -> tuple[Any, Any]:
        if together:
            update, full = server.aggregate
        else:
            update, full = server.aggregate, fc.federated_mean(server.direct, server.client_weight)
        old = server.state["optimizer"]
        new, _, measured = base.next(old, server.trainable, full)
        is_usable = fc.federated_map(
            jnp.logical_and, (server.is_valid, measured.update_non_finite == 0)
        )
        return {"optimizer": fc.federated_map(optax.tree.where, (is_usable, new, old))}, update

    work = local_training(
        model,
        base_optimizer,
        batch_size=batch_size,
        epochs=epochs,
        local_steps=local_steps,
        shuffle=shuffle,
        client_weighting=client_weighting,
        aggregator=aggregator,
        local=local,
        client_step=client_step,
        server_step=server_step,
        initialize=lambda weights, population: {
            "optimizer": base.initialize(without(weights, local))
        },
        shared=lambda state: state["optimizer"],
        upload_like=(lambda trainable: (trainable, trainable)) if together else None,
    )
    return compose(broadcaster, work, aggregator, server_optimizer, settings=settings)


def _beside(
    base: optax.GradientTransformation, shared: Callable[[Any], Any]
) -> optax.GradientTransformation:
    """`base` with a pair of states: one for the shared weights, and one for the rest."""

    def update(gradient: Any, states: Any, params: Any = None) -> tuple[Any, Any]:
        changes, first = base.update(shared(gradient), states[0], shared(params))
        rest, second = base.update(gradient, states[1], params)
        both = jax.tree.map(lambda own, x: own if x is None else x, rest, changes)
        return both, (first, second)

    return optax.GradientTransformation(lambda w: (base.init(shared(w)), base.init(w)), update)
