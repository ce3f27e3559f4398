"""Finds the format, the splits and the clients of a file or a folder, and calls its reader."""

import dataclasses
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ._cells import Batch, arrow
from ._client_files import HDF5_MAGIC, looks_like_play, read_hdf5, read_leaf, read_play
from ._contents import Contents
from ._csv import csv_batches
from ._dataset import FederatedDataset, from_contents
from ._display import listing
from ._folder import MANIFEST, read_folder
from ._image_files import is_idx, read_idx_folder
from ._sources import (
    TABLE_OPTIONS,
    TEXT_FILE_OPTIONS,
    Options,
    find_column,
    open_unpacked,
    split_and_rest,
    unpacked_name,
    warn,
)
from ._sqlite import SQLITE_MAGIC, read_sqlite
from ._table import read_table
from ._typed_tables import npz_batches, npz_splits, parquet_batches

_KINDS = {
    **dict.fromkeys([".sqlite", ".sqlite3", ".db"], "SQLite"),
    **dict.fromkeys([".h5", ".hdf5"], "HDF5"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".data"], "CSV"),
    **dict.fromkeys([".parquet", ".pq"], "Parquet"),
    ".npz": "NPZ",
    ".json": "LEAF",
    ".txt": "text",
}
# Often a table, and often not. In a folder these count only if there is no other data.
_OTHER_TABLES = (".dat", ".base", ".train", ".test", ".psv")
_MAGIC = {SQLITE_MAGIC: "SQLite", HDF5_MAGIC: "HDF5", b"PAR1": "Parquet"}
_FORMATS = "SQLite, HDF5, LEAF's JSON, Parquet, CSV, TSV, NPZ, IDX and saved data sets"
_SPLIT_FOLDERS = ("train", "test", "val", "valid", "validation", "heldout", "held_out")
_NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e|notice|sha256sums)\b", re.IGNORECASE)

_TABLE_READERS = {"CSV": csv_batches, "Parquet": parquet_batches, "NPZ": npz_batches}
_SHARD = re.compile(
    r"""\d+-of-\d+                   # Hugging Face
    | ^part[-.]\d+ | part-[mr]-\d{5}  # Spark, Dask, Hadoop and Glue
    | [0-9a-f]{32}[-_]\d+             # Arrow and Ray
    | ^\d{6}_\d+$                     # Hive
    | (^|[-_])0{8}\d{4}$              # BigQuery
    | ^0{5}\d{3}$                     # Polars
    """,
    re.VERBOSE,
)
# A number or a UUID may name a client as well.
_MAY_BE_SHARD = re.compile(
    r"(^|^data|^export|^file|^output|part|shard|chunk|batch)[-_.]?\d+(_\d+)*$"
    r"|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}",
    re.IGNORECASE,
)
_PARTITION = re.compile(r"([^._=][^=]*)=(.*)")  # A folder of a partitioned table.


def read_path(path: Path, options: Options) -> FederatedDataset:
    if (path / MANIFEST).is_file():
        options.check_no_split(path, split_and_rest(path)[0])
        options.refuse(["client_column", *TABLE_OPTIONS, *TEXT_FILE_OPTIONS], path, "already saved")
        contents, fingerprint = read_folder(path)
        if options.drop_columns:
            return from_contents(without_dropped_columns(contents, options, path))
        return from_contents(contents, fingerprint=fingerprint)
    if not path.is_dir():
        return from_contents(_read_files(_kind_of(path, options), {None: [path]}, path, options))
    if any(map(is_idx, path.iterdir())):
        options.refuse([*TABLE_OPTIONS, *TEXT_FILE_OPTIONS], path, "a folder of IDX files")
        return from_contents(without_dropped_columns(read_idx_folder(path, options), options, path))
    folders = {p.name.lower(): p for p in path.iterdir() if p.name.lower() in _SPLIT_FOLDERS}
    folders = {name: folder for name, folder in folders.items() if folder.is_dir()}
    splits: dict[str | None, list[Path]] = {}
    if folders:
        wanted = folders[options.choose_split(folders, path)]
        if (wanted / MANIFEST).is_file():
            return read_path(wanted, _chosen(options))
        kind = _data_files(wanted, options)[0]
        if kind in _TABLE_READERS:
            _warn_of_unread(path, folders.values())
        splits = {n: _files_by_kind(folder, options).get(kind, []) for n, folder in folders.items()}
    else:
        kind, files = _data_files(path, options)
        splits = _by_split(files)
    return from_contents(_read_files(kind, splits, path, options))


