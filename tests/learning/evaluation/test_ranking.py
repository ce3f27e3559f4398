"""AUC and average precision, against scikit-learn's recorded answers and a count of pairs."""

import json
import math
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning._scores import _ranking
from fedjax_core.learning.data import FederatedDataset

RECORDED = json.loads((pathlib.Path(__file__).parents[2] / "reference/ranking.json").read_text())
ANSWERS, NAMES = RECORDED["answers"], ("auc", "average_precision")
X, Y = np.float32(RECORDED["scores"])[:, None], np.int32(RECORDED["labels"])
DATA = FederatedDataset.from_arrays({"x": X, "y": Y}, RECORDED["sites"])
ONE_LOGIT = learning.models.logistic_regression(1), {"w": jnp.ones(1), "b": jnp.zeros(())}
TWO_LOGITS = learning.models.linear(1, 2), [{"w": jnp.array([[-0.5, 0.5]]), "b": jnp.ones(2)}]


def assert_recorded(metrics):
    for name in NAMES:
        by_site = metrics.per_client[name]
        expected = {site: ANSWERS[site][name] for site in ("few", "large", "tied")}
        assert {site: by_site[site] for site in expected} == pytest.approx(expected, abs=1e-12)
        assert math.isnan(by_site["ill"]) and math.isnan(by_site["well"])
        assert metrics.pooled[name] == pytest.approx(ANSWERS["pooled"][name], abs=1e-12)
        assert metrics.mean_over_clients[name] == pytest.approx(np.mean(list(expected.values())))
        assert metrics.worst_decile[name] == pytest.approx(min(expected.values()))


def share_of_ordered_pairs(scores, labels):
    gaps = np.subtract.outer(scores[labels == 1], scores[labels == 0])
    return np.mean((gaps > 0) + (gaps == 0) / 2)


def noisy(sizes=(30, 50, 40), seed=0):
    random = np.random.RandomState(seed)
    x = random.randint(-2, 3, (sum(sizes), 2)).astype(np.float32)
    y = np.int32(x[:, 0] + 2 * random.randn(len(x)) > 0)
    return FederatedDataset.from_arrays({"x": x, "y": y}, np.repeat(range(len(sizes)), sizes))


@pytest.mark.parametrize(("model", "weights"), [ONE_LOGIT, TWO_LOGITS])
def test_both_equal_scikit_learn_with_ties_and_saturated_probabilities(model, weights, executor):
    assert_recorded(learning.evaluate_clients(model, weights, DATA, batch_size=64))
    pooled = learning.evaluate(model, weights, {"x": X, "y": Y[:, None]})

    assert list(pooled) == ["loss", "accuracy", *NAMES, "num_examples"]
    assert {name: pooled[name] for name in NAMES} == pytest.approx(ANSWERS["pooled"], abs=1e-7)


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize("place", ["device", "host"])
def test_small_cohorts_give_the_same_answers(place, monkeypatch):
    monkeypatch.setattr(_ranking, "_MOST_ROWS", 300)
    (model, weights), data = ONE_LOGIT, DATA.keep_on(place)
    process = learning.fed_avg(model, optax.sgd(0.1), local="b").for_population(data)
    state = process.set_model_weights(process.initialize(), weights)

    assert_recorded(learning.evaluate_clients(model, weights, data))
    assert_recorded(process.evaluate_clients(state, data))
    tuned = learning.evaluate_personalization(model, weights, data, optax.sgd(0), test_data=data)
    assert_recorded(tuned.after)
    assert learning.evaluate(model, weights, data)["auc"] == pytest.approx(ANSWERS["pooled"]["auc"])


def test_a_client_that_is_cut_into_pieces_is_ranked_whole():
    data, model = noisy((5000, 7)), learning.models.logistic_regression(2)
    metrics = learning.evaluate_clients(model, {"w": jnp.array([2.0, 1]), "b": jnp.zeros(())}, data)

    rows = data.client(0)
    expected = share_of_ordered_pairs(rows["x"] @ [2, 1], rows["y"])
    assert metrics.per_client["auc"][0] == pytest.approx(expected, abs=1e-12)


