"""The one driver of runs, with its samplers, history, logs and checkpoints."""

from ._checkpoints import load_weights
from ._history import History
from ._loop import Run
from ._predict import predict
from ._resting import CyclicPoisson, MinSeparation
from ._samplers import Sampler, SamplingContext
from ._simulate import simulate
from ._system import System
from ._watching import EarlyStopping

__all__ = [
    "CyclicPoisson",
    "EarlyStopping",
    "History",
    "MinSeparation",
    "Run",
    "Sampler",
    "SamplingContext",
    "System",
    "load_weights",
    "predict",
    "simulate",
]
