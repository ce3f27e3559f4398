"""The one driver. It starts a block of rounds, and records the block before while the device works.

`simulate`, `sweep` and `compare` all run their rounds through `drive`.
"""

import contextlib
import dataclasses
import html
import itertools
import secrets
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_core._util._files import occupied

from .._round._asynchrony import has_versions, with_rows
from ..models._model import ModelWeights
from ._accounting import EpsilonTracker, restate_epsilons
from ._checkpoints import is_writer
from ._history import History, Record, as_record, to_host, training_metric
from ._identity import Identity
from ._logs import DEFAULT_FORMATS, Logs
from ._progress import losses
from ._resuming import Checkpointer, Position
from ._samplers import CohortSource
from ._watching import Best, Callbacks, Criterion, Evaluation, Patience, best_part, copy_of, is_due

# A block cannot be interrupted, and the progress shows only between blocks.
_SHORT_SECONDS, _LONG_SECONDS = 0.05, 0.25
_MOST_ROUNDS = 128
_MOST_PACKED_ROUNDS = 4  # Each cohort of a data set on the host holds a copy of its rows.
_IN_USE = object()  # Stands for the state while a block is being started on it.


@dataclasses.dataclass(frozen=True)
class Run:
    """The outcome of `simulate`.

    Attributes:
      state: The state after the last round.
      history: The metrics of all rounds.
      privacy: If `delta` was given: the guarantee, what it assumes and what it omits, in words.
      cohorts: For each round, a list of the ids that took part. Index 0 is round 1.
      best: With `keep_best`: the best round's `round`, `value` and `weights`. It is `None` if the
        metric was NaN in every round.
      changes: What `allow_changes` let through, in words, by the round after which it changed.
      epsilon_by_client: If `delta` was given: each client's epsilon after the last round, by id.
        They differ if epsilon follows from the visits. The history has the largest.
    """

    state: Any = dataclasses.field(repr=False)
    history: History
    privacy: str | None = dataclasses.field(default=None, repr=False)
    cohorts: Sequence[list[Any]] = dataclasses.field(default=(), repr=False)
    best: Best | None = dataclasses.field(default=None, repr=False)
    changes: Mapping[int, list[str]] = dataclasses.field(default_factory=dict, repr=False)
    epsilon_by_client: Mapping[Any, float] | None = dataclasses.field(
        default=None, repr=False, kw_only=True
    )

    @property
    def is_finite(self) -> bool:
        """Whether the last losses and the trainable weights are free of NaN and Inf.

        It is also false if the last round's clients were all rejected.
        """
        last = self.history[-1]
        if training_metric(last, "rejected_clients") and not training_metric(last, "num_examples"):
            return False
        weights = self.state.get("model_weights") if isinstance(self.state, Mapping) else None
        trainable = weights.trainable if isinstance(weights, ModelWeights) else ()
        numbers = [*(loss for _, loss in losses(last)), *jax.tree.leaves(trainable)]
        return all(np.isfinite(np.asarray(x)).all() for x in numbers)

    def _repr_html_(self) -> str:
        lines = (self.privacy or "").splitlines()
        for number, texts in self.changes.items():
            lines.append(f"Changed after round {number}: {'; '.join(texts)}.")
        notes = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        return f"<div>{self.history._repr_html_()}{notes}</div>"


