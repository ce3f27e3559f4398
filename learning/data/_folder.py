"""The stored form: a folder with a manifest, and a `.npy` file for each array."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from fedjax_core._util._files import replacing
from fedjax_core._util._text import printable

from ._client_ids import as_id_array
from ._contents import UNRECORDED, Contents
from ._sources import VALUE_OPTIONS
from ._storage import Column, SharedFile, Text, blocks, map_file, raw_bytes

T = TypeVar("T")

MANIFEST = "fedjax-core.json"
_FORMAT = "fedjax-core data set"
_VERSION = 2  # Version 1 has no `reading`, and is still written for data that needs none.


def write_folder(contents: Contents, fingerprint: str, path: Path) -> None:
    """Writes beside `path` and then renames, so that `path` is either absent or complete."""
    if path.is_symlink() or (path.exists() and (not path.is_dir() or any(path.iterdir()))):
        raise FileExistsError(
            f"{path} exists, and is never replaced. Remove it, or save elsewhere."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.mkdir()
        _write_array(partial / "sizes.npy", contents.sizes)
        (partial / "client_ids.json").write_text(json.dumps(contents.client_ids.tolist()))
        manifest = {
            "format": _FORMAT,
            "version": 1,
            "fingerprint": fingerprint,
            "columns": [
                {"name": name, "dtype": _write_column(partial, number, column)}
                for number, (name, column) in enumerate(contents.columns.items())
            ],
            "classes": dict(contents.classes),
            "feature_names": contents.feature_names,
        }
        if contents.fitted != (UNRECORDED,):
            manifest["fitted"] = contents.fitted
        if contents.reading.keys() & VALUE_OPTIONS:
            manifest.update(version=_VERSION, reading=contents.reading)
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", newline="\n")


def _write_column(folder: Path, number: int, column: Column) -> str:
    if isinstance(column, Text):
        _write_array(folder / f"column-{number}.npy", column.buffer)
        _write_array(folder / f"column-{number}-offsets.npy", column.offsets)
        return column.kind
    _write_array(folder / f"column-{number}.npy", column)
    return column.dtype.name


def _write_array(path: Path, array: np.ndarray) -> None:
    header = {"descr": _description(array.dtype), "fortran_order": False, "shape": array.shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(map(raw_bytes, blocks(array)))


def _description(dtype: np.dtype) -> str:
    """NumPy cannot name bfloat16 and its kin, so their files hold raw items."""
    return dtype.str if issubclass(dtype.type, np.number | np.bool_) else f"|V{dtype.itemsize}"


def read_folder(path: Path) -> tuple[Contents, str]:
    """The contents, with their columns mapped, and their fingerprint."""

    def build(manifest: dict[str, Any]) -> tuple[Contents, str]:
        return _read_contents(path, manifest), str(manifest["fingerprint"])

    return read_versioned(
        path / MANIFEST, _FORMAT, _VERSION, build, f"{path} is a damaged data set"
    )


def read_versioned(
    file: Path, kind: str, newest: int, build: Callable[[dict[str, Any]], T], if_damaged: str
) -> T:
    """Builds a value from a JSON object that states its format and version."""
    text = file.read_bytes()
    try:
        fields = json.loads(text)
        if fields["format"] != kind:
            raise ValueError(f"{file.name} is of another format")
        if fields["version"] in range(1, newest + 1):
            return build(fields)
    except (
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        AttributeError,
        FileNotFoundError,
        RecursionError,
    ) as error:
        cause = f"{file.name} lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{if_damaged}: {cause}. Save it again.") from None
    raise ValueError(
        f"{file} has format version {fields['version']!r}, but this release reads up to version "
        f"{newest}. Upgrade fedjax-core."
    )


def _read_contents(path: Path, manifest: dict[str, Any]) -> Contents:
    ids = as_id_array(json.loads((path / "client_ids.json").read_bytes()))
    sizes = np.array(_map_array(path / "sizes.npy", np.int64))
    if not len(ids) or sizes.shape != ids.shape or sizes.min() < 0 or np.any(ids[1:] <= ids[:-1]):
        raise ValueError("its client ids and sizes do not agree")
    columns: dict[str, Column] = {}
    shared = SharedFile(len(manifest["columns"]))
    for number, entry in enumerate(manifest["columns"]):
        name, file = str(entry["name"]), path / f"column-{number}.npy"
        if entry["dtype"] in ("str", "bytes"):
            buffer = _map_array(file, np.uint8)
            offsets = _map_array(path / f"column-{number}-offsets.npy", np.int64)
            if (offsets[0], offsets[-1]) != (0, len(buffer)):
                raise ValueError(f"the offsets of column {name!r} do not span its text")
            columns[name] = Text(buffer, offsets, entry["dtype"] == "bytes")
        else:
            columns[name] = _map_array(file, jnp.dtype(entry["dtype"]))
        columns[name] = shared.pooled(columns[name])
    if {len(column) for column in columns.values()} != {sizes.sum()}:
        raise ValueError(f"its columns do not all have the {sizes.sum():,} rows of its clients")
    classes = {name: tuple(names) for name, names in manifest["classes"].items()}
    fitted = tuple(printable(str(phrase)) for phrase in manifest.get("fitted", [UNRECORDED]))
    features, reading = tuple(manifest["feature_names"]), dict(manifest.get("reading", {}))
    return Contents(columns, ids, sizes, classes, features, fitted, reading)


def _map_array(path: Path, dtype: Any) -> np.ndarray:
    dtype = np.dtype(dtype)
    with path.open("rb") as file:
        try:
            np.lib.format.read_magic(file)
            shape, is_fortran, found = np.lib.format.read_array_header_1_0(file)
        except ValueError:
            raise ValueError(f"{path.name} has no whole .npy header") from None
        is_number = dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number)
        if is_fortran or not shape or not is_number or found.str != _description(dtype):
            raise ValueError(f"{path.name} does not hold rows of {dtype}")
        declared, held = math.prod(shape) * dtype.itemsize, path.stat().st_size - file.tell()
        if declared != held:
            raise ValueError(f"{path.name} declares {declared:,} bytes but holds {held:,}")
        return map_file(file, shape, dtype, file.tell())
