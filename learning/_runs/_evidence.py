"""Describes a process as JSON: the program of its round, and each part that the user supplied.

An upgrade of this library may change the program of an unchanged round. The parts are traced one
by one, without the algorithm and the compiler around them, so their descriptions outlast that.
"""

import ast
import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core._util._sharing import once_for_each_array
from fedjax_core._util._trees import any_key, is_key
from fedjax_core._xla._digest import digest

from ..data import FederatedDataset
from ..models._model import Model, as_weights

# The fields of a `Digest`, or a `text` that states all of something's settings, or both. Two things
# are the same if the digest or the text agrees. With neither, nothing is known.
Evidence = dict[str, Any]

_PUBLIC_NAMES = {"inf": math.inf, "range": range} | {
    name: getattr(module, name)
    for module in (aggregators, aggregators.attacks)
    for name in module.__all__
}


def traced(function: Callable[..., Any], *arguments: Any) -> Evidence:
    """Traces `function` for one device, so that the answer is the same under every executor."""
    with fc.Executor(chunk_size=1, devices=1):
        return digest(jax.make_jaxpr(lambda *inputs: function(*inputs))(*arguments))._asdict()


@once_for_each_array
def describe_array(leaf: Any) -> str:
    """A scalar's value, or a hash of every bit of an array."""
    array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    if array.ndim == 0:
        return str(array)
    hashed = hashlib.sha256(repr(array.shape).encode())
    hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"sha256:{hashed.hexdigest()[:32]}"


def describe_round(process: Any, state: Any, train: FederatedDataset, capacity: int) -> Evidence:
    # The shapes of a real cohort depend on where the data is kept.
    largest, zeros = int(train.sizes.max()), np.zeros(capacity, np.int32)
    rows = _abstract_rows(train, max(largest, 1))
    cohort = fc.ClientValues.from_ragged(
        rows, zeros, zeros, max_length=largest, ids=zeros, mask=zeros == 0
    )
    return traced(process.next, state, cohort)


def describe_model(model: Model, data: FederatedDataset, training: bool) -> Evidence:
    """In training the gradient counts too, because a derivative rule may have changed."""
    shapes, batch = model._shapes, _abstract_rows(data, 2)
    weights = as_weights(shapes)

    def apply(weights: Any, batch: Any, mask: Any, key: Any) -> Any:
        def loss(trainable: Any) -> Any:
            current = weights._replace(trainable=trainable)
            output = model._apply(current, batch, mask, key, training=training)
            return output.losses.sum(), output._replace(predictions=None)

        return (jax.grad(loss, has_aux=True) if training else loss)(weights.trainable)

    evidence = traced(apply, weights, batch, np.ones(2, bool), any_key())
    if (stated := model._settings) is not None:
        texts = {name: _text(value) for name, value in stated.items()}
        if "apply" in stated:
            texts["apply"] = _describe_apply(stated["apply"], shapes, batch["x"], training)
        if None not in texts.values():
            evidence["text"] = ", ".join(f"{name}={text}" for name, text in sorted(texts.items()))
    return evidence


def describe_parts(
    process: Any, train: FederatedDataset, capacity: int
) -> dict[str, Evidence] | None:
    """Each of the settings that the process states, by name, or `None` if it states none."""
    if not isinstance(settings := getattr(process, "settings", None), Mapping):
        return None
    parts: dict[str, Evidence] = {}
    for name, value in settings.items():
        if (inner := describe_parts(value, train, capacity)) is not None:
            parts |= {f"{name}/{path}": evidence for path, evidence in inner.items()}
        elif value is not None:
            parts[name] = {}
            # A part may refuse to be traced alone. It is then unknown, which stops no run.
            with contextlib.suppress(Exception):
                parts[name] = _describe_part(value, process, train, capacity)
    return parts


def _describe_part(value: Any, process: Any, train: FederatedDataset, capacity: int) -> Evidence:
    if isinstance(value, Model):
        return describe_model(value, train, training=True)
    if isinstance(value, aggregators.AggregationFactory):
        return describe_factory(value, _trainable(process), train.num_clients, capacity)
    if hasattr(value, "init") and hasattr(value, "update"):
        return _describe_optimizer(value, _trainable(process))
    if isinstance(value, jax.tree_util.Partial):  # A function, with arguments to trace it on.
        return traced(lambda call: call(), value)
    return {"text": _text(value)}


