"""FedBuff, and the parts on which anyone can write an asynchronous algorithm."""

import functools
import math
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_support import SLOPE, clients
from clock_support import RATE, local_sgd, population, times, weights
from run_support import MODEL, ONE_DEVICE, TRAIN, assert_same_run, bits, fed_avg, simulate

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.aggregators.privacy import DPSGD
from fedjax_core.learning import System
from fedjax_core.learning._runs._loop import Plan, drive
from fedjax_core.learning._runs._samplers import CohortSource

SECONDS = [2, 3, 20, 7, 4]
HALVES = [0.5**age for age in range(20)]
THREE = population(range(3))


def fed_buff(size=2, model=MODEL, **settings):
    return learning.fed_buff(model, optax.sgd(RATE), buffer_size=size, shuffle=False, **settings)


shared = functools.cache(fed_buff)


def in_turn(number, generator):
    """The order in which idle clients are started, during this round."""
    return np.roll(range(5), number)


def plain_loop(rounds, seconds, places, size, step, deadline=math.inf):
    """One second after another. `step(w, buffer)` gets each update's client, start and age."""
    w, working, buffer, log = np.zeros(2), {}, [], []
    for now in range(10_000):
        for client in sorted(c for c in working if working[c][0] == now):
            _, start, version = working.pop(client)
            buffer += [(client, start, len(log) - version)] * (seconds[client] <= deadline)
            if len(buffer) == size:
                w = step(w, buffer)
                log.append((now, [x[0] for x in buffer], [x[2] for x in buffer]))
                buffer = []
            if len(log) == rounds:
                return w, log
        for client in in_turn(len(log) + 1, None).tolist():
            if client not in working and len(working) < places:
                working[client] = now + min(seconds[client], deadline), w, len(log)


def buffered_step(w, buffer, rule=np.mean, staleness=lambda age: (1 + age) ** -0.5):
    return w - rule([staleness(age) * (x - local_sgd(x, i)) for i, x, age in buffer], 0)


def assert_equals_loop(run, w, log):
    np.testing.assert_allclose(weights(run), w, 1e-5, 1e-6)
    when, cohorts, ages = map(list, zip(*log, strict=True))
    assert (times(run), run.cohorts) == (when, cohorts)
    assert list(run.history["clock/mean_age"].values()) == list(map(np.mean, ages))
    assert list(run.history["clock/max_age"].values()) == list(map(max, ages))


def run_in_turn(rounds, process, system, places=3, **settings):
    settings |= {"clients_per_round": places, "sampling": in_turn}
    return simulate(rounds, process, system=system, **settings)


@pytest.mark.slow
def test_fed_buff_equals_a_plain_loop_under_each_executor(executor):
    run = run_in_turn(6, shared(), System(SECONDS), executor=executor)
    assert_equals_loop(run, *plain_loop(6, SECONDS, 3, 2, buffered_step))


@pytest.mark.parametrize("seed", range(12))
def test_random_durations_with_many_ties_equal_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    seconds, places = [1, *random.integers(1, 6, 4).tolist()], int(random.integers(1, 6))
    deadline = 4 if seed % 2 and places > seconds.count(5) else None  # Or only the late might work.
    run = run_in_turn(15, shared(), System(seconds, deadline=deadline), places)
    expected = plain_loop(15, seconds, places, 2, buffered_step, deadline or math.inf)
    assert_equals_loop(run, *expected)


def test_three_clients_of_2_3_and_20_seconds_first_step_at_3():
    run = simulate(3, shared(2, SLOPE), THREE, clients_per_round=3, system=System([2, 3, 20]))
    assert times(run) == [3, 6, 8]
    assert run.cohorts == [[0, 1], [0, 0], [1, 0]]
    # Each update is 0.1. Their ages are (0, 0), (1, 0) and (1, 0).
    assert run.state["model_weights"].trainable == pytest.approx(-0.1 - 0.1 * (1 + 0.5**0.5))


