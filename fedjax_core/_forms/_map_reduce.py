"""One round as unplaced parts, which any MapReduce system can drive, and the way back."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .._computation import Computation, federated_computation, local_computation
from .._execution._lowering import fixed_size_fold
from .._language._aggregations import (
    federated_aggregate,
    federated_secure_modular_sum,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
)
from .._language._folds import UserFold
from .._language._graph import (
    Graph,
    Printer,
    all_steps,
    all_types,
    dependents_of_inputs,
    output_vars,
    raise_failed_checks,
)
from .._language._intrinsics import federated_broadcast, federated_client_ids, federated_map
from .._language._local import placeholders, wide_enough_for
from .._language._nodes import Aggregation, ClientIds, Collect, Fold, Move, Node, Ref, Var, evaluate
from .._language._value import Value, join, unplaced
from .._types._analysis import is_per_client, leaves_of, may_fit, member_of, placement_of
from .._types._types import CLIENTS, StructType, TensorType, Type, at_clients, at_server
from .._values._conversion import from_leaves, to_leaves


@dataclasses.dataclass(frozen=True)
class MapReduceForm:
    """The parts of a round, each a local computation with declared types.

    Attributes:
      prepare: From the state to what is broadcast.
      work: `work(data, broadcast)` gives a client's four parts: one to accumulate, and one for
        each secure sum, in the order below. If the round uses client ids, as
        `federated_split_key` does, the client's int32 id is a third argument.
      zero: Gives the empty accumulator.
      accumulate: Adds the first part of a client's work to an accumulator.
      merge: Joins two accumulators.
      report: From the last accumulator to the aggregate.
      secure_sum_bitwidth: Gives the bit widths of the second part.
      secure_sum_max_input: Gives the largest inputs of the third part.
      secure_modular_sum_modulus: Gives the moduli of the fourth part.
      update: `update(state, (aggregate, *the three secure sums))` gives the round's result.
    """

    prepare: Computation
    work: Computation
    zero: Computation
    accumulate: Computation
    merge: Computation
    report: Computation
    secure_sum_bitwidth: Computation
    secure_sum_max_input: Computation
    secure_modular_sum_modulus: Computation
    update: Computation

    def __post_init__(self) -> None:
        for name, part in vars(self).items():
            if not isinstance(part, Computation) or part._graph is None:
                raise TypeError(
                    f"MapReduceForm needs `{name}` to be a local computation with declared "
                    f"types, but got {part!r}."
                )

    def __str__(self) -> str:
        return "\n".join(f"{name}: {part.type_signature}" for name, part in vars(self).items())


def from_map_reduce_form(form: MapReduceForm) -> Computation:
    """The federated computation of `(state, data)` that runs these parts."""
    (state_type,), (data_type, *others) = (
        form.prepare._declared.values(),
        form.work._declared.values(),
    )

    def map_reduce(state: Value, data: Value) -> Any:
        broadcast = federated_broadcast(federated_map(form.prepare, (state,)))
        ids = [federated_client_ids()] if len(others) == 2 else []
        plain, *secure = federated_map(form.work, (data, broadcast, *ids))
        totals = (
            federated_aggregate(plain, form.zero(), form.accumulate, form.merge, form.report),
            federated_secure_sum_bitwidth(secure[0], form.secure_sum_bitwidth()),
            federated_secure_sum(secure[1], form.secure_sum_max_input()),
            federated_secure_modular_sum(secure[2], form.secure_modular_sum_modulus()),
        )
        return _unzip_state(federated_map(form.update, (state, totals)), state_type)

    return federated_computation(map_reduce, at_server(state_type), at_clients(data_type))


def _unzip_state(result: Value, state_type: Type) -> Any:
    """A result that starts with the new state is a struct of placed values, as a process's is."""
    struct = member_of(result.type_signature)
    if isinstance(struct, StructType) and len(struct) > 1 and may_fit(state_type, struct[0]):
        return jax.tree.unflatten(struct._container, list(result))
    return result


_SECURE = ("federated_secure_sum_bitwidth", "federated_secure_sum", "federated_secure_modular_sum")


