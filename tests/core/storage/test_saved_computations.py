import dataclasses
import functools
import numbers
import operator
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedjax_core as fc
from fedjax_core import learning
from support import assert_matches, plain


@fc.federated_computation("{int32}@CLIENTS", "int32[4]@SERVER")
def every_step(x, table):
    floats = fc.federated_map(jnp.float32, x)
    keys = fc.federated_map(lambda x: x[None] % 4, x)
    last = fc.federated_value(3, fc.SERVER)
    return {
        "mean": fc.federated_mean(floats),
        "weighted": fc.federated_mean(floats, x),
        "range": (fc.federated_min(x), fc.federated_max(x)),
        "secure": (fc.federated_secure_sum(x, 7), fc.federated_secure_modular_sum(x, 4)),
        "digits": fc.federated_reduce(x, 0, lambda total, x: 10 * total + x),
        "product": fc.federated_aggregate(x, 1, jnp.multiply, jnp.multiply, jnp.negative),
        "collected": fc.federated_collect(x),
        "selected": fc.federated_select(keys, last, table, lambda table, key: table[key]),
        "table": fc.federated_scatter(table, fc.federated_gather(table) + x),
        "share": floats / fc.federated_broadcast(fc.federated_sum(floats)),
    }


@pytest.fixture(scope="module")
def loaded(reloaded):
    return reloaded(every_step)


@pytest.mark.slow
def test_every_kind_of_step_runs_from_a_file(loaded, executor):
    expected = {
        "collected": [1, 2, 5],
        "digits": 125,
        "mean": 8 / 3,
        "product": -10,
        "range": [1, 5],
        "secure": [8, 0],
        "selected": [[20], [30], [20]],
        "share": [1 / 8, 2 / 8, 5 / 8],
        "table": [11, 22, 35, 40],
        "weighted": 30 / 8,
    }
    assert_matches(loaded([1, 2, 5], [10, 20, 30, 40]), expected)


def test_signature_graph_and_traffic_are_kept(loaded):
    assert loaded.type_signature == every_step.type_signature
    assert str(loaded.graph) == str(every_step.graph)
    assert fc.communication(loaded) == fc.communication(every_step)


def test_run_time_checks_are_kept(loaded):
    with fc.Executor(chunk_size=1, devices=1), pytest.raises(ValueError, match="outside its range"):
        loaded([1, 2, 8], [10, 20, 30, 40])


def test_a_loaded_computation_nests_and_can_be_saved_again(reloaded):
    norm = reloaded(fc.local_computation(jnp.linalg.norm, "float32[?]"))
    total = reloaded(fc.federated_computation(fc.federated_sum, "{float32}@CLIENTS"))
    outer = fc.federated_computation(
        lambda x: total(fc.federated_map(norm, x)), "{float32[?]}@CLIENTS"
    )

    assert outer([[3.0, 4.0], [6.0, 8.0]]) == 15
    assert reloaded(outer)([[1.0, 2.0, 2.0]]) == 3


def test_jit_and_vmap_work_and_derivatives_are_refused(reloaded):
    square = reloaded(fc.local_computation(jnp.square, "float32"))

    assert plain(jax.jit(jax.vmap(square))(jnp.arange(3.0))) == [0, 1, 4]
    with pytest.raises(TypeError, match="holds no derivatives"):
        jax.grad(square)(1.0)


def test_unknown_sizes_are_tied_only_where_the_function_ties_them(reloaded):
    types = "float32[?,?]", "float32[?,?]", "float32[?]"
    affine = reloaded(fc.local_computation(lambda x, w, b: x @ w + b, *types))

    assert plain(affine(np.ones((1, 3)), np.ones((3, 2)), [1.0, 2.0])) == [[4, 5]]
    with pytest.raises(ValueError, match="cannot take these sizes"):
        affine(np.ones((1, 3)), np.ones((4, 2)), [1.0, 2.0])
    with pytest.raises(ValueError, match="at least 1"):
        affine(np.ones((0, 3)), np.ones((3, 2)), [1.0, 2.0])


def test_a_function_may_check_that_its_shapes_agree(reloaded):
    def dot(x, y):
        assert x.shape == y.shape and x.size != 0
        return x @ y

    assert reloaded(fc.local_computation(dot, "int32[?]", "int32[?]"))([1, 2], [3, 4]) == 11


