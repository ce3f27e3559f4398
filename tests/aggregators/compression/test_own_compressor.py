"""A user's compressor, written on public names, beside the built-in ones."""

import dataclasses
import functools
import pathlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compression_support import assert_nothing_is_lost

import fedjax_core as fc
from fedjax_core import aggregators
from fedjax_core.aggregators import (
    ErrorFeedbackFactory,
    HadamardTransformFactory,
    MeanFactory,
    SignFactory,
    SumFactory,
    TopKFactory,
    UniformQuantizationFactory,
    clipping_factory,
)

EXAMPLE = runpy.run_path(pathlib.Path(__file__).parents[3] / "examples/own_compressor.py")
PowersOfTwo = EXAMPLE["PowersOfTwo"]
SUM, MEAN = SumFactory(), MeanFactory()


@dataclasses.dataclass(frozen=True)
class Own(aggregators.Compressor):
    change: object
    inner_agg_factory: aggregators.AggregationFactory = SUM
    seed: int | None = None

    def compress(self, value, keys):
        return jax.tree.map(self.change, value, keys)


def every_other(leaf, key):
    size = leaf.values.size
    return leaf.replace(kept=jnp.arange(size) % 2 == 0, entries=min(leaf.entries, -(-size // 2)))


def first_result(factory, *values):
    process = factory.create(fc.type_of(np.float32(values[0])))
    return process.next(process.initialize(), list(np.float32(values))).result


def test_error_feedback_keeps_what_the_examples_compressor_loses():
    process = ErrorFeedbackFactory(PowersOfTwo(MEAN)).create("float32[2]", "float32", population=2)
    values, weights = [[3.0, -7.0], [0.75, 0.0]], [1.0, 3.0]

    first = process.next(process.initialize(), values, weights)
    second = process.next(first.state, values, weights)

    # The clients send (2, -4) and (0.5, 0). They then owe (4, -10) and (1, 0).
    np.testing.assert_array_equal(first.result, [(2 + 3 * 0.5) / 4, -4 / 4])
    np.testing.assert_array_equal(first.state["residuals"], [[1, -3], [0.25, 0]])
    np.testing.assert_array_equal(second.result, [(4 + 3 * 1) / 4, -8 / 4])
    np.testing.assert_array_equal(second.state["residuals"], [[0, -2], [0, 0]])


def test_the_residual_is_the_error_of_a_chain_of_built_in_and_own_compressors():
    factory = clipping_factory(100, ErrorFeedbackFactory(TopKFactory(0.5, PowersOfTwo(SUM))))
    process = factory.create("float32[4]", population=1)

    state, result, _ = process.next(process.initialize(), [[3.0, 1.0, -7.0, 0.5]])

    np.testing.assert_array_equal(result, [2, 0, -4, 0])
    np.testing.assert_array_equal(state["inner_agg"]["residuals"], [[1, 1, -3, 0.5]])


@pytest.mark.parametrize(
    ("factory", "bits"),
    [
        (PowersOfTwo(SUM), 1000 * 9),
        (ErrorFeedbackFactory(PowersOfTwo(MEAN)), 1000 * 9 + 32),
        (MeanFactory(PowersOfTwo(SUM)), 1000 * 9 + 32),
        (clipping_factory(1, TopKFactory(0.01, PowersOfTwo(MEAN))), 32 + 10 * (9 + 10) + 32),
        (PowersOfTwo(TopKFactory(0.01)), 10 * (9 + 10)),
        (HadamardTransformFactory(PowersOfTwo(SUM)), 1024 * 9),
        (Own(every_other, UniformQuantizationFactory(4)), 500 * 4 + 2 * 32),
        (aggregators.client_momentum_factory(0.5, Own(every_other)), 500 * 32),
    ],
)
def test_its_bits_are_counted_alone_and_among_built_in_wrappers(factory, bits):
    assert factory.upload_bits("float32[1000]") == bits


def test_a_built_in_quantizer_sees_only_the_entries_that_it_kept():
    result = first_result(Own(every_other, SignFactory()), [1, 50, -3, 50])

    np.testing.assert_array_equal(result, [2, 0, -2, 0])


def test_it_cannot_bring_back_entries_that_top_k_dropped():
    shifted = Own(lambda leaf, key: leaf.replace(values=leaf.values + 1, kept=jnp.array(True)))

    np.testing.assert_array_equal(first_result(TopKFactory(0.5, shifted), [1, 5]), [0, 6])


def test_its_keys_differ_by_leaf_client_and_round_and_follow_the_seed():
    def noise(leaf, key):
        return leaf.replace(values=leaf.values * jax.random.uniform(key))

    def draws(seed):
        process = Own(noise, seed=seed).create("<float32[2],float32[2]>")
        values = [(x, x) for x in np.eye(2, dtype="f")]
        first = process.next(process.initialize(), values)
        return np.ravel([first.result, process.next(first.state, values).result]).tolist()

    first = draws(1)
    assert len(set(first)) == 8 and draws(1) == first


def test_it_keeps_the_epsilon_of_a_private_factory_inside_it_unless_errors_are_fed_back():
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(10.0, 10, 1.0)

    def epsilon(factory):
        return aggregators.PrivacyAccountant(factory, sampling_rate=1.0).epsilon(100, 1e-5)

    assert epsilon(PowersOfTwo(private)) == pytest.approx(4.38, abs=0.01)
    for chain in (PowersOfTwo(private), UniformQuantizationFactory({"w": 4}, private)):
        with pytest.raises(ValueError, match="No epsilon holds"):
            epsilon(ErrorFeedbackFactory(chain))


def test_it_can_be_a_stage_of_a_spec():
    aggregators.register_spec("powers_of_two", PowersOfTwo)

    factory = aggregators.from_spec("error_feedback | powers_of_two | mean")

    assert factory == ErrorFeedbackFactory(PowersOfTwo(MEAN))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda leaf, key: leaf.values, "must give a CodedLeaf"),
        (lambda leaf, key: leaf.replace(values=leaf.values[:1]), "as the server would decode"),
        (lambda leaf, key: leaf.replace(values=leaf.values > 0), "as the server would decode"),
    ],
)
def test_a_compressor_that_gives_something_else_is_refused(change, message):
    with pytest.raises(TypeError, match=message):
        Own(change).create("float32[4]")


@pytest.mark.slow
def test_the_example_trains_with_the_bits_that_it_states(capsys, one_device):
    EXAMPLE["main"]()

    accuracy, bits = (float(line.split(": ")[1]) for line in capsys.readouterr().out.splitlines())
    assert accuracy > 0.85
    assert bits == 64 * (9 + 10) + 1 * (9 + 4) + 32


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_in_a_random_chain_what_was_sent_and_what_is_owed_add_up(seed):
    random = np.random.default_rng(seed)
    stages = [
        functools.partial(TopKFactory, 0.6),
        functools.partial(UniformQuantizationFactory, 3, seed=seed),
        functools.partial(HadamardTransformFactory, seed=seed),
        functools.partial(Own, every_other),
    ]
    chain = [PowersOfTwo, *(stages[i] for i in random.choice(len(stages), 2, replace=False))]
    factory = SUM
    for i in random.permutation(len(chain)):
        factory = chain[i](factory)

    assert_nothing_is_lost(ErrorFeedbackFactory(factory), random.normal(size=(3, 2, 5)))
