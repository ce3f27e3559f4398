"""SCAFFOLD."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_optimizer
from fedjax_core._util._trees import cast_like, select, wide_zeros
from fedjax_core.aggregators import AggregationFactory

from .._round._client_rounds import new_clock, on_clients
from .._round._compose import LearningProcess
from .._round._local_training import Trainer, Weighting, check_weighting
from .._round._metrics import pooled
from .._round._parts import Broadcaster, ClientResult, Output
from ..models._model import Model, ModelWeights
from ._client_state import stateful_client_work
from ._fed_avg import weighting_for, with_server


def scaffold(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    variate_weighting: Weighting = "uniform",
    batch_size: int = 20,
    epochs: int = 1,
    local_steps: int | None = None,
    shuffle: bool = True,
    aggregator: AggregationFactory | None = None,
    client_weighting: Weighting | None = None,
    broadcaster: Broadcaster | None = None,
) -> LearningProcess:
    """SCAFFOLD (Karimireddy et al., 2020): control variates cancel the clients' drift.

    `server's variate - client's variate` is added to each gradient. A client's next variate is the
    mean of its uncorrected gradients, which under SGD is the paper's option II. The server's is the
    mean over the whole population, in which clients that have not yet trained count as zero.

    `variate_weighting` weighs that mean, and so decides the optimum: `"uniform"`, as in the paper,
    minimises the mean of the clients' losses, and `"examples"` the mean loss of all examples.
    Other arguments are `fed_avg`'s. Variates go around the aggregator, so a private one is refused.

    The variates are a table by client. To run rounds by hand, first size it:
    `process = scaffold(...).for_population(train.num_clients)`.
    """
    check_optimizer("client_optimizer", client_optimizer)
    check_weighting("variate_weighting", variate_weighting)
    weighting = weighting_for(aggregator, client_weighting)
    trainer = Trainer(model, batch_size, epochs, local_steps, shuffle, weighting)
    if aggregator is not None and aggregator.is_private:
        raise ValueError(
            "SCAFFOLD's control variates would go around the private aggregator and reach the "
            "model without noise, and they carry a client's data into later rounds. With a private "
            "aggregator, use mime_lite or fed_prox against drift."
        )

    def train_client(
        start: ModelWeights, data: fc.Sequence, old: Any, shared: Any, key: Array, round: Array
    ) -> Any:
        correction = jax.tree.map(jnp.subtract, shared, old["variate"])
        optimizer = optax.chain(_correct_and_sum(correction), client_optimizer)
        trained = trainer.train(optimizer, start, data, key, round)
        steps = trained.sums["num_batches"]
        new = OrderedDict(
            variate=jax.tree.map(lambda x: x / jnp.maximum(steps, 1), trained.optimizer_state[0]),
            weight=jnp.float32(data.length if variate_weighting == "examples" else steps > 0),
        )
        change = jax.tree.map(jnp.subtract, _share(new), _share(old))
        result, sums = trainer.report(trained, start, data, (trained.update(start), change))
        (update, change), weight, extras = result
        kept = select(sums["rejected_clients"] == 0, new, old)
        return ClientResult(update, weight, extras), kept, change, sums

    def next_fn(state: fc.Value, own: fc.Value, weights: fc.Value, data: fc.Value) -> Output:
        inputs = weights, data, own, fc.federated_broadcast(state.variates.mean)
        clock, (result, own, change, sums) = on_clients(train_client, state, *inputs)
        variates = fc.federated_map(_with_change, (state.variates, fc.federated_sum(change)))
        return Output(OrderedDict(clock, variates=variates), (result, own), pooled(sums))

    client_work = stateful_client_work(model, next_fn, _first_client_state, _first_server_state)
    return with_server(client_work, server_optimizer, aggregator, broadcaster)


def _correct_and_sum(correction: Any) -> optax.GradientTransformation:
    """Adds `correction` to each gradient. Its state is the sum of the uncorrected ones."""

    def update(gradient: Any, total: Any, params: Any = None) -> tuple[Any, Any]:
        corrected = cast_like(jax.tree.map(jnp.add, gradient, correction), gradient)
        return corrected, jax.tree.map(jnp.add, total, gradient)

    return optax.GradientTransformation(wide_zeros, update)


def _first_client_state(weights: ModelWeights) -> Any:
    return OrderedDict(variate=wide_zeros(weights.trainable), weight=jnp.float32(0))


def _first_server_state(weights: ModelWeights, population: int) -> Any:
    mean, seen = wide_zeros(weights.trainable), jnp.int32(0)
    return new_clock(
        variates=OrderedDict(mean=mean, weight=jnp.float32(0), seen=seen, population=population)
    )


def _share(client: Any) -> tuple[Any, Array, Array]:
    """What a client adds to the population's weighted sum, total weight and count of the seen."""
    weight = client["weight"]
    return jax.tree.map(lambda x: weight * x, client["variate"]), weight, jnp.int32(weight > 0)


def _with_change(old: Any, change: tuple[Any, Array, Array]) -> Any:
    def total_weight(server: Any) -> Array:
        """Clients not yet seen are taken to weigh as much as the others."""
        typical = jnp.maximum(server["weight"], 1) / jnp.maximum(server["seen"], 1)
        return server["population"] * typical

    new = OrderedDict(old, weight=old["weight"] + change[1], seen=old["seen"] + change[2])
    before, after = total_weight(old), total_weight(new)
    mean = jax.tree.map(lambda c, d: c * (before / after) + d / after, old["mean"], change[0])
    return OrderedDict(new, mean=mean)
