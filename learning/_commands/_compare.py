"""`fedjax-core compare`: aggregators under attack."""

import argparse
import functools
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optax

import fedjax_core as fc
from fedjax_core._util._files import check_folder
from fedjax_core.aggregators.attacks import Attackers

from ... import learning
from .._runs._history import strict_json
from .._studies._attack_names import ATTACK_NAMES
from .._studies._choices import DEFAULT_AGGREGATORS, DEFAULT_ATTACKS
from .._studies._compare import CLIENTS, LINEAR_RATE, ROUNDS
from .._studies._quick import SIZE
from ..data import FederatedDataset
from . import _algorithm, _plugins, _privacy
from ._data import add_data_flags, is_text, load_data
from ._flags import count, flag_name, fraction, one_of, rate, seed, share
from ._train import print_lines

_ATTACKERS, _ROOT_EXAMPLES = 0.2, 100
_FL_TRUST = re.compile(r"\bfl_trust\b")


def add_flags(parser: argparse.ArgumentParser) -> None:
    many: dict[str, Any] = {
        "nargs": "+",
        "action": "extend",
        "type": str,
        "metavar": "[LABEL=]SPEC",
    }
    flag = parser.add_argument_group("grid").add_argument
    specs = ", ".join(DEFAULT_AGGREGATORS.values())
    text = (
        "stacks such as 'clipping(1) | mean', fl_trust, or FILE.py:NAME as for train's "
        f"--aggregator; the command also fills in a stage's f (default: {specs})"
    )
    flag("--aggregators", "--aggregator", **many, help=text)
    names, defaults = ", ".join(ATTACK_NAMES), ", ".join(DEFAULT_ATTACKS.values())
    example = "'backdoor(target=2, boost=10, last_round=20)'"
    text = (
        f"any of {names}, with arguments as in {example}. FILE.py:NAME names an attack, or a "
        f"class or function that makes one from the numbers in brackets (default: {defaults})"
    )
    flag("--attacks", "--attack", **many, help=text)

    flag = parser.add_argument_group("runs").add_argument
    flag(
        "--attackers",
        type=fraction,
        help=f"the share of the clients that attack (default: {_ATTACKERS})",
    )
    flag(
        "--attacker-ids",
        nargs="+",
        type=str,
        metavar="ID",
        help="the ids of the clients that attack, in place of --attackers",
    )
    flag(
        "--seeds",
        default=3,
        type=count(_algorithm.MAX_SEEDS),
        help="runs in each cell, at most 10,000 (default: 3)",
    )
    flag(
        "--seed",
        default=0,
        type=seed,
        help="the first seed, which also splits the data (default: 0)",
    )
    text = f"rounds in each run (default: {ROUNDS}, or 1 with --quick)"
    flag("--rounds", type=count(), help=text)
    flag("--delta", default=1e-5, type=share, help="report epsilon at this delta (default: 1e-5)")
    _add_training_flags(parser)

    flag = parser.add_argument_group("without training").add_argument
    flag("--quick", action="store_true", help="only aggregate updates, one for each of --clients")
    flag("--size", type=count(), help=f"numbers in each drawn update (default: {SIZE})")
    flag(
        "--updates",
        type=Path,
        metavar="FILE",
        help="a .npy file with one row for each client (default: drawn updates)",
    )

    flag = parser.add_argument_group("output").add_argument
    text = (
        "a folder for the tables, report.html and the runs, from which a grid resumes "
        "(default: nothing is saved)"
    )
    flag("--out", type=Path, metavar="DIR", help=text)
    flag("--json", action="store_true", help="print the result as one JSON object")


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("cohorts").add_argument
    text = f"cohort size (default: {CLIENTS}, or all if fewer)"
    flag("--clients-per-round", type=count(), help=text)
    kinds = one_of(["fixed", "uniform", "poisson", *_privacy.SAMPLERS])
    flag(
        "--sampling",
        default="fixed",
        **kinds,
        help="how cohorts are drawn; fixed is the same as uniform (default: fixed)",
    )
    flag("--eval-every", type=count(), help="rounds between evaluations (default: a tenth of all)")
    flag = parser.add_argument_group("tuning and trusted data").add_argument
    text = (
        "give each aggregator the best of these rates, on examples held out from the clients "
        "(default: no tuning)"
    )
    flag("--learning-rates", type=rate, nargs="+", action="extend", help=text)
    text = (
        f"examples that are taken from the clients for the server (default: {_ROOT_EXAMPLES} "
        "with fl_trust, or else none)"
    )
    flag("--root-examples", type=count(), help=text)
    _privacy.add_flags(parser)
    add_data_flags(parser)
    text = f"{LINEAR_RATE} for linear, else 0.1"
    _algorithm.add_algorithm_flags(parser, default_model="linear", default_rate=text)