def test_buffers_that_fill_at_one_instant_are_steps_of_their_own():
    run = simulate(6, shared(1, SLOPE), THREE, clients_per_round=3, system=System(5))
    assert (times(run), run.cohorts) == ([5, 5, 5, 10, 10, 10], [[0], [1], [2]] * 2)
    assert list(run.history["clock/max_age"].values()) == [0, 1, 2] * 2


def test_with_equal_durations_and_a_buffer_of_all_it_is_uniform_fed_avg():
    settings = {"batch_size": 2, "server_optimizer": optax.sgd(1.0, 0.5)}
    buffered = learning.fed_buff(MODEL, optax.sgd(RATE), buffer_size=2, **settings)
    usual = learning.fed_avg(MODEL, optax.sgd(RATE), client_weighting="uniform", **settings)
    run, expected = simulate(5, buffered, seed=3), simulate(5, usual, seed=3)
    np.testing.assert_allclose(weights(run), weights(expected), 1e-5)
    assert run.cohorts == list(map(sorted, expected.cohorts))
    assert times(run) == [1, 2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize(
    "staleness",
    [
        lambda age: 2**-age,
        lambda age: 1 / math.sqrt(1 + age) if age < 3 else 0.0,
        HALVES.__getitem__,
    ],
    ids=["traced", "python", "listed"],
)
def test_it_takes_any_staleness_and_a_robust_rule(staleness):
    process = fed_buff(3, staleness=staleness, aggregator=aggregators.MedianFactory())
    step = functools.partial(buffered_step, rule=np.median, staleness=staleness)
    run = run_in_turn(10, process, System(SECONDS), 4)
    assert_equals_loop(run, *plain_loop(10, SECONDS, 4, 3, step))


def test_fed_async_on_the_public_parts_equals_a_plain_loop():
    def client_step(client):
        trained, share = client.train(optax.sgd(RATE)), 0.6 / (1 + client.age)
        return trained.send(optax.tree.scale(share, trained.weights.trainable), direct=share)

    def server_step(server):
        inputs = fc.federated_mean(server.direct), server.trainable, server.aggregate
        update = fc.federated_map(lambda a, w, x: optax.tree.sub(optax.tree.scale(a, w), x), inputs)
        return {}, update

    def mix(w, buffer):
        ((client, start, age),) = buffer
        return w + 0.6 / (1 + age) * (local_sgd(start, client) - w)

    work = learning.local_training(MODEL, None, client_step=client_step, server_step=server_step)
    process = learning.compose(learning.asynchronous_broadcaster(1), work, None, None)
    run = run_in_turn(12, process, System(SECONDS))
    assert_equals_loop(run, *plain_loop(12, SECONDS, 3, 1, mix))


def test_each_visit_has_its_own_key_and_the_round_in_which_it_started():
    def client_step(client):
        seen = jax.random.uniform(client.key), client.round
        return client.gradient().send(direct=seen)

    def server_step(server):
        ends = fc.federated_min(server.direct), fc.federated_max(server.direct)
        return {"ends": ends}, server.aggregate

    zeros = jnp.float32(0), jnp.int32(0)
    steps = {"client_step": client_step, "server_step": server_step}
    work = learning.local_training(
        SLOPE, None, initialize=lambda *_: {"ends": (zeros,) * 2}, **steps
    )
    process = learning.compose(learning.asynchronous_broadcaster(2), work, None, None)
    run = simulate(2, process, THREE, clients_per_round=3, system=System([2, 3, 20]))
    least, most = run.state["client_work"]["ends"]
    assert run.cohorts[1] == [0, 0] and least[0] < most[0] and (least[1], most[1]) == (0, 1)


@pytest.mark.slow
def test_a_client_starts_from_the_version_as_the_broadcaster_sent_it():
    def rounded(state, weights):
        weights = fc.federated_map(lambda w: jax.tree.map(lambda x: jnp.round(x, 1), w), weights)
        return fc.MeasuredProcessOutput(state, fc.federated_broadcast(weights), ())

    def step(w, buffer):
        return buffered_step(w, [(i, start.round(1), age) for i, start, age in buffer])

    run = run_in_turn(8, fed_buff(broadcaster=learning.Broadcaster(rounded)), System(SECONDS))
    assert_equals_loop(run, *plain_loop(8, SECONDS, 3, 2, step))


@pytest.mark.slow
def test_a_late_client_sends_partial_work_at_its_deadline():
    system = System([1, 8, 1, 1, 1], [False, True, False, False, False], 4, stragglers="partial")
    run = simulate(2, fed_buff(1, batch_size=1), system=system)
    np.testing.assert_allclose(
        weights(run), local_sgd(local_sgd(np.zeros(2), 1, 1, share=0.5), 1, 1, share=0.5), 1e-5
    )
    assert times(run) == [4, 8]


@pytest.mark.parametrize("sampling", ["uniform", "poisson", "size_weighted"])
def test_as_many_clients_as_asked_are_at_work_and_none_twice(sampling):
    starts = []

    def duration(client, time, generator):
        starts.append((client, time, time + (seconds := generator.exponential())))
        return seconds

    settings = {"clients_per_round": 4, "sampling": sampling, "system": System(duration)}
    simulate(40, shared(2, SLOPE), population(range(30)), **settings)
    at_work = [[c for c, start, end in starts if start <= t < end] for _, t, _ in starts]
    assert all(len(set(clients)) == len(clients) <= 4 for clients in at_work)
    assert np.mean(list(map(len, at_work))) > (3.9 if sampling == "poisson" else 3.999)


def test_open_places_are_filled_as_clients_become_available():
    system = System([100, 1, 1], lambda client, time: client == 0 or (client, time) == (1, 7))
    run = simulate(1, shared(1, SLOPE), THREE, clients_per_round=3, system=system)
    assert (times(run), run.cohorts) == ([8], [[1]])


@pytest.mark.slow
def test_with_a_table_by_client_nobody_is_twice_in_a_buffer():
    keeping = aggregators.ErrorFeedbackFactory(aggregators.TopKFactory(1))
    process = fed_buff(2, SLOPE, aggregator=keeping)
    run = simulate(3, process, THREE, clients_per_round=3, system=System([2, 3, 20]))
    assert (times(run), run.cohorts) == ([3, 6, 9], [[0, 1]] * 3)


@pytest.mark.slow
def test_local_weights_equal_a_plain_loop():
    def loss(w, batch, mask, key):
        return (w["shared"] + w["own"] - batch["x"]) ** 2 / 2

    model = learning.Model(lambda key: {"shared": 0.0, "own": 0.0}, loss)
    process = fed_buff(2, model, local="own").for_population(data := clients([1], [2], [4]))
    run = simulate(4, process, data, clients_per_round=3, system=System([2, 3, 7]))
    # Pairs of a client and its version. Client 0 waits in the buffer from 2 to 3, and from 5 to 6.
    buffers = [[(0, 0), (1, 0)], [(0, 1), (1, 1)], [(2, 0), (0, 2)], [(1, 2), (0, 3)]]
    assert (times(run), run.cohorts) == ([3, 6, 8, 10], [[i for i, _ in x] for x in buffers])
    versions, own = [0.0], np.zeros(3)
    for now, buffer in enumerate(buffers):
        versions.append(versions[-1])
        for client, start in buffer:
            step = RATE * (versions[start] + own[client] - 2**client)
            own[client] -= step
            versions[-1] -= step * (1 + now - start) ** -0.5 / 2
    for client in range(3):
        found = process.get_model_weights(run.state, client=client).trainable
        assert found == pytest.approx({"shared": versions[-1], "own": own[client]}, 1e-5)


def test_memory_follows_the_versions_in_use_and_not_their_age_or_the_population():
    def versions(count, system, places):
        data = population(range(count))
        run = simulate(40, shared(2, SLOPE), data, clients_per_round=places, system=system)
        (table,) = jax.tree.leaves(run.state["broadcaster"])
        return len(table), max(run.history["clock/versions"].values())

    assert versions(3, System([1, 1, 1000]), 3) == (2, 2)
    # Twenty clients that arrive together start from one version, and meanwhile the server has one.
    assert versions(3000, System(1), 20) == (2, 2)


def test_it_resumes_to_the_same_bits_and_notices_another_staleness(tmp_path):
    settings = {"clients_per_round": 4, "system": System(SECONDS), "client_dropout": 0.2}
    for rounds in 1, 4, 14:
        resumed = simulate(rounds, shared(), checkpoint_dir=tmp_path, **settings)
    assert_same_run(resumed, simulate(14, shared(), **settings))
    with pytest.raises(ValueError, match="`staleness` has changed"):
        simulate(
            15, fed_buff(staleness=lambda age: 1 / (1 + age)), checkpoint_dir=tmp_path, **settings
        )


@pytest.mark.filterwarnings("ignore:Resuming the checkpoint")
def test_a_stored_run_goes_on_from_the_versions_in_its_table(tmp_path):
    """The planner must put each version in the row that it had when this file was written."""
    shutil.copytree(Path(__file__).with_name("asynchronous"), tmp_path, dirs_exist_ok=True)
    run = run_in_turn(16, shared(), System(SECONDS), 4, checkpoint_dir=tmp_path)
    assert_equals_loop(run, *plain_loop(16, SECONDS, 4, 2, buffered_step))


def test_after_an_allowed_change_all_clients_start_afresh(tmp_path):
    def run(rounds, seconds, **more):
        settings = {"clients_per_round": 3, "system": System(seconds), "checkpoint_dir": tmp_path}
        return simulate(rounds, shared(2, SLOPE), THREE, **settings, **more)

    run(2, [2, 3, 20])
    run(3, [2, 3, 30], allow_changes=True)
    resumed = run(5, [2, 3, 30])
    assert times(resumed) == [3, 6, 6 + 3, 6 + 6, 6 + 8]
    assert resumed.history[2]["clock"]["max_age"] == 0


def test_a_run_can_start_from_the_last_state_of_another():
    first = run_in_turn(8, shared(), System(SECONDS))
    run = simulate(1, shared(), initial_state=first.state, sampling=[[0, 1]])
    start = np.array(weights(first), float)
    expected = buffered_step(start, [(0, start, 0), (1, start, 0)])
    np.testing.assert_allclose(weights(run), expected, 1e-5)


@pytest.mark.slow
def test_data_on_the_host_gives_the_same_run():
    settings = {"clients_per_round": 4, "system": System(SECONDS)}
    on_host = simulate(9, shared(), TRAIN.keep_on("host"), **settings)
    np.testing.assert_allclose(weights(on_host), weights(simulate(9, shared(), **settings)), 1e-6)


@pytest.mark.parametrize(
    ("system", "settings", "message"),
    [
        (System(1, False), {}, "never fill: no client is `available`"),
        (System(math.inf), {}, "never fill: the `duration` of every available client is inf"),
        (System([1, 5, 5], [0, 1, 1], 4), {}, "never fill: .* is above the `deadline`"),
        (System(lambda client: 5, None, 4), {}, "never fill: .* in a row missed the `deadline`"),
        (System(lambda client: math.inf), {}, "never fill: every client at work has an infinite"),
        (System(1, lambda client, time: time < 1), {}, "never fill in round 2: no client is at"),
        (System(1), {"sampling": [[], []]}, "never fill: no client is at work"),
        (System(1, [1, 0, 0]), {"sampling": learning.MinSeparation(1)}, "Lower `buffer_size`"),
        (System(1, over_selection=2), {}, "`over_selection` is for synchronous rounds"),
    ],
)
def test_a_buffer_that_can_never_fill_is_refused_with_the_cause(system, settings, message):
    with pytest.raises(ValueError, match=message):
        simulate(2, shared(2, SLOPE), THREE, clients_per_round=3, system=system, **settings)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="`buffer_size` must be at least 1"):
        fed_buff(0)
    with pytest.raises(ValueError, match="cannot take `sparse`"):
        fed_buff(sparse={"w": 1})
    with pytest.raises(TypeError, match="`staleness` must be a function"):
        fed_buff(staleness=0.5)
    with pytest.raises(TypeError, match="`staleness` must give one number"):
        fed_buff(staleness=lambda age: jnp.ones(2))
    with pytest.raises(TypeError, match="asynchronous algorithm needs `clients_per_round`"):
        simulate(1, shared(), clients_per_round=None, sampling=in_turn)
    work = learning.local_training(MODEL, optax.sgd(1), shared=lambda state: ())
    with pytest.raises(ValueError, match="cannot use `shared`"):
        simulate(1, learning.compose(learning.asynchronous_broadcaster(2), work, None, None))


