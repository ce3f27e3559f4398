"""Mime Lite and FedNova, by hand."""

import jax.numpy as jnp
import optax
import pytest
from algorithm_support import BOWL, NAN, SLOPE, clients, one_round, trajectory

from fedjax_core import aggregators, learning
from support import assert_matches

pytestmark = pytest.mark.usefixtures("one_device")

MOMENTUM = optax.sgd(1.0, momentum=0.5)


def private(clip):
    return aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0, 1, clip)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.slow
def test_mime_clients_use_the_servers_momentum_and_never_advance_it(together):
    process = learning.mime_lite(SLOPE, MOMENTUM, local_steps=2, aggregate_gradients=together)
    data = clients([1], [5, 5, 5], [NAN])
    # The mean gradient is 4, so the momentum is 0, 4 and 6 in the rounds that are not skipped.
    weights, _ = trajectory(process, data, [[0, 1, 2], [2], [], [0, 1], [0, 1]])
    assert weights == pytest.approx([-8, -8, -8, -8 - 2 * 6, -20 - 2 * 7])


def test_mimes_gradient_is_of_all_examples_at_the_old_weights():
    process = learning.mime_lite(BOWL, MOMENTUM, batch_size=1, local_steps=1, shuffle=False)
    weights, _, state = one_round(process, clients([2, 10]))
    assert (weights.trainable, state["client_work"]["optimizer"][0].trace) == (2, -6)


def test_a_private_aggregator_clips_mimes_update_and_gradient_together():
    process = learning.mime_lite(SLOPE, optax.sgd(0.75, 0.5), aggregator=private(clip=1))
    weights, _, state = one_round(process, clients([4]))
    trace = state["client_work"]["optimizer"][0].trace
    assert (weights.trainable, trace) == pytest.approx((-3 / 5, 4 / 5))


@pytest.mark.slow
def test_a_robust_rule_can_protect_mimes_gradient():
    process = learning.mime_lite(
        SLOPE, MOMENTUM, aggregator=aggregators.MedianFactory(), aggregate_gradients=True
    )
    assert trajectory(process, clients([1], [2], [1e6]), [[0, 1, 2]] * 2)[0] == [-2, -5]


def test_fed_nova_averages_each_clients_step_and_scales_by_the_mean_count():
    process = learning.fed_nova(SLOPE, optax.sgd(0.1), batch_size=1)
    weights, _, _ = one_round(process, clients([1] * 2, [3] * 6, [], [NAN] * 9))
    assert weights.trainable == pytest.approx(-0.1 * (2 * 1 + 6 * 3) / 8 * (2 * 2 + 6 * 6) / 8)


def test_fed_nova_counts_momentum_as_the_paper_does_even_beside_frozen_leaves():
    model = learning.Model(
        lambda key: {"frozen": jnp.zeros((2, 3)), "w": 0.0},
        lambda p, batch, mask, key: (p["w"] + p["frozen"].sum()) * batch["x"],
    )
    optimizer = optax.partition(
        {"frozen": optax.set_to_zero(), "w": optax.sgd(0.1, 0.9)}, {"frozen": "frozen", "w": "w"}
    )
    process = learning.fed_nova(model, optimizer, batch_size=1, client_weighting="uniform")
    lengths = [(steps - 0.9 * (1 - 0.9**steps) / 0.1) / 0.1 for steps in (2, 5)]
    expected = {"frozen": [[0.0] * 3] * 2, "w": -0.1 * 2 * sum(lengths) / 2}
    assert_matches(one_round(process, clients([1] * 2, [3] * 5))[0].trainable, expected)


def test_fed_nova_removes_the_pull_of_the_client_with_more_steps():
    data, settings = clients([0], [1] * 9), {"batch_size": 1, "client_weighting": "uniform"}
    process = learning.fed_nova(BOWL, optax.sgd(0.001), optax.sgd(100.0), **settings)
    # FedAvg would stop near 0.9.
    assert trajectory(process, data, [[0, 1]] * 30)[0][-1] == pytest.approx(0.5, abs=0.002)


def test_with_equal_steps_fed_nova_is_fed_avg_whatever_the_empty_clients():
    mean = aggregators.UnweightedMeanFactory()
    process = learning.fed_nova(SLOPE, optax.sgd(1.0), local_steps=3, aggregator=mean)
    assert trajectory(process, clients([2], []), [[0, 1], [1]])[0] == [-3, -3]


def test_private_fed_nova_clips_one_steps_worth_and_scales_by_a_fixed_number():
    process = learning.fed_nova(
        SLOPE, optax.sgd(1.0), batch_size=1, aggregator=private(clip=2), effective_steps=10
    )
    assert trajectory(process, clients([1] * 5, [3] * 5), [[0], [1]])[0] == pytest.approx(
        [-10, -30]
    )
