"""The flat graph of a computation."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._types._analysis import (
    field_path,
    is_64_bit,
    is_per_client,
    leaves_of,
    member_of,
    placement_of,
    tensors_of,
)
from .._types._types import CLIENTS, FunctionType, StructType, TensorType, Type, at_server
from .._util._text import printable
from .._values._clients import raise_failures
from ._folds import Sum
from ._nodes import Aggregation, Collect, Local, Move, Node, Parameter, Ref, Var

CHECK = "check"


class Graph:
    """The steps of a computation, in order, without dead work or repeated broadcasts.

    `str` prints it, `nodes` lists the steps, and `Computation.from_graph` makes it callable.

    To follow the data, read the `inputs` and `outputs` of the graph and of each node. They hold one
    variable for each leaf, which has its `type` and the `node` that made it.
    """

    def __init__(self, name: str, parameters: Mapping[str, Ref], result: Ref, born: int) -> None:
        self._name = name
        self._parameters = dict(parameters)
        # Nodes older than this were captured from an enclosing computation.
        self._born = born
        self._result = _merge_moves(result)
        own = {var.node for parameter in parameters.values() for var in parameter.vars}
        self._steps = [node for node in ancestors(self._result.vars) if node not in own]
        self._checks: list[tuple[tuple[str, ...], Var]] = []
        self._check_steps: list[Node] = []
        for node in self._steps:
            if node._op.checks:
                self._checks.append((node._op.checks, self._failures_at_server(node._outputs[-1])))

    @functools.cached_property
    def _special_tensors(self) -> set[TensorType]:
        """The tensors that JAX cannot always compute with."""
        tensors = (tensor for type_ in all_types(self) for tensor in tensors_of(type_))
        return {t for t in tensors if is_64_bit(t.dtype) or t.dtype.name == "str"}

    def _failures_at_server(self, failures: Var) -> Var:
        if placement_of(failures.type) is not CLIENTS:
            return failures
        total = Node(
            Sum(CHECK), [Ref(failures.type, (failures,))], at_server(member_of(failures.type))
        )
        self._check_steps.append(total)
        return total._outputs[0]

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Each step, with its `name` and `type_signature`."""
        return tuple(self._steps)

    @property
    def inputs(self) -> tuple[Var, ...]:
        """A variable for each leaf of the parameters, in order."""
        return tuple(input_vars(self))

    @property
    def outputs(self) -> tuple[Var, ...]:
        """A variable for each leaf of the result."""
        return self._result.vars

    @property
    def type_signature(self) -> FunctionType:
        fields = [(name, parameter.type) for name, parameter in self._parameters.items()]
        if len(fields) > 1:
            return FunctionType(StructType(fields), self._result.type)
        return FunctionType(fields[0][1] if fields else None, self._result.type)

    def also_giving(self, node: Node) -> "Graph":
        """The same steps, giving a pair: the result, and what one of the `nodes` gives."""
        if node not in self._steps:
            raise ValueError(f"`{self._name}` has no such step: {node!r}.")
        parts = self._result, node._result
        pair = Ref(StructType([part.type for part in parts]), parts[0].vars + parts[1].vars)
        return Graph(self._name, self._parameters, pair, self._born)

    def __str__(self) -> str:
        printer = Printer(self)
        parameters = ", ".join(f"{name}: {ref.type}" for name, ref in self._parameters.items())
        lines = [*map(printer.step, self._steps), f"return {printer.value(self._result)}"]
        return "\n  ".join([f"{self._name}({parameters}):", *lines])

    __repr__ = __str__


def all_steps(graph: Graph) -> list[Node]:
    """The steps to run, with those that bring failed checks to the server."""
    if any(isinstance(node._op, Parameter) for node in graph._steps):
        raise TypeError(
            f"`{graph._name}` uses a value of another federated computation, so it can be "
            "called only inside that one. Pass the value as an argument."
        )
    return graph._steps + graph._check_steps


def input_vars(graph: Graph) -> list[Var]:
    return [var for parameter in graph._parameters.values() for var in parameter.vars]


def output_vars(graph: Graph) -> list[Var]:
    """The leaves of the result, then the counts of failed checks."""
    return [*graph._result.vars, *(failures for _, failures in graph._checks)]


