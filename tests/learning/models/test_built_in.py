import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import learning
from fedjax_core.learning import models

pytestmark = pytest.mark.usefixtures("one_device")

KEY = jax.random.key(0)


def one_client(**columns):
    return learning.data.FederatedDataset.from_clients({0: columns})


def trained(model, data, rate, epochs):
    process = learning.fed_avg(model, optax.adam(rate), epochs=epochs, shuffle=False)
    state, _ = process.next(process.initialize(), data.cohort([0], capacity=1))
    return process.get_model_weights(state)


def unit(size, inputs, outputs):
    return size * size * inputs * outputs + 2 * outputs


def stage(c):
    return unit(3, c // 2, c) + unit(1, c // 2, c) + 3 * unit(3, c, c)


@pytest.mark.parametrize(
    ("model", "x", "count", "outputs"),
    [
        (models.mlp((28, 28), 10), np.zeros((2, 28, 28), "f"), 199_210, (2, 10)),
        (models.cnn((28, 28), 62), np.zeros((2, 28, 28), "f"), 1_206_590, (2, 62)),
        (
            models.resnet((32, 32, 3), 10),
            np.zeros((2, 32, 32, 3), "f"),
            unit(3, 3, 64) + 4 * unit(3, 64, 64) + stage(128) + stage(256) + stage(512) + 5130,
            (2, 10),
        ),
        (
            models.char_lstm(90),
            np.zeros((2, 80), np.int32),
            90 * 8 + 1024 * (8 + 256 + 1) + 1024 * (256 + 256 + 1) + 257 * 90,
            (2, 80, 90),
        ),
    ],
    ids=["mlp", "cnn", "resnet", "lstm"],
)
def test_a_model_has_the_parameters_and_outputs_of_its_architecture(model, x, count, outputs):
    params = jax.eval_shape(model.init, KEY)

    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count
    assert jax.eval_shape(model.predict, params, x).shape == outputs


@pytest.mark.parametrize(
    "model",
    [
        models.cnn((6, 6), 2, channels=(4, 4), hidden=16, dropout=(0.1, 0.1)),
        models.resnet((6, 6), 2, blocks=(1, 1), width=4),
    ],
    ids=["cnn", "resnet"],
)
@pytest.mark.slow
def test_an_image_model_learns_to_tell_stripes_apart(model):
    stripes = np.tile([0, 255], (6, 3)).astype(np.uint8)
    data = one_client(x=np.stack([stripes, stripes.T] * 4), y=[0, 1] * 4)

    assert learning.evaluate(model, trained(model, data, 0.02, 40), data)["accuracy"] == 1


def test_the_cnn_drops_units_in_training_alone():
    model = models.cnn((6, 6), 2, channels=(2, 8), hidden=16)
    batch = {"x": jnp.ones((2, 6, 6)), "y": jnp.array([0, 0])}

    @jax.jit
    def losses(params, key):
        return [
            f(params, batch, jnp.ones(2, bool), key).losses for f in (model.loss, model.eval_loss)
        ]

    params = jax.tree.map(lambda x: np.full(x.shape, 0.1, "f"), jax.eval_shape(model.init, KEY))
    params[3]["w"][:, 0] = 0
    first, second = losses(params, KEY), losses(params, jax.random.key(1))

    assert not np.allclose(first[0], second[0])
    np.testing.assert_array_equal(first[1], second[1])


def test_linear_regression_reports_squared_and_absolute_errors():
    data = one_client(x=[[1.0], [2.0]], y=[[1.0], [7.0]])
    weights = {"w": jnp.array([2.0]), "b": jnp.array(0.0)}

    metrics = learning.evaluate(models.linear_regression(1), weights, data)

    assert dict(metrics) == {"loss": (1 + 9) / 2, "absolute_error": (1 + 3) / 2, "num_examples": 2}


def test_logistic_regression_has_one_logit():
    model, weights = models.logistic_regression(1), {"w": jnp.log(jnp.array([3.0])), "b": 0.0}

    metrics = learning.evaluate(model, weights, one_client(x=[[1.0], [1.0]], y=[1, 0]))
    stray = learning.evaluate(model, weights, one_client(x=[[1.0], [1.0]], y=[1, -1]))

    assert metrics["loss"] == pytest.approx(-(math.log(3 / 4) + math.log(1 / 4)) / 2)
    assert metrics["accuracy"] == 0.5 and np.isnan(stray["loss"])


def test_bytes_are_read_as_pixels():
    weights = {"w": jnp.ones(2), "b": 0.0}

    assert models.linear_regression(2).predict(weights, np.uint8([[255, 51]])) == pytest.approx(1.2)


def test_padding_tokens_count_in_neither_loss_nor_accuracy():
    model = models.char_lstm(4, hidden=(2,))
    params = jax.tree.map(lambda x: np.zeros(x.shape, "f"), jax.eval_shape(model.init, KEY))
    params["head"]["b"] = np.log(np.float32([1, 4, 2, 1]))
    data = one_client(x=np.ones((3, 3), np.uint8), y=np.uint8([[1, 1, 2], [3, 0, 0], [0, 0, 0]]))

    metrics = learning.evaluate(model, params, data)

    bits = {name: metrics[name] / math.log(2) for name in ("loss", "token_loss")}
    assert bits == pytest.approx({"loss": (4 / 3 + 3 + 0) / 3, "token_loss": (1 + 1 + 2 + 3) / 4})
    assert metrics["accuracy"] == 2 / 4


@pytest.mark.slow
def test_the_lstm_remembers_a_token_and_never_looks_ahead():
    model = models.char_lstm(4, hidden=(8,))
    data = one_client(x=[[1, 3, 3], [2, 3, 3]], y=[[3, 3, 1], [3, 3, 2]])

    weights = trained(model, data, 0.05, 60)
    logits = jax.jit(model.predict)(weights, np.array([[1, 3, 3], [2, 3, 3], [1, 3, 2], [1, 9, 3]]))

    np.testing.assert_array_equal(logits[:2].argmax(-1), [[3, 3, 1], [3, 3, 2]])
    np.testing.assert_allclose(logits[2, :2], logits[0, :2], atol=1e-6)
    assert np.isnan(logits[3, 1:]).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: models.logistic_regression(3, 10), "Use `linear`"),
        (lambda: models.cnn((4, 4), 2), "at least 6 x 6"),
        (lambda: models.cnn(784, 2), "height, width"),
        (lambda: models.cnn((8, 8), 2, dropout=(math.nan, 0)), "dropout"),
        (lambda: models.resnet((8, 8), 2, width=6, groups=4), "must divide"),
        (lambda: models.char_lstm(5, padding_token=5), "padding_token"),
        (lambda: models.cnn((8, 8, 3), 2).predict([], np.zeros((1, 3, 8, 8))), "channels last"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("model", "example"),
    [
        (models.logistic_regression(3), np.ones(3, "f")),
        (models.linear_regression((3, 2), 2), np.ones((3, 2), np.uint8)),
        (models.mlp(3, 2, hidden=(4,)), np.ones(3, "f")),
        (models.cnn((6, 6), 2, channels=(2, 2), hidden=2), np.ones((6, 6), np.uint8)),
        (models.resnet((4, 4, 2), 2, blocks=(1, 1), width=2), np.ones((4, 4, 2), "f")),
        (models.char_lstm(5, hidden=(2,)), np.ones(3, np.int32)),
    ],
    ids=["logistic", "regression", "mlp", "cnn", "resnet", "lstm"],
)
@pytest.mark.slow
def test_predict_is_saved_for_any_batch_size(model, example, tmp_path):
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, KEY)
    weights = jax.tree.map(lambda x: random.normal(size=x.shape).astype("f"), shapes)
    x = np.stack([example * i for i in range(4)])
    any_batch = fc.TensorType(example.dtype, [None, *example.shape])

    fc.save(fc.local_computation(lambda x: model.predict(weights, x), any_batch), tmp_path / "m.fc")

    loaded, expected = fc.load(tmp_path / "m.fc"), jax.jit(model.predict)(weights, x)
    np.testing.assert_allclose(loaded(x), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(loaded(x[3:]), expected[3:], rtol=1e-4, atol=1e-5)
