"""Writes a local function as a program for every size, and the arrays that it captured."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._language._local import LocalFunction, placeholders, wide_enough_for
from .._types._analysis import is_64_bit, leaves_of, tensors_of
from .._types._types import SequenceType, StructType, Type
from .._util._trees import is_key
from .._values._conversion import split_leaves
from .._xla._cpu import rewrite_for_cpu
from .._xla._jaxprs import Traced, trace
from .._xla._loops import NeedsStaticLoop, loop_style
from .._xla._symbols import Symbols, refusing_open_questions
from .._xla._traces import inputs_returned, same_operations
from ._archive import Json, Writer
from ._programs import (
    flatten_rows,
    is_shuffled,
    plain_rows,
    size_carrier,
    unflatten_rows,
    write_program,
)

_SHAPE = re.compile(r"[(\[]([^()\[\]]*\bn\d+\b[^()\[\]]*)[)\]]")
_INDEX = jax.ShapeDtypeStruct((), jnp.int32)
# The sizes at which a program is compared with its function. Sequences get more rows than most
# batches have, because a shorter bound may rightly shorten a batch, and so change the rounding.
_TRIAL_SIZES, _TRIAL_ROWS = (1, 5), 257
_CALLS_BACK = (
    "it calls back into Python, or has another side effect",
    "Remove jax.debug.print, callbacks, and calls of computations that have run-time checks.",
)


class Lazy(NamedTuple):
    """The form of a lazy sequence, for which the functions that receive it are traced."""

    sizes: list[Any]
    tree: Any
    arrays: list[jax.ShapeDtypeStruct]

    def shapes(self) -> list[Any]:
        return [*map(_carrier_shape, self.sizes), *self.arrays]

    def unflatten(self, arrays: Iterator[Any]) -> Any:
        skip = len(self.sizes)
        return self.tree.unflatten(itertools.islice(arrays, skip, skip + len(self.arrays)))


class Sizes:
    """One function's symbols. They are distinct until the function needs some to be equal."""

    def __init__(self, symbols: Symbols, inherited: Iterable[Any]) -> None:
        self._symbols = symbols
        # These are part of the code of a lazy argument, so they cannot be replaced.
        self._inherited = {str(size): size for size in inherited}
        self._own: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        """A size for each unknown dimension, in the same order each time."""
        for i in itertools.count():
            if i == len(self._own):
                self._own.append(self._symbols.fresh())
            yield self._own[i]

    def in_use(self) -> dict[str, Any]:
        return self._inherited | {str(size): size for size in self._own}

    def equate_those_in(self, complaint: str) -> bool:
        """Equates the sizes on which two shapes in JAX's complaint differ, if there are any."""
        shapes = [re.findall(r"[^,\s][^,]*", shape) for shape in _SHAPE.findall(complaint)]
        known = self.in_use()
        for first, second in itertools.pairwise(shapes):
            # From the last axis, as in broadcasting.
            for pair in zip(reversed(first), reversed(second), strict=False):
                kept, dropped = sorted(pair, key=lambda name: name not in self._inherited)
                if kept != dropped and {*pair} <= known.keys() and dropped not in self._inherited:
                    # All are renamed, so that no inner `jit` reuses a trace that was refused.
                    new = {name: self._symbols.fresh() for name in known} | self._inherited
                    new[dropped] = new[kept]
                    self._own = [new[str(size)] for size in self._own]
                    return True
        return False


class _Trace(NamedTuple):
    traced: Traced
    shapes: list[Any]
    results: list[Lazy | None]
    function: Callable[..., list[Any]]  # What was traced, from flat arrays to flat arrays.
    style: str  # Of its loops.


