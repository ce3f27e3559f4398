"""Compressors that round each entry: to a few levels of a leaf's range, or to a fixed step."""

import copy
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_between, check_flags, check_integer, check_positive
from fedjax_core._util._trees import cast_like, widen

from .._factory import AggregationFactory, Output, check_is_factory, create_process, factory_class
from .._means import MeanFactory, UnweightedMeanFactory
from .._norms import global_norm
from .._settings import server_key, split_key
from .._value_types import cast_to, check_floating, named_leaves, size_of, tensors
from ._compressor import CodedLeaf, Compressor, Link
from ._random import coin_flips, round_randomly

_MAX_BITS = 16
# A little under 2**31, to allow for the rounding of a float32 sum.
_SAFE_TOTAL = 2.1e9


@factory_class
class UniformQuantizationFactory(Compressor):
    """Rounds each leaf to `2**bits` even levels, from the client's least entry to its greatest.

    A client sends `bits` an entry, and two floats a leaf. A leaf that holds NaN or Inf becomes NaN.

    Attributes:
      bits: From 1 to 16. One number, or a structure like the value's with one number for each
        leaf or for each group of leaves.
      inner_agg_factory: Aggregates the rounded values. By default, `SumFactory()`.
      threshold: Only leaves of more than this many entries are quantized.
      stochastic: Whether to round at random, without bias, and not to the nearest level.
      seed: Fixes the rounding. By default it comes from fresh entropy.
    """

    bits: Any
    inner_agg_factory: AggregationFactory | None = None
    _: dataclasses.KW_ONLY
    threshold: int = 0
    stochastic: bool = True
    seed: int | None = None

    name = "quantization"

    def __post_init__(self) -> None:
        super().__post_init__()
        for bits in [None] if self.bits is None else jax.tree.leaves(self.bits):
            check_integer("bits", bits, 1, _MAX_BITS)
        check_integer("threshold", self.threshold, 0, None)
        check_flags(stochastic=self.stochastic)
        object.__setattr__(self, "bits", copy.deepcopy(self.bits))

    def quantize(self, value: ArrayTree, key: Array | None = None) -> ArrayTree:
        """One value as its receiver decodes it. Stochastic rounding needs a typed `key`."""
        if self.stochastic and key is None:
            raise TypeError("Stochastic rounding needs a `key`, as jax.random.key makes.")
        value = jax.tree.map(jnp.asarray, value)
        check_floating(fc.type_of(value), type(self).__name__)
        leaves, tree = jax.tree.flatten(jax.tree.map(CodedLeaf.of, widen(value)))
        keys: Any = [None] * len(leaves)
        if self.stochastic and key is not None:
            keys = jax.random.split(key, len(leaves))
        rounded = self.compress(jax.tree.unflatten(tree, leaves), jax.tree.unflatten(tree, keys))
        return cast_like(jax.tree.map(lambda leaf: leaf.values, rounded), value)

    @property
    def is_random(self) -> bool:
        return self.stochastic

    def compress(self, value: ArrayTree, keys: ArrayTree) -> ArrayTree:
        def rounded(leaf: CodedLeaf, key: Array | None, bits: int) -> CodedLeaf:
            if leaf.values.size <= self.threshold:
                return leaf
            values = _quantize(bits, leaf.values, leaf.kept, key)
            return leaf.replace(values=values, entry_bits=bits, scale_bits=2 * _float_bits(values))

        given = jax.tree.map(int, self.bits)
        value_type = fc.type_of(jax.tree.map(lambda leaf: leaf.values, value))
        by_leaf = _spread(fc.type_of(given), jax.tree.leaves(given), value_type, "value")
        widths = jax.tree.unflatten(jax.tree.structure(value), by_leaf)
        return jax.tree.map(rounded, value, keys, widths)


@factory_class
class SignFactory(Compressor):
    """Sends the sign of each entry, and each leaf's mean magnitude as their scale.

    It is biased, so use it inside `ErrorFeedbackFactory`. One bit cannot say zero: an exact zero
    gets a random sign. A leaf that holds NaN or Inf becomes NaN.

    Attributes:
      inner_agg_factory: Aggregates the scaled signs. By default, `SumFactory()`.
      seed: Fixes the signs of zeros. By default they come from fresh entropy.
    """

    inner_agg_factory: AggregationFactory | None = None
    _: dataclasses.KW_ONLY
    seed: int | None = None

    name = "sign"

    def compress(self, value: ArrayTree, keys: ArrayTree) -> ArrayTree:
        def signs(leaf: CodedLeaf, key: Array) -> CodedLeaf:
            if not leaf.values.size:
                return leaf
            values = _sign(leaf.values, leaf.kept, key)
            return leaf.replace(values=values, entry_bits=1, scale_bits=_float_bits(values))

        return jax.tree.map(signs, value, keys)


