"""`fedjax-core train`: a run, its folder, and its report."""

import argparse
import contextlib
import copy
import functools
import json
import math
import re
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_core import aggregators
from fedjax_core._util._files import check_folder, occupied, replacing
from fedjax_core._util._text import printable

from ... import learning
from .. import ClientMetrics, LearningProcess, Model, Run, System
from .._runs._clock import source_for
from .._runs._history import strict_json
from .._runs._predictor import PREDICTOR, Predictor
from .._runs._samplers import CohortSource
from .._runs._secret import Secret
from .._scores._ranking import RANKING_METRICS
from .._studies._sites import SideBySide, passes_of
from ..data import FederatedDataset, Preprocessing
from . import _algorithm, _privacy, _sites, _system
from ._data import add_data_flags, in_terms_of_flags, is_regression, load_prepared, partitioned
from ._flags import count, flag_name, one_of, positive, share

_DELTA = 1e-5
_PRIVATE_SPEC = "gaussian_fixed(clip=0.2)"
_SETTINGS = "settings.json"
# These leave the rounds that are done as they were. The checkpoint knows the data by its contents.
_MAY_CHANGE = {"rounds", "eval_every", "patience", "checkpoint_every", "tensorboard", "data"}
_MAY_CHANGE |= {
    "eval_clients",
    "personalize_epochs",
    "versions",
    "noise_multiplier",
    "target_accuracy",
    "stop_on",
    "baselines",
    "leave_one_site_out",
    "all_classes",
    "has_secret_key",
}
_TITLES = {
    "eval_clients": "On the test clients",
    "before_personalization": "On half of each test client, before fine-tuning",
    "after_personalization": "After fine-tuning on the other half",
    "baselines": "Beside each client alone and all data pooled, which had {rounds} rounds each",
    "leave_one_site_out": "On all of each client's examples, after training on the other clients",
}
_NOT_COVERED = "This epsilon does not cover the baselines, or the runs that leave a site out."


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    _algorithm.add_algorithm_flags(parser)
    flag = _algorithm.add_round_flags(
        parser, "fixes the split, the partition, the weights, the cohorts and any noise"
    )
    flag(
        "--eval-every",
        default=10,
        type=count(),
        help="rounds between tests; the last round is always tested (default: 10)",
    )
    flag(
        "--patience",
        type=count(),
        help="stop after so many tests without a better result (default: never)",
    )
    metrics = one_of(["loss", "accuracy", "auc", "average_precision"])
    flag("--stop-on", **metrics, help="the test metric that --patience watches (default: loss)")

    _system.add_flags(parser)

    flag = parser.add_argument_group("after the last round").add_argument
    text = (
        "report the mean and the worst decile over the test clients, and with --json each "
        "client's metrics. Under a partition the test examples are dealt to new clients, "
        "unless the clients keep weights of their own"
    )
    flag("--eval-clients", action="store_true", help=text)
    text = (
        "fine-tune on half of each test client for so many epochs, and test on the rest. It "
        "uses --batch-size and the clients' SGD without its decay (default: no fine-tuning)"
    )
    flag("--personalize-epochs", type=count(_algorithm.MAX_EPOCHS), help=text)
    text = "also train each client alone and all data pooled, and report all three by client"
    flag("--baselines", action="store_true", help=text)
    text = "also test on each client with a model that was trained on the others"
    flag("--leave-one-site-out", action="store_true", help=text)

    flag = _privacy.add_flags(parser)
    flag(
        "--epsilon",
        type=positive,
        help=(
            "train privately, within this budget (default: no budget). The noise is chosen to "
            f"spend it in --rounds, and --aggregator defaults to {_PRIVATE_SPEC} unless you give "
            "--example-clip. If you give the noise yourself, the run stops before it passes the "
            "budget. So may a run whose own aggregator is not Gaussian"
        ),
    )
    flag(
        "--delta",
        type=share,
        help=f"report epsilon at this delta (default: {_DELTA} with --epsilon, or else no report)",
    )

    flag = parser.add_argument_group("output").add_argument
    text = (
        "a folder for history.csv, history.jsonl, settings.json, checkpoints and what predict "
        "needs; repeat the command to resume (default: nothing is saved)"
    )
    flag("--out", type=Path, metavar="DIR", help=text)
    flag(
        "--allow-changes",
        action="store_true",
        help="resume even if the settings or your code have changed; no epsilon is given then",
    )
    flag(
        "--checkpoint-every",
        type=count(),
        help="rounds between checkpoints (default: about every 10 seconds)",
    )
    flag("--tensorboard", action="store_true", help="also write TensorBoard events to --out")
    flag(
        "--json",
        action="store_true",
        help=(
            "print one JSON object and no progress bar. It has rounds, seconds, devices, "
            "settings, the last round's eval and train, and any reports that you ask for. A "
            "metric that is not finite is null"
        ),
    )


