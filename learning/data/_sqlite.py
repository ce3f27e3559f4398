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

from ._client_files import Gatherer
from ._contents import Contents
from ._sources import LEAST_LIMIT, Options, check_unpacked, is_packed, open_unpacked, split_and_rest

SQLITE_MAGIC = b"SQLite format 3\0"
_HEADER_BYTES = 100


def read_sqlite(path: Path, options: Options) -> Contents:
    with _unpacked(path) as plain:
        try:
            with contextlib.closing(sqlite3.connect(_address(plain), uri=True)) as database:
                listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
                tables = {name for (name,) in listed}
                if {"examples", "client_metadata"} <= tables:
                    return read_tff(database, path, options)
                if "federated_data" in tables:
                    options.check_no_split(path, split_and_rest(path)[0])
                    return read_fedjax(database, path, options)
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


_ARRAY, _BYTE_STRINGS = 1, 4


def read_fedjax(database: sqlite3.Connection, path: Path, options: Options) -> Contents:
    msgpack, gatherer, unpacked = require("msgpack", "data"), Gatherer(path, options), 0
    query = "SELECT client_id, data, num_examples FROM federated_data ORDER BY rowid"
    for owner, blob, count in database.execute(query):
        name = owner.decode(errors="backslashreplace") if isinstance(owner, bytes) else str(owner)
        try:
            stream = zlib.decompressobj()
            packed = stream.decompress(blob, LEAST_LIMIT)
            if not stream.eof:
                raise ValueError(f"they end early, or exceed {LEAST_LIMIT >> 30} GiB")
            features = msgpack.unpackb(packed).items()
            columns = {k: _array(k, value, msgpack) for k, value in features if gatherer.wants(k)}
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
        check_unpacked(path, unpacked := unpacked + len(packed))
        gatherer.add_client(name, columns, count)
    return gatherer.finish()


def _array(name: str, value: Any, msgpack: Any) -> np.ndarray:
    if not isinstance(value, msgpack.ExtType) or value.code not in (_ARRAY, _BYTE_STRINGS):
        raise ValueError(f"{name!r} has no entry for each example (see `drop_columns`)")
    if value.code == _BYTE_STRINGS:
        shape, strings = msgpack.unpackb(value.data, raw=True)
        return np.array(strings, object).reshape(shape)
    shape, dtype, data = msgpack.unpackb(value.data, raw=True)
    return np.frombuffer(data, jnp.dtype(dtype.decode())).reshape(shape)


_BATCH_BYTES = 1 << 18  # Small enough that decoding stays in the processor's cache.
# The files hold no shapes. These are those of the published data sets, by name and size.
_SHAPES = {("pixels", 784): (28, 28), ("image", 3072): (32, 32, 3), ("image", 21168): (84, 84, 3)}


def read_tff(database: sqlite3.Connection, path: Path, options: Options) -> Contents:
    listed = database.execute("SELECT DISTINCT CAST(split_name AS TEXT) FROM client_metadata")
    if not (splits := [str(name) for (name,) in listed]):
        raise ValueError(f"{path} holds no clients.")
    split, gatherer = options.choose_split(splits, path), Gatherer(path, options)
    # One pass in storage order takes the same time with indexes and without.
    rows = database.execute(
        "SELECT client_id, serialized_example_proto FROM examples NOT INDEXED "
        "WHERE split_name = ? ORDER BY rowid",
        [split],
    )
    for owners, blobs in _batches(rows):
        where = f"{path}, near client {owners[0]!r}"
        runs = ((_text(owner), len(list(run))) for owner, run in itertools.groupby(owners))
        gatherer.add_runs(runs, _columns(blobs, gatherer, where), where)
    query = "SELECT client_id, num_examples FROM client_metadata WHERE split_name = ?"
    declared = {_text(owner): count for owner, count in database.execute(query, [split])}
    gatherer.add_runs(((owner, 0) for owner in declared), {}, "")
    contents = gatherer.finish()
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


def _columns(blobs: list[bytes], gatherer: Gatherer, where: str) -> dict[str, Any]:
    try:
        features = parse_features(blobs)
    except ValueError as error:
        raise ValueError(f"In {where}, {error}.") from None
    columns = {}
    for name in filter(gatherer.wants, sorted(features)):
        try:
            values = decode_feature(name, features[name])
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


