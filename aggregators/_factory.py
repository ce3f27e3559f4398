"""What an aggregation factory is, and how one wraps another."""

import abc
import contextvars
import copy
import dataclasses
import functools
import html
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

import fedjax_core as fc
from fedjax_core._util._checks import check_flags

from ._events import Sampling
from ._releases import Entry, Release, Releases, Unaccounted, holds_mechanism, no_epsilon
from ._turns import Participation, event_of_turns
from ._value_types import check_value_type, check_weight_type

Output = fc.MeasuredProcessOutput

# A factory is accounted before any value is known by tracing it for this type.
_NOMINAL_TYPE = "float32[2]"
_type_is_nominal = contextvars.ContextVar("type_is_nominal", default=False)
_TYPE_ERRORS = TypeError, ValueError, LookupError, AttributeError
_INDENT = 'style="margin:0.2em 0 0 0.6em;padding-left:0.8em;border-left:2px solid #4c78a8"'


class AggregationFactory(abc.ABC):
    """Makes an aggregation process for a type of value. Factories are immutable.

    A subclass that overrides `is_private` and `privacy_event` is a mechanism. It declares that the
    event covers the result and the state of its process, whatever each client sends. The
    declaration does not extend to the `create` of a further subclass.

    To write your own, define `create`. Its process has `next(state, value)`, with a weight as a
    third argument if `is_weighted`, which gives the new state, the result and the measurements. The
    state must keep its type and hold all randomness. The executor, the order of the clients and a
    cohort's empty slots may change nothing beyond rounding. `testing.check_factory` checks this.

    Attributes:
      keeps_client_state: Whether it adds what a client kept from earlier rounds to its value.
      counts_visits: Whether it is a mechanism that ordinary sampling does not help, as when its
        noise is correlated over rounds. A run then accounts it by `participation_event`.
    """

    keeps_client_state = False
    counts_visits = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        declaration = cls.privacy_event
        creates = (vars(base).get("create") for base in cls.__mro__)
        is_labelled = any(getattr(x, "declaration", None) is declaration for x in creates)
        is_abstract = getattr(cls.create, "__isabstractmethod__", False)
        if declaration is not AggregationFactory.privacy_event and not (is_labelled or is_abstract):
            cls.create = _labelling(cls.create, declaration)  # type: ignore[method-assign]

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
        return any(part.needs_population for part in _held(self))

    # Unlike a property, this lets a subclass have an attribute of the same name.
    @functools.cached_property
    def inner_factories(self) -> Sequence["AggregationFactory"]:
        """The factories directly inside it that get the value, and not a weight or a count.

        By default these are all the factories among its attributes.
        """
        return _held(self)

    def check_population(self, population: int) -> None:
        """Raises if a setting, such as an attacker's index, does not suit so many clients."""
        for part in _held(self):
            part.check_population(population)

    def check_cohort(self, num_clients: int) -> None:
        """Raises if a setting, such as a rule's `f`, does not suit a round of so many clients.

        `simulate` and `compare` call it before training.
        """
        for part in _held(self):
            part.check_cohort(num_clients)

    @property
    def is_private(self) -> bool:
        """Whether it is a private mechanism, or has one as an attribute.

        That alone is no guarantee. Training and accounting go by the graph of the process, which
        also shows a mechanism that is held in any other way: see `private_mechanisms`.
        """
        return any(part.is_private for part in _held(self))

    def streams(self, value_type: Any, weight_type: Any = None) -> bool:
        """Whether it folds clients in as they come, and never holds all their values.

        A weighted factory's `weight_type` is float32 by default.
        """
        return traced_round(self, value_type, weight_type).streams

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        """The bits that one client sends in a round: value, weight, scales, indices and counts.

        By default these are the bits of all that its process aggregates. Override it in a factory
        that simulates a shorter code. A weighted factory's `weight_type` is float32 by default.

        A factory that holds a compressor, and is not made by `wrap`, counts as uncompressed unless
        it overrides this. Entries without a code count at their declared dtype.
        """
        return bits_with_parts(self, value_type, weight_type, [])

    def privacy_event(
        self,
        rounds: int,
        *,
        sampling_rate: float,
        sampling: Literal["poisson", "fixed"] = "poisson",
        population: int | None = None,
    ) -> Any:
        """The `dp_accounting.DpEvent` of so many rounds, with their sampling.

        By default it is that of the mechanisms in the process's graph, and a `ValueError` gives
        the reason if no epsilon holds. A mechanism overrides it.

        Nothing checks a mechanism's noise against its event. Raise a `ValueError` for sampling that
        you have not analysed, and note that `"fixed"` usually doubles the sensitivity. For noise
        that dp-accounting does not know, return a subclass of `DpEvent` whose
        `renyi_divergences(orders)` gives the divergences of one release. Such an event gets no
        credit for sampling.

        Args:
          rounds: How many rounds are released.
          sampling_rate: The chance that a given client is in a given round.
          sampling: Under `"poisson"`, or with all clients, neighbouring populations differ by one
            added or removed client. Under `"fixed"` one client is replaced.
          population: The number of clients, which `"fixed"` needs.
        """
        mechanisms = accounted_releases(self, looking_into=self).mechanisms()
        return Sampling(sampling_rate, sampling, population).event_of(mechanisms, rounds)

    def participation_event(self, rounds: int, participation: Participation) -> Any:
        """The `dp_accounting.DpEvent` of so many rounds, for a client with limited turns.

        Neighbouring populations have the same turns, and in one of them that client sends nothing.
        By default it is `privacy_event`: of the client's turns alone if that repeats one round's
        event, and otherwise of all rounds. A mechanism with correlated noise overrides it.
        """
        return event_of_turns(self, rounds, participation)

    def _repr_html_(self) -> str:
        if self.uses_weights:
            facts = ["Weighted."]
        else:
            facts = ["Takes weights, and ignores them." if self.is_weighted else "Unweighted."]
        if self.is_private:
            facts.append("Holds a private mechanism, which alone is no guarantee.")
        if self.needs_population:
            facts.append("Keeps a table by client.")
        return f'<div style="text-align:left">{_stages(self)}<div>{" ".join(facts)}</div></div>'

    @abc.abstractmethod
    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        """The process for one client's unplaced `value_type`.

        A subclass may leave out the parameters that it never uses, as in TFF. It needs `population`
        only to keep a table by client, or to hold a factory that does.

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


def _held(factory: AggregationFactory) -> list[AggregationFactory]:
    """The factories that are its attributes."""
    return [value for value in vars(factory).values() if isinstance(value, AggregationFactory)]


def _stages(factory: AggregationFactory) -> str:
    """HTML: a line for this factory's own settings, and under it the factories that it holds."""
    has_repr = type(factory).__repr__ is not object.__repr__
    text = repr(factory) if has_repr else type(factory).__name__
    parts = list({id(part): part for part in _held(factory)}.values())
    # The longest first, since one part may print inside another.
    for inner in sorted(map(repr, parts), key=len, reverse=True):
        text = text.replace(inner, "…")
    inside = "".join(f"<div {_INDENT}>{_stages(part)}</div>" for part in parts)
    return f"<code>{html.escape(text)}</code>{inside}"


