import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import plain

LENGTHS = np.array([3, 0, 1, 4, 2, 2, 5])
MASK = np.array([True, True, True, False, True, True, True])
ROWS = np.linspace(-1, 2, LENGTHS.sum())
ROWS[4:8] = np.nan  # The empty slot's.


def descend(rows, w):
    gradient = jax.grad(lambda w, x: jnp.log1p((w * x - 1) ** 2))
    return rows.reduce(w, lambda w, x: w - 0.3 * gradient(w, x))


@fc.federated_computation
def two_stages(w, data):
    trained = fc.federated_map(descend, (data, fc.federated_broadcast(w)))
    mean = fc.federated_mean(trained, 1 + trained**2)
    spread = trained - fc.federated_broadcast(mean)
    return mean + fc.federated_sum(spread**2) + fc.federated_max(spread)


def objective(w, scale):
    starts = np.cumsum(LENGTHS) - LENGTHS
    rows = jnp.where(np.isnan(ROWS), jnp.nan, scale * np.nan_to_num(ROWS))
    return two_stages(
        w, fc.ClientValues.from_ragged(rows, starts, LENGTHS, max_length=5, mask=MASK)
    )


@functools.cache
def finite_differences(w, scale, h=1e-6):
    with fc.EagerExecutor():
        return [
            (objective(w + a, scale + b) - objective(w - a, scale - b)) / (2 * h)
            for a, b in ((h, 0), (0, h))
        ]


@pytest.mark.parametrize(("chunk_size", "devices"), [(1, 1), (4, 1), (1, 4), (2, 4)])
@pytest.mark.slow
def test_gradients_agree_with_finite_differences(chunk_size, devices):
    with jax.enable_x64(True):
        expected = finite_differences(0.4, 1.1)
        with fc.Executor(chunk_size, devices, differentiable=True):
            np.testing.assert_allclose(jax.grad(objective, (0, 1))(0.4, 1.1), expected, rtol=1e-6)
        with fc.Executor(chunk_size, devices):
            slope = jax.jvp(objective, (0.4, 1.1), (1.0, 2.0))[1]
        np.testing.assert_allclose(slope, expected[0] + 2 * expected[1], rtol=1e-6)


def test_dense_work_is_differentiable_without_being_asked(executor):
    mean = fc.federated_computation(fc.federated_mean)
    mask = [True, True, False, True]

    def weighted(x, weight):
        return mean(fc.ClientValues(x, mask=mask), fc.ClientValues(weight, mask=mask))

    x, weight = jnp.array([1.0, 5.0, jnp.nan, 10.0]), jnp.array([3.0, 1.0, 1.0, 0.0])
    by_value, by_weight = jax.grad(weighted, (0, 1))(x, weight)
    assert plain(by_value) == [0.75, 0.25, 0, 0]
    assert plain(by_weight) == [(1 - 2) / 4, (5 - 2) / 4, 0, (10 - 2) / 4]


def test_a_clients_gradient_of_broadcast_weights_is_its_own(executor):
    @fc.federated_computation("float32@SERVER", "{float32}@CLIENTS")
    def gradients(w, x):
        return fc.federated_map(jax.grad(lambda w, x: w * x), (fc.federated_broadcast(w), x))

    assert plain(gradients(1.0, range(13))) == list(range(13))


def test_vmap_runs_several_rounds_at_once(executor):
    @fc.federated_computation("float32@SERVER", "{float32*}@CLIENTS")
    def scaled_total(scale, data):
        return fc.federated_sum(fc.sequence_sum(data) * fc.federated_broadcast(scale))

    batched = jax.vmap(lambda scale: scaled_total(scale, [[1, 2], [], [4]]))
    assert plain(jax.jit(batched)(jnp.arange(3.0))) == [0, 7, 14]


def test_a_local_function_may_capture_a_tracer(executor):
    def total(scale):
        scaled = fc.federated_computation(
            lambda x: fc.federated_sum(fc.federated_map(lambda x: x * scale**2, x))
        )
        return scaled(fc.ClientValues([1.0, 2.0]))

    assert jax.jit(jax.grad(total))(2.0) == 2 * 2 * 3


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_result_from_several_devices_may_be_captured(transform):
    ones = fc.ClientValues(np.ones((3, 2)))

    def use(w):
        def local(x):
            return jax.lax.fori_loop(0, 2, lambda i, total: total + w * x, jnp.zeros_like(w))

        def body(x):
            return fc.federated_aggregate(fc.federated_map(local, x), 0 * w, jnp.add, jnp.add, abs)

        return fc.federated_computation(body)(ones)

    with fc.Executor(chunk_size=2, devices=4):
        assert plain(transform(use)(fc.federated_computation(fc.federated_sum)(ones))) == [18, 18]


def test_a_client_may_differentiate_through_its_sequence():
    def slope(rows):
        return jax.grad(lambda w: rows.reduce(0.0, lambda total, x: total + w * x))(1.0)

    slopes = fc.federated_computation(lambda x: fc.federated_map(slope, x), "{float32*}@CLIENTS")
    with fc.Executor(differentiable=True):
        assert plain(slopes([[1, 2], [], [5]])) == [3, 0, 5]


def test_a_gradient_through_a_sequence_names_the_setting_that_it_needs():
    with pytest.raises(ValueError, match="differentiable=True"):
        jax.grad(objective)(0.4, 1.1)
