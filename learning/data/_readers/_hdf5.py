"""TensorFlow Federated's older layout: the dataset `/examples/CLIENT/FEATURE` for each column."""

import math
from pathlib import Path
from typing import Any

from fedjax_core._util._optional import require

from .._contents import Contents
from .._options import Options
from ._files import check_not_empty, check_unpacked, split_and_rest
from ._gathering import Gatherer

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def read_hdf5(path: Path, options: Options) -> Contents:
    h5py, gatherer, declared = require("h5py", "data"), Gatherer(path, options), 0
    options.check_no_split(path, split_and_rest(path)[0])
    check_not_empty(path)
    try:
        with h5py.File(path, "r") as file:
            clients = _member(file, "examples", h5py.Group, path)
            for owner in clients:
                group, columns = _member(clients, owner, h5py.Group, path), {}
                for name in filter(gatherer.wants, sorted(group)):
                    dataset = _member(group, name, h5py.Dataset, path)
                    _check_stored(dataset, path)
                    check_unpacked(path, declared := declared + dataset.nbytes)
                    columns[name] = dataset[()]
                gatherer.add_client(owner, columns)
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None):  # The system's own, such as a full disk.
            raise
        raise ValueError(f"{path} is truncated, damaged or not an HDF5 file: {error}") from None
    return gatherer.finish()


def _member(group: Any, name: str, kind: type, path: Path) -> Any:
    """Links are not followed, as they may lead to other files."""
    is_here = isinstance(group.get(name, getlink=True), require("h5py", "data").HardLink)
    if not is_here or not isinstance(member := group[name], kind):
        raise ValueError(
            f"{path} lacks the {kind.__name__.lower()} {group.name.rstrip('/')}/{name}. The layout "
            "of TensorFlow Federated is /examples/CLIENT/FEATURE."
        )
    return member


def _check_stored(dataset: Any, path: Path) -> None:
    settings, held = dataset.id.get_create_plist(), dataset.id.get_storage_size()
    if settings.get_external_count() or dataset.is_virtual:
        raise ValueError(f"{path} keeps {dataset.name} in other files, which are not read.")
    is_whole = held >= dataset.nbytes
    if settings.get_nfilters():  # A chunk that was never written would read as zeros.
        grid = (-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
        is_whole = dataset.id.get_num_chunks() >= math.prod(grid)
    if not is_whole or held > path.stat().st_size:
        raise ValueError(
            f"{path} declares {dataset.nbytes:,} bytes for {dataset.name}, but does not hold them."
        )
