"""One of several processes: `worker.py train FLAGS...`, or `worker.py PORT COUNT INDEX OUT`."""

import functools
import json
import pathlib
import sys

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils
from jaxlib import _jax

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning.__main__ import main

# Gloo would listen on the address of the machine's name.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)


def population():
    random = np.random.default_rng(0)
    owners = np.repeat(range(12), random.integers(1, 15, 12))
    x = random.normal(size=(len(owners), 4)).astype(np.float32)
    return learning.data.FederatedDataset.from_arrays({"x": x, "y": x[:, :3].argmax(1)}, owners)


def trained(sharding=None):
    """By algorithm: the weights after four rounds, and the last loss."""
    model, sgd, data = learning.models.linear((4,), 3), optax.sgd(0.1), population()
    private = aggregators.from_spec("gaussian_fixed(0.5, clip=1)", clients_per_round=5)
    processes = {
        "fed_avg": learning.fed_avg(model, sgd, batch_size=4),
        "private": learning.fed_avg(model, sgd, batch_size=4, aggregator=private),
        "median": learning.fed_avg(
            model, sgd, batch_size=4, aggregator=aggregators.MedianFactory()
        ),
        "scaffold": learning.scaffold(model, sgd, batch_size=4),
        "fed_buff": learning.fed_buff(model, sgd, batch_size=4, buffer_size=3, local="0/b"),
    }
    results = {}
    processes["sharded"] = processes["fed_avg"]
    for name, process in processes.items():
        sampling = "poisson" if name == "private" else "uniform"
        run = learning.simulate(
            process,
            data,
            rounds=4,
            clients_per_round=5,
            sampling=sampling,
            eval_data=data if name in ("fed_avg", "fed_buff", "sharded") else None,
            executor=sharding if name == "sharded" else None,
            progress=False,
        )
        weights = jax.tree.leaves(process.get_model_weights(run.state))
        last = run.history[-1]
        results[name] = [
            *np.concatenate(weights, None).tolist(),
            last.get("eval", last["train"])["loss"],
        ]
    return results


def divided(index):
    """Sums of four clients' rows, when a process has only those of the clients that it runs."""
    starts, sizes = np.array([0, 100, 130, 170]), np.array([100, 30, 40, 20])
    rows = np.arange(190, dtype=np.float32)
    sums = fc.federated_computation(
        lambda x: fc.federated_map(lambda rows: rows.reduce(0.0, lambda a, b: a + b), x)
    )
    in_order = fc.federated_computation(
        lambda x: fc.federated_reduce(sums(x), 0.0, lambda total, x: 2 * total + x)
    )
    whole = float(in_order(fc.ClientValues.from_ragged(rows, starts, sizes)))
    returned = fc.federated_computation(lambda x: x)(
        fc.ClientValues.from_ragged(rows, starts, sizes)
    )
    assert [float(sequence[0]) for sequence in returned] == [0, 100, 130, 170]
    # The largest client has process 0 to itself.
    rows = np.where((rows < 100) == (index == 0), rows, np.nan)
    return [*map(float, sums(fc.ClientValues.from_ragged(rows, starts, sizes))), whole]


def frozen(folder):
    """The one trained weight after a resume, under the loss `(w - base[1]) ** 2`."""

    def loss(weights, batch, mask, key):
        return (weights.trainable - weights.non_trainable[1]) ** 2 * mask

    first = learning.ModelWeights(np.float32(0), np.arange(4096, dtype=np.float32))
    process = learning.fed_avg(learning.Model(lambda key: first, loss), optax.sgd(0.25))
    settings = {"clients_per_round": 4, "checkpoint_dir": folder, "progress": False}
    for rounds in (2, 3):
        run = learning.simulate(process, population(), rounds=rounds, **settings)
        multihost_utils.sync_global_devices("saved")
    return float(process.get_model_weights(run.state).trainable)


def disagreement(index):
    try:
        fc.federated_computation(lambda x: fc.federated_sum(x))(fc.ClientValues([1, index]))
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    if sys.argv[1] == "train":
        sys.exit(main())
    port, count, index = map(int, sys.argv[1:4])
    address = f"127.0.0.1:{port}"
    fc.use_cpu_cores(2)
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    weights = trained(fc.Executor(devices_per_client=2))
    found = {"trained": weights, "divided": divided(index), "error": disagreement(index)}
    found["frozen"] = frozen(pathlib.Path(sys.argv[4]).with_name("run"))
    with open(sys.argv[4], "w") as file:
        json.dump(found, file)
