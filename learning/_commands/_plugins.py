"""Users' own objects, named on the command line as `module:name`."""

import functools
import importlib
import os
import re
import sys
from typing import Any

_REFERENCE = re.compile(r"\s*([^:()|=]+):([\w.]+)\s*")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def load_object(text: str) -> Any:
    """Imports the module, which runs it. As under `python -m`, the working directory is first."""
    module, _, name = text.strip().partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        raise ValueError(
            f"`{text}` must name a module, and not a file: for rules.py in the working directory, "
            f"write rules:{name}."
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:  # The module is the user's, and may raise anything.
        raise ValueError(f"Cannot load `{text}`: {type(error).__name__}: {error}") from error


def built(text: str, builder: Any) -> Any:
    """What a class or a function gives when it is called with no arguments."""
    try:
        return builder()
    except Exception as error:
        raise ValueError(
            f"Cannot build `{text}` with no arguments: {type(error).__name__}: {error}"
        ) from error
