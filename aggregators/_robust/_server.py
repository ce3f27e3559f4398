"""What the factories that hold all clients share. Those nested directly hold them only once."""

import abc
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_integer
from fedjax_core._util._trees import widen

from .._factory import AggregationFactory, Output, build_process, input_types, name_of
from .._value_types import bytes_of, check_floating, check_known_sizes, check_value_type, tensors
from .._weights import report_weights
from ._rows import Combined, Layout, Rows, saturated

_MOST_FAULTY = 1_000_000


class Collected(NamedTuple):
    """A cohort at the server."""

    rows: Rows
    ids: Array
    weights: tuple[Array, ...]  # One array if the factory is weighted, and otherwise none.


class Applied(NamedTuple):
    """What a step at the server gives."""

    state: Any
    result: Any
    measurements: Any
    weights: Array | None = None  # Of each slot in the result, if a client has a single weight.


class ServerStep(NamedTuple):
    """A factory's work at the server. Only `initialize` is written with intrinsics."""

    initialize: Callable[[], Any]
    apply: Callable[[Any, Collected], Applied]


class ServerFactory(AggregationFactory):
    """Collects the clients' values, and aggregates them at the server."""

    @property
    def _least_clients(self) -> int:
        return 1

    def check_cohort(self, num_clients: int) -> None:
        if 0 < num_clients < self._least_clients:
            raise ValueError(self._too_few(f"has {num_clients}"))

    def _too_few(self, found: str) -> str:
        return (
            f"{self!r} needs at least {self._least_clients} clients, but a round {found}. "
            "Use more clients a round, or a smaller `f`."
        )

    @abc.abstractmethod
    def _server_step(self, layout: Layout, weight_type: Any, population: int | None) -> ServerStep:
        """Its work on a cohort that is already collected."""

    def _bytes_held(self, slots: int, row_bytes: int) -> int:
        """The collected rows, and a working copy."""
        return 2 * slots * row_bytes

    def _layout(self, value_type: fc.Type) -> Layout:
        name = name_of(self)
        if not bytes_of(check_known_sizes(check_floating(value_type, name), name)):
            raise TypeError(f"{name} needs a value with entries, but got {value_type}.")
        return Layout(value_type)

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        value_type, *weight_types = types = input_types(self, value_type, weight_type)
        layout = self._layout(value_type)
        server_step = self._server_step(layout, next(iter(weight_types), None), population)
        least = min(self._least_clients, jnp.iinfo(jnp.int32).max)

        def aggregate(state: Any, collected: fc.Sequence) -> tuple[Any, ...]:
            cohort = self._as_rows(collected)
            count = jnp.sum(cohort.rows.present)
            *output, weights = server_step.apply(state, cohort)
            is_enough = (count == 0) | (count >= least)
            return tuple(output), is_enough, *([] if weights is None else [weights])

        def step(state: fc.Value, value: fc.Value, *weight: fc.Value) -> Output:
            if len(tensors(value_type)) > 1:
                # Joined as each client finishes, the leaves are never stacked on their own.
                value = fc.federated_map(layout.flatten, value)
            ids = fc.federated_client_ids()
            if self.needs_population:
                has_row = fc.federated_map(lambda i: (i >= 0) & (i < population), ids)
                problem = f"{self!r} got a client id that is out of range for {population} clients."
                ids = fc.federated_check(ids, has_row, problem)
            collected = fc.federated_collect((value, ids, *weight))
            output, is_enough, *reported = fc.federated_map(aggregate, (state, collected))
            if least > 1:
                output = fc.federated_check(output, is_enough, self._too_few("had too few"))
            state, result, measurements = output
            result = report_weights(result, *reported) if reported else result
            return Output(state, result, measurements)

        return build_process(server_step.initialize, step, types)

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        """Clients send what they have. All the rest happens at the server."""
        if self.is_weighted and weight_type is None:
            weight_type = jnp.float32
        types = input_types(
            self, self._layout(check_value_type(value_type)).value_type, weight_type
        )
        return 8 * sum(map(bytes_of, types))

    def _as_rows(self, collected: fc.Sequence) -> Collected:
        columns, present = collected.padded()
        if collected.max_length == 0:
            columns, present = jax.tree.map(_one_empty_slot, (columns, present))
        value, ids, *weights = columns
        (values,) = jax.tree.leaves(widen(value))
        values = values.reshape(present.size, -1)
        self._check_fits(values)
        usable = present
        if self.uses_weights:
            present, usable = present & (weights[0] != 0), jnp.isfinite(weights[0])
        return Collected(Rows.of(values, present, usable), ids, tuple(weights))

    def _check_fits(self, values: Array) -> None:
        slots, entries = values.shape
        if jax.export.is_symbolic_dim(slots):
            return
        needed, memory = self._bytes_held(slots, entries * values.itemsize), fc.device_memory()
        if needed > memory:
            raise MemoryError(
                f"{self!r} holds all clients at once, which takes about {needed / 2**30:,.1f} GiB "
                f"for {slots:,} slots of {entries:,} entries, but the device has "
                f"{memory / 2**30:,.1f} GiB. Use fewer clients a round, or a rule that streams, "
                "such as CenteredClippingFactory."
            )


class Pairwise(ServerFactory):
    """Also holds the distances between all clients, their order, and the work of sorting them."""

    def _bytes_held(self, slots: int, row_bytes: int) -> int:
        return super()._bytes_held(slots, row_bytes) + 24 * slots**2


class FaultTolerant(ServerFactory):
    """Is told how many clients may be faulty."""

    f: int
    _least: ClassVar[tuple[int, int]] = 2, 1  # A round needs the first times `f`, plus the second.

    def __post_init__(self) -> None:
        check_integer("f", self.f, 0, _MOST_FAULTY)

    @property
    def _least_clients(self) -> int:
        return max(self._least[0] * int(self.f) + self._least[1], super()._least_clients)


class Rule(ServerFactory):
    """Makes one row of many, and keeps no state."""

    @abc.abstractmethod
    def _combine(self, rows: Rows) -> Combined:
        """The result and the weights. If no row is usable, they are ignored."""

    def _check_slots(self, slots: int) -> None:
        """Raises if a search over so many would take too long."""

    def check_cohort(self, num_clients: int) -> None:
        super().check_cohort(num_clients)
        self._check_slots(num_clients)

    def _server_step(self, layout: Layout, weight_type: Any, population: int | None) -> ServerStep:
        def apply(state: Any, cohort: Collected) -> Applied:
            if not jax.export.is_symbolic_dim(cohort.ids.size):
                self._check_slots(cohort.ids.size)
            return applied(state, self._combine(cohort.rows), cohort.rows, layout)

        return ServerStep(tuple, apply)


def applied(state: Any, combined: Combined, rows: Rows, layout: Layout, **more: Array) -> Applied:
    """A rule's output, with `more` measurements. Without usable rows its result is zeros."""
    row, weights = combined
    result = layout.unflatten(jnp.where(rows.count > 0, saturated(row), 0))
    weights = None if weights is None else jnp.where(rows.usable, weights, 0.0)
    return Applied(state, result, measured(rows, **more), weights)


def measured(rows: Rows, **first: ArrayTree) -> OrderedDict[str, Any]:
    return OrderedDict(**first, non_finite_count=rows.non_finite_count)


def _one_empty_slot(column: Array) -> Array:
    return jnp.zeros((1, *column.shape[1:]), column.dtype)
