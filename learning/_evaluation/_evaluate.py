"""Evaluation of a model on a data set: pooled over all the examples, or by client."""

import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_instance, check_integer
from fedjax_core._util._tracebacks import user_frames

from .._round import Broadcaster
from .._scores._client_metrics import ClientMetrics, gather, on_host
from .._scores._ranking import (
    OUTPUTS,
    PADDING,
    RANKING_METRICS,
    Outputs,
    cohorts_to_score,
    joined_scores,
    pooled_ranking,
    scores_of,
)
from .._scores._sums import Sums, ratios
from .._scores._traced import TracedModel, batch_size_for, first_alike, server_key
from ..data import FederatedDataset
from ..data._dataset import from_contents
from ..models._model import Model, ModelWeights, as_weights

Data = FederatedDataset | Mapping[str, Any]
Metrics = OrderedDict[str, Any]

_PIECE_ROWS = 2048

# So that evaluating a data set again does not send it to the device again.
_cuts: weakref.WeakKeyDictionary[FederatedDataset, dict[int, FederatedDataset]] = (
    weakref.WeakKeyDictionary()
)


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

    With two classes there are also `auc` and `average_precision`, which are NaN if `data` has only
    one of them. That is so if the model predicts one or two logits, and every `y` is 0 or 1.
    Both are exact, and rank the logits, so probabilities that round to 0 or 1 make no ties. A
    metric of the model's with the same name takes their place.

    Large clients are cut into pieces of about 2,048 examples, so that they use every device. For
    the AUC, the score of every example is kept and sorted on the host.

    Each call traces the model, so it runs the model's code as it is now. It compiles only if the
    trace differs from those of the last eight programs, or if the model calls back into Python.

    Args:
      model: Its `eval_loss` is used, if it has one.
      weights: `ModelWeights`, or the parameters of a model that has no other state.
      data: A data set, in which every example counts once, whichever client holds it. Or a
        central one, as a mapping of columns.
      batch_size: By default up to 256, and fewer if the clients are small. No batch is padded
        beyond the largest client.
      seed: For a model or a broadcaster that draws random numbers.
      broadcaster: Sends the weights to the clients, from its initial state. Its measurements
        become the metric `broadcaster`. By default the weights are sent as they are.
    """
    return evaluator(model, data, batch_size, seed, broadcaster)(as_weights(weights))


@user_frames
def evaluate_clients(
    model: Model,
    weights: Any,
    data: FederatedDataset,
    *,
    batch_size: int | None = None,
    seed: int = 0,
    broadcaster: Broadcaster | None = None,
    higher_is_better: Mapping[str, bool] | None = None,
) -> ClientMetrics:
    """The model's metrics for each client of `data`: with the pooled, mean and worst values.

    Args:
      model: As for `evaluate`.
      weights: As for `evaluate`.
      data: Every client is evaluated on all its examples.
      batch_size: As for `evaluate`.
      seed: As for `evaluate`.
      broadcaster: Sends the weights to the clients, from its initial state.
      higher_is_better: By metric, for the worst decile. A name that ends in `accuracy`, `auc`,
        `average_precision`, `loss` or `error` needs no entry. Any other metric without one has no
        worst decile.
    """
    check_instance("data", data, FederatedDataset)
    seed_array, pieces = checked_seed(model, seed, broadcaster), Pieces(data, batch_size, model)
    computation = _evaluation_of(_by_client, model, pieces, broadcaster)
    parts = pieces.map(lambda cohort: on_host(computation(as_weights(weights), cohort, seed_array)))
    return gather(data.client_ids, pieces.owners, parts, higher_is_better)


def evaluator(
    model: Model,
    data: Data,
    batch_size: int | None,
    seed: int,
    broadcaster: Broadcaster | None = None,
) -> Callable[[ModelWeights], Metrics]:
    """A function from `ModelWeights` to the metrics. It waits only for host data or an AUC."""
    seed_array, pieces = checked_seed(model, seed, broadcaster), Pieces(data, batch_size, model)
    computation = _evaluation_of(_pooled, model, pieces, broadcaster)
    return lambda weights: pool(
        pieces, lambda cohort: _as_arrays(*computation(weights, cohort, seed_array))
    )


def checked_seed(model: Model, seed: int, broadcaster: Broadcaster | None = None) -> np.uint32:
    """Also checks the other arguments that every evaluation takes."""
    check_instance("model", model, Model)
    if broadcaster is not None:
        check_instance("broadcaster", broadcaster, Broadcaster)
    return np.uint32(check_integer("seed", seed, 0, MAX_SEED))


class Pieces:
    """A data set whose large clients are cut into pieces, each of which runs as a client.

    So one huge client uses every device, need not fit on any, and is not summed in one float32.

    Attributes:
      owners: For each piece, the position of its client in `data`.
    """

    def __init__(self, data: Data, batch_size: int | None, model: Model) -> None:
        if isinstance(data, Mapping):
            data = FederatedDataset.from_clients({0: data})
        check_instance("data", data, FederatedDataset)
        if data.num_examples == 0:
            raise ValueError("The evaluation data has no examples.")
        self.data = data
        self.batch_size = batch_size_for(data, batch_size, model)
        rows = max(_PIECE_ROWS // self.batch_size, 1) * self.batch_size
        counts = np.maximum(-(-data.sizes // rows), 1)
        self.owners = np.repeat(np.arange(data.num_clients), counts)
        self._cut = data if counts.max() == 1 else _cut(data, rows, self.owners, counts)
        is_ranked = functools.cache(
            lambda: self.traced(model, self._cut.cohort([], capacity=1)).is_ranked
        )
        self._cohorts = functools.partial(cohorts_to_score, self._cut, is_ranked)
        self._resident = list(self._cohorts()) if data.on_device else None

    def example(self) -> fc.ClientValues:
        """A cohort of the right type."""
        return self._resident[0] if self._resident else self._cut.cohort([], capacity=1)

    def traced(self, model: Model, cohort: fc.ClientValues) -> TracedModel:
        return TracedModel(model, self._cut, self.batch_size, fc.type_of(cohort))

    def map(self, function: Callable[[fc.ClientValues], Any]) -> Iterator[Any]:
        """`function` of each cohort of pieces, in order."""
        if self._resident:
            return map(function, self._resident)
        # Without the wait, the whole data set would queue up on the device.
        return map(jax.block_until_ready, map(function, self._cohorts()))


def _cut(
    data: FederatedDataset, rows: int, owners: np.ndarray, counts: np.ndarray
) -> FederatedDataset:
    """The same columns, under one id a piece."""
    known = _cuts.setdefault(data, {})
    if rows not in known:
        ids = np.arange(len(owners))
        before = rows * (ids - (np.cumsum(counts) - counts)[owners])
        sizes = np.minimum(data.sizes[owners] - before, rows)
        contents = dataclasses.replace(data._contents, client_ids=ids, sizes=sizes)
        known[rows] = from_contents(contents, "device" if data.on_device else "host")
    return known[rows]


def _evaluation_of(
    build: Callable[[TracedModel, Broadcaster | None], fc.Computation],
    model: Model,
    pieces: Pieces,
    broadcaster: Broadcaster | None,
) -> fc.Computation:
    """The computation that `build` makes, or an earlier one, already compiled, that equals it.

    A cache by the model object would go stale when a function that the model calls is redefined.
    """
    cohort = pieces.example()
    now = pieces.traced(model, cohort)
    computation = build(now, broadcaster)
    if broadcaster is None:
        return first_alike(computation, now.inputs, now.traced, (build, now.ranked_batches))
    return first_alike(computation, (now.inputs[0], cohort, np.uint32(0)))


def _pooled(model: TracedModel, broadcaster: Broadcaster | None) -> fc.Computation:
    @fc.federated_computation(model.weights_type, None, None)
    def evaluation(weights: fc.Value, cohort: fc.Value, seed: fc.Value) -> Any:
        sums, measured = _sums_at_clients(model, broadcaster, weights, cohort, seed)
        outputs = []
        if model.is_ranked:
            sums, *outputs = fc.federated_map(_apart, sums)
        total = fc.federated_sum(sums)
        metrics = fc.federated_map(ratios, total)
        if broadcaster is not None:
            metrics = fc.federated_map(_with_broadcaster, (metrics, measured))
        return metrics, total, *outputs

    return evaluation


def _by_client(model: TracedModel, broadcaster: Broadcaster | None) -> fc.Computation:
    @fc.federated_computation(model.weights_type, None, None)
    def evaluation_by_client(weights: fc.Value, cohort: fc.Value, seed: fc.Value) -> fc.Value:
        return _sums_at_clients(model, broadcaster, weights, cohort, seed)[0]

    return evaluation_by_client


def _sums_at_clients(
    model: TracedModel,
    broadcaster: Broadcaster | None,
    weights: fc.Value,
    cohort: fc.Value,
    seed: fc.Value,
) -> tuple[fc.Value, Any]:
    """Each client's sums, and the broadcaster's measurements."""
    key, sender = server_key(seed), broadcaster or Broadcaster()
    state = fc.federated_map(fc.reseed, (fc.federated_map(sender.initialize, weights), key))
    sent = sender.next(state, weights)
    sums = fc.federated_map(model.client_sums, (sent.result, cohort, fc.federated_split_key(key)))
    return sums, sent.measurements


def _apart(sums: Sums) -> tuple[Sums, Outputs]:
    return OrderedDict((name, x) for name, x in sums.items() if name != OUTPUTS), sums[OUTPUTS]


def _as_arrays(metrics: Metrics, sums: Sums, outputs: fc.ClientValues | None = None) -> Any:
    """A cohort's metrics, its sums, and any logits and labels with the mask of its slots."""
    return metrics, sums, None if outputs is None else (*outputs.stacked, outputs.mask)