def _labelling(create: Callable[..., Any], declaration: Any) -> Callable[..., Any]:
    """A mechanism's `create`, whose process shows in any graph where it begins and ends."""

    @functools.wraps(create)
    def labelled_create(self: AggregationFactory, *types: Any, **options: Any) -> Any:
        process = create(self, *types, **options)
        if not self.is_private or not isinstance(process, fc.AggregationProcess):
            return process
        parameters: Any = process.next.type_signature.parameter
        value_type = None if _type_is_nominal.get() else parameters[1].member
        release = Release(copy.copy(self), self, value_type)

        def step(*inputs: fc.Value) -> Output:
            output = process.next(*(fc.federated_label(x, Entry(release)) for x in inputs))
            state, result = fc.federated_label((output.state, output.result), release)
            return Output(state, result, output.measurements)

        return fc.AggregationProcess(process.initialize, _next_computation(step, *parameters))

    vars(labelled_create)["declaration"] = declaration
    return labelled_create


def private_mechanisms(
    aggregator: AggregationFactory | fc.IterativeProcess, value_type: Any = None
) -> list[AggregationFactory]:
    """The private mechanisms that the result comes from, by the graph, once for each use.

    Args:
      aggregator: A factory, or a process. For a process that is no aggregation, such as a round of
        training whose `next` has its types, the result is the new state.
      value_type: The type to create a factory's process for. By default, a vector of float32.
    """
    if isinstance(aggregator, AggregationFactory):
        aggregator = _inspected(aggregator, value_type)
    return Releases(aggregator).result_mechanisms()