def test_a_rule_that_needs_a_larger_buffer_is_refused_before_the_model_is_traced():
    def loss(*_):
        raise AssertionError

    model = learning.Model(lambda key: 0.0, loss)
    process = fed_buff(2, model, aggregator=aggregators.TrimmedMeanFactory(f=1))
    with pytest.raises(ValueError, match="needs at least 3 clients, but a round has 2"):
        simulate(1, process, clients_per_round=5)


def test_a_driver_without_a_clock_refuses_it():
    with pytest.raises(ValueError, match="needs the clock"):
        drive(Plan(shared(), CohortSource(TRAIN, 2, "uniform", 0), 1, shared().initialize()))


def test_its_epsilon_counts_the_visits_and_refuses_a_client_twice_in_a_buffer():
    noisy = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2.0, 2, 1.0)
    process = fed_buff(2, SLOPE, aggregator=noisy)
    settings = {"clients_per_round": 3, "system": System([2, 3, 20]), "delta": 1e-5}
    with pytest.raises(ValueError, match=r"round 2 names a client twice.*MinSeparation\(1\)"):
        simulate(4, process, THREE, **settings)
    run = simulate(4, process, THREE, sampling=learning.MinSeparation(1), **settings)
    assert run.cohorts == [[0, 1]] * 4
    # Four releases at multiplier 2 are one at multiplier 1, whose epsilon is 4.377.
    assert list(run.epsilon_by_client.values()) == pytest.approx([4.377, 4.377, 0], abs=0.01)


