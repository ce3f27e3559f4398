"""The cost of weights that stay on clients, and of a larger table under sparse updates.

Each loop is a whole call of `simulate`, after one that compiles. They take turns, and each ratio is
the median over the turns.

    python benchmarks/personal.py [--turns 5]
"""

import argparse
import pathlib
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_core as fc
from fedjax_core import learning

sys.path.insert(0, str(pathlib.Path(__file__).parent / "peers"))
import jax_model
import workloads

USERS, RATINGS, WIDTH, COHORT = 2000, 32, 16, 200


def seconds_a_round(runs, turns):
    """For each `(process, train, cohort size, rounds)`, by name, the seconds in each turn."""

    def timed(process, train, size, rounds):
        started = time.perf_counter()
        run = learning.simulate(
            process, train, rounds=rounds, clients_per_round=size, progress=False
        )
        jax.block_until_ready(run.state)
        return (time.perf_counter() - started) / rounds

    for *run, _ in runs.values():
        timed(*run, 3)
    found = [[timed(*run) for run in runs.values()] for _ in range(turns)]
    return dict(zip(runs, np.transpose(found), strict=True))


def shown(ratios):
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def fed_per(turns):
    work = workloads.Workload("mlp")
    owners = np.repeat(np.arange(work.spec.num_clients), work.sizes)
    train = learning.data.FederatedDataset.from_arrays({"x": work.x, "y": work.y}, owners)
    weights, optimizer = work.initial_weights(), optax.sgd(workloads.CLIENT_LR)
    model = learning.classifier(lambda key: weights, jax_model.logits)
    runs = {
        name: (
            learning.fed_avg(model, optimizer, batch_size=work.spec.batch_size, local=local),
            *(train, work.spec.cohort_size, 40),
        )
        for name, local in {"FedAvg": None, "FedPer": "?2"}.items()
    }
    times = seconds_a_round(runs, turns)
    ratios = times["FedAvg"] / times["FedPer"]
    print(f"FedPer's examples a second on mlp, over FedAvg's: {shown(ratios)}\n")


def recommender(items, is_sparse, rounds):
    """Matrix factorisation, in which each user keeps a vector and rates some of the items."""
    rng, count = np.random.default_rng(0), USERS * RATINGS
    columns = {"item": rng.integers(items, size=count), "y": rng.normal(size=count)}
    train = learning.data.FederatedDataset.from_arrays(columns, np.arange(count) // RATINGS)

    def init(key):
        return {"items": 0.1 * jax.random.normal(key, (items, WIDTH)), "user": jnp.full(WIDTH, 0.1)}

    def loss(w, batch, mask, key):
        return (w["items"][batch["item"]] @ w["user"] - batch["y"]) ** 2

    sparse = {"items": RATINGS} if is_sparse else None
    process = learning.fed_avg(
        learning.Model(init, loss), optax.sgd(0.1), batch_size=8, local="user", sparse=sparse
    )
    return process, train, COHORT, rounds


def tables(turns):
    sizes = 2_500, 25_000, 250_000
    runs = {(items, "sparse"): recommender(items, True, 200) for items in sizes}
    runs |= {(items, "dense"): recommender(items, False, 50_000 // items) for items in sizes[:2]}
    times = seconds_a_round(runs, turns)
    print("| Rows | Updates | Upload, kbit | ms a round | Over a tenth of the rows |")
    print("|---|---|---|---|---|")
    for (items, kind), own in times.items():
        smaller, bits = times.get((items // 10, kind)), runs[items, kind][0].upload_bits
        ratio = "" if smaller is None else shown(own / smaller)
        print(f"| {items:,} | {kind} | {bits / 1e3:,.1f} | {1e3 * np.median(own):.2f} | {ratio} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--only", choices=["fed_per", "tables"])
    args = parser.parse_args()
    fc.use_cpu_cores()
    for part in (fed_per, tables):
        if args.only in (None, part.__name__):
            part(args.turns)
