"""Makes convolutions fast on a GPU when each lane of a chunk has a kernel of its own.

`vmap` turns them into one grouped convolution, which cuDNN often runs group by group, in thousands
of small launches. As products of patches they become one batched matrix product.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import primitives

from .._util._trees import wide
from ._convolutions import choose_method
from ._patches import (
    Geometry,
    channels_last,
    gather_and_accumulate,
    gather_and_multiply,
    pad_space,
    to_layout,
)
from ._rewriting import Rewriter, Rule

# Past these, one lane's convolution fills the device, and its patches would only take memory.
_MOST_OFFSETS = 49
_MOST_PATCH_NUMBERS = 2**23

_Product = Callable[..., Array]


def _convolve(lhs: Array, rhs: Array, **params: Any) -> Array:
    original = functools.partial(primitives.conv_general_dilated_p.bind, **params)
    images, kernel, geometry = channels_last(lhs, rhs, params)
    inputs, outputs = kernel.shape[-2:]
    chosen = choose_method(geometry, len(images), inputs, outputs, *params["dimension_numbers"][:2])
    pixels, offsets = geometry.result_size.prod(), geometry.window.prod()
    numbers = len(images) * pixels * offsets * inputs
    if chosen is gather_and_accumulate:
        method, offsets = _kernel_gradient, pixels
    elif chosen is gather_and_multiply:
        method = _forward
    else:
        method, numbers = _image_gradient, len(images) * geometry.size.prod() * offsets * outputs
    if offsets > _MOST_OFFSETS or numbers > _MOST_PATCH_NUMBERS:
        return original(lhs, rhs)
    dtype = jax.eval_shape(original, lhs, rhs).dtype
    product = functools.partial(
        jnp.tensordot, precision=params["precision"], preferred_element_type=wide(dtype)
    )
    return to_layout(method(geometry, images, kernel, product).astype(dtype), params)


def _patches(
    images: Array, geometry: Geometry, offsets: Any, step: Any, counts: Any, stride: Any
) -> Array:
    """`[batch, *counts, offsets * channels]`: strided slices that start `step` apart."""
    padded = pad_space(images, geometry.low, geometry.high, geometry.image_dilation - 1)
    starts = (np.multiply(offset, step).astype(int) for offset in np.ndindex(*offsets))
    slices = (map(slice, start, start + (counts - 1) * stride + 1, stride) for start in starts)
    return jnp.concatenate([padded[:, *space] for space in slices], axis=-1)


def _forward(g: Geometry, images: Array, kernel: Array, product: _Product) -> Array:
    patches = _patches(images, g, g.window, g.window_dilation, g.result_size, g.strides)
    return product(patches, lax.collapse(kernel, 0, -1), 1)


def _kernel_gradient(g: Geometry, images: Array, kernel: Array, product: _Product) -> Array:
    """Its patches are those of the forward pass, so XLA makes them once."""
    images, kernel = images.swapaxes(0, -1), jnp.moveaxis(kernel, -2, 0)
    patches = _patches(images, g, g.result_size, g.strides, g.window, g.window_dilation)
    total = product(lax.collapse(patches, 0, -1), lax.collapse(kernel, 0, -1), (0, 0))
    return jnp.moveaxis(total.reshape(*g.result_size, -1, kernel.shape[-1]), -2, 0)


def _image_gradient(g: Geometry, images: Array, kernel: Array, product: _Product) -> Array:
    terms = product(images, kernel.reshape(-1, *kernel.shape[-2:]), (-1, 1))
    shifts = (
        np.multiply(offset, g.window_dilation).astype(int) for offset in np.ndindex(*g.window)
    )
    placed = (
        pad_space(
            terms[..., i, :],
            g.low - shift,
            g.high + shift - g.window_span + 1,
            g.image_dilation - 1,
        )
        for i, shift in enumerate(shifts)
    )
    return functools.reduce(jnp.add, placed)[:, *(slice(None, None, s) for s in g.strides)]


def _is_dense(lhs: Any, rhs: Any, **params: Any) -> bool:
    groups = params["feature_group_count"] * params["batch_group_count"]
    return groups == 1 and jnp.issubdtype(lhs.dtype, jnp.floating)


rewrite_for_lanes = Rewriter(
    Rule(primitives.conv_general_dilated_p, in_lanes=_convolve, suits=_is_dense)
).rewrite
