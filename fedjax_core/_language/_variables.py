"""Remembers the variables of a function, so that it can be run again after they have moved on.

A local function is traced again for each new shape, often after the loop that defined it has
ended. Python cannot list all that a function reads, so nothing here is trusted: `LocalFunction`
compares each new trace with the first, and a variable that was missed here is an error there.
"""

import collections
import contextlib
import functools
import site
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

# How many variables, items and kilobytes of arrays are remembered. The nearest come first.
_BUDGET = 20_000
# The attributes by which a wrapper, a method, a partial or a property holds its function.
_WRAPPING = {"__call__", "__func__", "__self__", "__wrapped__", "args", "fget", "func", "keywords"}


class _Attributes:
    """An object's attributes, as items."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: Any) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner)[name]
        return object.__getattribute__(self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        (type if isinstance(self.owner, type) else object).__setattr__(self.owner, name, value)


_UNSET = object()


def _read(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):  # A `defaultdict` would add the key.
        return dict.get(holder, key, _UNSET)
    try:
        return holder[key]
    except (LookupError, AttributeError, ValueError):  # An empty cell raises the last.
        return _UNSET


class _Variable(NamedTuple):
    """`holder[key]` was `value`. If that is a NumPy array, `copy` has its entries."""

    holder: Any
    key: Any
    value: Any
    copy: np.ndarray | None

    def is_overwritten(self) -> bool:
        return self.copy is not None and self.copy.tobytes() != self.value.tobytes()

    def has_changed(self) -> bool:
        now = _read(self.holder, self.key)
        return now is not _UNSET and (now is not self.value or self.is_overwritten())


class Variables:
    """The closure variables, globals, attributes and items that a function can reach, as of now.

    Of an installed library's functions, only the closures count.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        names, known = set(_WRAPPING), 0
        while len(names) > known:  # A helper may name an attribute of an object that came earlier.
            known = len(names)
            self._variables = list(_reach(function, names))

    def forget_changed(self) -> None:
        """What the function changes itself, such as a counter, is no setting to put back."""
        self._variables = [x for x in self._variables if not x.has_changed()]

    def put_back(self) -> None:
        for variable in filter(_Variable.has_changed, self._variables):
            variable.holder[variable.key] = variable.value

    @contextlib.contextmanager
    def restored(self) -> Iterator[bool]:
        """Gives the variables their old values for a while, and tells whether any had changed."""
        changed = [(x, _read(x.holder, x.key)) for x in self._variables if x.has_changed()]
        for old, _ in changed:
            old.holder[old.key] = old.copy if old.is_overwritten() else old.value
        try:
            yield bool(changed)
        finally:
            restored = {id(old) for old, _ in changed}
            self._variables = [
                x for x in self._variables if id(x) in restored or not x.has_changed()
            ]
            for old, current in changed:
                old.holder[old.key] = current


def _reach(function: Callable[..., Any], names: set[str]) -> Iterator[_Variable]:
    """Searches breadth first, and adds to `names` those that the user's code mentions."""
    pending, seen, budget = collections.deque([function]), {}, _BUDGET
    while pending and budget > 0:
        owner = pending.popleft()
        if id(owner) in seen or (isinstance(owner, dict | list | tuple) and len(owner) > budget):
            continue
        seen[id(owner)] = owner
        if _is_users(type(owner).__module__):
            pending.extend(type(owner).__mro__)
        for holder, key in _places(owner, names):
            if (value := _read(holder, key)) is _UNSET:
                continue
            is_small = isinstance(value, np.ndarray) and value.nbytes // 1024 < budget
            budget -= 1 + (value.nbytes // 1024 if is_small else 0)
            pending.append(value)
            if not isinstance(owner, tuple):
                yield _Variable(holder, key, value, value.copy() if is_small else None)


def _places(owner: Any, names: set[str]) -> list[tuple[Any, Any]]:
    """Each `(holder, key)` at which `owner` refers to another object."""
    if isinstance(owner, dict):
        return [(owner, key) for key in owner]
    if isinstance(owner, list | tuple):
        return [(owner, i) for i in range(len(owner))]
    if isinstance(owner, type):
        own = names & vars(owner).keys() if _is_users(owner.__module__) else ()
        return [(_Attributes(owner), name) for name in own]
    if isinstance(owner, types.ModuleType) and not _is_users(owner.__name__):
        return []
    places: list[tuple[Any, Any]] = []
    if isinstance(owner, types.FunctionType):
        places += [(_Attributes(cell), "cell_contents") for cell in owner.__closure__ or ()]
        places += [(_Attributes(owner), name) for name in ("__defaults__", "__kwdefaults__")]
        if _is_users(owner.__globals__.get("__name__")):
            names |= (own := _names_in(owner.__code__))
            places += [(owner.__globals__, name) for name in own & owner.__globals__.keys()]
    if isinstance(attributes := _read(_Attributes(owner), "__dict__"), dict):
        places += [(attributes, name) for name in names & attributes.keys()]
    cls: Any = type(owner)
    return places + [(_Attributes(owner), name) for name in names & _slots_of(cls)]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    texts = (constant for constant in code.co_consts if isinstance(constant, str))  # For getattr.
    return {*code.co_names, *texts}.union(*map(_names_in, inner))


@functools.lru_cache(maxsize=256)
def _slots_of(cls: type) -> set[str]:
    members = ((name, x) for base in cls.__mro__ for name, x in vars(base).items())
    return {name for name, x in members if isinstance(x, types.MemberDescriptorType)}


@functools.cache
def _is_users(module: Any) -> bool:
    """Whether a module is neither this library, nor Python's, nor an installed one."""
    if str(module).partition(".")[0] in ("fedjax_core", *sys.stdlib_module_names):
        return False
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return not path.startswith((*site.getsitepackages(), site.getusersitepackages()))
