"""Adapters for Flax's two APIs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fedjax_core._util._trees import any_key

from ._adapter import (
    Arrays,
    BatchLoss,
    Frozen,
    Library,
    ModuleModel,
    Names,
    adapt,
    as_names,
    by_path,
    call_maker,
    filled,
    mode_flags,
    parameter_names,
)


def from_nnx(
    module: Any,
    *,
    inputs: Names = "x",
    loss: BatchLoss | None = None,
    frozen: Frozen = (),
    compute_dtype: DTypeLike | None = None,
) -> ModuleModel:
    """A Flax NNX module as a model. It is put in `train()` or `eval()` mode as needed.

    Args:
      module: A function from `nnx.Rngs` to a new module, whose weights then follow the run's seed.
        Or a module, whose present weights every run starts from; it is never changed.
      inputs: The column or columns that the module is called with. It also gets `rngs` and a flag
        such as `train` or `deterministic`, if it takes them.
      loss: `loss(outputs, batch)` gives one loss an example, or a `ModelOutput` with metrics. By
        default, softmax cross-entropy and accuracy on the column `y`.
      frozen: Parameters that do not train: paths or glob patterns, such as `"encoder"` or
        `"*/bias"`, or a function from a path to a bool.
      compute_dtype: Such as `jnp.bfloat16`. Parameters and inputs are cast to it for the call.
        The weights, the running statistics and the loss keep their precision.
    """
    from flax import nnx

    is_maker = callable(module) and not isinstance(module, nnx.Module)
    if isinstance(module, nnx.Module):
        module = nnx.clone(module)

    def split(built: Any) -> Any:
        if not isinstance(built, nnx.Module):
            raise TypeError(f"from_nnx needs an nnx.Module, but got a {type(built).__name__}.")
        return nnx.split(built, nnx.Param, nnx.RngKey, nnx.RngCount, ...)

    def build(key: Array) -> Any:
        return split(call_maker(module, "rngs", nnx.Rngs(key)) if is_maker else module)

    graph, like_params, like_keys, like_counts, like_others = jax.eval_shape(build, any_key())

    def arrays(state: Any) -> Arrays:
        return {name.removesuffix("/value"): x for name, x in by_path(state).items()}

    def init(key: Array) -> tuple[Arrays, Arrays]:
        _, params, _, _, others = build(key)
        return arrays(params), arrays(others)

    def merge(params: Arrays, others: Arrays, key: Array, training: bool) -> Any:
        def refill(like: Any, named: Arrays) -> Any:
            return jax.tree.unflatten(jax.tree.structure(like), [named[n] for n in arrays(like)])

        # The module's own streams would give every client, step and round the same masks.
        streams, tree = jax.tree.flatten(like_keys)
        keys = [
            jax.random.split(jax.random.fold_in(key, i + 1), stream.shape)
            for i, stream in enumerate(streams)
        ]
        merged = nnx.merge(
            graph,
            refill(like_params, params),
            jax.tree.unflatten(tree, keys),
            jax.tree.map(jnp.zeros_like, like_counts),
            refill(like_others, others),
        )
        merged.train() if training else merged.eval()
        return merged

    def call(params: Arrays, others: Arrays, xs: list[Array], key: Array, training: bool) -> Any:
        merged = merge(params, others, key, training)
        for _, layer in nnx.iter_graph(merged):
            # Its float32 statistics would otherwise widen all the layers after it.
            if isinstance(layer, nnx.BatchNorm) and layer.dtype is None:
                layer.dtype = compute_dtype
        names = parameter_names(merged.__call__)
        keywords: dict[str, Any] = mode_flags(names, training)
        if "rngs" in names:
            keywords["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        outputs = merged(*xs, **keywords)
        return outputs, arrays(split(merged)[-1])

    library = Library(init, call, lambda params, others: merge(params, others, any_key(), False))
    return adapt(library, inputs, loss, frozen, compute_dtype)


def from_linen(
    module: Any,
    *example: Any,
    variables: Mapping[str, Any] | None = None,
    rngs: Names = (),
    inputs: Names = "x",
    loss: BatchLoss | None = None,
    frozen: Frozen = (),
    compute_dtype: DTypeLike | None = None,
) -> ModuleModel:
    """A Flax Linen module as a model.

    If its `__call__` or its fields have a flag such as `train` or `deterministic`, that is set.
    In training every collection but `params` may change, and every random stream has a key.

    Args:
      module: A `flax.linen.Module`.
      *example: A batch of each input, as `module.init` takes them. The weights follow the seed.
      variables: In place of `example`: pretrained variables, from which every run starts.
      rngs: Random streams that evaluation has too, such as an autoencoder's noise.
      inputs: As for `from_nnx`.
      loss: As for `from_nnx`.
      frozen: As for `from_nnx`. A parameter's path does not start with `params`.
      compute_dtype: As for `from_nnx`.
    """
    import flax
    from flax import linen

    if not isinstance(module, linen.Module):
        raise TypeError(f"from_linen needs an instance of a linen.Module, but got {module!r}.")
    if bool(example) == (variables is not None):
        raise TypeError(
            "from_linen needs either an example batch, as in from_linen(module, x[:1]), "
            "or pretrained `variables=`."
        )
    if variables is not None and "params" not in variables:
        raise ValueError(
            f"`variables` must be as module.init gives them, with the collection `params`, but it "
            f"has {list(variables)}. Pass {{'params': params}}."
        )
    given = None if variables is None else flax.core.unfreeze(dict(variables))
    example = jax.tree.map(jnp.asarray, example)

    def in_mode(training: bool) -> tuple[Any, dict[str, bool]]:
        keywords = mode_flags(parameter_names(module.__call__), training)
        fields = {field.name for field in dataclasses.fields(module)} - keywords.keys()
        return module.clone(**mode_flags(fields, training)), keywords

    def build(key: Array) -> tuple[Any, Any]:
        if given is None:
            # In training, because a layer that only training uses has parameters too.
            configured, keywords = in_mode(True)
            built = configured.init(key, *example, **keywords)
        else:
            built = given
        others = {name: dict(part) for name, part in built.items() if name != "params"}
        return built.get("params", {}), others

    like_params, like_others = jax.eval_shape(build, any_key())

    def restore(params: Arrays, others: Arrays) -> dict[str, Any]:
        return {"params": filled(like_params, params), **filled(like_others, others)}

    def call(params: Arrays, others: Arrays, xs: list[Array], key: Array, training: bool) -> Any:
        configured, keywords = in_mode(training)
        # Linen draws a stream that has no key of its own from `params`.
        names = ["params"] * training + as_names(rngs)
        keys = {name: jax.random.fold_in(key, i) for i, name in enumerate(names)}
        mutable = list(like_others) if training else []
        try:
            outputs, changed = configured.apply(
                restore(params, others), *xs, rngs=keys, mutable=mutable, **keywords
            )
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            error.add_note(
                "Evaluation neither draws random numbers nor changes variables. Give the module's "
                "`__call__` a `train` flag for its Dropout and BatchNorm layers, and name any "
                "stream that evaluation needs in from_linen's `rngs`."
            )
            raise
        return outputs, others | by_path(changed)

    def init(key: Array) -> tuple[Arrays, Arrays]:
        params, others = build(key)
        return by_path(params), by_path(others)

    return adapt(Library(init, call, restore), inputs, loss, frozen, compute_dtype)
