"""The one loop in which a client goes over its batches, and FedAvg's client work."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_instance, check_integer, check_optimizer
from fedjax_core._util._trees import any_key, cast_like, wide_zeros

from ..models._model import Model, ModelWeights
from ._client_rounds import plain_client_work, screened
from ._metrics import Sums, add_sums, batch_sums
from ._parts import ClientResult, ClientWork, initial_state
from ._schedules import at_round

Weighting = Literal["examples", "uniform"]


class Trained(NamedTuple):
    """Where a client's loop ends."""

    trainable: Any
    optimizer_state: Any
    non_trainable: Any  # None if the model never changes it.
    sums: Sums

    def weights(self, start: ModelWeights) -> ModelWeights:
        return ModelWeights(self.trainable, _latest(start, self.non_trainable))

    def update(self, start: ModelWeights) -> Any:
        return jax.tree.map(jnp.subtract, start.trainable, self.trainable)


class Trainer:
    """Local functions for one client. Algorithms differ in the optimizer that they hand it."""

    def __init__(
        self,
        model: Model,
        batch_size: int = 20,
        epochs: int = 1,
        local_steps: int | None = None,
        shuffle: bool = True,
        client_weighting: Weighting = "examples",
    ) -> None:
        check_instance("model", model, Model)
        check_weighting("client_weighting", client_weighting)
        self.model, self._shuffle, self._weighting = model, shuffle, client_weighting
        self._batch_size = check_integer("batch_size", batch_size, 1)
        self._epochs = check_integer("epochs", epochs, 1)
        self._steps = None if local_steps is None else check_integer("local_steps", local_steps, 1)
        if local_steps is not None and epochs != 1:
            raise ValueError(
                f"Give `epochs` or `local_steps`, but not both: got {epochs} and {local_steps}."
            )
        # Jitted so that its trace is kept, however often the loop around it is traced.
        self._measure = jax.jit(functools.partial(_batch_gradient, model), inline=True)

    def train(
        self,
        optimizer: optax.GradientTransformation,
        start: ModelWeights,
        data: fc.Sequence,
        key: Array,
        round: Array | int = 0,
    ) -> Trained:
        """Starts `optimizer` afresh, and steps on the mean loss of each batch."""

        def advance(trainable: Any, state: Any, gradient: Any, examples: Array) -> tuple[Any, Any]:
            changes, state = optimizer.update(gradient, state, trainable)
            return optax.apply_updates(trainable, changes), state

        fresh = at_round(initial_state(optimizer, start.trainable), round)
        return self._loop(advance, (start.trainable, fresh), start, data, key)

    def gradient(self, start: ModelWeights, data: fc.Sequence, key: Array) -> tuple[Any, Trained]:
        """The mean gradient at `start` over the batches' examples; zeros if there are none."""

        def advance(_: None, total: Any, gradient: Any, examples: Array) -> tuple[None, Any]:
            wide = cast_like(gradient, total)
            return None, jax.tree.map(lambda t, g: t + g * examples, total, wide)

        end = self._loop(advance, (None, wide_zeros(start.trainable)), start, data, key)
        count = jnp.maximum(end.sums["num_examples"], 1)
        mean = jax.tree.map(lambda total: total / count, end.optimizer_state)
        return cast_like(mean, start.trainable), end._replace(trainable=start.trainable)

    def report(
        self, trained: Trained, start: ModelWeights, data: fc.Sequence, upload: Any = None
    ) -> tuple[ClientResult, Sums]:
        """What the client sends, by default its update, and its metrics; zeros if not finite."""
        checked = upload
        if upload is None:
            # XLA would store an update that two steps read, so the check reads its negative.
            upload = trained.update(start)
            checked = jax.tree.map(jnp.subtract, trained.trainable, start.trainable)
        examples = trained.sums["num_examples"] if self._steps is None else data.length
        weight = jnp.float32(examples if self._weighting == "examples" else 1)
        result = ClientResult(upload, weight, trained.non_trainable)
        return screened(start, result, trained.sums, checked)

    def _batches(self, data: fc.Sequence, key: Array) -> fc.Sequence:
        # Rows beyond the largest client could only be padding.
        size = min(self._batch_size, data.max_length or self._batch_size)
        batches = (data.shuffle(key) if self._shuffle else data).batch(size)
        passes = self._steps or self._epochs
        batches = batches.repeat(passes) if passes > 1 else batches
        return batches if self._steps is None else batches.take(self._steps)

    def _loop(
        self,
        advance: Callable[[Any, Any, Any, Array], tuple[Any, Any]],
        first: tuple[Any, Any],
        start: ModelWeights,
        data: fc.Sequence,
        key: Array,
    ) -> Trained:
        """Weights that never change are `None` in the carry, and are read from `start`."""
        shuffle_key, model_key = jax.random.split(key)
        batches = self._batches(data, shuffle_key)

        def step(carry: Trained, batch: Any) -> Trained:
            trainable, state, non_trainable, sums = carry
            current = ModelWeights(
                start.trainable if trainable is None else trainable, _latest(start, non_trainable)
            )
            key = jax.random.fold_in(model_key, sums["num_batches"]) if is_random else any_key()
            gradient, non_trainable, new_sums = self._measure(current, *batch, key)
            trainable, state = advance(trainable, state, gradient, new_sums["num_examples"])
            return Trained(trainable, state, non_trainable, add_sums(sums, new_sums))

        trace = jax.make_jaxpr(self._measure, return_shape=True)
        traced, (_, changed, sums) = trace(start, *batches.element_spec, key)
        # JAX prunes nothing inside a loop, and keys that nobody uses are slow to compile.
        is_random = _uses_last_input(traced.jaxpr)
        non_trainable = None if changed is None else start.non_trainable
        zero = jax.tree.map(jnp.zeros_like, sums)
        return batches.reduce(Trained(*first, non_trainable, zero), step)


