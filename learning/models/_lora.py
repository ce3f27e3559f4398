"""Low-rank adaptation (Hu et al., 2022) of any model whose weights have paths."""

import functools
import math
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_core._util._checks import check_above_zero, check_flags, check_instance, check_integer
from fedjax_core._xla._low_rank import LowRankSum, added, call_unadded
from fedjax_core._xla._remat import call_rematerialized

from ._adapter import Arrays, ModuleModel, by_path
from ._model import Loss, Model, ModelOutput, ModelWeights, as_output, as_weights
from ._paths import Paths, chosen

_DOMAIN = 0x104A104A  # Keeps the adapters' keys apart from those that the base splits off.


def lora(
    model: Model,
    rank: int = 8,
    targets: Paths = "*",
    *,
    alpha: float | None = None,
    freeze_a: bool = False,
    also_train: Paths = (),
    remat: bool = False,
) -> ModuleModel:
    """Freezes a model, and trains a low-rank addition to some of its matrices.

    Each target `W` acts as `W + alpha / rank * B A`. `A` reads the layer's inputs and is drawn from
    the run's seed, and `B` starts at zero. Their paths are the target's, with `/lora_a` and
    `/lora_b`. They are float32, even if the base is narrower. `restore` merges them into it.

    Args:
      model: Any model. Its running statistics still change.
      rank: The inner size of `B A`.
      targets: The weights to adapt: paths or glob patterns, or a function from a path to a bool. Of
        those, only floating arrays with two axes or more count, and they may be frozen already. A
        layer's outputs are taken to be the last axis, unless the model is from PyTorch or Equinox.
        An array with more axes is factored where the factors are smallest, and layers that are
        stacked in one array share one factor.
      alpha: By default it is `rank`, so that the addition is not scaled.
      freeze_a: Trains only `B` (FFA-LoRA; Sun et al., 2024). The mean of the clients' `B` then
        gives exactly the mean of their additions.
      also_train: Weights that go on training in full, such as a new head. They are not adapted.
      remat: Saves memory by computing most activations again for the gradient.
    """
    check_instance("model", model, Model)
    rank = check_integer("rank", rank, 1)
    alpha = rank if alpha is None else alpha
    check_above_zero(alpha=alpha)
    check_flags(freeze_a=freeze_a, remat=remat)
    like = as_weights(model._shapes)
    trained, others = _paths(like)
    shapes = dict(zip(trained + others, jax.tree.leaves(like), strict=True))
    kept = chosen(trained, also_train, "also_train")
    adapted = _matrices(shapes, chosen(shapes, targets, "targets") - kept)
    is_outputs_first = getattr(model, "_is_outputs_first", lambda name: False)

    def factor_names(name: str) -> tuple[str, str]:
        """The factor that has the weight's leading axes, and then the other."""
        a, b = f"{name}/lora_a", f"{name}/lora_b"
        return (b, a) if is_outputs_first(name) else (a, b)

    def init(key: Array) -> ModelWeights:
        base = dict(zip(shapes, jax.tree.leaves(as_weights(model.init(key))), strict=True))
        trainable = {name: base.pop(name) for name in kept}
        for i, name in enumerate(adapted):
            sizes = dict(zip(factor_names(name), _factor_shapes(shapes[name], rank), strict=True))
            (a, a_shape), (b, b_shape) = sorted(sizes.items())
            dtype = jnp.promote_types(shapes[name].dtype, jnp.float32)
            bound = (math.prod(a_shape) / rank) ** -0.5
            own_key = jax.random.fold_in(jax.random.fold_in(key, _DOMAIN), i)
            drawn = jax.random.uniform(own_key, a_shape, dtype, -bound, bound)
            (base if freeze_a else trainable)[a], trainable[b] = drawn, jnp.zeros(b_shape, dtype)
        return ModelWeights(trainable, base)

    def with_sums(weights: ModelWeights) -> ModelWeights:
        """The weights in the form that `model` takes."""
        named = {**weights.trainable, **dict(weights.non_trainable)}
        if missing := sorted({*shapes, *(x for n in adapted for x in factor_names(n))} - {*named}):
            raise ValueError(
                f"The weights lack `{missing[0]}`. Pass the whole ModelWeights, as "
                "process.get_model_weights(state) gives them."
            )
        for name in adapted:
            left, right = (jnp.asarray(named[x]) for x in factor_names(name))
            named[name] = LowRankSum(named[name], left * (alpha / rank), right)
        return jax.tree.unflatten(jax.tree.structure(like), [named[name] for name in shapes])

    def own_form(weights: ModelWeights) -> Any:
        return weights if model._has_state else weights.trainable

    def adapt_loss(loss: Loss) -> Loss:
        def whole_loss(weights: ModelWeights, *inputs: Any) -> ModelOutput:
            output = as_output(loss(own_form(weights), *inputs))
            # A trace would sort the keys of a plain dict.
            return output._replace(metrics=OrderedDict(output.metrics or {}))

        def adapted_loss(weights: ModelWeights, *inputs: Any) -> ModelOutput:
            output: ModelOutput = call_unadded(whole_loss, with_sums(weights), *inputs)
            if output.non_trainable is None:
                return output
            tree: Any = jax.tree.structure(like.non_trainable)
            new = tree.flatten_up_to(output.non_trainable)
            changes = {n: x for n, x in zip(others, new, strict=True) if _is_state(n, x, adapted)}
            return output._replace(non_trainable={**weights.non_trainable, **changes})

        return adapted_loss

    def predict(weights: ModelWeights, *inputs: Array) -> Any:
        return call_unadded(model.predict, with_sums(weights), *inputs)

    def restore(weights: ModelWeights) -> Any:
        merged = added(with_sums(weights))
        return model.restore(merged) if isinstance(model, ModuleModel) else own_form(merged)

    loss, base = adapt_loss(model.loss), {*trained, *adapted, *model.frozen} - kept
    return ModuleModel(
        init,
        functools.partial(call_rematerialized, loss) if remat else loss,
        adapt_loss(model.eval_loss or model.loss),
        _predict=model._predict and predict,
        _classes=model._classes,
        _ignored_labels=model._ignored_labels,
        _padding=model._padding,
        _frozen=frozenset(base | ({f"{name}/lora_a" for name in adapted} if freeze_a else set())),
        _restore=restore,
    )


