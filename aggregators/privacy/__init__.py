"""Differential privacy and its accounting."""

from ._accountant import PrivacyAccountant
from ._gaussian import DifferentiallyPrivateFactory
from ._planning import calibrate_noise, epsilon
from ._quantile import PrivateQuantileEstimationProcess

__all__ = [
    "DifferentiallyPrivateFactory",
    "PrivacyAccountant",
    "PrivateQuantileEstimationProcess",
    "calibrate_noise",
    "epsilon",
]
