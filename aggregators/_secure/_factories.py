"""The secure sum of values within bounds, and the one that wraps around."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

import fedjax_core as fc
from fedjax_core._util._checks import check_count, check_flags, check_positive

from .._factory import AggregationFactory, Output, build_process, factory_class, input_types
from .._norms import extremes
from .._settings import check_estimator
from .._value_types import check_floating, named_leaves
from ._quantized import (
    check_finite,
    count,
    fit_bound,
    is_known,
    place,
    range_of,
    sum_in_ranges,
    summable_dtypes,
)

Threshold = float | Array | fc.EstimationProcess
_UPPER, _LOWER = "upper_bound_threshold", "lower_bound_threshold"


@factory_class
class SecureSumFactory(AggregationFactory):
    """Clips each entry to a range, and sums as secure aggregation does: in whole numbers.

    This simulates the arithmetic, and is not cryptography. Integers stay exact. Floats are
    rounded onto 2**32 points across the range, and a NaN makes its whole leaf NaN. An integer
    total that its dtype cannot hold raises, and so do more than 2**20 clients.

    It measures `secure_upper_threshold` and `secure_lower_threshold`. `secure_upper_clipped_count`
    and `secure_lower_clipped_count` say how many clients were clipped at each.

    Each client's floats are off by at most about `(upper - lower) / 2**33`, before the total is
    rounded to its dtype. Zero stays zero, and Inf is clipped. To drop a client that sends NaN, put
    `zeroing_factory` outside. Values of 32 bits do not need JAX's x64 mode.

    A client uploads 32 bits for a float, and the range's bits for an integer. It adds one bit for
    each float leaf, and three for the counts. A real protocol's keys and its `log2(clients)` spare
    bits an entry are not counted.

    Attributes:
      upper_bound_threshold: A number. For floats it may be an estimation process, which is fed
        each client's largest entry, or its largest magnitude if there is no lower threshold.
      lower_bound_threshold: Of the same kind; an estimation process is fed each client's
        smallest entry. By default, the negative of the upper threshold.
    """

    upper_bound_threshold: Threshold
    lower_bound_threshold: Threshold | None = None

    def __post_init__(self) -> None:
        upper: Any = self.upper_bound_threshold
        lower: Any = self.lower_bound_threshold
        given = {_UPPER: upper} if lower is None else {_UPPER: upper, _LOWER: lower}
        if len(self._estimators) == len(given):
            for name, estimator in given.items():
                check_estimator(name, estimator)
            return
        if self._estimators:
            raise TypeError(f"`{_UPPER}` and `{_LOWER}` must both be numbers or both be estimated.")
        check_finite(**given)
        if lower is None:
            check_positive(**given)
        elif is_known(lower) and is_known(upper) and lower >= upper:
            raise ValueError(f"`{_UPPER}`, {upper}, must be above `{_LOWER}`, {lower}.")

    @property
    def _estimators(self) -> list[fc.EstimationProcess]:
        thresholds = self.upper_bound_threshold, self.lower_bound_threshold
        return [t for t in thresholds if isinstance(t, fc.EstimationProcess)]

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        types = input_types(self, value_type, weight_type)
        who, estimators = type(self).__name__, self._estimators
        dtypes = summable_dtypes(types[0], who)
        if len(set(dtypes)) != 1:
            raise TypeError(f"{who} needs leaves of one dtype, but got {types[0]}.")
        if estimators:
            check_floating(types[0], f"{who} with an estimated threshold")

        def initialize() -> Any:
            states = tuple(estimator.initialize() for estimator in estimators)
            return states[0] if len(states) == 1 else states

        def step(state: fc.Value, value: fc.Value) -> Output:
            upper, lower = self._thresholds(state)
            upper, lower = fit_bound(_UPPER, upper, dtypes[0]), fit_bound(_LOWER, lower, dtypes[0])
            range_ = range_of(lower, upper, dtypes[0], max_bits=64)
            lowest, highest = fc.federated_map(extremes, value)
            above = fc.federated_map(_exceeds, (highest, place(upper, fc.CLIENTS)))
            below = fc.federated_map(_exceeds, (place(lower, fc.CLIENTS), lowest))
            measured = OrderedDict(
                secure_upper_clipped_count=count(above),
                secure_lower_clipped_count=count(below),
                secure_upper_threshold=place(upper, fc.SERVER),
                secure_lower_threshold=place(lower, fc.SERVER),
            )
            total = sum_in_ranges(value, [range_] * len(dtypes), who)
            return Output(self._estimate(state, lowest, highest), total, measured)

        return build_process(initialize, step, types)

    def _thresholds(self, state: fc.Value) -> tuple[Any, Any]:
        estimators = self._estimators
        if len(estimators) == 2:
            return estimators[0].report(state[0]), estimators[1].report(state[1])
        upper: Any = estimators[0].report(state) if estimators else self.upper_bound_threshold
        if self.lower_bound_threshold is not None:
            return upper, self.lower_bound_threshold
        # As a Python number, since the negative of an unsigned one would wrap.
        return upper, -(upper.item() if is_known(upper) and hasattr(upper, "item") else upper)

    def _estimate(self, state: fc.Value, lowest: fc.Value, highest: fc.Value) -> Any:
        estimators = self._estimators
        if not estimators:
            return state
        low, high, size = fc.federated_map(_observations, (lowest, highest))
        if len(estimators) == 1:
            return estimators[0].next(state, size)
        return estimators[0].next(state[0], high), estimators[1].next(state[1], low)


def _exceeds(first: Array, second: Array) -> Array:
    return (first > second).astype(jnp.int32)


def _observations(lowest: Array, highest: Array) -> ArrayTree:
    """The smallest entry, the largest and the largest magnitude. NaN is beyond every bound."""
    low = jnp.where(jnp.isnan(lowest), -jnp.inf, lowest)
    high = jnp.where(jnp.isnan(highest), jnp.inf, highest)
    return jax.tree.map(lambda x: x.astype(jnp.float32), (low, high, jnp.maximum(-low, high)))


@factory_class
class SecureModularSumFactory(AggregationFactory):
    """Sums integers modulo `modulus`, exactly for any number of clients.

    This simulates the arithmetic of secure aggregation, and is not cryptography.

    Attributes:
      modulus: The result is from 0 to `modulus - 1`.
      symmetric_range: Sums modulo `2 * modulus - 1` instead, with a result from `1 - modulus` to
        `modulus - 1`.
    """

    modulus: int
    symmetric_range: bool = False

    def __post_init__(self) -> None:
        check_count(modulus=self.modulus)
        check_flags(symmetric_range=self.symmetric_range)

    def create(
        self, value_type: Any, weight_type: Any = None, *, population: int | None = None
    ) -> fc.AggregationProcess:
        types = input_types(self, value_type, weight_type)
        modulus = int(self.modulus)
        period = 2 * modulus - 1 if self.symmetric_range else modulus
        kind = jnp.signedinteger if self.symmetric_range else jnp.integer
        for path, leaf in named_leaves(types[0]):
            assert isinstance(leaf, fc.TensorType)
            if not jnp.issubdtype(leaf.dtype, kind):
                need = "signed integers" if self.symmetric_range else "integers"
                raise TypeError(f"{self!r} needs {need}, but `{path}` is {leaf}.")
            if period > jnp.iinfo(leaf.dtype).max:
                raise ValueError(
                    f"{self!r} sums modulo {period}, which `{path}`, {leaf}, cannot hold. "
                    "Use a wider integer type."
                )

        def centre(total: ArrayTree) -> ArrayTree:
            return jax.tree.map(
                lambda x: jnp.where(x < modulus, x, x - x.dtype.type(period)), total
            )

        def step(state: fc.Value, value: fc.Value) -> Output:
            total = fc.federated_secure_modular_sum(value, period)
            total = fc.federated_map(centre, total) if self.symmetric_range else total
            return Output(state, total, ())

        return build_process(tuple, step, types)
