import asyncio
import dataclasses
import gc
import subprocess
import sys
import weakref
from collections import OrderedDict, namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import assert_matches, plain

FLOATS = "{float32}@CLIENTS"
Pair = namedtuple("Pair", "second first")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    x: jax.Array
    factor: int = dataclasses.field(metadata={"static": True})


def test_types_are_inferred_at_each_call(executor):
    @fc.federated_computation
    def shifted_mean(x, shift):
        return fc.federated_mean(x) + shift

    assert shifted_mean(fc.ClientValues([1.0, 3.0]), 1.0) == 3
    rows = fc.ClientValues(np.ones((3, 2)))
    assert plain(shifted_mean(shift=np.array([1.0, 2.0]), x=rows)) == [2, 3]
    signature = "(<x={float32[2]}@CLIENTS,shift=int32@SERVER> -> float32[2]@SERVER)"
    assert str(shifted_mean.specialize(rows, 1).type_signature) == signature
    with pytest.raises(TypeError, match="specialize"):
        _ = shifted_mean.type_signature


@pytest.mark.parametrize(
    "value",
    [
        {"b": 1.0, "a": [2.0, (3.0,)]},
        OrderedDict(b=1.0, a=2.0),
        Pair(1.0, None),
        {1: 2.0, 0: 3.0},
        Scaled(2.0, factor=3),
    ],
)
def test_values_come_back_in_their_containers(value):
    @fc.federated_computation
    def there_and_back(x):
        return fc.federated_sum(fc.federated_broadcast(x))

    with fc.EagerExecutor(num_clients=2):
        result = there_and_back(value)
    assert jax.tree.structure(result) == jax.tree.structure(value)
    assert jax.tree.leaves(result) == [2 * x for x in jax.tree.leaves(value)]


def test_arguments_match_by_name_and_take_the_declared_container():
    identity = fc.federated_computation(lambda x: x, "<second=int32,first=float32>@SERVER")
    outer = fc.federated_computation(lambda x: identity({"first": x.first, "second": x.second}))
    for given in ({"first": 2.5, "second": 1}, (1, 2.5), Pair(1, 2.5)):
        assert identity(given) == OrderedDict(second=1, first=2.5)
    assert outer({"first": 2.5, "second": 1}) == OrderedDict(second=1, first=2.5)


def test_a_different_static_field_is_not_silently_replaced():
    scale = fc.local_computation(lambda s: s.x * s.factor, fc.type_of(Scaled(1.0, 2)))
    assert scale(Scaled(5.0, 2)) == 10
    with pytest.raises(TypeError, match="static fields differ"):
        scale(Scaled(5.0, 3))
    inferred = fc.local_computation(lambda s: s.x * s.factor)
    assert [inferred(Scaled(5.0, factor)) for factor in (2, 3)] == [10, 15]


def test_the_declared_type_decides_what_a_list_means():
    def identity(type_):
        return fc.federated_computation(lambda x: x, type_)([[1, 2], [3, 4]])

    with fc.EagerExecutor():
        assert identity("int32[2,2]@SERVER").shape == (2, 2)
        assert identity("{int32[2]}@CLIENTS").stacked.shape == (2, 2)
        assert identity("{<a=int32,b=int32>}@CLIENTS")[1] == {"a": 3, "b": 4}
        assert isinstance(identity("{int32*}@CLIENTS")[0], fc.Sequence)


def test_map_fills_parameters_by_position_or_by_name(executor):
    def difference(minuend, subtrahend=100.0):
        return minuend - subtrahend

    @fc.federated_computation(FLOATS, FLOATS)
    def differences(x, y):
        return [
            fc.federated_map(difference, (x, y)),
            fc.federated_map(difference, x),
            fc.federated_map(lambda z, a: z - a, {"z": x, "a": y}),
            fc.federated_map(lambda pair: pair[0] - pair[1], (x, y)),
        ]

    assert plain(differences([5.0], [2.0])) == [[3], [-95], [3], [3]]


def test_unplaced_computations_call_each_other(executor):
    double = fc.local_computation(lambda x: 2 * x, "int32")
    quadruple = fc.federated_computation(lambda x: double(double(x)), "int32")
    octuple = fc.local_computation(lambda x: double(quadruple(x)))
    mapped = fc.federated_computation(lambda x: fc.federated_map(quadruple, x), "{int32}@CLIENTS")
    assert str(quadruple.type_signature) == "(int32 -> int32)"
    assert (quadruple(1), octuple(1), plain(mapped([1, 2]))) == (4, 8, [4, 8])


