"""A process that trains no model: it counts the clients' labels, and is stopped and resumed."""

import tempfile

import jax.numpy as jnp
import numpy as np

import fedjax_core as fc
from fedjax_core import learning


@fc.federated_computation
def initialize():
    return fc.federated_value(np.zeros(10, np.int32), fc.SERVER)


def count_labels(examples):
    return examples.reduce(jnp.zeros(10, jnp.int32), lambda counts, row: counts.at[row["y"]].add(1))


@fc.federated_computation(fc.at_server("int32[10]"), fc.at_clients(fc.SequenceType({"y": "int32"})))
def count(total, cohort):
    new = fc.federated_sum(fc.federated_map(count_labels, cohort))
    return total + new, {"labels": fc.federated_map(jnp.sum, new)}


def main(folder, rounds):
    digits = learning.data.load("digits").map(lambda columns: {"y": columns["y"]})
    return learning.simulate(
        fc.IterativeProcess(initialize, count),
        learning.data.partition_dirichlet(digits, 20, alpha=0.5),
        rounds=rounds,
        clients_per_round=4,
        eval_data=lambda total: {"share_of_zeros": total[0] / total.sum()},
        checkpoint_dir=folder,
        progress=False,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder, rounds=5)
        run = main(folder, rounds=10)  # It goes on from round 5.
    print("Labels by round:", run.history["labels"])
    print("Counts:", run.state)
    print(f"Share of zeros: {run.history['eval/share_of_zeros'][10]:.3f}")
