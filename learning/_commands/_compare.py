"""`fedjax-core compare`: aggregators by attacks by seeds, from one command."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fedjax_core as fc
from fedjax_core._util._checks import MAX_SEED
from fedjax_core._util._files import check_folder
from fedjax_core.aggregators import AggregationFactory
from fedjax_core.aggregators.attacks import Attack, Attackers

from .._runs._records import strict_json
from .._studies import Comparison, compare, compare_on_updates
from .._studies._choices import ATTACK_NAMES, DEFAULT_AGGREGATORS, DEFAULT_ATTACKS
from .._studies._compare import CLIENTS, LINEAR_RATE, ROUNDS
from .._studies._quick import SIZE
from ._algorithm import add_algorithm_flags, build_model, build_process, settle_algorithm
from ._data import add_data_flags, is_text, load_data
from ._flags import COUNT, FRACTION, flag_group, flag_name, integer, one_of, positive
from ._plugins import built, is_reference, load_object

HELP = "Compare aggregators under attack: accuracy, error, bits, epsilon and time."
_ATTACKERS = 0.2


def add_flags(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "[LABEL=]SPEC"}
    group = parser.add_argument_group("grid")
    specs = ", ".join(DEFAULT_AGGREGATORS.values())
    text = f"stacks such as 'clipping(1) | mean', or module:name for your own (default: {specs})"
    group.add_argument("--aggregators", "--aggregator", help=text, **many)
    names, defaults = ", ".join(ATTACK_NAMES), ", ".join(DEFAULT_ATTACKS.values())
    text = f"of {names}, or module:name (default: {defaults})"
    group.add_argument("--attacks", "--attack", help=text, **many)
    flag = flag_group(parser, "runs")
    flag(
        "--attackers", None, f"the share of clients that attack (default: {_ATTACKERS})", **FRACTION
    )
    flag("--attacker-ids", None, "or these clients, by their ids", nargs="+", metavar="ID")
    flag("--seeds", 3, "runs in each cell", type=integer(1, 10_000), metavar="N")
    flag(
        "--seed",
        0,
        "the first seed, which also splits the data",
        type=integer(0, MAX_SEED),
        metavar="N",
    )
    flag("--rounds", None, f"rounds in each run (default: {ROUNDS}, or 1 with --quick)", **COUNT)
    flag("--delta", 1e-5, "report epsilon at this delta", type=positive(1), metavar="X")
    _add_training_flags(parser)
    flag = flag_group(parser, "without training")
    flag("--quick", False, "only aggregate updates, one for each of --clients", action="store_true")
    flag("--size", None, f"numbers in each drawn update (default: {SIZE})", **COUNT)
    flag("--updates", None, "or a .npy file with one row a client", type=Path, metavar="FILE")
    flag = flag_group(parser, "output")
    text = "a folder for results.csv, report.html and finished runs, from which a grid resumes"
    flag("--out", None, text, type=Path, metavar="DIR")
    flag("--json", False, "print the result as one JSON object", action="store_true")


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    flag = flag_group(parser, "cohorts")
    flag("--clients-per-round", None, f"cohort size (default: {CLIENTS}, or all if fewer)", **COUNT)
    flag("--sampling", "fixed", "how cohorts are drawn", **one_of(["fixed", "uniform", "poisson"]))
    flag("--eval-every", None, "rounds between evaluations (default: a tenth of all)", **COUNT)
    add_data_flags(parser)
    add_algorithm_flags(parser, default_model="linear", default_rate="0.5 for linear, else 0.1")


def run(settings: argparse.Namespace) -> None:
    started = time.perf_counter()
    if settings.attackers is not None and settings.attacker_ids is not None:
        raise ValueError("Give --attackers or --attacker-ids, and not both.")
    if settings.out is not None:
        check_folder("--out", settings.out)
    shared = {
        "aggregators": _by_label("--aggregators", settings.aggregators, _own_aggregator),
        "attacks": _by_label("--attacks", settings.attacks, _own_attack),
        "seeds": range(settings.seed, settings.seed + settings.seeds),
        "delta": settings.delta,
        "progress": not settings.json,
    }
    comparison = (_quickly if settings.quick else _by_training)(settings, shared)
    runs, reused = comparison.runs, comparison.settings["reused_runs"]
    if settings.json:
        seconds = round(time.perf_counter() - started, 3)
        result = {"cells": comparison.cells, "runs": runs, "settings": comparison.settings}
        print(strict_json({**result, "flags": vars(settings), "seconds": seconds}))
    else:
        print(comparison)
        if settings.out is not None:
            saved = f" {reused} of {len(runs)} runs had been saved there." * bool(reused)
            print(f"\nWrote results.csv, report.html and heat-map.svg in {settings.out}.{saved}")
    if all(outcome["status"] == "failed" for outcome in runs):
        raise ValueError(f"Every run failed. The first: {runs[0]['message']}")


def _by_training(settings: argparse.Namespace, shared: dict[str, Any]) -> Comparison:
    if settings.size is not None or settings.updates is not None:
        raise ValueError("--size and --updates need --quick.")
    has_own_rate = settings.client_lr is not None
    settle_algorithm(settings)
    train, test = load_data(settings)
    if settings.model is None and not is_text(train):
        settings.model = "linear"
    if settings.model == "linear" and not has_own_rate:
        settings.client_lr = LINEAR_RATE
    if (settings.clients_per_round or 0) > train.num_clients:
        raise ValueError(
            f"--clients-per-round is {settings.clients_per_round}, but there are only "
            f"{train.num_clients} clients."
        )
    return compare(
        model=build_model(settings, train, test),
        algorithm=functools.partial(build_process, settings),
        train=train,
        eval_data=test,
        attackers=_attackers(settings, train.client_ids),
        rounds=settings.rounds or ROUNDS,
        clients_per_round=settings.clients_per_round,
        sampling=settings.sampling,
        eval_every=settings.eval_every,
        out=settings.out,
        # So small a model does not repay the longer compilation for several devices.
        executor=fc.Executor(devices=1) if settings.model == "linear" else None,
        **shared,
    )


def _quickly(settings: argparse.Namespace, shared: dict[str, Any]) -> Comparison:
    training = argparse.ArgumentParser()
    _add_training_flags(training)
    for name, default in vars(training.parse_args([])).items():
        if name != "clients" and getattr(settings, name) != default:
            raise ValueError(f"{flag_name(name)} has no effect with --quick, which does not train.")
    if settings.updates is not None and (settings.clients or settings.size):
        raise ValueError("--updates fixes the clients and the size, so leave those flags out.")
    updates = None if settings.updates is None else _read_updates(settings.updates)
    population = (settings.clients or CLIENTS) if updates is None else len(updates)
    comparison = compare_on_updates(
        updates=updates,
        clients=settings.clients,
        size=settings.size,
        attackers=_attackers(settings, np.arange(population)),
        rounds=settings.rounds or 1,
        **shared,
    )
    if settings.out is not None:
        comparison.save(settings.out)
    return comparison


def _read_updates(path: Path) -> np.ndarray:
    with open(path, "rb") as file:
        try:
            updates = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{path} is not an array as numpy.save writes it: {error}") from error
    if updates.ndim < 2:
        raise ValueError(f"{path} must have one row a client, but has shape {updates.shape}.")
    return updates


def _attackers(settings: argparse.Namespace, ids: np.ndarray) -> Attackers | float:
    if settings.attacker_ids is None:
        return _ATTACKERS if settings.attackers is None else settings.attackers
    return Attackers(settings.attacker_ids, among=map(str, ids.tolist()))


def _by_label(flag: str, texts: list[str] | None, own: Callable[[str], Any]) -> Any:
    if texts is None:
        return None
    choices = {}
    for text in texts:
        label, spec = _label_and_spec(text)
        if label in choices:
            raise ValueError(f"{flag} has {label!r} twice. Give each its own label, as LABEL=SPEC.")
        choices[label] = own(spec) if is_reference(spec) else spec
    return choices


def _label_and_spec(text: str) -> tuple[str, str]:
    """Splits at the last `=` that is not an argument's."""
    for i in reversed(range(1, len(text))):
        if text[i] == "=" and text.count("(", i) >= text.count(")", i):
            return text[:i], text[i + 1 :]
    return text, text


def _own_aggregator(reference: str) -> AggregationFactory:
    found = load_object(reference)
    if callable(found) and not isinstance(found, AggregationFactory):
        found = built(reference, found)
    if not isinstance(found, AggregationFactory):
        raise TypeError(
            f"`{reference}` must be an aggregation factory, or a class or function that makes "
            f"one, but it gives a {type(found).__name__}."
        )
    return found


def _own_attack(reference: str) -> Any:
    found = load_object(reference)
    is_class = isinstance(found, type) and issubclass(found, Attack)
    return built(reference, found) if is_class else found
