"""Plans who takes part in each round, and when. The order of events needs no training."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._samplers import CohortSource
from ._system import ByClient, System

# A function cannot say when a client will next be available. So a server that lacks clients looks
# again each second, and later after this share of the time for which it has waited, for a year.
_BACK_OFF, _LONGEST_WAIT = 1 / 16, 366 * 86_400
# How often a sampler is asked for the open places at one instant: while some work, and if none do.
_DRAWS, _LAST_DRAWS = 4, 64
_MOST_LOST = 20_000  # Clients in a row that give no update, beyond those at work.


class Planned(NamedTuple):
    """One round.

    Attributes:
      clients: The positions of those that count.
      record: What the history says of the clock.
      columns: What `next` is told of each client, by the names in `Timed`.
      newest_row: Where an asynchronous server keeps the model with which it begins this round.
      rows: The most versions of the model that it has needed at once.
    """

    clients: np.ndarray
    record: dict[str, Any]
    columns: dict[str, np.ndarray]
    newest_row: int = 0
    rows: int = 0


class Devices:
    """A system's clients, by their positions in one population."""

    def __init__(self, system: System, ids: np.ndarray) -> None:
        self.system, self.population = system, len(ids)
        self.duration = ByClient("duration", system.duration, ids)
        available = True if system.available is None else system.available
        self.available = ByClient("available", available, ids)
        self.deadline = math.inf if system.deadline is None else float(system.deadline)

    def progress(self, seconds: np.ndarray) -> np.ndarray:
        """The share of their work that clients of these durations send. 0 is no update."""
        is_late = seconds > self.deadline
        shares = np.divide(self.deadline, seconds, out=np.ones(len(seconds)), where=is_late)
        return np.where(is_late & (self.system.stragglers != "partial"), 0, shares)

    def columns(self, progress: np.ndarray) -> dict[str, np.ndarray]:
        is_partial = self.system.stragglers == "partial"
        return {"progress": progress.astype(np.float32)} if is_partial else {}

    def record(self, time: float, progress: np.ndarray, lost: int, **more: Any) -> dict[str, Any]:
        """`progress` is of the clients that count, and `lost` others were too slow to."""
        clock = {"stragglers": lost + int(np.count_nonzero(progress < 1)), **more}
        if self.system.stragglers == "partial":
            clock["mean_progress"] = math.fsum(progress) / max(len(progress), 1)
        return {"time": float(time), "clock": clock}

    def next_look(self, now: float, since: float) -> float:
        """When a server that has lacked clients `since` then looks for them again."""
        if self.available.values is not None or now - since > _LONGEST_WAIT:
            return math.inf
        return max(
            now + max(1, math.floor((now - since) * _BACK_OFF)), math.nextafter(now, math.inf)
        )


class _Reachable:
    """Tells which clients can be started at one instant. A function is asked once for each."""

    def __init__(self, devices: Devices, time: float, busy: np.ndarray | None = None) -> None:
        self._devices, self._time, self._busy = devices, time, busy
        self._known: dict[int, bool] = {}

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        is_free = np.ones(len(positions), bool) if self._busy is None else ~self._busy[positions]
        available = self._devices.available
        if available.values is not None:
            return is_free & available.values[positions]
        asked = positions[is_free].tolist()
        new = [x for x in dict.fromkeys(asked) if x not in self._known]
        self._known.update(zip(new, available(np.array(new, int), self._time), strict=True))
        is_free[is_free] = [self._known[x] for x in asked]
        return is_free

    def any(self) -> bool:
        return any(self(positions).any() for positions in _pieces(self._devices.population))


def _pieces(population: int) -> Iterator[np.ndarray]:
    start = 0
    while start < population:
        stop = min(2 * start + 16, population)
        yield np.arange(start, stop)
        start = stop


def invitations(system: System, source: CohortSource) -> int | None:
    """How many clients the sampler is asked for in a synchronous round."""
    if (wanted := source.clients_per_round) is None or system.over_selection == 1:
        return wanted
    # 10 * 1.1 is a little above 11.
    invited = math.ceil(round(min(wanted * system.over_selection, source.population), 6))
    return max(wanted, invited)


class SynchronousServer:
    """Starts each round's clients together, and the next round when it has their updates."""

    def __init__(self, source: CohortSource, devices: Devices, time: float) -> None:
        self._source, self._devices, self._now = source, devices, time

    def next_round(self, number: int, earlier: Sequence[Any]) -> Planned:
        source, devices, system = self._source, self._devices, self._devices.system
        generator, size = source.generator(number), invitations(system, source)
        reachable = None if system.available is None else self._wait_for_clients(number)
        invited = source.invite(number, generator, earlier, size, reachable)
        source.check_size(invited, number, size)
        invited = invited if reachable is None else invited[reachable(invited)]
        started = invited[source.reports(generator, len(invited))]
        seconds = devices.duration(started, self._now, generator)
        progress = devices.progress(seconds)

        # Ties keep the sampler's order, which favours no client.
        by_finish = np.argsort(seconds, kind="stable")
        wanted = source.clients_per_round if system.over_selection > 1 else None
        counted = np.sort(by_finish[progress[by_finish] > 0][:wanted])
        length = min(seconds[counted].max(initial=0), devices.deadline)
        is_short = len(counted) < len(invited[:wanted])
        waits = system.stragglers == "wait" or not len(counted)
        if is_short and waits and devices.deadline < math.inf:
            length = devices.deadline
        if length == math.inf:
            raise ValueError(
                f"Round {number} would never end: it waits for a client whose `duration` is "
                "infinite. Give the system a finite `deadline`."
            )
        self._now += float(length)
        record = devices.record(self._now, progress[counted], len(started) - len(counted))
        return Planned(started[counted], record, devices.columns(progress[counted]))

    def _wait_for_clients(self, number: int) -> _Reachable:
        since = self._now
        while not (reachable := _Reachable(self._devices, self._now)).any():
            self._now = self._devices.next_look(self._now, since)
            if self._now == math.inf:
                raise ValueError(
                    f"Round {number} can never start: no client is `available` from {since:g} "
                    "seconds on."
                )
        return reachable


