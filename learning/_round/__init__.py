"""One round of learning: its parts, how `compose` joins them, and local training."""

from ._asynchrony import asynchronous_broadcaster
from ._client import Client, Trained
from ._compose import LearningProcess, compose
from ._local_training import local_training
from ._optimizers import (
    by_round,
    proximal,
    server_adagrad,
    server_adam,
    server_momentum,
    server_yogi,
    with_penalty,
)
from ._parts import (
    Broadcaster,
    ClientResult,
    ClientWork,
    Finalizer,
    Server,
    optimizer_finalizer,
    quantizing_broadcaster,
    stateful_client_work,
)

__all__ = [
    "Broadcaster",
    "Client",
    "ClientResult",
    "ClientWork",
    "Finalizer",
    "LearningProcess",
    "Server",
    "Trained",
    "asynchronous_broadcaster",
    "by_round",
    "compose",
    "local_training",
    "optimizer_finalizer",
    "proximal",
    "quantizing_broadcaster",
    "server_adagrad",
    "server_adam",
    "server_momentum",
    "server_yogi",
    "stateful_client_work",
    "with_penalty",
]
