"""Byzantine attacks. Each wraps any factory: `SignFlip().wrap(MedianFactory(), attackers=0.2)`."""

from ._attack import Attack, During, Switch
from ._attackers import Attackers
from ._built_in import (
    ALittleIsEnough,
    Gaussian,
    InnerProductManipulation,
    Mimic,
    NaN,
    Scaling,
    SearchingALittleIsEnough,
    SearchingInnerProductManipulation,
    SignFlip,
    Unchanged,
)
from ._fang import FangKrum, FangTrimmedMean
from ._min_distance import MinMax, MinSum
from ._view import RoundView

__all__ = [
    "ALittleIsEnough",
    "Attack",
    "Attackers",
    "During",
    "FangKrum",
    "FangTrimmedMean",
    "Gaussian",
    "InnerProductManipulation",
    "Mimic",
    "MinMax",
    "MinSum",
    "NaN",
    "RoundView",
    "Scaling",
    "SearchingALittleIsEnough",
    "SearchingInnerProductManipulation",
    "SignFlip",
    "Switch",
    "Unchanged",
]
