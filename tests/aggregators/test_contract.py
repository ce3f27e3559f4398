"""`check_factory`, on sound factories and on broken ones."""

import jax.numpy as jnp
import pytest

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators.testing import check_factory


# Stacked, since each distinct program must be compiled.
@pytest.mark.parametrize(
    ("spec", "value_type"),
    [
        ("zeroing(3) | clipping(1) | mean", "float32[2]"),
        ("bucketing(1) | median", "float32[2]"),
        ("as_weighted | concat | unweighted_mean | secure_sum(quantile(1, 0.5, 1))", None),
        ("secure_modular_sum(5, true)", None),
        ("reservoir_sampling(3)", "float32"),
    ],
)
@pytest.mark.slow
def test_built_in_factories_keep_the_contract(spec, value_type):
    check_factory(aggregators.from_spec(spec), value_type)


def rule(result_of, **options):
    def step(process, state, value):
        return fc.MeasuredProcessOutput(state, result_of(value), ())

    return aggregators.wrap(aggregators.SumFactory(), step, **options)


def last_client(value):
    return fc.federated_reduce(value, 0.0, lambda kept, x: x)


def mean_over_slots(value):
    return fc.federated_map(lambda rows: rows.padded()[0].mean(), fc.federated_collect(value))


def wrong_merge(value):
    return fc.federated_aggregate(value, 0.0, jnp.add, jnp.maximum, lambda total: total)


def fresh_entropy(value):
    def noisy(rows):
        return jnp.sum(rows.padded()[0] * jnp.arange(1.0, 6.0) ** 0.5)

    # Five of five clients have 120 orders, so three rounds all but surely show it.
    return fc.federated_map(noisy, fc.federated_sample(value, 5))


class IgnoresItsType(aggregators.AggregationFactory):
    def create(self, value_type, weight_type=None, *, population=None):
        return aggregators.SumFactory().create("float16")


class GrowingState(aggregators.AggregationFactory):
    def create(self, value_type, weight_type=None, *, population=None):
        @fc.federated_computation("float32[?]@SERVER", fc.at_clients(value_type))
        def step(history, value):
            total = fc.federated_sum(value)
            history = fc.federated_map(lambda old, new: jnp.append(old, new), (history, total))
            return fc.MeasuredProcessOutput(history, total, fc.federated_value((), fc.SERVER))

        start = fc.federated_computation(lambda: fc.federated_value(jnp.zeros(1), fc.SERVER))
        return fc.AggregationProcess(start, step)


@pytest.mark.parametrize(
    ("factory", "promise"),
    [
        (IgnoresItsType(), "the types that it was created for"),
        (GrowingState(), "its state keeps its type"),
        (rule(fresh_entropy), "breaks the promise"),
        (rule(wrong_merge), "clients run in chunks"),
        (rule(last_client), "the order of the clients"),
        (rule(mean_over_slots), "empty slots"),
    ],
    ids=["type", "state", "entropy", "merge", "order", "slots"],
)
def test_a_broken_factory_is_told_which_promise_it_breaks(factory, promise):
    with pytest.raises(AssertionError, match=promise):
        check_factory(factory, "float32")


def test_a_factory_may_keep_its_parts_under_the_name_inner_factories():
    class First(aggregators.AggregationFactory):
        def __init__(self, *inner):
            self.inner_factories = inner

        def create(self, value_type):
            return self.inner_factories[0].create(value_type)

    process = aggregators.UnweightedMeanFactory(First(aggregators.SumFactory())).create("float32")

    assert process.next(process.initialize(), [1.0, 3.0]).result == 2
