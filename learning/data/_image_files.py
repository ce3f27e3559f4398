"""Reads the files in which MNIST and its kin (IDX) and CIFAR-10 are distributed."""

import math
import re
import struct
import tarfile
from pathlib import Path
from typing import IO

import numpy as np

from ._client_ids import as_id_array, group_rows
from ._columns import Collector
from ._contents import Contents
from ._sources import MissingSplit, Options, check_unpacked, folded, is_packed, open_unpacked
from ._storage import blocks

_BLOCK_BYTES = 1 << 20
# Each role's type byte, dtype and rank. Column 2 of QMNIST's extended labels is the writer.
_LAYOUTS = {
    "images": (0x08, "u1", 3),
    "labels": (0x08, "u1", 1),
    "writers": (0x0B, ">i2", 1),
    "extended labels": (0x0C, ">i4", 2),
}
_WRITER_NAMES = ("writer", "writers", "writer_id")
# A leading dot marks the "._" companions that macOS leaves beside copied files.
_FILE_NAME = re.compile(
    r"(?P<prefix>[^.].*[-_]|)(?P<split>train|t10k|test)-(?P<role>images|labels)"
    r"[-.]idx[13]-ubyte(\.gz)?"
)

_BATCHES = {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]}
_RECORD_BYTES = 1 + 3 * 32 * 32  # The label, then the red, green and blue planes.


def is_idx(path: Path) -> bool:
    return _FILE_NAME.fullmatch(path.name) is not None


def read_idx_folder(folder: Path, options: Options) -> Contents:
    """Returns one split's images, scaled to [0, 1], and its labels."""
    split = options.choose_split(("train", "test"), folder)
    image_paths, label_paths = _find_files(folder, split)
    images, labels = _read_copies(image_paths, "images"), _read_copies(label_paths, "labels")
    if len(images) != len(labels):
        raise ValueError(
            f"{image_paths[0]} holds {len(images)} images, "
            f"but {label_paths[0]} holds {len(labels)} labels."
        )
    owners = np.zeros(len(labels), np.int64)
    if options.client_column is not None:
        owners = _read_writers(folder, split, options.client_column, labels)
    return _scaled_images(images, labels, owners)


def _scaled_images(images: np.ndarray, labels: np.ndarray, owners: np.ndarray) -> Contents:
    ids, sizes, order = group_rows(as_id_array(owners))
    x, y = Collector(), Collector()
    for block in blocks(images, order):
        x.add({"x": np.divide(block, 255, dtype=np.float32)}, "the images")
    y.add({"y": labels.astype(np.int32)}, "the labels")
    return Contents(x.finish() | y.finish(order), ids, sizes)


def _read_writers(folder: Path, split: str, column: str, labels: np.ndarray) -> np.ndarray:
    if folded(column) not in _WRITER_NAMES:
        raise ValueError(f"For IDX files, `client_column` must be 'writer', but got {column!r}.")
    stems = ["train"] if split == "train" else ["t10k", "test"]
    plain = [p for stem in stems for p in sorted(folder.glob(f"{stem}-writers[-.]idx1-short*"))]
    if plain:
        writers = _read_copies(plain, "writers")
        if len(writers) != len(labels):
            raise ValueError(f"{plain[0]} holds {len(writers)} writers for {len(labels)} images.")
        return writers
    if extended := sorted(folder.glob(f"qmnist-{split}-labels-idx2-int*")):
        rows = _read_copies(extended, "extended labels")[: len(labels)]
        if rows.shape[1] < 3 or not np.array_equal(rows[:, 0], labels):
            raise ValueError(f"The labels in {extended[0]} are not those of the images beside it.")
        return rows[:, 2]
    raise FileNotFoundError(
        f"{folder} names no writers: expected {stems[0]}-writers-idx1-short or "
        f"qmnist-{split}-labels-idx2-int, with or without .gz."
    )


