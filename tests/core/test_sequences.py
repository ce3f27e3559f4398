import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import Compilations, plain

INTS = "{int32*}@CLIENTS"


def on_each(function, data):
    return plain(fc.federated_computation(lambda x: fc.federated_map(function, x), INTS)(data))


def test_views_compose_lazily(executor):
    def views(s):
        return s.map(lambda x: x * s.length).repeat(2).take(3)

    assert on_each(views, [[1, 2], [], [5], [1, 2, 3, 4]]) == [[2, 4, 2], [], [5, 5], [4, 8, 12]]


def test_the_last_batch_is_masked_and_filled_from_its_own_client(executor):
    assert on_each(lambda s: s.batch(2), [[1, 2, 3], [], [9]]) == [
        [[[1, 2], [True, True]], [[3, 3], [True, False]]],
        [],
        [[[9, 9], [True, False]]],
    ]


def test_a_client_can_repeat_and_take_by_its_own_numbers(executor):
    def digits(s):
        return s.repeat(s.length).take(s.length + 1).reduce(0, lambda n, x: 10 * n + x)

    assert on_each(digits, [[1, 2], [7], [], [4, 5, 6]]) == [121, 7, 0, 4564]


def test_a_huge_repeat_does_not_overflow():
    assert plain(fc.Sequence.from_arrays(np.arange(3)).repeat(2**31 - 1).take(4)) == [0, 1, 2, 0]


def test_padded_gives_zeros_and_a_mask():
    stacked, mask = fc.Sequence.from_arrays(np.array([4, 5, 6]), length=2).padded()
    assert (stacked.tolist(), mask.tolist()) == ([4, 5, 0], [True, True, False])


def shuffles(length, count, passes=1):
    rows = fc.Sequence.from_arrays(jnp.arange(length))
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.jit(jax.vmap(lambda k: rows.shuffle(k).repeat(passes).padded()[0]))(keys))


def assert_uniform(counts):
    """Chi-squared stays within five standard deviations of its mean."""
    counts = np.array(list(counts))
    chi_squared, freedom = np.sum((counts - counts.mean()) ** 2 / counts.mean()), counts.size - 1
    assert chi_squared < freedom + 5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("length", [2, 3, 4, 5, 6])
@pytest.mark.slow
def test_every_order_of_a_short_client_is_equally_likely(length):
    counts = collections.Counter(map(tuple, shuffles(length, 100_000).tolist()))
    assert set(counts) == set(itertools.permutations(range(length)))
    assert_uniform(counts.values())


def test_a_long_shuffle_is_a_permutation_with_unrelated_neighbours():
    orders = shuffles(97, 5_000)
    assert np.array_equal(np.sort(orders), np.tile(np.arange(97), (5_000, 1)))
    assert_uniform(np.bincount(((orders[:, 1:] - orders[:, :-1]) % 97).ravel())[1:])
    assert_uniform(np.bincount(orders[:, 0]))


def test_each_pass_is_shuffled_anew():
    counts = collections.Counter(map(tuple, shuffles(3, 20_000, passes=2).tolist()))
    assert len(counts) == 6 * 6
    assert_uniform(counts.values())


def test_lengths_are_data_so_new_ones_do_not_compile():
    total = fc.federated_computation(lambda x: fc.federated_sum(fc.sequence_sum(x)), INTS)
    assert total([[1], [2, 3]]) == 6
    with Compilations() as compiled:
        results = [int(total(data)) for data in ([[], [4]], [list(range(9)), [1] * 20])]
    assert (results, compiled.count) == ([4, 56], 0)


def test_a_view_crosses_stages_without_copying_its_columns():
    columns = jnp.arange(100_000.0)
    cohort = fc.ClientValues.from_ragged(columns, np.arange(64) * 2, np.full(64, 2))

    @fc.federated_computation
    def centered(data):
        doubled = fc.sequence_map(lambda x: 2 * x, data)
        mean = fc.federated_broadcast(fc.federated_mean(fc.sequence_sum(doubled)))
        return fc.federated_map(lambda s, m: s.reduce(-m, jnp.add), (doubled, mean))

    assert plain(centered(cohort)) == [8.0 * i + 2 - 254 for i in range(64)]
    memory = jax.jit(centered).lower(cohort).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * columns.nbytes


def test_elements_arrive_in_their_declared_containers(executor):
    @fc.federated_computation("{<y=int32,x=int32>*}@CLIENTS")
    def first_fields(data):
        return fc.sequence_sum(fc.sequence_map(lambda row: next(iter(row.values())), data))

    cohort = fc.ClientValues.from_ragged({"x": [1, 2, 3], "y": [10, 20, 30]}, [0, 2], [2, 1])
    assert plain(first_fields(cohort)) == [30, 30]
    assert plain(first_fields([[{"x": 1, "y": 5}], {"x": [1, 2], "y": [3, 4]}])) == [5, 7]


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda s: sum(s), TypeError, "sequence.reduce"),
        (lambda s: jax.tree.map(lambda x: 2 * x, s).reduce(0, jnp.add), TypeError, "sequence.map"),
        (lambda s: fc.Sequence.from_arrays(np.array([2**33 + 5])), ValueError, "does not fit"),
        (lambda s: s.batch(0), ValueError, "batch needs a number from 1"),
        (lambda s: s.batch(s.length), TypeError, "is a shape"),
        (lambda s: s.take(-1), ValueError, "take needs a number from 0"),
    ],
)
def test_misuse_of_a_sequence_is_explained(misuse, error, words):
    with pytest.raises(error, match=words):
        fc.local_computation(misuse, "int32*")
