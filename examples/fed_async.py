"""FedAsync (Xie et al., 2019): the server mixes each client's model into its own on arrival."""

import optax

import fedjax_core as fc
from fedjax_core import learning


def client_step(client):
    # The older the model that a client started from, the smaller its share of the mix.
    trained, share = client.train(optax.sgd(0.5)), 0.6 * (1 + client.age) ** -0.5
    return trained.send(optax.tree.scale(share, trained.weights.trainable), direct=share)


def towards_client(share, weights, scaled):
    """The update whose subtraction leaves `(1 - share) * weights + scaled`."""
    return optax.tree.sub(optax.tree.scale(share, weights), scaled)


def server_step(server):
    inputs = fc.federated_mean(server.direct), server.trainable, server.aggregate
    return {}, fc.federated_map(towards_client, inputs)


if __name__ == "__main__":
    train = learning.data.partition_iid(learning.data.load("digits"), 3)
    model = learning.models.linear((8, 8), 10)
    work = learning.local_training(model, None, client_step=client_step, server_step=server_step)
    fed_async = learning.compose(learning.asynchronous_broadcaster(1), work, None, None)

    system = learning.System([2, 3, 20])
    run = learning.simulate(fed_async, train, rounds=3, clients_per_round=3, system=system)
    for number, seconds in run.history["time"].items():
        print(f"Seconds until step {number}: {seconds}")
