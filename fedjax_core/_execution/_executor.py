"""The compiling executor, how an executor is selected, and `jit` for functions that use one."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._language._graph import Graph, needs_cohort, raise_failed_checks
from .._language._local import function_name, numerics
from .._types._types import TensorType, Type
from .._util._checks import check_integer
from .._util._machine import usable_cores
from .._util._tracebacks import user_frames
from .._values._arguments import from_outputs, to_inputs
from .._values._clients import Cohort
from .._values._conversion import check_runnable, to_array
from .._xla._jaxprs import is_top_level, trace
from ._compiled import Call, Plan, prepare
from ._executable import Executable
from ._placement import sharded_axes
from ._schedule import Schedule

# A JAX context, so that an outer `jit` traces again when the executor changes.
_selected = jax.make_user_context(None)
_entered: contextvars.ContextVar[tuple[contextlib.ExitStack, ...]] = contextvars.ContextVar(
    "entered", default=()
)


def check_optional_integer(name: str, value: Any, least: int) -> None:
    if value is not None:
        check_integer(name, value.item() if getattr(value, "ndim", 1) == 0 else value, least)


class BaseExecutor:
    """Runs graphs. `with executor:` selects it."""

    num_clients: int | None

    def __enter__(self) -> Self:
        stack = contextlib.ExitStack()
        stack.enter_context(_selected(self))
        _entered.set((*_entered.get(), stack))
        return self

    def __exit__(self, *error: object) -> None:
        *outer, stack = _entered.get()
        _entered.set(tuple(outer))
        stack.close()

    def _call(self, graph: Graph, arguments: dict[str, Any]) -> Any:
        with self._running():
            inputs, cohort = self._inputs(graph, _typed(graph, arguments))
            return _result(graph, self._run(graph, inputs, cohort), cohort)

    def _running(self) -> Any:
        # The selection is in JAX's cache keys, so each executor would trace everything anew.
        return _selected(self._for_nested_calls())

    def _for_nested_calls(self) -> "BaseExecutor | None":
        """What runs the unplaced computations that local functions call."""
        return None

    def _inputs(
        self, graph: Graph, arguments: list[tuple[str, Type, Any]]
    ) -> tuple[list[Any], Cohort]:
        for tensor in graph._special_tensors:
            check_runnable(tensor, f"A value in `{graph._name}`")
        inputs, cohort = to_inputs(arguments)
        if cohort is None:
            if self.num_clients is None and needs_cohort(graph):
                raise ValueError(
                    f"No argument of `{graph._name}` says how many clients there are. "
                    "Run it under `with fc.Executor(num_clients=...):`."
                )
            cohort = Cohort(None, None, self.num_clients or 0)
        return inputs, cohort

    def _run(self, graph: Graph, inputs: list[Any], cohort: Cohort) -> list[Any]:
        """The values of the graph's output variables."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Executor(BaseExecutor):
    """Compiles a computation to one XLA program that streams clients through the devices.

    Select it by `with executor:` or `computation.with_executor(executor)`. The logger `fedjax_core`
    reports the devices and chunk sizes of each program at level `INFO`. A program that cannot fit
    in `device_memory()` raises a `MemoryError`.

    With `devices_per_client`, an array that you have sharded is split along the same axis, if the
    size of a group divides it. Any other matrix is split along the longest axis that allows it, and
    results come back split in the same way. Vectors and the clients' data stay whole. Without
    `devices_per_client`, a sharded argument is copied whole to every device, with a warning.

    A call may return before the devices have finished, but you may change a NumPy argument at once.
    A result that is only an argument, such as a frozen weight, is not copied, except under your own
    `jax.jit`. A result that several devices computed is committed to them, so JAX will not mix it
    with arrays that are committed to other devices.

    On a CPU the executor sets a few options of XLA. A flag that you name in `XLA_FLAGS` keeps your
    value.

    Attributes:
      chunk_size: How many clients share one `vmap`; 1 runs them one after another. By
        default, a width that suits the backend and the size of a client's work.
      devices: The devices that share the chunks, or how many of this process's to use. By
        default, all the devices of all processes.
      num_clients: The number of clients, when no argument fixes it.
      differentiable: Gives ragged loops static trip counts, so that `grad` works through them.
      devices_per_client: Puts the devices into groups of this size. The groups share the clients,
        and the devices of a group share each matrix of the model.
    """

    chunk_size: int | None = None
    devices: Sequence[Any] | int | None = None
    num_clients: int | None = None
    differentiable: bool = False
    devices_per_client: int = 1

    def __post_init__(self) -> None:
        check_optional_integer("chunk_size", self.chunk_size, 1)
        check_optional_integer("num_clients", self.num_clients, 0)
        size = check_integer("devices_per_client", self.devices_per_client, 1)
        object.__setattr__(self, "devices_per_client", size)
        if not isinstance(self.devices, Sequence | None) and not hasattr(self.devices, "__len__"):
            check_optional_integer("devices", self.devices, 1)
        elif self.devices is not None:
            devices = tuple(self.devices)  # type: ignore[arg-type]
            if not all(isinstance(device, jax.Device) for device in devices):
                raise TypeError(
                    f"`devices` must be a list of JAX devices, but got {self.devices!r}."
                )
            if not devices or len(set(devices)) < len(devices):
                raise ValueError(f"`devices` must be distinct and not empty, but got {devices}.")
            object.__setattr__(self, "devices", devices)

    def __repr__(self) -> str:
        shown = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.devices_per_client == 1:
            del shown["devices_per_client"]
        return f"Executor({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def _run(self, graph: Graph, inputs: list[Any], cohort: Cohort) -> list[Any]:
        return prepare(graph, inputs, cohort, self._schedule()).run()

    def _prepare(self, graph: Graph, arguments: dict[str, Any]) -> Call:
        with self._running():
            inputs, cohort = self._inputs(graph, _typed(graph, arguments))
            return prepare(graph, inputs, cohort, self._schedule())

    def _finish(self, call: Call) -> Any:
        with self._running():
            return _result(call.graph, call.run(), call.cohort)

    def _plan(self, graph: Graph, arguments: dict[str, Any]) -> Plan:
        with self._running():
            return self._prepare(graph, arguments).compiled.plan()

    def _schedule(self) -> Schedule:
        devices = jax.devices() if self.devices is None else self.devices
        if not isinstance(devices, Sequence):
            if devices > jax.local_device_count():
                raise ValueError(
                    f"The executor asks for {devices} devices, but JAX has "
                    f"{jax.local_device_count()} in this process. On a CPU, call "
                    "fc.use_cpu_cores() before JAX computes anything."
                )
            devices = jax.local_devices()[:devices]
        if jax.process_count() > 1:
            devices = _by_process(devices)
        size = self.devices_per_client
        schedule = Schedule(tuple(devices), self.chunk_size, self.differentiable, size)
        if size > 1 and (count := len(schedule.local_devices)) % size:
            raise ValueError(
                f"`devices_per_client` is {size}, which does not divide the number of the "
                f"executor's devices in this process, {count}. Choose them with `devices`. On a "
                "CPU, call fc.use_cpu_cores(count) before JAX computes anything."
            )
        return schedule


