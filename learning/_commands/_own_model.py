"""`--model FILE.py:NAME`: a user's model, or a PyTorch or Flax module that is made into one."""

import argparse
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_core._util._trees import any_key

from .. import Model, ModelOutput, models
from ..data import FederatedDataset
from ..models._losses import binary_cross_entropy, cross_entropy, squared_error
from ..models._model import as_weights
from . import _plugins
from ._data import is_regression


def own_model(settings: argparse.Namespace, train: FederatedDataset) -> Model:
    reference = settings.model
    found = _plugins.load_object(reference)
    _seed_torch(settings.seed)
    # A module is callable too, but makes no model.
    if inspect.isroutine(found) or isinstance(found, functools.partial | type):
        found = _made(reference, found, train, settings.seed)
    elif "torch" in sys.modules:  # The file has drawn its weights before there was a seed.
        found = _plugins.load_object(reference)
    model = found if isinstance(found, Model) else _adapted(found, settings, train)
    _check_outputs(model, settings, train)
    return model


def _seed_torch(seed: int) -> None:
    """A PyTorch module draws its weights from a global generator, which differs in each process."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _made(reference: str, make: Callable[..., Any], train: FederatedDataset, seed: int) -> Any:
    if "rngs" in inspect.signature(make).parameters and (nnx := sys.modules.get("flax.nnx")):
        make = functools.partial(make, rngs=nnx.Rngs(seed))
    make = make if _plugins._takes(make, 0) else functools.partial(make, train)
    had_torch, found = "torch" in sys.modules, _plugins._called(reference, make)
    if not had_torch and "torch" in sys.modules:  # The function itself imports it.
        _seed_torch(seed)
        return _plugins._called(reference, make)
    return found


def _adapted(module: Any, settings: argparse.Namespace, train: FederatedDataset) -> Model:
    def is_of(library: str) -> bool:
        return library in sys.modules and isinstance(module, sys.modules[library].Module)

    def loss(outputs: Any, batch: Any) -> ModelOutput:
        outputs, labels = getattr(outputs, "logits", outputs), batch["y"]
        if is_regression(settings) or jnp.issubdtype(labels.dtype, jnp.floating):
            return ModelOutput(*squared_error(outputs, labels))
        if outputs.shape[1:] in ((), (1,)):
            return ModelOutput(*binary_cross_entropy(outputs.reshape(-1), labels))
        return ModelOutput(*cross_entropy(outputs, labels))

    x = np.array(train._contents.columns["x"][:2])
    if is_of("torch.nn"):
        return models.from_torch(module, x, loss=loss)
    if is_of("flax.nnx"):
        return models.from_nnx(module, loss=loss)
    if is_of("flax.linen"):
        return models.from_linen(module, x, loss=loss)
    raise TypeError(
        f"`{settings.model}` must be a learning.Model, a PyTorch or Flax module, or a function of "
        f"nothing or of the training set that makes one, but it gives a {type(module).__name__}."
    )


def _check_outputs(model: Model, settings: argparse.Namespace, train: FederatedDataset) -> None:
    """A table's whole-number labels were renumbered as classes, which a regression must not get."""
    if is_regression(settings) or not train.feature_names:
        return
    classes = train.classes.get("y", ())
    if classes and model._classes == {}:
        problem = "is a regression"
    elif len(classes) > 2 and _has_one_output(model, train):
        problem = "gives one output a row"
    else:
        return
    raise ValueError(
        f"`{settings.model}` {problem}, but the labels were read as {len(classes):,} classes. To "
        "predict them as numbers, add --regression."
    )


def _has_one_output(model: Model, train: FederatedDataset) -> bool:
    def outputs(weights: Any, batch: Any) -> Any:
        mask = jnp.ones(len(batch["y"]), bool)
        return model._apply(weights, batch, mask, any_key(), training=False).predictions

    batch = {name: train._contents.columns[name][:2] for name in ("x", "y")}
    found = jax.eval_shape(outputs, as_weights(model._shapes), batch)
    return getattr(found, "shape", (0, 0))[1:] in ((), (1,))
