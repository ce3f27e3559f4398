"""The attacks that know the defence, by hand and against their definitions."""

import functools
import math

import numpy as np
import pytest
from robust_support import COLUMNS, EAGER, SLOTS, ByIdFactory, padded

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import attacks

ALL = attacks.MinMax(), attacks.MinSum(), attacks.FangKrum(), attacks.FangTrimmedMean()
# The mean is (3, 4), the standard deviations are 2 and 4, and the diagonal is the root of 80.
RECTANGLE = [[1, 0], [5, 0], [1, 8], [5, 8]]


@functools.cache
def process_of(attack):
    return attack.wrap(ByIdFactory(), [0, 1], seed=0).create(f"float32[{COLUMNS}]")


def sent(attack, honest):
    """What two attackers send, in a cohort whose spare slots hold NaN."""
    process, honest = process_of(attack), np.float32(honest)
    rows = padded([*np.full((2, honest.shape[1]), 1000), *honest], SLOTS, COLUMNS)
    mask = np.arange(SLOTS) < 2 + len(honest)
    cohort = fc.ClientValues(np.where(mask[:, None], rows, np.nan), mask=mask)
    output = process.next.with_executor(EAGER)(process.initialize(), cohort)
    return np.array(output.measurements["attacked"])[:2, : honest.shape[1]]


def squared(a, b):
    return np.square(np.float64(a)[:, None] - b).sum(-1)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        # The deviations point along the diagonal, so both attacks reach the corner.
        (attacks.MinMax(), [1, 0]),
        (attacks.MinSum(), [1, 0]),
        # At (3 - t, 4 - t), the far corner is at (2 + t)² + (4 + t)² = 80.
        (attacks.MinMax("sign"), np.array([3, 4]) - (math.sqrt(39) - 3)),
        (attacks.MinSum("unit"), np.array([3, 4]) * (1 - math.sqrt(20) / 5)),
    ],
    ids=str,
)
def test_min_max_and_min_sum_on_a_rectangle(attack, expected):
    np.testing.assert_allclose(sent(attack, RECTANGLE), [expected] * 2, atol=1e-5)


@pytest.mark.parametrize(("attack", "total"), [(ALL[0], np.max), (ALL[1], np.sum)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.slow
def test_the_attackers_use_up_their_bound_exactly(attack, total, scale):
    attack = type(attack)("sign")
    honest = (3 + normal(0, 9, 8) * np.linspace(0.2, 2, 9)[:, None]) * scale

    reached = total(squared(sent(attack, honest), honest), axis=1)

    np.testing.assert_allclose(reached, total(squared(honest, honest), axis=1).max(), rtol=1e-4)


def test_fangs_attack_on_krum_starts_at_the_papers_bound():
    # Honest sums of two distances are 4, 2.5, 2.5 and 4, so the bound is 2.5 / 1 + 3, over the root
    # of 8 entries. At that 1.94 an attacker scores 0 + 0.89, and every honest client more.
    honest = [[-1], [0.5], [1.5], [3]]

    np.testing.assert_allclose(sent(attacks.FangKrum(), honest), -5.5 / math.sqrt(8), rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_fangs_attack_on_krum_is_that_of_a_plain_search(seed):
    honest = seed / 8 + normal(seed, 9, 8)
    signs, distances = np.sign(honest.mean(0)), np.sqrt(squared(honest, honest))
    spread = np.sort(distances)[:, 1:8].sum(1).min() / (11 - 2 * 2 - 1)
    strength = (spread + np.linalg.norm(honest, axis=1).max()) / math.sqrt(8)
    while strength >= 1e-5:
        rows = np.vstack([-strength * signs] * 2 + [honest])
        if np.sort(squared(rows, rows))[:, 1:8].sum(1).argmin() < 2:
            break
        strength /= 2

    np.testing.assert_allclose(sent(attacks.FangKrum(), honest), [-strength * signs] * 2, rtol=1e-5)


def test_fangs_attack_on_the_trimmed_mean_draws_just_beyond_the_honest_clients():
    honest = np.tile([[4, -1, -4, 1], [6, 9, -6, -9]], 2)

    forged = sent(attacks.FangTrimmedMean(), honest).reshape(4, 4)

    assert (forged > [2, -2, -4, 1]).all() and (forged < [4, -1, -2, 2]).all()
    assert len(np.unique(forged)) == 16


@pytest.mark.parametrize("attack", ALL, ids=str)
@pytest.mark.slow
def test_rounds_with_no_honest_client_or_one_stay_finite(attack):
    np.testing.assert_array_equal(sent(attack, np.zeros((0, 2))), 1000)
    assert np.abs(sent(attack, [[1, 0]])).max() <= 1


@pytest.mark.parametrize("attack", ALL[2:], ids=str)
@pytest.mark.slow
def test_an_informed_attack_keeps_the_contract(attack):
    factory = attack.wrap(aggregators.MeanFactory(), [2, 4])

    aggregators.testing.check_factory(factory, tolerance=1e-4)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="`direction` must be"):
        attacks.MinMax("up")
    with pytest.raises(ValueError, match="`factor` must be"):
        attacks.FangTrimmedMean(0.5)
