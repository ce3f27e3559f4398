"""Sparse updates: of an embedding table, a client gets and sends only the rows that it touches."""

import dataclasses
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core._util._checks import check_integer
from fedjax_core._util._trees import any_key, widen
from fedjax_core._xla._lookups import SomeRows, call_on_rows, rows_read
from fedjax_core._xla._masking import short_batches

from ..models._adapter import by_path
from ..models._model import Model, ModelOutput, ModelWeights, as_output, as_weights
from ..models._paths import chosen, completed, excluding, including, path_name

_BATCH = 128


class Rows(NamedTuple):
    """Some rows of a table. An unused place has the table's size as its index."""

    indices: Array
    values: Array


def row_limits(model: Model, sparse: Any, local: Collection[str]) -> dict[str, int]:
    """For the path of each table, the most rows that one client gets."""
    if sparse is None:
        return {}
    if not isinstance(sparse, Mapping):
        raise TypeError(
            "`sparse` must map the path of each table to the most rows that one client touches, "
            f"as in {{'items': 64}}, but got {sparse!r}."
        )
    arrays, limits = by_path(excluding(as_weights(model._shapes).trainable, local)), {}
    for pattern, rows in sparse.items():
        rows = check_integer(f"sparse[{pattern!r}]", rows, 1)
        for name in sorted(chosen(arrays, pattern, "sparse")):
            if not arrays[name].shape:
                raise ValueError(f"`sparse` has `{name}`, which is one number and has no rows.")
            limits[name] = min(rows, len(arrays[name]))
    return limits


def _at_tables(function: Any, trainable: Any, tables: Collection[str]) -> Any:
    """Replaces each table by `function(name, table)`."""
    return jax.tree.map_with_path(
        lambda path, x: function(path_name(path), x) if path_name(path) in tables else x, trainable
    )


def _sizes(model: Model) -> dict[str, int]:
    arrays = by_path(as_weights(model._last_shapes).trainable)
    return {name: len(x) for name, x in arrays.items() if x.shape}


def download(
    model: Model, limits: Mapping[str, int], server: fc.Value, weights: fc.Value, data: fc.Value
) -> tuple[fc.Value, fc.Value, fc.Value]:
    """At the clients: their `weights` with the rows that they touch, and those rows' indices.

    The third result is at the server. It counts the rows, and raises if a client needs more.
    """
    sizes = _sizes(model)

    def touched(examples: fc.Sequence) -> tuple[Any, Any]:
        rows = _rows_of(model, limits, examples)
        counts = {name: jnp.sum(x < sizes[name], dtype=jnp.int32) for name, x in rows.items()}
        return {name: x[:-1] for name, x in rows.items()}, counts

    indices, counts = fc.federated_map(touched, data)
    tables = fc.federated_map(lambda w: by_path(including(w.trainable, limits)), server)
    selected, most = {}, fc.federated_max(counts)
    total = fc.federated_map(lambda xs: sum(xs.values()), fc.federated_sum(counts))
    for name, limit in limits.items():
        last = np.int32(sizes[name] - 1)
        keys = fc.federated_map(jnp.minimum, (indices[name], fc.federated_value(last, fc.CLIENTS)))
        selected[name] = fc.federated_select(keys, last, tables[name], lambda table, i: table[i])
        problem = f"A client touches more than {limit} rows of `{name}`. Raise that in `sparse`."
        total = fc.federated_check(total, most[name] <= limit, problem)

    def with_rows(weights: ModelWeights, selected: Any) -> ModelWeights:
        like = including(as_weights(model._last_shapes).trainable, limits)
        rows = _at_tables(
            lambda name, _: jax.vmap(selected[name].__getitem__)(jnp.arange(limits[name])),
            like,
            limits,
        )
        return weights._replace(trainable=completed(rows, weights.trainable))

    return fc.federated_map(with_rows, (weights, selected)), indices, total


