"""Local functions: the opaque JAX code in a graph."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._types._analysis import (
    generalize,
    is_64_bit,
    known_shape,
    leaves_of,
    may_fit,
    mismatch,
    pack,
    tensors_of,
)
from .._types._types import SequenceType, StructType, TensorType, Type, contains
from .._values._conversion import (
    check_runnable,
    from_leaves,
    split_leaves,
    to_leaf,
    to_leaves,
    type_of,
)
from .._values._sequence import Guarded, Rows, Sequence
from .._xla._jaxprs import Traced, trace
from .._xla._loops import NeedsStaticLoop, loop_style
from .._xla._traces import same_operations, with_own_arrays
from ._scope import inside
from ._variables import Variables

# One scope for all symbols, because sizes from two scopes cannot be compared.
_SYMBOLS = jax.export.SymbolicScope()
_symbol_numbers = itertools.count()
_TRIAL_SIZES = (12, 60)
_MAX_TRIALS = 64
_INDEX = jax.ShapeDtypeStruct((), jnp.int32)
# Part of the key of JAX's caches, so a new value makes a jitted helper read its variables again.
_cache_key = jax.make_user_context(None)


class _Trace(NamedTuple):
    traced: Traced
    result_type: Type
    arguments: list[Any]  # Leaves, with shapes in place of arrays.
    settings: tuple[Any, ...]  # The values of `_SETTINGS`.

    def computes_as(self, other: "_Trace") -> bool:
        """Whether the two differ only in the shapes of their arguments."""
        return same_operations(self.traced, other.traced) and same_operations(
            self._lazy_part(), other._lazy_part()
        )

    def _lazy_part(self) -> Traced:
        """The work that sequences among the results leave to their reader."""

        def read(sequences: list[Sequence], index: Any, epoch: Any) -> Any:
            return [(sequence.length, sequence._at(index, epoch)) for sequence in sequences]

        sequences = [leaf for leaf in self.traced.results if isinstance(leaf, Sequence)]
        with _under(self.settings):
            return trace(read, sequences, _INDEX, _INDEX)


# The settings that change what a function traces to.
_SETTINGS: tuple[Any, ...] = (jax.enable_x64, jax.default_matmul_precision, loop_style)


@contextlib.contextmanager
def _under(settings: tuple[Any, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, value in zip(_SETTINGS, settings, strict=True):
            stack.enter_context(setting(value))
        # Without `jit`, a loop would be traced once for each of its steps.
        stack.enter_context(jax.disable_jit(False))
        yield


class LocalFunction:
    """A JAX function from the leaves of its parameters to the leaves of its result.

    Its first trace, when it enters a graph, gives its type and its meaning. It is traced again for
    each set of shapes, and such a trace is used only if the function still has that meaning.

    Args:
      function: Takes and gives values in their containers.
      parameters: Their types.
      name: What errors and graphs call it.
      result_type: If given, there is no first trace, so `function` must not depend on variables.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: StructType,
        name: str | None = None,
        result_type: Type | None = None,
    ) -> None:
        if isinstance(function, jax.stages.Wrapped):
            # Inside its own jit, captured arrays would stay part of the program's text.
            function = getattr(function, "__wrapped__", function)
        self.function, self.parameters = function, parameters
        self.name = name or function_name(function)
        self._traces: dict[Hashable, _Trace] = {}
        self._first: _Trace | None = None
        if result_type is None:
            self._variables = Variables(function)
            result_type = self._infer_result_type()
            self._variables.forget_changed()
            self._first = next(iter(self._traces.values()))
        self.result_type = result_type

    def __call__(self, leaves: list[Any]) -> list[Any]:
        """Applies the traced function."""
        try:
            traced, result_type, *_ = self._trace_for(leaves)
        except Exception as error:
            error.add_note(f"`{self.name}` was applied to {type_of(leaves)}.")
            raise
        return self._conform(traced(leaves), result_type)

    def on_trees(self, *arguments: Any) -> Any:
        """Applies the traced function to values in their containers."""
        leaves = to_leaves(self.parameters, arguments, self.name)
        return pack(self.result_type, iter(self(leaves)))

    @contextlib.contextmanager
    def in_python(self) -> Iterator[Callable[[list[Any]], list[Any]]]:
        """Gives what calls the function itself, so that `print` and `pdb` see values.

        If the function has changed, only its traces still have its meaning, so they are used.
        """
        with self._as_it_entered():
            yield self._run_in_python if self._is_unchanged() else self

    def _run_in_python(self, leaves: list[Any]) -> list[Any]:
        return self._conform(*self._call(leaves))

    def _call(self, leaves: list[Any]) -> tuple[list[Any], Type]:
        for declared, leaf in zip(leaves_of(self.parameters), leaves, strict=True):
            if not may_fit(declared, given := type_of(leaf)):
                raise mismatch(f"`{self.name}` got a value of the wrong shape.", declared, given)
        guarded = [Guarded.of(x) if isinstance(x, Sequence) else x for x in leaves]
        with inside("local"):
            result = self.function(*from_leaves(self.parameters, guarded))
            result_type = type_of(result)
            parts = zip(leaves_of(result_type), split_leaves(result_type, result, ""), strict=True)
            results = [to_leaf(t, x, f"the result of {self.name}") for t, x in parts]
        return [x.checked() if isinstance(x, Guarded) else x for x in results], result_type

    def _trace_for(self, leaves: list[Any]) -> _Trace:
        arrays, tree = jax.tree.flatten(leaves)
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
        has_sequence = any(isinstance(leaf, Sequence) for leaf in leaves)
        key = tree, shapes, numerics(), has_sequence and loop_style.value
        if key in self._traces:
            return self._traces[key]
        with self._as_it_entered():
            new = self._trace(jax.tree.unflatten(tree, shapes), tuple(x.value for x in _SETTINGS))
            # Most functions do the same for all sizes, which saves the trace that checks them.
            if self._first and not new.computes_as(self._first) and not self._is_unchanged():
                raise RuntimeError(
                    f"`{self.name}` no longer computes what it did when it entered its "
                    "computation, so it cannot be traced for new shapes. Something that it reads "
                    "has changed since then, or it draws random numbers outside JAX.\n"
                    "Pass that value as an argument, or define the computation again."
                )
        self._traces[key] = new
        return new

    def _trace(self, arguments: list[Any], settings: tuple[Any, ...]) -> _Trace:
        types = []

        def call(leaves: list[Any]) -> list[Any]:
            results, result_type = self._call(leaves)
            types.append(result_type)
            return results

        call.__name__ = self.name
        with _under(settings):
            traced = with_own_arrays(trace(call, arguments))
        return _Trace(traced, types[0], arguments, settings)

    @contextlib.contextmanager
    def _as_it_entered(self) -> Iterator[None]:
        if self._first is None:
            yield
            return
        with (
            self._variables.restored() as had_changed,
            _cache_key(object() if had_changed else _cache_key.value),
        ):
            yield

    def _is_unchanged(self) -> bool:
        """Whether the first trace, made again, comes out the same."""
        if self._first is None:
            return True
        before = Variables(self.function)
        try:
            with _cache_key(object()):
                again = self._trace(self._first.arguments, self._first.settings)
        except Exception:  # The first did not fail.
            return False
        finally:
            before.put_back()  # A function that counts its calls does not count this one.
        return again.computes_as(self._first)

    def _conform(self, leaves: list[Any], actual: Type) -> list[Any]:
        """Gives results the declared dtypes, which x64 or a Python number may have changed."""
        declared = leaves_of(self.result_type)
        if len(declared) == len(leaves):
            leaves = [
                x if isinstance(t, SequenceType) else _with_dtype(x, t)
                for t, x in zip(declared, leaves, strict=True)
            ]
            if all(map(may_fit, declared, map(type_of, leaves))):
                return leaves
        raise mismatch(
            f"For these sizes `{self.name}` returns another type than when it was defined.",
            self.result_type,
            actual,
            "Declare the sizes that it depends on, in place of `?`.",
        )

    def _infer_result_type(self) -> Type:
        for tensor in tensors_of(self.parameters):
            if not is_64_bit(tensor.dtype):
                check_runnable(tensor, f"A parameter of `{self.name}`")
        with wide_enough_for(self.parameters):
            with contextlib.suppress(NeedsStaticLoop):
                return self._infer_for_any_size()
            with loop_style("static"):  # It takes a gradient through a sequence.
                return self._infer_for_any_size()

    def _infer_for_any_size(self) -> Type:
        """Tries ever narrower guesses at the `?` sizes. The real ones are checked at the call."""
        try:
            return self._infer_for(distinct_symbols)
        except Exception as error:
            if isinstance(error, NeedsStaticLoop) or all(
                known_shape(leaf) is not None for leaf in leaves_of(self.parameters)
            ):
                raise
            failure = error
        if (found := self._try(equal_symbols)) is not None:
            return found
        # It needs numbers, or one size in particular, which its complaint is likely to name.
        named = [int(n) for n in re.findall(r"\b[1-9]\d{0,6}\b", str(failure))]
        guesses = _guesses(self.parameters, list(dict.fromkeys(named))[:4])
        trials = (self._try(functools.partial(itertools.cycle, sizes)) for sizes in guesses)
        results = list(itertools.islice((t for t in trials if t is not None), 2))
        if not results:
            raise failure
        return functools.reduce(generalize, results)

    def _try(self, sizes: Callable[[], Iterator[Any]]) -> Type | None:
        try:
            return self._infer_for(sizes)
        except Exception:
            return None

    def _infer_for(self, sizes: Callable[[], Iterator[Any]]) -> Type:
        has_unknown_rank = any(t.shape is None for t in tensors_of(self.parameters))
        results = [
            self._trace_for(placeholders(self.parameters, sizes(), rank)).result_type
            for rank in ((1, 2) if has_unknown_rank else (1,))
        ]
        return functools.reduce(generalize, results)