def train(settings: argparse.Namespace) -> None:
    """Train a model with a federated algorithm, or resume its training."""
    started = time.perf_counter()
    for name in ("checkpoint_every", "tensorboard", "allow_changes"):
        if getattr(settings, name) and settings.out is None:
            raise ValueError(f"{flag_name(name)} needs --out.")
    if settings.stop_on and not settings.patience:
        raise ValueError("--stop-on needs --patience.")
    if not (settings.patience or settings.epsilon):  # Either may end the run early.
        _algorithm.check_rounds(settings.rounds)
    repeated = vars(settings).pop("repeated", None)
    given = copy.deepcopy(settings)
    has_default_rate = _algorithm.fill_algorithm_defaults(settings)
    key = _privacy.secret_key(settings)
    data, test, preprocessing = load_prepared(settings, settings.all_classes)
    _algorithm.fill_cohort_size(settings)
    model = _algorithm.build_model(settings, data, test)
    system = _system.build_system(settings, data)
    with _claimed(settings.out) as saved:
        is_fitted = has_default_rate and not _has_usual_rate(saved)
        process, data = _process(settings, model, data, system, key, is_fitted, saved, repeated)
        test_clients = _test_clients(settings, process, data, test)
        _sites.check_flags(settings, process, data)
        if saved is not None and not settings.allow_changes:
            _check_same_command(saved, settings)
        if saved is not None:  # The run keeps the classes that it has, and so must a repeat of it.
            settings.all_classes |= saved.get("all_classes", True)
        save = functools.partial(_write_folder, settings, process, data, test, preprocessing)
        # A folder with checkpoints is left alone until they prove to be this run's.
        if settings.out is not None and not _has_checkpoint(settings.out):
            save(0)
        evaluated = test_clients if process.is_personalized else test
        run = _simulate(settings, process, data, system, key, evaluated)
        if len(run.history) in run.changes:  # No round has been trained since that change.
            _write_settings(settings)
        else:
            save(len(run.history))
    by_client = _measure_clients(settings, process, run.state, test_clients)
    tables = {}
    if settings.baselines:
        tables["baselines"] = _sites.baselines(settings, process, run, data, test)
    if settings.leave_one_site_out:
        tables["leave_one_site_out"] = SideBySide(federated=_sites.left_out(given, _train_anew))
    if jax.process_index() == 0:
        _report(run, by_client, tables, settings, data, time.perf_counter() - started)
    _check_finite(run, by_client)


def _train_anew(
    settings: argparse.Namespace, data: FederatedDataset, test: FederatedDataset
) -> tuple[LearningProcess, Run]:
    """A run on other data, which has no folder."""
    has_default_rate = _algorithm.fill_algorithm_defaults(settings)
    _algorithm.fill_cohort_size(settings)
    model, key = _algorithm.build_model(settings, data, test), _privacy.secret_key(settings)
    system = _system.build_system(settings, data)
    process, data = _process(settings, model, data, system, key, has_default_rate)
    return process, _simulate(settings, process, data, system, key)


def _process(
    settings: argparse.Namespace,
    model: Model,
    data: FederatedDataset,
    system: System | None,
    key: bytes | None,
    fits_rate: bool,
    saved: dict[str, Any] | None = None,
    repeated: dict[str, Any] | None = None,
) -> tuple[LearningProcess, FederatedDataset]:
    """The algorithm, and the data with anything on its record that was fitted to it."""
    aggregator = _aggregator(settings, saved, repeated, model, data, system, key)
    if fits_rate:
        is_private = aggregator.is_private or settings.delta is not None
        data = _algorithm.fit_regression_rates(settings, data, is_private=is_private)
    return _algorithm.process_builder(settings)(model, aggregator), data


