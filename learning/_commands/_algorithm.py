"""The flags that choose a model, an algorithm and its optimizers."""

import argparse
import functools
from typing import Any

import optax

from fedjax_core.aggregators import AggregationFactory

from .. import _algorithms as algorithms
from .. import models
from .._algorithms._fed_avg import fed_avg
from .._round._compose import LearningProcess
from .._round._schedules import by_round
from ..data import FederatedDataset
from ..models._model import Model
from ._data import is_text, num_classes
from ._flags import COUNT, FACTOR, FRACTION, RATE, flag_group, one_of, settle

# Each option's own flags, with their defaults.
_MODELS: dict[str, dict[str, Any]] = {
    "mlp": {"hidden": [200, 200]},
    "linear": {},
    "logistic_regression": {},
    "linear_regression": {},
    "cnn": {"hidden": [128]},
    "resnet": {},
    "char_lstm": {"hidden": [256, 256]},
}
_LOCAL_SGD = {"client_lr": 0.1, "client_lr_decay": 1.0, "client_momentum": 0.0, "epochs": 1}
_ALGORITHMS: dict[str, dict[str, Any]] = {
    "fed_avg": _LOCAL_SGD,
    "fed_prox": _LOCAL_SGD | {"proximal_strength": 0.01},
    "fed_sgd": {},
    "mime_lite": _LOCAL_SGD | {"client_momentum": 0.9},
    "scaffold": _LOCAL_SGD,
    "fed_nova": _LOCAL_SGD | {"effective_steps": None},
}
_ADAPTIVE = {"server_lr": 0.01, "server_momentum": 0.9, "server_b2": 0.99, "server_tau": 1e-3}
_SERVER_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"server_lr": 1.0},
    "momentum": {"server_lr": 1.0, "server_momentum": 0.9},
    "adam": _ADAPTIVE,
    "yogi": _ADAPTIVE,
    "adagrad": {"server_lr": 0.03, "server_momentum": 0.0, "server_tau": 1e-3},
}
_FED_SGD_RATE = 0.1  # Its update is a gradient, and not a step that clients have scaled.


def add_algorithm_flags(
    parser: argparse.ArgumentParser,
    *,
    default_model: str = "mlp",
    default_rate: str = "0.1",
    many_rates: bool = False,
) -> None:
    """The two defaults are only shown in the help. `many_rates` makes the rates lists."""
    rate = RATE | {"nargs": "+", "action": "extend"} if many_rates else RATE
    decay = "multiplies that rate after each round (default: 1)"
    flag = flag_group(parser, "model")
    flag(
        "--model",
        None,
        f"what to train (default: {default_model}; for text, char_lstm)",
        **one_of(_MODELS),
    )
    flag("--hidden", None, "the widths of its hidden layers", nargs="+", **COUNT)

    flag = flag_group(parser, "algorithm")
    flag("--algorithm", "fed_avg", "the federated algorithm", **one_of(_ALGORITHMS))
    flag("--client-lr", None, f"the clients' SGD learning rate (default: {default_rate})", **rate)
    flag("--client-lr-decay", None, decay, **FACTOR)
    flag("--client-momentum", None, "its momentum (default: 0, or 0.9 in mime_lite)", **FRACTION)
    flag("--batch-size", 20, "examples a client step", **COUNT)
    flag("--epochs", None, "passes over a client's examples in a round (default: 1)", **COUNT)
    flag("--local-steps", None, "a fixed number of client steps, in place of --epochs", **COUNT)
    flag("--client-weighting", None, "in the aggregate", **one_of(["examples", "uniform"]))
    flag("--proximal-strength", None, "fed_prox's mu (default: 0.01)", type=float, metavar="X")
    flag("--effective-steps", None, "fed_nova's tau (default: the cohort's mean)", **RATE)

    flag = flag_group(parser, "server optimizer")
    flag("--server-optimizer", "sgd", "as in Reddi et al.", **one_of(_SERVER_OPTIMIZERS))
    rates = "1; 0.01 for adam and yogi; 0.03 for adagrad; at most 0.1 with fed_sgd"
    flag("--server-lr", None, f"its learning rate (default: {rates})", **rate)
    flag("--server-lr-decay", None, decay, **FACTOR)
    flag("--server-momentum", None, "its momentum, or b1 (default: 0.9; adagrad: 0)", **FRACTION)
    flag("--server-b2", None, "the decay of adam's and yogi's v (default: 0.99)", **FRACTION)
    flag("--server-tau", None, "the degree of adaptivity (default: 0.001)", **RATE)


