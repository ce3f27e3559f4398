"""Personalization: how much each client gains by fine-tuning the model on its own data."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_instance, check_integer, check_optimizer
from fedjax_core._util._tracebacks import user_frames
from fedjax_core._util._trees import all_finite

from .._round import Client
from .._scores._client_metrics import ClientMetrics, gather, on_host
from .._scores._ranking import cohorts_to_score
from .._scores._traced import TracedModel, batch_size_for, server_key
from ..data import FederatedDataset, split_examples
from ..models._model import Model, ModelWeights, as_weights
from ._evaluate import checked_seed


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Personalization:
    """The metrics of the same test examples, before and after each client's fine-tuning."""

    before: ClientMetrics
    after: ClientMetrics

    def __repr__(self) -> str:
        return f"Before fine-tuning, {self.before!r}\nAfter fine-tuning, {self.after!r}"


@user_frames
def evaluate_personalization(
    model: Model,
    weights: Any,
    data: FederatedDataset,
    optimizer: optax.GradientTransformation,
    *,
    test_fraction: float | None = None,
    test_data: FederatedDataset | None = None,
    batch_size: int = 20,
    epochs: int = 1,
    local_steps: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    higher_is_better: Mapping[str, bool] | None = None,
) -> Personalization:
    """Each client fine-tunes its own copy of the model on some examples, and tests on the rest.

    A client with one example is not tested, unless you give `test_data`. If fine-tuning diverges
    there is a warning, and those clients count as they are. Each call compiles anew, and each
    client must fit on a device.

    Args:
      model: As for `evaluate`.
      weights: Where every client starts.
      data: Clients that were held out of training.
      optimizer: The optax optimizer of the fine-tuning, which runs as in `local_training`.
      test_fraction: The share of each client's examples to test on, by default a half. They are
        those that `data.split_examples` holds out under the same seed.
      test_data: In place of `test_fraction`: the clients of this data set fine-tune on all their
        examples in `data`, and test on these.
      batch_size: Examples a step of fine-tuning.
      epochs: Passes over the fine-tuning examples.
      local_steps: In place of `epochs`, a number of steps.
      shuffle: Whether each pass takes the examples in a new random order.
      seed: Fixes the split, the shuffling and the model's own randomness.
      higher_is_better: As for `evaluate_clients`.
    """
    seed_array = checked_seed(model, seed)
    check_optimizer("optimizer", optimizer)
    train, test = _split(data, test_fraction, test_data, seed)
    batch_size = batch_size_for(train, check_integer("batch_size", batch_size, 1))
    client = Client(
        model,
        None,
        None,
        None,
        batch_size=batch_size,
        epochs=epochs,
        local_steps=local_steps,
        shuffle=shuffle,
    )
    rows, test_type = batch_size_for(test, None, model), fc.type_of(test.cohort([], capacity=1))
    traced = TracedModel(model, test, rows, test_type)
    measure = traced.client_sums

    def fine_tune(start: ModelWeights, train: fc.Sequence, test: fc.Sequence, key: Array) -> Any:
        train_key, test_key = jax.random.split(key)
        tuned = client.replace(weights=start, data=train, key=train_key).train(optimizer).weights
        return measure(start, test, test_key), measure(tuned, test, test_key), all_finite(tuned)

    @fc.federated_computation(traced.weights_type, None, None, None)
    def personalization(weights: fc.Value, train: fc.Value, test: fc.Value, seed: fc.Value) -> Any:
        keys = fc.federated_split_key(server_key(seed))
        tuned = fc.federated_map(fine_tune, (fc.federated_broadcast(weights), train, test, keys))
        return tuple(tuned)

    parts = []
    for cohort in cohorts_to_score(train, lambda: traced.is_ranked, int(test.sizes.max())):
        clients = np.asarray(cohort.ids)[np.asarray(cohort.mask)]
        held_out = test._cohort_at(clients, cohort.capacity)
        *sums, is_finite = personalization(as_weights(weights), cohort, held_out, seed_array)
        parts.append((*map(on_host, sums), np.asarray(is_finite.stacked)[np.asarray(cohort.mask)]))
    before, after, are_finite = zip(*parts, strict=True)
    if diverged := np.count_nonzero(~np.concatenate(are_finite)):
        warnings.warn(
            f"Fine-tuning left {diverged} of {test.num_clients} clients with NaN or Inf in their "
            "weights, and they count in the metrics as they are. Lower the learning rate.",
            RuntimeWarning,
            stacklevel=3,
        )
    owners = np.arange(test.num_clients)
    return Personalization(
        *(gather(test.client_ids, owners, sums, higher_is_better) for sums in (before, after))
    )


def _split(
    data: FederatedDataset, fraction: float | None, test: FederatedDataset | None, seed: int
) -> tuple[FederatedDataset, FederatedDataset]:
    """Two data sets with the same clients."""
    check_instance("data", data, FederatedDataset)
    if test is None:
        return split_examples(data, 0.5 if fraction is None else fraction, seed=seed)
    check_instance("test_data", test, FederatedDataset)
    if fraction is not None:
        raise ValueError("Give `test_fraction` or `test_data`, but not both.")
    if test.num_examples == 0:
        raise ValueError("`test_data` has no examples.")
    if strangers := sorted(set(test.client_ids.tolist()) - set(data.client_ids.tolist())):
        raise ValueError(
            f"`test_data` has the client {strangers[0]!r}, but `data` has nothing for it to "
            "fine-tune on. Both need the same ids."
        )
    return data if len(data) == len(test) else data.select(test.client_ids), test
