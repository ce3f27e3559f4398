"""One checkpoint: a value of `fc.save` that holds a header, the history, the state and weights."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import fedjax_core as fc

from ..models._model import ModelWeights
from ._leaves import is_key
from ._records import Record, decode, encode

FORMAT, VERSION = "fedjax-core checkpoint", 1


class DamagedError(ValueError):
    """A file that no release could read, as opposed to one that needs a newer release."""


class Checkpoint(NamedTuple):
    header: dict[str, Any]
    history: bytes
    leaves: list[Any]
    weights: ModelWeights

    def records(self) -> list[Record]:
        return [decode(line) for line in zlib.decompress(self.history).splitlines()]


class PackedHistory:
    """Compressed JSON Lines. A record is encoded once, however many checkpoints hold it."""

    def __init__(self) -> None:
        self.count = 0
        self._compressor, self._packed = zlib.compressobj(), bytearray()

    def extend(self, records: Iterable[Record]) -> None:
        lines = [f"{encode(record)}\n" for record in records]
        self._packed += self._compressor.compress("".join(lines).encode())
        self.count += len(lines)

    def to_bytes(self) -> bytes:
        return b"".join([self._packed, self._compressor.copy().flush()])


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    header = json.dumps({"format": FORMAT, "version": VERSION, **checkpoint.header})
    content = {
        "header": np.frombuffer(header.encode(), np.uint8),
        "history": np.frombuffer(checkpoint.history, np.uint8),
        # The weights are in the state too, but the archive stores equal arrays once.
        "state": [_on_host(leaf) for leaf in checkpoint.leaves],
        "weights": jax.tree.map(_on_host, checkpoint.weights),
    }
    fc.save(content, path)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        content = fc.load(path)
    except ValueError as error:
        if "newer format" in str(error):
            raise
        raise DamagedError(str(error)) from error
    try:
        header = json.loads(content["header"].tobytes())
        if header["format"] != FORMAT:
            raise KeyError("format")
        if header["version"] <= VERSION:
            weights = ModelWeights(*content["weights"])
            return Checkpoint(header, content["history"].tobytes(), content["state"], weights)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedError(f"Cannot load {path}: it is not a checkpoint of simulate.") from error
    raise ValueError(
        f"Cannot load {path}: it has the newer checkpoint format {header['version']}, and this "
        f"release reads up to {VERSION}. Upgrade fedjax-core."
    )


def _on_host(leaf: Any) -> Any:
    """NumPy arrays load without touching a device. Keys have no NumPy form."""
    return leaf if is_key(leaf) else np.asarray(leaf)
