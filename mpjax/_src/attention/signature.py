"""The operands and parameters of the attention primitives and kernels.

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
    """The bias that masks a score. It is the value that JAX itself passes to cuDNN for a mask."""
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
        """The window as a boolean mask of rank `rank`, for `length` queries and as many keys."""
        shape = *[1] * (rank - 2), length, length
        query, key = (lax.broadcasted_iota(jnp.int32, shape, rank - n) for n in (2, 1))
        behind, ahead = (length if limit is None else limit for limit in self)
        return (query - key <= behind) & (key - query <= ahead)


class Scores(enum.Enum):
    """What a mask does to the scores that it hides. This matters only in a fully masked row."""

    REPLACED = enum.auto()  # a constant replaces the scores
    LOST = enum.auto()  # a huge offset rounds the scores away, but they keep their derivatives
    SHIFTED = enum.auto()  # an offset is added that is small enough to preserve the scores


class KernelMask(NamedTuple):
    """The masks of a kernel call. A row keeps the keys that the window, `dense` and ids allow."""

    dense: Array | None = None  # boolean, or a half bias. It has an entry for each key
    query_ids: Array | None = None  # a query sees the keys whose int32 id is its own
    key_ids: Array | None = None
    # Each of these three masks marks a kind of row:
    # Rows that keep no key, and so attend to all keys. See `Attention.when_empty`.
    empty: Array | None = None
    # Rows that keep a key outside the window. If given, the window only says what a kernel may
    # skip: `dense` and the ids already mask all that it does in the other rows.
    unwindowed: Array | None = None
    lost: Array | None = None  # rows whose scores are `Scores.LOST`
    # For each example, an int32 n if all the above comes to "the first n keys, within the window",
    # and otherwise 0. If it is the only field, it is the mask.
    lengths: Array | None = None

    @property
    def has_bias(self) -> bool:
        return self.dense is not None and self.dense.dtype != bool

    def kept(self) -> list[Array]:
        """The boolean masks that `dense` and the ids stand for."""
        found = []
        if self.query_ids is not None and self.key_ids is not None:
            found.append(self.query_ids == self.key_ids)
        # The comparison is negated so that a NaN in a bias does not count as masked.
        if (dense := self.dense) is not None:
            found.append(
                ~(to(dense, FLOAT32) <= lowest_bias(dense.dtype)) if self.has_bias else dense
            )
        return found

    def near(self, window: Window, rank: int, length: int) -> list[Array]:
        """The boolean mask that a window stands for beside this mask, if it has any limit."""
        kept = [window.kept(rank, length)] if window.is_limited else []
        return kept if self.unwindowed is None else [x | self.unwindowed for x in kept]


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
    device: Device | None = None  # the device that the call was traced for
    given: tuple[str, ...] = ()  # the fields of the `KernelMask` that are operands
    loss_scale: LossScale = LossScale.ABSENT  # whether a derivative's cotangent has a loss scale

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
