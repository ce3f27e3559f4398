"""Grids of runs: sweeps over settings and seeds, and aggregators compared under attack."""

from .._attacks import flip_labels
from ._compare import compare
from ._comparison import Comparison
from ._quick import compare_on_updates
from ._sweep import Sweep, sweep

__all__ = ["Comparison", "Sweep", "compare", "compare_on_updates", "flip_labels", "sweep"]
