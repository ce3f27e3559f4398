"""How a round runs an optax optimizer: its rate by round, its keys, and the loss that it needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fedjax_core._util._checks import check_optimizer
from fedjax_core._util._trees import cast_like, is_key, widen
from fedjax_core._xla._jaxprs import inputs_reaching

Optimizer = optax.GradientTransformation

# optax has no way to ask what a transformation needs, and some refuse what they do not need.
# So a step offers these keywords in turn, and the optimizer gets the first set that it can use.
_OFFERS = (
    ("value",),
    ("value", "grad", "value_fn"),
    ("obj_fn",),
    ("grad_fn",),
    ("value", "grad", "value_fn", "obj_fn", "grad_fn"),
)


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
        rates = {name: x for name, x in new.hyperparams.items() if not _may_be_key(x)}
        return old._replace(hyperparams=old.hyperparams | rates)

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


class Loss(NamedTuple):
    """A batch's mean loss at the current weights, and the function that gives it at others."""

    value: Array
    function: Callable[[Any], Array]


def _any_loss() -> Loss:
    """It stands in for the loss where only shapes matter."""
    return Loss(jnp.float32(0), lambda w: jnp.float32(optax.tree.norm(w)))


class RawKey(NamedTuple):
    """A key that its optimizer keeps as uint32 data. It is held typed, so that it is reseeded."""

    key: Array


def initial_state(optimizer: Optimizer, trainable: Any) -> Any:
    """The state that `take_step` starts from. Per-example transformations are refused."""
    state = optimizer.init(trainable)
    _refuse_per_example(optimizer, state, trainable)

    def step(state: Any, trainable: Any) -> Any:
        return take_step(optimizer, trainable, state, trainable, _any_loss())

    # A float32 setting promotes the state of half-precision weights, but a state keeps one type.
    widest = jax.dtypes.canonicalize_dtype(float).itemsize
    if any(x.dtype.itemsize < widest for x in jax.tree.leaves(trainable)):
        _, stepped = jax.eval_shape(step, state, trainable)
        state = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, stepped)

    leaves, structure = jax.tree.flatten(state)
    if not any(map(_may_be_key_data, leaves)):
        return state
    are_keys = inputs_reaching(jax.make_jaxpr(step)(state, trainable), ["random_wrap"])
    return structure.unflatten(
        RawKey(jax.random.wrap_key_data(x)) if is_used and _may_be_key_data(x) else x
        for x, is_used in zip(leaves, are_keys, strict=False)
    )


def take_step(
    optimizer: Optimizer, gradient: Any, state: Any, trainable: Any, loss: Loss | None
) -> tuple[Any, Any]:
    """The new weights and the optimizer's new state. The server has no `loss` to give."""

    def is_raw(node: Any) -> bool:
        return isinstance(node, RawKey)

    def unwrap(node: Any) -> Any:
        return jax.random.key_data(node.key) if is_raw(node) else node

    def wrap(old: Any, new: Any) -> Any:
        return RawKey(jax.random.wrap_key_data(new)) if is_raw(old) else new

    own = jax.tree.map(unwrap, state, is_leaf=is_raw)
    changes, own = _update(optimizer, gradient, own, trainable, loss)
    return optax.apply_updates(trainable, changes), jax.tree.map(wrap, state, own, is_leaf=is_raw)


def _update(
    optimizer: Optimizer, gradient: Any, state: Any, trainable: Any, loss: Loss | None
) -> tuple[Any, Any]:
    """Only an optimizer that cannot step without the loss is given it."""
    try:
        return optimizer.update(gradient, state, trainable)
    except (TypeError, ValueError) as error:
        failure = error
    value, function = loss or _any_loss()
    at_hand = {
        "value": value,
        "grad": gradient,
        "value_fn": function,
        "obj_fn": function,
        "grad_fn": lambda w, step: jax.grad(function)(w),
    }
    update = optax.with_extra_args_support(optimizer).update
    for names in _OFFERS:
        try:
            result = update(gradient, state, trainable, **{name: at_hand[name] for name in names})
        except (TypeError, ValueError):
            continue
        if loss is None:
            raise TypeError(
                f"This optimizer needs the loss (optax's `{'`, `'.join(names)}`), but it steps at "
                "the server, which has only the aggregate. Use it as the client optimizer of an "
                "algorithm other than mime_lite, and choose another for the server."
            ) from None
        return result
    if missing := str(failure).partition("() missing ")[2]:
        raise TypeError(
            f"The optimizer's `update` lacks {missing}. A client offers `{'`, `'.join(at_hand)}`, "
            "and the server nothing. Bind any other argument yourself, and wrap the transformation "
            "only in ones that pass on extra arguments, as optax.chain does."
        ) from failure
    raise failure


def _refuse_per_example(optimizer: Optimizer, state: Any, trainable: Any) -> None:
    """Such a transformation would take a weight's first axis for the batch, and average over it.

    Given gradients with two more axes, it gives updates with one. Any other keeps both, ignores
    both, or fails.
    """

    def changes(gradient: Any, state: Any, trainable: Any) -> Any:
        return _update(optimizer, gradient, state, trainable, _any_loss())[0]

    def is_dp_sgd(node: Any) -> bool:
        return isinstance(node, optax.contrib.DifferentiallyPrivateAggregateState)

    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, 3, *x.shape), x.dtype), trainable)
    try:
        shapes = jax.eval_shape(changes, stacked, state, trainable)
        drops = jax.tree.leaves(jax.tree.map(lambda x, w: x.ndim == w.ndim + 1, shapes, trainable))
    except Exception:
        # The trial also fails inside a wrapper that branches, such as optax.MultiSteps.
        drops = list(map(is_dp_sgd, jax.tree.leaves(state, is_leaf=is_dp_sgd)))
    if any(drops):
        raise TypeError(
            "This optimizer needs one gradient for each example, as optax.contrib.dpsgd does, but "
            "it would get a mean gradient, and take the weights' first axis for the batch. For "
            "privacy, use aggregators.DifferentiallyPrivateFactory as the aggregator."
        )


def _may_be_key(leaf: Any) -> bool:
    return is_key(leaf) or _may_be_key_data(leaf)


def _may_be_key_data(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) == jnp.uint32 and leaf.ndim > 0
