"""Questions about types, and the flat order of their leaves.

A leaf is a tensor or a sequence. Values travel through the graph as flat lists of leaves.
"""

import functools
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from .._util._text import printable
from ._struct import Struct
from ._types import (
    FederatedType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    is_key_dtype,
    struct_of,
)

_Answer = TypeVar("_Answer")


def remembered(question: Callable[[Type], _Answer]) -> Callable[[Type], _Answer]:
    """Keeps the answer on the type itself, as every call of a computation asks again."""
    name = f"_{question.__name__}"

    @functools.wraps(question)
    def ask(type_: Type) -> _Answer:
        answers = vars(type_)
        if name not in answers:
            answers[name] = question(type_)
        return answers[name]

    return ask


def member_of(type_: Type) -> Type:
    """The type without its outermost placement."""
    return type_.member if isinstance(type_, FederatedType) else type_


def placement_of(type_: Type) -> Placement | None:
    return type_.placement if isinstance(type_, FederatedType) else None


def placed_like(member: Type, example: Type) -> Type:
    if isinstance(example, FederatedType):
        return FederatedType(member, example.placement, example.all_equal)
    return member


def is_per_client(type_: Type) -> bool:
    return isinstance(type_, FederatedType) and not type_.all_equal


def fields_of(type_: Type) -> list[Type]:
    """The fields of a struct. Those of a placed struct are placed like it."""
    struct = member_of(type_)
    assert isinstance(struct, StructType)
    return [placed_like(field, type_) for field in struct]


def named_leaves(type_: Type, path: str = "") -> Iterator[tuple[str, Type]]:
    """Each leaf's path, such as `.layers[0].w`, and its type, placed like what holds it."""
    struct = member_of(type_)
    if not isinstance(struct, StructType):
        yield path, type_
        return
    for i, field in enumerate(fields_of(type_)):
        yield from named_leaves(field, field_path(path, struct, i))


def field_path(path: str, struct: StructType, index: int) -> str:
    name = struct.names[index]
    if name is None:
        return f"{path}[{index}]"
    return f"{path}.{name if name.isprintable() else printable(name)}"


@remembered
def leaves_of(type_: Type) -> tuple[Type, ...]:
    return tuple(leaf for _, leaf in named_leaves(type_))


@remembered
def count_leaves(type_: Type) -> int:
    member = member_of(type_)
    return sum(map(count_leaves, member)) if isinstance(member, StructType) else 1


def tensors_of(type_: Type) -> list[TensorType]:
    """Every tensor in the type, those in sequences' elements too."""
    member = member_of(type_)
    if isinstance(member, StructType):
        return [tensor for field in member for tensor in tensors_of(field)]
    if isinstance(member, SequenceType):
        return tensors_of(member.element)
    return [member] if isinstance(member, TensorType) else []


def map_tensors(function: Callable[[TensorType], Type], type_: Type) -> Type:
    """Replaces the tensors of an unplaced type."""
    if isinstance(type_, StructType):
        return with_fields(type_, [map_tensors(function, field) for field in type_])
    if isinstance(type_, SequenceType):
        return SequenceType(map_tensors(function, type_.element))
    assert isinstance(type_, TensorType)
    return function(type_)


def with_fields(struct: StructType, types: list[Type]) -> StructType:
    return struct_of(struct._container, struct.names, types)


def known_shape(tensor: Type) -> tuple[int, ...] | None:
    """The shape, if this is a tensor with no unknown dimension."""
    if not isinstance(tensor, TensorType) or tensor.shape is None or None in tensor.shape:
        return None
    return tensor.shape  # type: ignore[return-value]


def is_64_bit(dtype: Any) -> bool:
    return dtype.name in ("int64", "uint64", "float64", "complex128")


def has_dtype(leaf: Type, *kinds: Any) -> bool:
    """Whether this is a tensor of one of these kinds, such as `jnp.floating`."""
    tensor = member_of(leaf)
    return isinstance(tensor, TensorType) and any(jnp.issubdtype(tensor.dtype, k) for k in kinds)


