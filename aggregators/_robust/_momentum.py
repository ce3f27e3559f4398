"""Momentum that each client keeps from one of its rounds to the next."""

import dataclasses
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_between
from fedjax_core._util._trees import all_finite, cast_like, select, widen

from .._factory import (
    AggregationFactory,
    Output,
    Surrounding,
    call_text,
    check_is_factory,
    input_types,
    result_type,
    wrap,
)
from .._value_types import check_floating, check_known_sizes, check_table_fits

_NAME = "client_momentum_factory"


def client_momentum_factory(momentum: float, inner: AggregationFactory) -> AggregationFactory:
    """Each client sends `m = momentum * m + (1 - momentum) * value` (Karimireddy et al., 2021).

    `m` starts at zero and is kept by id, in a table in the state, so `create` needs `population`.
    A client of weight 0, or whose value holds NaN or Inf, keeps its old `m` for its next round.

    Put it outside bucketing, and outside an attack that should see the momenta. A value that holds
    NaN or Inf is passed on to `inner`. The inner measurements are under `momentum`.

    Args:
      momentum: From 0 up to, but not including, 1.
      inner: Aggregates the momenta.
    """
    check_between(0, 1, "[)", momentum=momentum)
    check_is_factory("inner", inner)
    return _Momentum(momentum, inner)


@dataclasses.dataclass(frozen=True, repr=False)
class _Momentum(Surrounding):
    momentum: float
    inner: AggregationFactory

    needs_population = True
    keeps_client_state = True

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        return self.inner.upload_bits(value_type, weight_type)  # The table stands for clients' own.

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        value_type, *_ = types = input_types(self, value_type, weight_type)
        row_type = result_type(widen, check_known_sizes(check_floating(value_type, _NAME), _NAME))
        if population is None:
            raise TypeError(
                f"{_NAME} keeps a momentum for each client, so it needs their number: "
                "call create(..., population=n)."
            )
        check_table_fits(_NAME, population, row_type, "Use fewer clients, or server momentum.")

        def table_of(row: ArrayTree) -> ArrayTree:
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (population, *x.shape)), row)

        def initialize(process: fc.AggregationProcess) -> Any:
            momenta = fc.federated_map(table_of, fc.constant(0, fc.at_server(row_type)))
            return OrderedDict(momenta=momenta, inner_agg=process.initialize())

        def advance(old: ArrayTree, value: ArrayTree, *weight: Array) -> tuple[ArrayTree, ...]:
            def blend(old: Array, x: Array) -> Array:
                momentum = jnp.asarray(self.momentum, old.dtype)
                return momentum * old + (1 - momentum) * x.astype(old.dtype)

            new = jax.tree.map(blend, old, value)
            counts = all_finite(new)
            if self.uses_weights:
                counts &= weight[0] != 0
            return cast_like(new, value), select(counts, new, old)

        def step(process: fc.AggregationProcess, state: Any, value: Any, *weight: Any) -> Output:
            old = fc.federated_gather(state.momenta)
            sent, kept = fc.federated_map(advance, (old, value, *weight))
            inner_state, result, measurements = process.next(state.inner_agg, sent, *weight)
            momenta = fc.federated_scatter(state.momenta, kept)
            new_state = OrderedDict(momenta=momenta, inner_agg=inner_state)
            return Output(new_state, result, OrderedDict(momentum=measurements))

        factory = wrap(self.inner, step, initialize=initialize, per_client=True)
        return factory.create(*types, population=population)

    def __repr__(self) -> str:
        return call_text(_NAME, self.momentum, self.inner)
