"""What an aggregation factory is, and how one wraps another."""

import abc
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

import fedjax_core as fc

from ._checks import check_value_type, check_weight_type
from ._display import as_html

Output = fc.MeasuredProcessOutput
FedPart = tuple["AggregationFactory", Any, Any]


class AggregationFactory(abc.ABC):
    """Makes an aggregation process for a type of value. Factories are immutable."""

    @property
    def is_weighted(self) -> bool:
        """Whether its processes take a weight for each client."""
        return False

    @property
    def uses_weights(self) -> bool:
        """Whether weights can affect its result. Under `as_weighted_aggregator` they cannot."""
        return self.is_weighted

    @property
    def needs_population(self) -> bool:
        """Whether it keeps a table by client, so that `create` needs `population`."""
        return any(part.needs_population for part in self._parts())

    def check_population(self, population: int) -> None:
        """Raises if a setting, such as an attacker's index, does not suit so many clients."""
        for part in self._parts():
            part.check_population(population)

    @property
    def is_private(self) -> bool:
        """Whether it holds a differentially private mechanism. That alone is no guarantee."""
        return any(part.is_private for part in self._parts())

    def streams(self, value_type: Any, weight_type: Any = None) -> bool:
        """Whether it folds clients in as they come, and never holds all their values.

        A weighted factory's `weight_type` is float32 by default.
        """
        return traced_round(self, value_type, weight_type).streams

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        """The bits that one client sends in a round: value, weight, scales, indices and counts.

        By default these are the bits of all that its process aggregates. Override it in a factory
        that simulates a shorter code. A weighted factory's `weight_type` is float32 by default.
        """
        bits = _aggregated_bits(self, value_type, weight_type)
        for part, *types in self._fed_parts(check_value_type(value_type), weight_type):
            bits += part.upload_bits(*types) - _aggregated_bits(part, *types)
        return bits

    def privacy_event(
        self,
        rounds: int,
        *,
        sampling_rate: float,
        sampling: Literal["poisson", "fixed"] = "poisson",
        population: int | None = None,
    ) -> Any:
        """The `dp_accounting.DpEvent` of so many rounds, as `PrivacyAccountant.event` gives it.

        It raises a `ValueError` with the reason if no epsilon holds for this factory.
        """
        from .privacy import PrivacyAccountant

        return PrivacyAccountant(
            self, sampling_rate=sampling_rate, sampling=sampling, population=population
        ).event(rounds)

    def _repr_html_(self) -> str:
        return as_html(self)

    def _parts(self) -> list["AggregationFactory"]:
        """The factories nested directly in this one."""
        return [value for value in vars(self).values() if isinstance(value, AggregationFactory)]

    def _value_parts(self) -> list["AggregationFactory"]:
        """The parts that get the value, and not a weight or a measurement."""
        return self._parts()

    def _fed_parts(self, value_type: fc.Type, weight_type: Any) -> list[FedPart]:
        """The parts whose own `upload_bits` count, with the types that they are created for."""
        return []

    @abc.abstractmethod
    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        """The process for one client's unplaced `value_type`.

        Args:
          value_type: Anything that `fc.to_type` accepts.
          weight_type: A scalar type if the factory is weighted, and otherwise `None`.
          population: The number of clients, for factories that keep a table by client.
        """


class Surrounding(AggregationFactory):
    """Passes weights on to `inner`, and so is weighted if that is."""

    inner: AggregationFactory

    @property
    def is_weighted(self) -> bool:
        return self.inner.is_weighted

    @property
    def uses_weights(self) -> bool:
        return self.inner.uses_weights


def value_path(factory: AggregationFactory) -> Iterator[AggregationFactory]:
    """The factory and all that the value passes through inside it, outermost first."""
    yield factory
    for part in factory._value_parts():
        yield from value_path(part)


def create_process(
    factory: AggregationFactory, value_type: Any, weight_type: Any = None, *, population: int | None
) -> fc.AggregationProcess:
    """Calls `create`, which may be written as in TFF: without the parameters that it never uses."""
    types = [value_type] if weight_type is None else [value_type, weight_type]
    takes_it = "population" in inspect.signature(factory.create).parameters
    if population is not None and (takes_it or factory.needs_population):
        return factory.create(*types, population=population)
    return factory.create(*types)


def traced_round(factory: AggregationFactory, value_type: Any, weight_type: Any) -> fc.Computation:
    """The factory's `next`, to be inspected and not run."""
    if factory.is_weighted and weight_type is None:
        weight_type = jnp.float32
    population = 1 if factory.needs_population else None
    return create_process(factory, value_type, weight_type, population=population).next


def _aggregated_bits(factory: AggregationFactory, value_type: Any, weight_type: Any) -> int:
    return fc.communication(traced_round(factory, value_type, weight_type)).aggregated


_Factory = TypeVar("_Factory", bound=type)


@dataclass_transform(frozen_default=True)
def factory_class(cls: _Factory) -> _Factory:
    """Makes a frozen dataclass that prints as it was built."""

    def show(self: Any) -> str:
        settings = (
            (field.name, getattr(self, field.name), field.default)
            for field in dataclasses.fields(self)
        )
        return call_text(cls.__name__, **{k: v for k, v, default in settings if v is not default})

    cls.__repr__ = show  # type: ignore[method-assign, assignment]
    return dataclasses.dataclass(frozen=True, repr=False)(cls)  # type: ignore[return-value]


