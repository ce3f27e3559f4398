"""FedNova."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.privacy import DPSGD

from .._round import Broadcaster, Client, LearningProcess, Server, Trained, compose, local_training
from ..models._model import Model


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
    client_weighting: Literal["examples", "uniform"] | None = None,
    broadcaster: Broadcaster | None = None,
    example_privacy: DPSGD | None = None,
    local: str | Sequence[str] | Callable[[str], bool] | None = None,
    sparse: Mapping[str, int] | None = None,
) -> LearningProcess:
    """FedNova (Wang et al., 2020): a client that takes more steps gets no more say for it.

    The aggregator gets each update divided by the client's steps, and the server multiplies the
    aggregate by `effective_steps`. By default that is the weighted mean of the clients' steps,
    which a private aggregator does not protect: with one, give a number.

    Steps count by their length. Under momentum 0.9, three steps are 1 + 1.9 + 2.71: the distance
    that `client_optimizer` goes on a constant gradient, over that of its first step. The
    steps of an optimizer that is random, or reads the loss, count 1 each. The count is exact for
    SGD with momentum, weight decay or a schedule, and close to the plain count for Adam. An
    optimizer that holds arrays of the weights' shapes outside its state does not work. Other
    arguments are `fed_avg`'s.
    """
    settings = {"algorithm": "fed_nova", **locals()}
    if effective_steps is None:
        if isinstance(aggregator, AggregationFactory) and aggregator.is_private:
            raise ValueError(
                "FedNova scales the aggregate by the clients' mean number of steps, which would go "
                "around the private aggregator and reach the model without noise. Fix the scale "
                "with `effective_steps`, chosen without looking at the data."
            )
    elif not isinstance(effective_steps, jax.core.Tracer):
        if np.ndim(effective_steps) or np.asarray(effective_steps).dtype.kind not in "iuf":
            raise TypeError(f"`effective_steps` must be a number, but got {effective_steps!r}.")
        if not 0 < effective_steps < math.inf:
            raise ValueError(
                f"`effective_steps` must be above 0 and finite, but got {effective_steps}."
            )

    def client_step(client: Client) -> Trained:
        trained = client.train(_with_miniature(client_optimizer))
        steps = trained.optimizer_state[1].steps(trained.steps)
        normalized = _scaled(trained.update, 1 / jnp.where(steps == 0, 1, steps))
        return trained.send(normalized, direct=steps if effective_steps is None else None)

    def server_step(server: Server) -> tuple[Any, Any]:
        if effective_steps is not None:
            return {}, fc.federated_map(lambda x: _scaled(x, effective_steps), server.aggregate)
        # An empty client already shrinks a uniform mean of updates, and must not do it twice.
        counted = fc.federated_map(jnp.multiply, (server.client_weight, server.direct != 0))
        # With no step taken, the mean is NaN and the aggregate is zero.
        steps = fc.federated_map(jnp.nan_to_num, fc.federated_mean(server.direct, counted))
        return {}, fc.federated_map(_scaled, (server.aggregate, steps))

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
        client_step=client_step,
        server_step=server_step,
    )
    return compose(broadcaster, work, aggregator, server_optimizer, settings=settings)


def _scaled(tree: Any, factor: Any) -> Any:
    return jax.tree.map(lambda x: (x * factor).astype(x.dtype), tree)


class _Miniature(NamedTuple):
    """Weights of one entry a leaf, which the optimizer moves under a constant gradient."""

    position: Any
    optimizer_state: Any
    first_step: Array

    def distance(self) -> Array:
        """The farthest of the leaves, since the optimizer may freeze some."""
        leaves = [jnp.abs(x).reshape(()) for x in jax.tree.leaves(self.position)]
        return jnp.max(jnp.stack(leaves)).astype(jnp.float32)

    def steps(self, count: Array) -> Array:
        """The distance in units of the first step, or `count` if it never moved or is random."""
        dtypes = (jax.typeof(x).dtype for x in jax.tree.leaves(self.optimizer_state))
        if any(jnp.issubdtype(dtype, jax.dtypes.prng_key) for dtype in dtypes):
            return jnp.float32(count)
        is_still = self.first_step == 0
        return jnp.where(is_still, count, self.distance() / jnp.where(is_still, 1, self.first_step))


def _with_miniature(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """The optimizer, with the state `(its own, _Miniature)`."""
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> Any:
        origin = jax.tree.map(lambda x: jnp.zeros((1,) * x.ndim, jnp.result_type(x, "f4")), params)
        return inner.init(params), _Miniature(origin, inner.init(origin), jnp.float32(0))

    def update(gradient: Any, state: Any, params: Any = None, **loss: Any) -> tuple[Any, Any]:
        changes, own = inner.update(gradient, state[0], params, **loss)
        if loss:  # The miniature has no loss to give, so it stands still.
            return changes, (own, state[1])
        position, carried, first_step = state[1]
        moves, carried = inner.update(optax.tree.ones_like(position), carried, position)
        moved = _Miniature(optax.apply_updates(position, moves), carried, first_step)
        first_step = jnp.where(first_step == 0, moved.distance(), first_step)
        return changes, (own, moved._replace(first_step=first_step))

    return optax.GradientTransformationExtraArgs(init, update)
