"""The old place of `is_writer`."""

from ._checkpoints import is_writer as is_writer