def _batch_gradient(
    model: Model, weights: ModelWeights, batch: Any, mask: Array, key: Array
) -> tuple[Any, Any, Sums]:
    """The gradient of the mean loss, the new non-trainable state or `None`, and the sums."""

    def mean_loss(trainable: Any) -> tuple[Array, Any]:
        current = weights._replace(trainable=trainable)
        output = model._apply(current, batch, mask, key, training=True)
        sums = batch_sums(output, mask)
        return sums["loss"][0] / jnp.maximum(sums["num_examples"], 1), (output.non_trainable, sums)

    gradient, (non_trainable, sums) = jax.grad(mean_loss, has_aux=True)(weights.trainable)
    return gradient, non_trainable, sums


def _latest(start: ModelWeights, non_trainable: Any) -> Any:
    return start.non_trainable if non_trainable is None else non_trainable


def _uses_last_input(jaxpr: Any) -> bool:
    used = [*jaxpr.outvars, *(var for equation in jaxpr.eqns for var in equation.invars)]
    return any(var is jaxpr.invars[-1] for var in used)


def check_weighting(name: str, weighting: Any) -> None:
    if weighting not in ("examples", "uniform"):
        raise ValueError(f"`{name}` must be 'examples' or 'uniform', but got {weighting!r}.")


def local_training(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    batch_size: int = 20,
    epochs: int = 1,
    local_steps: int | None = None,
    shuffle: bool = True,
    client_weighting: Weighting = "examples",
) -> ClientWork:
    """Each client starts `optimizer` afresh and steps on the mean loss of each of its batches.

    A pass's last batch may be short. A client whose update is not finite sends zeros with
    weight 0, and counts in `rejected_clients` and in no other metric.

    Args:
      model: What to train.
      optimizer: The clients' optax optimizer.
      batch_size: Examples a step.
      epochs: Passes over a client's examples.
      local_steps: In place of `epochs`: every client with examples takes exactly so many steps,
        in as many passes as that needs.
      shuffle: Whether each pass takes the examples in a new random order.
      client_weighting: `"examples"` weighs a client by the examples that it holds, times
        `epochs`; `"uniform"` gives each client the weight 1.
    """
    trainer = Trainer(model, batch_size, epochs, local_steps, shuffle, client_weighting)
    check_optimizer("client_optimizer", optimizer)

    def train_client(start: ModelWeights, data: fc.Sequence, key: Array, round: Array) -> Any:
        trained = trainer.train(optimizer, start, data, key, round)
        return trainer.report(trained, start, data)

    return plain_client_work(model, train_client)
