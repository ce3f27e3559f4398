"""`simulate` on processes that are no learning algorithms."""

import collections
import csv
import runpy
from collections import OrderedDict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from run_support import TRAIN, assert_same_run, bits, simulate

import fedjax_core as fc
from fedjax_core import aggregators, learning

pytestmark = pytest.mark.usefixtures("one_device")

COHORT = fc.at_clients(fc.SequenceType({"x": "float32[2]", "y": "float32"}))
Pair = collections.namedtuple("Pair", "rows clients")


def counter(metrics=lambda rows: {"rows": rows}, step=1):
    """It adds up the rows that it sees. Client `i` has 2**i of them."""
    initialize = fc.federated_computation(lambda: fc.federated_value(np.int32(0), fc.SERVER))

    @fc.federated_computation(fc.at_server(jnp.int32), COHORT)
    def count(total, cohort):
        rows = fc.federated_sum(fc.federated_map(lambda rows: rows.length, cohort))
        return total + step * rows, fc.federated_map(metrics, rows)

    return fc.IterativeProcess(initialize, count)


def test_the_example_counts_the_labels_of_its_cohorts_across_a_resume(tmp_path):
    main = runpy.run_path(str(Path(__file__).parents[3] / "examples/own_process.py"))["main"]
    data = learning.data.partition_dirichlet(learning.data.load("digits"), 20, alpha=0.5)

    first, run = main(tmp_path, 2), main(tmp_path, 5)

    labels = [np.concatenate([data.client(i)["y"] for i in ids]) for ids in run.cohorts]
    counts = np.bincount(np.concatenate(labels), minlength=10)
    assert run.cohorts[:2] == list(first.cohorts)
    assert list(run.history["labels"].values()) == [len(x) for x in labels]
    assert run.state.tolist() == counts.tolist()
    assert run.history["eval/share_of_zeros"] == {5: pytest.approx(counts[0] / counts.sum())}


def test_a_process_gets_logs_callbacks_a_best_state_and_a_resume(tmp_path):
    process, seen = counter(), []
    settings = {"sampling": [[0], [4], [1, 2], [3]], "keep_best": ("rows", "max")}
    folders = {"checkpoint_dir": tmp_path, "log_dir": tmp_path}

    simulate(2, process, **folders, **settings)
    run = simulate(4, process, callbacks=[lambda _, n: seen.append(int(n))], **folders, **settings)

    assert seen == [23, 31]
    assert (run.best.round, run.best.value, run.best.weights) == (2, 16, 17)
    assert (tmp_path / "history.csv").read_text() == "round,rows\n1,1\n2,16\n3,6\n4,8\n"
    assert_same_run(run, simulate(4, process, **settings))
    with pytest.raises(ValueError, match="a round computes something else"):
        simulate(4, counter(step=2), **folders, **settings)
    with pytest.raises(ValueError, match="has no model"):
        learning.load_weights(tmp_path)


@pytest.mark.parametrize(
    ("metrics", "record"),
    [
        (lambda rows: rows, {"metrics": 4}),
        (lambda rows: (), {"metrics": ()}),
        (lambda rows: Pair(rows, jnp.ones(2, int)), {"rows": 4, "clients": [1, 1]}),
        (lambda rows: {"train": rows, "skipped": rows}, {"train": 4, "skipped": 4}),
        (
            lambda rows: {"round": rows, "epsilon": rows, "n": rows},
            {"n": 4, "metrics": {"round": 4, "epsilon": 4}},
        ),
    ],
    ids=["bare", "none", "named tuple", "an algorithm's names", "the driver's names"],
)
@pytest.mark.filterwarnings("error")
def test_metrics_may_be_any_tree(metrics, record):
    run = simulate(1, counter(metrics), sampling=[[2]], progress=True)

    assert list(run.history) == [{"round": 1, **record}]
    assert run.is_finite


def test_a_mean_over_no_examples_is_never_recorded_as_0(tmp_path):
    process = counter(lambda rows: {"train": {"loss": 0.5 * rows, "num_examples": rows}})

    run = simulate(2, process, sampling=[[1], []], keep_best="train/loss", log_dir=tmp_path)

    assert (tmp_path / "history.csv").read_text().splitlines()[1:] == ["1,1.0,2", "2,nan,0"]
    assert run.best.round == 1