def _by_split(files: list[Path]) -> dict[str | None, list[Path]]:
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        splits.setdefault(split_and_rest(file)[0], []).append(file)
    if None not in splits:
        return splits
    if "train" in splits and len(splits) > 2:  # Read as one, test rows would be trained on.
        raise ValueError(
            f"{splits['train'][0]} and other files beside it name their splits, but "
            f"{splits[None][0].name} names none. Rename or move it, or give one file."
        )
    return {None: files}


def _chosen(options: Options) -> Options:
    return dataclasses.replace(options, split=None, needs_second_split=False)


def without_dropped_columns(contents: Contents, options: Options, source: object) -> Contents:
    unwanted = {
        find_column(n, contents.columns, "drop_columns", source) for n in options.drop_columns
    }
    columns = {name: column for name, column in contents.columns.items() if name not in unwanted}
    if not columns:
        raise ValueError(f"No column of {source} is left.")
    classes = {name: names for name, names in contents.classes.items() if name not in unwanted}
    return dataclasses.replace(contents, columns=columns, classes=classes)


def _kind_of(path: Path, options: Options) -> str:
    if is_idx(path):
        raise NotADirectoryError(f"{path} is a file. Give the folder that holds the IDX files.")
    if kind := _KINDS.get(unpacked_name(path).suffix.lower()):
        return kind
    head = _head(path)
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            return kind
    if _is_other_table(path, options):
        return "CSV"
    raise ValueError(
        f"{path} has no known suffix ({', '.join(_KINDS)}). If it is a table of text, set "
        f"`delimiter`. The formats are {_FORMATS}; save a spreadsheet as CSV. Pickles are never "
        "read."
    )


def _is_other_table(path: Path, options: Options) -> bool:
    is_described = bool(options.delimiter or options.column_names)
    return is_described or unpacked_name(path).suffix.lower() in _OTHER_TABLES


def _head(path: Path) -> bytes:
    with open_unpacked(path) as file:
        return file.read(1 << 16)


def _entries(folder: Path) -> Iterator[Path]:
    """What may be data in a folder, and in its subfolders such as `site=north`."""
    for path in sorted(folder.iterdir()):
        if _PARTITION.fullmatch(path.name) and path.is_dir():
            yield from _entries(path)
        elif not _NOT_DATA.match(path.name):
            yield path


def _files_by_kind(folder: Path, options: Options) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    files = [path for path in _entries(folder) if not path.is_dir()]
    for path in files:
        if kind := _KINDS.get(unpacked_name(path).suffix.lower()):
            found.setdefault(kind, []).append(path)
    others = [] if found else [path for path in files if _is_other_table(path, options)]
    return {"CSV": others} if others else found


def _data_files(folder: Path, options: Options) -> tuple[str, list[Path]]:
    if (folder / "_delta_log").is_dir():
        warn(
            f"{folder} is a Delta table, whose log is not read. If it has had updates, its files "
            "also hold rows that were deleted or replaced. Export it as plain Parquet."
        )
    found = _files_by_kind(folder, options)
    # Beside other data, JSON and text files are notes.
    for notes in ("text", "LEAF"):
        if len(found) > 1:
            found.pop(notes, None)
    if not found:
        raise FileNotFoundError(
            f"{folder} holds no data files, and of its subfolders only splits such as train and "
            f"test, and partitions such as site=north, are read. The formats are {_FORMATS}."
        )
    if len(found) > 1:
        samples = " and ".join(files[0].name for files in found.values())
        raise ValueError(f"{folder} mixes formats, such as {samples}. Give one file, or part them.")
    ((kind, files),) = found.items()
    stems: dict[Path, Path] = {}
    for file in files:
        if (twin := stems.setdefault(file.parent / unpacked_name(file).stem, file)) != file:
            raise ValueError(f"{twin} and {file.name} look like copies. Remove one of them.")
    if kind in _TABLE_READERS:
        _warn_of_unread(folder, files)
    return kind, files


def _warn_of_unread(folder: Path, read: Iterable[Path]) -> None:
    others = sorted(set(_entries(folder)) - set(read))
    if unread := [path.name for path in others if _may_hold_rows(path)]:
        warn(f"In {folder}, these are not read: {listing(unread, 10)}.")


def _may_hold_rows(path: Path) -> bool:
    suffixes = {
        unpacked_name(p).suffix.lower() for p in (path.glob("*") if path.is_dir() else [path])
    }
    return any(_KINDS.get(s) in _TABLE_READERS or s in _OTHER_TABLES for s in suffixes)