def compare(settings: argparse.Namespace) -> None:
    """Compare aggregators under attack: accuracy, error, bits, epsilon and time."""
    started = time.perf_counter()
    if settings.attackers is not None and settings.attacker_ids is not None:
        raise ValueError("Give --attackers or --attacker-ids, and not both.")
    if settings.out is not None:
        check_folder("--out", settings.out)
    _algorithm.check_rounds(settings.rounds or 1, settings.seeds)
    shared = {
        "aggregators": _by_label("--aggregators", settings.aggregators, _plugins.aggregator),
        "attacks": _by_label("--attacks", settings.attacks, _plugins.attack),
        "seeds": range(settings.seed, settings.seed + settings.seeds),
        "delta": settings.delta,
        "progress": not settings.json,
    }
    comparison = (_on_updates if settings.quick else _by_training)(settings, shared)
    runs, reused = comparison.runs, comparison.settings["reused_runs"]
    if settings.json:
        seconds = round(time.perf_counter() - started, 3)
        result = {"cells": comparison.cells, "runs": runs, "settings": comparison.settings}
        print(strict_json({**result, "flags": vars(settings), "seconds": seconds}))
    else:
        print_lines(comparison)
        if settings.out is not None:
            saved = f" {reused} of {len(runs)} runs had been saved there." if reused else ""
            print_lines(f"\nWrote the tables and report.html in {settings.out}.{saved}")
    if all(outcome["status"] == "failed" for outcome in runs):
        raise ValueError(f"Every run failed. The first: {runs[0]['message']}")


def _by_training(settings: argparse.Namespace, shared: dict[str, Any]) -> learning.Comparison:
    if settings.size is not None or settings.updates is not None:
        raise ValueError("--size and --updates need --quick.")
    has_default_rate = _algorithm.fill_algorithm_defaults(settings)
    tuned = _algorithm._gradient_rate(settings)
    if settings.learning_rates and not has_default_rate:
        raise ValueError(
            f"--learning-rates takes the place of {flag_name(tuned)}, so give only one."
        )
    train, test = load_data(settings)
    _algorithm.fill_cohort_size(settings, CLIENTS)
    if settings.model is None and not is_text(train):
        settings.model = "linear"
    model = _algorithm.build_model(settings, train, test)
    if has_default_rate and not settings.learning_rates:
        train = _algorithm.fit_regression_rates(settings, train)
        if settings.model == "linear" and settings.algorithm != "fed_sgd":
            settings.client_lr = LINEAR_RATE
    build = _algorithm.process_builder(settings)

    def algorithm(model: learning.Model, aggregator: Any, learning_rate: Any = None) -> Any:
        return build(model, aggregator, **{} if learning_rate is None else {tuned: learning_rate})

    train = _with_fl_trust(settings, shared["aggregators"] or {}, model, train)
    if algorithm(model, None).is_personalized:
        test = _algorithm.own_test_clients(settings, train, test)
    return learning.compare(
        model=model,
        algorithm=algorithm,
        learning_rates=settings.learning_rates,
        train=train,
        eval_data=test,
        attackers=_attackers(settings, train.client_ids),
        rounds=settings.rounds or ROUNDS,
        clients_per_round=settings.clients_per_round,
        sampling=_privacy.sampler(settings),
        secret_key=_privacy.secret_key(settings),
        eval_every=settings.eval_every,
        out=settings.out,
        # So small a model does not repay the longer compilation for several devices.
        executor=fc.Executor(devices=1) if settings.model == "linear" else None,
        **shared,
    )


