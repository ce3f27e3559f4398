"""Adapters and reservoir sampling."""

import math

import jax
import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import MeanFactory, SumFactory, UnweightedReservoirSamplingFactory
from support import assert_matches


def aggregate(process, *inputs):
    with fc.Executor(chunk_size=1, devices=1):
        return process.next(process.initialize(), *inputs)


def test_as_weighted_aggregator_ignores_the_weights():
    factory = aggregators.as_weighted_aggregator(aggregators.UnweightedMeanFactory())

    assert aggregate(factory.create("float32", "float32"), [1.0, 3.0], [99.0, 0.0]).result == 2
    with pytest.raises(TypeError, match="must be unweighted"):
        aggregators.as_weighted_aggregator(MeanFactory())


def test_concat_gives_the_inner_factory_one_vector_and_restores_the_struct():
    inner = aggregators.add_measurements(SumFactory(), server_measurement_fn=lambda r: {"seen": r})
    process = aggregators.concat_factory(inner).create("<b=int32[2,2],a=int32>")

    out = aggregate(process, [{"b": [[1, 2], [3, 4]], "a": 5}] * 2)

    assert_matches(out.measurements, {"seen": [2, 4, 6, 8, 10]})
    assert_matches(out.result, {"b": [[2, 4], [6, 8]], "a": 10})


@pytest.mark.parametrize("value_type", ["<float32,int32>", "float32[?]", "<>"])
def test_concat_refuses_what_one_vector_cannot_hold(value_type):
    with pytest.raises(TypeError, match="concat_factory needs"):
        aggregators.concat_factory(SumFactory()).create(value_type)


def test_added_measurements_follow_those_of_the_inner_factory():
    factory = aggregators.add_measurements(
        MeanFactory(),
        client_measurement_fn=lambda value, weight: {"heaviest": fc.federated_max(weight)},
        server_measurement_fn=lambda result: {"twice": 2 * result},
    )

    out = aggregate(factory.create("float32", "float32"), [1.0, 5.0], [1.0, 3.0])

    assert_matches(
        out.measurements, {"mean_value": [], "mean_weight": [], "heaviest": 3, "twice": 8}
    )


@pytest.mark.parametrize(
    ("measure", "error", "message"),
    [
        (None, ValueError, "or both"),
        (lambda value: {}, ValueError, r"must take \(value, weight\)"),
        (lambda value, weight: {"x": value}, TypeError, "named values at SERVER"),
        (lambda value, weight: fc.federated_sum(value), TypeError, "named values at SERVER"),
        (lambda value, weight: {"mean_value": fc.federated_sum(value)}, ValueError, "taken"),
    ],
)
def test_a_bad_measurement_function_is_refused(measure, error, message):
    with pytest.raises(error, match=message):
        factory = aggregators.add_measurements(MeanFactory(), client_measurement_fn=measure)
        factory.create("float32", "float32")


def test_adapters_count_a_compressor_inside_them():
    quantized = aggregators.UniformQuantizationFactory(4)
    adapted = aggregators.as_weighted_aggregator(aggregators.concat_factory(quantized))

    assert adapted.upload_bits("<float32[60],float32[40]>") == quantized.upload_bits("float32[100]")


def samples(executor, rounds):
    process = UnweightedReservoirSamplingFactory(2, seed=0).create("int32")
    values = fc.ClientValues(np.arange(5, dtype=np.int32))

    def step(state, _):
        state, sample, _ = process.next(state, values)
        return state, sample.padded()[0]

    with executor:
        return np.asarray(jax.lax.scan(step, process.initialize(), length=rounds)[1])


@pytest.mark.slow
def test_every_pair_is_sampled_equally_often_under_any_chunks_and_devices():
    drawn = samples(fc.Executor(chunk_size=1, devices=1), 2000)

    pairs, counts = np.unique(np.sort(drawn), axis=0, return_counts=True)

    assert pairs.tolist() == [[i, j] for i in range(5) for j in range(i + 1, 5)]
    assert np.sum((counts - 200) ** 2 / 200) < 27.9  # Chi-squared, 9 degrees, at 0.999.
    np.testing.assert_array_equal(samples(fc.Executor(chunk_size=2, devices=4), 50), drawn[:50])


def test_a_small_cohort_is_sampled_whole_with_its_ids_and_non_finite_counts():
    factory = UnweightedReservoirSamplingFactory(5, return_sampling_metadata=True)
    values = np.int32([70, 30, 90]), np.float32([[math.nan, math.inf], [1, 2], [math.inf, 0]])

    out = aggregate(factory.create("<int32,float32[2]>"), fc.ClientValues(values, ids=[7, 3, 9]))

    pairs = zip(out.result["client_ids"], out.result["samples"], strict=True)
    assert sorted((int(i), int(value[0])) for i, value in pairs) == [(3, 30), (7, 70), (9, 90)]
    assert_matches(out.measurements, [0, 2])


@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_a_bad_sample_size_fails_when_the_factory_is_built(size, error):
    with pytest.raises(error, match="`sample_size`"):
        UnweightedReservoirSamplingFactory(size)
