"""One XLA program, compiled with the options that suit its devices."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.errors import JaxRuntimeError

from .._xla._jaxprs import is_top_level
from ._hosts import check_agreement
from ._in_flight import note_call, wait_for_room
from ._memory import ADVICE, check_fits
from ._placement import Placement
from ._schedule import Schedule

_log = logging.getLogger("fedjax_core")


def shapes_of(arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


class Program:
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
        self._placement = Placement(schedule.devices, schedule.local_devices)
        self._shares_cores = schedule.is_cpu and len(schedule.devices) > 1
        self._must_agree = self._placement.spans_processes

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
            kept = self._placement.place(kept)
            if self._shares_cores:
                wait_for_room()
            results, marker = self.executable(self._placed_captures, *donated, *kept)
            if self._shares_cores:
                note_call(marker)
            return self._placement.results(results)
        except JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(f"`{self.name}` ran out of device memory. {ADVICE}") from error

    @functools.cached_property
    def _placed_captures(self) -> list[Any]:
        return self._placement.place(jax.device_put(self.captured))

    @functools.cached_property
    def executable(self) -> Any:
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
            executable = jax.jit(marked, **options).lower(*arguments).compile()
        if (memory := executable.memory_analysis()) is not None:
            _log.info("%s: %d bytes of temporaries", self.name, memory.temp_size_in_bytes)
            needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
            check_fits(self.name, needed, schedule.local_devices)
        return executable
