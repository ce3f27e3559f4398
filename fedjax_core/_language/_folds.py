"""What each aggregating intrinsic computes, as a zero, an accumulate, a merge and a report."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._util._trees import wide
from ._local import LocalFunction
from ._nodes import Aggregation, Fold

Leaves = list[Any]
_OUTSIDE, _OVERFLOW = -2, -1


def _add(first: Leaves, second: Leaves) -> Leaves:
    return [a + b for a, b in zip(first, second, strict=True)]


def _additive(zero: Leaves, terms: Callable[[Leaves], Leaves], report: Any) -> Fold:
    return Fold(zero, lambda total, leaves: _add(total, terms(leaves)), _add, report, terms)


class Sum(Aggregation):
    def fold(self, member: Leaves, settings: Leaves) -> Fold:
        return _additive(
            [jnp.zeros(x.shape, wide(x.dtype)) for x in member],
            lambda leaves: [x.astype(wide(x.dtype)) for x in leaves],
            lambda totals: [t.astype(x.dtype) for t, x in zip(totals, member, strict=True)],
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Mean(Aggregation):
    """If weighted, a client's last leaf is its weight."""

    weighted: bool

    def fold(self, member: Leaves, settings: Leaves) -> Fold:
        values = member[:-1] if self.weighted else member
        is_double = any(x.dtype in (jnp.float64, jnp.complex128) for x in member)
        total_dtype = (jnp.float64 if is_double else jnp.float32) if self.weighted else jnp.int32

        def terms(leaves: Leaves) -> Leaves:
            widened = [x.astype(wide(x.dtype)) for x in leaves[: len(values)]]
            if not self.weighted:
                return [*widened, jnp.ones((), total_dtype)]
            weight = leaves[-1].astype(total_dtype)
            return [*(weigh(x, weight) for x in widened), weight]

        def report(totals: Leaves) -> Leaves:
            *sums, weight = totals
            pairs = zip(sums, values, strict=True)
            return [(total / weight.astype(total.dtype)).astype(x.dtype) for total, x in pairs]

        zero = [jnp.zeros(x.shape, wide(x.dtype)) for x in values]
        return _additive([*zero, jnp.zeros((), total_dtype)], terms, report)


def weigh(x: Array, weight: Array) -> Array:
    """`x * weight`, except that weight 0 cancels NaN and Inf too."""
    # Finite values stay in the product, so that the gradient in a weight of 0 is right.
    return jnp.where((weight != 0) | jnp.isfinite(x), x, 0) * weight.astype(x.dtype)


class Extremum(Aggregation):
    """`federated_min` or `federated_max`, by its name."""

    def fold(self, member: Leaves, settings: Leaves) -> Fold:
        is_min = self.name == "federated_min"

        def limit(x: Any, finite: bool) -> Array:
            if jnp.issubdtype(x.dtype, jnp.integer):
                info = jnp.iinfo(x.dtype)
                return jnp.full(x.shape, info.max if is_min else info.min, x.dtype)
            edge = jnp.finfo(x.dtype).max if finite else jnp.inf
            return jnp.full(x.shape, edge if is_min else -edge, x.dtype)

        def pick(a: Array, b: Array) -> Array:
            # XLA's own min and max may drop NaN on a CPU.
            return jnp.where((a <= b if is_min else a >= b) | (a != a), a, b)

        def merge(first: Leaves, second: Leaves) -> Leaves:
            return [*map(pick, first[:-1], second[:-1]), first[-1] | second[-1]]

        def report(state: Leaves) -> Leaves:
            *best, any_client = state
            return [jnp.where(any_client, x, limit(x, finite=True)) for x in best]

        zero = [*(limit(x, finite=False) for x in member), jnp.bool_(False)]
        return Fold(zero, lambda state, leaves: merge(state, [*leaves, True]), merge, report)


