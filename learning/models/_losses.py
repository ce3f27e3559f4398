"""Objectives: from a batch's outputs and labels to its losses and metrics, one an example."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Scores = tuple[Array, dict[str, Any]]

IGNORED_LABEL = -100  # As in PyTorch and Hugging Face.
_MANY_CLASSES = 1024


def cross_entropy(logits: Array, labels: Array) -> Scores:
    """With accuracy. Both are means over an example's labels, if it has several."""
    if labels.shape == (*logits.shape[:-1], 1):  # A table's labels often come as a column.
        labels = labels[..., 0]
    losses, correct = label_scores(logits, labels)
    return _by_example(losses), {"accuracy": _by_example(correct)}


def token_scores(logits: Array, labels: Array, ignored: Sequence[int]) -> Scores:
    """Each row's mean over the labels that are not `ignored`, with metrics by token."""
    counted = ~jnp.isin(labels.astype(jnp.int32), jnp.array(ignored, jnp.int32))
    losses, correct = label_scores(logits, jnp.where(counted, labels, 0))
    total, tokens = jnp.where(counted, losses, 0).sum(1), counted.sum(1)
    metrics = {"accuracy": ((correct & counted).sum(1), tokens), "token_loss": (total, tokens)}
    return total / jnp.maximum(tokens, 1), metrics


def label_scores(logits: Array, labels: Array) -> tuple[Array, Array]:
    """For each label, its softmax cross-entropy and whether it has the largest logit."""
    if not jnp.issubdtype(labels.dtype, jnp.integer) and labels.dtype != bool:
        raise TypeError(f"A classifier needs integer labels, but `y` is {labels.dtype}.")
    if logits.shape[:-1] != labels.shape or logits.shape[-1] < 2:
        raise ValueError(
            f"A classifier needs a logit for each of at least 2 classes for each label, but the "
            f"logits have shape {logits.shape} and the batch's `y` has shape {labels.shape}."
        )
    logits, labels, classes = widened(logits), labels.astype(jnp.int32), logits.shape[-1]
    if classes > _MANY_CLASSES:
        return _vocabulary_scores(logits, labels)
    is_label = labels[..., None] == jnp.arange(classes)
    # A product, so that the gradient is NaN too and the client is rejected.
    poison = jnp.where((labels >= 0) & (labels < classes), 1, jnp.nan)
    log_chances = jax.nn.log_softmax(logits) * poison[..., None]
    losses = -poison * jnp.sum(jnp.where(is_label, log_chances, 0), axis=-1)
    return losses, jnp.argmax(logits, axis=-1) == labels


def _vocabulary_scores(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The same in half the passes over the logits, but in more kernels."""
    classes, top = logits.shape[-1], jax.lax.stop_gradient(logits.max(-1))
    own = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    losses = jnp.log(jnp.exp(logits - top[..., None]).sum(-1)) + (top - own)
    # Of equal logits the first counts, as in argmax, which is slow.
    earlier = jnp.where(jnp.arange(classes) < labels[..., None], logits, -jnp.inf).max(-1)
    is_known = (labels >= 0) & (labels < classes)
    return losses * jnp.where(is_known, 1, jnp.nan), is_known & (own == top) & (earlier < top)


def binary_cross_entropy(logits: Array, labels: Array) -> Scores:
    """With accuracy. A label other than 0 or 1 makes the loss NaN."""
    logits, labels = widened(logits), _shaped_like(logits, labels)
    signs = jnp.where(labels == 1, 1, jnp.where(labels == 0, -1, jnp.nan))
    return jax.nn.softplus(-signs * logits), {"accuracy": (logits > 0) == (labels == 1)}


def squared_error(outputs: Array, targets: Array) -> Scores:
    errors = widened(outputs) - _shaped_like(outputs, targets)
    return _by_example(errors**2), {"absolute_error": _by_example(jnp.abs(errors))}


def widened(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _shaped_like(outputs: Array, labels: Array) -> Array:
    """Never broadcast: a column against a row would compare every pair of examples."""
    if labels.shape not in (outputs.shape, (*outputs.shape, 1)) and (
        (*labels.shape, 1) != outputs.shape
    ):
        raise ValueError(
            f"The model gives outputs of shape {outputs.shape[1:]} an example, but `y` has "
            f"shape {labels.shape[1:]}."
        )
    return labels.reshape(outputs.shape)


def _by_example(values: Array) -> Array:
    return values.mean(tuple(range(1, values.ndim)))
