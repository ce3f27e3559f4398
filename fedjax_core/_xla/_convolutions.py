"""Makes convolutions, and their gradients, fast inside loops on a CPU.

XLA gives a convolution a layout that its fast kernels accept only outside loops, and a round is
all loops. So each convolution is computed here from operations that are fast anywhere.

The shapes decide the method: `_winograd` for 3 x 3 windows with many channels, `_bands` for few
output channels, `_depthwise` for one channel a group, and otherwise `_patches`. The first two serve
only sums in float32, and are left out under `precision="highest"`. Other groups run one after
another.

With any method, an infinite or NaN weight that meets only padding, or the holes of a dilated image,
may or may not give NaN. Clients that are mapped together pay for transposes around each
convolution, so a chunk of one client is the fastest.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import primitives

from ._bands import by_bands
from ._depthwise import convolve_depthwise, is_depthwise
from ._patches import (
    Geometry,
    Method,
    channels_last,
    contract,
    every,
    gather_and_accumulate,
    gather_and_multiply,
    multiply_and_scatter,
    to_layout,
)
from ._winograd import by_tiles

# Measured costs of moving one number, in multiplications within a matrix product.
_GATHER_COST = 16
_SCATTER_COST = 16
_TRANSPOSE_COST = 100
_SMALL_GROUPS = 2**18


def convolve(lhs: Array, rhs: Array, **params: Any) -> Array:
    """Computes `conv_general_dilated`, given that primitive's parameters."""
    original = functools.partial(primitives.conv_general_dilated_p.bind, **params)
    if not jnp.issubdtype(lhs.dtype, jnp.number):
        return original(lhs, rhs)
    if is_depthwise(lhs, rhs, params):
        return convolve_depthwise(lhs, rhs, **params)

    result = jax.eval_shape(original, lhs, rhs)
    # Sums in half precision would round at every block.
    narrow = jnp.issubdtype(result.dtype, jnp.floating) and result.dtype.itemsize < 4
    dtype = np.float32 if narrow else result.dtype
    lhs_spec, rhs_spec, _ = layouts = params["dimension_numbers"]
    images, kernels, geometry = channels_last(lhs.astype(dtype), rhs.astype(dtype), params)
    batch_groups, feature_groups = params["batch_group_count"], params["feature_group_count"]
    groups = batch_groups * feature_groups
    batch = len(images) // batch_groups
    inputs, outputs = kernels.shape[-2], kernels.shape[-1] // groups
    method = choose_method(geometry, batch, inputs, outputs, lhs_spec, rhs_spec)
    is_plain = dtype != np.float32 or lax.Precision.HIGHEST in jax.tree.leaves(params["precision"])
    fastest = _refine(method, geometry, layouts, (batch, inputs, outputs), is_plain)

    if method is gather_and_accumulate:
        images, kernels = images.swapaxes(0, -1), jnp.moveaxis(kernels, -2, 0)
        out = _map_groups(
            fastest, geometry, images, kernels, groups, feature_groups > 1, is_gradient=True
        )
        out = jnp.moveaxis(out, len(geometry.size), 0)
    else:
        out = _map_groups(fastest, geometry, images, kernels, groups, batch_groups > 1)
    out = out.reshape(batch, *geometry.result_size, groups * outputs).astype(result.dtype)
    return to_layout(out, params)


def choose_method(
    geometry: Geometry,
    batch: int,
    inputs: int,
    outputs: int,
    lhs_spec: Sequence[int],
    rhs_spec: Sequence[int],
) -> Method:
    # JAX writes a kernel's gradient with the batch and channel axes exchanged. For small images
    # that is a better sign of one than the size of the window.
    bias = 16 if lhs_spec[0] > lhs_spec[1] else 1 / 16
    if geometry.window.prod() * bias > geometry.result_size.prod():
        return gather_and_accumulate

    gathering = batch * math.prod(geometry.result_size) * inputs * (outputs + _GATHER_COST)
    scattering = batch * math.prod(geometry.size) * outputs * (inputs + _SCATTER_COST)
    # Gathering wants a kernel's output channels innermost, and scattering its input channels.
    innermost = len(rhs_spec) - 1
    gathering += _TRANSPOSE_COST * inputs * outputs * (rhs_spec[0] != innermost)
    scattering += _TRANSPOSE_COST * inputs * outputs * (rhs_spec[1] != innermost)
    return multiply_and_scatter if scattering < gathering else gather_and_multiply


def _refine(
    method: Method, geometry: Geometry, layouts: Any, sizes: tuple[int, int, int], plain: bool
) -> Method:
    """A faster method with the same operands, or `method`. If `plain`, it has the same terms."""
    if method is not gather_and_accumulate and geometry.window.prod() == 1:
        return _pointwise
    if method is gather_and_accumulate and geometry.result_size.prod() == 1:
        return _pointwise_gradient
    if plain:
        return method
    return by_tiles(method, geometry, layouts, *sizes) or by_bands(method, geometry, *sizes)


def _pointwise(geometry: Geometry, images: Array, kernel: Array) -> Array:
    """With a window of one pixel, the pixels are the patches."""

    def multiply(x: Array) -> Array:
        return contract(x, x.ndim - 1, lax.collapse(kernel, 0, -1), 0)

    if geometry.image_dilation.prod() > 1:
        return every(geometry.strides, geometry.pad(multiply(images)))
    return multiply(every(geometry.strides, geometry.pad(images)))


def _pointwise_gradient(geometry: Geometry, images: Array, kernel: Array) -> Array:
    pixels = every(geometry.window_dilation, geometry.pad(images))[:, *map(slice, geometry.window)]
    total = contract(lax.collapse(pixels, 0, -1), 0, lax.collapse(kernel, 0, -1), 0)
    return total.reshape(*geometry.result_size, *total.shape)


def _map_groups(
    method: Method,
    geometry: Geometry,
    images: Array,
    kernels: Array,
    groups: int,
    leading: bool,
    is_gradient: bool = False,
) -> Array:
    """Runs the groups in turn. They split the images' first axis if `leading`, else their last."""
    if groups == 1:
        return method(geometry, images, kernels)
    images = _split_groups(images, 0 if leading else images.ndim - 1, groups)
    kernels = _split_groups(kernels, kernels.ndim - 1, groups)
    # A few examples' own kernel gradients are so small that a loop would cost as much as they do.
    if is_gradient and images.size + kernels.size <= _SMALL_GROUPS:
        return jax.vmap(functools.partial(method, geometry), out_axes=-2)(images, kernels)
    return jnp.moveaxis(lax.map(lambda pair: method(geometry, *pair), (images, kernels)), 0, -2)


def _split_groups(x: Array, axis: int, groups: int) -> Array:
    return jnp.moveaxis(x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :]), axis, 0)
