"""Imports the libraries that only some features need."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """The module, or an error with the command that installs its extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}, which is not installed. Run: pip install 'fedjax-core[{extra}]'",
            name=error.name,
        ) from error
