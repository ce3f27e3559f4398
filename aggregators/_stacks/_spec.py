"""Builds a stack of factories from a line of text. Nothing in the text is ever evaluated.

chain    = stage {"|" stage}
stage    = name ["(" [argument {"," argument}] ")"]
argument = [name "="] (number | "true" | "false" | word | list | chain)
list     = "[" [number {"," number}] "]"
"""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

from .. import _compression as compression
from .. import _robust as robust
from .. import privacy
from .._bounds import clipping_factory, zeroing_factory
from .._factory import AggregationFactory
from .._means import MeanFactory, SumFactory, UnweightedMeanFactory
from .._secure import SecureModularSumFactory, SecureSumFactory
from ..privacy import DifferentiallyPrivateFactory, PrivateQuantileEstimationProcess
from ._adapters import as_weighted_aggregator, concat_factory
from ._presets import (
    compression_aggregator,
    ddp_secure_aggregator,
    dp_aggregator,
    robust_aggregator,
    secure_aggregator,
)
from ._reservoir import UnweightedReservoirSamplingFactory


# A command fills in `total_rounds`. Under the name `rounds`, that would reach users' stages too.
@functools.lru_cache(maxsize=4, typed=True)
def _optimized_toeplitz(bands: int, total_rounds: int, error: Any = "mean") -> privacy.Toeplitz:
    return privacy.Toeplitz.optimized(total_rounds, bands, error=error)


@functools.lru_cache(maxsize=4, typed=True)
def _optimized_blt(
    buffers: int,
    total_rounds: int,
    min_separation: int | None = None,
    max_participations: int | None = None,
    error: Any = "max",
) -> privacy.BLT:
    return privacy.BLT.optimized(total_rounds, buffers, min_separation, max_participations, error)


_BUILT_IN: dict[str, Callable[..., Any]] = {
    "sum": SumFactory,
    "mean": MeanFactory,
    "unweighted_mean": UnweightedMeanFactory,
    "clipping": clipping_factory,
    "zeroing": zeroing_factory,
    "quantile": PrivateQuantileEstimationProcess.no_noise,
    "private_quantile": PrivateQuantileEstimationProcess.gaussian,
    "as_weighted": as_weighted_aggregator,
    "concat": concat_factory,
    "reservoir_sampling": UnweightedReservoirSamplingFactory,
    "secure_sum": SecureSumFactory,
    "secure_modular_sum": SecureModularSumFactory,
    "gaussian_fixed": DifferentiallyPrivateFactory.gaussian_fixed,
    "gaussian_adaptive": DifferentiallyPrivateFactory.gaussian_adaptive,
    "correlated": DifferentiallyPrivateFactory.correlated,
    "tree_aggregation": DifferentiallyPrivateFactory.tree_aggregation,
    "tree_adaptive": DifferentiallyPrivateFactory.tree_adaptive,
    "tree": privacy.Tree,
    "toeplitz": privacy.Toeplitz,
    "blt": privacy.BLT,
    "optimized_toeplitz": _optimized_toeplitz,
    "optimized_blt": _optimized_blt,
    "local_noise": privacy.local_factory,
    "distributed_noise": privacy.DistributedFactory,
    "deterministic_discretization": compression.DeterministicDiscretizationFactory,
    "stochastic_discretization": compression.StochasticDiscretizationFactory,
    "quantization": compression.UniformQuantizationFactory,
    "hadamard": compression.HadamardTransformFactory,
    "fourier": compression.DiscreteFourierTransformFactory,
    "top_k": compression.TopKFactory,
    "random_k": compression.RandomKFactory,
    "sign": compression.SignFactory,
    "error_feedback": compression.ErrorFeedbackFactory,
    "median": robust.MedianFactory,
    "trimmed_mean": robust.TrimmedMeanFactory,
    "mean_around_median": robust.MeanAroundMedianFactory,
    "krum": robust.KrumFactory,
    "multi_krum": robust.MultiKrumFactory,
    "bulyan": robust.BulyanFactory,
    "minimum_diameter": robust.MinimumDiameterFactory,
    "geometric_median": robust.GeometricMedianFactory,
    "centered_clipping": robust.CenteredClippingFactory,
    "caf": robust.CAFFactory,
    "dnc": robust.DnCFactory,
    "flame": robust.FLAMEFactory,
    "fools_gold": robust.FoolsGoldFactory,
    "monna": robust.MoNNAFactory,
    "smea": robust.SMEAFactory,
    "bucketing": robust.bucketing_factory,
    "nearest_neighbor_mixing": robust.nearest_neighbor_mixing_factory,
    "adaptive_robust_clipping": robust.adaptive_robust_clipping_factory,
    "client_momentum": robust.client_momentum_factory,
    "robust": robust_aggregator,
    "dp": dp_aggregator,
    "ddp_secure": ddp_secure_aggregator,
    "secure": secure_aggregator,
    "compression": compression_aggregator,
}
_builders = dict(_BUILT_IN)

