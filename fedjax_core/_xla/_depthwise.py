"""Convolutions with one channel a group, as elementwise products of shifted images."""

import functools

import numpy as np
from jax import Array, lax

from ._convolution_geometry import Geometry
from ._unfused import unfused

# XLA vectorises a written-out sum far better than a reduction, but the program grows with it.
MAX_WRITTEN_TERMS = 49


def convolve_depthwise(geometry: Geometry, images: Array, kernel: Array) -> Array:
    """Takes images `[batch, *space, groups]` and a small kernel `[*window, groups]`."""
    padded = geometry.pad(images)
    span = (geometry.result_size - 1) * geometry.strides + 1

    def term(place: tuple[int, ...]) -> Array:
        start = np.array(place, int) * geometry.window_dilation
        shifted = padded[:, *map(slice, start, start + span, geometry.strides)]
        return shifted * lax.broadcast(kernel[place], shifted.shape[:-1])

    return functools.reduce(lax.add, map(term, np.ndindex(*geometry.window)))


def correlate_depthwise(geometry: Geometry, images: Array, kernels: Array) -> Array:
    """A depthwise kernel's gradient: `[*result, groups]`, summed over both operands' first axis."""
    padded = geometry.pad(images)
    sizes = (len(images), *geometry.window_span, images.shape[-1])
    terms = max(n for n in range(1, MAX_WRITTEN_TERMS + 1) if len(images) % n == 0)

    def partial_sums(padded: Array, kernels: Array, start: Array) -> Array:
        shifted = lax.dynamic_slice(padded, list(start), sizes, allow_negative_indices=False)
        shifted = lax.slice(shifted, [0] * len(sizes), sizes, (1, *geometry.window_dilation, 1))
        step = len(images) // terms
        parts = (slice(first, first + step) for first in range(0, len(images), step))
        return functools.reduce(lax.add, (shifted[part] * kernels[part] for part in parts))

    def total_at(start: Array) -> Array:
        sums = unfused(partial_sums, padded, kernels, start)
        return lax.collapse(sums, 0, -1).sum(0, images.dtype)

    places = np.ndindex(*geometry.result_size)
    starts = np.array([(0, *(place * geometry.strides), 0) for place in places], np.int32)
    return lax.map(total_at, starts).reshape(*geometry.result_size, -1)
