"""Each adapter, with the real library and its stock layers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning import models

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("one_device"),
]
KEY = jax.random.key(0)
Dataset = learning.data.FederatedDataset


# One network in each library: BatchNorm of the input if asked, `body`, dropout, and `head`.
class NnxNet(nnx.Module):
    def __init__(self, norm, rate, rngs):
        self.norm = nnx.BatchNorm(1, momentum=0.0, rngs=rngs) if norm else None
        self.body, self.head = nnx.Linear(1, 32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.body(self.norm(x) if self.norm else x)))


class LinenNet(linen.Module):
    norm: bool
    rate: float

    @linen.compact
    def __call__(self, x, train):
        if self.norm:
            x = linen.BatchNorm(not train, momentum=0.0)(x)
        x = linen.Dropout(self.rate, deterministic=not train)(linen.Dense(32, name="body")(x))
        return linen.Dense(2, name="head")(x)


class EquinoxNet(eqx.Module):
    norm: eqx.nn.BatchNorm | None
    body: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, norm, rate, key, mode="batch", momentum=0.0):
        self.norm = eqx.nn.BatchNorm(1, "rows", momentum=momentum, mode=mode) if norm else None
        first, second = jax.random.split(key)
        self.body, self.head = eqx.nn.Linear(1, 32, key=first), eqx.nn.Linear(32, 2, key=second)
        self.dropout = eqx.nn.Dropout(rate)

    def __call__(self, x, state=None, *, key=None):
        if self.norm is None:
            return self.head(self.dropout(self.body(x), key=key))
        x, state = self.norm(x, state)
        return self.head(self.dropout(self.body(x), key=key)), state


def adapted(library, norm=False, rate=0.0, **options):
    if library == "nnx":
        return models.from_nnx(lambda rngs: NnxNet(norm, rate, rngs), **options)
    if library == "linen":
        return models.from_linen(LinenNet(norm, rate), np.zeros((1, 1), "f"), **options)
    return models.from_equinox(lambda key: EquinoxNet(norm, rate, key), **options)


def natively(library, restored, x):
    """The outputs of a network with BatchNorm and dropout, without the adapter."""
    if library == "nnx":
        return restored(x)
    if library == "linen":
        return LinenNet(True, 0.5).apply(restored, x, train=False)
    return jax.vmap(restored[0], (0, None), (0, None))(x, restored[1])[0]


def clients(**values):
    return Dataset.from_clients(
        {
            name: {"x": np.float32(x).reshape(-1, 1), "y": np.arange(len(x)) % 2}
            for name, x in values.items()
        }
    )


def moments(weights):
    floats = [x for _, x in sorted(weights.non_trainable.items()) if x.dtype == jnp.float32]
    return np.concatenate(floats)


@pytest.fixture(params=["nnx", "linen", "equinox"])
def library(request):
    with fc.Executor(devices=1):
        yield request.param


@pytest.mark.slow
def test_batch_norm_statistics_are_averaged_by_weight_and_used_in_evaluation(library):
    model = adapted(library, norm=True, rate=0.5)
    process = learning.fed_avg(model, optax.sgd(0.1), optax.adam(0.1), batch_size=4, shuffle=False)
    data = clients(a=[0], b=[1, 2, 9], large=[0] * 4)

    state, _ = process.next(process.initialize(), data.cohort(["a", "b"]))
    weights = process.get_model_weights(state)

    np.testing.assert_allclose(moments(weights), [3, 3 / 4 * (9 + 4 + 25) / 3], rtol=1e-5)
    x, y = data.columns["x"], data.columns["y"]
    logits = natively(library, model.restore(weights), x)
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    np.testing.assert_allclose(model.predict(weights, x[:1]), logits[:1], rtol=1e-5)
    assert learning.evaluate(model, weights, data)["loss"] == pytest.approx(
        float(expected), rel=1e-5
    )


@pytest.mark.slow
def test_padding_changes_neither_the_normalisation_nor_its_gradient(library):
    model = adapted(library, norm=True)

    @jax.jit
    def step(x, mask):
        weights = model.init(KEY)

        def total(trainable):
            batch = {"x": x[:, None], "y": jnp.arange(len(x)) % 2}
            output = model.loss(weights._replace(trainable=trainable), batch, mask, KEY)
            return output.losses[:3].sum(), (output.losses[:3], output.non_trainable)

        return jax.grad(total, has_aux=True)(weights.trainable)

    padded = step(np.float32([1, 2, 9, 50, 50]), np.arange(5) < 3)
    exact = step(np.float32([1, 2, 9]), np.ones(3, bool))

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-6), padded, exact)


@pytest.mark.slow
def test_dropout_differs_by_client_step_and_round(library):
    def loss(outputs, batch):
        by_step = {f"step_{i}": outputs[:, 0] * (batch["y"] == i) for i in range(2)}
        return learning.ModelOutput(outputs[:, 0], by_step)

    model, data = adapted(library, rate=0.5, loss=loss), clients(a=[1, 1], b=[1, 1])
    process = learning.fed_avg(model, optax.sgd(0.0), batch_size=1, shuffle=False)

    def steps(state, client):
        state, metrics = process.next(state, data.cohort([client]))
        return state, [float(metrics["train"][f"step_{i}"]) for i in range(2)]

    start = process.initialize()
    later, first = steps(start, "a")

    assert len({*first, *steps(start, "b")[1], *steps(later, "a")[1]}) == 6
    assert steps(start, "a")[1] == first


@pytest.mark.slow
def test_frozen_leaves_keep_their_bits_even_under_privacy_and_weight_decay(library):
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.1, 1, 1.0)
    process = learning.fed_avg(
        adapted(library, frozen="body"), optax.adamw(0.1), shuffle=False, aggregator=private
    )
    start = process.initialize(seed=1)

    state, _ = process.next(start, clients(a=[1, 2]).cohort(["a"]))

    before, after, other = map(process.get_model_weights, (start, state, process.initialize(2)))
    assert [name[:5] for name in after.non_trainable] == ["body/"] * 2
    jax.tree.map(np.testing.assert_array_equal, before.non_trainable, after.non_trainable)
    assert (before.trainable["head/bias"] != after.trainable["head/bias"]).all()
    assert not all(jax.tree.leaves(jax.tree.map(np.array_equal, before, other)))


def test_bfloat16_computes_every_product_while_weights_and_losses_stay_float32(library):
    model = adapted(library, norm=True, compute_dtype=jnp.bfloat16)
    weights, batch = jax.eval_shape(model.init, KEY), clients(a=[1, 2, 3]).columns

    def total(trainable, weights, loss):
        output = loss(weights._replace(trainable=trainable), batch, np.ones(3, bool), KEY)
        return output.losses.sum(), output

    for loss in (model.loss, model.eval_loss):
        step = jax.jit(jax.grad(total, has_aux=True), static_argnums=2)
        traced = step.trace(weights.trainable, weights, loss)
        products = [line for line in traced.lower().as_text().splitlines() if "dot_general" in line]

        assert products and not any("f32" in line for line in products)
        assert {x.dtype.name for x in jax.tree.leaves(traced.out_info)} <= {"float32", "int32"}


def test_pretrained_weights_ignore_the_seed(library):
    if library == "nnx":
        module = NnxNet(False, 0.0, nnx.Rngs(7))
        model, expected = models.from_nnx(module), module(jnp.ones((1, 1)))
        module.head.bias[...] += 1
    elif library == "linen":
        module = LinenNet(False, 0.0)
        variables = module.init(KEY, jnp.ones((1, 1)), train=False)
        model = models.from_linen(module, variables=variables)
        expected = module.apply(variables, jnp.ones((1, 1)), train=False)
    else:
        module = EquinoxNet(False, 0.0, KEY)
        model, expected = models.from_equinox(module), module(jnp.ones(1))[None]
    process = learning.fed_avg(model, optax.sgd(0.1))

    weights = process.get_model_weights(process.initialize(seed=5))

    np.testing.assert_allclose(model.predict(weights, np.ones((1, 1), "f")), expected, rtol=1e-5)


@pytest.mark.parametrize("mode", ["batch", "ema"])
@pytest.mark.slow
def test_equinox_statistics_survive_unequal_and_empty_clients(mode):
    model = models.from_equinox(lambda key: EquinoxNet(True, 0.0, key, mode, momentum=0.5))
    process = learning.fed_avg(model, optax.sgd(0.0), batch_size=2, shuffle=False)
    data = clients(a=[0, 0], b=[4] * 6, empty=[])

    state, _ = process.next(process.initialize(), data.cohort(["a", "b", "empty"]))

    network, statistics = model.restore(process.get_model_weights(state))
    assert network.norm(jnp.float32([3]), statistics)[0] == pytest.approx(0, abs=1e-3)
    assert mode == "batch" or not statistics.get(network.norm.ema_first_time_index)


@pytest.mark.slow
def test_convolutional_batch_norm_is_masked_in_chunks_and_on_several_devices(executor):
    def make(rngs):
        norm = nnx.BatchNorm(1, momentum=0.0, rngs=rngs)
        return nnx.Sequential(norm, nnx.Conv(1, 2, (2,), rngs=rngs), lambda x: x.mean(1))

    x = np.float32([[0, 0], [0, 2], [2, 2], [9, 9], *[[0, 0]] * 4])[..., None]
    data = Dataset.from_arrays({"x": x, "y": [0] * 8}, [0, 1, 1, 1, 2, 2, 2, 2])
    process = learning.fed_avg(models.from_nnx(make), optax.sgd(0.1), batch_size=4, shuffle=False)

    state, _ = process.next(process.initialize(), data.cohort([0, 1]))

    expected = [3, 3 / 4 * (16 + 3 * 4 + 2 * 25) / 6]
    np.testing.assert_allclose(moments(process.get_model_weights(state)), expected, rtol=1e-5)


def test_a_users_loss_takes_several_inputs_and_never_sees_padding():
    class Product(nnx.Module):
        def __call__(self, first, second):
            return first * second

    def centered(outputs, batch):
        return (outputs - outputs.mean()) ** 2

    model = models.from_nnx(Product(), inputs=["a", "b"], loss=centered)

    metrics = learning.evaluate(model, {}, {"a": [1.0, 1.0, 2.0], "b": [1.0, 2.0, 4.5]})

    assert metrics["loss"] == pytest.approx((9 + 4 + 25) / 3)


def test_linen_dropout_that_cannot_be_switched_off_is_refused_in_evaluation():
    always = linen.Sequential([linen.Dense(2), linen.Dropout(0.5, deterministic=False)])
    model = models.from_linen(always, np.zeros((1, 1), "f"))

    with pytest.raises(Exception, match="a `train` flag"):
        learning.evaluate(model, None, clients(a=[1]))


def test_a_frozen_path_that_matches_nothing_lists_the_paths(library):
    with pytest.raises(ValueError, match=r"matches no parameter.*head/bias"):
        adapted(library, frozen="encoder")


@pytest.mark.parametrize("adapter", [models.from_nnx, models.from_linen, models.from_equinox])
def test_an_adapter_refuses_what_is_not_its_librarys_module(adapter):
    with pytest.raises(TypeError, match="Module"):
        adapter({"w": 1.0})


def test_an_adapted_models_predict_is_saved_for_any_batch_size(library, tmp_path):
    model, x = adapted(library, norm=True, rate=0.5), np.float32([[1], [2], [4]])
    weights = jax.jit(model.init)(KEY)

    predict = fc.local_computation(lambda x: model.predict(weights, x), "float32[?,1]")
    fc.save(predict, tmp_path / "predict.fc")

    expected = jax.jit(lambda x: natively(library, model.restore(weights), x))(x)
    np.testing.assert_allclose(fc.load(tmp_path / "predict.fc")(x), expected, rtol=1e-5)


def test_a_module_may_skip_its_batch_norm_for_a_single_row():
    class Guarded(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(1, momentum=0.5, rngs=rngs)

        def __call__(self, x):
            return self.norm(x) if len(x) > 1 else x

    model = models.from_nnx(Guarded, loss=lambda outputs, batch: outputs[:, 0] ** 2)
    process = learning.fed_avg(model, optax.sgd(0.0), batch_size=2, shuffle=False)

    state, _ = process.next(process.initialize(), clients(a=[2, 6, 100]).cohort(["a"]))

    np.testing.assert_allclose(moments(process.get_model_weights(state)), [4 / 2, (1 + 4) / 2])
