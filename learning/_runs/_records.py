"""A round's metrics as plain Python, and as text."""

import collections
import functools
import json
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

import fedjax_core as fc
from fedjax_core._util._text import printable
from fedjax_core._util._trees import is_key

Record = dict[str, Any]

EPSILONS = "epsilon", "hypothetical_epsilon"
# The driver writes these, so a process's own metrics must not take their place.
_RESERVED = frozenset({"round", "eval", *EPSILONS})
# Marks what JSON has no form for.
_TAG = "$"


def as_record(round_number: int, metrics: Any) -> Record:
    """A round's entry in the history. Metrics without a name of their own go under `metrics`."""
    fields = to_host(metrics._asdict() if hasattr(metrics, "_asdict") else metrics)
    if not isinstance(fields, dict):
        fields = {"metrics": fields}
    elif not _RESERVED.isdisjoint(fields):
        clashing = [name for name in fields if name in _RESERVED or name == "metrics"]
        fields["metrics"] = {name: fields.pop(name) for name in clashing}
    return blank_if_untrained({"round": round_number, **fields})


def to_host(metrics: Any) -> Any:
    """Python numbers in dicts, lists and tuples. It waits for the device."""
    if isinstance(metrics, dict):
        return {name: to_host(field) for name, field in metrics.items()}
    if isinstance(metrics, list | tuple):
        return getattr(metrics, "_make", type(metrics))(map(to_host, metrics))
    if isinstance(metrics, jax.Array) and is_key(metrics):
        metrics = jax.random.key_data(metrics)
    if metrics is None or isinstance(metrics, jax.Array | np.ndarray | np.generic | numbers.Number):
        return np.asarray(metrics).tolist()
    if isinstance(metrics, fc.ClientValues | fc.Sequence):
        return [to_host(value) for value in metrics]
    fields = jax.tree.leaves_with_path(metrics, is_leaf=lambda x: x is not metrics)
    if any(field is metrics for _, field in fields):
        raise TypeError(f"Metrics must be numbers or arrays, but one is {metrics!r:.100}.")
    return {jax.tree_util.keystr(path, simple=True): to_host(field) for path, field in fields}


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each number, with a path such as `eval/accuracy`."""
    if isinstance(value, Mapping | list | tuple):
        for name, field in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(field, f"{path}/{name}" if path else str(name))
    elif value is not None:
        yield path, value


def training_metric(record: Record, name: str) -> Any:
    """One of a learning algorithm's `train` metrics, or `None` if the process has no such one."""
    train = record.get("train")
    return train.get(name) if isinstance(train, dict) else None


def blank_if_untrained(record: Record) -> Record:
    """Puts NaN for the means of a round without examples. As 0, they would look perfect."""
    if training_metric(record, "num_examples") != 0:
        return record
    means = [name for name, value in record["train"].items() if isinstance(value, float)]
    return record | {"train": record["train"] | dict.fromkeys(means, math.nan)}


def csv_cell(value: Any) -> Any:
    """Numbers as they are, and text in a form that a spreadsheet does not run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def strict_json(value: Any) -> str:
    """For other programs. JSON has no NaN or Inf, so they become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: finite(field) for name, field in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(value), default=str)


def encode(record: Record) -> str:
    """One line, from which `decode` gives an equal record."""
    return json.dumps(_tagged(record), separators=(",", ":"))


def decode(line: str | bytes) -> Record:
    return json.loads(line, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    if isinstance(value, dict):
        if all(isinstance(name, str) and name != _TAG for name in value):
            return {name: _tagged(field) for name, field in value.items()}
        return {_TAG: "dict", "items": [[_tagged(x) for x in item] for item in value.items()]}
    if isinstance(value, tuple):
        names = {"names": value._fields} if hasattr(value, "_fields") else {}
        return {_TAG: "tuple", "items": [_tagged(item) for item in value], **names}
    if isinstance(value, complex):
        return {_TAG: "complex", "items": [value.real, value.imag]}
    return [_tagged(item) for item in value] if isinstance(value, list) else value


def _untagged(fields: dict[str, Any]) -> Any:
    match fields.get(_TAG):
        case "dict":
            return dict(fields["items"])
        case "tuple" if "names" in fields:
            return _named_tuple(tuple(fields["names"]))(*fields["items"])
        case "tuple":
            return tuple(fields["items"])
        case "complex":
            return complex(*fields["items"])
    return fields


@functools.cache
def _named_tuple(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Fields", names, rename=True)
