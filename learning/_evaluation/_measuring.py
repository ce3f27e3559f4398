"""Measures a model at each client."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_instance, check_integer
from fedjax_core._xla._digest import digest
from fedjax_core._xla._jaxprs import Traced, trace
from fedjax_core._xla._masking import short_batches

from .._round._metrics import Sums, add_sums, batch_sums
from .._round._parts import Broadcaster
from ..models._model import Model, ModelWeights, abstract_inputs
from ._pieces import Pieces, short_sizes


class TracedModel:
    """A model's evaluation of one batch, as its code is now. Later changes do not affect it."""

    def __init__(
        self, model: Model, cohort_type: fc.Type, batch_size: int, short: frozenset[int] | None
    ) -> None:
        def measure(weights: ModelWeights, rows: Any, mask: Array, key: Array) -> Sums:
            return batch_sums(model._apply(weights, rows, mask, key, training=False), mask)

        self._batch_size = batch_size
        self._inputs = abstract_inputs(model._shapes, cohort_type, batch_size)
        with short_batches(short):
            self._traced = trace(measure, *self._inputs)
        self.weights_type = fc.at_server(fc.type_of(self._inputs[0]))

    def client_sums(self, weights: ModelWeights, data: fc.Sequence, key: Array) -> Sums:
        """A local function: the sums over one client's examples."""

        def step(sums: Sums, batch: Any) -> Sums:
            batch_key = jax.random.fold_in(key, sums["num_batches"])
            return add_sums(sums, self._traced(weights, *batch, batch_key))

        zeros = jax.tree.map(jnp.zeros_like, self._traced.results)
        sums = data.batch(self._batch_size).reduce(zeros, step)
        return OrderedDict((name, x) for name, x in sums.items() if name != "num_batches")

    def identity(self) -> Hashable | None:
        return _identity(self._traced, self._inputs)


def _identity(traced: Traced, inputs: Any) -> Hashable | None:
    """Equal for two traces that compute the same. It is `None` where a digest cannot tell."""
    if any(isinstance(x, jax.core.Tracer) for x in traced.captured):
        return None
    leaves, tree = jax.tree.flatten((inputs, traced.results))
    found = digest(traced.closed)
    return None if found.calls_python else (found.digest, tree, *map(jax.typeof, leaves))


@dataclasses.dataclass(frozen=True)
class _Candidate:
    identity: Hashable
    computation: fc.Computation = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=8)
def _first_alike(candidate: _Candidate) -> fc.Computation:
    return candidate.computation


def evaluation_of(
    build: Callable[[TracedModel, Broadcaster | None], fc.Computation],
    model: Model,
    pieces: Pieces,
    broadcaster: Broadcaster | None,
) -> fc.Computation:
    """The computation that `build` makes, or an earlier one, already compiled, that equals it.

    A cache by the model object would go stale when a function that the model calls is redefined.
    """
    cohort = pieces.example()
    size = pieces.batch_size
    traced = TracedModel(model, fc.type_of(cohort), size, short_sizes(pieces.data, size))
    computation, identity = build(traced, broadcaster), traced.identity()
    if broadcaster is not None and identity is not None:
        inputs = traced._inputs[0], cohort, np.uint32(0)
        computation = computation.specialize(*inputs)
        with fc.Executor(chunk_size=1, devices=1):
            identity = _identity(trace(computation, *inputs), inputs)
    if identity is None:
        return computation
    return _first_alike(_Candidate((build, identity), computation))


def sums_at_clients(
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


def checked_seed(model: Model, seed: int, broadcaster: Broadcaster | None = None) -> np.uint32:
    """Also checks the other arguments that every evaluation takes."""
    check_instance("model", model, Model)
    if broadcaster is not None:
        check_instance("broadcaster", broadcaster, Broadcaster)
    return np.uint32(check_integer("seed", seed, 0, MAX_SEED))
