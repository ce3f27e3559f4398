"""What all the algorithms promise."""

import os
import subprocess
import sys

import algorithm_support
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from algorithm_support import INF, NAN, SLOPE, clients, one_round, run_with_dropout

import fedjax_core as fc
from fedjax_core import aggregators, learning
from fedjax_core.learning import ModelOutput, ModelWeights
from support import Compilations, assert_matches, plain

pytestmark = pytest.mark.usefixtures("one_device")

SGD = optax.sgd(1.0)
# With one step a client, each one's first round sends the gradient.
ALGORITHMS = {
    "fed_avg": lambda model, *server, **more: learning.fed_avg(model, SGD, *server, **more),
    "fed_prox": lambda model, *server, **more: learning.fed_prox(
        model, SGD, *server, proximal_strength=1, **more
    ),
    "fed_sgd": learning.fed_sgd,
    "mime_lite": lambda model, *server, **more: learning.mime_lite(model, SGD, *server, **more),
    "scaffold": lambda model, *server, **more: learning.scaffold(model, SGD, *server, **more),
    "fed_nova": lambda model, *server, **more: learning.fed_nova(model, SGD, *server, **more),
}
PRIVATE = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1, 2, 1)


def batch_norm_loss(weights, batch, mask, key):
    """Its running mean is the last batch's, and it has frozen leaves."""
    state = weights.non_trainable
    mean = jnp.sum(batch["x"], where=mask) / mask.sum()
    normalized = batch["x"] - mean + jnp.exp(state["frozen"]).sum()
    changed = dict(state, mean=mean, batches=state["batches"] + 1)
    return ModelOutput(weights.trainable * normalized, non_trainable=changed)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.slow
def test_batch_norm_statistics_go_around_the_server_optimizer(name):
    state = {"batches": 0, "frozen": np.float32([0.1, -INF]), "mean": 0.0}
    model = learning.Model(lambda key: ModelWeights(0.0, state), batch_norm_loss)
    process = ALGORITHMS[name](model, optax.adam(0.5), batch_size=4, shuffle=False)
    data = clients([0], [1, 2, 9], [NAN] * 9, [])  # Padding would repeat the 9.
    with fc.Executor(chunk_size=2, devices=2):
        weights, metrics, _ = one_round(process.for_population(4), data)
    assert plain(weights.non_trainable) == dict(plain(state), batches=1, mean=3)
    assert weights.trainable == pytest.approx(-0.5, 1e-4)
    assert metrics["train"]["rejected_clients"] == 1


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "fed_avg"])
@pytest.mark.slow
def test_a_robust_rule_a_compressor_and_half_precision_work(name):
    model = learning.Model(
        lambda key: ModelWeights(jnp.bfloat16(0), 2.0),
        lambda w, batch, mask, key: w.trainable * w.non_trainable * batch["x"],
    )
    rule = aggregators.TopKFactory(1, aggregators.MedianFactory())
    process = ALGORITHMS[name](model, learning.server_momentum(np.float32(1)), aggregator=rule)
    weights, _, _ = one_round(process.for_population(3), clients([1], [2], [1e6]))
    assert (plain(weights), weights.trainable.dtype) == ([-4, 2], jnp.bfloat16)


