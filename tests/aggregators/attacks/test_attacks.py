import json
import math
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import attacks

_RECORDED = pathlib.Path(__file__).parents[2] / "reference/byzfl/cases.json"
CASES = json.loads(_RECORDED.read_text())["cases"]
FIXED = {
    "SignFlipping": attacks.SignFlip,
    "InnerProductManipulation": lambda tau: attacks.InnerProductManipulation(tau),
    "ALittleIsEnough": lambda tau: attacks.ALittleIsEnough(tau),
    "Mimic": lambda epsilon: attacks.Mimic(epsilon),
}
SUM, MEAN = aggregators.SumFactory(), aggregators.MeanFactory()
UNWEIGHTED = aggregators.UnweightedMeanFactory()
PRIVATE = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 4, 1.0, seed=0)


@pytest.fixture
def eagerly():
    with fc.EagerExecutor():
        yield


def one_round(factory, rows, weights=None, **cohort):
    rows = np.asarray(rows, np.float32)
    inputs = [rows] if weights is None else [rows, np.asarray(weights, np.float32)]
    process = factory.create(*(fc.type_of(x[0]) for x in inputs))
    return process.next(process.initialize(), *(fc.ClientValues(x, **cohort) for x in inputs))


def cases(*kinds):
    return [pytest.param(case, id=case["name"]) for case in CASES if case["kind"] in kinds]


@pytest.mark.parametrize("case", cases(*FIXED))
@pytest.mark.slow
def test_attackers_send_what_byzfl_and_the_papers_say(case, eagerly):
    (honest,), (expected,) = case["inputs"], case.get("paper_outputs", case["outputs"])
    # The sum of one attacker and the honest rows shows what it sent.
    own, expected = honest[2], expected[2] if case["kind"] == "SignFlipping" else expected
    factory = FIXED[case["kind"]](**case["args"]).wrap(SUM, [len(honest)])
    sent = one_round(factory, [*honest, own]).result - np.sum(honest, axis=0)
    np.testing.assert_allclose(sent, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "case",
    [
        case
        for case in cases("Optimal_InnerProductManipulation", "Optimal_ALittleIsEnough")
        if case.values[0]["args"]["agg"]["kind"] == "Meamed"
    ],
)
@pytest.mark.slow
def test_a_search_finds_the_recorded_most_harmful_strength(case):
    (honest,), (expected,), f = case["inputs"], case["paper_outputs"], case["args"]["f"]
    is_alie, mean = "Little" in case["kind"], np.mean(honest, axis=0)
    kind = (
        attacks.SearchingALittleIsEnough if is_alie else attacks.SearchingInnerProductManipulation
    )
    factory = kind().wrap(aggregators.MeanAroundMedianFactory(f), range(f))
    strength = float(one_round(factory, honest[:f] + honest).measurements["strength"])
    sent = mean + strength * np.std(honest, axis=0) if is_alie else -strength * mean
    np.testing.assert_allclose(sent, expected, rtol=1e-5, atol=1e-5)


def test_statistics_cover_the_honest_clients_by_weight_and_no_empty_slot(executor):
    options = attacks.ALittleIsEnough(2), attacks.InnerProductManipulation(3), attacks.Mimic(9)
    process = attacks.Switch(*options).wrap(MEAN, [0, 7]).create("float32", "float32")
    # Client 4 has weight 0, and the empty slot has an attacker's id.
    cohort = {"ids": [5, 7, 0, 9, 4], "mask": [True, True, False, True, True]}
    values = fc.ClientValues(np.float32([0, 100, 50, 4, math.nan]), **cohort)
    weights = fc.ClientValues(np.float32([3, 4, 9, 1, 0]), **cohort)

    # The honest mean is 1, and the variance (3 * 1 + 9) / 4.
    for choice, sent in enumerate([1 + 2 * math.sqrt(3), -3, 4]):
        state = process.initialize() | {"choice": np.int32(choice)}
        _, result, measured = process.next(state, values, weights)
        np.testing.assert_allclose(result, (4 + 4 * sent) / 8, rtol=1e-6)
        np.testing.assert_allclose(measured["honest_error"], abs(result - 1), rtol=1e-6)
        assert [measured[f"{x}_count"] for x in ("attacker", "honest")] == [1, 2]
        assert measured["honest_norm"] == 1


