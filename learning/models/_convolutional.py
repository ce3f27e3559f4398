"""Image classifiers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_core._util._checks import check_integer

from ._layers import Layer, affine, check_dropout, dense, drop, scale_pixels, sizes
from ._losses import cross_entropy
from ._model import Model, supervised

_he = jax.nn.initializers.he_normal(dtype=jnp.float32)


def cnn(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    channels: Sequence[int] = (32, 64),
    hidden: int = 128,
    dropout: Sequence[float] = (0.25, 0.5),
) -> Model:
    """The EMNIST network of Reddi et al. (2021).

    Two 3 x 3 convolutions, 2 x 2 max pooling, dropout, a dense layer, dropout, and the logits.
    Its parameters are a list with one `{"b": bias, "w": kernel}` a layer.

    Args:
      input_shape: `(height, width)` or `(height, width, channels)`, at least 6 x 6.
      num_classes: Labels run from 0 to `num_classes - 1`.
      channels: Of the two convolutions.
      hidden: The width of the dense layer.
      dropout: The shares dropped in training, after the pooling and after the dense layer.
    """
    height, width, colors = shape = _image_shape(input_shape)
    if min(height, width) < 6:
        raise ValueError(f"The CNN needs images of at least 6 x 6, but got {height} x {width}.")
    if not isinstance(dropout, Sequence) or len(dropout) != 2:
        raise ValueError(f"`dropout` must be two rates, such as (0.25, 0.5), but got {dropout!r}.")
    for rate in dropout:
        check_dropout(rate)
    rates, (first, second) = tuple(dropout), sizes("channels", channels, 2)
    hidden = check_integer("hidden", hidden, 1)
    kernels = [
        (3, 3, colors, first),
        (3, 3, first, second),
        ((height - 4) // 2 * ((width - 4) // 2) * second, hidden),
        (hidden, check_integer("num_classes", num_classes, 2)),
    ]

    def init(key: Array) -> list[Layer]:
        return [affine(k, *s) for k, s in zip(jax.random.split(key, 4), kernels, strict=True)]

    def apply(params: Any, x: Array, key: Array | None) -> Array:
        keys = (None, None) if key is None else jax.random.split(key)
        x = _images(x, shape)
        for layer in params[:2]:
            x = jax.nn.relu(_convolve(x, layer["w"], 1, "VALID") + layer["b"])
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x = drop(x.reshape(len(x), -1), rates[0], keys[0])
        return dense(params[3], drop(jax.nn.relu(dense(params[2], x)), rates[1], keys[1]))

    return supervised(init, apply, cross_entropy)


def resnet(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    blocks: Sequence[int] = (2, 2, 2, 2),
    width: int = 64,
    groups: int = 2,
) -> Model:
    """A ResNet for small images, with GroupNorm in place of BatchNorm. By default, ResNet-18.

    It starts with one 3 x 3 convolution and no pooling. Each later stage halves the image and
    doubles the channels. `blocks=(3, 3, 3), width=16` is ResNet-20, with projection shortcuts.

    Args:
      input_shape: `(height, width)` or `(height, width, channels)`.
      num_classes: Labels run from 0 to `num_classes - 1`.
      blocks: The number of two-convolution blocks in each stage.
      width: The channels of the first stage.
      groups: Of each GroupNorm.
    """
    shape = _image_shape(input_shape)
    num_classes = check_integer("num_classes", num_classes, 2)
    width, groups = check_integer("width", width, 1), check_integer("groups", groups, 1)
    if width % groups:
        raise ValueError(f"`groups` must divide `width`, but got {groups} and {width}.")
    counts = sizes("blocks", blocks)
    strides = [2 if stage and not i else 1 for stage, n in enumerate(counts) for i in range(n)]

    def init(key: Array) -> dict[str, Any]:
        keys = iter(jax.random.split(key, 3 * len(strides) + 2))

        def unit(size: int, inputs: int, outputs: int) -> Layer:
            return {
                "w": _he(next(keys), (size, size, inputs, outputs)),
                "scale": jnp.ones(outputs, jnp.float32),
                "offset": jnp.zeros(outputs, jnp.float32),
            }

        stem, body, inputs = unit(3, shape[2], width), [], width
        for stride in strides:
            outputs = inputs * stride
            block = {"first": unit(3, inputs, outputs), "second": unit(3, outputs, outputs)}
            body.append(block | {"shortcut": unit(1, inputs, outputs)} if stride > 1 else block)
            inputs = outputs
        return {"stem": stem, "blocks": body, "head": affine(next(keys), inputs, num_classes)}

    def apply(params: Any, x: Array, key: Array | None) -> Array:
        def unit(layer: Layer, x: Array, stride: int = 1) -> Array:
            x = _group_norm(_convolve(x, layer["w"], stride, "SAME"), groups)
            return x * layer["scale"] + layer["offset"]

        x = jax.nn.relu(unit(params["stem"], _images(x, shape)))
        for block, stride in zip(params["blocks"], strides, strict=True):
            residual = unit(block["second"], jax.nn.relu(unit(block["first"], x, stride)))
            x = jax.nn.relu(residual + (unit(block["shortcut"], x, stride) if stride > 1 else x))
        return dense(params["head"], x.mean((1, 2)))

    return supervised(init, apply, cross_entropy)


def _image_shape(input_shape: Sequence[int]) -> tuple[int, int, int]:
    shape = sizes("input_shape", input_shape)
    if len(shape) not in (2, 3):
        raise ValueError(
            "`input_shape` must be (height, width) or (height, width, channels), "
            f"but got {input_shape!r}."
        )
    return shape[0], shape[1], math.prod(shape[2:])


def _images(x: Array, shape: tuple[int, int, int]) -> Array:
    # Not any shape of the right size: reshaping channels-first images would scramble them.
    if x.shape[1:] != shape and (*x.shape[1:], 1) != shape and x.shape[1:] != (math.prod(shape),):
        raise ValueError(
            f"The model takes images of shape {shape}, with channels last, but an example has "
            f"shape {x.shape[1:]}."
        )
    return scale_pixels(x).reshape(len(x), *shape)


def _convolve(x: Array, kernel: Array, stride: int, padding: str) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x.astype(kernel.dtype), kernel, (stride, stride), padding, dimension_numbers=layout
    )


def _group_norm(x: Array, groups: int) -> Array:
    grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    centered = grouped - grouped.mean((1, 3), keepdims=True)
    variance = jnp.mean(centered**2, (1, 3), keepdims=True)
    return (centered * jax.lax.rsqrt(variance + 1e-5)).reshape(x.shape)
