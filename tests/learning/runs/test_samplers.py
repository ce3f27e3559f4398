"""Samplers as objects, and the record of a run's cohorts."""

import itertools
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from run_support import TRAIN, assert_same_run, private_fed_adam, simulate

from fedjax_core import aggregators, learning

pytestmark = [
    pytest.mark.usefixtures("one_device"),
    pytest.mark.filterwarnings("ignore:.* rounds left the model unchanged"),
]


class Rested(learning.Sampler):
    """Draws among the clients that took no part in the latest rounds."""

    def __init__(self, rounds):
        self.rounds = rounds

    def sample(self, context):
        assert len(context.earlier) == context.round - 1
        tired = [i for ids in context.earlier[-self.rounds :] for i in ids]
        rested = np.setdiff1d(context.data.client_ids, tired)
        return context.generator.choice(rested, context.clients_per_round, replace=False)


@pytest.mark.slow
def test_the_example_keeps_to_its_zones_and_gets_the_epsilon_that_it_declares():
    run = runpy.run_path(str(Path(__file__).parents[3] / "examples/own_sampler.py"))["main"]()

    zones = [{i % 4 for i in cohort} for cohort in run.cohorts]
    assert zones == [{1}, {2}, {3}, {0}] * 2
    expected = aggregators.epsilon(noise_multiplier=2, sampling_rate=0.5, rounds=8, delta=1e-5)
    assert run.history[-1]["epsilon"] == expected


@pytest.mark.parametrize("place", ["device", "host"])
@pytest.mark.parametrize("sampling", ["uniform", "poisson", "size_weighted", Rested(1)], ids=str)
def test_the_recorded_cohorts_are_those_that_trained(sampling, place):
    stop = [lambda record, state: record["round"] == 12]
    settings = {"client_dropout": 0.3, "callbacks": stop, "callback_every": 12}

    run = simulate(10**9, train=TRAIN.keep_on(place), sampling=sampling, **settings)

    # Client `i` holds 2**i examples.
    examples = [sum(2**i for i in cohort) for cohort in run.cohorts]
    assert examples == list(run.history["train/num_examples"].values())
    assert len(examples) == 12 and run.cohorts[-1] == run.cohorts[11]


@pytest.mark.parametrize(
    ("sampling", "released"),
    [
        ("uniform", [[0, 3], [3, 1], [4, 3], [1, 2]]),
        ("poisson", [[2, 1, 4], [3], [3], [0]]),
        ("size_weighted", [[2, 4], [4, 3], [4, 3], [4, 3]]),
    ],
)
def test_the_names_draw_the_cohorts_of_release_33efbc1(sampling, released):
    assert simulate(4, sampling=sampling, seed=5, client_dropout=0.2).cohorts == released


def test_a_runs_cohorts_can_be_run_again():
    run = simulate(6, client_dropout=0.3)

    assert_same_run(simulate(6, sampling=run.cohorts), run)


def test_a_sampler_sees_the_earlier_cohorts_across_a_resume(tmp_path):
    settings = {"sampling": Rested(3), "clients_per_round": 1}

    simulate(5, checkpoint_dir=tmp_path, **settings)
    run = simulate(12, checkpoint_dir=tmp_path, **settings)

    assert_same_run(run, simulate(12, **settings))
    assert all(len({ids[0] for ids in run.cohorts[i : i + 4]}) == 4 for i in range(9))


def test_a_samplers_arguments_are_compared_before_they_change_a_cohort(tmp_path):
    simulate(1, sampling=Rested(1), checkpoint_dir=tmp_path)

    simulate(1, sampling=Rested(rounds=1), checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match=r"was 'Rested\(rounds=1\)', and is now 'Rested\(rounds=2"):
        simulate(2, sampling=Rested(2), checkpoint_dir=tmp_path)


def test_a_sampler_may_refuse_a_run_before_it_is_asked_for_a_cohort():
    class Pairs(Rested):
        def check(self, data, clients_per_round, rounds):
            if rounds % 2:
                raise ValueError(f"{rounds} rounds make no pairs.")

    assert len(simulate(2, sampling=Pairs(1)).cohorts) == 2
    with pytest.raises(ValueError, match="3 rounds make no pairs"):
        simulate(3, sampling=Pairs(1))


def test_no_epsilon_holds_without_an_analysis_or_with_a_client_twice():
    class Twice(learning.Sampler):
        def sample(self, context):
            return [0, 1] if context.round < 3 else [1, 1]

        def accountant(self, aggregator, population, clients_per_round):
            return aggregators.PrivacyAccountant(aggregator, sampling_rate=1.0)

    with pytest.raises(ValueError, match=r"No epsilon holds .*Rested\(rounds=1\) does not say"):
        simulate(2, private_fed_adam(), sampling=Rested(1), delta=1e-5)
    with pytest.raises(ValueError, match=r"No epsilon holds .* round 3 names a client twice"):
        simulate(3, private_fed_adam(), sampling=Twice(), delta=1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sampling": [[0]], "clients_per_round": 10**9}, "must be at most 1048576"),
        ({"sampling": lambda *_: range(10**12)}, "at most 1,048,576 clients"),
        ({"sampling": lambda *_: itertools.repeat(0)}, "at most 1,048,576 clients"),
        ({"sampling": Rested}, "needs an instance"),
        ({"rounds": 10**18}, "`rounds` must be at most"),
        ({"rounds": 10**9}, "would not fit in memory"),
    ],
)
def test_absurd_sizes_are_refused_without_taking_the_memory(settings, words):
    tracemalloc.start()
    try:
        with pytest.raises((TypeError, ValueError), match=words):
            simulate(**{"rounds": 1} | settings)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
