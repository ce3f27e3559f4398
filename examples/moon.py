"""MOON (Li, He and Song, 2021), written outside the library on its public names.

A client keeps its last model. While it trains, a contrastive term draws its representation of each
example towards that of the server's model, and away from that of its last one.
"""

import jax
import jax.numpy as jnp
import optax

from fedjax_core import learning


def moon(model, optimizer, *, features, strength=1.0, temperature=0.5, aggregator=None, **training):
    """`features(trainable, x)` is the representation, and `training` is for `local_training`."""

    def client_step(client):
        def contrast(trainable, batch, mask):
            own = features(trainable, batch["x"])
            near, far = (
                optax.cosine_similarity(own, features(other, batch["x"]), epsilon=1e-8)
                for other in (client.weights.trainable, client.state)
            )
            return jnp.mean(jax.nn.softplus((far - near) / temperature), where=mask)

        def gradient(plain, trainable, batch, mask, key):
            return optax.tree.add_scale(plain, strength, jax.grad(contrast)(trainable, batch, mask))

        trained = client.train(optimizer, gradient=gradient)
        return trained.send(state=trained.weights.trainable)

    work = learning.local_training(
        model,
        optimizer,
        client_step=client_step,
        initialize_client=lambda weights: weights.trainable,
        client_weighting=None,
        aggregator=aggregator,
        **training,
    )
    return learning.compose(None, work, aggregator, None)


def hidden_layer(layers, x):
    return jax.nn.relu(x.reshape(len(x), -1) @ layers[0]["w"] + layers[0]["b"])


if __name__ == "__main__":
    train, test = (learning.data.load("digits", split=split) for split in ("train", "test"))
    train = learning.data.partition_dirichlet(train, 20, alpha=0.5)
    model = learning.models.mlp((8, 8), 10, hidden=[64])
    process = moon(model, optax.sgd(0.2), features=hidden_layer)
    run = learning.simulate(process, train, rounds=60, clients_per_round=10, eval_data=test)
    print(f"Test accuracy: {run.history[-1]['eval']['accuracy']:.1%}")
