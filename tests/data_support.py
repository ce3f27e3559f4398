"""Writes small files in other libraries' formats, and shows what a command makes of them."""

import contextlib
import io
import sqlite3
import zlib
from pathlib import Path
from unittest import mock

import msgpack
import numpy as np
import pyarrow as pa
from PIL import Image

from fedjax_core.learning.__main__ import main

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def plain(dataset):
    """Each client's columns, as lists."""
    return {
        id: {name: column.tolist() for name, column in dataset.client(id).items()}
        for id in dataset.client_ids.tolist()
    }


def simulated(*flags):
    """The call of `simulate` that `fedjax-core train` makes."""
    stop = mock.patch("fedjax_core.learning.simulate", side_effect=SystemExit)
    with stop as simulate, contextlib.suppress(SystemExit):
        main(["train", *map(str, flags)])
    return simulate.call_args


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def feature(value, packed):
    if isinstance(value, bytes):
        return field(1, field(1, value))
    values = np.ravel(value)
    if values.dtype.kind == "f":
        number, tag, items = 2, b"\x0d", [np.float32(v).tobytes() for v in values]
    else:
        number, tag, items = 3, b"\x08", [varint(v) for v in values.tolist()]
    return field(number, field(1, b"".join(items)) if packed else b"".join(tag + i for i in items))


def example(features, packed=True):
    """A tf.train.Example, by the wire format of protocol buffers."""
    entries = (field(1, k.encode()) + field(2, feature(v, packed)) for k, v in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def run_sql(path, statement, rows=((),)):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        database.executemany(statement, rows) if "?" in statement else database.execute(statement)


def write_tff(path, rows, packed=True):
    """`rows` are triples of a split, a client and its example's features."""
    run_sql(path, "CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
    blobs = [(split, client, example(features, packed)) for split, client, features in rows]
    run_sql(path, "INSERT INTO examples VALUES (?, ?, ?)", blobs)
    run_sql(
        path,
        "CREATE TABLE client_metadata AS SELECT client_id, split_name, COUNT(*) AS num_examples "
        "FROM examples GROUP BY client_id, split_name",
    )
    return path


def fedjax_blob(columns):
    def encoded(array):
        if array.dtype == object:
            return msgpack.ExtType(4, msgpack.packb([array.shape, array.ravel().tolist()]))
        return msgpack.ExtType(1, msgpack.packb([array.shape, array.dtype.name, array.tobytes()]))

    return zlib.compress(msgpack.packb({name: encoded(array) for name, array in columns.items()}))


def write_fedjax(path, clients):
    run_sql(path, "CREATE TABLE federated_data (client_id BLOB PRIMARY KEY, data, num_examples)")
    rows = [(id, fedjax_blob(c), len(next(iter(c.values())))) for id, c in clients.items()]
    run_sql(path, "INSERT INTO federated_data VALUES (?, ?, ?)", rows)
    return path


def image_column(images):
    """As Hugging Face stores images."""
    files = [io.BytesIO() for _ in images]
    for pixels, file in zip(images, files, strict=True):
        Image.fromarray(np.uint8(pixels)).save(file, "PNG")
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    return pa.array([{"bytes": file.getvalue(), "path": None} for file in files], kind)
