"""Decoding `tf.train.Example` messages a batch at a time, without TensorFlow."""

import functools
from typing import Any

import numpy as np

from fedjax_core._util._optional import require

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
