import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import assert_matches, plain

INTS, FLOATS = "{int32}@CLIENTS", "{float32}@CLIENTS"
INF = float("inf")


def test_a_mean_takes_complex_values_and_ignores_weight_zero(executor):
    mean = fc.federated_computation(fc.federated_mean, "{complex64}@CLIENTS", INTS)
    assert mean([1 + 1j, complex("nan"), 5 - 3j], [3, 0, 1]) == 2


def test_integer_weights_do_not_wrap(executor):
    assert fc.federated_computation(fc.federated_mean, FLOATS, INTS)([1, 3], [2**30] * 2) == 2


def test_half_precision_is_summed_in_float32():
    ones = fc.ClientValues(jnp.ones(1024, jnp.bfloat16))
    with fc.Executor(chunk_size=1, devices=1):
        total = fc.federated_computation(fc.federated_sum)(ones)
    assert (total.dtype, total) == (jnp.bfloat16, 1024)


@pytest.mark.parametrize("chunk_size", [1, None])
def test_rounding_does_not_build_up_over_many_clients(chunk_size):
    mean = fc.federated_computation(fc.federated_mean)
    with fc.Executor(chunk_size=chunk_size, devices=1):
        assert mean(fc.ClientValues(np.full(200_000, 0.1))) == pytest.approx(0.1, rel=1e-5)
        assert mean(fc.ClientValues(np.r_[INF, np.ones(199_999)])) == INF


def test_min_and_max_keep_infinities(executor):
    both = fc.federated_computation(lambda x: (fc.federated_min(x), fc.federated_max(-x)), FLOATS)
    assert plain(both([INF, INF])) == [INF, -INF]


def test_an_accumulator_may_be_a_struct_given_in_another_order(executor):
    def add(state, x):
        return {"n": state["n"] + 1, "total": state["total"] + x}

    @fc.federated_computation(FLOATS)
    def mean(x):
        zero = collections.OrderedDict(total=jnp.float32(0), n=jnp.int32(0))
        merge = lambda a, b: {name: a[name] + b[name] for name in a}  # noqa: E731
        return fc.federated_aggregate(x, zero, add, merge, lambda total, n: total / n)

    assert mean([1, 2, 3, 4, 5, 9]) == 4


def test_a_python_zero_takes_the_accumulators_dtype(executor):
    total = fc.federated_computation(lambda x: fc.federated_reduce(x, 0, jnp.add), FLOATS)
    assert (str(total.type_signature.result), total([0.5, 0.25])) == ("float32@SERVER", 0.75)


def test_a_reduction_may_start_from_an_aggregate(executor):
    @fc.federated_computation(INTS)
    def digits(x):
        return fc.federated_reduce(x, fc.federated_max(x), lambda n, d: 10 * n + d)

    assert digits([1, 2, 3, 4, 7, 5, 6]) == 71234756


@pytest.mark.parametrize("declared", [False, True])
def test_an_accumulator_that_grows_runs_eagerly_and_is_refused_compiled(declared):
    append = fc.local_computation(jnp.append, "int32[?]", "int32") if declared else jnp.append

    @fc.federated_computation(INTS)
    def listed(x):
        return fc.federated_aggregate(x, np.zeros(0, np.int32), append, jnp.append, jnp.sort)

    assert str(listed.type_signature.result) == "int32[?]@SERVER"
    assert plain(listed.with_executor(fc.EagerExecutor())([3, 1, 2])) == [1, 2, 3]
    with pytest.raises(TypeError, match=r"grows(.|\n)*EagerExecutor"):
        listed([3, 1, 2])


def test_a_secure_total_is_exact_or_refused(executor):
    total = fc.federated_computation(lambda x: fc.federated_secure_sum(x, 2**30), INTS)
    assert total([2**30, 2**30 - 1, 0, 0, 0, 0, 0, 0]) == 2**31 - 1
    with pytest.raises(ValueError, match="overflows int32"):
        total([2**30] * 8)


def test_an_unsigned_secure_sum_uses_all_its_bits(executor):
    total = fc.federated_computation(
        lambda x: fc.federated_secure_sum_bitwidth(x, (7, 8)), "{<uint8,uint8>}@CLIENTS"
    )
    assert plain(total([(127, 255), (127, 0), (1, 0)])) == [255, 255]
    with pytest.raises(ValueError, match="overflows"):
        total([(0, 255), (0, 255), (0, 2)])
    with pytest.raises(ValueError, match="outside its range"):
        total([(0, 0), (128, 0), (0, 0)])


