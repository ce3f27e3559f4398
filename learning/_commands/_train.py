"""`fedjax-core train`: a run, its folder, and its report."""

import argparse
import contextlib
import copy
import json
import math
import re
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from fedjax_core import aggregators
from fedjax_core._util._files import check_folder, occupied, replacing
from fedjax_core._util._text import printable

from ... import learning
from .. import ClientMetrics, Model, Run
from .._runs._history import strict_json
from ..data import FederatedDataset
from . import _algorithm
from ._data import add_data_flags, in_terms_of_flags, load_data, partitioned
from ._flags import count, flag_name, positive, share

_DELTA = 1e-5
_PRIVATE_SPEC = "gaussian_fixed(clip=0.2)"
_SETTINGS = "settings.json"
# These leave the rounds that are done as they were. The checkpoint knows the data by its contents.
_MAY_CHANGE = {"rounds", "eval_every", "patience", "checkpoint_every", "tensorboard", "data"}
_MAY_CHANGE |= {"eval_clients", "personalize_epochs", "versions", "noise_multiplier"}
_TITLES = {
    "eval_clients": "On the test clients",
    "before_personalization": "On half of each test client, before fine-tuning",
    "after_personalization": "After fine-tuning on the other half",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_data_flags(parser)
    _algorithm.add_algorithm_flags(parser)
    flag = _algorithm.add_round_flags(parser, "fixes all randomness")
    flag("--eval-every", default=10, type=count(), help="rounds between tests (default: 10)")
    flag("--patience", type=count(), help="stop after so many tests without a lower loss")

    flag = parser.add_argument_group("after the last round").add_argument
    text = "report each test client's metrics, their mean and their worst decile"
    flag("--eval-clients", action="store_true", help=text)
    text = "fine-tune on half of each test client for so many epochs, and test on the rest"
    flag("--personalize-epochs", type=count(_algorithm.MAX_EPOCHS), help=text)

    flag = parser.add_argument_group("privacy").add_argument
    flag("--epsilon", type=positive, help="train privately, within this budget")
    flag("--delta", type=share, help=f"report epsilon at this delta (with --epsilon: {_DELTA})")

    flag = parser.add_argument_group("output").add_argument
    text = "a folder for logs, settings and checkpoints; repeat the command to resume"
    flag("--out", type=Path, metavar="DIR", help=text)
    flag("--allow-changes", action="store_true", help="resume even if the settings have changed")
    flag("--checkpoint-every", type=count(), help="rounds between saves (default: by the clock)")
    flag("--tensorboard", action="store_true", help="also log for TensorBoard")
    flag("--json", action="store_true", help="print the result as one JSON object")


def train(settings: argparse.Namespace) -> None:
    """Train a model with a federated algorithm, or resume its training."""
    started = time.perf_counter()
    for name in ("checkpoint_every", "tensorboard", "allow_changes"):
        if getattr(settings, name) and settings.out is None:
            raise ValueError(f"{flag_name(name)} needs --out.")
    if not (settings.patience or settings.epsilon):  # Either may end the run early.
        _algorithm.check_rounds(settings.rounds)
    has_default_rate = _algorithm.fill_algorithm_defaults(settings)
    data, test = load_data(settings)
    _algorithm.fill_cohort_size(settings)
    model = _algorithm.build_model(settings, data, test)
    test_clients = _test_clients(settings, test)
    with _claimed(settings.out) as saved:
        aggregator = _aggregator(settings, saved)
        if has_default_rate and not _has_usual_rate(saved):
            is_private = aggregator.is_private or settings.delta is not None
            data = _algorithm.fit_regression_rates(settings, data, is_private=is_private)
        process = _algorithm.process_builder(settings)(model, aggregator)
        if saved is not None and not settings.allow_changes:
            _check_same_command(saved, settings)
        # A folder with checkpoints is left alone until they prove to be this run's.
        if settings.out is not None and not _has_checkpoint(settings.out):
            _write_settings(settings)
        run = learning.simulate(
            process,
            data,
            rounds=settings.rounds,
            clients_per_round=settings.clients_per_round,
            sampling=settings.sampling,
            client_dropout=settings.client_dropout,
            seed=settings.seed,
            eval_data=test,
            eval_every=settings.eval_every,
            delta=settings.delta,
            target_epsilon=settings.epsilon,
            early_stopping=settings.patience and learning.EarlyStopping(patience=settings.patience),
            log_dir=settings.out,
            log_formats=("csv", "jsonl", "tensorboard")
            if settings.tensorboard
            else ("csv", "jsonl"),
            checkpoint_dir=settings.out,
            checkpoint_every=settings.checkpoint_every,
            allow_changes=settings.allow_changes,
            progress=not settings.json,
        )
        _write_settings(settings)
    weights = process.get_model_weights(run.state)
    by_client = _measure_clients(settings, model, weights, test_clients)
    if jax.process_index() == 0:
        _report(run, by_client, settings, time.perf_counter() - started)
    _check_finite(run, by_client)


def _has_usual_rate(saved: dict[str, Any] | None) -> bool:
    """Whether a saved run has one rate of 0.1, which was the first release's for regression too."""
    if saved is None or saved.get("intercept_lr") is not None:
        return False
    return (saved.get("client_lr") or saved.get("server_lr")) == 0.1


def _aggregator(
    settings: argparse.Namespace, saved: dict[str, Any] | None
) -> aggregators.AggregationFactory:
    """With --epsilon, it has the noise that spends the budget."""
    noise = None
    if settings.epsilon is not None:
        if settings.aggregator is None:
            settings.aggregator = _PRIVATE_SPEC
        settings.delta = settings.delta or _DELTA
        settings.sampling = settings.sampling or "poisson"
        budget = "epsilon", "delta", "rounds", "sampling", "clients", "clients_per_round"
        if saved is not None and all(saved.get(x) == getattr(settings, x) for x in budget):
            noise = saved["noise_multiplier"]  # Another release might find it a few bits away.
        else:
            noise = aggregators.calibrate_noise(
                epsilon=settings.epsilon,
                delta=settings.delta,
                sampling_rate=settings.clients_per_round / settings.clients,
                rounds=settings.rounds,
                sampling="fixed" if settings.sampling == "uniform" else "poisson",
                population=settings.clients,
            )
    factory = _algorithm.build_aggregator(settings, noise)
    settings.noise_multiplier = noise
    settings.aggregator_built = re.sub(" at 0x[0-9a-fA-F]+", "", repr(factory))
    return factory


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
    chosen = {k: v for k, v in vars(settings).items() if k not in ("out", "json", "allow_changes")}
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
    if not is_same_stack and "rounds" in changed and settings.epsilon is not None:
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


def _test_clients(settings: argparse.Namespace, test: FederatedDataset) -> FederatedDataset:
    """The test set as clients like those in training, if a flag needs them."""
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
    settings: argparse.Namespace, model: Model, weights: Any, test: FederatedDataset
) -> dict[str, ClientMetrics]:
    """The reports that were asked for, by their names in the JSON object."""
    reports = {}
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
    run: Run, by_client: dict[str, ClientMetrics], settings: argparse.Namespace, seconds: float
) -> None:
    last = run.history[-1]
    if not settings.json:
        test = last["eval"]
        accuracy = f"accuracy {test['accuracy']:.2%} and " if "accuracy" in test else ""
        print(
            f"Test {accuracy}loss {test['loss']:.4f} on {test['num_examples']} examples, after "
            f"{last['round']} rounds in {seconds:.1f} s."
        )
        if run.privacy is not None:
            print_lines(run.privacy)
        for name, metrics in by_client.items():
            print_lines(f"\n{_TITLES[name]}, {metrics!r}")
        return
    result = {
        "rounds": last["round"],
        "seconds": round(seconds, 3),
        "eval": last["eval"],
        "train": last["train"],
        "devices": jax.device_count(),
        "settings": _recorded(settings),
    }
    if run.privacy is not None:
        result.update(epsilon=last["epsilon"], delta=settings.delta, privacy=run.privacy)
    views = "pooled", "mean_over_clients", "worst_decile", "per_client"
    for name, metrics in by_client.items():
        result[name] = {view: getattr(metrics, view) for view in views}
    print(strict_json(result))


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
