"""The files by which a run's folder predicts, without the training data or the user's source."""

import dataclasses
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import fedjax_core as fc
from fedjax_core._util._files import replacing
from fedjax_core._util._text import printable
from fedjax_core._util._trees import any_key

from .. import models
from .._round import LearningProcess
from ..data import FederatedDataset, Preprocessing
from ..data._folder import read_versioned
from ..models._model import as_weights
from ._checkpoints import Checkpoint

PREPROCESSING, PREDICTOR, PROGRAM = "preprocessing.json", "predictor.json", "predictor.fc"
_FORMAT, _VERSION = "fedjax-core predictor", 1
_BUILT_IN = "mlp", "linear", "logistic_regression", "linear_regression", "cnn", "resnet"
_PROGRAM_ROWS, _BLOCK_ROWS = 16, 4096
_TABLE = "client_work/clients/"


@dataclasses.dataclass(frozen=True)
class Predictor:
    """How a run's weights give predictions.

    Attributes:
      round: The rounds that were done when it was written. It misses any later change to the run.
      classes: The names of the classes, or `None` for a regression.
      model: The name, arguments and keywords of a built-in model. Without it, there is `PROGRAM`.
      by_client: Whether each row needs the weights of its own client.
      client_column: The column that named the clients in training, if there was one.
      refusal: Why this run cannot predict, if it cannot.
    """

    round: int
    classes: list[str] | None
    model: list[Any] | None
    by_client: bool
    client_column: str | None
    refusal: str | None = None

    def save(
        self,
        folder: Path,
        process: LearningProcess,
        train: FederatedDataset,
        preprocessing: Preprocessing,
    ) -> None:
        """Its own file is written last, since that vouches for the others."""
        preprocessing.save(folder / PREPROCESSING)
        fields = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}
        if process.is_personalized and not self.by_client:
            fields["refusal"] = "Its clients rebuild their own weights from labelled examples."
        elif self.model is None:
            try:
                fc.save(_program(process.for_population(train), train), folder / PROGRAM)
            except Exception as error:  # The model is the user's, and training can do without this.
                fields["refusal"] = f"Its model could not be saved: {error}"
                message = f"`predict` will refuse this run. {fields['refusal']}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        with replacing(folder / PREDICTOR) as path:
            path.write_text(json.dumps(fields, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Predictor":
        def parse(fields: dict[str, Any]) -> Predictor:
            found = cls(**{x.name: fields[x.name] for x in dataclasses.fields(cls)})
            if found.model is not None and found.model[0] not in _BUILT_IN:
                raise ValueError("it names no built-in model")
            classes = found.classes and [str(name) for name in found.classes]
            return dataclasses.replace(found, round=int(found.round), classes=classes)

        path = folder / PREDICTOR
        return read_versioned(path, _FORMAT, _VERSION, parse, f"{path} is damaged")

    def outputs(
        self, folder: Path, checkpoint: Checkpoint, x: np.ndarray, owners: np.ndarray
    ) -> np.ndarray:
        """The model's outputs for each row. `owners` are the positions of the rows' clients."""
        weights = jax.tree.map(jnp.asarray, jax.tree.leaves(checkpoint.weights))
        if self.model is not None:
            name, arguments, keywords = self.model
            model = getattr(models, name)(*arguments, **keywords)
            whole = jax.tree.unflatten(jax.tree.structure(as_weights(model._shapes)), weights)
            apply = jax.jit(model.predict)
            return _by_blocks(lambda block: apply(whole, block), x)

        message = f"{folder / PROGRAM} holds the run's model as compiled code, which is run now."
        message += " Predict only from a folder that you trust."
        warnings.warn(printable(message), stacklevel=4)
        program = fc.load(folder / PROGRAM)
        if not isinstance(program, fc.Computation):
            raise ValueError(f"{folder / PROGRAM} is damaged: it holds no computation.")
        named = zip(checkpoint.header["state"], checkpoint.state, strict=False)
        table = [leaf for path, leaf in named if f"{path}/".startswith(_TABLE) and self.by_client]

        @jax.jit
        def apply_to_batches(own: Any, rows: Array, mask: Array) -> Array:
            return jax.lax.map(lambda batch: program(own, *batch), (rows, mask))

        def of_client(own: Any, block: np.ndarray) -> np.ndarray:
            # Powers of two keep the number of compilations small.
            size = max(1 << (len(block) - 1).bit_length(), _PROGRAM_ROWS)
            places = np.arange(size).reshape(-1, _PROGRAM_ROWS)
            rows = block[np.minimum(places, len(block) - 1)]
            found = np.asarray(apply_to_batches(own, rows, places < len(block)))
            return found.reshape(size, -1)[: len(block)]

        order = np.argsort(owners, kind="stable")
        parts = []
        for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            own = [*weights, *(column[owners[rows[0]]] for column in table)]
            parts.append(_by_blocks(lambda block, own=own: of_client(own, block), x[rows]))
        return np.concatenate(parts)[np.argsort(order)]


def _by_blocks(function: Callable[..., Any], x: np.ndarray) -> np.ndarray:
    parts = [function(x[i : i + _BLOCK_ROWS]) for i in range(0, len(x), _BLOCK_ROWS)]
    return np.concatenate(parts).astype(np.float64).reshape(len(x), -1)


def _program(process: LearningProcess, train: FederatedDataset) -> fc.Computation:
    """From the leaves of the weights and of a client's state, and a batch, to the outputs."""
    work, state = process._parts.client_work, jax.eval_shape(process.initialize)
    table = process.get_client_states(state) if work.keeps_weights else ()
    kept = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), table)
    leaves, structure = jax.tree.flatten((state["model_weights"], kept))
    example = train.cohort(train.client_ids[:1])[0].element_spec
    blank = {name: np.zeros((_PROGRAM_ROWS, *x.shape), x.dtype) for name, x in example.items()}

    def outputs(arrays: list[Array], x: Array, mask: Array) -> Array:
        weights, own = jax.tree.unflatten(structure, list(arrays))
        if work.personalize is not None:
            weights = work.personalize(weights, own, None, any_key())[0]
        batch = jax.tree.map(jnp.asarray, blank) | {"x": x}
        found = work.model._apply(weights, batch, mask, any_key(), training=False).predictions
        found = getattr(found, "logits", found)
        if getattr(found, "shape", ())[:1] != mask.shape:
            raise TypeError("its loss must return ModelOutput(losses, predictions=one_a_row).")
        return found

    types = map(fc.type_of, (leaves, blank["x"], np.ones(_PROGRAM_ROWS, bool)))
    return fc.local_computation(outputs, *types)
