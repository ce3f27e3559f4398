import math
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from run_support import assert_same_run, contents

import fedjax_core as fc
from fedjax_core import aggregators, learning
from support import Compilations, assert_matches, plain

ONE_DEVICE = fc.Executor(devices=1)
DATA = learning.data.FederatedDataset.from_arrays(
    {"y": np.arange(12.0)}, [0, 0, 0, 1, 1, 2, 2, 2, 2, 3, 4, 5]
)
FOURS = learning.data.FederatedDataset.from_clients({0: {"y": [4.0, 4.0]}})


def mean_model(target_scale=1.0):
    def loss(w, batch, mask, key):
        return (w - target_scale * batch["y"]) ** 2 / 2

    return learning.Model(lambda key: jnp.float32(0), loss)


def descent(rate, server_rate=1.0, scale=1.0):
    optimizers = optax.sgd(rate), optax.sgd(server_rate)
    return learning.fed_avg(mean_model(scale), *optimizers, batch_size=1, shuffle=False)


def on_fours(make_process=descent, **options):
    defaults = {"rounds": 1, "clients_per_round": 1, "progress": False, "executor": ONE_DEVICE}
    return learning.sweep(make_process, FOURS, **defaults | options)


def weights(runs):
    return [float(run.state["model_weights"].trainable) for run in runs]


@pytest.mark.slow
def test_each_run_equals_its_own_simulation():
    model = learning.Model(lambda key: jax.random.normal(key), mean_model().loss)

    def private(rate, clip, noise):
        factory = aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
            noise, 3, clip, clipped_count_stddev=4.0
        )
        return learning.fed_avg(
            model, optax.sgd(rate), optax.adam(0.1), batch_size=2, aggregator=factory
        )

    shared = {"rounds": 3, "clients_per_round": 3, "eval_data": DATA, "eval_every": 2}
    shared |= {"delta": 1e-3, "progress": False}
    points = [{"rate": 0.1, "clip": 1, "noise": 1}, {"rate": 0.3, "clip": 0.5, "noise": 2}]
    runs = learning.sweep(
        private,
        DATA,
        settings=points,
        seeds=[0, 7],
        **shared,
    )

    assert [(run.settings, run.seed) for run in runs] == [(p, s) for p in points for s in (0, 7)]
    process = private(**points[1])
    for run in runs[2:]:
        alone = learning.simulate(process, DATA, seed=run.seed, executor=ONE_DEVICE, **shared)
        for ours, theirs in zip(run.history, alone.history, strict=True):
            assert_matches(dict(sorted(ours.items())), plain(dict(sorted(theirs.items()))))
        assert weights([run]) == pytest.approx(weights([alone]), rel=1e-5)
        assert fc.type_of(run.state) == fc.type_of(alone.state)
        assert run.cohorts == alone.cohorts and all(
            x in repr(runs) for x in run.privacy.split("\n")
        )
        assert run.privacy.startswith(alone.privacy) and "its run alone" in run.privacy
    assert runs.table[0]["epsilon"] > runs.table[2]["epsilon"] and "its run alone" in repr(runs)


@pytest.mark.slow
def test_a_batch_of_classifiers_equals_their_own_simulations():
    x = np.random.default_rng(0).normal(size=(12, 64))
    data = learning.data.FederatedDataset.from_arrays(
        {"x": x, "y": np.arange(12) % 3}, [0, 1, 1] * 4
    )
    model = learning.models.linear(64, 3)

    def clipped_momentum(rate):
        factory = aggregators.clipping_factory(0.5, aggregators.MeanFactory())
        return learning.fed_avg(model, optax.sgd(rate, 0.9), batch_size=3, aggregator=factory)

    shared = {"rounds": 2, "clients_per_round": 2, "progress": False, "executor": ONE_DEVICE}
    runs = learning.sweep(clipped_momentum, data, settings={"rate": [0.01, 0.1]}, **shared)
    alone = learning.simulate(clipped_momentum(0.1), data, **shared)

    assert_matches(runs[1].state["model_weights"], plain(alone.state["model_weights"]))


def test_a_grid_fills_uneven_batches_and_may_vary_the_model():
    settings = {"rate": [0.5, 1, 0.25], "server_rate": 2, "scale": [1, 2, 3]}

    runs = on_fours(settings=settings, runs_at_once=2, eval_data=FOURS)

    ends = [(2 * 4 * s * (1 - (1 - r) ** 2), 4 * s) for r in (0.5, 1, 0.25) for s in (1, 2, 3)]
    assert weights(runs) == [end for end, _ in ends]
    assert [row["eval/loss"] for row in runs.table] == [(end - y) ** 2 / 2 for end, y in ends]
    assert runs.best() == {"rate": 0.25, "server_rate": 2, "scale": 1}
    assert runs.to_dataframe().shape == (9, 8) and runs._repr_html_().count("<tr>") == 10


