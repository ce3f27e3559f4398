"""Rounding to int32 multiples of a fixed step."""

import dataclasses
from collections import OrderedDict
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_positive

from .._factory import (
    AggregationFactory,
    Output,
    check_is_factory,
    create_process,
    factory_class,
    result_type,
)
from .._leaves import cast_to, size_of, tensors
from .._mean import MeanFactory, UnweightedMeanFactory
from .._norms import global_norm
from .._seeds import check_seed, server_key, split_key
from ._chain import Code, Compressor, Link
from ._random import round_randomly

# A little under 2**31, to allow for the rounding of a float32 sum.
_SAFE_TOTAL = 2.1e9


class Discretization(Compressor):
    """What the two discretizations share."""

    step_size: float | Array
    distortion_aggregation_factory: AggregationFactory | None
    _name: ClassVar[str]
    _is_random: ClassVar[bool]
    _disclosure = None  # Whether the result is NaN depends on the clients, without noise.

    def __post_init__(self) -> None:
        check_is_factory("inner_agg_factory", self.inner_agg_factory)
        check_positive(step_size=self.step_size)
        is_traced = isinstance(self.step_size, jax.core.Tracer)
        if not is_traced and not 1e-37 <= self.step_size <= 1e37:
            raise ValueError(f"`step_size` must be from 1e-37 to 1e37, but got {self.step_size}.")
        if isinstance(self.inner, Compressor | MeanFactory | UnweightedMeanFactory):
            name = type(self).__name__
            raise TypeError(
                f"{name} sends integers, but {self.inner!r} needs floats. Nest them the other "
                f"way, as in MeanFactory({name}({self.step_size}, SumFactory()))."
            )
        if (distortion := self.distortion_aggregation_factory) is not None:
            check_is_factory("distortion_aggregation_factory", distortion, unweighted=True)

    def _type_for_inner(self, value_type: fc.Type) -> fc.Type:
        return result_type(_as_integers, value_type)

    def _recode(self, codes: list[Code], value_type: fc.Type) -> list[Code]:
        return [code._replace(entry_bits=32, scale_bits=0) for code in codes]

    def _side_bits(self) -> int:
        distortion = self.distortion_aggregation_factory
        return 32 + (0 if distortion is None else distortion.upload_bits(jnp.float32))

    def _link(self, value_type: fc.Type, inner: Link, population: int | None) -> Link:
        distortion, keeps_distortion = None, False
        if (factory := self.distortion_aggregation_factory) is not None:
            distortion = create_process(factory, jnp.float32, population=population)
            # TFF's state has no place for it, so it gets one only if it has something to keep.
            state_type = distortion.state_type
            assert isinstance(state_type, fc.FederatedType)
            keeps_distortion = bool(tensors(state_type.member))
        size = sum(map(size_of, tensors(value_type)))

        def rescale(integers: ArrayTree, step_size: Array, peak: Array) -> ArrayTree:
            unit = jnp.where(peak < _SAFE_TOTAL, step_size, jnp.nan)
            return jax.tree.map(lambda x: x * unit, cast_to(value_type, integers))

        def mean_squared_error(value: ArrayTree, decoded: ArrayTree) -> Array:
            errors = jax.tree.leaves(jax.tree.map(jnp.subtract, value, decoded))
            return jnp.float32(sum(jnp.sum(jnp.square(x)) for x in errors) / max(size, 1))

        def initialize() -> Any:
            step_size = fc.federated_value(jnp.float32(self.step_size), fc.SERVER)
            state = OrderedDict(step_size=step_size, inner_agg_process=inner.initialize())
            if self._is_random:
                state["key"] = server_key(vars(self)["seed"], self._name)
            if distortion is not None and keeps_distortion:
                state["distortion_process"] = distortion.initialize()
            return state

        def step(state: Any, value: Any, kept: Any, *weight: Any) -> tuple[Output, fc.Value]:
            step_size = fc.federated_broadcast(state.step_size)
            inputs, extra_state = [value, step_size], {}
            if self._is_random:
                extra_state["key"], key = split_key(state.key)
                inputs.append(fc.federated_split_key(key))
            integers, peak = fc.federated_map(_discretize, tuple(inputs))
            output, _ = inner.step(state.inner_agg_process, integers, kept, *weight)
            # The sum of the clients' largest magnitudes bounds every total.
            total = output.result, state.step_size, fc.federated_sum(peak)
            decoded = fc.federated_map(rescale, (integers, step_size, peak))
            measured = OrderedDict({self._name: output.measurements})
            if distortion is not None:
                errors = distortion.next(
                    state.distortion_process if keeps_distortion else distortion.initialize(),
                    fc.federated_map(mean_squared_error, (value, decoded)),
                )
                measured["distortion"] = errors.result
                if keeps_distortion:
                    extra_state["distortion_process"] = errors.state
            state = OrderedDict(
                step_size=state.step_size, inner_agg_process=output.state, **extra_state
            )
            return Output(state, fc.federated_map(rescale, total), measured), decoded

        return Link(initialize, step)


@factory_class
class DeterministicDiscretizationFactory(Discretization):
    """Rounds each entry to the nearest multiple of `step_size`, ties to even, and sums int32.

    The result is NaN if a client holds NaN or Inf, or if the total could overflow int32.

    Attributes:
      step_size: The distance between two levels.
      inner_agg_factory: Aggregates the integers.
      distortion_aggregation_factory: If given, aggregates each client's mean squared error into
        the measurement `distortion`.
    """

    step_size: float | Array
    inner_agg_factory: AggregationFactory
    distortion_aggregation_factory: AggregationFactory | None = None

    _name = "deterministic_discretization"
    _is_random = False


@factory_class
class StochasticDiscretizationFactory(Discretization):
    """Like `DeterministicDiscretizationFactory`, but rounds up or down at random, without bias.

    Attributes:
      seed: Fixes the rounding. By default it comes from fresh entropy.
    """

    step_size: float | Array
    inner_agg_factory: AggregationFactory
    distortion_aggregation_factory: AggregationFactory | None = None
    _: dataclasses.KW_ONLY
    seed: int | None = None

    _name = "stochastic_discretization"
    _is_random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seed(self.seed)


def _as_integers(value: ArrayTree) -> ArrayTree:
    return jax.tree.map(lambda x: x.astype(jnp.int32), value)


@jax.jit
def _discretize(value: ArrayTree, step_size: Array, key: Array | None = None) -> Any:
    """The integers, and a bound on their magnitude that is Inf if an entry is not finite."""
    leaves, tree = jax.tree.flatten(value)
    steps = [x / step_size for x in leaves]
    if key is None:
        rounded = [jnp.round(x) for x in steps]
    else:
        rounded = list(map(round_randomly, steps, jax.random.split(key, len(steps))))
    peak = jnp.ceil(global_norm(value, jnp.inf) / step_size)
    return _as_integers(jax.tree.unflatten(tree, rounded)), peak.astype(jnp.float32)
