"""Federated learning: data, models, algorithms and the simulation loop."""

from . import data, models
from ._algorithms import (
    by_round,
    fed_kmeans,
    fed_nova,
    fed_prox,
    fed_sgd,
    mime_lite,
    scaffold,
    server_adagrad,
    server_adam,
    server_momentum,
    server_yogi,
    stateful_client_work,
)
from ._algorithms._fed_avg import fed_avg
from ._evaluation import (
    ClientMetrics,
    Personalization,
    evaluate,
    evaluate_clients,
    evaluate_personalization,
)
from ._round._compose import LearningProcess, compose
from ._round._local_training import local_training
from ._round._parts import Broadcaster, ClientResult, ClientWork, Finalizer, optimizer_finalizer
from ._round._quantizing_broadcaster import quantizing_broadcaster
from ._runs import EarlyStopping, History, Run, load_weights, simulate
from ._studies import Comparison, Sweep, compare, compare_on_updates, flip_labels, sweep
from .models._model import Model, ModelOutput, ModelWeights, classifier

__all__ = [
    "Broadcaster",
    "ClientMetrics",
    "ClientResult",
    "ClientWork",
    "Comparison",
    "EarlyStopping",
    "Finalizer",
    "History",
    "LearningProcess",
    "Model",
    "ModelOutput",
    "ModelWeights",
    "Personalization",
    "Run",
    "Sweep",
    "by_round",
    "classifier",
    "compare",
    "compare_on_updates",
    "compose",
    "data",
    "evaluate",
    "evaluate_clients",
    "evaluate_personalization",
    "fed_avg",
    "fed_kmeans",
    "fed_nova",
    "fed_prox",
    "fed_sgd",
    "flip_labels",
    "load_weights",
    "local_training",
    "mime_lite",
    "models",
    "optimizer_finalizer",
    "quantizing_broadcaster",
    "scaffold",
    "server_adagrad",
    "server_adam",
    "server_momentum",
    "server_yogi",
    "simulate",
    "stateful_client_work",
    "sweep",
]