def test_an_inner_computation_may_use_the_outer_ones_values():
    escaped = []

    @fc.federated_computation(FLOATS, FLOATS)
    def outer(x, weight):
        escaped.append(fc.federated_computation(lambda y: fc.federated_mean(y, weight), FLOATS))
        return escaped[0](x), escaped[0](x * x)

    assert plain(outer([1.0, 5.0], [3.0, 1.0])) == [2, 7]
    with pytest.raises(TypeError, match="another federated computation"):
        escaped[0]([1.0])


def test_unknown_sizes_are_fixed_in_each_call(executor):
    @fc.federated_computation("{float32[?]}@CLIENTS", "float32[?]@SERVER")
    def products(x, y):
        return fc.federated_map(jnp.multiply, (x, fc.federated_broadcast(y)))

    assert str(products.type_signature.result) == "{float32[?]}@CLIENTS"
    assert plain(products([[1, 2], [3, 4]], [2, 3])) == [[2, 6], [6, 12]]
    assert plain(products([[1, 2, 3]], [1, 0, 1])) == [[1, 0, 3]]
    with pytest.raises(TypeError, match="shapes"):
        products([[1, 2]], [1, 2, 3])
    with pytest.raises(TypeError, match="same for all clients"):
        products([[1, 2], [3]], [1, 2])


def test_a_shape_check_that_cannot_be_decided_waits_for_the_call(executor):
    project = fc.local_computation(lambda x: x @ np.ones((3, 2), np.float32), "float32[?]")
    total = fc.federated_computation(fc.federated_sum, "{float32[2]}@CLIENTS")
    loose = fc.federated_computation(lambda x: total(x), "{float32[?]}@CLIENTS")
    assert str(project.type_signature) == "(float32[?] -> float32[2])"
    assert (plain(project([1, 2, 3])), plain(loose([[1, 2], [3, 4]]))) == ([6, 6], [4, 6])
    with pytest.raises(TypeError):
        project([1, 2])
    with pytest.raises(TypeError, match="wrong shape"):
        loose([[1, 2, 3]])


def test_an_unknown_rank_takes_any_array():
    total = fc.local_computation(jnp.sum, fc.TensorType(jnp.int32, None))
    assert (str(total.type_signature.result), total(3), total([[1, 2], [3, 4]])) == ("int32", 3, 10)


def test_a_64_bit_type_needs_x64_to_run(executor):
    total = fc.federated_computation(lambda x: fc.federated_sum(x + 1), "{int64}@CLIENTS")
    assert str(total.type_signature) == "({int64}@CLIENTS -> int64@SERVER)"
    with pytest.raises(TypeError, match=r"jax\.enable_x64"):
        total([1])
    with jax.enable_x64(True):
        assert int(total([2**33 + 5, 0])) == 2**33 + 7


@pytest.mark.parametrize("big", [2**33 + 5, np.int64(2**33 + 5), np.array([2**31]), 2**70])
def test_an_integer_that_does_not_fit_raises(big):
    with pytest.raises(ValueError, match="does not fit in int32"):
        fc.federated_computation(lambda x: x)(big)


def test_undeclared_floats_narrow():
    assert fc.federated_computation(lambda x: x)(np.float64(0.1)).dtype == np.float32


def test_strings_have_types_but_do_not_run():
    echo = fc.federated_computation(fc.federated_broadcast, "str@SERVER")
    assert str(echo.type_signature) == "(str@SERVER -> str@CLIENTS)"
    with pytest.raises(TypeError, match="strings"):
        echo("text")


def test_constants_have_any_type(executor):
    @fc.federated_computation(FLOATS)
    def constants(x):
        return fc.constant(1, "<a={int32[2]}@CLIENTS,b=<bool,float32*>@SERVER,c=bfloat16>")

    assert_matches(constants([0.0, 0.0]), {"a": [[1, 1], [1, 1]], "b": [True, []], "c": 1.0})
    assert plain(fc.constant(0, {"w": "float32[2]"})) == {"w": [0, 0]}


def test_arithmetic_spreads_a_scalar_over_a_struct_and_matches_names(executor):
    @fc.federated_computation("{<b=float32[2],a=float32>}@CLIENTS", FLOATS)
    def arithmetic(delta, weight):
        mean = fc.federated_sum(delta * weight) / fc.federated_sum(weight)
        return 1 - mean, -mean + {"a": mean.a, "b": 2 * mean.b}, jnp.float32(2) * weight > 3

    result = arithmetic([([1, 2], 4), ([5, 6], 8)], [3, 1])
    assert_matches(result, [{"b": [-1, -2], "a": -4}, {"b": [2, 3], "a": 0}, [True, False]])


