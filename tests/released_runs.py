"""Calls that every release must accept, and whose stored halves every later release must finish.

`python tests/released_runs.py FOLDER` stores, with the installed release, the first half of each
run and the result that the release reaches from there.
"""

import contextlib
import functools
import io
import json
import pathlib
import shutil
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning.__main__ import main

HALF, WHOLE = 2, 5

# Whole numbers over 8, so that the data has the same bits on every machine.
_ROWS = np.arange(33)
_X = ((_ROWS[:, None] * [3, 5, 7] + [1, 4, 2]) % [17, 13, 11] - 6).astype(np.float32) / 8
_Y = (_X[:, 0] + _X[:, 1] > _X[:, 2]).astype(np.int32)
TRAIN = learning.data.FederatedDataset.from_arrays(
    {"x": _X[:27], "y": _Y[:27]}, np.repeat(np.arange(6), [2, 3, 4, 5, 6, 7])
)
TEST = learning.data.FederatedDataset.from_arrays({"x": _X[27:], "y": _Y[27:]}, [0] * 6)


def _model():
    return learning.models.mlp(3, 2, hidden=(4,))


def _fed_avg(spec=None, model=None, server=None, **more):
    aggregator = aggregators.from_spec(spec) if spec else None
    client = optax.sgd(0.2, momentum=0.5)
    return learning.fed_avg(
        model or _model(), client, server, batch_size=4, aggregator=aggregator, **more
    )


def _private():
    return aggregators.from_spec("gaussian_fixed(0.8, 4, clip=0.5)")


def _nnx():
    from flax import nnx

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.base = nnx.Linear(3, 4, rngs=rngs)
            self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
            self.dropout = nnx.Dropout(0.25, rngs=rngs)
            self.head = nnx.Linear(4, 2, rngs=rngs)

        def __call__(self, x):
            return self.head(self.dropout(self.norm(self.base(x))))

    return learning.models.from_nnx(Network, frozen="base")


def _linen():
    from flax import linen as nn

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            x = nn.BatchNorm(not train, momentum=0.5)(nn.Dense(4, name="base")(x))
            return nn.Dense(2)(nn.Dropout(0.25, deterministic=not train)(x))

    return learning.models.from_linen(Network(), _X[:2], frozen="base")


def _own_algorithm():
    """Clients that remember their last mean, on the released parts alone."""

    def work(remembered, weights, data):
        total = data.reduce(jnp.zeros(3), lambda total, example: total + example["x"])
        mean = (remembered + total / data.length) / 2
        return learning.ClientResult(weights.trainable - mean, jnp.float32(1)), mean

    def next_fn(state, remembered, weights, data):
        result = fc.federated_map(work, (remembered, weights, data))
        return fc.MeasuredProcessOutput(state, result, ())

    model = learning.Model(lambda key: jnp.ones(3), lambda w, b, *_: ((b["x"] - w) ** 2).sum(1))
    return learning.compose(
        learning.Broadcaster(),
        learning.stateful_client_work(model, next_fn, lambda weights: jnp.zeros(3)),
        aggregators.MeanFactory(),
        learning.optimizer_finalizer(optax.sgd(0.5)),
    )


