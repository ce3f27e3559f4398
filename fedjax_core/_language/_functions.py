"""Hands values to the functions that users give to intrinsics."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from .._types._analysis import member_of, mismatch, placed_like
from .._types._types import FederatedType, StructType, Type, contains
from ._coercion import coerce
from ._local import LocalFunction, function_name
from ._nodes import Ref
from ._tracing import TypedFunction
from ._value import Value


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
    types = list(function._declared.values()) if isinstance(function, TypedFunction) else []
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
