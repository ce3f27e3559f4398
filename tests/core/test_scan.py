import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import Compilations


def doubling():
    """The state doubles and gains the clients' sum. The output is the number of clients."""

    @fc.federated_computation(fc.at_server("float32[2]"), fc.at_clients("float32"))
    def step(state, values):
        total = fc.federated_sum(values)
        count = fc.federated_sum(fc.federated_value(1, fc.CLIENTS))
        return fc.federated_map(lambda s, t: 2 * s + t, (state, total)), count

    return step


def test_scan_runs_the_rounds_in_order_whatever_their_cohorts(executor):
    state, counts = doubling().scan([0.0, 1.0], [[1.0, 2.0], [3.0, 1.0], [1.0, 1.0, 1.0], [5.0]])
    np.testing.assert_array_equal(state, [51.0, 67.0])  # 3, 10, 23, 51; and 16 more from the 1.
    assert list(counts) == [2, 2, 3, 1]


def test_scan_of_no_inputs_gives_the_state_back():
    state, outputs = doubling().scan("unused", [])
    assert (state, list(outputs)) == ("unused", [])


def test_any_number_of_rounds_shares_a_program_and_any_split_gives_the_same_bits():
    @fc.federated_computation
    def step(state, values):
        def advance(state, mean):
            key, own = jax.random.split(state["key"])
            return {"key": key, "x": jnp.sin(state["x"] * mean + jax.random.normal(own))}

        state = fc.federated_map(advance, (state, fc.federated_mean(values)))
        return state, state.x

    cohorts = list(map(fc.ClientValues, np.random.default_rng(0).random((70, 5), np.float32)))
    start = {"key": jax.random.key(0), "x": jnp.float32(1)}
    whole, outputs = step.scan(start, cohorts)
    with Compilations() as compiled:
        state, first = step.scan(start, cohorts[:1])
        state, second = step.scan(state, cohorts[1:38])
        state, third = step.scan(state, cohorts[38:])
    assert compiled.count == 0
    assert state["x"] == whole["x"]
    assert [*first, *second, *third] == list(outputs)


@pytest.mark.parametrize("devices", [1, 4])
def test_only_a_donated_state_is_overwritten(devices):
    step = doubling().with_executor(fc.Executor(devices=devices))
    first, _ = step.scan(jnp.zeros(2), [[1.0]])
    second, _ = step.scan(first, [[1.0]])
    third, _ = step.scan(second, [[1.0]], donate=True)
    assert second.is_deleted()
    assert (first[0], third[0]) == (1.0, 7.0)


def test_a_donated_state_may_hold_one_array_twice_or_share_numpy_memory():
    step = fc.federated_computation(lambda s, x: (fc.federated_zip((s[0] + x, s[1], s[2] + x)), x))
    same, host = jnp.ones(64), np.ones(64, np.float32)
    with fc.Executor(devices=1):
        state, _ = step.scan((same, same, host), [np.float32(1)] * 2, donate=True)
    assert [x[0] for x in (*state, host)] == [3, 1, 3, 1]


def test_a_donated_state_may_be_an_input_or_a_captured_array_too():
    anchor, other = jnp.ones(64), jnp.ones(64)
    step = fc.federated_computation(
        lambda s, x: (fc.federated_map(lambda s, x: (s[0] + anchor, s[1] + x), (s, x)), x)
    )
    with fc.Executor(devices=1):
        state, _ = step.scan((anchor, other), [other] * 2, donate=True)
    assert [x[0] for x in (*state, anchor, other)] == [3, 3, 1, 1]


@pytest.mark.parametrize("size", [2, 2**16 + 1])
def test_inputs_may_be_made_in_one_buffer(size):
    def refilled():
        buffer = np.zeros(size + 1, np.float32)[1:]  # Unaligned, so that JAX itself takes a copy.
        for number in range(4):
            buffer[:] = number
            yield buffer

    step = fc.federated_computation(lambda s, x: (s + fc.federated_map(jnp.max, x), s))
    assert step.scan(0.0, refilled())[0] == 0 + 1 + 2 + 3
    assert [step(0.0, x)[0] for x in refilled()] == [0, 1, 2, 3]


def test_an_output_may_be_a_sequence_at_the_server():
    step = fc.federated_computation(lambda state, x: (state, fc.federated_collect(x)))
    _, outputs = step.scan(0.0, [fc.ClientValues([1, 2]), fc.ClientValues([3, 4])])
    assert [list(output) for output in outputs] == [[1, 2], [3, 4]]


def test_an_array_that_rounds_share_may_change_its_place():
    step = fc.federated_computation(lambda s, x: (s + x[0] - x[1], s))
    ten = jnp.float32(10)
    assert step.scan(0.0, [(np.float32(1), ten), (ten, np.float32(2))])[0] == -9 + 8


def test_a_failed_check_in_any_round_raises_before_scan_returns():
    @fc.federated_computation(fc.at_server("int32"), fc.at_clients("int32"))
    def step(state, values):
        return state + fc.federated_secure_sum(values, 10), state

    assert step.scan(0, [[1, 2], [10, 0]])[0] == 13
    with pytest.raises(ValueError, match="federated_secure_sum"):
        step.scan(0, [[1, 2], [11, 0], [1, 2]])


def test_scan_gives_outputs_at_the_clients_and_works_under_jit():
    @fc.federated_computation(fc.at_server("float32"), fc.at_clients("float32"))
    def step(state, values):
        return state + fc.federated_sum(values), values + fc.federated_broadcast(state)

    state, outputs = step.scan(0.0, [[1.0, 2.0], [3.0]])
    assert (state, [list(x) for x in outputs]) == (6.0, [[1.0, 2.0], [6.0]])
    assert jax.jit(lambda s: doubling().scan(s, [[1.0], [1.0]])[0])(jnp.ones(2))[0] == 7.0


def test_jit_traces_once_for_an_executor_and_takes_settings_as_arguments(executor):
    traces = []

    @fc.jit
    def scaled_sum(values, scale):
        traces.append(scale)
        scaled = fc.federated_computation(
            lambda x: fc.federated_sum(fc.federated_map(lambda x: x * scale, x))
        )
        return {"total": scaled(values)}

    values = fc.ClientValues(np.array([1.0, 2.0, 4.0]))
    assert [scaled_sum(values, scale=scale)["total"] for scale in (2.0, 3.0)] == [14.0, 21.0]
    assert len(traces) == (2 if isinstance(executor, fc.EagerExecutor) else 1)


def test_jit_lets_a_python_number_take_the_dtype_that_it_meets():
    assert fc.jit(jnp.multiply)(jnp.ones(2, jnp.bfloat16), 0.5).dtype == jnp.bfloat16


def test_jit_narrows_numbers_that_fit_and_refuses_others():
    add = fc.jit(jnp.add)
    assert add(np.int64(2), np.array([0.5])) == add(np.int32(2), np.float32([0.5])) == 2.5
    with pytest.raises(ValueError, match="does not fit in int32"):
        add(np.array([2**33 + 5]), 1)


def test_donating_a_state_spares_a_key_that_it_holds_twice_or_that_lives_elsewhere():
    step = fc.federated_computation(lambda s, x: (s, fc.federated_sum(x)))
    key, cohorts = jax.random.key(3), [fc.ClientValues([1.0])]
    (first, _), _ = step.scan((key, key), cohorts, donate=True)
    state, _ = step.scan((first, first), cohorts, donate=True)
    assert state[0] == state[1] == key