def test_an_outer_jit_notices_a_change_of_executor():
    count = jax.jit(
        fc.federated_computation(lambda: fc.federated_sum(fc.federated_value(1, fc.CLIENTS)))
    )
    with fc.Executor(num_clients=3):
        with fc.Executor(num_clients=5):
            assert count() == 5
        assert count() == 3
    with pytest.raises(ValueError, match="num_clients"):
        count()


def test_with_executor_wins_over_the_context_and_arguments_over_num_clients():
    ids = fc.federated_computation(lambda: fc.federated_client_ids())
    with fc.EagerExecutor(num_clients=1):
        assert plain(ids.with_executor(fc.EagerExecutor(num_clients=3))()) == [0, 1, 2]
        assert plain(ids()) == [0]
        assert fc.federated_computation(fc.federated_sum, FLOATS)([1, 1]) == 2


def test_results_move_between_executors():
    step = fc.federated_computation(lambda s, x: s + fc.federated_sum(x))
    state = np.zeros(20_000, np.float32)
    for devices in (4, 1, jax.devices()[1:3], jax.devices()[3:], 4):
        state = step.with_executor(fc.Executor(devices=devices))(state, fc.ClientValues([1.0, 2.0]))
    assert set(state.tolist()) == {15}


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"chunk_size": 0}, ValueError),
        ({"chunk_size": 1.5}, TypeError),
        ({"devices": []}, ValueError),
        ({"devices": ["cpu"]}, TypeError),
        ({"num_clients": -1}, ValueError),
    ],
)
def test_bad_executor_settings_are_named(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        fc.Executor(**settings)


def test_a_large_argument_is_not_kept_alive_by_its_copies_on_the_devices():
    values = jnp.ones((4, 10_000))
    alive = weakref.ref(values)
    fc.federated_computation(fc.federated_sum)(fc.ClientValues(values)).block_until_ready()
    del values
    gc.collect()
    assert alive() is None


def test_computations_work_inside_a_running_event_loop():
    async def cell():
        return float(fc.federated_computation(fc.federated_mean, FLOATS)([1.0, 2.0]))

    async def notebook():
        return [await cell(), await cell()]

    assert asyncio.run(notebook()) == [1.5, 1.5]


@pytest.mark.slow
def test_importing_starts_no_backend_and_changes_no_setting():
    script = """
import jax
before = dict(jax.config.values)
import fedjax_core as fc
from fedjax_core import aggregators, learning
assert all(jax.config.values[name] == value for name, value in before.items())
fc.use_cpu_cores(3)
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_use_cpu_cores_explains_when_it_comes_too_late():
    jax.devices()
    with pytest.raises(RuntimeError, match="before JAX computes anything"):
        fc.use_cpu_cores(3)


def test_a_constant_is_copied_and_keeps_64_bits_beside_a_declared_type():
    tenth = np.array([0.1])
    shift = fc.federated_computation(lambda x: x + tenth, "float64[1]@SERVER")
    tenth[:] = 7
    with jax.enable_x64(True):
        assert shift([0.0]).tolist() == [0.1]


def test_one_struct_may_stand_for_all_arguments_and_they_for_one_struct():
    several = fc.local_computation(lambda a, b: a - b, int, int)
    one = fc.local_computation(lambda pair: pair[0] - pair[1], int, int)
    fold = fc.federated_computation(lambda x: fc.federated_reduce(x, 9, one), "{int32}@CLIENTS")
    assert [several((5, 1)), several({"b": 1, "a": 5}), one(5, 1), fold([2, 3])] == [4] * 4


def test_a_struct_can_be_sliced_and_searched():
    def body(x):
        return x[1:] if "b" in x else x

    sliced = fc.federated_computation(body, "{<a=int32,b=bool,float32>}@CLIENTS")
    assert str(sliced.type_signature.result) == "{<b=bool,float32>}@CLIENTS"


def test_unknown_sizes_may_have_to_differ():
    difference = fc.local_computation(lambda a, b: a[1:] - b, "int32[?]", "int32[?]")
    assert str(difference.type_signature.result) == "int32[?]"
    assert plain(difference([1, 2, 4, 8], [1, 2, 3])) == [1, 2, 5]


def test_an_untyped_unplaced_helper_can_be_mapped():
    add = fc.federated_computation(lambda a, b: fc.local_computation(jnp.add)(a, b))
    doubled = fc.federated_computation(lambda x: fc.federated_map(add, (x, x)), FLOATS)
    assert plain(doubled([1, 2])) == [2, 4]


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.checking_leaks])
def test_jaxs_debugging_modes_work(mode):
    doubled = fc.federated_computation(lambda x: 2 * x, FLOATS)
    with mode(), fc.Executor(devices=1):
        assert plain(doubled([1, 2])) == [2, 4]
