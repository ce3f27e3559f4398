"""Secure sums."""

import math

import jax
import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import SecureModularSumFactory, SecureSumFactory, secure_quantized_sum

ONE_BY_ONE = fc.Executor(chunk_size=1, devices=1)
MAX_CLIENTS = 2**20
INT32 = np.iinfo(np.int32)


def summing(factory, value_type, executor=ONE_BY_ONE):
    """A function from the clients' stacked values to their total."""
    process = factory.create(value_type)
    run = process.next.with_executor(executor)
    return lambda values, mask=None: run((), fc.ClientValues(values, mask=mask)).result


def test_an_integer_total_is_exact_or_refused():
    total = summing(SecureSumFactory(INT32.max, INT32.min), "int32")

    # The running total leaves int32 on the way.
    assert total(np.int32([2**30] * 4 + [-(2**30)] * 3 + [2**30 - 1])) == INT32.max
    assert total(np.int32([INT32.min] + [0] * 7)) == INT32.min
    for values in [[2**30] * 8, [INT32.max, 1] + [0] * 6, [INT32.min, -1] + [0] * 6]:
        with pytest.raises(ValueError, match="overflows int32"):
            total(np.int32(values))


def test_an_int64_total_is_exact_beyond_32_bits():
    with jax.enable_x64(True):
        total = summing(SecureSumFactory(2**62), "int64[2]")(np.int64([[2**30, 1 - 2**59]] * 8))

    assert total.tolist() == [2**33, 8 - 2**62]


def test_bounds_beyond_a_narrow_dtype_admit_all_its_values():
    total = summing(SecureSumFactory(1000), "uint8")

    assert total(np.uint8([200, 55])) == 255
    with pytest.raises(ValueError, match="overflows uint8"):
        total(np.uint8([200, 56]))