class _Job(NamedTuple):
    """A client at work. Jobs sort by the order in which they end."""

    end: float
    client: int
    round: int
    row: int
    progress: float
    reports: bool


class AsynchronousServer:
    """Keeps `clients_per_round` clients at work, and steps whenever its buffer is full.

    With `once_a_round`, a client stays idle until the server has used its update.
    """

    def __init__(
        self, source: CohortSource, devices: Devices, time: float, size: int, once_a_round: bool
    ) -> None:
        self._source, self._devices, self._size = source, devices, size
        self._now, self._lacking_since, self._once_a_round = time, time, once_a_round
        self._jobs: list[_Job] = []
        self._busy = np.zeros(source.population, bool)
        self._users: list[int] = []  # For each row of the table, the jobs that started from it.

    def next_round(self, number: int, earlier: Sequence[Any]) -> Planned:
        jobs, users, generator = self._jobs, self._users, self._source.generator(number)
        if 0 not in users:
            users.append(0)
        row, versions = users.index(0), len(users) - users.count(0) + 1
        buffer: list[_Job] = []
        late = lost_in_a_row = 0
        while len(buffer) < self._size:
            if not jobs or jobs[0].end > self._now:  # All that arrives at this instant is in.
                self._start_clients(number, generator, earlier, row)
                self._move_on(number, len(buffer))
                continue
            job = heapq.heappop(jobs)
            users[job.row] -= 1
            counts = job.reports and job.progress > 0
            self._busy[job.client] = counts and self._once_a_round
            buffer += [job] * counts
            late += job.reports and not counts
            lost_in_a_row = 0 if counts else lost_in_a_row + 1
            if lost_in_a_row > _MOST_LOST + self._places:
                cause = f"{lost_in_a_row:,} clients in a row missed the `deadline` or dropped out"
                raise never_fills(self._size, cause, number)
        _, clients, rounds, rows, progress, _ = map(np.array, zip(*buffer, strict=True))
        if self._once_a_round:
            self._busy[clients] = False
        ages = number - rounds
        columns = {"age": ages, "repeat": _repeats(clients), "row": rows}
        columns = {name: x.astype(np.int32) for name, x in columns.items()}
        measured = {"mean_age": float(ages.mean()), "max_age": int(ages.max())}
        record = self._devices.record(self._now, progress, late, **measured, versions=versions)
        return Planned(clients, record, columns | self._devices.columns(progress), row, len(users))

    @property
    def _places(self) -> int:
        assert self._source.clients_per_round is not None
        return self._source.clients_per_round

    def _start_clients(self, number: int, generator: Any, earlier: Sequence[Any], row: int) -> None:
        source, devices, now = self._source, self._devices, self._now
        reachable = _Reachable(devices, now, self._busy)
        for draw in range(_DRAWS if self._jobs else _LAST_DRAWS):
            wanted = self._places - len(self._jobs)
            if not wanted or (draw and not reachable.any()):
                return
            invited = source.invite(number, generator, earlier, wanted, reachable)
            started = np.array(list(dict.fromkeys(invited[reachable(invited)]))[:wanted], int)
            reports = source.reports(generator, len(started))
            seconds = devices.duration(started, now, generator)
            ends = now + np.minimum(seconds, devices.deadline)
            fields = ends, started, devices.progress(seconds), reports
            for end, client, *outcome in zip(*(x.tolist() for x in fields), strict=True):
                heapq.heappush(self._jobs, _Job(end, client, number, row, *outcome))
                self._lacking_since = now
            self._busy[started] = True
            self._users[row] += len(started)

    def _move_on(self, number: int, buffered: int) -> None:
        """Sets the clock to the next arrival, or to the next look for clients that are lacking."""
        then = self._jobs[0].end if self._jobs else math.inf
        if len(self._jobs) < self._places:
            then = min(then, self._devices.next_look(self._now, self._lacking_since))
        else:
            self._lacking_since = then
        if then < math.inf:
            self._now = then
            return
        if self._jobs:
            cause = "every client at work has an infinite `duration`, and there is no `deadline`"
        elif buffered and self._once_a_round:
            cause = f"the only {buffered} clients that can be started are in it already"
        else:
            cause = "no client is at work, and the sampler names none that is `available`"
        raise never_fills(self._size, cause, number)


def _repeats(clients: np.ndarray) -> np.ndarray:
    """For each entry, how often the same client comes before it."""
    seen: Counter[int] = Counter()
    counts = []
    for client in clients.tolist():
        counts.append(seen[client])
        seen[client] += 1
    return np.array(counts)


def never_fills(size: int, cause: str, number: int = 1) -> ValueError:
    when = f" in round {number}" * (number > 1)
    return ValueError(f"The buffer of {size} updates can never fill{when}: {cause}.")
