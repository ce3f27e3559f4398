"""The classes of types, and how one is made from a string, a dtype or a container."""

import dataclasses
import enum
import functools
import json
import operator
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ._struct import Struct, check_names, field_index, open_container


class Placement(enum.Enum):
    """Where a value lives."""

    SERVER = "SERVER"
    CLIENTS = "CLIENTS"

    def __str__(self) -> str:
        return self.value

    __repr__ = __str__


SERVER = Placement.SERVER
CLIENTS = Placement.CLIENTS


class Type:
    """The base of all types. Equality ignores which Python container holds a struct."""

    def is_assignable_from(self, other: Any) -> bool:
        """Whether a value of type `other` may be used where this type is declared."""
        return self._accepts(to_type(other))

    def is_equivalent_to(self, other: Any) -> bool:
        """Whether each of the two types is assignable from the other."""
        other = to_type(other)
        return self._accepts(other) and other._accepts(self)

    def _accepts(self, other: "Type") -> bool:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"to_type({str(self)!r})"


_immutable = dataclasses.dataclass(frozen=True, init=False, repr=False)


@_immutable
class TensorType(Type):
    """An array. `None` in `shape` is an unknown dimension; `shape=None` is an unknown rank."""

    dtype: Any
    shape: tuple[int | None, ...] | None

    def __init__(self, dtype: Any, shape: Iterable[int | None] | None = ()) -> None:
        if shape is not None:
            shape = tuple(None if size is None else operator.index(size) for size in shape)
            if any(size is not None and size < 0 for size in shape):
                raise ValueError(f"A dimension cannot be negative, but the shape is {shape}.")
        vars(self).update(dtype=to_dtype(dtype), shape=shape)

    def _accepts(self, other: Type) -> bool:
        if not isinstance(other, TensorType) or self.dtype != other.dtype:
            return False
        if self.shape is None or other.shape is None:
            return self.shape is None
        return len(self.shape) == len(other.shape) and all(
            ours in (None, theirs) for ours, theirs in zip(self.shape, other.shape, strict=True)
        )

    def __str__(self) -> str:
        if self.shape is None:
            return f"'{self.dtype.name}'(shape=None)"
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype.name}[{sizes}]" if sizes else self.dtype.name


@_immutable
class StructType(Type):
    """Ordered fields, given as types, `(name, type)` pairs, or a container of types."""

    names: tuple[str | None, ...]
    types: tuple[Type, ...]
    # The one-level tree definition of the Python container that holds a value.
    _container: Any = dataclasses.field(compare=False)

    def __init__(self, elements: Any) -> None:
        if isinstance(elements, Mapping | Struct) or hasattr(elements, "_fields"):
            vars(self).update(vars(to_type(elements)))
            return
        pairs = [e if is_named_pair(e) else (None, e) for e in elements]
        names = check_names(name for name, _ in pairs)
        if all(name is None for name in names):
            example: Any = (0,) * len(names)
        else:
            example = (Struct if None in names else OrderedDict)((name, 0) for name in names)
        types = tuple(to_type(spec) for _, spec in pairs)
        vars(self).update(names=names, types=types, _container=jax.tree.structure(example))

    @property
    def python_container(self) -> type | None:
        """The class that holds a value, such as `dict` or a named tuple's. `None` holds itself."""
        cls = self._container.node_data()[0]
        return None if cls is type(None) else cls

    def __len__(self) -> int:
        return len(self.types)

    def __iter__(self) -> Iterator[Type]:
        return iter(self.types)

    def __getitem__(self, key: int | str | slice) -> Type:
        if isinstance(key, slice):
            return StructType(zip(self.names[key], self.types[key], strict=True))
        return self.types[field_index(self.names, key)]

    def __getattr__(self, name: str) -> Type:
        if name not in vars(self).get("names", ()):
            raise AttributeError(f"The struct type has no field `{name}`.")
        return self[name]

    def _accepts(self, other: Type) -> bool:
        return (
            isinstance(other, StructType)
            and len(self) == len(other)
            and all(b in (None, a) for a, b in zip(self.names, other.names, strict=True))
            and all(a._accepts(b) for a, b in zip(self, other, strict=True))
        )

    def __str__(self) -> str:
        labels = (
            "" if name is None else f"{name if name.isidentifier() else json.dumps(name)}="
            for name in self.names
        )
        return f"<{','.join(f'{label}{t}' for label, t in zip(labels, self, strict=True))}>"


@_immutable
class SequenceType(Type):
    """Any number of elements of one type, such as a client's examples."""

    element: Type

    def __init__(self, element: Any) -> None:
        element = to_type(element)
        if contains(element, (SequenceType, FederatedType, FunctionType)):
            raise ValueError(f"A sequence holds tensors or structs of them, but got {element}.")
        vars(self).update(element=element)

    def _accepts(self, other: Type) -> bool:
        return isinstance(other, SequenceType) and self.element._accepts(other.element)

    def __str__(self) -> str:
        return f"{self.element}*"


