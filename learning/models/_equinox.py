"""The adapter for Equinox."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fedjax_core._util._trees import any_key

from ._adapter import (
    Arrays,
    BatchLoss,
    Library,
    ModuleModel,
    adapt,
    by_path,
    call_maker,
    filled,
    mode_flags,
    parameter_names,
)
from ._losses import widened
from ._paths import Names, Paths


def from_equinox(
    module: Any,
    *,
    inputs: Names = "x",
    loss: BatchLoss | None = None,
    frozen: Paths = (),
    compute_dtype: DTypeLike | None = None,
) -> ModuleModel:
    """An Equinox module of one example as a model. Its inference mode is set as needed.

    It is mapped over the batch, under the `axis_name` of its BatchNorm layers. It is called as
    `module(x)`, or as `module(x, state)` if it has stateful layers. It also gets `key` and a flag
    such as `inference`, if it takes them. Running statistics are averaged after bias correction.

    Args:
      module: A function from a key to a new module, whose weights then follow the run's seed. Or a
        module, whose present weights every run starts from. In place of a module,
        `(module, state)` will do.
      inputs: As for `from_nnx`.
      loss: As for `from_nnx`. It gets the outputs of the whole batch.
      frozen: As for `from_nnx`.
      compute_dtype: As for `from_nnx`.
    """
    import equinox as eqx

    is_maker = callable(module) and not isinstance(module, eqx.Module)

    def build(key: Array) -> tuple[Any, Any]:
        built = call_maker(module, "key", key) if is_maker else module
        network, state = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
        if not isinstance(network, eqx.Module):
            raise TypeError(f"from_equinox needs an eqx.Module, but got a {type(built).__name__}.")
        return eqx.nn.make_with_state(lambda: network)() if state is None else (network, state)

    def named_state(network: Any, state: Any) -> Arrays:
        indices = _layers(network, eqx.nn.StateIndex)
        values = {path: state.get(index) for path, index in indices.items()}
        return by_path(_for_averaging(network, values, is_leaving=True))

    def init(key: Array) -> tuple[Arrays, Arrays]:
        network, state = build(key)
        return by_path(eqx.filter(network, eqx.is_array)), named_state(network, state)

    like, like_state = eqx.filter_eval_shape(build, any_key())
    like_params, static = eqx.partition(like, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    indices = _layers(like, eqx.nn.StateIndex)
    axis_name = _batch_axis(like)

    def merge(params: Arrays, others: Arrays, training: bool) -> tuple[Any, Any]:
        network = eqx.combine(filled(like_params, params), static)
        values = filled({path: like_state.get(index) for path, index in indices.items()}, others)
        # Equinox tells a weak type from a strong one.
        values = jax.tree.map(lambda x: x.astype(x.dtype), _for_averaging(like, values, False))
        state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like_state)
        for path, value in values.items():
            state = state.set(indices[path], value)
        return eqx.nn.inference_mode(network, not training), state

    def call(params: Arrays, others: Arrays, xs: list[Array], key: Array, training: bool) -> Any:
        network, state = merge(params, others, training)
        if compute_dtype is not None:
            network = _with_wide_batch_norm(network)
        names = parameter_names(network.__call__)

        def one_example(xs: list[Array], key: Array) -> tuple[Any, Any]:
            keywords = mode_flags(names, training) | ({"key": key} if "key" in names else {})
            if not indices:
                return network(*xs, **keywords), state
            if "state" in names:
                return network(*xs, state=state, **keywords)
            return network(*xs, state, **keywords)

        mapped = jax.vmap(one_example, out_axes=(0, None), axis_name=axis_name)
        outputs, changed = mapped(xs, jax.random.split(key, xs[0].shape[0]))
        return outputs, named_state(like, changed)

    def restore(params: Arrays, others: Arrays) -> Any:
        network, state = merge(params, others, training=False)
        return (network, state) if indices else network

    tables = {f"{path}/weight".lstrip("/") for path in _layers(like, eqx.nn.Embedding)}
    library = Library(init, call, restore, is_outputs_first=lambda name: name not in tables)
    return adapt(library, inputs, loss, frozen, compute_dtype)


def _layers(network: Any, kind: type) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(network, is_leaf=lambda x: isinstance(x, kind))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in leaves
        if isinstance(leaf, kind)
    }


def _batch_axis(network: Any) -> Hashable:
    import equinox as eqx

    given = [layer.axis_name for layer in _layers(network, eqx.nn.BatchNorm).values()]
    names = {n for name in given for n in (name if isinstance(name, tuple | list) else [name])}
    if len(names) > 1 and "batch" not in names:
        raise ValueError(
            f"The BatchNorm layers name the axes {sorted(map(str, names))}. "
            "Name the one that runs over the examples 'batch'."
        )
    return names.pop() if len(names) == 1 else "batch"


def _for_averaging(network: Any, values: dict[str, Any], is_leaving: bool) -> dict[str, Any]:
    """BatchNorm's state to or from a form that is right when the server merges the clients'.

    The server averages floats, and takes the largest of integers and booleans.
    """
    import equinox as eqx

    values = dict(values)
    for path, layer in _layers(network, eqx.nn.BatchNorm).items():
        prefix = f"{path}/" if path else ""
        if layer.mode == "ema":
            # As "has started", which a client without examples cannot undo.
            flag = f"{prefix}ema_first_time_index"
            values[flag] = ~values[flag]
        else:
            # Without their bias, which depends on each client's own number of steps.
            count, moments = values[f"{prefix}batch_counter"], f"{prefix}batch_state_index"
            mass = jnp.where(count == 0, 1, 1 - layer.momentum**count)
            values[moments] = tuple(x / mass if is_leaving else x * mass for x in values[moments])
    return values


def _with_wide_batch_norm(network: Any) -> Any:
    """Equinox's BatchNorm needs its input in the dtype of its statistics."""
    import equinox as eqx

    def is_norm(x: Any) -> bool:
        return isinstance(x, eqx.nn.BatchNorm)

    return jax.tree.map(lambda x: _wide_layer()(x) if is_norm(x) else x, network, is_leaf=is_norm)


@functools.cache
def _wide_layer() -> Any:
    import equinox as eqx

    class WideLayer(eqx.nn.StatefulLayer):
        layer: Any

        def __call__(self, x: Array, state: Any, **keywords: Any) -> tuple[Array, Any]:
            y, state = self.layer(widened(x), state, **keywords)
            return y.astype(x.dtype), state

    return WideLayer
