"""A next-character model."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fedjax_core._util._checks import check_integer

from ._layers import Layer, affine, dense, glorot, sizes
from ._losses import Scores, cross_entropy, label_scores
from ._model import Model, supervised


def char_lstm(
    vocabulary_size: int,
    *,
    embedding_size: int = 8,
    hidden: Sequence[int] = (256, 256),
    padding_token: int | None = 0,
) -> Model:
    """The Shakespeare model of McMahan et al. (2017): an embedding, LSTM layers and the logits.

    `x` is a row of tokens. `y` is the next token at each position, or the one token that follows
    all of `x`. Padding in `y` counts nowhere: a row's loss is the mean over its other tokens, and
    the metrics `accuracy` and `token_loss` are means over those of all rows.

    Args:
      vocabulary_size: Tokens run from 0 to `vocabulary_size - 1`. Any other makes the loss NaN.
      embedding_size: The length of a token's vector.
      hidden: The width of each LSTM layer.
      padding_token: The token that fills a short row's end, or `None`. It does not apply where `y`
        is one token.
    """
    vocabulary_size = check_integer("vocabulary_size", vocabulary_size, 2)
    widths = [check_integer("embedding_size", embedding_size, 1), *sizes("hidden", hidden)]
    if padding_token is not None:
        check_integer("padding_token", padding_token, 0, vocabulary_size - 1)

    def init(key: Array) -> dict[str, Any]:
        first, last, *keys = jax.random.split(key, len(widths) + 1)
        cells = zip(keys, itertools.pairwise(widths), strict=True)
        return {
            "embedding": jax.random.normal(first, (vocabulary_size, widths[0]), jnp.float32),
            "cells": [_new_cell(k, *shape) for k, shape in cells],
            "head": affine(last, widths[-1], vocabulary_size),
        }

    def apply(params: Any, tokens: Array, key: Array | None) -> Array:
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise TypeError(
                "The LSTM needs a row of integer tokens an example, but `x` is "
                f"{tokens.dtype}{list(tokens.shape[1:])}."
            )
        by_time = tokens.T.astype(jnp.int32)
        x = params["embedding"].at[by_time].get(mode="fill", wrap_negative_indices=False)
        for cell in params["cells"]:
            x = _run_cell(cell, x)
        return dense(params["head"], x).swapaxes(0, 1)

    def objective(logits: Array, labels: Array) -> Scores:
        if labels.ndim == 1:
            return cross_entropy(logits[:, -1], labels)
        losses, correct = label_scores(logits, labels)
        counted = jnp.ones(labels.shape, bool)
        if padding_token is not None:
            counted = labels.astype(jnp.int32) != padding_token
        total, tokens = jnp.where(counted, losses, 0).sum(1), counted.sum(1)
        metrics = {"accuracy": ((correct & counted).sum(1), tokens), "token_loss": (total, tokens)}
        return total / jnp.maximum(tokens, 1), metrics

    return supervised(init, apply, objective)


def _new_cell(key: Array, inputs: int, width: int) -> Layer:
    """The gates are input, forget, candidate and output. The forget gate starts open."""
    first, second = jax.random.split(key)
    return {
        "w": glorot(first, (inputs, 4 * width)),
        "recurrent": glorot(second, (width, 4 * width)),
        "b": jnp.repeat(jnp.array([0, 1, 0, 0], jnp.float32), width),
    }


def _run_cell(cell: Layer, x: Array) -> Array:
    def step(carry: tuple[Array, Array], from_input: Array) -> tuple[tuple[Array, Array], Array]:
        memory, output = carry
        write, keep, candidate, read = jnp.split(from_input + output @ cell["recurrent"], 4, -1)
        memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        output = jax.nn.sigmoid(read) * jnp.tanh(memory)
        return (memory, output), output

    zeros = jnp.zeros((x.shape[1], len(cell["recurrent"])), x.dtype)
    # The inputs of all steps go through one product, outside the loop.
    return jax.lax.scan(step, (zeros, zeros), dense(cell, x))[1]
