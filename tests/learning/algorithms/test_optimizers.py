"""The server optimizers of Reddi et al., and rates by round."""

import jax
import jax.numpy as jnp
import optax
import pytest
from algorithm_support import NAN, SLOPE, clients, trajectory

from fedjax_core import learning

pytestmark = pytest.mark.usefixtures("one_device")


def steps(optimizer, deltas, weight=0.0):
    weight = jnp.asarray(weight)
    state, weights = optimizer.init(weight), []
    for delta in deltas:
        change, state = optimizer.update(jnp.asarray(-delta, weight.dtype), state, weight)
        weight = optax.apply_updates(weight, change)
        weights.append(float(weight))
    return weights


def test_fed_adam_has_no_bias_correction():
    process = learning.fed_avg(SLOPE, optax.sgd(1.0), learning.server_adam(0.1))
    weights, _ = trajectory(process, clients([-1], [0]), [[0], [1]])
    assert weights == pytest.approx([0.09901, 0.18856], abs=5e-6)


@pytest.mark.parametrize(
    ("optimizer", "deltas", "expected"),
    [
        (learning.server_momentum(2, 0.5), [1, 3], [2, 9]),
        # v is 9, then 25.
        (learning.server_adagrad(1, tau=1), [3, 4], [3 / 4, 3 / 4 + 4 / 6]),
        (learning.server_adagrad(1, 0.5, 1, initial_accumulator=16), [3], [1.5 / 6]),
        # v rises to 25, then falls by a quarter of 16. Adam's would be 22.75.
        (learning.server_yogi(1, 0, 0.75, 1), [10, 4], [10 / 6, 10 / 6 + 4 / (21**0.5 + 1)]),
    ],
)
def test_a_server_optimizer_follows_the_papers_rule(optimizer, deltas, expected):
    assert steps(optimizer, deltas) == pytest.approx(expected)


def test_moments_of_half_precision_weights_do_not_overflow():
    assert steps(learning.server_adagrad(1), [300], jnp.float16(0)) == [1]


def test_a_weight_that_never_moves_has_a_finite_derivative():
    optimizer = learning.server_adam(1, tau=0.5)
    slope = jax.grad(lambda g: optimizer.update(g, optimizer.init(g))[0])(jnp.float32(0))
    assert slope == pytest.approx(-0.1 / 0.5)


def test_float64_settings_train_float32_weights():
    model = learning.Model(lambda key: jnp.float32(0), SLOPE.loss)
    with jax.enable_x64(True):
        server = learning.server_adam(0.1, jnp.float64(0.9))
        weights, _ = trajectory(learning.fed_sgd(model, server), clients([-1], [0]), [[0], [1]])
    assert weights == pytest.approx([0.09901, 0.18856], abs=5e-6)


def tenfold(round):
    return 10.0**round


@pytest.mark.parametrize(
    "make",
    [
        lambda: learning.fed_avg(SLOPE, learning.by_round(optax.sgd, tenfold), local_steps=2),
        lambda: learning.fed_avg(SLOPE, optax.sgd(2.0), learning.server_momentum(tenfold, 0)),
        lambda: learning.fed_sgd(
            SLOPE,
            optax.chain(
                optax.scale(2), learning.by_round(optax.inject_hyperparams(optax.sgd), tenfold)
            ),
        ),
        lambda: learning.mime_lite(SLOPE, learning.by_round(optax.sgd, tenfold), local_steps=2),
        lambda: learning.fed_nova(SLOPE, learning.by_round(optax.sgd, tenfold), local_steps=2),
    ],
    ids=["client", "server", "nested and injected", "mime_lite", "fed_nova"],
)
@pytest.mark.slow
def test_a_schedule_counts_rounds_and_the_skipped_ones_too(make):
    weights, _ = trajectory(make(), clients([1], [NAN]), [[0], [1], [0], [0]])
    assert weights == pytest.approx([-2, -2, -202, -2202])


def test_a_schedule_given_to_optax_counts_a_clients_steps():
    process = learning.fed_avg(SLOPE, optax.sgd(tenfold), local_steps=2)
    assert trajectory(process, clients([1]), [[0], [0]])[0] == pytest.approx([-11, -22])


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: learning.server_adam(-1), ValueError, "`learning_rate` must be at least 0"),
        (lambda: learning.server_adam("0.1"), TypeError, "`learning_rate` must be a number"),
        (lambda: learning.server_yogi(1, b2=1), ValueError, "`b2` .* below 1"),
        (lambda: learning.server_adagrad(1, tau=0), ValueError, "`tau` must be above 0"),
        (lambda: learning.server_momentum(1, NAN), ValueError, "momentum"),
        (lambda: learning.by_round(optax.sgd(1.0), tenfold), TypeError, "such as optax.sgd"),
        (lambda: learning.by_round(optax.sgd, 0.1), TypeError, "function of the round"),
        (lambda: learning.server_adam(lambda r: 1 if r < 9 else 0.1), TypeError, "jnp.where"),
        (lambda: learning.by_round(optax.sgd, lambda r: [1, 0.1][r]), TypeError, "jnp.where"),
    ],
)
def test_a_bad_setting_is_named(make, error, words):
    with pytest.raises(error, match=words):
        make()
