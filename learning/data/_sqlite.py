"""SQLite files, which TensorFlow Federated and FedJAX each lay out in their own way."""

import contextlib
import functools
import itertools
import sqlite3
import struct
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedjax_core._util._optional import require

from ._client_files import ClientRows
from ._contents import Contents
from ._sources import LEAST_LIMIT, Options, check_unpacked, is_packed, open_unpacked, split_and_rest

SQLITE_MAGIC = b"SQLite format 3\0"
_HEADER_BYTES = 100

_ARRAY, _BYTE_STRINGS = 1, 4

_BATCH_BYTES = 1 << 18  # Small enough that decoding stays in the processor's cache.
# The files hold no shapes. These are those of the published data sets, by name and size.
_SHAPES = {("pixels", 784): (28, 28), ("image", 3072): (32, 32, 3), ("image", 21168): (84, 84, 3)}

# Each message's fields, numbered from 1. On the wire a map is a list of entries.
_SCHEMA = {
    "Example": ["Features features"],
    "Features": ["repeated Entry entries"],
    "Entry": ["string name", "Feature feature"],
    # Lists of numbers are parsed later, if their column is wanted.
    "Feature": ["BytesList bytes_list", "bytes float_list", "bytes int64_list"],
    "BytesList": ["repeated bytes value"],
    "FloatList": ["repeated float value"],
    "Int64List": ["repeated int64 value"],
}


def read_sqlite(path: Path, options: Options) -> Contents:
    with _unpacked(path) as plain:
        try:
            with contextlib.closing(sqlite3.connect(_address(plain), uri=True)) as database:
                listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
                tables = {name for (name,) in listed}
                if {"examples", "client_metadata"} <= tables:
                    return _read_tff(database, path, options)
                if "federated_data" in tables:
                    options.check_no_split(path, split_and_rest(path)[0])
                    return _read_fedjax(database, path, options)
        except sqlite3.Error as error:
            raise ValueError(f"{path} is damaged, or has another layout: {error}.") from None
    raise ValueError(
        f"{path} has the tables {sorted(tables)}, and neither TensorFlow Federated's (examples, "
        "client_metadata) nor FedJAX's (federated_data). Load another table as a DataFrame."
    )


def _address(path: Path) -> str:
    """Even to read, SQLite may write files beside a database that is not declared immutable."""
    path = path.resolve()
    has_pending_changes = any(Path(f"{path}-{log}").exists() for log in ("wal", "journal"))
    return f"{path.as_uri()}?mode=ro&immutable={int(not has_pending_changes)}"


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    with open_unpacked(path) as file:
        header = file.read(_HEADER_BYTES)
        declared = _declared_size(header, path)
        if not is_packed(path):
            _check_size(path, declared, path.stat().st_size)
            yield path
            return
        check_unpacked(path, declared or 0)
        with tempfile.TemporaryDirectory() as folder:
            with open(Path(folder, "unpacked.sqlite"), "wb") as copy:
                size = copy.write(header)
                while size <= (declared or size) and (block := file.read(1 << 20)):
                    size += copy.write(block)
            _check_size(path, declared, size)
            yield Path(copy.name)


def _declared_size(header: bytes, path: Path) -> int | None:
    if not header or not SQLITE_MAGIC.startswith(header[: len(SQLITE_MAGIC)]):
        raise ValueError(f"{path} is not an SQLite file: it starts with {header[:16]!r}.")
    if len(header) < _HEADER_BYTES:
        raise ValueError(f"{path} is truncated: it ends inside its header.")
    page_size, changes, pages, valid_for = struct.unpack(">16xH6xII60xI4x", header)
    # Writers from before 2010 leave the page count stale, which the two counters reveal.
    return pages * (65536 if page_size == 1 else page_size) if changes == valid_for else None


def _check_size(path: Path, declared: int | None, found: int) -> None:
    if declared and found < declared:
        raise ValueError(
            f"{path} is truncated: it declares {declared:,} bytes but holds {found:,}."
        )


