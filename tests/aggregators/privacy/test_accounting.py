import math
import sys

import dp_accounting
import numpy as np
import pytest
from scipy import optimize, stats

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import PrivacyAccountant, calibrate_noise, epsilon
from fedjax_core.aggregators import PrivateQuantileEstimationProcess as Quantile

fixed = aggregators.DifferentiallyPrivateFactory.gaussian_fixed
adaptive = aggregators.DifferentiallyPrivateFactory.gaussian_adaptive
LONG_RUN = {"sampling_rate": 0.0025, "rounds": 6000, "delta": 1e-5}
SHORT_RUN = {"sampling_rate": 0.1, "rounds": 100, "delta": 1e-5}


def gaussian_epsilon(multiplier, delta):
    """The exact epsilon of one Gaussian query (Balle and Wang, 2018, Theorem 8)."""

    def excess(eps):
        near, far = 1 / (2 * multiplier), eps * multiplier
        return stats.norm.cdf(near - far) - math.exp(eps + stats.norm.logcdf(-near - far)) - delta

    return optimize.brentq(excess, 0, 1e7)


def test_epsilon_is_by_pld_unless_rdp_is_asked_for():
    assert epsilon(noise_multiplier=1.3, **LONG_RUN) == pytest.approx(0.640, abs=5e-4)
    assert epsilon(noise_multiplier=1.3, **LONG_RUN, method="rdp") == pytest.approx(
        0.7242, abs=5e-5
    )


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_everyone_in_every_round_is_not_a_sample(sampling):
    run = {"sampling_rate": 1, "rounds": 100, "delta": 1e-5, "population": 7}

    assert epsilon(noise_multiplier=10, sampling=sampling, **run) == pytest.approx(4.38, abs=5e-3)


@pytest.mark.parametrize("multiplier", [0.01, 0.1, 0.296, 1, 10, 300])
@pytest.mark.parametrize("rounds", [1, 100])
def test_epsilon_is_just_above_the_exact_one_at_any_noise(multiplier, rounds):
    exact = gaussian_epsilon(multiplier / math.sqrt(rounds), 1e-5)

    ours = epsilon(noise_multiplier=multiplier, sampling_rate=1, rounds=rounds, delta=1e-5)

    assert exact <= ours <= (1.002 if exact < 700 else 1.06) * exact


def test_a_delta_too_small_for_pld_is_answered_by_rdp():
    run = {"sampling_rate": 0.2, "rounds": 5, "delta": 1e-16}

    assert calibrate_noise(epsilon=3, **run) == pytest.approx(2.29, abs=5e-3)


def test_no_rounds_cost_nothing_and_need_no_calibration():
    run = SHORT_RUN | {"rounds": 0}

    assert epsilon(noise_multiplier=1, **run) == 0
    assert fixed(1, 10, 1).privacy_event(0, sampling_rate=0.1) == dp_accounting.NoOpDpEvent()
    with pytest.raises(ValueError, match="`rounds`"):
        calibrate_noise(epsilon=1, **run)


def test_without_noise_epsilon_is_infinite():
    assert epsilon(noise_multiplier=0, **SHORT_RUN) == math.inf


def test_fixed_size_cohorts_are_analysed_without_replacement_at_twice_the_sensitivity():
    sample = dp_accounting.SampledWithoutReplacementDpEvent(50, 5, dp_accounting.GaussianDpEvent(1))
    replace_one = dp_accounting.NeighboringRelation.REPLACE_ONE
    expected = dp_accounting.rdp.RdpAccountant(None, replace_one).compose(sample, 100)

    ours = PrivacyAccountant(fixed(2, 5, 1), sampling_rate=0.1, sampling="fixed", population=50)

    assert ours.neighbours == "replace one client"
    assert ours.event(100) == dp_accounting.SelfComposedDpEvent(sample, 100)
    assert ours.epsilon(100, 1e-5) == pytest.approx(expected.get_epsilon(1e-5))
    assert ours.epsilon(100, 1e-5) > 2 * epsilon(noise_multiplier=2, **SHORT_RUN)


def test_a_large_fixed_size_sample_is_no_worse_than_taking_everyone():
    run = {"rounds": 100, "delta": 1e-5, "method": "rdp"}

    ours = epsilon(noise_multiplier=10, sampling_rate=0.9, sampling="fixed", population=10, **run)

    assert ours == pytest.approx(epsilon(noise_multiplier=10 / 2, sampling_rate=1, **run))


def test_calibration_inverts_a_known_epsilon():
    assert calibrate_noise(epsilon=0.7242, **LONG_RUN, method="rdp") == pytest.approx(1.3, abs=1e-3)


