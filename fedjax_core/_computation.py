"""Computations: typed functions that are traced to a graph, and run by an executor."""

import copy
import functools
import html
import inspect
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, Self, overload

import jax
import numpy as np

from ._execution._compiled import Call, Plan
from ._execution._executor import BaseExecutor, Executor, current_executor
from ._execution._scan import can_loop, scan
from ._execution._shortcuts import Shortcuts
from ._execution._stages import describe_stages, split_into_stages
from ._language._graph import Graph, inline, needs_cohort
from ._language._scope import current_scope, misused_value
from ._language._tracing import TypedFunction
from ._language._value import Value, holds_values, to_ref
from ._types._types import Type
from ._util._tracebacks import user_frames
from ._values._clients import ClientValues
from ._xla._jaxprs import is_top_level


class Computation(TypedFunction):
    """A typed function, made by `federated_computation` or `local_computation`.

    Called with values it runs, as a JAX function. Called inside a federated computation it
    becomes part of that one.
    """

    def __init__(
        self, function: Callable[..., Any], types: tuple[Any, ...], is_local: bool
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._executor: BaseExecutor | None = None
        self._shortcuts = Shortcuts()
        super().__init__(function, types, is_local)

    @classmethod
    def from_graph(cls, graph: Graph) -> Self:
        """The computation that runs `graph`."""

        def replay(*arguments: Value) -> Value:
            return Value(inline(graph, map(to_ref, arguments)))

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(name, kind) for name in graph._parameters]
        vars(replay)["__signature__"] = inspect.Signature(parameters)
        replay.__name__ = graph._name
        return cls(replay, tuple(ref.type for ref in graph._parameters.values()), is_local=False)

    @property
    def streams(self) -> bool:
        """Whether it runs without holding a value for every client, beyond its arguments."""
        stages = split_into_stages(self.graph)
        collects = any(node.name == "federated_collect" for x in stages for node in x.once)
        return not collects and not any(stage.kept for stage in stages)

    @user_frames
    def specialize(self, *args: Any, **kwargs: Any) -> Self:
        """This computation, with the types that a call with these arguments would infer."""
        typed = copy.copy(self)
        typed._shortcuts = Shortcuts()
        typed._graph = self._graph_for(self._bind(args, kwargs))
        typed._declared = {name: ref.type for name, ref in typed._graph._parameters.items()}
        return typed

    def with_executor(self, executor: BaseExecutor) -> Self:
        """This computation, always run by `executor`."""
        if not isinstance(executor, BaseExecutor):
            raise TypeError(f"Expected fc.Executor() or fc.EagerExecutor(), but got {executor!r}.")
        bound = copy.copy(self)
        bound._executor = executor
        return bound

    @user_frames
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scope, executor = current_scope.get(), self._executor or current_executor()
        # The default of a parameter would be an array that the shortcut cannot see.
        has_all = len(args) + len(kwargs) >= len(self._signature.parameters)
        if has_all and not scope and isinstance(executor, Executor) and is_top_level():
            return self._call_directly(executor, args, kwargs)
        arguments = self._bind(args, kwargs)
        if scope == "federated":
            return self._nest(arguments)
        if scope == "local" and holds_values(arguments):
            raise misused_value()
        if scope == "local" and self._is_local and not any(self._declared.values()):
            return self._function(*args, **kwargs)
        graph = self._graph_for(arguments)
        if scope == "local" and needs_cohort(graph):
            leaves = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, ClientValues))
            if not any(isinstance(x, ClientValues) for x in leaves):
                raise TypeError(
                    f"A local function cannot call `{self.__name__}`, which works on clients. "
                    "Call it from the federated computation, or pass fc.ClientValues to run it "
                    "on a cohort that the function makes."
                )
        if scope == "local" and (needs_cohort(graph) or not is_top_level()):
            # A local function holds no collectives, and has one trace under every executor.
            executor = Executor(devices=1)
        return executor._call(graph, arguments)

    def _call_directly(self, executor: Executor, args: Any, kwargs: dict[str, Any]) -> Any:
        def convert() -> Call:
            arguments = self._bind(args, kwargs)
            return executor._prepare(self._graph_for(arguments), arguments)

        return executor._finish(self._shortcuts.prepare(executor, (args, kwargs), convert))

    @user_frames
    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """How a call would be run: `devices`, `chunk_sizes` and `temporary_bytes`. It compiles."""
        executor, arguments = self._executor or current_executor(), self._bind(args, kwargs)
        if not isinstance(executor, Executor):
            raise TypeError("The eager executor compiles nothing, so it has no plan.")
        return executor._plan(self._graph_for(arguments), arguments)

    @user_frames
    def scan(
        self, state: Any, inputs: Iterable[Any], *, donate: bool = False
    ) -> tuple[Any, Iterator[Any]]:
        """Does `state, output = self(state, x)` for each of `inputs`, many rounds to a call.

        Returns the last state, and an iterator that fetches the outputs when it is first read.
        With `donate` the arrays of `state` may be overwritten, and must not be used again.

        The inputs must have one type, and the results do not depend on how they are split among
        calls. A computation whose results hold sequences or values at the clients runs one round at
        a time.
        """
        executor = self._executor or current_executor()
        outputs: list[Any] = []
        inputs = iter(inputs)
        for first in inputs:
            if isinstance(executor, Executor) and is_top_level() and not current_scope.get():
                graph = self._graph_for(self._bind((state, first), {}))
                if can_loop(graph):
                    state, rest = scan(executor, graph, state, chain([first], inputs), donate)
                    return state, chain(outputs, rest)
            state, output = self(state, first)
            outputs.append(output)
        return state, iter(outputs)

    def _repr_html_(self) -> str:
        stages = {} if self._graph is None else describe_stages(self._graph)
        sections = (
            f"<details open><summary>{title}</summary><pre>{html.escape(text)}</pre></details>"
            for title, text in stages.items()
        )
        return f"<div><code>{html.escape(repr(self))}</code>{''.join(sections)}</div>"


