"""Intrinsics that place, regroup and transform values."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._types._analysis import (
    has_dtype,
    known_shape,
    leaves_of,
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
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    at_clients,
    at_server,
    contains,
    to_type,
)
from .._values._conversion import to_leaf
from .._values._keys import CLIENT_DOMAIN
from ._local import Identity, LocalFunction, function_name, wide_enough_for
from ._nodes import ClientIds, Local, Ref
from ._scope import check_in_body, current_scope
from ._tracing import TypedFunction, coerce
from ._value import (
    Value,
    add_node,
    apply_local,
    join,
    map_refs,
    move,
    to_ref,
    wrong_placement,
    zipped,
)


def placed_at(value: Any, placement: Placement, call: str, argument: str = "value") -> Ref:
    """The value, zipped if it is a struct, checked to be at `placement`."""
    check_in_body(call)
    ref = to_ref(value)
    if contains(ref.type, FederatedType):
        ref = zipped(ref, call)
    elif not ref.vars:  # An empty struct may be anywhere.
        ref = Ref(FederatedType(ref.type, placement), ())
    if placement_of(ref.type) is not placement:
        raise wrong_placement(f"{call} needs its argument", argument, ref.type, placement)
    return ref


def _check_placement(placement: Any, call: str) -> None:
    if not isinstance(placement, Placement):
        raise TypeError(f"{call} needs fc.SERVER or fc.CLIENTS, but got {placement!r}.")


def federated_value(value: Any, placement: Placement) -> Value:
    """Places a constant or an unplaced value. At the clients, all get the same."""
    _check_placement(placement, "federated_value")
    ref = to_ref(value)
    if contains(ref.type, FederatedType):
        raise mismatch(
            "federated_value needs an unplaced value, but `value` is already placed.",
            "a constant or an unplaced value",
            ref.type,
            "To send a value from the server to the clients, use federated_broadcast(value).",
        )
    return Value(move(ref, placement, "federated_value"))


def federated_eval(fn: Callable[[], Any], placement: Placement) -> Value:
    """Calls a function without parameters at the server, or at each client."""
    _check_placement(placement, "federated_eval")
    local = to_local(fn, [], "federated_eval")
    return Value(apply_local(Local("federated_eval", local), [], placement))


def federated_broadcast(value: Any) -> Value:
    """Gives each client the server's value: `T@SERVER -> T@CLIENTS`."""
    call = "federated_broadcast"
    return Value(move(placed_at(value, SERVER, call), CLIENTS, call))


def federated_zip(value: Any) -> Value:
    """Turns a struct of values at one placement into a placed struct."""
    return Value(zipped(to_ref(value), "federated_zip"))


def federated_map(fn: Callable[..., Any], arg: Any) -> Value:
    """Applies a local function at the server, or at each client.

    A tuple gives one argument an item. A struct with the names of `fn`'s parameters fills them.
    """
    call = "federated_map"
    labels = argument_labels(fn, arg, call)
    ref = zipped(to_ref(arg), call, labels)
    arguments = fit_arguments(fn, unpack(fn, ref, type(arg) is tuple, call))
    local = to_local(fn, [member_of(argument.type) for argument in arguments], call)
    return Value(apply_local(Local(call, local), arguments, placement_of(ref.type)))


def federated_client_ids() -> Value:
    """Each client's index into the population, as `{int32}@CLIENTS`."""
    return Value(add_node(ClientIds("federated_client_ids"), [], at_clients(jnp.int32)))


def federated_split_key(key: Any) -> Value:
    """Gives each client a key of its own, which depends on the server's key and its id alone."""
    call = "federated_split_key"
    ref = placed_at(key, SERVER, call, "key")
    if not has_dtype(ref.type, jax.dtypes.prng_key) or known_shape(member_of(ref.type)) != ():
        fix = "Make the key with jax.random.key, and not jax.random.PRNGKey."
        raise mismatch(f"{call} needs one typed key.", at_server("key<fry>"), ref.type, fix)

    def client_domain(key: Array) -> Array:
        return jax.random.fold_in(key, CLIENT_DOMAIN)

    shared = move(map_refs(call, client_domain, [ref]), CLIENTS, "federated_broadcast")
    return Value(map_refs(call, jax.random.fold_in, [shared, federated_client_ids()._ref]))


def federated_check(value: Any, condition: Any, message: str) -> Value:
    """Gives `value` back, and raises `ValueError(message)` when run if `condition` is false.

    `condition` is a boolean scalar, placed like `value`. At the clients it must hold for all.
    The check runs only if its result is used.

    Under `jit`, a failure raises JAX's own runtime error, with the same message.
    """
    call = "federated_check"
    checked, holds = zipped(to_ref((value, condition)), call, ["value", "condition"]).fields()
    if member_of(holds.type) != TensorType(bool):
        raise mismatch(f"{call} needs `condition` to be a boolean scalar.", "bool", holds.type)

    def check(value: Any, holds: Array) -> tuple[Any, Array]:
        return value, jnp.int32(~holds)[None]

    return Value(map_refs(call, check, [checked, holds], checks=(message,)))


def federated_label(value: Any, label: Any) -> Value:
    """Gives `value` back, through a step whose node in the graph has this `label`.

    The label may be any object. It is for code that reads a graph, and `save` does not keep it.
    """
    call = "federated_label"
    ref = zipped(to_ref(value), call)
    return Value(add_node(Local(call, Identity(member_of(ref.type)), label=label), [ref], ref.type))