def _with_fl_trust(
    settings: argparse.Namespace,
    choices: dict[str, Any],
    model: learning.Model,
    train: FederatedDataset,
) -> FederatedDataset:
    """Gives `fl_trust` its root set wherever `choices` name it. Returns what the clients keep."""
    specs = _naming_fl_trust(choices)
    if not specs and settings.root_examples is None:
        return train
    size = settings.root_examples = settings.root_examples or _ROOT_EXAMPLES
    if size >= train.num_examples:
        raise ValueError(
            f"--root-examples is {size:,}, which leaves the clients none of the "
            f"{train.num_examples:,} training examples."
        )
    is_root = np.random.RandomState(settings.seed).permutation(train.num_examples) < size
    root = train.filter(lambda _: is_root)

    def spec_at(spec: str, learning_rate: Any) -> str:
        steps: dict[str, Any]
        if settings.algorithm == "fed_sgd":  # Its clients send a gradient, and so must the server.
            optimizer, steps = optax.sgd(1.0), {"batch_size": size}
        else:
            chosen = argparse.Namespace(**vars(settings) | {"client_lr": learning_rate})
            optimizer = _algorithm.client_optimizer(chosen, settings.client_lr_decay)
            steps = {x: getattr(settings, x) for x in ("batch_size", "epochs", "local_steps")}
        defence = learning.fl_trust(model, root, optimizer, **steps)
        return _FL_TRUST.sub(_plugins.as_stage("fl_trust", defence), spec)

    for label, spec in specs.items():
        at_rate = functools.partial(spec_at, spec)
        choices[label] = at_rate if settings.learning_rates else at_rate(settings.client_lr)
    return train.filter(lambda _: ~is_root)


def _naming_fl_trust(choices: dict[str, Any]) -> dict[str, str]:
    return {label: x for label, x in choices.items() if isinstance(x, str) and _FL_TRUST.search(x)}


def _on_updates(settings: argparse.Namespace, shared: dict[str, Any]) -> learning.Comparison:
    training = argparse.ArgumentParser()
    _add_training_flags(training)
    for name, default in vars(training.parse_args([])).items():
        if name != "clients" and getattr(settings, name) != default:
            raise ValueError(f"{flag_name(name)} has no effect with --quick, which does not train.")
    if _naming_fl_trust(shared["aggregators"] or {}):
        raise ValueError("fl_trust trains the server's model, so it cannot run with --quick.")
    if settings.updates is not None and (settings.clients or settings.size):
        raise ValueError("--updates fixes the clients and the size, so leave those flags out.")
    updates = None if settings.updates is None else _read_updates(settings.updates)
    population = (settings.clients or CLIENTS) if updates is None else len(updates)
    comparison = learning.compare_on_updates(
        updates=updates,
        clients=settings.clients,
        size=settings.size,
        attackers=_attackers(settings, range(population)),
        rounds=settings.rounds or 1,
        **shared,
    )
    if settings.out is not None:
        comparison.save(settings.out)
    return comparison


def _read_updates(path: Path) -> np.ndarray:
    try:  # A mapping takes no memory for a size that the file declares but does not hold.
        updates = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not an array as numpy.save writes it: {error}") from error
    if updates.ndim < 2:
        raise ValueError(f"{path} must have one row a client, but has shape {updates.shape}.")
    return np.asarray(updates)


def _attackers(settings: argparse.Namespace, ids: np.ndarray | range) -> Attackers | float:
    if settings.attacker_ids is None:
        return _ATTACKERS if settings.attackers is None else settings.attackers
    return Attackers(settings.attacker_ids, among=map(str, ids))


def _by_label(flag: str, texts: list[str] | None, resolve: Callable[[str], Any]) -> Any:
    if texts is None:
        return None
    choices = {}
    for text in texts:
        label, spec = _label_and_spec(text)
        if label in choices:
            raise ValueError(f"{flag} has {label!r} twice. Give each its own label, as LABEL=SPEC.")
        choices[label] = resolve(spec)
    return choices


def _label_and_spec(text: str) -> tuple[str, str]:
    """Splits at the last `=` that is not an argument's."""
    for i in reversed(range(1, len(text))):
        if text[i] == "=" and text.count("(", i) >= text.count(")", i):
            return text[:i], text[i + 1 :]
    return text, text
