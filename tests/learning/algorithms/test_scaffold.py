"""SCAFFOLD, and the state by client that it is built on."""

import inspect
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_support import NAN, SLOPE, clients, one_round, trajectory

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning.data import FederatedDataset
from support import plain


@pytest.fixture(scope="module", params=["built in", "outside the package"])
def scaffold(request, tmp_path_factory):
    """SCAFFOLD itself, and a user's copy of its file in which only the imports are changed."""
    if request.param == "built in":
        return learning.scaffold
    source = Path(inspect.getsourcefile(learning.scaffold)).read_text()
    copy = tmp_path_factory.mktemp("user") / "my_scaffold.py"
    copy.write_text(re.sub(r"(?m)^from \.\S* import", "from fedjax_core.learning import", source))
    return runpy.run_path(str(copy))["scaffold"]


def server_variate(state):
    return state["client_work"]["server"]["variates"]["mean"]


def test_variates_are_mean_gradients_and_the_servers_is_over_the_population(scaffold, executor):
    data = clients([1] * 2, [3] * 5, [NAN], [])
    process = scaffold(SLOPE, optax.sgd(0.1), batch_size=1).for_population(10)
    state = None
    # In the second round both clients' corrected gradients are 0.4.
    for expected in (-(2 * 0.2 + 5 * 1.5) / 7, -(2 * 0.28 + 5 * 1.7) / 7):
        weights, metrics, state = one_round(process, data, state=state)
        assert plain(process.get_client_states(state)["variate"]) == [1, 3] + [0] * 8
        assert (server_variate(state), weights.trainable) == pytest.approx((0.4, expected))
        assert metrics["train"]["rejected_clients"] == 1


@pytest.mark.slow
def test_the_variate_is_option_two_of_the_paper(scaffold):
    model = learning.Model(SLOPE.init, lambda w, b, mask, key: b["x"] * (w - b["x"]) ** 2 / 2)
    process = scaffold(model, optax.sgd(0.1), local_steps=4).for_population(3)
    x, c, own, curvature = 0.0, 0.0, np.zeros(3), np.array([1.0, 2.0, 3.0])
    cohorts, expected = [[0, 1], [2], [1, 2], [0, 2]], []
    for ids in cohorts:
        y, a = np.full(len(ids), x), curvature[ids]
        for _ in range(4):
            y -= 0.1 * (a * (y - a) - own[ids] + c)
        own[ids] += (x - y) / (4 * 0.1) - c
        x, c = y.mean(), own.mean()
        expected.append(x)
    assert trajectory(process, clients([1], [2], [3]), cohorts)[0] == pytest.approx(expected, 1e-5)


# One client with the loss w^2 / 2, and one with three examples of 4 (w - 1)^2 / 2.
QUADRATIC = learning.Model(SLOPE.init, lambda w, b, mask, key: b["a"] * (w - b["x"]) ** 2 / 2)
UNEQUAL = FederatedDataset.from_arrays({"a": [1.0, 4, 4, 4], "x": [0.0, 1, 1, 1]}, [0, 1, 1, 1])


@pytest.mark.parametrize(("weighting", "optimum"), [("uniform", 4 / 5), ("examples", 12 / 13)])
@pytest.mark.slow
def test_scaffold_reaches_the_optimum_of_unequal_quadratics_and_fed_avg_does_not(
    scaffold, weighting, optimum
):
    def last(process, cohorts):
        return trajectory(process.for_population(2), UNEQUAL, cohorts)[0][-1]

    settings = {"local_steps": 10, "client_weighting": weighting}
    process = scaffold(QUADRATIC, optax.sgd(0.05), variate_weighting=weighting, **settings)
    assert last(process, [[0, 1]] * 60) == pytest.approx(optimum, abs=1e-5)
    assert last(process, [[0], [1]] * 60) == pytest.approx(optimum, abs=1e-5)
    # FedAvg stops where the clients' moves, each a share of the way to its optimum, cancel.
    pulls = 1 - 0.95**10, (1 - 0.8**10) * (3 if weighting == "examples" else 1)
    drifted = last(learning.fed_avg(QUADRATIC, optax.sgd(0.05), **settings), [[0, 1]] * 60)
    assert drifted == pytest.approx(pulls[1] / sum(pulls), abs=1e-5)
    assert optimum - drifted > 0.05


