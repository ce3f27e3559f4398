"""Attacks on the clients' data and training. Those on updates alone are in `aggregators`."""

from ._backdoor import Backdoor
from ._label_flip import flip_labels
from ._patterns import pixel_pattern, value_pattern
from ._training_attack import TrainingAttack

__all__ = ["Backdoor", "TrainingAttack", "flip_labels", "pixel_pattern", "value_pattern"]
