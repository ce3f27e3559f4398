"""The values that a federated computation's body works on."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from .._types._analysis import (
    field_path,
    leaves_of,
    match_fields,
    member_of,
    mismatch,
    placed_like,
    placement_of,
    with_fields,
)
from .._types._struct import field_index, open_container
from .._types._types import (
    CLIENTS,
    SERVER,
    FederatedType,
    Placement,
    SequenceType,
    StructType,
    Type,
    contains,
    struct_of,
)
from .._values._clients import ClientValues
from .._values._conversion import to_leaves, type_of
from .._values._sequence import Sequence
from ._local import LocalFunction
from ._nodes import Constant, Local, Move, Node, Op, Ref
from ._scope import check_in_body, current_scope, misused_value

# JAX probes for `shape` and `dtype`, and expects an AttributeError for them.
_ARRAY_METHODS = {n for n in (*dir(jax.Array), *dir(Sequence)) if n[0] != "_"} - {"shape", "dtype"}


def _binary(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        return _arithmetic(function, *((other, self) if reflected else (self, other)))

    return method


def _unary(function: Callable[[Any], Any]) -> Any:
    return lambda self: _arithmetic(function, self)


class Value:
    """Stands for a value while a federated computation is traced.

    A struct, placed or not, gives its fields by attribute, index and iteration. Arithmetic is
    done where the operands are, leaf by leaf; a tensor is spread over a struct.
    """

    __slots__ = ("_ref",)
    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    def __init__(self, ref: Ref) -> None:
        self._ref = ref

    @property
    def type_signature(self) -> Type:
        return self._ref.type

    def _struct(self) -> StructType:
        if current_scope.get() == "local":
            raise misused_value()
        struct = member_of(self._ref.type)
        if not isinstance(struct, StructType):
            raise misused_value(f"A value of type {self._ref.type} has no fields, and")
        return struct

    def __getitem__(self, key: int | str | slice) -> "Value":
        struct, fields = self._struct(), self._ref.fields()
        if not isinstance(key, slice):
            return Value(fields[field_index(struct.names, key)])
        variables = tuple(var for field in fields[key] for var in field.vars)
        return Value(Ref(placed_like(struct[key], self._ref.type), variables))

    def __contains__(self, name: str) -> bool:
        return name in self._struct().names

    def __getattr__(self, name: str) -> "Value":
        if name == "_ref":  # Not yet set, while being copied.
            raise AttributeError(name)
        struct = member_of(self._ref.type)
        if isinstance(struct, StructType) and name in struct.names:
            return self[name]
        if current_scope.get() == "local" and name in _ARRAY_METHODS:
            raise misused_value()
        raise AttributeError(
            f"A value of type {self._ref.type} has no field `{name}`. "
            "To compute with its contents, use federated_map."
        )

    def __iter__(self) -> Iterator["Value"]:
        self._struct()
        return map(Value, self._ref.fields())

    def __len__(self) -> int:
        return len(self._struct())

    def __bool__(self) -> NoReturn:
        if current_scope.get() == "local":
            raise misused_value()
        raise TypeError(
            f"A Python `if`, `while`, `and` or `or` cannot test a value of type {self._ref.type}: "
            "it is not known until the computation runs.\nChoose inside a local function, with "
            "jnp.where or jax.lax.cond, and apply that with federated_map."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise misused_value(f"A value of type {self._ref.type}")

    __float__ = __int__ = __array__

    def __repr__(self) -> str:
        return f"<{self._ref.type}, a federated value>"

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    # Otherwise `if value == 0` would be silently false.
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __hash__ = object.__hash__
    __neg__, __abs__ = _unary(operator.neg), _unary(operator.abs)


def holds_values(tree: Any) -> bool:
    return any(isinstance(leaf, Value) for leaf in jax.tree.leaves(tree))


def add_node(op: Op, arguments: Iterable[Ref], result_type: Type) -> Ref:
    check_in_body(op.name)
    return Node(op, arguments, result_type)._result


def to_ref(value: Any) -> Ref:
    """Traces a value, a constant, or a container of these."""
    if isinstance(value, Value):
        return value._ref
    if not holds_values(value):
        return constant_ref(value, type_of(value), "a constant")
    parts = open_container(value)
    assert parts is not None
    container, names, fields = parts
    return join(struct_of(container, names, ()), [to_ref(field) for field in fields])


def constant_ref(value: Any, type_: Type, path: str) -> Ref:
    check_in_body("An intrinsic")
    if any(isinstance(x, ClientValues) for x in jax.tree.leaves(value, is_leaf=_is_client_values)):
        raise TypeError(
            "A federated computation cannot capture ClientValues. Pass them as an argument."
        )
    with jax.enable_x64(True):  # A 64-bit constant is refused when it is run, not when defined.
        leaves = to_leaves(type_, value, path)
    leaves = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, leaves)
    return add_node(Constant("constant", leaves), [], type_)


def _is_client_values(value: Any) -> bool:
    return isinstance(value, ClientValues)


def join(struct: StructType, fields: list[Ref]) -> Ref:
    """A struct like `struct`, of these fields."""
    variables = tuple(var for field in fields for var in field.vars)
    return Ref(with_fields(struct, [field.type for field in fields]), variables)


def move(ref: Ref, placement: Placement, name: str, is_sent: bool = True) -> Ref:
    placed = FederatedType(member_of(ref.type), placement, all_equal=True)
    return add_node(Move(name, is_sent), [ref], placed)


def zipped(ref: Ref, call: str, labels: Iterable[str] = ()) -> Ref:
    """A placed value as it is, or a struct of values at one placement as a placed struct."""
    if isinstance(ref.type, FederatedType):
        return ref
    parts = list(_outer_parts(ref.type, "value"))
    if isinstance(ref.type, StructType) and (labels := list(labels)):
        parts = [
            p for t, label in zip(ref.type, labels, strict=True) for p in _outer_parts(t, label)
        ]
    placements = {placement_of(type_) for _, type_ in parts}
    if not parts:
        raise TypeError(
            f"{call} cannot tell where the empty struct {ref.type} is.\n"
            "Place it with federated_value((), SERVER) or federated_value((), CLIENTS)."
        )
    placement = SERVER if SERVER in placements and CLIENTS not in placements else CLIENTS
    for path, type_ in parts:
        if placement_of(type_) is not placement:
            need = "every argument" if placements != {None} else "a value at SERVER or"
            raise wrong_placement(f"{call} needs {need}", path, type_, placement)
    return Ref(FederatedType(unplaced(ref.type), placement), ref.vars)


def wrong_placement(need: str, path: str, type_: Type, placement: Placement) -> TypeError:
    actual = placement_of(type_)
    if actual is None:
        fix = f"To place it, pass federated_value({path}, {placement})."
    elif actual is SERVER:
        fix = f"To give each client a copy, pass federated_broadcast({path})."
    else:
        fix = f"To bring it to the server, aggregate it, as in federated_mean({path})."
    where = "unplaced" if actual is None else f"at {actual}"
    problem = f"{need} at {placement}, but `{path}` is {where}."
    return mismatch(problem, FederatedType(member_of(type_), placement), type_, fix)


def _outer_parts(type_: Type, path: str) -> Iterator[tuple[str, Type]]:
    """The placed values and unplaced leaves of a struct."""
    if not isinstance(type_, StructType):
        yield path, type_
        return
    for i, field in enumerate(type_):
        yield from _outer_parts(field, field_path(path, type_, i))


def unplaced(type_: Type) -> Type:
    if isinstance(type_, StructType):
        return with_fields(type_, [unplaced(field) for field in type_])
    return member_of(type_)


def apply_local(op: Local, arguments: list[Ref], placement: Placement | None) -> Ref:
    """Adds a call of a local function. With checks, it returns `(result, failures)`."""
    result = op.function.result_type
    if op.checks:
        assert isinstance(result, StructType)
        result = result[0]
    return add_node(
        op, arguments, result if placement is None else FederatedType(result, placement)
    )


def map_refs(name: str, function: Callable[..., Any], arguments: list[Ref], **options: Any) -> Ref:
    """Applies a function to values that are known to be in one place."""
    parameters = StructType([member_of(argument.type) for argument in arguments])
    op = Local(name, LocalFunction(function, parameters), **options)
    return apply_local(op, arguments, placement_of(arguments[0].type))


def _arithmetic(function: Callable[..., Any], *operands: Any) -> Value:
    """Applies one of Python's operators, leaf by leaf, where the operands are."""
    if current_scope.get() == "local":
        raise misused_value()
    call = f"The operator `{function.__name__}`"
    # Numbers are captured, so that they stay weakly typed as they are in JAX.
    traced = {
        i: to_ref(x) for i, x in enumerate(operands) if not isinstance(x, int | float | complex)
    }
    refs = [zipped(r, call) if contains(r.type, FederatedType) else r for r in traced.values()]
    placement = next(filter(None, (placement_of(ref.type) for ref in refs)), None)
    if placement is not None:
        refs = [r if placement_of(r.type) else move(r, placement, "federated_value") for r in refs]
        zipped(to_ref([Value(ref) for ref in refs]), call, ["left", "right"][: len(refs)])
    members = [member_of(ref.type) for ref in refs]
    if any(isinstance(leaf, SequenceType) for member in members for leaf in leaves_of(member)):
        raise TypeError(f"{call} cannot be applied to a sequence. Use sequence_map.")
    if len(members) == 2 and all(isinstance(member, StructType) for member in members):
        refs[1] = _align(refs[1], members[0], call)

    def leafwise(*arrays: Any) -> Any:
        given = dict(zip(traced, arrays, strict=True))
        return _spread(function, [given.get(i, x) for i, x in enumerate(operands)])

    leafwise.__name__ = function.__name__
    return Value(map_refs("federated_map" if placement else "call", leafwise, refs))


def _align(ref: Ref, like: Type, call: str) -> Ref:
    """Puts the right operand's fields in the left one's order and containers."""
    struct = member_of(ref.type)
    if not isinstance(like, StructType) or not isinstance(struct, StructType):
        return ref
    order = match_fields(like, struct._container, struct.names)
    if order is None:
        raise mismatch(f"{call} needs structs with the same fields.", like, struct)
    fields = ref.fields()
    aligned = join(like, [_align(fields[i], t, call) for i, t in zip(order, like, strict=True)])
    return Ref(placed_like(unplaced(aligned.type), ref.type), aligned.vars)


def _spread(function: Callable[..., Any], operands: list[Any]) -> Any:
    opened = [open_container(operand) for operand in operands]
    first = next(filter(None, opened), None)
    if first is None:
        return function(*operands)
    columns = [
        [operand] * len(first[1]) if parts is None else parts[2]
        for operand, parts in zip(operands, opened, strict=True)
    ]
    return first[0].unflatten([_spread(function, list(row)) for row in zip(*columns, strict=True)])
