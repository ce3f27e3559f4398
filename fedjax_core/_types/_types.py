"""The types of the federated language."""

import dataclasses
import enum
import functools
import json
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._struct import Struct, check_names, field_index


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
        return self._accepts(_to_type(other))

    def is_equivalent_to(self, other: Any) -> bool:
        """Whether each of the two types is assignable from the other."""
        other = _to_type(other)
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
            vars(self).update(vars(_to_type(elements)))
            return
        pairs = [e if is_named_pair(e) else (None, e) for e in elements]
        names = check_names(name for name, _ in pairs)
        if all(name is None for name in names):
            example: Any = (0,) * len(names)
        else:
            example = (Struct if None in names else OrderedDict)((name, 0) for name in names)
        types = tuple(_to_type(spec) for _, spec in pairs)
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
        element = _to_type(element)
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
        parameter = None if parameter is None else _to_type(parameter)
        vars(self).update(parameter=parameter, result=_to_type(result))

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
        member = _to_type(member)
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


def _to_type(spec: Any) -> Type:
    if isinstance(spec, Type):
        return spec
    from ._notation import to_type  # It builds these classes.

    return to_type(spec)