def to_map_reduce_form(computation: Computation) -> MapReduceForm:
    """The unplaced parts of a round that broadcasts once and then aggregates.

    The form's state is the computation's parameter at the server, and its data the one at the
    clients. Several of either kind, or none, make a tuple.

    Raises:
      ValueError: If the round has a broadcast dependent on an aggregate, returns a value at the
        clients, or collects or reduces in order.
    """
    graph = computation.graph
    _check_one_stage(graph)
    with wide_enough_for(StructType(map(unplaced, all_types(graph)))):
        return _Slicer(graph).form()


def _check_one_stage(graph: Graph) -> None:
    def refuse(problem: str, *nodes: Node) -> ValueError:
        where = "".join(f"\n  {Printer(graph).step(node)}" for node in nodes)
        return ValueError(f"`{graph._name}` has no MapReduce form: {problem}{where}")

    if any(placement_of(leaf) is CLIENTS for leaf in leaves_of(graph._result.type)):
        raise refuse(f"it returns a value at CLIENTS, in {graph._result.type}.")
    variable = dependents_of_inputs(graph)
    aggregate_behind: dict[Node, Node] = {}
    for node in graph._steps:
        op = node._op
        earlier = next(filter(None, (aggregate_behind.get(v.node) for v in node._inputs)), None)
        if earlier and isinstance(op, Move) and placement_of(node._result.type) is CLIENTS:
            raise refuse("it has a broadcast dependent on aggregate.", earlier, node)
        if isinstance(op, Collect) or (isinstance(op, UserFold) and op.merge is None):
            raise refuse(f"{node.name} has no accumulator that groups could merge.", node)
        if isinstance(op, Aggregation):
            if any(var in variable for ref in node._arguments[1:] for var in ref.vars):
                raise refuse("an aggregation's zero or bound is not a constant.", node)
            earlier = node
        if earlier:
            aggregate_behind[node] = earlier


