"""Quantizers that send a few bits an entry, and a scale for each leaf."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_flags, check_integer

from .._checks import named_leaves
from .._factory import AggregationFactory, factory_class
from .._leaves import size_of, tensors
from .._norms import widen
from .._seeds import check_seed
from ._chain import Code
from ._leafwise import Codec, LeafwiseCompressor, apply_codecs
from ._random import coin_flips, round_randomly

_MAX_BITS = 16


@factory_class
class UniformQuantizationFactory(LeafwiseCompressor):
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

    _name = "quantization"

    def __post_init__(self) -> None:
        super().__post_init__()
        for bits in [None] if self.bits is None else jax.tree.leaves(self.bits):
            check_integer("bits", bits, 1, _MAX_BITS)
        check_integer("threshold", self.threshold, 0, None)
        check_flags(stochastic=self.stochastic)
        check_seed(self.seed)
        object.__setattr__(self, "bits", copy.deepcopy(self.bits))

    def quantize(self, value: ArrayTree, key: Array | None = None) -> ArrayTree:
        """One value as its receiver decodes it. Stochastic rounding needs a typed `key`."""
        if self.stochastic and key is None:
            raise TypeError("Stochastic rounding needs a `key`, as jax.random.key makes.")
        value = jax.tree.map(jnp.asarray, value)
        codecs = self._codecs(self._wide_type(fc.type_of(value)))
        kept = [jnp.array(True)] * len(codecs)
        rounded, _ = apply_codecs(codecs, widen(value), kept, key if self.stochastic else None)
        return jax.tree.map(lambda new, old: new.astype(old.dtype), rounded, value)

    @property
    def _is_random(self) -> bool:
        return self.stochastic

    def _codecs(self, value_type: fc.Type) -> list[Codec | None]:
        widths = [int(bits) for bits in jax.tree.leaves(self.bits)]
        layout = fc.type_of(jax.tree.map(int, self.bits))
        per_leaf = _spread(layout, widths, value_type, "value")
        return [
            _scaled_codec(functools.partial(_quantize, bits), bits, 2, tensor)
            if size_of(tensor) > self.threshold
            else None
            for tensor, bits in zip(tensors(value_type), per_leaf, strict=True)
        ]


@factory_class
class SignFactory(LeafwiseCompressor):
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

    _name = "sign"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_seed(self.seed)

    @property
    def _is_random(self) -> bool:
        return True

    def _codecs(self, value_type: fc.Type) -> list[Codec | None]:
        return [_scaled_codec(_sign, 1, 1, t) if size_of(t) else None for t in tensors(value_type)]


def _scaled_codec(round_: Any, bits: int, scales: int, tensor: fc.TensorType) -> Codec:
    def apply(x: Array, kept: Array, key: Array | None) -> tuple[Array, Array]:
        return jnp.where(kept, round_(x, kept, key), 0), kept

    def recode(code: Code) -> Code:
        return code._replace(entry_bits=bits, scale_bits=scales * 8 * tensor.dtype.itemsize)

    return Codec(apply, recode)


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
