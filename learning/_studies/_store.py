"""The folder in which a comparison keeps its finished runs, one JSON file each."""

import dataclasses
import functools
import hashlib
import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedjax_core._util._files import replacing
from fedjax_core._util._text import printable

from .._runs._changes import Json, agree, upgrades
from .._runs._evidence import Evidence
from .._runs._history import strict_json
from .._runs._identity import Identity
from ._results import Outcome

_FORMAT, _VERSION = "fedjax-core comparison run", 3
_OPTIONAL: dict[str, Any] = {
    "attacker_weight": float,
    "attack_success": float,
    "attack_success_on_leaving": float,
    "attack_lifespan": int,
}
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError


class RunStore:
    """Finds the saved outcome of a run, or makes the run and saves it.

    Attributes:
      reused: How many outcomes came from the folder.
    """

    def __init__(self, folder: Path, needs_replay: bool) -> None:
        """With `needs_replay`, an equal identity proves too little, as for evaluation functions."""
        self._folder, self._needs_replay, self.reused = folder, needs_replay, 0

    def outcome(
        self,
        identity: Identity,
        attack: Evidence,
        labels: Json,
        is_same: Callable[[Json], bool],
        run: Callable[[], Outcome],
    ) -> Outcome:
        """The outcome of one run.

        Args:
          identity: That of the run without its attack. `run` notes its first round.
          attack: What the attack computes.
          labels: Its `aggregator`, `attack` and `seed`, as the tables show them.
          is_same: Compares `identity` with a saved record, which may take a round.
          run: Makes the run.
        """
        key = f"{identity.name} {attack['digest']}"
        path = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
        if not self._needs_replay and path.exists() and (saved := _read(path)):
            self.reused += 1
            return saved[0]
        found = self._proven(identity.record, attack, is_same)
        outcome = found or run()
        found = found or self._confirmed(outcome, labels)
        self.reused += found is not None
        outcome = found or outcome
        content = {"format": _FORMAT, "version": _VERSION, **labels, **dataclasses.asdict(outcome)}
        content |= {"identity": identity.record, "attack_identity": attack}
        if outcome.accuracy is None:
            del content["accuracy"]
        with replacing(path) as partial:
            partial.write_text(strict_json(content) + "\n", encoding="utf-8")
        return outcome

    @functools.cached_property
    def _earlier(self) -> list[tuple[Outcome, Json]]:
        """The readable files. Each damaged one is reported when its own run is asked for."""
        paths = sorted(self._folder.glob("*.json"))
        return [saved for path in paths if (saved := _read(path, warn=False))]

    def _proven(
        self, now: Json, attack: Evidence, is_same: Callable[[Json], bool]
    ) -> Outcome | None:
        """A run that has another name, because of an upgrade, but is the same."""
        for outcome, content in self._earlier:
            try:
                saved = content["identity"]
                is_candidate = saved["settings"] == now["settings"]
                is_candidate &= self._needs_replay or bool(upgrades(saved, now))
                if is_candidate and agree(content["attack_identity"], attack) and is_same(saved):
                    return outcome
            except _DAMAGE:
                continue
        return None

    def _confirmed(self, outcome: Outcome, labels: Json) -> Outcome | None:
        """A file of version 1 does not say what ran, so it stands only if the run repeats it."""

        def numbers(x: Outcome) -> list[Any]:
            return [x.loss, x.error, x.skipped_rounds, *(n for point in x.curve for n in point)]

        for old, content in self._earlier:
            if content["version"] == 1 and labels.items() <= content.items():
                pairs = zip(numbers(old), numbers(outcome), strict=False)
                are_close = all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6) for a, b in pairs)
                if are_close and len(old.curve) == len(outcome.curve):
                    later = {
                        x: getattr(outcome, x) for x in ("metrics", "attack_curve", *_OPTIONAL)
                    }
                    return dataclasses.replace(old, **later)
        return None


def _read(path: Path, warn: bool = True) -> tuple[Outcome, Json] | None:
    def number(value: Any, non_finite: float = math.nan) -> float:
        """JSON has null in place of NaN and Inf."""
        return non_finite if value is None else float(value)

    def curve(points: Any) -> tuple[tuple[int, float], ...]:
        return tuple((int(round_number), number(x)) for round_number, x in points)

    try:
        content = json.loads(path.read_bytes())
        if content["format"] != _FORMAT or content["version"] not in range(1, _VERSION + 1):
            raise ValueError(f"it is not a {_FORMAT} of version 1 to {_VERSION}")
        if content["status"] not in ("ok", "diverged"):
            raise ValueError(f"there is no status {content['status']!r}")
        outcome = Outcome(
            content["status"],
            str(content["message"]),
            number(content["accuracy"]) if "accuracy" in content else None,
            number(content["loss"], math.inf),
            number(content["error"], math.inf),
            int(content["skipped_rounds"]),
            float(content["seconds_per_round"]),
            curve(content["curve"]),
            {name: number(x) for name, x in content.get("metrics", {}).items()},
            attack_curve=curve(content.get("attack_curve", ())),
            **{x: kind(content[x]) for x, kind in _OPTIONAL.items() if content.get(x) is not None},
        )
    except _DAMAGE as error:
        if warn:
            problem = f"{path} is damaged ({type(error).__name__}: {error}), so it is run again."
            warnings.warn(printable(problem), RuntimeWarning, stacklevel=1)
        return None
    return outcome, content
