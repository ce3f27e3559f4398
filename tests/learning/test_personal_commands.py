"""Personal models, sparse updates and the simulated clock, from the command line."""

import json

import numpy as np
import optax
import pytest

from fedjax_core import learning
from fedjax_core.learning.__main__ import main

pytestmark = pytest.mark.usefixtures("one_device")

SMALL = "--hidden 8 --clients 10 --clients-per-round 4 --rounds 3 --labels-per-client 2"
RECOMMENDER = """
import jax
from fedjax_core import learning

def model():
    def loss(w, batch, mask, key):
        return (w["items"][batch["x"][:, 0]] @ w["user"] - batch["y"]) ** 2

    init = lambda key: {"items": jax.random.normal(key, (50, 2)), "user": jax.numpy.ones(2)}
    return learning.Model(init, loss)
"""


@pytest.fixture
def result(capsys):
    def run(command):
        status, out, error = main([*command.split(), "--json"]), *capsys.readouterr()
        assert status == 0, error
        return json.loads(out)

    return run


def two_labels_a_client():
    train, test = (learning.data.load("digits", split=x) for x in ("train", "test"))
    train = learning.data.partition_labels(train, 10, labels_per_client=2)
    return (
        learning.models.mlp((8, 8), 10, hidden=[8]),
        train,
        learning.data.partition_like(test, train),
    )


def in_python(process, train, test):
    settings = {"rounds": 3, "clients_per_round": 4, "progress": False}
    return learning.simulate(process, train, eval_data=test, **settings)


SGD = optax.sgd(0.1)
SAME = {
    "fed_per": lambda model: learning.fed_avg(model, SGD, local="1"),
    "fed_prox --local 0/b": lambda model: learning.fed_prox(
        model, SGD, proximal_strength=0.01, local="0/b"
    ),
    "fed_rep --head-epochs 2": lambda model: learning.fed_rep(model, SGD, local="1", head_epochs=2),
    "ditto --personal-epochs 2": lambda model: learning.ditto(
        model, SGD, proximal_strength=0.1, personal_epochs=2
    ),
    "fed_recon --reconstruction-lr 0.5": lambda model: learning.fed_recon(
        model, SGD, local="1", reconstruction_optimizer=optax.sgd(0.5)
    ),
    "fed_dyn --strength 0.5": lambda model: learning.fed_dyn(model, SGD, strength=0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("flags", SAME)
def test_the_command_gives_what_python_does(flags, result):
    model, train, test = two_labels_a_client()
    process, found = SAME[flags](model), result(f"train {SMALL} --algorithm {flags}")
    expected = in_python(process, train, test).history[-1]["eval"]
    assert found["eval"]["loss"] == pytest.approx(expected["loss"], 1e-5)
    if process.is_personalized:
        assert found["eval_clients"]["worst_decile"] == pytest.approx(
            expected["worst_decile"], 1e-5
        )


@pytest.mark.slow
def test_one_sweep_compares_algorithms_on_the_same_test_clients(result, capsys, tmp_path):
    command = f"sweep {SMALL} --algorithm fed_avg fine_tuning fed_per --local 0 --out {tmp_path}"
    rows = {row["algorithm"]: row for row in result(f"{command} --seeds 1")["runs"]}
    model, train, test = two_labels_a_client()
    weights = in_python(learning.fed_avg(model, SGD), train, test).state["model_weights"]
    fed_per = learning.fed_avg(model, SGD, local="0")
    expected = {
        "fed_avg": learning.evaluate_clients(model, weights, test),
        "fine_tuning": learning.evaluate_personalization(
            model, weights, train, SGD, test_data=test
        ).after,
        "fed_per": fed_per.evaluate_clients(in_python(fed_per, train, test).state, test),
    }
    for name, scores in expected.items():
        assert rows[name]["eval/loss"] == pytest.approx(scores.pooled["loss"], 1e-4)
        assert rows[name]["eval/worst_decile/loss"] == pytest.approx(
            scores.worst_decile["loss"], 1e-4
        )

    assert main([*command.split(), "--seeds", "2"]) == 0
    head, *lines = capsys.readouterr().out.splitlines()
    assert "mean over clients" in head and "worst tenth" in head
    assert [(x.split()[0], x.count("% ± ")) for x in lines[:3]] == [(name, 3) for name in rows]


@pytest.mark.slow
def test_a_comparison_scores_each_client_with_its_own_weights(result):
    found = result(
        f"compare {SMALL} --model mlp --local 1 --aggregators mean --attacks none --seeds 1"
    )
    model, train, test = two_labels_a_client()
    expected = in_python(SAME["fed_per"](model), train, test).history[-1]["eval"]
    (cell,) = found["cells"]
    assert cell["loss"] == pytest.approx(expected["loss"], 1e-4)
    assert cell["worst_decile/loss"] == pytest.approx(expected["worst_decile"]["loss"], 1e-4)


@pytest.mark.slow
def test_one_sweep_gives_the_times_to_a_target(result):
    command = "sweep --model linear --clients 20 --clients-per-round 6 --rounds 12 --seeds 1"
    clock = "--system log_normal --online 1 --over-selection 1 2 --target-accuracy 0.3"
    rows = result(f"{command} {clock} --algorithm fed_avg fed_buff --buffer-size 2")["runs"]
    assert [x["algorithm"] for x in rows] == ["fed_avg", "fed_avg --over-selection 2", "fed_buff"]
    assert rows[0]["time"] > rows[1]["time"] > rows[2]["time"]
    assert 0 < rows[0]["time_to_target"] <= rows[0]["time"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--algorithm fed_per --sampling uniform",
        "--algorithm fed_buff --buffer-size 2",
        "--system log_normal --deadline 100",
    ],
)
def test_the_noise_spends_the_budget_in_the_last_round(flags, result):
    found = result(f"train {SMALL} --epsilon 3 {flags}")
    assert found["rounds"] == 3 and 2.97 < found["epsilon"] <= 3


@pytest.mark.slow
def test_sparse_updates_give_the_dense_loss(result, tmp_path):
    (tmp_path / "own.py").write_text(RECOMMENDER)
    columns = {"x": np.arange(40)[:, None] * 7 % 50, "y": np.arange(40) % 2}
    learning.data.FederatedDataset.from_arrays(columns, np.arange(40) // 10).save(tmp_path / "data")
    command = (
        f"train --data {tmp_path}/data --model {tmp_path}/own.py:model --rounds 2 --local user"
    )
    dense, sparse = result(command), result(f"{command} --sparse items=8")
    assert sparse["eval"]["loss"] == pytest.approx(dense["eval"]["loss"], 1e-5)
    assert sparse["train"]["sparse_rows"] == 4 * 8


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --local tail", "'tail', which matches no parameter. They are: 0/b, 0/w"),
        ("train --algorithm fed_per --model linear", "needs --local"),
        ("train --algorithm ditto --personalize-epochs 1", "weights of their own"),
        ("train --head-epochs 2", "It is for: fed_rep"),
        ("sweep --algorithm fed_avg ditto --head-epochs 2", "It is for: fed_rep"),
        ("sweep --algorithm fed_avg FedAvg", "--algorithm has a value twice"),
        ("sweep --personalize-epochs 2", "needs --algorithm fine_tuning"),
        ("sweep --algorithm fed_avg fed_buff --deadline 3", "--deadline needs --system"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(command, message, capsys):
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
