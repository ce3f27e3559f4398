"""Attacks from a line of text, such as `ipm(0.1)` or `backdoor(boost=10, last_round=20)`."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from fedjax_core._util._checks import check_above_zero, check_integer
from fedjax_core.aggregators import attacks

from .._attacks import Backdoor, flip_labels, pixel_pattern, value_pattern
from .._round import Client, Trained
from ..data import FederatedDataset

_CALL = re.compile(r"\s*(\w+)\s*(?:\(([^()]*)\)\s*)?")
_NEVER = 2**31 - 1
_MARKED_FEATURES = 4


def _backdoor(
    train: FederatedDataset,
    target: int | str = 0,
    fraction: float = 0.5,
    boost: float = 1.0,
    *,
    max_norm: float | None = None,
    parts: int = 1,
    value: float | None = None,
    channels_first: bool = False,
    epochs: int | None = None,
    learning_rate: float | None = None,
    rounds: range | None = None,
) -> Backdoor:
    """Its trigger is the ready-made one for this kind of data, at the data's largest value."""
    x = train._contents.columns.get("x")
    if not isinstance(x, np.ndarray) or x.ndim < 2 or not x.size:
        raise ValueError(f"it needs images or features in `x`, but the data is {train!r}.")

    def largest(values: np.ndarray) -> float:
        """A feature that never varies gets the largest of all, so that it does change."""
        top, bottom = np.fmax.reduce(values, None), np.fmin.reduce(values, None)
        return float(top if top > bottom else np.fmax.reduce(x, None))

    if x.ndim > 2:
        value = largest(x) if value is None else value
        pattern = pixel_pattern(value=value, channels_first=channels_first)
    else:
        marked = range(min(_MARKED_FEATURES, x.shape[1]))
        pattern = value_pattern({i: largest(x[:, i]) if value is None else value for i in marked})
    if isinstance(target, str):
        if target not in (names := train.classes.get("y", ())):
            raise ValueError(f"`target` must be a number or one of {names}, but got {target!r}.")
        target = names.index(target)
    own = {"max_norm": max_norm, "client_step": _own_training(epochs, learning_rate)}
    trigger = pattern if parts == 1 else pattern.split(parts)
    return Backdoor(trigger, target, fraction, boost, rounds=rounds, **own)  # type: ignore[arg-type]


def _own_training(epochs: int | None, rate: float | None) -> Callable[[Client], Trained] | None:
    if rate is None:
        if epochs is not None:
            raise ValueError("attackers with `epochs` of their own need a `learning_rate` too.")
        return None
    check_above_zero(learning_rate=rate)
    passes = {}
    if epochs is not None:
        passes = {"epochs": check_integer("epochs", epochs, 1, 10**5), "local_steps": None}

    def step(client: Client) -> Trained:
        return client.replace(**passes).train(optax.sgd(rate))

    step.__name__ = f"SGD at {rate}" + f" for {epochs} epochs" * bool(passes)
    return step


def _searching(kind: Callable[..., attacks.Attack]) -> Callable[..., attacks.Attack]:
    return lambda *strengths: kind(strengths) if strengths else kind()


ATTACK_NAMES: dict[str, Callable[..., Any]] = {
    "none": lambda: None,
    "sign_flip": attacks.SignFlip,
    "scaling": attacks.Scaling,
    "gaussian": attacks.Gaussian,
    "nan": attacks.NaN,
    "ipm": attacks.InnerProductManipulation,
    "alie": attacks.ALittleIsEnough,
    "mimic": attacks.Mimic,
    "searching_ipm": _searching(attacks.SearchingInnerProductManipulation),
    "searching_alie": _searching(attacks.SearchingALittleIsEnough),
    "min_max": attacks.MinMax,
    "min_sum": attacks.MinSum,
    "fang_krum": attacks.FangKrum,
    "fang_trimmed_mean": attacks.FangTrimmedMean,
    "label_flip": lambda: flip_labels,
    "backdoor": _backdoor,
    "dba": functools.partial(_backdoor, parts=4),
}


def attack_named(text: str, train: FederatedDataset | None) -> Any:
    """Reads a name with any arguments. Each attack also takes `first_round` and `last_round`."""
    match = _CALL.fullmatch(text)
    if match is None or match[1] not in ATTACK_NAMES:
        raise ValueError(f"Unknown attack {text!r}. The choices are: {', '.join(ATTACK_NAMES)}.")
    build = ATTACK_NAMES[match[1]]
    try:
        positional, keywords = _arguments(match[2] or "")
        rounds = _rounds(keywords.pop("first_round", None), keywords.pop("last_round", None))
        if "train" in inspect.signature(build).parameters:
            if train is None:
                raise ValueError("it acts on the data, so it needs a run that trains.")
            build, rounds = functools.partial(build, train, rounds=rounds), None
        inspect.signature(build).bind(*positional, **keywords)
        attack = build(*positional, **keywords)
        if rounds is not None and not isinstance(attack, attacks.Attack):
            raise ValueError("it has no choice of rounds.")
        return attack if rounds is None else attacks.During(attack, rounds)
    except (TypeError, ValueError) as error:
        raise ValueError(f"In the attack {text!r}: {error}") from error


def _arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    positional, keywords = [], dict[str, Any]()
    for argument in text.split(",") if text.strip() else ():
        name, _, word = (part.strip() for part in argument.rpartition("="))
        if name in keywords or (keywords and not name):
            raise ValueError(f"{argument.strip()!r} must have a name that is not used yet.")
        if name:
            keywords[name] = _value(word)
        else:
            positional.append(_value(word))
    return positional, keywords


def _value(word: str) -> Any:
    """A number, a flag, or else the word itself, which may name a class."""
    try:
        return int(word) if word.isdecimal() else float(word)
    except ValueError:
        return {"true": True, "false": False}.get(word, word)


def _rounds(first: int | None, last: int | None) -> range | None:
    if first is None and last is None:
        return None
    first = 1 if first is None else check_integer("first_round", first, 1)
    return range(first, 1 + (_NEVER if last is None else check_integer("last_round", last, first)))