@pytest.mark.parametrize(("target", "sampling"), [(30, "poisson"), (14, "fixed")], ids=str)
@pytest.mark.slow
def test_calibrated_noise_meets_the_budget_and_less_noise_does_not(target, sampling):
    run = SHORT_RUN | {"sampling": sampling, "population": 50}

    noise = calibrate_noise(epsilon=target, **run)

    assert epsilon(noise_multiplier=noise, **run) <= target
    assert epsilon(noise_multiplier=0.999 * noise, **run) > target


@pytest.mark.parametrize(
    ("noise", "rate", "rounds"), [(1e6, 1, 10**12), (2, 1, 10**6), (5000, 0.1, 2 * 10**9)]
)
def test_a_run_too_long_for_pld_gets_a_true_bound_or_a_refusal(noise, rate, rounds):
    run = {"noise_multiplier": noise, "sampling_rate": rate, "delta": 1e-5}
    # The rounds add up to one Gaussian query: exactly, or with sampling by the central limit.
    exact = gaussian_epsilon(noise / (rate * rounds**0.5), 1e-5)

    assert exact <= epsilon(rounds=rounds, **run) <= 1.15 * exact
    with pytest.raises(ValueError, match="PLD has no answer"):
        epsilon(rounds=rounds, method="pld", **run)


def test_noise_for_billions_of_rounds_is_calibrated_by_rdp(caplog):
    noise = calibrate_noise(epsilon=8, sampling_rate=0.1, rounds=2 * 10**9, delta=1e-5)

    assert 7 < gaussian_epsilon(noise / (0.1 * 2e9**0.5), 1e-5) < 8
    assert not caplog.records


def test_a_budget_that_no_noise_meets_is_an_error():
    with pytest.raises(ValueError, match="No noise multiplier"):
        calibrate_noise(epsilon=1e-6, sampling_rate=1, rounds=100, delta=1e-10)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"noise_multiplier": math.nan}, "`noise_multiplier`"),
        ({"sampling_rate": 0}, "`sampling_rate`"),
        ({"sampling_rate": 50}, "`sampling_rate`"),
        ({"rounds": -1}, "`rounds`"),
        ({"rounds": 10**400}, "`rounds` must be at most"),
        ({"sampling_rate": 1e-300}, "`sampling_rate` must be at least 1e-12"),
        ({"delta": 1e-16, "method": "pld"}, "PLD has no answer"),
        ({"delta": 0}, "`delta`"),
        ({"delta": 1}, "`delta`"),
        ({"method": "moments"}, "`method`"),
        ({"sampling": "shuffle"}, "`sampling`"),
        ({"sampling": "fixed"}, "needs `population`"),
        ({"sampling": "fixed", "population": 15}, "whole number"),
        ({"sampling": "fixed", "population": 50, "method": "pld"}, "no PLD analysis"),
    ],
    ids=str,
)
def test_a_bad_plan_is_explained(bad, message):
    with pytest.raises(ValueError, match=message):
        epsilon(**{"noise_multiplier": 1} | SHORT_RUN | bad)


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)

    with pytest.raises(ModuleNotFoundError, match=r"pip install 'fedjax-core\[privacy\]'"):
        epsilon(noise_multiplier=1, **SHORT_RUN)


@pytest.mark.parametrize("factory", [fixed(1.3, 100, 1), adaptive(1.3, 100)], ids=repr)
def test_a_factory_gives_its_event_and_its_epsilon(factory):
    one_round = dp_accounting.PoissonSampledDpEvent(0.0025, dp_accounting.GaussianDpEvent(1.3))

    accountant = PrivacyAccountant(factory, sampling_rate=0.0025)

    assert accountant.neighbours == "add or remove one client"
    assert accountant.event(6000) == dp_accounting.SelfComposedDpEvent(one_round, 6000)
    assert factory.privacy_event(6000, sampling_rate=0.0025) == accountant.event(6000)
    assert accountant.epsilon(6000, 1e-5) == pytest.approx(0.640, abs=5e-4)


def test_weights_that_are_dropped_cost_nothing():
    dropped = aggregators.as_weighted_aggregator(fixed(3, 10, 1))
    stack = aggregators.clipping_factory(1, aggregators.SignFactory(dropped))

    assert stack.is_weighted
    assert not stack.uses_weights
    assert stack.privacy_event(2, sampling_rate=1).event == dp_accounting.GaussianDpEvent(3)


def test_bounds_that_draw_the_same_noise_are_refused():
    def bound(seed=None):
        return Quantile.gaussian(1, 0.9, 1, below_estimate_stddev=2, clients_per_round=9, seed=seed)

    def account(first, second):
        stack = aggregators.zeroing_factory(first, aggregators.clipping_factory(second, PRIVATE))
        return PrivacyAccountant(stack, sampling_rate=1)

    account(bound(), bound())
    for pair in [[bound()] * 2, [bound(0), bound(0)]]:
        with pytest.raises(ValueError, match="the same noise"):
            account(*pair)


