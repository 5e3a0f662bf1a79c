"""Summaries of the magnitudes in a tensor: a few numbers, however large it is."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from mpjax._audit.interpreter import lock
from mpjax._dtypes import DType
from mpjax._engine.primitives.scaled import Quantizer


@functools.partial(jax.jit, static_argnums=1)
def summarise(values: jax.Array, stored: DType | Quantizer) -> jax.Array:
    """The input of `Magnitudes.add`, for values that are to be stored in that way."""
    sizes = jnp.abs(values).astype(jnp.float32)
    sizes = jnp.where(jnp.isfinite(sizes), sizes, 0)
    largest = sizes.max(initial=0)
    if isinstance(stored, Quantizer):
        vanishes = stored.rounded(sizes) == 0
    else:
        vanishes = sizes <= float(jnp.finfo(stored).smallest_subnormal) / 2
    counts = sizes > 0, (sizes > 0) & vanishes
    return jnp.stack([
        largest,
        sizes.min(initial=jnp.inf, where=sizes > 0),
        jnp.square(sizes / jnp.where(largest > 0, largest, 1)).sum(),  # scaled, not to overflow
        *(count.sum(dtype=jnp.float32) for count in counts),
    ])  # fmt: skip


@dataclasses.dataclass
class Magnitudes:
    """Accumulates over the runs of one operation. Zeros and non-finite values are set aside."""

    largest: float = 0.0
    smallest: float = math.inf
    sum_of_squares: float = 0.0
    nonzero: float = 0.0
    underflowing: float = 0.0

    def add(self, summary: jax.Array) -> None:
        largest, smallest, squares, nonzero, underflowing = summary.tolist()
        with lock:
            self.largest = max(self.largest, largest)
            self.smallest = min(self.smallest, smallest)
            self.sum_of_squares += squares * largest**2
            self.nonzero += nonzero
            self.underflowing += underflowing

    @property
    def typical(self) -> float:
        """The root mean square."""
        return math.sqrt(self.sum_of_squares / self.nonzero) if self.nonzero else 0.0