@user_frames
def _decorate(arguments: tuple[Any, ...], is_local: bool) -> Any:
    if arguments and callable(arguments[0]) and not isinstance(arguments[0], type | np.dtype):
        return Computation(arguments[0], arguments[1:], is_local)
    return user_frames(lambda function: Computation(function, arguments, is_local))


Decorator = Callable[[Callable[..., Any]], Computation]


@overload
def federated_computation(first: type | Type | str | None = ..., /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def federated_computation(function: Callable[..., Any], /, *types: Any) -> Computation: ...
@overload
def federated_computation(*types: Any) -> Decorator: ...
def federated_computation(*arguments: Any) -> Any:
    """Traces a function that is written with intrinsics.

    Use it as `@federated_computation(*types)`, with one type a parameter, or call it as
    `federated_computation(function, *types)`. Types that are left out, or `None`, are inferred at
    each call: `ClientValues` and cohorts are at the clients, and all else is at the server.

    The declared type decides what a list in an argument means: first the clients, and then a
    struct, a sequence or a tensor. Python and NumPy numbers take the declared dtype if that keeps
    their value, up to rounding. A JAX array must already have that dtype.

    A local function keeps the meaning that it had when the body ran. If it must be traced again, as
    for a new `?` size, its variables get their old values back meanwhile, up to 20,000 values or 20
    MB of arrays. If it still differs from its first trace, the call raises a `RuntimeError`. That
    check cannot see into a host callback, a derivative rule that only an outer `grad` uses, or a
    `jax.jit` helper or `scan` body whose trace JAX reuses. It also misses a change that matters
    only at some sizes. Keep what such code reads constant, or pass it as an argument.

    A local function may itself call a computation on `ClientValues` that it makes. Those clients
    run on one device.
    """
    return _decorate(arguments, is_local=False)


@overload
def local_computation(first: type | Type | str | None = ..., /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def local_computation(function: Callable[..., Any], /, *types: Any) -> Computation: ...
@overload
def local_computation(*types: Any) -> Decorator: ...
def local_computation(*arguments: Any) -> Any:
    """Makes a jitted JAX function of unplaced values. It is used like `federated_computation`."""
    return _decorate(arguments, is_local=True)
