"""Privacy is read from the graph: whoever wrote a mechanism, and however it is held or used."""

import copy
import dataclasses
import math

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import PrivacyAccountant, SumFactory, private_mechanisms, wrap

Output = fc.MeasuredProcessOutput
Gaussian = aggregators.DifferentiallyPrivateFactory
fixed, adaptive = Gaussian.gaussian_fixed, Gaussian.gaussian_adaptive


def multiplier(aggregator):
    """The noise multiplier that the accountant goes by."""
    return PrivacyAccountant(aggregator, sampling_rate=1).event(1).event.noise_multiplier


def noise_added(process):
    with fc.Executor(devices=1):
        return np.std(process.next(process.initialize(), [np.zeros(10_000, np.float32)]).result)


class Delegating(Gaussian):
    def create(self, value_type):
        return super().create(value_type)


def changed_in_place():
    setting = np.array(3.0)
    factory = fixed(setting, 1, 1, seed=0)
    setting[...] = 30
    return factory


WAYS_TO_THREE = {
    "replace": lambda: dataclasses.replace(fixed(0.3, 1, 1, seed=0), noise_multiplier=3),
    "copy": lambda: copy.deepcopy(dataclasses.replace(fixed(9, 1, 1, seed=0), noise_multiplier=3)),
    "cohort": lambda: dataclasses.replace(fixed(6, 1, 1, seed=0), noise_cohort_size=2),
    "subclass": lambda: Delegating.gaussian_fixed(3, 1, 1, seed=0),
    "array": changed_in_place,
}


@pytest.mark.parametrize("way", WAYS_TO_THREE)
def test_the_noise_that_is_accounted_is_the_noise_that_is_added(way):
    factory = WAYS_TO_THREE[way]()

    assert multiplier(factory) == 3
    assert noise_added(factory.create("float32[10000]")) == pytest.approx(3, rel=0.03)


def test_a_changed_adaptive_factory_splits_its_noise_anew_and_prints_as_it_is():
    factory = dataclasses.replace(adaptive(1, 100), noise_multiplier=3, clipped_count_stddev=2.5)

    assert multiplier(factory) == 3
    assert factory.value_noise_multiplier == pytest.approx((1 / 3**2 - 1 / 5**2) ** -0.5)
    assert repr(factory).endswith("gaussian_adaptive(3, 100, clipped_count_stddev=2.5)")


