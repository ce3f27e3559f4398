"""Synchronous rounds on a simulated clock."""

import math
from collections import Counter
from fractions import Fraction

import numpy as np
import optax
import pytest
from clock_support import COUNTING, RATE, local_sgd, population, times, weights
from run_support import MODEL, TRAIN, assert_same_run, bits, fed_avg, simulate

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.aggregators.privacy import DPSGD
from fedjax_core.learning import System

SECONDS = [2, 3, 20, 7, 15]
THREE, FORTY = population("abc"), population(range(40))
NOISY = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2.0, 2, 1.0)
PRIVATE = fed_avg(aggregator=NOISY)


def count(rounds, system, data=THREE, size=3, **settings):
    return simulate(rounds, COUNTING, data, clients_per_round=size, system=system, **settings)


@pytest.mark.parametrize(
    "duration",
    [
        [2, 3, 20],
        {"c": 20, "a": 2, "b": 3, "stranger": 1},
        {"a": 2, "b": 3, "c": 20}.get,
        lambda client, time: {"a": 2, "b": 3, "c": 20}[client],
    ],
)
def test_a_round_lasts_as_long_as_its_slowest_client(duration):
    run = count(4, System(duration), sampling=[["a", "b"], ["c", "a"], [], ["a"]])
    assert times(run) == [3, 23, 23, 25]
    assert list(run.history["metrics/time"].values()) == [2, 2, 0, 1]  # The process's own.


