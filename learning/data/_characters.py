"""Text as next-character examples, with the ids that FedJAX uses for Shakespeare."""

import dataclasses
import itertools

import numpy as np

from fedjax_core._util._checks import check_integer

from ._contents import Contents
from ._dataset import FederatedDataset
from ._dividing._dealing import check_dataset
from ._storage._collector import Collector
from ._storage._memory import blocks
from ._storage._spool import Column
from ._storage._text import Text

_PAD, _START, _END = 0, 1, 2
# The alphabet of TensorFlow Federated's text generation tutorial, in its order.
_ALPHABET = (
    b"dhlptx@DHLPTX $(,048cgkoswCGKOSW[_#'/37;?bfjnrvzBFJNRVZ\"&*.26:\naeimquyAEIMQUY]!%)-159\r"
)
_TOKENS = ("<pad>", "<start>", "<end>", *_ALPHABET.decode(), "<unknown>")
_CLASSES = {"x": _TOKENS, "y": _TOKENS}
_IDS = np.full(256, len(_TOKENS) - 1, np.int32)
_IDS[list(_ALPHABET)] = np.arange(3, 3 + len(_ALPHABET))


def encode_characters(
    dataset: FederatedDataset, column: str = "snippets", *, length: int = 80
) -> FederatedDataset:
    """Turns a column of text into sequences `x`, and `y` with the next character at each place.

    A client's texts are joined, each between a start and an end, and cut into sequences of
    `length`. There are 90 ids: 0 pads, 1 starts, 2 ends, and 89 is any unknown byte. The
    result's `classes` name them.

    LEAF's windows, a text `x` whose next character is a text `y`, are encoded as they are if
    `column` is "x". Their `y` is one id.
    """
    check_dataset(dataset, "encoded")
    contents, length = dataset._contents, check_integer("length", length, 1)
    if not isinstance(contents.columns.get(column), Text):
        raise ValueError(f"`column` must name a column of text, but got {column!r}: {dataset}.")
    if column == "x" and isinstance(contents.columns.get("y"), Text):
        return dataset._with(_windows(contents))
    return dataset._with(character_sequences(contents, column, length))


def character_sequences(contents: Contents, column: str, length: int = 80) -> Contents:
    text, collector, sizes = contents.columns[column], Collector(), []
    assert isinstance(text, Text)
    for first, last in itertools.pairwise([0, *np.cumsum(contents.sizes).tolist()]):
        bounds = text.offsets[first : last + 1]
        # Each boundary ends one text and starts the next, but for the outer two.
        ids = _IDS[text.buffer[bounds[0] : bounds[-1]]]
        ids = np.insert(ids, np.repeat(bounds - bounds[0], 2), [_END, _START] * len(bounds))[1:-1]
        pair = {"x": ids[:-1], "y": ids[1:]}
        padding = (0, -len(pair["x"]) % length)
        pair = {k: np.pad(v, padding, constant_values=_PAD) for k, v in pair.items()}
        sizes.append(collector.add({k: v.reshape(-1, length) for k, v in pair.items()}, column))
    if not any(sizes):
        raise ValueError("The data set has no text to encode.")
    return dataclasses.replace(
        contents,
        columns=collector.finish(),
        sizes=np.array(sizes),
        classes=_CLASSES,
        feature_names=(),
    )


def _windows(contents: Contents) -> Contents:
    columns: dict[str, Column] = {}
    for name in "xy":
        text, collector = contents.columns[name], Collector()
        assert isinstance(text, Text)
        lengths = np.unique(np.diff(text.offsets)).tolist()
        if len(lengths) != 1 or (name == "y" and lengths != [1]):
            raise ValueError(
                "Windows need an `x` of one length and a `y` of one character, "
                f"but `{name}` has {' or '.join(map(str, lengths[:4]))} bytes."
            )
        for block in blocks(text.buffer.reshape(len(text), -1) if name == "x" else text.buffer):
            collector.add({name: _IDS[block]}, name)
        columns |= collector.finish()
    return dataclasses.replace(contents, columns=columns, classes=_CLASSES, feature_names=())
