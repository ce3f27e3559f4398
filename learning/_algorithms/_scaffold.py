"""SCAFFOLD."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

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
    with_penalty,
)
from ..models._model import Model, ModelWeights
from ..models._paths import without


def scaffold(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    variate_weighting: Literal["examples", "uniform"] = "uniform",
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
    """SCAFFOLD (Karimireddy et al., 2020): control variates cancel the clients' drift.

    `server's variate - client's variate` is added to each gradient. A client's next variate is the
    mean of its uncorrected gradients, which under SGD is the paper's option II. The server's is the
    mean over the whole population, in which clients that have not yet trained count as zero.

    `variate_weighting` weighs that mean, and so decides the optimum: `"uniform"`, as in the paper,
    minimises the mean of the clients' losses, and `"examples"` the mean loss of all examples.
    Other arguments are `fed_avg`'s. Variates go around the aggregator, so a private one is refused.

    The variates are a table by client. To run rounds by hand, first size it:
    `process = scaffold(...).for_population(train)`.
    """
    settings = {"algorithm": "scaffold", **locals()}
    if variate_weighting not in ("examples", "uniform"):
        raise ValueError(
            f"`variate_weighting` must be 'examples' or 'uniform', but got {variate_weighting!r}."
        )
    if isinstance(aggregator, AggregationFactory) and aggregator.is_private:
        raise ValueError(
            "SCAFFOLD's control variates would go around the private aggregator and reach the "
            "model without noise, and they carry a client's data into later rounds. With a private "
            "aggregator, use mime_lite or fed_prox against drift."
        )

    def client_step(client: Client) -> Trained:
        correction = optax.tree.sub(client.shared, client.state["variate"])

        def tilt(trainable: Any) -> Array:
            """Its gradient is the correction."""
            drift = without(optax.tree.sub(trainable, client.weights.trainable), local)
            return optax.tree.sum(optax.tree.mul(correction, drift)).real

        trained = client.train(optax.chain(_SUM_GRADIENTS, with_penalty(client_optimizer, tilt)))
        total, steps = without(trained.optimizer_state[0], local), trained.steps
        new = OrderedDict(
            variate=jax.tree.map(lambda x: x / jnp.maximum(steps, 1), total),
            weight=jnp.float32(
                client.data.length if variate_weighting == "examples" else steps > 0
            ),
        )
        return trained.send(direct=optax.tree.sub(_share(new), _share(client.state)), state=new)

    def server_step(server: Server) -> tuple[Any, Any]:
        inputs = server.state["variates"], fc.federated_sum(server.direct)
        return {"variates": fc.federated_map(_with_change, inputs)}, server.aggregate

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
        example_privacy=example_privacy,
        client_step=client_step,
        server_step=server_step,
        initialize=lambda weights, size: _first_server_state(without(weights, local), size),
        initialize_client=lambda weights: OrderedDict(
            variate=_zeros(without(weights.trainable, local)), weight=jnp.float32(0)
        ),
        shared=lambda state: state["variates"]["mean"],
    )
    return compose(broadcaster, work, aggregator, server_optimizer, settings=settings)


def _zeros(trainable: Any) -> Any:
    """Variates are sums, so they are at least float32."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.result_type(x, jnp.float32)), trainable)


# It passes the gradients on as they are, and its state is their sum.
_SUM_GRADIENTS = optax.GradientTransformation(
    _zeros, lambda gradient, total, params=None: (gradient, optax.tree.add(total, gradient))
)


def _first_server_state(weights: ModelWeights, population: int) -> Any:
    mean, weight, seen = _zeros(weights.trainable), jnp.float32(0), jnp.int32(0)
    return {"variates": OrderedDict(mean=mean, weight=weight, seen=seen, population=population)}


def _share(client: Any) -> tuple[Any, Array, Array]:
    """What a client adds to the population's weighted sum, total weight and count of the seen."""
    weight = client["weight"]
    return optax.tree.scale(weight, client["variate"]), weight, jnp.int32(weight > 0)


def _with_change(old: Any, change: tuple[Any, Array, Array]) -> Any:
    def total_weight(server: Any) -> Array:
        """Clients not yet seen are taken to weigh as much as the others."""
        typical = jnp.maximum(server["weight"], 1) / jnp.maximum(server["seen"], 1)
        return server["population"] * typical

    new = OrderedDict(old, weight=old["weight"] + change[1], seen=old["seen"] + change[2])
    before, after = total_weight(old), total_weight(new)
    mean = jax.tree.map(lambda c, d: c * (before / after) + d / after, old["mean"], change[0])
    return OrderedDict(new, mean=mean)