@pytest.mark.slow
def test_under_dp_sgd_each_visit_spends_what_it_does_in_fed_avg():
    private = {"local_steps": 2, "example_privacy": DPSGD(1.0, 1.0), "batch_size": 2}
    once = learning.MinSeparation(1)
    settings = {"clients_per_round": 4, "sampling": once, "system": System(SECONDS)}
    run = simulate(5, fed_buff(**private), delta=1e-5, **settings)
    usual = simulate(5, fed_avg(**private), sampling=list(run.cohorts), delta=1e-5)
    assert dict(run.epsilon_by_client) == dict(usual.epsilon_by_client)


@pytest.mark.slow
@pytest.mark.parametrize("runs_at_once", [1, 2])
def test_a_sweep_of_it_equals_the_plain_loops_and_resumes(runs_at_once, tmp_path):
    def sweep(rounds, **more):
        return learning.sweep(
            lambda power: fed_buff(staleness=lambda age: (1 + age) ** -power),
            TRAIN,
            rounds=rounds,
            clients_per_round=3,
            settings={"power": [0.5, 2]},
            sampling=in_turn,
            system=System(SECONDS),
            runs_at_once=runs_at_once,
            executor=ONE_DEVICE,
            progress=False,
            **more,
        )

    sweep(3, checkpoint_dir=tmp_path)
    runs = sweep(9, checkpoint_dir=tmp_path)
    for run, power, row in zip(runs, [0.5, 2], runs.table, strict=True):
        step = functools.partial(buffered_step, staleness=lambda age, p=power: (1 + age) ** -p)
        assert_equals_loop(run, *plain_loop(9, SECONDS, 3, 2, step))
        assert row["time"] == times(run)[-1]
    assert bits(runs[1].state) == bits(sweep(9)[1].state)
