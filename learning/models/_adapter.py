"""What the adapters share. Each turns a library's module into two flat dicts of named arrays."""

import dataclasses
import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fedjax_core._util._trees import any_key
from fedjax_core._xla._masking import without_padding

from ._losses import cross_entropy, widened
from ._model import (
    Loss,
    Model,
    ModelOutput,
    ModelWeights,
    as_output,
    as_weights,
    columns_of,
    warn_of_raw_bytes,
)
from ._paths import Names, Paths, as_names, chosen, path_name

Arrays = dict[str, Array]
BatchLoss = Callable[[Any, Any], Array | ModelOutput]

_TRUE_IN_TRAINING = ("train", "training", "is_train", "is_training", "enable_dropout")
_TRUE_IN_EVALUATION = ("deterministic", "inference", "use_running_average", "eval", "is_eval")


class Library(NamedTuple):
    """A module, as functions of its parameters and its other variables."""

    init: Callable[[Array], tuple[Arrays, Arrays]]
    # (parameters, variables, inputs, key, training) -> (outputs, variables)
    call: Callable[[Arrays, Arrays, list[Array], Array, bool], tuple[Any, Arrays]]
    restore: Callable[[Arrays, Arrays], Any]
    frozen: Collection[str] = ()  # The parameters that the module itself does not train.
    # Whether the parameter of this name has its layer's outputs on its first axis.
    is_outputs_first: Callable[[str], bool] = lambda name: False


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleModel(Model):
    """A `Model` that an adapter made. Its weights are dicts of arrays, by their paths."""

    _restore: Callable[[ModelWeights], Any] = dataclasses.field(kw_only=True, repr=False)
    _is_outputs_first: Callable[[str], bool] = dataclasses.field(
        default=lambda name: False, kw_only=True, repr=False
    )

    def restore(self, weights: Any) -> Any:
        """These weights in the library's own form, ready for inference.

        That is a copy of the module for PyTorch and Flax NNX, the variables for Flax Linen, and a
        module or `(module, state)` for Equinox. Any LoRA adapters are merged in.
        """
        return self._restore(as_weights(weights))


def adapt(
    library: Library,
    inputs: Names,
    loss: BatchLoss | None,
    frozen: Paths,
    compute_dtype: DTypeLike | None,
) -> ModuleModel:
    if loss is not None and not callable(loss):
        raise TypeError(f"`loss` must be a function of (outputs, batch), but got {loss!r}.")
    if compute_dtype is not None and not jnp.issubdtype(compute_dtype, jnp.floating):
        raise ValueError(f"`compute_dtype` must be a floating type, but got {compute_dtype!r}.")
    parameters, variables = jax.eval_shape(library.init, any_key())
    untrained = chosen(parameters, frozen, "frozen").union(library.frozen)
    floats = (name for name, x in parameters.items() if jnp.issubdtype(x.dtype, jnp.inexact))
    learned = [name for name in floats if name not in untrained]
    fixed = [name for name in parameters if name not in learned]

    def init(key: Array) -> Any:
        first, others = library.init(key)
        trainable = {name: first[name] for name in learned}
        rest = {name: first[name] for name in fixed} | others
        return ModelWeights(trainable, rest) if rest else trainable

    def separate(weights: ModelWeights) -> tuple[Arrays, Arrays]:
        named = {**weights.trainable, **dict(weights.non_trainable)}
        if missing := sorted((parameters.keys() | variables.keys()) - named.keys()):
            raise ValueError(
                f"The weights lack `{missing[0]}`. Pass the whole ModelWeights, as "
                "process.get_model_weights(state) gives them."
            )
        return {name: named[name] for name in parameters}, {name: named[name] for name in variables}

    def narrow(x: Array) -> Array:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(compute_dtype) if is_float and compute_dtype is not None else x

    def forward(
        weights: ModelWeights, xs: list[Array], key: Array, training: bool
    ) -> tuple[Any, Arrays]:
        """The outputs and the variables. One that has not changed is the very same object."""
        params, old = separate(weights)
        params, xs = jax.tree.map(narrow, (params, xs))
        outputs, new = library.call(params, old, xs, key, training)
        if compute_dtype is not None:
            outputs = jax.tree.map(lambda x: widened(x) if x.dtype == compute_dtype else x, outputs)
        return outputs, {n: x if new[n] is x else new[n].astype(x.dtype) for n, x in old.items()}

    def make_loss(training: bool) -> Loss:
        def score(shared: tuple[ModelWeights, Array], batch: Any) -> ModelOutput:
            xs = columns_of(batch, *as_names(inputs))
            outputs, new = forward(shared[0], xs, shared[1], training)
            losses, metrics, *_ = as_output((loss or _classification)(outputs, batch))
            return ModelOutput(losses, OrderedDict(metrics or {}), new if training else {}, outputs)

        unpadded = without_padding(score)

        def batch_loss(given: Any, batch: Any, mask: Array, key: Array) -> ModelOutput:
            weights = as_weights(given)
            warn_of_raw_bytes(score, (weights, key), batch)
            scored: ModelOutput = unpadded((weights, key), batch, mask)
            old, new = weights.non_trainable, scored.non_trainable
            is_same = all(x is old[name] for name, x in new.items())
            return scored._replace(non_trainable=None if is_same else old | new)

        return batch_loss

    return ModuleModel(
        init,
        make_loss(training=True),
        make_loss(training=False),
        _predict=lambda weights, *xs: forward(weights, list(xs), any_key(), training=False)[0],
        _ignored_labels=getattr(loss, "_ignored_labels", ()),
        _padding="removed",
        _frozen=frozenset(fixed),
        _restore=lambda weights: library.restore(*jax.tree.map(jnp.asarray, separate(weights))),
        _is_outputs_first=library.is_outputs_first,
    )


def _classification(outputs: Any, batch: Any) -> ModelOutput:
    logits = getattr(outputs, "logits", outputs)
    if not isinstance(logits, Array):
        raise TypeError(
            f"The module returns a {type(logits).__name__}, and not an array of logits. "
            "Pass `loss=`, a function of (outputs, batch)."
        )
    return ModelOutput(*cross_entropy(logits, *columns_of(batch, "y")))


def by_path(tree: Any) -> Arrays:
    """The leaves in their order, under names such as `layers/0/kernel`."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {path_name(path): x for path, x in leaves}
    if len(named) < len(leaves):
        raise ValueError("Two of the module's arrays have one path. Take `/` out of its names.")
    return named


def filled(like: Any, named: Mapping[str, Array]) -> Any:
    """The inverse of `by_path`."""
    return jax.tree.unflatten(jax.tree.structure(like), [named[name] for name in by_path(like)])


def mode_flags(names: Any, training: bool) -> dict[str, Any]:
    """A value for each of these names that is a usual switch between training and evaluation."""
    flags = dict.fromkeys(_TRUE_IN_TRAINING, training)
    flags |= dict.fromkeys(_TRUE_IN_EVALUATION, not training)
    return {name: value for name, value in flags.items() if name in names}


def parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def call_maker(make: Callable[..., Any], name: str, randomness: Any) -> Any:
    """Passes the randomness by keyword if it can, since a constructor often demands that."""
    return make(**{name: randomness}) if name in parameter_names(make) else make(randomness)
