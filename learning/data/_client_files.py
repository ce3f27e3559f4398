"""Reads files that list clients one by one: TFF's HDF5, LEAF's JSON, and plays."""

import io
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_core._util._optional import require

from ._client_ids import as_id_array, group_rows
from ._columns import Collector
from ._contents import Contents, rows_of
from ._sequences import character_sequences
from ._sources import (
    Options,
    check_not_empty,
    check_unpacked,
    find_column,
    match_column,
    open_unpacked,
    split_and_rest,
)

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


class ClientRows:
    """Groups rows by client. They come in runs, and one client may own many of those."""

    def __init__(self, source: object, options: Options) -> None:
        self._source, self._unwanted = source, options.drop_columns
        self._collector, self._seen = Collector(), set[str]()
        self._owners: list[Any] = []
        self._lengths: list[int] = []

    def wants(self, column: str) -> bool:
        self._seen.add(column)
        return match_column(column, self._unwanted) is None

    def add_client(self, owner: Any, columns: Mapping[str, Any], declared: Any = None) -> None:
        where = f"client {owner!r} of {self._source}"
        count = self._collector.add({n: c for n, c in columns.items() if self.wants(n)}, where)
        if declared is not None and declared != count:
            raise ValueError(
                f"{self._source} declares {declared!r} examples for client {owner!r}, "
                f"but holds {count}."
            )
        self._add_owners([(owner, count)])

    def add_runs(
        self, runs: Iterable[tuple[Any, int]], columns: Mapping[str, Any], where: str
    ) -> None:
        self._collector.add(columns, where)
        self._add_owners(runs)

    def _add_owners(self, runs: Iterable[tuple[Any, int]]) -> None:
        check_unpacked(self._source, self._collector.nbytes)
        for owner, length in runs:
            self._owners.append(owner)
            self._lengths.append(length)

    def finish(self) -> Contents:
        lengths = np.array(self._lengths, np.int64)
        if not lengths.any():
            raise ValueError(f"{self._source} holds no examples.")
        for name in self._unwanted:
            find_column(name, sorted(self._seen), "drop_columns", self._source)
        ids, num_runs, order = group_rows(as_id_array(self._owners))
        if order is not None:
            starts, lengths = (np.cumsum(lengths) - lengths)[order], lengths[order]
            order = rows_of(starts, lengths)
        columns = self._collector.finish(order)
        if not columns:
            raise ValueError(f"No column of {self._source} is left.")
        return Contents(columns, ids, np.add.reduceat(lengths, np.cumsum(num_runs) - num_runs))


def read_hdf5(path: Path, options: Options) -> Contents:
    """The file has a dataset `/examples/CLIENT/FEATURE` for each client's column."""
    h5py, rows, declared = require("h5py", "data"), ClientRows(path, options), 0
    options.check_no_split(path, split_and_rest(path)[0])
    check_not_empty(path)
    try:
        with h5py.File(path, "r") as file:
            clients = _hdf5_member(file, "examples", h5py.Group, path)
            for owner in clients:
                group, columns = _hdf5_member(clients, owner, h5py.Group, path), {}
                for name in filter(rows.wants, sorted(group)):
                    dataset = _hdf5_member(group, name, h5py.Dataset, path)
                    _check_stored(dataset, path)
                    check_unpacked(path, declared := declared + dataset.nbytes)
                    columns[name] = dataset[()]
                rows.add_client(owner, columns)
    except (OSError, KeyError, RuntimeError) as error:
        if getattr(error, "errno", None):  # The system's own, such as a full disk.
            raise
        raise ValueError(f"{path} is truncated, damaged or not an HDF5 file: {error}") from None
    return rows.finish()


def _hdf5_member(group: Any, name: str, kind: type, path: Path) -> Any:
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


def read_leaf(paths: Sequence[Path], options: Options) -> Contents:
    """Each file is a shard, which holds the `x` and `y` of some users."""
    rows = ClientRows(paths[0] if len(paths) == 1 else paths[0].parent, options)
    homes: dict[str, Path] = {}
    for path in paths:
        for user, count, data in _leaf_users(path):
            if user in homes:
                raise ValueError(f"User {user!r} is in {homes[user]} and again in {path}.")
            homes[user] = path
            # LEAF's script skips the test windows that overlap the training text, but counts them.
            x = data["x"]
            if x and isinstance(x, list) and isinstance(x[0], str):
                count = len(x) if count == len(x) + len(x[0]) - 1 else count
            rows.add_client(user, _leaf_columns(data), count)
    return rows.finish()


def _leaf_users(path: Path) -> list[tuple[str, Any, dict[str, Any]]]:
    with open_unpacked(path) as file:
        text = file.read()
    try:
        shard = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}.") from None
    try:
        users, by_user = list(map(str, shard["users"])), shard["user_data"]
        counts = shard.get("num_samples", [None] * len(users))
        found = [{name: by_user[user][name] for name in "xy"} for user in users]
        if len(counts) == len(users) and by_user.keys() == set(users):
            return list(zip(users, counts, found, strict=True))
        cause = "its users, num_samples and user_data differ in length"
    except KeyError as error:
        cause = f"it lacks {error}"
    except (TypeError, AttributeError):
        cause = "it is not an object with users and user_data"
    raise ValueError(f"{path} is not in LEAF's layout: {cause}.")


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"it holds {constant}")


def _leaf_columns(data: dict[str, Any]) -> dict[str, Any]:
    x, y = data["x"], data["y"]
    # FedProx's generator writes its classes as 3.0.
    if isinstance(y, list) and all(isinstance(v, float) and v.is_integer() for v in y):
        y = np.array(y, np.int64) if max(map(abs, y), default=0) < 2**31 else y
    is_fields = isinstance(x, list) and x and all(_is_strings(row) for row in x)
    if is_fields and len(set(map(len, x))) == 1:
        return {f"x_{i}": list(field) for i, field in enumerate(zip(*x, strict=True))} | {"y": y}
    return {"x": x, "y": y}


def _is_strings(row: Any) -> bool:
    return isinstance(row, list) and set(map(type, row)) == {str}


def looks_like_play(head: bytes) -> bool:
    lines = [line.strip() for line in head.strip().splitlines()[:-1]]
    openers = [line for before, line in itertools.pairwise([b"", *lines]) if line and not before]
    return len(openers) > 1 and sum(line.endswith(b":") for line in openers) > len(openers) / 2


def read_play(path: Path, options: Options) -> Contents:
    """Speeches lie between blank lines, each under its speaker's name and a colon."""
    rows = ClientRows(path, options)
    with open_unpacked(path) as file, io.TextIOWrapper(file, "utf-8-sig") as text:
        numbered = enumerate((line.rstrip() for line in text), 1)
        try:
            for has_text, block in itertools.groupby(numbered, lambda pair: bool(pair[1])):
                if not has_text:
                    continue
                (number, heading), *speech = block
                if not heading.endswith(":"):
                    raise ValueError(
                        f"{path}, line {number}: a speech must start with its speaker and a colon, "
                        f"but starts with {heading[:60]!r}."
                    )
                snippets = ["\n".join(line for _, line in speech)] if speech else []
                rows.add_client(heading[:-1].strip(), {"snippets": snippets})
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    contents = rows.finish()
    kept = [find_column(x, contents.columns, "text_columns", path) for x in options.text_columns]
    return contents if kept else character_sequences(contents, "snippets")
