"""The random choices and the weights of one step."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np

from support.generated.ingredients import INGREDIENTS


@dataclasses.dataclass(frozen=True)
class Setting:
    """What all the steps of a program share."""

    ingredients: tuple[str, ...]
    rate: float  # at which a joint of a pattern gets one of them
    derivatives: int
    sums_in_float32: bool
    is_converted: bool = False  # the reference must not call mpjax
    in_reverse: bool = False  # whether a gradient is taken
    quantised: tuple[int, ...] = ()  # the layers of `wide` that a reference runs in fp8


class Draw:
    """Equal seeds give equal choices, however often JAX traces the step.

    Weights that are not in `weights` yet are added to it, so the first trace creates them. `data`
    is the program's input. It is exact, so it decides a mask or a branch alike in any precision.
    """

    def __init__(self, seed, weights, data, setting):
        self._random, self._weights, self._used = random.Random(seed), weights, 0
        self.numbers = np.random.RandomState(self._random.getrandbits(32))
        self.data, self.setting = data, setting
        self.log, self.readings = [], []

    def choice(self, *options, label=None):
        chosen = self._random.choice(options)
        self.log.append(f"{label}={chosen}" if label else str(chosen))
        return chosen

    def flag(self, label):
        if chosen := self._random.random() < 0.5:
            self.log.append(label)
        return chosen

    def joint(self, x, place):
        """`x`, perhaps after something that the author of a pass did not think of."""
        if self._random.random() >= self.setting.rate:
            return x
        return INGREDIENTS[self.choice(*self.setting.ingredients, label=f"at-{place}")](self, x)

    def closed(self, fn):
        """For a function that JAX traces apart: its first result takes up its second readers."""

        def with_readings(*args):
            outer, self.readings = self.readings, []
            leaves, treedef = jax.tree.flatten(fn(*args))
            readings, self.readings = self.readings, outer
            return treedef.unflatten([sum(readings, leaves[0]), *leaves[1:]])

        return with_readings

    def fixed(self, initial):
        """A weight with the given value."""
        if self._used == len(self._weights):
            self._weights.append(np.float32(initial))
        self._used += 1
        return jnp.asarray(self._weights[self._used - 1])

    def weight(self, shape, std):
        return self.fixed(std * self.numbers.randn(*shape))

    def matrix(self, size, gain=1.0):
        return self.weight((size, size), gain * size**-0.5)

    def bounded(self, shape):
        """A kernel that maps values within (-1, 1) to values within (-1, 1)."""
        values = self.numbers.randn(*shape)
        return self.fixed(values / np.abs(values).sum(tuple(range(len(shape) - 1))))

    def helper(self, fn):
        return jax.jit(self.closed(fn)) if self.flag("jitted") else fn

    def mapped(self, fn, *args):
        """`fn` on each example, with the examples along any axis of each argument."""
        axes = [self.choice(0, 1, 2, label="in_axis") for _ in args]
        out = self.choice(0, 0, 1, 2, label="out_axis")
        moved = [jnp.moveaxis(x, 0, axis) for x, axis in zip(args, axes, strict=True)]
        return jnp.moveaxis(jax.vmap(self.closed(fn), axes, out)(*moved), out, 0)