class Identity(LocalFunction):
    """Gives its argument back, and is never traced."""

    def __init__(self, type_: Type) -> None:
        super().__init__(lambda value: value, StructType([type_]), "identity", type_)

    def __call__(self, leaves: list[Any]) -> list[Any]:
        return leaves


def _guesses(parameters: Type, named: list[int]) -> Iterator[tuple[int, ...]]:
    """Sizes for the unknown dimensions: all equal, then unequal. 1 is last, as it fits anything."""
    named = [size for size in named if size != 1 and size not in _TRIAL_SIZES]
    yield from ((size,) for size in (*_TRIAL_SIZES, *named))
    unknown = sum((tensor.shape or ()).count(None) for tensor in tensors_of(parameters))
    if unknown > 1 and not contains(parameters, SequenceType):
        unequal = itertools.product(dict.fromkeys([*named, *range(2, 7)]), repeat=unknown)
        yield from itertools.islice((s for s in unequal if len(set(s)) > 1), _MAX_TRIALS)
    yield (1,)


def numerics() -> tuple[Any, ...]:
    """JAX's settings that change what a trace computes."""
    return jax.enable_x64.value, jax.default_matmul_precision.value


def wide_enough_for(type_: Type) -> Any:
    """A context in which 64-bit types can be traced, whether or not they can be run."""
    is_wide = any(is_64_bit(tensor.dtype) for tensor in tensors_of(type_))
    return jax.enable_x64(jax.enable_x64.value or is_wide)


