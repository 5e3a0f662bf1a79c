"""What the attention primitives and kernels take.

    query      (*batch, queries, heads, group, features)
    key, value (*batch, keys, heads, features)
    logsumexp  (*batch, heads, group, queries)

`heads` counts the heads of the keys, and `group` the query heads that share each. The arrays of a
`KernelMask` are laid out as the scores are, (*batch, heads, group, queries, keys), and have the
size 1 wherever they do not vary.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mpjax._src.compat.jax_dtypes import format_of
from mpjax._src.fp16 import LossScale
from mpjax._src.ir.define import to
from mpjax._src.util.devices import Device
from mpjax._src.util.dtypes import FLOAT16, FLOAT32, DType

# A row with this logsumexp has weights of zero in a kernel's backward pass, and adds nothing.
LEFT_OUT = 2.0**41


def lowest_bias(half: DType) -> float:
    """The bias that masks a score. It is what JAX itself gives cuDNN for that."""
    return -(2.0**15 if format_of(half) == FLOAT16 else 2.0**41)


class Window(NamedTuple):
    """How many keys a query sees on either side of its own position. `None` is no limit."""

    behind: int | None = None
    ahead: int | None = None

    @property
    def is_causal(self) -> bool:
        return self.ahead == 0

    @property
    def is_limited(self) -> bool:
        return self != (None, None)

    def __and__(self, other: "Window") -> "Window":
        sides = ([n for n in pair if n is not None] for pair in zip(self, other, strict=True))
        return Window(*(min(limits, default=None) for limits in sides))

    def kept(self, rank: int, length: int) -> Array:
        """The window as a boolean mask of that rank, for as many queries as keys."""
        shape = *[1] * (rank - 2), length, length
        query, key = (lax.broadcasted_iota(jnp.int32, shape, rank - n) for n in (2, 1))
        behind, ahead = (length if limit is None else limit for limit in self)
        return (query - key <= behind) & (key - query <= ahead)


class Scores(enum.Enum):
    """What a mask does to the scores that it covers. It shows in a row that is covered whole."""

    REPLACED = enum.auto()  # by a constant
    LOST = enum.auto()  # beside a huge number: they count as zero, but keep their derivatives
    SHIFTED = enum.auto()  # by a number that leaves their digits


class KernelMask(NamedTuple):
    """The masks of a kernel call. A row keeps the keys that the window, `dense` and ids allow."""

    dense: Array | None = None  # boolean, or a half bias. It has an entry for each key
    query_ids: Array | None = None  # a query sees the keys whose int32 id is its own
    key_ids: Array | None = None
    # Three kinds of rows:
    empty: Array | None = None  # keep no key, and so attend to all. See `Attention.when_empty`
    unwindowed: Array | None = None  # ignore the window
    lost: Array | None = None  # have `Scores.LOST`. If there are unwindowed, these are among them

    @property
    def has_bias(self) -> bool:
        return self.dense is not None and self.dense.dtype != bool

    def kept(self) -> list[Array]:
        """The boolean masks that `dense` and the ids stand for."""
        found = []
        if self.query_ids is not None and self.key_ids is not None:
            found.append(self.query_ids == self.key_ids)
        if (dense := self.dense) is not None:  # so written, a NaN in a bias is no mask
            found.append(
                ~(to(dense, FLOAT32) <= lowest_bias(dense.dtype)) if self.has_bias else dense
            )
        return found


class Inputs(NamedTuple):
    query: Array
    key: Array
    value: Array
    mask: KernelMask


@dataclasses.dataclass(frozen=True)
class Attention:
    """The static parameter of the attention primitives."""

    scale: float
    window: Window
    when_empty: Scores = Scores.REPLACED
    device: Device | None = None  # that it was traced for
    given: tuple[str, ...] = ()  # the fields of the `KernelMask` that are operands
    loss_scale: LossScale = LossScale.ABSENT  # on the cotangent of a derivative

    def inputs(self, operands: Sequence[Array]) -> Inputs:
        """Groups the flat operands of a primitive."""
        query, key, value, *mask = operands
        return Inputs(query, key, value, KernelMask(**dict(zip(self.given, mask, strict=True))))


def for_each_query(rows: Array) -> Array:
    """Moves an array with a value for each row from the layout of the scores to the query's."""
    return jnp.moveaxis(rows, -2, -4)


def flattened(x: Array, batch_rank: int) -> Array:
    """A query, key or value as the kernels take it: (examples, length, heads, features)."""
    return x.reshape(math.prod(x.shape[:batch_rank]), x.shape[batch_rank], -1, x.shape[-1])


def flattened_mask(mask: Array, query_shape: Sequence[int], *, per_head: bool = False) -> Array:
    """A mask as (examples or 1, heads or 1, queries or 1, keys or 1)."""
    *batch, _, heads, group, _ = query_shape
    batch = batch if math.prod(mask.shape[:-4]) > 1 else [1] * len(batch)
    heads, group = (heads, group) if per_head or math.prod(mask.shape[-4:-2]) > 1 else (1, 1)
    mask = jnp.broadcast_to(mask, (*batch, heads, group, *mask.shape[-2:]))
    return mask.reshape(math.prod(batch), heads * group, *mask.shape[-2:])
