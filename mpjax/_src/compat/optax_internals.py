"""The private names of optax that we use."""

from optax._src.transform import ScaleByRmsWithCountState

__all__ = ["ScaleByRmsWithCountState"]
