"""MoNNA, SMEA, CAF, DnC, FLAME and FoolsGold, by hand and against plain versions in NumPy."""

import itertools
import math

import numpy as np
import pytest
from robust_support import COLUMNS, padded, process_of, run

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import attacks

LARGEST = np.finfo(np.float32).max


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def at_angles(*degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1)


def top_eigenpair(rows, weights=None):
    values, vectors = np.linalg.eigh(np.cov(rows.T.astype(float), aweights=weights, bias=True))
    return values[-1], vectors[:, -1]


@pytest.mark.parametrize(
    ("ids", "first", "trusted", "nearest"),
    [
        ([9, 6, 8, 2, 7], 0, 6, [10, 11, 4]),
        ([9, 5, 8, 2, 7], 0, 2, [3, 4, 0]),
        ([6, 5, 8, 2, 7], np.nan, 2, [3, 4, 10]),
    ],
)
def test_monna_trusts_a_client_by_its_id_or_else_the_lowest(ids, first, trusted, nearest):
    output = run("monna(2, 6)", [[first], [10], [4], [3], [11]], ids=ids)

    assert output.result == pytest.approx([np.mean(nearest)])
    assert output.measurements["reference"] == trusted


def test_monnas_reference_must_be_in_the_population():
    with pytest.raises(ValueError, match="`reference` is 6, which is no index"):
        aggregators.MoNNAFactory(1, 6).check_population(6)


@pytest.mark.parametrize("seed", range(4))
def test_smea_is_the_best_of_all_subsets(seed):
    rows = normal(seed, 9 + seed, 8) + 100
    subsets = map(np.array, itertools.combinations(rows, len(rows) - 2))
    best = min(subsets, key=lambda subset: top_eigenpair(subset)[0])

    np.testing.assert_allclose(run("smea(2)", rows).result, best.mean(0), rtol=1e-6)


@pytest.mark.parametrize("far", [0, 3, 1e3, 1e12])
def test_caf_filters_in_several_dimensions_as_its_definition_does(far):
    for seed in range(3):
        rows = normal(seed, 12, 8)
        rows[0, :4] += far
        rows[1, 2:] -= far / 2
        weights, passes = np.ones(12), []
        while weights.sum() > 12 - 2 * 2:
            mean, (variance, vector) = np.average(rows, 0, weights), top_eigenpair(rows, weights)
            passes.append((variance, mean.tolist()))
            scores = np.square((rows - mean) @ vector) * (weights > 0)
            weights = weights * (1 - scores / scores.max())

        np.testing.assert_allclose(run("caf(2)", rows).result, min(passes)[1], atol=1e-4)


def test_caf_without_faulty_clients_or_without_variance_is_the_mean():
    assert run("caf(2)", [[1], [2], [9], [np.nan], [np.inf]]).result == pytest.approx([4])
    assert run("caf(2)", [[3]] * 5).result == pytest.approx([3])


def test_dnc_rejects_the_furthest_along_the_main_direction_and_no_others():
    # The mean is zero, and the first axis has the most variance.
    rows = [[8, 0], [-5, 0], [-4, 0], [1, 0], [0, 6], [0, -6]]

    np.testing.assert_allclose(run("dnc(2)", rows).result, [-3 / 4, 0], atol=1e-6)


@pytest.mark.slow
def test_dnc_draws_fresh_coordinates_and_a_client_must_pass_every_draw():
    # Each client is the outlier in one coordinate, so its entry of the mean shows its rejection.
    rows, state, rejected = np.eye(COLUMNS), None, []
    for _ in range(60):
        state, result, _ = run("dnc(1, 2, sample_size=1)", rows, state=state)
        rejected.append(tuple(np.flatnonzero(result == 0)))
        np.testing.assert_allclose(result.sum(), 1, rtol=1e-6)

    assert set(itertools.chain(*rejected)) == set(range(COLUMNS))
    assert {len(x) for x in rejected} == {1, 2}


def test_flame_admits_the_first_majority_and_clips_to_the_median_of_all():
    # Linking 0-1, 3-4, 1-2 makes a cluster of three of five, before 2 and 3 are linked.
    units, norms = at_angles(0, 10, 30, 60, 75), np.array([1, 2, 50, 4, 9])

    output = run("flame(0)", units * norms[:, None])

    np.testing.assert_allclose(output.result, [1, 2, 4] @ units[:3] / 3, rtol=1e-6)
    assert output.measurements["admitted_count"] == 3
    assert output.measurements["clipping_norm"] == pytest.approx(4)


@pytest.mark.parametrize("size", [10, 1e4])
def test_flame_takes_the_angles_between_the_clients_models(size):
    # The first three models are nearly parallel, though their updates point every way.
    updates = np.float32([[1, 0.01], [-1, 0], [0, -0.01], [0, 0.5], [0, 1]])
    state = aggregators.ServerModel(padded([size, 0], COLUMNS)).put_in(process_of("flame(0)")[1])

    result = run("flame(0)", updates, state=state).result

    np.testing.assert_allclose(result, [0, 0], atol=1e-4)