@dataclasses.dataclass
class Plan:
    """One run's checked settings. Those that are not described here are as in `simulate`.

    Attributes:
      process: Anything with a `next(state, cohort)` that gives `(state, metrics)`.
      source: The cohorts. It serves this run alone.
      rounds: The last round, unless the privacy budget or the run's results end it sooner.
      state: The initial state. `drive` takes it out of the plan, and may overwrite its arrays.
      initialize: The function without arguments that made `state`, if there is one.
      settings: Further JSON that a resume compares.
      shares_parent: Whether the runs beside `checkpoint_dir` share their file of frozen weights.
      allow_changes: `None` if the caller does not offer it to the user.
      has_run_axis: Whether the state's weights have a leading axis over several runs.
      on_records: Gets the new rounds as they are recorded.
    """

    process: Any
    source: CohortSource
    rounds: int
    state: Any
    initialize: Callable[[], Any] | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    evaluation: Evaluation | None = None
    tracker: EpsilonTracker | None = None
    callbacks: Callbacks = dataclasses.field(default_factory=Callbacks)
    patience: Patience | None = None
    keep_best: Criterion | None = None
    checkpoint_dir: Path | None = None
    checkpoint_every: int | None = None
    shares_parent: bool = False
    allow_changes: bool | None = None
    log_dir: Path | None = None
    log_formats: Sequence[str] = DEFAULT_FORMATS
    has_run_axis: bool = False
    on_records: Callable[[list[Record]], Any] = lambda records: None

    @property
    def eval_every(self) -> int | None:
        return self.evaluation.every if self.evaluation else None

    @property
    def exact_every(self) -> int:
        """Epsilon is exact in evaluated rounds."""
        return self.eval_every or self.rounds

    @property
    def best_every(self) -> int | None:
        if self.keep_best is None:
            return None
        return self.eval_every if self.keep_best.is_on_evaluation else 1

    def is_evaluated(self, number: int) -> bool:
        return is_due(number, self.eval_every) or number == self.rounds

    def may_stop(self, number: int) -> bool:
        patience = self.patience.every if self.patience else None
        return is_due(number, patience) or is_due(number, self.callbacks.every)

    def next_event(self, done: int) -> int:
        """The next round after which something needs the state."""
        watched = self.callbacks.every, self.patience.every if self.patience else None
        intervals = (self.eval_every, self.best_every, self.checkpoint_every, *watched)
        return min([self.rounds, *((done // every + 1) * every for every in intervals if every)])


def drive(plan: Plan) -> Run:
    """Runs the plan, from its latest checkpoint if it has one, to its end or to a stop."""
    position, plan.state = Position(plan.state), None
    checkpointer = _checkpointer(plan, position.state)
    with contextlib.ExitStack() as stack:
        for folder in {plan.checkpoint_dir, plan.log_dir} if is_writer() else ():
            if folder is not None:
                stack.enter_context(occupied(folder))
        if checkpointer:
            _resume(plan, position, checkpointer)
        logs = None
        if plan.log_dir and is_writer():
            name = checkpointer.name if checkpointer else secrets.token_hex(8)
            logs = Logs(plan.log_dir, plan.log_formats, name, position.records)
            stack.callback(logs.close)
        _Loop(plan, position, checkpointer, logs).run()
    # A last round that is off the schedule counts only now, as an extended run does not measure it.
    _consider_for_best(plan, position, lambda: copy_of(best_part(plan.process, position.state)))
    changes: dict[int, list[str]] = {}
    for change in position.changes:
        changes.setdefault(change.round, []).append(change.text)
    privacy = plan.tracker.statement() if plan.tracker else None
    cohorts = plan.source.cohorts._until(position.round)
    outcome = position.state, History(position.records), privacy, cohorts, position.best, changes
    return Run(*outcome, epsilon_by_client=plan.tracker.by_client() if plan.tracker else None)


def _checkpointer(plan: Plan, state: Any) -> Checkpointer | None:
    if plan.checkpoint_dir is None:
        return None
    source, evaluations = plan.source, plan.evaluation.named if plan.evaluation else {}
    identity = Identity(
        plan.process,
        state,
        initialize=plan.initialize,
        train=source.data,
        capacity=source.first_capacity,
        settings=source.settings | plan.settings,
        evaluations=evaluations,
    )
    return Checkpointer(
        plan.checkpoint_dir,
        identity,
        plan.process,
        source,
        plan.keep_best,
        _reporting(plan),
        plan.shares_parent,
    )


def _reporting(plan: Plan) -> dict[str, Any]:
    """The settings that decide what the history holds, and that a resume may change freely."""
    return {
        "eval_every": plan.eval_every,
        "evaluations": list(plan.evaluation.named) if plan.evaluation else [],
        "accounting": plan.tracker and plan.tracker.settings | {"exact_every": plan.eval_every},
    }


def _resume(plan: Plan, position: Position, checkpointer: Checkpointer) -> None:
    """Takes up the latest checkpoint, and restates its history as this call would have it."""
    if (saved := checkpointer.resume(position, plan.rounds, plan.allow_changes)) is None:
        return
    done, now = position.round, _reporting(plan)
    if plan.tracker and (changed := [x for x in position.changes if x.is_of_training]):
        raise ValueError(
            f"No epsilon holds for this run, because it changed after round {changed[0].round}: "
            f"{changed[0].text}. Leave `delta` out, or start afresh in another folder."
        )
    if plan.tracker and (allowed := plan.tracker.affordable(done)) < done:
        raise ValueError(
            f"The run in {plan.checkpoint_dir} has already done {done} rounds, but "
            f"`target_epsilon` allows only {allowed}. Raise it, or choose another folder."
        )
    position.are_callbacks_pending &= is_due(done, plan.callbacks.every)
    if done < plan.rounds:  # The old last round was evaluated only because it was the last.
        is_stale = not is_due(done, saved["eval_every"]) and not is_due(done, plan.eval_every)
    else:
        is_changed = position.is_remeasured or saved["evaluations"] != now["evaluations"]
        is_stale = is_changed and plan.evaluation is not None
    if is_stale:
        position.records[-1].pop("eval", None)
    everywhere = saved["accounting"] != now["accounting"]
    restate_epsilons(position.records, plan.tracker, plan.exact_every, everywhere=everywhere)


def _consider_for_best(plan: Plan, position: Position, weights: Callable[[], Any]) -> None:
    """Keeps the newest round, whose weights that function gives, if it is the best so far."""
    if plan.keep_best is None or (value := plan.keep_best.value(position.records[-1])) is None:
        return
    if plan.keep_best.beats(value, position.best.value if position.best else None):
        position.best = Best(position.round, value, weights())


@dataclasses.dataclass
class _Block:
    """Rounds that the device may still be running. It holds copies of what the next overwrites."""

    length: int
    metrics: Iterable[Any]
    evaluation: Any = None
    weights: Any = None
    state_to_save: Any = None


class _Loop:
    """Takes `position` to the end of the plan, or to where something stops the run."""

    def __init__(
        self, plan: Plan, position: Position, checkpointer: Checkpointer | None, logs: Logs | None
    ) -> None:
        self._plan, self._checkpointer, self._logs = plan, checkpointer, logs
        # Its records are behind its state for as long as a block is in flight.
        self._position, self._started = position, position.round
        self._cohorts = plan.source.stream(position.round, plan.rounds)
        self._in_flight: deque[_Block] = deque()
        self._pace = _Pace(_MOST_ROUNDS if plan.source.data.on_device else _MOST_PACKED_ROUNDS)
        self._is_stopped = False

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._cohorts.close)
            if self._checkpointer:
                stack.enter_context(self._pace.deferring_ctrl_c())
            if self._position.round:
                self._finish_resumed_round()
            try:
                self._run_blocks()
            except BaseException as error:
                self._keep_finished_rounds(error)
                raise
            self._save(self._position.state)
        if self._pace.interrupts:
            raise KeyboardInterrupt

    def _finish_resumed_round(self) -> None:
        """Does what an unbroken run would have done after the round that was resumed."""
        plan, position = self._plan, self._position
        if plan.is_evaluated(position.round):
            self._evaluate_last_round()
        is_measured = plan.keep_best and plan.keep_best.is_in(position.records[-1])
        if is_measured and is_due(position.round, plan.best_every) and not position.is_remeasured:
            _consider_for_best(plan, position, self._copy_weights)
        if plan.patience:  # It starts afresh after a change.
            since = max((change.round for change in position.changes), default=0)
            for record in position.records[since:]:
                if self._is_stopped:
                    raise ValueError(
                        f"`early_stopping` would have ended this run after round "
                        f"{record['round'] - 1}, but it has done {position.round}. Give it more "
                        "patience, or start afresh in another folder."
                    )
                if plan.patience.criterion.is_in(record):
                    self._is_stopped = plan.patience.runs_out(record)
        self._log()
        self._ask_callbacks()

    def _run_blocks(self) -> None:
        plan = self._plan
        while self._started < plan.rounds and not self._is_stopped:
            count = min(self._pace.length, plan.next_event(self._started) - self._started)
            cohorts = list(itertools.islice(self._cohorts, count))
            if plan.tracker:
                allowed = plan.tracker.affordable(self._started + count, self._started)
                del cohorts[allowed - self._started :]
            if len(cohorts) < count:
                return self._spend_budget(cohorts)
            self._start(cohorts)
            if len(self._in_flight) > 1:
                self._record_oldest()
            if self._must_wait():
                self._record_oldest()
                self._watch()
            self._pace.tick(count)
            if self._pace.interrupts:
                raise KeyboardInterrupt
        if self._is_stopped and self._started < plan.rounds:
            self._end_early(for_results=True)

    def _spend_budget(self, cohorts: list[Any]) -> None:
        """Ends the run with these cohorts, as the next one would pass `target_epsilon`."""
        if cohorts:
            self._start(cohorts)
        while self._in_flight:
            self._record_oldest()
        self._end_early(for_results=False)

    def _must_wait(self) -> bool:
        """Whether the newest block has to be recorded before another starts."""
        return self._started in (1, self._plan.rounds) or self._plan.may_stop(self._started)

    def _start(self, cohorts: list[Any]) -> None:
        plan, position, count = self._plan, self._position, len(cohorts)
        if has_versions(position.state):
            rows = plan.source.rows(self._started + count, plan.rounds)
            position.state = with_rows(position.state, rows, int(plan.has_run_axis))
        # Until the block is in flight, no state goes with the count of rounds.
        state, position.state = position.state, _IN_USE
        try:
            state, metrics = _advance(plan.process.next, state, cohorts)
        except BaseException:
            position.state = state
            raise
        self._started += count
        self._in_flight.append(block := _Block(count, metrics))
        position.state = state
        if is_due(self._started, plan.best_every):
            block.weights = self._copy_weights()
        if plan.evaluation and plan.is_evaluated(self._started):
            block.evaluation = plan.evaluation(state)
        if self._is_time_to_save() and not self._must_wait():
            block.state_to_save = copy_of(state)

    def _copy_weights(self) -> Any:
        return copy_of(best_part(self._plan.process, self._position.state))

    def _is_time_to_save(self) -> bool:
        if self._checkpointer is None or not is_writer():
            return False
        if self._plan.checkpoint_every is not None:
            return is_due(self._started, self._plan.checkpoint_every)
        is_on_its_way = any(block.state_to_save is not None for block in self._in_flight)
        return self._checkpointer.folder.is_overdue and not is_on_its_way

    def _record_oldest(self) -> None:
        plan, position, block = self._plan, self._position, self._in_flight.popleft()
        numbered = enumerate(block.metrics, position.round + 1)
        records = [as_record(number, x, plan.source.record(number)) for number, x in numbered]
        if plan.tracker:
            records = [x | plan.tracker.spent(x["round"], plan.exact_every) for x in records]
        if block.evaluation is not None:
            records[-1]["eval"] = to_host(block.evaluation)
        is_first = position.round == 0
        if is_first and self._checkpointer:
            self._checkpointer.identity.note_first_round(position.state)
        position.records += records
        position.are_callbacks_pending = is_due(position.round, plan.callbacks.every)
        if block.weights is not None:
            _consider_for_best(plan, position, lambda: block.weights)
        if is_first:
            # Saved before any log exists, so that a resume can tell that the logs are its own.
            self._save(position.state)
        self._log()
        if block.state_to_save is not None:
            self._save(block.state_to_save)
        plan.on_records(records)

    def _watch(self) -> None:
        """Lets early stopping and the callbacks see the newest round, and saves it if due."""
        if self._plan.patience:
            self._is_stopped = self._plan.patience.runs_out(self._position.records[-1])
        self._ask_callbacks()
        if self._is_time_to_save():
            self._save(self._position.state)

    def _ask_callbacks(self) -> None:
        position = self._position
        if position.are_callbacks_pending:
            # If they stop the run here, a resume asks them again, and stops if they still say so.
            stops = self._plan.callbacks.ask_to_stop(position.records[-1], position.state)
            position.are_callbacks_pending = stops
            self._is_stopped |= stops

    def _end_early(self, *, for_results: bool) -> None:
        plan, records = self._plan, self._position.records
        self._evaluate_last_round()
        if plan.tracker:
            plan.tracker.stop_at(len(records), for_results=for_results)
            restate_epsilons(records, plan.tracker, plan.exact_every, everywhere=False)
        if self._checkpointer:
            self._checkpointer.forget_history()
        self._log(anew=True)

    def _evaluate_last_round(self) -> None:
        evaluation, position = self._plan.evaluation, self._position
        if evaluation and "eval" not in position.records[-1]:
            position.records[-1]["eval"] = to_host(evaluation(position.state))

    def _log(self, anew: bool = False) -> None:
        if self._logs:
            self._logs.update(self._position.records, anew=anew)

    def _save(self, state: Any) -> None:
        if self._checkpointer:
            self._checkpointer.save(dataclasses.replace(self._position, state=state))

    def _keep_finished_rounds(self, error: BaseException) -> None:
        """After Ctrl-C or an error, records the rounds in flight and saves the last."""
        position = self._position
        if self._pace.interrupts > 1 or isinstance(error, OSError):
            return
        try:
            is_in_step = position.round + sum(x.length for x in self._in_flight) == self._started
            while self._in_flight and is_in_step:
                self._record_oldest()
            if position.round and is_in_step and _is_alive(position.state):
                self._save(position.state)
        except Exception as second:
            error.add_note(f"The latest rounds could not be kept either: {second}")


def _is_alive(state: Any) -> bool:
    """A block that failed may have overwritten the state that it was given."""
    arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
    return state is not _IN_USE and not any(array.is_deleted() for array in arrays)


def _advance(step: Any, state: Any, cohorts: list[Any]) -> tuple[Any, Iterable[Any]]:
    """Starts a round for each cohort, and gives the last state and each round's metrics.

    Blocks follow the clock, so no bit of the result may depend on where they begin and end.
    """
    if hasattr(step, "scan"):
        return step.scan(state, cohorts, donate=True)
    metrics = []
    for cohort in cohorts:
        state, measured = step(state, cohort)
        metrics.append(measured)
    return state, metrics


class _Pace:
    """Lengthens blocks while they are quick, and lets Ctrl-C wait for the end of one.

    Attributes:
      length: The most rounds for the next block.
      interrupts: How often Ctrl-C has been pressed.
    """

    def __init__(self, longest: int) -> None:
        self.length, self.interrupts, self._longest = 1, 0, longest
        self._last_tick = time.perf_counter()

    def tick(self, rounds: int) -> None:
        """Notes the time of a block of so many rounds."""
        now = time.perf_counter()
        seconds, self._last_tick = now - self._last_tick, now
        if seconds > _LONG_SECONDS:
            self.length = max(1, self.length // 2)
        elif seconds < _SHORT_SECONDS and rounds == self.length:
            self.length = min(2 * self.length, self._longest)

    @contextlib.contextmanager
    def deferring_ctrl_c(self) -> Iterator[None]:
        """The first Ctrl-C waits for the end of a block, when there is a state to save."""

        def note(*_: Any) -> None:
            self.interrupts += 1
            if self.interrupts > 1:
                raise KeyboardInterrupt

        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
