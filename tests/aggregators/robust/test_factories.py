"""The robust rules as factories: their types, settings, costs and place in training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import aggregators, learning


def aggregate(spec, stacked, **cohort):
    value_type = fc.type_of(jax.tree.map(lambda x: x[0], stacked))
    process = aggregators.from_spec(spec).create(value_type)
    return process.next(process.initialize(), fc.ClientValues(stacked, **cohort)).result


@pytest.mark.parametrize(
    ("spec", "expected"),
    [("client_momentum(0.5) | bucketing(2) | median", 1), ("centered_clipping(7)", (8 + 7) / 5)],
)
def test_a_stack_runs_in_chunks_on_several_devices(spec, expected):
    process = aggregators.from_spec(spec).create("float32", population=7)
    values = fc.ClientValues(np.float32([2, np.nan, 2, 2, 1e38, 5, 2]), mask=np.arange(7) % 4 != 1)

    with fc.Executor(chunk_size=2, devices=4):
        assert process.next(process.initialize(), values).result == pytest.approx(expected)


@pytest.mark.slow
def test_a_tree_of_mixed_precision_is_one_vector_and_keeps_its_dtypes():
    # The squares overflow in float16. The last real client wins, by 360,002 to 360,005.
    stacked = {
        "half": np.float16([[0], [0], [300], [600], [600], [np.nan]]),
        "nested": (np.float32([0, 3, 900, 5, 4, 0]), np.zeros((6, 0, 2), jnp.bfloat16)),
    }

    result = aggregate("krum(1)", stacked, mask=np.arange(6) < 5)

    assert (result["half"].tolist(), result["nested"][0]) == ([600], 4)
    like = jax.tree.map(lambda x: (x.dtype, x.shape[1:]), stacked)
    assert jax.tree.map(lambda x: (x.dtype, x.shape), result) == like


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        assert aggregate("median", 1 + np.array([[3.0], [1], [2]]) * 1e-12) == 1 + 2e-12


def test_a_cohort_of_no_slots_gives_zeros():
    process = aggregators.TrimmedMeanFactory(1).create("float32[2]")

    np.testing.assert_array_equal(process.next(process.initialize(), []).result, [0, 0])


@pytest.fixture(scope="module")
def wide():
    """Enough entries for blocks of columns and the unrolled network. The first 10 are finite."""
    rows = 100 + np.random.default_rng(0).standard_normal((11, 12_345), np.float32) / 100
    rows[9], rows[10, -1] = -1e38, np.nan
    return rows


def test_a_wide_trimmed_mean_is_numpys(wide):
    expected = np.sort(wide[:10].astype(float), 0)[1:-1].mean(0)

    np.testing.assert_allclose(aggregate("trimmed_mean(2)", wide), expected, rtol=5e-7)


def test_a_wide_multi_krum_is_numpys(wide):
    rows = wide[:9].astype(float)
    scores = np.sort(np.square(rows[:, None] - rows).sum(-1))[:, :7].sum(1)
    expected = rows[np.argsort(scores)[:8]].mean(0)

    np.testing.assert_allclose(aggregate("multi_krum(3)", wide), expected, rtol=5e-7)


def test_a_wide_geometric_median_is_numpys(wide):
    rows = wide[:10].astype(float)
    expected = np.average(rows, 0, 1 / np.linalg.norm(rows - rows[:9].mean(0), axis=1))

    np.testing.assert_allclose(aggregate("geometric_median(1)", wide), expected, rtol=2e-5)


def test_the_median_of_a_thousand_clients_is_numpys():
    rows = np.random.default_rng(0).standard_normal((1001, 300), np.float32)

    np.testing.assert_array_equal(aggregate("median", rows), np.median(rows, 0))


@pytest.mark.parametrize(
    ("spec", "size", "error", "message"),
    [
        ("median", 2**30, MemoryError, r"about 8,000\.0 GiB for 1,000 slots"),
        ("smea(2)", 2, ValueError, "499,500 subsets of 1,000 slots, but may try at most 17"),
        ("minimum_diameter(10)", 2, ValueError, "at most 256 clients, but the cohort has 1,000"),
    ],
)
def test_a_cohort_that_is_too_large_is_refused_before_it_runs(spec, size, error, message):
    process = aggregators.from_spec(spec).create(f"float32[{size}]")
    rows = jax.ShapeDtypeStruct((1000, size), jnp.float32)

    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: process.next((), fc.ClientValues(x)), rows)


@pytest.mark.parametrize("spec", ["median", "centered_clipping(1)", "client_momentum(0) | sum"])
def test_an_integer_leaf_is_named(spec):
    with pytest.raises(TypeError, match=r"`value\.steps` is int32"):
        aggregators.from_spec(spec).create("<w=float32[2],steps=int32>", population=3)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("krum(-1)", "`f` must be"),
        ("trimmed_mean(0.2)", "`f` must be an integer"),
        ("minimum_diameter(16)", "from 0 to 15"),
        ("smea(12)", "from 0 to 11"),
        ("monna(1, -1)", "`reference` must be"),
        ("dnc(1, filter_fraction=0)", "`filter_fraction` must be"),
        ("flame(-1)", "`noise` must be"),
        ("fools_gold(0)", "`confidence` must be"),
        ("geometric_median(0)", "`iterations` must be"),
        ("geometric_median(3, 0)", "`smoothing` must be"),
        ("centered_clipping(inf)", "`radius` must be"),
        ("bucketing(0) | median", "`size` must be"),
        ("nearest_neighbor_mixing(true) | median", "`f` must be an integer"),
        ("client_momentum(1) | median", "`momentum` must be"),
    ],
)
def test_bad_settings_fail_when_the_factory_is_built(spec, message):
    with pytest.raises(ValueError, match=message):
        aggregators.from_spec(spec)


def test_a_stack_prints_as_it_was_built():
    spec = "client_momentum(0.9) | adaptive_robust_clipping | bucketing(2, seed=1) | krum"

    assert repr(aggregators.from_spec(spec, f=3)) == (
        "client_momentum_factory(0.9, adaptive_robust_clipping_factory(3, "
        "bucketing_factory(2, KrumFactory(f=3), seed=1)))"
    )


@pytest.mark.parametrize(
    ("spec", "streams", "bits"),
    [
        ("median", False, 100 * 16),
        ("centered_clipping(1)", True, 100 * 16),
        ("centered_clipping(1, 3)", False, 100 * 16),
        ("clipping(1) | median", False, 100 * 16 + 32),
        ("quantization(4) | client_momentum(0.9) | centered_clipping(1)", True, 100 * 4 + 64),
        ("client_momentum(0.9) | quantization(4) | median", False, 100 * 4 + 64),
        # What is compressed after the server has mixed the clients saves them nothing.
        ("bucketing(2) | quantization(4) | mean", False, 100 * 16 + 32),
    ],
)
def test_a_stack_knows_whether_it_streams_and_what_a_client_sends(spec, streams, bits):
    factory = aggregators.from_spec(spec)

    assert (factory.streams("float16[100]"), factory.upload_bits("float16[100]")) == (streams, bits)


@pytest.mark.parametrize(
    "wrapper",
    [
        "bucketing(2)",
        "nearest_neighbor_mixing(1)",
        "adaptive_robust_clipping(1)",
        "client_momentum(0.9)",
    ],
)
def test_no_epsilon_holds_if_a_wrapper_spreads_one_client_over_others_or_over_rounds(wrapper):
    factory = aggregators.from_spec(f"{wrapper} | gaussian_fixed(1, 10, 1)")

    with pytest.raises(ValueError, match="No epsilon holds"):
        factory.privacy_event(10, sampling_rate=0.1)


class MyMedian(aggregators.AggregationFactory):
    """The worked example of docs/comparing.md."""

    def create(self, value_type, weight_type=None, *, population=None):
        def median(clients):
            stacked, is_real = clients.padded()  # Each leaf has a first axis of slots.
            return jax.tree.map(lambda x: jnp.nanmedian(blank(x, is_real), axis=0), stacked)

        def blank(x, is_real):
            return jnp.where(is_real, x.T, jnp.nan).T

        @fc.federated_computation(fc.at_server(()), fc.at_clients(value_type))
        def step(state, value):
            result = fc.federated_map(median, fc.federated_collect(value))
            return fc.MeasuredProcessOutput(state, result, measurements=state)

        start = fc.federated_computation(lambda: fc.federated_value((), fc.SERVER))
        return fc.AggregationProcess(start, step)


def test_a_users_own_median_skips_empty_slots():
    process = MyMedian().create("float32[2]")
    rows = np.float32([[1, 9], [0, 0], [2, 7], [50, 8], [0, 0]])

    output = process.next(process.initialize(), fc.ClientValues(rows, mask=rows[:, 0] > 0))

    np.testing.assert_array_equal(output.result, [2, 8])


def test_a_users_own_rule_goes_under_a_wrapper():
    process = aggregators.bucketing_factory(2, MyMedian()).create("float32")

    assert process.next(process.initialize(), [1.0, 1.0, 1.0, 1.0, 99.0, 1.0]).result == 1


def train_one_weight(aggregator):
    """One step takes a client from the weight to its own x, which is 1, 2, 50, 4 or 5."""
    model = learning.Model(
        lambda key: jnp.zeros(()), lambda w, batch, mask, key: (w - batch["x"]) ** 2 / 2
    )
    data = learning.data.FederatedDataset.from_arrays({"x": np.float32([1, 2, 50, 4, 5])}, range(5))
    process = learning.fed_avg(model, optax.sgd(1.0), optax.sgd(1.0), aggregator=aggregator)
    start = process.initialize()

    def weight_after(ids):
        state, _ = process.next(start, data.cohort(ids, capacity=5))
        return process.get_model_weights(state).trainable

    return weight_after


def test_a_users_own_rule_trains():
    assert train_one_weight(MyMedian())([0, 1, 2]) == 2


@pytest.mark.slow
def test_training_refuses_a_cohort_too_small_for_f_but_skips_an_empty_one():
    weight_after = train_one_weight(aggregators.TrimmedMeanFactory(1))

    assert (weight_after([0, 1, 2, 3]), weight_after([])) == (3, 0)
    with pytest.raises(ValueError, match=r"TrimmedMeanFactory\(f=1\) needs at least 3 clients"):
        weight_after([0, 1])


@pytest.mark.parametrize(
    ("spec", "least"),
    [
        ("clipping(1) | krum(2)", 7),
        ("bucketing(2) | clipping(1) | trimmed_mean(2)", 9),
        ("nearest_neighbor_mixing(3) | mean", 7),
        ("dnc(2, iterations=3, filter_fraction=1.5)", 10),
    ],
)
def test_a_cohort_that_is_too_small_for_f_is_known_without_running(spec, least):
    factory = aggregators.attacks.NaN().wrap(aggregators.from_spec(spec), [0])

    factory.check_cohort(least)
    with pytest.raises(ValueError, match=r"needs at least .* a smaller `f`"):
        factory.check_cohort(least - 1)
