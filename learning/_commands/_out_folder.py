"""The folder of `--out`, and whether a command may go on with the run that is in it."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedjax_core._util._files import check_folder, occupied, replacing

from .._runs._checkpoints import CheckpointFolder
from .._runs._hosts import is_writer
from ._flags import flag_name

_SETTINGS = "settings.json"
_LOGS = "history.csv", "history.jsonl"
_NOISE = "aggregator", "epsilon", "delta"
# These leave the rounds that are done as they were. The checkpoint knows the data by its contents.
_FREE = {"rounds", "eval_every", "patience", "checkpoint_every", "tensorboard", "data", "versions"}
_FREE |= {"eval_clients", "personalize_epochs"}


def recorded(settings: argparse.Namespace) -> dict[str, Any]:
    """All that decides the result, as JSON."""
    chosen = {name: x for name, x in vars(settings).items() if name not in ("out", "json")}
    chosen["versions"] = {name: version(name) for name in ("fedjax-core", "jax")}
    return json.loads(json.dumps(chosen))


@contextlib.contextmanager
def claimed(folder: Path | None) -> Iterator[dict[str, Any] | None]:
    """Keeps other commands out, and gives the settings of the run to resume, if there is one."""
    if folder is None:
        yield None
        return
    folder = check_folder("--out", folder)
    with occupied(folder, ".fedjax-core-train.lock") if is_writer() else contextlib.nullcontext():
        saved = _read_settings(folder / _SETTINGS)
        has_checkpoint = bool(CheckpointFolder(folder).files())
        for path in () if has_checkpoint else (folder / name for name in _LOGS):
            if path.exists():
                raise FileExistsError(
                    f"{path} would be replaced, and there is no checkpoint to resume. "
                    "Choose another --out."
                )
        yield saved if has_checkpoint else None


def _read_settings(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    with contextlib.suppress(ValueError, LookupError, TypeError):
        saved = json.loads(path.read_bytes())
        if "fedjax-core" in saved["versions"] and "aggregator_built" in saved:
            return saved
    raise FileExistsError(
        f"{path} was not written by this command, and would be replaced. Choose another --out."
    )


def write_settings(settings: argparse.Namespace, *, only_if_new: bool = False) -> None:
    """`only_if_new` leaves a folder with checkpoints alone, until they prove to be this run's."""
    if settings.out is None or not is_writer():
        return
    folder = check_folder("--out", settings.out)
    if not (only_if_new and CheckpointFolder(folder).files()):
        with replacing(folder / _SETTINGS) as path:
            path.write_text(json.dumps(recorded(settings), indent=2) + "\n")


def has_same_budget(saved: dict[str, Any], settings: argparse.Namespace) -> bool:
    names = "epsilon", "delta", "rounds", "sampling", "clients", "clients_per_round"
    return all(saved.get(name) == getattr(settings, name) for name in names)


def check_same_command(saved: dict[str, Any], settings: argparse.Namespace) -> None:
    now = recorded(settings)
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    flags = [x for x in changed if x not in {*_FREE, "aggregator_built", "noise_multiplier"}]
    if "aggregator_built" not in changed:
        flags = [name for name in flags if name not in _NOISE]
    if flags:
        differences = "; ".join(
            f"{flag_name(name)} was {_shown(saved[name])}, and is now {_shown(now[name])}"
            for name in flags
        )
        raise ValueError(
            f"{settings.out} holds a different run: {differences}. Repeat its command to resume "
            "it, or choose another --out."
        )
    if {"aggregator_built", "rounds"} <= set(changed) and settings.epsilon is not None:
        raise ValueError(
            f"The noise of the run in {settings.out} spends --epsilon {settings.epsilon:g} in "
            f"--rounds {saved['rounds']}, and --rounds {settings.rounds} needs other noise. Choose "
            "another --out; or, to go on past that budget, drop --epsilon, give --delta, and add "
            f"noise_multiplier={saved['noise_multiplier']!r} to --aggregator "
            f"'{settings.aggregator}'."
        )


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return "not given" if value is None else str(value)
