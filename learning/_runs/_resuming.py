"""Saves how far a run has come, and takes it up again if the call is of the same run."""

import dataclasses
import hashlib
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_core._util._text import printable

from ..models._model import as_weights
from ._checkpoints import Change, Checkpoint, CheckpointFolder, is_writer
from ._frozen import on_device, with_equal_arrays
from ._history import Record
from ._identity import Identity, describe_leaves
from ._samplers import Cohorts, CohortSource
from ._watching import Best, Criterion, best_part, weights_of

_NO_EFFECT = ", which has no effect on a saved state"


@dataclasses.dataclass
class Position:
    """A run after some rounds.

    Attributes:
      state: The process's state.
      records: The history.
      best: The best of the rounds that were measured on schedule.
      changes: All that the run has had.
      are_callbacks_pending: Whether the callbacks have yet to let the run go on from here.
    """

    state: Any
    records: list[Record] = dataclasses.field(default_factory=list)
    best: Best | None = None
    changes: list[Change] = dataclasses.field(default_factory=list)
    are_callbacks_pending: bool = False

    @property
    def round(self) -> int:
        return len(self.records)

    @property
    def is_remeasured(self) -> bool:
        """Whether the way of measuring the run has changed since its newest round."""
        return any(x.round == self.round and not x.is_of_training for x in self.changes)


class Checkpointer:
    """The checkpoints of one run.

    Attributes:
      name: Tells this run's logs from those of others, across resumes.
    """

    def __init__(
        self,
        folder: Path,
        identity: Identity,
        process: Any,
        source: CohortSource,
        keep_best: Criterion | None,
        reporting: dict[str, Any],
        shares_parent: bool = False,
    ) -> None:
        """`reporting` holds the header's entries that say what the history has."""
        self.folder = CheckpointFolder(folder, shares_parent)
        self.identity, self.name = identity, identity.name
        self._process, self._source = process, source
        self._keep_best, self._reporting = keep_best, reporting
        self._saved: tuple[int, bool] | None = None

    def save(self, position: Position) -> None:
        mark = position.round, position.are_callbacks_pending
        if mark == self._saved or not is_writer():
            return
        state, best, cohorts = position.state, position.best, self._source.cohorts
        has_model = hasattr(self._process, "get_model_weights")
        weights = as_weights(weights_of(self._process, state)) if has_model else None
        chosen = self._keep_best and dataclasses.asdict(self._keep_best)
        if chosen and best:
            chosen |= {"round": best.round, "leaves": describe_leaves(best.weights)}
        header = {
            "name": self.name,
            "round": position.round,
            "identity": self.identity.record,
            "state": describe_leaves(state),
            "weights": describe_leaves(weights),
            "best": chosen,
            "changes": position.changes,
            "unknown_cohorts": cohorts.unknown,
            "owes_callbacks": position.are_callbacks_pending,
            **self._reporting,
        }
        leaves, best_leaves = jax.tree.leaves(state), jax.tree.leaves(best and best.weights)
        self.folder.save(
            Checkpoint(header, position.records, leaves, weights, best_leaves, cohorts)
        )
        self._saved = mark

    def forget_history(self) -> None:
        """To be called when records that were saved have changed."""
        self.folder.forget_history()
        self._saved = None

    def resume(
        self, position: Position, rounds: int, allow_changes: bool | None
    ) -> dict[str, Any] | None:
        """Moves from the start to the latest checkpoint, if there is one, and gives its header.

        It changes no file.
        """
        if (checkpoint := self.folder.latest(jax.tree.leaves(position.state))) is None:
            return None
        header, done = checkpoint.header, len(checkpoint.records)
        if done > rounds:
            raise ValueError(
                f"The run in {self.folder.path} has already done {done} rounds, and cannot go back "
                f"to round {rounds}. Allow at least {done} `rounds` (and a `target_epsilon` that "
                "covers them), or choose another folder."
            )
        position.changes = header["changes"]
        cohorts = checkpoint.cohorts or _drawn_again(header, self._source)
        changes, obstacle = self._changed_settings(checkpoint, cohorts, position, allow_changes)
        changes += self._changed_cohorts(checkpoint, cohorts, position.changes + changes)
        changes += self._changed_criterion(checkpoint)
        if changes and (obstacle or not allow_changes):
            offer = ", or give `allow_changes=True`" * (allow_changes is False and not obstacle)
            raise ValueError(
                f"The checkpoint in {self.folder.path} is of a different run, and is left as it "
                "is:\n"
                + "".join(f"  - {change.text}.\n" for change in changes)
                + f"{obstacle}To resume it, repeat its settings{offer}. To start afresh, choose "
                "another folder."
            )

        for change in changes:
            if change.text.endswith(_NO_EFFECT):
                warnings.warn(f"In this call, {change.text}.", RuntimeWarning, stacklevel=2)
        self._source.resume(cohorts)
        position.changes += changes
        checkpoint = _with_one_base(checkpoint, self._process, position.state)
        position.best = self._saved_best(checkpoint, position.state, changes)
        position.state = _filled(position.state, header["state"], checkpoint.state)
        position.records = checkpoint.records
        position.are_callbacks_pending = header["owes_callbacks"]
        self.name, self._saved = header["name"], (done, header["owes_callbacks"])
        return header

    def _changed_settings(
        self, checkpoint: Checkpoint, cohorts: Cohorts, start: Position, allow_changes: bool | None
    ) -> tuple[list[Change], str]:
        """The changes, and a sentence if they are more than `allow_changes` can let through."""
        source, done = self._source, len(checkpoint.records)
        found = self.identity.changes_since(
            checkpoint.header["identity"],
            start.state,
            lambda number: (
                source.cohort(cohorts[number - 1])
                if number > 1
                else source.timed(1, source.first_cohort())
            ),
            () if cohorts.unknown else checkpoint.records,
            allow_changes=bool(allow_changes),
        )
        kept = [text.rstrip(".") + _NO_EFFECT for text in found.initial]
        texts = [*found.layout, *found.training, *kept]
        changes = [Change(done, text.rstrip("."), True) for text in texts]
        changes += [Change(done, text.rstrip("."), False) for text in found.evaluation]
        if found.layout:
            return changes, "Its state does not fit this process. "
        if getattr(self._process, "needs_population", False) and not cohorts.is_of(source.data):
            return changes, "Its state has a row for each client, and the clients may be others. "
        return changes, ""

    def _changed_cohorts(
        self, checkpoint: Checkpoint, cohorts: Cohorts, changes: list[Change]
    ) -> list[Change]:
        """The sampler must repeat the cohorts that it has drawn since the last change."""
        since = max((change.round for change in changes if change.is_of_training), default=0)
        source, records = self._source, checkpoint.records
        source.restart(since, records)
        if checkpoint.cohorts is None:  # They have just been drawn again.
            are_same = since == len(cohorts) or not cohorts.unknown
        else:
            are_same = source.repeats(cohorts, records, since)
        if are_same:
            return []
        source.restart(len(cohorts), records)
        cause = "`sampling` gives other cohorts"
        if source.record(1):
            cause = "`system` or `sampling` gives other times or cohorts"
        return [Change(len(cohorts), f"{cause} for the rounds that are done", True)]

    def _changed_criterion(self, checkpoint: Checkpoint) -> list[Change]:
        """A new `keep_best` is a change if it has missed rounds whose weights are gone."""
        criterion, saved = self._keep_best, _criterion_in(checkpoint.header)
        if criterion is None or criterion == saved:
            return []
        if not any(map(criterion.is_in, checkpoint.records[:-1])):
            return []
        before, now = (x and dataclasses.astuple(x) for x in (saved, criterion))
        text = printable(f"`keep_best` was {before}, and is now {now}, which misses earlier rounds")
        return [Change(len(checkpoint.records), text, False)]

    def _saved_best(self, checkpoint: Checkpoint, state: Any, new: list[Change]) -> Best | None:
        criterion, saved = self._keep_best, checkpoint.header["best"]
        if criterion is None or criterion != _criterion_in(checkpoint.header):
            return None
        is_outdated = criterion.is_on_evaluation and not all(x.is_of_training for x in new)
        if is_outdated or "round" not in saved:
            return None
        value = criterion.value(checkpoint.records[saved["round"] - 1])
        assert value is not None
        weights = _filled(best_part(self._process, state), saved["leaves"], checkpoint.best)
        return Best(saved["round"], value, weights)


