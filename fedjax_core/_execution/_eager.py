"""The plain Python loop over clients."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._language._folds import UserFold
from .._language._graph import CHECK, Graph, all_steps, input_vars, output_vars
from .._language._local import placeholders
from .._language._nodes import Aggregation, ClientIds, Collect, Local, Node, Var, evaluate
from .._types._analysis import is_per_client, leaves_of, member_of
from .._types._types import FunctionType, Type
from .._values._arguments import from_outputs, spread, stack_leaf
from .._values._clients import Cohort, is_stacked
from .._xla._loops import loop_style
from ._executor import BaseExecutor, check_optional_integer
from ._lowering import collected, fold_of


class Step(NamedTuple):
    """One step of an eager run."""

    name: str  # The intrinsic.
    function: str | None  # The local function, if the step has one.
    type_signature: FunctionType
    result: Any

    def __str__(self) -> str:
        call = self.name if self.function is None else f"{self.name}({self.function})"
        return f"{call}: {self.type_signature}"


class EagerExecutor(BaseExecutor):
    """Calls each local function in Python, client after client, so `print` and `pdb` work.

    Args:
      num_clients: The number of clients, when no argument fixes it.
      trace: Whether to record the steps.

    Attributes:
      trace: The recorded steps of the latest call. Each has a `name`, `function`,
        `type_signature` and `result`.
    """

    def __init__(self, num_clients: int | None = None, *, trace: bool = False) -> None:
        check_optional_integer("num_clients", num_clients, 0)
        self.num_clients, self._records = num_clients, trace
        self.trace: list[Step] = []

    def __repr__(self) -> str:
        return f"EagerExecutor(num_clients={self.num_clients}, trace={self._records})"

    def _for_nested_calls(self) -> BaseExecutor:
        return _NESTED

    def _run(self, graph: Graph, inputs: list[Any], cohort: Cohort) -> list[Any]:
        run, steps = _Run(cohort), []
        run.store(input_vars(graph), jax.tree.map(jnp.asarray, inputs))
        try:
            with loop_style("python"):
                for node in all_steps(graph):
                    run.step(node)
                    if self._records and node.name != CHECK:
                        steps.append(run.record(node))
        finally:
            self.trace = steps
        types = [*leaves_of(graph._result.type), *(var.type for _, var in graph._checks)]
        return [run.output(var, t) for var, t in zip(output_vars(graph), types, strict=True)]


_NESTED = EagerExecutor()


class _Run:
    """The values of one call. One that may differ by client is a list, in input order."""

    def __init__(self, cohort: Cohort) -> None:
        self._cohort = cohort
        self._slots = cohort.real_slots.tolist()
        self._values: dict[Var, Any] = {}

    def store(self, variables: list[Var], values: list[Any]) -> None:
        for var, value in zip(variables, values, strict=True):
            if is_stacked(value):
                value = [value.unstack(lambda x, slot=slot: x[slot]) for slot in self._slots]
            self._values[var] = value

    def _at_each_client(self, var: Var) -> list[Any]:
        value = self._values[var]
        return value if isinstance(value, list) else [value] * len(self._slots)

    def _rows(self, variables: Any) -> list[list[Any]]:
        columns = [self._at_each_client(var) for var in variables]
        return [[column[i] for column in columns] for i in range(len(self._slots))]

    def step(self, node: Node) -> None:
        op = node._op
        if isinstance(op, ClientIds):
            ids = jnp.asarray(self._cohort.client_ids())
            outputs: list[Any] = [[ids[slot] for slot in self._slots]]
        elif isinstance(op, Collect):
            columns = [self.output(var, var.type, per_client=True) for var in node._inputs]
            order = jnp.array(self._slots + [0] * (self._cohort.capacity - len(self._slots)), int)
            rows = [jnp.asarray(column.leaves[0])[order] for column in columns]
            outputs = [collected(node, rows, len(self._slots))]
        elif isinstance(op, Aggregation):
            outputs = self._aggregate(node)
        elif isinstance(op, Local) and is_per_client(node._result.type):
            results = []
            with op.function.in_python() as run:
                for slot, leaves in zip(self._slots, self._rows(node._inputs), strict=True):
                    with self._blaming(slot, op.function.name):
                        results.append(run(leaves))
            outputs = [[result[i] for result in results] for i in range(len(node._outputs))]
        elif isinstance(op, Local):
            with op.function.in_python() as run:
                outputs = run([self._values[var] for var in node._inputs])
        else:
            outputs = evaluate(node, [self._values[var] for var in node._inputs])
        self._values.update(zip(node._outputs, outputs, strict=True))

    def _aggregate(self, node: Node) -> list[Any]:
        value = node._arguments[0]
        rows = self._rows(value.vars)
        member = rows[0] if rows else placeholders(member_of(value.type), itertools.repeat(0))
        fold = fold_of(node, member, self._values)
        if fold.terms is not None and rows:
            # Summed at once, as rounding error would build up client after client.
            columns = zip(*map(fold.terms, rows), strict=True)
            return fold.report([jnp.stack(x).sum(0, dtype=x[0].dtype) for x in columns])
        if not isinstance(node._op, UserFold):
            return fold.report(functools.reduce(fold.accumulate, rows, fold.zero))
        state = fold.zero
        with node._op.accumulate.in_python() as accumulate:
            for slot, leaves in zip(self._slots, rows, strict=True):
                with self._blaming(slot, node._op.accumulate.name):
                    state = accumulate([*state, *leaves])
        return fold.report(state)

    @contextlib.contextmanager
    def _blaming(self, slot: int, function: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            where = f"in `{function}` at client {self._cohort.client_ids()[slot]}"
            if len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (f"{error.args[0]} ({where})",)
            else:
                error.add_note(f"Raised {where}.")
            raise

    def output(self, var: Var, type_: Type, per_client: bool = False) -> Any:
        """A variable's value, in the form in which a call returns that type."""
        if not (per_client or is_per_client(type_)):
            return self._values[var]
        stacked = stack_leaf(member_of(type_), self._at_each_client(var), "the result")
        return jax.tree.map(jnp.asarray, spread(stacked, self._cohort))

    def record(self, node: Node) -> Step:
        leaves = (self.output(var, var.type) for var in node._result.vars)
        function = node._op.function.name if isinstance(node._op, Local) else None
        result = from_outputs(node._result.type, leaves, self._cohort)
        return Step(node.name, function, node.type_signature, result)
