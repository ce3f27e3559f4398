"""`fedjax-core sweep`: a grid of runs over algorithms, learning rates and seeds."""

import argparse
import functools
import math
import re
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_core._util._files import check_folder

from ... import learning
from .._runs._accounting import round_up
from .._runs._history import strict_json
from .._studies._comparison import aligned
from ..data import FederatedDataset
from . import _algorithm, _privacy, _system
from ._data import add_data_flags, load_data
from ._flags import count, flag_name, share
from ._train import print_lines

_RATES = "client_lr", "server_lr"
_FINE_TUNING = "fine_tuning"
_VIEWS = {"": "", "mean_over_clients/": "mean over clients", "worst_decile/": "worst tenth"}


class _Variant(NamedTuple):
    """One algorithm with one --over-selection, and the flags that apply to it."""

    label: str
    settings: argparse.Namespace
    has_default_rate: bool
    is_tuned: bool


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    _algorithm.add_algorithm_flags(parser, many_rates=True, more_algorithms=[_FINE_TUNING])
    flag = _algorithm.add_round_flags(parser, "the first seed, which also splits the data")
    seeds = count(_algorithm.MAX_SEEDS)
    flag(
        "--seeds",
        default=3,
        type=seeds,
        help=(
            "runs of each combination, at most 10,000; their seeds count up from --seed (default: "
            "3)"
        ),
    )
    text = "rounds between tests (default: only the last; 1 with --target-accuracy)"
    flag("--eval-every", type=count(), help=text)
    _system.add_flags(parser, many=True)
    flag = parser.add_argument_group("after the last round").add_argument
    text = "also report the mean over the test clients, and their worst tenth"
    flag("--eval-clients", action="store_true", help=text)
    text = f"each client's passes for --algorithm {_FINE_TUNING}, after fed_avg (default: 1)"
    flag("--personalize-epochs", type=count(_algorithm.MAX_EPOCHS), help=text)
    flag = _privacy.add_flags(parser)
    flag("--delta", type=share, help="report each run's epsilon at this delta (default: no report)")
    flag = parser.add_argument_group("output").add_argument
    text = (
        "a folder for checkpoints; repeat the command to resume, or to add rounds or seeds "
        "(default: nothing is saved)"
    )
    flag("--out", type=Path, metavar="DIR", help=text)
    flag(
        "--json",
        action="store_true",
        help=(
            "print one JSON object, with runs, best, seconds and settings. A combination with a "
            "run that is not finite is never the best"
        ),
    )


def sweep(settings: argparse.Namespace) -> None:
    """Train with several algorithms, learning rates and seeds, and compare them."""
    started = time.perf_counter()
    train, test = _checked_data(settings)
    model = _algorithm.build_model(settings, train, test)
    variants = list(_variants(settings))
    # All are built first, so that a mistake in the last one does not come to light at the end.
    processes = [_first_process(variant.settings, model) for variant in variants]
    by_client = settings.eval_clients or any(x.is_tuned for x in variants)
    if by_client := by_client or any(process.is_personalized for process in processes):
        test = _algorithm.own_test_clients(settings, train, test)
    rows: list[dict[str, Any]] = []
    runs: list[Any] = []
    for variant, process in zip(variants, processes, strict=True):
        own, found = variant.settings, _runs(variant, model, train, test, len(variants) > 1)
        for run, row in zip(found, found.table, strict=True):
            if by_client and not process.is_personalized:
                row |= _client_columns(variant, process, run, train, test)
            row |= _system.times(run.history, own)
            rows.append({"algorithm": variant.label} | row if len(variants) > 1 else row)
        runs += found

    finite = _finite_groups(rows, runs)
    best = min(finite, key=lambda x: np.mean(_column(x[1], "eval/loss")), default=[None])[0]
    if settings.json:
        seconds = round(time.perf_counter() - started, 3)
        shown = vars(variants[0].settings if len(variants) == 1 else settings)
        result = {"runs": rows, "best": best, "seconds": seconds, "settings": shown}
        statements = {"privacy": [run.privacy for run in runs]} if settings.delta else {}
        print(strict_json(result | statements))
    else:
        whole, is_plain = learning.Sweep(runs), len(variants) == 1 and not by_client
        summary = [aligned(_summary(rows)), *whole._statement()]
        print_lines(whole if is_plain and settings.system is None else "\n".join(summary))
        flags = " ".join(f"{flag_name(name)} {value}" for name, value in (best or {}).items())
        print_lines(f"\nLowest mean test loss: {flags or 'none'}")
    if not finite:
        raise ValueError("Every pair of rates has a run that is not finite. Try lower rates.")
    if diverged := sum(not run.is_finite for run in runs):
        warnings.warn(f"{diverged} of {len(runs)} runs are not finite.", stacklevel=1)


