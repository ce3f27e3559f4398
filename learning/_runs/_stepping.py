"""Runs a block of rounds."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import fedjax_core as fc

from .._round._compose import LearningProcess


def advance(
    process: LearningProcess, state: Any, cohorts: Sequence[fc.ClientValues]
) -> tuple[Any, Iterable[Any]]:
    """Starts a round for each cohort, and gives the last state and each round's metrics.

    The caller must not use `state` again. It reads the metrics once, after it has started the next
    block. Blocks follow the clock, so no bit of the result may depend on where they begin and end.
    """
    return process.next.scan(state, cohorts, donate=True)


@jax.jit
def copy_of(state: Any) -> Any:
    """A state that outlives the next block. `jax.device_put` would share the buffers of keys."""
    return jax.tree.map(jnp.copy, state)
