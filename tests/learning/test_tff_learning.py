"""The algorithms and evaluation against the runs recorded from TFF."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning
from support import assert_matches, decode, tff_reference

REFERENCE = decode(tff_reference("learning"))
DATA = learning.data.FederatedDataset.from_clients(dict(enumerate(REFERENCE["clients"])))


@pytest.fixture(autouse=True)
def _one_device():
    with fc.Executor(chunk_size=1, devices=1):
        yield


def cases(*kinds):
    chosen = [c for c in REFERENCE["cases"] if c["algorithm"]["kind"] in kinds and "quirk" not in c]
    return pytest.mark.parametrize("case", chosen, ids=[case["name"] for case in chosen])


def model(name):
    def apply(weights, x):
        if len(weights) == 4:
            x = jnp.tanh(x @ weights[0] + weights[1])
        return x @ weights[-2] + weights[-1]

    initial = [np.array(w, np.float32) for w in REFERENCE["models"][name]["initial_weights"]]
    return learning.classifier(lambda key: initial, apply)


def optimizer(spec):
    """The table in the reference's README."""
    rate, start = spec["learning_rate"], spec.get("initial_preconditioner_value")
    if spec["kind"] == "sgdm":
        return optax.sgd(rate, spec.get("momentum"))
    if spec["kind"] == "adagrad":
        return optax.adagrad(rate, start, spec["epsilon"])
    if spec["kind"] == "rmsprop":
        return optax.rmsprop(rate, spec["decay"], spec["epsilon"], eps_in_sqrt=False)
    betas = spec["beta_1"], spec["beta_2"]

    def eps(count):
        return spec["epsilon"] / jnp.sqrt(1 - betas[1] ** (count + 1))

    if spec["kind"] == "adam":
        return optax.inject_hyperparams(optax.adam)(rate, *betas, eps=eps)
    if spec["kind"] == "adamw":
        adamw = optax.inject_hyperparams(optax.adamw)
        return adamw(rate, *betas, eps=eps, weight_decay=spec["weight_decay"])
    yogi = optax.inject_hyperparams(optax.scale_by_yogi)
    return optax.chain(yogi(*betas, eps=eps, initial_accumulator_value=start), optax.scale(-rate))


def build(case):
    algorithm = case["algorithm"]
    settings = {"batch_size": case["batch_size"], "shuffle": False}
    if algorithm["kind"] != "fed_sgd":
        settings["epochs"] = case["epochs"]
    if "proximal_strength" in algorithm:
        settings["proximal_strength"] = algorithm["proximal_strength"]
    if not algorithm.get("weighted", True):
        settings["aggregator"] = aggregators.UnweightedMeanFactory()
    if "aggregator" in algorithm:
        settings["aggregator"] = aggregators.robust_aggregator()
    optimizers = {k: optimizer(spec) for k, spec in algorithm.items() if k.endswith("_optimizer")}
    return getattr(learning, algorithm["kind"])(model(case["model"]), **optimizers, **settings)


@cases("fed_avg", "fed_prox", "fed_sgd", "mime_lite")
@pytest.mark.slow
def test_training_gives_tffs_weights_and_metrics(case):
    process = build(case)
    state = process.initialize()
    for recorded in case["rounds"]:
        state, metrics = process.next(state, DATA.cohort(recorded["clients"]))
        expected = recorded["metrics"]
        train = expected["client_work"]["train"]
        assert_matches(process.get_model_weights(state).trainable, recorded["weights"])
        assert_matches({name: metrics["train"][name] for name in train}, train)
        assert_matches(metrics["aggregator"], expected["aggregator"])
        assert_matches(metrics["finalizer"], expected["finalizer"])


@pytest.mark.parametrize("trace", REFERENCE["optimizers"], ids=lambda t: t["optimizer"]["kind"])
def test_the_server_steps_as_tffs_optimizers_do(trace):
    finalizer = learning.optimizer_finalizer(optimizer(trace["optimizer"]))
    step = fc.federated_computation(finalizer.next)
    weights = jnp.array(trace["initial_weights"])
    state = finalizer.initialize(learning.ModelWeights(weights))
    for recorded in trace["steps"]:
        state, weights, _ = step(state, weights, np.float32(recorded["gradient"]))
        assert_matches(weights, recorded["weights"])


def test_kmeans_gives_tffs_centroids_and_counts():
    (case,) = REFERENCE["kmeans"]
    points = {i: {"x": rows} for i, rows in enumerate(case["points"])}
    data = learning.data.FederatedDataset.from_clients(points)
    process = learning.fed_kmeans(case["initial_centroids"])
    state = process.initialize()
    assert_matches(state["finalizer"], case["initial_counts"])
    for recorded in case["rounds"]:
        state, metrics = process.next(state, data.cohort(recorded["clients"]))
        assert_matches(process.get_model_weights(state).trainable, recorded["centroids"])
        assert_matches(state["finalizer"], recorded["counts"])
        assert (
            metrics["train"]["num_examples"] == recorded["metrics"]["client_work"]["num_examples"]
        )


@cases("fed_eval")
@pytest.mark.slow
def test_evaluation_gives_tffs_metrics(case):
    classifier = model(case["model"])
    for recorded in case["rounds"]:
        clients = {i: REFERENCE["clients"][i] for i in recorded["clients"]}
        data = learning.data.FederatedDataset.from_clients(clients)
        with fc.EagerExecutor():
            metrics = learning.evaluate(classifier, classifier.init(None), data, batch_size=3)
        expected = recorded["metrics"]["client_work"]["eval"]["current_round_metrics"]
        assert_matches(metrics, {k: expected[k] for k in ("loss", "accuracy", "num_examples")})