PROCESSES = {
    "fed_avg": lambda: _fed_avg(server=learning.server_adam(0.05)),
    "fed_prox": lambda: learning.fed_prox(
        _model(), learning.by_round(optax.sgd, lambda n: 0.3 / (1 + n)), proximal_strength=0.3
    ),
    "fed_sgd": lambda: learning.fed_sgd(_model(), learning.server_yogi(0.05), batch_size=4),
    "fed_nova": lambda: learning.fed_nova(_model(), optax.sgd(0.1, momentum=0.9), batch_size=4),
    "mime_lite": lambda: learning.mime_lite(_model(), optax.adam(0.05), batch_size=4),
    "scaffold": lambda: learning.scaffold(_model(), optax.sgd(0.2), batch_size=4),
    "fed_kmeans": lambda: learning.fed_kmeans(_X[:2]),
    "own_algorithm": _own_algorithm,
    "private": lambda: _fed_avg("gaussian_fixed(0.8, 4, clip=0.5)"),
    "private_adaptive": lambda: _fed_avg("zeroing(10) | dp(0.2, 4, zeroing=false)"),
    "private_mime": lambda: learning.mime_lite(
        _model(), optax.sgd(0.1, momentum=0.5), aggregator=_private()
    ),
    "adaptive": lambda: _fed_avg("robust", server=learning.server_momentum(1.0)),
    "secure": lambda: _fed_avg("secure"),
    "error_feedback": lambda: _fed_avg("error_feedback | top_k(0.3) | unweighted_mean"),
    "quantized": lambda: _fed_avg(
        "error_feedback | hadamard | quantization(4) | unweighted_mean",
        broadcaster=learning.quantizing_broadcaster(6),
    ),
    "client_momentum": lambda: _fed_avg("client_momentum(0.5) | bucketing(2) | median"),
    "nnx": lambda: _fed_avg(model=_nnx()),
    "linen": lambda: _fed_avg(model=_linen()),
}


def _numbers(leaf):
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tolist()


def simulate(name, folder, is_whole):
    private = {"delta": 1e-5, "sampling": "uniform" if name == "private_mime" else "poisson"}
    run = learning.simulate(
        PROCESSES[name](),
        TRAIN,
        rounds=WHOLE if is_whole else HALF,
        clients_per_round=4,
        seed=3,
        eval_data=TEST,
        eval_every=2,
        checkpoint_dir=folder,
        progress=False,
        **(private if name.startswith("private") else {}),
    )
    columns = ["eval/loss", "train/loss", "epsilon"]
    return {
        "state": [_numbers(leaf) for leaf in jax.tree.leaves(run.state)],
        **{x: list(run.history[x].values()) for x in columns if x in run.history.columns},
    }


def compare(folder, is_whole):
    """The first half is the runs of the first seed."""
    comparison = learning.compare(
        ["mean", "median"],
        ["none", "sign_flip"],
        model=_model(),
        algorithm=functools.partial(learning.fed_avg, client_optimizer=optax.sgd(0.2)),
        train=TRAIN,
        eval_data=TEST,
        seeds=2 if is_whole else 1,
        rounds=3,
        out=folder,
        progress=False,
    )
    fields = "aggregator", "attack", "seed", "status", "accuracy", "loss", "error"
    return [{name: run[name] for name in fields} for run in comparison.runs]


def train(model, folder, is_whole):
    """The command, with its default rates, on a table."""
    table = pathlib.Path(folder).parent / "table.csv"
    labels = _Y if model == "linear" else 3 * _X[:, 0] + 1
    rows = np.column_stack([_ROWS % 3, _X, labels])
    np.savetxt(table, rows, "%g", ",", header="site,a,b,c,outcome", comments="")
    flags = f"--client-column site --label-column outcome --model {model} --json --rounds".split()
    rounds = str(WHOLE if is_whole else HALF)
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.chdir(table.parent):
        main(["train", "--data", table.name, "--out", pathlib.Path(folder).name, *flags, rounds])
    result = json.loads(output.getvalue())
    return {"rounds": result["rounds"], "loss": result["eval"]["loss"]}


RUNS = {
    **{name: functools.partial(simulate, name) for name in PROCESSES},
    "comparison": compare,
    "train_classifier": functools.partial(train, "linear"),
    "train_regression": functools.partial(train, "linear_regression"),
}


def store(destination):
    results = {}
    for name, run in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch, fc.Executor(devices=1):
            folder = pathlib.Path(scratch, name)
            run(folder, is_whole=False)
            unread = shutil.ignore_patterns("checkpoint-00000001.fc", "*.html", "*.svg")
            shutil.copytree(folder, destination / name, ignore=unread)
            results[name] = run(folder, is_whole=True)
    lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items())
    (destination / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 1)
    store(pathlib.Path(sys.argv[1]))