@_immutable
class FunctionType(Type):
    """A computation's signature. `parameter` is `None` if it takes no argument."""

    parameter: Type | None
    result: Type

    def __init__(self, parameter: Any, result: Any) -> None:
        parameter = None if parameter is None else to_type(parameter)
        vars(self).update(parameter=parameter, result=to_type(result))

    def _accepts(self, other: Type) -> bool:
        if not isinstance(other, FunctionType) or not self.result._accepts(other.result):
            return False
        if self.parameter is None or other.parameter is None:
            return self.parameter is other.parameter
        return other.parameter._accepts(self.parameter)

    def __str__(self) -> str:
        return f"({'' if self.parameter is None else self.parameter} -> {self.result})"


@_immutable
class FederatedType(Type):
    """A placed value. With `all_equal`, every client holds the same one."""

    member: Type
    placement: Placement
    all_equal: bool

    def __init__(self, member: Any, placement: Placement, all_equal: bool | None = None) -> None:
        member = to_type(member)
        if not isinstance(placement, Placement):
            raise TypeError(f"A placement is fc.SERVER or fc.CLIENTS, but got {placement!r}.")
        if contains(member, (FederatedType, FunctionType)):
            raise ValueError(f"Cannot place {member}: it holds a placed value or a function.")
        vars(self).update(
            member=member, placement=placement, all_equal=placement is SERVER or bool(all_equal)
        )

    def _accepts(self, other: Type) -> bool:
        return (
            isinstance(other, FederatedType)
            and self.placement is other.placement
            and (other.all_equal or not self.all_equal)
            and self.member._accepts(other.member)
        )

    def __str__(self) -> str:
        member = self.member if self.all_equal else f"{{{self.member}}}"
        return f"{member}@{self.placement}"


def at_server(member: Any) -> FederatedType:
    """The type `member@SERVER`."""
    return FederatedType(member, SERVER)


def at_clients(member: Any, all_equal: bool = False) -> FederatedType:
    """The type `{member}@CLIENTS`, or `member@CLIENTS` with `all_equal`."""
    return FederatedType(member, CLIENTS, all_equal)


def struct_of(container: Any, names: tuple[str | None, ...], types: Iterable[Type]) -> StructType:
    """A struct type whose values are held in `container`, as `open_container` describes it."""
    struct = object.__new__(StructType)
    vars(struct).update(names=names, types=tuple(types), _container=container)
    return struct


def contains(type_: Type, kinds: type | tuple[type, ...]) -> bool:
    """Whether `type_`, or a field of it at any depth, is of one of these classes."""
    if isinstance(type_, StructType):
        return any(contains(field, kinds) for field in type_)
    return isinstance(type_, kinds)


def is_named_pair(spec: Any) -> bool:
    return type(spec) is tuple and len(spec) == 2 and isinstance(spec[0], str | None)


def is_key_dtype(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


@functools.cache
def to_dtype(spec: Any) -> Any:
    """A NumPy dtype or a key dtype. Python's own number types mean JAX's 32-bit defaults."""
    for builtin, name in ((int, "int32"), (float, "float32"), (complex, "complex64")):
        if spec is builtin:
            return np.dtype(name)
    if str(spec) == "key<fry>":
        return jax.random.key_dtype("threefry2x32")
    if str(spec).startswith("key<"):
        raise TypeError(f"Keys must be threefry keys, as jax.random.key makes, but got {spec}.")
    dtype = jnp.dtype(spec)
    if dtype.kind in "US":
        return np.dtype(np.str_)
    if spec is None or not (dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)):
        raise TypeError(f"{spec!r} is not a boolean, numeric, string or key dtype.")
    return dtype.newbyteorder("=")


MAX_DEPTH = 64
_TOKEN = re.compile(r'key<\w+>|"(?:[^"\\]|\\.)*"|->|[^\s<>{}()\[\],=*@?\'"-]+|\S')
_EQUALS = re.compile(r"\s*=")
_DTYPE_NAME = re.compile(r"bool|str|key<\w+>|(?:u?int|b?float|complex)\d\w*")


def to_type(spec: Any) -> Type:
    """Makes a type from a string, a dtype, an array's shape and dtype, or a container of these.

    A `dict` is typed in sorted order, while an `OrderedDict`, a named tuple and a `Struct` keep
    their order. The values of a type string with named fields are held in an `OrderedDict`. In a
    string, quote any name that is not an identifier. A string may be nested 64 deep. Tensors of
    `str` exist as types, but cannot be run.

    >>> print(to_type({"w": "float32[2,?]", "step": jnp.int32}))
    <step=int32,w=float32[2,?]>
    """
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, str):
        return _Parser(spec).whole()
    if _is_dtype(spec):
        return TensorType(spec)
    if hasattr(spec, "dtype") and hasattr(spec, "shape") and open_container(spec) is None:
        return TensorType(spec.dtype, spec.shape)
    if _is_dtype_and_shape(spec):
        return TensorType(*spec)
    if type(spec) in (list, tuple) and any(map(_is_field, spec)):
        return StructType(spec)
    parts = open_container(spec)
    if parts is None:
        raise TypeError(
            f"Cannot make a type of {spec!r}. Give a dtype, a string such as 'float32[2]', "
            "or a container of types."
        )
    container, names, fields = parts
    return struct_of(container, names, map(to_type, fields))


