"""The built-in algorithms, one a file. Each imports only names that are public."""

from ._ditto import ditto
from ._fed_avg import fed_avg
from ._fed_buff import fed_buff
from ._fed_dyn import fed_dyn
from ._fed_nova import fed_nova
from ._fed_prox import fed_prox
from ._fed_recon import fed_recon
from ._fed_rep import fed_rep
from ._fed_sgd import fed_sgd
from ._kmeans import fed_kmeans
from ._mime_lite import mime_lite
from ._scaffold import scaffold

__all__ = [
    "ditto",
    "fed_avg",
    "fed_buff",
    "fed_dyn",
    "fed_kmeans",
    "fed_nova",
    "fed_prox",
    "fed_recon",
    "fed_rep",
    "fed_sgd",
    "mime_lite",
    "scaffold",
]