def _paths(weights: ModelWeights) -> tuple[list[str], list[str]]:
    """Those of the trainable leaves, and of the others, which get a prefix if they need one."""
    trained, others = by_path(weights.trainable), by_path(weights.non_trainable)
    return list(trained), [f"non_trainable/{x}" if x in trained else x for x in others]


def _matrices(shapes: Arrays, names: set[str]) -> list[str]:
    found = [n for n, x in shapes.items() if x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating)]
    if names.isdisjoint(found):
        raise ValueError(
            "`targets` must match a floating weight with two axes or more, outside `also_train`. "
            f"The model has {len(found)} of those: {', '.join(found[:20])}."
        )
    return [name for name in found if name in names]


def _factor_shapes(weight: Any, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Splits the axes where the factors are smallest, which parts a layer's inputs and outputs."""
    splits = [(weight.shape[:i], weight.shape[i:]) for i in range(1, weight.ndim)]
    leading, trailing = min(splits, key=lambda parts: sum(map(math.prod, parts)))
    return (*leading, rank), (rank, *trailing)


def _is_state(name: str, new: Any, adapted: list[str]) -> bool:
    """Whether a leaf of the model's new non-trainable state is to be kept."""
    if name in adapted and not isinstance(new, LowRankSum):
        raise ValueError(
            f"Training changes `{name}`, so it is no weight. Leave it out of `targets`."
        )
    return name not in adapted
