"""The flags that choose a model, an algorithm, its optimizers and its rounds."""

import argparse
import decimal
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import optax

from fedjax_core import aggregators

from ... import learning
from .. import LearningProcess, Model, models
from ..data import FederatedDataset
from ..data._matching import partition_like
from ..models._paths import listing, paths_of
from . import _plugins, _privacy
from ._data import is_text, num_classes, row_shape, with_fitted
from ._flags import count, factor, fill_defaults, fraction, one_of, rate, seed, strength
from ._own_model import own_model

# Each option's own flags, with their defaults.
_MODELS: dict[str, dict[str, Any]] = {
    "mlp": {"hidden": [200, 200]},
    "linear": {},
    "logistic_regression": {},
    "linear_regression": {"intercept_lr": None},
    "cnn": {"hidden": [128]},
    "resnet": {},
    "char_lstm": {"hidden": [256, 256]},
}
_RATE = 0.1
_LOCAL_SGD = {"client_lr": _RATE, "client_lr_decay": 1.0, "client_momentum": 0.0, "epochs": 1}
_SPARSE_SGD = _LOCAL_SGD | {"sparse": None}
ALGORITHMS: dict[str, dict[str, Any]] = {
    "fed_avg": _SPARSE_SGD,
    "fed_prox": _SPARSE_SGD | {"proximal_strength": 0.01},
    "fed_sgd": {"sparse": None},
    "mime_lite": _LOCAL_SGD | {"client_momentum": 0.9},
    "scaffold": _LOCAL_SGD,
    "fed_nova": _SPARSE_SGD | {"effective_steps": None},
    "fed_dyn": _LOCAL_SGD | {"strength": 0.01},
    "fed_buff": _LOCAL_SGD | {"buffer_size": 10, "staleness_exponent": 0.5},
    "fed_per": _SPARSE_SGD,
    "fed_rep": _SPARSE_SGD | {"head_epochs": 1},
    "fed_recon": _SPARSE_SGD | {"reconstruction_lr": None, "reconstruction_epochs": 1},
    "ditto": _LOCAL_SGD | {"proximal_strength": 0.1, "personal_epochs": 1},
}
WITH_HEAD = "fed_per", "fed_rep", "fed_recon"
# These flags are keywords of the algorithms, under the same names.
_KEYWORDS = (
    *("epochs", "local_steps", "client_weighting", "proximal_strength", "effective_steps"),
    *("strength", "buffer_size", "head_epochs", "reconstruction_epochs", "personal_epochs"),
)
_ADAPTIVE = {"server_lr": 0.01, "server_momentum": 0.9, "server_b2": 0.99, "server_tau": 1e-3}
_SERVER_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"server_lr": 1.0},
    "momentum": {"server_lr": 1.0, "server_momentum": 0.9},
    "adam": _ADAPTIVE,
    "yogi": _ADAPTIVE,
    "adagrad": {"server_lr": 0.03, "server_momentum": 0.0, "server_tau": 1e-3},
}
CHOICES = {"model": _MODELS, "algorithm": ALGORITHMS, "server_optimizer": _SERVER_OPTIMIZERS}
_DEFAULT_COHORT = 10
MAX_EPOCHS, MAX_SEEDS, _MAX_ROUNDS = 10**5, 10**4, 10**8
_MAX_STEPS, _MAX_WIDTH = 10**7, 2**20
_MAX_GRAM_ROWS = 512


