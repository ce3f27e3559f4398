"""What a compressor is. Those that are nested directly in each other form one chain."""

import abc
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._trees import any_key, widen

from .._factory import (
    AggregationFactory,
    Output,
    Surrounding,
    check_is_factory,
    input_types,
    name_of,
    result_type,
    traced_round,
    value_path,
    wrap,
)
from .._means import SUM
from .._settings import check_seed, server_key, split_key
from .._value_types import (
    bytes_of,
    cast_to,
    check_floating,
    check_known_sizes,
    check_total,
    check_value_type,
    size_of,
    tensors,
)

# The functions `initialize` and `step` of a chain, from one compressor inwards.
Link = tuple[Callable[[], Any], Callable[..., tuple[Output, fc.Value]]]


@dataclasses.dataclass(frozen=True, eq=False)
class CodedLeaf:
    """One array of a client's value, and what it costs to send. The counts are Python integers.

    Attributes:
      values: The array as the server would decode it, in at least float32.
      kept: Which entries are sent: a mask, or a scalar `True` for all. The others are zero.
      entries: How many entries are sent. It must not depend on the values. A sparsifier that keeps
        `k` gives `min(leaf.entries, k)`.
      entry_bits: The bits of each of them.
      index_bits: The bits that say which entries these are.
      scale_bits: The bits of all else that decoding needs, such as scales.
    """

    values: Array
    kept: Array
    entries: int
    entry_bits: int
    index_bits: int = 0
    scale_bits: int = 0

    @classmethod
    def of(cls, values: Array) -> Self:
        """An array that is sent whole, in its own dtype."""
        return cls(values, jnp.array(True), values.size, 8 * values.dtype.itemsize)

    def replace(self, **changes: Any) -> Self:
        """A copy with these attributes changed."""
        return dataclasses.replace(self, **changes)

    @property
    def bits(self) -> int:
        """All that is sent for this array."""
        return self.entries * self.entry_bits + self.index_bits + self.scale_bits


class Compressor(Surrounding):
    """A wrapper that changes how each client's value is sent. Subclass it, and define `compress`.

    That is enough for `upload_bits`, for `ErrorFeedbackFactory`, and for nesting with other
    compressors. It is weighted if its inner factory is, and keeps that factory's epsilon.

    Compressors that are nested directly in each other form a chain, and share one code. That code
    counts in `upload_bits`, unless the inner factory's own upload is shorter or is a secure sum. A
    rotation, error feedback or a later chain codes the value afresh, so a rotation after a
    quantizer sends dense floats. Values must be floating, and half precision is compressed in
    float32. Random numbers for single entries come from a hash that is not cryptographic.

    Attributes:
      inner_agg_factory: Aggregates the decoded values. `None` stands for `SumFactory()`.
      name: The inner measurements are reported under it.
      seed: Fixes the keys that `compress` gets. By default they come from fresh entropy.
      is_lossy: Whether the server decodes something else than the client's value.
    """

    inner_agg_factory: AggregationFactory | None
    name: ClassVar[str] = "compressor"
    is_lossy: ClassVar[bool] = True
    seed: int | None = None

    def __post_init__(self) -> None:
        check_is_factory("inner_agg_factory", self.inner)
        check_seed(self.seed)

    @abc.abstractmethod
    def compress(self, value: ArrayTree, keys: ArrayTree) -> ArrayTree:
        """A JAX function of one client's value, which is usually a `jax.tree.map`.

        Args:
          value: Has a `CodedLeaf` in place of each array, as any outer compressor left it.
          keys: Has a random key for this client and round in place of each array, or `None` if
            the compressor is not random.

        Returns:
          The same structure, with each leaf as it is after this step. Entries that an outer
          compressor has dropped stay dropped. If every leaf is the very object that was given, the
          compressor adds no state and no measurement.
        """

    def link(self, value_type: fc.Type, inner: Link, population: int | None) -> Link | None:
        """Override it for a state of the compressor's own, or for a step at the server.

        `compress` is then only traced, for the shapes, dtypes and bits that `inner` gets.

        Args:
          value_type: The type of the value that this compressor gets.
          inner: The rest of the chain, in the form that this method returns.
          population: The number of clients, if it is known.

        Returns:
          A pair of functions that are written with intrinsics. `initialize()` gives the state.
          `step(state, value, kept, *weight)` gives a `fc.MeasuredProcessOutput`, and each client's
          value as the server would decode it. `kept` is a list of each leaf's mask, at the
          clients, or `None` if no entry has been dropped.
        """
        return None

    @property
    def is_random(self) -> bool:
        """Whether `compress` gets keys, for which the state then holds one."""
        return True

    @property
    def side_bits(self) -> int:
        """What a client sends beside the value, in a `link` of the compressor's own."""
        return 0

    @property
    def inner(self) -> AggregationFactory:  # type: ignore[override]
        """The factory that does the rest."""
        return SUM if self.inner_agg_factory is None else self.inner_agg_factory

    @property
    def inner_factories(self) -> Sequence[AggregationFactory]:
        return (self.inner,)

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        value_type, *_ = types = input_types(self, value_type, weight_type)
        compressors, last = chain_of(self)
        stages = functools.cache(lambda: _stages(compressors, value_type))

        def joined(process: fc.AggregationProcess) -> Link:
            link = _last_link(process)
            for i, compressor in reversed(list(enumerate(compressors))):
                before, after = stages()[i : i + 2]
                own = compressor.link(before.value_type, link, population)
                if own or after.is_changed:
                    link = own or _compressing_link(compressor, before.codes, link)
            return link

        def narrow(result: ArrayTree) -> ArrayTree:
            return cast_to(value_type, result)

        def step(process: fc.AggregationProcess, state: Any, value: Any, *weight: Any) -> Output:
            _, chain_step = joined(process)
            output, _ = chain_step(state, fc.federated_map(widen, value), None, *weight)
            return output._replace(result=fc.federated_map(narrow, output.result))

        return wrap(
            last,
            step,
            initialize=lambda process: joined(process)[0](),
            inner_type=lambda _: stages()[-1].value_type,
            description=repr(self),
            per_client=not any(c.keeps_client_state or c.side_bits for c in compressors),
        ).create(*types, population=population)

    def upload_bits(self, value_type: Any, weight_type: Any = None) -> int:
        compressors, last = chain_of(self)
        sent = _stages(compressors, check_value_type(value_type))[-1]
        side_bits = sum(compressor.side_bits for compressor in compressors)
        return side_bits + _bits_through(last, sent, weight_type)


