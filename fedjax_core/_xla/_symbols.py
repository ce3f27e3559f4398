"""Symbols for unknown sizes, and a watch on Python code that would branch on them."""

import contextlib
import itertools
import numbers
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax

# The special methods by which Python code can learn something of a size and get no error.
_COMPARISONS = {
    "__eq__": "asks whether the sizes [{}] and [{}] agree",
    "__ne__": "asks whether the sizes [{}] and [{}] agree",
    "__bool__": "asks whether the sizes [{}] and [0] agree",
}
_QUESTIONS = _COMPARISONS | {
    "__hash__": "looks the size {} up in a dict or a set",
    "__str__": "makes text of the size {}",
    "__getattribute__": "asks for the class of the size {}",
}
_KNOWS_SYMBOLS = re.compile(r"jax(lib)?(\.|$)|fedjax_core\._")
# These ask on behalf of their callers.
_INTERMEDIARIES = {*sys.stdlib_module_names, "numpy", "opt_einsum"}
_noting_lock = threading.RLock()


class Symbols:
    """Makes new symbols, which can be combined with each other."""

    def __init__(self) -> None:
        self.scope = jax.export.SymbolicScope()
        self._numbers = itertools.count()

    def fresh(self) -> Any:
        return jax.export.symbolic_shape(f"n{next(self._numbers)}", scope=self.scope)[0]


@contextlib.contextmanager
def refusing_open_questions(symbols: Symbols) -> Iterator[None]:
    """Raises if the code inside asks a symbol something whose answer depends on the size.

    JAX raises for `n < 2`, but answers `n == 2` with False and `if n - 1` with True, and so a
    program would hold one branch for all sizes. Python asks an object each such question through
    a special method, so for as long as this lasts those of JAX's symbols take note of the caller.
    """
    cls, thread = type(symbols.fresh()), threading.get_ident()
    questions: list[tuple[str, str, Any, tuple[Any, ...]]] = []

    def noting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def ask(size: Any, *others: Any) -> Any:
            is_question = name != "__getattribute__" or others == ("__class__",)
            if is_question and threading.get_ident() == thread and (asker := _asker()):
                questions.append((asker, name, size, others))
            return method(size, *others)

        return ask

    with _noting_lock:
        own = {name: vars(cls).get(name) for name in _QUESTIONS}
        try:
            for name in _QUESTIONS:
                setattr(cls, name, noting(name, getattr(cls, name, lambda size: True)))
            yield
        finally:
            for name, method in own.items():
                delattr(cls, name)
                if method is not None:
                    setattr(cls, name, method)
            # Also after an error, which is likely to be a shape check that came out wrong.
            for asker, name, size, others in questions:
                is_open = name not in _COMPARISONS or _is_open(size, *others)
                if is_open and size.scope is symbols.scope:
                    raise TypeError(f"`{asker}` {_QUESTIONS[name].format(size, *others)}.")


def _asker() -> str | None:
    """The function that put a question, unless it is JAX's or ours, which know about symbols."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _INTERMEDIARIES:
            return None if _KNOWS_SYMBOLS.match(module) else frame.f_code.co_name
        frame = frame.f_back
    return None


def _is_open(size: Any, other: Any = 0) -> bool:
    """Whether `size == other` holds for some sizes and not for others, as far as JAX can tell."""
    if not isinstance(other, numbers.Real) and not jax.export.is_symbolic_dim(other):
        return other is not None and not isinstance(other, str)
    for is_settled in (operator.eq, operator.gt, operator.lt):
        with contextlib.suppress(jax.errors.InconclusiveDimensionOperation, TypeError):
            if is_settled(size, other):
                return False
    return True
