"""optax optimizers for rounds: rates by round, penalties, and the server optimizers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_core._util._checks import (
    check_above_zero,
    check_at_least_zero,
    check_between,
    check_optimizer,
)
from fedjax_core._util._trees import cast_like, is_key, wide_zeros, widen

from ._steps import Optimizer, may_be_key_data


class ByRoundState(NamedTuple):
    """`at_round` sets `round`, wherever this lies in an optimizer's state."""

    round: Array
    inner_state: Any


def by_round(
    make_optimizer: Callable[..., Optimizer], schedule: Callable[[Array], Any], **settings: Any
) -> Optimizer:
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

    def optimizer(round: Array) -> Any:
        made = make_optimizer(schedule(round), **settings)
        check_optimizer("make_optimizer(rate)", made)
        return optax.with_extra_args_support(made)

    def init(params: Any) -> ByRoundState:
        return ByRoundState(jnp.int32(0), optimizer(jnp.int32(0)).init(params))

    def update(gradient: Any, state: Any, params: Any = None, **loss: Any) -> tuple[Any, Any]:
        current = optimizer(state.round)
        inner_state = _with_settings_of(current.init(gradient), state.inner_state)
        changes, inner_state = current.update(gradient, inner_state, params, **loss)
        return changes, ByRoundState(state.round, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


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
        if not is_injected(old):
            return old
        # Keys have been reseeded, and must stay so.
        keys = {k: x for k, x in old.hyperparams.items() if is_key(x) or may_be_key_data(x)}
        return old._replace(hyperparams=new.hyperparams | keys)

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


def with_penalty(optimizer: Optimizer, penalty: Callable[[Any], Array]) -> Optimizer:
    """The optimizer that minimises the loss plus `penalty(trainable)`, a scalar.

    The penalty's gradient is added to each gradient before `optimizer` sees it. An optimizer that
    reads the loss, such as a line search, gets the loss with the penalty. The reported loss leaves
    it out. `penalty` gets the weights in at least float32.

    >>> ridge = with_penalty(optax.sgd(0.1), lambda w: 0.01 * optax.tree.norm(w, squared=True))
    """
    check_optimizer("optimizer", optimizer)
    inner = optax.with_extra_args_support(optimizer)

    def penalize(gradient: Any, params: Any) -> Any:
        added = jax.tree.map(jnp.add, gradient, jax.grad(penalty)(widen(params)))
        return cast_like(added, gradient)

    def update(gradient: Any, state: Any, params: Any = None, **loss: Any) -> tuple[Any, Any]:
        penalized = dict(loss)
        if "value" in loss:
            penalized["value"] = loss["value"] + penalty(widen(params))
        if "grad" in loss:
            penalized["grad"] = penalize(loss["grad"], params)
        if "grad_fn" in loss:
            penalized["grad_fn"] = lambda w, step: penalize(loss["grad_fn"](w, step), w)
        for name in loss.keys() & {"value_fn", "obj_fn"}:
            penalized[name] = lambda w, function=loss[name]: function(w) + penalty(widen(w))
        return inner.update(penalize(gradient, params), state, params, **penalized)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def proximal(optimizer: Optimizer, proximal_strength: Any) -> Callable[[Any], Optimizer]:
    """A function from an anchor to the optimizer that also pulls the weights towards it.

    The penalty is `proximal_strength / 2` times the squared distance, as for `with_penalty`. An
    anchor is like the trainable weights, with `None` for any that are not pulled.
    """
    check_at_least_zero(proximal_strength=proximal_strength)

    def pull(anchor: Array | None, w: Array) -> Array | None:
        if anchor is None:
            return None
        drift = w.astype(anchor.dtype) - anchor  # The weights may be complex.
        return jnp.sum(proximal_strength * (drift.real**2 + drift.imag**2)) / 2

    def towards(anchor: Any) -> Optimizer:
        def penalty(trainable: Any) -> Array:
            terms = jax.tree.map(pull, anchor, trainable, is_leaf=lambda x: x is None)
            return sum(jax.tree.leaves(terms), jnp.float32(0))

        return with_penalty(optimizer, penalty)

    return towards


def server_momentum(learning_rate: Any, momentum: Any = 0.9) -> Optimizer:
    """FedAvgM: `m = momentum * m + update`, and a step of `learning_rate * m`.

    As for all the server optimizers, `learning_rate` is a number, or a function of the round.
    """
    check_between(0, 1, "[)", momentum=momentum)
    return _at_rate(lambda rate: optax.sgd(rate, momentum), learning_rate)


def server_adam(
    learning_rate: Any, b1: Any = 0.9, b2: Any = 0.99, tau: Any = 1e-3, initial_accumulator: Any = 0
) -> Optimizer:
    """FedAdam: a step of `learning_rate * m / (sqrt(v) + tau)`, as in Reddi et al. (2021).

    Unlike optax's Adam, it corrects no bias.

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
) -> Optimizer:
    """FedYogi: as `server_adam`, with `v -= (1 - b2) * update**2 * sign(v - update**2)`."""
    check_between(0, 1, "[)", b2=b2)

    def accumulate(v: Array, square: Array) -> Array:
        return v - (1 - b2) * square * jnp.sign(v - square)

    return _adaptive(accumulate, learning_rate, b1, tau, initial_accumulator)


def server_adagrad(
    learning_rate: Any, b1: Any = 0, tau: Any = 1e-3, initial_accumulator: Any = 0
) -> Optimizer:
    """FedAdagrad: as `server_adam`, with `v += update**2`, and by default without momentum."""
    return _adaptive(jnp.add, learning_rate, b1, tau, initial_accumulator)


class Moments(NamedTuple):
    m: Any
    v: Any


def _adaptive(
    accumulate: Callable[[Array, Array], Array], learning_rate: Any, b1: Any, tau: Any, first_v: Any
) -> Optimizer:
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


def _at_rate(make: Callable[[Any], Any], learning_rate: Any) -> Optimizer:
    if callable(learning_rate):
        return by_round(make, learning_rate)
    check_at_least_zero(learning_rate=learning_rate)
    return make(learning_rate)
