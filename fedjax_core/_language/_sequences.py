"""Intrinsics on sequences, which may be unplaced, at the server or at the clients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._types._analysis import has_dtype, leaves_of, member_of, mismatch, pack, placement_of
from .._types._types import SequenceType, Type, contains
from .._util._trees import wide
from .._values._conversion import to_leaves
from .._values._sequence import Sequence
from ._aggregations import accumulation
from ._intrinsics import to_local, unpack
from ._nodes import Ref
from ._value import Value, map_refs, move, to_ref, zipped


def sequence_map(fn: Callable[..., Any], arg: Any) -> Value:
    """Applies a local function to each element, lazily."""
    call = "sequence_map"
    ref, element = _sequence(arg, call)
    # Unpacking the positions of the element's leaves tells in which order `fn` takes them.
    positions: Any = tuple(range(len(leaves_of(element))))
    arguments: Any = unpack(fn, Ref(element, positions), False, call)
    local = to_local(fn, [argument.type for argument in arguments], call)

    def apply(item: Any) -> Any:
        leaves = to_leaves(element, item, "element")
        results = local([leaves[i] for argument in arguments for i in argument.vars])
        return pack(local.result_type, iter(results))

    def each(sequence: Sequence) -> Sequence:
        return sequence.map(apply)

    each.__name__ = local.name
    return Value(map_refs(call, each, [ref]))


def sequence_reduce(value: Any, zero: Any, op: Callable[[Any, Any], Any]) -> Value:
    """Folds `op(accumulator, element)` over the elements. `zero` is unplaced or placed alike."""
    call = "sequence_reduce"
    ref, element = _sequence(value, call)
    start, local = accumulation(element, zero, op, call)
    placement = placement_of(ref.type)
    if placement is not None and placement_of(start.type) is None:
        start = move(start, placement, "federated_value")
    if placement_of(start.type) is not None:
        zipped(to_ref((Value(ref), Value(start))), call, ["value", "zero"])

    def fold(sequence: Sequence, start: Any) -> Any:
        return sequence.reduce(start, local.on_trees)

    fold.__name__ = local.name
    return Value(map_refs(call, fold, [ref, start]))


def sequence_sum(value: Any) -> Value:
    """The sum of the elements."""
    ref, element = _sequence(value, "sequence_sum")
    if not all(has_dtype(leaf, jnp.number) for leaf in leaves_of(element)):
        raise mismatch("sequence_sum needs numbers.", "a sequence of numbers", ref.type)

    def add(sequence: Sequence) -> Any:
        like = sequence.element_spec
        zero = jax.tree.map(lambda x: jnp.zeros(x.shape, wide(x.dtype)), like)
        total = sequence.reduce(zero, lambda total, item: jax.tree.map(jnp.add, total, item))
        return jax.tree.map(lambda x, example: x.astype(example.dtype), total, like)

    return Value(map_refs("sequence_sum", add, [ref]))


def _sequence(value: Any, call: str) -> tuple[Ref, Type]:
    ref = to_ref(value)
    member = member_of(ref.type)
    if not isinstance(member, SequenceType):
        fix = "Select the field that holds it." if contains(member, SequenceType) else ""
        raise mismatch(f"{call} needs a sequence.", "a type such as float32*", ref.type, fix)
    return ref, member.element
