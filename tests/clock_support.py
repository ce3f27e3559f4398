"""Plain NumPy training on the small run's data, and a process that trains nothing."""

import numpy as np
from run_support import TRAIN

import fedjax_core as fc
from fedjax_core import learning

RATE = 0.1


def local_sgd(start, client, batch_size=20, epochs=1, share=1, pull=0.0):
    """The weights after a client's steps in stored order, or after this share of them."""
    rows = TRAIN.client(client)
    batches = [slice(i, i + batch_size) for i in range(0, len(rows["y"]), batch_size)] * epochs
    w = start.copy()
    for batch in batches[: max(1, int(share * len(batches)))]:
        x, y = rows["x"][batch], rows["y"][batch]
        w -= RATE * (2 * x.T @ (x @ w - y) / len(y) + pull * (w - start))
    return w


def weights(run):
    return run.state["model_weights"].trainable["w"]


def times(run):
    return list(run.history["time"].values())


@fc.federated_computation
def _zero():
    return fc.federated_value(np.int32(0), fc.SERVER)


@fc.federated_computation(fc.at_server("int32"), fc.at_clients("<x=float32>*"))
def _count(total, cohort):
    clients = fc.federated_sum(fc.federated_map(lambda rows: rows.length, cohort))
    return total + clients, fc.federated_zip({"time": clients})


COUNTING = fc.IterativeProcess(_zero, _count)


def population(ids):
    """Clients of one example each."""
    ids = list(ids)
    return learning.data.FederatedDataset.from_arrays({"x": np.ones(len(ids), np.float32)}, ids)