def test_a_modular_sum_does_not_wrap_near_the_top_of_its_dtype(executor):
    modulus = 2**32 - 5
    total = fc.federated_computation(
        lambda x: fc.federated_secure_modular_sum(x, modulus), "{uint32}@CLIENTS"
    )
    assert int(total([modulus - 1] * 7)) == modulus - 7


@pytest.mark.parametrize("bound", [0, -1, 2.5])
def test_a_bad_secure_bound_fails_at_definition(bound):
    with pytest.raises((TypeError, ValueError), match="max_input"):
        fc.federated_computation(lambda x: fc.federated_secure_sum(x, bound), INTS)


def test_a_failed_check_raises_at_the_top_and_under_jit(executor):
    @fc.federated_computation(FLOATS)
    def total(x):
        return fc.federated_sum(fc.federated_check(x, x >= 0, "no negatives"))

    assert total(fc.ClientValues([1.0, -1.0], mask=[True, False])) == 1
    with pytest.raises(ValueError, match="no negatives"):
        total([1, -1])
    with pytest.raises(Exception, match="no negatives"):
        jax.block_until_ready(jax.jit(total)([1.0, -1.0]))


@fc.federated_computation
def visit(table, cohort):
    return fc.federated_scatter(table, fc.federated_gather(table) + 1)


def cohort_of(*ids):
    padded = [*ids, *[0] * (4 - len(ids))]
    return fc.ClientValues(np.zeros(4), ids=padded, mask=np.arange(4) < len(ids))


def test_state_follows_each_client_by_id(executor):
    table = {"visits": np.zeros(5, np.int32)}
    for ids in ((1, 2), (3, 1), (1,)):
        table = visit(table, cohort_of(*ids))
    assert_matches(table, {"visits": [0, 3, 1, 1, 0]})
    with pytest.raises(ValueError, match="duplicate"):
        visit(table, cohort_of(2, 1, 2))
    with pytest.raises(ValueError, match="out of range"):
        visit(table, cohort_of(5))


sample = fc.federated_computation(lambda x, key: fc.federated_sample(x, 2, key=key))


def test_every_pair_is_sampled_equally_often():
    clients = fc.ClientValues(np.arange(6), mask=np.arange(6) != 2)
    keys = jax.random.split(jax.random.key(0), 10_000)
    with fc.Executor(chunk_size=2, devices=2):
        pairs = jax.vmap(lambda key: sample(clients, key).padded()[0])(keys)
    counts = collections.Counter(map(frozenset, pairs.tolist()))
    assert set().union(*counts) == {0, 1, 3, 4, 5}
    # Each of the 10 pairs has a standard deviation of 30.
    assert list(counts.values()) == pytest.approx([1000] * 10, abs=130)


@pytest.mark.slow
def test_a_sample_does_not_depend_on_the_executor(executor):
    clients, key = fc.ClientValues(np.arange(20)), jax.random.key(3)
    assert plain(sample(clients, key)) == plain(
        sample.with_executor(fc.EagerExecutor())(clients, key)
    )
    assert plain(sample(fc.ClientValues([7]), key)) == [7]


def test_a_sample_without_a_key_is_new_in_each_call(executor):
    draw = fc.federated_computation(lambda x: fc.federated_sample(x, 10), INTS)
    first, second = (plain(draw(range(40))) for _ in range(2))
    assert len(set(first)) == 10
    assert first != second  # Equal once in 3e15 times.


@pytest.mark.parametrize(
    "zero",
    [
        lambda x: fc.federated_value(5.0, fc.SERVER),
        lambda x: fc.local_computation(lambda: 5.0)(),
        fc.federated_max,
    ],
)
def test_a_zero_that_is_no_identity_is_refused_however_it_is_made(zero):
    total = fc.federated_computation(
        lambda x: fc.federated_aggregate(x, zero(x), jnp.add, jnp.add, abs), FLOATS
    )
    with pytest.raises(ValueError, match="identity"):
        total([1, 1])


def test_fields_of_unequal_shapes_may_come_back_in_another_order():
    def add(state, x):
        return {"s": state["s"] + x, "n": state["n"] + 1}

    zero = collections.OrderedDict(s=np.zeros(2, np.float32), n=np.int32(0))
    total = fc.federated_computation(lambda x: fc.federated_reduce(x, zero, add), FLOATS)
    assert_matches(total([1, 2]), {"s": [3, 3], "n": 2})
