"""Types and containers as JSON. No class of the user's is named, so none need be imported."""

import collections
import functools
import json
from collections import OrderedDict
from typing import Any

from .._types._struct import Struct, open_container
from .._types._types import (
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    struct_of,
)
from ._archive import Json, Reader, Unreadable

_MAX_DEPTH = 128
_UNNAMED = {tuple: "tuple", list: "list", type(None): "none"}
_MAPPINGS = {dict: "dict", OrderedDict: "ordered_dict"}


def write_container(container: Any, names: tuple[str | None, ...]) -> Json:
    """Describes one level of a pytree. A class that is not built in becomes a `Struct`."""
    cls = container.node_data()[0]
    if cls in _UNNAMED:
        return {"container": _UNNAMED[cls]}
    if cls in _MAPPINGS:
        keys = list(container.unflatten([0] * len(names)))
        if all(type(key) in (str, int) for key in keys):
            return {"container": _MAPPINGS[cls], "names": keys}
    is_named_tuple = issubclass(cls, tuple) and getattr(cls, "_fields", None) == names
    return {"container": "named_tuple" if is_named_tuple else "struct", "names": list(names)}


def fill_container(spec: Json, fields: list[Any]) -> Any:
    match spec["container"]:
        case "none" if not fields:
            return None
        case "tuple":
            return tuple(fields)
        case "list":
            return fields
        case "named_tuple":
            return _named_tuple(tuple(spec["names"]))(*fields)
    build = {"dict": dict, "ordered_dict": OrderedDict, "struct": Struct}[spec["container"]]
    return build(zip(spec["names"], fields, strict=True))


@functools.cache  # One class for each set of names, so that equal structures compare equal.
def _named_tuple(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Fields", names, rename=True)


class TypeWriter:
    """Lists each distinct type once, after its parts."""

    def __init__(self) -> None:
        self.table: list[Json] = []
        self._numbers: dict[str, int] = {}

    def __call__(self, type_: Type) -> int:
        spec = self._describe(type_)
        number = self._numbers.setdefault(json.dumps(spec), len(self.table))
        if number == len(self.table):
            self.table.append(spec)
        return number

    def _describe(self, type_: Type) -> Json:
        if isinstance(type_, TensorType):
            return {"kind": "tensor", "dtype": type_.dtype.name, "shape": type_.shape}
        if isinstance(type_, StructType):
            container = write_container(type_._container, type_.names)
            return {"kind": "struct", **container, "fields": list(map(self, type_))}
        if isinstance(type_, SequenceType):
            return {"kind": "sequence", "element": self(type_.element)}
        if isinstance(type_, FunctionType):
            parameter = None if type_.parameter is None else self(type_.parameter)
            return {"kind": "function", "parameter": parameter, "result": self(type_.result)}
        assert isinstance(type_, FederatedType)
        placed = {"placement": type_.placement.value, "all_equal": type_.all_equal}
        return {"kind": "federated", "member": self(type_.member), **placed}


class TypeReader:
    """Gives a table's types by position, and refuses those that expand far beyond the file."""

    def __init__(self, table: list[Json], reader: Reader) -> None:
        self._left = reader.max_type_bytes
        self._types: list[Type] = []
        self._bytes: list[int] = []  # About the length of each type's text.
        self._depths: list[int] = []
        for spec in table:
            parts = [spec.get(key) for key in ("element", "parameter", "result", "member")]
            parts = [i for i in (*parts, *spec.get("fields", ())) if i is not None]
            depth = 1 + max((self._depths[i] for i in parts), default=0)
            if depth > _MAX_DEPTH:
                raise Unreadable(f"its types are nested more than {_MAX_DEPTH} deep")
            self._types.append(_read_type(spec, self))
            own = 16 + len(str(spec.get("names", ""))) + len(str(spec.get("shape", "")))
            self._bytes.append(own + sum(self._bytes[i] for i in parts))
            self._depths.append(depth)

    def __getitem__(self, position: int) -> Type:
        self._left -= self._bytes[position]
        if self._left < 0:
            raise Unreadable("its types expand far beyond its own size")
        return self._types[position]


def _read_type(spec: Json, earlier: TypeReader) -> Type:
    match spec["kind"]:
        case "tensor":
            return TensorType(spec["dtype"], spec["shape"])
        case "struct":
            parts = open_container(fill_container(spec, [0] * len(spec["fields"])))
            assert parts is not None
            return struct_of(*parts[:2], (earlier[i] for i in spec["fields"]))
        case "sequence":
            return SequenceType(earlier[spec["element"]])
        case "function":
            parameter = None if spec["parameter"] is None else earlier[spec["parameter"]]
            return FunctionType(parameter, earlier[spec["result"]])
        case "federated":
            placement = Placement(spec["placement"])
            return FederatedType(earlier[spec["member"]], placement, spec["all_equal"])
    raise ValueError(f"there is no kind of type {spec['kind']!r}")
