"""Three ways to compute one group of a convolution as matrix products over patches.

Each returns `[batch, *result, out]`. The first two take images `[batch, *space, in]` and a kernel
`[*window, in, out]`. All three are correct for any geometry; they differ in speed.
"""

import jax.numpy as jnp
from jax import Array, lax

from ._convolution_geometry import Geometry, pad_space
from ._patches import Patches


def gather_and_multiply(geometry: Geometry, images: Array, kernel: Array) -> Array:
    """Each pixel of the result is one patch times the kernel. Suits a forward pass."""
    padded = geometry.pad(images)
    patches = Patches(
        padded.shape,
        counts=geometry.result_size,
        strides=geometry.strides,
        window=geometry.window,
        dilation=geometry.window_dilation,
    )
    flat, matrix = padded.ravel(), lax.collapse(kernel, 0, -1)

    def step(_: None, corners: Array) -> tuple[None, Array]:
        return None, _contract(patches.gather(flat, corners), 1, matrix, 0)

    _, pixels = patches.scan(step, None)
    return pixels.reshape(len(images), *geometry.result_size, -1)


def multiply_and_scatter(geometry: Geometry, images: Array, kernel: Array) -> Array:
    """Each pixel times the kernel is added to one patch of the result. Suits an image's gradient.

    Unlike gathering, this spends nothing on padding or on the holes of a dilated image.
    """
    reach = geometry.window_span - 1
    shape = (len(images), *(geometry.image_span + reach), kernel.shape[-1])
    patches = Patches(
        shape,
        counts=geometry.size,
        strides=geometry.image_dilation,
        window=geometry.window,
        dilation=geometry.window_dilation,
    )
    matrix = lax.collapse(lax.rev(kernel, range(kernel.ndim - 2)).mT, 0, -1)

    def step(total: Array, corners: Array, pixels: Array) -> tuple[Array, None]:
        return patches.add(total, corners, _contract(pixels, 1, matrix, 1)), None

    zeros = lax.full_like(images, 0, shape=shape).ravel()
    total, _ = patches.scan(step, zeros, lax.collapse(images, 0, -1))
    total = pad_space(total.reshape(shape), geometry.low - reach, geometry.high - reach)
    return total[:, *(slice(None, None, stride) for stride in geometry.strides)]


def gather_and_accumulate(geometry: Geometry, images: Array, kernel: Array) -> Array:
    """Sums patches the size of the result, each times a row of the kernel.

    Suits a kernel's gradient, where the window is as large as an image and the result is small.
    The operands are laid out as in the forward pass: `[in, *space, batch]`, `[in, *window, out]`.
    """
    if geometry.image_dilation.prod() > geometry.window_dilation.prod():
        # The holes of a dilated window are skipped, but those of a dilated image are multiplied.
        mirrored = gather_and_accumulate(geometry.exchanged(), kernel, images)
        return lax.rev(mirrored, range(1, mirrored.ndim - 1)).swapaxes(0, -1)

    padded = geometry.pad(images)
    patches = Patches(
        padded.shape,
        counts=geometry.window,
        strides=geometry.window_dilation,
        window=geometry.result_size,
        dilation=geometry.strides,
    )
    flat, rows = padded.ravel(), lax.collapse(kernel, 0, -1)
    outputs, patch_size = kernel.shape[-1], geometry.result_size.prod() * images.shape[-1]
    # The product is faster with the patch axis last, but must then be transposed, which only
    # many rows repay.
    patch_axis_last = len(rows) > outputs

    def step(total: Array, corners: Array, rows: Array) -> tuple[Array, None]:
        block = patches.gather(flat, corners)
        left, right = (rows, block) if patch_axis_last else (block, rows)
        return total + _contract(left, 0, right, 0), None

    shape = (outputs, patch_size) if patch_axis_last else (patch_size, outputs)
    total, _ = patches.scan(step, lax.full_like(images, 0, shape=shape), rows)
    total = total.T if patch_axis_last else total
    return jnp.moveaxis(total.reshape(*geometry.result_size, -1, outputs), -2, 0)


def _contract(left: Array, left_axis: int, right: Array, right_axis: int) -> Array:
    # Convolutions on a CPU always have full precision, whatever the default for matrix products.
    axes = ((left_axis,), (right_axis,)), ((), ())
    return lax.dot_general(left, right, axes, precision=lax.Precision.HIGHEST)
