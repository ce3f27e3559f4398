"""Reproduces Karimireddy, He and Jaggi (2022): bucketing, on MNIST sorted by label.

    python benchmarks/bucketing.py path/to/mnist
    python benchmarks/bucketing.py path/to/mnist --rules median krum --attacks ipm alie

The settings and the published accuracies are from the authors' code and results, at
github.com/epfml/byzantine-robust-noniid-optimizer. docs/results.md lists where we differ.
"""

import argparse
import itertools
import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.aggregators import attacks

HONEST, WORKERS = 20, 25
ATTACKERS = range(HONEST, WORKERS)
EVAL_EVERY, EVALUATIONS = 30, 5

RULES = {
    "geometric_median": "geometric_median(8, 0.1, start_at_zero=true)",
    "centered_clipping": "centered_clipping({radius}, 3)",
    "median": "median",
    "krum": "krum(5)",
}
ATTACKS = {
    "sign_flip": attacks.SignFlip(),
    "label_flip": attacks.Unchanged(),
    "mimic": attacks.Mimic(),
    "ipm": attacks.InnerProductManipulation(0.1),
    # Theirs uses the sample standard deviation.
    "alie": attacks.ALittleIsEnough(
        -statistics.NormalDist().inv_cdf(0.6) * math.sqrt(HONEST / (HONEST - 1))
    ),
}
# By rule and momentum, for each attack above: the accuracy without bucketing, and with it.
PUBLISHED = {
    ("centered_clipping", 0.0): "75.2/91.7 90.9/91.8 91.5/92.6 91.8/92.6 91.1/91.3",
    ("centered_clipping", 0.9): "97.6/97.7 97.6/97.7 97.8/97.8 97.6/97.7 98.0/98.0",
    ("geometric_median", 0.0): "68.7/87.6 90.3/91.6 78.9/91.2 14.6/90.6 79.7/91.2",
    ("geometric_median", 0.9): "82.8/96.8 95.8/97.4 85.9/97.1 13.5/95.9 11.4/91.7",
    ("median", 0.0): "37.1/46.9 35.6/52.7 64.3/78.6 50.3/67.5 78.9/86.9",
    ("krum", 0.0): "27.8/45.1 1.0/20.2 37.3/53.1 36.9/54.1 78.9/72.5",
}


def published(rule, momentum, attack, bucket_size):
    if (rule, momentum) not in PUBLISHED:
        return "-"
    pair = PUBLISHED[rule, momentum].split()[list(ATTACKS).index(attack)]
    return pair.split("/")[bucket_size - 1]


def read(folder, split):
    columns = learning.data.load(folder, split=split).columns
    return (columns["x"][..., None] - np.float32(0.1307)) / np.float32(0.3081), columns["y"]


def workers(x, y):
    """Honest workers get consecutive blocks of the sorted labels, and attackers an IID shard."""
    blocks = np.array_split(np.argsort(y, kind="stable"), HONEST)
    shards = np.array_split(np.random.default_rng(0).permutation(len(y)), HONEST)
    owned = [*blocks, *shards[: len(ATTACKERS)]]
    rows, ids = np.concatenate(owned), np.repeat(range(WORKERS), list(map(len, owned)))
    return learning.data.FederatedDataset.from_arrays({"x": x[rows], "y": y[rows]}, ids)


def init(key):
    """As PyTorch does by default: weights and biases are uniform within 1 / sqrt(inputs)."""
    shapes = [(3, 3, 1, 32), (3, 3, 32, 64), (12 * 12 * 64, 128), (128, 10)]
    keys = iter(jax.random.split(key, 2 * len(shapes)))

    def layer(shape):
        bound = math.prod(shape[:-1]) ** -0.5
        return [
            jax.random.uniform(next(keys), part, minval=-bound, maxval=bound)
            for part in (shape, shape[-1:])
        ]

    return [layer(shape) for shape in shapes]