def test_a_captured_array_is_stored_once(tmp_path):
    weights = np.arange(100_000, dtype=np.float32)

    @fc.federated_computation("{int32}@CLIENTS")
    def look_up(i):
        first = fc.federated_map(lambda i: jnp.asarray(weights)[i], i)
        return fc.federated_sum(first + fc.federated_map(lambda i: jnp.asarray(weights)[-i], i))

    fc.save(look_up, tmp_path / "f")

    assert (tmp_path / "f").stat().st_size < 1.1 * weights.nbytes
    assert fc.load(tmp_path / "f")([1, 2]) == 200_000


def test_a_sample_without_a_key_draws_afresh(reloaded):
    sample = fc.federated_computation(lambda x: fc.federated_sample(x, 8), "{int32}@CLIENTS")
    sample = reloaded(sample).with_executor(fc.Executor(devices=1))

    first, second = (plain(sample(np.arange(200))) for _ in range(2))

    assert len(set(first)) == 8 and first != second


def test_convolutions_and_their_gradients_survive(reloaded):
    def total(kernel, image):
        return jax.lax.conv(image, kernel, (1, 1), "VALID").sum()

    gradient = fc.local_computation(jax.grad(total), "float32[2,1,3,3]", "float32[4,1,8,8]")

    result = reloaded(gradient)(np.ones((2, 1, 3, 3)), np.ones((4, 1, 8, 8)))

    np.testing.assert_array_equal(result, np.full((2, 1, 3, 3), 4 * 6 * 6))


def test_64_bit_types_are_saved_without_x64_and_run_with_it(reloaded):
    steps = np.array([2**40, 1])
    shift = reloaded(fc.local_computation(lambda x: x.sum() + steps, "int64[?]"))

    with pytest.raises(TypeError, match=r"jax\.enable_x64"):
        shift([1, 2])
    with jax.enable_x64(True):
        assert plain(shift([1, 2])) == [2**40 + 3, 4]


@pytest.mark.parametrize("saved_with_x64", [False, True])
def test_32_bit_types_run_under_the_other_x64_setting(reloaded, saved_with_x64):
    scale = np.array([2.0, 3.0])

    def scaled(xs):
        return (xs.padded()[0].sum() * scale).astype(jnp.float32)

    with jax.enable_x64(saved_with_x64):
        loaded = reloaded(fc.local_computation(scaled, "float32*"))
    with jax.enable_x64(not saved_with_x64):
        assert plain(loaded([1.0, 4.0])) == [10, 15]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: Any
    bias: Any


def test_the_original_containers_are_accepted_and_stand_ins_come_back(reloaded):
    value = Layer(2.0, 3.0), learning.ModelWeights({10: 1.0, 2: 5.0})
    double = fc.local_computation(lambda tree: jax.tree.map(lambda x: 2 * x, tree))
    double = reloaded(double.specialize(value))

    layer, weights = double(double(value))

    assert layer == fc.Struct([("weight", 8.0), ("bias", 12.0)])
    assert weights._asdict() == {"trainable": {2: 20.0, 10: 4.0}, "non_trainable": ()}


def noisy(x):
    jax.debug.print("{}", x)
    return x


@pytest.mark.parametrize(
    ("function", "types", "message"),
    [
        (noisy, ["float32"], "`noisy`: it calls back into Python"),
        (lambda x: jax.pure_callback(np.sin, x, x), ["float32"], "calls back into Python"),
        (lambda x: sum(x[i] for i in range(len(x))), ["float32[?]"], "needs concrete sizes"),
        (lambda x: x + np.ones(3), ["float32[?]"], "needs concrete sizes"),
        (lambda x: x if x.size % 2 == 0 else -x, ["float32[?]"], "asks whether the sizes"),
        (lambda x: x if x.shape != (1,) else -x, ["float32[?]"], "asks whether the sizes"),
        (lambda x: x if x.size % 2 else -x, ["float32[?]"], "asks whether the sizes"),
        (jnp.sum, [fc.TensorType(jnp.float32, None)], "rank is unknown"),
        (lambda x: x, [], "specialize"),
    ],
)
def test_what_cannot_be_stored_is_refused_when_saving(tmp_path, function, types, message):
    computation = fc.local_computation(function, *types)

    with pytest.raises(TypeError, match=message):
        fc.save(computation, tmp_path / "f")
    assert not list(tmp_path.iterdir())


def has_few(x):
    try:
        return len(x) < 3
    except TypeError:
        return False


