"""Hashes that tell whether a saved run is the one that is asked for."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._runs._leaves import is_key
from .._runs._program import trace_program


def program_digest(function: Callable[..., Any], *arguments: Any) -> str | None:
    """Covers all that it computes, or is `None` if it calls out to code that JAX cannot see."""
    program = trace_program(function, *arguments)
    return None if program.calls_python else program.digest


def values_digest(tree: Any) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