@pytest.mark.slow
def test_a_million_clients_are_summed_exactly_and_one_more_is_refused():
    total = summing(SecureSumFactory(1.0), "float32[4]", fc.Executor(chunk_size=512, devices=1))
    values = np.tile(np.float32([1, -1, 0, 0]), (MAX_CLIENTS + 1, 1))
    # All but the last two cancel. A running sum of floats would lose those.
    half = np.random.default_rng(0).uniform(0, 1, MAX_CLIENTS // 2 - 1)
    values[:MAX_CLIENTS, 3] = [*half, *-half, 2**-20, 2**-20]

    result = total(values, np.arange(len(values)) < MAX_CLIENTS)

    np.testing.assert_allclose(result, [MAX_CLIENTS, -MAX_CLIENTS, 0, 2**-19], 1e-6)
    with pytest.raises(ValueError, match="at most 1,048,576 clients"):
        total(values, np.ones(len(values), bool))


@pytest.fixture(scope="module")
def sum_between():
    @fc.federated_computation("{float32[50]}@CLIENTS", "float32@SERVER", "float32@SERVER")
    def total(value, lower, upper):
        return secure_quantized_sum(value, lower, upper)

    return total.with_executor(ONE_BY_ONE)


@pytest.mark.parametrize(
    ("lower", "upper"),
    [(-1, 1), (0, 5), (-1e8, 1), (-1, 1e8), (1000, 1001), (-7, -3), (-3e38, 3e38), (0, 1e-15)],
)
def test_each_float_is_off_by_about_half_a_step_at_most(sum_between, lower, upper):
    rng = np.random.default_rng(0)
    values = np.clip(0, lower, upper) + (upper / 10 - lower / 10) * rng.uniform(-1, 1, (3, 50)) ** 9
    values[0, :2], values[1:, :2] = [-np.inf, np.inf], 0
    values[:, 2] = np.array([1, 5, -6]) * (upper / 16)  # Large terms that cancel.
    clipped = np.clip(values.astype(np.float32).astype(float), lower, upper)

    total = sum_between(fc.ClientValues(values.astype(np.float32)), float(lower), float(upper))

    allowed = 3 * 0.7 * (upper - lower) / 2**32 + 3e-7 * np.abs(clipped.sum(0))
    np.testing.assert_array_less(np.abs(total - clipped.sum(0)), allowed)


@pytest.mark.parametrize("bounds", [(1.0, -1.0), (0.0, math.inf), (math.nan, 1.0)])
def test_bad_bounds_at_run_time_are_refused(sum_between, bounds):
    with pytest.raises(ValueError, match="not finite, or a lower bound above"):
        sum_between(fc.ClientValues(np.zeros((3, 50), np.float32)), *bounds)


def test_nan_spoils_its_own_leaf_and_half_precision_stays_half():
    total = summing(SecureSumFactory(2), "<float16[2],float16>")

    spoiled, clean = total((np.float16([[1, np.nan], [1, 1]]), np.float16([0.25, 3])))

    assert np.isnan(spoiled).all() and clean == 2.25 and clean.dtype == np.float16


def test_a_modular_sum_is_exact_where_its_terms_would_wrap():
    values = np.int32([INT32.max - 1, INT32.max - 2, INT32.min])

    total = summing(SecureModularSumFactory(INT32.max), "int32")(values)

    assert total == sum(values.tolist()) % INT32.max


@pytest.mark.parametrize(
    ("factory", "value_type", "bits"),
    [
        # Entries, then one bit to be counted and two for the clipped counts. Floats flag NaN.
        (SecureSumFactory(1.0), "float32[100]", 3200 + 3 + 1),
        (SecureSumFactory(7, -8), "int32[100]", 400 + 3),
        (SecureSumFactory(8, -8), "int32[100]", 500 + 3),
        (SecureSumFactory(2**20 - 1, 0), "int32[100]", 2000 + 3),
        (SecureModularSumFactory(256), "int32[100]", 800),
        (SecureModularSumFactory(256, symmetric_range=True), "int32[100]", 900),
    ],
)
def test_a_client_uploads_the_bits_that_its_range_needs(factory, value_type, bits):
    assert factory.upload_bits(value_type) == bits


@pytest.mark.parametrize(
    "bounds", [(0,), (-1,), (math.nan,), (math.inf,), (1, 1), (1, 2), (1.0, math.nan)]
)
def test_a_bad_range_fails_when_the_factory_is_built(bounds):
    with pytest.raises(ValueError, match="_bound_threshold`"):
        SecureSumFactory(*bounds)


def test_an_estimated_threshold_needs_floats_and_a_partner_of_its_kind():
    estimator = aggregators.PrivateQuantileEstimationProcess.no_noise(1.0, 0.5, 0.2)

    with pytest.raises(TypeError, match="both be numbers or both be estimated"):
        SecureSumFactory(estimator, 0.0)
    with pytest.raises(TypeError, match="needs floating values"):
        SecureSumFactory(estimator).create("int32")


@pytest.mark.parametrize(
    ("modulus", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError)]
)
def test_a_bad_modulus_fails_when_the_factory_is_built(modulus, error):
    with pytest.raises(error, match="`modulus`"):
        SecureModularSumFactory(modulus)


def test_a_modulus_that_the_dtype_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="modulo 199, which `value`, int8, cannot hold"):
        SecureModularSumFactory(100, symmetric_range=True).create("int8")


@pytest.mark.parametrize(
    ("lower", "upper", "error", "message"),
    [
        (2, 1, ValueError, "is above the upper bound"),
        (0, 1.5, TypeError, "must be an integer for values of int32"),
        ({"a": 0, "c": 0}, 1, TypeError, "a struct with the fields of"),
        (2**40, 2**41, ValueError, "beyond the range of int32"),
    ],
)
def test_bounds_that_do_not_fit_the_value_are_refused(lower, upper, error, message):
    with pytest.raises(error, match=message):
        fc.federated_computation(
            lambda value: secure_quantized_sum(value, lower, upper), "{<a=float32,b=int32>}@CLIENTS"
        )


def test_bounds_at_the_server_match_leaves_by_name():
    @fc.federated_computation("{<a=int32,b=int32>}@CLIENTS", "<b=int32,a=int32>@SERVER")
    def total(value, upper):
        return secure_quantized_sum(value, 0, upper)

    with ONE_BY_ONE:
        assert total([{"a": 9, "b": 9}, {"a": -1, "b": 1}], {"a": 2, "b": 5}) == {"a": 2, "b": 6}
