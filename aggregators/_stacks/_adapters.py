"""Wrappers that change how a factory is called, or what it reports, and not what it computes."""

import dataclasses
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc

from .._factory import (
    AggregationFactory,
    Output,
    build_process,
    call_text,
    check_is_factory,
    create_process,
    input_types,
    wrap,
)
from .._value_types import check_known_sizes, check_total, named_leaves


def as_weighted_aggregator(unweighted_aggregator: AggregationFactory) -> AggregationFactory:
    """A factory that takes a weight from each client, and ignores it."""
    check_is_factory("unweighted_aggregator", unweighted_aggregator, unweighted=True)
    return _IgnoresWeights(unweighted_aggregator)


@dataclasses.dataclass(frozen=True, repr=False)
class _IgnoresWeights(AggregationFactory):
    inner: AggregationFactory

    @property
    def is_weighted(self) -> bool:
        return True

    @property
    def uses_weights(self) -> bool:
        return False

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        types = input_types(self, value_type, weight_type)
        process = create_process(self.inner, types[0], population=population)
        return build_process(
            process.initialize, lambda state, value, weight: process.next(state, value), types
        )

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        return self.inner.upload_bits(value_type)

    def __repr__(self) -> str:
        return call_text("as_weighted_aggregator", self.inner)


def concat_factory(inner_agg_factory: AggregationFactory) -> AggregationFactory:
    """Gives the inner factory all of a value's leaves as one vector. They must share a dtype."""
    check_is_factory("inner_agg_factory", inner_agg_factory)

    def vector_type(value_type: fc.Type) -> fc.Type:
        named = named_leaves(check_known_sizes(value_type, "concat_factory"))
        leaves: list[Any] = [leaf for _, leaf in named]
        if len({leaf.dtype for leaf in leaves}) != 1:
            raise TypeError(f"concat_factory needs leaves of one dtype, but got {value_type}.")
        return fc.TensorType(leaves[0].dtype, [sum(math.prod(leaf.shape) for leaf in leaves)])

    def step(process: fc.AggregationProcess, state: Any, value: Any, *weight: Any) -> Output:
        state, vector, measured = process.next(state, fc.federated_map(_join, value), *weight)
        check_total(vector, "concat_factory")
        like = fc.constant(0, fc.at_server(value.type_signature.member))
        return Output(state, fc.federated_map(_split, (vector, like)), measured)

    description = call_text("concat_factory", inner_agg_factory)
    return wrap(
        inner_agg_factory, step, inner_type=vector_type, description=description, per_client=True
    )


def _join(value: ArrayTree) -> Array:
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(value)])


def _split(vector: Array, like: ArrayTree) -> ArrayTree:
    leaves, tree = jax.tree.flatten(like)
    pieces = jax.lax.split(vector, [x.size for x in leaves])
    return jax.tree.unflatten(
        tree, [piece.reshape(x.shape) for piece, x in zip(pieces, leaves, strict=True)]
    )


def add_measurements(
    inner_agg_factory: AggregationFactory,
    *,
    client_measurement_fn: Callable[..., Any] | None = None,
    server_measurement_fn: Callable[..., Any] | None = None,
) -> AggregationFactory:
    """Reports further measurements after those of the inner factory.

    Each function is written with intrinsics, and returns a dict of values at the server. A name
    that is already taken is an error.

    Args:
      inner_agg_factory: Does the aggregation. Its measurements must be named, or empty.
      client_measurement_fn: Gets the clients' value and, if the factory is weighted, their weight.
      server_measurement_fn: Gets the result.
    """
    check_is_factory("inner_agg_factory", inner_agg_factory)
    if client_measurement_fn is None and server_measurement_fn is None:
        raise ValueError("Give `client_measurement_fn`, `server_measurement_fn`, or both.")
    inputs = ["value", "weight"] if inner_agg_factory.is_weighted else ["value"]
    _check_parameters("client_measurement_fn", client_measurement_fn, inputs)
    _check_parameters("server_measurement_fn", server_measurement_fn, ["result"])

    def step(process: fc.AggregationProcess, state: Any, *inputs: Any) -> Output:
        state, result, inner = process.next(state, *inputs)
        measured = _add_fields(OrderedDict(), inner, repr(inner_agg_factory))
        if client_measurement_fn is not None:
            _add_fields(measured, client_measurement_fn(*inputs), "`client_measurement_fn`")
        if server_measurement_fn is not None:
            _add_fields(measured, server_measurement_fn(result), "`server_measurement_fn`")
        return Output(state, result, measured)

    description = call_text(
        "add_measurements",
        inner_agg_factory,
        client_measurement_fn=client_measurement_fn,
        server_measurement_fn=server_measurement_fn,
    )
    return wrap(inner_agg_factory, step, description=description, per_client=True)


def _check_parameters(name: str, function: Any, inputs: list[str]) -> None:
    if function is None:
        return
    if not callable(function):
        raise TypeError(f"`{name}` must be a function, but got {function!r}.")
    try:
        inspect.signature(function).bind(*inputs)
    except TypeError:
        raise ValueError(
            f"`{name}` must take ({', '.join(inputs)}), but it takes {inspect.signature(function)}."
        ) from None


def _add_fields(measured: OrderedDict[str, Any], new: Any, source: str) -> OrderedDict[str, Any]:
    if isinstance(new, dict) and not new:
        return measured
    new = fc.federated_zip(new)
    placed = new.type_signature
    is_named = isinstance(placed.member, fc.StructType) and None not in placed.member.names
    if placed.placement is not fc.SERVER or not is_named:
        raise TypeError(
            f"add_measurements needs named values at SERVER from {source}, but got {placed}."
        )
    for name in placed.member.names:
        if name in measured:
            raise ValueError(f"{source} gives the measurement `{name}`, which is already taken.")
        measured[name] = new[name]
    return measured
