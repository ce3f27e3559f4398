"""Wrappers that limit the norm of each client's value."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_float32, check_positive

from ._factory import AggregationFactory, Output, call_text, check_is_factory, wrap
from ._means import SUM
from ._norms import clip_by_l2_norm, global_norm
from ._settings import NORMS, check_estimator
from ._value_types import check_floating

Bound = float | Array | fc.EstimationProcess


def clipping_factory(
    clipping_norm: Bound,
    inner_agg_factory: AggregationFactory,
    clipped_count_sum_factory: AggregationFactory | None = None,
) -> AggregationFactory:
    """Scales each client's value down to an L2 norm, over all leaves, of at most `clipping_norm`.

    A value that holds NaN or Inf becomes zeros, and counts as clipped.

    It measures `clipping_norm` and `clipped_count`. The inner measurements are under `clipping`.

    Args:
      clipping_norm: A number, or an estimation process that is fed each client's norm.
      inner_agg_factory: Aggregates the clipped values.
      clipped_count_sum_factory: Counts the clipped clients. By default, `SumFactory()`.
    """
    description = call_text(
        "clipping_factory",
        clipping_norm,
        inner_agg_factory,
        clipped_count_sum_factory=clipped_count_sum_factory,
    )
    return _bounded(
        clip_by_l2_norm,
        ("clipping", "clipped"),
        (clipping_norm, inner_agg_factory, clipped_count_sum_factory),
        description,
    )


def zeroing_factory(
    zeroing_norm: Bound,
    inner_agg_factory: AggregationFactory,
    norm_order: float = math.inf,
    zeroed_count_sum_factory: AggregationFactory | None = None,
) -> AggregationFactory:
    """Replaces a client's value with zeros if its norm is above `zeroing_norm`, or not finite.

    A zeroed client keeps its weight, so it pulls a mean towards zero.

    It measures `zeroing_norm` and `zeroed_count`. The inner measurements are under `zeroing`.

    Args:
      zeroing_norm: A number, or an estimation process that is fed each client's norm.
      inner_agg_factory: Aggregates the values.
      norm_order: 1, 2 or `math.inf`.
      zeroed_count_sum_factory: Counts the zeroed clients. By default, `SumFactory()`.
    """
    if norm_order not in (1, 2, math.inf):
        raise ValueError(f"`norm_order` must be 1, 2 or math.inf, but got {norm_order!r}.")

    def zero_if_large(value: ArrayTree, bound: Array) -> tuple[ArrayTree, Array, Array]:
        norm = global_norm(value, norm_order)
        keep = jnp.isfinite(norm) & (norm <= bound)
        return jax.tree.map(lambda x: jnp.where(keep, x, 0), value), norm, ~keep

    description = call_text(
        "zeroing_factory",
        zeroing_norm,
        inner_agg_factory,
        norm_order=None if norm_order == math.inf else norm_order,
        zeroed_count_sum_factory=zeroed_count_sum_factory,
    )
    return _bounded(
        zero_if_large,
        ("zeroing", "zeroed"),
        (zeroing_norm, inner_agg_factory, zeroed_count_sum_factory),
        description,
    )


def _bounded(
    limit: Callable[[ArrayTree, Array], tuple[ArrayTree, Array, Array]],
    words: tuple[str, str],
    settings: tuple[Bound, AggregationFactory, AggregationFactory | None],
    description: str,
) -> AggregationFactory:
    """`limit(value, bound)` gives the new value, the old norm, and whether it changed the value."""
    (doing, done), (bound, inner, count_factory) = words, settings
    check_is_factory("inner_agg_factory", inner)
    check_is_factory(f"{done}_count_sum_factory", count_factory or SUM, unweighted=True)
    estimator = _as_estimator(f"{doing}_norm", bound)
    counter = (count_factory or SUM).create(jnp.int32)

    def apply(value: ArrayTree, bound: Array) -> tuple[ArrayTree, Array, Array]:
        value, norm, changed = limit(value, bound)
        return value, norm.astype(jnp.float32), changed.astype(jnp.int32)

    apply.__name__ = limit.__name__

    def state_of(*parts: Any) -> Any:
        names = f"{doing}_norm", "inner_agg", f"{done}_count_agg"
        return OrderedDict(zip(names, parts, strict=True))

    def initialize(process: fc.AggregationProcess) -> Any:
        return state_of(estimator.initialize(), process.initialize(), counter.initialize())

    def step(process: fc.AggregationProcess, state: Any, value: Any, *weight: Any) -> Output:
        bound = estimator.report(state[0])
        value, norm, changed = fc.federated_map(apply, (value, fc.federated_broadcast(bound)))
        output = process.next(state[1], value, *weight)
        count = counter.next(state[2], changed)
        measured = {
            doing: output.measurements,
            f"{doing}_norm": bound,
            f"{done}_count": count.result,
        }
        state = state_of(estimator.next(state[0], norm), output.state, count.state)
        return Output(state, output.result, OrderedDict(measured))

    def checked(value_type: fc.Type) -> fc.Type:
        return check_floating(value_type, f"{doing}_factory")

    return wrap(
        inner,
        step,
        initialize=initialize,
        inner_type=checked,
        description=description,
        per_client=True,
    )


def _as_estimator(name: str, bound: Bound) -> fc.EstimationProcess:
    """A fixed bound is an estimate that never moves."""
    if isinstance(bound, fc.EstimationProcess):
        check_estimator(name, bound)
        return bound
    check_positive(**{name: bound})
    check_float32(**{name: bound})
    empty = fc.at_server(())
    return fc.EstimationProcess(
        fc.federated_computation(lambda: fc.federated_value((), fc.SERVER)),
        fc.federated_computation(lambda state, norm: state, empty, NORMS),
        fc.federated_computation(
            lambda state: fc.federated_value(jnp.float32(bound), fc.SERVER), empty
        ),
    )
