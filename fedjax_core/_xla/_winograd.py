"""3 x 3 convolutions with fewer multiplications, by Winograd's method (Lavin and Gray, 2016).

The result is cut into square tiles. Each tile's patch of the image and the kernel are transformed,
their products are summed over the channels, and the sums are transformed back. A tile of 4 x 4 then
takes 36 products for each pair of channels, in place of 144.

The three methods have the operands and results of those in `_patches`. The gradients are written as
transposes of the forward pass, so XLA finds that they need the same transforms, and computes each
once.

An entry's rounding error follows the size of the values in its tile, so an entry that should be
zero may be slightly off. On random operands with 128 channels, the root mean square error is about
1e-6 of the result's standard deviation, where JAX's own is 3e-7 to 6e-7. A NaN or an infinity
spreads to its whole tile. The transforms that are kept for the gradient take two to four times the
memory of the input and the kernel.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._patches import Geometry, Method, contract, gather_and_accumulate
from ._products import transposed
from ._tiles import Tiling

# For each side of a tile, the points besides infinity at which polynomials are evaluated. With the
# usual 1 and 2 in place of 2/3 and 3/2, the rounding error is larger.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}

# Measured costs of one number, in multiplications within a matrix product.
_PATCH_COST = 12
_TRANSFORMED_IMAGE_COST = 30
_TRANSFORMED_KERNEL_COST = 50

_FEWEST_CHANNELS = 16
# The transforms are made whole, and kept from the forward pass for the gradients.
_MOST_NUMBERS = 2**25


def by_tiles(
    method: Method, geometry: Geometry, layouts: Any, batch: int, inputs: int, outputs: int
) -> Method | None:
    """What to use in place of one of the methods of `_patches`, if Winograd's is cheaper.

    `layouts` are the convolution's dimension numbers.
    """
    # The choice rests on the shapes of the forward pass, so that its gradients make the same one.
    _, layout, result_layout = layouts
    if method is gather_and_accumulate:
        tiled, window, size = _kernel_gradient, geometry.result_size, geometry.window
        layout, batch, inputs = result_layout, inputs, batch
    elif layout[0] in (0, len(layout) - 1):
        tiled, window, size = _forward, geometry.window, geometry.result_size
    else:
        # Kernels have their outputs first or last, until JAX exchanges them with the inputs for an
        # image's gradient. A wrong guess costs only time, as both methods fit any layout.
        tiled, window, size = _image_gradient, geometry.window, geometry.size
    steps = geometry.strides * geometry.image_dilation * geometry.window_dilation
    if list(window) != [3, 3] or steps.max() > 1 or min(inputs, outputs) < _FEWEST_CHANNELS:
        return None

    pairs, channels = inputs * outputs, inputs + outputs
    cheapest, least = None, 9 * batch * size.prod() * (pairs + _PATCH_COST * channels)
    for side in _POINTS:
        points, tiles = (side + 2) ** 2, batch * np.prod(-(-size // side))
        cost = tiles * (pairs + _TRANSFORMED_IMAGE_COST * channels)
        cost = points * (cost + _TRANSFORMED_KERNEL_COST * pairs)
        if cost < least and points * max(tiles * channels, pairs) <= _MOST_NUMBERS:
            cheapest, least = functools.partial(tiled, side, layout), cost
    return cheapest


def _forward(side: int, layout: Any, geometry: Geometry, images: Array, kernel: Array) -> Array:
    size = geometry.result_size
    patches = _patches(side, size, geometry.low).to_points(images)
    sums = _times_kernel(side, layout, patches, kernel, mirrored=False)
    return _tiles(side, size).to_images(sums, (len(images), *size, kernel.shape[-1]))


def _image_gradient(
    side: int, layout: Any, geometry: Geometry, images: Array, kernel: Array
) -> Array:
    tiles = _tiles(side, geometry.size).to_points(images)
    sums = _times_kernel(side, layout, tiles, kernel, mirrored=True)
    shape = (len(images), *geometry.result_size, kernel.shape[-1])
    return _patches(side, geometry.size, 2 - geometry.low).to_images(sums, shape)


def _kernel_gradient(
    side: int, layout: Any, geometry: Geometry, images: Array, kernel: Array
) -> Array:
    patches = _patches(side, geometry.window, geometry.low).to_points(images)
    tiles, inputs_first = _tiles(side, geometry.window).to_points(kernel), layout[0] < layout[1]
    sums = _multiply(patches, 1, tiles, 1) if inputs_first else _multiply(tiles, 1, patches, 1)
    total = contract(_kernel_transform(side).T, 1, sums, 0).reshape(3, 3, *sums.shape[1:])
    return total if inputs_first else total.mT


def _times_kernel(side: int, layout: Any, images: Array, kernel: Array, mirrored: bool) -> Array:
    """Multiplies transformed images by the kernel's transform.

    It goes back to the kernel as it is stored. Then its channels need no transpose, and XLA sees
    that mirroring undoes what JAX did for an image's gradient.
    """
    outputs, inputs, *space = layout
    stored = kernel.transpose(np.argsort([*space, inputs, outputs]))
    stored = lax.rev(stored, space) if mirrored else stored
    first = min(space)
    pixels = lax.collapse(jnp.moveaxis(stored, space, (first, first + 1)), first, first + 2)
    points = contract(_kernel_transform(side), 1, pixels, first)
    if inputs > outputs:
        return _multiply(images, 2, points, 2)
    if 2 * images.shape[1] > kernel.shape[-1]:
        return _multiply(images, 2, points, 1)
    # In the usual form XLA first copies the whole kernel, which a few tiles do not repay.
    return _multiply(transposed(images, (0, 2, 1)), 1, points, 1)


def _evaluation(side: int, terms: int) -> np.ndarray:
    """Takes a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS[side], terms, increasing=True), np.eye(terms)[-1]])


def _patches(side: int, size: np.ndarray, low: np.ndarray) -> Tiling:
    """The squares of the image that the tiles of a result of this `size` depend on."""
    interpolation = np.linalg.inv(_evaluation(side, side + 2)).round(12)  # Its zeros are exact.
    return Tiling(interpolation.T, side, size, low)


def _tiles(side: int, size: np.ndarray) -> Tiling:
    return Tiling(_evaluation(side, side), side, size, 0 * size)


def _kernel_transform(side: int) -> np.ndarray:
    return np.kron(_evaluation(side, 3), _evaluation(side, 3)).astype(np.float32)


def _multiply(left: Array, left_axis: int, right: Array, right_axis: int) -> Array:
    """One matrix product for each point."""
    axes = ((left_axis,), (right_axis,)), ((0,), (0,))
    return lax.dot_general(left, right, axes, precision=lax.Precision.HIGHEST)
