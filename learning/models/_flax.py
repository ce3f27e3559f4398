"""Adapters for Flax's two APIs."""

import collections
import contextlib
import dataclasses
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
from ._paths import Names, Paths, as_names

_WATCHING = threading.RLock()
_UNUSED = "a stream that no layer asks for"


def from_nnx(
    module: Any,
    *,
    inputs: Names = "x",
    loss: BatchLoss | None = None,
    frozen: Paths = (),
    compute_dtype: DTypeLike | None = None,
) -> ModuleModel:
    """A Flax NNX module as a model. It is put in `train()` or `eval()` mode as needed.

    Args:
      module: A function from `nnx.Rngs` to a new module, whose weights then follow the run's seed.
        Those have only the `default` stream, so a module that filters streams by name needs
        `lambda rngs: Net(nnx.Rngs(params=rngs(), dropout=rngs()))`. Or a module, whose present
        weights every run starts from; it is never changed.
      inputs: The column or columns that the module is called with. It also gets `rngs` and a flag
        such as `train` or `deterministic`, if it takes them. The other such flags are `training`,
        `is_train`, `is_training`, `enable_dropout`, `inference`, `use_running_average`, `eval` and
        `is_eval`.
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
    frozen: Paths = (),
    compute_dtype: DTypeLike | None = None,
) -> ModuleModel:
    """A Flax Linen module as a model.

    If its `__call__` or its fields have a flag such as `train` or `deterministic`, that is set.
    In training every collection but `params` may change, and every random stream has a key.

    Args:
      module: A `flax.linen.Module`.
      *example: A batch of each input, as `module.init` takes them. The weights follow the seed.
      variables: In place of `example`: pretrained variables, from which every run starts.
      rngs: Random streams that evaluation has too, such as an autoencoder's noise. It has no
        others, so dropout that stays on in evaluation is an error.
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
            initialize = functools.partial(configured.init, **keywords)
            try:
                built = initialize(key, *example)
            except flax.errors.InvalidRngError:  # A lifted transform has left `params` out.
                built = _Streams().run(lambda keys: initialize(keys, *example), {"params": key})
        else:
            built = given
        others = {name: dict(part) for name, part in built.items() if name != "params"}
        return built.get("params", {}), others

    like_params, like_others = jax.eval_shape(build, any_key())
    streams = _Streams()

    def restore(params: Arrays, others: Arrays) -> dict[str, Any]:
        return {"params": filled(like_params, params), **filled(like_others, others)}

    def call(params: Arrays, others: Arrays, xs: list[Array], key: Array, training: bool) -> Any:
        configured, keywords = in_mode(training)
        names = ["params"] * training + as_names(rngs)
        keys = {name: jax.random.fold_in(key, i) for i, name in enumerate(names)}
        mutable = list(like_others) if training else []
        variables = restore(params, others)

        def apply(keys: Arrays) -> Any:
            return configured.apply(variables, *xs, rngs=keys, mutable=mutable, **keywords)

        try:
            outputs, changed = streams.run(apply, keys) if training else apply(keys)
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


class _Streams:
    """Gives a key to each random stream that a Linen module asks for.

    Linen would draw a stream without a key from `params`. But `has_rng` is then false, and a lifted
    transform such as `nn.scan` splits streams by name, so that all its steps would get one key.
    """

    def __init__(self) -> None:
        self._names: set[str] = {"dropout", _UNUSED}
        # Linen folds a layer's path into the key, but not the stream's name. So streams may start
        # from the key of `params`, unless one layer draws from several of them.
        self._kept_apart: set[str] = set()
        self._has_run = False

    def run(self, function: Callable[[Arrays], Any], given: Arrays) -> Any:
        """`function` of the given keys and of those for all other streams."""
        if not self._has_run:
            # Traced apart, so that attempts with too few streams leave nothing in the program.
            jax.eval_shape(lambda: self._run_until_complete(function, given))
            self._has_run = True
        return self._run_until_complete(function, given)

    def _run_until_complete(self, function: Callable[[Arrays], Any], given: Arrays) -> Any:
        from flax.errors import InvalidRngError

        while True:
            key = given["params"]
            keys = dict.fromkeys(sorted(self._names), key)
            for name in sorted(self._kept_apart):
                keys[name] = jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))
            with _watching_streams() as requests:
                try:
                    result = function(keys | given)
                except InvalidRngError:
                    if not self._learn(requests, given):
                        raise
                    continue
            if not self._learn(requests, given):
                return result

    def _learn(self, requests: list[tuple[Any, str, bool]], given: Arrays) -> bool:
        """Whether these requests call for other keys than they were given."""
        if new := {name for _, name, _ in requests} - self._names - given.keys():
            self._names |= new
            return True
        counts = collections.Counter(request for request in requests if request[2])
        by_layer = collections.defaultdict(set)
        for (path, name, _), count in counts.items():
            # `nn.jit` draws once from every stream, only to pass them on.
            if count > counts[path, _UNUSED, True] and (name == "params" or name not in given):
                by_layer[path].add(name)
        clashing = {name for names in by_layer.values() if len(names) > 1 for name in names}
        new = clashing - self._kept_apart - {"params"}
        self._kept_apart |= new
        return bool(new)


@contextlib.contextmanager
def _watching_streams() -> Iterator[list[tuple[Any, str, bool]]]:
    """Lists the requests for a stream, each as the layer's path, the name and whether it has a key.

    Linen cannot list a module's streams, but every request passes through `Scope.has_rng`.
    """
    from unittest import mock

    from flax.core import Scope

    def has_rng(scope: Scope, name: str) -> bool:
        requests.append((scope.path, name, has_key := original(scope, name)))
        return has_key

    requests: list[tuple[Any, str, bool]] = []
    with _WATCHING:
        original = Scope.has_rng
        with mock.patch.object(Scope, "has_rng", has_rng):
            yield requests