def _simulate(
    settings: argparse.Namespace,
    process: LearningProcess,
    data: FederatedDataset,
    system: System | None,
    key: bytes | None,
    test: FederatedDataset | None = None,
) -> Run:
    watched = f"eval/{settings.stop_on or 'loss'}"
    if settings.stop_on in RANKING_METRICS and test and len(np.unique(test.columns["y"])) != 2:
        raise ValueError(f"--stop-on {settings.stop_on} needs test data with two classes.")
    return learning.simulate(
        process,
        data,
        rounds=settings.rounds,
        clients_per_round=settings.clients_per_round,
        sampling=_privacy.sampler(settings),
        client_dropout=settings.client_dropout,
        seed=settings.seed,
        system=system,
        eval_data=test,
        eval_every=None if test is None else settings.eval_every,
        delta=settings.delta,
        target_epsilon=settings.epsilon,
        early_stopping=settings.patience and learning.EarlyStopping(watched, settings.patience),
        log_dir=settings.out,
        log_formats=("csv", "jsonl", "tensorboard") if settings.tensorboard else ("csv", "jsonl"),
        checkpoint_dir=settings.out,
        checkpoint_every=settings.checkpoint_every,
        allow_changes=settings.allow_changes,
        progress=not settings.json,
        secret_key=key,
    )


def _has_usual_rate(saved: dict[str, Any] | None) -> bool:
    """Whether a saved run has one rate of 0.1, which was the first release's for regression too."""
    if saved is None or saved.get("intercept_lr") is not None:
        return False
    return (saved.get("client_lr") or saved.get("server_lr")) == 0.1


def _aggregator(
    settings: argparse.Namespace,
    saved: dict[str, Any] | None,
    repeated: dict[str, Any] | None,
    model: Model,
    data: FederatedDataset,
    system: System | None,
    key: bytes | None,
) -> aggregators.AggregationFactory:
    """With --epsilon, it or DP-SGD gets the noise that spends the budget."""
    is_for_clients = settings.epsilon is not None and settings.example_clip is None
    if is_for_clients and settings.aggregator is None:
        settings.aggregator = _PRIVATE_SPEC
    build = _algorithm.aggregator_builder(settings)
    factory = build(_privacy.LEAST_NOISE if is_for_clients else None)
    _privacy.fill_sampling(settings, factory, is_for_clients or factory.is_private)
    is_by_visits = settings.sampling in _privacy.SAMPLERS or _privacy.counts_visits(factory)
    is_by_visits |= _system.decides_cohorts(system) or settings.buffer_size is not None
    # DP-SGD's noise is not known yet, and has no bearing on who takes part.
    quiet = argparse.Namespace(**vars(settings) | {"example_clip": None})
    process = functools.cache(lambda: _algorithm.process_builder(quiet)(model, factory))
    # In cohorts of one size, clients that keep weights get no credit for the sampling.
    is_uncredited = (
        is_for_clients
        and settings.sampling == "uniform"
        and process().is_personalized
        and process().needs_population
    )
    is_by_visits |= is_uncredited
    budget = ["epsilon", "delta", "rounds", "sampling", "clients", "clients_per_round"]
    if is_by_visits or not is_for_clients:
        budget += ["min_separation", "seed", "client_dropout", "aggregator"]
        budget += ["example_clip", "example_noise", "local_steps", "batch_size"]
        budget += ["buffer_size", *_system.FLAGS]
    if settings.epsilon is not None:
        settings.delta = settings.delta or _DELTA

    def source() -> CohortSource:
        _algorithm.check_rounds(settings.rounds)  # All their cohorts will be drawn.
        drawn = settings.clients_per_round, _privacy.sampler(settings), settings.seed
        secret = Secret(key) if key else None
        return source_for(process(), system, data, *drawn, settings.client_dropout, secret)

    noise: Any
    if settings.epsilon is None or settings.example_noise is not None:
        noise = None
    elif saved is not None and all(saved.get(x) == getattr(settings, x) for x in budget):
        noise = saved["noise_multiplier"]  # Another release might find it a few bits away.
    elif not is_for_clients:
        noise = _privacy.noise_for_examples(settings, source())
    elif not is_by_visits:
        noise = _privacy.noise_for_samples(settings)
    elif _text_of(factory) == _text_of(build(2 * _privacy.LEAST_NOISE)):
        noise = None  # The spec gives the noise.
    else:
        upload_type = process().upload_type
        noise = _privacy.noise_for_visits(settings, source(), build, upload_type, is_uncredited)
    # A repeat takes the recorded noise, if this release finds the same within rounding.
    if repeated is not None and all(repeated.get(x) == getattr(settings, x) for x in budget):
        old = repeated.get("noise_multiplier")
        if isinstance(noise, float) and isinstance(old, float) and abs(old - noise) < 1e-3 * noise:
            noise = old
    factory = build(noise) if is_for_clients else factory
    settings.noise_multiplier, settings.aggregator_built = noise, _text_of(factory)
    return factory


def _text_of(factory: aggregators.AggregationFactory) -> str:
    return re.sub(" at 0x[0-9a-fA-F]+", "", repr(factory))