@pytest.mark.parametrize(
    "attack", [attacks.InnerProductManipulation(), attacks.ALittleIsEnough(), attacks.Mimic()]
)
def test_a_round_without_attackers_or_without_honest_clients_is_left_alone(attack, eagerly):
    factory = attack.wrap(SUM, [1, 2])
    for ids, mask, total in [([0, 3], [1, 1], 4), ([1, 2], [1, 1], 4), ([0, 1], [0, 0], 0)]:
        out = one_round(factory, [1, 3], ids=ids, mask=np.array(mask, bool))
        assert out.result == total
        assert np.isfinite(out.measurements["honest_error"])


def test_mimics_copy_the_first_honest_client_if_their_target_is_away(eagerly):
    out = one_round(attacks.Mimic(8).wrap(SUM, [0]), [1, 10, 100], ids=[5, 0, 3])
    assert out.result == 1 + 100 + 100


def test_attacks_on_own_values_keep_the_containers_and_dtypes(eagerly):
    value = {"a": np.float16([[1], [2]]), "b": np.float32([3, 4])}
    for attack, a, b in [(attacks.Scaling(-3), -5, -9), (attacks.NaN(), math.nan, math.nan)]:
        process = attack.wrap(SUM, [1]).create({"a": "float16[1]", "b": "float32"})
        result = process.next(process.initialize(), fc.ClientValues(value)).result
        assert result["a"].dtype == np.float16
        np.testing.assert_array_equal([result["a"][0], result["b"]], [a, b])


def test_noise_is_fresh_for_each_attacker_and_round_and_follows_the_id():
    process = attacks.Gaussian(3).wrap(SUM, [1, 2], seed=0).create("float32[4000]")

    def run(state, ids):
        return process.next(state, fc.ClientValues(np.ones((2, 4000), np.float32), ids=ids))

    first = run(process.initialize(), np.int32([1, 2]))
    second = run(first.state, np.int32([1, 2]))
    assert np.std(first.result) == pytest.approx(3 * math.sqrt(2), rel=0.05)
    assert abs(np.mean(first.result)) < 0.3
    assert abs(np.corrcoef(first.result, second.result)[0, 1]) < 0.06
    np.testing.assert_array_equal(run(process.initialize(), np.int32([2, 1])).result, first.result)


@pytest.mark.slow
def test_a_search_leaves_the_state_and_the_noise_as_a_fixed_attack_does():
    rule = aggregators.client_momentum_factory(0.5, PRIVATE)
    rows = fc.ClientValues(np.float32([[0.1, 0], [0.1, 0], [0, 0], [9, 9]]), mask=np.arange(4) < 3)
    search = attacks.SearchingInnerProductManipulation([5, 5, 5]).wrap(rule, [2])
    searched, plain = (f.create("float32[2]", population=4) for f in (search, rule))

    ours = searched.next(searched.initialize(), rows)
    with fc.Executor(devices=1):
        theirs = plain.next(plain.initialize(), [[0.1, 0], [0.1, 0], [-0.5, 0]])

    np.testing.assert_allclose(ours.result, theirs.result, atol=1e-6)
    for a, b in zip(*map(jax.tree.leaves, (ours.state["inner_agg"], theirs.state)), strict=True):
        assert jnp.allclose(a, b) if a.dtype == np.float32 else (a == b).all()


def test_a_search_cannot_see_the_noise_that_the_round_will_draw():
    search = attacks.SearchingInnerProductManipulation([0, 1]).wrap(PRIVATE, [3], seed=0)
    process, rows = search.create("float32"), fc.ClientValues(np.full(4, 0.01, np.float32))
    state, agreements = process.initialize(), []
    for _ in range(100):
        state, result, measured = process.next(state, rows)
        # An attacker who knew the noise would always push the same way as it.
        agreements.append((result < 0.01) == (measured["strength"] == 1))
    assert 0.3 < np.mean(agreements) < 0.7