def _checked_data(settings: argparse.Namespace) -> tuple[FederatedDataset, FederatedDataset]:
    if isinstance(settings.algorithm, str):
        settings.algorithm = [settings.algorithm]
    size = settings.seeds
    for name in (*_RATES, "algorithm", "over_selection"):
        if len(values := getattr(settings, name) or [None]) > len(set(values)):
            raise ValueError(
                f"{flag_name(name)} has a {'rate' if name in _RATES else 'value'} twice."
            )
        size *= len(values)
    _algorithm.check_rounds(settings.rounds, size)
    if settings.personalize_epochs and _FINE_TUNING not in settings.algorithm:
        raise ValueError(f"--personalize-epochs needs --algorithm {_FINE_TUNING}.")
    list(_variants(settings))  # It checks the flags, before the data takes its time.
    train, test = load_data(settings)
    _algorithm.fill_cohort_size(settings)
    return train, test


def _variants(settings: argparse.Namespace) -> Iterator[_Variant]:
    """A flag goes to the algorithms that take it. If none does, they all get it, and refuse it."""
    names = {x: "fed_avg" if x == _FINE_TUNING else x for x in settings.algorithm}
    own_flags = {}
    for label, name in names.items():
        own_flags[label] = {*_algorithm.own_flags(name)}
        own_flags[label] |= {"local"} if name in _algorithm.WITH_HEAD else set()
        own_flags[label] |= set() if name == "fed_buff" else {"over_selection"}
    for label, name in names.items():
        left_out = dict.fromkeys(set().union(*own_flags.values()) - own_flags[label])
        given = vars(settings) | left_out | {"algorithm": name}
        for factor in given["over_selection"] or [None]:
            own = argparse.Namespace(**given | {"over_selection": factor})
            shown = label if factor in (None, 1) else f"{label} --over-selection {factor:g}"
            yield _Variant(
                shown, own, _algorithm.fill_algorithm_defaults(own), label == _FINE_TUNING
            )


def _first_process(settings: argparse.Namespace, model: learning.Model) -> learning.LearningProcess:
    aggregator = _algorithm.aggregator_builder(settings)(None)
    _privacy.fill_sampling(settings, aggregator, aggregator.is_private)
    first = {name: x[0] if isinstance(x := getattr(settings, name), list) else x for name in _RATES}
    return _algorithm.process_builder(settings)(model, aggregator, **first)


def _runs(
    variant: _Variant,
    model: learning.Model,
    train: FederatedDataset,
    test: FederatedDataset,
    has_subfolder: bool,
) -> learning.Sweep:
    settings = variant.settings
    aggregator = _algorithm.aggregator_builder(settings)(None)
    if variant.has_default_rate:
        train = _algorithm.fit_regression_rates(settings, train, is_private=aggregator.is_private)
    folder = None if settings.out is None else check_folder("--out", settings.out)
    return learning.sweep(
        functools.partial(_algorithm.process_builder(settings), model, aggregator),
        train,
        settings={name: rates for name in _RATES if (rates := getattr(settings, name))},
        seeds=range(settings.seed, settings.seed + settings.seeds),
        rounds=settings.rounds,
        clients_per_round=settings.clients_per_round,
        sampling=_privacy.sampler(settings),
        client_dropout=settings.client_dropout,
        system=_system.build_system(settings, train),
        delta=settings.delta,
        secret_key=_privacy.secret_key(settings),
        eval_data=test,
        eval_every=settings.eval_every or (1 if settings.target_accuracy else None),
        checkpoint_dir=folder and folder / (re.sub(r"\W+", "-", variant.label) * has_subfolder),
        progress=not settings.json,
    )