def _find_files(folder: Path, split: str) -> list[list[Path]]:
    """Returns the files that hold the split's images, and those that hold its labels."""
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    matches = [match for name in names if (match := _FILE_NAME.fullmatch(name))]
    # Across both splits, or one data set could be tested on another.
    name_by_prefix = {match["prefix"]: match.string for match in matches}
    if len(name_by_prefix) > 1:
        raise ValueError(
            f"{folder} holds several data sets ({', '.join(name_by_prefix.values())}). "
            "Give each a folder of its own."
        )
    prefix = next(iter(name_by_prefix), "")
    stems = ["train"] if split == "train" else ["t10k", "test"]
    found = []
    for role, rank in (("images", 3), ("labels", 1)):
        paths = [folder / m.string for m in matches if m["split"] in stems and m["role"] == role]
        if not paths:
            wanted = " or ".join(f"{prefix}{stem}-{role}-idx{rank}-ubyte" for stem in stems)
            is_partial = any(match["split"] in stems for match in matches)
            raise (FileNotFoundError if is_partial else MissingSplit)(
                f"{folder} has no {split} {role}: expected {wanted}, with or without .gz."
            )
        found.append(paths)
    return found


def _read_copies(paths: list[Path], role: str) -> np.ndarray:
    """Reads files that must be equal, such as an archive and its unpacked copy."""
    values = _read_file(paths[0], role)
    for path in paths[1:]:
        if not np.array_equal(values, _read_file(path, role)):
            raise ValueError(f"{paths[0]} and {path} hold different {role}. Remove one of them.")
    return values


def _read_file(path: Path, role: str) -> np.ndarray:
    dtype = np.dtype(_LAYOUTS[role][1])
    with open_unpacked(path) as file:
        shape = _read_shape(file, path, role)
        size = math.prod(shape) * dtype.itemsize
        if is_packed(path):
            check_unpacked(path, size)
        else:
            _check_size(path, size, path.stat().st_size - file.tell())
        # In blocks, so that memory follows what the file holds and not what it declares.
        values = bytearray()
        while len(values) <= size and (block := file.read(_BLOCK_BYTES)):
            values += block
    _check_size(path, size, len(values))
    return np.frombuffer(values, dtype).reshape(shape)


def _read_shape(file: IO[bytes], path: Path, role: str) -> tuple[int, ...]:
    type_byte, _, rank = _LAYOUTS[role]
    magic = bytes([0, 0, type_byte, rank])
    header = file.read(4 + 4 * rank)
    if not header:
        raise ValueError(f"{path} is empty.")
    if not magic.startswith(header[:4]):
        raise ValueError(
            f"{path} is not an IDX file of {role}: it starts with the bytes "
            f"{header[:4].hex(' ')}, and not {magic.hex(' ')}."
        )
    if len(header) < 4 + 4 * rank:
        raise ValueError(f"{path} is truncated: it ends inside its header.")
    shape = struct.unpack(f">{rank}I", header[4:])
    if 0 in shape:
        raise ValueError(f"{path} is empty: it declares the shape {shape}.")
    return shape


def _check_size(path: Path, declared: int, found: int) -> None:
    if found < declared:
        raise ValueError(
            f"{path} is truncated: it declares {declared:,} bytes of values but holds {found:,}."
        )
    if found > declared:
        raise ValueError(f"{path} holds more than the {declared:,} bytes of values it declares.")


def read_cifar10(path: Path, split: str) -> Contents:
    """Reads the binary archive. The Python archive holds pickles, and is never read."""
    found = {}
    try:
        with open_unpacked(path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
            for member in archive:
                name = member.name.rpartition("/")[2]
                if name in _BATCHES[split] and member.isfile():
                    found[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
    except tarfile.TarError as error:
        raise ValueError(f"{path} is truncated or is not a tar archive: {error}.") from None
    for name in _BATCHES[split]:
        if not found.get(name) or len(found[name]) % _RECORD_BYTES:
            raise ValueError(f"{path} lacks a whole {name}. It must be CIFAR-10's binary version.")
    joined = b"".join(found.pop(name) for name in _BATCHES[split])
    records = np.frombuffer(joined, np.uint8).reshape(-1, _RECORD_BYTES)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return _scaled_images(images, records[:, 0], np.zeros(len(records), np.int64))