@pytest.mark.parametrize("move", [lambda x: x, fc.federated_collect], ids=["clients", "server"])
def test_metrics_may_have_a_value_for_each_client(move):
    @fc.federated_computation(fc.at_server(jnp.int32), COHORT)
    def sizes(total, cohort):
        return total, {"sizes": move(fc.federated_map(lambda rows: rows.length, cohort))}

    run = simulate(2, fc.IterativeProcess(counter().initialize, sizes), sampling=[[2, 0], [3]])

    assert [record["sizes"] for record in run.history] == [[4, 1], [8]]


def test_a_state_whose_fields_change_their_order_resumes_by_name(tmp_path):
    @fc.federated_computation
    def initialize():
        return fc.federated_value({"a": np.int32(0), "b": np.int32(100)}, fc.SERVER)

    @fc.federated_computation(fc.at_server(OrderedDict(b="int32", a="int32")), COHORT)
    def count(state, cohort):
        return fc.federated_zip(OrderedDict(b=state.b + 10, a=state.a + 1)), ()

    for rounds in (1, 3):
        run = simulate(rounds, fc.IterativeProcess(initialize, count), checkpoint_dir=tmp_path)

    assert run.state == {"a": 3, "b": 130}


def test_the_keys_of_a_process_that_takes_no_seed_follow_the_runs():
    @fc.federated_computation
    def initialize():
        return fc.federated_eval(lambda: jax.random.key(7), fc.SERVER)

    keep = fc.federated_computation(
        lambda key, cohort: (key, ()), initialize.type_signature.result, COHORT
    )
    process = fc.IterativeProcess(initialize, keep)

    zero, one, again = (bits(simulate(1, process, seed=seed).state) for seed in (0, 1, 1))

    assert zero != one == again
    assert bits(simulate(1, process, initial_state=initialize()).state) == bits(jax.random.key(7))


@pytest.mark.slow
def test_a_private_process_that_is_built_anew_resumes_with_its_noise_and_epsilon(tmp_path):
    def noisy_total():
        factory = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2.0, 2, clip=4.0)
        mean = factory.create("float32")

        @fc.federated_computation
        def initialize():
            return fc.federated_zip((fc.federated_value(0.0, fc.SERVER), mean.initialize()))

        @fc.federated_computation(initialize.type_signature.result, COHORT)
        def add(state, cohort):
            out = mean.next(state[1], fc.federated_map(lambda rows: 1.0 * rows.length, cohort))
            return fc.federated_zip((state[0] + out.result, out.state)), {"mean": out.result}

        return fc.IterativeProcess(initialize, add)

    private = {"sampling": "poisson", "delta": 1e-5}
    for rounds in (1, 3):
        run = simulate(rounds, noisy_total(), checkpoint_dir=tmp_path, **private)

    assert_same_run(run, simulate(3, noisy_total(), **private))
    spent = aggregators.epsilon(noise_multiplier=2, sampling_rate=0.4, rounds=3, delta=1e-5)
    assert run.history[-1]["epsilon"] == spent
    with pytest.raises(ValueError, match=r"No epsilon holds|private"):
        simulate(1, counter(), **private)


def test_an_initial_state_takes_the_type_that_the_process_declares():
    assert simulate(1, counter(), sampling=[[3]], initial_state=100).state == 108
    with pytest.raises(TypeError, match="initial_state"):
        simulate(1, counter(), initial_state=np.zeros(3))


def test_a_metrics_name_stays_text_in_every_output(tmp_path):
    name = "=1+1<b>\x1b[2J$^$"

    run = simulate(1, counter(lambda rows: {name: rows}), log_dir=tmp_path, checkpoint_dir=tmp_path)
    simulate(2, counter(lambda rows: {name: rows}), log_dir=tmp_path, checkpoint_dir=tmp_path)

    with open(tmp_path / "history.csv", newline="") as file:
        assert next(csv.reader(file)) == ["round", r"'=1+1<b>\x1b[2J$^$"]
    assert "\x1b" not in repr(run) and "=1+1&lt;b&gt;" in run._repr_html_()
    assert name in run.history.columns


def test_what_cannot_be_run_is_named():
    state_alone = fc.federated_computation(lambda n, cohort: n, fc.at_server(jnp.int32), COHORT)

    with pytest.raises(TypeError, match=r"gives `\(state, metrics\)`"):
        simulate(1, fc.IterativeProcess(counter().initialize, state_alone))
    with pytest.raises(TypeError, match="must be a LearningProcess or an"):
        simulate(1, state_alone)
    with pytest.raises(TypeError, match="no model to evaluate"):
        simulate(1, counter(), eval_data=TRAIN)