class _NamesOrReference(list[str]):
    """Choices that argparse lists by name, and that also admit FILE.py:NAME."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or _plugins.is_reference(str(name))


def _name_or_reference(names: dict[str, Any]) -> dict[str, Any]:
    return one_of(names) | {"choices": _NamesOrReference(names)}


def _table_rows(text: str) -> list[Any]:
    path, equals, rows = text.rpartition("=")
    if not (equals and rows.isdecimal()):
        raise argparse.ArgumentTypeError(f"must be PATH=ROWS, such as items=64, but got {text!r}.")
    return [path, count()(rows)]


def add_algorithm_flags(
    parser: argparse.ArgumentParser,
    *,
    default_model: str = "mlp",
    default_rate: str = "0.1",
    many_rates: bool = False,
    more_algorithms: Sequence[str] = (),
) -> None:
    """The two defaults are only shown in the help.

    `many_rates` makes the rates lists, and `more_algorithms` does that to --algorithm.
    """
    rates: dict[str, Any] = {"nargs": "+", "action": "extend"} if many_rates else {}
    decay = "multiplies that rate after each round (default: 1)"
    flag = parser.add_argument_group("model").add_argument
    text = (
        "a built-in model, or FILE.py:NAME for a learning.Model, a PyTorch or Flax module, or "
        "a function that makes one. The function gets the training set if it needs an "
        "argument, and no epsilon covers what it takes from that. PyTorch's generator and an "
        "argument rngs follow --seed, for which the file may run twice (default: "
        f"{default_model}; for text, char_lstm)"
    )
    flag("--model", **_name_or_reference(_MODELS), help=text)
    flag(
        "--hidden",
        type=count(_MAX_WIDTH),
        nargs="+",
        help=(
            f"the widths of the hidden layers, each at most {_MAX_WIDTH:,} (default: 200 200 for "
            "mlp, 128 for cnn, 256 256 for char_lstm)"
        ),
    )
    text = "treat the labels as numbers and not as classes, for a --model of your own"
    flag("--regression", action="store_true", help=text)

    flag = parser.add_argument_group("algorithm").add_argument
    names = _name_or_reference(dict.fromkeys([*ALGORITHMS, *more_algorithms]))
    names["nargs"] = "+" if more_algorithms else None
    flag(
        "--algorithm",
        default="fed_avg",
        **names,
        help=(
            "a built-in algorithm, or FILE.py:NAME for a function that is called as fed_avg is: "
            "with the model, both optimizers, and the keywords aggregator, batch_size and epochs. "
            "It also gets local_steps, client_weighting, local and example_privacy if you give "
            "their flags (default: fed_avg)"
        ),
    )
    text = (
        f"the learning rate of the clients' SGD (default: {default_rate}). For "
        "linear_regression the default is (1 - momentum) / (2 L), and at most 0.1, where L "
        "bounds the eigenvalues of x.T @ x / len(x) for any batch. In a private run of train "
        "or sweep, L is the number of features, which suits only standardized features"
    )
    flag("--client-lr", type=rate, **rates, help=text)
    flag(
        "--intercept-lr",
        type=rate,
        help=(
            "a separate rate for linear_regression's intercept (default: 0.1 if the other "
            "weights' rate is chosen for you, or else that rate)"
        ),
    )
    flag("--client-lr-decay", type=factor, help=decay)
    flag(
        "--client-momentum",
        type=fraction,
        help="the momentum of the clients' SGD (default: 0, or 0.9 in mime_lite)",
    )
    flag(
        "--batch-size",
        default=20,
        type=count(),
        help="examples in each step of a client (default: 20)",
    )
    flag(
        "--epochs",
        type=count(MAX_EPOCHS),
        help=f"a client's passes over its data in a round, at most {MAX_EPOCHS:,} (default: 1)",
    )
    flag(
        "--local-steps",
        type=count(_MAX_STEPS),
        help=(
            f"a client's steps in a round, at most {_MAX_STEPS:,} (default: as many as --epochs "
            "needs)"
        ),
    )
    flag(
        "--client-weighting",
        **one_of(["examples", "uniform"]),
        help=(
            "how much each client's update counts (default: examples, if the aggregator takes "
            "weights)"
        ),
    )
    text = "fed_prox's mu (default: 0.01), or ditto's lambda (default: 0.1)"
    flag("--proximal-strength", type=strength, help=text)
    flag("--effective-steps", type=rate, help="fed_nova's tau (default: the cohort's mean)")
    flag("--strength", type=rate, help="fed_dyn's alpha (default: 0.01)")
    flag("--buffer-size", type=count(), help="updates in a step of fed_buff (default: 10)")
    text = "fed_buff multiplies an update by (1 + age) to minus this (default: 0.5)"
    flag("--staleness-exponent", type=strength, help=text)
    text = (
        "embedding tables of which clients send only the rows that they touch, each with the "
        "most rows that one client touches (default: none)"
    )
    flag("--sparse", type=_table_rows, nargs="+", metavar="PATH=ROWS", help=text)

    flag = parser.add_argument_group("weights that stay on the clients").add_argument
    text = (
        "the paths or patterns of these weights (default: the last layer for fed_per, fed_rep "
        "and fed_recon, or else none)"
    )
    flag("--local", type=str, nargs="+", metavar="PATH", help=text)
    passes = count(MAX_EPOCHS)
    flag("--head-epochs", type=passes, help="fed_rep's passes for the head (default: 1)")
    flag(
        "--personal-epochs", type=passes, help="ditto's passes for the personal model (default: 1)"
    )
    flag(
        "--reconstruction-epochs",
        type=passes,
        help="fed_recon's passes to rebuild the local weights (default: 1)",
    )
    flag("--reconstruction-lr", type=rate, help="the rate of those passes (default: --client-lr)")

    flag = parser.add_argument_group("server optimizer").add_argument
    text = "as in Reddi et al.; the defaults of its settings are not tuned (default: sgd)"
    flag("--server-optimizer", default="sgd", **one_of(_SERVER_OPTIMIZERS), help=text)
    text = (
        "(default: 1; 0.01 for adam and yogi; 0.03 for adagrad). With fed_sgd the default is "
        "at most 0.1, and for linear_regression with sgd or momentum it is chosen as that of "
        "--client-lr is"
    )
    flag("--server-lr", type=rate, **rates, help=f"its learning rate {text}")
    flag("--server-lr-decay", type=factor, help=decay)
    flag("--server-momentum", type=fraction, help="its momentum, or b1 (default: 0.9; adagrad: 0)")
    flag("--server-b2", type=fraction, help="the decay of adam's and yogi's v (default: 0.99)")
    flag(
        "--server-tau",
        type=rate,
        help="the degree of adaptivity of adam, yogi and adagrad (default: 0.001)",
    )


def add_round_flags(parser: argparse.ArgumentParser, seed_text: str) -> Callable[..., Any]:
    """Gives the group's `add_argument`, for a command's own flags."""
    flag = parser.add_argument_group("rounds").add_argument
    flag(
        "--rounds",
        default=200,
        type=count(),
        help=(
            f"rounds of training; a command may run at most {_MAX_ROUNDS:,} over all its runs "
            "(default: 200)"
        ),
    )
    text = (
        f"the cohort size, or its mean under Poisson sampling (default: {_DEFAULT_COHORT}, or "
        "all if fewer)"
    )
    flag("--clients-per-round", type=count(), help=text)
    text = (
        "how cohorts are drawn (default: uniform; poisson with a private aggregator; "
        "min_separation with --min-separation, with correlated, local or distributed noise, "
        "and in a private run of fed_buff)"
    )
    kinds = one_of(["uniform", "poisson", "size_weighted", *_privacy.SAMPLERS])
    flag("--sampling", **kinds, help=text)
    text = "the chance that a sampled client does not report (default: 0)"
    flag("--client-dropout", default=0.0, type=fraction, help=text)
    text = (
        "a stack such as 'clipping(1) | mean', outermost first (default: mean). FILE.py:NAME "
        "names a factory, or a class or function that makes one, alone or as a stage. A stage "
        "takes numbers in brackets, and its argument inner gets what follows the bar. The "
        "command fills in its clients_per_round, total_rounds, min_separation, and the "
        "noise_multiplier of train's --epsilon."
        " Give a stage its own total_rounds if you may extend the run"
    )
    flag("--aggregator", type=str, metavar="SPEC", help=text)
    flag("--seed", default=0, type=seed, help=f"{seed_text} (default: 0)")
    return flag


def check_rounds(rounds: int, runs: int = 1) -> None:
    """Every round leaves a record in memory, so a command that is far too long could never end."""
    if rounds * runs > _MAX_ROUNDS:
        raise ValueError(
            f"A command may run at most {_MAX_ROUNDS:,} rounds in all, but this one has "
            f"{rounds * runs:,}. Lower --rounds."
        )


def fill_algorithm_defaults(settings: argparse.Namespace) -> bool:
    """Returns whether the rate that multiplies the gradients was left to its default."""
    if settings.epochs is not None and settings.local_steps is not None:
        raise ValueError("--local-steps takes the place of --epochs, so give only one of them.")
    _privacy.check_example_flags(settings)
    has_default_rate = getattr(settings, _gradient_rate(settings)) is None
    settings.server_lr_decay = settings.server_lr_decay or 1.0
    fill_defaults(settings, "algorithm", ALGORITHMS, otherwise=_LOCAL_SGD)
    fill_defaults(settings, "server_optimizer", _SERVER_OPTIMIZERS)
    if settings.algorithm == "fed_sgd" and has_default_rate:
        settings.server_lr = min(settings.server_lr, _RATE)
    return has_default_rate


def own_flags(algorithm: str) -> Iterable[str]:
    """Of the flags that not every algorithm takes, those of this one."""
    return ALGORITHMS.get(algorithm, _LOCAL_SGD)


def _gradient_rate(settings: argparse.Namespace) -> str:
    """FedSGD's clients send gradients, and its server takes the step."""
    return "server_lr" if settings.algorithm == "fed_sgd" else "client_lr"


