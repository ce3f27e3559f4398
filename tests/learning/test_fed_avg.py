"""FedAvg on models whose rounds can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_support import INF, NAN, SLOPE, clients, one_round

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning import ModelOutput, ModelWeights
from fedjax_core.learning.data import FederatedDataset
from support import Compilations, assert_matches, plain


def test_clients_of_0_3_and_25_examples_take_0_1_and_3_steps(executor):
    process = learning.fed_avg(SLOPE, optax.sgd(1.0, momentum=0.5), batch_size=10)
    weights, metrics, _ = one_round(process, clients([], [1, 2, 3], [4] * 25))
    # One step of 2; and steps of 4, 6 and 7, whose batches saw the losses 0, -16 and -40.
    assert weights.trainable == pytest.approx(-(3 * 2 + 25 * 17) / 28)
    expected = {"loss": (10 * -16 + 5 * -40) / 28, "num_examples": 28, "num_batches": 4}
    assert_matches(metrics["train"], {**expected, "rejected_clients": 0})


@pytest.mark.parametrize(
    ("aggregator", "ids"),
    [
        (None, [0, 1]),
        (None, []),
        (aggregators.MeanFactory(no_nan_division=True), [0, 1]),
        (aggregators.SumFactory(), []),
    ],
)
def test_a_round_without_weight_changes_nothing_and_says_so(aggregator, ids):
    process = learning.fed_avg(SLOPE, optax.sgd(1.0), optax.adam(0.1), aggregator=aggregator)
    data = clients([], [], [1])
    _, metrics, before = one_round(process, data, [2])
    assert metrics["skipped"] == 0
    _, metrics, after = one_round(process, data, ids, before)
    for part in ("model_weights", "finalizer"):
        assert plain(after[part]) == plain(before[part])
    assert (metrics["skipped"], metrics["train"]["num_examples"], after["round"]) == (1, 0, 2)


def test_a_non_finite_client_is_rejected_and_counted(executor):
    process = learning.fed_avg(SLOPE, optax.sgd(1.0))
    data = clients([1], [NAN], [3], [INF])
    for ids in ([0, 1, 2], [0, 3, 2]):
        weights, metrics, _ = one_round(process, data, ids)
        assert (weights.trainable, metrics["train"]["rejected_clients"]) == (-2, 1)
        assert (metrics["train"]["num_examples"], metrics["train"]["loss"]) == (2, 0)


def test_an_aggregate_that_overflows_skips_the_server_step_and_warns():
    process = learning.fed_avg(SLOPE, optax.sgd(1.0), learning.server_adam(0.1))
    with pytest.warns(RuntimeWarning, match="not finite"):
        run = learning.simulate(
            process, clients([3e38], [3e38]), rounds=1, clients_per_round=2, progress=False
        )
    assert (run.history[0]["skipped"], run.history[0]["train"]["rejected_clients"]) == (1, 0)
    assert plain(jax.tree.leaves((run.state["model_weights"], run.state["finalizer"]))) == [0] * 3


def test_an_unweighted_aggregator_sees_a_rejected_client_as_zeros():
    process = learning.fed_avg(
        SLOPE, optax.sgd(1.0), aggregator=aggregators.UnweightedMeanFactory()
    )
    assert one_round(process, clients([1], [NAN], [3]))[0].trainable == pytest.approx(-4 / 3)


def test_nan_at_weight_zero_does_not_reach_the_mean(executor):
    mean = aggregators.MeanFactory().create(jnp.float32, jnp.float32)
    assert mean.next(mean.initialize(), [1, NAN, 3], [1, 0, 1]).result == 2


def test_a_huge_finite_update_is_not_taken_for_inf():
    model = learning.Model(lambda key: jnp.zeros(9), lambda w, b, mask, key: w.sum() * b["x"])
    weights, _, _ = one_round(learning.fed_avg(model, optax.sgd(1.0)), clients([3e38]))
    assert plain(weights.trainable) == pytest.approx([-3e38] * 9)


def test_a_clients_optimizer_does_not_leak_into_the_next_client():
    process = learning.fed_avg(
        SLOPE, optax.sgd(1.0, momentum=0.9), batch_size=1, aggregator=aggregators.SumFactory()
    )
    data = clients([100, 100, 100], [1, 1])
    with fc.Executor(chunk_size=1, devices=1):
        a, b, both = (one_round(process, data, ids)[0].trainable for ids in ([0], [1], [0, 1]))
    assert (a, b, both) == pytest.approx((-100 * (1 + 1.9 + 2.71), -2.9, -561 - 2.9))


@pytest.mark.parametrize(("weighting", "expected"), [("examples", -2 * 4), ("uniform", -2 * 3)])
def test_clients_are_weighted_by_examples_or_uniformly(weighting, expected):
    process = learning.fed_avg(
        SLOPE, optax.sgd(1.0), batch_size=2**31 - 1, epochs=2, client_weighting=weighting
    )
    assert one_round(process, clients([1], [5, 5, 5]))[0].trainable == expected


def test_non_trainable_state_bypasses_the_server_optimizer(executor):
    def loss(weights, batch, mask, key):
        state = dict(weights.non_trainable, steps=weights.non_trainable["steps"] + 1)
        state["mean"] = jnp.sum(batch["x"] * mask) / jnp.sum(mask)
        return ModelOutput(weights.trainable * batch["x"], non_trainable=state)

    initial = ModelWeights(0.0, {"mean": 0.0, "steps": 0, "frozen": 0.1})
    process = learning.fed_avg(
        learning.Model(lambda key: initial, loss), optax.sgd(1.0), optax.adam(0.1), batch_size=2
    )
    state = one_round(process, clients([0], [4, 4, 4], [NAN] * 9))[0].non_trainable
    assert plain(state) == {"mean": 3, "steps": 2, "frozen": np.float32(0.1)}
    assert state["steps"].dtype == jnp.int32


def test_a_metric_may_have_its_own_denominator():
    def loss(w, batch, mask, key):
        is_positive = batch["x"] > 0
        metrics = {"share": is_positive, "positive": (batch["x"] * is_positive, is_positive)}
        return ModelOutput(w * batch["x"], metrics)

    metrics = learning.evaluate(
        learning.Model(lambda key: 0.0, loss), 1.0, clients([2, -1, -1], [4])
    )
    assert_matches(metrics, {"loss": 1.0, "share": 0.5, "positive": 3.0, "num_examples": 4})


def test_half_precision_weights_work_with_float32_optimizer_settings():
    model = learning.Model(lambda key: jnp.bfloat16(0), SLOPE.loss)
    optimizer = optax.sgd(np.float32(1), np.float32(0.5))
    weights = one_round(
        learning.fed_avg(model, optimizer, optimizer, batch_size=1), clients([2, 2])
    )
    assert (weights[0].trainable, weights[0].trainable.dtype) == (-(2 + 3), jnp.bfloat16)


def test_a_private_mean_may_be_wrapped_to_ignore_weights():
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0, 2, clip=10)
    process = learning.fed_avg(
        SLOPE, optax.sgd(1.0), aggregator=aggregators.as_weighted_aggregator(private)
    )
    assert one_round(process, clients([1], [5, 5, 5]))[0].trainable == -3


def test_a_models_key_differs_by_step_and_by_client():
    model = learning.Model(
        SLOPE.init, lambda w, b, mask, key: w * jax.random.normal(key, mask.shape)
    )
    process = learning.fed_avg(
        model, optax.sgd(1.0), batch_size=1, aggregator=aggregators.SumFactory()
    )
    # 1,600 independent steps have a deviation of 40; shared keys would give 253 or more.
    data, state, moves = clients(*[[0] * 40] * 40), process.initialize(), []
    for _ in range(30):
        weights, _, state = one_round(process, data, state=process.set_model_weights(state, 0.0))
        moves.append(float(weights.trainable))
    assert np.std(moves) == pytest.approx(40, rel=0.4)


def test_a_users_parts_compose(executor):
    def mean_of_rows(state, weights, data):
        totals = fc.sequence_sum(data).x
        update = weights.trainable - totals
        return fc.MeasuredProcessOutput(state, learning.ClientResult(update, totals), ())

    def halfway(steps, trainable, update):
        return fc.MeasuredProcessOutput(steps + 1, trainable - update / 2, {"steps": steps})

    process = learning.compose(
        learning.Broadcaster(),
        learning.ClientWork(SLOPE, mean_of_rows),
        aggregators.MeanFactory(),
        learning.Finalizer(halfway, lambda weights: 7),
    )
    weights, metrics, state = one_round(process, clients([1], [1, 2]))
    assert (weights.trainable, metrics["finalizer"]["steps"], state["finalizer"]) == (1.25, 7, 8)


def dropout_process():
    def loss(params, batch, mask, key):
        keep = jax.random.bernoulli(key, 0.8, batch["x"].shape)
        return (jnp.tanh((batch["x"] * keep) @ params["w"]) @ params["v"] - batch["y"]) ** 2

    def init(key):
        return {"w": jax.random.normal(key, (3, 4)), "v": jnp.ones(4)}

    bounded = aggregators.zeroing_factory(
        5, aggregators.clipping_factory(1, aggregators.MeanFactory())
    )
    model = learning.Model(init, loss)
    return learning.fed_avg(model, optax.sgd(0.05), batch_size=4, epochs=2, aggregator=bounded)


def regression_data():
    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(20), rng.integers(1, 7, 20))
    columns = {"x": rng.normal(size=(len(owners), 3)), "y": rng.normal(size=len(owners))}
    return FederatedDataset.from_arrays(columns, owners)


@pytest.mark.slow
def test_every_executor_and_order_gives_the_same_weights():
    process, data = dropout_process(), regression_data()

    def train(executor, direction=1, seed=3):
        with executor:
            state = process.initialize(seed)
            for ids in (range(13), range(12, 15)):
                state, _ = process.next(state, data.cohort(ids[::direction], capacity=16))
        return plain(process.get_model_weights(state))

    expected = train(fc.EagerExecutor())
    for chunk_size, devices in ((1, 1), (16, 1), (1, 4), (3, 4)):
        assert_matches(train(fc.Executor(chunk_size, devices)), expected)
    assert_matches(train(fc.Executor(3, 4), direction=-1), expected)
    assert not np.allclose(train(fc.Executor(3, 4), seed=4)[0]["w"], expected[0]["w"], atol=0.01)


def test_each_round_and_each_client_shuffles_in_its_own_way():
    # Each step keeps a tenth of the weight, so its digits spell the order of the examples.
    model = learning.Model(lambda key: 0.0, lambda w, b, mask, key: (w - b["x"] / 0.9) ** 2 / 2)
    process = learning.fed_avg(model, optax.sgd(0.9), batch_size=1)
    data, state, orders = clients(*[[1, 2, 3, 4, 5]] * 2), process.initialize(), []
    for _ in range(3):
        start = process.set_model_weights(state, 0.0)
        for client in (0, 1):
            weights, _, state = one_round(process, data, [client], start)
            orders.append(f"{float(weights.trainable) * 1e4:.0f}")
    assert all(sorted(order) == list("12345") for order in orders)
    assert len(set(orders)) >= 5


def test_fifty_cohorts_compile_once():
    process, data = learning.fed_avg(SLOPE, optax.sgd(1.0)), clients(*map(np.ones, range(20)))
    state, rng = process.initialize(), np.random.default_rng(0)
    cohorts = [data.cohort(rng.choice(20, 6, replace=False)) for _ in range(50)]
    with Compilations() as compiled:
        for cohort in cohorts:
            state, _ = process.next(state, cohort)
    assert (compiled.count, state["round"]) == (1, 50)


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.slow
def test_memory_is_flat_from_a_hundred_clients_to_ten_thousand(devices):
    bounded = aggregators.zeroing_factory(
        9, aggregators.clipping_factory(1, aggregators.MeanFactory())
    )
    process = learning.fed_avg(learning.models.linear(512, 512), optax.sgd(0.1), aggregator=bounded)
    columns = {"x": np.zeros((20_000, 512), np.float32), "y": np.zeros(20_000, np.int32)}
    data = FederatedDataset.from_arrays(columns, np.arange(20_000) // 2)
    state = jax.eval_shape(process.initialize)

    def temporary_bytes(size):
        with fc.Executor(devices=devices):
            lowered = jax.jit(process.next).lower(state, data.cohort(range(size)))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    few = temporary_bytes(100)
    assert 2**20 < few < 2**23
    assert temporary_bytes(10_000) < 1.2 * few


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_round_lowers_for_accelerators(platform):
    process = dropout_process()
    traced = jax.jit(process.next).trace(process.initialize(), regression_data().cohort(range(9)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "all_reduce" in text
    assert "all_gather" not in text


@pytest.mark.slow
def test_the_round_has_a_map_reduce_form():
    process, data = dropout_process(), regression_data()
    state, cohort = process.initialize(), data.cohort([3, 1, 4])
    form = fc.to_map_reduce_form(process.next.specialize(state, cohort))
    with fc.EagerExecutor():
        rebuilt, direct = fc.from_map_reduce_form(form)(state, cohort), process.next(state, cohort)
    assert_matches(rebuilt[0]["model_weights"], plain(direct[0]["model_weights"]))
    assert_matches(rebuilt[1], plain(direct[1]))


SGD = optax.sgd(0.1)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"epochs": 1.5}, TypeError, "epochs"),
        ({"server_optimizer": 1.0}, TypeError, "optax optimizer"),
        ({"aggregator": aggregators.MeanFactory}, TypeError, "aggregator"),
        ({"aggregator": aggregators.UnweightedReservoirSamplingFactory(2)}, TypeError, "no single"),
        ({"client_weighting": "size"}, ValueError, "'examples' or 'uniform'"),
        (
            {"client_weighting": "examples", "aggregator": aggregators.UnweightedMeanFactory()},
            ValueError,
            "needs a weighted aggregator",
        ),
    ],
)
def test_a_bad_setting_is_named(settings, error, words):
    with pytest.raises(error, match=words):
        learning.fed_avg(SLOPE, SGD, **settings)


def test_an_integer_weight_is_named():
    with pytest.raises(TypeError, match=r"\['steps'\]` is int32"):
        learning.fed_avg(learning.Model(lambda key: {"w": 0.0, "steps": 0}, SLOPE.loss), SGD)


@pytest.mark.parametrize(
    ("model", "columns", "words"),
    [
        (learning.models.linear(3, 2), {"x": [[1.0, 2.0]], "y": [0]}, "takes 3 features"),
        (learning.models.linear(1, 2), {"x": [[1.0]], "label": [0]}, "columns `x` and `y`"),
        (learning.models.linear(1, 2), {"x": [[1.0]], "y": [0.5]}, "integer labels"),
        (learning.models.linear(1, 2), {"x": [[1.0]], "y": [[0, 1]]}, "logits have shape"),
        (
            learning.Model(SLOPE.init, lambda w, batch, mask, key: jnp.mean(w * batch["x"])),
            {"x": [1.0]},
            "one value an example",
        ),
    ],
)
def test_data_that_does_not_suit_the_model_is_explained(model, columns, words):
    with pytest.raises((TypeError, ValueError), match=words):
        one_round(learning.fed_avg(model, SGD), FederatedDataset.from_arrays(columns, [0]))
