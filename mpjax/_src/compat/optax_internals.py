"""The private names of optax that mpjax uses."""

from optax._src.transform import ScaleByRmsWithCountState

__all__ = ["ScaleByRmsWithCountState"]