def fill_cohort_size(settings: argparse.Namespace, default: int = _DEFAULT_COHORT) -> None:
    """To be called once the data is loaded."""
    if settings.clients_per_round is None:
        settings.clients_per_round = min(default, settings.clients)
    if settings.clients_per_round > settings.clients:
        raise ValueError(
            f"--clients-per-round is {settings.clients_per_round}, but --clients is only "
            f"{settings.clients}."
        )


def fit_regression_rates(
    settings: argparse.Namespace, train: FederatedDataset, *, is_private: bool = False
) -> FederatedDataset:
    """Sets rates at which least squares converges. Returns `train`, with that on its record.

    The labels play no part in whether a step overshoots. The intercept keeps the usual rate, since
    at the small rate that many correlated features need, it would never reach the labels' mean.
    """
    name = _gradient_rate(settings)
    is_adaptive = name == "server_lr" and settings.server_tau is not None
    if settings.model != "linear_regression" or is_adaptive:
        return train
    if is_private or settings.example_clip:
        # Standardized features have no eigenvalue above their number.
        curvature: float = math.prod(row_shape(train, "x"))
    else:
        curvature = _largest_curvature(train, settings.batch_size)
        train = with_fitted(train, "the default learning rate")
    # Along the steepest direction, a step then goes at most to the minimum. Two digits, rounded
    # down, are the same on every machine.
    step = (1 - (settings.client_momentum or 0)) / 2 / max(curvature, 1)
    rounded = float(decimal.Context(2, decimal.ROUND_DOWN).create_decimal(f"{step:.6g}"))
    setattr(settings, name, min(rounded, _RATE))
    settings.intercept_lr = settings.intercept_lr or _RATE
    return train