@pytest.mark.parametrize(
    ("factory", "change", "message"),
    [
        (fixed(3, 1, 1), {"value_noise_multiplier": 0.3}, "follows from `noise_multiplier`"),
        (fixed(3, 1, 1), {"noise_multiplier": -3}, "`noise_multiplier` must be"),
        (fixed(3, 1, 1), {"clipped_count_stddev": 5}, "A fixed clip has no"),
        (fixed(3, 10, 1), {"noise_cohort_size": 5}, "at least `clients_per_round`"),
        (adaptive(1, 100), {"clipped_count_stddev": 0.1}, "below twice"),
    ],
    ids=str,
)
def test_settings_that_contradict_each_other_are_refused_in_a_copy(factory, change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(factory, **change)


class Declared(aggregators.AggregationFactory):
    """Declares an event for what `inner` does. Only the accounting is under test."""

    is_private = True

    def __init__(self, noise, inner=None, assumed_rate=None):
        self.noise, self.inner, self.assumed_rate = noise, inner or SumFactory(), assumed_rate

    def privacy_event(self, rounds, *, sampling_rate, **others):
        sampled = dp_accounting.PoissonSampledDpEvent(
            self.assumed_rate or sampling_rate, self.noise
        )
        return dp_accounting.SelfComposedDpEvent(sampled, rounds)

    def create(self, value_type):
        return self.inner.create(value_type)


LAPLACE = dp_accounting.LaplaceDpEvent(2.0)


def test_a_process_keeps_the_declaration_that_it_was_created_with():
    factory = Declared(LAPLACE)
    process = factory.create("float32")
    factory.noise = dp_accounting.LaplaceDpEvent(200.0)

    accountant = PrivacyAccountant(process, sampling_rate=1)

    assert accountant.epsilon(3, 1e-9) == pytest.approx(3 / 2, rel=1e-3)
    assert "as declared by Declared" in str(accountant)


def test_a_mechanism_declares_for_all_that_it_holds():
    accountant = PrivacyAccountant(Declared(LAPLACE, fixed(1, 1, 1)), sampling_rate=1)

    assert accountant.epsilon(1, 1e-9) == pytest.approx(1 / 2, rel=1e-3)


def test_a_declaration_may_build_on_that_of_the_mechanism_inside():
    class Twice(Declared):
        def privacy_event(self, rounds, **sampling):
            return aggregators.AggregationFactory.privacy_event(self, 2 * rounds, **sampling)

    event = PrivacyAccountant(Twice(None, fixed(3, 1, 1)), sampling_rate=1).event(5)

    assert event == dp_accounting.SelfComposedDpEvent(dp_accounting.GaussianDpEvent(3), 10)


def test_a_declaration_does_not_cover_the_create_of_a_subclass():
    class Exact(Declared):
        def create(self, value_type):
            return SumFactory().create(value_type)

    with pytest.raises(ValueError, match=r"No epsilon holds.*no mechanism"):
        PrivacyAccountant(Exact(LAPLACE), sampling_rate=1)


@pytest.mark.parametrize(
    ("assumed", "sampling"), [(0.01, "poisson"), (None, "fixed")], ids=["rate", "kind"]
)
def test_an_event_for_other_sampling_than_the_real_one_is_refused(assumed, sampling):
    factory = Declared(LAPLACE, assumed_rate=assumed)
    accountant = PrivacyAccountant(factory, sampling_rate=0.1, sampling=sampling, population=100)

    with pytest.raises(ValueError, match=r"No epsilon holds for this sampling.*counts on"):
        accountant.epsilon(1, 1e-5)


def test_an_event_that_no_analysis_knows_is_refused():
    accountant = PrivacyAccountant(Declared(dp_accounting.UnsupportedDpEvent()), sampling_rate=0.1)

    with pytest.raises(ValueError, match="dp-accounting cannot bound it"):
        accountant.epsilon(1, 1e-5)


@pytest.mark.parametrize("rounds", [10**4, 10**11])
def test_a_long_run_of_a_users_mechanism_gets_a_bound_near_the_mean_loss(rounds):
    mean_loss = rounds * (1 / 2 + math.exp(-1 / 2) - 1)  # The KL divergence of Laplace noise.

    epsilon = PrivacyAccountant(Declared(LAPLACE), sampling_rate=1).epsilon(rounds, 1e-5)

    assert mean_loss < epsilon < 1.25 * mean_loss


def joined(step, *factories):
    """A factory that hides others in a closure: `step(processes, states, value)`."""

    class Joined(aggregators.AggregationFactory):
        def create(self, value_type):
            processes = [factory.create(value_type) for factory in factories]

            @fc.federated_computation
            def initialize():
                return fc.federated_zip(tuple(process.initialize() for process in processes))

            @fc.federated_computation(initialize.type_signature.result, fc.at_clients(value_type))
            def next_fn(states, value):
                states, result = step(processes, states, value)
                return Output(fc.federated_zip(states), result, fc.federated_value((), fc.SERVER))

            return fc.AggregationProcess(initialize, next_fn)

    return Joined()


def each(processes, states, value):
    outputs = [process.next(state, value) for process, state in zip(processes, states, strict=True)]
    return tuple(x.state for x in outputs), sum((x.result for x in outputs[1:]), outputs[0].result)


def in_turn(processes, states, value):
    first = processes[0].next(states[0], value)
    second = processes[0].next(first.state, value - fc.federated_broadcast(first.result))
    return (second.state,), first.result + second.result


def with_one_state(processes, states, value):
    first, second = (processes[0].next(states[0], x) for x in (value, value * 0))
    return (first.state,), first.result - second.result


def forgetting(processes, states, value):
    return (states[0],), processes[0].next(states[0], value).result


def restarting(processes, states, value):
    state, result, _ = processes[0].next(processes[0].initialize(), value)
    return (state,), result


def bypassing(processes, states, value):
    return (processes[0].next(states[0], value).state,), fc.federated_sum(value)


def centering(processes, states, value):
    return each(processes, states, value - fc.federated_broadcast(fc.federated_mean(value)))


def dividing_by_the_count(processes, states, value):
    states, result = each(processes, states, value)
    return states, result / fc.federated_sum(fc.federated_value(1.0, fc.CLIENTS))


def clipping_to_the_largest(processes, states, value):
    clip = fc.federated_max(fc.federated_map(jnp.linalg.norm, value))
    return each(processes, [{"clip": clip, "key": states[0].key}], value)


def steering_by_a_measurement(processes, states, value):
    state, result, measured = processes[0].next(states[0], value)
    return (state,), result * fc.federated_map(jnp.float32, measured.clipped_count)


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (joined(each, fixed(3, 1, 1)), 3),
        (joined(each, fixed(3, 1, 1), fixed(4, 1, 1)), (1 / 3**2 + 1 / 4**2) ** -0.5),
        (joined(in_turn, fixed(3, 1, 1)), 3 / 2**0.5),
    ],
    ids=["once", "two", "twice"],
)
def test_each_use_of_a_hidden_mechanism_is_paid_for(factory, expected):
    assert multiplier(factory) == pytest.approx(expected)


