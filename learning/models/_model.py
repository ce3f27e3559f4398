"""What a model is to the algorithms."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_core._xla._masking import without_padding

from ._losses import Scores, cross_entropy
from ._pixels import warn_of_raw_bytes


class ModelWeights(NamedTuple):
    """A model's variables. Only `trainable` gets gradients."""

    trainable: Any
    non_trainable: Any = ()


class ModelOutput(NamedTuple):
    """What a loss function returns if it has more than the losses to say.

    Attributes:
      losses: One loss an example.
      metrics: By name, one value an example, or a pair `(numerators, denominators)` of such. The
        reported metric is the sum of the values over the number of examples, or over the sum of
        the denominators.
      non_trainable: The new non-trainable state, if a training step changes it.
      predictions: What the model computed, such as logits, for the metrics of `with_metrics`.
    """

    losses: Array
    metrics: Mapping[str, Any] | None = None
    non_trainable: Any = None
    predictions: Any = None


Loss = Callable[[Any, Any, Array, Array], Array | ModelOutput]
Metric = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """The general form of a model.

    Attributes:
      init: `init(key)` gives the parameters, or `ModelWeights` if there is non-trainable state.
      loss: `loss(weights, batch, mask, key)` gives one loss an example, or a `ModelOutput`.
        `weights` has the form that `init` returned. Rows whose `mask` is false are padding,
        which matters only to statistics taken across the batch.
      eval_loss: Takes the place of `loss` in evaluation, for example without dropout.
    """

    init: Callable[[Array], Any]
    loss: Loss
    eval_loss: Loss | None = None
    _predict: Callable[..., Any] | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for name in ("init", "loss"):
            if not callable(function := getattr(self, name)):
                raise TypeError(f"A model's `{name}` must be a function, but got {function!r}.")

    def predict(self, weights: Any, *inputs: Any) -> Any:
        """The outputs, such as logits, for a batch of inputs, computed as in evaluation.

        `weights` are `ModelWeights`, or the parameters of a model that has no other state.
        """
        if self._predict is None:
            raise TypeError(
                "A Model(init, loss) knows only its loss, so it cannot predict. Call your own "
                "function with the weights."
            )
        return self._predict(as_weights(weights), *map(jnp.asarray, inputs))

    def with_metrics(self, **metrics: Metric) -> Self:
        """This model with more metrics, in training and in evaluation.

        Each is a function `metric(predictions, batch)` that gives one value an example, or a pair
        `(numerators, denominators)` of such. A classifier's predictions are its logits.
        """
        for name, metric in metrics.items():
            if not callable(metric):
                raise TypeError(
                    f"The metric `{name}` must be a function of (predictions, batch), "
                    f"but got {metric!r}."
                )
        return dataclasses.replace(
            self,
            loss=_measuring(self.loss, metrics),
            eval_loss=self.eval_loss and _measuring(self.eval_loss, metrics),
        )

    @functools.cached_property
    def _shapes(self) -> Any:
        key = jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))
        try:
            return jax.eval_shape(self.init, key)
        except TypeError as error:
            error.add_note(
                "A model's `init(key)` must return arrays alone. For a Flax or Equinox module, "
                "use models.from_nnx, models.from_linen or models.from_equinox."
            )
            raise

    def _initial_weights(self, key: Array) -> ModelWeights:
        return as_weights(self.init(key))

    def _apply(
        self, weights: ModelWeights, batch: Any, mask: Array, key: Array, *, training: bool
    ) -> ModelOutput:
        loss = self.loss if training else self.eval_loss or self.loss
        has_state = isinstance(self._shapes, ModelWeights)
        output = as_output(loss(weights if has_state else weights.trainable, batch, mask, key))
        if getattr(output.losses, "shape", None) != mask.shape:
            got = getattr(output.losses, "shape", type(output.losses).__name__)
            raise TypeError(
                f"A model's loss must give one value an example, of shape {mask.shape}, but got "
                f"{got}. Do not average over the batch; put anything else in a ModelOutput."
            )
        return output


def as_weights(weights: Any) -> ModelWeights:
    return weights if isinstance(weights, ModelWeights) else ModelWeights(weights)


def as_output(output: Any) -> ModelOutput:
    return output if isinstance(output, ModelOutput) else ModelOutput(output)


def _measuring(loss: Loss, metrics: Mapping[str, Metric]) -> Loss:
    def measured(weights: Any, batch: Any, mask: Array, key: Array) -> ModelOutput:
        output = as_output(loss(weights, batch, mask, key))
        if output.predictions is None:
            raise TypeError(
                "`with_metrics` needs the model's predictions. Return them from its loss, as "
                "ModelOutput(losses, predictions=...)."
            )
        if taken := sorted(metrics.keys() & (output.metrics or {})):
            raise ValueError(f"The model already has a metric `{taken[0]}`. Use another name.")
        added = {name: metric(output.predictions, batch) for name, metric in metrics.items()}
        return output._replace(metrics={**(output.metrics or {}), **added})

    return measured


def classifier(init: Callable[[Array], Any], apply: Callable[[Any, Array], Array]) -> Model:
    """A model with softmax cross-entropy and accuracy, for data with the columns `x` and `y`.

    `y` holds integer classes, from 0. A label that has no logit makes the loss NaN. Statistics
    that `apply` takes across the batch leave its padding out.

    Args:
      init: `init(key)` gives the parameters.
      apply: `apply(params, x)` gives the logits of a batch.
    """
    if not callable(apply):
        raise TypeError(f"A classifier's `apply` must be a function, but got {apply!r}.")
    unpadded = without_padding(apply)

    def loss(params: Any, batch: Any, mask: Array, key: Array) -> ModelOutput:
        x, y = columns_of(batch, "x", "y")
        warn_of_raw_bytes(apply, params, x)
        logits = unpadded(params, x, mask)
        return ModelOutput(*cross_entropy(logits, y), predictions=logits)

    def predict(weights: ModelWeights, x: Array) -> Array:
        return apply(weights if isinstance(model._shapes, ModelWeights) else weights.trainable, x)

    model = Model(init, loss, _predict=predict)
    return model


def supervised(
    init: Callable[[Array], Any],
    apply: Callable[[Any, Array, Array | None], Array],
    objective: Callable[[Array, Array], Scores],
) -> Model:
    """A model whose `apply(params, x, key)` treats each row alone. Evaluation gives it no key."""

    def loss(params: Any, batch: Any, mask: Array, key: Array | None) -> ModelOutput:
        x, y = columns_of(batch, "x", "y")
        outputs = apply(params, x, key)
        return ModelOutput(*objective(outputs, y), predictions=outputs)

    return Model(
        init,
        loss,
        lambda params, batch, mask, key: loss(params, batch, mask, None),
        _predict=lambda weights, x: apply(weights.trainable, x, None),
    )


def columns_of(batch: Any, *names: str) -> list[Array]:
    if not isinstance(batch, Mapping) or not set(names) <= batch.keys():
        found = list(batch) if isinstance(batch, Mapping) else "no named columns"
        wanted = " and ".join(f"`{name}`" for name in names)
        raise ValueError(
            f"The model needs the column{'s' * (len(names) > 1)} {wanted}, "
            f"but the data has {found}."
        )
    return [batch[name] for name in names]
