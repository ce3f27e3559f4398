"""Evaluation of a model on a data set: pooled over all the examples, or by client."""

import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_instance, check_integer
from fedjax_core._util._tracebacks import user_frames
from fedjax_core._xla._digest import digest
from fedjax_core._xla._jaxprs import Traced, trace
from fedjax_core._xla._masking import short_batches

from .._round import Broadcaster
from .._round._metrics import Sums, add_sums, batch_sums, ratios
from ..data import FederatedDataset
from ..data._dataset import from_contents
from ..models._model import Model, ModelWeights, abstract_inputs, as_weights
from ._client_metrics import ClientMetrics, gather, on_host

Data = FederatedDataset | Mapping[str, Any]
Metrics = OrderedDict[str, Any]

_MAX_BATCH = 256
_MAX_SHORT_SIZES = 32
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
      higher_is_better: By metric, for the worst decile. A name that ends in `accuracy`, `loss` or
        `error` needs no entry. Any other metric without one has no worst decile.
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
    """A function from `ModelWeights` to the metrics. It waits only for data on the host."""
    seed_array, pieces = checked_seed(model, seed, broadcaster), Pieces(data, batch_size, model)
    computation = _evaluation_of(_pooled, model, pieces, broadcaster)
    return lambda weights: pool(pieces, lambda cohort: computation(weights, cohort, seed_array))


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

    def __init__(self, data: Data, batch_size: int | None, model: Model | None = None) -> None:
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
        self._resident = list(self._cut._pieces()) if data.on_device else None

    def example(self) -> fc.ClientValues:
        """A cohort of the right type."""
        return self._resident[0] if self._resident else self._cut.cohort([], capacity=1)

    def map(self, function: Callable[[fc.ClientValues], Any]) -> Iterator[Any]:
        """`function` of each cohort of pieces, in order."""
        if self._resident:
            return map(function, self._resident)
        # Without the wait, the whole data set would queue up on the device.
        return map(jax.block_until_ready, map(function, self._cut._pieces()))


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


def batch_size_for(data: FederatedDataset, asked: int | None, model: Model | None = None) -> int:
    if asked is None:
        asked = min(_MAX_BATCH, 1 << (data.num_examples // data.num_clients).bit_length())
        # Removing the padding takes one trace of the model for each size of a short batch.
        removes_padding = model is not None and model._padding == "removed"
        while removes_padding and len(_short_sizes(data, asked)) > _MAX_SHORT_SIZES:
            asked //= 2
    # Rows beyond the largest client could only be padding. A model may squeeze a lone row away.
    return min(check_integer("batch_size", asked, 1), max(int(data.sizes.max()), 2))


def _short_sizes(data: FederatedDataset, batch_size: int) -> frozenset[int]:
    """The sizes of the clients' last batches."""
    return frozenset(np.unique(data.sizes % batch_size).tolist())


class TracedModel:
    """A model's evaluation of one batch, as its code is now. Later changes do not affect it."""

    def __init__(
        self, model: Model, data: FederatedDataset, cohort: fc.ClientValues, batch_size: int
    ) -> None:
        def measure(weights: ModelWeights, rows: Any, mask: Array, key: Array) -> Sums:
            return batch_sums(model._apply(weights, rows, mask, key, training=False), mask)

        self._batch_size = batch_size
        self.inputs = abstract_inputs(model._shapes, fc.type_of(cohort), batch_size)
        with short_batches(_short_sizes(data, batch_size)):
            self.traced = trace(measure, *self.inputs)
        self.weights_type = fc.at_server(fc.type_of(self.inputs[0]))

    def client_sums(self, weights: ModelWeights, data: fc.Sequence, key: Array) -> Sums:
        """A local function: the sums over one client's examples."""

        def step(sums: Sums, batch: Any) -> Sums:
            batch_key = jax.random.fold_in(key, sums["num_batches"])
            return add_sums(sums, self.traced(weights, *batch, batch_key))

        zeros = jax.tree.map(jnp.zeros_like, self.traced.results)
        sums = data.batch(self._batch_size).reduce(zeros, step)
        return OrderedDict((name, x) for name, x in sums.items() if name != "num_batches")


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
    now = TracedModel(model, pieces.data, cohort, pieces.batch_size)
    computation, identity = build(now, broadcaster), _identity(now.traced, now.inputs)
    if broadcaster is not None and identity is not None:
        inputs = now.inputs[0], cohort, np.uint32(0)
        computation = computation.specialize(*inputs)
        with fc.Executor(chunk_size=1, devices=1):
            identity = _identity(trace(computation, *inputs), inputs)
    if identity is None:
        return computation
    return _first_alike(_Candidate((build, identity), computation))


def _identity(traced: Traced, inputs: Any) -> Hashable | None:
    """Equal for two traces that compute the same. It is `None` where a digest cannot tell."""
    if any(isinstance(x, jax.core.Tracer) for x in traced.captured):
        return None
    leaves, tree = jax.tree.flatten((inputs, traced.results))
    found = digest(traced.closed)
    return None if found.calls_python else (found.digest, tree, *map(jax.typeof, leaves))


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """A computation that is compared by its identity."""

    identity: Hashable
    computation: fc.Computation = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=8)
def _first_alike(candidate: _Candidate) -> fc.Computation:
    return candidate.computation


def _pooled(model: TracedModel, broadcaster: Broadcaster | None) -> fc.Computation:
    @fc.federated_computation(model.weights_type, None, None)
    def evaluation(weights: fc.Value, cohort: fc.Value, seed: fc.Value) -> Any:
        sums, measured = _sums_at_clients(model, broadcaster, weights, cohort, seed)
        total = fc.federated_sum(sums)
        metrics = fc.federated_map(ratios, total)
        if broadcaster is None:
            return metrics, total
        return fc.federated_map(_with_broadcaster, (metrics, measured)), total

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


def server_key(seed: fc.Value) -> fc.Value:
    return fc.federated_map(lambda seed: jax.random.key(seed, impl="threefry2x32"), seed)


def _with_broadcaster(metrics: Metrics, measured: Any) -> Metrics:
    return OrderedDict(metrics, broadcaster=measured)


def pooled_evaluation(model: Model, pieces: Pieces) -> Callable[..., Any]:
    """From weights, a cohort and a seed to that cohort's metrics and sums, for use in a trace."""

    def evaluation(weights: ModelWeights, cohort: fc.ClientValues, seed: Array) -> Any:
        traced = TracedModel(model, pieces.data, cohort, pieces.batch_size)
        return _pooled(traced, None)(weights, cohort, seed)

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
