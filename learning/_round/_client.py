"""One client in one round, and the loop in which it goes over its batches."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_instance, check_integer, check_optimizer
from fedjax_core._util._trees import cast_like, is_key, wide_zeros
from fedjax_core._xla._jaxprs import trace
from fedjax_core._xla._traces import inputs_unchanged

from .._scores._sums import Sums, add_sums, batch_sums
from ..models._model import Model, ModelWeights, as_output
from ..models._paths import completed, excluding, including
from ._extras import changed_leaves, with_changes
from ._optimizers import at_round
from ._sparse import on_rows
from ._steps import Loss, initial_state, take_step
from ._timing import steps_done


class _Carry(NamedTuple):
    """Weights that never change are `None`, so that the loop does not copy them."""

    trainable: Any
    non_trainable: Any
    state: Any
    sums: Sums


class _Batch(NamedTuple):
    """What a step knows of its batch."""

    inputs: tuple[Any, Array, Array]  # The rows, their mask and the model's key.
    examples: Array
    gradient: Any
    loss: Loss | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trained:
    """Where a client's pass over its batches ends. A `client_step` returns one.

    Attributes:
      weights: The `ModelWeights` at the end.
      optimizer_state: The optimizer's last state, or `None` if there was no optimizer.
    """

    weights: ModelWeights
    optimizer_state: Any
    _: dataclasses.KW_ONLY
    _start: ModelWeights
    _has_extras: bool  # Whether training changes any non-trainable state.
    _sums: Sums
    _examples: Array
    _local: frozenset[str]
    _update: Any = None
    _weight: Any = None
    _direct: Any = None
    _state: Any = None

    @property
    def update(self) -> Any:
        """What the aggregator gets. After `Client.train` it is `start - end`.

        It has `None` in the places of weights that stay on the client.
        """
        if self._update is not None:
            return self._update
        change = jax.tree.map(jnp.subtract, self._start.trainable, self.weights.trainable)
        return excluding(change, self._local)

    @property
    def steps(self) -> Array:
        """The number of batches, as an int32 scalar."""
        return self._sums["num_batches"]

    def send(
        self, update: Any = None, *, weight: Any = None, direct: Any = None, state: Any = None
    ) -> Self:
        """A copy that sends or keeps something else. What is left out stays as it is.

        Args:
          update: Goes to the aggregator. If it is not like the trainable weights, give
            `local_training` an `upload_like`.
          weight: The client's weight, in place of the one from `client_weighting`.
          direct: Goes around the aggregator, to `Server.direct`.
          state: What the client keeps until it next takes part.
        """
        given = {"_update": update, "_weight": weight, "_direct": direct, "_state": state}
        return dataclasses.replace(self, **{k: v for k, v in given.items() if v is not None})


def _new_differentiator() -> Callable[..., Any]:
    """Jitted so that the model's trace is kept, however often the loop around it is traced."""

    def differentiate(model: Model, weights: ModelWeights, *inputs: Any) -> Any:
        return jax.value_and_grad(_mean_loss, has_aux=True)(*weights, model, *inputs)

    return jax.jit(differentiate, static_argnums=0, inline=True)


