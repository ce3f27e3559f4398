"""Compressors that send only some entries of each leaf."""

import dataclasses
import math
from fractions import Fraction

import jax.numpy as jnp
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_flags

from .._factory import AggregationFactory, factory_class
from .._leaves import size_of, tensors
from .._seeds import check_seed
from .._settings import check_fraction
from ._chain import Code
from ._leafwise import Codec, LeafwiseCompressor
from ._random import distinct_indices
from ._selection import largest_mask


@factory_class
class TopKFactory(LeafwiseCompressor):
    """Sends the entries of largest magnitude in each leaf, with their positions.

    It is biased, so use it inside `ErrorFeedbackFactory`. NaN and Inf rank first, and so are
    sent. Ties go to the earlier entry.

    Attributes:
      fraction: The share of each leaf to keep. The count is rounded up.
      inner_agg_factory: Aggregates the sparse values. By default, `SumFactory()`. A quantizer
        that is given here works on the kept entries alone.
    """

    fraction: float
    inner_agg_factory: AggregationFactory | None = None

    _name = "top_k"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(self.fraction)
        self._check_chain_is_whole()

    def _codecs(self, value_type: fc.Type) -> list[Codec | None]:
        return [_top_k(count, size) for count, size in _counts(self.fraction, value_type)]


@factory_class
class RandomKFactory(LeafwiseCompressor):
    """Sends a random subset of each leaf, drawn anew for each client and round.

    Positions cost no bits, as the server has the key. NaN and Inf are never dropped.

    Attributes:
      fraction: The share of each leaf to keep. The count is rounded up.
      inner_agg_factory: Aggregates the sparse values. By default, `SumFactory()`. A quantizer
        that is given here works on the kept entries alone.
      rescale: Whether to divide by the share that is kept, which removes the bias. It must be
        `False` inside `ErrorFeedbackFactory`.
      seed: Fixes the subsets. By default they come from fresh entropy.
    """

    fraction: float
    inner_agg_factory: AggregationFactory | None = None
    _: dataclasses.KW_ONLY
    rescale: bool = True
    seed: int | None = None

    _name = "random_k"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(self.fraction)
        self._check_chain_is_whole()
        check_flags(rescale=self.rescale)
        check_seed(self.seed)

    @property
    def _is_random(self) -> bool:
        return True

    def _codecs(self, value_type: fc.Type) -> list[Codec | None]:
        return [_random_k(*pair, self.rescale) for pair in _counts(self.fraction, value_type)]


def _counts(fraction: float, value_type: fc.Type) -> list[tuple[int, int]]:
    """How many entries of each leaf are kept, and how many it has."""
    share = Fraction(str(fraction))  # As written: in floats, 0.07 * 100 would round up to 8.
    return [(math.ceil(share * size), size) for size in map(size_of, tensors(value_type))]


def _top_k(count: int, size: int) -> Codec | None:
    def apply(x: Array, kept: Array, key: None) -> tuple[Array, Array]:
        kept &= largest_mask(x, count)
        return jnp.where(kept, x, 0), kept

    def recode(code: Code) -> Code:
        entries = min(code.entries, count)
        # A list of indices or a bitmap, whichever is shorter.
        index_bits = min(entries * (size - 1).bit_length(), size)
        return code._replace(entries=entries, index_bits=index_bits)

    return Codec(apply, recode) if count < size else None


def _random_k(count: int, size: int, rescale: bool) -> Codec | None:
    def apply(x: Array, kept: Array, key: Array) -> tuple[Array, Array]:
        chosen = jnp.zeros(size, bool).at[distinct_indices(key, count, size)].set(True)
        kept = (kept & chosen.reshape(x.shape)) | ~jnp.isfinite(x)
        return jnp.where(kept, x * (size / count) if rescale else x, 0), kept

    def recode(code: Code) -> Code:
        return code._replace(entries=min(code.entries, count))

    return Codec(apply, recode) if count < size else None
