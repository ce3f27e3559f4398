"""The attackers' share of the weight in a result, by hand, and when it must not be reported."""

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import attacks
from fedjax_core.learning._runs._evidence import describe_factory

# Clients 7 and 3 attack. The empty slot has an attacker's id too.
COHORT = {"ids": [5, 7, 3, 3, 9, 4], "mask": [True, True, False, True, True, True]}
VALUES, WEIGHTS = np.float32([0, 1, 1, 90, 3, 7]), np.float32([1, 2, 9, 3, 0, 4])
MEAN = aggregators.MeanFactory()


@pytest.fixture(autouse=True)
def eagerly():
    with fc.EagerExecutor():
        yield


def measure(rule, attack=None):
    rule = aggregators.from_spec(rule) if isinstance(rule, str) else rule
    factory = (attack or attacks.Unchanged()).wrap(rule, [3, 7])
    inputs = [fc.ClientValues(x, **COHORT) for x in (VALUES, WEIGHTS)[: 1 + rule.is_weighted]]
    process = factory.create(*["float32"] * len(inputs))
    return process.next(process.initialize(), *inputs).measurements.get("attacker_weight")


class NearZero(aggregators.AggregationFactory):
    """A user's rule: the mean of the values below 5."""

    report = staticmethod(aggregators.report_weights)

    def create(self, value_type):
        def choose(clients):
            values, is_real = clients.padded()
            chosen = is_real & (values < 5)
            return jnp.mean(values, where=chosen), chosen

        def step(state, value):
            result, chosen = fc.federated_map(choose, fc.federated_collect(value))
            return fc.MeasuredProcessOutput(state, self.report(result, chosen), state)

        return fc.AggregationProcess(
            fc.federated_computation(lambda: fc.federated_value((), fc.SERVER)),
            fc.federated_computation(step, fc.at_server(()), fc.at_clients(value_type)),
        )


@pytest.mark.parametrize(
    ("rule", "share"),
    [
        ("mean", 5 / 10),
        ("as_weighted | unweighted_mean", 2 / 5),
        ("clipping(1) | quantization(4) | mean", 5 / 10),
        ("gaussian_adaptive(0.1, 5)", 2 / 5),
        ("correlated(tree, 1, 5, clip=1)", 2 / 5),
        ("krum(1)", 1),  # The attacker's 1 scores 1 + 4, and the next best 1 + 9.
        ("concat | multi_krum(1)", 1 / 4),
        ("adaptive_robust_clipping(1) | minimum_diameter(0)", 2 / 5),
        # All but 90 mix 0, 1, 3 and 7. It mixes itself with 1, 3 and 7.
        ("nearest_neighbor_mixing(1) | unweighted_mean", (4 * 1 / 4 + 2 / 4) / 5),
        ("nearest_neighbor_mixing(1) | krum(1)", 1 / 4),
        ("bucketing(3) | mean", 5 / 10),
        (NearZero(), 1 / 3),
        (aggregators.nearest_neighbor_mixing_factory(1, NearZero()), 1 / 4),
    ],
)
@pytest.mark.slow
def test_the_share_is_that_of_the_weights_in_the_result(rule, share):
    assert measure(rule) == pytest.approx(share)


@pytest.mark.parametrize("rule", ["mean", NearZero()], ids=["streaming", "collecting"])
def test_the_share_is_the_same_in_chunks_on_several_devices(rule):
    with fc.Executor(chunk_size=2, devices=2):
        assert measure(rule) == pytest.approx(5 / 10 if rule == "mean" else 1 / 3)


@pytest.mark.slow
def test_a_rule_that_leaves_out_nan_gives_it_no_weight():
    assert measure("geometric_median", attacks.NaN()) == 0


@pytest.mark.slow
def test_the_geometric_median_weighs_by_the_distance_from_its_result():
    weights = 1 / np.maximum(np.abs(np.float32([1, 90, 0, 3, 7]) - 3), 0.5)
    point = 3.0
    for _ in range(50):
        point = np.average([1, 90, 0, 3, 7], weights=weights)
        weights = 1 / np.maximum(np.abs(np.float32([1, 90, 0, 3, 7]) - point), 0.5)
    assert measure("geometric_median(50, 0.5)") == pytest.approx(weights[:2].sum() / weights.sum())


def blended(process, state, value, weight):
    state, mean, measured = process.next(state, value, weight)
    return fc.MeasuredProcessOutput(state, mean + fc.federated_max(value), measured)


def smoothed(process, state, value, weight):
    mean = fc.federated_broadcast(fc.federated_mean(value))
    return process.next(state, fc.federated_map(jnp.add, (value, mean)), weight)


@pytest.mark.parametrize(
    "rule",
    ["median", "bucketing(2) | median", *(aggregators.wrap(MEAN, x) for x in (blended, smoothed))],
    ids=str,
)
def test_nothing_is_reported_if_no_weights_explain_the_result(rule):
    assert measure(rule) is None


def test_a_second_pass_is_reported_and_not_the_first():
    def below_the_mean(process, state, value, weight):
        first = fc.federated_broadcast(process.next(state, value, weight).result)
        kept = fc.federated_map(lambda x, w, mean: w * (x < mean), (value, weight, first))
        return process.next(state, value, kept)

    assert measure(aggregators.wrap(MEAN, below_the_mean)) == pytest.approx(2 / 7)


def test_a_report_is_no_change_to_a_saved_run():
    class Silent(NearZero):
        report = staticmethod(lambda result, weights: result)

    before, after = (
        describe_factory(attacks.SignFlip().wrap(rule, [0]), np.float32(0), 5, 4)["digest"]
        for rule in (Silent(), NearZero())
    )
    assert before == after


def test_weights_of_the_wrong_shape_are_refused():
    with pytest.raises(TypeError, match="a scalar at each client"):
        fc.federated_computation(
            lambda x: aggregators.report_weights(x, x), fc.at_clients("float32[2]")
        )
