"""Checkpoint files, and the folder that keeps the latest and the one before it."""

import json
import os
import re
import time
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_instance
from fedjax_core._util._text import printable
from fedjax_core._util._trees import is_key

from ..models._model import Model, ModelWeights, as_weights
from ._changes import leaf_differences
from ._frozen import FrozenArrays, on_device
from ._history import Record, blank_if_untrained, decode, encode, flatten
from ._identity import describe_leaves
from ._samplers import Cohorts

# A checkpoint that needs no file of frozen arrays is written in version 2.
_FORMAT, _VERSION = "fedjax-core checkpoint", 3
_FILE_NAME = re.compile(r"checkpoint-(\d+)\.fc")
_KEPT = 2
# Without `checkpoint_every`: so many seconds apart, or so many times as long as a save takes.
_LEAST_SECONDS, _LEAST_SAVES = 10.0, 50
# Text may unpack to the larger of these. At level 1, zlib packs at most about 230 times.
_MOST_BYTES, _MOST_RATIO, _LEVEL = 2**28, 250, 1
_HEADER_TYPES: dict[str, Any] = {
    "name": str,
    "round": int,
    "identity": dict,
    "state": dict,
    "weights": dict,
    "changes": list,
    "evaluations": list,
    "best": dict | None,
    "eval_every": int | None,
    "accounting": dict | None,
    "owes_callbacks": bool,
    "frozen": list,
}


def is_writer() -> bool:
    """Under `jax.distributed` every process runs the same loop, and only the first one writes."""
    return jax.process_index() == 0


class DamagedError(ValueError):
    """A file that no release could read, as opposed to one that needs a newer release."""


class Change(NamedTuple):
    """A difference that `allow_changes` let through, after so many rounds."""

    round: int
    text: str
    is_of_training: bool


class Checkpoint(NamedTuple):
    """A run after some rounds. `docs/formats.md` describes the header.

    Attributes:
      state: The leaves of the state.
      weights: `None` for a process that has no model.
      best: The leaves of the weights that `keep_best` has chosen.
      cohorts: `None` in a file of version 1, whose header has only their digest.
    """

    header: dict[str, Any]
    records: list[Record]
    state: list[Any]
    weights: ModelWeights | None
    best: list[Any]
    cohorts: Cohorts | None


