import functools
import math
import pathlib
import runpy

import dp_accounting
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning

pytestmark = pytest.mark.usefixtures("one_device")

fixed = aggregators.DifferentiallyPrivateFactory.gaussian_fixed
DELTA = 1e-5
# Every entry of a client's update is 1 for each step that it takes.
MODEL = learning.Model(lambda key: jnp.zeros(5000), lambda w, batch, *_: batch["x"] * w.sum())
DATA = learning.data.FederatedDataset.from_arrays({"x": np.ones(20)}, np.arange(20))


def fed_avg(aggregator, model=MODEL, **settings):
    return learning.fed_avg(model, optax.sgd(1.0), aggregator=aggregator, shuffle=False, **settings)


def simulate(process, **settings):
    defaults = {"clients_per_round": 2, "sampling": "poisson", "delta": DELTA, "progress": False}
    return learning.simulate(process, DATA, **defaults | settings)


@functools.cache
def poisson_epsilon(rounds, multiplier=2, rate=0.1):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    return dp_accounting.pld.PLDAccountant().compose(event, rounds).get_epsilon(DELTA)


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with fc.Executor(devices=1):
        yield


@pytest.fixture(scope="module")
def process():
    return fed_avg(fixed(2, 2, 1))


@pytest.fixture(scope="module")
def long_run(process):
    return simulate(process, rounds=140, eval_data=DATA, eval_every=135)


def test_epsilon_with_all_clients_does_not_count_the_epochs():
    process = fed_avg(fixed(10, 20, 1), epochs=3)

    run = simulate(process, rounds=100, clients_per_round=20, sampling="fixed")

    assert run.history[-1]["epsilon"] == pytest.approx(4.38, abs=5e-3)


@pytest.mark.parametrize("number", [1, 17, 65, 128, 135, 140])
def test_epsilon_is_exact_in_early_rounds_evaluated_rounds_and_the_last(long_run, number):
    assert long_run.history.column("epsilon")[number] == pytest.approx(
        poisson_epsilon(number), rel=1e-4
    )


@pytest.mark.parametrize("number", [129, 136])
def test_in_between_epsilon_is_a_little_high_and_never_low(long_run, number):
    assert 1 <= long_run.history.column("epsilon")[number] / poisson_epsilon(number) < 1.07


def test_epsilon_does_not_depend_on_the_rounds_to_come(process, long_run):
    planned = aggregators.epsilon(noise_multiplier=2, sampling_rate=0.1, rounds=19, delta=DELTA)

    assert simulate(process, rounds=19).history[-1]["epsilon"] == planned
    assert long_run.history.column("epsilon")[19] == planned
    assert "stopped" not in long_run.privacy


def test_a_divisor_that_is_not_the_cohort_size_is_pointed_out():
    process = fed_avg(aggregators.zeroing_factory(1e3, fixed(2, 8, 1)))

    with pytest.warns(RuntimeWarning, match=r"8, but cohorts have 2, so each update is 0\.25"):
        simulate(process, rounds=1, delta=None)


def test_epsilon_never_falls(long_run):
    assert np.all(np.diff(list(long_run.history.column("epsilon").values())) >= 0)


def test_empty_rounds_are_accounted_and_not_skipped(long_run):
    empty = [r for r in long_run.history[1:16] if r["train"]["num_examples"] == 0]

    assert empty
    assert all(r["epsilon"] > long_run.history[r["round"] - 2]["epsilon"] for r in empty)
    assert not any(long_run.history.column("skipped").values())


def test_an_empty_round_steps_on_noise_alone(process):
    state, metrics = process.next(process.initialize(), DATA.cohort([]))

    assert metrics["skipped"] == 0
    assert np.std(process.get_model_weights(state).trainable) == pytest.approx(2 / 2, rel=0.04)


