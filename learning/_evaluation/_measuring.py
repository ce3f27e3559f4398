"""Measures a model at each client."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED, check_instance, check_integer

from .._round._metrics import Sums, add_sums, batch_sums
from .._round._parts import Broadcaster
from ..models._model import Model, ModelWeights, as_weights


def client_sums(
    model: Model, batch_size: int, weights: ModelWeights, data: fc.Sequence, key: Array
) -> Sums:
    """A local function: the sums over one client's examples."""

    def measure(batch: Any, key: Array) -> Sums:
        rows, mask = batch
        return batch_sums(model._apply(weights, rows, mask, key, training=False), mask)

    def step(sums: Sums, batch: Any) -> Sums:
        return add_sums(sums, measure(batch, jax.random.fold_in(key, sums["num_batches"])))

    batches = data.batch(batch_size)
    zero_sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, batches.element_spec, key))
    sums = batches.reduce(zero_sums, step)
    return OrderedDict((name, x) for name, x in sums.items() if name != "num_batches")


def sums_at_clients(
    model: Model,
    batch_size: int,
    broadcaster: Broadcaster | None,
    weights: fc.Value,
    cohort: fc.Value,
    seed: fc.Value,
) -> tuple[fc.Value, Any]:
    """Each client's sums, and the broadcaster's measurements."""

    def evaluate_client(weights: ModelWeights, data: fc.Sequence, key: Array) -> Sums:
        return client_sums(model, batch_size, weights, data, key)

    key, sender = server_key(seed), broadcaster or Broadcaster()
    state = fc.federated_map(fc.reseed, (fc.federated_map(sender.initialize, weights), key))
    sent = sender.next(state, weights)
    sums = fc.federated_map(evaluate_client, (sent.result, cohort, fc.federated_split_key(key)))
    return sums, sent.measurements


def server_key(seed: fc.Value) -> fc.Value:
    return fc.federated_map(lambda seed: jax.random.key(seed, impl="threefry2x32"), seed)


def weights_type(model: Model) -> fc.Type:
    return fc.at_server(fc.type_of(as_weights(model._shapes)))


def checked_seed(model: Model, seed: int, broadcaster: Broadcaster | None = None) -> np.uint32:
    """Also checks the other arguments that every evaluation takes."""
    check_instance("model", model, Model)
    if broadcaster is not None:
        check_instance("broadcaster", broadcaster, Broadcaster)
    return np.uint32(check_integer("seed", seed, 0, MAX_SEED))
