import os
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import proclimits
import pytest

import fedjax_core as fc


def ragged(sizes, columns=None):
    sizes = np.asarray(sizes)
    columns = np.arange(sizes.sum(), dtype=np.float32) if columns is None else columns
    return fc.ClientValues.from_ragged(columns, np.cumsum(sizes) - sizes, sizes)


def test_chunks_of_16_spend_three_quarters_of_their_lane_steps_on_real_batches():
    steps = []

    def work(rows):
        def step(total, batch):
            jax.debug.callback(lambda mask: steps.append(mask.any()), batch[1])
            return total + batch[1].sum()

        return rows.batch(20).reduce(0, step)

    count = fc.federated_computation(lambda x: fc.federated_sum(fc.federated_map(work, x)))
    # The sizes of the `mlp` benchmark: log-normal, with a mean of 120.
    cohorts = np.ceil(73 * np.random.default_rng(0).lognormal(size=(4, 50))).astype(int)
    with fc.Executor(chunk_size=16, devices=1):
        totals = [count(ragged(sizes, np.zeros(20_000, np.float32))) for sizes in cohorts]
    jax.effects_barrier()
    assert totals == list(cohorts.sum(1))
    assert 0.75 <= np.ceil(cohorts / 20).sum() / len(steps) <= 1


@pytest.mark.parametrize(("chunk_size", "devices"), [(8, 1), (19, 2)])
@pytest.mark.slow
def test_narrowing_chunks_give_each_client_its_own_result(chunk_size, devices):
    def work(rows, rate, key):
        def step(carry, x):
            return carry[0] * rate + x, jax.random.fold_in(carry[1], 1)

        total, key = rows.reduce((0.0, key), step)
        # A second loop, of the user's own, that depends on the first.
        return jax.lax.fori_loop(0, rows.length % 3, lambda i, x: x + i, total), key

    @fc.federated_computation
    def run(rows, rates, key):
        return fc.federated_map(work, (rows, rates, fc.federated_broadcast(key)))

    random = np.random.default_rng(chunk_size)
    sizes, rates = random.geometric(0.2, 27) - 1, random.random(27, np.float32)
    with fc.Executor(chunk_size, devices):
        totals, keys = run(ragged(sizes), fc.ClientValues(rates), jax.random.key(0)).stacked
    rows = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
    expected = [
        np.polyval(x, rate) + (len(x) % 3 == 2) for x, rate in zip(rows, rates, strict=True)
    ]
    np.testing.assert_allclose(totals, expected, rtol=1e-5)
    chain = [jax.random.key(0)]
    for _ in range(sizes.max()):
        chain.append(jax.random.fold_in(chain[-1], 1))
    assert all(key == chain[size] for key, size in zip(keys, sizes, strict=True))


def test_jvp_and_vmap_pass_through_narrowing_chunks():
    @fc.federated_computation
    def total(rows, scale):
        def work(rows, scale):
            return rows.reduce(0.0, lambda total, x: total + scale * x)

        return fc.federated_sum(fc.federated_map(work, (rows, fc.federated_broadcast(scale))))

    def value_and_slope(scale):
        return jax.jvp(lambda scale: total(ragged(range(10)), scale), (scale,), (1.0,))

    with fc.Executor(chunk_size=8, devices=1):
        results = jax.vmap(value_and_slope)(jnp.array([1.0, 2.0]))
    np.testing.assert_array_equal(results, [[990, 1980], [990, 990]])  # The rows are 0 to 44.


def test_one_length_can_stand_for_all_clients(executor):
    rows = fc.ClientValues.from_ragged(np.arange(9.0), [6, 0, 3, 0], 3, mask=np.arange(4) < 3)
    sums = fc.federated_computation(lambda x: fc.federated_map(lambda s: s.reduce(0.0, jnp.add), x))
    assert list(sums(rows)) == [21, 3, 12]
    assert list(rows[2]) == [3, 4, 5]
    with pytest.raises(ValueError, match="past the end"):
        fc.ClientValues.from_ragged(np.arange(9.0), [7], 3)


def test_the_plan_shows_the_chosen_chunks():
    mean = fc.federated_computation(lambda x: fc.federated_mean(x))
    small, large = np.ones(40, np.float32), np.ones((40, 2**18), np.float32)
    assert mean.plan(fc.ClientValues(small))[:2] == (4, (10,))
    assert mean.plan(fc.ClientValues(large)).chunk_sizes == (1,)
    with fc.Executor(chunk_size=7, devices=2):
        assert mean.plan(fc.ClientValues(small))[:2] == (2, (7,))


def test_a_chunk_that_cannot_fit_is_refused_with_what_to_change():
    def work(x):
        return jnp.sort(jnp.arange(2**28) * x)[3]

    total = fc.federated_computation(lambda x: fc.federated_sum(fc.federated_map(work, x)))
    refused = pytest.raises(MemoryError, match=r"needs [\d,.]+ GiB.*chunk_size")
    with fc.Executor(chunk_size=2**13, devices=1), refused:
        total(fc.ClientValues(np.ones(2**13, np.float32)))


def test_a_program_must_fit_in_the_memory_of_its_container(monkeypatch):
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: types.SimpleNamespace(limit=2**20))
    assert fc.device_memory() == 2**20
    with pytest.raises(MemoryError, match="chunk_size"):
        fc.local_computation(lambda x: jnp.full(2**19, x))(1.0)


@pytest.mark.parametrize(("quota", "expected"), [(None, 6), (0.5, 1), (2.5, 3), (48.0, 6)])
def test_the_cores_in_use_follow_the_affinity_and_the_quota(quota, expected, monkeypatch):
    settings = {}
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64 if sys.platform == "linux" else 6)
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: quota)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    fc.use_cpu_cores()
    assert settings == {"jax_num_cpu_devices": expected}


def test_work_in_a_loop_that_nothing_reads_is_not_compiled():
    def work(rows, key):
        def step(total, x):
            jax.random.uniform(jax.random.fold_in(unused, x.astype(int)))
            return total + x

        unused = jax.random.fold_in(key, 1)
        return rows.reduce(0.0, step)

    @fc.federated_computation
    def total(rows, key):
        return fc.federated_sum(fc.federated_map(work, (rows, fc.federated_split_key(key))))

    arguments = ragged([3, 1]), jax.random.key(0)
    assert "threefry" not in jax.jit(total).lower(*arguments).as_text()
    assert total(*arguments) == 0 + 1 + 2 + 3


def test_the_gradient_of_a_layer_with_few_outputs_is_right(executor):
    random = np.random.default_rng(0)
    x, g = random.integers(-3, 4, (3, 5, 130)), random.integers(-3, 4, (3, 5, 4))

    def gradient(x, g):
        return jax.grad(lambda w: jnp.sum((x @ w) * g))(jnp.zeros((130, 4)))

    total = fc.federated_computation(lambda *a: fc.federated_sum(fc.federated_map(gradient, a)))
    result = total(*(fc.ClientValues(a.astype(np.float32)) for a in (x, g)))
    np.testing.assert_array_equal(result, np.einsum("cbi,cbo->io", x, g))


def test_a_change_of_matmul_precision_is_not_ignored():
    square = fc.local_computation(lambda x: x @ x, "float32[2,2]")
    assert "HIGHEST" not in jax.jit(square).lower(np.eye(2, dtype="f")).as_text()
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in jax.jit(square).lower(np.eye(2, dtype="f")).as_text()