@pytest.mark.slow
def test_simulate_sizes_the_tables_of_both_the_algorithm_and_the_aggregator(scaffold):
    feedback = aggregators.ErrorFeedbackFactory(aggregators.SignFactory(aggregators.MeanFactory()))
    process = scaffold(SLOPE, optax.sgd(1.0), aggregator=feedback)
    run = learning.simulate(
        process, clients([1], [2], [6]), rounds=1, clients_per_round=3, progress=False
    )
    assert plain(process.get_client_states(run.state)["variate"]) == [1, 2, 6]
    assert run.state["aggregator"]["residuals"].shape == (3,)


def test_a_hand_loop_is_told_to_size_the_table(scaffold):
    with pytest.raises(ValueError, match=r"for_population\(train.num_clients\)"):
        scaffold(SLOPE, optax.sgd(1.0)).initialize()


def test_a_table_that_cannot_fit_is_refused_with_its_size(scaffold):
    process = scaffold(learning.models.linear(999, 1000), optax.sgd(1.0))
    with pytest.raises(ValueError, match=r"400,000\.4 GB: 100,000,000 clients, with 4,000,004 b"):
        process.for_population(10**8)


def visit_counter(initialize_client=lambda weights: {"visits": 0}, aggregator=None):
    def count(state, own, weights, data):
        own = fc.federated_map(lambda own: dict(own, visits=own["visits"] + 1), own)
        sent = learning.ClientResult(weights.trainable, fc.federated_value(1.0, fc.CLIENTS))
        return fc.MeasuredProcessOutput(state, (sent, own), ())

    return learning.compose(
        learning.Broadcaster(),
        learning.stateful_client_work(SLOPE, count, initialize_client),
        aggregator or aggregators.MeanFactory(),
        learning.optimizer_finalizer(optax.sgd(1.0)),
    )


def test_state_follows_a_client_by_id(executor):
    data = FederatedDataset.from_arrays({"x": np.zeros(5)}, list("edcba"))
    process = visit_counter().for_population(data.num_clients)
    state = process.initialize()
    for ids in ("ab", "ca", "a"):
        state, _ = process.next(state, data.cohort(list(ids), capacity=4))
    visits = dict(zip(data.client_ids, process.get_client_states(state)["visits"], strict=True))
    assert plain(visits) == {"a": 3, "b": 1, "c": 1, "d": 0, "e": 0}
    with pytest.raises(ValueError, match="duplicate client ids"):
        process.next(state, data.cohort(["a", "a"], capacity=4))


def test_each_client_gets_a_key_of_its_own():
    process = visit_counter(lambda weights: {"visits": 0, "key": jax.random.key(0)})
    process = process.for_population(4)
    keys = [process.get_client_states(process.initialize(seed))["key"] for seed in (0, 1)]
    assert len(np.unique(jax.random.key_data(jnp.concatenate(keys)), axis=0)) == 8


def test_no_epsilon_is_reported_for_clients_that_keep_state():
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1, 1, 1)
    with pytest.raises(ValueError, match="No epsilon holds for this algorithm"):
        learning.simulate(
            visit_counter(aggregator=private),
            clients([1]),
            rounds=1,
            clients_per_round=1,
            delta=0.1,
        )


def test_work_that_forgets_the_clients_state_is_explained():
    def forgetful(state, own, weights, data):
        return fc.MeasuredProcessOutput(state, learning.ClientResult(own, own), ())

    work = learning.stateful_client_work(SLOPE, forgetful, lambda weights: 0.0)
    finalizer = learning.optimizer_finalizer(optax.sgd(1.0))
    process = learning.compose(learning.Broadcaster(), work, aggregators.MeanFactory(), finalizer)
    with pytest.raises(TypeError, match="must be a pair"):
        one_round(process.for_population(1), clients([1]))


def test_clients_without_state_have_no_table():
    with pytest.raises(ValueError, match="keep no state"):
        learning.fed_avg(SLOPE, optax.sgd(1.0)).get_client_states({})
    with pytest.raises(ValueError, match="at least one array"):
        visit_counter(lambda weights: ()).for_population(3)
