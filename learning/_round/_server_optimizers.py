"""The server optimizers of Reddi et al. (2021), "Adaptive Federated Optimization".

Unlike optax's, they correct no bias, and `tau` is added outside the square root. Each
`learning_rate` is a number, or a function of the round as `by_round` takes it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_core._util._checks import check_above_zero, check_at_least_zero, check_between
from fedjax_core._util._trees import cast_like, wide_zeros

from ._optimizers import by_round


def server_momentum(learning_rate: Any, momentum: Any = 0.9) -> optax.GradientTransformation:
    """FedAvgM: `m = momentum * m + update`, and a step of `learning_rate * m`."""
    check_between(0, 1, "[)", momentum=momentum)
    return _at_rate(lambda rate: optax.sgd(rate, momentum), learning_rate)


def server_adam(
    learning_rate: Any, b1: Any = 0.9, b2: Any = 0.99, tau: Any = 1e-3, initial_accumulator: Any = 0
) -> optax.GradientTransformation:
    """FedAdam: a step of `learning_rate * m / (sqrt(v) + tau)`, with no bias correction.

    Args:
      learning_rate: A number, or a function of the round.
      b1: `m = b1 * m + (1 - b1) * update`, from zero.
      b2: `v = b2 * v + (1 - b2) * update**2`.
      tau: Limits the step where `v` is small.
      initial_accumulator: The first `v`.
    """
    check_between(0, 1, "[)", b2=b2)

    def accumulate(v: Array, square: Array) -> Array:
        return b2 * v + (1 - b2) * square

    return _adaptive(accumulate, learning_rate, b1, tau, initial_accumulator)


def server_yogi(
    learning_rate: Any, b1: Any = 0.9, b2: Any = 0.99, tau: Any = 1e-3, initial_accumulator: Any = 0
) -> optax.GradientTransformation:
    """FedYogi: as `server_adam`, with `v -= (1 - b2) * update**2 * sign(v - update**2)`."""
    check_between(0, 1, "[)", b2=b2)

    def accumulate(v: Array, square: Array) -> Array:
        return v - (1 - b2) * square * jnp.sign(v - square)

    return _adaptive(accumulate, learning_rate, b1, tau, initial_accumulator)


def server_adagrad(
    learning_rate: Any, b1: Any = 0, tau: Any = 1e-3, initial_accumulator: Any = 0
) -> optax.GradientTransformation:
    """FedAdagrad: as `server_adam`, with `v += update**2`, and by default without momentum."""
    return _adaptive(jnp.add, learning_rate, b1, tau, initial_accumulator)


class Moments(NamedTuple):
    m: Any
    v: Any


def _adaptive(
    accumulate: Callable[[Array, Array], Array], learning_rate: Any, b1: Any, tau: Any, first_v: Any
) -> optax.GradientTransformation:
    check_between(0, 1, "[)", b1=b1)
    check_above_zero(tau=tau)
    check_at_least_zero(initial_accumulator=first_v)

    def init(params: Any) -> Moments:
        zeros = wide_zeros(params)
        return Moments(zeros, jax.tree.map(lambda v: v + jnp.asarray(first_v, v.dtype), zeros))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Moments]:
        updates = cast_like(updates, state.m)
        m = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state.m, updates)
        v = jax.tree.map(lambda v, g: accumulate(v, g * jnp.conj(g)), state.v, updates)
        state = cast_like(Moments(m, v), state)
        return jax.tree.map(lambda m, v: m / (_root(v) + tau), *state), state

    scaling = optax.GradientTransformation(init, update)
    return _at_rate(lambda rate: optax.chain(scaling, optax.scale(-rate)), learning_rate)


def _root(v: Array) -> Array:
    """A square root whose derivative at 0 is finite, so that a run can be differentiated."""
    return jnp.where(v == 0, 0, jnp.sqrt(jnp.where(v == 0, 1, v)))


def _at_rate(make: Callable[[Any], Any], learning_rate: Any) -> optax.GradientTransformation:
    if callable(learning_rate):
        return by_round(make, learning_rate)
    check_at_least_zero(learning_rate=learning_rate)
    return make(learning_rate)