def raise_failed_checks(graph: Graph, failures: list[Any]) -> None:
    """`failures` are the values of the output variables that follow the result."""
    if failures:
        messages = [message for group, _ in graph._checks for message in group]
        numpy = jnp if any(isinstance(x, jax.core.Tracer) for x in failures) else np
        raise_failures(messages, numpy.concatenate(failures))


def all_types(graph: Graph) -> list[Type]:
    return [var.type for var in input_vars(graph)] + [n._result.type for n in graph._steps]


def needs_cohort(graph: Graph) -> bool:
    """Whether the result depends on how many clients there are."""
    gathers = any(isinstance(node._op, Aggregation | Collect) for node in graph._steps)
    results = leaves_of(graph._result.type)
    return gathers or any(map(is_per_client, (*all_types(graph), *results)))


def dependents_of_inputs(graph: Graph) -> set[Var]:
    """The variables whose values depend on the call's arguments or clients."""
    variable = set(input_vars(graph))
    for node in graph._steps:
        if isinstance(node._op, Aggregation | Collect) or not variable.isdisjoint(node._inputs):
            variable.update(node._outputs)
    return variable


def inline(graph: Graph, arguments: Iterable[Ref]) -> Ref:
    """Copies the graph's steps onto these arguments."""
    given = [var for argument in arguments for var in argument.vars]
    names = dict(zip(input_vars(graph), given, strict=True))
    for node in graph._steps:
        if node._serial > graph._born:
            _copy(node, names)
    return graph._result.renamed(names)


def _copy(node: Node, names: dict[Var, Var]) -> Node:
    copy = Node(node._op, [ref.renamed(names) for ref in node._arguments], node._result.type)
    names.update(zip(node._outputs, copy._outputs, strict=True))
    return copy


def ancestors(variables: Iterable[Var]) -> list[Node]:
    found: set[Node] = set()
    pending = {var.node for var in variables}
    while pending:
        found |= pending
        pending = {var.node for node in pending for var in node._inputs} - found
    return sorted(found, key=lambda node: node._serial)


def _merge_moves(result: Ref) -> Ref:
    """Moves each leaf to each placement only once."""
    names: dict[Var, Var] = {}
    moved: dict[tuple[Var, object], Var] = {}
    for original in ancestors(result.vars):
        is_stale = any(var in names for var in original._inputs)
        node = _copy(original, names) if is_stale else original
        if isinstance(node._op, Move):
            route = placement_of(node._result.type), node._op.is_sent
            for source, old, new in zip(
                node._inputs, original._outputs, node._outputs, strict=True
            ):
                if (first := moved.setdefault((source, route), new)) is not new:
                    names[old] = first
    return result.renamed(names)


class Printer:
    """Names each value after the parameter or step that made it."""

    def __init__(self, graph: Graph) -> None:
        self._names: dict[tuple[Var, ...], str] = {}
        self._labels = {node: f"v{i}" for i, node in enumerate(graph._steps)}
        for name, parameter in graph._parameters.items():
            self._register(name, parameter)
        for node, label in self._labels.items():
            self._register(label, node._result)

    def _register(self, path: str, ref: Ref) -> None:
        struct = member_of(ref.type)
        self._names[_shape_key(ref)] = path
        if isinstance(struct, StructType):
            for i, field in enumerate(ref.fields()):
                self._register(field_path(path, struct, i), field)

    def value(self, ref: Ref) -> str:
        struct = member_of(ref.type)
        if ref.vars and _shape_key(ref) in self._names:
            return self._names[_shape_key(ref)]
        assert isinstance(struct, StructType)
        labels = ("" if name is None else f"{printable(name)}=" for name in struct.names)
        fields = (a + self.value(b) for a, b in zip(labels, ref.fields(), strict=True))
        return f"<{','.join(fields)}>"

    def step(self, node: Node) -> str:
        arguments = [self.value(argument) for argument in node._arguments]
        if isinstance(node._op, Local):
            arguments.insert(0, node._op.function.name)
        call = f"{node.name}({', '.join(arguments)})"
        return f"{self._labels[node]}: {node._result.type} = {call}"


def _shape_key(ref: Ref) -> tuple:
    struct = member_of(ref.type)
    return (*ref.vars, struct.names if isinstance(struct, StructType) else None)
