"""Grids of runs: sweeps over settings and seeds, and aggregators compared under attack."""

from ._compare import compare
from ._comparison import Comparison
from ._label_flipping import flip_labels
from ._quick import compare_on_updates
from ._sweep import sweep
from ._sweep_results import Sweep

__all__ = ["Comparison", "Sweep", "compare", "compare_on_updates", "flip_labels", "sweep"]
