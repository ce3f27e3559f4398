"""Intrinsics that aggregate with the user's own functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._types._analysis import (
    generalize,
    layout_of,
    leaves_of,
    may_fit,
    member_of,
    mismatch,
    pack,
    placed_like,
    placement_of,
    tensors_of,
)
from .._types._types import (
    CLIENTS,
    SERVER,
    FederatedType,
    SequenceType,
    StructType,
    Type,
    contains,
)
from .._values._conversion import to_leaves
from ._aggregations import federated_sum, to_server
from ._coercion import coerce
from ._folds import UserFold
from ._functions import declared_types, fit_arguments, to_local, unpack
from ._graph import ancestors
from ._intrinsics import (
    federated_check,
    federated_value,
    placed_at,
)
from ._local import LocalFunction, wide_enough_for
from ._nodes import Constant, Local, Move, Ref, Var, evaluate
from ._value import Value, apply_local, holds_values, map_refs, to_ref, zipped


def federated_reduce(value: Any, zero: Any, op: Callable[[Any, Any], Any]) -> Value:
    """Folds `op(accumulator, value)` over the clients in input order, on one device."""
    call = "federated_reduce"
    ref, start, accumulate = _over_clients(value, zero, op, call)
    return to_server(UserFold(call, accumulate, None), ref, start, result=member_of(start.type))


def federated_aggregate(
    value: Any,
    zero: Any,
    accumulate: Callable[[Any, Any], Any],
    merge: Callable[[Any, Any], Any],
    report: Callable[[Any], Any],
) -> Value:
    """Accumulates groups of clients from `zero`, merges the groups, and reports the total.

    The executor chooses the groups, so `merge` must be associative and commutative, with `zero`
    as its identity.
    """
    call = "federated_aggregate"
    ref, start, accumulator = _over_clients(value, zero, accumulate, call)
    state = member_of(start.type)
    merger = _keeping_type(merge, state, state, call)
    total = to_server(UserFold(call, accumulator, merger), ref, start, result=state)._ref
    total = _checked_identity(total, start, merger)
    arguments = fit_arguments(report, unpack(report, total, False, call))
    local = to_local(report, [member_of(argument.type) for argument in arguments], call)
    return Value(apply_local(Local("federated_map", local), arguments, SERVER))


def _over_clients(
    value: Any, zero: Any, op: Callable[..., Any], call: str
) -> tuple[Ref, Ref, LocalFunction]:
    ref = placed_at(value, CLIENTS, call)
    start, local = accumulation(member_of(ref.type), zero, op, call)
    if placement_of(start.type) is not None:
        placed_at(Value(start), SERVER, call, "zero")
    if contains(member_of(start.type), SequenceType):
        problem = f"{call} cannot accumulate a sequence."
        raise mismatch(problem, "tensors", start.type, "To get one, use federated_collect.")
    return ref, start, local


def accumulation(
    member: Type, zero: Any, op: Callable[..., Any], call: str
) -> tuple[Ref, LocalFunction]:
    """`zero` as the accumulator's type, and `op` traced for that type and `member`."""
    state = next(iter(declared_types(op)), None)
    if holds_values(zero) and contains(to_ref(zero).type, FederatedType):
        zero = Value(zipped(to_ref(zero), call))
    if state is None:
        state = member_of(to_ref(zero).type)
        stepped = to_local(op, [state, member], call).result_type
        if len(leaves_of(stepped)) == len(leaves_of(state)):
            is_weak = all(type(leaf) in (int, float) for leaf in jax.tree.leaves(zero))
            # Python numbers take the dtype of what is added to them, as in JAX.
            state = stepped if is_weak else generalize(state, stepped)
    placed = placed_like(state, zero.type_signature) if isinstance(zero, Value) else state
    return coerce(zero, placed, "zero", call), _keeping_type(op, state, member, call)


def _keeping_type(op: Callable[..., Any], state: Type, other: Type, call: str) -> LocalFunction:
    """Traces `op(state, other)`, whose result must be of the type `state` again."""
    traced = to_local(op, [state, other], call)
    if not may_fit(state, traced.result_type) or any(t.shape is None for t in tensors_of(state)):
        problem = f"{call} needs `{traced.name}` to return the type of its accumulator."
        fix = "Give `zero` the shapes and dtypes of the result."
        raise mismatch(problem, state, traced.result_type, fix)
    if layout_of(state) == layout_of(traced.result_type) and state == traced.result_type:
        return traced

    def reordered(*arguments: Any) -> Any:
        return pack(state, iter(to_leaves(state, traced.on_trees(*arguments), traced.name)))

    return LocalFunction(reordered, traced.parameters, traced.name, result_type=state)


def _checked_identity(total: Ref, zero: Ref, merge: LocalFunction) -> Ref:
    """Makes the total raise if there are clients and merging `zero` with itself changes it."""

    def is_identity(zero: Any) -> Array:
        pairs = zip(jax.tree.leaves(zero), jax.tree.leaves(merge.on_trees(zero, zero)), strict=True)
        # NaN passes: lanes without clients are never merged, so a merge may divide by their count.
        same = [a.shape == b.shape and jnp.all((a == b) | (b != b)) for a, b in pairs]
        return jnp.array(same, bool).all()

    holds = map_refs("call", is_identity, [zero])
    if _is_constant_truth(holds):
        return total
    problem = (
        "federated_aggregate needs `zero` to be an identity of `merge`, but merge(zero, zero) "
        "differs from zero, so the result would depend on how the clients are grouped. "
        "Add a starting value in `report`, or use federated_reduce."
    )
    no_clients = federated_sum(federated_value(1, CLIENTS)) == 0
    return federated_check(Value(total), no_clients + Value(holds), problem)._ref


def _is_constant_truth(condition: Ref) -> bool:
    steps = ancestors(condition.vars)
    if not all(isinstance(node._op, Constant | Move | Local) for node in steps):
        return False

    def compute() -> Array:
        values: dict[Var, Any] = {}
        for node in steps:
            outputs = evaluate(node, [values[var] for var in node._inputs])
            values.update(zip(node._outputs, outputs, strict=True))
        return values[condition.vars[0]]

    with wide_enough_for(StructType(member_of(node._result.type) for node in steps)):
        closed = jax.make_jaxpr(compute)()
        if any(isinstance(x, jax.core.Tracer) for x in closed.consts):
            return False
        with jax.core.eval_context():
            return bool(
                jax.jit(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))(closed.consts)[0]
            )
