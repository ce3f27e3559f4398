import csv
import json
import statistics
import sys

import jax.numpy as jnp
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning.__main__ import main
from support import Compilations

pytestmark = pytest.mark.usefixtures("one_device")


def holding(*values):
    """A client for each value, with five copies of it."""
    clients = {i: {"y": [float(value)] * 5} for i, value in enumerate(values)}
    return learning.data.FederatedDataset.from_clients(clients)


def algorithm(model, aggregator, learning_rate):
    return learning.fed_avg(model, optax.sgd(learning_rate), aggregator=aggregator)


# One round moves the weight from 0 to the rate times the aggregate of the clients' values.
MODEL = learning.Model(lambda key: jnp.float32(0), lambda w, b, *_: (w - b["y"]) ** 2 / 2)


def compare(rules, attacks="none", **changes):
    given = {"model": MODEL, "algorithm": algorithm, "train": holding(1, 2, 9), "rounds": 1}
    given |= {"eval_data": holding(8), "validation_data": holding(2), "attackers": [2], "seeds": 1}
    given |= {"learning_rates": [2, 0.25, 1, 0.5], "progress": False}
    return learning.compare(rules, attacks, **given | changes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The results are saved")
def test_each_rule_gets_the_rate_that_is_best_on_clean_validation_data(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)  # The charts only take time.
    grid = compare(["mean", "median"], ["sign_flip"], out=tmp_path)

    # The mean is 4 and the median 2. The test data, at 8, would have chosen the rate 2 for both.
    assert [row["learning_rate"] for row in grid.summary] == [0.5, 1]
    assert grid["mean", "sign_flip"]["loss"] == pytest.approx((0.5 * (1 + 2 - 9) / 3 - 8) ** 2 / 2)
    assert grid["median", "sign_flip"]["loss"] == pytest.approx((1 - 8) ** 2 / 2)
    assert "| mean | 0.5 | 0 | 2 | 18 | 0.5 |" in grid.to_markdown("tuning")
    assert "beyond it" not in str(grid)

    with Compilations() as compilations:
        again = compare(["mean", "median"], ["sign_flip"], out=tmp_path)
    assert (again.cells, again.settings["reused_runs"], compilations.count) == (grid.cells, 2, 0)
    other = compare("mean", ["sign_flip"], validation_data=holding(4), out=tmp_path)
    assert (other.cells[0]["learning_rate"], other.settings["reused_runs"]) == (1, 0)


@pytest.mark.slow
def test_without_validation_data_a_part_of_the_clients_examples_serves():
    grid = compare("median", validation_data=None, learning_rates=[0.5, 2])
    assert (grid.settings["validation_examples"], grid.cells[0]["learning_rate"]) == (3, 2)
    assert "the highest that was tried" in " ".join(str(grid).split())


@pytest.mark.slow
def test_the_rates_share_one_program_unless_they_must_be_python_numbers():
    def count(rates):
        with Compilations() as compilations:
            compare("mean", learning_rates=rates)
        return compilations.count

    assert (
        count([0.5, 1]) >= count([0.5, 1, 2, 3]) == 2
    )  # One program tunes, and one is the grid's.

    def concrete(model, aggregator, learning_rate):
        return algorithm(model, aggregator, float(learning_rate))

    assert compare("mean", algorithm=concrete).cells[0]["learning_rate"] == 0.5


@pytest.mark.slow
def test_an_aggregator_may_depend_on_the_rate_and_a_diverged_rate_is_passed_over():
    def clipped(rate):
        return aggregators.clipping_factory(rate, aggregators.MeanFactory())

    grid = compare({"clipped": clipped}, learning_rates=[1e30, 1, 2, 4])
    assert grid.cells[0]["learning_rate"] == 2 and "diverged" in grid.to_markdown("tuning")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validation_data": holding(8)}, "chosen on the test data"),
        ({"learning_rates": None}, "needs `learning_rates`"),
        ({"learning_rates": 0.1}, "must be a list"),
        ({"learning_rates": [1, 1.0]}, "distinct"),
        ({"learning_rates": [0]}, "above 0"),
        ({"algorithm": lambda model, aggregator: None}, "gets a `learning_rate` too"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare("mean", **changes)


def call(capsys, flags, *more):
    with fc.Executor(chunk_size=1, devices=1):
        return main(["compare", "--json", *flags.split(), *map(str, more)]), *capsys.readouterr()


@pytest.mark.slow
def test_the_command_tunes_fl_trust_and_runs_a_backdoor_by_name(tmp_path, capsys):
    flags = "--aggregators fl_trust --clients 5 --rounds 4 --seeds 2 --learning-rates 1e-5 0.5"
    attack = "b=dba(target=3, parts=2, boost=2, epochs=2, learning_rate=0.1, last_round=2)"

    status, out, _ = call(capsys, flags, "--attackers", 0.4, "--attacks", attack, "--out", tmp_path)

    result = json.loads(out)
    (cell,), settings = result["cells"], result["settings"]
    assert (status, cell["learning_rate"], settings["train_examples"]) == (0, 0.5, 1442 - 100)
    assert cell["accuracy"] > 0.6 and 0 <= cell["attacker_weight"] < 1
    assert cell["attack_success"] == statistics.mean(x["attack_success"] for x in result["runs"])
    with open(tmp_path / "summary.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert float(row["worst_attack_success"]) == cell["attack_success"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning-rates 1 --client-lr 1", "takes the place of --client-lr"),
        ("--aggregators fl_trust --root-examples 1442", "leaves the clients none"),
        ("--aggregators fl_trust --quick", "cannot run with --quick"),
        ("--aggregators krum(30)", "'krum(30)' cannot run"),
        ("--attacks backdoor(10)", "classes, 0 to 9"),
        ("--attacks backdoor --quick", "needs a run that trains"),
    ],
)
def test_the_command_names_a_mistake_in_one_line(flags, message, capsys):
    status, _, error = call(capsys, flags)
    assert status == 1 and message in error and error.count("\n") == 1