def _with_broadcaster(metrics: Metrics, measured: Any) -> Metrics:
    return OrderedDict(metrics, broadcaster=measured)


def pooled_evaluation(model: Model, pieces: Pieces) -> Callable[..., Any]:
    """From weights, a cohort and a seed to that cohort's metrics and sums, for use in a trace."""

    def evaluation(weights: ModelWeights, cohort: fc.ClientValues, seed: Array) -> Any:
        return _as_arrays(*_pooled(pieces.traced(model, cohort), None)(weights, cohort, seed))

    return evaluation


def pool(pieces: Pieces, measure: Callable[[fc.ClientValues], Any]) -> Metrics:
    """The metrics of all the pieces, from what `pooled_evaluation` gives for each cohort."""
    parts = ((*part, _unpadded(outputs)) for *part, outputs in pieces.map(measure))
    metrics, sums, outputs = zip(*parts, strict=True)
    pooled = metrics[0]
    if len(sums) > 1:
        count = pieces.data.num_examples
        exact = jnp.int32(count) if count <= np.iinfo(np.int32).max else np.int64(count)
        pooled = OrderedDict(pooled, **_joint_ratios(sums)) | {"num_examples": exact}
    if outputs[0] is None:
        return pooled
    ranking = [item for item in _ranking(outputs).items() if item[0] not in pooled]
    items, place = list(pooled.items()), list(pooled).index("num_examples")
    return OrderedDict([*items[:place], *ranking, *items[place:]])


