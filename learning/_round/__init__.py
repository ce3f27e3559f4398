"""One round of learning: its parts, how `compose` joins them, and local training."""