def distinct_symbols() -> Iterator[Any]:
    """New ones each time, so that JAX's caches do not give one function another's trace."""
    return (jax.export.symbolic_shape(f"size{i}", scope=_SYMBOLS)[0] for i in _symbol_numbers)


def equal_symbols() -> Iterator[Any]:
    return itertools.repeat(next(distinct_symbols()))


def placeholders(type_: Type, sizes: Iterator[Any], rank: int = 1) -> list[Any]:
    """Abstract leaves of an unplaced type. `sizes` fills in whatever is unknown."""

    def array(tensor: TensorType, *leading: Any) -> jax.ShapeDtypeStruct:
        shape = (None,) * rank if tensor.shape is None else tensor.shape
        known = (next(sizes) if size is None else size for size in shape)
        return jax.ShapeDtypeStruct((*leading, *known), tensor.dtype)

    def sequence(element: Type) -> Sequence:
        rows = next(sizes)
        columns = pack(element, (array(tensor, rows) for tensor in tensors_of(element)))
        return Rows(columns, _INDEX, _INDEX, None)

    return [
        sequence(leaf.element) if isinstance(leaf, SequenceType) else array(*tensors_of(leaf))
        for leaf in leaves_of(type_)
    ]


def function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _with_dtype(array: Any, tensor: Any) -> Any:
    is_strong = isinstance(array, jax.Array) and not jax.typeof(array).weak_type
    return array if is_strong and array.dtype == tensor.dtype else jnp.asarray(array, tensor.dtype)
