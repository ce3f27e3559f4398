import csv
import dataclasses
import functools
import json
import math
import pathlib
import shutil
import statistics
import sys
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import released_runs

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.aggregators import attacks
from support import Compilations

pytestmark = pytest.mark.usefixtures("one_device")

_X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
_COLUMNS = {"x": _X, "y": _X.argmax(axis=1)}
TRAIN = learning.data.FederatedDataset.from_arrays(_COLUMNS, np.repeat(list("abcde"), 8))
TEST = learning.data.FederatedDataset.from_clients({0: _COLUMNS})
MODEL = learning.classifier(lambda key: jnp.zeros((3, 3)), lambda w, x: x @ w)
ALGORITHM = functools.partial(learning.fed_avg, client_optimizer=optax.sgd(0.5), shuffle=False)
ONE_DEVICE = fc.Executor(chunk_size=1, devices=1)
SHARED = {"eval_data": TEST, "rounds": 4, "clients_per_round": 4, "progress": False}
SETTINGS = {"model": MODEL, "algorithm": ALGORITHM, "train": TRAIN, **SHARED}
ATTACKS = ["none", "scaling(-1e4)", "ipm(3)", "nan", "label_flip"]


def compare(rules="mean", chosen=ATTACKS, **changes):
    settings = {"attackers": 0.4, "seeds": 2, "executor": ONE_DEVICE, **SETTINGS, **changes}
    return learning.compare(rules, chosen, **settings)


def scaled(factor):
    """Rules that print alike, whatever they compute."""

    def step(process, state, *inputs):
        state, result, measured = process.next(state, *inputs)
        return fc.MeasuredProcessOutput(state, fc.federated_map(factor, result), measured)

    return aggregators.wrap(aggregators.MeanFactory(), step, description="mine")


