"""What the tables of cases are written in."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Sizes(NamedTuple):
    b: int  # batch
    t: int  # time, or height
    s: int  # width
    f: int  # features
    o: int  # output features
    h: int  # heads
    d: int  # features of a head
    v: int  # the axis of a vmap


# All are above 4, since shorter contractions may stay in fp32.
SIZES = {"different": Sizes(5, 7, 11, 12, 14, 6, 10, 9), "equal": Sizes(*[6] * 8)}


class Case(NamedTuple):
    build: Callable | None  # sizes -> a Linen layer; (sizes, rngs) -> an NNX layer
    call: Callable = lambda layer, x: layer(x)  # gives an array, or a tuple that begins with one
    axes: str = "btf"  # of x
    also: tuple = ()  # dtypes other than half that its matmuls may have


def pattern(*shape):
    """A fixed mask without symmetry, in which no row or column is empty."""
    mask = np.random.RandomState(3).rand(*shape) < 0.6
    return mask | (np.indices(shape).sum(0) % 3 == 0)


def noise(*shape):
    return np.float32(np.random.RandomState(4).randn(*shape))


def other(x, axis=1):
    """A second input, made from the first."""
    return jnp.flip(x, (axis, -1))


def lengths(x):
    return x.shape[1] - np.arange(len(x), dtype=np.int32) % 3


def scores_of(x):
    """A shape that broadcasts against the attention scores of `x`."""
    return len(x), 1, x.shape[1], x.shape[1]


def tokens(x):
    return np.random.RandomState(5).randint(0, 6, x.shape[:-1]).astype(np.int32)


def step(cell, x, pair=False):
    """One step of a recurrent cell, from a carry that is not zero."""
    carry = other(x, 0) / 2
    carry, y = cell((carry, -carry / 2) if pair else carry, x)
    return y, carry


def step_of_pair(cell, x):
    return step(cell, x, pair=True)


def decode(attention, x):
    return jnp.concatenate([attention(x[:, n : n + 1]) for n in range(2)], 1)
