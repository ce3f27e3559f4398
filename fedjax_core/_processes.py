"""Stateful processes: an `initialize` and a `next` whose types fit together."""

from typing import Any, NamedTuple

from ._computation import Computation
from ._types._analysis import match_fields, may_fit, member_of, mismatch, placement_of
from ._types._types import CLIENTS, SERVER, Placement, SequenceType, StructType, Type, contains


class MeasuredProcessOutput(NamedTuple):
    """What one step of a measured process returns."""

    state: Any
    result: Any
    measurements: Any


class IterativeProcess:
    """`initialize()` gives a state. `next(state, ...)` returns the new state, alone or first."""

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        self._initialize, self._next = initialize_fn, next_fn
        name = type(self).__name__
        if self._parameters(initialize_fn, "initialize_fn"):
            raise TypeError(
                f"{name} needs `initialize_fn` to take no argument, "
                f"but it is {initialize_fn.type_signature}."
            )
        if not self._parameters(next_fn, "next_fn"):
            raise TypeError(f"{name} needs `next_fn` to take the state as its first argument.")
        self._check_state(initialize_fn.type_signature.result, "`initialize_fn` returns")
        self._check_state(self._next_state(next_fn.type_signature.result), "`next_fn` returns")

    @property
    def initialize(self) -> Computation:
        return self._initialize

    @property
    def next(self) -> Computation:
        return self._next

    @property
    def state_type(self) -> Type:
        """The type of `next`'s first parameter."""
        return self._parameters(self._next, "next_fn")[0]

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(\n  initialize: {self._initialize.type_signature}\n"
            f"  next: {self._next.type_signature}\n)"
        )

    def _parameters(self, computation: Any, argument: str) -> list[Type]:
        if not isinstance(computation, Computation):
            raise TypeError(
                f"{type(self).__name__} needs `{argument}` to be a computation, but got "
                f"{computation!r}. Decorate it with @fc.federated_computation."
            )
        return [ref.type for ref in computation.graph._parameters.values()]

    def _next_state(self, result: Type) -> Type:
        is_first = (
            isinstance(result, StructType) and len(result) and _feeds(result[0], self.state_type)
        )
        return result[0] if isinstance(result, StructType) and is_first else result

    def _check_state(self, given: Type, source: str) -> None:
        if not _feeds(given, self.state_type):
            problem = f"{type(self).__name__}: the state that {source} does not fit `next_fn`."
            raise mismatch(
                problem,
                self.state_type,
                given,
                "The state keeps one type. federated_zip joins placed fields.",
            )

    def _check_placed(self, type_: Type, placement: Placement, what: str) -> None:
        if placement_of(type_) is not placement:
            problem = f"{type(self).__name__} needs {what} to be at {placement}."
            fix = "Join placed fields with federated_zip; place `()` with federated_value."
            raise mismatch(problem, f"a value at {placement}", type_, fix)


def _feeds(given: Type, declared: Type) -> bool:
    """Whether a value of type `given` can be passed as `declared`, matching fields by name."""
    if declared.is_assignable_from(given):
        return True
    if isinstance(given, StructType) and isinstance(declared, StructType):
        order = match_fields(declared, given._container, given.names)
        return order is not None and all(map(_feeds, (given[i] for i in order), declared))
    is_at_server = placement_of(given) is placement_of(declared) is SERVER
    return may_fit(*(map(member_of, (declared, given)) if is_at_server else (declared, given)))


class MeasuredProcess(IterativeProcess):
    """An iterative process whose `next` returns a `MeasuredProcessOutput`."""

    def _next_state(self, result: Type) -> Type:
        if not isinstance(result, StructType) or result._container.node_data()[0] is not (
            MeasuredProcessOutput
        ):
            problem = f"{type(self).__name__} needs `next_fn` to return a MeasuredProcessOutput."
            fix = "Return fc.MeasuredProcessOutput(state, result, measurements)."
            raise mismatch(problem, "<state,result,measurements>", result, fix)
        return result[0]


class AggregationProcess(MeasuredProcess):
    """`next(state, value)` or `next(state, value, weight)` aggregates values at the clients.

    The state, the result and the measurements are at the server, and the result has the type
    of one client's value, or holds sequences of such values.
    """

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        super().__init__(initialize_fn, next_fn)
        state, *inputs = self._parameters(next_fn, "next_fn")
        if len(inputs) not in (1, 2):
            problem = "AggregationProcess needs `next_fn` to take a value and perhaps a weight."
            raise mismatch(problem, "<state,value> or <state,value,weight>", next_fn.type_signature)
        self._check_placed(state, SERVER, "the state")
        for type_, what in zip(inputs, ("the value", "the weight"), strict=False):
            self._check_placed(type_, CLIENTS, what)
        output = next_fn.type_signature.result
        assert isinstance(output, StructType)
        self._check_placed(output["result"], SERVER, "the result")
        self._check_placed(output["measurements"], SERVER, "the measurements")
        is_sample = contains(member_of(output["result"]), SequenceType)
        if not is_sample and not may_fit(member_of(inputs[0]), member_of(output["result"])):
            problem = "AggregationProcess needs the result to have the type of a client's value."
            raise mismatch(problem, member_of(inputs[0]), member_of(output["result"]))

    @property
    def is_weighted(self) -> bool:
        """Whether `next` takes a weight."""
        return len(self._parameters(self._next, "next_fn")) == 3


class EstimationProcess(IterativeProcess):
    """An iterative process with a `report(state)` that gives its current estimate."""

    def __init__(
        self, initialize_fn: Computation, next_fn: Computation, report_fn: Computation
    ) -> None:
        super().__init__(initialize_fn, next_fn)
        parameters = self._parameters(report_fn, "report_fn")
        if len(parameters) != 1 or not _feeds(self.state_type, parameters[0]):
            problem = "EstimationProcess needs `report_fn` to take the state alone."
            raise mismatch(problem, self.state_type, report_fn.type_signature.parameter)
        self._report = report_fn

    @property
    def report(self) -> Computation:
        return self._report
