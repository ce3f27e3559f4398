"""FedVARP (Jhunjhunwala et al., 2022): an algorithm with a server step and state by client.

Each client remembers its last update, and sends only how the new one differs from it. The server
keeps the mean of all that is remembered, so that absent clients still count in each step.
"""

import optax

import fedjax_core as fc
from fedjax_core import learning


def fed_varp(model, client_optimizer, server_optimizer=None, *, aggregator=None, **batching):
    def client_step(client):
        trained = client.train(client_optimizer)
        return trained.send(optax.tree.sub(trained.update, client.state), state=trained.update)

    def server_step(server):
        mean, population = server.state["mean"], server.state["population"]
        share = fc.federated_sum(server.client_weight) / population
        moved = mean + share * server.aggregate
        kept = fc.federated_map(optax.tree.where, (server.is_valid, moved, mean))
        return {"mean": kept, "population": population}, mean + server.aggregate

    def zeros(weights):
        return optax.tree.zeros_like(weights.trainable)

    work = learning.local_training(
        model,
        client_optimizer,
        client_weighting="uniform",
        client_step=client_step,
        server_step=server_step,
        initialize=lambda weights, population: {"mean": zeros(weights), "population": population},
        initialize_client=zeros,
        **batching,
    )
    return learning.compose(None, work, aggregator, server_optimizer)


if __name__ == "__main__":
    train = learning.data.partition_dirichlet(learning.data.load("digits"), 20, alpha=0.1)
    test = learning.data.load("digits", split="test")
    process = fed_varp(learning.models.linear((8, 8), 10), optax.sgd(0.1))
    run = learning.simulate(process, train, rounds=100, clients_per_round=3, eval_data=test)
    print(f"Test accuracy: {run.history[-1]['eval']['accuracy']:.1%}")