def chain_of(factory: AggregationFactory) -> tuple[list[Compressor], AggregationFactory]:
    """The compressors that are nested directly in each other, and the factory after them."""
    compressors = []
    while isinstance(factory, Compressor):
        compressors.append(factory)
        factory = factory.inner
    return compressors, factory


def check_chain_is_whole(first: Compressor) -> None:
    """For a compressor whose zeros or residuals only its own chain knows of."""
    _, last = chain_of(first)
    for part in value_path(last):
        if isinstance(part, Compressor) and part.is_lossy:
            raise ValueError(
                f"`{name_of(last)}` stands between {type(first).__name__} and "
                f"{type(part).__name__}, which work together only if compressors are nested "
                "directly in each other. Move the clipping, mean or other wrapper outside them; a "
                "mean may also come last, as in "
                "clipping(1) | error_feedback | top_k(0.01) | quantization(4) | mean."
            )


class _Stage(NamedTuple):
    """A client's value at one point of a chain."""

    value_type: fc.Type
    codes: list[CodedLeaf]  # With the counts alone.
    is_changed: bool = False  # Whether the compressor before it changed any leaf.


def _stages(compressors: list[Compressor], value_type: fc.Type) -> list[_Stage]:
    """What each compressor gets, and what the last one gives."""
    name = type(compressors[0]).__name__
    check_known_sizes(check_floating(value_type, name), name)
    blank: Any = None
    codes = [CodedLeaf(blank, blank, size_of(t), 8 * t.dtype.itemsize) for t in tensors(value_type)]
    # Half precision is compressed in float32, whose rounding adds no bias to speak of.
    stages = [_Stage(result_type(widen, value_type), codes)]
    for compressor in compressors:
        stages.append(_stage_after(compressor, stages[-1]))
    return stages