def _rows_of(model: Model, limits: Mapping[str, int], examples: fc.Sequence) -> dict[str, Array]:
    """The rows that the model looks up for these examples, up to one more than each limit."""
    weights, sizes = as_weights(model._last_shapes), _sizes(model)

    def stand_in(name: str, x: Any) -> SomeRows:
        return SomeRows(name, len(x), jnp.zeros(1, jnp.int32), x.update(shape=(1, *x.shape[1:])))

    def apply(hidden: Any, batch: Any, mask: Array) -> Any:
        output = model._apply(hidden[0], batch, mask, hidden[1], training=True)
        return output._replace(predictions=None)

    def add(rows: dict[str, Array], masked: tuple[Any, Array]) -> dict[str, Array]:
        with short_batches(frozenset()):  # Padding repeats an example, so it is not removed.
            found = rows_read(apply, hidden, masked[0], len(masked[1]))
        return {
            name: jnp.unique(jnp.append(x, found[name]), size=len(x), fill_value=sizes[name])
            for name, x in rows.items()
        }

    hidden = weights._replace(trainable=_at_tables(stand_in, weights.trainable, limits)), any_key()
    none = {name: jnp.full(limit + 1, sizes[name], jnp.int32) for name, limit in limits.items()}
    return examples.batch(min(max(examples.max_length or 2, 2), _BATCH)).reduce(none, add)


def on_rows(model: Model, indices: Mapping[str, Array]) -> Model:
    """The model for weights whose tables hold only the rows with these indices."""
    sizes = _sizes(model)

    def whole_loss(weights: ModelWeights, *inputs: Any) -> ModelOutput:
        output = as_output(model.loss(weights if model._has_state else weights.trainable, *inputs))
        # A trace would sort the keys of a plain dict.
        return output._replace(metrics=OrderedDict(output.metrics or {}), predictions=None)

    def loss(given: Any, *inputs: Any) -> ModelOutput:
        weights = as_weights(given)
        trainable = _at_tables(
            lambda name, x: SomeRows(name, sizes[name], indices[name], x),
            weights.trainable,
            indices,
        )
        return call_on_rows(whole_loss, weights._replace(trainable=trainable), *inputs)

    # The search for rows has warned of any fault in the padding.
    return dataclasses.replace(model, loss=loss, _padding="harmless")


def as_rows(update: Any, indices: Mapping[str, Array]) -> Any:
    return _at_tables(lambda name, x: Rows(indices[name], x), update, indices)


def is_averaged(aggregator: aggregators.AggregationFactory) -> bool:
    """A plain mean is taken on the rows alone. Any other rule gets each client's whole table."""
    return aggregator in (aggregators.MeanFactory(), aggregators.UnweightedMeanFactory())


def row_bits(model: Model, limits: Mapping[str, int]) -> int:
    """What a client sends of the tables, if they are averaged: rows, indices and its weight."""
    arrays = by_path(as_weights(model._shapes).trainable)
    sizes = {
        name: arrays[name].size // len(arrays[name]) * arrays[name].dtype.itemsize
        for name in limits
    }
    return 32 + sum(rows * (32 + 8 * sizes[name]) for name, rows in limits.items())


def _at_rows(function: Any, update: Any, otherwise: Any = lambda x: x) -> Any:
    return jax.tree.map_with_path(
        lambda path, x: function(path_name(path), x) if isinstance(x, Rows) else otherwise(x),
        update,
        is_leaf=lambda x: isinstance(x, Rows),
    )


def _table(size: int, rows: Rows) -> Array:
    shape = size, *rows.values.shape[rows.indices.ndim :]
    return jnp.zeros(shape, rows.values.dtype).at[rows.indices].add(rows.values, mode="drop")


def dense(model: Model, update: Any) -> Any:
    sizes = _sizes(model)
    return _at_rows(lambda name, rows: _table(sizes[name], rows), update)


def without_rows(update: Any) -> Any:
    return _at_rows(lambda name, rows: None, update)


def with_mean_rows(model: Model, others: fc.Value, update: fc.Value, weight: fc.Value) -> fc.Value:
    """The aggregate of the `others`, with the weighted mean of each table.

    The server holds the cohort's rows, since a running sum would need a table for each device.
    """
    sizes = _sizes(model)

    def only_rows(update: Any) -> Any:
        return _at_rows(lambda name, rows: rows, update, lambda x: None)

    def with_means(others: Any, collected: fc.Sequence) -> Any:
        (tables, weights), _ = collected.padded()
        shares = weights / jnp.where(weights.any(), weights.sum(), 1)

        def mean(name: str, rows: Rows) -> Array:
            scaled = jax.vmap(jnp.multiply)(widen(rows.values), shares)
            return _table(sizes[name], Rows(rows.indices, scaled)).astype(rows.values.dtype)

        return completed(_at_rows(mean, tables), others)

    collected = fc.federated_collect((fc.federated_map(only_rows, (update,)), weight))
    return fc.federated_map(with_means, (others, collected))
