"""Intrinsics that bring the clients' values to the server.

The secure sums simulate the arithmetic of secure aggregation, and are not cryptography.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback

from .._types._analysis import (
    generalize,
    has_dtype,
    known_shape,
    layout_of,
    leaves_of,
    map_tensors,
    may_fit,
    member_of,
    mismatch,
    named_leaves,
    pack,
    placed_like,
    placement_of,
    tensors_of,
)
from .._types._struct import open_container
from .._types._types import (
    CLIENTS,
    SERVER,
    FederatedType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    at_server,
    contains,
)
from .._values._conversion import split_leaves, to_leaves
from .._values._sequence import Sequence
from .._xla._jaxprs import trace
from ._folds import Extremum, Mean, SecureModularSum, SecureSum, Sum, UserFold
from ._graph import ancestors
from ._intrinsics import (
    declared_types,
    federated_check,
    federated_eval,
    federated_split_key,
    federated_value,
    fit_arguments,
    placed_at,
    to_local,
    unpack,
)
from ._local import LocalFunction, wide_enough_for
from ._nodes import Collect, Constant, Local, Move, Ref, Var, evaluate
from ._tracing import coerce
from ._value import Value, add_node, apply_local, holds_values, map_refs, to_ref, zipped


def client_tensors(value: Any, call: str, kinds: tuple[Any, ...], need: str, fix: str = "") -> Ref:
    """A value at the clients whose leaves are tensors of known shape and of these kinds."""
    ref = placed_at(value, CLIENTS, call)
    for path, leaf in named_leaves(member_of(ref.type), "value"):
        if isinstance(leaf, SequenceType):
            fix = "Reduce each client's sequence first, with sequence_sum or federated_map."
        elif known_shape(leaf) is None:
            need, fix = "tensors of known shape", "Declare the size in place of `?`."
        elif has_dtype(leaf, *kinds):
            continue
        raise mismatch(f"{call} needs {need}, but `{path}` is {leaf}.", need, ref.type, fix)
    return ref


def to_server(op: Any, ref: Ref, *settings: Ref, result: Type | None = None) -> Value:
    member = member_of(ref.type) if result is None else result
    return Value(add_node(op, [ref, *settings], at_server(member)))


def federated_sum(value: Any) -> Value:
    """The sum over the clients. Integers wrap around; with no clients it is zero.

    Half precision is added in float32. A long floating sum carries its rounding error along, so it
    stays accurate over a million clients.
    """
    fix = "To count booleans, convert them first, as in federated_map(jnp.int32, value)."
    ref = client_tensors(value, "federated_sum", (jnp.number,), "numbers", fix)
    return to_server(Sum("federated_sum"), ref)


def federated_mean(value: Any, weight: Any = None) -> Value:
    """The mean over the clients, weighted by an integer or floating scalar if one is given.

    A client of weight 0 has no effect, whatever it sends. A total weight of 0 gives NaN.
    """
    call = "federated_mean"
    fix = "Convert integers first, as in federated_map(lambda x: x.astype(jnp.float32), value)."
    ref = client_tensors(value, call, (jnp.inexact,), "floating or complex values", fix)
    if weight is None:
        return to_server(Mean(call, weighted=False), ref)
    weights = placed_at(weight, CLIENTS, call, "weight")
    is_real = has_dtype(weights.type, jnp.integer, jnp.floating)
    if not is_real or known_shape(member_of(weights.type)) != ():
        problem = f"{call} needs `weight` to be an integer or floating scalar."
        raise mismatch(problem, "{float32}@CLIENTS", weights.type, "Give each client one number.")
    both = zipped(to_ref((Value(ref), Value(weights))), call)
    return to_server(Mean(call, weighted=True), both, result=member_of(ref.type))


def federated_min(value: Any) -> Value:
    """The elementwise minimum. NaN passes on; with no clients it is the largest finite value."""
    return _extremum("federated_min", value)


def federated_max(value: Any) -> Value:
    """The elementwise maximum. NaN passes on; with no clients it is the lowest finite value."""
    return _extremum("federated_max", value)


def _extremum(call: str, value: Any) -> Value:
    ref = client_tensors(value, call, (jnp.integer, jnp.floating), "real numbers")
    return to_server(Extremum(call), ref)


def federated_collect(value: Any) -> Value:
    """The clients' values as a sequence at the server, in input order. It holds them all."""
    call = "federated_collect"
    ref = placed_at(value, CLIENTS, call)
    if contains(member_of(ref.type), SequenceType) or not ref.vars:
        problem = f"{call} needs at least one tensor, and no sequence, from each client."
        raise mismatch(problem, "tensors", ref.type, "A sequence's `padded()` gives tensors.")
    return to_server(Collect(call), ref, result=SequenceType(member_of(ref.type)))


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

    An accumulator that changes shape runs only under `EagerExecutor`.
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
        traced = trace(compute)
        if any(isinstance(x, jax.core.Tracer) for x in traced.captured):
            return False
        with jax.core.eval_context():
            return bool(jax.jit(traced.flat)(traced.captured)[0])


