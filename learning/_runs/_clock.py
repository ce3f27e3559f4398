"""The cohorts of a run that keeps a simulated clock."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import check_instance
from fedjax_core.aggregators import PrivacyAccountant

from .._round import LearningProcess
from .._round._timing import TimedCohort
from ..data import FederatedDataset
from ._samplers import CohortSource, Sampling
from ._secret import Secret
from ._servers import (
    AsynchronousServer,
    Devices,
    Planned,
    SynchronousServer,
    invitations,
    never_fills,
)
from ._system import System, decides_cohorts

# The table of versions is sized for so many rounds at once, because each size compiles anew.
_ROUNDS_AHEAD = 256
_ROW_BITS = 3  # The significant bits of its size.


def source_for(
    process: Any,
    system: System | None,
    data: FederatedDataset,
    clients_per_round: int | None,
    sampling: Sampling,
    seed: int,
    dropout: float = 0.0,
    secret: Secret | None = None,
) -> CohortSource:
    """The cohorts of one run. Without a system, asynchronous clients all take one second."""
    given = data, clients_per_round, sampling, seed, dropout, secret
    if system is None and _buffer_size(process) is None:
        return CohortSource(*given)
    return TimedSource(process, System(1.0) if system is None else system, *given)


def _buffer_size(process: Any) -> int | None:
    is_learning = isinstance(process, LearningProcess)
    return getattr(process._parts.broadcaster, "buffer_size", None) if is_learning else None


class TimedSource(CohortSource):
    """Has a simulated server plan each round. A resume plans the finished rounds again."""

    def __init__(self, process: Any, system: System, *given: Any) -> None:
        super().__init__(*given)
        check_instance("system", system, System)
        self._system, self._devices = system, Devices(system, self.data.client_ids)
        self.buffer_size = _buffer_size(process)
        # A table by client takes one row from a client in a round.
        self._once_a_round = self.sampler.once_a_round or getattr(
            process, "needs_population", False
        )
        self.is_left_to_sampler = not (self.buffer_size or decides_cohorts(system))
        if self.clients_per_round is None and (self.buffer_size or system.over_selection > 1):
            what = "An asynchronous algorithm" if self.buffer_size else "`over_selection`"
            raise TypeError(f"{what} needs `clients_per_round`.")
        is_timed = isinstance(process, LearningProcess) and process._parts.client_work.is_timed
        if system.stragglers == "partial" and not is_timed:
            raise ValueError(
                "stragglers='partial' needs clients that can stop early, as those of "
                "`local_training` do, but this process's cannot. Use stragglers='drop'."
            )
        if self.buffer_size:
            self._check_buffer(self.buffer_size)
        self._planned: dict[int, Planned] = {}
        self._server = self._new_server(0.0)

    def _check_buffer(self, size: int) -> None:
        devices = self._devices
        if self._system.over_selection > 1:
            raise ValueError(
                "`over_selection` is for synchronous rounds. An asynchronous server waits for "
                "nobody: leave it out, or raise `clients_per_round`."
            )
        is_able = np.ones(self.population, bool)
        if (available := devices.available.values) is not None:
            is_able &= available
        if not is_able.any():
            raise never_fills(size, "no client is `available`")
        if (seconds := devices.duration.values) is not None:
            is_able &= np.isfinite(seconds) & (devices.progress(seconds) > 0)
        if not is_able.any():
            limit = "is infinite" if math.isinf(devices.deadline) else "is above the `deadline`"
            raise never_fills(size, f"the `duration` of every available client {limit}")
        if self._once_a_round and is_able.sum() < size:
            raise never_fills(
                size,
                f"only {is_able.sum()} clients can send one, and this algorithm or sampler takes "
                "each client once a round. Lower `buffer_size`",
            )

    def _new_server(self, time: float) -> SynchronousServer | AsynchronousServer:
        if self.buffer_size is None:
            return SynchronousServer(self, self._devices, time)
        return AsynchronousServer(self, self._devices, time, self.buffer_size, self._once_a_round)

    @property
    def settings(self) -> dict[str, Any]:
        devices, system = self._devices, self._system
        return super().settings | {
            "system.duration": repr(devices.duration),
            "system.available": repr(devices.available),
            "system.deadline": None if system.deadline is None else repr(devices.deadline),
            "system.stragglers": system.stragglers,
            "system.over_selection": float(system.over_selection),
        }

    def check_rounds(self, rounds: int) -> None:
        super().check_rounds(rounds)
        if self._system.over_selection > 1:
            self.sampler.check(self.data, invitations(self._system, self), rounds)

    def accountant(self, aggregator: Any) -> PrivacyAccountant:
        """If the system has a say in who takes part, the sampler's chances no longer hold."""
        own = super().accountant(aggregator)
        if self.is_left_to_sampler or own.counts_visits:
            return own
        return PrivacyAccountant(aggregator, population=self.population, min_separation=1)

    @property
    def caveats(self) -> list[str]:
        if self.is_left_to_sampler:
            return ["The simulated time can tell who took part, and is not protected."]
        return [
            "The system has a say in who takes part, so this takes no credit for sampling, and "
            "holds only if no duration or availability depends on the clients' examples."
        ]

    def record(self, number: int) -> dict[str, Any]:
        record = self._planned[number].record
        return record | {"clock": dict(record["clock"])}

    def timed(self, number: int, cohort: fc.ClientValues) -> Any:
        planned = self._planned[number]
        if not planned.columns:
            return cohort
        return TimedCohort.of(cohort, planned.newest_row, **planned.columns)

    def rows(self, number: int, last_round: int) -> int:
        """The versions of the model to make room for by this round.

        It does not depend on where a run was resumed, so neither does the shape of the last state.
        """
        assert self.clients_per_round is not None
        if self.sampler.draws_ahead:
            number = min(last_round, max(_ROUNDS_AHEAD, 1 << (number - 1).bit_length()))
        self.positions(number)
        bits = ((needed := self._planned[number].rows) - 1).bit_length()
        step = 1 << (max(bits - _ROW_BITS, 0) if self.sampler.draws_ahead else bits + bits % 2)
        return min(-(-needed // step) * step, self.clients_per_round)

    def restart(self, done: int, records: Sequence[dict[str, Any]]) -> None:
        """Any work that asynchronous clients had begun is given up."""
        if done:
            self._planned = {1: self._planned[1]}
            time = records[done - 1]["time"] if "clock" in records[done - 1] else 0.0
            self._server = self._new_server(time)

    def _draw(self, number: int, earlier: Sequence[Any]) -> np.ndarray:
        if number not in self._planned:
            self._planned[number] = self._server.next_round(number, earlier)
        return self._planned[number].clients
