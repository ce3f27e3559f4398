"""FedDyn."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_core as fc
from fedjax_core.aggregators import AggregationFactory, private_mechanisms
from fedjax_core.aggregators.privacy import DPSGD

from .._round import (
    Broadcaster,
    Client,
    LearningProcess,
    Server,
    Trained,
    compose,
    local_training,
    proximal,
)
from ..models._model import Model, ModelWeights
from ..models._paths import without


def fed_dyn(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    strength: Any,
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
    """FedDyn (Acar et al., 2021): a regulariser moves each client's optimum to the common one.

    A client's drift is the sum of its updates so far. It is pulled towards the server's model plus
    that drift, by `strength`, the paper's alpha. The server adds the population's mean drift to the
    aggregate, and takes that mean from the aggregates alone, so nothing goes around the aggregator.

    Clients count alike, as in the paper. The drifts are a table by client, so a private run gets
    no epsilon. Other arguments are `fed_avg`'s.
    """
    settings = {"algorithm": "fed_dyn", **locals()}
    if isinstance(strength, int | float | np.number) and not 0 < strength < np.inf:
        raise ValueError(f"`strength` must be above 0 and finite, but got {strength}.")
    if client_weighting == "examples":
        raise ValueError(
            "FedDyn's server tracks the plain mean of the clients' drifts, which a weighted "
            "aggregate does not give. Leave `client_weighting` out."
        )
    towards = proximal(client_optimizer, strength)

    def no_drift(weights: ModelWeights) -> Any:
        shared = without(weights.trainable, local)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.result_type(x, "float32")), shared)

    def client_step(client: Client) -> Trained:
        received = without(client.weights.trainable, local)
        trained = client.train(towards(optax.tree.add(received, client.state)))
        return trained.send(state=optax.tree.add(client.state, trained.update))

    def server_step(server: Server) -> tuple[Any, Any]:
        inputs = server.state, server.aggregate, _divisor(aggregator, server), server.is_valid
        state, update = fc.federated_map(_corrected, inputs)
        return state, update

    work = local_training(
        model,
        client_optimizer,
        batch_size=batch_size,
        epochs=epochs,
        local_steps=local_steps,
        shuffle=shuffle,
        client_weighting=client_weighting or "uniform",
        aggregator=aggregator,
        example_privacy=example_privacy,
        local=local,
        client_step=client_step,
        server_step=server_step,
        initialize=lambda weights, size: {"drift": no_drift(weights), "population": size},
        initialize_client=no_drift,
    )
    return compose(broadcaster, work, aggregator, server_optimizer, settings=settings)


def _divisor(aggregator: AggregationFactory | None, server: Server) -> fc.Value:
    """How many clients the aggregate is a mean of. A private round must not count them."""
    if aggregator is None or aggregator.uses_weights:
        return fc.federated_sum(server.client_weight)
    sizes = (
        [getattr(x, "clients_per_round", None) for x in private_mechanisms(aggregator)]
        if server.is_private
        else []
    )
    if len(sizes) == 1 and sizes[0] is not None:
        return fc.federated_value(jnp.float32(sizes[0]), fc.SERVER)
    return fc.federated_sum(fc.federated_value(1.0, fc.CLIENTS))


def _corrected(state: Any, mean: Any, count: jax.Array, is_valid: jax.Array) -> tuple[Any, Any]:
    drift = optax.tree.add_scale(state["drift"], count / state["population"], mean)
    drift = optax.tree.where(is_valid, drift, state["drift"])
    return dict(state, drift=drift), jax.tree.map(lambda x, d: (x + d).astype(x.dtype), mean, drift)