def write_function(
    function: LocalFunction, arguments: list[Lazy | None], symbols: Symbols, writer: Writer
) -> tuple[Json, list[Lazy | None]]:
    """The stored function, and the form of each lazy leaf of its result."""
    signature = StructType([function.parameters, function.result_type])
    if any(tensor.shape is None for tensor in tensors_of(function.parameters)):
        raise _refusal(function, "a parameter's rank is unknown", "Declare its shape.")
    with wide_enough_for(signature):
        written = _trace_for_any_size(function, arguments, symbols)
        if any(isinstance(x, jax.core.Tracer) for x in written.traced.captured):
            fix = "Save outside the transformation, or make the value an argument."
            raise _refusal(function, "it captured a value that is traced by jit, grad or vmap", fix)
        if written.traced.closed.effects:
            raise _refusal(function, *_CALLS_BACK)
        needs_x64 = any(is_64_bit(tensor.dtype) for tensor in tensors_of(signature))
        try:
            spec = _write_trace(written, needs_x64, writer)
            pairs = zip(leaves_of(function.result_type), written.results, strict=True)
            views = [lazy and _write_view(leaf, lazy, writer) for leaf, lazy in pairs]
        except (NotImplementedError, ValueError, TypeError) as error:
            if "pure_callback" in str(written.traced.closed):  # It has no effect to be known by.
                raise _refusal(function, *_CALLS_BACK) from error
            raise _refusal(function, "JAX cannot export it", str(error)) from error
        if not any([*arguments, *written.results]):
            _check_against_original(function, written)
    takes_view = [lazy is not None for lazy in arguments]
    return {**spec, "takes_view": takes_view, "views": views}, written.results


def _refusal(function: LocalFunction, reason: str, fix: str) -> TypeError:
    return TypeError(f"Cannot save the function `{function.name}`: {reason}.\n{fix}")


def _trace_for_any_size(
    function: LocalFunction, arguments: list[Lazy | None], symbols: Symbols
) -> _Trace:
    sizes = Sizes(symbols, (size for lazy in arguments if lazy for size in lazy.sizes))
    style = "dynamic"
    while True:
        try:
            with loop_style(style), refusing_open_questions(symbols):
                return _trace(function, arguments, sizes)
        except Exception as error:
            if isinstance(error, NeedsStaticLoop) and style == "dynamic":
                style = "static"  # It takes a gradient through a sequence.
            elif isinstance(error, jax.errors.UnexpectedTracerError) or not sizes.in_use():
                raise _refusal(function, "it cannot be traced again", str(error)) from error
            elif not sizes.equate_those_in(str(error)):
                reason = f"it needs concrete sizes, but takes {function.parameters}"
                fix = (
                    "Declare each size in place of `?`, or write `x.shape[0]` for `len(x)`. The "
                    "size of a sequence's `padded()` is unknown too, so it cannot steer Python "
                    f"code.\nThe cause: {error}"
                )
                raise _refusal(function, reason, fix) from error


def _trace(function: LocalFunction, arguments: list[Lazy | None], sizes: Sizes) -> _Trace:
    parameters = list(zip(leaves_of(function.parameters), arguments, strict=True))
    unknown = iter(sizes)
    shapes = [shape for leaf, lazy in parameters for shape in _shapes(leaf, lazy, unknown)]
    symbols = list(sizes.in_use().values())
    results: list[Lazy | None] = []

    def flat(*arrays: Any) -> list[Any]:
        given, outputs = iter(arrays), []
        leaves = function([_unflatten(leaf, lazy, given) for leaf, lazy in parameters])
        for leaf, value in zip(leaves_of(function.result_type), leaves, strict=True):
            results.append(None)
            if not isinstance(leaf, SequenceType):
                outputs.append(value)
            elif (rows := plain_rows(value)) is not None:
                outputs += flatten_rows(leaf.element, rows)
            else:
                held, tree = jax.tree.flatten(value)
                results[-1] = Lazy(symbols, tree, [_shape_of(x) for x in held])
                outputs += [*map(size_carrier, symbols), *held]
        return outputs

    return _Trace(trace(flat, *shapes), shapes, list(results), flat, loop_style.value)


def _shapes(leaf: Type, lazy: Lazy | None, sizes: Iterator[Any]) -> list[Any]:
    if lazy is not None:
        return lazy.shapes()
    (value,) = placeholders(leaf, sizes)
    if not isinstance(leaf, SequenceType):
        return [value]
    columns = split_leaves(leaf.element, value.columns, "")
    return [*columns, _INDEX, _INDEX, _carrier_shape(next(sizes))]


def _unflatten(leaf: Type, lazy: Lazy | None, arrays: Iterator[Any]) -> Any:
    if lazy is not None:
        return lazy.unflatten(arrays)
    return unflatten_rows(leaf.element, arrays) if isinstance(leaf, SequenceType) else next(arrays)