def logits(params, x, key):
    keys = (None, None) if key is None else jax.random.split(key)

    def convolve(x, kernel, bias):
        layout = "NHWC", "HWIO", "NHWC"
        return bias + jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layout)

    def drop(x, rate, key, shape):
        return x if key is None else x * jax.random.bernoulli(key, 1 - rate, shape) / (1 - rate)

    x = convolve(jax.nn.relu(convolve(x, *params[0])), *params[1])  # They have no second ReLU.
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = drop(x, 0.25, keys[0], (len(x), 1, 1, 64))
    x = jax.nn.relu(x.reshape(len(x), -1) @ params[2][0] + params[2][1])
    return drop(x, 0.5, keys[1], x.shape) @ params[3][0] + params[3][1]


def loss(params, batch, mask, key):
    scores = logits(params, batch["x"], key)
    losses = optax.softmax_cross_entropy_with_integer_labels(scores, batch["y"])
    return learning.ModelOutput(losses, {"accuracy": scores.argmax(1) == batch["y"]})


MODEL = learning.Model(init, loss, lambda params, batch, mask, key: loss(params, batch, mask, None))


def aggregator(rule, momentum, attack, bucket_size):
    spec = RULES[rule].format(radius=10 / (1 - momentum))
    factory = aggregators.from_spec(f"bucketing(2) | {spec}" if bucket_size == 2 else spec)
    factory = ATTACKS[attack].wrap(factory, ATTACKERS)
    if not momentum:
        return factory

    def undamped(process, state, gradient):
        """Their momentum adds the whole gradient, and ours `1 - momentum` of it."""
        return process.next(state, fc.federated_map(scaled, gradient))

    def scaled(gradient):
        return jax.tree.map(lambda x: x / (1 - momentum), gradient)

    return aggregators.wrap(aggregators.client_momentum_factory(momentum, factory), undamped)


def accuracies(factory, train, test, rounds, seeds):
    """Each seed's mean over its last evaluations, in percent. All seeds share one program."""
    process = learning.fed_sgd(
        MODEL, optax.sgd(0.01), batch_size=32, local_steps=1, aggregator=factory
    ).for_population(WORKERS)
    cohort = train.cohort(train.client_ids)
    scored = range(rounds, 0, -EVAL_EVERY)[:EVALUATIONS]
    for seed in range(seeds):
        state, scores = process.initialize(seed), []
        for round_ in range(1, rounds + 1):
            state, _ = process.next(state, cohort)
            if round_ in scored:
                metrics = learning.evaluate(MODEL, process.get_model_weights(state), test)
                scores.append(100 * float(metrics["accuracy"]))
        yield statistics.mean(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="the four IDX files of MNIST")
    parser.add_argument("--rounds", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=["geometric_median"])
    parser.add_argument("--momenta", nargs="+", type=float, choices=[0.0, 0.9], default=[0.0])
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=["ipm"])
    parser.add_argument("--bucket-sizes", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    options = parser.parse_args()
    if min(options.rounds, options.seeds) < 1:
        parser.error("--rounds and --seeds must be at least 1")

    train = workers(*read(options.folder, "train"))
    flipped = learning.flip_labels(train, ATTACKERS) if "label_flip" in options.attacks else None
    test = dict(zip("xy", read(options.folder, "test"), strict=True))

    print(f"{options.rounds} rounds, JAX {jax.__version__}, {jax.devices()[0].device_kind}\n")
    print("| Rule | Momentum | Attack | Bucket | Ours | Theirs | Our seeds | Seconds |")
    print("|---" * 8 + "|")
    cells = options.rules, options.momenta, options.attacks, options.bucket_sizes
    for cell in itertools.product(*cells):
        start, data = time.perf_counter(), flipped if "label_flip" in cell else train
        scores = list(accuracies(aggregator(*cell), data, test, options.rounds, options.seeds))
        ours = f"{np.mean(scores):.1f} ± {np.std(scores):.1f}"
        each = ", ".join(f"{score:.1f}" for score in scores)
        row = *cell, ours, published(*cell), each, round(time.perf_counter() - start)
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