@dataclasses.dataclass(frozen=True, eq=False)
class UserFold(Aggregation):
    """`federated_aggregate`, or `federated_reduce` without a merge. The setting is the zero."""

    accumulate: LocalFunction
    merge: LocalFunction | None

    def fold(self, member: Leaves, settings: Leaves) -> Fold:
        def joined(function: LocalFunction) -> Callable[[Leaves, Leaves], Leaves]:
            return lambda first, second: function([*first, *second])

        merge = None if self.merge is None else joined(self.merge)
        return Fold(settings, joined(self.accumulate), merge)


class SecureSum(Aggregation):
    """An exact sum of bounded integers. The settings are each leaf's maximum or bit width.

    Its checks are, in order: an input out of range, and a total that does not fit.
    """

    def fold(self, member: Leaves, settings: Leaves) -> Fold:
        is_bitwidth = self.name == "federated_secure_sum_bitwidth"
        limits = [_all_ones(bits) for bits in settings] if is_bitwidth else settings
        # A failure is written into the total, where it sticks. That needs no pass of its own.
        # An unsigned total has no value to spare, so it gets an array of failures beside it.
        unsigned = [i for i, x in enumerate(member) if jnp.issubdtype(x.dtype, jnp.unsignedinteger)]
        marked = {i: len(member) + rank for rank, i in enumerate(unsigned)}

        def merge(first: Leaves, second: Leaves) -> Leaves:
            merged = list(first)
            for i, (a, b) in enumerate(zip(first[: len(member)], second, strict=False)):
                if i in marked:
                    earlier = jnp.minimum(first[marked[i]], second[marked[i]])
                    merged[i] = a + b
                    merged[marked[i]] = jnp.minimum(earlier, -(a + b < a).astype(jnp.int8))
                else:
                    earlier = jnp.minimum(a, b)
                    merged[i] = jnp.where(earlier < 0, earlier, jnp.maximum(a + b, _OVERFLOW))
            return merged

        def accumulate(state: Leaves, leaves: Leaves) -> Leaves:
            valid = [(x >= 0) & (x <= limit) for x, limit in zip(leaves, limits, strict=True)]
            terms = [
                x if i in marked else jnp.where(valid[i], x, _OUTSIDE) for i, x in enumerate(leaves)
            ]
            marks = [jnp.where(valid[i], jnp.int8(0), _OUTSIDE) for i in unsigned]
            return merge(state, [*terms, *marks])

        def report(state: Leaves) -> Leaves:
            marks = [state[marked.get(i, i)] for i in range(len(member))]
            failed = [_any([mark == code for mark in marks]) for code in (_OUTSIDE, _OVERFLOW)]
            return [*state[: len(member)], jnp.stack(failed).astype(jnp.int32)]

        zero = [jnp.zeros(x.shape, x.dtype) for x in member]
        zero += [jnp.zeros(member[i].shape, jnp.int8) for i in unsigned]
        return Fold(zero, accumulate, merge, report)


def _all_ones(bits: Array) -> Array:
    """`2**bits - 1`, or the largest value of the dtype of `bits`."""
    largest = jnp.asarray(jnp.iinfo(bits.dtype).max, bits.dtype)
    available = int(jnp.iinfo(bits.dtype).max).bit_length()
    return largest >> (available - jnp.minimum(bits, available))


class SecureModularSum(Aggregation):
    """The settings are each leaf's modulus, which its one check requires to be positive."""

    def fold(self, member: Leaves, settings: Leaves) -> Fold:
        def add(a: Array, b: Array, modulus: Array) -> Array:
            room = modulus - b  # Comparing with this avoids `a + b`, which could wrap.
            return jnp.where(a >= room, a - room, a + b)

        def merge(first: Leaves, second: Leaves) -> Leaves:
            return list(map(add, first, second, settings))

        def report(totals: Leaves) -> Leaves:
            return [*totals, _any([modulus < 1 for modulus in settings]).astype(jnp.int32)[None]]

        zero = [jnp.zeros(x.shape, x.dtype) for x in member]
        return Fold(zero, lambda s, xs: merge(s, list(map(jnp.mod, xs, settings))), merge, report)


def _any(flags: Leaves) -> Array:
    return jnp.array([jnp.any(flag) for flag in flags], bool).any()
