"""Clipping, zeroing and `wrap`."""

import math
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import MeanFactory, SumFactory, clipping_factory, zeroing_factory

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def one_device():
    with fc.Executor(chunk_size=1, devices=1):
        yield


def aggregate(process, *inputs):
    return process.next(process.initialize(), *inputs)


def test_a_zero_update_is_clipped_to_itself_with_a_finite_gradient():
    process = clipping_factory(1, SumFactory()).create("float32[2]")
    values = jnp.array([[0.0, 0.0], [3.0, 4.0]])

    total, pull_back = jax.vjp(lambda v: aggregate(process, fc.ClientValues(v)).result, values)

    np.testing.assert_allclose(total, [0.6, 0.8], 1e-6)
    # The gradient of x / |x| in its first entry is (y**2, -x * y) / |x|**3.
    np.testing.assert_allclose(pull_back(jnp.array([1.0, 0]))[0], [[1, 0], [0.128, -0.096]], 1e-5)


def test_a_half_precision_norm_does_not_overflow():
    out = aggregate(clipping_factory(1, SumFactory()).create("float16[4]"), [[300.0] * 4])

    assert out.result.dtype == np.float16
    np.testing.assert_array_equal(out.result, [0.5] * 4)


@pytest.mark.parametrize(("bound", "size"), [(1, 1e30), (1, 8e37), (1e-30, 1e-25)])
def test_clipping_keeps_the_direction_where_squares_leave_float32(bound, size):
    process = clipping_factory(bound, SumFactory()).create("<float32,float32>")

    out = aggregate(process, [(3 * size, -4 * size)])

    np.testing.assert_allclose(out.result, [0.6 * bound, -0.8 * bound], 1e-6)


@pytest.mark.parametrize(("order", "norm"), [(1, 7e30), (2, 5e30), (math.inf, 4e30)])
def test_zeroing_measures_a_huge_norm_truly(order, norm):
    process = zeroing_factory(1.01 * norm, SumFactory(), order).create("float32[2]")

    out = aggregate(process, [[3e30, -4e30], [3.1e30, -4.1e30]])

    np.testing.assert_allclose(out.result, [3e30, -4e30], 1e-6)
    assert out.measurements["zeroed_count"] == 1


def test_zeroing_drops_the_whole_update_but_keeps_its_weight(executor):
    process = zeroing_factory(10.0, MeanFactory()).create("float32[2]", "float32")

    for bad in [1e6, -11.0, -math.inf, math.nan, -math.nan]:
        with executor:
            out = aggregate(process, [[2.0, 4.0], [bad, 1.0], [6.0, 0.0]], [1.0, 2.0, 1.0])

        np.testing.assert_allclose(out.result, [8 / 4, 4 / 4])
        assert out.measurements["zeroed_count"] == 1


def test_zeroing_finds_one_nan_anywhere_in_a_long_leaf():
    process = zeroing_factory(10, SumFactory()).create("<float32[5001],float32[0]>")
    values = np.ones((4, 5001), np.float32)
    values[[0, 1, 2], [0, 2500, 5000]] = np.nan

    out = aggregate(process, fc.ClientValues((values, np.ones((4, 0), np.float32))))

    np.testing.assert_array_equal(out.result[0], 1)


@pytest.mark.parametrize(
    "spec", ["clipping(1) | sum", "zeroing(1) | sum", "gaussian_fixed(1, 10, 1)", "unweighted_mean"]
)
def test_an_integer_leaf_is_refused_by_name(spec):
    with pytest.raises(TypeError, match=r"`value\.steps` is int32"):
        aggregators.from_spec(spec).create("<kernel=float32[2],steps=int32>")


@pytest.mark.parametrize("factory", [clipping_factory, zeroing_factory])
@pytest.mark.parametrize("bound", [0, -1.0, math.nan])
def test_a_bad_bound_fails_when_the_factory_is_built(factory, bound):
    with pytest.raises(ValueError, match="_norm` must be positive"):
        factory(bound, SumFactory())


def screening_factory(max_abs, inner):
    def screen(update):
        keep = jnp.array([jnp.all(jnp.abs(x) <= max_abs) for x in jax.tree.leaves(update)]).all()
        return jax.tree.map(lambda x: jnp.where(keep, x, 0), update), jnp.int32(~keep)

    def step(process, state, value, *weight):
        value, screened = fc.federated_map(screen, value)
        state, result, measured = process.next(state, value, *weight)
        measured = OrderedDict(screening=measured, screened_count=fc.federated_sum(screened))
        return fc.MeasuredProcessOutput(state, result, measured)

    return aggregators.wrap(inner, step)


def test_one_wrapper_serves_weighted_and_unweighted_factories():
    values = [[2.0, 4.0], [math.nan, 1.0], [6.0, 0.0]]
    weighted, unweighted = screening_factory(10, MeanFactory()), screening_factory(5, SumFactory())

    mean = aggregate(weighted.create("float32[2]", "float32"), values, [1.0, 2.0, 1.0])
    total = aggregate(unweighted.create("float32[2]"), values)

    assert weighted.is_weighted and not unweighted.is_weighted
    np.testing.assert_allclose([mean.result, total.result], [[2, 1], [2, 4]])
    assert (mean.measurements["screened_count"], total.measurements["screened_count"]) == (1, 2)


@pytest.mark.parametrize("spec", ["clipping(1)", "zeroing(1)", "zeroing(1, norm_order=1)"])
def test_the_compiled_bound_grows_in_line_with_the_leaves(spec):
    def instructions(leaves):
        process = aggregators.from_spec(f"{spec} | sum").create(["float32[3]"] * leaves)
        step = jax.jit(lambda state, rows: process.next(state, fc.ClientValues(rows)))
        with fc.Executor(devices=1):
            lowered = step.lower(process.initialize(), [np.ones((4, 3), np.float32)] * leaves)
        return lowered.compile().as_text().count(" = ")

    assert instructions(16) < 2.2 * instructions(8)