def test_the_seed_of_the_run_fixes_the_noise(process):
    def weights(process, seed):
        return simulate(process, rounds=1, seed=seed, delta=None).state["model_weights"].trainable

    np.testing.assert_array_equal(weights(process, 1), weights(process, 1))
    assert abs(np.corrcoef(weights(process, 1), weights(process, 2))[0, 1]) < 0.06


def test_fixed_size_cohorts_are_not_taken_for_poisson(process, long_run):
    sample = dp_accounting.SampledWithoutReplacementDpEvent(20, 2, dp_accounting.GaussianDpEvent(1))
    replace_one = dp_accounting.NeighboringRelation.REPLACE_ONE
    expected = dp_accounting.rdp.RdpAccountant(None, replace_one).compose(sample, 5)

    run = simulate(process, rounds=5, sampling="fixed")

    assert run.history[-1]["epsilon"] == pytest.approx(expected.get_epsilon(DELTA))
    assert "fixed-size sampling at 0.1; neighbours replace one client; by RDP" in run.privacy
    assert "Poisson sampling at 0.1; neighbours add or remove one client" in long_run.privacy


def test_dropout_is_covered_and_earns_no_credit(process):
    run = simulate(process, rounds=17, client_dropout=0.5)

    assert run.history[-1]["epsilon"] == pytest.approx(poisson_epsilon(17), rel=1e-4)
    assert "no credit for dropout" in run.privacy


@pytest.mark.parametrize("sampling", ["size_weighted", [[0, 1]], lambda *_: [0, 1]])
def test_sampling_that_no_analysis_covers_gets_no_epsilon(process, sampling):
    with pytest.raises(ValueError, match="No epsilon holds for this sampling"):
        simulate(process, rounds=1, sampling=sampling)


def test_a_run_stops_and_evaluates_before_its_budget_is_passed(process):
    target = (poisson_epsilon(37) + poisson_epsilon(38)) / 2

    run = simulate(process, rounds=10**9, target_epsilon=target, eval_data=DATA)

    assert len(run.history) == run.state["round"] == 37
    assert "stopped after 37 of 1000000000 rounds" in run.privacy
    assert max(run.history.column("epsilon").values()) <= target
    assert list(run.history.column("eval/loss")) == [37]


@pytest.mark.parametrize("rounds", [1, 4, 7])
def test_a_budget_that_suffices_stops_nothing(process, rounds):
    assert len(simulate(process, rounds=rounds, target_epsilon=100).history) == rounds


def test_calibrated_noise_lasts_exactly_the_planned_rounds():
    noise = aggregators.calibrate_noise(epsilon=3, sampling_rate=0.1, rounds=6, delta=DELTA)

    run = simulate(fed_avg(fixed(noise, 2, 1)), rounds=9, target_epsilon=3)

    assert len(run.history) == 6


def test_the_progress_bar_rounds_epsilon_up(process, capsys):
    simulate(process, rounds=10, progress=True)

    shown = math.ceil(poisson_epsilon(10) * 1e4) / 1e4
    assert f"epsilon={shown}" in capsys.readouterr().err


def test_noise_as_for_a_larger_cohort_is_labelled():
    process = fed_avg(aggregators.zeroing_factory(1e3, fixed(2, 2, 1, noise_cohort_size=100)))

    run = simulate(process, rounds=10, hypothetical_population=1000)

    assert run.history[-1]["epsilon"] > 1000
    assert run.history[-1]["hypothetical_epsilon"] == pytest.approx(poisson_epsilon(10), rel=1e-4)
    assert "Hypothetical, and not true of this run" in run.privacy
    assert "Not protected: training metrics" in run.privacy
    assert "zeroed_count" in run.privacy


