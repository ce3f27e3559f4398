"""A small run that the tests of checkpoints and logs share, so that it compiles once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fedjax_core as fc
from fedjax_core import aggregators, learning

ONE_DEVICE = fc.Executor(devices=1)
# Client `i` holds 2**i examples, so a round's count of examples spells its cohort.
OWNERS = np.repeat(np.arange(5), 2 ** np.arange(5))


def dataset(y=None):
    x = np.stack([np.arange(31) % 3 - 1, np.arange(31) % 4 / 4], axis=1)
    y = x @ [1, -2] + OWNERS / 8 if y is None else y
    return learning.data.FederatedDataset.from_arrays({"x": x, "y": y}, OWNERS)


def regression(penalty=jnp.square, start=0.0, eval_penalty=None):
    def loss(penalty):
        return lambda weights, batch, mask, key: penalty(batch["x"] @ weights["w"] - batch["y"])

    evaluation = eval_penalty and loss(eval_penalty)
    return learning.Model(lambda key: {"w": jnp.full(2, start)}, loss(penalty), evaluation)


TRAIN, MODEL = dataset(), regression()


def fed_avg(model=MODEL, rate=0.1, server=None, **settings):
    return learning.fed_avg(model, optax.sgd(rate), server, **{"shuffle": False, **settings})


@functools.cache
def plain():
    return fed_avg()


@functools.cache
def private_fed_adam(noise_multiplier=1.5):
    """Its state has two moments, an adaptive clip and a key for noise."""
    noisy = aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
        noise_multiplier, 2, clipped_count_stddev=2.0
    )
    return fed_avg(server=optax.adam(0.1), aggregator=noisy)


def simulate(rounds, process=None, train=TRAIN, **settings):
    defaults = {"clients_per_round": 2, "progress": False, "executor": ONE_DEVICE}
    return learning.simulate(process or plain(), train, rounds=rounds, **defaults | settings)


def bits(state):
    def as_bytes(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()

    return [as_bytes(leaf) for leaf in jax.tree.leaves(state)]


def assert_same_run(run, unbroken):
    assert run.history == unbroken.history
    assert jax.tree.structure(run.state) == jax.tree.structure(unbroken.state)
    assert bits(run.state) == bits(unbroken.state)
    assert run.cohorts == unbroken.cohorts
    assert run.privacy == unbroken.privacy


def contents(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
