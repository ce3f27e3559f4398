"""The flags that end a run with a report on each test client."""

import argparse
import copy
from typing import Any

from .._evaluation import ClientMetrics, evaluate_clients, evaluate_personalization
from ..data import FederatedDataset
from ..models._model import Model
from ._algorithm import fine_tuning_optimizer
from ._data import in_terms_of_flags, partitioned
from ._flags import COUNT, flag_group

_TITLES = {
    "eval_clients": "On the test clients",
    "before_personalization": "On half of each test client, before fine-tuning",
    "after_personalization": "After fine-tuning on the other half",
}


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    flag = flag_group(parser, "after the last round")
    text = "report each test client's metrics, their mean and their worst decile"
    flag("--eval-clients", False, text, action="store_true")
    text = "fine-tune on half of each test client for so many epochs, and test on the rest"
    flag("--personalize-epochs", None, text, **COUNT)


def clients_to_test(settings: argparse.Namespace, test: FederatedDataset) -> FederatedDataset:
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


def measure_clients(
    settings: argparse.Namespace, model: Model, weights: Any, test: FederatedDataset
) -> dict[str, ClientMetrics]:
    """The reports that were asked for, by their names in the JSON object."""
    reports = {}
    if settings.eval_clients:
        reports["eval_clients"] = evaluate_clients(model, weights, test, seed=settings.seed)
    if settings.personalize_epochs:
        tuned = evaluate_personalization(
            model,
            weights,
            test,
            fine_tuning_optimizer(settings),
            batch_size=settings.batch_size,
            epochs=settings.personalize_epochs,
            seed=settings.seed,
        )
        reports.update(before_personalization=tuned.before, after_personalization=tuned.after)
    return reports


def as_json(reports: dict[str, ClientMetrics]) -> dict[str, Any]:
    views = "pooled", "mean_over_clients", "worst_decile", "per_client"
    return {name: {view: getattr(x, view) for view in views} for name, x in reports.items()}


def as_text(reports: dict[str, ClientMetrics]) -> str:
    return "".join(f"\n\n{_TITLES[name]}, {metrics!r}" for name, metrics in reports.items())
