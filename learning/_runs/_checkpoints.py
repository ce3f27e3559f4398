"""A folder of checkpoints: the latest, and the one before it in case of damage."""

import os
import re
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_core._util._checks import check_instance

from ..models._model import Model, ModelWeights, as_weights
from ._checkpoint_format import Checkpoint, DamagedError, read_checkpoint, write_checkpoint
from ._leaves import describe_leaves, leaf_differences

_NAME = re.compile(r"checkpoint-(\d+)\.fc")
_KEPT = 2
# Without `checkpoint_every`: so many seconds apart, or so many times as long as a save takes.
_LEAST_SECONDS, _LEAST_SAVES = 10.0, 50


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._damaged: list[Path] = []
        self._whole: Path | None = None
        self._next_save = time.monotonic() + _LEAST_SECONDS

    def files(self) -> list[Path]:
        """The newest first."""
        paths = self.path.iterdir() if self.path.is_dir() else ()
        numbered = [(int(m[1]), path) for path in paths if (m := _NAME.fullmatch(path.name))]
        return [path for _, path in sorted(numbered, reverse=True)]

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or `None` if there is no file at all."""
        problems: list[str] = []
        for path in self.files():
            try:
                checkpoint = read_checkpoint(path)
            except DamagedError as error:
                problems.append(str(error))
                self._damaged.append(path)
                continue
            if problems:
                message = f"{' '.join(problems)} Falling back to the one before, {path.name}."
                warnings.warn(message, RuntimeWarning, stacklevel=4)
            self._whole = path
            return checkpoint
        if problems:
            raise ValueError(
                f"Every checkpoint in {self.path} is damaged. To start afresh, remove them or "
                "choose another folder.\n  " + "\n  ".join(problems)
            )
        return None

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, checkpoint: Checkpoint) -> None:
        started, number = time.monotonic(), checkpoint.header["round"]
        path = self.path / f"checkpoint-{number:08d}.fc"
        while self._damaged:  # Set aside, or they would count as the newest.
            damaged = self._damaged.pop()
            damaged.replace(damaged.with_suffix(".damaged"))
        try:
            write_checkpoint(checkpoint, path)
        except OSError as error:
            kept = f" {self._whole.name} is whole, and can be resumed." if self._whole else ""
            problem = f"Cannot write the checkpoint of round {number} in {self.path}"
            raise OSError(error.errno, f"{problem}: {error.strerror or error}.{kept}") from error
        self._whole = path
        for old in self.files()[_KEPT:]:
            old.unlink()
        now = time.monotonic()
        self._next_save = now + max(_LEAST_SECONDS, _LEAST_SAVES * (now - started))


def load_weights(path: str | os.PathLike[str], model: Model | None = None) -> ModelWeights:
    """The trained weights in a checkpoint, without the algorithm or the data that made it.

    Args:
      path: A `checkpoint_dir`, whose latest whole checkpoint is read, or one file.
      model: If given, the weights must fit it, and come in its own containers. Otherwise dicts,
        lists and tuples are as they were, and other classes come back as `fc.load` gives them.
    """
    if model is not None:
        check_instance("model", model, Model)
    path = Path(path).expanduser()
    checkpoint = CheckpointFolder(path).latest() if path.is_dir() else read_checkpoint(path)
    if checkpoint is None:
        raise FileNotFoundError(f"There is no checkpoint in {path}.")
    weights: Any = checkpoint.weights
    if model is not None:
        shapes = as_weights(model._shapes)
        if differences := leaf_differences(checkpoint.header["weights"], describe_leaves(shapes)):
            raise ValueError(f"The weights in {path} are of another model: {differences[0]}.")
        weights = jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(weights))
    return jax.tree.map(_on_device, weights)


def _on_device(leaf: Any) -> Any:
    """JAX would silently narrow a 64-bit array, unless x64 is on."""
    is_kept = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True) == leaf.dtype
    return jnp.asarray(leaf) if is_kept else leaf