def _read_fedjax(database: sqlite3.Connection, path: Path, options: Options) -> Contents:
    """FedJAX has a row for each client, which holds its arrays as compressed MessagePack."""
    msgpack, clients = require("msgpack", "data"), ClientRows(path, options)
    query = "SELECT client_id, data, num_examples FROM federated_data ORDER BY rowid"
    for owner, blob, count in database.execute(query):
        name = _text(owner)
        try:
            stream = zlib.decompressobj()
            packed = stream.decompress(blob, LEAST_LIMIT)
            if not stream.eof:
                raise ValueError(f"they end early, or exceed {LEAST_LIMIT >> 30} GiB")
            features = msgpack.unpackb(packed).items()
            columns = {k: _array(k, value, msgpack) for k, value in features if clients.wants(k)}
        except (
            zlib.error,
            msgpack.UnpackException,
            ValueError,
            TypeError,
            AttributeError,
        ) as error:
            raise ValueError(
                f"The data of client {name!r} in {path} are damaged: {error}."
            ) from None
        clients.add_client(name, columns, count)
    return clients.finish()


def _array(name: str, value: Any, msgpack: Any) -> np.ndarray:
    if not isinstance(value, msgpack.ExtType) or value.code not in (_ARRAY, _BYTE_STRINGS):
        raise ValueError(f"{name!r} has no entry for each example (see `drop_columns`)")
    if value.code == _BYTE_STRINGS:
        shape, strings = msgpack.unpackb(value.data, raw=True)
        return np.array(strings, object).reshape(shape)
    shape, dtype, data = msgpack.unpackb(value.data, raw=True)
    return np.frombuffer(data, jnp.dtype(dtype.decode())).reshape(shape)


def _read_tff(database: sqlite3.Connection, path: Path, options: Options) -> Contents:
    """TFF has a row for each example, and all the splits in one file."""
    listed = database.execute("SELECT DISTINCT CAST(split_name AS TEXT) FROM client_metadata")
    if not (splits := [str(name) for (name,) in listed]):
        raise ValueError(f"{path} holds no clients.")
    split, clients = options.choose_split(splits, path), ClientRows(path, options)
    # One pass in storage order takes the same time with indexes and without.
    rows = database.execute(
        "SELECT client_id, serialized_example_proto FROM examples NOT INDEXED "
        "WHERE split_name = ? ORDER BY rowid",
        [split],
    )
    for owners, blobs in _batches(rows):
        where = f"{path}, near client {owners[0]!r}"
        runs = ((_text(owner), len(list(run))) for owner, run in itertools.groupby(owners))
        clients.add_runs(runs, _columns(blobs, clients, where), where)
    query = "SELECT client_id, num_examples FROM client_metadata WHERE split_name = ?"
    declared = {_text(owner): count for owner, count in database.execute(query, [split])}
    clients.add_runs(((owner, 0) for owner in declared), {}, "")
    contents = clients.finish()
    for owner, size in zip(contents.client_ids.tolist(), contents.sizes.tolist(), strict=True):
        if declared.get(owner) != size:
            raise ValueError(
                f"{path} declares {declared.get(owner, 'no')} examples for client {owner!r}, "
                f"but holds {size}."
            )
    return contents


def _text(owner: Any) -> str:
    return owner.decode(errors="backslashreplace") if isinstance(owner, bytes) else str(owner)


def _batches(rows: sqlite3.Cursor) -> Iterator[tuple[list[Any], list[bytes]]]:
    owners, blobs, size = [], [], 0
    for owner, blob in rows:
        owners.append(owner)
        blobs.append(blob)
        size += len(blob) if isinstance(blob, bytes) else _BATCH_BYTES
        if size >= _BATCH_BYTES:
            yield owners, blobs
            owners, blobs, size = [], [], 0
    if owners:
        yield owners, blobs