def _stage_after(compressor: Compressor, stage: _Stage) -> _Stage:
    found: dict[str, Any] = {}

    def decoded(value: ArrayTree) -> ArrayTree:
        old, new = _compress(compressor, stage.codes, value, key=any_key())
        leaves = jax.tree.leaves(new)
        found["codes"] = [leaf.replace(values=None, kept=None) for leaf in leaves]
        found["is_changed"] = leaves != old
        return jax.tree.map(lambda leaf: leaf.values, new)

    value_type = result_type(decoded, stage.value_type)
    if value_type != stage.value_type and type(compressor).link is Compressor.link:
        raise TypeError(
            f"`{type(compressor).__name__}.compress` must give the values as the server would "
            f"decode them, of the type {stage.value_type}, but gave {value_type}."
        )
    return _Stage(value_type, **found)


def _compress(
    compressor: Compressor,
    codes: list[CodedLeaf],
    value: ArrayTree,
    kept: Any = None,
    key: Any = None,
) -> tuple[list[CodedLeaf], ArrayTree]:
    """The leaves that `compress` was given, and its result."""
    arrays, tree = jax.tree.flatten(value)
    masks = [jnp.array(True)] * len(arrays) if kept is None else kept
    old = [c.replace(values=x, kept=m) for c, x, m in zip(codes, arrays, masks, strict=True)]
    keys = list(jax.random.split(key, len(old))) if compressor.is_random else [None] * len(old)
    new = compressor.compress(jax.tree.unflatten(tree, old), jax.tree.unflatten(tree, keys))
    for leaf in jax.tree.leaves(new):
        if not isinstance(leaf, CodedLeaf):
            raise TypeError(
                f"`{type(compressor).__name__}.compress` must give a CodedLeaf for each array, as "
                f"leaf.replace(values=..., entry_bits=...) does, but gave a {type(leaf).__name__}."
            )
    return old, new


def _last_link(process: fc.AggregationProcess) -> Link:
    def step(state: Any, value: Any, kept: Any, *weight: Any) -> tuple[Output, fc.Value]:
        output = Output(*process.next(state, value, *weight))
        check_total(output.result, "A compressor")
        return output, value

    return process.initialize, step


def _compressing_link(compressor: Compressor, codes: list[CodedLeaf], inner: Link) -> Link:
    """The link of a compressor that hands the decoded value to the rest of the chain."""
    initialize_inner, inner_step = inner

    def compress(inputs: dict[str, Any]) -> tuple[ArrayTree, list[Array]]:
        old, new = _compress(compressor, codes, **inputs)
        leaves, tree = jax.tree.flatten(new)
        kept = [a.kept & b.kept for a, b in zip(old, leaves, strict=True)]
        arrays = [jnp.where(mask, x.values, 0) for x, mask in zip(leaves, kept, strict=True)]
        return jax.tree.unflatten(tree, arrays), kept

    compress.__name__ = compressor.name

    def initialize() -> Any:
        key = server_key(compressor.seed, compressor.name)
        return OrderedDict(key=key, inner_agg_process=initialize_inner())

    def step(state: Any, value: Any, kept: Any, *weight: Any) -> tuple[Output, fc.Value]:
        inputs = {"value": value} if kept is None else {"value": value, "kept": kept}
        if compressor.is_random:
            next_key, key = split_key(state.key)
            inputs["key"], state = fc.federated_split_key(key), state.inner_agg_process
        (state, result, measured), decoded = inner_step(
            state, *fc.federated_map(compress, inputs), *weight
        )
        if compressor.is_random:
            state = OrderedDict(key=next_key, inner_agg_process=state)
        return Output(state, result, OrderedDict({compressor.name: measured})), decoded

    return initialize if compressor.is_random else initialize_inner, step


def _bits_through(factory: AggregationFactory, sent: _Stage, weight_type: Any) -> int:
    """The upload of a coded value to a factory that is no compressor."""
    plain = factory.upload_bits(sent.value_type, weight_type)
    if any(isinstance(part, Compressor) for part in value_path(factory)):
        return plain  # A later chain codes the value afresh.
    traced = traced_round(factory, sent.value_type, weight_type)
    if any("_secure_" in step.name for step in traced.graph.nodes):
        return plain
    # The server decodes, so the code takes the place of the value. Weights and counts remain.
    others = min(plain, fc.communication(traced).aggregated) - 8 * bytes_of(sent.value_type)
    weight_type = fc.to_type(jnp.float32 if weight_type is None else weight_type)
    weight_bits = 8 * bytes_of(weight_type) if factory.is_weighted else 0
    return min(plain, sum(code.bits for code in sent.codes) + max(others, weight_bits))
