"""Where clients run, and how many together."""

from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from ._accumulators import AXIS
from ._memory import free_memory

# On a CPU a chunk should stay in the cache. Elsewhere it takes a share of the free memory.
_CPU_CHUNK_BYTES = 2**20
_FREE_MEMORY_SHARE = 0.5
_MAX_WIDTH = 4096
_NARROWEST_TO_NARROW = 8
# Below this, launching a step takes longer than running it, so idle lanes cost nothing.
_BYTES_THAT_FILL_AN_ACCELERATOR = 2**27


class Schedule(NamedTuple):
    """How an executor wants clients to be run. A process's devices are adjacent."""

    devices: tuple[Any, ...]
    chunk_size: int | None
    differentiable: bool

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.devices, (AXIS,))

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def local_devices(self) -> tuple[Any, ...]:
        return tuple(d for d in self.devices if d.process_index == jax.process_index())

    def width(self, lane_bytes: int, is_ragged: bool, per_device: int) -> int:
        """The clients in a chunk."""
        if self.chunk_size is not None:
            return self.chunk_size
        if self.is_cpu:
            # A CPU has no idle units to fill, and each lane's own weights would leave the cache.
            budget = 0 if is_ragged else _CPU_CHUNK_BYTES
        else:
            budget = int(free_memory(self.devices) * _FREE_MEMORY_SHARE)
        widest = max(1, min(budget // max(lane_bytes, 1), _MAX_WIDTH))
        return -(-per_device // -(-per_device // widest))  # As narrow as the same trips allow.

    def narrower(self, width: int, lane_bytes: int) -> list[int]:
        """The widths at which a chunk's ragged loops go on. Each compiles the step again."""
        is_busy = self.is_cpu or width * lane_bytes >= _BYTES_THAT_FILL_AN_ACCELERATOR
        return [-(-width // 2), -(-width // 8)] if is_busy and width >= _NARROWEST_TO_NARROW else []