def _with_one_base(checkpoint: Checkpoint, process: Any, start: Any) -> Checkpoint:
    """An older file holds frozen weights itself. The first state's equal arrays replace them."""
    if checkpoint.weights is None or checkpoint.header["frozen"]:
        return checkpoint
    first = jax.tree.leaves(as_weights(weights_of(process, start)).non_trainable)
    state, best = with_equal_arrays((checkpoint.state, checkpoint.best), first)
    return checkpoint._replace(state=state, best=best)


def _criterion_in(header: dict[str, Any]) -> Criterion | None:
    return header["best"] and Criterion(header["best"]["metric"], header["best"]["mode"])


def _filled(like: Any, paths: dict[str, str], leaves: list[Any]) -> Any:
    """The saved leaves in the containers of `like`, whose fields may be in another order."""
    wanted = list(describe_leaves(like))
    if wanted != list(paths):
        leaves = list(map(dict(zip(paths, leaves, strict=True)).__getitem__, wanted))
    return jax.tree.unflatten(jax.tree.structure(like), map(on_device, leaves))


def _drawn_again(header: dict[str, Any], source: CohortSource) -> Cohorts:
    """The cohorts of a checkpoint of version 1, which holds only their digest."""
    data, identity, done = source.data, header["identity"], header["round"]
    if data.fingerprint[:24] in identity["train"]:
        saved = identity["settings"]
        if saved["sampling"] != "given":
            names = "clients_per_round", "sampling", "seed", "client_dropout"
            source = CohortSource(data, *(saved[name] for name in names))
            source.check_rounds(done)
        cohorts, digest = Cohorts(data.client_ids), ""
        for number in range(1, done + 1):
            indices = source.draw(number, cohorts)
            cohorts._append(indices)
            digest = hashlib.sha256(digest.encode() + indices.astype("<i8").tobytes()).hexdigest()
        if digest == header["cohorts"]:
            return cohorts
    return Cohorts(data.client_ids, ends=np.zeros(done), unknown=done)
