"""Loops whose number of steps is data."""

from .._xla._loops import NeedsStaticLoop, counted_loop, loop_style

__all__ = ["NeedsStaticLoop", "counted_loop", "loop_style"]