def _unpadded(outputs: Any) -> Outputs | None:
    """The outputs with one axis for the rows, after any for a sweep's runs."""
    if outputs is None:
        return None
    is_traced = isinstance(outputs[0], jax.core.Tracer)
    numpy: Any = jnp if is_traced else np
    logits, labels, mask = map(numpy.asarray, outputs)
    runs = mask.shape[:-1]
    labels = numpy.where(mask[..., None, None], labels, PADDING).reshape(*runs, -1)
    logits = logits.reshape(*labels.shape, logits.shape[-1])
    rows = slice(None) if is_traced else labels[(0,) * len(runs)] != PADDING
    return Outputs(logits[..., rows, :], labels[..., rows])


def _ranking(parts: tuple[Outputs, ...]) -> dict[str, Array]:
    """The host ranks the examples, since it sorts faster and counts in float64."""
    runs, dtype = parts[0].labels.shape[:-1], parts[0].logits.dtype

    def on_the_host(parts: tuple[Outputs, ...]) -> list[np.ndarray]:
        found = [
            pooled_ranking(joined_scores([scores_of(Outputs(x[i], y[i])) for x, y in parts]))
            for i in np.ndindex(runs)
        ]
        return [np.array([x[k] for x in found], dtype).reshape(runs) for k in RANKING_METRICS]

    if isinstance(parts[0].logits, jax.core.Tracer):
        shapes = [jax.ShapeDtypeStruct(runs, dtype)] * len(RANKING_METRICS)
        constant = jax.lax.stop_gradient(parts)
        values = jax.pure_callback(on_the_host, shapes, constant, vmap_method="sequential")
    else:
        values = map(jnp.asarray, on_the_host(parts))
    return dict(zip(RANKING_METRICS, values, strict=True))


@jax.jit
def _joint_ratios(sums: tuple[Sums, ...]) -> Metrics:
    def total(*parts: Array) -> Array:
        return jnp.stack(parts).sum(0, dtype=jnp.promote_types(parts[0].dtype, jnp.float32))

    return ratios(jax.tree.map(total, *sums))
