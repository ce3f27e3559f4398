"""The algorithms beyond FedAvg, the server optimizers, and state by client."""

from .._round._schedules import by_round
from ._client_state import stateful_client_work
from ._fed_nova import fed_nova
from ._fed_prox import fed_prox
from ._fed_sgd import fed_sgd
from ._kmeans import fed_kmeans
from ._mime_lite import mime_lite
from ._scaffold import scaffold
from ._server_optimizers import server_adagrad, server_adam, server_momentum, server_yogi

__all__ = [
    "by_round",
    "fed_kmeans",
    "fed_nova",
    "fed_prox",
    "fed_sgd",
    "mime_lite",
    "scaffold",
    "server_adagrad",
    "server_adam",
    "server_momentum",
    "server_yogi",
    "stateful_client_work",
]
