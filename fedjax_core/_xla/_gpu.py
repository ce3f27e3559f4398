"""Makes small convolutions fast on a GPU when each lane of a chunk has a kernel of its own.

`vmap` turns them into one grouped convolution, which cuDNN often runs group by group, in thousands
of small launches. As products of patches they become one batched matrix product.

The tests run this rewrite only on a CPU. It is limited to the sizes of layer for which the same
products, written by hand, have run on a GPU. Kernels that all lanes share, and chunks of one, stay
with cuDNN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import primitives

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

# Only convolutions like those of the small CNNs in benchmarks/accelerator.py were tried on a GPU.
_WINDOW = (3, 3)
_MOST_CHANNELS = 64
_MOST_CHANNEL_PAIRS = 32 * 64
_MOST_PIXELS = 2**14  # In one lane's batch.

_Product = Callable[..., Array]


def _convolve(lhs: Array, rhs: Array, **params: Any) -> Array:
    images, kernel, g = channels_last(lhs, rhs, params)
    batch, (inputs, outputs), window = len(images), kernel.shape[-2:], g.window
    chosen = choose_method(g, batch, inputs, outputs, *params["dimension_numbers"][:2])
    method = _forward if chosen is gather_and_multiply else _image_gradient
    if chosen is gather_and_accumulate:
        method, batch, inputs, window = _kernel_gradient, inputs, batch, g.result_size
    was_tried = (
        tuple(window) == _WINDOW
        and max(inputs, outputs) <= _MOST_CHANNELS
        and inputs * outputs <= _MOST_CHANNEL_PAIRS
        and batch * g.size.prod() <= _MOST_PIXELS
    )
    if not was_tried:
        return primitives.conv_general_dilated_p.bind(lhs, rhs, **params)
    product = functools.partial(jnp.tensordot, precision=params["precision"])
    return to_layout(method(g, images, kernel, product), params)


def _patches(g: Geometry, images: Array) -> Array:
    """`[batch, rows, columns, 9 * channels]`."""
    padded = pad_space(images, g.low, g.high)
    rows, columns = g.padded_size - _WINDOW + 1
    slices = [padded[:, y : y + rows, x : x + columns] for y, x in np.ndindex(_WINDOW)]
    return jnp.concatenate(slices, axis=-1)


def _forward(g: Geometry, images: Array, kernel: Array, product: _Product) -> Array:
    return product(_patches(g, images), lax.collapse(kernel, 0, -1), 1)


def _kernel_gradient(g: Geometry, images: Array, kernel: Array, product: _Product) -> Array:
    """Its patches are those of the forward pass, so XLA makes them once."""
    patches, kernel = _patches(g, images.swapaxes(0, -1)), jnp.moveaxis(kernel, -2, 0)
    total = product(lax.collapse(patches, 0, -1), lax.collapse(kernel, 0, -1), (0, 0))
    return jnp.moveaxis(total.reshape(*_WINDOW, -1, kernel.shape[-1]), -2, 0)


def _image_gradient(g: Geometry, images: Array, kernel: Array, product: _Product) -> Array:
    terms = product(images, lax.collapse(kernel, 0, -2), (-1, 1))
    placed = (
        pad_space(terms[..., i, :], g.low - shift, g.high + shift - g.window + 1)
        for i, shift in enumerate(np.ndindex(_WINDOW))
    )
    return functools.reduce(jnp.add, placed)


def _is_ordinary(lhs: Any, rhs: Any, **params: Any) -> bool:
    """Whether a convolution is in float32, without groups, strides or dilation."""
    counts = params["feature_group_count"], params["batch_group_count"]
    steps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    is_float32 = lhs.dtype == jnp.float32 and params["preferred_element_type"] in (None, lhs.dtype)
    return is_float32 and all(n == 1 for n in (*counts, *steps))


rewrite_for_lanes = Rewriter(
    Rule(primitives.conv_general_dilated_p, in_lanes=_convolve, suits=_is_ordinary)
).rewrite