# The parameter that gets what follows a `|`. Only a mean may do without: a compressor's own
# default is a sum, which would silently multiply a learning rate by the number of clients.
_OPTIONAL_INNER = "value_sum_factory"
_INNER = ("inner", "inner_agg_factory", "unweighted_aggregator", _OPTIONAL_INNER)
_MAX_LENGTH = 1000
_MAX_DEPTH = 16
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_FLAGS = {"true": True, "false": False, "True": True, "False": False}
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf\b)")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|{_NAME.pattern}|\S")


class _Stage(NamedTuple):
    """An argument is a number, a tuple of numbers, a flag or a stage, which may be a word."""

    name: str
    positional: list[Any]
    keywords: dict[str, Any]
    inner: "_Stage | None"  # What follows its `|`.


def from_spec(spec: str, /, **defaults: Any) -> AggregationFactory:
    """The stack that a text such as `"zeroing(10) | clipping(1) | mean"` names, outermost first.

    A stage takes the arguments of the factory that it names, by position or keyword: numbers,
    lists of numbers, `true`, `false`, other stages, or a bare word where the default is a string.
    The text is parsed and never evaluated. It may have 1,000 characters and nest 16 stages deep.
    Any mistake in it raises a one-line `ValueError`.

    What follows a `|` is a stage's inner factory, which for a mean is its sum of values. These are
    the built-in stages:

    - Sums and samples come last: `sum`, `secure_sum`, `secure_modular_sum` and
      `reservoir_sampling`.
    - `mean` and `unweighted_mean` come last, or before a sum.
    - The ready-made stacks come last: `robust`, `compression`, `secure`, `dp` and `ddp_secure`.
    - Private mechanisms come last: `gaussian_fixed`, `gaussian_adaptive`, `correlated`,
      `tree_aggregation`, `tree_adaptive` and `distributed_noise`.
    - Robust rules come last: `median`, `trimmed_mean`, `mean_around_median`, `krum`, `multi_krum`,
      `bulyan`, `minimum_diameter`, `geometric_median`, `centered_clipping`, `monna`, `smea`, `caf`,
      `dnc`, `flame` and `fools_gold`.
    - These wrap what follows: `clipping`, `zeroing`, `concat`, `as_weighted`, `local_noise`,
      `bucketing`, `nearest_neighbor_mixing`, `adaptive_robust_clipping` and `client_momentum`.
    - So do the compressors: `quantization`, `sign`, `top_k`, `random_k`, `hadamard`, `fourier`,
      `error_feedback`, `deterministic_discretization` and `stochastic_discretization`.
    - An adaptive bound is an argument. `quantile` and `private_quantile` stand for `no_noise` and
      `gaussian` of `PrivateQuantileEstimationProcess`.
    - A strategy is the first argument of `correlated`: `tree`, `toeplitz`, `blt`,
      `optimized_toeplitz(bands, total_rounds, error=mean)` or
      `optimized_blt(buffers, total_rounds, min_separation, max_participations, error=max)`.

    The default `clients_per_round` also fills `expected_clients_per_round`. The commands and
    `compare` give that default, and also `total_rounds` and their sampler's `min_separation`.

    Args:
      spec: The text.
      **defaults: Arguments for each stage that takes them, where the text leaves them out, such
        as `clients_per_round=50`. One that is `None` is ignored.
    """
    stage = _parse(spec)
    known = {name for builder in _builders.values() for name in _Parameters.of(builder).settings}
    for name in defaults.keys() - known:
        raise TypeError(f"No stage takes the default `{name}`. {_suggest(name, known)}")
    defaults.setdefault("expected_clients_per_round", defaults.get("clients_per_round"))
    return _build_factory(stage, {k: v for k, v in defaults.items() if v is not None})


