"""An adapted module draws random numbers in training as it does in its own library."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from fedjax_core.learning import models

KEY = jax.random.key(1)
STEPS = 6
X = np.ones((1, STEPS, 32), np.float32)


def total(outputs, batch):
    return outputs.sum((1, 2))


def in_training(model):
    """The outputs for the one example, by step."""

    def outputs():
        return model.loss(model.init(KEY), {"x": X}, jnp.ones(1, bool), KEY).predictions[0]

    return np.asarray(jax.jit(outputs)())


def distinct_steps(model):
    return len(np.unique(in_training(model), axis=0))


class Calls(linen.Module):
    body: object

    @linen.compact
    def __call__(self, x):
        return self.body(self, x)


def from_body(body):
    return models.from_linen(Calls(body), X, loss=total)


class Step(linen.RNNCellBase):
    stream: str
    num_feature_axes = 1

    @linen.compact
    def __call__(self, carry, x):
        gain = self.param("gain", linen.initializers.ones, ())
        return carry, linen.Dropout(0.5, deterministic=False, rng_collection=self.stream)(gain * x)

    def initialize_carry(self, key, shape):
        return jnp.zeros(shape)


def scanned(stream, split=True, lift=lambda module: module):
    splits = {"params": False, stream: split}
    scan = linen.scan(Step, variable_broadcast="params", split_rngs=splits, in_axes=1, out_axes=1)
    return lambda self, x: lift(scan)(stream)((), x)[1]


def recurrent(stream):
    return lambda self, x: linen.RNN(Step(stream), split_rngs={"params": False, stream: True})(x)


def mapped_without_parameters(stream):
    dropout = linen.vmap(linen.Dropout, in_axes=1, out_axes=1, split_rngs={stream: True})
    return lambda self, x: dropout(0.5, deterministic=False, rng_collection=stream)(x)


def scanned_function(stream):
    def step(self, carry, x):
        return carry, x * jax.random.normal(self.make_rng(stream), x.shape)

    scan = linen.scan(step, split_rngs={"params": False, stream: True}, in_axes=1, out_axes=1)
    return lambda self, x: scan(self, (), x)[1]


def scanned_and_jitted(stream):
    return scanned(stream, lift=linen.jit)


@pytest.mark.parametrize("stream", ["dropout", "noise"])
@pytest.mark.parametrize(
    "body", [scanned, recurrent, mapped_without_parameters, scanned_function, scanned_and_jitted]
)
def test_a_linen_stream_that_a_lifted_transform_splits_differs_by_step(body, stream):
    assert distinct_steps(from_body(body(stream))) == STEPS


def test_a_linen_stream_that_is_not_split_is_the_same_at_every_step():
    assert distinct_steps(from_body(scanned("dropout", split=False))) == 1


def test_has_rng_is_true_for_any_stream_in_training_and_false_in_evaluation():
    def body(self, x):
        return x + (self.has_rng("first") and self.has_rng("second"))

    model = models.from_linen(Calls(body), variables={"params": {}}, loss=total)

    np.testing.assert_array_equal(in_training(model), 2 * X[0])
    np.testing.assert_array_equal(model.predict({}, X), X)


@pytest.mark.parametrize("kind", [Calls, linen.jit(Calls)], ids=["plain", "jitted"])
def test_the_streams_of_one_linen_layer_are_independent(kind):
    def body(self, x):
        names = "dropout", "dropout", "noise", "latent", "params", "named"
        return jnp.stack([jax.random.normal(self.make_rng(n), (1, 32)) for n in names], axis=1)

    assert distinct_steps(models.from_linen(kind(body), X, loss=total, rngs="named")) == STEPS


@pytest.mark.parametrize("lift", [linen.remat, linen.jit])
def test_plain_linen_layers_draw_what_they_would_from_params_alone(lift):
    """So a run that was saved when `params` was the only stream goes on to the same result."""

    def body(self, x):
        x = x + jax.random.normal(self.make_rng("noise"), x.shape)
        return lift(linen.Dropout)(0.5, deterministic=False)(x)

    expected = Calls(body).apply({}, X, rngs={"params": jax.random.fold_in(KEY, 0)})

    np.testing.assert_allclose(in_training(from_body(body)), expected[0], rtol=1e-6)


class NnxSteps(nnx.Module):
    def __init__(self, rngs, how):
        self.dropout, self.how = nnx.Dropout(0.5, rngs=rngs), how

    def __call__(self, x, rngs):
        def step(dropout, x):
            return dropout(x)

        if self.how == "carried":
            axes = nnx.StateAxes({...: nnx.Carry})
            return nnx.scan(step, in_axes=(axes, 1), out_axes=1)(self.dropout, x)
        if self.how == "given":
            keys = rngs.split(STEPS)
            return nnx.vmap(lambda r, x: x * r.noise.normal(x.shape), in_axes=(0, 1), out_axes=1)(
                keys, x
            )
        with nnx.split_rngs(self.dropout, splits=STEPS, only="dropout"):
            axes = nnx.StateAxes({"dropout": 0, ...: None})
            return nnx.vmap(step, in_axes=(axes, 1), out_axes=1)(self.dropout, x)


@pytest.mark.parametrize("how", ["carried", "given", "split by name"])
def test_nnx_streams_differ_by_step(how):
    def make(rngs):
        return NnxSteps(nnx.Rngs(params=rngs(), dropout=rngs()), how)

    assert distinct_steps(models.from_nnx(make, loss=total)) == STEPS


def test_equinox_examples_of_one_batch_get_their_own_keys():
    model = models.from_equinox(
        eqx.nn.Sequential([eqx.nn.Dropout(0.5)]), loss=lambda out, batch: out.sum(1)
    )

    output = jax.jit(model.loss)(model.init(KEY), {"x": X[0]}, np.ones(STEPS, bool), KEY)

    assert len(np.unique(output.predictions, axis=0)) == STEPS
