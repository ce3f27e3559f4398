"""Compression on the way down and on the way up, in FedAvg and in evaluation."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning

START = np.array([0.0, 0.9, 2.2, 3.0], np.float32)
ROUNDED = np.array([0.0, 1.0, 2.0, 3.0], np.float32)
ZEROS = learning.data.FederatedDataset.from_arrays({"x": np.zeros((2, 4), np.float32)}, [0, 1])


def half_squared_distance(params, batch, mask, key):
    return learning.ModelOutput(jnp.sum((params - batch["x"]) ** 2, axis=1) / 2, {})


MODEL = learning.Model(lambda key: jnp.asarray(START), half_squared_distance)


@pytest.mark.slow
def test_clients_train_from_the_rounded_model_and_the_server_keeps_the_exact_one():
    broadcaster = learning.quantizing_broadcaster(2, stochastic=False)
    process = learning.fed_avg(MODEL, optax.sgd(0.5), broadcaster=broadcaster)

    state, metrics = process.next(process.initialize(), ZEROS.cohort([0, 1]))

    np.testing.assert_allclose(process.get_model_weights(state).trainable, START - ROUNDED / 2)
    assert metrics["broadcaster"]["bits"] == 4 * 2 + 2 * 32


def test_evaluation_measures_the_model_that_clients_receive():
    broadcaster = learning.quantizing_broadcaster(2, stochastic=False)

    metrics = learning.evaluate(MODEL, START, ZEROS, broadcaster=broadcaster)

    assert metrics["loss"] == pytest.approx((1 + 4 + 9) / 2)
    assert metrics["broadcaster"]["bits"] == 4 * 2 + 2 * 32


@pytest.mark.slow
def test_a_stochastic_broadcast_follows_the_seed_and_counts_unrounded_state():
    weights = learning.ModelWeights(START, {"steps": np.int32(3)})
    model = learning.Model(
        lambda key: weights,
        lambda weights, *rest: half_squared_distance(weights.trainable, *rest),
    )
    broadcaster = learning.quantizing_broadcaster(1)

    runs = [
        learning.evaluate(model, weights, ZEROS, broadcaster=broadcaster, seed=seed)
        for seed in [0, *range(30)]
    ]

    assert runs[0]["loss"] == runs[1]["loss"]
    assert {float(run["loss"]) for run in runs} == {9 / 2, 18 / 2, 27 / 2}
    assert runs[0]["broadcaster"]["bits"] == 4 * 1 + 2 * 32 + 32


@pytest.mark.slow
def test_fed_avg_learns_with_compression_both_ways():
    centres = np.random.default_rng(0).normal(ROUNDED[::-1], 0.1, (6, 4)).astype(np.float32)
    train = learning.data.FederatedDataset.from_arrays({"x": centres}, np.arange(6))
    quantized = aggregators.UniformQuantizationFactory(4, aggregators.MeanFactory())
    process = learning.fed_avg(
        MODEL,
        optax.sgd(0.05),
        aggregator=aggregators.ErrorFeedbackFactory(aggregators.TopKFactory(0.5, quantized)),
        broadcaster=learning.quantizing_broadcaster(8),
    )

    with fc.Executor(devices=1):
        run = learning.simulate(process, train, rounds=150, clients_per_round=3, progress=False)

    trained = process.get_model_weights(run.state).trainable
    np.testing.assert_allclose(trained, centres.mean(0), atol=0.05)


def test_a_broadcaster_must_be_one():
    with pytest.raises(TypeError, match="`broadcaster` must be a Broadcaster"):
        learning.evaluate(MODEL, START, ZEROS, broadcaster=8)
    with pytest.raises(ValueError, match="`bits`"):
        learning.quantizing_broadcaster(0)