@pytest.mark.parametrize(
    "test",
    [
        lambda x: x.shape[0] - 1,
        lambda x: not x.shape[0] // 500,
        lambda x: x.shape[0] == 1000,
        lambda x: x.shape[0] == 1000.0,
        lambda x: operator.eq(1000, x.shape[0]),
        lambda x: np.array_equal(x.shape, [1000]),
        lambda x: x.shape[0] in (64, 128),
        lambda x: x.shape[0] in range(64, 128),
        lambda x: x.shape[0] in {64, 128},
        lambda x: {(1000,): True}.get(x.shape),
        lambda x: x.shape.count(1000),
        lambda x: all(n - 1000 for n in x.shape),
        lambda x: f"{x.shape[0]}" == "1000",
        lambda x: isinstance(x.shape[0], int) and x.shape[0] > 1000,
        lambda x: isinstance(x.shape[0], numbers.Integral) and x.shape[0] > 1000,
        lambda x: type(x.shape[0]) is int,
        has_few,
    ],
)
def test_a_branch_on_an_unknown_size_is_refused(tmp_path, test):
    def scaled(x):
        return x.sum() * (10 if test(x) else 1)

    for function in (scaled, lambda x: jax.jit(scaled)(x)):
        with pytest.raises(TypeError, match="Declare each size"):
            fc.save(fc.local_computation(function, "float32[?]"), tmp_path / "f")


@pytest.mark.parametrize(
    "function", [lambda xs: xs.max_length or 0, lambda xs: int(xs.padded()[1].shape == (1000,))]
)
def test_a_result_that_python_takes_from_a_sequences_bound_is_refused(tmp_path, function):
    with pytest.raises(TypeError, match="Declare each size"):
        fc.save(fc.local_computation(function, "float32*"), tmp_path / "f")


def test_an_unknown_size_serves_in_arithmetic_and_shapes(reloaded):
    def statistics(x):
        n = x.shape[0]
        assert n and n != -1 and f"{x.shape}"
        flat = x.reshape(np.prod(x.shape))
        return flat.sum() / n, jnp.sqrt(n), jnp.minimum(n, 3), jnp.arange(n) @ x, x[-1, 0]

    loaded = reloaded(fc.local_computation(statistics, "float32[?,2]"))

    assert plain(loaded(np.ones((4, 2)))) == [2, 2, 3, [6, 6], 1]


@pytest.mark.slow
def test_a_flax_network_is_saved_for_any_batch_size(reloaded):
    nn = pytest.importorskip("flax.linen")
    layers = nn.Conv(2, (3,)), nn.LayerNorm(), nn.MultiHeadAttention(1), nn.Dense(2), nn.softmax
    network, x = nn.Sequential(layers), np.arange(24, dtype=np.float32).reshape(3, 4, 2)
    predict = functools.partial(network.apply, jax.jit(network.init)(jax.random.key(0), x))

    loaded = reloaded(fc.local_computation(lambda x: predict(x), "float32[?,4,2]"))

    np.testing.assert_allclose(loaded(x), jax.jit(predict)(x), atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda rate: fc.local_computation(lambda x: x * rate, "float32"),
        lambda rate: fc.federated_computation(lambda: fc.federated_value(rate, fc.SERVER)),
        lambda rate: {"rate": rate},
    ],
)
def test_a_tracer_is_refused(tmp_path, build):
    with pytest.raises(TypeError, match="traced by jit"):
        jax.jit(lambda rate: fc.save(build(rate), tmp_path / "f"))(1.0)


RUN_ROUND = """
import fedjax_core as fc
state, _ = fc.load("round")(fc.load("state"), fc.load("cohort"))
fc.save(state, "result")
"""


@pytest.mark.slow
def test_another_process_runs_a_fed_avg_round_on_other_data(tmp_path):
    def cohort(sizes):
        random, rows = np.random.default_rng(len(sizes)), sum(sizes)
        columns = {"x": random.normal(size=(rows, 5)), "y": random.integers(3, size=rows)}
        owners = np.repeat(np.arange(len(sizes)), sizes)
        data = learning.data.FederatedDataset.from_arrays(columns, owners)
        return data.cohort(range(1, len(sizes)))

    model = learning.models.mlp(5, 3, hidden=[4])
    process = learning.fed_avg(model, optax.sgd(0.1), optax.adam(0.1), batch_size=4, epochs=2)
    state, other = process.initialize(seed=1), cohort([3, 9, 1, 30, 12, 6])
    fc.save(process.next.specialize(state, cohort([4, 5, 6])), tmp_path / "round")
    fc.save(state, tmp_path / "state")
    fc.save(other, tmp_path / "cohort")

    subprocess.run([sys.executable, "-c", RUN_ROUND], cwd=tmp_path, check=True)

    with fc.Executor(devices=1):
        expected, _ = process.next(state, other)
    result = fc.load(tmp_path / "result")
    for part in ("model_weights", "finalizer", "round"):
        assert_matches(result[part], plain(expected[part]))
    assert result["client_work"] == expected["client_work"]
