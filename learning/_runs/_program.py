"""Identifies a function by what JAX traces, whatever its names and its source look like."""

from collections.abc import Callable
from typing import Any

import jax

import fedjax_core as fc
from fedjax_core._xla._digest import Digest, digest, without_addresses

__all__ = ["trace_program", "without_addresses"]


def trace_program(function: Callable[..., Any], *arguments: Any) -> Digest:
    """Traces `function` for one device, so that the answer is the same under every executor."""
    with fc.Executor(chunk_size=1, devices=1):
        return digest(jax.make_jaxpr(lambda *inputs: function(*inputs))(*arguments))