@pytest.mark.slow
def test_flames_noise_is_fresh_and_in_proportion_to_the_clipping_norm():
    factory = aggregators.FLAMEFactory(0.01, cluster_updates=True, seed=0)
    process = aggregators.concat_factory(factory).create("float32[10000]")
    rows = fc.ClientValues(np.float32([[1], [2], [3]]) * np.ones(10_000, np.float32))

    first = process.next(process.initialize(), rows)
    second = process.next(first.state, rows)

    assert np.std(first.result) == pytest.approx(0.01 * 200, rel=0.03)
    assert abs(np.corrcoef(first.result, second.result)[0, 1]) < 0.04


def test_fools_gold_pardons_a_client_that_resembles_sybils():
    # Two sybils, a client at a cosine of 0.6 to them, and one at a right angle to all.
    rows = np.float32([[5, 0, 0], [1, 0, 0], [3, 4, 0], [0, 0, 2]])
    novelty = 1 - 0.6 * 0.6 / 1
    weights = [0, 0, 0.5 * (math.log(novelty / (1 - novelty)) + 0.5), 1]

    np.testing.assert_allclose(run("fools_gold(0.5)", rows).result, weights @ rows / 4, rtol=1e-5)


def test_fools_gold_remembers_clients_by_id_and_not_what_was_not_finite():
    state = run("fools_gold", [[1, 0, 0], [0, 1, 0], [np.nan, 0, 1]], ids=[4, 0, 9]).state

    # The updates are at right angles, but the first two histories are now equal.
    output = run("fools_gold", [[0, 0, 3], [1, 0, 0], [0, 1, 0]], state=state, ids=[9, 0, 4])

    np.testing.assert_allclose(output.result, [0, 0, 1], atol=1e-6)


def test_fools_gold_trusts_none_of_equal_clients_and_refuses_an_id_without_a_row():
    np.testing.assert_array_equal(run("fools_gold", normal(0, 8) * [[1], [3], [7]]).result, 0)
    with pytest.raises(ValueError, match="out of range for 16 clients"):
        run("fools_gold", [[1], [2]], ids=[0, 16])


@pytest.mark.parametrize("spec", ["monna(2)", "dnc(2)", "flame(0)", "fools_gold"])
@pytest.mark.slow
def test_two_equal_huge_clients_have_no_effect_round_after_round(spec):
    honest, state = 1 + normal(0, 9, 8) / 10, None
    for huge in (LARGEST, LARGEST, 1e19):
        state, result, _ = run(spec, [*honest, *np.full((2, 8), -huge)], state=state)

        assert np.abs(result).max() <= np.abs(honest).max()


@pytest.mark.slow
def test_a_saved_filter_finds_the_same_directions(tmp_path):
    process, rows = process_of("caf(2)")[0], normal(0, 12, COLUMNS)
    fc.save(process.next, tmp_path / "caf.fc")

    result = fc.load(tmp_path / "caf.fc")((), fc.ClientValues(rows))[1]

    np.testing.assert_allclose(result, run("caf(2)", rows).result, atol=1e-5)


@pytest.mark.parametrize("spec", ["monna(2)", "flame(0)", "fools_gold"])
@pytest.mark.slow
def test_repeating_the_columns_over_many_blocks_repeats_the_result(spec):
    rows, model, times = normal(0, 11, COLUMNS), normal(1, COLUMNS), 1_601
    rows[9], rows[10, -1] = -1e30, np.nan
    process = aggregators.from_spec(spec).create(f"float32[{COLUMNS * times}]", population=11)
    state = aggregators.ServerModel(np.repeat(model, times)).put_in(process.initialize())

    result = process.next(state, fc.ClientValues(np.repeat(rows, times, axis=1))).result

    narrow = run(spec, rows, state=aggregators.ServerModel(model).put_in(process_of(spec)[1]))
    np.testing.assert_allclose(result, np.repeat(narrow.result, times), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("spec", ["dnc(1, sample_size=3)", "flame", "fools_gold"])
@pytest.mark.slow
def test_a_defence_with_a_state_keeps_the_contract(spec):
    aggregators.testing.check_factory(aggregators.from_spec(spec), tolerance=1e-4)


@pytest.mark.parametrize(
    ("spec", "share"),
    [("monna(2)", 1 / 3), ("flame", 1 / 4)],
)
@pytest.mark.slow
def test_a_defence_reports_the_attackers_weight(spec, share):
    rows = np.float32([[10, 0], [10, 1], [10, -2], [10, -4], [-90, 50]])
    process = attacks.Unchanged().wrap(aggregators.from_spec(spec), [1, 4]).create("float32[2]")

    measured = process.next(process.initialize(), fc.ClientValues(rows)).measurements

    assert measured["attacker_weight"] == pytest.approx(share)
