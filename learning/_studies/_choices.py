"""The rows and columns of a grid, from the objects and the texts that users give."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedjax_core._util._checks import MAX_SEED, check_integer
from fedjax_core._xla._digest import without_addresses
from fedjax_core.aggregators import AggregationFactory, attacks, from_spec
from fedjax_core.aggregators.attacks import Attack, Attackers

from .._attacks import TrainingAttack
from .._attacks._training_attack import needs_key, on_updates
from ..data import FederatedDataset
from ._attack_names import attack_named

DataAttack = Callable[[FederatedDataset, Attackers], FederatedDataset]
AggregatorChoice = AggregationFactory | str | Callable[..., AggregationFactory | str]
AttackChoice = Attack | TrainingAttack | DataAttack | str | None
AggregatorChoices = Mapping[Any, AggregatorChoice] | Iterable[AggregatorChoice] | AggregatorChoice
AttackChoices = Mapping[Any, AttackChoice] | Iterable[AttackChoice] | AttackChoice
AttackerChoice = Attackers | Iterable[int] | float

DEFAULT_AGGREGATORS = {
    "mean": "mean",
    "median": "median",
    "Multi-Krum": "multi_krum",
    "geometric median": "geometric_median",
    "private mean": "gaussian_fixed(noise_multiplier=3, clip=0.3)",
    "4-bit mean": "quantization(4) | mean",
    "top 5% mean": "top_k(0.05) | mean",
}
DEFAULT_ATTACKS = {
    "no attack": "none",
    "sign flip": "sign_flip",
    "IPM": "ipm(5)",
    "ALIE": "alie(1.5)",
    "all NaN": "nan",  # pandas would read the label "NaN" as a missing value.
    "label flip": "label_flip",
    "backdoor": "backdoor(boost=3)",
}
_BUILT = AggregationFactory, type
# These aggregate many times or hold all clients, which would slow every attack in their program.
_SLOW = (
    attacks.SearchingInnerProductManipulation,
    attacks.SearchingALittleIsEnough,
    attacks.MinMax,
    attacks.FangKrum,
)


class Column(NamedTuple):
    """One attack of a grid.

    Attributes:
      attack: Stands in front of the aggregator.
      poison: Changes the data set, for the whole run.
      training: Changes the clients' work.
      shares_program: Whether it is compiled together with the grid's other attacks.
      triggered: The data on which the accuracy is the attack's success, if it has such an aim.
    """

    label: str
    description: str
    attack: Attack = attacks.Unchanged()
    poison: DataAttack | None = None
    has_attackers: bool = True
    training: TrainingAttack | None = None
    shares_program: bool = True
    triggered: FederatedDataset | None = None

    def rounds(self, last: int) -> list[int]:
        """Those of a run in which the attackers act."""
        if not isinstance(self.attack, attacks.During):
            return list(range(1, last + 1))
        return list(itertools.takewhile(last.__ge__, self.attack.rounds))


def labelled_aggregators(choices: AggregatorChoices | None) -> dict[str, AggregatorChoice]:
    return dict(_labelled("aggregators", DEFAULT_AGGREGATORS, choices))


def factory_of(choice: Any, learning_rate: Any = None, **defaults: Any) -> AggregationFactory:
    """A spec gets the `defaults` that it leaves out."""
    if learning_rate is not None and callable(choice) and not isinstance(choice, _BUILT):
        choice = choice(learning_rate)
    if isinstance(choice, str):
        choice = from_spec(choice, **defaults)
    if not isinstance(choice, AggregationFactory):
        raise TypeError(
            "An aggregator must be a factory, such as MedianFactory(), or a spec, such as "
            f"'median', but got {choice!r}."
        )
    return choice


def columns_of(
    choices: AttackChoices, default: Mapping[str, str], train: FederatedDataset | None = None
) -> list[Column]:
    named = functools.cache(attack_named)  # Columns that name one attack share its branch.
    labelled = _labelled("attacks", default, choices)
    return [column_of(label, named(x, train) if isinstance(x, str) else x) for label, x in labelled]


def column_of(label: str, choice: Any) -> Column:
    if choice is None:
        return Column(label, "no attackers", has_attackers=False)
    if isinstance(choice, Attack):
        return Column(label, without_addresses(choice), choice, shares_program=_is_quick(choice))
    if isinstance(choice, TrainingAttack):
        attack = on_updates(choice)
        # A key in the state would change the noise that the aggregator draws under other attacks.
        shares = _is_quick(attack) and not needs_key(choice)
        return Column(label, _name_of(choice), attack, training=choice, shares_program=shares)
    if callable(choice) and not isinstance(choice, type):
        return Column(label, f"{_name_of(choice)}, on the data", poison=choice)
    raise TypeError(
        "An attack must be an object such as attacks.SignFlip() or learning.Backdoor(...), a name "
        f"such as 'sign_flip', None, or a function such as flip_labels, but got {choice!r}."
    )


def check_rounds(columns: list[Column], rounds: int) -> None:
    for column in columns:
        if not column.rounds(rounds):
            raise ValueError(
                f"The attack {column.label!r} would never act, as its first round comes after the "
                f"last of the {rounds} `rounds`."
            )


def _is_quick(attack: Attack) -> bool:
    return not isinstance(attack.attack if isinstance(attack, attacks.During) else attack, _SLOW)


def seeds_of(seeds: int | Iterable[int]) -> list[int]:
    """A count stands for so many seeds from 0."""
    if not isinstance(seeds, Iterable):
        return list(range(check_integer("seeds", seeds, 1, 10_000)))
    listed = [check_integer("seeds", seed, 0, MAX_SEED) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"`seeds` must be distinct, with none twice, and not empty: got {listed}.")
    return listed


def attackers_by_seed(
    choice: AttackerChoice, seeds: list[int], population: int, columns: list[Column]
) -> dict[int, np.ndarray]:
    """Their indices. A bare fraction is drawn anew for each seed."""
    if isinstance(choice, float | np.floating):
        chosen = {s: Attackers(fraction=choice, seed=s).indices(population) for s in seeds}
    else:
        chosen = dict.fromkeys(seeds, Attackers(choice).indices(population))
    count = len(chosen[seeds[0]])
    if any(column.has_attackers for column in columns) and not 0 < count < population:
        raise ValueError(
            f"An attack needs attackers and honest clients, but `attackers` picks {count} of "
            f"{population} clients. To compare without attacks, choose the attack 'none' alone."
        )
    return chosen


def likely_attackers(count: int, population: int, cohort: int, is_poisson: bool) -> int:
    """A bound for most rounds: two standard deviations above the mean, where a rule allows it."""
    rate, share = cohort / population, count / population
    if rate == 1:
        return count
    variance = count * rate * (1 - rate) * (1 if is_poisson else 1 - share)
    bound = min(count, math.ceil(count * rate + 2 * math.sqrt(variance)), (cohort - 3) // 2)
    return max(bound, math.ceil(count * rate))


def _labelled(name: str, default: Any, choices: Any) -> list[tuple[str, Any]]:
    choices = default if choices is None else choices
    if isinstance(choices, Mapping):
        pairs = [(str(label), choice) for label, choice in choices.items()]
    else:
        is_many = isinstance(choices, Iterable) and not isinstance(choices, str)
        pairs = [(_name_of(choice), choice) for choice in (choices if is_many else [choices])]
    labels = [label for label, _ in pairs]
    if not labels:
        raise ValueError(f"`{name}` must name at least one.")
    for label in labels:
        if labels.count(label) > 1:
            raise ValueError(f"Two of the {name} are labelled {label!r}. Give each its own label.")
    return pairs


def _name_of(choice: Any) -> str:
    if choice is None or isinstance(choice, str):
        return "none" if choice is None else choice
    if type(choice).__repr__ is object.__repr__:
        return type(choice).__name__
    return choice.__name__ if inspect.isfunction(choice) else without_addresses(choice)
