"""How much memory the devices have, and what to do when it is not enough."""

from collections.abc import Sequence
from typing import Any

import jax

from .._util._machine import host_memory

ADVICE = (
    "Run fewer clients together, with fc.Executor(chunk_size=...), or use smaller batches. If the "
    "computation holds a value for every client, as a median does, use a smaller cohort."
)


def device_memory(device: Any = None) -> int:
    """The bytes that a device can hold: by default the first. CPU devices share the host's.

    In a container, the host's memory is the container's limit.
    """
    stats = (jax.local_devices()[0] if device is None else device).memory_stats() or {}
    return stats.get("bytes_limit") or host_memory()


def free_memory(devices: Sequence[Any]) -> int:
    """What each device has free, down to a power of two so that a rerun chooses the same."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    free = min(map(device_memory, local))
    # Processes must compile one program, and only the total is the same for all of them.
    if len(local) == len(devices):
        free -= max((device.memory_stats() or {}).get("bytes_in_use", 0) for device in local)
    return 1 << max(free, 1).bit_length() - 1


def check_fits(name: str, needed: int, devices: Sequence[Any]) -> None:
    """Refuses a program that cannot fit. On a CPU the system would end the process unexplained."""
    shared_by = len(devices) if devices[0].platform == "cpu" else 1
    available = device_memory(devices[0]) // shared_by
    if needed > available:
        raise MemoryError(
            f"`{name}` needs {needed / 2**30:,.1f} GiB on each device, but each has "
            f"{available / 2**30:,.1f} GiB. {ADVICE}"
        )
