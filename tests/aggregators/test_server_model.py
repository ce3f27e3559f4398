"""A factory that sees the server's model, as FLTrust (Cao et al., 2021) must."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.aggregators import ServerModel

RATE, ROOT = 0.5, np.float32([4, 0])
TARGETS = np.float32([[3, 4], [2, -1], [-9, 1]])


def loss(weights, target):
    return 0.5 * jnp.sum((weights - target) ** 2, axis=-1)


def fl_trust():
    """Weighs each update by its cosine with the server's own, and gives it that one's norm."""

    def own_update(model):
        return RATE * jax.grad(loss)(model.trainable, ROOT)

    def score(update, own):
        norm, own_norm = jnp.linalg.norm(update), jnp.linalg.norm(own)
        trust = jax.nn.relu(update @ own / (norm * own_norm))
        return trust * update * own_norm / norm, trust

    def step(process, state, value):
        own = fc.federated_broadcast(fc.federated_map(own_update, (state.model,)))
        total, trust = fc.federated_sum(fc.federated_map(score, (value, own)))
        return fc.MeasuredProcessOutput(state, total / trust, ())

    def initialize(process):
        return {"model": ServerModel(jnp.zeros(2))}

    return aggregators.wrap(aggregators.SumFactory(), step, initialize=initialize)


def by_hand(weights):
    updates, own = RATE * (weights - TARGETS), RATE * (weights - ROOT)
    directions = updates / np.linalg.norm(updates, axis=1, keepdims=True)
    trust = np.maximum(directions @ own / np.linalg.norm(own), 0)
    return np.linalg.norm(own) * trust @ directions / trust.sum()


def fed_avg(aggregator):
    model = learning.Model(lambda key: jnp.ones(2), lambda w, batch, *_: loss(w, batch["x"]))
    momentum = optax.sgd(1.0, momentum=0.5)
    return learning.fed_avg(model, optax.sgd(RATE), momentum, aggregator=aggregator)


DATA = learning.data.FederatedDataset.from_arrays({"x": TARGETS}, np.arange(3))


@pytest.mark.parametrize(
    "around",
    [
        lambda inner: inner,
        lambda inner: aggregators.clipping_factory(99, aggregators.TopKFactory(1.0, inner)),
    ],
    ids=["alone", "nested"],
)
@pytest.mark.slow
def test_fl_trust_sees_each_rounds_model(around):
    process = fed_avg(around(fl_trust()))
    state, weights, velocity = process.initialize(), np.ones(2), 0

    for _ in range(3):
        with fc.Executor(devices=1):
            state, _ = process.next(state, DATA.cohort([0, 1, 2]))
        velocity = 0.5 * velocity + by_hand(weights)
        weights = weights - velocity

    np.testing.assert_allclose(process.get_model_weights(state).trainable, weights, rtol=1e-5)


def test_the_model_can_be_put_in_by_hand():
    process, weights = fl_trust().create("float32[2]"), np.float32([0, 2])

    state = ServerModel(weights, {"unasked": jnp.ones(5)}).put_in(process.initialize())
    result = process.next(state, list(RATE * (weights - TARGETS))).result

    np.testing.assert_allclose(result, by_hand(weights), rtol=1e-5)


def test_asking_for_weights_of_another_type_is_explained():
    with pytest.raises(TypeError, match=r"`trainable` weights as float32\[2\].*are float32\[3\]"):
        ServerModel(jnp.ones(3)).put_in(fl_trust().create("float32[2]").initialize())
