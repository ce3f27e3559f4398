"""FedBuff."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.privacy import DPSGD

from .._round import (
    Broadcaster,
    Client,
    LearningProcess,
    Trained,
    asynchronous_broadcaster,
    compose,
    local_training,
)
from ..models._model import Model

_TABULATED_AGES = 2**16


def fed_buff(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    *,
    buffer_size: int = 10,
    staleness: Callable[[Any], Any] | None = None,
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
    """FedBuff (Nguyen et al., 2022): the server steps whenever `buffer_size` updates have arrived.

    Under `simulate`, `clients_per_round` clients are at work at any time, for as long as `system`
    says, and a round is one step of the server. Each update is multiplied by `staleness(age)`,
    where `age` counts the server's steps since the client started.

    `staleness` is `(1 + age) ** -0.5` by default. One that JAX cannot trace is tabulated for ages
    below 65,536, and any older update is rejected. Other arguments are `fed_avg`'s, except that
    `client_weighting` is `"uniform"` by default, and `sparse` is refused. A client with `local`
    weights stays idle until the server has used its update.

    All arrivals of one instant are handled in the order of the clients, before idle clients are
    drawn. A fast client may be twice in one buffer. A client that misses the deadline frees its
    place then, and one that drops out holds it for its whole duration. Running statistics have no
    versions: a client starts from the newest, and `staleness` does not apply to them.

    The history has `clock/mean_age`, `clock/max_age` and `clock/versions`, the number of models in
    use. Without a `system` every client takes one second. If `buffer_size` then equals
    `clients_per_round`, the run equals FedAvg with uniform weights.
    """
    settings = {"algorithm": "fed_buff", **locals()}
    if sparse:
        raise ValueError(
            "fed_buff cannot take `sparse`: clients would get the newest rows of a table, and not "
            "those of the model that they started from. Leave it out, or use fed_avg."
        )
    discount = _traceable(staleness)
    settings["staleness"] = jax.tree_util.Partial(discount, np.int32(0))

    def client_step(client: Client) -> Trained:
        trained, factor = client.train(client_optimizer), discount(client.age)
        return trained.send(jax.tree.map(lambda x: (factor * x).astype(x.dtype), trained.update))

    work = local_training(
        model,
        client_optimizer,
        batch_size=batch_size,
        epochs=epochs,
        local_steps=local_steps,
        shuffle=shuffle,
        client_weighting=client_weighting or "uniform",
        aggregator=aggregator,
        local=local,
        example_privacy=example_privacy,
        client_step=client_step,
    )
    sending = asynchronous_broadcaster(buffer_size, broadcaster)
    return compose(sending, work, aggregator, server_optimizer, settings=settings)


def _traceable(staleness: Callable[[Any], Any] | None) -> Callable[[Any], Array]:
    function = (lambda age: (1 + age) ** -0.5) if staleness is None else staleness
    if not callable(function):
        raise TypeError(f"`staleness` must be a function of the age, but got {staleness!r}.")

    def discount(age: Any) -> Array:
        # As an integer, `2 ** -age` would be 0.
        return jnp.asarray(function(jnp.float32(age)), jnp.float32)

    try:
        shape = jax.eval_shape(discount, 0).shape
    except (TypeError, IndexError):  # It is plain Python, with an `if` or `math`.
        values = [function(0)]
        with contextlib.suppress(LookupError, OverflowError):  # It may know only small ages.
            values.extend(map(function, range(1, _TABULATED_AGES)))
        table = np.array(values, np.float32)
        shape = table.shape[1:]

        def discount(age: Any) -> Array:
            return jnp.asarray(table).at[age].get(mode="fill", fill_value=np.nan)

    if shape:
        raise TypeError(f"`staleness` must give one number for an age, but gave the shape {shape}.")
    return discount