def bits_of(type_: Type) -> int | None:
    """The size of one member, or `None` if it has a sequence or an unknown dimension."""
    total = 0
    for leaf in leaves_of(member_of(type_)):
        shape = known_shape(leaf)
        if shape is None or not isinstance(leaf, TensorType):
            return None
        width = 64 if is_key_dtype(leaf.dtype) else jax.dtypes.itemsize_bits(leaf.dtype)
        total += math.prod(shape) * (1 if leaf.dtype == bool else width)
    return total


@remembered
def layout_of(type_: Type) -> Hashable:
    """What equality of types leaves out: the Python containers."""
    member = member_of(type_)
    if isinstance(member, StructType):
        return member._container, tuple(map(layout_of, member))
    return layout_of(member.element) if isinstance(member, SequenceType) else None


def match_fields(
    declared: StructType, container: Any, names: tuple[str | None, ...]
) -> list[int] | None:
    """For each declared field, the position of the given field that fills it, or `None`."""
    if len(names) != len(declared):
        return None
    if container != declared._container and not any(
        map(_is_plain, (container, declared._container))
    ):
        return None  # Converting would replace the value's static fields by the declared ones.
    if all(given in (None, name) for given, name in zip(names, declared.names, strict=True)):
        return list(range(len(names)))
    if None in names or set(names) != set(declared.names):
        return None
    position = {name: i for i, name in enumerate(names)}
    return [position[name] for name in declared.names]


def _is_plain(container: Any) -> bool:
    return issubclass(container.node_data()[0], tuple | list | dict | OrderedDict | Struct | None)


def may_fit(declared: Type, given: Type) -> bool:
    """Whether an unplaced value could have the declared type once its `?` sizes are known."""
    if isinstance(declared, StructType) and isinstance(given, StructType):
        order = match_fields(declared, given._container, given.names)
        return order is not None and all(map(may_fit, declared, (given[i] for i in order)))
    if isinstance(declared, SequenceType) and isinstance(given, SequenceType):
        return may_fit(declared.element, given.element)
    if not isinstance(declared, TensorType) or not isinstance(given, TensorType):
        return False
    if declared.dtype != given.dtype or declared.shape is None or given.shape is None:
        return declared.dtype == given.dtype
    return len(declared.shape) == len(given.shape) and all(
        a == b or None in (a, b) for a, b in zip(declared.shape, given.shape, strict=True)
    )


def generalize(first: Type, second: Type) -> Type:
    """`first`, with `?` for each size on which `second`, of the same structure, differs."""
    if isinstance(first, StructType) and isinstance(second, StructType):
        order = match_fields(first, second._container, second.names)
        if order is not None:
            return with_fields(first, list(map(generalize, first, (second[i] for i in order))))
    if isinstance(first, SequenceType) and isinstance(second, SequenceType):
        return SequenceType(generalize(first.element, second.element))
    if not isinstance(first, TensorType) or not isinstance(second, TensorType):
        return first
    ours, theirs = first.shape, second.shape
    if ours is None or theirs is None or len(ours) != len(theirs):
        return TensorType(first.dtype, None)
    sizes = [a if a == b else None for a, b in zip(ours, theirs, strict=True)]
    return TensorType(first.dtype, sizes)


@remembered
def plain_form(type_: Type) -> tuple[Any, list[tuple[Any, Any]]] | None:
    """The tree and each `(shape, dtype)` of an unplaced type that holds only tensors."""
    leaves = leaves_of(type_)
    tensors = [(t.shape, t.dtype) for t in leaves if isinstance(t, TensorType)]
    if len(tensors) < len(leaves):
        return None
    return jax.tree.structure(pack(type_, itertools.repeat(0))), tensors


def pack(type_: Type, leaves: Iterator[Any]) -> Any:
    """Puts leaves into the type's containers."""
    member = member_of(type_)
    if isinstance(member, StructType):
        return member._container.unflatten([pack(field, leaves) for field in member])
    return next(leaves)


def mismatch(problem: str, expected: Any, got: Any, fix: str = "") -> TypeError:
    """The project's form of type error."""
    return TypeError(f"{problem}\n  expected: {expected}\n  got:      {got}\n{fix}".rstrip())