def constant(fill: Any, type_spec: Any) -> Any:
    """A value of any type, placed or not, whose entries all equal the scalar `fill`.

    Sequences are empty. An unplaced constant can also be made outside a federated computation.
    """
    type_ = to_type(type_spec)
    if isinstance(type_, StructType) and contains(type_, FederatedType):
        return Value(join(type_, [to_ref(constant(fill, field)) for field in type_]))
    member = member_of(type_)
    if jnp.ndim(fill) != 0:
        raise TypeError(f"constant needs a scalar to fill {type_} with, but got {fill!r}.")
    if not isinstance(member, TensorType | StructType | SequenceType) or any(
        known_shape(tensor) is None for tensor in tensors_of(member)
    ):
        raise TypeError(f"constant needs a type whose sizes are all known, but got {type_}.")

    def filled() -> Any:
        return pack(member, (_filled_leaf(fill, leaf) for leaf in leaves_of(member)))

    if current_scope.get() != "federated" and member is type_:
        return filled()
    with wide_enough_for(member):
        op = Local("constant", LocalFunction(filled, StructType([])))
    return Value(add_node(op, [], type_))


def _filled_leaf(fill: Any, leaf: Type) -> Any:
    if isinstance(leaf, SequenceType):
        return to_leaf(leaf, [], "constant")
    assert isinstance(leaf, TensorType)
    is_flag = leaf.dtype == bool and isinstance(fill, int) and fill in (0, 1)
    scalar = to_leaf(TensorType(leaf.dtype), bool(fill) if is_flag else fill, "fill")
    return jnp.broadcast_to(scalar, known_shape(leaf) or ())


class _Parameters(NamedTuple):
    names: list[str]
    required: int
    is_variadic: bool


def _parameters(function: Callable[..., Any], call: str) -> _Parameters:
    if not callable(function):
        given = function.type_signature if isinstance(function, Value) else repr(function)
        raise TypeError(f"{call} needs a function, but got {given}. Check the argument order.")
    if isinstance(function, TypedFunction) and function._declared:
        return _Parameters(list(function._declared), len(function._declared), False)
    try:
        everything = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions do not say.
        return _Parameters([], 0, True)
    positional = [p for p in everything if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return _Parameters(
        [p.name for p in positional],
        sum(p.default is p.empty for p in positional),
        any(p.kind is p.VAR_POSITIONAL for p in everything),
    )


def argument_labels(function: Callable[..., Any], value: Any, call: str) -> list[str]:
    """What to call each item of a tuple of arguments in an error message."""
    names = _parameters(function, call).names
    return names[: len(value)] if type(value) in (tuple, list) and len(value) <= len(names) else []


def unpack(function: Callable[..., Any], ref: Ref, is_literal: bool, call: str) -> list[Ref]:
    """A struct's fields as separate arguments, if the function wants them so.

    `is_literal` says that the user wrote the struct as a tuple, in this very call.
    """
    names, required, is_variadic = _parameters(function, call)
    struct = member_of(ref.type)
    if isinstance(struct, StructType):
        fits = required <= len(struct) and (is_variadic or len(struct) <= len(names))
        is_unnamed = set(struct.names) <= {None}
        takes_whole = isinstance(function, TypedFunction) and any(
            isinstance(t, StructType) and len(t) == len(struct) for t in function._declared.values()
        )
        wants_fields = required > 1 or not names or (is_literal and not takes_whole)
        if wants_fields and fits and is_unnamed:
            return ref.fields()
        if wants_fields and fits and set(struct.names) == set(names[: len(struct)]):
            fields = dict(zip(struct.names, ref.fields(), strict=True))
            return [fields[name] for name in names[: len(struct)]]
    if required > 1 or not (names or is_variadic):
        raise mismatch(
            f"{call} cannot match its value to the parameters of `{function_name(function)}`.",
            f"<{','.join(names)}>",
            struct,
            "Pass a tuple with one item a parameter, or a struct with the parameters' names.",
        )
    return [ref]


def declared_types(function: Callable[..., Any]) -> list[Type | None]:
    """The types of a function of two arguments, which may have declared them as one pair."""
    types: list[Any] = (
        list(function._declared.values()) if isinstance(function, TypedFunction) else []
    )
    return list(types[0]) if len(types) == 1 and isinstance(types[0], StructType) else types


def to_local(function: Callable[..., Any], types: list[Type], call: str) -> LocalFunction:
    """Traces a function for arguments of these unplaced types."""
    names, required, is_variadic = _parameters(function, call)
    name = function_name(function)
    most = max(len(names), len(declared_types(function)))
    if len(types) < required or (len(types) > most and not is_variadic):
        raise TypeError(
            f"{call} calls `{name}` with {len(types)} arguments, but it takes ({', '.join(names)})."
        )
    if any(t is not None and contains(t, FederatedType) for t in declared_types(function)):
        raise TypeError(
            f"{call} needs a local function, but `{name}` takes placed values. Call it directly."
        )
    if isinstance(function, TypedFunction) and function._is_local and not function._declared:
        function = function._function
    return LocalFunction(function, StructType(types), name)


def fit_arguments(function: Callable[..., Any], arguments: list[Ref]) -> list[Ref]:
    """Checks and converts the arguments of a function that declares its types."""
    if not isinstance(function, TypedFunction):
        return arguments
    fitted = list(arguments)
    for i, (name, declared) in enumerate(list(function._declared.items())[: len(arguments)]):
        if declared is not None and not contains(declared, FederatedType):
            placed = placed_like(declared, arguments[i].type)
            fitted[i] = coerce(Value(arguments[i]), placed, name, function.__name__)
    return fitted
