"""Algorithms whose clients have weights of their own, against loops written from their papers."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_support import BOWL, clients, trajectory
from personal_support import (
    BATCH,
    COHORTS,
    FIRST,
    MODEL,
    RATE,
    TEST,
    TRAIN,
    assert_close,
    batches,
    gradient,
    mean,
    mean_loss,
    sgd,
    size,
    trained,
)

import fedjax_core as fc
from fedjax_core import aggregators, learning

pytestmark = pytest.mark.usefixtures("one_device")

SGD, IN_ORDER = optax.sgd(RATE), {"batch_size": BATCH, "shuffle": False}


def with_heads(visit):
    """Averages the bodies by examples, and leaves each head where `visit` leaves it."""
    body, heads = FIRST["body"], dict.fromkeys("abcde", FIRST["head"])
    for ids in COHORTS:
        ends = [visit({"body": body, "head": heads[i]}, TRAIN.client(i)) for i in ids]
        body = mean(ends, list(map(size, ids)))["body"]
        heads |= {i: w["head"] for i, w in zip(ids, ends, strict=True)}
    return {i: {"body": body, "head": head} for i, head in heads.items()}


def assert_own_weights(process, expected):
    state = trained(process)
    own = {i: process.get_model_weights(state, client=i).trainable for i in expected}
    assert_close(own, expected)
    losses = {i: mean_loss(expected[i], TEST.client(i)) for i in "ace"}
    assert_close(process.evaluate_clients(state, TEST).per_client["loss"], losses)
    return process.get_model_weights(state).trainable


def test_fed_per_equals_a_plain_loop(executor):
    process = learning.fed_avg(MODEL, SGD, epochs=2, local="head*", **IN_ORDER)
    server = assert_own_weights(process, with_heads(lambda w, rows: sgd(w, rows, 2)))
    assert_close(server["head"], FIRST["head"])


def test_fed_rep_trains_the_head_and_then_the_body():
    def visit(w, rows):
        return sgd(sgd(w, rows, 3, ["head"]), rows, 1, ["body"])

    process = learning.fed_rep(MODEL, SGD, local="head", head_epochs=3, **IN_ORDER)
    assert_own_weights(process, with_heads(visit))


def test_weight_decay_leaves_alone_the_part_that_fed_rep_is_not_training():
    def visit(w, rows):
        decay = {"added": lambda name, x: 0.5 * x}
        return sgd(sgd(w, rows, 1, ["head"], **decay), rows, 1, ["body"], **decay)

    optimizer = optax.chain(optax.add_decayed_weights(0.5), SGD)
    assert_own_weights(
        learning.fed_rep(MODEL, optimizer, local="head", **IN_ORDER), with_heads(visit)
    )


def test_fed_prox_pulls_only_the_shared_weights():
    def visit(start, rows):
        return sgd(start, rows, added=lambda name, x: 2 * (x - start[name]) * (name == "body"))

    process = learning.fed_prox(MODEL, SGD, proximal_strength=2, local="head", **IN_ORDER)
    assert_own_weights(process, with_heads(visit))


@pytest.mark.slow
def test_scaffold_corrects_only_the_shared_weights():
    body, heads = FIRST["body"], dict.fromkeys("abcde", FIRST["head"])
    variates = dict.fromkeys("abcde", 0 * body)
    for ids in COHORTS:
        server, ends = sum(variates.values()) / 5, []
        for i in ids:
            shift, rows = server - variates[i], TRAIN.client(i)
            start = {"body": body, "head": heads[i]}
            ends.append(sgd(start, rows, added=lambda name, _, s=shift: s if name == "body" else 0))
            variates[i] = (body - ends[-1]["body"]) / (RATE * len(batches(rows))) - shift
            heads[i] = ends[-1]["head"]
        body = mean(ends, list(map(size, ids)))["body"]
    process = learning.scaffold(MODEL, SGD, local="head", **IN_ORDER)
    assert_own_weights(process, {i: {"body": body, "head": head} for i, head in heads.items()})


@pytest.mark.slow
def test_mime_shares_the_momentum_of_the_shared_weights_alone():
    body, heads, momentum = FIRST["body"], dict.fromkeys("abcde", FIRST["head"]), 0
    for ids in COHORTS:
        starts, sizes = [{"body": body, "head": heads[i]} for i in ids], list(map(size, ids))
        pairs = list(zip(starts, map(TRAIN.client, ids), strict=True))
        added = {"body": 0.5 * momentum, "head": 0}
        ends = [sgd(w, rows, added=lambda name, _, added=added: added[name]) for w, rows in pairs]
        momentum = 0.5 * momentum + mean([gradient(*pair) for pair in pairs], sizes)["body"]
        body = mean(ends, sizes)["body"]
        heads |= {i: w["head"] for i, w in zip(ids, ends, strict=True)}
    process = learning.mime_lite(MODEL, optax.sgd(RATE, 0.5), local="head", **IN_ORDER)
    assert_own_weights(process, {i: {"body": body, "head": head} for i, head in heads.items()})


@pytest.mark.slow
def test_fed_nova_with_equal_steps_is_fed_per():
    def visit(w, rows):
        return sgd(w, {name: x[:BATCH] for name, x in rows.items()})

    process = learning.fed_nova(MODEL, SGD, local="head", local_steps=1, **IN_ORDER)
    assert_own_weights(process, with_heads(visit))


def test_ditto_equals_a_plain_loop():
    server, own = FIRST, dict.fromkeys("abcde", FIRST)
    for ids in COHORTS:
        for i in ids:
            own[i] = sgd(own[i], TRAIN.client(i), 2, added=lambda n, x, w=server: 0.5 * (x - w[n]))
        server = mean([sgd(server, TRAIN.client(i)) for i in ids], list(map(size, ids)))
    process = learning.ditto(MODEL, SGD, proximal_strength=0.5, personal_epochs=2, **IN_ORDER)
    assert_close(assert_own_weights(process, own), server)


def test_fed_recon_equals_a_plain_loop_and_scores_clients_that_it_never_saw():
    def rebuilt(body, rows):
        support, query = ({name: x[i::2] for name, x in rows.items()} for i in (0, 1))
        return sgd(FIRST | {"body": body}, support, 2, ["head"], rate=0.3), query

    body = FIRST["body"]
    for ids in COHORTS:
        ends = [sgd(*rebuilt(body, TRAIN.client(i)), names=["body"]) for i in ids]
        body = mean(ends, [size(i) // 2 for i in ids])["body"]
    inner = {"reconstruction_optimizer": optax.sgd(0.3), "reconstruction_epochs": 2}
    process = learning.fed_recon(MODEL, SGD, local="head", **inner, **IN_ORDER)
    state = trained(process)
    assert_close(process.get_model_weights(state).trainable, FIRST | {"body": body})

    unseen = learning.data.FederatedDataset.from_clients({7: TEST.client("a"), 8: TEST.client("c")})
    scores = process.evaluate_clients(state, unseen).per_client
    assert_close(scores["loss"], {i: mean_loss(*rebuilt(body, unseen.client(i))) for i in (7, 8)})
    assert scores["num_examples"] == {7: 1, 8: 2}
    assert not process.needs_population
    with pytest.raises(ValueError, match="keep no weights"):
        process.get_model_weights(state, client="a")


@pytest.mark.parametrize(
    "aggregator", [None, pytest.param(aggregators.UnweightedMeanFactory(), marks=pytest.mark.slow)]
)
def test_fed_dyn_equals_the_papers_algorithm(aggregator):
    alpha, zeros = 0.7, {name: 0 * x for name, x in FIRST.items()}
    server, h, memory = FIRST, zeros, dict.fromkeys("abcde", zeros)
    for ids in COHORTS:
        ends = []
        for i in ids:

            def added(name, x, w=server, g=memory[i]):
                return alpha * (x - w[name]) - g[name]

            ends.append(end := sgd(server, TRAIN.client(i), added=added))
            memory[i] = {n: memory[i][n] - alpha * (end[n] - server[n]) for n in FIRST}
        h = {n: h[n] - alpha / 5 * sum(end[n] - server[n] for end in ends) for n in FIRST}
        server = {n: mean(ends, None)[n] - h[n] / alpha for n in FIRST}
    process = learning.fed_dyn(MODEL, SGD, strength=alpha, aggregator=aggregator, **IN_ORDER)
    assert_close(process.get_model_weights(trained(process)).trainable, server)


def test_fed_dyn_counts_neither_a_rejected_client_nor_an_empty_round():
    process = learning.fed_dyn(BOWL, optax.sgd(0.5), strength=1.0).for_population(2)
    # The update is -2, and the population's mean drift is -1.
    assert trajectory(process, clients([4], [np.nan]), [[0, 1], [], [1]])[0] == [3, 3, 3]


def test_private_fed_dyn_goes_by_the_mechanisms_divisor():
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0, 4, 100)
    process = learning.fed_dyn(BOWL, optax.sgd(0.5), strength=1.0, aggregator=private)
    # The sum -2 is divided by 4 for the aggregate, and by the population of 2 for the drift.
    assert trajectory(process.for_population(2), clients([4], [0]), [[0]])[0] == [1.5]


@pytest.mark.slow
def test_the_moon_example_equals_a_plain_loop():
    def features(w, x):
        return jnp.tanh(x @ w["body"])

    def objective(w, server, previous, batch):
        z = features(w, batch["x"])
        near, far = (
            jnp.exp(optax.cosine_similarity(z, features(other, batch["x"])) / 0.5)
            for other in (server, previous)
        )
        return jnp.mean(MODEL.loss(w, batch, None, None) - 2 * jnp.log(near / (near + far)))

    server, previous, slope = FIRST, dict.fromkeys("abcde", FIRST), jax.jit(jax.grad(objective))
    for ids in COHORTS:
        for i in ids:
            w = server
            for batch in batches(TRAIN.client(i)):
                w = optax.tree.add_scale(w, -RATE, slope(w, server, previous[i], batch))
            previous[i] = w
        server = mean([previous[i] for i in ids], list(map(size, ids)))
    moon = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "moon.py"))["moon"]
    process = moon(MODEL, SGD, features=features, strength=2, **IN_ORDER)
    assert_close(process.get_model_weights(trained(process)).trainable, server)


@pytest.mark.slow
def test_dittos_server_is_fed_avgs_to_the_bit_and_a_frozen_base_has_no_copies():
    model = learning.models.lora(MODEL, 1, "body")
    plain, process = learning.fed_avg(model, SGD), learning.ditto(model, SGD, proximal_strength=1)
    with fc.Executor(chunk_size=1, devices=1):
        states = trained(plain), trained(process)
    jax.tree.map(np.testing.assert_array_equal, *map(plain.get_model_weights, states))
    table = process.get_client_states(states[1])
    assert [x.shape for x in jax.tree.leaves(table)] == [(5, 2, 1), (5, 1, 2)]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("fed_avg", {"local": "tail*"}, "'tail\\*', which matches no parameter.*body, head"),
        ("fed_avg", {"local": lambda path: False}, "matches no parameter"),
        ("fed_avg", {"local": 3}, "`local` must be a path"),
        ("ditto", {"proximal_strength": -1}, "`proximal_strength` must be at least 0"),
        ("ditto", {"proximal_strength": 1, "personal_epochs": 0}, "`personal_epochs`"),
        ("fed_rep", {"local": "head", "head_epochs": 1.5}, "`head_epochs`"),
        ("fed_recon", {"local": "head", "reconstruction_optimizer": 0.1}, "must be an optimizer"),
        ("fed_dyn", {"strength": 0}, "`strength` must be above 0"),
        ("fed_dyn", {"strength": 1, "client_weighting": "examples"}, "plain mean"),
    ],
)
def test_bad_settings_are_refused_when_the_algorithm_is_built(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(learning, name)(MODEL, SGD, **settings)
