"""Types and values as JSON and arrays. No class of the user's is named, so none is imported.

Types are a table, in which each comes after its parts and names them by position. In a file of the
kind `type`, the last one is the saved one. A value is a tree of nodes of the kinds `array`,
`host_array`, `number`, `struct`, `clients`, `ragged` and `sequence`. An array is its `dtype`,
`shape` and `blob`.
"""

import collections
import functools
import json
import operator
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
from .._values._clients import ClientValues, Stacked, is_stacked
from .._values._sequence import Rows, Sequence
from ._archive import Json, Reader, Unreadable, Writer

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


def write_value(value: Any, writer: Writer) -> Json:
    if isinstance(value, ClientValues):
        return _write_clients(value, writer)
    if isinstance(value, _PackedSequences):
        columns, lengths = write_value(value.columns, writer), writer.array(value.lengths)
        return {"kind": value.kind, "columns": columns, "lengths": lengths, "bound": value.bound}
    if isinstance(value, Sequence):
        return write_value(
            _PackedSequences("sequence", Stacked.of(value, False), np.ones(1, bool)), writer
        )
    if isinstance(value, jax.Array):
        return {"kind": "array", **writer.array(value)}
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        if (array := np.asarray(value)).dtype.kind not in "OUS":
            kind = "host_array" if isinstance(value, np.ndarray | np.generic) else "number"
            return {"kind": kind, **writer.array(array)}
    elif (parts := open_container(value)) is not None:
        fields = [write_value(field, writer) for field in parts[2]]
        return {"kind": "struct", **write_container(*parts[:2]), "fields": fields}
    raise TypeError(
        "fc.save takes a computation, a type, or a value made of numeric arrays and numbers, but "
        f"got the {type(value).__name__} {value!r:.80}.\nMake a type with fc.to_type and a "
        "computation with a decorator. Save a process as its `initialize` and `next`, a file each."
    )


def _write_clients(values: ClientValues, writer: Writer) -> Json:
    ids, mask = values._cohort.ids, values._cohort.mask
    if ids is None and not jax.tree.leaves(values.stacked):
        ids = values.ids  # No other array tells the capacity.
    cohort = {"ids": write_value(ids, writer), "mask": write_value(mask, writer)}
    stacked = jax.tree.map(
        lambda x: _PackedSequences("ragged", x, np.asarray(values.mask)) if is_stacked(x) else x,
        values.stacked,
        is_leaf=is_stacked,
    )
    return {"kind": "clients", "stacked": write_value(stacked, writer), **cohort}


class _PackedSequences:
    """The elements of some sequences, end to end, without the rest of their data set."""

    def __init__(self, kind: str, stacked: Stacked, mask: np.ndarray) -> None:
        if any(isinstance(x, jax.core.Tracer) for x in stacked.leaves):
            raise TypeError("Cannot save a sequence that is traced by jit, grad or vmap.")
        whole = stacked.unstack(lambda x: x)
        bound = stacked.abstract()._bound
        self.kind, self.bound = kind, None if bound is None else int(bound)
        if isinstance(whole, Rows) and not any(stacked.has_client_axis[: _num_columns(whole)]):
            self.lengths = np.where(mask, whole.count, 0).astype(np.int32)
            shifts = np.asarray(0 if whole.start is None else whole.start) - _starts(self.lengths)
            rows = np.repeat(shifts, self.lengths) + np.arange(self.lengths.sum())
            self.columns = jax.tree.map(operator.itemgetter(rows), whole.columns)
            return
        slots = np.flatnonzero(mask).tolist()
        sequences = [stacked.unstack(operator.itemgetter(slot)) for slot in slots]
        self.lengths = np.zeros(len(mask), np.int32)
        self.lengths[slots] = [len(sequence) for sequence in sequences]
        element = stacked.abstract().element_spec
        pieces = [jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), element)]
        pieces += [s._gather(jnp.arange(len(s), dtype=jnp.int32), jnp.int32(0)) for s in sequences]
        self.columns = jax.tree.map(lambda *parts: jnp.concatenate(parts), *pieces)


def _num_columns(rows: Rows) -> int:
    return len(jax.tree.leaves(rows.columns))


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def read_value(spec: Json, reader: Reader) -> Any:
    match spec["kind"]:
        case "array":
            return reader.array(spec)
        case "host_array":
            return reader.host_array(spec)
        case "number":
            return reader.host_array(spec).item()
        case "struct":
            return fill_container(spec, [read_value(field, reader) for field in spec["fields"]])
        case "clients":
            stacked, ids, mask = (read_value(spec[k], reader) for k in ("stacked", "ids", "mask"))
            return ClientValues(stacked, ids=ids, mask=mask)
        case "ragged":
            return _read_ragged(spec, reader)
        case "sequence":
            rows = _read_ragged(spec, reader).unstack(lambda x: np.int32(x.item()))
            return Rows(rows.columns, None, rows.count, rows.limit)
    raise ValueError(f"there is no kind of value {spec['kind']!r}")


def _read_ragged(spec: Json, reader: Reader) -> Stacked:
    columns, lengths = read_value(spec["columns"], reader), reader.host_array(spec["lengths"])
    bound = None if spec["bound"] is None else operator.index(spec["bound"])
    return ClientValues.from_ragged(columns, _starts(lengths), lengths, max_length=bound).stacked
