"""A uniform sample of the clients' values."""

import dataclasses
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree

import fedjax_core as fc
from fedjax_core._util._checks import check_flags, check_integer

from .._factory import AggregationFactory, Output, build_process, factory_class, input_types
from .._settings import check_seed, server_key, split_key


@factory_class
class UnweightedReservoirSamplingFactory(AggregationFactory):
    """Keeps the values of `sample_size` clients, drawn uniformly without replacement.

    The result is a sequence, which is shorter if there are fewer clients. The sample follows from
    the state and the clients' ids, and not from their order or the executor. The measurements
    count, for each leaf, the clients whose leaf holds NaN or Inf, whether sampled or not.

    A sample is no model update, so this serves analytics and not training.

    Attributes:
      sample_size: From 1 to 2**24.
      return_sampling_metadata: Makes the result two sequences, `client_ids` and `samples`.
      seed: Fixes the samples. By default they come from fresh entropy.
    """

    sample_size: int
    return_sampling_metadata: bool = False
    seed: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_integer("sample_size", self.sample_size, 1, 2**24)
        check_flags(return_sampling_metadata=self.return_sampling_metadata)
        check_seed(self.seed)

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        def step(key: fc.Value, value: fc.Value) -> Output:
            key, round_key = split_key(key)
            result: Any = fc.federated_sample(value, self.sample_size, key=round_key)
            if self.return_sampling_metadata:
                # One key draws the same clients again.
                ids = fc.federated_sample(
                    fc.federated_client_ids(), self.sample_size, key=round_key
                )
                result = OrderedDict(client_ids=ids, samples=result)
            return Output(key, result, fc.federated_sum(fc.federated_map(_not_finite, value)))

        types = input_types(self, value_type, weight_type)
        return build_process(lambda: server_key(self.seed, "reservoir"), step, types)


def _not_finite(value: ArrayTree) -> ArrayTree:
    return jax.tree.map(lambda x: jnp.int32(~jnp.all(jnp.isfinite(x))), value)
