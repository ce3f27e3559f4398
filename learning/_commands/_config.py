"""`--config`: flags from a TOML file, or from the settings.json of a run."""

import argparse
import difflib
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..data._sources import ANY
from . import _algorithm, _plugins, _system
from ._data import PARTITION_DEFAULTS
from ._flags import flag_name

_MOST_BYTES = 1 << 24
# A run's settings also hold these, which no flag sets.
_RECORDS = "versions", "noise_multiplier", "aggregator_built", "has_secret_key"
_WITH_CODE = "model", "algorithm", "aggregator", "aggregators", "attacks", "system"
# For each choice, the flags that each of its options takes, with their defaults.
_CHOICES = _algorithm.CHOICES | {"partition": PARTITION_DEFAULTS, "system": _system.DEFAULTS}


def add_flag(parser: argparse.ArgumentParser) -> None:
    text = "flags from a TOML file or a run's settings.json, which may name code to run"
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help=(
            f"{text}. Flags beside it win. If they replace a run's model, algorithm, server "
            "optimizer, partition or system, the old one's defaults are dropped"
        ),
    )


def read(path: Path) -> dict[str, Any]:
    """The file's values, by the names of their settings."""
    with path.expanduser().open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB, so it is no file of flags.")
    text = content.decode("utf-8-sig")
    kind, parse = ("JSON", json.loads) if text.lstrip()[:1] == "{" else ("TOML", tomllib.loads)
    try:
        found = parse(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid {kind}: {error}") from None
    values = {key.removeprefix("--").replace("-", "_"): value for key, value in found.items()}
    if len(values) < len(found):
        raise ValueError("it has one key in two spellings.")
    return values


def is_of_run(values: dict[str, Any]) -> bool:
    return "versions" in values and "aggregator_built" in values


def as_flags(
    values: dict[str, Any],
    command: argparse.ArgumentParser,
    train: argparse.ArgumentParser,
    arguments: list[str],
) -> list[str]:
    """The file's values as flags of `command`, without those that `arguments` replace."""
    actions = {x: action for action in command._actions for x in action.option_strings}
    named = {actions[x].dest for word in arguments if (x := word.partition("=")[0]) in actions}
    beside = {name: x for name, x in vars(command.parse_args(arguments)).items() if name in named}
    if is_of_run(values):
        values = _as_given(values, beside)
        # Another command lacks some of train's flags, which matters only if the run used them.
        unused = {x.dest for x in train._actions if values.get(x.dest) in (None, x.default)}
        values = {k: x for k, x in values.items() if flag_name(k) in actions or k not in unused}
    known = [x[2:].replace("-", "_") for x in actions if x not in ("-h", "--help", "--config")]
    if named & (work := {"epochs", "local_steps"}):  # One takes the place of the other.
        named |= work
    flags = []
    for key, value in values.items():
        if key not in known:
            (nearest,) = difflib.get_close_matches(key[:100].lower(), known, 1, 0)
            raise ValueError(
                f"`{key[:100]}` is no flag of {command.prog}. Did you mean `{nearest}`?"
            )
        if value is not None and (action := actions[flag_name(key)]).dest not in named:
            flags += _words(key, value, action)
    return flags


def _as_given(saved: dict[str, Any], beside: dict[str, Any]) -> dict[str, Any]:
    """A run's settings, less the defaults that it filled in and that would now be refused."""
    if saved.get("has_secret_key") and beside.get("secret_key_file") is None:
        raise ValueError("that run had a secret key, which is not stored. Give --secret-key-file.")
    values = {key: value for key, value in saved.items() if key not in _RECORDS}
    values.setdefault("all_classes", True)  # As in the releases that had no such flag.
    dropped = ["epochs"] * (values.get("local_steps") is not None)
    dropped += ["clients"] * (values.get("partition") == "natural")
    dropped += ["aggregator"] * (values.get("aggregator") == "mean")
    dropped += ["checkpoint_every", "tensorboard"] * ("out" not in beside)
    for choice, options in _CHOICES.items():
        if (new := beside.get(choice, values.get(choice))) != values.get(choice):
            chosen = new if isinstance(new, list) else [new]
            taken = {name for option in chosen for name in options.get(str(option), ())}
            old = options.get(str(values.get(choice)), {})
            dropped += [x for x in old if x not in taken or values.get(x) == old[x]]
    return {key: value for key, value in values.items() if key not in dropped}


def _words(key: str, value: Any, action: argparse.Action) -> list[str]:
    flag = flag_name(key)
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError(f"`{key}` must be true or false, but is {value!r:.100}.")
        return [flag] * value
    if action.nargs == "+":
        items = value if isinstance(value, list) else [value]
        if key == "sparse":
            items = list(value.items()) if isinstance(value, dict) else items
            items = [f"{x[0]}={x[-1]}" if isinstance(x, list | tuple) and x else x for x in items]
        words = [_text(key, item) for item in items]
        if any(word.startswith("--") for word in words):
            raise ValueError(f"`{key}` has a value that starts with --, as only flags do.")
        return [flag, *words]
    if isinstance(value, list | dict) and "," in str(action.metavar):
        entries = list(_entries(key, value))
        if any("," in entry for entry in entries):
            raise ValueError(f"No entry of `{key}` may hold a comma, which separates them.")
        return [f"{flag}={','.join(entries)}"] * bool(entries)
    return [f"{flag}={_text(key, value)}"]


def _entries(key: str, value: list[Any] | dict[str, Any]) -> Iterator[str]:
    if isinstance(value, list):
        yield from (_text(key, item) for item in value)
        return
    if key not in ("missing_values", "label_map"):
        raise ValueError(f"`{key}` must be a list, but is {value!r:.100}.")
    for name, items in value.items():
        prefix = "" if (key, name) == ("missing_values", ANY) else f"{name}="
        yield from (prefix + _text(key, x) for x in (items if isinstance(items, list) else [items]))


def _text(key: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"`{key}` takes a number or a text here, but has {value!r:.100}.")
    return str(value)


def code_in(from_file: argparse.Namespace) -> list[str]:
    """Each FILE.py:NAME that these settings would import."""
    values = [getattr(from_file, name, None) or [] for name in _WITH_CODE]
    texts = [text for x in values for text in (x if isinstance(x, list) else [x])]
    return [found for text in texts for found in re.findall(_plugins._REFERENCE, text)]