def _describe_optimizer(optimizer: Any, trainable: Any) -> Evidence:
    def update(gradient: Any, state: Any, params: Any, loss: Any) -> Any:
        given = {"value": loss, "grad": gradient, "value_fn": optax.tree.norm}
        return optax.with_extra_args_support(optimizer).update(gradient, state, params, **given)

    state = jax.eval_shape(optimizer.init, trainable)
    evidence = traced(update, trainable, state, trainable, np.float32(0))
    # A client's optimizer starts afresh in each round, so no initial state shows what `init` gives.
    return evidence | {"digest": evidence["digest"] + traced(optimizer.init, trainable)["digest"]}


def describe_factory(factory: Any, trainable: Any, population: int, capacity: int) -> Evidence:
    """Its `repr` is believed only if a factory that is built from it computes the same."""
    updates = jax.tree.map(lambda x: jax.ShapeDtypeStruct((capacity, *x.shape), x.dtype), trainable)

    def describe(factory: Any) -> Evidence:
        types = [fc.type_of(trainable), *[jnp.float32] * factory.is_weighted]
        tables = {"population": population} if factory.needs_population else {}
        process = factory.create(*types, **tables)

        @fc.federated_computation(*process.next.type_signature.parameter)
        def next_fn(state: fc.Value, value: fc.Value, *weight: fc.Value) -> Any:
            state, result, measurements = process.next(state, value, *weight)
            return state, result, list(_first_measurements(measurements))

        def step(state: Any, *uploads: Any) -> Any:
            return next_fn(state, *map(fc.ClientValues, uploads))

        uploads = (updates, np.ones(capacity, np.float32))[: len(types)]
        return traced(step, jax.eval_shape(process.initialize), *uploads)

    evidence = describe(factory)
    with contextlib.suppress(SyntaxError, LookupError, AttributeError, TypeError, ValueError):
        rebuilt = _built(ast.parse(repr(factory), mode="eval").body)
        if rebuilt == factory or describe(rebuilt) == evidence:
            return evidence | {"text": repr(factory)}
    return evidence


def _first_measurements(measured: Any) -> Iterator[fc.Value]:
    """All but those that later releases added, which would change a user's own part's digest."""
    if not isinstance(struct := measured.type_signature.member, fc.StructType):
        yield measured
        return
    for name, field in zip(struct.names, measured, strict=True):
        if name != "attacker_weight":
            yield from _first_measurements(field)


def _built(node: ast.expr) -> Any:
    """What an expression of literals and the public names of `aggregators` stands for."""
    match node:
        case ast.Call(function, arguments, keywords):
            named = {str(keyword.arg): _built(keyword.value) for keyword in keywords}
            return _built(function)(*map(_built, arguments), **named)
        case ast.Attribute(owner, name):
            return getattr(_built(owner), name)
        case ast.Name(name):
            return _PUBLIC_NAMES[name]
    return ast.literal_eval(node)


def _describe_apply(apply: Callable[..., Any], params: Any, x: Any, training: bool) -> str:
    def pulled_back(params: Any, x: Any) -> Any:
        outputs, pull_back = jax.vjp(lambda params: apply(params, x), params)
        return outputs, pull_back(outputs)

    return traced(pulled_back if training else apply, params, x)["digest"]


def _text(value: Any) -> str | None:
    """Plain data in full, or `None` for anything else, such as a function."""
    if isinstance(value, aggregators.privacy.DPSGD):
        return repr(value)
    if isinstance(value, list | tuple):
        items = list(map(_text, value))
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return describe_array(value)
    return repr(value) if isinstance(value, str | int | float | None) else None


def _trainable(process: Any) -> Any:
    return as_weights(process.model._shapes).trainable


def _abstract_rows(data: FederatedDataset, count: int) -> Any:
    example = data.cohort(data.client_ids[[data.sizes.argmin()]])[0].element_spec
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), example)