def _read_files(
    kind: str, splits: dict[str | None, list[Path]], source: Path, options: Options
) -> Contents:
    rest: dict[str, list[Path]] = {}
    if None in splits:
        files = splits[None]
    else:
        files = splits.pop(options.choose_split([str(name) for name in splits], source))
        rest, options = {str(name): paths for name, paths in splits.items()}, _chosen(options)
    if kind == "text":
        kind = "a play" if looks_like_play(_head(files[0])) else "CSV"
    if kind != "CSV":
        options.refuse(TEXT_FILE_OPTIONS, source, kind)
    if kind in ("CSV", "Parquet", "NPZ"):
        return _read_table_files(kind, files, rest, source, options)
    refused = [name for name in TABLE_OPTIONS if (kind, name) != ("a play", "text_columns")]
    options.refuse(["client_column", *refused], source, f"{kind}, with clients of its own")
    if kind != "LEAF" and len(files) > 1:
        raise ValueError(f"{source} holds both {files[0].name} and {files[1].name}. Give one file.")
    if kind in ("SQLite", "HDF5"):
        return (read_sqlite if kind == "SQLite" else read_hdf5)(files[0], options)
    options.check_no_split(source, split_and_rest(source)[0])
    return read_leaf(files, options) if kind == "LEAF" else read_play(files[0], options)


def _read_table_files(
    kind: str, files: list[Path], rest: dict[str, list[Path]], source: Path, options: Options
) -> Contents:
    """`rest` are the source's other splits, with which these files share columns and classes."""
    others = [path for paths in rest.values() for path in paths]
    if options.is_new_rows:  # Predictions are matched to rows by their order.
        files = sorted(files, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), str(p)))
    inner = npz_splits(files[0]) if kind == "NPZ" else []
    split = options.choose_split(inner, source) if inner else None
    if split is None and options.split_column is None:
        options.check_no_split(source, split_and_rest(source)[0])
    keys = _partition_keys(files + others, source)
    is_one_table = keys or options.client_column is not None or options.is_new_rows
    owners = {} if is_one_table else _clients_by_file(files, others)

    def batches(paths: list[Path], split: str | None) -> Iterator[Batch]:
        for path in paths:
            if _SHARD.search(path.stem) and not path.stat().st_size:
                continue  # Spark writes an empty file for a part without rows.
            found = (
                npz_batches(path, options, split) if split else _TABLE_READERS[kind](path, options)
            )
            for batch in found:
                table = batch.table
                for name, value in keys.get(path, {}).items():
                    if name not in table.column_names:
                        table = table.append_column(name, arrow()[0].repeat(value, len(table)))
                yield dataclasses.replace(batch, table=table, owner=owners.get(path))

    def elsewhere() -> Iterator[Batch]:
        yield from batches(others, None)
        for other in inner:
            yield from batches(files if other != split else [], other)

    listed = [owners[path] for path in files if path in owners]
    if split != "train" and "train" in inner:
        training = batches(files, "train")
    else:
        training = batches(rest.get("train", []), None)
    return read_table(batches(files, split), source, options, elsewhere(), listed, training)


def _partition_keys(files: list[Path], source: Path) -> dict[Path, dict[str, Any]]:
    """For each file of a partitioned table, the values that the names of its folders stand for."""
    by_name: dict[str, dict[Path, str | None]] = {}
    for file in files:
        for match in filter(None, map(_PARTITION.fullmatch, file.relative_to(source).parts[:-1])):
            name, text = map(urllib.parse.unquote, match.groups())
            is_null = text == "__HIVE_DEFAULT_PARTITION__"
            by_name.setdefault(name, {})[file] = None if is_null else text
    keys: dict[Path, dict[str, Any]] = {}
    for name, texts in by_name.items():
        is_integer = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text or "0") for text in texts.values())
        values = arrow()[0].array([text or None for text in texts.values()], "string")
        for file, value in zip(
            texts, values.cast("int64" if is_integer else "string"), strict=True
        ):
            keys.setdefault(file, {})[name] = value
    return keys


def _clients_by_file(files: list[Path], others: list[Path]) -> dict[Path, str]:
    """Each file's client, unless the files are parts of one table."""
    paths = files + others
    is_by_name = all(split_and_rest(path)[0] for path in paths)
    names = {p: split_and_rest(p)[1] if is_by_name else unpacked_name(p).stem for p in paths}
    is_marked = any((files[0].parent / name).exists() for name in ("_SUCCESS", "_metadata"))
    if len(set(names.values())) == 1 or is_marked or all(map(_SHARD.search, names.values())):
        return {}
    if any(map(_SHARD.search, names.values())) or all(map(_MAY_BE_SHARD.search, names.values())):
        warn(
            f"Each file beside {files[0]} is read as a client. If they are parts of one table, "
            "give `client_column`, or pool them with a partition."
        )
    return names