@pytest.mark.usefixtures("one_device")
def test_evaluation_can_still_be_traced_and_differentiated():
    def loss(weights):
        metrics = learning.evaluate(ONE_LOGIT[0], weights, DATA)
        return metrics["loss"], metrics["auc"]

    with fc.Executor(devices=1, differentiable=True):
        _, auc = jax.jit(jax.grad(loss, has_aux=True))(ONE_LOGIT[1])
    assert auc == pytest.approx(ANSWERS["pooled"]["auc"])


@pytest.mark.usefixtures("one_device")
def test_other_models_have_none_and_a_nan_score_gives_nan():
    regression, three = learning.models.linear_regression(1), learning.models.linear(1, 3)
    assert "auc" not in learning.evaluate(regression, ONE_LOGIT[1], DATA)
    assert "auc" not in learning.evaluate(three, three.init(jax.random.key(0)), DATA)

    model, weights = ONE_LOGIT
    broken = learning.evaluate_clients(model, weights | {"b": jnp.float32(math.nan)}, DATA)
    assert math.isnan(broken.pooled["auc"]) and math.isnan(broken.mean_over_clients["auc"])
    own = model.with_metrics(auc=lambda logits, batch: jnp.full(logits.shape, 7.0))
    assert learning.evaluate(own, weights, DATA)["auc"] == 7
    assert learning.evaluate_clients(own, weights, DATA).pooled["auc"] == 7


@pytest.mark.usefixtures("one_device")
def test_a_run_stops_early_and_keeps_the_highest_auc():
    model, test = learning.models.logistic_regression(2), noisy(seed=1)
    run = learning.simulate(
        learning.fed_avg(model, optax.sgd(2.0)),
        noisy(),
        rounds=200,
        clients_per_round=1,
        eval_data=test,
        eval_every=1,
        early_stopping=learning.EarlyStopping("eval/auc", patience=4),
        keep_best="eval/auc",
        progress=False,
    )

    values = [record["eval"]["auc"] for record in run.history]
    assert run.best.value == max(values) > min(values) and len(values) == run.best.round + 4
    scores = np.asarray(model.predict(run.best.weights, test.columns["x"]))
    assert run.best.value == pytest.approx(share_of_ordered_pairs(scores, test.columns["y"]))


def test_each_run_of_a_sweep_has_its_own():
    model, test = learning.models.linear(2, 2), noisy(seed=1)
    runs = learning.sweep(
        lambda rate: learning.fed_avg(model, optax.sgd(rate)),
        noisy(),
        settings={"rate": [1e-4, 0.5]},
        rounds=2,
        clients_per_round=3,
        eval_data=test,
        runs_at_once=2,
        progress=False,
    )

    for run, row in zip(runs, runs.table, strict=True):
        logits = np.asarray(model.predict(run.state["model_weights"], test.columns["x"]))
        expected = share_of_ordered_pairs(logits[:, 1] - logits[:, 0], test.columns["y"])
        assert row["eval/auc"] == pytest.approx(expected)
    assert runs.best("eval/auc") == {"rate": 0.5}


@pytest.mark.slow
def test_a_comparison_reports_it_and_reuses_runs_that_were_saved_without_it(tmp_path, monkeypatch):
    def compare(seeds):
        return learning.compare(
            {"mean": aggregators.MeanFactory()},
            {"none": "none"},
            model=learning.models.linear(2, 2),
            train=noisy(),
            eval_data=noisy(seed=1),
            attackers=0.0,
            rounds=2,
            clients_per_round=3,
            seeds=seeds,
            out=tmp_path,
            executor=fc.Executor(devices=1),
            progress=False,
        )

    with monkeypatch.context() as patch:
        patch.setattr("fedjax_core.learning._scores._traced.outputs_to_rank", lambda *_: None)
        assert "auc" not in compare([0]).runs[0]
    both = compare([0, 1])

    assert both.settings["reused_runs"] == 1 and 0 < both.runs[1]["auc"] < 1
    assert "failed" not in str(both)