@pytest.mark.parametrize("runs_at_once", [1, 2])
def test_more_runs_compile_nothing_more(runs_at_once):
    def compilations(rates, seeds):
        with Compilations() as counted:
            runs = on_fours(settings={"rate": rates}, seeds=seeds, runs_at_once=runs_at_once)
        assert weights(runs) == pytest.approx([4 - 4 * (1 - r) ** 2 for r in rates for _ in seeds])
        return counted.count

    first = compilations([0.1, 0.2], [0])

    assert compilations([0.1, 0.2, 0.3, 0.4, 0.5], [0, 1, 2]) <= min(first, 3)


def test_a_diverging_run_leaves_its_batch_alone_and_is_never_the_best():
    with pytest.warns(RuntimeWarning, match="1 of 2 runs"):
        runs = on_fours(settings={"rate": [1e30, 0.5]}, rounds=2)

    assert weights(runs) == [0, 4 * (1 - 0.5**4)]
    assert [(row["rejected_clients"], row["skipped_rounds"]) for row in runs.table] == [
        (2, 2),
        (0, 0),
    ]
    assert math.isnan(runs.table[0]["train/loss"]) and runs.best("train/loss") == {"rate": 0.5}


@pytest.mark.slow
def test_a_process_alone_is_swept_over_seeds():
    model = learning.Model(lambda key: jax.random.normal(key), mean_model().loss)
    process = learning.scaffold(model, optax.sgd(0.5), shuffle=False)

    runs = on_fours(process, seeds=range(2))

    starts = [float(jax.random.normal(jax.random.key(seed))) for seed in range(2)]
    assert weights(runs) == pytest.approx([(start + 4) / 2 for start in starts])


class RoundRobin(learning.Sampler):
    def sample(self, context):
        return context.data.client_ids[[context.round % context.data.num_clients]]


@pytest.mark.parametrize("runs_at_once", [1, 2])
@pytest.mark.slow
def test_every_metric_is_reported_under_a_users_sampler(runs_at_once):
    def loss(w, batch, mask, key):
        return learning.ModelOutput((w - batch["y"]) ** 2 / 2, {"above": w > batch["y"]})

    def process(rate):
        return learning.fed_avg(learning.Model(lambda key: jnp.float32(0), loss), optax.sgd(rate))

    def doubled(state):
        return {"weight": 2 * float(state["model_weights"].trainable)}

    runs = learning.sweep(
        process,
        DATA,
        settings={"rate": [1, 0.5, 2]},
        rounds=1,
        sampling=RoundRobin(),
        eval_data={"all": DATA, "fours": FOURS, "twice": doubled},
        runs_at_once=runs_at_once,
        executor=ONE_DEVICE,
        progress=False,
    )

    # Client 1 holds 3 and 4, so one step from 0 ends at 3.5 times the rate.
    assert [row["eval/twice/weight"] for row in runs.table] == [7, 3.5, 14]
    assert [row["eval/all/above"] for row in runs.table] == pytest.approx([4 / 12, 2 / 12, 7 / 12])
    assert runs.best("eval/fours/loss") == {"rate": 1} and runs[2].cohorts == [[1]]


def test_a_loss_that_explodes_and_stays_finite_is_warned_of():
    with pytest.warns(RuntimeWarning, match="1 of 2 runs diverged"):
        on_fours(settings={"rate": [0.5, 4]}, rounds=4)


def noisy(rate, momentum=0.5):
    factory = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 3, 1.0)
    server = optax.sgd(1.0, momentum)
    return learning.fed_avg(mean_model(), optax.sgd(rate), server, batch_size=2, aggregator=factory)


def resumable(rounds, folder=None, make_process=noisy, **options):
    defaults = {"settings": {"rate": [0.1, 0.2, 0.3]}, "runs_at_once": 2, "seeds": [0, 1]}
    defaults |= {"clients_per_round": 3, "eval_data": DATA, "eval_every": 2, "delta": 1e-3}
    defaults |= {"executor": ONE_DEVICE, "progress": False, "checkpoint_dir": folder}
    return learning.sweep(make_process, DATA, rounds=rounds, **defaults | options)


