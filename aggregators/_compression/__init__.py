"""Factories that shrink what clients upload."""

from ._compressor import CodedLeaf, Compressor
from ._error_feedback import ErrorFeedbackFactory
from ._quantization import (
    DeterministicDiscretizationFactory,
    SignFactory,
    StochasticDiscretizationFactory,
    UniformQuantizationFactory,
)
from ._rotation import DiscreteFourierTransformFactory, HadamardTransformFactory
from ._sparsification import RandomKFactory, TopKFactory

__all__ = [
    "CodedLeaf",
    "Compressor",
    "DeterministicDiscretizationFactory",
    "DiscreteFourierTransformFactory",
    "ErrorFeedbackFactory",
    "HadamardTransformFactory",
    "RandomKFactory",
    "SignFactory",
    "StochasticDiscretizationFactory",
    "TopKFactory",
    "UniformQuantizationFactory",
]
