"""TFF's recommended stacks for model updates, with its constants."""

import math
from typing import Literal

from fedjax_core._util._checks import check_flags

from .._bounds import clipping_factory, zeroing_factory
from .._compression import UniformQuantizationFactory
from .._factory import AggregationFactory
from .._means import MeanFactory, UnweightedMeanFactory
from .._secure import SecureSumFactory
from ..privacy import (
    DifferentiallyPrivateFactory,
    DistributedFactory,
    PrivateQuantileEstimationProcess,
)

_quantile = PrivateQuantileEstimationProcess.no_noise
_SECURE_COUNT = SecureSumFactory(1, 0)
_MAX_SECURE_WEIGHT = float(2**20 - 1)


def robust_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """The mean, after zeroing corrupt updates and clipping outliers. Both bounds adapt.

    In the first round, the zeroing bound is 21 and the clipping bound is 1.

    Args:
      zeroing: Zeroes an update whose largest entry is above 1 plus twice the 98th percentile.
      clipping: Clips the L2 norm to its 80th percentile.
      weighted: Whether the mean takes weights.
    """
    return _guarded(_mean(weighted), zeroing, clipping)


def dp_aggregator(
    noise_multiplier: float, clients_per_round: float, zeroing: bool = True
) -> AggregationFactory:
    """The Gaussian mechanism, with a clip that privately follows the median norm. Unweighted.

    Args:
      noise_multiplier: As for `DifferentiallyPrivateFactory.gaussian_adaptive`.
      clients_per_round: The expected number of clients.
      zeroing: As for `robust_aggregator`. That bound is estimated without noise, so turn it off
        for an epsilon that holds.
    """
    private = DifferentiallyPrivateFactory.gaussian_adaptive(noise_multiplier, clients_per_round)
    return _guarded(private, zeroing, clipping=False)


def compression_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """`robust_aggregator`, with each leaf of more than 20,000 entries sent at 8 bits an entry."""
    quantized = UniformQuantizationFactory(8, threshold=20000)
    return _guarded(_mean(weighted, quantized), zeroing, clipping)


def secure_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """`robust_aggregator`, in which all that clients send goes through secure sums.

    Weighted entries are clipped to twice the 95th percentile of each client's largest, and weights
    to 2**20 - 1. This simulates the arithmetic of secure aggregation, and is not cryptography.

    In the first round, the bound on the weighted entries is 100.
    """
    values = SecureSumFactory(_quantile(50.0, 0.95, 1.0, multiplier=2.0, secure_estimation=True))
    divisor = SecureSumFactory(_MAX_SECURE_WEIGHT, 0.0) if weighted else _SECURE_COUNT
    return _guarded(_mean(weighted, values, divisor), zeroing, clipping, secure=True)


def ddp_secure_aggregator(
    noise_multiplier: float,
    expected_clients_per_round: int,
    bits: int = 20,
    zeroing: bool = True,
    rotation_type: Literal["hd", "dft"] = "hd",
) -> AggregationFactory:
    """Distributed Skellam noise over a secure sum, with a clip that follows the median. Unweighted.

    The arguments are those of `privacy.DistributedFactory`, which has more, and `zeroing` is that
    of `dp_aggregator`: turn it off for an epsilon that holds.
    """
    private = DistributedFactory(
        noise_multiplier,
        expected_clients_per_round,
        0.1,
        bits=bits,
        rotation_type=rotation_type,
        auto_l2_clip=True,
    )
    return _guarded(private, zeroing, clipping=False, secure=True)


def _mean(weighted: bool, *sums: AggregationFactory) -> AggregationFactory:
    check_flags(weighted=weighted)
    return (MeanFactory if weighted else UnweightedMeanFactory)(*sums)  # type: ignore[arg-type]


def _guarded(
    factory: AggregationFactory, zeroing: bool, clipping: bool, secure: bool = False
) -> AggregationFactory:
    check_flags(zeroing=zeroing, clipping=clipping)
    count = _SECURE_COUNT if secure else None
    if clipping:
        factory = clipping_factory(
            _quantile(1.0, 0.8, 0.2, secure_estimation=secure), factory, count
        )
    if zeroing:
        bound = _quantile(10.0, 0.98, math.log(10), 2.0, 1.0, secure_estimation=secure)
        factory = zeroing_factory(bound, factory, zeroed_count_sum_factory=count)
    return factory