def _client_columns(
    variant: _Variant,
    process: learning.LearningProcess,
    run: Any,
    train: FederatedDataset,
    test: FederatedDataset,
) -> dict[str, float]:
    """The test metrics by client, for an algorithm that has one model."""
    settings = argparse.Namespace(**vars(variant.settings) | run.settings)
    model, weights = process.model, process.get_model_weights(run.state)
    if variant.is_tuned:
        scores = learning.evaluate_personalization(
            model,
            weights,
            train,
            _algorithm.client_optimizer(settings),
            test_data=test,
            batch_size=settings.batch_size,
            epochs=settings.personalize_epochs or 1,
            seed=run.seed,
        ).after
    else:
        scores = learning.evaluate_clients(model, weights, test, seed=run.seed)
    views = scores.pooled, scores.mean_over_clients, scores.worst_decile
    return {
        f"eval/{prefix}{name}": value
        for prefix, view in zip(_VIEWS, views, strict=True)
        for name, value in view.items()
        if name != "num_examples"
    }


def _groups(rows: list[dict[str, Any]]) -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Each algorithm and pair of rates, with its seeds' rows."""
    found: dict[Any, list[dict[str, Any]]] = {}
    for row in rows:
        choice = tuple((name, row[name]) for name in ("algorithm", *_RATES) if name in row)
        found.setdefault(choice, []).append(row)
    return [(dict(choice), own) for choice, own in found.items()]


def _finite_groups(rows: list[dict[str, Any]], runs: list[Any]) -> list[Any]:
    marked = [row | {"is_finite": run.is_finite} for row, run in zip(rows, runs, strict=True)]
    return [
        (choice, own)
        for choice, own in _groups(marked)
        if all(row["is_finite"] and math.isfinite(row["eval/loss"]) for row in own)
    ]


def _column(rows: list[dict[str, Any]], name: str) -> list[Any]:
    return [row.get(name) for row in rows]


def _summary(rows: list[dict[str, Any]]) -> list[list[str]]:
    """The mean and the standard deviation over the seeds."""
    metric = "accuracy" if "eval/accuracy" in rows[0] else "loss"
    titles = {f"eval/{prefix}{metric}": title or metric for prefix, title in _VIEWS.items()}
    titles |= {
        "eval/auc": "auc",
        "eval/untrained_clients": "untrained clients",
        "epsilon": "epsilon",
    }
    titles |= {"time": "simulated seconds", "time_to_target": "seconds to target"}
    choices = [name for name in ("algorithm", *_RATES) if any(name in row for row in rows)]
    names = [name for name in titles if any(name in row for row in rows)]
    return [
        [*choices, *map(titles.__getitem__, names)],
        *(
            [*(str(choice.get(x, "-")) for x in choices), *(_cell(x, own) for x in names)]
            for choice, own in _groups(rows)
        ),
    ]


def _cell(name: str, rows: list[dict[str, Any]]) -> str:
    if name not in rows[0]:
        return "-"
    if missed := (values := _column(rows, name)).count(None):
        return f"not in {missed} of {len(values)} runs"
    if name == "epsilon":
        return round_up(max(values))
    form = ".2%" if name.endswith("accuracy") else ",.0f" if min(values) >= 1000 else ".4g"
    spread = f" ± {np.std(values, ddof=1):{form}}" if len(values) > 1 else ""
    return f"{np.mean(values):{form}}{spread}"
