"""What a model is to the algorithms."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

import fedjax_core as fc
from fedjax_core._xla._digest import digest
from fedjax_core._xla._jaxprs import inputs_reaching, trace
from fedjax_core._xla._masking import warn_of_unmasked_rows, without_padding

from ._losses import cross_entropy

_KEY = jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32"))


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
      non_trainable: The new non-trainable state, if a training step changes it. Give all of it,
        with frozen arrays as they came. An array that is recomputed, as in `x * 1`, counts as
        changed and is uploaded.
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
        which matters only to statistics taken across the batch. A loss that takes such statistics
        and never reads `mask` gets a warning.
      eval_loss: Takes the place of `loss` in evaluation, for example without dropout.
    """

    init: Callable[[Array], Any]
    loss: Loss
    eval_loss: Loss | None = None
    _predict: Callable[..., Any] | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # How many classes each column of labels has, if that is known without a trace.
    _classes: Mapping[str, int] | None = dataclasses.field(default=None, kw_only=True, repr=False)
    # Labels that its loss is known to skip, so that no trial is compiled to find that out.
    _ignored_labels: tuple[int, ...] = dataclasses.field(default=(), kw_only=True, repr=False)
    # Built-in models treat each row alone. Classifiers and adapters use `without_padding`.
    _padding: Literal["unknown", "harmless", "removed"] = dataclasses.field(
        default="unknown", kw_only=True, repr=False
    )
    _frozen: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True, repr=False)
    # Lets a checkpoint know this model again when another release traces it differently.
    _settings: dict[str, Any] | None = dataclasses.field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("init", "loss"):
            if not callable(function := getattr(self, name)):
                raise TypeError(f"A model's `{name}` must be a function, but got {function!r}.")

    @property
    def frozen(self) -> frozenset[str]:
        """The paths of the non-trainable weights that an adapter or `lora` has frozen."""
        return self._frozen

    def predict(self, weights: Any, *inputs: Any) -> Any:
        """The outputs, such as logits, for a batch of inputs, computed as in evaluation.

        `weights` are `ModelWeights`, or the parameters of a model that has no other state.
        """
        if self._predict is None:
            raise TypeError(
                "A Model(init, loss) knows only its loss, so it cannot predict. Call your own "
                "function with the weights."
            )
        weights = jax.tree.map(jnp.asarray, as_weights(weights))
        return self._predict(weights, *map(jnp.asarray, inputs))

    def with_metrics(self, **metrics: Metric) -> Self:
        """This model with more metrics, in training and in evaluation.

        Each is a function `metric(predictions, batch)` that gives one value an example, or a pair
        `(numerators, denominators)` of such. A classifier's predictions are its logits. A metric
        that compares a batch's rows with each other does not see its padding.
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

    def _described(self, **settings: Any) -> Self:
        """Notes all that decides this model. A changed copy, as from `with_metrics`, has none."""
        vars(self)["_settings"] = settings
        return self

    @property
    def _shapes(self) -> Any:
        """Traced at each read, since a helper of `init` may have been redefined."""
        try:
            # A new function each time, or JAX would answer from its own cache.
            shapes = jax.eval_shape(lambda key: self.init(key), _KEY)
        except TypeError as error:
            error.add_note(
                "A model's `init(key)` must return arrays alone. For a Flax or Equinox module, "
                "use models.from_nnx, models.from_linen or models.from_equinox."
            )
            raise
        vars(self)["_last_shapes"] = shapes
        return shapes

    @functools.cached_property
    def _last_shapes(self) -> Any:
        """`_shapes` as last read, which every new process and evaluation does."""
        return self._shapes

    @property
    def _has_state(self) -> bool:
        return isinstance(self._last_shapes, ModelWeights)

    def _initial_weights(self, key: Array) -> ModelWeights:
        return as_weights(self.init(key))

    def _apply(
        self, weights: ModelWeights, batch: Any, mask: Array, key: Array, *, training: bool
    ) -> ModelOutput:
        loss = self.loss if training else self.eval_loss or self.loss
        inputs = weights if self._has_state else weights.trainable, batch, mask, key
        output = as_output(loss(*inputs))
        if getattr(output.losses, "shape", None) != mask.shape:
            got = getattr(output.losses, "shape", type(output.losses).__name__)
            raise TypeError(
                f"A model's loss must give one value an example, of shape {mask.shape}, but got "
                f"{got}. Do not average over the batch; put anything else in a ModelOutput."
            )
        if self._padding == "unknown":
            warn_of_unmasked_rows(
                lambda *xs: as_output(loss(*xs))._replace(predictions=None), *inputs
            )
        return output


_latest_versions: weakref.WeakKeyDictionary[Model, dict[fc.Type, Any]] = weakref.WeakKeyDictionary()


class ModelVersions:
    """The versions of a model's code that one learning process has traced.

    A compiled round keeps the code that it was traced from, even after a helper function of the
    model is redefined. Evaluation traces the model anew, so the round must then be rebuilt.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._recorded: set[tuple[fc.Type, str | None]] = set()

    def record(self, cohort_type: fc.Type) -> None:
        """Call it whenever the round is traced."""
        # A new context leaves the federated computation, in which a model cannot be called.
        version = contextvars.Context().run(self._version, cohort_type, self._model._last_shapes)
        self._recorded.add((cohort_type, version))
        latest = _latest_versions.setdefault(self._model, {})
        if latest.get(cohort_type, version) != version:
            jax.clear_caches()  # Parts that an earlier process has used hold the old traces.
        latest[cohort_type] = version

    def forget_if_changed(self) -> bool:
        """Whether the model now traces differently, so that the round must be rebuilt."""
        if all(self._version(type_, self._model._shapes) == old for type_, old in self._recorded):
            return False
        self._recorded.clear()
        return True

    def _version(self, cohort_type: fc.Type, shapes: Any) -> str | None:
        def apply(*inputs: Any) -> ModelOutput:
            return self._model._apply(*inputs, training=True)._replace(predictions=None)

        for rows in (1, 2):  # One row is quickest, as it has no padding to keep out.
            # A user's algorithm need not call the loss on such a batch, so it may well fail.
            with contextlib.suppress(Exception):
                inputs = abstract_inputs(shapes, cohort_type, rows)
                return digest(trace(apply, *inputs).closed).digest
        return None


