"""The parts of a graph: variables, operations, and the nodes that join them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._types._analysis import count_leaves, fields_of, leaves_of, placed_like
from .._types._types import FunctionType, StructType, TensorType, Type
from ._local import LocalFunction

serial_numbers = itertools.count()


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Var:
    """One leaf of one node's result."""

    node: "Node"
    type: Type


class Ref(NamedTuple):
    """A typed group of leaves. Zipping and selecting fields only regroup, and need no node."""

    type: Type
    vars: tuple[Var, ...]

    def fields(self) -> list["Ref"]:
        remaining = iter(self.vars)
        return [
            Ref(field, tuple(itertools.islice(remaining, count_leaves(field))))
            for field in fields_of(self.type)
        ]

    def renamed(self, names: dict[Var, Var]) -> "Ref":
        return Ref(self.type, tuple(names.get(var, var) for var in self.vars))


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """What a node does. `name` is the intrinsic that the user called.

    An operation with `checks` has one more output: for each message, a count of failures.
    """

    name: str
    checks: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter(Op):
    """An argument of the call."""


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(Op):
    leaves: list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Move(Op):
    """The same value at another placement. Nothing is copied."""

    is_sent: bool = True  # False if clients read only a part, which a later `Local` counts.


@dataclasses.dataclass(frozen=True, eq=False)
class ClientIds(Op):
    """Each client's index into the population."""


@dataclasses.dataclass(frozen=True, eq=False)
class Local(Op):
    function: LocalFunction
    downloaded: Type | None = None  # What each client fetches from the server in this step.
    label: Any = None  # What `federated_label` was given.


class Fold(NamedTuple):
    """How to aggregate. Every part takes and gives flat lists of arrays."""

    zero: list[Any]
    accumulate: Callable[[list[Any], list[Any]], list[Any]]
    merge: Callable[[list[Any], list[Any]], list[Any]] | None  # None: fold in input order.
    report: Callable[[list[Any]], list[Any]] = list
    # If set, `accumulate` adds these terms, so one `psum` merges the devices.
    terms: Callable[[list[Any]], list[Any]] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Aggregation(Op):
    """From the clients to the server. Arguments after the first are not at the clients."""

    def fold(self, member: list[Any], settings: list[Any]) -> Fold:
        """`member` has the shapes and dtypes of one client's leaves."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class Collect(Op):
    """All clients' values as a sequence at the server."""


class Node:
    """One step of a graph.

    Attributes:
      name: Its intrinsic.
      type_signature: What it maps.
      inputs: A variable for each leaf of its arguments. Each has a `type`, and the `node` that
        made it.
      outputs: A variable for each leaf of its result.
      label: What `federated_label` was given, or `None` for any other step.
    """

    def __init__(self, op: Op, arguments: Iterable[Ref], result_type: Type) -> None:
        self._serial = next(serial_numbers)
        self._op = op
        self._arguments = tuple(arguments)
        self._inputs = [var for argument in self._arguments for var in argument.vars]
        self._result = Ref(result_type, tuple(Var(self, t) for t in leaves_of(result_type)))
        self._outputs = list(self._result.vars)
        if op.checks:
            failures = placed_like(TensorType(jnp.int32, [len(op.checks)]), result_type)
            self._outputs.append(Var(self, failures))

    @property
    def name(self) -> str:
        return self._op.name

    @property
    def label(self) -> Any:
        return self._op.label if isinstance(self._op, Local) else None

    @property
    def inputs(self) -> tuple[Var, ...]:
        return tuple(self._inputs)

    @property
    def outputs(self) -> tuple[Var, ...]:
        return self._result.vars

    @property
    def type_signature(self) -> FunctionType:
        types = [argument.type for argument in self._arguments]
        parameter = StructType(types) if len(types) > 1 else next(iter(types), None)
        return FunctionType(parameter, self._result.type)

    def __repr__(self) -> str:
        return f"{self.name}: {self.type_signature}"


def evaluate(node: Node, inputs: list[Any]) -> list[Any]:
    """The outputs of a step that runs in one place."""
    op = node._op
    if isinstance(op, Constant):
        return jax.tree.map(jnp.asarray, op.leaves)
    if isinstance(op, Move):
        return inputs
    assert isinstance(op, Local), op
    return op.function(inputs)
