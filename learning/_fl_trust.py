"""FLTrust, which trusts clients as far as they agree with the server's own clean data."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from jax import Array
from jax.typing import ArrayLike

import fedjax_core as fc
from fedjax_core._util._checks import check_optimizer
from fedjax_core._util._trees import any_key, cast_like, scale_into_range, widen
from fedjax_core.aggregators import AggregationFactory, ServerModel, SumFactory, report_weights

from ._evaluation import check_eval_data
from ._round import Client
from .data import FederatedDataset
from .models._model import Model, ModelWeights, as_weights


def fl_trust(
    model: Model,
    root_data: FederatedDataset | Mapping[str, ArrayLike],
    optimizer: optax.GradientTransformation,
    batch_size: int = 20,
    shuffle: bool = True,
    *,
    epochs: int = 1,
    local_steps: int | None = None,
) -> AggregationFactory:
    """FLTrust (Cao et al., 2021), an unweighted aggregator that streams.

    In each round the server trains on `root_data` from its current model, as a client would. It
    scales each client's update to the length of its own, and takes their mean, weighted by their
    cosines with its own where those are positive. If no client is trusted, the result is zeros.
    It measures `root_norm`, `trusted_count` and `non_finite_count`.

    Give the server the clients' optimizer and about as many steps as they take, and keep
    `root_data` out of the test data. The updates must be like all of the model's trainable weights.
    A server optimizer with momentum still moves on a result of zeros.

    Args:
      model: The model that is trained.
      root_data: The server's clean examples: a data set, whose clients are pooled, or columns.
      optimizer: Starts afresh in each round. It sets the length of the result.
      batch_size: As for `fed_avg`, as are the rest.
      shuffle: Whether each pass takes the examples in a new random order.
      epochs: Passes over the examples in a round.
      local_steps: In place of `epochs`: the server's steps in a round.
    """
    check_optimizer("optimizer", optimizer)
    settings: dict[str, Any] = {"batch_size": batch_size, "shuffle": shuffle}
    server = Client(model, None, None, None, epochs=epochs, local_steps=local_steps, **settings)
    root = _pooled(root_data)
    check_eval_data(root, root, model, "root_data")
    return _FLTrust(server.replace(data=root.cohort([0], capacity=1)[0]), optimizer)


def _pooled(root_data: Any) -> FederatedDataset:
    columns = root_data.columns if isinstance(root_data, FederatedDataset) else root_data
    if not isinstance(columns, Mapping):
        raise TypeError(
            "`root_data` must be a FederatedDataset or a dict of columns, such as "
            f"{{'x': x, 'y': y}}, but got a {type(root_data).__name__}."
        )
    if not (rows := max((len(np.atleast_1d(x)) for x in columns.values()), default=0)):
        raise ValueError("`root_data` is empty, but FLTrust needs examples to judge clients by.")
    return FederatedDataset.from_arrays(columns, np.zeros(rows, int))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _FLTrust(AggregationFactory):
    server: Client
    optimizer: optax.GradientTransformation

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        """A client sends its update alone, since it is the server that judges it."""
        return SumFactory().upload_bits(value_type)

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        shapes, value_type = as_weights(self.server.model._shapes), fc.to_type(value_type)
        if weight_type is not None:
            raise TypeError("fl_trust is unweighted: call create(value_type), with no weight.")
        if not (trainable := fc.type_of(shapes.trainable)).is_assignable_from(value_type):
            raise TypeError(
                f"fl_trust needs updates like its model's trainable weights, {trainable!s:.300}, "
                f"but got {value_type!s:.300}. Its server trains the whole model, so no weight "
                "may be `local`."
            )

        def first_state() -> Any:
            model = ServerModel(*jax.tree.map(jnp.zeros_like, shapes))
            # The process's seed replaces the key.
            return OrderedDict(key=any_key(), round=jnp.int32(0), model=model)

        def train(state: Any) -> tuple[ArrayTree, Array]:
            server = self.server.replace(
                weights=ModelWeights(*state["model"]),
                key=jax.random.fold_in(state["key"], state["round"]),
                round=state["round"],
            )
            update = server.train(self.optimizer).update
            return _direction(update, update)[:2]

        def combine(total: ArrayTree, trust: Array, root_norm: Array) -> ArrayTree:
            def mean(x: Array) -> Array:
                return jnp.where(trust > 0, x / trust * root_norm, 0)

            return cast_like(jax.tree.map(mean, total), shapes.trainable)

        @fc.federated_computation
        def initialize() -> fc.Value:
            return fc.federated_eval(first_state, fc.SERVER)

        @fc.federated_computation(initialize.type_signature.result, fc.at_clients(trainable))
        def next_fn(state: fc.Value, value: fc.Value) -> fc.MeasuredProcessOutput:
            root, root_norm = fc.federated_map(train, (state,))
            unit, trust, counts = fc.federated_map(_judge, (value, fc.federated_broadcast(root)))
            pulls = fc.federated_map(optax.tree.scale, (trust, report_weights(unit, trust)))
            total, total_trust = fc.federated_sum(pulls), fc.federated_sum(trust)
            trusted, non_finite = fc.federated_sum(counts)
            return fc.MeasuredProcessOutput(
                fc.federated_zip(
                    OrderedDict(key=state.key, round=state.round + 1, model=state.model)
                ),
                fc.federated_map(combine, (total, total_trust, root_norm)),
                fc.federated_zip(
                    OrderedDict(
                        root_norm=root_norm, trusted_count=trusted, non_finite_count=non_finite
                    )
                ),
            )

        return fc.AggregationProcess(initialize, next_fn)

    def __repr__(self) -> str:
        return f"fl_trust({len(self.server.data):,} examples, batch_size={self.server.batch_size})"


def _judge(update: ArrayTree, root: ArrayTree) -> tuple[ArrayTree, Array, tuple[Array, Array]]:
    unit, norm, cosine = _direction(update, root)
    return unit, jnp.maximum(cosine, 0), (jnp.int32(cosine > 0), jnp.int32(jnp.isnan(norm)))


def _direction(update: ArrayTree, other: ArrayTree) -> tuple[ArrayTree, Array, Array]:
    """The update at a length of 1, its old length, and the first's inner product with `other`.

    With NaN or Inf, they are zeros, NaN and 0.
    """

    def products(scale: Array | float) -> tuple[Array, Array]:
        scaled = optax.tree.scale(scale, widen(update))
        return _dot(scaled, scaled), _dot(scaled, other)

    plain = products(1.0)
    scale = scale_into_range(plain[0])
    squares, along = jax.lax.cond(scale == 1, lambda: plain, lambda: products(scale))
    length, is_finite = jnp.sqrt(squares), jnp.isfinite(squares)

    def over_length(x: Array) -> Array:
        return jnp.where(is_finite & (length > 0), x / length, 0)

    unit = jax.tree.map(lambda x: over_length(x * scale), widen(update))
    norm = jnp.minimum(length / scale, jnp.finfo(length.dtype).max)
    return unit, jnp.where(is_finite, norm, jnp.nan), over_length(along)


def _dot(left: ArrayTree, right: ArrayTree) -> Array:
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return jnp.sum(jnp.stack([jnp.vdot(a, b, precision="highest") for a, b in pairs]))
