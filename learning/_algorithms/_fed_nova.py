"""FedNova."""

from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_optimizer
from fedjax_core._util._trees import cast_like, wide_zeros
from fedjax_core.aggregators import AggregationFactory

from .._round._client_rounds import new_clock, on_clients
from .._round._compose import LearningProcess
from .._round._local_training import Trainer, Weighting
from .._round._metrics import pooled
from .._round._parts import Broadcaster, ClientResult, ClientWork, Output
from ..models._model import Model, ModelWeights
from ._fed_avg import weighting_for, with_server
from ._settings import check_number


def fed_nova(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    effective_steps: Any = None,
    batch_size: int = 20,
    epochs: int = 1,
    local_steps: int | None = None,
    shuffle: bool = True,
    aggregator: AggregationFactory | None = None,
    client_weighting: Weighting | None = None,
    broadcaster: Broadcaster | None = None,
) -> LearningProcess:
    """FedNova (Wang et al., 2020): a client that takes more steps gets no more say for it.

    The aggregator gets each update divided by the client's steps, and the server multiplies the
    aggregate by `effective_steps`. By default that is the weighted mean of the clients' steps,
    which a private aggregator does not protect: with one, give a number.

    Steps count by their length. Under momentum 0.9, three steps are 1 + 1.9 + 2.71: the distance
    that `client_optimizer` goes on a constant gradient, over that of its first step. Other
    arguments are `fed_avg`'s.
    """
    check_optimizer("client_optimizer", client_optimizer)
    weighting = weighting_for(aggregator, client_weighting)
    trainer = Trainer(model, batch_size, epochs, local_steps, shuffle, weighting)
    if effective_steps is not None:
        check_number("effective_steps", effective_steps, positive=True)
    elif aggregator is not None and aggregator.is_private:
        raise ValueError(
            "FedNova scales the aggregate by the clients' mean number of steps, which would go "
            "around the private aggregator and reach the model without noise. Fix the scale with "
            "`effective_steps`, chosen without looking at the data."
        )
    optimizer = _with_odometer(client_optimizer)

    def train_client(start: ModelWeights, data: fc.Sequence, key: Array, round: Array) -> Any:
        trained = trainer.train(optimizer, start, data, key, round)
        steps = trained.optimizer_state[1].steps(trained.sums["num_batches"])
        normalized = _scaled(trained.update(start), 1 / jnp.where(steps == 0, 1, steps))
        return trainer.report(trained, start, data, (normalized, steps))

    def next_fn(state: fc.Value, weights: fc.Value, data: fc.Value) -> Output:
        clock, (result, sums) = on_clients(train_client, state, weights, data)
        (update, steps), weight, extras = result
        if effective_steps is None:
            # An empty client already shrinks a uniform mean of updates, and must not do it twice.
            counted = fc.federated_map(jnp.multiply, (weight, steps != 0))
            clock["steps"] = fc.federated_mean(steps, counted)
        return Output(clock, ClientResult(update, weight, extras), pooled(sums))

    def receive(state: Any, trainable: Any, aggregate: Any, is_valid: Array) -> tuple[Any, Any]:
        # With no step taken, the mean is NaN and the aggregate is zero.
        steps = jnp.nan_to_num(state["steps"]) if effective_steps is None else effective_steps
        return OrderedDict(key=state["key"], round=state["round"]), _scaled(aggregate, steps)

    client_work = ClientWork(model, next_fn, lambda weights: new_clock(), _receive=receive)
    return with_server(client_work, server_optimizer, aggregator, broadcaster)


def _scaled(tree: Any, factor: Any) -> Any:
    return cast_like(jax.tree.map(lambda x: x * factor, tree), tree)


class _Odometer(NamedTuple):
    """A miniature of the weights, with one entry a leaf, that feels a constant gradient."""

    position: Any
    optimizer_state: Any
    first_step: Array

    def distance(self) -> Array:
        """The farthest of the leaves, since the optimizer may freeze some."""
        leaves = [jnp.abs(x).reshape(()) for x in jax.tree.leaves(self.position)]
        return jnp.max(jnp.stack(leaves)).astype(jnp.float32)

    def steps(self, count: Array) -> Array:
        """The distance in units of the first step; `count` if the miniature never moved."""
        is_still = self.first_step == 0
        return jnp.where(is_still, count, self.distance() / jnp.where(is_still, 1, self.first_step))


def _with_odometer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """The optimizer, with the state `(its own, _Odometer)`."""

    def init(params: Any) -> Any:
        origin = jax.tree.map(lambda x: jnp.zeros((1,) * x.ndim, x.dtype), wide_zeros(params))
        return optimizer.init(params), _Odometer(origin, optimizer.init(origin), jnp.float32(0))

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        changes, own = optimizer.update(gradient, state[0], params)
        position, carried, first_step = state[1]
        moves, carried = optimizer.update(jax.tree.map(jnp.ones_like, position), carried, position)
        moved = _Odometer(optax.apply_updates(position, moves), carried, first_step)
        first_step = jnp.where(first_step == 0, moved.distance(), first_step)
        return changes, (own, moved._replace(first_step=first_step))

    return optax.GradientTransformation(init, update)
