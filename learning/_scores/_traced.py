"""A model's evaluation on one client, and the reuse of evaluations that are already compiled."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_integer
from fedjax_core._xla._digest import digest
from fedjax_core._xla._jaxprs import Traced, trace
from fedjax_core._xla._masking import short_batches

from ..data import FederatedDataset
from ..models._model import Model, ModelWeights, abstract_inputs
from ._ranking import OUTPUTS, PADDING, Outputs, outputs_to_rank
from ._sums import Sums, add_sums, batch_sums

_MAX_BATCH = 256
_MAX_SHORT_SIZES = 32


def batch_size_for(data: FederatedDataset, asked: int | None, model: Model | None = None) -> int:
    if asked is None:
        asked = min(_MAX_BATCH, 1 << (data.num_examples // data.num_clients).bit_length())
        # Removing the padding takes one trace of the model for each size of a short batch.
        removes_padding = model is not None and model._padding == "removed"
        while removes_padding and len(short_sizes(data, asked)) > _MAX_SHORT_SIZES:
            asked //= 2
    # Rows beyond the largest client could only be padding. A model may squeeze a lone row away.
    return min(check_integer("batch_size", asked, 1), max(int(data.sizes.max()), 2))


def short_sizes(data: FederatedDataset, batch_size: int) -> frozenset[int]:
    """The sizes of the clients' last batches."""
    return frozenset(np.unique(data.sizes % batch_size).tolist())


class TracedModel:
    """A model's evaluation of one batch, as its code is now. Later changes do not affect it.

    Without `has_whole_clients` it gets a part of each client of `data`, so a batch has any size.

    Attributes:
      is_ranked: Whether it has two classes, and so gives its outputs for the AUC.
      ranked_batches: How many batches of outputs each client then has room for.
    """

    def __init__(
        self,
        model: Model,
        data: FederatedDataset,
        batch_size: int,
        cohort_type: fc.Type,
        has_whole_clients: bool = True,
    ) -> None:
        def measure(weights: ModelWeights, rows: Any, mask: Array, key: Array) -> Any:
            output = model._apply(weights, rows, mask, key, training=False)
            return batch_sums(output, mask), outputs_to_rank(model, output, rows, mask, data)

        self._batch_size = batch_size
        self.inputs = abstract_inputs(model._shapes, cohort_type, batch_size)
        with short_batches(short_sizes(data, batch_size) if has_whole_clients else None):
            self.traced = trace(measure, *self.inputs)
        self.is_ranked = self.traced.results[1] is not None
        self.ranked_batches = -(-int(data.sizes.max()) // batch_size) * self.is_ranked
        self.weights_type = fc.at_server(fc.type_of(self.inputs[0]))

    def client_sums(self, weights: ModelWeights, data: fc.Sequence, key: Array) -> Sums:
        """A local function: the sums over one client's examples, with any `Outputs` to rank."""

        def step(so_far: Any, batch: Any) -> Any:
            sums, outputs = so_far
            done = sums["num_batches"]
            new_sums, new = self.traced(weights, *batch, jax.random.fold_in(key, done))
            outputs = jax.tree.map(lambda rows, x: rows.at[done].set(x), outputs, new)
            return add_sums(sums, new_sums), outputs

        zeros, blank = jax.tree.map(jnp.zeros_like, self.traced.results)
        if blank is not None:
            shape = (self.ranked_batches,)
            blank = Outputs(blank.logits, blank.labels + PADDING)
            blank = jax.tree.map(lambda x: jnp.broadcast_to(x, shape + x.shape), blank)
        sums, outputs = data.batch(self._batch_size).reduce((zeros, blank), step)
        sums = OrderedDict((name, x) for name, x in sums.items() if name != "num_batches")
        return sums if outputs is None else OrderedDict(sums, **{OUTPUTS: outputs})


def server_key(seed: fc.Value) -> fc.Value:
    return fc.federated_map(lambda seed: jax.random.key(seed, impl="threefry2x32"), seed)


def first_alike(
    computation: fc.Computation, inputs: Any, traced: Traced | None = None, kind: Hashable = None
) -> fc.Computation:
    """An earlier computation that equals this one and is compiled already, or else this one.

    It is traced for `inputs`, unless `kind` and a part that is `traced` for them decide it.
    """
    if traced is None:
        computation = computation.specialize(*inputs)
        with fc.Executor(chunk_size=1, devices=1):
            traced = trace(computation, *inputs)
    identity = _identity(traced, inputs)
    return computation if identity is None else _earliest(_Candidate((kind, identity), computation))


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
def _earliest(candidate: _Candidate) -> fc.Computation:
    return candidate.computation