@pytest.mark.slow
def test_a_sweep_goes_on_with_more_rounds_and_seeds_and_refuses_any_other_change(tmp_path):
    resumable(3, tmp_path, seeds=[0])
    before = contents(first := tmp_path / "seed-0-from-0")

    for changes, message in [
        ({"settings": {"rate": [0.1, 0.25, 0.3]}}, "`settings` was"),
        ({"make_process": lambda rate: noisy(rate, 0.75)}, "server_optimizer` has changed"),
        ({"eval_data": FOURS}, "`eval_data` was '12 examples"),
    ]:
        with pytest.raises(ValueError, match=message) as raised:
            resumable(5, tmp_path, **changes)
        assert "allow_changes" not in str(raised.value) and contents(first) == before
    for run, unbroken in zip(resumable(5, tmp_path), resumable(5), strict=True):
        assert_same_run(run, unbroken)


@pytest.mark.slow
def test_a_finished_sweep_is_read_from_its_checkpoints(tmp_path):
    options = {"settings": {"rate": [0.25, 0.5]}, "checkpoint_dir": tmp_path}
    on_fours(**options)
    before = contents(tmp_path / "seed-0-from-0")

    assert weights(on_fours(**options)) == [4 - 4 * 0.75**2, 4 - 4 * 0.5**2]
    assert contents(tmp_path / "seed-0-from-0") == before
    with pytest.raises(ValueError, match="different run"):
        on_fours(lambda rate: descent(rate, server_rate=0.5), **options)


def slowly(state):
    time.sleep(0.02 * (__name__ == "__main__"))
    return {"round": state["round"]}


KILLED = {"eval_data": {"test": DATA, "slow": slowly}, "delta": None}


@pytest.mark.slow
def test_a_sweep_that_is_killed_resumes_to_the_same_bits(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    for batch in ("seed-0-from-2", "seed-1-from-0"):
        with subprocess.Popen([sys.executable, __file__, tmp_path], env=environment) as child:
            try:
                while not list(tmp_path.glob(f"{batch}/checkpoint-0000001?.fc")):
                    assert child.poll() is None
                    time.sleep(0.005)
            finally:
                child.kill()
        assert not (tmp_path / batch / "checkpoint-00000060.fc").exists()

    resumed = resumable(60, tmp_path, **KILLED)

    for run, unbroken in zip(resumed, resumable(60, **KILLED), strict=True):
        assert_same_run(run, unbroken)
        assert run.cohorts == unbroken.cohorts


def clipped(clip):
    factory = aggregators.clipping_factory(clip, aggregators.MeanFactory())
    return learning.fed_avg(mean_model(), optax.sgd(0.1), aggregator=factory)


def from_text(clip):
    factory = aggregators.from_spec(f"clipping({clip}) | mean")
    return learning.fed_avg(mean_model(), optax.sgd(0.1), aggregator=factory)


def batched(size):
    return learning.fed_avg(mean_model(), optax.sgd(0.1), batch_size=size)


@pytest.mark.parametrize(
    ("make_process", "options", "message"),
    [
        (clipped, {"settings": {"clip": [1, -1]}}, "settings were {'clip': -1}"),
        (clipped, {"settings": {"clip": [1, 2]}, "delta": 1e-5}, "No epsilon holds"),
        (batched, {"settings": {"size": [1, 2]}}, "once for each value"),
        (from_text, {"settings": {"clip": [1, 2]}}, "Hand it to a factory as a number"),
        (descent, {"settings": {"rate": [0.1, math.nan]}}, "is NaN"),
        (descent, {"settings": {"rate": []}}, "is empty"),
        (descent, {"settings": {"rate": ["fast"]}}, "varies numbers"),
        (descent, {"settings": [{"rate": 1}, {"scale": 1}]}, "same names"),
        (descent, {"settings": {"rate": 1}, "seeds": [1, 1]}, "twice"),
        (descent, {"settings": {"rate": 1}, "seeds": 3}, "range"),
        (descent, {"settings": {"rate": [1, 1.0]}}, "twice"),
        (descent, {"settings": {"rate": 1}, "checkpoint_every": 2}, "needs `checkpoint_dir`"),
        (descent(0.1), {"settings": {"rate": [1, 2]}}, r"function of \(rate\)"),
    ],
)
def test_bad_settings_fail_before_any_run(make_process, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        on_fours(make_process, **options)


if __name__ == "__main__":
    resumable(60, sys.argv[1], checkpoint_every=3, **KILLED)