def _largest_curvature(train: FederatedDataset, batch_size: int) -> float:
    """A bound on the eigenvalues of `x.T @ x / len(x)`, for any batch that a client can draw."""
    largest = 0.0
    for x in np.split(train.columns["x"], np.cumsum(train.sizes)[:-1]):
        if not len(x):
            continue
        x, shortest = x.reshape(len(x), -1), len(x) % batch_size or batch_size
        squares = np.einsum("ij,ij->i", x, x, dtype=np.float64)
        bound = np.sort(squares)[-shortest:].mean()
        if not np.isfinite(bound):  # The run names such a client, and rejects its updates.
            continue
        if bound > largest and len(x) <= _MAX_GRAM_ROWS:  # This bound is often much lower.
            gram = np.matmul(x, x.T, dtype=np.float64)
            bound = min(bound, np.linalg.eigvalsh(gram)[-1] / shortest)
        largest = max(largest, float(bound))
    return largest


def build_model(
    settings: argparse.Namespace, train: FederatedDataset, test: FederatedDataset
) -> Model:
    settings.model = settings.model or ("char_lstm" if is_text(train) else "mlp")
    fill_defaults(settings, "model", _MODELS)
    if (call := built_in_model(settings, train, test)) is None:
        return own_model(settings, train)
    name, arguments, keywords = call
    return getattr(models, name)(*arguments, **keywords)


def built_in_model(
    settings: argparse.Namespace, train: FederatedDataset, test: FederatedDataset
) -> list[Any] | None:
    """The name in `models`, the arguments and the keywords, or `None` for a user's own model."""
    if (name := settings.model) not in _MODELS:
        return None
    if is_text(train) != (name == "char_lstm"):
        kind = "text" if is_text(train) else "not text"
        raise ValueError(f"--model {name} does not suit {settings.data}, which is {kind}.")
    shape = row_shape(train, "x")
    if name == "linear_regression":
        return [name, [shape, *row_shape(train, "y")[:1]], {}]
    if settings.regression:
        raise ValueError("--regression needs --model linear_regression, or a model of your own.")
    classes = num_classes(train, test)
    if name == "char_lstm":
        return [name, [classes], {"hidden": settings.hidden}]
    if name == "cnn":
        if len(settings.hidden) != 1:
            raise ValueError("--model cnn has one hidden layer, so --hidden takes one width.")
        return [name, [shape, classes], {"hidden": settings.hidden[0]}]
    widths = {} if settings.hidden is None else {"hidden": settings.hidden}
    return [name, [shape, classes], widths]


def aggregator_builder(settings: argparse.Namespace) -> _privacy.Builder:
    """Gives `build(noise)`, whose noise multiplier counts where the spec has none."""
    if settings.aggregator is None:
        settings.aggregator = "mean"
    named = _plugins.aggregator(settings.aggregator)
    defaults = {
        "clients_per_round": settings.buffer_size or settings.clients_per_round,
        "total_rounds": settings.rounds,
        "min_separation": _privacy.separation(settings),
    }

    def build(noise: float | None) -> aggregators.AggregationFactory:
        if isinstance(named, str):
            return aggregators.from_spec(named, noise_multiplier=noise, **defaults)
        return named

    return build


