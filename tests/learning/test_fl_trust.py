"""FLTrust, by hand and against a plain loop."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning import fl_trust
from fedjax_core.learning.data import FederatedDataset

# A step of rate 1 takes the weights to the mean of the batch.
MEAN = learning.Model(lambda key: jnp.zeros(2), lambda w, b, *_: ((w - b["x"]) ** 2).sum(1) / 2)
ROOT = {"x": np.float32([[-2, 1], [-2, -1]])}  # From zero, the server's update is (2, 0).


def one_round(factory, updates, model=(0, 0), **cohort):
    process = factory.create("float32[2]")
    state = aggregators.ServerModel(np.float32(model)).put_in(process.initialize())
    return process.next(state, fc.ClientValues(np.float32(updates), **cohort))


@pytest.mark.parametrize("scale", [1, 7e37, 1e-30])
def test_updates_get_the_servers_length_and_are_weighted_by_their_cosines(scale, executor):
    updates = [[3 * scale, 4 * scale], [9, 0], [-1, 1], [0, 0], [np.nan, 1], [np.inf, 0], [1, 0]]

    with executor:
        out = one_round(fl_trust(MEAN, ROOT, optax.sgd(1.0)), updates, mask=np.arange(7) < 6)

    expected = 2 * (0.6 * np.array([0.6, 0.8]) + 1 * np.array([1, 0])) / 1.6
    np.testing.assert_allclose(out.result, expected, rtol=1e-6)
    assert out.measurements == {"root_norm": 2, "trusted_count": 2, "non_finite_count": 2}


@pytest.mark.parametrize("model", [(-3, 0), (-2, 0), (np.inf, 0)])
def test_without_a_trusted_client_the_result_is_zeros(model):
    out = one_round(fl_trust(MEAN, ROOT, optax.sgd(1.0)), [[3, 4]], model)

    np.testing.assert_array_equal(out.result, [0, 0])


def test_under_an_attack_it_streams_and_reports_the_attackers_share_of_trust():
    defence = aggregators.clipping_factory(1, fl_trust(MEAN, ROOT, optax.sgd(1.0)))
    attacked = aggregators.attacks.Scaling(100).wrap(defence, [0, 2])

    out = one_round(attacked, [[3, 4], [9, 0], [-1, 1]])

    assert out.measurements["attacker_weight"] == pytest.approx(0.6 / 1.6)
    assert attacked.streams("float32[2]")
    assert attacked.upload_bits("float32[2]") == 2 * 32 + 32  # The update, and clipping's count.


def test_memory_is_flat_in_the_cohort():
    model = learning.Model(lambda key: jnp.zeros(10_000), lambda w, b, *_: b["x"][:, 0] * w.sum())
    process = learning.fed_avg(
        model, optax.sgd(1.0), aggregator=fl_trust(model, ROOT, optax.sgd(1))
    )
    data = FederatedDataset.from_arrays({"x": np.ones((512, 2), np.float32)}, range(512))

    with fc.Executor(chunk_size=1, devices=1):
        state = process.initialize()
        few, many = (process.next.plan(state, data.cohort(range(n))) for n in (8, 512))

    assert many.temporary_bytes - few.temporary_bytes < 4 * 10_000


def regression(seed, rows):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 3), np.float32)
    return {"x": x, "y": np.float32(x @ [1, -2, 0.5] * (-1 if seed == 3 else 1) + rng.random(rows))}


def plain_loop(clients, root, cohorts):
    def update(weights, data, rate, size):
        own = weights.copy()
        for start in range(0, len(data["y"]), size):
            x, y = (data[name][start : start + size] for name in "xy")
            own -= rate * x.T @ (x @ own - y) / len(y)
        return weights - own

    weights, velocity = np.array([0.5, 0.0, -1.0]), 0
    for cohort in cohorts:
        trusted = update(weights, root, 0.2, 3)
        updates = np.array([update(weights, clients[i], 0.1, 4) for i in cohort])
        units = updates / np.linalg.norm(updates, axis=1, keepdims=True)
        trust = np.maximum(units @ trusted, 0)
        velocity = 0.9 * velocity + np.linalg.norm(trusted) * trust @ units / trust.sum()
        weights = weights - 0.5 * velocity
    return weights


def simulate(root, rounds, shuffle=False, **options):
    model = learning.Model(
        lambda key: jnp.array([0.5, 0.0, -1.0]), lambda w, b, *_: (b["x"] @ w - b["y"]) ** 2 / 2
    )
    defence = fl_trust(model, root, optax.sgd(0.2), batch_size=3, shuffle=shuffle)
    optimizers = optax.sgd(0.1), optax.sgd(0.5, momentum=0.9)
    process = learning.fed_avg(model, *optimizers, batch_size=4, shuffle=False, aggregator=defence)
    train = FederatedDataset.from_clients(CLIENTS)
    run = learning.simulate(
        process, train, rounds=rounds, clients_per_round=4, progress=False, **options
    )
    return run, process.get_model_weights(run.state).trainable


CLIENTS = {i: regression(i, 5 + i) for i in range(6)}


def test_it_equals_a_plain_loop_under_server_momentum_and_after_a_resume(tmp_path):
    root = regression(9, 8)
    spread = FederatedDataset.from_arrays(root, [0, 0, 0, 1, 1, 1, 1, 2])

    run, half = simulate(spread, 3, checkpoint_dir=tmp_path)
    np.testing.assert_allclose(half, plain_loop(CLIENTS, root, run.cohorts), rtol=1e-4)

    run, whole = simulate(root, 6, checkpoint_dir=tmp_path)
    np.testing.assert_allclose(whole, plain_loop(CLIENTS, root, run.cohorts), rtol=1e-4)


@pytest.mark.slow
def test_a_resume_repeats_the_servers_shuffles_and_refuses_other_root_data(tmp_path):
    root = regression(9, 8)
    simulate(root, 2, shuffle=True, checkpoint_dir=tmp_path)

    with pytest.raises(ValueError, match="aggregator"):
        simulate(regression(10, 8), 4, shuffle=True, checkpoint_dir=tmp_path)
    run, resumed = simulate(root, 4, shuffle=True, checkpoint_dir=tmp_path)

    np.testing.assert_array_equal(resumed, simulate(root, 4, shuffle=True)[1])
    assert not np.allclose(resumed, plain_loop(CLIENTS, root, run.cohorts), rtol=1e-3)


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ({"x": np.zeros((0, 2), np.float32)}, "`root_data` is empty"),
        ({}, "`root_data` is empty"),
        (FederatedDataset.from_clients({0: {"x": np.zeros((0, 2))}}), "`root_data` is empty"),
        (np.zeros((3, 2)), "`root_data` must be a FederatedDataset or a dict"),
    ],
)
def test_a_root_set_without_examples_is_refused(root, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl_trust(MEAN, root, optax.sgd(1.0))


def test_root_examples_that_cannot_be_trained_on_and_updates_of_another_model_are_named():
    with pytest.warns(RuntimeWarning, match="In `root_data`, 1 of the examples"):
        defence = fl_trust(MEAN, {"x": np.float32([[np.nan, 0]])}, optax.sgd(1.0))
    with pytest.raises(TypeError, match=r"trainable weights, float32\[2\], but got float32\[3\]"):
        defence.create("float32[3]")


def test_local_weights_are_named_as_the_cause_of_a_refusal():
    model, sgd = learning.models.linear(2, 2), optax.sgd(0.1)
    defence = fl_trust(model, {"x": np.ones((1, 2), np.float32), "y": np.int32([0])}, sgd)
    with pytest.raises(TypeError, match="no weight may be `local`"):
        learning.fed_avg(model, sgd, local="*b", aggregator=defence).for_population(3)