@contextlib.contextmanager
def _claimed(folder: Path | None) -> Iterator[dict[str, Any] | None]:
    """Keeps other commands out, and gives the settings of the run to resume, if there is one."""
    if folder is None:
        yield None
        return
    folder = check_folder("--out", folder)
    is_writer = jax.process_index() == 0
    with occupied(folder, ".fedjax-core-train.lock") if is_writer else contextlib.nullcontext():
        saved = _read_settings(folder / _SETTINGS)
        if _has_checkpoint(folder):
            yield saved
            return
        for path in (folder / "history.csv", folder / "history.jsonl"):
            if path.exists():
                raise FileExistsError(
                    f"{path} would be replaced, and there is no checkpoint to resume. "
                    "Choose another --out."
                )
        yield None


def _has_checkpoint(folder: Path) -> bool:
    return any(folder.expanduser().glob("checkpoint-*.fc"))


def _recorded(settings: argparse.Namespace) -> dict[str, Any]:
    """All that decides the result, as JSON."""
    left_out = "out", "json", "allow_changes", "secret_key_file"
    chosen = {k: v for k, v in vars(settings).items() if k not in left_out}
    chosen["has_secret_key"] = settings.secret_key_file is not None
    chosen["versions"] = {name: version(name) for name in ("fedjax-core", "jax")}
    return json.loads(json.dumps(chosen))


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


def _write_folder(
    settings: argparse.Namespace,
    process: LearningProcess,
    train: FederatedDataset,
    test: FederatedDataset,
    preprocessing: Preprocessing | None,
    rounds_done: int,
) -> None:
    """Writes the settings, and for a table all that `predict` needs beside the checkpoints."""
    _write_settings(settings)
    if settings.out is None or jax.process_index() != 0:
        return
    if preprocessing is None:  # A run that failed before its first round may have left this.
        (settings.out.expanduser() / PREDICTOR).unlink(missing_ok=True)
        return
    classes = None if is_regression(settings) else preprocessing.classes.get("y")
    by_client = process._parts.client_work.keeps_weights
    predictor = Predictor(
        round=rounds_done,
        classes=list(classes) if classes else None,
        model=None if by_client else _algorithm.built_in_model(settings, train, test),
        by_client=by_client,
        client_column=settings.client_column if settings.partition == "natural" else None,
    )
    predictor.save(settings.out.expanduser(), process, train, preprocessing)


def _write_settings(settings: argparse.Namespace) -> None:
    if settings.out is not None and jax.process_index() == 0:
        with replacing(settings.out.expanduser() / _SETTINGS) as path:
            path.write_text(json.dumps(_recorded(settings), indent=2) + "\n")


def _check_same_command(saved: dict[str, Any], settings: argparse.Namespace) -> None:
    """Names the flags that differ. The checkpoint notices any other change, but knows no flags."""
    now = _recorded(settings)
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    is_same_stack = "aggregator_built" not in changed
    harmless = {"aggregator", "epsilon", "delta"} if is_same_stack else {"aggregator_built"}
    if flags := [name for name in changed if name not in _MAY_CHANGE | harmless]:
        differences = "; ".join(
            f"{flag_name(name)} was {_shown(saved[name])}, and is now {_shown(now[name])}"
            for name in flags
        )
        raise ValueError(
            f"{settings.out} holds a different run: {differences}. Repeat its command to resume "
            "it, add --allow-changes to go on with these flags, or choose another --out."
        )
    if "rounds" in changed and "noise_multiplier" in changed and settings.example_clip:
        raise ValueError(
            f"The noise of the run in {settings.out} spends its --epsilon in --rounds "
            f"{saved['rounds']}, and --rounds {settings.rounds} needs other noise. Choose another "
            "--out."
        )
    if not is_same_stack and "rounds" in changed and saved["noise_multiplier"] and settings.epsilon:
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


def _test_clients(
    settings: argparse.Namespace,
    process: LearningProcess,
    train: FederatedDataset,
    test: FederatedDataset,
) -> FederatedDataset:
    """The test set as clients like those in training, if the algorithm or a flag needs them."""
    if process.is_personalized:
        if settings.personalize_epochs:
            raise ValueError(
                "--personalize-epochs fine-tunes the server's model, but these clients have "
                "weights of their own. To compare both, use sweep's --algorithm fine_tuning."
            )
        return _algorithm.own_test_clients(settings, train, test)
    if settings.baselines:  # It raises now, and not after the training.
        _algorithm.own_test_clients(settings, train, test)
    if not (settings.eval_clients or settings.personalize_epochs):
        return test
    flag = "--eval-clients" if settings.eval_clients else "--personalize-epochs"
    if settings.partition != "natural":
        try:
            with in_terms_of_flags():
                test = partitioned(test, copy.copy(settings), has_clients=False)
        except ValueError as error:
            raise ValueError(f"{flag} cannot deal the test examples to clients. {error}") from None
    elif test.num_clients == 1 < settings.clients:
        raise ValueError(
            f"{flag} needs test clients, but the test data is not divided by client. Give "
            "--test-data that is, or choose a --partition."
        )
    if settings.personalize_epochs and test.sizes.max() < 2:
        raise ValueError("--personalize-epochs needs a test client with two examples or more.")
    return test