def settle_algorithm(settings: argparse.Namespace) -> None:
    """Fills in the defaults that depend on other flags."""
    if settings.epochs is not None and settings.local_steps is not None:
        raise ValueError("--local-steps takes the place of --epochs, so give only one of them.")
    settings.server_lr_decay = settings.server_lr_decay or 1.0
    has_own_rate = settings.server_lr is not None
    settle(settings, "algorithm", _ALGORITHMS)
    settle(settings, "server_optimizer", _SERVER_OPTIMIZERS)
    if settings.algorithm == "fed_sgd" and not has_own_rate:
        settings.server_lr = min(settings.server_lr, _FED_SGD_RATE)


def build_model(
    settings: argparse.Namespace, train: FederatedDataset, test: FederatedDataset
) -> Model:
    settings.model = name = settings.model or ("char_lstm" if is_text(train) else "mlp")
    settle(settings, "model", _MODELS)
    if is_text(train) != (name == "char_lstm"):
        kind = "text" if is_text(train) else "not text"
        raise ValueError(f"--model {name} does not suit {settings.data}, which is {kind}.")
    shape, outputs = (train._contents.columns[column][:0].shape[1:] for column in "xy")
    if name == "linear_regression":
        return models.linear_regression(shape, *outputs[:1])
    classes = num_classes(train, test)
    if name == "char_lstm":
        return models.char_lstm(classes, hidden=settings.hidden)
    if name == "cnn":
        if len(settings.hidden) != 1:
            raise ValueError("--model cnn has one hidden layer, so --hidden takes one width.")
        return models.cnn(shape, classes, hidden=settings.hidden[0])
    widths = {} if settings.hidden is None else {"hidden": settings.hidden}
    return getattr(models, name)(shape, classes, **widths)


def build_process(
    settings: argparse.Namespace, model: Model, aggregator: AggregationFactory
) -> LearningProcess:
    name = settings.algorithm
    optimizers = [_server_optimizer(settings)]
    if name != "fed_sgd":
        rate = _decayed(settings.client_lr, settings.client_lr_decay)
        optimizers.insert(0, _sgd(rate, settings.client_momentum))
    own = [setting for setting in _ALGORITHMS[name] if not setting.startswith("client_")]
    shared = "batch_size", "local_steps", "client_weighting"
    keywords = {setting: getattr(settings, setting) for setting in (*own, *shared)}
    build = fed_avg if name == "fed_avg" else getattr(algorithms, name)
    return build(model, *optimizers, aggregator=aggregator, **keywords)


def fine_tuning_optimizer(settings: argparse.Namespace) -> optax.GradientTransformation:
    """The clients' optimizer of the first round. FedSGD has none, and gets the default."""
    return _sgd(settings.client_lr or _LOCAL_SGD["client_lr"], settings.client_momentum)


def _decayed(rate: Any, decay: float) -> Any:
    """A number, or a schedule that does not depend on --rounds, so that a run can be extended."""
    return rate if decay == 1 else lambda round: rate * decay**round


def _sgd(rate: Any, momentum: float | None = None) -> optax.GradientTransformation:
    make = functools.partial(optax.sgd, momentum=momentum or None)
    return by_round(make, rate) if callable(rate) else make(rate)


def _server_optimizer(settings: argparse.Namespace) -> optax.GradientTransformation:
    rate = _decayed(settings.server_lr, settings.server_lr_decay)
    momentum, tau = settings.server_momentum, settings.server_tau
    match settings.server_optimizer:
        case "momentum":
            return algorithms.server_momentum(rate, momentum)
        case "adam":
            return algorithms.server_adam(rate, momentum, settings.server_b2, tau)
        case "yogi":
            return algorithms.server_yogi(rate, momentum, settings.server_b2, tau)
        case "adagrad":
            return algorithms.server_adagrad(rate, momentum, tau)
    return _sgd(rate)
