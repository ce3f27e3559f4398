from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import assert_matches, plain


def digits(sequence):
    return sequence.reduce(0, lambda total, x: 10 * total + x)


@fc.federated_computation("{int32*}@CLIENTS", "{int32}@CLIENTS")
def lazy_steps(data, shift):
    shifted = fc.federated_map(lambda xs, shift: xs.map(lambda x: x + shift), (data, shift))
    twice = fc.federated_map(lambda xs: xs.repeat(2).take(5), shifted)
    return fc.federated_map(digits, twice), twice, fc.federated_map(lambda xs: xs, data)


@pytest.fixture(scope="module")
def loaded(reloaded):
    return reloaded(lazy_steps)


@pytest.mark.slow
def test_lazy_sequences_pass_between_steps_and_out(loaded, executor):
    result = loaded([[1, 2, 3], [], [4]], [1, 2, 3])

    assert_matches(result, [[23423, 0, 77], [[2, 3, 4, 2, 3], [], [7, 7]], [[1, 2, 3], [], [4]]])


def test_a_data_set_is_neither_padded_nor_copied_for_each_client(loaded):
    rows = jnp.ones(1000, jnp.int32)
    data = fc.ClientValues.from_ragged(rows, np.arange(50), [1] * 49 + [900])

    with fc.Executor(devices=1):
        _, twice, same = loaded(data, [0] * 50)

    assert max(x.size for x in jax.tree.leaves((twice, same))) == 1000
    assert twice[0].padded()[0].tolist() == [1, 1, 0, 0, 0]


def test_a_repeat_in_a_later_step_still_reshuffles(reloaded):
    @fc.federated_computation("int32*@SERVER")
    def two_passes(data):
        shuffled = fc.federated_map(lambda xs: xs.shuffle(jax.random.key(0)), data)
        return fc.federated_map(lambda xs: xs.repeat(2).take(16).padded()[0], shuffled)

    order = plain(reloaded(two_passes)(range(8)))

    assert order == plain(two_passes(range(8)))
    assert order[:8] != order[8:]


def test_an_endless_repeat_keeps_its_bound(reloaded):
    endless = reloaded(fc.local_computation(lambda xs: xs.repeat(2**30), "int32*"))

    assert plain(endless([1, 2]).take(3).padded()[0]) == [1, 2, 1]


def test_the_bound_of_a_long_repeat_does_not_wrap(reloaded):
    def count(xs):
        return xs.repeat(2**12).take(5000).padded()[1].sum()

    rows = fc.Sequence.from_arrays(jnp.zeros(2**20, bool))

    assert reloaded(fc.local_computation(count, "bool*"))(rows) == 5000


def test_lazy_steps_can_be_saved_a_second_time(reloaded):
    doubled = fc.federated_computation(
        lambda xs: fc.sequence_sum(fc.sequence_map(lambda x: 2 * x, xs)), "float32[?]*"
    )

    assert plain(reloaded(reloaded(doubled))([[1.0, 2.0], [3.0, 4.0]])) == [8, 12]


def test_a_lazy_argument_is_computed_first_unless_that_would_change_it(reloaded):
    number = reloaded(fc.local_computation(digits, "int32*"))
    rows = fc.Sequence.from_arrays(jnp.array([1, 2, 3]))

    assert number(rows.map(lambda x: x + 1).repeat(2).take(4)) == 2342
    with pytest.raises(TypeError, match="lazily shuffled"):
        number(rows.shuffle(jax.random.key(0)))
    with pytest.raises(TypeError, match="take"):
        jax.jit(lambda n: number(rows.repeat(n)))(2)


def test_padded_follows_the_bound_of_each_call(reloaded):
    mask = reloaded(fc.local_computation(lambda xs: xs.padded()[1], "int32*"))
    data = fc.ClientValues.from_ragged(jnp.arange(9), [4], [2], max_length=3)

    assert plain(mask(data[0])) == [True, True, False]
    assert plain(mask(fc.Sequence.from_arrays(jnp.arange(2), 1))) == [True, False]


def test_an_empty_cohort_and_empty_columns_are_accepted(reloaded):
    total = fc.federated_computation(
        lambda x: fc.sequence_sum(fc.federated_collect(x)), "{int32}@CLIENTS"
    )

    assert reloaded(total)([]) == 0


def test_columns_match_by_name(reloaded):
    def difference(xs):
        return xs.reduce(0, lambda total, row: total + row["b"] - row["a"])

    element = OrderedDict(b=jnp.int32, a=jnp.int32)
    loaded = reloaded(fc.local_computation(difference, fc.SequenceType(element)))

    assert loaded(fc.Sequence.from_arrays({"a": jnp.array([1]), "b": jnp.array([10])})) == 9


def test_a_gradient_through_a_sequence_inside_a_function_is_kept(reloaded):
    def slope(xs, w):
        return jax.grad(lambda w: xs.reduce(0.0, lambda total, x: total + w * w * x))(w)

    assert reloaded(fc.local_computation(slope, "float32*", "float32"))([1.0, 2.0], 3.0) == 18


def test_a_constant_sequence_is_kept(reloaded):
    rows = fc.Sequence.from_arrays(jnp.array([1, 2, 3])).map(lambda x: x * x)
    number = fc.federated_computation(lambda: fc.local_computation(digits)(rows))

    assert reloaded(number)() == 149
