"""Which device runs a client cannot be seen in any result, so these tests look inside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fedjax_core._execution._schedule import assign
from fedjax_core._xla._jaxprs import trace
from fedjax_core._xla._loops import step_counter


def slots_by_device(capacity, mask, costs, width, devices):
    plan = assign(capacity, mask, None if costs is None else jnp.array(costs), width, devices)

    def live_slots(device, trip):
        slots, live = plan.lanes(device, jnp.int32(trip))
        return (slots if live is None else slots[live]).tolist()

    return [[live_slots(d, t) for t in range(int(plan.trips(d)))] for d in range(devices)]


@pytest.mark.parametrize("costs", [None, [5] * 16])
@pytest.mark.slow
def test_thirteen_clients_keep_four_devices_busy(costs):
    chunks = slots_by_device(16, jnp.arange(16) < 13, costs, 1, 4)
    assert sorted(map(len, chunks)) == [3, 3, 3, 4]
    assert sorted(slot for device in chunks for (slot,) in device) == list(range(13))


def test_a_large_client_gets_a_device_to_itself():
    assert slots_by_device(5, None, [30, 20, 400, 40, 10], 1, 2) == [[[2]], [[3], [0], [1], [4]]]


def test_similar_lengths_share_a_chunk_and_empty_chunks_are_skipped():
    mask = np.array([1, 1, 0, 1, 1, 0, 0, 0], bool)
    assert slots_by_device(8, mask, [1, 90, 500, 2, 80, 0, 0, 0], 2, 1) == [[[1, 4], [3, 0]]]


def test_a_client_costs_the_steps_of_its_loops_unless_counting_them_is_the_work():
    sizes = jnp.array([9, 1, 4])

    def two_loops(slot):
        first = jax.lax.fori_loop(0, 2 * sizes[slot], lambda i, x: x + i, 0)
        return jax.lax.fori_loop(2, sizes[slot], lambda i, x: x + i, first)

    def second_depends_on_first(slot):
        return jax.lax.fori_loop(0, two_loops(slot), lambda i, x: x + i, 0)

    assert list(jax.vmap(step_counter(trace(two_loops, 0)))(jnp.arange(3))) == [25, 2, 10]
    assert step_counter(trace(second_depends_on_first, 0)) is None