def _mean_loss(
    trainable: Any, non_trainable: Any, model: Model, batch: Any, mask: Array, key: Array
) -> tuple[Array, tuple[Any, Sums]]:
    """The loss, with the new non-trainable state or `None`, and the sums of the metrics."""
    output = model._apply(ModelWeights(trainable, non_trainable), batch, mask, key, training=True)
    sums = batch_sums(output, mask)
    return sums["loss"][0] / jnp.maximum(sums["num_examples"], 1), (output.non_trainable, sums)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Client:
    """One client in one round, inside a local function. `local_training` makes it.

    Attributes:
      model: What is trained.
      weights: The `ModelWeights` that the client received, with its own `local` ones among them.
        It trains from these.
      data: Its examples, as a `fc.Sequence`.
      key: Follows from the seed, the round and the client's id. `train` and `gradient` use it up,
        so split it if you call more than one of them, or draw from it yourself.
      round: The number of the round in which it started, from 0.
      age: The server's steps since then, which are 0 unless the algorithm is asynchronous.
      progress: If stragglers send partial work, the share of its steps that it has time for. Each
        of `train`, `gradient` and `sum` stops there.
      shared: What the server shares of its own state.
      state: What this client kept when it last took part.
      batch_size: As for `local_training`, as are `epochs`, `local_steps` and `shuffle`.
    """

    model: Model
    weights: Any
    data: Any
    key: Any
    _: dataclasses.KW_ONLY
    round: Array | int = 0
    age: Array | int = 0
    progress: Array | None = None
    shared: Any = None
    state: Any = None
    batch_size: int = 20
    epochs: int = 1
    local_steps: int | None = None
    shuffle: bool = True
    _local: frozenset[str] = frozenset()
    _rows: Any = None  # By path, the indices of the rows that it has of each sparse table.
    _differentiate: Callable[..., Any] = dataclasses.field(default_factory=_new_differentiator)

    def __post_init__(self) -> None:
        check_instance("model", self.model, Model)
        check_integer("batch_size", self.batch_size, 1)
        check_integer("epochs", self.epochs, 1)
        if self.local_steps is not None:
            check_integer("local_steps", self.local_steps, 1)
            if self.epochs != 1:
                raise ValueError(
                    "Give `epochs` or `local_steps`, but not both: "
                    f"got {self.epochs} and {self.local_steps}."
                )

    def replace(self, **attributes: Any) -> Self:
        """A copy with other attributes, such as `weights` to start from, or another `model`."""
        return dataclasses.replace(self, **attributes)

    def train(
        self,
        optimizer: optax.GradientTransformation,
        *,
        gradient: Callable[[Any, Any, Any, Array, Array], Any] | None = None,
        fixed_state: Any = None,
        only: Literal["local", "shared"] | None = None,
        epochs: int | None = None,
    ) -> Trained:
        """Starts `optimizer` afresh, and steps on the mean loss of each batch.

        Keys in the optimizer's state are replaced by ones that follow from `key`. An optimizer that
        cannot step without the loss gets it, by optax's keywords `value`, `grad` and `value_fn`.

        Args:
          optimizer: An optax optimizer.
          gradient: `gradient(plain, trainable, batch, mask, key)` gives the gradient to step on, in
            place of `plain`, which is that of the loss. `key` is the one that the model got.
          fixed_state: A state of `optimizer`, from which every step starts. Only its keys advance.
          only: Trains only the `"local"` weights, or only the `"shared"` ones. The optimizer then
            sees `None` in the places of the others.
          epochs: In place of the client's own. With `local_steps`, an epoch is so many steps.
        """
        if epochs is not None:
            steps = self.local_steps and self.local_steps * check_integer("epochs", epochs, 1)
            longer = self.replace(local_steps=steps) if steps else self.replace(epochs=epochs)
            return Client.train(
                longer, optimizer, gradient=gradient, fixed_state=fixed_state, only=only
            )
        check_optimizer("optimizer", optimizer)
        if gradient is not None:
            self._refuse_sparse("a `gradient=` function")
        if only not in ("local", "shared", None):
            raise ValueError(f"`only` must be 'local', 'shared' or None, but got {only!r}.")

        def part(tree: Any) -> Any:
            if only is None:
                return tree
            return (including if only == "local" else excluding)(tree, self._local)

        if not jax.tree.leaves(start := part(self.weights.trainable)):
            raise ValueError(f"The model has no {only} weights to train. Check `local`.")
        first = initial_state(optimizer, start) if fixed_state is None else fixed_state
        first = at_round(first, self.round)
        if any(map(is_key, jax.tree.leaves(first))):
            first = fc.reseed(first, self.key)

        def carried(state: Any) -> list[Any]:
            """The loop holds a copy of these for each client. The others stay as they were."""
            return [x if fixed_state is None or is_key(x) else None for x in jax.tree.leaves(state)]

        def whole(leaves: list[Any]) -> Any:
            old, structure = jax.tree.flatten(first)
            return jax.tree.unflatten(structure, map(_latest, old, leaves))

        def advance(trainable: Any, state: Any, batch: _Batch) -> tuple[Any, Any]:
            used = batch.gradient
            if gradient is not None:
                used = gradient(used, self._with_rest(trainable), *batch.inputs)
            trainable, state = take_step(optimizer, part(used), whole(state), trainable, batch.loss)
            return trainable, carried(state)

        end = self._loop(advance, start, carried(first))
        return self._trained(end, whole(end.state))

    def gradient(self) -> Trained:
        """Takes no step. The update is the mean gradient over the batches' examples, or zeros."""

        def advance(_: None, total: Any, batch: _Batch) -> tuple[None, Any]:
            wide = cast_like(batch.gradient, total)
            return None, jax.tree.map(lambda t, g: t + g * batch.examples, total, wide)

        end = self._loop(advance, None, wide_zeros(self.weights.trainable))
        count = jnp.maximum(end.sums["num_examples"], 1)
        mean = jax.tree.map(lambda total: total / count, end.state)
        return self._sending_gradient(end, mean)

    def sum(self, function: Callable[[Any, Array], tuple[Any, Any]]) -> Trained:
        """Takes no gradient. The update is a sum over the batches.

        `function(batch, mask)` gives a pair: what to add, leaving out the rows whose mask is false,
        and the batch's losses or `ModelOutput`, for the metrics.
        """
        self._refuse_sparse("`client.sum`")

        def measure(masked: tuple[Any, Array]) -> tuple[Any, Sums]:
            terms, output = function(*masked)
            return terms, batch_sums(as_output(output), masked[1])

        batches = self._batches(self.key).map(measure)
        total, sums = batches.reduce(jax.tree.map(jnp.zeros_like, batches.element_spec), add_sums)
        return self._trained(_Carry(None, None, None, sums), None).send(total)

    def _batches(self, key: Array) -> fc.Sequence:
        # Rows beyond the largest client could only be padding.
        size = min(self.batch_size, self.data.max_length or self.batch_size)
        batches = (self.data.shuffle(key) if self.shuffle else self.data).batch(size)
        passes = self.local_steps or self.epochs
        batches = batches.repeat(passes) if passes > 1 else batches
        batches = batches if self.local_steps is None else batches.take(self.local_steps)
        if self.progress is None:
            return batches
        return batches.take(steps_done(batches.length, self.progress))

    def _loop(
        self, advance: Callable[[Any, Any, _Batch], tuple[Any, Any]], trainable: Any, state: Any
    ) -> _Carry:
        """Does `trainable, state = advance(trainable, state, batch)` for each batch."""
        shuffle_key, model_key = jax.random.split(self.key)
        batches = self._batches(shuffle_key)
        model = self.model if self._rows is None else on_rows(self.model, self._rows)

        def step(carry: _Carry, masked: tuple[Any, Array]) -> _Carry:
            weights = self._weights_in(carry)
            inputs = *masked, jax.random.fold_in(model_key, carry.sums["num_batches"])
            (value, (non_trainable, sums)), gradient = self._differentiate(model, weights, *inputs)

            def loss(part: Any) -> Array:
                return _mean_loss(self._with_rest(part), weights.non_trainable, model, *inputs)[0]

            batch = _Batch(inputs, sums["num_examples"], gradient, Loss(value, loss))
            trainable, state = advance(carry.trainable, carry.state, batch)
            changed = changed_leaves(non_trainable, changes)
            return _Carry(trainable, changed, state, add_sums(carry.sums, sums))

        changes, sums = self._probe(model, *batches.element_spec)
        non_trainable = changed_leaves(self.weights.non_trainable, changes)
        zeros = jax.tree.map(jnp.zeros_like, sums)
        return batches.reduce(_Carry(trainable, non_trainable, state, zeros), step)

    def _probe(self, model: Model, batch: Any, mask: Any) -> tuple[list[bool], Sums]:
        """Whether a step changes each non-trainable leaf, and the shapes of its sums."""

        def measure(non_trainable: Any, *inputs: Any) -> Any:
            weights = ModelWeights(self.weights.trainable, non_trainable)
            return self._differentiate(model, weights, *inputs)[0][1]

        traced = trace(measure, self.weights.non_trainable, batch, mask, self.key)
        new, sums = traced.results
        if new is None:
            return [], sums
        before: Any = jax.tree.structure(self.weights.non_trainable)
        if (after := jax.tree.structure(new)) != before:
            raise TypeError(
                "A model's loss must give `non_trainable` whole and in the form that it got, "
                f"which is {before!s:.300}, but gave {after!s:.300}."
            )
        sources = inputs_unchanged(traced.closed)[: before.num_leaves]
        return [source != i for i, source in enumerate(sources)], sums

    def _weights_in(self, carry: _Carry) -> ModelWeights:
        non_trainable = with_changes(self.weights.non_trainable, carry.non_trainable)
        return ModelWeights(self._with_rest(carry.trainable), non_trainable)

    def _with_rest(self, trainable: Any) -> Any:
        return completed(trainable, self.weights.trainable)

    def _refuse_sparse(self, reader: str) -> None:
        if self._rows is not None:
            raise ValueError(
                f"With `sparse` a client has only some rows of a table, so {reader} would look up "
                "the wrong ones. Put that term into the model's loss, or leave `sparse` out."
            )

    def _sending_gradient(self, end: _Carry, gradient: Any) -> Trained:
        gradient = cast_like(gradient, self.weights.trainable)
        return self._trained(end, None).send(excluding(gradient, self._local))

    def _trained(self, end: _Carry, optimizer_state: Any) -> Trained:
        examples = end.sums["num_examples"] if self.local_steps is None else self.data.length
        if self.progress is not None:  # As in FedProx, a straggler keeps its whole weight.
            examples = self.data.length * self.epochs
        return Trained(
            self._weights_in(end),
            optimizer_state,
            _start=self.weights,
            _has_extras=end.non_trainable is not None,
            _sums=end.sums,
            _local=self._local,
            _examples=examples,
        )


def _latest(old: Any, new: Any) -> Any:
    return old if new is None else new
