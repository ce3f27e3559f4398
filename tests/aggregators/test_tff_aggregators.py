"""Replays the aggregators that were recorded from TensorFlow Federated."""

import builtins
import functools
import inspect
import math

import jax
import numpy as np
import pytest

import fedjax_core as fc
from fedjax_core import aggregators
from support import assert_matches, decode, tff_reference

REFERENCE = tff_reference("aggregators")
CASES = {case["name"]: case for case in REFERENCE["cases"]}

BUILDERS = {
    "sum": aggregators.SumFactory,
    "mean": aggregators.MeanFactory,
    "unweighted_mean": aggregators.UnweightedMeanFactory,
    "clipping": aggregators.clipping_factory,
    "zeroing": aggregators.zeroing_factory,
    "quantile_no_noise": aggregators.PrivateQuantileEstimationProcess.no_noise,
    "secure_sum": aggregators.SecureSumFactory,
    "secure_modular_sum": aggregators.SecureModularSumFactory,
    "deterministic_discretization": aggregators.DeterministicDiscretizationFactory,
    "quantize_above_threshold": aggregators.UniformQuantizationFactory,
    "dp_gaussian_fixed": aggregators.DifferentiallyPrivateFactory.gaussian_fixed,
    "dp_gaussian_adaptive": aggregators.DifferentiallyPrivateFactory.gaussian_adaptive,
    "robust_aggregator": aggregators.robust_aggregator,
    "dp_aggregator": aggregators.dp_aggregator,
    "secure_aggregator": aggregators.secure_aggregator,
    "compression_aggregator": aggregators.compression_aggregator,
}
ARGUMENTS = {
    "inner": "inner_agg_factory",
    "value_sum": "value_sum_factory",
    "weight_sum": "weight_sum_factory",
    "upper": "upper_bound_threshold",
    "lower": "lower_bound_threshold",
    "distortion": "distortion_aggregation_factory",
    "quantization_bits": "bits",
}
COUNTS = {
    "unweighted_mean": "count_sum_factory",
    "clipping": "clipped_count_sum_factory",
    "zeroing": "zeroed_count_sum_factory",
}
# TFF refuses these only because it takes no Python int for a float.
INT_FOR_FLOAT = ["bad_clipping_int_norm", "bad_secure_sum_int_bounds_float_values"]


def build(spec, **variables):
    if not isinstance(spec, dict):
        return variables[spec[1:]] if str(spec).startswith("$") else decode(spec)
    names = {**ARGUMENTS, "count_sum": COUNTS.get(spec["kind"])}
    arguments = {names.get(k, k): build(v, **variables) for k, v in spec.items() if k != "kind"}
    return BUILDERS[spec["kind"]](**arguments)


@functools.cache
def create(name):
    case = CASES[name]
    return build(case["aggregator"]).create(case["value_type"], case.get("weight_type"))


def cohort(values, example, capacity):
    """The values, then empty slots, so that all of a case's rounds share one compilation."""
    slots = decode(values + [example] * (capacity - len(values)))
    columns = {k: [v[k] for v in slots] for k in example} if isinstance(example, dict) else slots
    stacked = jax.tree.map(np.array, columns, is_leaf=lambda x: isinstance(x, list))
    return fc.ClientValues(stacked, mask=np.arange(capacity) < len(values))


def run(process, rounds):
    fullest = max(rounds, key=lambda round_: len(round_["values"]))
    capacity = len(fullest["values"])
    keys = [key for key in ("values", "weights") if key in fullest]
    state, outputs = process.initialize(), []
    for round_ in rounds:
        inputs = [cohort(round_[k], fullest[k][0], capacity) if capacity else [] for k in keys]
        with fc.Executor(chunk_size=1, devices=1):
            state, result, measurements = process.next(state, *inputs)
        outputs.append({"result": result, "measurements": measurements})
    return outputs


def replay(case):
    with jax.enable_x64("64" in case["value_type"]):
        return run(create(case["name"]), case["rounds"])


def recorded(case):
    return [{key: r[key] for key in ("result", "measurements")} for r in case["rounds"]]


def names(condition):
    return [name for name, case in CASES.items() if condition(case)]


@pytest.mark.parametrize("name", names(lambda case: "error" not in case and "quirk" not in case))
@pytest.mark.slow
def test_results_and_measurements_are_as_recorded(name):
    assert_matches(replay(CASES[name]), recorded(CASES[name]))


@pytest.mark.parametrize(
    "name", names(lambda case: "error" not in case and case.get("quirk") != "unchecked_input")
)
def test_signatures_are_as_recorded(name):
    case = CASES[name]
    process = create(name)
    state = str(process.state_type.member)
    expected = [case["initialize_type"], case["next_type"]]
    if case["aggregator"]["kind"].startswith("dp_"):  # Ours holds a key, and no strings.
        expected = [text.replace(case["state_type"], state) for text in expected]

    assert [str(process.initialize.type_signature), str(process.next.type_signature)] == expected


@pytest.mark.parametrize(
    "name", names(lambda case: "error" in case and case["name"] not in INT_FOR_FLOAT)
)
def test_misuse_is_refused_as_recorded(name):
    with pytest.raises(getattr(builtins, CASES[name]["error"]["builtin"])):
        create(name)