def _measure_clients(
    settings: argparse.Namespace, process: LearningProcess, state: Any, test: FederatedDataset
) -> dict[str, ClientMetrics]:
    """The reports that were asked for, by their names in the JSON object."""
    if process.is_personalized:
        return {"eval_clients": process.evaluate_clients(state, test, seed=settings.seed)}
    model, weights, reports = process.model, process.get_model_weights(state), {}
    if settings.eval_clients:
        reports["eval_clients"] = learning.evaluate_clients(
            model, weights, test, seed=settings.seed
        )
    if settings.personalize_epochs:
        tuned = learning.evaluate_personalization(
            model,
            weights,
            test,
            _algorithm.client_optimizer(settings),
            batch_size=settings.batch_size,
            epochs=settings.personalize_epochs,
            seed=settings.seed,
        )
        reports.update(before_personalization=tuned.before, after_personalization=tuned.after)
    return reports


def _report(
    run: Run,
    by_client: dict[str, ClientMetrics],
    tables: dict[str, SideBySide],
    settings: argparse.Namespace,
    train: FederatedDataset,
    seconds: float,
) -> None:
    last, clock = run.history[-1], _system.times(run.history, settings)
    if not settings.json:
        test = last["eval"]
        accuracy = f"accuracy {test['accuracy']:.2%} and " if "accuracy" in test else ""
        print(
            f"Test {accuracy}loss {test['loss']:.4f} on {test['num_examples']} examples, after "
            f"{last['round']} rounds in {seconds:.1f} s."
        )
        if math.isfinite(test.get("auc", math.nan) + test.get("average_precision", math.nan)):
            print(f"AUC {test['auc']:.4f}, and average precision {test['average_precision']:.4f}.")
        if untrained := test.get("untrained_clients"):
            print(f"{untrained} test clients never trained, and still have the initial weights.")
        if clock:
            print(_system.in_words(clock, settings))
        if run.privacy is not None:
            print_lines(run.privacy)
        for name, metrics in by_client.items():
            print_lines(f"\n{_TITLES[name]}, {metrics!r}")
            if "auc" in metrics.pooled and name == "eval_clients" and "baselines" not in tables:
                print_lines(f"\n{SideBySide(federated=metrics)}")
        for name, table in tables.items():
            title = _TITLES[name].format(rounds=passes_of(run, train))
            print_lines(f"\n{title}:\n{table}")
        if tables and run.privacy is not None:
            print(f"\n{_NOT_COVERED}")
        return
    result = {
        "rounds": last["round"],
        "seconds": round(seconds, 3),
        "eval": last["eval"],
        "train": last["train"],
        "devices": jax.device_count(),
        "settings": _recorded(settings),
        **clock,
    }
    if run.privacy is not None:
        result.update(epsilon=last["epsilon"], delta=settings.delta, privacy=run.privacy)
        result["privacy"] += f"\n{_NOT_COVERED}" * bool(tables)
    result |= {name: _views(metrics) for name, metrics in by_client.items()}
    if "baselines" in tables:
        result["baselines"] = {name: _views(x) for name, x in tables["baselines"].items()}
    if "leave_one_site_out" in tables:
        result["leave_one_site_out"] = _views(tables["leave_one_site_out"]["federated"])
    print(strict_json(result))


def _views(metrics: ClientMetrics) -> dict[str, Any]:
    views = "pooled", "mean_over_clients", "worst_decile", "per_client"
    return {view: getattr(metrics, view) for view in views}


def print_lines(text: object) -> None:
    """Prints lines that may hold users' text, with any control codes spelled out."""
    print(*map(printable, str(text).split("\n")), sep="\n")


def _check_finite(run: Run, by_client: dict[str, ClientMetrics]) -> None:
    losses = [metrics.pooled["loss"] for metrics in by_client.values()]
    if not (run.is_finite and all(map(math.isfinite, losses))):
        raise ValueError(
            "The result is not finite: a loss or a weight is NaN or infinite. Lower --client-lr or "
            "--server-lr, unless a warning has named another cause."
        )
