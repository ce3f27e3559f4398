"""Times the robust rules through the public API, in turn with ByzFL or NumPy.

    python benchmarks/robust_speed.py --byzfl-python byzflenv/bin/python

peers/README.md says how to make that environment. Without it, ByzFL's times are left out.
The rules that ByzFL lacks are compared with robust_numpy.py.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optax
import robust_numpy

import fedjax_core as fc
from fedjax_core import aggregators, learning

SHAPES = [(25, 1_000_000), (100, 200_000)]
MANY_CLIENTS = (1_000, 10_000)
# By ByzFL's names, with its settings. Its mixing is timed alone, and ours with a mean after it.
RULES = {
    "Median": "median",
    "TrMean": "trimmed_mean",
    "Krum": "krum",
    "GeometricMedian": "geometric_median(3, 0.1)",
    "NNM": "nearest_neighbor_mixing | unweighted_mean",
}
# These are timed on the first shape alone. ByzFL's SMEA is too slow for an `f` above 1.
LATER_RULES = {"MoNNA": "monna", "SMEA": "smea(1)", "CAF": "caf"}
NOT_IN_BYZFL = {"DnC": "dnc", "FLAME": "flame", "FoolsGold": "fools_gold", "FLTrust": "fl_trust"}
SPECS = RULES | LATER_RULES | NOT_IN_BYZFL


def fl_trust(size):
    """The server's training is one step on one example, so that the rule is what is timed."""
    model = learning.Model(
        lambda key: jnp.zeros(size), lambda w, batch, *_: jnp.square(w - batch["x"]).sum(1) / 2
    )
    return model, learning.fl_trust(model, {"x": np.ones((1, 1), np.float32)}, optax.sgd(0.1))


class Timer:
    """One rule on the updates that run_byzfl.py draws."""

    def __init__(self, spec, clients, size):
        self.updates = np.random.default_rng(0).standard_normal((clients, size), dtype=np.float32)
        self.model = np.random.default_rng(1).standard_normal(size, dtype=np.float32)
        self.values, self.spec = fc.ClientValues(jnp.array(self.updates)), spec
        start = time.perf_counter()
        is_spec = spec != "fl_trust"
        factory = aggregators.from_spec(spec, f=clients // 5) if is_spec else fl_trust(size)[1]
        process = factory.create(fc.TensorType(jnp.float32, [size]), population=clients)
        self.state = aggregators.ServerModel(jnp.array(self.model)).put_in(process.initialize())
        self.next, self.has_table = process.next, factory.needs_population
        if self.has_table:
            self.next = fc.federated_computation(
                lambda *inputs: tuple(process.next(*inputs))[:2],
                *process.next.type_signature.parameter,
            )
        self.call()
        self.first_call_s = time.perf_counter() - start

    def call(self):
        if not self.has_table:
            return jax.block_until_ready(self.next(self.state, self.values))
        # As in a run, and as in NumPy, the table is updated in place.
        self.state, results = self.next.scan(self.state, [self.values], donate=True)
        return jax.block_until_ready(list(results))

    def seconds(self, calls=5):
        return median_seconds(self.call, calls)

    def numpy_seconds(self):
        other = {
            "dnc": len(self.updates) // 5,
            "fools_gold": self.updates.copy(),
            "fl_trust": 0.1 * (self.model - 1),
        }.get(self.spec, self.model)
        return median_seconds(lambda: getattr(robust_numpy, self.spec)(self.updates, other), 5)


def median_seconds(function, calls):
    return statistics.median(timeit.repeat(function, number=1, repeat=calls))


def byzfl_seconds(python, rule):
    script = pathlib.Path(__file__).parent / "peers" / "run_byzfl.py"
    options = [] if rule in RULES else ["--clients", str(SHAPES[0][0])]
    options += ["--repeats", "1"] if rule == "SMEA" else []
    output = subprocess.check_output([python, script, "--rules", rule, *options], text=True)
    return {(x["n"], x["d"]): x["median_s"] for x in map(json.loads, output.splitlines())}


def compare(rule, python, passes):
    shapes = SHAPES if rule in RULES else SHAPES[:1]
    timers = {shape: Timer(SPECS[rule], *shape) for shape in shapes}
    ours, theirs = [], []
    for _ in range(passes):
        ours.append({shape: timer.seconds() for shape, timer in timers.items()})
        if rule in NOT_IN_BYZFL:
            theirs.append({shape: timer.numpy_seconds() for shape, timer in timers.items()})
        elif python:
            theirs.append(byzfl_seconds(python, rule))
    for shape, timer in timers.items():
        own = statistics.median(times[shape] for times in ours)
        cells = [
            rule,
            "{:,} x {:,}".format(*shape),
            f"{timer.first_call_s:.1f}",
            f"{own * 1e3:.1f}",
        ]
        if theirs:
            peer = statistics.median(times[shape] for times in theirs)
            name = "NumPy" if rule in NOT_IN_BYZFL else "ByzFL"
            cells += [name, f"{peer * 1e3:.1f}", f"{peer / own:.1f}"]
        print_row(cells)


def print_fl_trust_memory(size=SHAPES[0][1]):
    """What XLA sets aside for a whole round of training."""
    model, defence = fl_trust(size)
    process = learning.fed_avg(model, optax.sgd(0.1), aggregator=defence)
    state = process.initialize()
    print_header(f"FLTrust's clients, of {size:,} entries", "Temporary memory, MB")
    for clients in (25, 250, 2_500, 25_000):
        columns = {"x": np.ones((clients, 1), np.float32)}
        data = learning.data.FederatedDataset.from_arrays(columns, range(clients))
        plan = process.next.plan(state, data.cohort(data.client_ids))
        print_row([f"{clients:,}", f"{plan.temporary_bytes / 1e6:.1f}"])


def print_row(cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells):
    print()
    print_row(cells)
    print_row(["---"] * len(cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--byzfl-python", help="the interpreter of an environment with ByzFL")
    parser.add_argument("--rules", nargs="+", choices=SPECS, default=list(SPECS))
    parser.add_argument("--passes", type=int, default=3, help="turns of ours, then the baseline's")
    options = parser.parse_args()
    if options.passes < 1:
        parser.error("--passes must be at least 1")
    # A cached program would hide the time to compile it.
    jax.config.update("jax_enable_compilation_cache", False)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", file=sys.stderr)

    columns = "Rule", "Clients x entries", "First call, s", "A call, ms"
    print_header(*columns, "Baseline", "Its call, ms", "Times faster")
    for rule in options.rules:
        compare(rule, options.byzfl_python, options.passes)
    print_header(*columns)
    for rule in options.rules:
        if rule == "SMEA":  # So many clients have too many subsets.
            continue
        timer = Timer(SPECS[rule], *MANY_CLIENTS)
        times = f"{timer.first_call_s:.1f}", f"{timer.seconds(3) * 1e3:.1f}"
        print_row([rule, "{:,} x {:,}".format(*MANY_CLIENTS), *times])
    if "FLTrust" in options.rules:
        print_fl_trust_memory()


if __name__ == "__main__":
    main()
