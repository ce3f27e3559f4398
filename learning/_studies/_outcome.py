"""What one run of one cell gave, and the folder that keeps finished runs."""

import dataclasses
import hashlib
import json
import math
import warnings
from pathlib import Path
from typing import Any, Literal

from fedjax_core._util._files import replacing

from .._runs._records import strict_json

_FORMAT = "fedjax-core comparison run"
_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One aggregator under one attack with one seed. What was not measured is `None`."""

    status: Literal["ok", "diverged", "failed"]
    message: str = ""
    accuracy: float | None = None
    loss: float | None = None
    error: float | None = None
    skipped_rounds: int | None = None
    seconds_per_round: float | None = None
    curve: tuple[tuple[int, float], ...] = ()  # Round and accuracy.


class Store:
    """A file for each finished run, named by a hash of all that decides its outcome."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, identity: Any) -> Outcome | None:
        path = self._path(identity)
        if not path.exists():
            return None
        try:
            return _read(json.loads(path.read_bytes()))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            problem = f"{path} is damaged ({type(error).__name__}: {error}), so it is run again."
            warnings.warn(problem, RuntimeWarning, stacklevel=1)
            return None

    def save(self, identity: Any, outcome: Outcome, **labels: Any) -> None:
        """The labels are for people who read the file."""
        content = {"format": _FORMAT, "version": _VERSION, **labels, **dataclasses.asdict(outcome)}
        with replacing(self._path(identity)) as partial:
            partial.write_text(strict_json(content) + "\n", encoding="utf-8")

    def _path(self, identity: Any) -> Path:
        # With the version in the name, releases that share a folder leave each other's files alone.
        digest = hashlib.sha256(json.dumps([_VERSION, identity]).encode()).hexdigest()
        return self._folder / f"{digest[:32]}.json"


def _read(content: Any) -> Outcome:
    if (content["format"], content["version"]) != (_FORMAT, _VERSION):
        raise ValueError(f"it is not a {_FORMAT} of version {_VERSION}")
    if content["status"] not in ("ok", "diverged"):
        raise ValueError(f"there is no status {content['status']!r}")
    return Outcome(
        content["status"],
        str(content["message"]),
        _number(content["accuracy"], math.nan),
        _number(content["loss"], math.inf),
        _number(content["error"], math.inf),
        int(content["skipped_rounds"]),
        float(content["seconds_per_round"]),
        tuple((int(number), _number(x, math.nan)) for number, x in content["curve"]),
    )


def _number(value: Any, non_finite: float) -> float:
    """JSON has null in place of NaN and Inf."""
    return non_finite if value is None else float(value)
