"""Evaluation, pooled over all the examples of a data set."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._tracebacks import user_frames

from .._round._metrics import Sums, ratios
from .._round._parts import Broadcaster
from ..models._model import Model, ModelWeights, as_weights
from ._measuring import TracedModel, checked_seed, evaluation_of, sums_at_clients
from ._pieces import Data, Pieces

Metrics = OrderedDict[str, Any]


@user_frames
def evaluate(
    model: Model,
    weights: Any,
    data: Data,
    *,
    batch_size: int | None = None,
    seed: int = 0,
    broadcaster: Broadcaster | None = None,
) -> OrderedDict[str, Array]:
    """The model's `loss`, its own metrics and `num_examples`, over all the examples of `data`.

    Args:
      model: Its `eval_loss` is used, if it has one.
      weights: `ModelWeights`, or the parameters of a model that has no other state.
      data: A data set, in which every example counts once, whichever client holds it. Or a
        central one, as a mapping of columns.
      batch_size: By default, one that suits the clients' sizes. No batch is padded beyond the
        largest client.
      seed: For a model or a broadcaster that draws random numbers.
      broadcaster: Sends the weights to the clients, from its initial state. Its measurements
        become the metric `broadcaster`. By default the weights are sent as they are.
    """
    return evaluator(model, data, batch_size, seed, broadcaster)(as_weights(weights))


def evaluator(
    model: Model,
    data: Data,
    batch_size: int | None,
    seed: int,
    broadcaster: Broadcaster | None = None,
) -> Callable[[ModelWeights], Metrics]:
    """A function from `ModelWeights` to the metrics. It waits only for data on the host."""
    seed_array, pieces = checked_seed(model, seed, broadcaster), Pieces(data, batch_size, model)
    computation = evaluation_of(_pooled, model, pieces, broadcaster)
    return lambda weights: pool(pieces, lambda cohort: computation(weights, cohort, seed_array))


def pooled_evaluation(model: Model, batch_size: int) -> Callable[..., Any]:
    """From weights, a cohort and a seed to that cohort's metrics and sums, for use in a trace."""

    def evaluation(weights: ModelWeights, cohort: fc.ClientValues, seed: Array) -> Any:
        traced = TracedModel(model, fc.type_of(cohort), batch_size, None)
        return _pooled(traced, None)(weights, cohort, seed)

    return evaluation


def _pooled(model: TracedModel, broadcaster: Broadcaster | None) -> fc.Computation:
    @fc.federated_computation(model.weights_type, None, None)
    def evaluation(weights: fc.Value, cohort: fc.Value, seed: fc.Value) -> Any:
        sums, measured = sums_at_clients(model, broadcaster, weights, cohort, seed)
        total = fc.federated_sum(sums)
        metrics = fc.federated_map(ratios, total)
        if broadcaster is None:
            return metrics, total
        return fc.federated_map(_with_broadcaster, (metrics, measured)), total

    return evaluation


def pool(pieces: Pieces, measure: Callable[[fc.ClientValues], tuple[Metrics, Sums]]) -> Metrics:
    """The metrics of all the pieces, from what `pooled_evaluation` gives for each cohort."""
    metrics, sums = zip(*pieces.map(measure), strict=True)
    if len(sums) == 1:
        return metrics[0]
    count = pieces.data.num_examples
    exact = jnp.int32(count) if count <= np.iinfo(np.int32).max else np.int64(count)
    return OrderedDict(metrics[0], **_joint_ratios(sums)) | {"num_examples": exact}


@jax.jit
def _joint_ratios(sums: tuple[Sums, ...]) -> Metrics:
    def total(*parts: Array) -> Array:
        return jnp.stack(parts).sum(0, dtype=jnp.promote_types(parts[0].dtype, jnp.float32))

    return ratios(jax.tree.map(total, *sums))


def _with_broadcaster(metrics: Metrics, measured: Any) -> Metrics:
    return OrderedDict(metrics, broadcaster=measured)