def _is_dtype(spec: Any) -> bool:
    return isinstance(spec, type | np.dtype) or (
        type(spec).__module__.startswith("jax") and hasattr(spec, "type") and is_key_dtype(spec)
    )


def _is_dtype_and_shape(spec: Any) -> bool:
    if type(spec) is not tuple or len(spec) != 2:
        return False
    dtype, shape = spec
    if isinstance(dtype, str):  # ("int32", ()) could also be a struct.
        return bool(_DTYPE_NAME.fullmatch(dtype)) and shape != () and _is_shape(shape)
    return _is_dtype(dtype) and (shape is None or _is_shape(shape))


def _is_shape(spec: Any) -> bool:
    return type(spec) in (list, tuple) and all(isinstance(n, int | np.integer | None) for n in spec)


def _is_field(spec: Any) -> bool:
    """Tells `("a", "int32")`, a named field, from `("float32", "int32")`, a struct of two."""
    if not is_named_pair(spec) or spec[0] is None:
        return False
    return spec[0].isidentifier() and not _DTYPE_NAME.fullmatch(spec[0])


class _Parser:
    """Recursive descent over the compact form that `str` gives."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._matches = _TOKEN.finditer(text)
        self._next = next(self._matches, None)

    def whole(self) -> Type:
        parsed = self._type(1)
        if self._next is not None:
            self._fail("the end")
        return parsed

    def _type(self, depth: int) -> Type:
        if depth > MAX_DEPTH:
            raise ValueError(f"A type string may be nested at most {MAX_DEPTH} deep.")
        if self._accept("{"):
            member = self._type(depth + 1)
            self._expect("}", "@", "CLIENTS")
            return FederatedType(member, Placement.CLIENTS)
        if self._accept("<"):
            parsed: Type = self._struct(depth + 1)
        elif self._accept("("):
            parameter = None if self._peek() == "->" else self._type(depth + 1)
            self._expect("->")
            parsed = FunctionType(parameter, self._type(depth + 1))
            self._expect(")")
        else:
            parsed = self._tensor()
        while self._accept("*"):
            parsed = SequenceType(parsed)
        if self._accept("@"):
            if self._peek() not in Placement.__members__:
                self._fail("SERVER or CLIENTS")
            return FederatedType(parsed, Placement[self._take()], all_equal=True)
        return parsed

    def _struct(self, depth: int) -> StructType:
        fields: list[tuple[str | None, Type]] = []
        while not self._accept(">"):
            if fields and not self._accept(","):
                self._fail("',' or '>'")
            fields.append((self._label(), self._type(depth)))
        return StructType(fields)

    def _label(self) -> str | None:
        if self._next is None or not _EQUALS.match(self._text, self._next.end()):
            return None
        if not (self._peek().isidentifier() or self._peek().startswith('"')):
            self._fail("a field name")
        name = self._take()
        self._expect("=")
        return name if name.isidentifier() else json.loads(name)

    def _tensor(self) -> TensorType:
        unknown_rank = self._accept("'")
        if not _DTYPE_NAME.fullmatch(self._peek()):
            self._fail("a dtype such as float32")
        try:
            dtype = TensorType(self._peek()).dtype
        except TypeError:
            self._fail("a dtype such as float32")
        self._take()
        if unknown_rank:
            self._expect("'", "(", "shape", "=", "None", ")")
            return TensorType(dtype, None)
        shape: list[int | None] = []
        if self._accept("["):
            while not self._accept("]"):
                if shape and not self._accept(","):
                    self._fail("',' or ']'")
                if self._peek() != "?" and not self._peek().isdecimal():
                    self._fail("a size or '?'")
                shape.append(None if self._accept("?") else int(self._take()))
        return TensorType(dtype, shape)

    def _peek(self) -> str:
        return "" if self._next is None else self._next.group()

    def _take(self) -> str:
        token, self._next = self._peek(), next(self._matches, None)
        return token

    def _accept(self, token: str) -> bool:
        return self._peek() == token and bool(self._take())

    def _expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self._accept(token):
                self._fail(repr(token))

    def _fail(self, expected: str) -> NoReturn:
        at = len(self._text) if self._next is None else self._next.start()
        found = "the end" if self._next is None else repr(self._peek()[:40])
        raise ValueError(
            f"Cannot read the type {self._text[max(0, at - 60) : at + 60]!r}: "
            f"expected {expected} at character {at + 1}, but found {found}."
        )
