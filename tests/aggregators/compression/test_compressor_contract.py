"""What holds for every compressor."""

import math

import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core.aggregators import (
    DeterministicDiscretizationFactory,
    DiscreteFourierTransformFactory,
    ErrorFeedbackFactory,
    HadamardTransformFactory,
    MeanFactory,
    RandomKFactory,
    SignFactory,
    StochasticDiscretizationFactory,
    SumFactory,
    TopKFactory,
    UniformQuantizationFactory,
)
from fedjax_core.aggregators.testing import check_factory

SUM = SumFactory()
SOURCES = [
    "DeterministicDiscretizationFactory(step_size=0.1, inner_agg_factory=SumFactory())",
    "StochasticDiscretizationFactory(step_size=0.1, inner_agg_factory=SumFactory(), seed=1)",
    "UniformQuantizationFactory(bits=4, threshold=2)",
    "SignFactory()",
    "TopKFactory(fraction=0.01, inner_agg_factory=SignFactory())",
    "RandomKFactory(fraction=0.01, rescale=False)",
    "HadamardTransformFactory(num_repeats=2)",
    "DiscreteFourierTransformFactory()",
    "ErrorFeedbackFactory(inner_agg_factory=TopKFactory(fraction=0.01))",
]
FACTORIES = [
    DeterministicDiscretizationFactory(0.1, SUM),
    StochasticDiscretizationFactory(0.1, SUM, seed=1),
    UniformQuantizationFactory(4, threshold=2),
    SignFactory(),
    TopKFactory(0.01, SignFactory()),
    RandomKFactory(0.01, rescale=False),
    HadamardTransformFactory(num_repeats=2),
    DiscreteFourierTransformFactory(),
    ErrorFeedbackFactory(TopKFactory(0.01)),
]


@pytest.mark.slow
def test_all_compressors_nested_in_each_other_keep_the_contract():
    factory = StochasticDiscretizationFactory(0.1, SUM)
    factory = DiscreteFourierTransformFactory(UniformQuantizationFactory(3, factory))
    factory = TopKFactory(0.7, RandomKFactory(0.7, SignFactory(factory), rescale=False))

    check_factory(ErrorFeedbackFactory(HadamardTransformFactory(factory)), "float32[2,4]")


def test_factories_print_as_they_were_built():
    assert list(map(repr, FACTORIES)) == SOURCES


@pytest.mark.parametrize("factory", FACTORIES, ids=repr)
@pytest.mark.slow
def test_nan_and_inf_never_become_a_plausible_number(factory):
    process = factory.create("float32[300]", population=2)
    state = process.initialize()

    for bad in (math.nan, -math.nan, math.inf, -math.inf):
        values = np.linspace(-1, 1, 600, dtype=np.float32).reshape(2, 300)
        values[1, 137] = bad
        assert not np.isfinite(process.next(state, fc.ClientValues(values)).result[137])


@pytest.mark.parametrize("factory", FACTORIES, ids=repr)
def test_integer_leaves_and_unknown_sizes_are_refused_by_name(factory):
    with pytest.raises(TypeError, match=r"`value\.steps` is int32"):
        factory.create("<w=float32[3],steps=int32>", population=2)
    with pytest.raises(TypeError, match=r"`value\.w` is float32\[\?\]"):
        factory.create("<w=float32[?]>", population=2)


def test_a_seed_or_a_reseed_fixes_the_randomness_and_no_seed_is_fresh():
    value = np.linspace(0, 1, 100, dtype=np.float32)
    process = UniformQuantizationFactory(1).create("float32[100]")

    def state(seed):
        return UniformQuantizationFactory(1, seed=seed).create("float32[100]").initialize()

    def agree(*states):
        return np.array_equal(*(process.next(state, [value]).result for state in states))

    fresh = process.initialize(), state(None)
    assert agree(state(3), state(3))
    assert not agree(*fresh)
    assert agree(*(fc.reseed(state, 7) for state in fresh))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        *[
            (lambda x=x: DeterministicDiscretizationFactory(x, SUM), ValueError, "`step_size`")
            for x in (0, -1.0, math.nan, math.inf, 1e-50)
        ],
        *[(lambda x=x: TopKFactory(x), ValueError, "`fraction`") for x in (0, -1, 10, math.nan)],
        *[(lambda x=x: UniformQuantizationFactory(x), ValueError, "`bits`") for x in (0, [4, 17])],
        *[(lambda x=x: UniformQuantizationFactory(x), TypeError, "`bits`") for x in (2.5, None)],
        (lambda: UniformQuantizationFactory(4, threshold=-1), ValueError, "`threshold`"),
        (lambda: RandomKFactory(SUM), TypeError, "`fraction`"),
        (lambda: SignFactory(seed=-1), ValueError, "`seed`"),
        (lambda: SignFactory(MeanFactory), TypeError, r"Did you mean MeanFactory\(\)"),
        (lambda: HadamardTransformFactory(num_repeats=0), ValueError, "`num_repeats`"),
        (lambda: StochasticDiscretizationFactory(1, MeanFactory()), TypeError, "the other way"),
        (lambda: StochasticDiscretizationFactory(1, SUM, MeanFactory()), TypeError, "unweighted"),
        (lambda: ErrorFeedbackFactory(MeanFactory(SignFactory())), TypeError, "directly inside"),
        (lambda: ErrorFeedbackFactory(RandomKFactory(0.1)), ValueError, "rescale=False"),
        (lambda: ErrorFeedbackFactory(SignFactory(FACTORIES[-1])), ValueError, "twice"),
    ],
)
def test_bad_settings_fail_when_the_factory_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build()
