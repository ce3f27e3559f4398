"""Optimizers whose rate follows the round."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_core._util._checks import check_optimizer


class ByRoundState(NamedTuple):
    """`at_round` sets `round`, wherever this lies in an optimizer's state."""

    round: Array
    inner_state: Any


def by_round(
    make_optimizer: Callable[..., optax.GradientTransformation],
    schedule: Callable[[Array], Any],
    **settings: Any,
) -> optax.GradientTransformation:
    """The optimizer `make_optimizer(schedule(round), **settings)`, for clients or the server.

    Rounds count from 0, skipped ones included. A schedule that is given to optax itself counts
    the optimizer's own steps: on a client it restarts in each round.

    >>> optimizer = by_round(optax.sgd, optax.cosine_decay_schedule(0.1, 500), momentum=0.9)

    Args:
      make_optimizer: Takes the learning rate first, as `optax.sgd` does.
      schedule: A JAX function from the round, an int32 scalar, to the rate.
      **settings: The other arguments of `make_optimizer`.
    """
    if not callable(make_optimizer):
        raise TypeError(
            "by_round needs the function that makes an optimizer, such as optax.sgd, but got a "
            f"{type(make_optimizer).__name__}. Write by_round(optax.sgd, schedule)."
        )
    if not callable(schedule):
        raise TypeError(f"`schedule` must be a function of the round, but got {schedule!r}.")
    _check_schedule(schedule)

    def optimizer(round: Array) -> optax.GradientTransformation:
        made = make_optimizer(schedule(round), **settings)
        check_optimizer("make_optimizer(rate)", made)
        return made

    def init(params: Any) -> ByRoundState:
        return ByRoundState(jnp.int32(0), optimizer(jnp.int32(0)).init(params))

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, ByRoundState]:
        current = optimizer(state.round)
        inner_state = _with_settings_of(current.init(gradient), state.inner_state)
        changes, inner_state = current.update(gradient, inner_state, params)
        return changes, ByRoundState(state.round, inner_state)

    return optax.GradientTransformation(init, update)


def _check_schedule(schedule: Callable[[Array], Any]) -> None:
    try:
        jax.eval_shape(lambda round: schedule(round), jax.ShapeDtypeStruct((), jnp.int32))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            "A schedule gets the round as a traced JAX integer, so it cannot use `if`, `min`, "
            "`math` or a list's index. Write it with jax.numpy, as in "
            "lambda round: jnp.where(round < 100, 0.1, 0.01), or use one of optax's schedules."
        ) from error


def _with_settings_of(fresh: Any, state: Any) -> Any:
    """`optax.inject_hyperparams` reads its rate from its state, where round 0's would stay."""

    def is_injected(node: Any) -> bool:
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    def refresh(new: Any, old: Any) -> Any:
        return old._replace(hyperparams=new.hyperparams) if is_injected(old) else old

    return jax.tree.map(refresh, fresh, state, is_leaf=is_injected)


def at_round(state: Any, round: Array | int) -> Any:
    """`state`, with every `by_round` optimizer in it set to this round."""

    def is_scheduled(node: Any) -> bool:
        return isinstance(node, ByRoundState)

    def set_round(node: Any) -> Any:
        if not is_scheduled(node):
            return node
        return ByRoundState(jnp.asarray(round, jnp.int32), at_round(node.inner_state, round))

    return jax.tree.map(set_round, state, is_leaf=is_scheduled)
