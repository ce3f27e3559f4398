"""Models made of dense layers."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_core._util._checks import check_integer

from ._layers import Layer, Shape, affine, dense, flattened, sizes
from ._losses import binary_cross_entropy, cross_entropy, squared_error
from ._model import Model, supervised


def linear(input_shape: Shape, num_classes: int) -> Model:
    """Softmax regression on the flattened example."""
    return mlp(input_shape, num_classes, hidden=())


def mlp(input_shape: Shape, num_classes: int, *, hidden: Sequence[int] = (200, 200)) -> Model:
    """A ReLU network on the flattened example, with Glorot-uniform kernels and zero biases.

    Its parameters are a list with one `{"b": bias, "w": kernel}` a layer.

    Args:
      input_shape: The shape of one example's `x`.
      num_classes: Labels run from 0 to `num_classes - 1`.
      hidden: The width of each hidden layer.
    """
    features = math.prod(sizes("input_shape", input_shape))
    widths = [features, *sizes("hidden", hidden), check_integer("num_classes", num_classes, 2)]

    def init(key: Array) -> list[Layer]:
        keys = jax.random.split(key, len(widths) - 1)
        return [
            affine(k, *shape) for k, shape in zip(keys, itertools.pairwise(widths), strict=True)
        ]

    def apply(params: Any, x: Array, key: Array | None) -> Array:
        x = flattened(x, features)
        for layer in params[:-1]:
            x = jax.nn.relu(dense(layer, x))
        return dense(params[-1], x)

    return supervised(init, apply, cross_entropy)


def linear_regression(input_shape: Shape, num_outputs: int | None = None) -> Model:
    """Least squares on the flattened example. Its parameters, `{"b", "w"}`, start at zero.

    The loss is the squared error, and there is the metric `absolute_error`. Both are means over
    the outputs.

    Args:
      input_shape: The shape of one example's `x`.
      num_outputs: The length of one example's `y`. By default `y` is one number.
    """
    outputs = () if num_outputs is None else (check_integer("num_outputs", num_outputs, 1),)
    return _from_zero(input_shape, outputs, squared_error)


def logistic_regression(input_shape: Shape, num_classes: int = 2) -> Model:
    """One logit for labels 0 and 1, with accuracy. Its parameters, `{"b", "w"}`, start at zero.

    Args:
      input_shape: The shape of one example's `x`.
      num_classes: Must be 2. For more, use `linear`.
    """
    if check_integer("num_classes", num_classes, 2) != 2:
        raise ValueError(
            f"Logistic regression has 2 classes, but got {num_classes}. Use `linear`, which is "
            "its softmax form."
        )
    return _from_zero(input_shape, (), binary_cross_entropy)


def _from_zero(input_shape: Shape, outputs: tuple[int, ...], objective: Any) -> Model:
    features = math.prod(sizes("input_shape", input_shape))

    def init(key: Array) -> Layer:
        kernel = jnp.zeros((features, *outputs), jnp.float32)
        return {"w": kernel, "b": jnp.zeros(outputs, jnp.float32)}

    return supervised(init, lambda params, x, key: dense(params, flattened(x, features)), objective)
