"""`allow_changes` resumes a changed run, records the change, and gives no false epsilon."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from run_support import (
    MODEL,
    OWNERS,
    TRAIN,
    bits,
    contents,
    dataset,
    fed_avg,
    plain,
    private_fed_adam,
    simulate,
)

from fedjax_core import aggregators, learning

pytestmark = pytest.mark.usefixtures("one_device")

PRIVATE = {"sampling": "poisson", "delta": 1e-5}
RENAMED = learning.data.FederatedDataset.from_arrays(TRAIN.columns, [f"site {i}" for i in OWNERS])


@functools.cache
def slower():
    return fed_avg(rate=0.01)


def test_a_new_rate_applies_from_the_resume_and_is_recorded_for_good(tmp_path):
    first = simulate(2, checkpoint_dir=tmp_path, log_dir=tmp_path)

    simulate(4, slower(), checkpoint_dir=tmp_path, log_dir=tmp_path, allow_changes=True)
    run = simulate(6, slower(), checkpoint_dir=tmp_path, log_dir=tmp_path)

    by_hand = simulate(4, slower(), sampling=run.cohorts[2:], initial_state=first.state)
    assert bits(run.state) == bits(by_hand.state)
    assert run.history[:2] == first.history[:] and run.cohorts == simulate(6).cohorts
    assert list(run.changes) == [2] and "0.01" in run.changes[2][0]
    assert "Changed after round 2" in run._repr_html_()
    with pytest.raises(ValueError, match="or give `allow_changes=True`"):
        simulate(8, checkpoint_dir=tmp_path)


def test_the_cohorts_stay_whole_when_the_sampling_and_the_clients_change(tmp_path):
    changed = {"train": RENAMED, "clients_per_round": 1, "checkpoint_dir": tmp_path}
    first = simulate(2, checkpoint_dir=tmp_path)

    simulate(3, allow_changes=True, **changed)
    run = simulate(5, **changed)

    assert run.cohorts[:2] == list(first.cohorts)
    assert run.cohorts[2:] == simulate(5, train=RENAMED, clients_per_round=1).cohorts[2:]
    assert "`clients_per_round` was 2, and is now 1" in run.changes[2]


def test_other_given_cohorts_are_a_change(tmp_path):
    simulate(2, sampling=[[0], [1]], checkpoint_dir=tmp_path)

    run = simulate(3, sampling=[[0], [2], [3]], checkpoint_dir=tmp_path, allow_changes=True)

    assert run.cohorts == [[0], [1], [3]]
    assert run.changes == {2: ["`sampling` gives other cohorts for the rounds that are done"]}


@pytest.mark.slow
def test_after_a_change_of_noise_no_resume_gives_an_epsilon(tmp_path):
    simulate(2, private_fed_adam(), checkpoint_dir=tmp_path, **PRIVATE)
    before, noisier = contents(tmp_path), private_fed_adam(1.5001)

    with pytest.raises(ValueError, match=r"No epsilon holds .* changed after round 2"):
        simulate(3, noisier, checkpoint_dir=tmp_path, allow_changes=True, **PRIVATE)
    assert contents(tmp_path) == before
    run = simulate(3, noisier, sampling="poisson", checkpoint_dir=tmp_path, allow_changes=True)

    assert "epsilon" not in run.history.columns and run.privacy is None
    with pytest.raises(ValueError, match=r"No epsilon holds .* changed after round 2"):
        simulate(4, noisier, checkpoint_dir=tmp_path, **PRIVATE)


def test_another_evaluation_keeps_the_epsilon_and_starts_the_best_afresh(tmp_path):
    settings = {"process": private_fed_adam(), "keep_best": "eval/loss", **PRIVATE}
    far = dataset(np.full(31, 5.0))
    simulate(2, eval_data=TRAIN, checkpoint_dir=tmp_path, **settings)

    run = simulate(4, eval_data=far, checkpoint_dir=tmp_path, allow_changes=True, **settings)

    spent = aggregators.epsilon(noise_multiplier=1.5, sampling_rate=0.4, rounds=4, delta=1e-5)
    assert run.history[-1]["epsilon"] == spent
    assert run.best.round > 2 and run.best.value > 10


def test_without_a_change_nothing_is_recorded_and_the_epsilon_stays(tmp_path):
    settings = {"checkpoint_dir": tmp_path, "allow_changes": True, **PRIVATE}

    for rounds in (1, 2):
        run = simulate(rounds, private_fed_adam(), **settings)

    assert run.changes == {} and run.privacy == simulate(2, private_fed_adam(), **PRIVATE).privacy


def test_a_run_that_stopped_early_gets_new_patience_after_a_change(tmp_path):
    rule = learning.EarlyStopping("train/loss", patience=2, min_delta=100)
    settings = {"early_stopping": rule, "checkpoint_dir": tmp_path}

    assert len(simulate(20, **settings).history) == 3
    assert len(simulate(20, slower(), allow_changes=True, **settings).history) == 6


def test_a_change_that_lives_in_the_state_warns_that_it_has_no_effect(tmp_path):
    start = plain().set_model_weights(plain().initialize(), {"w": jnp.ones(2)})
    simulate(1, checkpoint_dir=tmp_path)

    with pytest.warns(RuntimeWarning, match="initial value of .* has no effect"):
        run = simulate(2, initial_state=start, checkpoint_dir=tmp_path, allow_changes=True)

    assert bits(run.state) == bits(simulate(2).state)


def test_a_state_that_does_not_fit_is_refused_all_the_same(tmp_path):
    wider = learning.Model(lambda key: {"w": jnp.zeros(2), "b": jnp.zeros(3)}, MODEL.loss)
    simulate(1, plain(), checkpoint_dir=tmp_path)

    with pytest.raises(ValueError, match="Its state does not fit"):
        simulate(2, fed_avg(wider), checkpoint_dir=tmp_path, allow_changes=True)


@pytest.mark.slow
def test_one_clients_row_is_never_given_to_another(tmp_path):
    scaffold = learning.scaffold(MODEL, optax.sgd(0.1), shuffle=False).for_population(5)
    simulate(1, scaffold, checkpoint_dir=tmp_path)

    with pytest.raises(ValueError, match="a row for each client"):
        simulate(2, scaffold, RENAMED, checkpoint_dir=tmp_path, allow_changes=True)