def _check_against_original(function: LocalFunction, written: _Trace) -> None:
    """Notices what no symbol can, such as `type(n) is int` or a use of `max_length`."""
    rows = {x.shape[0] for x in written.shapes if x.shape[1:] == (0,)}  # The bounds' carriers.

    def shapes_for(size: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        def fixed(n: Any) -> int:
            return n if isinstance(n, int) else _TRIAL_ROWS if n in rows else size

        return tuple(x.update(shape=tuple(map(fixed, x.shape))) for x in written.shapes)

    for shapes in dict.fromkeys(map(shapes_for, _TRIAL_SIZES)):
        try:
            with loop_style(written.style):
                original = trace(written.function, *shapes)
        except Exception:  # It does not take these sizes, so there is nothing to differ from.
            continue
        if same_operations(original, written.traced):
            continue
        generator = np.random.default_rng(0)
        arrays = [_sample(like, generator) for like in shapes]
        program = jax.export.export(jax.jit(written.traced.__call__))(*written.shapes)
        if not all(map(_is_close, program.call(*arrays), jax.jit(original.__call__)(*arrays))):
            reason = "it computes something else when its sizes are unknown"
            fix = "Declare each size in place of `?`, and do not compute with `max_length`."
            raise _refusal(function, reason, fix)


def _sample(like: jax.ShapeDtypeStruct, generator: np.random.Generator) -> Any:
    if is_key(like):
        return jnp.zeros(like.shape, like.dtype)
    # An integer may be a length, which should not be 0.
    low, high = (0, 1) if jnp.issubdtype(like.dtype, jnp.inexact) else (1, 3)
    return generator.uniform(low, high, like.shape).astype(like.dtype)


def _is_close(a: Any, b: Any) -> bool:
    a, b = (jax.random.key_data(x) if is_key(x) else x for x in (a, b))
    if a.shape != b.shape or not jnp.issubdtype(b.dtype, jnp.inexact):
        return np.array_equal(a, b)
    tolerance = float(jnp.finfo(b.dtype).eps) ** 0.5
    a, b = np.asarray(a, complex), np.asarray(b, complex)
    scale = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)


def _write_trace(written: _Trace, needs_x64: bool, writer: Writer) -> Json:
    traced = written.traced._replace(closed=rewrite_for_cpu(written.traced.closed))
    constants = traced.captured
    # A 64-bit array can be an argument only where the caller is sure to have x64 on.
    passed = [i for i, x in enumerate(constants) if needs_x64 or not is_64_bit(_shape_of(x).dtype)]
    captured = [jnp.asarray(constants[i]) for i in passed]
    # What is only handed on, such as a data set's columns, goes round the program uncopied.
    given = [*passed, *range(len(constants), len(constants) + len(written.shapes))]
    positions = {source: i for i, source in enumerate(given)}
    sources = inputs_returned(traced)
    computed = [i for i, source in enumerate(sources) if source not in positions]
    following = itertools.count(len(given))

    def program(*arrays: Any) -> list[Any]:
        replaced = dict(zip(passed, arrays, strict=False))
        own = [replaced.get(i, x) for i, x in enumerate(constants)]
        outputs = traced.flat(own, *arrays[len(passed) :])
        return [outputs[i] for i in computed]

    return {
        "program": write_program(program, [*map(_shape_of, captured), *written.shapes], writer),
        "captured": [writer.array(x) for x in captured],
        "outputs": [positions[x] if x in positions else next(following) for x in sources],
    }


def _write_view(leaf: Any, lazy: Lazy, writer: Writer) -> Json:
    """Programs that read the view, for whoever gets it from the loaded computation."""
    abstract, shapes = lazy.tree.unflatten(lazy.arrays), lazy.shapes()

    def length(*arrays: Any) -> list[Any]:
        return [lazy.unflatten(iter(arrays)).length]

    def element(index: Any, epoch: Any, *arrays: Any) -> list[Any]:
        return split_leaves(leaf.element, lazy.unflatten(iter(arrays))._at(index, epoch), "")

    def bound(*carriers: Any) -> list[Any]:
        return [size_carrier(abstract._bound)]

    def write(function: Callable[..., list[Any]], shapes: list[Any]) -> int:
        return write_program(function, shapes, writer)

    return {
        "sizes": len(lazy.sizes),
        "arrays": len(lazy.arrays),
        "length": write(length, shapes),
        "element": write(element, [_INDEX, _INDEX, *shapes]),
        "bound": None if abstract._bound is None else write(bound, shapes[: len(lazy.sizes)]),
        "shuffled": is_shuffled(abstract),
    }


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _carrier_shape(size: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size, 0), bool)
