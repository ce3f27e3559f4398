"""What the robust rules compute, and what faulty clients cannot do to them."""

import itertools

import numpy as np
import pytest
from robust_support import run

STATELESS = [
    "median",
    "trimmed_mean(2)",
    "mean_around_median(2)",
    "krum(2)",
    "multi_krum(2)",
    "bulyan(2)",
    "minimum_diameter(2)",
    "geometric_median",
    "smea(2)",
    "caf(2)",
    "nearest_neighbor_mixing(2) | median",
    "adaptive_robust_clipping(2) | trimmed_mean(2)",
]
UNORDERED = [*STATELESS, "centered_clipping(1)", "centered_clipping(1, 3)"]
RULES = [*UNORDERED, "bucketing(2) | trimmed_mean(2)"]
# These go by the clients' ids, or can be moved by a well-placed minority.
FINITE = [*RULES, "monna(2)", "dnc(2)", "flame(0)", "fools_gold"]
LARGEST = np.finfo(np.float32).max
EXTREMES = [np.nan, np.inf, -np.inf, LARGEST, -LARGEST, 1e38, 1e19, -1e6, 1e3, 0]


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def krum_scores(rows, f):
    rows = np.asarray(rows, np.float64)
    nearest = np.sort(np.square(rows[:, None] - rows).sum(-1))
    return nearest[:, 1 : len(rows) - f - 1].sum(1)


@pytest.mark.parametrize("spec", UNORDERED)
@pytest.mark.slow
def test_the_order_of_the_clients_does_not_matter_even_among_ties(spec):
    rng = np.random.default_rng(0)
    for rows in [normal(0, 11, 8), *rng.integers(-1, 2, (4, 12, 2))]:
        expected = run(spec, rows).result

        np.testing.assert_allclose(run(spec, rng.permutation(rows)).result, expected, atol=1e-5)


@pytest.mark.parametrize("spec", RULES)
@pytest.mark.slow
def test_f_arbitrary_clients_cannot_move_the_result_far(spec):
    rng, honest = np.random.default_rng(1), normal(1, 9, 8)
    attacks = [np.full((2, 8), x) for x in EXTREMES]
    attacks += [rng.choice(EXTREMES[first:], (2, 8)) for first in (0, 3, 3)]
    for attack in attacks:
        result = run(spec, rng.permutation([*honest, *attack])).result

        assert np.abs(result).max() <= np.abs(honest).max(), attack


@pytest.mark.parametrize("spec", FINITE)
@pytest.mark.slow
def test_clients_with_nan_or_inf_are_left_out_and_counted_however_many(spec):
    rows = np.full((11, 2), 0.5)
    rows[:10, 0] = [np.nan] * 5 + [np.inf] * 3 + [-np.inf] * 2

    one_left, none_left = run(spec, rows), run(spec, np.full((11, 2), np.nan))

    np.testing.assert_allclose(one_left.result, [0.5, 0.5], rtol=1e-6)
    assert one_left.measurements["non_finite_count"] == 10
    np.testing.assert_array_equal(none_left.result, [0, 0])


@pytest.mark.parametrize("spec", FINITE)
@pytest.mark.slow
def test_a_round_without_clients_gives_zeros_and_one_of_the_largest_floats_is_finite(spec):
    np.testing.assert_array_equal(run(spec, np.zeros((0, 2))).result, [0, 0])
    assert np.isfinite(run(spec, np.sign(normal(2, 11, 8) + 1) * LARGEST).result).all()


def test_a_client_with_nan_is_one_of_the_f():
    rows = [[np.nan], [0], [1], [2], [6], [100]]

    assert run("trimmed_mean(2)", rows).result == pytest.approx([3])


@pytest.mark.parametrize("spec", [s for s in STATELESS if s != "geometric_median"] + FINITE[-4:])
@pytest.mark.parametrize("scale", [2.0**-90, 2.0**110])
@pytest.mark.slow
def test_tiny_and_huge_values_give_the_same_result_to_scale(spec, scale):
    rows = normal(3, 11, 8)

    scaled = run(spec, rows * scale).result / scale

    np.testing.assert_allclose(scaled, run(spec, rows).result, atol=1e-5)


@pytest.mark.parametrize("far", [None, 1e8, 1e38, "mirror"])
@pytest.mark.slow
def test_krum_tells_nearly_equal_clients_apart_wherever_the_attackers_are(far):
    for seed in range(5):
        rows = 1000 + normal(seed, 11, 8) / 1000
        if far == "mirror":  # They have the median magnitude, and so are tried as the centre.
            rows[:2] = -rows[2 + np.argsort(rows[2:].sum(1))[4]]
        elif far is not None:
            rows[:2] = far

        np.testing.assert_array_equal(
            run("krum(2)", rows).result, rows[krum_scores(rows, 2).argmin()]
        )


@pytest.mark.parametrize("seed", range(3))
def test_minimum_diameter_is_the_best_of_all_subsets(seed):
    rows = normal(seed, 9, 8) * np.linspace(1, 3, 9, dtype=np.float32)[:, None]
    subsets = [rows[list(kept)] for kept in itertools.combinations(range(9), 6)]
    diameters = np.array([np.square(x[:, None] - x).sum(-1).max() for x in subsets])
    best = [x.mean(0) for x, d in zip(subsets, diameters, strict=True) if d == diameters.min()]

    result = run("minimum_diameter(3)", rows).result

    assert any(np.allclose(result, mean, atol=1e-5) for mean in best)


@pytest.mark.parametrize("seed", range(3))
def test_bulyan_averages_around_the_median_of_repeated_krum(seed):
    left, chosen = list(normal(seed, 15, 8)), []
    while len(chosen) < 15 - 2 * 3:
        chosen.append(left.pop(krum_scores(left, 3).argmin()))
    nearest = np.argsort(np.abs(chosen - np.median(chosen, 0)), 0)[: 15 - 4 * 3]
    expected = np.take_along_axis(np.array(chosen), nearest, 0).mean(0)

    np.testing.assert_allclose(run("bulyan(3)", normal(seed, 15, 8)).result, expected, atol=1e-6)


def test_the_geometric_median_of_a_convex_quadrilateral_is_where_its_diagonals_cross():
    result = run("geometric_median(200)", [[0, 0], [3, 0], [4, 4], [0, 6]]).result

    np.testing.assert_allclose(result, [2, 2], atol=1e-4)


@pytest.mark.parametrize("iterations", [1, 3])
def test_a_huge_client_pulls_the_centre_by_the_radius_and_no_more(iterations):
    # Each move is half of the pull of 1 and of the way back to zero.
    expected = (1 - 0.5**iterations) * np.array([0.6, 0.8])

    result = run(f"centered_clipping(1, {iterations})", [[0, 0], [1.5e38, 2e38]]).result

    np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("spec", "least"),
    [
        ("trimmed_mean(2)", 5),
        ("mean_around_median(2)", 5),
        ("minimum_diameter(2)", 5),
        ("krum(2)", 7),
        ("monna(2)", 5),
        ("smea(2)", 5),
        ("caf(2)", 5),
        ("dnc(2)", 5),
        ("multi_krum(2)", 7),
        ("bulyan(2)", 11),
        ("nearest_neighbor_mixing(2) | median", 5),
        ("adaptive_robust_clipping(2) | trimmed_mean(2)", 5),
        ("bucketing(2) | trimmed_mean(2)", 9),
    ],
)
def test_too_few_real_clients_for_f_is_an_error(spec, least):
    run(spec, normal(0, least, 2))

    with pytest.raises(ValueError, match=f"needs at least {least} clients"):
        run(spec, normal(0, least - 1, 2))
