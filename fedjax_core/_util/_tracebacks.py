"""Keeps this library's frames out of users' tracebacks."""

import functools
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

import jax

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_HIDDEN = ("fedjax_core", "jax", "contextlib", "functools")


def user_frames(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes an error show only the user's frames and the one that raised it.

    As in JAX, `JAX_TRACEBACK_FILTERING=off` shows them all.
    """

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if jax.config.values["jax_traceback_filtering"] != "off":
                for raised in filter(None, (error, error.__cause__)):
                    raised.__traceback__ = _filtered(raised.__traceback__)
            raise

    return call


def _filtered(whole: TracebackType | None) -> TracebackType | None:
    kept = None
    for frame, line in reversed(list(traceback.walk_tb(whole))):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if kept is None or package not in _HIDDEN:
            kept = TracebackType(kept, frame, frame.f_lasti, line)
    return kept