def _by_process(devices: Sequence[Any]) -> list[Any]:
    counts = collections.Counter(device.process_index for device in devices)
    is_even = len(counts) == jax.process_count() and len(set(counts.values())) == 1
    if not is_even and list(counts) != [jax.process_index()]:
        raise ValueError(
            "An executor needs devices of this process alone, or the same number from every "
            f"process, but by process it has {dict(counts)}."
        )
    return sorted(devices, key=lambda device: device.process_index)


def _typed(graph: Graph, arguments: dict[str, Any]) -> list[tuple[str, Type, Any]]:
    return [(name, ref.type, arguments[name]) for name, ref in graph._parameters.items()]


def _result(graph: Graph, outputs: list[Any], cohort: Cohort) -> Any:
    remaining = iter(outputs)
    result = from_outputs(graph._result.type, remaining, cohort)
    raise_failed_checks(graph, list(remaining))
    return result


_DEFAULT = Executor()


def current_executor() -> BaseExecutor:
    return _selected.value or _DEFAULT


def use_cpu_cores(count: int | None = None) -> None:
    """Gives JAX one CPU device for each core, so that each core runs clients of its own.

    Call it before JAX computes anything. It has no effect on a GPU or TPU.

    Args:
      count: The number of devices. By default, the cores that this process may use, within a
        container's quota.
    """
    check_optional_integer("count", count, 1)
    try:
        jax.config.update("jax_num_cpu_devices", count or usable_cores())
    except RuntimeError as error:
        raise RuntimeError(
            "fc.use_cpu_cores() must be called before JAX computes anything. "
            "Move it up to the imports; in a notebook, restart the kernel."
        ) from error


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jax.jit`, but keeps what the selected executor does for a direct call.

    That is its compiler options, and moving a data set to the devices only once. Arguments and
    results are pytrees of arrays. Under the eager executor the function is simply called.
    """
    programs: dict[Hashable, tuple[Executable, Any]] = {}

    @user_frames
    @functools.wraps(function)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        executor = current_executor()
        if not isinstance(executor, Executor) or not is_top_level():
            return function(*args, **kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = list(map(_as_array, leaves))
        types = tuple((x.shape, x.dtype, getattr(x, "weak_type", False)) for x in arrays)
        axes = sharded_axes(jax.tree.unflatten(tree, arrays), executor.devices_per_client)
        key = tree, types, axes, executor, numerics()
        if key not in programs:

            def flat(*arrays: Any) -> Any:
                args, kwargs = jax.tree.unflatten(tree, arrays)
                return function(*args, **kwargs)

            shapes = [jax.ShapeDtypeStruct(*type_, weak_type=weak) for *type_, weak in types]
            traced = trace(flat, *shapes)
            name, schedule = function_name(function), executor._schedule()
            program = Executable(name, traced, shapes, axes, schedule)
            programs[key] = program, jax.tree.structure(traced.results)
        program, result_tree = programs[key]
        return jax.tree.unflatten(result_tree, program(arrays))

    return jitted


def _as_array(x: Any) -> Any:
    if not isinstance(x, np.ndarray | np.generic):
        return x if isinstance(x, jax.Array) else jnp.asarray(x)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    # As in a direct call, a number that does not fit is refused. JAX would wrap it around.
    return x if x.dtype == dtype else to_array(TensorType(dtype, x.shape), x, "an argument")