def test_a_client_whose_weights_are_finite_but_whose_update_overflows_is_rejected():
    model = learning.Model(lambda key: 2e38, SLOPE.loss)
    process = learning.fed_avg(model, SGD, local_steps=2)
    weights, metrics, _ = one_round(process, clients([2e38], [0]))  # From 2e38 to -2e38.
    assert (weights.trainable, metrics["skipped"]) == (np.float32(2e38), 0)
    assert metrics["train"]["rejected_clients"] == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [("mime_lite", {}), ("fed_nova", {"effective_steps": 2})],
)
@pytest.mark.slow
def test_an_algorithm_whose_uploads_are_all_noised_has_an_epsilon(name, settings):
    process = ALGORITHMS[name](SLOPE, SGD, aggregator=PRIVATE, **settings)
    run = learning.simulate(
        process, clients([1], [2]), rounds=1, clients_per_round=2, delta=1e-5, progress=False
    )
    assert run.history[0]["epsilon"] == pytest.approx(4.38, abs=0.01)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("scaffold", {}), ("fed_nova", {}), ("mime_lite", {"aggregate_gradients": False})],
)
def test_what_would_go_around_a_private_aggregator_is_refused(name, settings):
    with pytest.raises(ValueError, match="around the private aggregator"):
        ALGORITHMS[name](SLOPE, SGD, aggregator=PRIVATE, **settings)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: learning.fed_avg(SLOPE, SGD, epochs=2, local_steps=3), ValueError, "not both"),
        (lambda: learning.fed_sgd(SLOPE, SGD, local_steps=0), ValueError, "local_steps"),
        (lambda: learning.fed_sgd(SLOPE, None), TypeError, "server_optimizer"),
        (lambda: learning.fed_prox(SLOPE, SGD, proximal_strength=-1), ValueError, "proximal"),
        (lambda: learning.fed_prox(SLOPE, SGD, proximal_strength=NAN), ValueError, "proximal"),
        (lambda: learning.mime_lite(SLOPE, 0.1), TypeError, "base_optimizer"),
        (lambda: learning.fed_nova(SLOPE, SGD, effective_steps=0), ValueError, "effective_steps"),
        (lambda: learning.scaffold(SLOPE, SGD, variate_weighting="n"), ValueError, "variate_w"),
        (lambda: learning.scaffold(SLOPE, SGD, aggregator="mean"), TypeError, "aggregator"),
    ],
)
def test_a_bad_setting_is_named(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_cohorts_of_30_to_60_share_programs_and_equal_the_unpadded_ones():
    rng = np.random.default_rng(0)
    rows = [rng.normal(size=size).astype(np.float32) for size in rng.integers(1, 6, 100)]
    data, process = clients(*rows), learning.fed_avg(SLOPE, SGD, batch_size=5, shuffle=False)
    cohorts = [rng.choice(100, size, replace=False) for size in [*range(30, 61), *range(31, 60)]]
    state, expected = process.initialize(), 0.0
    with fc.Executor(), Compilations() as compiled:
        for ids in cohorts:
            weights, _, state = one_round(process, data, ids, state)
            expected -= np.concatenate([rows[i] for i in ids]).mean(dtype=float)
            assert float(weights.trainable) == pytest.approx(expected, abs=1e-5)
    assert compiled.count <= 3


@pytest.mark.slow
def test_a_seed_fixes_a_run_in_any_process_order_and_chunk_size():
    # This process's hashes are random, or from another seed.
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    other = subprocess.check_output(
        [sys.executable, "-c", "import algorithm_support as s; print(s.run_with_dropout())"],
        cwd=os.path.dirname(algorithm_support.__file__),
        env=dict(os.environ, PYTHONHASHSEED=hash_seed, JAX_PLATFORMS="cpu"),
        text=True,
    )
    ours = run_with_dropout()
    assert other.strip() == str(ours)
    assert_matches(run_with_dropout(direction=-1, chunk_size=3), ours)


@pytest.mark.parametrize("aggregator", [None, aggregators.MedianFactory()])
@pytest.mark.slow
def test_a_round_without_examples_has_no_loss(aggregator):
    process = learning.fed_avg(SLOPE, SGD, aggregator=aggregator)
    with pytest.warns(RuntimeWarning):
        run = learning.simulate(
            process,
            clients([NAN], [INF], [], [1]),
            rounds=3,
            sampling=[[0, 1], [2], [3]],
            progress=False,
        )
    train = [record["train"] for record in run.history]
    assert [np.isnan(metrics["loss"]) for metrics in train] == [True, True, False]
    assert [metrics["rejected_clients"] for metrics in train] == [2, 0, 0]
