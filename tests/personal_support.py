"""A network with a body and a head, clients that disagree about the head, and plain SGD on them."""

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_core import learning
from fedjax_core.learning.data import FederatedDataset

RATE, BATCH = 0.1, 2
FIRST = {"body": np.array([[0.5, -0.3], [0.2, 0.4]]), "head": np.array([0.7, -0.6])}
MODEL = learning.Model(
    lambda key: jax.tree.map(jnp.float32, FIRST),
    lambda w, batch, mask, key: (batch["x"] @ w["body"] @ w["head"] - batch["y"]) ** 2 / 2,
)
COHORTS = [["a", "c"], ["b", "c", "d"], ["a", "b"], ["c", "a"]]  # "e" never takes part.


def population(sizes, seed):
    rng = np.random.default_rng(seed)
    examples = {id_: rng.normal(size=(size, 2)) for id_, size in sizes.items()}
    clients = {id_: {"x": x, "y": x @ [i - 1, 1]} for i, (id_, x) in enumerate(examples.items())}
    return FederatedDataset.from_clients(clients)


TRAIN = population({"a": 5, "b": 2, "c": 4, "d": 1, "e": 3}, 0)
TEST = population({"a": 3, "c": 4, "e": 2}, 1)


def mean_loss(w, rows):
    return np.mean((rows["x"] @ w["body"] @ w["head"] - rows["y"]) ** 2) / 2


def gradient(w, rows):
    errors = (rows["x"] @ w["body"] @ w["head"] - rows["y"]) / len(rows["y"])
    return {"body": np.outer(errors @ rows["x"], w["head"]), "head": errors @ rows["x"] @ w["body"]}


def batches(rows, epochs=1):
    starts = [*range(0, len(rows["y"]), BATCH)] * epochs
    return [{name: x[i : i + BATCH] for name, x in rows.items()} for i in starts]


def sgd(w, rows, epochs=1, names=FIRST, added=lambda name, w: 0, rate=RATE):
    """Trains the named weights. `added` gives a further term of each one's gradient."""
    for batch in batches(rows, epochs):
        g = gradient(w, batch)
        w = w | {name: w[name] - rate * (g[name] + added(name, w[name])) for name in names}
    return w


def size(id_):
    return len(TRAIN.client(id_)["y"])


def mean(models, weights):
    return {name: np.average([w[name] for w in models], 0, weights) for name in FIRST}


def trained(process, cohorts=COHORTS):
    sized = process.for_population(TRAIN)
    state = sized.initialize()
    for ids in cohorts:
        state, _ = sized.next(state, TRAIN.cohort(ids))
    return state


def assert_close(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), got, expected)
