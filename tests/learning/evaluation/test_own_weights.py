"""Weights that stay on clients: what travels, what epsilon covers, and how runs score them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_support import NAN, clients
from personal_support import COHORTS, FIRST, MODEL, TEST, TRAIN, assert_close, mean_loss, trained

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning import ModelOutput, ModelWeights
from fedjax_core.learning.data import FederatedDataset
from support import Compilations, plain

pytestmark = pytest.mark.usefixtures("one_device")

SGD = optax.sgd(0.1)
FED_PER = learning.fed_avg(MODEL, SGD, local="head")
# Each of its two weights has the batch's mean `x` as its gradient, and it keeps that mean.
RUNNING = learning.Model(
    lambda key: ModelWeights({"head": 0.0, "body": 0.0}, {"norm": {"mean": -1.0}, "steps": 0}),
    lambda w, batch, mask, key: ModelOutput(
        (w.trainable["head"] + w.trainable["body"]) * batch["x"],
        non_trainable={
            "norm": {"mean": jnp.mean(batch["x"], where=mask)},
            "steps": w.non_trainable["steps"] + 1,
        },
    ),
)


def private(noise=1.0, clip=1.0):
    return aggregators.DifferentiallyPrivateFactory.gaussian_fixed(noise, 2, clip)


def simulate(process=FED_PER, **settings):
    settings = {"rounds": 4, "sampling": COHORTS, "eval_data": TEST, "progress": False} | settings
    return learning.simulate(process, TRAIN, **settings)


def after_one_round(process, data):
    process = process.for_population(data)
    state, metrics = process.next(process.initialize(), data.cohort(data.client_ids))
    return [plain(process.get_model_weights(state, i)) for i in (None, *range(len(data)))], metrics


def test_local_statistics_stay_and_a_rejected_client_keeps_what_it_had():
    process = learning.fed_avg(RUNNING, optax.sgd(1.0), local=["head", "norm"])
    weights, metrics = after_one_round(process, clients([1], [2, 4], [NAN], []))
    assert_close([w[0]["body"] for w in weights], [-7 / 3] * 5)
    assert [w[0]["head"] for w in weights] == [0, -1, -3, 0, 0]
    assert [w[1]["norm"]["mean"] for w in weights] == [-1, 1, 3, -1, -1]
    assert (weights[0][1]["steps"], metrics["train"]["rejected_clients"]) == (1, 1)


def test_a_private_aggregator_accepts_local_statistics_and_clips_the_shared_weights_alone():
    process = learning.fed_avg(
        RUNNING, optax.sgd(1.0), local=lambda path: path != "body", aggregator=private(0, 3)
    )
    weights, _ = after_one_round(process, clients([3], [5]))
    assert [w[0] for w in weights[1:]] == [{"body": -3, "head": -3}, {"body": -3, "head": -5}]


def test_the_server_optimizer_and_the_broadcaster_never_touch_local_weights():
    decay = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0))
    coarse = learning.quantizing_broadcaster(1)
    process = learning.fed_avg(MODEL, optax.sgd(0.0), decay, local="head", broadcaster=coarse)
    state = trained(process, [["a"]])
    for client in (None, "a"):
        weights = process.get_model_weights(state, client).trainable
        assert_close(weights, {"body": FIRST["body"] / 2, "head": FIRST["head"]})


def test_local_weights_are_not_counted():
    def bits(process):
        process = process.for_population(TRAIN)
        typed = process.next.specialize(jax.eval_shape(process.initialize), TRAIN.cohort(["a"]))
        return np.array([process.upload_bits, *fc.communication(typed)])

    whole = bits(learning.fed_avg(MODEL, SGD))
    assert (whole - bits(FED_PER)).tolist() == [2 * 32] * 3
    assert bits(learning.ditto(MODEL, SGD, proximal_strength=1)).tolist() == whole.tolist()


def test_with_every_weight_local_each_client_trains_alone():
    weights, _ = after_one_round(learning.fed_avg(RUNNING, SGD, local="*"), clients([10], [20]))
    assert_close([w[0]["body"] for w in weights], [0, -1, -2])


def test_fed_sgd_refuses_local_weights_that_it_would_never_train():
    with pytest.raises(ValueError, match="would never be trained"):
        after_one_round(learning.fed_sgd(RUNNING, SGD, local="head"), clients([1]))
    weights, _ = after_one_round(learning.fed_sgd(RUNNING, SGD, local="norm"), clients([1], [2]))
    assert [w[1]["norm"]["mean"] for w in weights] == [-1, 1, 2]


def test_a_table_that_cannot_fit_is_refused_with_its_size():
    process = learning.fed_avg(learning.models.mlp(1000, 1000, hidden=()), SGD, local="0/w")
    with pytest.raises(ValueError, match=r"4,000\.0 GB: 1,000,000 clients"):
        process.for_population(10**6)


def test_a_run_scores_each_client_with_its_own_weights():
    run = simulate(eval_every=1, keep_best="eval/worst_decile/loss")
    own = {i: FED_PER.get_model_weights(run.state, client=i).trainable for i in "ace"}
    losses = [mean_loss(own[i], TEST.client(i)) for i in "ace"]
    expected = {
        "loss": np.average(losses, weights=[3, 4, 2]),
        "num_examples": 9,
        "mean_over_clients": {"loss": np.mean(losses)},
        "worst_decile": {"loss": max(losses)},
        "untrained_clients": 1,
    }
    assert_close(dict(run.history[-1]["eval"]), expected)
    with Compilations() as compiled:
        best = FED_PER.evaluate_clients(run.best.weights, TEST)
    assert (best.worst_decile["loss"], compiled.count) == (run.best.value, 0)


@pytest.mark.parametrize(
    ("ids", "message"),
    [(["a", "z"], "1 of its 2 clients, such as 'z', match no"), ([0], "not divided by client")],
)
def test_test_clients_without_weights_are_refused_before_any_training(ids, message):
    strangers = FederatedDataset.from_clients(dict.fromkeys(ids, TEST.client("a")))
    with pytest.raises(ValueError, match=f"`eval_data` must hold.*{message}.*partition_like"):
        simulate(eval_data=strangers, callbacks=[lambda *_: pytest.fail("It trained.")])
    with pytest.raises(ValueError, match=message):
        FED_PER.evaluate_clients(FED_PER.for_population(TRAIN).initialize(), strangers)


def test_an_id_is_never_taken_for_a_position():
    data = FederatedDataset.from_clients({i: {"x": np.float32([i])} for i in (1, 2, -(2**40))})
    process = learning.fed_avg(RUNNING, SGD, local="norm")
    state = learning.simulate(process, data, rounds=1, clients_per_round=3, progress=False).state
    means = [process.get_model_weights(state, i)[1]["norm"]["mean"] for i in (1, 2, -(2**40))]
    assert plain(means) == [1, 2, -(2**40)]
    for stranger in (0, "1"):
        with pytest.raises(ValueError, match="No training client has the id"):
            process.get_model_weights(state, stranger)


@pytest.mark.parametrize("process", [FED_PER, learning.ditto(MODEL, SGD, proximal_strength=1)])
def test_new_weights_reach_the_clients_that_have_not_trained(process):
    before, ones = trained(process, [["a"]]), jax.tree.map(np.ones_like, FIRST)
    after = process.set_model_weights(before, ones)
    assert_close(process.get_model_weights(after, "b").trainable, ones)
    assert_close(*(process.get_model_weights(x, "a").trainable["head"] for x in (before, after)))


@pytest.mark.slow
def test_a_resumed_run_has_the_same_bits_and_loading_the_server_alone_warns(tmp_path):
    settings = {"checkpoint_dir": tmp_path, "keep_best": "eval/loss"}
    simulate(rounds=2, **settings)
    resumed, whole = simulate(**settings), simulate(keep_best="eval/loss")
    chex.assert_trees_all_equal(*((x.state, x.best.weights) for x in (resumed, whole)))
    assert list(resumed.history) == list(whole.history)
    with pytest.warns(RuntimeWarning, match="weights of their own"):
        learning.load_weights(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("runs_at_once", [1, 2])
def test_a_sweep_scores_as_each_run_would(runs_at_once):
    def make(rate):
        inner = optax.sgd(rate)
        return learning.fed_recon(MODEL, SGD, local="head", reconstruction_optimizer=inner)

    for build in (make, lambda rate: learning.fed_avg(MODEL, optax.sgd(rate), local="head")):
        shared = {"rounds": 4, "sampling": COHORTS, "eval_data": TEST, "progress": False}
        rates = {"rate": [0.1, 0.3]}
        for run in learning.sweep(
            build, TRAIN, settings=rates, runs_at_once=runs_at_once, **shared
        ):
            assert_close(
                run.history[-1]["eval"], simulate(build(**run.settings)).history[-1]["eval"]
            )


def test_a_state_of_other_clients_is_refused():
    others = FederatedDataset.from_clients(dict.fromkeys("vwxyz", TEST.client("a")))
    with pytest.raises(ValueError, match="other clients"):
        learning.simulate(
            FED_PER, others, rounds=1, clients_per_round=1, initial_state=trained(FED_PER)
        )


@pytest.mark.parametrize(
    "build",
    [
        lambda **more: learning.fed_avg(MODEL, SGD, local="head", **more),
        pytest.param(
            lambda **more: learning.ditto(MODEL, SGD, proximal_strength=1, **more),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_epsilon_takes_credit_for_poisson_sampling_but_not_for_cohorts_of_one_size(build):
    process, settings = build(aggregator=private()), {"clients_per_round": 2, "delta": 1e-5}
    sampled, fixed = (simulate(process, sampling=x, **settings) for x in ("poisson", "uniform"))
    budget = {"noise_multiplier": 1, "delta": 1e-5}
    expected = aggregators.epsilon(sampling_rate=0.4, rounds=4, **budget)
    assert sampled.history[-1]["epsilon"] == pytest.approx(expected)
    visits = max(sum(i in cohort for cohort in fixed.cohorts) for i in "abcde")
    expected = aggregators.epsilon(rounds=visits, **budget)
    assert fixed.history[-1]["epsilon"] == pytest.approx(expected, 1e-3)
    assert "what a client keeps for itself has no noise" in sampled.privacy


@pytest.mark.slow
def test_dp_sgd_counts_the_steps_on_the_head_too():
    def epsilon(algorithm, local_steps, **settings):
        privacy = aggregators.privacy.DPSGD(1.0, 1.0)
        process = algorithm(
            MODEL, SGD, local_steps=local_steps, example_privacy=privacy, **settings
        )
        return simulate(process, delta=1e-5).history[-1]["epsilon"]

    assert epsilon(learning.fed_rep, 2, local="head", head_epochs=2) == epsilon(learning.fed_avg, 6)


@pytest.mark.parametrize("exposure", [None, "new", "old", "moved", "gathered", "not local"])
def test_no_epsilon_holds_if_the_server_reads_what_clients_keep(exposure):
    mechanism = private().create("float32")

    @fc.federated_computation
    def initialize():
        first = np.zeros(3, np.float32), np.zeros(3, np.float32)
        return fc.federated_zip((mechanism.initialize(), *fc.federated_value(first, fc.SERVER)))

    @fc.federated_computation(initialize.type_signature.result, fc.at_clients("float32"))
    def step(state, value):
        noise, old, model = state
        own = fc.federated_gather(old, local=True)
        new = fc.federated_scatter(old, own + value, local=exposure != "not local")
        output = mechanism.next(noise, own)
        read = {"new": new, "old": old, "gathered": fc.federated_sum(own)}
        model = old if exposure == "moved" else model + read.get(exposure, output.result)
        return fc.federated_zip((output.state, new, model)), ()

    process = fc.IterativeProcess(initialize, step)
    if exposure is None:
        expected = aggregators.epsilon(noise_multiplier=1, rounds=1, delta=1e-5)
        assert aggregators.PrivacyAccountant(process).epsilon(1, 1e-5) == pytest.approx(expected)
    else:
        with pytest.raises(ValueError, match="No epsilon holds"):
            aggregators.PrivacyAccountant(process)


def test_a_test_set_is_dealt_as_the_training_set_is():
    train = FederatedDataset.from_clients({"a": {"y": [0, 0, 0, 1]}, "b": {"y": [1, 0]}, "c": {}})
    pooled = FederatedDataset.from_clients({0: {"y": [0] * 8 + [1] * 2 + [2] * 3, "i": range(13)}})
    for seed in range(5):
        dealt = learning.data.partition_like(pooled, train, seed=seed)
        counts = [np.bincount(dealt.client(i)["y"], minlength=3).tolist() for i in "abc"]
        assert counts == [[6, 1, 2], [2, 1, 1], [0, 0, 0]]
        assert sorted(dealt.columns["i"]) == list(range(13))
    with pytest.raises(ValueError, match="need a column 'i'"):
        learning.data.partition_like(pooled, train, label="i")


@pytest.mark.parametrize("size", range(6))
def test_shards_divide_a_sequence(size):
    whole = fc.Sequence.from_arrays(np.arange(5), size)
    assert [plain(list(whole.shard(3, i))) for i in range(3)] == [
        list(range(size))[i::3] for i in range(3)
    ]