COUNTING = Declared(LAPLACE, aggregators.clipping_factory(1, SumFactory()))
MISUSES = {
    "one state": (joined(with_one_state, fixed(3, 1, 1)), "the same noise"),
    "one seed": (joined(each, *[fixed(3, 1, 1, seed=1)] * 2), "the same noise"),
    "old state": (joined(forgetting, fixed(3, 1, 1)), "same key in every round"),
    "first state": (joined(restarting, fixed(3, 1, 1)), "same key in every round"),
    "bypassed": (joined(bypassing, fixed(3, 1, 1)), "`federated_sum` outside.*into `result`"),
    "beside a sum": (joined(each, fixed(3, 1, 1), SumFactory()), "`federated_sum` outside"),
    "mixed": (joined(centering, fixed(3, 1, 1)), "`federated_mean` outside"),
    "count": (joined(dividing_by_the_count, fixed(3, 1, 1)), "`federated_sum` outside"),
    "exact clip": (joined(clipping_to_the_largest, fixed(3, 1, 1)), "`federated_max` outside"),
    "measurement": (joined(steering_by_a_measurement, COUNTING), "`federated_sum` outside"),
}


@pytest.mark.parametrize("name", MISUSES)
def test_a_misused_mechanism_gets_no_epsilon(name):
    factory, reason = MISUSES[name]

    with pytest.raises(ValueError, match=f"No epsilon holds.*{reason}"):
        PrivacyAccountant(factory, sampling_rate=0.1)


def test_only_measurements_that_a_mechanism_does_not_release_are_unprotected():
    assert PrivacyAccountant(COUNTING, sampling_rate=1).unprotected == ("clipped_count",)
    assert PrivacyAccountant(adaptive(1, 100), sampling_rate=1).unprotected == ()


def test_mechanisms_that_share_a_sample_do_not_each_take_credit_for_it():
    factory = joined(each, Declared(LAPLACE), Declared(LAPLACE))

    epsilon = PrivacyAccountant(factory, sampling_rate=0.1).epsilon(1, 1e-9)

    assert math.log1p(0.1 * math.expm1(1 / 2 + 1 / 2)) < epsilon <= 1 / 2 + 1 / 2


def test_the_graph_shows_a_mechanism_that_is_used_and_not_one_that_is_only_held():
    private = fixed(1, 1, 1)
    idle = joined(each, SumFactory())
    idle.spare = private

    assert private_mechanisms(joined(each, private), "<x=float32>") == [private]
    assert private_mechanisms(idle) == []


def test_a_wrapper_that_needs_a_structure_is_planned_by_its_declaration_and_checked_by_its_graph():
    def step(process, state, value):
        return process.next(state, value - fc.federated_broadcast(fc.federated_mean(value.bias)))

    factory = wrap(fixed(3, 1, 1), step, per_client=True)
    by_leaf = aggregators.UniformQuantizationFactory({"bias": 4}, fixed(3, 1, 1))

    assert multiplier(by_leaf) == 3
    with pytest.raises(ValueError, match="`federated_mean` outside"):
        multiplier(factory.create("<bias=float32>"))


def test_a_random_stack_has_its_inner_epsilon_unless_one_stage_gathers_from_the_clients():
    gathers = [fc.federated_sum, fc.federated_mean, fc.federated_max, fc.federated_min]

    def stage(inner, kind, gather):
        def step(process, state, value):
            value, shared = fc.federated_map(jax.nn.relu, value), gather(value)
            sent = value + fc.federated_broadcast(shared) if kind == "input" else value
            state, result, _ = process.next(state, sent)
            return Output(state, result + shared if kind == "result" else result * 2, {"x": shared})

        return wrap(inner, step, per_client=True)

    generator = np.random.default_rng(0)
    for _ in range(12):
        kinds = generator.choice(["input", "result", "measurement"], 3, p=[0.1, 0.1, 0.8])
        factory = fixed(3, 1, 1)
        for kind in kinds:
            factory = stage(factory, kind, gathers[generator.integers(4)])
        if set(kinds) == {"measurement"}:
            assert multiplier(factory) == 3
        else:
            with pytest.raises(ValueError, match="outside the aggregator's mechanism"):
                multiplier(factory)