def register_spec(name: str, builder: Callable[..., Any]) -> None:
    """Lets specs use `name` for `builder`, a function or class that makes a factory.

    If it has a parameter `inner` or `inner_agg_factory`, that gets what follows its `|`. A stage's
    arguments fill the others. Registering a name again replaces it, unless it is built in.
    """
    if not isinstance(name, str) or not _is_stage_name(name):
        raise ValueError(f"`name` must be a word such as 'my_rule', but got {name!r}.")
    if name in _BUILT_IN:
        raise ValueError(f"`{name}` is built in. Choose another name.")
    if not callable(builder):
        raise TypeError(f"`builder` must be a function or class, but got {builder!r}.")
    kinds = {p.kind for p in inspect.signature(builder).parameters.values()}
    if kinds - {inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY}:
        raise TypeError("`builder` must name each of its parameters, with no `/`, *args or **kw.")
    _builders[name] = builder


class _Parameters(NamedTuple):
    inner: str | None
    settings: dict[str, inspect.Parameter]

    @classmethod
    def of(cls, builder: Callable[..., Any]) -> "_Parameters":
        parameters = inspect.signature(builder).parameters
        inner = next((name for name in _INNER if name in parameters), None)
        return cls(inner, {name: p for name, p in parameters.items() if name != inner})


def _build_factory(stage: _Stage, defaults: dict[str, Any]) -> AggregationFactory:
    built = _build(stage, defaults)
    if isinstance(built, privacy.Strategy):
        raise ValueError(
            f"`{stage.name}` makes a strategy. Pass it as an argument, as in "
            f"correlated({stage.name}(...), clip=1)."
        )
    if not isinstance(built, AggregationFactory):
        raise ValueError(
            f"`{stage.name}` makes no aggregation factory. If it estimates a bound, pass it as "
            f"an argument, as in clipping({stage.name}(...)) | mean."
        )
    return built


def _build(stage: _Stage, defaults: dict[str, Any]) -> Any:
    name = stage.name
    if name not in _builders:
        raise ValueError(f"Unknown stage `{name}`. {_suggest(name, _builders)}")
    inner, settings = _Parameters.of(_builders[name])
    given = _arguments(stage, settings)
    arguments = {key: value for key, value in defaults.items() if key in settings}
    for key, value in given.items():
        if isinstance(value, _Stage):
            is_word = isinstance(settings[key].default, str) and not any(value[1:])
            value = value.name if is_word else _build(value, defaults)
        arguments[key] = value
    missing = [k for k, p in settings.items() if p.default is p.empty and k not in arguments]
    if missing:
        raise ValueError(f"`{name}` needs {', '.join(f'`{key}`' for key in missing)}.")
    if stage.inner is not None:
        if inner is None:
            raise ValueError(f"`{name}` must come last, but `{stage.inner.name}` follows it.")
        arguments[inner] = _build_factory(stage.inner, defaults)
    elif inner not in (None, _OPTIONAL_INNER):
        raise ValueError(f"`{name}` wraps another stage. End the spec with one, such as `| mean`.")
    try:
        return _builders[name](**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"In `{name}`: {' '.join(str(error).split())}") from error


