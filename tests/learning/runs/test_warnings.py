"""A run that has gone wrong says so, and a sound one says nothing."""

import math
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from run_support import TRAIN, dataset, fed_avg, regression, simulate

pytestmark = pytest.mark.usefixtures("one_device")


def warnings_of(*args, **settings):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run = simulate(*args, **settings)
    caught = [x for x in caught if x.category is RuntimeWarning]
    assert all(x.filename.endswith("run_support.py") for x in caught)  # The caller's own line.
    return run, "\n".join(str(x.message) for x in caught)


def test_a_loss_that_explodes_warns_while_it_is_still_finite():
    run, said = warnings_of(6, fed_avg(rate=5.0))

    assert "diverged: `train/loss` rose from" in said and "learning rates" in said
    assert run.is_finite


def test_a_loss_that_overflows_warns_and_marks_the_run():
    run, said = warnings_of(60, fed_avg(rate=5.0), eval_data=TRAIN)

    assert "is not finite in round" in said and "diverged" in said
    assert not run.is_finite


def test_an_explosion_in_the_last_step_shows_in_the_evaluation():
    _, said = warnings_of(1, fed_avg(server=optax.sgd(1e4)), eval_data={"test": TRAIN})

    assert "diverged: `eval/test/loss` rose from" in said


def test_a_loss_that_has_exploded_within_round_1_warns_although_it_stays_flat():
    """After its first step, a client is thrown from one side of the minimum to the other."""
    process = fed_avg(regression(jnp.abs), rate=1e4, batch_size=1)

    run, said = warnings_of(3, process, sampling=[[4]] * 3)

    losses = run.history["train/loss"].values()
    assert max(losses) < 10 * min(losses)
    assert "diverged: `train/loss` rose from" in said


def test_large_or_uneven_losses_that_do_not_grow_are_no_divergence():
    data = dataset(np.where(np.arange(31) == 0, 0.01, 1000.0))

    run, said = warnings_of(2, train=data, sampling=[[0], [4]], eval_data=data)

    assert run.history["train/loss"][2] > 1e6 * run.history["train/loss"][1]
    assert said == "" and run.is_finite


def test_a_resumed_run_warns_again(tmp_path):
    settings = {"eval_data": lambda state: {"loss": math.inf}, "checkpoint_dir": tmp_path}

    for _ in range(2):
        run, said = warnings_of(2, **settings)
        assert said.count("`eval/loss` is not finite in round 2") == 1 and not run.is_finite


def test_a_round_without_clients_has_no_loss_and_is_no_divergence():
    run, said = warnings_of(2, sampling=[[4], []])

    assert math.isnan(run.history["train/loss"][2]) and run.is_finite
    assert said.startswith("1 of 2 rounds left the model unchanged") and "\n" not in said


def test_bad_data_is_not_blamed_on_the_learning_rate():
    data = dataset(np.where(np.arange(31) == 0, np.nan, 1.0))

    run, said = warnings_of(2, train=data, sampling=[[0, 1], [0]], eval_data=data)

    assert "2 client updates held NaN or Inf" in said and "cause is the data" in said
    assert "learning rate" not in said
    assert math.isnan(run.history["train/loss"][2]) and not run.is_finite


def test_weights_that_overflow_in_the_last_step_warn_without_an_evaluation():
    run, said = warnings_of(1, fed_avg(rate=1e20, server=optax.sgd(1e30)), sampling=[[0]])

    assert "weights are not finite" in said and not run.is_finite
