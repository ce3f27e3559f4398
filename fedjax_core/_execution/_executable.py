"""One XLA program: compiling it for its devices, and giving each of them its arguments."""

import collections
import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.errors import JaxRuntimeError
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from .._xla._jaxprs import is_top_level
from ._hosts import check_agreement
from ._schedule import ADVICE, AXIS, Schedule, check_fits

# A NumPy argument of up to this size is cheap to copy.
SMALL_BYTES = 2**17

_log = logging.getLogger("fedjax_core")

_replicas: dict[tuple[int, Sharding], Array] = {}

# So many calls keep the devices busy, and leave room in the queue for the caller's own operations.
_MOST_CALLS = 3
# A small result of each of the latest calls, which nothing else holds.
_markers: collections.deque[Array] = collections.deque(maxlen=_MOST_CALLS)


def is_writeable(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.flags.writeable


def shapes_of(arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


class Executable:
    """Calls `function(captured, *arrays)`, which gives a list of arrays.

    Args:
      name: What profiles and errors call it.
      function: Of arrays alone.
      captured: Arrays that every call passes, and that are moved to the devices once.
      shapes: Those of the other arguments.
      schedule: Its devices.
      donated: How many of the first arguments a call may overwrite.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., list[Any]],
        captured: Sequence[Any],
        shapes: Sequence[Any],
        schedule: Schedule,
        donated: int = 0,
    ) -> None:
        self.function = functools.partial(function)
        vars(self.function)["__name__"] = self.name = name
        self.captured, self.shapes, self.schedule = list(captured), shapes, schedule
        self._donated = donated
        self._nested = jax.jit(self.function)
        self._placement = _Placement(schedule)
        self._shares_cores = schedule.is_cpu and len(schedule.devices) > 1
        self._must_agree = schedule.spans_processes

    def __call__(self, arrays: Sequence[Any], may_differ: Sequence[Any] = ()) -> list[Any]:
        """`may_differ` are the arrays that need not be the same in every process."""
        if not is_top_level():
            return self._nested(self.captured, *arrays)
        if self._must_agree:
            check_agreement(self.name, [*self.captured, *arrays], may_differ)
            self._must_agree = False
        try:
            donated, kept = arrays[: self._donated], arrays[self._donated :]
            if donated:
                donated = self._placement.place_to_donate(donated, [*self.captured, *kept])
            # JAX reads a NumPy array after the call returns, when its owner may have changed it.
            # So a small one is copied, and the call waits if there is a large one.
            must_wait = any(is_writeable(x) and x.nbytes > SMALL_BYTES for x in kept)
            kept = [x.copy() if is_writeable(x) and not must_wait else x for x in kept]
            kept = self._placement.place(kept)
            if self._shares_cores:
                _wait_for_room()
            results, marker = self._compiled(self._placed_captures, *donated, *kept)
            if self._shares_cores:
                _markers.append(marker)
            return self._placement.results(jax.block_until_ready(results) if must_wait else results)
        except JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(f"`{self.name}` ran out of device memory. {ADVICE}") from error

    @property
    def temporary_bytes(self) -> int:
        """What each device needs beyond the arguments and the results. Asking compiles it."""
        return self._compiled.memory_analysis().temp_size_in_bytes

    @functools.cached_property
    def _placed_captures(self) -> list[Any]:
        return self._placement.place(jax.device_put(self.captured))

    @functools.cached_property
    def _compiled(self) -> Any:
        schedule, sharding = self.schedule, self._placement.sharding
        options: dict[str, Any] = {"donate_argnums": range(1, 1 + self._donated)}
        # On the default device results stay uncommitted, so that they mix with any other array.
        if schedule.devices != (jax.local_devices()[0],):
            options.update(in_shardings=sharding, out_shardings=sharding)
        if self._shares_cores:
            # Each device has a core of its own, which more threads would only compete for.
            options["compiler_options"] = {"xla_cpu_multi_thread_eigen": False}

        def marked(*arguments: Any) -> tuple[list[Any], Any]:
            return self.function(*arguments), np.bool_(True) if self._shares_cores else None

        marked.__name__ = self.name
        arguments = shapes_of(self._placed_captures), *self.shapes
        with jax.default_device(schedule.local_devices[0]):
            compiled = jax.jit(marked, **options).lower(*arguments).compile()
        if (memory := compiled.memory_analysis()) is not None:
            _log.info("%s: %d bytes of temporaries", self.name, memory.temp_size_in_bytes)
            needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
            check_fits(self.name, needed, schedule.local_devices)
        return compiled


class _Placement:
    """Gives each device a whole copy of the arguments. Users get results on their own process."""

    def __init__(self, schedule: Schedule) -> None:
        self.sharding, self._local = map(_everywhere, (schedule.devices, schedule.local_devices))
        self._schedule = schedule
        self._last_keys: dict[int, Array] = {}

    def place(self, arrays: Sequence[Any]) -> list[Any]:
        return self._spanning(
            [
                _replica(x, self._local) if isinstance(x, Array) and not self._holds(x) else x
                for x in arrays
            ]
        )

    def place_to_donate(self, arrays: Sequence[Any], kept: Sequence[Any]) -> list[Any]:
        """Buffers that nothing else of ours refers to, and no two of which are the same."""
        first = {id(x): i for i, x in reversed(list(enumerate(arrays)))}
        first.update(dict.fromkeys(map(id, kept), -1))
        return self._spanning(
            [
                x
                if isinstance(x, Array) and self._holds(x) and first[id(x)] == i
                else jax.device_put(jnp.array(x, copy=True), self._local, may_alias=False)
                for i, x in enumerate(arrays)
            ]
        )

    def results(self, arrays: list[Array]) -> list[Array]:
        if self._schedule.spans_processes:
            arrays = [_reassembled(x, self._local) for x in arrays]
        # A key is slow to say where it is, and a state's keys come straight back.
        self._last_keys = {id(x): x for x in arrays if not isinstance(x.dtype, np.dtype)}
        return arrays

    def _holds(self, array: Array) -> bool:
        return id(array) in self._last_keys or array.sharding == self._local

    def _spanning(self, arrays: list[Any]) -> list[Any]:
        if not self._schedule.spans_processes:
            return arrays
        # Nothing is sent: each process provides the copies of its own devices.
        return [_reassembled(jax.device_put(x, self._local), self.sharding) for x in arrays]


@functools.cache
def _everywhere(devices: tuple[Any, ...]) -> Sharding:
    if len(devices) == 1:
        return make_single_device_sharding(devices[0])
    return NamedSharding(Mesh(devices, (AXIS,)), PartitionSpec())


def _reassembled(array: Array, sharding: Sharding) -> Array:
    copies = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)


def _replica(array: Array, sharding: Sharding) -> Array:
    """The array on each device. It is moved only once, since it may be a data set."""
    if not isinstance(array.dtype, np.dtype):  # Keys have no NumPy form.
        return jax.device_put(array, sharding)
    key = id(array), sharding
    if key not in _replicas:
        devices: list[Any] = [*array.devices(), *sharding.device_set]
        source: Any = array
        if all(device.platform == "cpu" for device in devices):
            # CPU devices can all read the one host buffer, if it reaches them as a NumPy view.
            # It is the view of an alias, as a view of `array` would keep that alive for ever.
            source = np.asarray(jax.device_put(array, array.sharding, may_alias=True))
        _replicas[key] = jax.device_put(source, sharding)
        weakref.finalize(array, _replicas.pop, key, None)
    return _replicas[key]


def _wait_for_room() -> None:
    """Keeps Python from running far ahead of several CPU devices.

    XLA queues 32 calls for a CPU device, and then blocks a thread of the pool that runs them. If
    another device is waiting in a collective by then, the process hangs and aborts.
    """
    if len(_markers) == _MOST_CALLS:
        with contextlib.suppress(JaxRuntimeError):  # That call's own results report it.
            _markers[0].block_until_ready()
