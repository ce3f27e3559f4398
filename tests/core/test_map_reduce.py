import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import assert_matches, plain

STATE = {"threshold": 2.0, "rounds": 4}
DATA = [[1.0, 3.0], [], [5.0, 6.0, 7.0], [2.5], [0.0], [9.0, 1.0]]


@fc.federated_computation(fc.at_server(fc.type_of(STATE)), "{float32*}@CLIENTS")
def survey(state, readings):
    def count(readings, threshold):
        return readings.reduce(0, lambda n, x: n + (x > threshold)), readings.length

    threshold = fc.federated_broadcast(state.threshold - 1) + 1
    over, size = fc.federated_map(count, (readings, threshold))
    total = fc.sequence_sum(readings)
    mean = fc.federated_mean(total / size, size)
    measured = (
        fc.federated_max(total),
        fc.federated_aggregate(size + 1, 1, jnp.multiply, jnp.multiply, jnp.negative),
        fc.federated_secure_sum_bitwidth(over, 3),
        fc.federated_secure_sum(size, 100),
        fc.federated_secure_modular_sum(size, 4),
    )
    state = {"threshold": mean, "rounds": state.rounds + 1}
    return fc.federated_zip(state), fc.federated_zip(measured)


EXPECTED = [{"rounds": 5, "threshold": 34.5 / 9}, [18.0, -144, 6, 9, 1]]


def test_the_parts_over_an_uneven_tree_equal_the_compiled_round():
    form = fc.to_map_reduce_form(survey)
    accumulate, merge = jax.jit(form.accumulate), jax.jit(form.merge)
    sent = jax.jit(form.prepare)(STATE)
    work = [form.work(readings, sent) for readings in DATA]
    tree = [[work[:1], [], work[1:4]], [work[4:]]]

    def group_total(group):
        return functools.reduce(accumulate, (parts[0] for parts in group), form.zero())

    total = functools.reduce(merge, (functools.reduce(merge, map(group_total, r)) for r in tree))
    by_width, by_maximum, modular = jax.tree.map(lambda *x: sum(x), *(parts[1:] for parts in work))
    modular = jax.tree.map(jnp.mod, modular, form.secure_modular_sum_modulus())
    result = jax.jit(form.update)(STATE, (form.report(total), by_width, by_maximum, modular))

    assert_matches(result, EXPECTED)
    assert_matches(survey(STATE, DATA), EXPECTED)
    assert plain((form.secure_sum_bitwidth(), form.secure_sum_max_input())) == [[3], [100]]
    assert str(form.prepare.type_signature) == "(<rounds=int32,threshold=float32> -> <float32>)"
    assert "@" not in str(form)


@pytest.mark.slow
def test_a_form_turns_back_into_its_round(executor):
    rebuilt = fc.from_map_reduce_form(fc.to_map_reduce_form(survey))
    assert rebuilt.type_signature.result == survey.type_signature.result
    assert_matches(rebuilt(STATE, DATA), EXPECTED)


def test_client_ids_and_checks_survive_the_form():
    @fc.federated_computation("int32[3]@SERVER", "{int32}@CLIENTS")
    def weighted_rows(table, x):
        return fc.federated_sum(fc.federated_gather(table) * x)

    form = fc.to_map_reduce_form(weighted_rows)
    assert plain(form.work(2, form.prepare([5, 6, 7]), 1)[0][0]) == 12
    rebuilt = fc.from_map_reduce_form(form).with_executor(fc.EagerExecutor())
    assert rebuilt([5, 6, 7], fc.ClientValues([1, 10], ids=[2, 0])) == 57
    with pytest.raises(Exception, match="out of range"):  # `update` is jitted.
        jax.block_until_ready(rebuilt(np.arange(3), fc.ClientValues([1], ids=[3])))


def test_two_stages_are_refused_with_the_place():
    @fc.federated_computation("{float32}@CLIENTS")
    def centered(x):
        return fc.federated_sum(x - fc.federated_broadcast(2 * fc.federated_mean(x)))

    with pytest.raises(ValueError, match="broadcast dependent on aggregate") as caught:
        fc.to_map_reduce_form(centered)
    assert str(caught.value).splitlines()[1:] == [
        "  v0: float32@SERVER = federated_mean(x)",
        "  v2: float32@CLIENTS = federated_broadcast(v1)",
    ]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: x + 1, "returns a value at CLIENTS"),
        (fc.federated_collect, "no accumulator"),
        (lambda x: fc.federated_reduce(x, 0.0, jnp.add), "no accumulator"),
    ],
)
def test_what_has_no_form_is_refused(body, words):
    with pytest.raises(ValueError, match=words):
        fc.to_map_reduce_form(fc.federated_computation(body, "{float32}@CLIENTS"))