class _Slicer:
    """Each part computes some variables of the graph from others."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._steps = graph, all_steps(graph)
        at_clients: dict[bool, list[Ref]] = {True: [], False: []}
        for name, ref in graph._parameters.items():
            kinds = {placement_of(leaf) is CLIENTS for leaf in leaves_of(ref.type) or [ref.type]}
            if len(kinds) > 1 or (
                True in kinds and not all(is_per_client(v.type) for v in ref.vars)
            ):
                raise ValueError(
                    f"`{graph._name}` has no MapReduce form: `{name}` is {ref.type}, which is "
                    "neither the server's state nor each client's own data."
                )
            at_clients[kinds.pop()].append(ref)
        self._state, self._data = (
            refs[0] if len(refs) == 1 else _group(refs)
            for refs in (at_clients[False], at_clients[True])
        )
        aggregations = [node for node in self._steps if isinstance(node._op, Aggregation)]
        self._plain = [node for node in aggregations if node.name not in _SECURE]
        self._secure = [[node for node in aggregations if node.name == name] for name in _SECURE]

    def form(self) -> MapReduceForm:
        used = {var for node in self._steps for var in node._inputs} & dependents_of_inputs(
            self._graph
        )
        moves = (
            n
            for n in self._steps
            if isinstance(n._op, Move) and placement_of(n._result.type) is CLIENTS
        )
        broadcast = _group(Ref(v.type, (v,)) for n in moves for v in n._outputs if v in used)
        groups = [self._plain, *self._secure]
        uploads = _group(_group(node._arguments[0] for node in nodes) for nodes in groups)
        totals = _group(_group(node._result for node in nodes) for nodes in groups)
        ids = [node._result for node in self._steps if isinstance(node._op, ClientIds)]

        def prepare(state: Any) -> Any:
            return self._compute(broadcast, [(self._state, state)])

        def work(data: Any, received: Any, client_id: Any = None) -> Any:
            given = [(self._data, data), (broadcast, received), *((ref, client_id) for ref in ids)]
            return self._compute(uploads, given)

        def update(state: Any, aggregates: Any) -> Any:
            values = _known([(self._state, state), (totals, aggregates)])
            for node in itertools.chain(*self._secure):  # Whoever sums them checks them.
                values[node._outputs[-1]] = jnp.zeros(len(node._op.checks), jnp.int32)
            outputs = self._evaluate(output_vars(self._graph), values)
            size = len(self._graph._result.vars)
            raise_failed_checks(self._graph, outputs[size:])
            return from_leaves(unplaced(self._graph._result.type), outputs[:size])

        def settings(nodes: list[Node]) -> Computation:
            bounds = _group(node._arguments[1] for node in nodes)
            return local_computation(lambda: self._compute(bounds, []))

        state, data, sent = (unplaced(ref.type) for ref in (self._state, self._data, broadcast))
        bitwidth, max_input, modulus = map(settings, self._secure)
        return MapReduceForm(
            prepare=local_computation(prepare, state),
            work=local_computation(work, data, sent, *[TensorType(jnp.int32)][: len(ids)]),
            **self._accumulation(uploads.fields()[0], totals.fields()[0]),
            secure_sum_bitwidth=bitwidth,
            secure_sum_max_input=max_input,
            secure_modular_sum_modulus=modulus,
            update=local_computation(update, state, unplaced(totals.type)),
        )

    def _accumulation(self, uploads: Ref, totals: Ref) -> dict[str, Computation]:
        """All plain aggregations as one, whose accumulator has a tuple of arrays for each."""

        def fold(node: Node) -> Fold:
            member = placeholders(member_of(node._arguments[0].type), itertools.repeat(1))
            settings = node._inputs[len(member) :]
            values = dict(zip(settings, self._evaluate(settings, {}), strict=True))
            return fixed_size_fold(node, member, values)

        folds = [fold(node) for node in self._plain]

        @local_computation
        def zero() -> Any:
            return tuple(tuple(fold.zero) for fold in folds)

        def accumulate(accumulator: Any, value: Any) -> Any:
            fields = zip(uploads.fields(), value, strict=True)
            members = (to_leaves(unplaced(ref.type), part, "value") for ref, part in fields)
            parts = zip(folds, accumulator, members, strict=True)
            return tuple(tuple(fold.accumulate(list(a), x)) for fold, a, x in parts)

        def merge(first: Any, second: Any) -> Any:
            parts = zip(folds, first, second, strict=True)
            return tuple(tuple(f.merge(list(a), list(b))) for f, a, b in parts if f.merge)

        def report(accumulator: Any) -> Any:
            parts = zip(folds, accumulator, strict=True)
            return from_leaves(
                unplaced(totals.type), [x for f, a in parts for x in f.report(list(a))]
            )

        state = zero.type_signature.result
        return {
            "zero": zero,
            "accumulate": local_computation(accumulate, state, unplaced(uploads.type)),
            "merge": local_computation(merge, state, state),
            "report": local_computation(report, state),
        }

    def _compute(self, wanted: Ref, given: list[tuple[Ref, Any]]) -> Any:
        return from_leaves(unplaced(wanted.type), self._evaluate(wanted.vars, _known(given)))

    def _evaluate(self, wanted: Iterable[Var], values: dict[Var, Any]) -> list[Any]:
        """Runs just the steps that lie between `values` and `wanted`."""
        wanted = list(wanted)
        missing, needed = set(wanted) - values.keys(), []
        for node in reversed(self._steps):
            if isinstance(node._op, Move):  # Leaf by leaf, as only some may have been sent.
                pairs = zip(node._inputs, node._outputs, strict=True)
                missing |= {source for source, var in pairs if var in missing} - values.keys()
                needed.append(node)
            elif not missing.isdisjoint(node._outputs):
                missing |= set(node._inputs) - values.keys()
                needed.append(node)
        for node in reversed(needed):
            outputs = evaluate(node, [values.get(var) for var in node._inputs])
            for var, output in zip(node._outputs, outputs, strict=True):
                values.setdefault(var, output)
        return [values[var] for var in wanted]


def _group(refs: Iterable[Ref]) -> Ref:
    refs = list(refs)
    return join(StructType([ref.type for ref in refs]), refs)


def _known(given: list[tuple[Ref, Any]]) -> dict[Var, Any]:
    return {
        var: leaf
        for ref, value in given
        for var, leaf in zip(ref.vars, to_leaves(unplaced(ref.type), value, "value"), strict=True)
    }
