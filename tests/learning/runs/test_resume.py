"""A resumed run is the unbroken one, and any other call is refused."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from run_support import (
    MODEL,
    TRAIN,
    assert_same_run,
    contents,
    dataset,
    fed_avg,
    private_fed_adam,
    regression,
    simulate,
)

import fedjax_core as fc
from fedjax_core import aggregators, learning

PRIVATE = {"sampling": "poisson", "delta": 1e-5}


def scheduled(boundary=1000, momentum=0.9):
    """Neither setting has any effect on the first round."""
    rate = optax.piecewise_constant_schedule(1.0, {boundary: 0.3})
    return fed_avg(server=optax.sgd(rate, momentum))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    simulate(3, scheduled(), eval_data=TRAIN, checkpoint_dir=folder)
    return folder


def copy_from_older_jax(folder, copy, library="jax"):
    """A copy whose program has another digest, as another release would trace it."""
    name = "checkpoint-00000003.fc"
    content = fc.load(folder / name)
    header = json.loads(content["header"].tobytes())
    header["identity"]["versions"][library] = "0.0.1"
    header["identity"]["round"]["digest"] = "other"
    content["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    fc.save(content, copy / name)


def test_three_rounds_and_three_more_of_fed_adam_with_adaptive_clipping_are_six(tmp_path):
    settings = {"process": private_fed_adam(), "eval_data": TRAIN, "eval_every": 2, **PRIVATE}
    seen = []

    first = simulate(3, checkpoint_dir=tmp_path, **settings)
    resumed = simulate(
        6, checkpoint_dir=tmp_path, callbacks=[lambda r, _: seen.append(r)], **settings
    )

    assert [record["round"] for record in seen] == [4, 5, 6]
    assert list(first.history["eval/loss"]) == [2, 3]
    assert list(resumed.history["eval/loss"]) == [2, 4, 6]
    assert_same_run(resumed, simulate(6, **settings))


@pytest.mark.slow
def test_ten_private_rounds_and_ten_more_cost_twenty_and_draw_no_noise_twice(tmp_path):
    # No client has a gradient, so each step is the noise.
    model = learning.Model(lambda key: jnp.zeros(2), lambda w, batch, *_: 0 * batch["x"] @ w)
    noisy = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2, 2, 1)
    process, path = fed_avg(model, aggregator=noisy), [np.zeros(2)]
    note = [lambda record, state: path.append(process.get_model_weights(state).trainable)]

    for rounds in (10, 20):
        run = simulate(rounds, process, checkpoint_dir=tmp_path, callbacks=note, **PRIVATE)

    planned = aggregators.epsilon(noise_multiplier=2, sampling_rate=0.4, rounds=20, delta=1e-5)
    assert run.history[-1]["epsilon"] == planned
    assert len(np.unique(np.diff(path, axis=0).round(4), axis=0)) == 20


@pytest.mark.slow
def test_bounds_that_the_old_last_round_capped_are_restated(tmp_path):
    settings = {"process": private_fed_adam(), **PRIVATE}

    capped = simulate(133, checkpoint_dir=tmp_path, **settings).history["epsilon"]
    extended = simulate(150, checkpoint_dir=tmp_path, **settings)

    assert capped[130] < extended.history["epsilon"][130]
    assert_same_run(extended, simulate(150, **settings))


def test_another_delta_restates_every_epsilon_but_other_noise_is_refused(tmp_path):
    settings = {"sampling": "poisson", "checkpoint_dir": tmp_path}
    simulate(2, private_fed_adam(), **settings)

    for rounds, delta in ((3, 1e-3), (4, 1e-5), (5, None)):
        run = simulate(rounds, private_fed_adam(), delta=delta, **settings)
        assert_same_run(run, simulate(rounds, private_fed_adam(), sampling="poisson", delta=delta))
    with pytest.raises(ValueError, match=r"aggregator was .*1\.5.* is now .*1\.5001"):
        simulate(6, private_fed_adam(1.5001), delta=1e-5, **settings)


def test_a_finished_run_is_given_back_and_cannot_be_shortened(tmp_path):
    settings = {"eval_data": TRAIN, "checkpoint_dir": tmp_path}
    run = simulate(4, **settings)
    before = contents(tmp_path)

    assert_same_run(simulate(4, **settings), run)
    with pytest.raises(ValueError, match="already done 4 rounds, and cannot go back to round 3"):
        simulate(3, **settings)
    assert contents(tmp_path) == before


def test_a_round_that_becomes_the_last_is_evaluated(tmp_path):
    simulate(4, eval_data=TRAIN, checkpoint_dir=tmp_path, checkpoint_every=3)
    (tmp_path / "checkpoint-00000004.fc").unlink()

    run = simulate(3, eval_data=TRAIN, checkpoint_dir=tmp_path)

    assert_same_run(run, simulate(3, eval_data=TRAIN))


@pytest.mark.slow
def test_it_resumes_on_other_devices_with_the_data_elsewhere(tmp_path):
    simulate(3, checkpoint_dir=tmp_path)
    wide = fc.Executor(chunk_size=3, devices=4)

    simulate(
        5,
        fed_avg(),
        TRAIN.keep_on("host"),
        checkpoint_dir=tmp_path,
        checkpoint_every=1,
        executor=wide,
    )
    run, unbroken = simulate(7, checkpoint_dir=tmp_path), simulate(7)

    assert run.history["train/num_examples"] == unbroken.history["train/num_examples"]
    np.testing.assert_allclose(
        *(jax.tree.leaves(x.state["model_weights"]) for x in (run, unbroken)), 1e-5
    )


WIDER = learning.Model(lambda key: {"w": jnp.zeros(2), "b": jnp.zeros(3)}, MODEL.loss)
SERVER = optax.sgd(optax.piecewise_constant_schedule(1.0, {1000: 0.3}), 0.9)
CLIPPED = aggregators.clipping_factory(1e6, aggregators.MeanFactory())
CHANGES = {
    "`seed` was 0, and is now 1": lambda: {"seed": 1},
    "`clients_per_round` was 2, and is now 3": lambda: {"clients_per_round": 3},
    "`sampling` was 'uniform', and is now 'poisson'": lambda: {"sampling": "poisson"},
    "`client_dropout` was 0.0, and is now 0.1": lambda: {"client_dropout": 0.1},
    "training data set was 31 examples": lambda: {"train": dataset(TRAIN.columns["y"][::-1])},
    "evaluation data set was": lambda: {"eval_data": dataset(np.zeros(31))},
    r"trainable/b` was absent, and is now float32\[3\]": lambda: {
        "process": fed_avg(WIDER, server=SERVER)
    },
    "initial value of `.*/w` differs": lambda: {
        "process": fed_avg(regression(start=0.5), server=SERVER)
    },
    "a round computes .* model's code": lambda: {
        "process": fed_avg(regression(jnp.abs), server=SERVER)
    },
    "the evaluation computes": lambda: {
        "process": fed_avg(regression(eval_penalty=jnp.abs), server=SERVER)
    },
    r"gone: -0\.1\. .* new: -0\.2\.": lambda: {"process": fed_avg(rate=0.2, server=SERVER)},
    r"gone: 1000\. .* new: 2000\.": lambda: {"process": scheduled(boundary=2000)},
    "a round computes": lambda: {"process": fed_avg(server=SERVER, batch_size=4)},
    "aggregator was MeanFactory.*clipping": lambda: {
        "process": fed_avg(server=SERVER, aggregator=CLIPPED)
    },
}


@pytest.fixture(scope="module")
def same():
    """Built anew, as another process would."""
    return {"process": scheduled(), "eval_data": TRAIN}


@pytest.mark.parametrize("difference", CHANGES)
def test_a_different_run_is_refused_with_the_difference(saved, same, difference):
    before = contents(saved)

    with pytest.raises(ValueError, match=f"(?s)different run.*{difference}"):
        simulate(6, checkpoint_dir=saved, **same | CHANGES[difference]())

    assert contents(saved) == before


def test_the_same_run_in_other_words_resumes(saved, same, tmp_path):
    shutil.copy(saved / "checkpoint-00000003.fc", tmp_path)

    run = simulate(5, train=dataset(), sampling="fixed", checkpoint_dir=str(tmp_path), **same)

    assert_same_run(run, simulate(5, **same))


@pytest.mark.parametrize("library", ["jax", "fedjax-core"])
def test_under_other_versions_it_resumes_and_says_what_was_compared(saved, same, tmp_path, library):
    copy_from_older_jax(saved, tmp_path, library)

    with pytest.warns(RuntimeWarning, match=rf"{library} 0\.0\.1, now .* the first round agree"):
        run = simulate(5, checkpoint_dir=tmp_path, **same)

    assert_same_run(run, simulate(5, **same))


@pytest.mark.parametrize(
    "process",
    [
        lambda: scheduled(momentum=0.8),
        lambda: scheduled(boundary=2000),
        lambda: fed_avg(regression(jnp.abs), server=SERVER),
    ],
    ids=["momentum", "schedule", "loss"],
)
def test_under_other_versions_a_different_run_is_still_refused(saved, tmp_path, process):
    copy_from_older_jax(saved, tmp_path)

    with pytest.raises(ValueError, match=r"a round computes .* Versions differ too: jax 0\.0\.1"):
        simulate(5, process(), checkpoint_dir=tmp_path)


@pytest.mark.slow
def test_the_code_behind_a_host_callback_is_compared_by_the_first_round(tmp_path):
    def resume(rounds, scale):
        def loss(weights, batch, *_):
            factor = jax.pure_callback(lambda: np.float32(scale), jnp.float32(0))
            return factor * MODEL.loss(weights, batch, *_)

        return simulate(rounds, fed_avg(learning.Model(MODEL.init, loss)), checkpoint_dir=tmp_path)

    resume(1, scale=1)
    with pytest.raises(ValueError, match="a host callback computes something else"):
        resume(2, scale=2)


def test_given_cohorts_must_repeat_those_that_are_done(tmp_path):
    cohorts = [[0, 1], [2], [3, 4], [1]]
    simulate(2, sampling=cohorts[:2], checkpoint_dir=tmp_path)

    with pytest.raises(ValueError, match="`sampling` gives other cohorts"):
        simulate(4, sampling=[[0, 1], [3], [3, 4], [1]], checkpoint_dir=tmp_path)
    remaining = iter(cohorts)
    run = simulate(4, sampling=lambda *_: next(remaining), checkpoint_dir=tmp_path)

    assert_same_run(run, simulate(4, sampling=cohorts))
