"""The plain sum, and means as a sum of values over a sum of weights."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_flags
from fedjax_core._util._trees import widen

from ._factory import (
    AggregationFactory,
    Output,
    bits_with_parts,
    build_process,
    check_is_factory,
    create_process,
    factory_class,
    input_types,
    result_type,
    value_path,
)
from ._value_types import cast_to, check_floating, check_total, check_value_type
from ._weights import report_equal_weights, report_weights


@factory_class
class SumFactory(AggregationFactory):
    """Adds up the clients' values. Its state and measurements are empty.

    Integers wrap around if their dtype cannot hold the total.
    """

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        def step(state: fc.Value, value: fc.Value) -> Output:
            return Output(state, fc.federated_sum(value), ())

        return build_process(tuple, step, input_types(self, value_type, weight_type))


SUM = SumFactory()


class _Mean(AggregationFactory):
    """What the two means share."""

    value_sum_factory: AggregationFactory | None
    no_nan_division: bool

    @property
    def inner_factories(self) -> Sequence[AggregationFactory]:
        return [self.value_sum_factory or SUM]

    def _bits(
        self, value_type: Any, weight_type: Any, divisors: AggregationFactory | None, summand: Any
    ) -> int:
        """Half precision is summed in float32, but is sent as it is declared."""
        declared, values = check_value_type(value_type), self.value_sum_factory or SUM
        wide = result_type(widen, declared)
        sums = (self.value_sum_factory, wide), (divisors, summand)
        given = [(part, type_, None) for part, type_ in sums if part is not None]
        bits = bits_with_parts(self, declared, weight_type, given)
        if wide == declared:
            return bits
        try:
            return bits - values.upload_bits(wide) + values.upload_bits(declared)
        except TypeError:
            return bits  # The sum needs leaves of one dtype, so the wide ones are what is sent.

    def _check_settings(self, divisor: str) -> None:
        for name in ("value_sum_factory", divisor):
            if getattr(self, name) is not None:
                check_is_factory(name, getattr(self, name), unweighted=True)
        check_flags(no_nan_division=self.no_nan_division)

    def _value_sum(self, value_type: fc.Type, population: int | None) -> fc.AggregationProcess:
        check_floating(value_type, type(self).__name__, jnp.inexact)
        summed = result_type(widen, value_type)
        return create_process(self.value_sum_factory or SUM, summed, population=population)

    def _divide(self, total: fc.Value, divisor: fc.Value, value_type: fc.Type) -> fc.Value:
        def divide(total: ArrayTree, divisor: Array) -> ArrayTree:
            def mean(x: Array) -> Array:
                by = divisor.astype(x.dtype)
                if not self.no_nan_division:
                    return x / by
                return jnp.where(divisor == 0, 0, x / jnp.where(divisor == 0, 1, by))

            return cast_to(value_type, jax.tree.map(mean, total))

        who = type(self).__name__
        return fc.federated_map(divide, (check_total(total, who), check_total(divisor, who)))


@factory_class
class MeanFactory(_Mean):
    """The weighted mean. A client of weight 0 has no effect, even if it sends NaN.

    It takes floats only, so sum any counters separately.

    Attributes:
      value_sum_factory: Sums each value times its weight. By default, `SumFactory()`.
      weight_sum_factory: Sums the weights. By default, `SumFactory()`.
      no_nan_division: Whether a total weight of 0 gives 0, and not NaN or Inf.
    """

    value_sum_factory: AggregationFactory | None = None
    weight_sum_factory: AggregationFactory | None = None
    no_nan_division: bool = False

    def __post_init__(self) -> None:
        self._check_settings("weight_sum_factory")
        for part in (*value_path(self), *value_path(self.weight_sum_factory or SUM)):
            if part.keeps_client_state:
                raise ValueError(
                    "Inside MeanFactory, client momentum or error feedback cannot see the weights, "
                    "so a client of weight 0 would send what it kept and move the mean. Put it "
                    "outside, as in ErrorFeedbackFactory(TopKFactory(0.01, MeanFactory()))."
                )

    @property
    def is_weighted(self) -> bool:
        return True

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        value_type, weight_type = types = input_types(self, value_type, weight_type)
        values = self._value_sum(value_type, population)
        summand, weights = self._weight_sum(weight_type, population)

        def initialize() -> Any:
            return OrderedDict(
                value_sum_process=values.initialize(), weight_sum_process=weights.initialize()
            )

        def step(state: fc.Value, value: fc.Value, weight: fc.Value) -> Output:
            value = report_weights(value, weight)
            total = values.next(state.value_sum_process, fc.federated_map(_weigh, (value, weight)))
            divisor = weights.next(state.weight_sum_process, fc.federated_map(summand, weight))
            return Output(
                OrderedDict(value_sum_process=total.state, weight_sum_process=divisor.state),
                self._divide(total.result, divisor.result, value_type),
                OrderedDict(mean_value=total.measurements, mean_weight=divisor.measurements),
            )

        return build_process(initialize, step, types)

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        weight = fc.to_type(jnp.float32 if weight_type is None else weight_type)
        summand, _ = self._weight_sum(weight, 1)
        return self._bits(value_type, weight, self.weight_sum_factory, result_type(summand, weight))

    def _weight_sum(
        self, weight_type: fc.Type, population: int | None
    ) -> tuple[Callable[[Array], Array], fc.AggregationProcess]:
        """What a client makes of its weight, and the process that sums that."""

        def summing(summand: Callable[[Array], Array]) -> Any:
            factory, type_ = self.weight_sum_factory or SUM, result_type(summand, weight_type)
            return summand, create_process(factory, type_, population=population)

        # A plain sum of narrow or integer weights could wrap around, so it is taken in floats. A
        # given factory gets the weights as they are, if it takes their type.
        if self.weight_sum_factory is not None:
            with contextlib.suppress(TypeError):
                return summing(widen)
        return summing(_as_float)


@factory_class
class UnweightedMeanFactory(_Mean):
    """The mean in which every client counts once.

    Attributes:
      value_sum_factory: Sums the values. By default, `SumFactory()`.
      count_sum_factory: Sums an int32 1 from each client. By default, `SumFactory()`.
      no_nan_division: Whether a round without clients gives 0, and not NaN.
    """

    value_sum_factory: AggregationFactory | None = None
    count_sum_factory: AggregationFactory | None = None
    no_nan_division: bool = False

    def __post_init__(self) -> None:
        self._check_settings("count_sum_factory")

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        types = input_types(self, value_type, weight_type)
        values = self._value_sum(types[0], population)
        counts = create_process(self.count_sum_factory or SUM, jnp.int32, population=population)

        def step(state: fc.Value, value: fc.Value) -> Output:
            total = values.next(state[0], fc.federated_map(widen, report_equal_weights(value)))
            count = counts.next(state[1], fc.federated_value(jnp.int32(1), fc.CLIENTS))
            return Output(
                (total.state, count.state),
                self._divide(total.result, count.result, types[0]),
                OrderedDict(mean_value=total.measurements, mean_count=count.measurements),
            )

        return build_process(lambda: (values.initialize(), counts.initialize()), step, types)

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        return self._bits(value_type, weight_type, self.count_sum_factory, fc.to_type(jnp.int32))


def _as_float(weight: Array) -> Array:
    return weight.astype(jnp.promote_types(weight.dtype, jnp.float32))


def _weigh(value: ArrayTree, weight: Array) -> ArrayTree:
    counts = weight != 0
    return jax.tree.map(lambda x: _scale(x, weight, counts), widen(value))


@jax.jit
def _scale(x: Array, weight: Array, counts: Array) -> Array:
    """It is jitted so that leaves of one shape share a trace."""
    # Finite values stay in the product, so that the gradient in a weight of 0 is right.
    return jnp.where(counts | jnp.isfinite(x), x, 0) * weight.astype(x.dtype)
