import csv
import gc
import math
import tracemalloc

import jax
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning.data import FederatedDataset

# Client `i` holds 2**i examples, so a round's count of examples spells its cohort.
OWNERS = np.repeat(np.arange(5), 2 ** np.arange(5))
TRAIN = FederatedDataset.from_arrays(
    {"x": np.eye(2)[np.arange(31) % 2], "y": np.arange(31) % 2}, [f"site {i}" for i in OWNERS]
)
ZEROS = learning.classifier(lambda key: np.zeros((2, 2), np.float32), lambda w, x: x @ w)
PROCESS = learning.fed_avg(ZEROS, optax.sgd(1.0), shuffle=False)


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with fc.Executor(devices=1):
        yield


def simulate(data=TRAIN, **settings):
    defaults = {"rounds": 5, "clients_per_round": 2, "progress": False}
    return learning.simulate(PROCESS, data, **{**defaults, **settings})


def test_a_run_trains_and_evaluates_at_the_interval_and_the_end():
    run = simulate(eval_data=TRAIN, eval_every=2)
    assert [record["round"] for record in run.history] == [1, 2, 3, 4, 5]
    assert run.history.column("eval/accuracy") == run.history["eval/accuracy"] == {2: 1, 4: 1, 5: 1}
    assert run.history[0]["train"]["loss"] == pytest.approx(math.log(2))
    w = np.asarray(PROCESS.get_model_weights(run.state).trainable)
    losses = np.log(np.exp(w).sum(axis=1)) - np.diag(w)
    assert run.history[-1]["eval"]["loss"] == pytest.approx(losses @ [16, 15] / 31, rel=1e-5)


def test_cohorts_are_uniform_without_replacement_and_follow_the_seed():
    cohorts = list(simulate(rounds=500).history["train/num_examples"].values())
    assert all(cohort.bit_count() == 2 for cohort in cohorts)
    # Each of the 10 pairs has a standard deviation of 6.7.
    assert np.unique(cohorts, return_counts=True)[1].tolist() == pytest.approx([50] * 10, abs=27)
    assert (
        simulate(rounds=9).history
        == simulate(rounds=9).history
        != simulate(rounds=9, seed=1).history
    )


@pytest.mark.slow
def test_simulate_uses_the_executor_that_it_is_given():
    eager = fc.EagerExecutor(trace=True)
    simulate(rounds=1, executor=eager)
    assert "train_client" in [step.function for step in eager.trace]


def test_the_history_is_written_as_csv(tmp_path):
    simulate(rounds=2, clients_per_round=5, eval_data=TRAIN).history.to_csv(tmp_path / "h.csv")
    with open(tmp_path / "h.csv", newline="") as file:
        rows = [
            (r["round"], r["train/num_examples"], r["eval/accuracy"]) for r in csv.DictReader(file)
        ]
    assert rows == [("1", "31", ""), ("2", "31", "1.0")]


def test_the_progress_bar_goes_to_standard_error(capsys):
    simulate(progress=True, eval_data=TRAIN)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "5/5" in printed.err and "eval accuracy=1.0" in printed.err


@pytest.mark.slow
def test_live_arrays_and_memory_level_off_over_500_rounds(tmp_path):
    arrays, allocated = {}, {}

    def measure(record, state):
        if record["round"] in (100, 500):
            gc.collect()
            arrays[record["round"]] = len(jax.live_arrays())
            allocated[record["round"]] = tracemalloc.get_traced_memory()[0]
            tracemalloc.start()

    folders = {"checkpoint_dir": tmp_path, "checkpoint_every": 30, "log_dir": tmp_path}
    try:
        simulate(
            rounds=500,
            eval_data=TRAIN,
            eval_every=25,
            callbacks=[measure],
            callback_every=100,
            **folders,
        )
    finally:
        tracemalloc.stop()

    assert arrays[500] <= arrays[100]
    assert allocated[500] - allocated[100] < 400 * 2000  # A record of the history is 1 kB.


def test_a_non_finite_aggregate_warns_while_the_run_goes_on():
    def overflow(process, state, value, weight):
        state, result, measured = process.next(state, value, weight)
        return fc.MeasuredProcessOutput(state, result / 0.0, measured)

    broken = aggregators.wrap(aggregators.MeanFactory(), overflow)
    process = learning.fed_avg(ZEROS, optax.sgd(1.0), aggregator=broken, shuffle=False)

    with pytest.warns(RuntimeWarning) as caught:
        learning.simulate(process, TRAIN, rounds=3, clients_per_round=2, progress=False)

    first, last = (str(warning.message) for warning in caught)
    assert "aggregate of round 1 is not finite" in first and "3 of 3 rounds" in last


def test_only_the_first_of_several_processes_writes(tmp_path, monkeypatch, capsys):
    settings = {"checkpoint_dir": tmp_path, "log_dir": tmp_path / "logs"}
    simulate(rounds=2, checkpoint_dir=tmp_path)
    before = sorted(tmp_path.iterdir())
    monkeypatch.setattr(jax, "process_index", lambda backend=None: 1)

    assert simulate(progress=True, **settings).history == simulate().history
    assert sorted(tmp_path.iterdir()) == before and capsys.readouterr().err == ""


@pytest.mark.parametrize("label", [2, -1])
def test_a_label_without_a_class_is_not_silently_learned(label):
    data = FederatedDataset.from_arrays({"x": np.eye(2), "y": [0, label]}, [0, 1])
    with pytest.warns(RuntimeWarning, match="5 client updates.*labels outside"):
        assert math.isnan(simulate(data, eval_data=data).history[-1]["eval"]["loss"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rounds": 0}, "rounds"),
        ({"clients_per_round": 6}, "only 5 clients"),
        ({"eval_every": 2}, "needs `eval_data`"),
        ({"seed": -1}, "seed"),
        ({"eval_data": {"x": []}}, "FederatedDataset"),
    ],
)
def test_a_bad_setting_is_named(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        simulate(**settings)


def test_attackers_who_are_not_in_the_population_are_refused():
    columns = {"x": np.ones((2, 1), np.float32), "y": [0, 1]}
    data = learning.data.FederatedDataset.from_arrays(columns, [1001, 1002])
    attacked = aggregators.attacks.SignFlip().wrap(aggregators.MeanFactory(), [1002])
    stack = aggregators.clipping_factory(1.0, attacked)
    process = learning.fed_avg(learning.models.linear(1, 2), optax.sgd(0.1), aggregator=stack)
    with pytest.raises(ValueError, match="1002 is no index into a population of 2"):
        learning.simulate(process, data, rounds=1, clients_per_round=2)


def test_an_algorithm_with_a_table_takes_a_factory_that_knows_no_population():
    class Plain(aggregators.AggregationFactory):
        def create(self, value_type):
            return aggregators.UnweightedMeanFactory().create(value_type)

    process = learning.scaffold(learning.models.linear(1, 2), optax.sgd(0.1), aggregator=Plain())
    table = process.get_client_states(process.for_population(7).initialize())
    assert {len(x) for x in jax.tree.leaves(table)} == {7}