def accounted_releases(aggregator: Any, looking_into: Any = None) -> Releases:
    """What a factory or a process releases. A `ValueError` says why, if no epsilon holds."""
    if not isinstance(aggregator, AggregationFactory):
        releases = Releases(aggregator)
        releases.check()
        return releases
    doubt = f"`{name_of(aggregator)}` is not known to keep the sensitivity bounded, as "
    try:
        releases = Releases(_inspected(aggregator), looking_into)
    except _TYPE_ERRORS as error:
        raise no_epsilon(
            f"{doubt}it cannot be traced for {_NOMINAL_TYPE}. If it needs another type, give the "
            f"accountant its process, `factory.create(value_type)`.\n  got: {error}"
        ) from error
    is_private = aggregator.is_private or releases.result_mechanisms()
    try:
        if is_private and aggregator.uses_weights:
            raise no_epsilon(
                "it is weighted, and nothing bounds or hides the weights. Use the private factory "
                "without a weighted one around it: it already gives a mean."
            )
        releases.check(doubt if is_private else "")
    except ValueError as error:
        raise ValueError(f"{error}\n  got: {aggregator!r}") from None
    return releases


def value_path(factory: AggregationFactory) -> Iterator[AggregationFactory]:
    """The factory and all that the value passes through inside it, outermost first."""
    yield factory
    for part in factory.inner_factories:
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
    return _inspected(factory, value_type, weight_type).next


def _inspected(
    factory: AggregationFactory, value_type: Any = None, weight_type: Any = None
) -> fc.AggregationProcess:
    if factory.is_weighted and weight_type is None:
        weight_type = jnp.float32
    population = 1 if factory.needs_population else None
    if value_type is not None:
        return create_process(factory, value_type, weight_type, population=population)
    token = _type_is_nominal.set(True)
    try:
        return _inspected(factory, fc.to_type(_NOMINAL_TYPE))
    finally:
        _type_is_nominal.reset(token)


def bits_with_parts(
    factory: AggregationFactory,
    value_type: Any,
    weight_type: Any,
    parts: Sequence[tuple[AggregationFactory, Any, Any]],
) -> int:
    """The bits that its process aggregates, in which these parts count by their `upload_bits`.

    Each part comes with the types of the value and the weight that it is created for.
    """

    def aggregated(*factory_and_types: Any) -> int:
        return fc.communication(traced_round(*factory_and_types)).aggregated

    saved = (aggregated(part, *types) - part.upload_bits(*types) for part, *types in parts)
    return aggregated(factory, check_value_type(value_type), weight_type) - sum(saved)


_Factory = TypeVar("_Factory", bound=type)