def test_a_noisy_bound_around_the_mechanism_is_paid_for_and_exact_counts_are_named():
    bound = Quantile.gaussian(1, 0.9, 1, below_estimate_stddev=2, clients_per_round=10)
    stack = aggregators.zeroing_factory(bound, aggregators.clipping_factory(2, fixed(3, 10, 1)))

    accountant = PrivacyAccountant(stack, sampling_rate=1)

    combined = (1 / 3**2 + 1 / 4**2) ** -0.5
    assert accountant.epsilon(1, 1e-5) == pytest.approx(gaussian_epsilon(combined, 1e-5), rel=1e-3)
    assert accountant.unprotected == ("zeroed_count", "clipped_count")


def test_noise_as_for_a_larger_cohort_has_a_true_and_a_hypothetical_epsilon():
    factory = fixed(1.3, 10, 1, noise_cohort_size=2500)

    real = PrivacyAccountant(factory, sampling_rate=1, population=10)

    assert real.epsilon(1, 1e-5) == pytest.approx(gaussian_epsilon(1.3 / 250, 1e-5), rel=0.01)
    assert real.hypothetical(1_000_000).epsilon(6000, 1e-5) == pytest.approx(0.640, abs=5e-4)
    with pytest.raises(ValueError, match="cannot fill"):
        real.hypothetical(2000)


def subtract_mean(process, state, value):
    return process.next(state, value - fc.federated_broadcast(fc.federated_mean(value)))


class Noiseless(aggregators.DifferentiallyPrivateFactory):
    def create(self, value_type, weight_type=None, *, population=None):
        return aggregators.SumFactory().create(value_type)


PRIVATE = fixed(1, 100, 1)
REFUSED = {
    "no noise": (aggregators.clipping_factory(1, aggregators.SumFactory()), "no mechanism"),
    "weighted": (aggregators.MeanFactory(PRIVATE), "it is weighted"),
    "exact divisor": (aggregators.UnweightedMeanFactory(PRIVATE), "`UnweightedMeanFactory` is not"),
    "only a count is private": (
        aggregators.UnweightedMeanFactory(count_sum_factory=PRIVATE),
        "sensitivity",
    ),
    "own wrapper": (aggregators.wrap(PRIVATE, subtract_mean), "`wrap` is not known"),
    "subclass": (Noiseless.gaussian_fixed(1, 100, 1), "`Noiseless.gaussian_fixed` is not known"),
    "preset": (aggregators.dp_aggregator(1, 100), "without noise.*zeroing=False"),
    "error feedback": (
        aggregators.ErrorFeedbackFactory(aggregators.SignFactory(PRIVATE)),
        "later rounds",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_stack_without_a_guarantee_is_refused_with_the_reason(name):
    stack, reason = REFUSED[name]

    with pytest.raises(ValueError, match=f"No epsilon holds.*{reason}"):
        PrivacyAccountant(stack, sampling_rate=0.1)


CLIP, COHORT = 2.0, 4
ACCEPTED = {
    "alone": lambda inner: inner,
    "zeroing": lambda inner: aggregators.zeroing_factory(1e6, inner),
    "rotated": lambda inner: aggregators.HadamardTransformFactory(inner, seed=0),
    "top-k": lambda inner: aggregators.TopKFactory(0.5, inner),
}


@pytest.mark.parametrize("name", ACCEPTED)
@pytest.mark.slow
def test_one_adversarial_client_moves_the_noiseless_sum_by_at_most_the_assumed_sensitivity(name):
    wrapper = ACCEPTED[name]
    event = PrivacyAccountant(wrapper(fixed(3, COHORT, CLIP)), sampling_rate=1).event(1)
    sensitivity = 3 * CLIP / event.event.noise_multiplier
    process = wrapper(fixed(0, COHORT, CLIP)).create(["float32[4]", "float32[4]"])
    aggregate = process.next.with_executor(fc.Executor(devices=1))
    state, generator = process.initialize(), np.random.default_rng(0)
    honest = generator.normal(size=(4, 8))

    def total(adversary, is_present):
        rows = np.float32([*honest, adversary])
        mask = np.array([True] * 4 + [is_present])
        values = fc.ClientValues([rows[:, :4], rows[:, 4:]], mask=mask)
        return COHORT * np.concatenate(aggregate(state, values).result)

    scales = [1e-30, 1, 1e3, 1e19, 1e37, math.inf, math.nan]
    attacks = [scale * generator.normal(size=8) for scale in scales for _ in range(5)]
    attacks += [np.full(8, 3e38), -1e3 * honest.sum(0), 1e3 * np.eye(8)[0]]
    moves = np.array([total(x, True) - total(x, False) for x in attacks])

    assert np.linalg.norm(moves, axis=1).max() == pytest.approx(sensitivity, rel=1e-5)
