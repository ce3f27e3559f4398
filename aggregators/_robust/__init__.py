"""Rules that a minority of faulty clients cannot move far, and wrappers that strengthen them."""

from ._caf import CAFFactory
from ._coordinatewise import MeanAroundMedianFactory, MedianFactory, TrimmedMeanFactory
from ._distances import BulyanFactory, KrumFactory, MinimumDiameterFactory, MultiKrumFactory
from ._dnc import DnCFactory
from ._flame import FLAMEFactory
from ._fools_gold import FoolsGoldFactory
from ._iterative import CenteredClippingFactory, GeometricMedianFactory
from ._momentum import client_momentum_factory
from ._monna import MoNNAFactory
from ._preaggregation import (
    adaptive_robust_clipping_factory,
    bucketing_factory,
    nearest_neighbor_mixing_factory,
)
from ._smea import SMEAFactory

__all__ = [
    "BulyanFactory",
    "CAFFactory",
    "CenteredClippingFactory",
    "DnCFactory",
    "FLAMEFactory",
    "FoolsGoldFactory",
    "GeometricMedianFactory",
    "KrumFactory",
    "MeanAroundMedianFactory",
    "MedianFactory",
    "MinimumDiameterFactory",
    "MoNNAFactory",
    "MultiKrumFactory",
    "SMEAFactory",
    "TrimmedMeanFactory",
    "adaptive_robust_clipping_factory",
    "bucketing_factory",
    "client_momentum_factory",
    "nearest_neighbor_mixing_factory",
]