def _arguments(stage: _Stage, settings: dict[str, inspect.Parameter]) -> dict[str, Any]:
    """The stage's own arguments, by name."""
    places = [key for key, p in settings.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(stage.positional) > len(places):
        raise ValueError(
            f"`{stage.name}` takes ({', '.join(places)}) by position, "
            f"but got {len(stage.positional)} such."
        )
    given = dict(zip(places, stage.positional, strict=False))
    for key in stage.keywords:
        if key not in settings:
            raise ValueError(f"`{stage.name}` takes no `{key}`. {_suggest(key, settings)}")
        if key in given:
            raise ValueError(f"`{stage.name}` is given `{key}` twice.")
    return given | stage.keywords


def _suggest(word: str, choices: Collection[str]) -> str:
    near = difflib.get_close_matches(word.lower(), choices)
    near += [c for c in sorted(choices) if len(word) > 2 and word.lower() in c and c not in near]
    if near:
        return f"Did you mean {' or '.join(f'`{choice}`' for choice in near)}?"
    return f"The choices are: {', '.join(sorted(choices)) or 'none'}."


def _parse(spec: str) -> _Stage:
    if not isinstance(spec, str):
        raise TypeError(f"A spec must be a string, such as 'clipping(1) | mean', but got {spec!r}.")
    if len(spec) > _MAX_LENGTH:
        raise ValueError(f"A spec may have {_MAX_LENGTH:,} characters, but got {len(spec):,}.")
    reader = _Reader(spec)
    stage = reader.chain(depth=1)
    if reader.peek():
        reader.fail("`|` or the end")
    return stage


def _is_stage_name(word: str) -> bool:
    return bool(_NAME.fullmatch(word)) and word not in _FLAGS and not _NUMBER.fullmatch(word)


class _Reader:
    def __init__(self, spec: str) -> None:
        self._tokens = list(_TOKEN.finditer(spec))

    def peek(self, ahead: int = 0) -> str:
        return self._tokens[ahead][0] if ahead < len(self._tokens) else ""

    def fail(self, expected: str) -> NoReturn:
        if not self._tokens:
            raise ValueError(f"The spec ends where {expected} should follow.")
        column = self._tokens[0].start() + 1
        raise ValueError(f"The spec has {self.peek()!r} at column {column}: expected {expected}.")

    def _take(self) -> str:
        return self._tokens.pop(0)[0]

    def _skip(self, symbol: str) -> bool:
        return self.peek() == symbol and bool(self._take())

    def chain(self, depth: int) -> _Stage:
        if not _is_stage_name(self.peek()):
            self.fail("the name of a stage")
        if depth > _MAX_DEPTH:
            raise ValueError(f"A spec may nest {_MAX_DEPTH} stages deep, by `|` or as arguments.")
        stage = _Stage(self._take(), [], {}, None)
        if self._skip("("):
            while not self._skip(")"):
                self._argument(stage, depth)
                if self.peek() != ")" and not self._skip(","):
                    self.fail("`,` or `)`")
        return stage._replace(inner=self.chain(depth + 1)) if self._skip("|") else stage

    def _argument(self, stage: _Stage, depth: int) -> None:
        if _NAME.fullmatch(self.peek()) and self.peek(1) == "=":
            keyword, _ = self._take(), self._take()
            if keyword in stage.keywords:
                raise ValueError(f"`{stage.name}` is given `{keyword}` twice.")
            stage.keywords[keyword] = self._value(depth)
        elif stage.keywords:
            self.fail("`name=value`, as after any keyword")
        else:
            stage.positional.append(self._value(depth))

    def _value(self, depth: int) -> Any:
        token = self.peek()
        if token in _FLAGS:
            return _FLAGS[self._take()]
        if self._skip("["):
            numbers = []
            while not self._skip("]"):
                if not _NUMBER.fullmatch(self.peek()):
                    self.fail("a number or `]`")
                numbers.append(float(self._take()))
                if self.peek() != "]" and not self._skip(","):
                    self.fail("`,` or `]`")
            return tuple(numbers)
        if _INTEGER.fullmatch(token):
            if not -(2**63) <= int(token) < 2**63:
                self.fail("an integer of at most 64 bits")
            return int(self._take())
        if _NUMBER.fullmatch(token):
            return float(self._take())
        if not _is_stage_name(token):
            self.fail("a number, true, false or a stage")
        return self.chain(depth + 1)