@pytest.mark.slow
def test_a_search_backs_off_to_what_the_rule_lets_through(eagerly):
    rule = aggregators.zeroing_factory(4.5, MEAN)
    out = one_round(attacks.SearchingInnerProductManipulation().wrap(rule, [1]), [2, 0], [1, 3])
    assert out.measurements["strength"] == pytest.approx(2.2)
    assert out.result == pytest.approx((2 - 3 * 4.4) / 4)


def test_a_users_attack_gets_what_it_names(eagerly):
    class Cancel(attacks.Attack):
        def forge(self, mean, honest_count, attacker_count):
            return -mean * honest_count / attacker_count

    assert one_round(Cancel().wrap(SUM, [0, 1]), [9, 9, 1, 2, 3]).result == 0


def test_a_strength_can_be_traced():
    def result(strength):
        return one_round(attacks.ALittleIsEnough(strength).wrap(SUM, [0]), [9, 1, 5]).result

    assert jax.grad(result)(1.0) == pytest.approx(2)


def test_only_attacks_that_see_no_other_client_stream_and_keep_an_epsilon():
    alone = aggregators.PrivacyAccountant(PRIVATE, sampling_rate=1)
    for attack in (attacks.SignFlip(), attacks.Scaling(), attacks.Gaussian(), attacks.NaN()):
        factory = attack.wrap(PRIVATE, 0.5)
        assert factory.streams("float32[3]")
        assert str(aggregators.PrivacyAccountant(factory, sampling_rate=1)) == str(alone)
    informed = attacks.InnerProductManipulation().wrap(PRIVATE, [5])
    assert informed.is_private and not informed.streams("float32[3]")
    assert informed.upload_bits("float32[3]") == PRIVATE.upload_bits("float32[3]")
    with pytest.raises(ValueError, match="No epsilon holds"):
        aggregators.PrivacyAccountant(informed, sampling_rate=1)


def test_a_fraction_is_exact_and_fixed_by_its_seed(eagerly):
    chosen = attacks.Attackers(fraction=0.5, seed=1).indices(4001)
    assert len(set(chosen)) == 2001
    assert set(attacks.Attackers(fraction=0.1, seed=1).indices(4001)) < set(chosen)
    assert set(attacks.Attackers(fraction=0.5).indices(4001)) != set(chosen)
    factory = attacks.SignFlip().wrap(SUM, attacks.Attackers(fraction=0.5, seed=1))
    process, ids = factory.create("float32", population=4001), np.int32([0, 1, 2, 3, 3999, 4000])
    powers = 2 ** np.arange(6, dtype=np.float32)
    out = process.next(process.initialize(), fc.ClientValues(powers, ids=ids))
    assert out.result == np.where(np.isin(ids, chosen), -powers, powers).sum()


def test_own_ids_become_indices():
    assert attacks.Attackers([30, 10], among=np.array([10, 20, 30])).indices().tolist() == [0, 2]


class Curious(attacks.Attack):
    def forge(self, median):
        return median