def _float_bits(x: Array) -> int:
    return 8 * x.dtype.itemsize


@functools.partial(jax.jit, static_argnums=0)
def _quantize(bits: int, x: Array, kept: Array, key: Array | None) -> Array:
    # XLA's max may drop NaN on a CPU, so NaN becomes Inf first.
    high = jnp.max(jnp.where(kept, jnp.where(x == x, x, jnp.inf), -jnp.inf))
    low = jnp.min(jnp.where(kept, x, jnp.inf))
    # In sixteenths: the range could overflow, and XLA divides by a reciprocal that could underflow.
    span, steps = high / 16 - low / 16, 2**bits - 1
    position = (x / 16 - low / 16) / jnp.where(span > 0, span, 1) * steps
    level = jnp.round(position) if key is None else round_randomly(position, key)
    share = jnp.where(level >= steps, 1, level / steps)
    return jnp.where(jnp.isfinite(span), low * (1 - share) + high * share, jnp.nan)


@jax.jit
def _sign(x: Array, kept: Array, key: Array) -> Array:
    count = jnp.maximum(jnp.sum(kept), 1) if kept.ndim else x.size
    scale = jnp.sum(jnp.abs(x) / count)  # Entries that are not kept are zero.
    scale = jnp.where(jnp.isfinite(scale), scale, jnp.nan)
    return jnp.where(jnp.where(x == 0, coin_flips(key, x.shape), x > 0), scale, -scale)


def _spread(layout: fc.Type, widths: list[int], value_type: fc.Type, path: str) -> Iterator[int]:
    """A width for each leaf of `value_type`. Fields match by name if both have names."""
    if not isinstance(layout, fc.StructType):
        yield from widths * len(tensors(value_type))
        return
    by_name = any(layout.names)
    if (
        not isinstance(value_type, fc.StructType)
        or len(layout) != len(value_type)
        or (by_name and set(layout.names) != set(value_type.names))
    ):
        shape = str(layout).replace("int32", "bits")
        raise TypeError(f"`bits` has the structure {shape}, but `{path}` is {value_type}.")
    remaining = iter(widths)
    groups = [[next(remaining) for _ in named_leaves(field)] for field in layout]
    for i, (name, field) in enumerate(zip(value_type.names, value_type, strict=True)):
        j = layout.names.index(name) if by_name and name is not None else i
        part = f"{path}[{i}]" if name is None else f"{path}.{name}"
        yield from _spread(layout[j], groups[j], field, part)


