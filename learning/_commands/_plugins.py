"""Users' own models, aggregators, attacks and algorithms, as `file.py:name` or `module:name`."""

import functools
import importlib
import importlib.util
import inspect
import itertools
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fedjax_core import aggregators

# No spec has a colon, so a reference can stand wherever the name of a stage can.
_REFERENCE = r"(?:[^\s|(),=][^|(),=]*\.py|[\w.]+):[\w.]+"
_stage_numbers = itertools.count(1)


def is_reference(text: str) -> bool:
    return re.fullmatch(_REFERENCE, text.strip()) is not None


def load_object(reference: str) -> Any:
    """Imports the file or the module, which runs it."""
    place, _, name = reference.strip().rpartition(":")
    try:
        return functools.reduce(getattr, name.split("."), _import(place))
    except Exception as error:  # The code is the user's, and may raise anything.
        raise ValueError(f"Cannot load `{reference}`: {type(error).__name__}: {error}") from error


def _import(place: str) -> ModuleType:
    """As under `python FILE` and `python -m`, the user's other modules are found beside it."""
    path = Path(place).expanduser().resolve()
    folder = str(path.parent) if place.endswith(".py") else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if not place.endswith(".py"):
        return importlib.import_module(place)
    # Under its own name, a file such as random.py would replace a module that is in use.
    spec = importlib.util.spec_from_file_location(f"__fedjax_core_{path.stem}__", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def aggregator(spec: str) -> aggregators.AggregationFactory | str:
    """The factory that a reference alone gives, or else a spec in which `from_spec` knows each."""
    if not is_reference(spec):
        return re.sub(_REFERENCE, lambda match: as_stage(match[0], load_object(match[0])), spec)
    found = load_object(spec)
    if not isinstance(found, aggregators.AggregationFactory) and callable(found):
        if not _takes(found, 0):
            return as_stage(spec, found)
        found = _called(spec, found)
    if not isinstance(found, aggregators.AggregationFactory):
        raise TypeError(
            f"`{spec}` must be an aggregation factory, or a class or function that makes one, but "
            f"it gives a {type(found).__name__}."
        )
    return found


def as_stage(reference: str, found: Any) -> str:
    """Registers the object under a name that no other stage has."""
    word = re.sub(r"\W", "_", reference.strip().rpartition(":")[2], flags=re.ASCII)
    name = f"own_{word}_{next(_stage_numbers)}"
    is_built = isinstance(found, aggregators.AggregationFactory) or not callable(found)
    try:
        aggregators.register_spec(name, (lambda: found) if is_built else found)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{reference}` cannot be called with no arguments, or be a stage of a spec: {error}"
        ) from error
    return name


def attack(text: str) -> Any:
    """The attack that a reference gives, with any numbers after it. Other text stays as it is."""
    match = re.fullmatch(rf"({_REFERENCE})\s*(?:\((.*)\))?", text.strip())
    if match is None:
        return text
    found = load_object(match[1])
    # A function of a data set and the attackers is itself an attack.
    is_maker = isinstance(found, type) or (inspect.isfunction(found) and not _takes(found, 2))
    if match[2] is None and not is_maker:
        return found
    return _called(text, lambda: found(*json.loads(f"[{match[2] or ''}]")))


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _called(text: str, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        raise ValueError(f"Cannot build `{text}`: {type(error).__name__}: {error}") from error