def _columns(blobs: list[bytes], clients: ClientRows, where: str) -> dict[str, Any]:
    features, columns = _parse_examples(blobs, where), {}
    for name in filter(clients.wants, sorted(features)):
        try:
            values = _feature_values(name, features[name])
        except ValueError as error:
            raise ValueError(f"In {where}, {error}. Leave it out with `drop_columns`.") from None
        columns[name] = _shaped(name, values) if isinstance(values, np.ndarray) else values
    if not columns:
        raise ValueError(f"In {where}, the examples have no features to read.")
    return columns


def _shaped(name: str, values: np.ndarray) -> np.ndarray:
    rows, width = values.shape
    if width == 1:
        return values[:, 0]
    is_image = name in ("image", "pixels") and values.dtype.kind == "i" and width
    if is_image and 0 <= values.min() <= values.max() <= 255:
        values = values.astype(np.uint8)
    return values.reshape(rows, *_SHAPES.get((name, width), [width]))


@functools.cache
def _messages() -> dict[str, Any]:
    """The classes of `tf.train.Example` and its parts, without TensorFlow."""
    descriptors = require("google.protobuf.descriptor_pb2", "data")
    kinds = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in enumerate(fields, 1):
            *repeated, kind, name = declaration.split()
            field = message.field.add(name=name, number=number)
            field.label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            if message_name == "Feature":
                field.oneof_index = 0
        if message_name == "Feature":
            message.oneof_decl.add(name="kind")
    # They get a pool of their own, so they cannot clash with TensorFlow's definitions.
    return require("google.protobuf.message_factory", "data").GetMessages([file])


def _parse_examples(blobs: list[bytes], where: str) -> dict[str, list[Any]]:
    """Each name's `Feature` messages, with None for an example that lacks it."""
    parse, features = _messages()["Example"].FromString, dict[str, list[Any]]()
    try:
        for row, blob in enumerate(blobs):
            for entry in parse(blob).features.entries:
                if (name := entry.name) not in features:
                    features[name] = [None] * len(blobs)
                features[name][row] = entry.feature
    except (require("google.protobuf.message", "data").DecodeError, TypeError):
        raise ValueError(f"In {where}, a row is not a tf.train.Example.") from None
    return features


def _feature_values(name: str, features: list[Any]) -> np.ndarray | list[bytes]:
    """A matrix with a row for each example, or a byte string for each."""
    kinds = {None if feature is None else feature.WhichOneof("kind") for feature in features}
    if len(kinds) > 1 or (kind := kinds.pop()) is None:
        raise ValueError(f"feature {name!r} is absent from some examples, or changes its type")
    lists = [getattr(feature, kind) for feature in features]
    if kind == "bytes_list":
        _check_counts(name, {len(strings.value) for strings in lists}, 1)
        return [strings.value[0] for strings in lists]
    parse = _messages()["FloatList" if kind == "float_list" else "Int64List"].FromString
    counts = set()
    try:
        width = len(parse(lists[0]).value)
        if kind == "int64_list" and width > 1:  # A row at a time, they stay in the cache.
            values = np.empty((len(lists), width), np.int64)
            for i, row in enumerate(parse(encoded).value for encoded in lists):
                counts.add(len(row))
                values[i] = row if len(row) == width else 0
        else:  # Messages that are joined parse as one list.
            counts = {len(parse(encoded).value) for encoded in lists}
            dtype = np.float32 if kind == "float_list" else np.int64
            values = np.asarray(parse(b"".join(lists)).value, dtype)
    except require("google.protobuf.message", "data").DecodeError:
        raise ValueError(f"feature {name!r} is damaged") from None
    _check_counts(name, counts, width)
    values = values.reshape(len(lists), width)
    # Labels and pixels are int32 even under `jax.enable_x64`, and fingerprints depend on that.
    is_small = kind == "int64_list" and np.bitwise_or.reduce(values, None) >> 14 == 0
    return values.astype(np.int32) if is_small else values


def _check_counts(name: str, counts: set[int], wanted: int) -> None:
    if counts != {wanted}:
        raise ValueError(
            f"feature {name!r} has {' or '.join(map(str, sorted(counts)[:4]))} values an "
            "example, but a column needs one string or a fixed count of numbers"
        )
