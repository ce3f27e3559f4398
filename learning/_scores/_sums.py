"""Metrics as sums, which add up over batches and clients and are divided at the end."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import fedjax_core as fc

from ..models._model import ModelOutput

# A ratio is `(numerator, denominator)`, where `None` stands for the number of examples.
Sums = OrderedDict[str, Any]
_RESERVED = ("loss", "num_examples", "num_batches", "rejected_clients")


def batch_sums(output: ModelOutput, mask: Array) -> Sums:
    """The sums over a batch's real rows."""

    def total(name: str, values: Any) -> Array:
        if jnp.shape(values) != mask.shape:
            raise TypeError(
                f"The metric `{name}` must have one value an example, of shape {mask.shape}, "
                f"but has shape {jnp.shape(values)}."
            )
        return jnp.sum(jnp.where(mask, values, 0), dtype=jnp.result_type(values, jnp.float32))

    sums: Sums = OrderedDict(loss=(total("loss", output.losses), None))
    for name, values in (output.metrics or {}).items():
        if name in _RESERVED:
            raise ValueError(
                f"`{name}` is reported for every model, so a metric needs another name."
            )
        numerators, denominators = values if isinstance(values, tuple) else (values, None)
        sums[name] = (
            total(name, numerators),
            None if denominators is None else total(name, denominators),
        )
    sums.update(num_examples=jnp.sum(mask, dtype=jnp.int32), num_batches=jnp.int32(1))
    return sums


def add_sums(first: Sums, second: Sums) -> Sums:
    return jax.tree.map(jnp.add, first, second)


def ratios(sums: Sums) -> OrderedDict[str, Array]:
    """The metrics. With no examples they are 0, as in TFF, and a run's history has NaN."""

    def divide(numerator: Array, denominator: Array | None) -> Array:
        count = sums["num_examples"] if denominator is None else denominator
        return jnp.where(count == 0, 0, numerator / jnp.where(count == 0, 1, count))

    return OrderedDict((k, divide(*v) if isinstance(v, tuple) else v) for k, v in sums.items())


def pooled(sums: fc.Value) -> fc.Value:
    """The metrics over all the clients' examples, at the server."""
    return fc.federated_map(ratios, fc.federated_sum(sums))
