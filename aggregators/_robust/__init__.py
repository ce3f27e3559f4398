"""Rules that a minority of faulty clients cannot move far, and wrappers that strengthen them."""

from ._coordinatewise import MeanAroundMedianFactory, MedianFactory, TrimmedMeanFactory
from ._distances import BulyanFactory, KrumFactory, MinimumDiameterFactory, MultiKrumFactory
from ._iterative import CenteredClippingFactory, GeometricMedianFactory
from ._momentum import client_momentum_factory
from ._preaggregation import (
    adaptive_robust_clipping_factory,
    bucketing_factory,
    nearest_neighbor_mixing_factory,
)

__all__ = [
    "BulyanFactory",
    "CenteredClippingFactory",
    "GeometricMedianFactory",
    "KrumFactory",
    "MeanAroundMedianFactory",
    "MedianFactory",
    "MinimumDiameterFactory",
    "MultiKrumFactory",
    "TrimmedMeanFactory",
    "adaptive_robust_clipping_factory",
    "bucketing_factory",
    "client_momentum_factory",
    "nearest_neighbor_mixing_factory",
]