# Each message's fields, numbered from 1. On the wire a map is a list of entries.
_SCHEMA = {
    "Example": ["Features features"],
    "Features": ["repeated Entry entries"],
    "Entry": ["string name", "Feature feature"],
    # The lists of numbers stay encoded, as NumPy decodes them several times faster.
    "Feature": ["BytesList bytes_list", "bytes float_list", "bytes int64_list"],
    "BytesList": ["repeated bytes value"],
    "FloatList": ["repeated float value"],
    "Int64List": ["repeated int64 value"],
}


@functools.cache
def _messages() -> dict[str, Any]:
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
    # A pool of our own cannot clash with TensorFlow's definitions.
    pool = require("google.protobuf.descriptor_pool", "data").DescriptorPool()
    pool.Add(file)
    factory = require("google.protobuf.message_factory", "data")
    return {name: factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _SCHEMA}


def parse_features(blobs: list[bytes]) -> dict[str, list[Any]]:
    """Each name's `Feature` messages, with None for an example that lacks it."""
    parse, features = _messages()["Example"].FromString, dict[str, list[Any]]()
    try:
        for row, blob in enumerate(blobs):
            for entry in parse(blob).features.entries:
                if (name := entry.name) not in features:
                    features[name] = [None] * len(blobs)
                features[name][row] = entry.feature
    except (require("google.protobuf.message", "data").DecodeError, TypeError):
        raise ValueError("a row is not a tf.train.Example") from None
    return features


def decode_feature(name: str, features: list[Any]) -> np.ndarray | list[bytes]:
    """A matrix with a row for each example, or a byte string for each."""
    kinds = {None if feature is None else feature.WhichOneof("kind") for feature in features}
    if len(kinds) > 1 or (kind := kinds.pop()) is None:
        raise ValueError(f"feature {name!r} is absent from some examples, or changes its type")
    lists = [getattr(feature, kind) for feature in features]
    if kind == "bytes_list":
        _check_counts(name, {len(values.value) for values in lists}, 1)
        return [values.value[0] for values in lists]
    parts = [
        _packed(values, "FloatList" if kind == "float_list" else "Int64List") for values in lists
    ]
    ends = np.cumsum([len(part) for part in parts])
    if kind == "float_list":
        if np.any(ends % 4):
            raise ValueError(f"feature {name!r} holds a part of a float")
        numbers, ends = np.frombuffer(b"".join(parts), "<f4"), ends // 4
    else:
        if any(part and part[-1] >= 0x80 for part in parts):
            raise ValueError(f"feature {name!r} holds a part of an integer")
        numbers, starts = _varints(b"".join([b"\0", *parts, b"\0"]))
        ends = np.searchsorted(starts, ends)
    _check_counts(name, set(np.diff(ends, prepend=0).tolist()), int(ends[0]))
    return numbers.reshape(len(lists), ends[0])


def _check_counts(name: str, counts: set[int], wanted: int) -> None:
    if counts != {wanted}:
        raise ValueError(
            f"feature {name!r} has {' or '.join(map(str, sorted(counts)[:4]))} values an example, "
            "but a column needs one string or a fixed count of numbers"
        )


def _packed(encoded: bytes, message: str) -> memoryview:
    """A list's numbers, end to end. Most writers store them so, after a tag and a length."""
    length, start = 0, 1
    for start, byte in enumerate(encoded[1:6], 2):
        length |= (byte & 0x7F) << 7 * (start - 2)
        if byte < 0x80:
            break
    if not encoded or (encoded[0] == 0x0A and start + length == len(encoded)):
        return memoryview(encoded)[start:]
    try:
        values = _messages()[message].FromString(encoded)
    except require("google.protobuf.message", "data").DecodeError:
        raise ValueError(f"a row holds a damaged {message}") from None
    values.DiscardUnknownFields()
    return _packed(values.SerializeToString(), message)


def _varints(padded: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The numbers between two zero bytes, and where each starts.

    A number has seven bits a byte, lowest first. A set top bit means that it goes on.
    """
    data = np.frombuffer(padded, np.uint8)
    goes_on = data >= 0x80
    starts = np.flatnonzero(~goes_on[:-2])
    if not np.any(goes_on[1:] & goes_on[:-1]):  # Pixels and labels take one or two bytes.
        values = (data[2:] * goes_on[1:-1]).astype(np.uint16) << 7
        values |= data[1:-1] & 0x7F
        return values.take(starts).astype(np.int32), starts
    size = len(data) - 2
    shifts = 7 * (np.arange(size) - np.repeat(starts, np.diff(starts, append=size)))
    bits = (data[1:-1] & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    return np.bitwise_or.reduceat(bits, starts).view(np.int64), starts