def test_without_delta_nothing_is_claimed(process):
    run = simulate(process, rounds=1, delta=None)

    assert "epsilon" not in run.history.columns
    assert run.privacy is None


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"delta": 0}, "`delta` must be"),
        ({"delta": None, "target_epsilon": 1}, "need `delta`"),
        ({"target_epsilon": math.nan}, "`target_epsilon` must be positive"),
        ({"target_epsilon": 0.01}, "One round already spends"),
        ({"hypothetical_population": 1000}, "noise_cohort_size"),
    ],
    ids=str,
)
def test_a_bad_budget_is_explained(process, bad, message):
    with pytest.raises(ValueError, match=message):
        simulate(process, rounds=5, **bad)


@pytest.mark.parametrize("aggregator", [None, aggregators.dp_aggregator(0.1, 2 * 20)], ids=repr)
def test_an_epsilon_that_does_not_hold_is_not_reported(aggregator):
    with pytest.raises(ValueError, match="No epsilon holds for this aggregator"):
        simulate(fed_avg(aggregator), rounds=1)


def test_privacy_over_weights_is_refused():
    with pytest.raises(ValueError, match="needs a weighted aggregator"):
        fed_avg(fixed(1, 2, 1), client_weighting="examples")
    with pytest.raises(ValueError, match="private aggregator cannot be weighted"):
        fed_avg(aggregators.MeanFactory(fixed(1, 2, 1)))


def model_with_state(initial, update):
    def loss(weights, batch, mask, key):
        return learning.ModelOutput(batch["x"] * weights.trainable, None, update(batch, mask))

    return learning.Model(lambda key: learning.ModelWeights(jnp.zeros(()), initial), loss)


def test_state_that_would_bypass_the_noise_is_refused():
    model = model_with_state(jnp.zeros(()), lambda batch, mask: batch["x"].mean(where=mask))

    with pytest.raises(ValueError, match="non-trainable state"):
        simulate(fed_avg(fixed(1, 2, 1), model), rounds=1, delta=None)


def test_frozen_weights_are_no_leak():
    model = model_with_state(jnp.ones(3), lambda batch, mask: None)

    assert simulate(fed_avg(fixed(1, 2, 1), model), rounds=1).history[0]["epsilon"] < math.inf


@pytest.mark.parametrize("leak", ["state", "update"])
def test_client_work_that_goes_around_the_aggregator_gets_no_epsilon(leak):
    training = learning.local_training(MODEL, optax.sgd(1.0), shuffle=False)

    def work(state, weights, cohort):
        inner_state, (update, weight, _), measured = training.next(state[0], weights, cohort)
        mean = fc.federated_mean(update)
        if leak == "update":
            update -= fc.federated_broadcast(mean)
        state = fc.federated_zip((inner_state, mean if leak == "state" else state[1]))
        return fc.MeasuredProcessOutput(state, learning.ClientResult(update, weight), measured)

    leaky = learning.ClientWork(MODEL, work, lambda w: (training.initialize(w), w.trainable))
    finalizer = learning.optimizer_finalizer(optax.sgd(1.0))
    process = learning.compose(learning.Broadcaster(), leaky, fixed(1, 2, 1), finalizer)

    with pytest.raises(ValueError, match="`federated_mean` outside the aggregator"):
        simulate(process, rounds=1)


def hidden(factory):
    """A factory that shows nothing of `factory` among its attributes."""

    class Hidden(aggregators.AggregationFactory):
        is_weighted = factory.is_weighted

        def create(self, *types):
            return factory.create(*types)

    return Hidden()


def test_a_mechanism_in_a_closure_is_treated_as_any_other():
    private = hidden(fixed(2, 8, 1))
    model = model_with_state(jnp.zeros(()), lambda batch, mask: batch["x"].mean(where=mask))

    with pytest.warns(RuntimeWarning, match="divides by its `clients_per_round`, 8"):
        run = simulate(fed_avg(private), rounds=17)

    assert run.history[-1]["epsilon"] == pytest.approx(poisson_epsilon(17), rel=1e-4)
    assert 0 in run.history.column("train/num_examples").values()
    assert not any(run.history.column("skipped").values())
    with pytest.raises(ValueError, match="non-trainable state"):
        simulate(fed_avg(private, model), rounds=1, delta=None)
    with pytest.raises(ValueError, match="private aggregator cannot be weighted"):
        fed_avg(hidden(aggregators.MeanFactory(private)))
    for algorithm in (learning.scaffold, learning.fed_nova):
        with pytest.raises(ValueError, match="around the private aggregator"):
            simulate(algorithm(MODEL, optax.sgd(1.0), aggregator=private), rounds=1, delta=None)


