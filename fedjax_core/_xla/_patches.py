"""Reads and writes the patches of a batch of images, one cache-sized block of them at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._unfused import unfused

# A block should stay in the cache, yet have enough patches to repay reading the kernel once more.
_BLOCK_ELEMENTS = 2**19
_MIN_BLOCK_PATCHES = 256
_MAX_BLOCK_ELEMENTS = 2**22


class Patches:
    """A regular grid of patches over images of shape `[batch, *space, channels]`.

    The images are passed flattened to one axis, and a patch is named by its corner: the index of
    its first element. XLA gathers runs of a flat array three times faster than it joins slices.
    """

    def __init__(
        self,
        shape: Sequence[int],
        counts: np.ndarray,
        strides: np.ndarray,
        window: np.ndarray,
        dilation: np.ndarray,
    ) -> None:
        rank = len(window)
        if math.prod(shape) > np.iinfo(np.int32).max:
            raise ValueError(
                f"A convolution on a CPU can hold fewer than 2**31 numbers in its images, but one "
                f"needs shape {tuple(map(int, shape))}. Use a smaller batch or chunk_size."
            )
        pitches = np.array([math.prod(shape[axis + 1 :]) for axis in range(rank + 1)])
        self._corner_grid = ([shape[0], *counts], pitches * [1, *strides])
        # Undilated neighbours on the last axis are adjacent in memory, so they move as one run.
        outer = rank - 1 if rank and dilation[-1] == 1 else rank
        self._run_grid = (window[:outer], (pitches[1:] * dilation)[:outer])
        self._run_length = int(window[outer:].prod() * pitches[-1])
        self._patch_elements = int(window.prod() * pitches[-1])

    def gather(self, flat: Array, corners: Array) -> Array:
        """Returns `[len(corners), window * channels]`."""

        def read(flat: Array, starts: Array) -> Array:
            axes = lax.GatherDimensionNumbers((1,), (), (0,))
            return lax.gather(flat, starts, axes, (self._run_length,), mode="promise_in_bounds")

        runs = unfused(read, flat, self._run_starts(corners))
        return runs.reshape(len(corners), -1)

    def add(self, flat: Array, corners: Array, patches: Array) -> Array:
        """Adds `patches`, laid out as `gather` returns them, to the images."""
        axes = lax.ScatterDimensionNumbers((1,), (), (0,))
        runs = patches.reshape(-1, self._run_length)
        return lax.scatter_add(
            flat, self._run_starts(corners), runs, axes, mode="promise_in_bounds"
        )

    def scan(self, step: Callable[..., tuple[Any, Any]], carry: Any, *rows: Array) -> Any:
        """Like `lax.scan` with `step(carry, corners, *rows)`, over blocks of one row a patch."""
        arrays = [_grid_offsets(*self._corner_grid), *rows]
        count = len(arrays[0])
        size = self._block_size(count)
        if size == count:
            return step(carry, *arrays)
        whole = count - count % size
        blocks = [x[:whole].reshape(-1, size, *x.shape[1:]) for x in arrays]
        carry, out = lax.scan(lambda carry, block: step(carry, *block), carry, blocks)
        out = jax.tree.map(lambda x: lax.collapse(x, 0, 2), out)
        if whole < count:
            carry, rest = step(carry, *(x[whole:] for x in arrays))
            out = jax.tree.map(lambda *parts: jnp.concatenate(parts), out, rest)
        return carry, out

    def _block_size(self, count: int) -> int:
        target = max(_BLOCK_ELEMENTS // self._patch_elements, _MIN_BLOCK_PATCHES)
        target = max(min(target, _MAX_BLOCK_ELEMENTS // self._patch_elements), 1)
        if count <= 2 * target:
            return count
        # A size that divides the count saves a short last block, and the copies around it.
        divisors = [size for size in range(target // 2 + 1, 2 * target) if count % size == 0]
        return min(divisors, key=lambda size: abs(size - target), default=target)

    def _run_starts(self, corners: Array) -> Array:
        return (corners[:, None] + _grid_offsets(*self._run_grid)[None]).reshape(-1, 1)


def _grid_offsets(counts: Iterable[int], steps: Iterable[int]) -> Array:
    offsets = jnp.zeros(1, np.int32)
    for count, step in zip(counts, steps, strict=True):
        offsets = (offsets[:, None] + jnp.arange(count, dtype=np.int32)[None] * int(step)).ravel()
    return offsets