class CheckpointFolder:
    """Reads and writes the checkpoints of one run.

    With `shares_parent`, its frozen arrays are stored in the folder above, for several runs.
    """

    def __init__(self, path: Path, shares_parent: bool = False) -> None:
        self.path, self._frozen = path, FrozenArrays(path, shares_parent)
        self._damaged: list[Path] = []
        self._whole: Path | None = None
        self._next_save = time.monotonic() + _LEAST_SECONDS
        self._history = _PackedLines()
        self._ids: _PackedLines | None = None

    def files(self) -> list[Path]:
        """The newest first."""
        paths = self.path.iterdir() if self.path.is_dir() else ()
        numbered = [(int(m[1]), path) for path in paths if (m := _FILE_NAME.fullmatch(path.name))]
        return [path for _, path in sorted(numbered, reverse=True)]

    def read(self, path: Path, at_hand: Iterable[Any] = ()) -> Checkpoint:
        """A file of this folder. For a frozen array, it takes an equal one that is `at_hand`."""
        found = _read(path)
        arrays = found.state, found.weights, found.best
        state, weights, best = self._frozen.put_back(arrays, found.header["frozen"], at_hand)
        return found._replace(state=state, weights=weights, best=best)

    def latest(self, at_hand: Iterable[Any] = ()) -> Checkpoint | None:
        """The newest whole checkpoint, or `None` if there is no file at all."""
        problems: list[str] = []
        for path in self.files():
            try:
                checkpoint = self.read(path, at_hand)
            except DamagedError as error:
                problems.append(str(error))
                self._damaged.append(path)
                continue
            if problems:
                message = f"{' '.join(problems)} Falling back to the one before, {path.name}."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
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

    def forget_history(self) -> None:
        """To be called when records that were saved have changed."""
        self._history = _PackedLines()

    def save(self, checkpoint: Checkpoint) -> None:
        started, number = time.monotonic(), checkpoint.header["round"]
        path = self.path / f"checkpoint-{number:08d}.fc"
        while self._damaged:  # Set aside, or they would count as the newest.
            damaged = self._damaged.pop()
            damaged.replace(damaged.with_suffix(".damaged"))
        try:
            fc.save(self._content(checkpoint), path)
        except OSError as error:
            kept = f" {self._whole.name} is whole, and can be resumed." if self._whole else ""
            problem = f"Cannot write the checkpoint of round {number} in {self.path}"
            raise OSError(error.errno, f"{problem}: {error.strerror or error}.{kept}") from error
        self._whole = path
        for old in self.files()[_KEPT:]:
            old.unlink()
        now = time.monotonic()
        self._next_save = now + max(_LEAST_SECONDS, _LEAST_SAVES * (now - started))

    def _content(self, checkpoint: Checkpoint) -> dict[str, Any]:
        header, records, state, weights, best, cohorts = checkpoint
        assert cohorts is not None
        self._history.extend(map(encode, records[self._history.count :]))
        if self._ids is None:
            self._ids = _PackedLines()
            self._ids.extend([json.dumps(cohorts.ids.tolist())])
        ends = np.array(cohorts.ends[: len(records)], "<i8")
        arrays, frozen = self._frozen.take_out(
            {"state": state, "weights": weights or (), "best": best}
        )
        version = {"version": _VERSION, "frozen": frozen} if frozen else {"version": 2}
        text = json.dumps({"format": _FORMAT, **version, **header})
        return {
            "header": np.frombuffer(text.encode(), np.uint8),
            "history": self._history.to_array(),
            "client_ids": self._ids.to_array(),
            "cohort_members": np.array(cohorts.members[: ends[-1]], np.uint32),
            "cohort_sizes": np.diff(ends, prepend=0).astype(np.uint32),
            # The weights are in the state too, but the archive stores equal arrays once.
            **jax.tree.map(_on_host, arrays),
        }


class _PackedLines:
    """Compressed text. A line is packed once, however many checkpoints hold it."""

    def __init__(self) -> None:
        self.count = 0
        self._compressor, self._packed = zlib.compressobj(_LEVEL), bytearray()

    def extend(self, lines: Iterable[str]) -> None:
        ended = [f"{line}\n" for line in lines]
        self._packed += self._compressor.compress("".join(ended).encode())
        self.count += len(ended)

    def to_array(self) -> np.ndarray:
        return np.frombuffer(self._packed + self._compressor.copy().flush(), np.uint8)


def _unpack(packed: np.ndarray) -> bytes:
    unpacker = zlib.decompressobj()
    text = unpacker.decompress(packed.tobytes(), max(_MOST_BYTES, _MOST_RATIO * packed.nbytes))
    if not unpacker.eof:
        raise ValueError("its text is cut short, or unpacks to far more than its size")
    return text


def _read(path: Path) -> Checkpoint:
    try:
        content = fc.load(path)
    except ValueError as error:
        if "newer format" in str(error):
            raise
        raise DamagedError(str(error)) from error
    try:
        header = json.loads(content["header"].tobytes())
        if header["format"] != _FORMAT:
            raise ValueError("it has another format")
        if header["version"] <= _VERSION:
            return _parse(header, content)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError, zlib.error) as e:
        cause = printable(f"it lacks {e}" if isinstance(e, KeyError) else str(e))[:200]
        raise DamagedError(f"Cannot load {path}: it is not a checkpoint ({cause}).") from None
    raise ValueError(
        f"Cannot load {path}: it has the newer checkpoint format {header['version']}, and this "
        f"release reads up to {_VERSION}. Upgrade fedjax-core."
    )


