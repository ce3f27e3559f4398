"""Baselines and leaving one site out, against gradient descent in a plain loop."""

import pathlib

import numpy as np
import optax
import pytest
from table_support import TABLE, call, trained, write_clinic

from fedjax_core import learning
from fedjax_core.learning import data

pytestmark = pytest.mark.usefixtures("one_device")

RANDOM = np.random.RandomState(0)
SITES = np.repeat(["a", "b", "c"], [8, 12, 10])
X = np.float32(RANDOM.randn(30, 2) + 3 * (SITES == "c")[:, None])
Y = np.int32(X[:, 0] + RANDOM.randn(30) > X[:, 1])


def process(train=None, **options):
    model = learning.models.logistic_regression(2)
    return learning.fed_avg(model, optax.sgd(0.5), batch_size=30, **options)


def loss_after(steps, x, y, test_x, test_y):
    w, b = np.zeros(2), 0.0
    for _ in range(steps):
        errors = 1 / (1 + np.exp(-x @ w - b)) - y
        w, b = w - 0.5 * errors @ x / len(y), b - 0.5 * errors.mean()
    return np.logaddexp(0, (1 - 2 * test_y) * (test_x @ w + b)).mean()


def test_the_baselines_see_each_example_as_often_as_the_run_did():
    train = data.FederatedDataset.from_arrays({"x": X, "y": Y}, SITES)
    test = data.FederatedDataset.from_arrays({"x": X[::2] + 0.1, "y": Y[::2]}, SITES[::2])
    algorithm = process(epochs=2)
    run = learning.simulate(algorithm, train, rounds=6, clients_per_round=1, progress=False)
    found = learning.baselines(algorithm, run, train, test, progress=False)

    for site in "abc":  # A client took part twice on average, for two steps.
        own, tested = train.client(site).values(), test.client(site).values()
        losses = [found[name].per_client["loss"][site] for name in ("alone", "pooled")]
        expected = [loss_after(4, *own, *tested), loss_after(4, X, Y, *tested)]
        assert losses == pytest.approx(expected, abs=1e-5)
    assert str(found).split()[:5] == ["auc", "examples", "federated", "alone", "pooled"]


def test_the_site_that_is_left_out_has_no_part_in_the_scaling_or_the_training():
    table = {"site": SITES, "u": X[:, 0], "v": X[:, 1], "y": Y}
    whole = data.load(table, client_column="site", label_column="y")
    found = learning.leave_one_out(process, whole, rounds=3, progress=False)

    for site in "abc":
        out = site == SITES
        x = (X - X[~out].mean(axis=0)) / X[~out].std(axis=0)
        expected = loss_after(3, x[~out], Y[~out], x[out], Y[out])
        assert found.per_client["loss"][site] == pytest.approx(expected, abs=1e-5)
    assert found.pooled["num_examples"] == 30 and 0.5 < found.pooled["auc"] < 1

    with pytest.raises(ValueError, match="keep weights of their own"):
        learning.leave_one_out(process(local="b"), whole, rounds=1)
    with pytest.raises(ValueError, match="from 2 to"):
        learning.leave_one_out(process, whole.select(["a"]), rounds=1)


@pytest.mark.slow
@pytest.mark.filterwarnings("default:Some rows")
def test_one_command_gives_what_python_gives(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_clinic()
    with pathlib.Path("clinic.csv").open("a") as file:
        file.write("d,90,other,well\n" * 10)  # Without this site there is one feature less.
    flags = [*TABLE, "--model", "logistic_regression", "--rounds", 3]
    with pytest.warns(Warning, match="no training row had"):
        python = learning.leave_one_out(
            lambda train: learning.fed_avg(
                learning.models.logistic_regression(len(train.feature_names)), optax.sgd(0.1)
            ),
            data.load("clinic.csv", client_column="site", label_column="outcome"),
            rounds=3,
            progress=False,
        )
    result = trained(capsys, *flags, "--baselines", "--leave-one-site-out")

    assert result["leave_one_site_out"]["pooled"] == pytest.approx(python.pooled)
    assert result["baselines"]["federated"]["pooled"] == pytest.approx(result["eval"])
    for name in ("federated", "alone", "pooled"):
        by_site = result["baselines"][name]["per_client"]["auc"]
        assert by_site["d"] is None and by_site["a"] > 0.5
    assert (
        "fixed number" in call(capsys, "train", *flags, "--leave-one-site-out", "--patience", 1)[2]
    )


@pytest.mark.slow
def test_the_command_stops_on_the_auc(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_clinic()
    # With one feature the order of the rows never changes, while the loss goes on falling.
    flags = [*TABLE, "--model", "logistic_regression", "--keep-columns", "age", "--eval-every", 1]
    flags += ["--patience", 2, "--rounds", 6, "--client-lr", 0.01]

    assert trained(capsys, *flags, "--stop-on", "auc")["rounds"] == 3
    assert trained(capsys, *flags)["rounds"] == 6
