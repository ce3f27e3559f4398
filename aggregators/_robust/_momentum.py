"""Momentum that each client keeps from one of its rounds to the next."""

import dataclasses
import math
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_between

from .._checks import check_floating, check_known_sizes
from .._factory import (
    AggregationFactory,
    Disclosure,
    Output,
    Surrounding,
    build_process,
    call_text,
    check_is_factory,
    create_process,
    input_types,
    result_type,
)
from .._leaves import cast_to
from .._memory import check_table_fits
from .._norms import global_norm, widen

_NAME = "client_momentum_factory"


def client_momentum_factory(momentum: float, inner: AggregationFactory) -> AggregationFactory:
    """Each client sends `m = momentum * m + (1 - momentum) * value` (Karimireddy et al., 2021).

    `m` starts at zero and is kept by id, in a table in the state, so `create` needs `population`.
    A client of weight 0, or whose value holds NaN or Inf, keeps its old `m` for its next round.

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
    _disclosure = Disclosure(keeps_client_state=True)

    @property
    def needs_population(self) -> bool:
        return True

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
        process = create_process(self.inner, *types, population=population)

        def table_of(row: ArrayTree) -> ArrayTree:
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (population, *x.shape)), row)

        def initialize() -> Any:
            momenta = fc.federated_map(table_of, fc.constant(0, fc.at_server(row_type)))
            return OrderedDict(momenta=momenta, inner_agg=process.initialize())

        def advance(old: ArrayTree, value: ArrayTree, *weight: Array) -> tuple[ArrayTree, ...]:
            def blend(old: Array, x: Array) -> Array:
                momentum = jnp.asarray(self.momentum, old.dtype)
                return momentum * old + (1 - momentum) * x.astype(old.dtype)

            new = jax.tree.map(blend, old, value)
            counts = jnp.isfinite(global_norm(new, math.inf))
            if self.uses_weights:
                counts &= weight[0] != 0
            kept = jax.tree.map(lambda new, old: jnp.where(counts, new, old), new, old)
            return cast_to(value_type, new), kept

        def step(state: fc.Value, value: fc.Value, *weight: fc.Value) -> Output:
            old = fc.federated_gather(state.momenta)
            sent, kept = fc.federated_map(advance, (old, value, *weight))
            inner_state, result, measurements = process.next(state.inner_agg, sent, *weight)
            momenta = fc.federated_scatter(state.momenta, kept)
            new_state = OrderedDict(momenta=momenta, inner_agg=inner_state)
            return Output(new_state, result, OrderedDict(momentum=measurements))

        return build_process(initialize, step, types)

    def __repr__(self) -> str:
        return call_text(_NAME, self.momentum, self.inner)
