"""The Hadamard and Fourier rotations."""

import jax
import numpy as np
import pytest
from compression_support import first_round

import fedjax_core as fc
from fedjax_core.aggregators import (
    DiscreteFourierTransformFactory,
    HadamardTransformFactory,
    MeanFactory,
    SumFactory,
    UniformQuantizationFactory,
    add_measurements,
)

ROTATIONS = [(HadamardTransformFactory, "hd"), (DiscreteFourierTransformFactory, "dft")]
SHOWS_ITS_SUM = add_measurements(SumFactory(), server_measurement_fn=lambda x: {"seen": x})


@pytest.mark.parametrize("rotation", [HadamardTransformFactory, DiscreteFourierTransformFactory])
@pytest.mark.slow
def test_rotations_invert(rotation):
    rng = np.random.default_rng(0)
    shapes = {"empty": (0,), "matrix": (33, 37), "scalar": ()}
    values = {name: rng.normal(size=(2, *s)).astype(np.float32) for name, s in shapes.items()}
    value_type = {name: fc.TensorType("float32", shape) for name, shape in shapes.items()}
    factory = rotation(MeanFactory(), num_repeats=2, seed=0)

    result = first_round(factory, value_type, fc.ClientValues(values), [1.0, 3.0]).result

    expected = jax.tree.map(lambda x: (x[0] + 3 * x[1]) / 4, values)
    for name in shapes:
        np.testing.assert_allclose(result[name], expected[name], atol=1e-5, strict=True)


@pytest.mark.parametrize(("rotation", "name"), ROTATIONS)
def test_a_spike_is_spread_evenly_and_differently_in_each_round(rotation, name):
    process = rotation(SHOWS_ITS_SUM, seed=0).create("float32[99]")
    spike, ones = np.eye(99, dtype=np.float32)[40], np.ones(99, np.float32)

    first = process.next(process.initialize(), [spike])
    flat = [process.next(state, [ones]) for state in (process.initialize(), first.state)]

    seen = np.asarray(first.measurements[name]["seen"])
    if name == "hd":
        np.testing.assert_allclose(np.abs(seen), np.full(128, 128**-0.5), rtol=1e-5)
    else:
        np.testing.assert_allclose(np.hypot(seen[:50], seen[50:]), 50**-0.5, rtol=1e-5)
    earlier, later = (output.measurements[name]["seen"] for output in flat)
    np.testing.assert_allclose(np.linalg.norm(later), 99**0.5, rtol=1e-5)
    assert np.abs(later).max() < 4  # Without the random part, the transform would make a spike.
    assert np.abs(earlier - later).max() > 1


def test_a_rotation_lowers_the_error_of_quantizing_a_value_with_outliers():
    value = np.random.default_rng(0).normal(size=1024).astype(np.float32)
    value[:2] = 100, -100
    quantizer = UniformQuantizationFactory(2, seed=0)

    plain, rotated = (
        np.linalg.norm(first_round(factory, "float32[1024]", [value]).result - value)
        for factory in (quantizer, HadamardTransformFactory(quantizer, seed=0))
    )

    assert rotated < plain / 5