def test_a_noisy_bound_alone_does_not_make_a_round_private():
    bound = aggregators.PrivateQuantileEstimationProcess.gaussian(
        1, 0.5, 1, below_estimate_stddev=1, clients_per_round=2
    )
    process = fed_avg(aggregators.clipping_factory(bound, aggregators.MeanFactory()))

    with pytest.raises(ValueError, match=r"No epsilon holds.*`federated_sum` outside"):
        simulate(process, rounds=1)


def test_a_per_client_wrapper_keeps_the_inner_epsilon():
    def halve(process, state, value):
        return process.next(state, value * 0.5)

    process = fed_avg(aggregators.wrap(fixed(2, 2, 1), halve, per_client=True))

    run = simulate(process, rounds=1)

    assert run.history[-1]["epsilon"] == pytest.approx(poisson_epsilon(1), rel=1e-4)
    with pytest.raises(ValueError, match="declare that with `per_client=True`"):
        simulate(fed_avg(aggregators.wrap(fixed(2, 2, 1), halve)), rounds=1)


def counting(keeps_the_exact_count):
    """A process that is no learning algorithm: it adds up noisy means of the clients' sizes."""
    mean = fixed(2, 2, 1).create("float32")

    @fc.federated_computation
    def initialize():
        return fc.federated_zip((mean.initialize(), fc.federated_value(0.0, fc.SERVER)))

    @fc.federated_computation(initialize.type_signature.result, fc.type_of(DATA.cohort([0])))
    def step(state, cohort):
        sizes = fc.federated_map(lambda rows: jnp.float32(rows.length), cohort)
        noisy, exact = mean.next(state[0], sizes), fc.federated_sum(sizes)
        total = state[1] + (exact if keeps_the_exact_count else noisy.result)
        return fc.federated_zip((noisy.state, total)), {"examples": exact, "total": total}

    return fc.IterativeProcess(initialize, step)


def test_any_process_is_accounted_by_its_graph():
    run = simulate(counting(keeps_the_exact_count=False), rounds=1)

    assert run.history[-1]["epsilon"] == pytest.approx(poisson_epsilon(1), rel=1e-4)
    assert "exact measurements (examples)" in run.privacy
    with pytest.raises(ValueError, match=r"`federated_sum` outside.*into `state\.1`"):
        simulate(counting(keeps_the_exact_count=True), rounds=1)


@pytest.mark.slow
def test_the_examples_laplace_mechanism_gets_the_epsilon_and_adds_the_noise_that_it_declares():
    example = runpy.run_path(
        str(pathlib.Path(__file__).parents[2] / "examples/laplace_mechanism.py")
    )
    process = example["LaplaceFactory"](2.0, 4, 0.5).create("float32[20000]")
    value = np.zeros(20_000, np.float32)

    run = example["main"]()
    alone, with_one = (process.next(process.initialize(), [x]).result for x in (value, value + 1))

    # Each round has a pure epsilon of 1/2, which sampling at 0.1 amplifies. So small a delta
    # takes next to nothing off the sum of five.
    assert run.history[-1]["epsilon"] == pytest.approx(5 * math.log1p(0.1 * math.expm1(0.5)), 2e-3)
    assert "as declared by LaplaceFactory" in run.privacy
    assert np.abs(alone).mean() == pytest.approx(2.0 * 0.5 / 4, rel=0.03)
    assert np.abs(with_one - alone).sum() == pytest.approx(0.5 / 4, rel=0.01)
