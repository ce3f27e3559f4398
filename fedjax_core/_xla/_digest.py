"""Identifies a function by what JAX traces, whatever its names and its source look like."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from .._util._trees import is_key
from ._jaxprs import needed_for

# These say where and under what name an operation runs, and not what it computes.
_INCIDENTAL = re.compile(
    r"(?<!target_)name$|sharding|layout|mesh|device|donated|inline|unroll|debug"
)


class Digest(NamedTuple):
    """What a traced function computes.

    Attributes:
      digest: Covers every operation, shape and constant that the result depends on. Another
        release of JAX may trace the same source to another digest.
      numbers: The scalar constants, among which are rates, bounds and noise scales.
      calls_python: Whether it gets values from a host callback, whose code the digest misses.
    """

    digest: str
    numbers: list[str]
    calls_python: bool


def digest(traced: core.ClosedJaxpr | core.Jaxpr, *, input_shapes: bool = True) -> Digest:
    """The digest of a jaxpr. A constant that is itself a tracer counts by its identity.

    Args:
      traced: An open jaxpr's constants count as inputs.
      input_shapes: Whether the shapes of its inputs, and of those of nested jaxprs, count.
    """
    reader = _Reader(input_shapes)
    return Digest(reader.describe(traced), sorted(reader.numbers), reader.calls_python)


def without_addresses(value: object) -> str:
    """A `repr` that is the same in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class _Reader:
    def __init__(self, input_shapes: bool) -> None:
        self._input_shapes = input_shapes
        self.numbers: set[str] = set()
        self.calls_python = False
        self._seen: dict[int, tuple[Any, str]] = {}

    def describe(self, value: Any) -> Any:
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._function(value)
            return self._seen[id(value)][1]
        if isinstance(value, Mapping):
            return sorted((str(name), self.describe(field)) for name, field in value.items())
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, np.ndarray | jax.Array):
            return self._constant(value)
        is_opaque = callable(value) and not isinstance(value, type)
        return None if is_opaque else without_addresses(value)

    def _function(self, function: Any) -> str:
        inputs = getattr(function, "jaxpr", function).invars
        effects: list[str] = []
        names = [_hash(i, self._type(var.aval)) for i, var in enumerate(inputs)]
        return _hash(self._results(function, names, effects), *effects)

    def _results(self, function: Any, arguments: list[str], effects: list[str]) -> list[str]:
        """Names each value by how it is computed, so that order and unused work do not count."""
        jaxpr = getattr(function, "jaxpr", function)
        names = {x: _hash("open", i, self._type(x.aval)) for i, x in enumerate(jaxpr.constvars)}
        constants = map(self._constant, getattr(function, "consts", ()))
        names.update(zip(jaxpr.constvars, constants, strict=False))
        names.update(zip(jaxpr.invars, arguments, strict=True))

        def name(var: Any) -> str:
            if isinstance(var, core.Literal):
                return self._constant(var.val, getattr(var.aval, "dtype", None))
            return names[var]

        for equation in needed_for(jaxpr, jaxpr.outvars, with_effects=True):
            kind, operands = equation.primitive.name, [name(var) for var in equation.invars]
            if kind == "jit":  # Releases of JAX differ in which calls they inline.
                results = self._results(equation.params["jaxpr"], operands, effects)
                names.update(zip(equation.outvars, results, strict=True))
            elif not kind.startswith("debug"):
                settings = {
                    key: value
                    for key, value in equation.params.items()
                    if value is not None and not _INCIDENTAL.search(key)
                }
                self.calls_python |= "callback" in kind and bool(equation.outvars)
                step = _hash(kind, self.describe(settings), operands)
                names.update((var, f"{step}.{i}") for i, var in enumerate(equation.outvars))
                if equation.effects:  # A write to a reference reaches its readers by no variable.
                    effects.append(step)
        return [name(var) for var in jaxpr.outvars]

    def _type(self, aval: Any) -> str:
        return aval.str_short() if self._input_shapes else str(getattr(aval, "dtype", aval))

    def _constant(self, value: Any, dtype: Any = None) -> str:
        if isinstance(value, jax.core.Tracer):
            return _hash(id(value))
        if isinstance(value, jax.Array) and is_key(value):
            value, dtype = jax.random.key_data(value), None
        array = np.asarray(value, dtype)
        if array.size == 1 and array.dtype != bool:
            self.numbers.add(str(array.reshape(-1)[0]))
        return _hash(array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest())
