"""Sets up JAX for a command: its devices, its compilation cache, and any other processes."""

import argparse
import os
from pathlib import Path

import jax

import fedjax_core as fc

from ._flags import integer

_HEARTBEAT_SECONDS = 30
_JOIN_SECONDS = 300
# Smaller programs compile about as fast as they load.
_LEAST_CACHED_SECONDS = 0.1
_FLAGS = "coordinator", "num_processes", "process_id"


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the same command once in each process.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num-processes", type=integer(1), metavar="N", help="how many there are")
    group.add_argument("--process-id", type=integer(0), metavar="I", help="this one, from 0")


def launch(settings: argparse.Namespace) -> None:
    """Takes the flags of `add_host_flags` out of `settings`, since they do not define a run."""
    coordinator, count, index = (vars(settings).pop(name, None) for name in _FLAGS)
    if jax.config.values["jax_num_cpu_devices"] < 1:  # Otherwise JAX_NUM_CPU_DEVICES has chosen.
        fc.use_cpu_cores()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "fedjax-core" / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_CACHED_SECONDS)
    if (coordinator, count, index) != (None, None, None):
        _join(coordinator, count, index)


def _join(coordinator: str | None, count: int | None, index: int | None) -> None:
    if coordinator is None or count is None or index is None:
        raise ValueError("--coordinator, --num-processes and --process-id go together.")
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(f"--coordinator must be HOST:PORT, but got {coordinator!r}.")
    if index >= count:
        raise ValueError(f"--process-id is {index}, but the {count} processes count from 0.")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,  # By default it listens on every interface.
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_HEARTBEAT_SECONDS,
    )
