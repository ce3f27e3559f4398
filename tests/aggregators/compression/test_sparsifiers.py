"""Top-k, random-k and error feedback."""

import math

import jax
import numpy as np
import pytest
from compression_support import assert_nothing_is_lost, first_round

import fedjax_core as fc
from fedjax_core.aggregators import (
    DeterministicDiscretizationFactory,
    ErrorFeedbackFactory,
    HadamardTransformFactory,
    MeanFactory,
    RandomKFactory,
    SumFactory,
    TopKFactory,
    UnweightedMeanFactory,
)


@pytest.mark.parametrize(
    ("size", "fraction", "count", "dtype"),
    [
        (100, 0.07, 7, "float32"),
        (3001, 0.001, 4, "float32"),
        (3001, 0.6, 1801, "float32"),
        (700, 0.1, 70, "float64"),
    ],
)
def test_top_k_keeps_what_a_stable_sort_keeps(size, fraction, count, dtype):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=size)
    samples = [
        normal,
        normal * 10.0 ** rng.integers(-30, 30, size),
        np.round(2 * normal),
        normal * (rng.random(size) < 0.02),
        1 + np.finfo(dtype).eps * rng.integers(0, 50, size),
        np.full(size, -3),
        np.zeros(size),
    ]
    with jax.enable_x64(dtype == "float64"):
        process = TopKFactory(fraction).create(f"{dtype}[{size}]")
        for value in np.array(samples, dtype):
            expected = value.copy()
            expected[np.argsort(-np.abs(value), kind="stable")[count:]] = 0

            result = process.next(process.initialize(), [value]).result

            np.testing.assert_array_equal(result, expected)


def test_random_k_keeps_an_exact_count():
    process = RandomKFactory(0.3, rescale=False, seed=0).create("float32[7,143]")
    state = process.initialize()

    for _ in range(20):
        state, result, _ = process.next(state, [np.ones((7, 143), np.float32)])
        assert np.sum(result == 1) == np.count_nonzero(result) == 301


def test_random_k_is_unbiased_and_keeps_every_pair_equally_often():
    size, count, rounds = 7, 3, 20_000
    process = RandomKFactory(0.4, seed=0).create(f"float32[{size}]")

    def one_round(state, _):
        return process.next(state, [np.ones(size, np.float32)])[:2]

    results = np.asarray(jax.lax.scan(one_round, process.initialize(), length=rounds)[1])

    np.testing.assert_allclose(results.mean(0), 1, atol=4 * math.sqrt((size / count - 1) / rounds))
    kept = (results != 0).astype(float)
    together = (kept.T @ kept / rounds)[np.triu_indices(size, 1)]
    np.testing.assert_allclose(together, count * (count - 1) / (size * (size - 1)), atol=0.01)


@pytest.mark.slow
def test_error_feedback_rescues_top_one_percent_where_it_stalls():
    """Two clients have the losses |w - c|^2 / 2. Their largest gradients cancel, and win top-k."""
    size, rate = 200, 0.002
    optimum = np.random.default_rng(0).uniform(0.5, 1, size).astype(np.float32)
    conflict = np.where(np.arange(size) < 2, 5, 0).astype(np.float32)
    centres = np.stack([optimum + conflict, optimum - conflict])

    def relative_distance(factory):
        process = factory.create(f"float32[{size}]", population=2)

        def descend(_, carry):
            state, w = carry
            state, gradient, _ = process.next(state, fc.ClientValues(w - centres))
            return state, w - rate * gradient

        start = process.initialize(), np.zeros(size, np.float32)
        _, w = jax.lax.fori_loop(0, 4000, descend, start)
        return np.linalg.norm(w - optimum) / np.linalg.norm(optimum)

    top = TopKFactory(0.01, UnweightedMeanFactory())
    assert relative_distance(top) > 0.99
    assert relative_distance(ErrorFeedbackFactory(top)) < 0.01


def test_residuals_follow_ids_and_survive_rounds_that_do_not_count():
    factory = ErrorFeedbackFactory(TopKFactory(0.5, MeanFactory()))
    process = factory.create("float32[2]", "float32", population=4)

    def run(state, ids, values, weights):
        inputs = (fc.ClientValues(np.float32(x), ids=np.int32(ids)) for x in (values, weights))
        return process.next(state, *inputs)

    state, result, _ = run(process.initialize(), [3, 1], [[4, 3], [1, -2]], [1, 1])
    np.testing.assert_array_equal(result, [2, -1])
    np.testing.assert_array_equal(state["residuals"], [[0, 0], [1, 0], [0, 0], [0, 3]])

    state, result, _ = run(state, [1, 3], [[9, 5], [4, 3]], [0, 1])
    np.testing.assert_array_equal(result, [0, 6])
    np.testing.assert_array_equal(state["residuals"], [[0, 0], [1, 0], [0, 0], [4, 0]])

    state, result, _ = run(state, [3, 0], [[math.nan, 1], [2, 7]], [1, 1])
    assert np.isnan(result[0])
    np.testing.assert_array_equal(state["residuals"], [[2, 0], [1, 0], [0, 0], [4, 0]])


def test_what_was_sent_and_what_is_owed_add_up_through_a_whole_chain():
    lossy = TopKFactory(0.25, DeterministicDiscretizationFactory(0.5, SumFactory()))
    factory = ErrorFeedbackFactory(HadamardTransformFactory(lossy, seed=0))

    assert_nothing_is_lost(factory, np.random.default_rng(0).normal(size=(4, 3, 3, 4)))


def test_error_feedback_needs_a_population_whose_table_fits():
    factory = ErrorFeedbackFactory(TopKFactory(0.01))

    assert UnweightedMeanFactory(factory).needs_population
    with pytest.raises(TypeError, match="population=n"):
        factory.create("float32[2]")
    with pytest.raises(ValueError, match=r"40,000.0 GB, for 1,000,000 clients of 40,000,000 bytes"):
        factory.create("float32[10000000]", population=1_000_000)


def test_a_fraction_of_one_changes_nothing():
    output = first_round(TopKFactory(1, RandomKFactory(1)), "float32[2]", [[1.0, 2.0]])

    np.testing.assert_array_equal(output.result, [1, 2])
