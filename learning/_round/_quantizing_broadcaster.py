"""A broadcaster that sends the model in a few bits a weight."""

from collections import OrderedDict
from typing import Any

import jax
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core.aggregators import UniformQuantizationFactory

from ..models._model import ModelWeights
from ._parts import Broadcaster, Output


def quantizing_broadcaster(
    bits: Any, *, threshold: int = 0, stochastic: bool = True
) -> Broadcaster:
    """Sends the trainable weights as `UniformQuantizationFactory` rounds them.

    All clients get the same rounding, drawn anew in each round. The server keeps its exact
    weights, and non-trainable state is sent as it is. The measurement `bits` is one client's
    download, scales included: an int32, or a float32 from 2**31 on.

    Args:
      bits: From 1 to 16. One number, or a structure like the trainable weights' with one number
        for each leaf or for each group of leaves.
      threshold: Only leaves of more than this many entries are quantized.
      stochastic: Whether to round at random, without bias, and not to the nearest level.
    """
    quantizer = UniformQuantizationFactory(bits, threshold=threshold, stochastic=stochastic)

    def initialize(weights: ModelWeights) -> Array:
        return jax.random.key(0, impl="threefry2x32")  # The process's seed replaces it.

    def quantize(key: Array, weights: ModelWeights) -> Output:
        next_key, key = jax.random.split(key)
        rounded = weights._replace(trainable=quantizer.quantize(weights.trainable, key))
        size = quantizer.upload_bits(fc.type_of(weights.trainable))
        size += _plain_bits(fc.type_of(weights.non_trainable))
        measured = OrderedDict(bits=np.int32(size) if size < 2**31 else np.float32(size))
        return Output(next_key, rounded, measured)

    def send(state: fc.Value, weights: fc.Value) -> Output:
        state, rounded, measured = fc.federated_map(quantize, (state, weights))
        return Output(state, fc.federated_broadcast(rounded), measured)

    return Broadcaster(send, initialize)


def _plain_bits(type_: fc.Type) -> int:
    broadcast = fc.federated_computation(fc.federated_broadcast, fc.at_server(type_))
    return fc.communication(broadcast).broadcast