@pytest.mark.parametrize(
    ("name", "total"), [(INT_FOR_FLOAT[0], [0, 0.6, 0.8]), (INT_FOR_FLOAT[1], [0, 5, 5])]
)
def test_a_python_int_serves_as_a_float_bound(name, total):
    (output,) = run(create(name), [{"values": [[0.0, 6.0, 8.0]]}])

    assert_matches(output["result"], total)


@pytest.mark.parametrize("case", REFERENCE["secure_quantized_sum"], ids=lambda case: case["name"])
def test_secure_quantized_sum_is_as_recorded(case):
    @fc.federated_computation(fc.at_clients(case["value_type"]))
    def total(value):
        return aggregators.secure_quantized_sum(value, case["lower"], case["upper"])

    with jax.enable_x64("64" in case["value_type"]), fc.Executor(chunk_size=1, devices=1):
        assert_matches(total(case["values"]), case["result"])


@pytest.mark.parametrize("name", [name for name in REFERENCE["presets"] if name in BUILDERS])
def test_a_preset_has_the_recorded_defaults_and_parts(name):
    preset, entry = BUILDERS[name], REFERENCE["presets"][name]
    parameters = inspect.signature(preset).parameters.values()
    required = {"noise_multiplier": 0.5, "clients_per_round": 100} if "dp" in name else {}

    assert {p.name: p.default for p in parameters if p.default is not p.empty} == entry["defaults"]
    assert repr(preset(**required)) == repr(build(entry["expands_to"], **required))
    if "expands_to_unweighted" in entry:
        assert repr(preset(weighted=False)) == repr(build(entry["expands_to_unweighted"]))


# The quirks. Each expectation is the recording, with what TFF gets wrong worked out again.


def finite_or_zero(round_):
    """The clients' values, with zeros for each client that sent NaN or Inf."""
    values = np.array(decode(round_["values"]))
    return np.where(np.isfinite(values).all(1, keepdims=True), values, 0)


def clipped(values, bound):
    norms = np.linalg.norm(values, axis=1, keepdims=True)
    return values * bound / np.maximum(norms, bound)


def weightless_nan_is_ignored(case, expected):
    expected[0]["result"][0] = (-0.84 - 2 * 1.11 - 3 * 0.184) / 6


def non_finite_is_clipped_to_zero(case, expected):
    for round_, output in zip(case["rounds"], expected, strict=True):
        output["result"] = clipped(finite_or_zero(round_), 1.5).sum(0).tolist()
    expected[0]["measurements"]["clipped_count"] = 1


def non_finite_is_privately_clipped_to_zero(case, expected):
    for round_, output in zip(case["rounds"], expected, strict=True):
        output["result"] = (clipped(finite_or_zero(round_), 1.2).sum(0) / 4).tolist()


def nan_is_zeroed(case, expected):
    expected[0]["result"] = finite_or_zero(case["rounds"][0]).sum(0).tolist()
    expected[0]["measurements"]["zeroed_count"] = 1


def nan_is_zeroed_by_an_adaptive_bound(case, expected):
    expected[1]["result"] = finite_or_zero(case["rounds"][1]).mean(0).tolist()
    expected[1]["measurements"]["zeroed_count"] = 1


def nan_is_zeroed_before_clipping(case, expected):
    # Of the norms 3.5, 0, 0.42 and 1.45, two are at most the first clip, 1.
    bounds = [1.0, math.exp(-0.2 * (2 / 4 - 0.8))]
    for round_, output, bound in zip(case["rounds"], expected, bounds, strict=True):
        values = clipped(finite_or_zero(round_), bound)
        output["result"] = np.average(values, 0, round_["weights"]).tolist()
        output["measurements"]["zeroing"]["clipping_norm"] = bound
    expected[0]["measurements"]["zeroed_count"] = 1


def nan_spoils_a_secure_sum(case, expected):
    expected[2]["result"] = [math.nan] * 3


CORRECTIONS = {
    "mean_nan_client_with_zero_weight": weightless_nan_is_ignored,
    "clipping_nonfinite": non_finite_is_clipped_to_zero,
    "dp_fixed_nonfinite": non_finite_is_privately_clipped_to_zero,
    "zeroing_l1_nonfinite": nan_is_zeroed,
    "zeroing_l2_nonfinite": nan_is_zeroed,
    "zeroing_linf_nonfinite": nan_is_zeroed,
    "zeroing_adaptive_nonfinite": nan_is_zeroed_by_an_adaptive_bound,
    "robust_aggregator_nan": nan_is_zeroed_before_clipping,
    "secure_sum_float_nonfinite": nan_spoils_a_secure_sum,
}


@pytest.mark.parametrize(
    "name", names(lambda case: case.get("quirk") not in (None, "unchecked_input"))
)
def test_a_quirk_gets_the_right_answer(name):
    expected = decode(recorded(CASES[name]))
    CORRECTIONS[name](CASES[name], expected)

    assert_matches(replay(CASES[name]), expected)


@pytest.mark.parametrize("name", names(lambda case: case.get("quirk") == "unchecked_input"))
def test_a_setting_that_tff_leaves_unchecked_is_refused(name):
    with pytest.raises(ValueError, match="must be positive"):
        build(CASES[name]["aggregator"])
