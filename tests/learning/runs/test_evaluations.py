"""Several evaluations, an initial state, and the best round."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from run_support import (
    MODEL,
    TRAIN,
    assert_same_run,
    bits,
    dataset,
    plain,
    private_fed_adam,
    simulate,
)

from fedjax_core import learning

pytestmark = pytest.mark.usefixtures("one_device")

ZEROS = dataset(np.zeros(31))
SCRIPT = jnp.array([9, math.nan, 5, 3, 4, 2, 3, 3, 6])


def scripted(state):
    return {"error": SCRIPT[state["round"]]}


def weights_after(rounds):
    return bits(plain().get_model_weights(simulate(rounds).state))


def test_data_sets_and_functions_each_get_their_columns():
    states = []

    def mine(state):
        states.append(state)
        return {"round": state["round"], "half": int(state["round"]) / 2}

    run = simulate(5, eval_data={"train": TRAIN, "zeros": ZEROS, "mine": mine}, eval_every=2)

    w = plain().get_model_weights(run.state).trainable["w"]
    predicted = TRAIN.columns["x"] @ np.asarray(w)
    assert run.history["eval/zeros/loss"][5] == pytest.approx(np.mean(predicted**2), rel=1e-5)
    alone = simulate(5, eval_data=TRAIN, eval_every=2)
    assert run.history["eval/train/loss"] == alone.history["eval/loss"]
    assert run.history["eval/mine/round"] == {2: 2, 4: 4, 5: 5}
    assert run.history["eval/mine/half"] == {2: 1, 4: 2, 5: 2.5}
    assert bits(states[0]) == bits(simulate(2).state)


def test_a_function_may_fill_one_dict_again_and_again():
    shared = {}

    def mine(state):
        shared["seen"] = int(state["round"])
        return shared

    assert simulate(4, eval_data=mine, eval_every=1).history["eval/seen"] == {
        1: 1,
        2: 2,
        3: 3,
        4: 4,
    }


def test_an_error_in_a_function_keeps_the_round_and_a_resume_evaluates_it(tmp_path):
    failing = {4}

    def mine(state):
        return {"error": 1 / (int(state["round"]) not in failing)}

    with pytest.raises(ZeroDivisionError):
        simulate(6, eval_data=mine, eval_every=2, checkpoint_dir=tmp_path)
    assert (tmp_path / "checkpoint-00000004.fc").exists()
    failing.clear()

    run = simulate(6, eval_data=mine, eval_every=2, checkpoint_dir=tmp_path)

    assert run.history["eval/error"] == {2: 1, 4: 1, 6: 1}


def test_a_finished_run_can_be_given_another_evaluation(tmp_path):
    simulate(2, eval_data={"a": TRAIN}, checkpoint_dir=tmp_path)
    both = {"a": TRAIN, "b": ZEROS}

    run = simulate(2, eval_data=both, checkpoint_dir=tmp_path)

    assert_same_run(run, simulate(2, eval_data=both))


def test_a_run_goes_on_from_an_initial_state_and_leaves_it_usable():
    cohorts = [[0, 1], [2], [3, 4], [1], [4]]
    half = simulate(2, sampling=cohorts).state
    before = bits(half)

    runs = [simulate(3, sampling=cohorts[2:], initial_state=x) for x in (half, dict(half))]

    assert bits(half) == before
    assert bits(runs[0].state) == bits(runs[1].state) == bits(simulate(5, sampling=cohorts).state)


def test_a_resume_needs_the_same_initial_state(tmp_path):
    start = plain().set_model_weights(plain().initialize(), {"w": jnp.ones(2)})
    simulate(2, initial_state=start, checkpoint_dir=tmp_path)

    with pytest.raises(ValueError, match="initial value of `model_weights/trainable/w`"):
        simulate(4, checkpoint_dir=tmp_path)
    run = simulate(4, initial_state=start, checkpoint_dir=tmp_path)

    assert_same_run(run, simulate(4, initial_state=start))


def test_an_epsilon_starts_from_given_weights_but_not_from_a_used_or_foreign_state():
    process, private = private_fed_adam(), {"sampling": "poisson", "delta": 1e-5}
    start = process.set_model_weights(process.initialize(3), {"w": jnp.ones(2)})

    run = simulate(2, process, initial_state=start, **private)

    assert "does not cover what `initial_state` had learned" in run.privacy
    with pytest.raises(ValueError, match="No epsilon holds from this `initial_state`"):
        simulate(2, process, initial_state=run.state, **private)
    with pytest.raises(ValueError, match="No epsilon holds if the run keeps the best by `train/"):
        simulate(2, process, keep_best="train/loss", **private)


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({"keep_best": "eval/error"}, 5),
        ({"keep_best": "eval/error", "eval_every": 3}, 3),
        ({"keep_best": "eval/error", "eval_every": 4, "rounds": 5}, 5),
        ({"keep_best": ("eval/error", "max"), "rounds": 7}, 2),
    ],
)
def test_the_best_round_is_the_first_with_the_best_value(settings, best):
    run = simulate(**{"rounds": 8, "eval_data": scripted} | settings)

    assert (run.best.round, run.best.value) == (best, SCRIPT[best])
    assert bits(run.best.weights) == weights_after(best)


def test_the_best_training_loss_skips_an_empty_round():
    with pytest.warns(RuntimeWarning, match="1 of 3 rounds"):
        run = simulate(3, sampling=[[0], [], [0]], keep_best="train/loss")

    assert run.best.round == 3


def test_nan_is_never_the_best():
    assert simulate(1, eval_data=scripted, keep_best="eval/error").best is None


@pytest.mark.parametrize("stop", [1, 4, 5, 7])
def test_the_best_round_of_a_resumed_run_is_the_unbroken_runs(tmp_path, stop):
    """Round 5 would be the best, but only a run that ends there evaluates it."""
    settings = {"eval_data": scripted, "eval_every": 3, "keep_best": "eval/error"}

    simulate(stop, checkpoint_dir=tmp_path, **settings)
    for _ in range(2):
        best = simulate(8, checkpoint_dir=tmp_path, **settings).best

        assert (best.round, best.value, bits(best.weights)) == (3, 3, weights_after(3))
        assert learning.evaluate(MODEL, best.weights, TRAIN)["num_examples"] == 31


def test_keep_best_cannot_be_added_in_silence_once_the_best_weights_are_gone(tmp_path):
    settings = {"eval_data": scripted, "eval_every": 1, "checkpoint_dir": tmp_path}
    simulate(6, **settings)

    with pytest.raises(ValueError, match="`keep_best` was None"):
        simulate(8, keep_best="eval/error", **settings)
    assert simulate(8, keep_best="eval/error", allow_changes=True, **settings).best.round == 7


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"eval_data": {}}, "needs names"),
        ({"eval_data": {1: TRAIN}}, "needs names"),
        ({"eval_data": lambda: {}}, "a function of the state"),
        ({"eval_data": {"a": lambda state: None}}, r"eval_data\['a'\]` must give numbers"),
        ({"eval_data": lambda state: {"a": "text"}}, "must be numbers or arrays"),
        ({"keep_best": "eval/loss"}, "`keep_best` needs `eval_data`"),
        ({"keep_best": True}, "`keep_best` must be a str"),
        ({"keep_best": "train/num_examples"}, "Give keep_best="),
        ({"keep_best": "eval/test/loss", "eval_data": TRAIN}, "has: .*eval/loss"),
        ({"keep_best": "eval/a/loss", "eval_data": {"a": lambda _: {"loss": [1, 2]}}}, "a/loss/0"),
        ({"initial_state": {"w": np.zeros(2)}}, "initial_state"),
    ],
)
def test_a_mistake_is_named(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        simulate(2, **settings)