def broken(update):
    raise RuntimeError("<b>no</b>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("grid")


@pytest.fixture(scope="module")
def grid(folder):
    return compare({"mine": scaled(broken), "mean": "mean"}, out=folder)


class Stop(BaseException):
    pass


@pytest.fixture
def is_reused(grid, folder, monkeypatch):
    """Whether a grid of one run finds it saved. If not, the run is stopped before it compiles."""

    def stop(*arguments):
        raise Stop

    def is_reused(rule="mean", attack="ipm(3)", **changes):
        try:
            result = compare(rule, attack, **{"seeds": [1], "out": folder, **changes})
        except Stop:
            return False
        assert result.settings["reused_runs"] == 1, result
        return True

    monkeypatch.setattr("fedjax_core.learning._studies._training.TrainingRuns._train", stop)
    return is_reused


@pytest.mark.slow
def test_a_cell_is_the_run_that_simulate_makes(grid):
    attackers = attacks.Attackers(fraction=0.4, seed=1)
    process = ALGORITHM(
        MODEL, aggregator=attacks.Unchanged().wrap(aggregators.MeanFactory(), attackers)
    )
    flipped = learning.flip_labels(TRAIN, attackers)
    history = learning.simulate(
        process, flipped, seed=1, eval_every=1, executor=ONE_DEVICE, **SHARED
    ).history

    run = grid.runs[-1]
    assert (run["attack"], run["seed"]) == ("label_flip", 1)
    assert dict(run["curve"][1:]) == pytest.approx(history["eval/accuracy"])
    assert run["loss"] == pytest.approx(history[-1]["eval"]["loss"], rel=1e-5)
    error, norm = (sum(history[f"aggregator/honest_{x}"].values()) for x in ("error", "norm"))
    assert run["error"] == pytest.approx(error / norm, rel=1e-4)


def test_cells_sum_up_the_seeds_and_the_attacks(grid):
    runs = [r for r in grid.runs if (r["aggregator"], r["attack"]) == ("mean", "ipm(3)")]
    cell, clean = grid["mean", "ipm(3)"], grid["mean", "none"]
    assert cell["accuracy"] == pytest.approx(statistics.mean(r["accuracy"] for r in runs))
    assert cell["accuracy_std"] == pytest.approx(statistics.stdev(r["accuracy"] for r in runs))
    assert cell["worst_accuracy"] == min(grid["mean", attack]["accuracy"] for attack in ATTACKS)
    assert cell["accuracy"] < 0.5 < 0.8 < clean["accuracy"]
    assert clean["error"] < 1e-5
    assert (clean["upload_bits"], clean["epsilon"]) == (32 * (9 + 1), None)


def test_failed_and_diverged_cells_are_shown_and_do_not_end_the_grid(grid):
    assert {grid["mine", attack]["status"] for attack in ATTACKS} == {"failed"}
    assert grid["mine", "none"]["worst_accuracy"] is None
    nan = grid["mean", "nan"]
    assert (nan["status"], nan["diverged_seeds"], nan["error"]) == ("diverged", 2, math.inf)
    assert grid["mean", "scaling(-1e4)"]["status"] == "diverged"
    assert "Failed: mine. RuntimeError: <b>no</b>" in str(grid)


def test_an_accuracy_that_skipped_rounds_protected_carries_a_caution():
    grid = compare("mean", "nan", attackers=[0], clients_per_round=1, seeds=1, rounds=12)
    assert 0 < grid.runs[0]["skipped_rounds"] <= 6
    assert (grid.cells[0]["status"], grid.cells[0]["error"]) == ("ok", math.inf)
    assert "Caution: mean. The aggregate was not finite in some rounds" in str(grid)
    assert "unknown" not in str(grid)


def test_the_folder_holds_the_table_and_a_report_that_needs_nothing_else(grid, folder):
    with open(folder / "results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["status"] for row in rows] == [cell["status"] for cell in grid.cells]
    assert float(rows[-1]["accuracy"]) == grid["mean", "label_flip"]["accuracy"]
    page = (folder / "report.html").read_text().replace("http://www.w3.org/2000/svg", "")
    assert page.count("Accuracy by round") == len(ATTACKS) and "against upload bits" in page
    assert not any(word in page for word in ("http", "<script", "src=", "url(", "<b>no</b>"))
    assert "diverged" in ElementTree.parse(folder / "heat-map.svg").getroot().itertext()


@pytest.mark.slow
def test_saved_runs_are_read_back_and_nothing_is_trained(grid, folder):
    with Compilations() as compilations:
        again = compare({"another label": "mean"}, ATTACKS[::-1], out=folder)
    assert again.settings["reused_runs"] == 10 and compilations.count == 0
    for attack in ATTACKS:
        assert again["another label", attack] | {"aggregator": "mean"} == grid["mean", attack]
    grid.save(folder)


@pytest.mark.slow
def test_a_run_is_reused_only_for_the_same_question(is_reused):
    def on_host(update):
        return jax.pure_callback(lambda x: x, update, update)

    def other_labels(columns):
        return {**columns, "y": np.roll(columns["y"], 1)}

    assert is_reused(delta=1e-3)
    for changes in [
        {"rule": scaled(jnp.negative)},
        {"rule": scaled(on_host)},
        {"attack": "ipm(3.5)"},
        {"attackers": [0, 1, 2]},
        {"seeds": [2]},
        {"rounds": 5},
        {"sampling": "poisson"},
        {"sampling": lambda number, generator: list("abcd")},
        {"eval_data": {"renamed": TEST}, "model": MODEL.with_metrics(top=lambda p, b: p[:, 0])},
        {"train": TRAIN.map(other_labels)},
        {"eval_data": TEST.map(other_labels)},
        {"model": dataclasses.replace(MODEL, init=lambda key: jnp.eye(3))},
        {"model": dataclasses.replace(MODEL, eval_loss=lambda w, *x: MODEL.loss(-w, *x))},
        {"algorithm": functools.partial(ALGORITHM, client_optimizer=optax.sgd(0.4))},
    ]:
        assert not is_reused(**changes), changes


@pytest.mark.slow
def test_a_run_of_version_1_is_read_and_a_damaged_one_is_run_again(
    grid, folder, tmp_path, is_reused
):
    copy = shutil.copytree(folder, tmp_path / "copy")
    sample = (pathlib.Path(__file__).parent / "version_1/run.json").read_bytes()
    for path in (copy / "runs").iterdir():
        path.write_bytes(sample)
    (run,) = compare("mean", "nan", seeds=1, out=copy).runs
    assert (run["status"], run["accuracy"], run["loss"]) == ("diverged", 0.125, math.inf)
    assert (run["curve"], run["seconds_per_round"]) == (((0, 0.5), (4, 0.125)), 0.25)

    for path in (copy / "runs").iterdir():
        path.write_bytes(sample[:-40])
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert not is_reused(out=copy)


@pytest.mark.slow
def test_epsilon_is_for_the_sampling_that_ran_and_only_where_it_holds():
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2.0, 4, 1.0)
    grid = compare({"private": private}, ["sign_flip", "ipm(1)"], seeds=1)
    fixed, poisson = (
        aggregators.PrivacyAccountant(private, sampling_rate=0.8, sampling=kind, population=5)
        for kind in ("fixed", "poisson")
    )
    assert grid["private", "sign_flip"]["epsilon"] == fixed.epsilon(4, 1e-5)
    assert fixed.epsilon(4, 1e-5) > poisson.epsilon(4, 1e-5)
    assert grid["private", "ipm(1)"]["epsilon"] is None
    process = ALGORITHM(MODEL, aggregator=private)
    alone = learning.simulate(process, TRAIN, delta=1e-5, executor=ONE_DEVICE, **SHARED)
    for line in alone.privacy.splitlines():
        assert line in " ".join(str(grid).split())


@pytest.mark.slow
def test_the_releases_runs_stand_where_they_are_repeated_and_nowhere_else(tmp_path):
    stored = pathlib.Path(released_runs.__file__).parent / "released/33efbc1/comparison"
    folder = shutil.copytree(stored, tmp_path / "comparison")
    files = [json.loads(path.read_text()) for path in (folder / "runs").iterdir()]
    (old,) = (x for x in files if (x["aggregator"], x["attack"]) == ("mean", "none"))

    def again(rate):
        return learning.compare(
            "mean",
            "none",
            model=learning.models.mlp(3, 2, hidden=(4,)),
            algorithm=functools.partial(learning.fed_avg, client_optimizer=optax.sgd(rate)),
            train=released_runs.TRAIN,
            eval_data=released_runs.TEST,
            seeds=1,
            rounds=3,
            out=folder,
            progress=False,
        )

    same, changed = again(0.2), again(0.21)
    assert (same.settings["reused_runs"], changed.settings["reused_runs"]) == (1, 0)
    assert same.runs[0]["seconds_per_round"] == old["seconds_per_round"]
    assert changed.runs[0]["loss"] != old["loss"]


@pytest.mark.slow
def test_after_an_upgrade_a_run_is_reused_only_if_its_first_round_repeats(
    grid, folder, tmp_path, is_reused
):
    def upgraded(name, change):
        runs = tmp_path / name / "runs"
        runs.mkdir(parents=True)
        for path in (folder / "runs").iterdir():
            identity = (content := json.loads(path.read_text()))["identity"]
            identity["versions"]["fedjax-core"] = "0.0.1"
            change(identity)
            (runs / f"0{path.name}").write_text(json.dumps(content))
        return runs.parent

    def other_loss(identity):
        identity["evaluations"]["/"]["first_values"]["loss"][0] *= 1.01

    retraced = upgraded("retraced", lambda identity: identity["round"].update(digest="another"))
    slower = functools.partial(ALGORITHM, client_optimizer=optax.sgd(0.4999))
    assert not is_reused(out=retraced, algorithm=slower) and not is_reused("mean", "ipm(3.0001)")
    assert is_reused(out=retraced)
    assert not is_reused(out=upgraded("evaluation", other_loss))


def on_three_numbers(folder):
    """Clients that hold 2, 4 and 9 find their mean. The first sends its update negated."""
    clients = {name: {"y": [y]} for name, y in zip("abc", [2.0, 4.0, 9.0], strict=True)}
    data = learning.data.FederatedDataset.from_clients(clients)
    return compare(
        "mean",
        "sign_flip",
        model=learning.Model(lambda key: jnp.float32(0), lambda w, b, *_: (w - b["y"]) ** 2 / 2),
        algorithm=functools.partial(learning.fed_avg, client_optimizer=optax.sgd(0.5)),
        **{"train": data, "eval_data": data, "attackers": [0], "seeds": 1, "rounds": 1},
        clients_per_round=3,
        out=folder,
    )


@pytest.mark.slow
def test_a_run_of_version_2_is_reused_by_every_later_release(tmp_path):
    shutil.copytree(pathlib.Path(__file__).parent / "version_2", tmp_path / "runs")

    comparison = on_three_numbers(tmp_path)

    weight = 0.5 * (-2 + 4 + 9) / 3
    expected = statistics.mean((weight - y) ** 2 / 2 for y in (2, 4, 9))
    assert comparison.settings["reused_runs"] == 1
    assert comparison.runs[0]["loss"] == pytest.approx(expected)


class Constant(attacks.Attack):
    def __init__(self, value):
        self.value = value

    def forge(self, own):
        return jnp.full_like(own, self.value)


class Broken(attacks.Attack):
    def forge(self, own):
        raise RuntimeError("no")


class FirstTwo(learning.Sampler):
    def sample(self, context):
        return context.data.client_ids[:2]


@pytest.mark.slow
def test_a_model_without_accuracy_is_ranked_by_its_loss_with_every_metric(tmp_path):
    def loss(w, batch, mask, key):
        return learning.ModelOutput((w - batch["y"]) ** 2 / 2, {"error": abs(w - batch["y"])})

    def run(value=8, scale=1):
        def weight(state):
            return {"w": scale * float(state["model_weights"].trainable)}

        clients = {name: {"y": [y]} for name, y in zip("abc", [2.0, 4.0, 9.0], strict=True)}
        data = learning.data.FederatedDataset.from_clients(clients)
        return compare(
            "mean",
            {"none": None, "broken": Broken(), "mine": Constant(value)},
            model=learning.Model(lambda key: jnp.float32(0), loss),
            algorithm=functools.partial(learning.fed_avg, client_optimizer=optax.sgd(1.0)),
            train=data,
            eval_data={"test": data, "own": weight},
            **{"attackers": [0], "seeds": 1, "rounds": 1, "clients_per_round": 2},
            sampling=FirstTwo(),
            out=tmp_path,
        )

    grid = run()

    # The model moves to the mean of 2 and 4, or of -8 and 4.
    clean, attacked = grid["mean", "none"], grid["mean", "mine"]
    assert (clean["own/w"], attacked["own/w"], clean["accuracy"]) == (3, -2, None)
    assert clean["loss"] == pytest.approx((1 + 1 + 36) / 6)
    assert clean["test/error"] == pytest.approx((1 + 1 + 6) / 3) and clean["error"] == 0
    assert grid.runs[0]["curve"][0] == (0, pytest.approx((4 + 16 + 81) / 6))
    assert grid["mean", "broken"]["status"] == "failed"
    assert all(x in str(grid) for x in ("Final test loss", "Final test/error", "FirstTwo()"))
    assert "Final own/w" in (tmp_path / "report.html").read_text()
    again = run(value=9)
    assert again.settings["reused_runs"] == 1 and again["mean", "none"] == clean
    assert run(scale=2).settings["reused_runs"] == 0


def test_without_matplotlib_the_results_are_saved_with_tables_alone(grid, tmp_path, monkeypatch):
    grid.save(tmp_path)
    for name in [name for name in sys.modules if name.startswith("matplotlib")]:
        monkeypatch.setitem(sys.modules, name, None)

    with pytest.warns(RuntimeWarning, match=r"saved, but .*fedjax-core\[plot\]"):
        grid.save(tmp_path)

    written = sorted(path.name for path in tmp_path.iterdir())
    assert written == ["report.html", "results.csv", "summary.csv", "tables.md", "tables.tex"]
    for page in (grid._repr_html_(), (tmp_path / "report.html").read_text()):
        assert "<svg" not in page and f"{100 * grid['mean', 'none']['accuracy']:.1f}" in page


def test_labels_flip_for_the_attackers_alone():
    data = learning.data.FederatedDataset.from_clients(
        {10: {"y": [0, 1]}, 20: [], 30: {"y": [1, 4]}}
    )
    by_id = attacks.Attackers([10], among=data.client_ids)
    assert learning.flip_labels(data, by_id).columns["y"].tolist() == [4, 3, 1, 4]
    assert learning.flip_labels(data, [2], num_classes=10).columns["y"].tolist() == [0, 1, 8, 5]
    with pytest.raises(ValueError, match="among="):
        learning.flip_labels(data, [10])
    with pytest.raises(ValueError, match="from 0 to 2"):
        learning.flip_labels(data, [0], num_classes=3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rules": "medain"}, "Did you mean `median`"),
        ({"rules": aggregators.MedianFactory}, "must be a factory"),
        ({"rules": ["mean", "mean"]}, "labelled 'mean'"),
        ({"rules": []}, "at least one"),
        ({"chosen": "flip"}, "Unknown attack"),
        ({"chosen": "ipm(1, 2)"}, "too many"),
        ({"chosen": attacks.NaN}, "such as attacks.SignFlip"),
        ({"attackers": 0.01}, "picks 0 of 5"),
        ({"attackers": ["a"]}, "among="),
        ({"seeds": [1, 1]}, "distinct"),
        ({"clients_per_round": 6}, "at most 5"),
        ({"delta": 0}, "delta"),
        ({"eval_data": None}, "Give both"),
        ({"sampling": "by_size"}, "sampling"),
        ({"sampling": [["a"]]}, "lists 1 cohorts"),
        ({"eval_data": lambda state: {}}, "ranks the aggregators on a data set"),
        ({"algorithm": lambda model, aggregator: None}, "LearningProcess"),
    ],
)
def test_mistakes_are_named_before_any_run(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(**changes)
