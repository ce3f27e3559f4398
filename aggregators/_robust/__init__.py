"""Rules that a minority of faulty clients cannot move far, and wrappers that strengthen them.

All the rules treat these cases alike:

- A client that sends NaN or Inf is left out, counts as one of the `f`, and is counted in
  `non_finite_count`. The result is finite however many there are.
- Values up to the largest float are ordinary outliers, and nothing overflows into the result.
- Ties are broken by the values, and never by the clients' order.
- A round without clients gives zeros, except that centered clipping gives its old centre.
- Half precision is aggregated in float32, and the result has each leaf's own dtype.

A rule that holds all clients needs about `8 * slots * entries` bytes, half as much again for each
wrapper, and `24 * slots**2` for distances. Each CPU device in use holds a copy.
"""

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