def process_builder(settings: argparse.Namespace) -> Callable[..., LearningProcess]:
    """Gives `build(model, aggregator, **rates)`, whose rates take the place of the flags'."""
    name = settings.algorithm
    function = "fed_avg" if name == "fed_per" else name
    algorithm = getattr(learning, function) if name in ALGORITHMS else _plugins.load_object(name)
    keywords = {key: x for key in _KEYWORDS if (x := getattr(settings, key)) is not None}
    if settings.sparse:
        keywords["sparse"] = dict(settings.sparse)
    if name == "fed_buff":
        keywords["staleness"] = lambda age: (1 + age) ** -settings.staleness_exponent
    if private := _privacy.example_privacy(settings):
        keywords["example_privacy"] = private

    def build(model: Model, aggregator: Any, **rates: float) -> LearningProcess:
        chosen = argparse.Namespace(**vars(settings) | rates)
        server = _server_optimizer(chosen)
        if name == "fed_sgd":
            optimizers = [_with_intercept_rate(server, chosen.server_lr, chosen)]
        else:
            optimizers = [client_optimizer(chosen, chosen.client_lr_decay), server]
        own = keywords | {"aggregator": aggregator, "batch_size": settings.batch_size}
        if settings.local or name in WITH_HEAD:
            own["local"] = settings.local or _last_layer(settings, model)
        if name == "fed_recon":
            own["reconstruction_optimizer"] = _sgd(settings.reconstruction_lr or chosen.client_lr)
        process = algorithm(model, *optimizers, **own)
        if not isinstance(process, LearningProcess):
            raise TypeError(
                f"--algorithm {name} must give a LearningProcess, as fed_avg does, but it gives a "
                f"{type(process).__name__}."
            )
        return process

    return build


def _last_layer(settings: argparse.Namespace, model: Model) -> str:
    if settings.model in ("resnet", "char_lstm"):
        return "head"
    if settings.model in ("mlp", "cnn"):
        return str(len(model._shapes) - 1)
    raise ValueError(
        f"--algorithm {settings.algorithm} needs --local, to say which weights of --model "
        f"{settings.model} stay on the clients. {listing(paths_of(model._shapes))}"
    )


def own_test_clients(
    settings: argparse.Namespace, train: FederatedDataset, test: FederatedDataset
) -> FederatedDataset:
    """The test set by client. After a partition, each is tested on its own mix of classes."""
    if settings.partition != "natural":
        labels = test._contents.columns["y"][:0]
        has_classes = labels.ndim == 1 and labels.dtype.kind in "biu"
        return partition_like(test, train, label="y" if has_classes else None, seed=settings.seed)
    if test.num_clients == 1 < train.num_clients:
        raise ValueError(
            "Each client is tested on examples of its own, but the test data is not divided by "
            "client. Give --test-data that is, or choose a --partition."
        )
    return test


def client_optimizer(
    settings: argparse.Namespace, decay: float = 1
) -> optax.GradientTransformation:
    """FedSGD has none, so its clients are fine-tuned at the default rate, or at its own."""
    first = settings.client_lr
    if first is None:
        first = _RATE if settings.intercept_lr is None else settings.server_lr
    optimizer = _sgd(_decayed(first, decay), settings.client_momentum)
    return _with_intercept_rate(optimizer, first, settings)


def _server_optimizer(settings: argparse.Namespace) -> optax.GradientTransformation:
    step = _decayed(settings.server_lr, settings.server_lr_decay)
    momentum, tau = settings.server_momentum, settings.server_tau
    match settings.server_optimizer:
        case "momentum":
            return learning.server_momentum(step, momentum)
        case "adam":
            return learning.server_adam(step, momentum, settings.server_b2, tau)
        case "yogi":
            return learning.server_yogi(step, momentum, settings.server_b2, tau)
        case "adagrad":
            return learning.server_adagrad(step, momentum, tau)
    return _sgd(step)


def _decayed(first: Any, decay: float) -> Any:
    """A number, or a schedule that does not depend on --rounds, so that a run can be extended."""
    return first if decay == 1 else lambda round: first * decay**round


def _sgd(step: Any, momentum: float | None = None) -> optax.GradientTransformation:
    make = functools.partial(optax.sgd, momentum=momentum or None)
    return learning.by_round(make, step) if callable(step) else make(step)


def _with_intercept_rate(
    optimizer: optax.GradientTransformation, first: Any, settings: argparse.Namespace
) -> optax.GradientTransformation:
    if settings.intercept_lr is None:
        return optimizer
    scale = optax.scale(settings.intercept_lr / first)
    return optax.chain(optimizer, optax.masked(scale, {"w": False, "b": True}))