def call_text(name: str, *arguments: Any, **keywords: Any) -> str:
    """A call as source text. Keywords that are `None` are left out."""
    named = (f"{key}={value!r}" for key, value in keywords.items() if value is not None)
    return f"{name}({', '.join([*map(repr, arguments), *named])})"


def name_of(factory: AggregationFactory) -> str:
    """The class or function that it was built with."""
    return repr(factory).partition("(")[0]


def check_is_factory(name: str, factory: Any, *, unweighted: bool = False) -> None:
    if not isinstance(factory, AggregationFactory):
        is_class = isinstance(factory, type) and issubclass(factory, AggregationFactory)
        fix = f" Did you mean {factory.__name__}()?" if is_class else ""
        raise TypeError(f"`{name}` must be an aggregation factory, but got {factory!r}.{fix}")
    if unweighted and factory.is_weighted:
        raise TypeError(f"`{name}` must be unweighted, but {factory!r} takes weights.")


def input_types(factory: AggregationFactory, value_type: Any, weight_type: Any) -> list[fc.Type]:
    """The checked types of a client's value and, if the factory takes one, its weight."""
    types = [check_value_type(value_type)]
    if factory.is_weighted and weight_type is None:
        raise TypeError(f"{factory!r} is weighted: call create(value_type, weight_type).")
    if not factory.is_weighted and weight_type is not None:
        raise TypeError(f"{factory!r} is unweighted: call create(value_type), with no weight.")
    return types if weight_type is None else [*types, check_weight_type(weight_type)]


def build_process(
    initialize: Callable[[], Any], step: Callable[..., Output], types: list[fc.Type]
) -> fc.AggregationProcess:
    """A process from `step(state, value, *weight)`. Structs of server values are zipped."""

    @fc.federated_computation
    def initialize_fn() -> fc.Value:
        return at_server(initialize())

    def weighted(state: fc.Value, value: fc.Value, weight: fc.Value) -> Output:
        return Output(*map(at_server, step(state, value, weight)))

    def unweighted(state: fc.Value, value: fc.Value) -> Output:
        return Output(*map(at_server, step(state, value)))

    next_fn: Callable[..., Output] = weighted if len(types) == 2 else unweighted
    next_fn.__name__ = "next"
    parameters = initialize_fn.type_signature.result, *map(fc.at_clients, types)
    return fc.AggregationProcess(initialize_fn, fc.federated_computation(next_fn, *parameters))


def result_type(function: Callable[[Any], Any], parameter: Any) -> fc.Type:
    return fc.local_computation(function, parameter).type_signature.result


def at_server(value: Any) -> fc.Value:
    """One value at the server, from a constant or from a struct of values that are there."""
    is_constant = not any(isinstance(leaf, fc.Value) for leaf in jax.tree.leaves(value))
    return fc.federated_value(value, fc.SERVER) if is_constant else fc.federated_zip(value)


def wrap(
    inner: AggregationFactory,
    step: Callable[..., Output],
    *,
    initialize: Callable[[fc.AggregationProcess], Any] | None = None,
    inner_type: Callable[[fc.Type], Any] | None = None,
    description: str | None = None,
) -> AggregationFactory:
    """A factory that runs `step` around the process of `inner`. It is weighted if `inner` is.

    Args:
      inner: The factory that does the rest.
      step: `step(process, state, value, *weight)`, written with intrinsics, returns a
        `fc.MeasuredProcessOutput`. Structs of values at the server are zipped.
      initialize: `initialize(process)` gives the state. By default it is the inner state.
      inner_type: From the type of the value to the type that `inner` gets. By default, the same.
      description: How the factory prints.
    """
    check_is_factory("inner", inner)
    name = getattr(step, "__name__", step)
    return Wrapper(inner, step, initialize, inner_type, description or f"wrap({inner!r}, {name})")


class Disclosure(NamedTuple):
    """What a built-in wrapper lets the server learn, apart from its inner factory's result.

    A factory that has one, as its `_disclosure`, changes each client's value on its own, and
    computes its result from the inner result alone. The privacy accountant trusts no other.
    """

    released: tuple[str, ...] = ()  # Measurements that are taken from clients without noise.
    estimators: tuple[fc.EstimationProcess, ...] = ()  # Fed by all clients, and steer the wrapper.
    keeps_client_state: bool = False  # A client's data in one round affects its later rounds.


@dataclasses.dataclass(frozen=True, repr=False)
class Wrapper(AggregationFactory):
    """What `wrap` makes."""

    inner: AggregationFactory
    step: Callable[..., Output]
    initialize: Callable[[fc.AggregationProcess], Any] | None
    inner_type: Callable[[fc.Type], Any] | None
    description: str
    _disclosure: Disclosure | None = None

    @property
    def is_weighted(self) -> bool:
        return self.inner.is_weighted

    @property
    def uses_weights(self) -> bool:
        return self.is_weighted if self._disclosure is None else self.inner.uses_weights

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        value, *weight = types = input_types(self, value_type, weight_type)
        process = create_process(
            self.inner, self._type_for_inner(value), *weight, population=population
        )
        initialize = self.initialize or (lambda process: process.initialize())
        return build_process(
            lambda: initialize(process), lambda *inputs: self.step(process, *inputs), types
        )

    def _type_for_inner(self, value_type: fc.Type) -> Any:
        return value_type if self.inner_type is None else self.inner_type(value_type)

    def _fed_parts(self, value_type: fc.Type, weight_type: Any) -> list[FedPart]:
        return [(self.inner, self._type_for_inner(value_type), weight_type)]

    def __repr__(self) -> str:
        return self.description