def abstract_inputs(weights: Any, cohort_type: Any, rows: int) -> tuple[Any, ...]:
    """The shapes of what `Model._apply` takes, for a batch of this cohort's examples."""
    example = jax.eval_shape(lambda: fc.constant(0, cohort_type.member.element))
    return (
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), as_weights(weights)),
        jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), example),
        jax.ShapeDtypeStruct((rows,), bool),
        _KEY,
    )


def as_weights(weights: Any) -> ModelWeights:
    return weights if isinstance(weights, ModelWeights) else ModelWeights(weights)


def as_output(output: Any) -> ModelOutput:
    return output if isinstance(output, ModelOutput) else ModelOutput(output)


def _measuring(loss: Loss, metrics: Mapping[str, Metric]) -> Loss:
    def added(predictions: Any, batch: Any) -> OrderedDict[str, Any]:
        return OrderedDict((name, metric(predictions, batch)) for name, metric in metrics.items())

    unpadded = without_padding(lambda _, rows: added(*rows))

    def measured(weights: Any, batch: Any, mask: Array, key: Array) -> ModelOutput:
        output = as_output(loss(weights, batch, mask, key))
        if output.predictions is None:
            raise TypeError(
                "`with_metrics` needs the model's predictions. Return them from its loss, as "
                "ModelOutput(losses, predictions=...)."
            )
        if taken := sorted(metrics.keys() & (output.metrics or {})):
            raise ValueError(f"The model already has a metric `{taken[0]}`. Use another name.")
        rows = output.predictions, batch
        has_rows = all(getattr(x, "shape", ())[:1] == mask.shape for x in jax.tree.leaves(rows))
        new = unpadded(None, rows, mask) if has_rows else added(*rows)
        return output._replace(metrics={**(output.metrics or {}), **new})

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
        return apply(weights if model._has_state else weights.trainable, x)

    model = Model(init, loss, _predict=predict, _padding="removed")
    return model._described(model="classifier", apply=apply)


def columns_of(batch: Any, *names: str) -> list[Array]:
    if not isinstance(batch, Mapping) or not set(names) <= batch.keys():
        found = list(batch) if isinstance(batch, Mapping) else "no named columns"
        wanted = " and ".join(f"`{name}`" for name in names)
        raise ValueError(
            f"The model needs the column{'s' * (len(names) > 1)} {wanted}, "
            f"but the data has {found}."
        )
    return [batch[name] for name in names]


_KEEP_VALUES = ("convert_element_type", "reshape", "transpose", "squeeze", "broadcast_in_dim")
_LAYERS = ("dot_general", "conv_general_dilated")


def warn_of_raw_bytes(function: Callable[[Any, Any], Any], shared: Any, inputs: Any) -> None:
    """Scaling them here would be as silently wrong, for the many models that do it themselves."""
    are_bytes = [x.dtype == jnp.uint8 for x in jax.tree.leaves(inputs)]
    if not any(are_bytes):
        return
    traced = trace(functools.partial(function, shared), inputs)
    if any(
        itertools.compress(inputs_reaching(traced.closed.jaxpr, _LAYERS, _KEEP_VALUES), are_bytes)
    ):
        warnings.warn(
            "The model's first layer gets uint8 values as they are, from 0 to 255. If they are "
            "pixels, divide them by 255, in the model or in the data set.",
            RuntimeWarning,
            stacklevel=2,
        )
