"""FedProx's synthetic data."""

import numpy as np

from fedjax_core._util._checks import check_integer

from .._dataset import FederatedDataset, from_contents
from .._dividing._dealing import check_number, random_state
from .._options import Options
from .._readers._gathering import Gatherer


def synthetic(
    alpha: float,
    beta: float,
    *,
    num_clients: int = 30,
    num_features: int = 60,
    num_classes: int = 10,
    iid: bool = False,
    seed: int = 0,
) -> FederatedDataset:
    """Synthetic(alpha, beta) of Li et al., "Federated Optimization in Heterogeneous Networks".

    Client `k` draws `x` from a normal distribution about `v_k`, with variance `j ** -1.2` for
    feature `j`, and labels it `y = argmax(x @ W_k + b_k)`. It has 50 examples plus a
    log-normal(4, 2) number.

    Args:
      alpha: The entries of `W_k` and `b_k` are N(`u_k`, 1), and `u_k` has this deviation. As in
        the authors' code, `u_k` moves all the logits alike, so it changes no label.
      beta: The entries of `v_k` are N(`B_k`, 1), and `B_k` has this deviation.
      num_clients: Clients are numbered from 0.
      num_features: The length of `x`.
      num_classes: The number of logits.
      iid: All clients share one model, and `v_k` is 0. `alpha` and `beta` must be 0.
      seed: The same seed gives the same data.
    """
    alpha = check_number("alpha", alpha, may_be_zero=True)
    beta = check_number("beta", beta, may_be_zero=True)
    if iid and (alpha or beta):
        raise ValueError("IID clients do not differ, so `alpha` and `beta` must be 0.")
    features = check_integer("num_features", num_features, 1)
    shape = features + 1, check_integer("num_classes", num_classes, 2)
    rng, gatherer = random_state(seed), Gatherer("the synthetic data", Options())
    sizes = rng.lognormal(4, 2, check_integer("num_clients", num_clients, 1)).astype(int) + 50
    deviations, shared = np.arange(1, features + 1) ** -0.6, rng.standard_normal(shape)
    for client, size in enumerate(sizes):
        model = shared if iid else rng.normal(alpha * rng.standard_normal(), 1, shape)
        centre = 0 if iid else rng.normal(beta * rng.standard_normal(), 1, features)
        x = centre + deviations * rng.standard_normal((size, features))
        y = np.argmax(x @ model[:-1] + model[-1], axis=1)
        gatherer.add_client(client, {"x": x.astype(np.float32), "y": y.astype(np.int32)})
    return from_contents(gatherer.finish())