def _parse(header: dict[str, Any], content: dict[str, Any]) -> Checkpoint:
    records = [decode(line) for line in _unpack(content["history"]).splitlines()]
    if not 0 < len(records) == header["round"]:
        raise ValueError("its history does not have its rounds")
    for number, record in enumerate(records, 1):
        if record["round"] != number or any(isinstance(x, str) for _, x in flatten(record)):
            raise ValueError(f"its history has other things than numbers in round {number}")
    cohorts, best = None, content.get("best", [])
    if header["version"] == 1:
        records, identity = list(map(blank_if_untrained, records)), header["identity"]
        header |= {"state": identity["state"], "changes": [], "best": None}
        header["evaluations"] = [""] if "eval_data" in identity else []
    else:
        cohorts = _parse_cohorts(content, header["unknown_cohorts"], len(records))
    header.setdefault("frozen", [])
    _check_header(header, len(content["state"]), len(best))
    weights = ModelWeights(*content["weights"]) if content["weights"] else None
    positions = {
        x for x in jax.tree.leaves((content["state"], weights, best)) if isinstance(x, int)
    }
    if not positions <= set(range(len(header["frozen"]))):
        raise ValueError("it lacks some of its frozen arrays")
    return Checkpoint(header, records, content["state"], weights, best, cohorts)


def _check_header(header: dict[str, Any], state_leaves: int, best_leaves: int) -> None:
    for name, kind in _HEADER_TYPES.items():
        if not isinstance(header[name], kind):
            raise TypeError(f"its `{name}` is a {type(header[name]).__name__}")
    header["changes"] = [
        Change(int(number), printable(text), bool(is_of_training))
        for number, text, is_of_training in header["changes"]
    ]
    if not re.fullmatch("[0-9a-f]{16}", header["name"]):  # It goes into the name of a log.
        raise ValueError("its `name` is not 16 hexadecimal digits")
    if not all(isinstance(digest, str) for digest in header["frozen"]):
        raise TypeError("its `frozen` has other things than digests")
    best = header["best"] or {}
    if not 0 < best.get("round", 1) <= header["round"]:
        raise ValueError("its best round is none of its rounds")
    if len(header["state"]) > state_leaves or len(best.get("leaves", ())) > best_leaves:
        raise ValueError("it lacks some of its arrays")


def _parse_cohorts(content: dict[str, Any], unknown: int, rounds: int) -> Cohorts:
    ids = np.array(json.loads(_unpack(content["client_ids"])), object)
    members, ends = content["cohort_members"], np.cumsum(content["cohort_sizes"], dtype=np.int64)
    if len(ends) != rounds or ends[-1] != len(members) or np.any(members >= len(ids)):
        raise ValueError("its cohorts do not fit its rounds and its clients")
    return Cohorts(ids, members, ends, int(unknown))


def load_weights(path: str | os.PathLike[str], model: Model | None = None) -> ModelWeights:
    """The trained weights in a checkpoint, without the algorithm or the data that made it.

    Args:
      path: A `checkpoint_dir`, whose latest whole checkpoint is read, or one file. Large frozen
        weights are in a file `frozen-*.fc` of their own, which must lie beside it.
      model: If given, the weights must fit it, and come in its own containers. Otherwise dicts,
        lists and tuples are as they were, and other classes come back as `fc.load` gives them.
    """
    if model is not None:
        check_instance("model", model, Model)
    path = Path(path).expanduser()
    checkpoint = (
        CheckpointFolder(path).latest()
        if path.is_dir()
        else CheckpointFolder(path.parent).read(path)
    )
    if checkpoint is None:
        raise FileNotFoundError(f"There is no checkpoint in {path}.")
    weights: Any = checkpoint.weights
    if weights is None:
        raise ValueError(
            f"The process in {path} has no model. To get its state, repeat its call of `simulate`."
        )
    if "population/ids" in checkpoint.header["state"]:
        warnings.warn(
            f"The clients of the run in {path} have weights of their own, and these are only the "
            "server's. For a client's, repeat the call of `simulate`, and use "
            "process.get_model_weights(run.state, client=id).",
            RuntimeWarning,
            stacklevel=2,
        )
    if model is not None:
        shapes = as_weights(model._shapes)
        if differences := leaf_differences(checkpoint.header["weights"], describe_leaves(shapes)):
            difference = printable(differences[0])
            raise ValueError(f"The weights in {path} are of another model: {difference}.")
        weights = jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(weights))
    return jax.tree.map(on_device, weights)


def _on_host(leaf: Any) -> Any:
    """NumPy arrays load without touching a device. Keys have no NumPy form."""
    return leaf if is_key(leaf) or isinstance(leaf, int) else np.asarray(leaf)
