"""The spatial settings of a convolution, for images of shape `[batch, *space, channels]`."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array, lax

from ._unfused import unfused


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Every field has one entry for each spatial axis."""

    size: np.ndarray
    window: np.ndarray
    strides: np.ndarray
    low: np.ndarray
    high: np.ndarray
    image_dilation: np.ndarray
    window_dilation: np.ndarray

    @property
    def image_span(self) -> np.ndarray:
        return (self.size - 1) * self.image_dilation + 1

    @property
    def window_span(self) -> np.ndarray:
        return (self.window - 1) * self.window_dilation + 1

    @property
    def padded_size(self) -> np.ndarray:
        return self.low + self.image_span + self.high

    @property
    def result_size(self) -> np.ndarray:
        return (self.padded_size - self.window_span) // self.strides + 1

    def exchanged(self) -> "Geometry":
        """Slides the image over the window instead, which gives the result mirrored."""
        return Geometry(
            size=self.window,
            window=self.size,
            strides=self.strides,
            low=(self.result_size - 1) * self.strides - self.low,
            high=self.low + self.image_span - self.window_span,
            image_dilation=self.window_dilation,
            window_dilation=self.image_dilation,
        )

    def pad(self, images: Array) -> Array:
        """Dilates and pads the images, so that every window lies inside them."""
        if not (self.low.any() or self.high.any() or self.image_dilation.prod() > 1):
            return images
        return unfused(lambda x: pad_space(x, self.low, self.high, self.image_dilation - 1), images)


def pad_space(images: Array, low: np.ndarray, high: np.ndarray, between: Any = 0) -> Array:
    """Adds zeros along the spatial axes; a negative amount crops."""
    edges = zip(low, high, np.broadcast_to(between, low.shape), strict=True)
    return lax.pad(images, np.zeros((), images.dtype), [(0, 0, 0), *edges, (0, 0, 0)])


def channels_last(lhs: Array, rhs: Array, params: dict[str, Any]) -> tuple[Array, Array, Geometry]:
    """The operands of `conv_general_dilated` as images, and as kernels `[*window, in, out]`."""
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    images = lhs.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    kernels = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    low, high = np.array(params["padding"], int).reshape(-1, 2).T
    geometry = Geometry(
        size=np.array(images.shape[1:-1], int),
        window=np.array(kernels.shape[:-2], int),
        strides=np.array(params["window_strides"], int),
        low=low,
        high=high,
        image_dilation=np.array(params["lhs_dilation"], int),
        window_dilation=np.array(params["rhs_dilation"], int),
    )
    return images, kernels, geometry


def to_layout(images: Array, params: dict[str, Any]) -> Array:
    """A convolution's result, with its axes in the order that was asked for."""
    spec = params["dimension_numbers"][2]
    return images.transpose(np.argsort([spec[0], *spec[2:], spec[1]]))
