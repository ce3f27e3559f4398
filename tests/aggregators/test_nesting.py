"""Which factories go inside which, and what their stacks count."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from fedjax_core import aggregators
from fedjax_core.aggregators import MeanFactory, SumFactory, from_spec


@pytest.mark.parametrize(
    "spec",
    [
        "top_k(0.01) | clipping(100) | quantization(2) | sum",
        "random_k(0.01) | quantization(8) | mean | hadamard | sign | sum",
        "error_feedback | sign | unweighted_mean | top_k(0.1) | sum",
    ],
)
def test_a_lossy_compressor_beyond_a_sparse_or_fed_back_chain_is_refused(spec):
    with pytest.raises(ValueError, match=r"stands between.*Move the clipping, mean"):
        from_spec(spec)


def test_a_rotation_or_compressed_weights_may_follow_a_sparse_chain():
    rotated = from_spec("top_k(0.25) | clipping(2) | hadamard | sum").create("float32[4]")
    signs = MeanFactory(weight_sum_factory=aggregators.SignFactory())
    weighted = aggregators.TopKFactory(0.25, signs).create("float32[4]", "float32")
    values = [[1.0, -5.0, 2.0, 0.0], [1.0, 0.0, 0.5, 0.0]]

    total = rotated.next(rotated.initialize(), values).result
    mean = weighted.next(weighted.initialize(), values, [1.0, 3.0]).result

    np.testing.assert_allclose(total, [1, -2, 0, 0], atol=1e-6)
    np.testing.assert_allclose(mean, [3 / 4, -5 / 4, 0, 0])


@pytest.mark.parametrize("between", ["", "clipping(1) |"])
def test_error_feedback_is_refused_where_it_cannot_see_the_weights(between):
    with pytest.raises(ValueError, match="weight 0"):
        from_spec(f"mean | {between} error_feedback | sign | sum")
    assert from_spec(f"unweighted_mean | {between} error_feedback | sign | sum").needs_population


@pytest.mark.parametrize("outer", ["sign", "hadamard | clipping(1)", "concat", "unweighted_mean"])
def test_a_sample_is_refused_where_one_value_is_needed(outer):
    with pytest.raises(TypeError, match="reservoir sampling, cannot go inside"):
        from_spec(f"{outer} | reservoir_sampling(2)").create("float32[4]")


@pytest.mark.parametrize(
    ("spec", "bits"),
    [
        ("sum", 16_000),
        ("mean", 16_000 + 32),
        ("clipping(1) | unweighted_mean", 16_000 + 32 + 32),
        ("mean | quantization(4, threshold=1000) | sum", 16_000 + 32),
        ("mean | quantization(4) | sum", 4000 + 64 + 32),
        ("gaussian_fixed(1, 10, 1)", 16_000),
        ("gaussian_adaptive(0.1, 10)", 16_000 + 32),
    ],
)
def test_uncoded_entries_count_at_their_declared_dtype(spec, bits):
    assert from_spec(spec).upload_bits("bfloat16[1000]") == bits


def test_leaves_that_are_joined_in_float32_count_as_float32():
    assert from_spec("mean | concat | sum").upload_bits("<bfloat16[3],float32[2]>") == 5 * 32 + 32


@pytest.mark.parametrize(("between", "count"), [("", 0), ("clipping(1) |", 32)])
def test_a_rotation_after_a_quantizer_sends_dense_floats(between, count):
    stack = from_spec(f"quantization(4) | {between} hadamard | mean")

    assert stack.upload_bits("float32[1000]") == 1024 * 32 + 32 + count


@pytest.mark.parametrize("dtype", ["int32", "int8"])
@pytest.mark.slow
def test_the_secure_preset_takes_integer_weights(dtype):
    process = aggregators.secure_aggregator(clipping=False).create("float32", dtype)

    output = process.next(process.initialize(), [0.1, 0.5], [120, 40])

    assert output.result == pytest.approx((12 + 20) / 160, rel=1e-4)


def test_bits_may_be_none_where_the_value_is():
    value = {"activation": None, "kernel": jnp.array([0.0, 0.2, 1.0])}
    bits = {"activation": None, "kernel": 1}

    rounded = aggregators.UniformQuantizationFactory(bits, stochastic=False).quantize(value)

    np.testing.assert_array_equal(rounded["kernel"], [0, 0, 1])
    with pytest.raises(TypeError, match="`bits` must be"):
        aggregators.UniformQuantizationFactory(None)
    with pytest.raises(TypeError, match="`bits` has the structure"):
        aggregators.UniformQuantizationFactory({"kernel": None}).create("<kernel=float32[3]>")


class TffSum(aggregators.AggregationFactory):
    def create(self, value_type):
        return SumFactory().create(value_type)


class TffMean(aggregators.AggregationFactory):
    is_weighted = True

    def create(self, value_type, weight_type):
        return MeanFactory().create(value_type, weight_type)


@pytest.mark.parametrize("population", [None, 3])
@pytest.mark.parametrize(
    "stack",
    [
        MeanFactory(TffSum(), TffSum()),
        aggregators.as_weighted_aggregator(aggregators.UnweightedMeanFactory(TffSum(), TffSum())),
        aggregators.clipping_factory(1, TffMean(), TffSum()),
        aggregators.SignFactory(TffMean()),
        MeanFactory(aggregators.DeterministicDiscretizationFactory(1, TffSum(), TffSum())),
    ],
    ids=lambda stack: type(stack).__name__,
)
def test_a_subclass_need_not_take_what_it_does_not_use(stack, population):
    assert stack.create("float32[2]", "float32", population=population).is_weighted
    assert stack.upload_bits("float32[2]") > 0


@pytest.mark.parametrize("mean", [MeanFactory, aggregators.UnweightedMeanFactory])
def test_no_nan_division_is_a_flag(mean):
    with pytest.raises(TypeError, match="`no_nan_division` must be True or False"):
        mean(no_nan_division="no")


@pytest.mark.parametrize("bound", [1e39, 1e-50])
@pytest.mark.parametrize(
    "spec",
    [
        "clipping({}) | sum",
        "zeroing({}) | sum",
        "gaussian_fixed(1, 10, {})",
        "gaussian_adaptive(1, 100, {})",
        "clipping(quantile({}, 0.5, 1)) | sum",
        "secure_sum({})",
    ],
)
def test_a_bound_that_float32_cannot_hold_is_refused(spec, bound):
    with pytest.raises(ValueError, match=r"float32's range|range of float32"):
        from_spec(spec.format(bound)).create("float32")


def test_an_infinite_bound_drops_only_what_is_not_finite():
    clipping = aggregators.clipping_factory(math.inf, SumFactory())
    process = aggregators.zeroing_factory(math.inf, clipping).create("float32")

    _, total, measured = process.next(process.initialize(), [1e30, math.inf, 2e30])

    assert total == pytest.approx(3e30)
    assert (measured["zeroed_count"], measured["zeroing"]["clipped_count"]) == (1, 0)


def test_the_private_preset_says_where_the_count_can_be_set():
    with pytest.raises(ValueError, match=r"more clients.*gaussian_adaptive takes a larger"):
        aggregators.dp_aggregator(1, 10)
