"""FedBuff's throughput beside FedAvg's, both through `simulate`.

FedAvg has the workload's cohorts. FedBuff has a buffer of 10, and 100 clients at work whose
durations are log-normal. Each is timed as a whole call of about the same number of updates, with
its planning. They take turns, and the ratio is the median over the turns.

    python benchmarks/asynchrony.py [mlp] [--rounds 60] [--turns 7]
"""

import argparse
import pathlib
import statistics
import sys
import time

import jax
import numpy as np
import optax

import fedjax_core as fc
from fedjax_core import learning

sys.path.insert(0, str(pathlib.Path(__file__).parent / "peers"))
import jax_model
import workloads


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", nargs="?", default="mlp", choices=workloads.SPECS)
    parser.add_argument("--rounds", type=int, default=60, help="FedAvg's")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--buffer-size", type=int, default=10)
    parser.add_argument("--at-work", type=int, default=100)
    parser.add_argument("--cpu-devices", type=int, help="by default, one a core")
    args = parser.parse_args()
    fc.use_cpu_cores(args.cpu_devices)

    work = workloads.Workload(args.workload)
    spec, first = work.spec, work.initial_weights()
    owners = np.arange(spec.num_clients).repeat(work.sizes)
    train = learning.data.FederatedDataset.from_arrays({"x": work.x, "y": work.y}, owners)
    parts = learning.classifier(lambda key: first, jax_model.logits), optax.sgd(workloads.CLIENT_LR)
    batches = {"batch_size": spec.batch_size, "shuffle": False}
    fed_avg = learning.fed_avg(*parts, **batches)
    fed_buff = learning.fed_buff(*parts, buffer_size=args.buffer_size, **batches)
    system = learning.System.log_normal(train, online=1)
    steps = args.rounds * spec.cohort_size // args.buffer_size

    def timed(process, **settings):
        """The examples a second, and the history."""
        started = time.perf_counter()
        run = learning.simulate(process, train, progress=False, **settings)
        jax.block_until_ready(run.state)
        seconds = time.perf_counter() - started
        return sum(run.history["train/num_examples"].values()) / seconds, run.history

    def turn():
        usual, _ = timed(fed_avg, rounds=args.rounds, clients_per_round=spec.cohort_size)
        return usual, *timed(fed_buff, rounds=steps, clients_per_round=args.at_work, system=system)

    *_, history = turn()  # It compiles.
    turns = [turn()[:2] for _ in range(args.turns)]

    print(f"{args.workload}: {args.rounds} rounds and {steps} steps, on {jax.devices()}")
    for name, rates in zip(["FedAvg", "FedBuff"], zip(*turns, strict=True), strict=True):
        print(f"{name:<8} {statistics.median(rates):>10,.0f} examples/s")
    ratios = sorted(buffered / usual for usual, buffered in turns)
    print(f"ratio    {statistics.median(ratios):.2f} (from {ratios[0]:.2f} to {ratios[-1]:.2f})")
    versions, age = (max(history[f"clock/{name}"].values()) for name in ("versions", "max_age"))
    print(f"At most {versions} versions of the model were in use, and the largest age was {age}.")


if __name__ == "__main__":
    main()