@dataclass_transform(frozen_default=True)
def factory_class(cls: _Factory) -> _Factory:
    """Makes a frozen dataclass that prints as it was built."""

    def show(self: Any) -> str:
        settings = (
            (field.name, getattr(self, field.name), field.default)
            for field in dataclasses.fields(self)
        )
        given = {name: value for name, value, default in settings if value is not default}
        return call_text(type(self).__name__, **given)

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

    def placed_step(*inputs: fc.Value) -> Output:
        return Output(*map(at_server, step(*inputs)))

    parameters = initialize_fn.type_signature.result, *map(fc.at_clients, types)
    return fc.AggregationProcess(initialize_fn, _next_computation(placed_step, *parameters))


def _next_computation(step: Callable[..., Output], *parameters: fc.Type) -> fc.Computation:
    """Traces `step` under the names that the parameters of every aggregator have."""

    def weighted(state: fc.Value, value: fc.Value, weight: fc.Value) -> Output:
        return step(state, value, weight)

    def unweighted(state: fc.Value, value: fc.Value) -> Output:
        return step(state, value)

    next_fn: Callable[..., Output] = weighted if len(parameters) == 3 else unweighted
    next_fn.__name__ = "next"
    return fc.federated_computation(next_fn, *parameters)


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
    per_client: bool = False,
) -> AggregationFactory:
    """A factory that runs `step` around the process of `inner`. It is weighted if `inner` is.

    Args:
      inner: The factory that does the rest.
      step: `step(process, state, value, *weight)`, written with intrinsics, returns a
        `fc.MeasuredProcessOutput`. Structs of values at the server are zipped.
      initialize: `initialize(process)` gives the state. By default it is the inner state.
      inner_type: From the type of the value to the type that `inner` gets. By default, the same.
      description: How the factory prints.
      per_client: Declares that `step` changes each client's value alone, and computes its result
        from the inner result, so that the inner epsilon holds. The accountant refuses the factory
        without this, and also if the graph shows otherwise.
    """
    check_is_factory("inner", inner)
    check_flags(per_client=per_client)
    description = description or f"wrap({inner!r}, {getattr(step, '__name__', step)})"
    return _Wrapper(inner, step, initialize, inner_type, description, per_client)


@dataclasses.dataclass(frozen=True, repr=False)
class _Wrapper(Surrounding):
    inner: AggregationFactory
    step: Callable[..., Output]
    initialize: Callable[[fc.AggregationProcess], Any] | None
    inner_type: Callable[[fc.Type], Any] | None
    description: str
    per_client: bool

    @property
    def uses_weights(self) -> bool:
        return self.inner.uses_weights if self.per_client else self.is_weighted

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        inner = self.inner, self._type_for_inner(check_value_type(value_type)), weight_type
        return bits_with_parts(self, value_type, weight_type, [inner])

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        types = input_types(self, value_type, weight_type)
        try:
            return self._create(types, population)
        except _TYPE_ERRORS:
            if not (self.per_client and _type_is_nominal.get()):
                raise
        # It needs values of another structure, and declares that the inner epsilon is its own.
        return create_process(self.inner, *types, population=population)

    def _create(self, types: list[fc.Type], population: int | None) -> fc.AggregationProcess:
        inner_types = self._type_for_inner(types[0]), *types[1:]
        process = create_process(self.inner, *inner_types, population=population)
        initialize = self.initialize or (lambda process: process.initialize())

        def step(*inputs: fc.Value) -> Output:
            state, result, measurements = self.step(process, *inputs)
            if not self.per_client and holds_mechanism(process):
                reason = (
                    f"`{name_of(self)}` is not known to keep the sensitivity bounded. If its step "
                    "changes each client's value alone, declare that with `per_client=True`."
                )
                result = fc.federated_label(at_server(result), Unaccounted(reason))
            return Output(state, result, measurements)

        return build_process(lambda: initialize(process), step, types)

    def _type_for_inner(self, value_type: fc.Type) -> Any:
        return value_type if self.inner_type is None else self.inner_type(value_type)

    def __repr__(self) -> str:
        return self.description
