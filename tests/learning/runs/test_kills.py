"""A process that is killed at random moments ends with the bits of an unbroken run.

`KILLS=40 pytest tests/learning/runs/test_kills.py` is the long version.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import OrderedDict

import jax
import optax
import pytest
from run_support import MODEL, TRAIN, assert_same_run, private_fed_adam, simulate

import fedjax_core as fc
from fedjax_core import aggregators, learning

KILLS = int(os.environ.get("KILLS", 0))


def noisy_scaffold():
    """SCAFFOLD refuses a private aggregator, so this one adds noise and claims no privacy."""

    def noised(result, key):
        key, draw = jax.random.split(key)
        return {"w": result["w"] + 0.01 * jax.random.normal(draw, (2,))}, key

    def step(process, state, *values):
        inner, result, measured = process.next(state.inner, *values)
        result, key = fc.federated_map(noised, (result, state.key))
        return fc.MeasuredProcessOutput(OrderedDict(inner=inner, key=key), result, measured)

    def initialize(process):
        key = fc.federated_eval(lambda: jax.random.key(0), fc.SERVER)
        return OrderedDict(inner=process.initialize(), key=key)

    clip = aggregators.PrivateQuantileEstimationProcess.no_noise(0.1, 0.5, 0.2)
    clipped = aggregators.clipping_factory(clip, aggregators.MeanFactory())
    noisy = aggregators.wrap(clipped, step, initialize=initialize)
    return learning.scaffold(
        MODEL, optax.sgd(0.1), optax.adam(0.01), shuffle=bool(KILLS), aggregator=noisy
    )


RUNS = {
    "scaffold": lambda: {"process": noisy_scaffold(), "checkpoint_every": 1},
    "private": lambda: {
        "process": private_fed_adam(),
        "client_dropout": 0.2,
        "delta": 1e-5,
        "checkpoint_every": 7,
    },
}


def settings_of(name, folder):
    shared = {"eval_data": TRAIN, "eval_every": 5, "checkpoint_dir": folder, "log_dir": folder}
    return shared | RUNS[name]()


def logged_rounds(folder):
    path = folder / "history.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.parametrize("name", RUNS if KILLS else ["scaffold"])
@pytest.mark.slow
def test_a_run_that_is_killed_and_restarted_ends_with_the_same_bits(name, tmp_path):
    folder, chance = tmp_path / "run", random.Random(0)
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    } | os.environ
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    for kill in range(KILLS or 2):
        before, environment["PYTHONHASHSEED"] = logged_rounds(folder), str(kill)
        with subprocess.Popen([sys.executable, __file__, name, folder], env=environment) as child:
            try:
                while logged_rounds(folder) <= before + 1:
                    assert child.poll() is None
                    time.sleep(0.01)
                time.sleep(chance.uniform(0, 0.2))
                if kill == 0:
                    with pytest.raises(OSError, match="Another run is using"):
                        simulate(1, checkpoint_dir=folder)
            finally:
                child.kill()

    rounds, settings = logged_rounds(folder) + 9, settings_of(name, folder)
    resumed = simulate(rounds, **settings)

    unsaved = dict.fromkeys(["checkpoint_dir", "checkpoint_every", "log_dir"])
    assert_same_run(resumed, simulate(rounds, **settings | unsaved))
    lines = (folder / "history.jsonl").read_text().splitlines()
    assert [json.loads(line)["round"] for line in lines] == list(range(1, rounds + 1))
    assert not list(folder.glob(".*"))


if __name__ == "__main__":
    simulate(10**6, **settings_of(*sys.argv[1:]))