def test_a_duration_may_follow_the_time_and_the_seed():
    assert times(count(3, System(lambda client, time: time + 1))) == [1, 3, 7]
    random = System(lambda client, time, generator: generator.exponential())
    first, again, other = (times(count(3, random, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("sampling", ["uniform", "poisson", learning.MinSeparation(2)])
def test_durations_alone_change_nothing_but_the_history(sampling):
    settings = {"sampling": sampling, "client_dropout": 0.2}
    timed, plain = simulate(6, system=System(SECONDS), **settings), simulate(6, **settings)
    assert (timed.cohorts, bits(timed.state)) == (plain.cohorts, bits(plain.state))
    slowest = [max((SECONDS[i] for i in ids), default=0) for ids in plain.cohorts]
    assert times(timed) == np.cumsum(slowest).tolist()
    assert "time" not in plain.history.columns


@pytest.mark.parametrize(("stragglers", "first"), [("drop", 3), ("wait", 5)])
def test_a_client_that_misses_the_deadline_does_not_count(stragglers, first):
    system = System([2, 3, math.inf], deadline=5, stragglers=stragglers)
    run = count(3, system, sampling=[["c", "b", "a"], ["c"], ["a"]])
    assert run.cohorts == [["b", "a"], [], ["a"]]
    assert times(run) == [first, first + 5, first + 7]
    assert list(run.history["clock/stragglers"].values()) == [1, 1, 0]


def test_a_client_that_ends_at_the_deadline_counts():
    assert sorted(count(1, System([2, 3, 20], deadline=3)).cohorts[0]) == ["a", "b"]


def test_over_selection_counts_the_first_to_finish():
    seconds = np.random.default_rng(0).permutation(40) + 1.0
    invited = count(5, None, FORTY, 11).cohorts  # 10 * 1.1 is above 11 in floating point.
    run = count(5, System(seconds, over_selection=1.1), FORTY, 10)
    first = [sorted(ids, key=seconds.__getitem__)[:10] for ids in invited]
    assert list(map(sorted, run.cohorts)) == list(map(sorted, first))
    assert times(run) == np.cumsum([seconds[ids[-1]] for ids in first]).tolist()


def test_over_selection_favours_no_client_among_equals():
    run = count(300, System(1, over_selection=100), size=1)
    assert min(Counter(ids[0] for ids in run.cohorts).values()) > 70


@pytest.mark.filterwarnings("ignore:1 of 4 rounds left")
@pytest.mark.parametrize("stragglers", ["drop", "partial"])
def test_stragglers_equal_a_plain_loop_of_fed_prox(stragglers):
    process = learning.fed_prox(
        MODEL, optax.sgd(RATE), proximal_strength=0.5, batch_size=3, epochs=2, shuffle=False
    )
    invited = [[0, 2, 4], [4, 3, 1], [2, 3], [1, 4, 0]]
    system = System(SECONDS, deadline=5, stragglers=stragglers)
    settings = {"clients_per_round": 3, "sampling": invited, "executor": fc.Executor(2, devices=2)}
    run = simulate(4, process, system=system, **settings)

    w = np.zeros(2)
    for ids in invited:
        if ids := [i for i in ids if stragglers == "partial" or SECONDS[i] <= 5]:
            ends = [local_sgd(w, i, 3, 2, min(1, Fraction(5, SECONDS[i])), 0.5) for i in ids]
            w = np.average(ends, 0, [2**i for i in ids])
    np.testing.assert_allclose(weights(run), w, 1e-5)
    assert times(run) == ([5, 10, 15, 20] if stragglers == "partial" else [2, 5, 10, 13])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:1 of 4 rounds left")
@pytest.mark.parametrize("privacy", [None, DPSGD(1.0, 1.0)])
def test_partial_work_is_a_share_of_local_steps_and_at_least_one(privacy):
    system = System([1, 15, 1000, math.inf, 1], deadline=5, stragglers="partial")
    process = fed_avg(local_steps=6, example_privacy=privacy)
    run = simulate(4, process, clients_per_round=1, sampling=[[0], [1], [2], [3]], system=system)
    assert list(run.history["train/num_batches"].values()) == [6, 2, 1, 0]


@pytest.mark.parametrize("sampling", ["uniform", "size_weighted", learning.MinSeparation(2)])
def test_a_full_cohort_is_drawn_evenly_from_those_who_are_available(sampling):
    system = System(1, lambda client, time: client % 4 == time // 50)
    run = count(200, system, FORTY, sampling=sampling)
    for number, ids in enumerate(run.cohorts):
        assert len(set(ids)) == 3 and {i % 4 for i in ids} == {number // 50}
    visits = Counter(i for ids in run.cohorts for i in ids)
    assert len(visits) == 40 and 5 < min(visits.values()) <= max(visits.values()) < 27


def test_other_samplers_lose_the_clients_that_are_not_available():
    system = System(1, [True, False, True])
    assert count(2, system, sampling=[["a", "b"], ["b"]]).cohorts == [["a"], []]
    assert sorted(count(1, system).cohorts[0]) == ["a", "c"]


def test_the_server_waits_until_somebody_is_available():
    system = System(2, lambda client, time: client == "b" and time % 10 >= 7)
    run = count(3, system)
    assert (times(run), run.cohorts) == ([9, 11, 19], [["b"]] * 3)


def test_the_ready_made_system_is_log_normal_and_has_a_daily_cycle():
    data = population(range(4000))
    system = System.log_normal(data, median=30, sigma=0.5, online=0.25, deadline=9)
    logarithms = np.log(system.duration / 30)
    assert (logarithms.mean(), logarithms.std()) == pytest.approx((0, 0.5), abs=0.03)
    online = np.array([[system.available(i, 3600 * h) for h in range(48)] for i in range(4000)])
    assert (online[:, :24] == online[:, 24:]).all() and (online.sum(1) == 12).all()
    # Within three hours of a middle whose deviation is four hours, and beyond nine.
    assert online[:, [0, 12]].mean(0) == pytest.approx([0.547, 0.024], abs=0.025)
    assert system.deadline == 9 and System.log_normal(data, online=1).available is None


@pytest.mark.parametrize(
    ("system", "error", "message"),
    [
        (lambda: System([1, -2, 3]), ValueError, "`duration` is negative, -2, at position 1"),
        (lambda: System({"a": math.nan}), ValueError, "`duration` is NaN for client 'a'"),
        (lambda: System(lambda client: -1), ValueError, "negative, -1, for client '"),
        (lambda: System([1, 2]), ValueError, "length 2, but the data has 3 clients"),
        (lambda: System({"a": 1, "b": 1}), ValueError, "lacks 1 of the 3 clients, such as 'c'"),
        (lambda: System("slow"), TypeError, "must give seconds"),
        (lambda: System(lambda client: [1, 2]), TypeError, "must give seconds"),
        (lambda: System(lambda: 1), TypeError, r"must take \(client\) or"),
        (lambda: System(1, lambda time: True), TypeError, r"must take \(client, time\)"),
        (lambda: System(1, [0.5, 1, 1]), TypeError, "must give a boolean"),
        (lambda: System(1, [0, 2, 1]), ValueError, "True or False, but is 2"),
        (lambda: System(1, [True]), ValueError, "`available` has the length 1"),
        (lambda: System(1, False), ValueError, "never start: no client is `available`"),
        (lambda: System(1, lambda client, time: time < 1), ValueError, "Round 2 can never start"),
        (lambda: System(math.inf), ValueError, "would never end"),
        (lambda: System(1, deadline=math.nan), ValueError, "`deadline` must be positive"),
        (lambda: System(1, over_selection=0.3), ValueError, "must be at least 1"),
        (lambda: System(1, stragglers="partial"), ValueError, "needs a `deadline`"),
        (lambda: System(1, None, 1, stragglers="late"), ValueError, "'drop', 'wait' or"),
        (lambda: System(1, None, 1, stragglers="partial"), ValueError, "can stop early"),
        (lambda: System.log_normal(population("xyz")), ValueError, "made for other data"),
        (lambda: [1, 2, 3], TypeError, "`system` must be a System"),
    ],
)
def test_a_bad_system_is_refused_with_its_cause(system, error, message):
    with pytest.raises(error, match=message):
        count(2, system())


def test_a_run_on_a_clock_resumes_to_the_same_bits(tmp_path):
    system = System(
        lambda client, time, generator: generator.exponential(SECONDS[client]),
        lambda client, time: (client + time // 4) % 3 > 0,
        6,
        stragglers="partial",
        over_selection=1.5,
    )
    process = fed_avg(batch_size=2)
    simulate(3, process, system=system, checkpoint_dir=tmp_path)
    resumed = simulate(7, process, system=system, checkpoint_dir=tmp_path)
    assert_same_run(resumed, simulate(7, process, system=system))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (System([2, 3, 4]), System([2, 3, 5]), "`system.duration` was"),
        (System(4), System(5, deadline=9), "`system.deadline` was None"),
        (System(lambda client: 4), System(lambda client: 5), "gives other times"),
    ],
)
def test_a_changed_system_is_noticed_and_may_be_allowed(first, second, message, tmp_path):
    count(2, first, checkpoint_dir=tmp_path)
    for other, text in (second, message), (None, "`system.duration` was"):
        with pytest.raises(ValueError, match=text):
            count(3, other, checkpoint_dir=tmp_path)
    count(3, second, checkpoint_dir=tmp_path, allow_changes=True)
    assert times(count(4, second, checkpoint_dir=tmp_path)) == [4, 8, 13, 18]


def test_a_system_that_only_keeps_time_keeps_the_epsilon():
    settings = {"sampling": "poisson", "delta": 1e-5}
    run = simulate(2, PRIVATE, system=System(SECONDS), **settings)
    assert run.history["epsilon"] == simulate(2, PRIVATE, **settings).history["epsilon"]
    assert "simulated time can tell who took part" in run.privacy


@pytest.mark.parametrize(
    "system",
    [
        System(1, [True, True, False, False, False]),
        System(SECONDS, over_selection=2.5),
        System(SECONDS, deadline=5, over_selection=2.5),
    ],
)
def test_a_system_that_picks_the_same_clients_earns_no_credit_for_sampling(system):
    run = simulate(4, PRIVATE, system=system, delta=1e-5)
    assert all(sorted(ids) == [0, 1] for ids in run.cohorts)
    # Four releases at multiplier 2 are one at multiplier 1, whose epsilon is 4.377.
    assert run.history[-1]["epsilon"] == pytest.approx(4.377, abs=0.01)
    assert run.epsilon_by_client[4] == 0 and "no credit for sampling" in run.privacy


def test_a_sampler_that_reads_the_data_has_no_epsilon_under_a_deadline():
    class Largest(learning.Sampler):
        def sample(self, context):
            return context.data.client_ids[np.argsort(context.data.sizes)[-2:]]

        def accountant(self, aggregator, population, clients_per_round):
            return aggregators.PrivacyAccountant(aggregator)

    with pytest.raises(ValueError, match=r"No epsilon holds.*data\.sizes"):
        simulate(2, PRIVATE, sampling=Largest(), system=System(1, deadline=2), delta=1e-5)


def test_the_time_to_a_target_is_that_of_the_first_round_that_measured_it():
    accuracies = [{}, {"eval": {"accuracy": 0.5}}, {}, {"eval": {"accuracy": 0.9}}]
    history = learning.History(
        {"round": n, "time": 10.0 * n, "loss": 1 / n, "gap": n, **x}
        for n, x in enumerate(accuracies, 1)
    )
    assert [history.time_to("eval/accuracy", x) for x in (0.5, 0.6, 0.95)] == [20, 40, None]
    assert history.time_to("loss", 0.4) == history.time_to("gap", 3, higher_is_better=True) == 30
    with pytest.raises(ValueError, match="which way"):
        history.time_to("gap", 1)
    with pytest.raises(KeyError, match="Give `simulate` a `system`"):
        simulate(1).history.time_to("train/loss", 1)


def test_a_plot_can_have_time_as_its_axis():
    from matplotlib.figure import Figure

    run = simulate(4, system=System(3), eval_data=TRAIN, eval_every=2)
    ax = Figure().add_subplot()
    run.history.plot("train/loss", "eval/loss", ax=ax, x="time")
    assert [list(line.get_xdata()) for line in ax.lines] == [[3, 6, 9, 12], [6, 12]]
    assert ax.get_xlabel() == "time"