class Discretization(Compressor):
    """What the two discretizations share."""

    step_size: float | Array
    distortion_aggregation_factory: AggregationFactory | None

    def __post_init__(self) -> None:
        check_is_factory("inner_agg_factory", self.inner_agg_factory)
        super().__post_init__()
        check_positive(step_size=self.step_size)
        check_between(1e-37, 1e37, "[]", step_size=self.step_size)
        if isinstance(self.inner, Compressor | MeanFactory | UnweightedMeanFactory):
            name = type(self).__name__
            raise TypeError(
                f"{name} sends integers, but {self.inner!r} needs floats. Nest them the other "
                f"way, as in MeanFactory({name}({self.step_size}, SumFactory()))."
            )
        if (distortion := self.distortion_aggregation_factory) is not None:
            check_is_factory("distortion_aggregation_factory", distortion, unweighted=True)

    def compress(self, value: ArrayTree, keys: ArrayTree) -> ArrayTree:
        """The entries become int32. The step is in the state, so `link` rounds them."""

        def integers(leaf: CodedLeaf) -> CodedLeaf:
            return leaf.replace(values=leaf.values.astype(jnp.int32), entry_bits=32, scale_bits=0)

        return jax.tree.map(integers, value)

    @property
    def side_bits(self) -> int:
        distortion = self.distortion_aggregation_factory
        return 32 + (0 if distortion is None else distortion.upload_bits(jnp.float32))

    def link(self, value_type: fc.Type, inner: Link, population: int | None) -> Link:
        initialize_inner, inner_step = inner
        distortion, keeps_distortion = None, False
        if (factory := self.distortion_aggregation_factory) is not None:
            distortion = create_process(factory, jnp.float32, population=population)
            # TFF's state has no place for it, so it gets one only if it has something to keep.
            state_type = distortion.state_type
            assert isinstance(state_type, fc.FederatedType)
            keeps_distortion = bool(tensors(state_type.member))
        size = sum(map(size_of, tensors(value_type)))

        def rescale(integers: ArrayTree, step_size: Array, peak: Array) -> ArrayTree:
            unit = jnp.where(peak < _SAFE_TOTAL, step_size, jnp.nan)
            return jax.tree.map(lambda x: x * unit, cast_to(value_type, integers))

        def mean_squared_error(value: ArrayTree, decoded: ArrayTree) -> Array:
            errors = jax.tree.leaves(jax.tree.map(jnp.subtract, value, decoded))
            return jnp.float32(sum(jnp.sum(jnp.square(x)) for x in errors) / max(size, 1))

        def initialize() -> Any:
            step_size = fc.federated_value(jnp.float32(self.step_size), fc.SERVER)
            state = OrderedDict(step_size=step_size, inner_agg_process=initialize_inner())
            if self.is_random:
                state["key"] = server_key(self.seed, self.name)
            if distortion is not None and keeps_distortion:
                state["distortion_process"] = distortion.initialize()
            return state

        def step(state: Any, value: Any, kept: Any, *weight: Any) -> tuple[Output, fc.Value]:
            step_size = fc.federated_broadcast(state.step_size)
            inputs, extra_state = [value, step_size], {}
            if self.is_random:
                extra_state["key"], key = split_key(state.key)
                inputs.append(fc.federated_split_key(key))
            integers, peak = fc.federated_map(_discretize, tuple(inputs))
            output, _ = inner_step(state.inner_agg_process, integers, kept, *weight)
            # The sum of the clients' largest magnitudes bounds every total.
            total = output.result, state.step_size, fc.federated_sum(peak)
            decoded = fc.federated_map(rescale, (integers, step_size, peak))
            measured = OrderedDict({self.name: output.measurements})
            if distortion is not None:
                errors = distortion.next(
                    state.distortion_process if keeps_distortion else distortion.initialize(),
                    fc.federated_map(mean_squared_error, (value, decoded)),
                )
                measured["distortion"] = errors.result
                if keeps_distortion:
                    extra_state["distortion_process"] = errors.state
            state = OrderedDict(
                step_size=state.step_size, inner_agg_process=output.state, **extra_state
            )
            return Output(state, fc.federated_map(rescale, total), measured), decoded

        return initialize, step


@factory_class
class DeterministicDiscretizationFactory(Discretization):
    """Rounds each entry to the nearest multiple of `step_size`, ties to even, and sums int32.

    The result is NaN if a client holds NaN or Inf, or if the total could overflow int32. For that
    test each client sends its largest magnitude in steps, as one float, and these must add up to
    less than 2.1e9. So it also stops totals that would have cancelled. Use a larger step, or clip.

    Attributes:
      step_size: The distance between two levels.
      inner_agg_factory: Aggregates the integers.
      distortion_aggregation_factory: If given, aggregates each client's mean squared error into
        the measurement `distortion`.
    """

    step_size: float | Array
    inner_agg_factory: AggregationFactory
    distortion_aggregation_factory: AggregationFactory | None = None

    name = "deterministic_discretization"
    is_random = False


@factory_class
class StochasticDiscretizationFactory(Discretization):
    """Like `DeterministicDiscretizationFactory`, but rounds up or down at random, without bias.

    Attributes:
      seed: Fixes the rounding. By default it comes from fresh entropy.
    """

    step_size: float | Array
    inner_agg_factory: AggregationFactory
    distortion_aggregation_factory: AggregationFactory | None = None
    _: dataclasses.KW_ONLY
    seed: int | None = None

    name = "stochastic_discretization"


@jax.jit
def _discretize(value: ArrayTree, step_size: Array, key: Array | None = None) -> Any:
    """The integers, and a bound on their magnitude that is Inf if an entry is not finite."""
    leaves, tree = jax.tree.flatten(value)
    steps = [x / step_size for x in leaves]
    if key is None:
        rounded = [jnp.round(x) for x in steps]
    else:
        rounded = list(map(round_randomly, steps, jax.random.split(key, len(steps))))
    peak = jnp.ceil(global_norm(value, jnp.inf) / step_size)
    integers = [x.astype(jnp.int32) for x in rounded]
    return jax.tree.unflatten(tree, integers), peak.astype(jnp.float32)