def federated_sample(value: Any, n: int, *, key: Any = None) -> Value:
    """A uniform sample of at most `n` clients' values, as a sequence at the server.

    It streams. With a `key` at the server the sample follows from that key and the clients' ids;
    without one, every call draws fresh entropy.
    """
    call = "federated_sample"
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"{call} needs `n` to be a positive integer, but got {n!r}.")
    ref = client_tensors(value, call, (np.generic,), "tensors")
    member = member_of(ref.type)
    keys = federated_split_key(federated_eval(_fresh_key, SERVER) if key is None else key)
    vacant = np.uint32(2**32 - 1)

    def draw(key: Array) -> Array:
        return jnp.minimum(jax.random.bits(key, (), jnp.uint32), vacant - 1)

    def empty() -> Any:
        rows = (jnp.zeros((n, *(t.shape or ())), t.dtype) for t in tensors_of(member))
        return jnp.full(n, vacant), pack(member, rows)

    def admit(reservoir: Any, client: Any) -> Any:
        """The `n` lowest of independent draws are a uniform sample."""
        worst = jnp.argmax(reservoir[0])
        slot = jnp.where(client[0] < reservoir[0][worst], worst, n)
        return jax.tree.map(lambda rows, x: rows.at[slot].set(x, mode="drop"), reservoir, client)

    def merge(first: Any, second: Any) -> Any:
        both = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), first, second)
        lowest = jnp.argsort(both[0])[:n]
        return jax.tree.map(lambda rows: rows[lowest], both)

    def report(reservoir: Any) -> Sequence:
        order = jnp.argsort(reservoir[0])
        rows = jax.tree.map(lambda rows: rows[order], reservoir[1])
        return Sequence.from_arrays(rows, jnp.sum(reservoir[0] != vacant))

    draws = Value(map_refs("federated_map", draw, [keys._ref]))
    with wide_enough_for(member):
        zero = Value(apply_local(Local("call", LocalFunction(empty, StructType([]))), [], None))
    return federated_aggregate((draws, Value(ref)), zero, admit, merge, report)


def _fresh_key() -> Array:
    def entropy() -> np.ndarray:
        return np.random.SeedSequence().generate_state(2)

    words = io_callback(entropy, jax.ShapeDtypeStruct((2,), jnp.uint32))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def federated_secure_sum(value: Any, max_input: Any) -> Value:
    """The exact sum of integers from 0 to `max_input`: one scalar, or one a leaf.

    An input outside that range, or a total that its dtype cannot hold, raises.
    """
    return _bounded_sum("federated_secure_sum", value, "max_input", max_input, "max_input")


def federated_secure_sum_bitwidth(value: Any, bitwidth: Any) -> Value:
    """Like `federated_secure_sum`, for inputs from 0 to `2**bitwidth - 1`."""
    call = "federated_secure_sum_bitwidth"
    return _bounded_sum(call, value, "bitwidth", bitwidth, "2**bitwidth - 1")


def federated_secure_modular_sum(value: Any, modulus: Any) -> Value:
    """The sum of integers modulo `modulus`: one scalar, or one a leaf."""
    call = "federated_secure_modular_sum"
    ref = _integers(value, call)
    op = SecureModularSum(call, checks=(f"{call} needs `modulus` to be at least 1.",))
    return to_server(op, ref, _setting(modulus, "modulus", member_of(ref.type), call))


def _integers(value: Any, call: str) -> Ref:
    return client_tensors(value, call, (jnp.integer,), "integers", "Quantize floats first.")


def _bounded_sum(call: str, value: Any, name: str, bound: Any, limit: str) -> Value:
    ref = _integers(value, call)
    given = f" ({name}={bound})" if isinstance(bound, int) else ""
    checks = (
        f"{call} got an input outside its range, 0 to {limit}{given}. Clip the inputs first.",
        f"The total of {call} overflows {member_of(ref.type)}. Sum a wider integer type.",
    )
    return to_server(
        SecureSum(call, checks=checks), ref, _setting(bound, name, member_of(ref.type), call)
    )


def _setting(setting: Any, name: str, member: Type, call: str) -> Ref:
    """One scalar for each leaf of `member`, in that leaf's dtype."""
    if holds_values(setting) and contains(to_ref(setting).type, FederatedType):
        problem = f"{call} needs `{name}` to be a constant or unplaced."
        raise mismatch(problem, "an integer", to_ref(setting).type)
    scalars = map_tensors(lambda tensor: TensorType(tensor.dtype), member)
    is_one_for_all = open_container(setting) is None and not (
        isinstance(setting, Value) and isinstance(setting.type_signature, StructType)
    )
    if is_one_for_all:
        setting = pack(scalars, iter([setting] * len(leaves_of(scalars))))
    if isinstance(setting, Value):
        return coerce(setting, scalars, name, call)
    parts = split_leaves(scalars, setting, name)
    for i, ((path, _), tensor) in enumerate(
        zip(named_leaves(scalars, name), tensors_of(scalars), strict=True)
    ):
        if isinstance(parts[i], Value | jax.core.Tracer):
            continue
        if np.ndim(parts[i]) != 0 or not isinstance(np.asarray(parts[i]).item(), int):
            raise TypeError(f"{call} needs `{path}` to be an integer, but got {parts[i]!r}.")
        if parts[i] < 1:
            raise ValueError(f"{call} needs `{path}` to be at least 1, but got {parts[i]}.")
        # A bound beyond the dtype admits every value; a modulus beyond it is an error.
        limit = jnp.iinfo(tensor.dtype).max
        parts[i] = int(parts[i]) if name == "modulus" else min(int(parts[i]), limit)
    return coerce(pack(scalars, iter(parts)), scalars, name, call)
