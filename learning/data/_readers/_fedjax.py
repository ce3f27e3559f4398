"""FedJAX's SQLite layout: a row a client, holding its arrays as compressed MessagePack."""

import sqlite3
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedjax_core._util._optional import require

from .._contents import Contents
from .._options import Options
from . import _files
from ._gathering import Gatherer

_ARRAY, _BYTE_STRINGS = 1, 4


def read_fedjax(database: sqlite3.Connection, path: Path, options: Options) -> Contents:
    msgpack, gatherer, unpacked = require("msgpack", "data"), Gatherer(path, options), 0
    query = "SELECT client_id, data, num_examples FROM federated_data ORDER BY rowid"
    for owner, blob, count in database.execute(query):
        name = owner.decode(errors="backslashreplace") if isinstance(owner, bytes) else str(owner)
        try:
            stream = zlib.decompressobj()
            packed = stream.decompress(blob, _files.LEAST_LIMIT)
            if not stream.eof:
                raise ValueError(f"they end early, or exceed {_files.LEAST_LIMIT >> 30} GiB")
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
        _files.check_unpacked(path, unpacked := unpacked + len(packed))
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
