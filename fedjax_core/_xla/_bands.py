"""Convolutions with few channels, as convolutions of fewer and wider pixels.

A matrix product with a handful of columns leaves most of a vector register idle, and its patches
are gathered in short runs. So several neighbours in a row of the result become the channels of one
pixel. They share one wider patch, and the kernel becomes a band of shifted copies of itself.

The band's zeros multiply the whole patch, so a NaN or an infinity also reaches those neighbours.
"""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._patches import (
    Geometry,
    Method,
    gather_and_accumulate,
    gather_and_multiply,
    multiply_and_scatter,
)

# Products are computed for this many columns at a time, and twice as many take no longer.
_VECTOR = 16
# Measured costs, in multiplications within a product.
_NUMBER_COST = 32  # To move one number of a patch.
_RUN_COST = 80  # To start a run of them.
_BAND_COST = 64  # To make one number of the band.
_MOST_COLUMNS = 128


def by_bands(method: Method, geometry: Geometry, batch: int, inputs: int, outputs: int) -> Method:
    """One of the methods of `_patches`, on wider pixels if that is cheaper."""
    # These are named as in the forward pass. Its dilations must be 1.
    g = geometry
    if method is gather_and_accumulate:
        banded, batch, inputs = _kernel_gradient, inputs, batch
        settings = g.window, g.result_size, g.window_dilation, g.strides * g.image_dilation
    elif method is gather_and_multiply:
        banded = _forward
        settings = g.result_size, g.window, g.strides, g.window_dilation * g.image_dilation
    else:
        banded, inputs, outputs = _image_gradient, outputs, inputs
        settings = g.size, g.window, g.image_dilation, g.window_dilation * g.strides
    if not len(g.window):
        return method
    length, window, stride, dilation = (int(setting[-1]) for setting in settings)
    pixels = batch * settings[0].prod()

    def cost(count: int) -> float:
        columns = max(-(-count * outputs // _VECTOR), 2) * _VECTOR
        run = (window + (count - 1) * stride) * inputs
        band = run * count * outputs * _BAND_COST if count > 1 else 0
        return (run * (columns + _NUMBER_COST) + _RUN_COST) * pixels / count + band

    counts = [n for n in range(1, _MOST_COLUMNS // outputs + 1) if length % n == 0]
    count = min(counts, key=cost, default=1)
    return functools.partial(banded, count) if count > 1 and dilation == 1 else method


def _forward(count: int, g: Geometry, images: Array, kernel: Array) -> Array:
    places = _places(count, g.window[-1], g.strides[-1])
    band = _select("wjk,...kio->...wijo", places, kernel)
    wider = _with_last(g, window=len(places), strides=count * g.strides[-1])
    out = gather_and_multiply(wider, images, lax.collapse(band, -2))
    return out.reshape(len(images), *g.result_size, -1)


def _image_gradient(count: int, g: Geometry, images: Array, kernel: Array) -> Array:
    places = _places(count, g.window[-1], g.image_dilation[-1])[:, ::-1]
    band = _select("wjk,...kio->...wjio", places, kernel)
    growth = len(places) - g.window[-1]
    wider = _with_last(
        g,
        size=g.size[-1] // count,
        window=len(places),
        image_dilation=count * g.image_dilation[-1],
        low=g.low[-1] + growth,
        high=g.high[-1] + growth,
    )
    return multiply_and_scatter(wider, _widened(images, count), lax.collapse(band, -3, -1))


def _kernel_gradient(count: int, g: Geometry, images: Array, kernel: Array) -> Array:
    places = _places(count, g.result_size[-1], g.window_dilation[-1])
    wider = _with_last(
        g, window=g.window[-1] // count, window_dilation=count * g.window_dilation[-1]
    )
    band = gather_and_accumulate(wider, images, _widened(kernel, count))
    return _select("wjk,...wijo->...kio", places, band.reshape(*band.shape[:-1], count, -1))


def _places(count: int, window: int, stride: int) -> np.ndarray:
    """Whether place `w` of the wider window is place `k` of pixel `j`'s, at `[w, j, k]`."""
    w, j, k = np.indices((window + (count - 1) * stride, count, window))
    return w == j * stride + k


def _select(subscripts: str, places: np.ndarray, x: Array) -> Array:
    return jnp.einsum(subscripts, places.astype(x.dtype), x, precision=lax.Precision.HIGHEST)


def _widened(images: Array, count: int) -> Array:
    return images.reshape(*images.shape[:-2], -1, count * images.shape[-1])


def _with_last(geometry: Geometry, **settings: int) -> Geometry:
    """Replaces these settings for the last axis."""
    changed = {name: np.append(getattr(geometry, name)[:-1], x) for name, x in settings.items()}
    return dataclasses.replace(geometry, **changed)
