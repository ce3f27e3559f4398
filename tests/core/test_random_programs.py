"""The compiled executor against the eager one, on random programs."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc
from support import assert_matches, plain

STRUCT = "<a=float32[2],b=float32>"


def blend(x, y):
    return {"a": jnp.tanh(x["a"] + y["b"]), "b": jnp.sin(x["b"]) * y["a"][0]}


def scan_rows(rows, x):
    def step(state, batch):
        values, mask = batch
        return blend(state, {"a": state["a"], "b": jnp.sum(values * mask)})

    return rows.batch(2).reduce(dict(x), step)


def jitter(x, key):
    return jax.tree.map(lambda leaf: leaf + jax.random.uniform(key, leaf.shape), x)


def fold_collected(collected, start):
    return collected.reduce(dict(start), blend)


def add(x, y):
    return {name: x[name] + y[name] for name in x}


def random_program(seed):
    """Values of one struct type pile up at the clients and the server, made from earlier ones."""

    def program(state, value, data, key):
        rng = random.Random(seed)
        server, clients, sequences = [state], [value], [data]
        keys = fc.federated_split_key(key)

        def pick(pool):
            return pool[-1] if rng.random() < 0.5 else rng.choice(pool)

        def broadcast():
            return fc.federated_broadcast(pick(server))

        client_steps = [
            lambda: fc.federated_map(blend, (pick(clients), broadcast())),
            lambda: fc.federated_map(blend, (broadcast(), broadcast())),
            lambda: fc.federated_map(scan_rows, (pick(sequences), pick(clients))),
            lambda: fc.federated_map(jitter, (pick(clients), keys)),
            lambda: pick(clients) * pick(clients).b - broadcast(),
        ]
        sequence_steps = [
            lambda: fc.federated_map(lambda s, k: s.shuffle(k), (pick(sequences), keys)),
            lambda: fc.federated_map(lambda s: s.repeat(2).take(5), pick(sequences)),
            lambda: fc.federated_map(
                lambda s, x: s.map(lambda row: row * x["b"]), (pick(sequences), pick(clients))
            ),
        ]
        zero = fc.constant(0, STRUCT)
        server_steps = [
            lambda x: fc.federated_sum(x),
            lambda x: fc.federated_mean(x),
            lambda x: fc.federated_mean(x, abs(pick(clients).b) + 1),
            lambda x: fc.federated_max(x) - fc.federated_min(x),
            lambda x: fc.federated_aggregate(x, zero, add, add, lambda total: total),
            lambda x: fc.federated_reduce(x, pick(server), blend),
            lambda x: fc.federated_map(fold_collected, (fc.federated_collect(x), pick(server))),
        ]
        for _ in range(3):
            clients.append(
                fc.federated_map(blend, (pick(clients), fc.federated_broadcast(server[-1])))
            )
            sequences.append(rng.choice(sequence_steps)())
            clients += [step() for step in rng.sample(client_steps, 2)]
            server.append(fc.federated_map(blend, (rng.choice(server_steps)(clients[-1]), state)))
        return server[-1], pick(clients), pick(sequences), fc.sequence_sum(sequences[-1])

    types = f"{STRUCT}@SERVER", f"{{{STRUCT}}}@CLIENTS", "{float32*}@CLIENTS", "key<fry>@SERVER"
    return fc.federated_computation(program, *types)


def random_arguments(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.integers(5, 11))
    mask = rng.permutation(capacity) < rng.integers(3, capacity) if seed % 3 else None
    cohort = {"ids": rng.permutation(50)[:capacity], "mask": mask}
    poison = 0 if mask is None else np.where(mask, 0, np.nan)
    value = {"a": rng.normal(size=(capacity, 2)), "b": rng.normal(size=capacity) + poison}
    lengths = rng.permutation([0, 1, *rng.integers(0, 7, capacity - 2)])
    starts = np.cumsum(lengths) - lengths
    return (
        {"a": rng.normal(size=2), "b": rng.normal()},
        fc.ClientValues(value, **cohort),
        fc.ClientValues.from_ragged(rng.normal(size=64), starts, lengths, max_length=6, **cohort),
        jax.random.key(seed),
    )


# Chunk sizes and device counts. PROGRAMS=64 in the environment tries each pairing four times.
SCHEDULES = [
    (size, (i + shift) % 4 + 1) for shift in (3, 0, 1, 2) for i, size in enumerate([1, 2, 3, 100])
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 4))))
@pytest.mark.slow
def test_a_compiled_program_equals_the_eager_one(seed):
    program, arguments = random_program(seed), random_arguments(seed)
    expected = plain(program.with_executor(fc.EagerExecutor())(*arguments))
    assert np.isfinite(jax.tree.leaves(expected)).all()
    chunk_size, devices = SCHEDULES[seed % len(SCHEDULES)]
    with fc.Executor(chunk_size, devices, differentiable=seed % 5 == 0):
        assert_matches(program(*arguments), expected, tolerance=1e-4)
