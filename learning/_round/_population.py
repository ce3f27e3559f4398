"""Who owns which row of a table by client. The state holds the ids, so no row loses its owner."""

import hashlib
from typing import Any

import numpy as np

from ..data import FederatedDataset


def id_words(ids: Any) -> np.ndarray:
    """Two uint32 for each id: an integer's own bits, or a hash of a text."""
    ids = np.asarray(ids)
    if ids.dtype.kind in "iu":
        return ids.astype("<i8").view("<u4").reshape(-1, 2)
    texts = (str(x).encode(errors="surrogatepass") for x in ids)
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<u4").reshape(-1, 2)


def rows_of(ids: Any, owners: Any) -> np.ndarray:
    """The row of each id, among `owners` as `id_words` gives them. It is -1 for a stranger."""
    wanted, known = (np.ascontiguousarray(x).view("<u8").ravel() for x in (id_words(ids), owners))
    order = np.argsort(known)
    rows = order[np.minimum(np.searchsorted(known, wanted, sorter=order), len(known) - 1)]
    return np.where(known[rows] == wanted, rows, -1).astype(np.int32)


def rows_for(data: FederatedDataset, owners: Any, name: str) -> np.ndarray:
    """The row of each of these clients. Any that has examples must own one."""
    rows = rows_of(data.client_ids, owners)
    if data.client_ids.tolist() == [0] and len(owners) > 1:
        problem = "it has only the client 0, as a data set does that is not divided by client"
    elif len(strangers := data.client_ids[(rows < 0) & (data.sizes > 0)]):
        problem = (
            f"{len(strangers):,} of its {data.num_clients:,} clients, such as "
            f"{strangers.tolist()[0]!r:.60}, match no training client"
        )
    else:
        return np.maximum(rows, 0)
    raise ValueError(
        f"Each client is scored with its own weights, so `{name}` must hold the training clients' "
        f"test examples, but {problem}. Hold out some of each client's examples with "
        "data.split_examples, or deal out a test set with data.partition_like. For new clients, "
        "use evaluate_personalization or fed_recon. If you run the rounds by hand, give the "
        "process the ids, with for_population(train)."
    )