class Shapeless(attacks.Attack):
    def forge(self):
        return 0.0


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: attacks.Attackers(5), "range"),
        (lambda: attacks.Attackers(["ann"]), "among="),
        (lambda: attacks.Attackers([True, False]), "integer index"),
        (lambda: attacks.Attackers([-1]), "no index"),
        (lambda: attacks.Attackers([1], fraction=0.1), "not both"),
        (lambda: attacks.Attackers(math.nan), "fraction"),
        (lambda: attacks.Attackers(["dee"], among=["ann"]), "'dee' is not"),
        (lambda: attacks.Attackers([0], among=[0, 1]).indices(3), "among 2 clients"),
        (lambda: attacks.NaN().wrap(SUM, [9]).create("float32", population=9), "no index"),
        (lambda: attacks.NaN().wrap(SUM, 0.1).create("float32"), "size of the population"),
        (lambda: attacks.NaN().wrap(SUM, [0]).create("int32"), "floating"),
        (lambda: attacks.NaN().wrap(aggregators.SumFactory, [0]), r"SumFactory\(\)"),
        (lambda: attacks.Scaling(math.inf), "finite"),
        (lambda: attacks.Scaling(max_norm=0), "max_norm"),
        (lambda: attacks.During(attacks.NaN(), 5), "range"),
        (lambda: attacks.During(attacks.NaN(), range(5)), "at least 1"),
        (lambda: attacks.During(attacks.NaN(), []), "at least one round"),
        (lambda: attacks.Gaussian(-1), "stddev"),
        (lambda: attacks.InnerProductManipulation(-1), "strength"),
        (lambda: attacks.Mimic(1.5), "target"),
        (lambda: attacks.SearchingALittleIsEnough([]), "at least one"),
        (lambda: attacks.SearchingALittleIsEnough([math.nan]), "finite"),
        (lambda: Curious().wrap(SUM, [0]), "`median`"),
        (lambda: Shapeless().wrap(SUM, [0]).create("float32[2]"), "like a client's own"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_a_users_attack_can_observe_the_round_and_report_what_it_saw(eagerly):
    class Overshoot(attacks.Attack):
        measured = ("largest",)

        def observe(self, view):
            peaks = fc.federated_map(lambda x, w: x.max() * w, (view.value, view.honest_weight))
            return {"largest": fc.federated_max(peaks)}

        def forge(self, mean, largest):
            return mean + largest

    output = one_round(Overshoot().wrap(SUM, [2]), [[1, 2], [3, 4], [50, 50]])

    np.testing.assert_array_equal(output.result, [1 + 3 + (2 + 4), 2 + 4 + (3 + 4)])
    assert output.measurements["largest"] == 4


@pytest.mark.parametrize(("rounds", "active"), [([4, 2], [2, 4]), (range(2, 10**9, 3), [2, 5])])
def test_an_attack_acts_only_in_its_rounds_and_leaves_the_others_honest(rounds, active):
    during = attacks.During(attacks.InnerProductManipulation(3), rounds)
    process = attacks.Switch(attacks.SignFlip(), during).wrap(UNWEIGHTED, [1]).create("float32")
    for choice, acting, attacked in [(0, range(1, 7), (2 - 4) / 2), (1, active, (2 - 6) / 2)]:
        state = process.initialize() | {"choice": np.int32(choice)}
        for number in range(1, 7):
            state, result, measured = process.next(state, [2.0, 4.0])
            seen = result, *(measured[x] for x in ("attacker_count", "attacker_weight"))
            assert seen == ((attacked, 1, 0.5) if number in acting else (3, 0, 0))
            assert measured["honest_norm"] == (2 if number in acting else 3)


@pytest.mark.parametrize(
    ("factor", "own", "sent"),
    [(2, [3, 4], [6, 8]), (-10, [3, 4], [-12, -16]), (1e30, [3e30, 4e30], [12, 16])],
)
def test_a_boost_is_held_within_its_norm(factor, own, sent, eagerly):
    out = one_round(attacks.Scaling(factor, max_norm=20).wrap(SUM, [0]), [own, [30, 40]])
    np.testing.assert_allclose(out.result - np.float32([30, 40]), sent, rtol=1e-6)


def test_a_bounded_boost_in_chosen_rounds_streams_and_keeps_an_epsilon():
    factory = attacks.During(attacks.Scaling(5, max_norm=1), [3]).wrap(PRIVATE, [0])
    assert factory.streams("float32[3]")
    alone, attacked = (
        aggregators.PrivacyAccountant(x, sampling_rate=1) for x in (PRIVATE, factory)
    )
    assert attacked.epsilon(5, 1e-5) == alone.epsilon(5, 1e-5)
