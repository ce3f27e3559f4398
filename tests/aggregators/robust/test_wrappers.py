"""Bucketing, mixing, adaptive clipping and client momentum."""

import collections

import numpy as np
import pytest
from robust_support import run

import fedjax_core as fc
from fedjax_core import aggregators


@pytest.mark.slow
def test_buckets_are_means_of_a_new_uniform_partition_each_round():
    state, left_over = None, collections.Counter()
    for _ in range(45):
        state, buckets, _ = run("bucketing(2) | by_id", np.eye(3), state=state)

        assert sorted(buckets[0]) == [0, 0.5, 0.5] and not buckets[2:].any()
        np.testing.assert_array_equal(buckets[1], buckets[0] == 0)
        left_over[buckets[1].argmax()] += 1

    assert len(left_over) == 3 and min(left_over.values()) >= 6


def test_buckets_follow_ids_and_not_slots():
    rows, order = np.eye(7), [4, 2, 6, 0, 1, 5, 3]

    shuffled = run("bucketing(2) | by_id", rows[order], ids=order).result

    np.testing.assert_array_equal(shuffled, run("bucketing(2) | by_id", rows).result)


def test_bucketing_keeps_a_weighted_mean_and_ignores_a_client_of_weight_zero():
    rows, weights = [[1], [2], [np.nan], [4], [8], [1e30]], [1, 2, 0, 3, 4, 0]

    _, result, measured = run("bucketing(2) | mean", rows, weights)

    assert result == pytest.approx([(1 + 4 + 12 + 32) / 10])
    assert measured["non_finite_count"] == 0


def test_bucketing_uses_no_weights_that_the_inner_factory_ignores():
    result = run("bucketing(2) | as_weighted | unweighted_mean", [[1], [3]], [0, 5]).result

    assert result == pytest.approx([2])


def test_a_bucket_of_the_largest_floats_does_not_overflow():
    assert run("bucketing(2) | by_id", [[3e38], [3e38]]).result[0] == pytest.approx([3e38])


def test_mixed_clients_keep_their_weights_and_one_with_nan_has_none():
    rows, weights = [[0], [1], [3], [7], [np.nan], [2]], [1, 1, 1, 5, 9, 0]

    result = run("nearest_neighbor_mixing(2) | mean", rows, weights).result

    # Five clients have weight, so each is mixed with its two nearest.
    assert result == pytest.approx([(3 * 4 / 3 + 5 * 11 / 3) / 8])


def test_adaptive_clipping_measures_its_bound():
    rows = [[1, 0], [0, 2], [3, 0], [0, 4], [1.5e38, 2e38]]

    _, result, measured = run("adaptive_robust_clipping(2) | by_id", rows)

    np.testing.assert_allclose(result[:5], [[1, 0], [0, 2], [3, 0], [0, 3], [1.8, 2.4]], rtol=1e-6)
    assert (measured["clipping_norm"], measured["clipped_count"]) == (3, 2)


def test_momentum_follows_each_client_by_id_and_survives_nan():
    spec = "client_momentum(0.5) | by_id"

    state, first, _ = run(spec, [[4], [8]], ids=[3, 1])
    state, _, _ = run(spec, [[np.nan], [2]], ids=[3, 0], state=state)
    _, third, _ = run(spec, [[0], [2], [6]], ids=[1, 2, 3], state=state)

    np.testing.assert_array_equal(first[:4, 0], [0, 4, 0, 2])
    np.testing.assert_array_equal(third[:4, 0], [0, 2, 1, 4])


def test_a_client_of_weight_zero_keeps_its_momentum():
    spec = "client_momentum(0.5) | mean"

    state, _, _ = run(spec, [[4], [100]], [1, 0])

    assert run(spec, [[0], [0]], [1, 1], state=state).result == pytest.approx([0.5])


def test_momentum_needs_a_population_that_fits_and_real_clients():
    factory = aggregators.from_spec("client_momentum(0.9) | median")

    with pytest.raises(TypeError, match="population=n"):
        factory.create("float32[2]")
    with pytest.raises(ValueError, match=r"table of 4,000,000\.0 GB"):
        factory.create("float32[1000000]", population=10**9)
    with pytest.raises(ValueError, match="would see only buckets"):
        aggregators.bucketing_factory(2, factory)


def test_adaptive_clipping_counts_exactly_among_very_many_clients():
    process = aggregators.from_spec("adaptive_robust_clipping(30000) | sum").create("float32")
    values = fc.ClientValues(np.arange(100_000, dtype=np.float32))

    assert process.next(process.initialize(), values).measurements["clipped_count"] == 42_000
