"""Computing a kernel's mask, and what only its values can tell: which faster mode it fits.

A trainer's mask is often an input of the step, and so just a dense array while tracing. Yet it is
nearly always causal, and often has nothing else but padding at the end.

So, except on a TPU and from `MIN_KEYS_TO_BRANCH` keys on, the step tests the whole batch's mask. If
it is causal, cuDNN runs in its causal mode. If all the rest is padding at the end of each example,
cuDNN gets lengths and no mask. Neither choice changes a result. The branch makes the host wait for
the GPU, and the step slower to compile. A window's length cannot be chosen at run time, so a window
that is computed from input positions stays a dense mask.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import primitives

from mpjax._src.attention import mask_tests, signature
from mpjax._src.attention.masking import MASKED, Masking, Parts, lossy_offset
from mpjax._src.attention.matching import MatchedAttention, Operand, Stage
from mpjax._src.attention.signature import KernelMask, Scores, Window
from mpjax._src.compat import jax_rules
from mpjax._src.ir.define import computed_as, to, with_tangent_p
from mpjax._src.util.dtypes import FLOAT32, DType

BesideScores: TypeAlias = Callable[[Operand], Array]

# With fewer keys a faster mode saves less than the wait for a branch's condition costs.
MIN_KEYS_TO_BRANCH = 512
_ADDING = frozenset({"add", "sub"})


class Rows(NamedTuple):
    """The kernel's mask, and what must be done around the kernel for rows that are masked whole."""

    mask: KernelMask
    when_empty: Scores = Scores.REPLACED
    # True for a row whose weight all goes to scores that a mask replaced.
    replaced: Array | None = None
    hidden: Array | None = None  # true for a key whose scores a mask replaces in every row
    # Pairs of a mask of rows that have no weights, and the result that the model gives for them.
    overrides: Sequence[tuple[Array, float]] = ()


def _all(masks: Sequence[Array]) -> Array:
    return functools.reduce(operator.and_, masks)


def from_parts(parts: Parts, window: Window, array: BesideScores, rank: int, keys: int) -> Rows:
    """The kernel's mask, from the conditions that the model's masks were split into."""

    def holds(x: Array, values: Sequence[float]) -> Array:
        matches = (x == jnp.asarray(value).astype(x.dtype) for value in values)
        return functools.reduce(operator.or_, matches, jnp.zeros_like(x, bool))

    tests = [holds(array(operand), values) for operand, values in parts.tests]
    ids = [array(operand).astype(jnp.int32) for operand in parts.segments or ()]
    if not tests and not ids:
        return Rows(KernelMask())
    per_row = [test for test in tests if test.shape[-1] == 1]
    per_key = [test for test in tests if test.shape[-1] != 1]
    by_head = any(math.prod(x.shape[-4:-2]) > 1 for x in ids + per_key)
    # With a mask that varies by head or by query, segment ids save nothing, so they join the mask.
    if ids and (by_head or any(x.shape[-2] > 1 for x in per_key)):
        ids, per_key = [], [*per_key, ids[0] == ids[1]]
    mask = KernelMask(_all(per_key) if per_key else None, *ids)
    if parts.sees_itself:
        return Rows(mask)
    kept = mask.kept()
    if kept and window.is_limited:
        kept.append(window.kept(rank, keys))
    empty = ~_all([*per_row, *([_all(kept).any(-1, keepdims=True)] if kept else [])])
    overrides = [] if parts.empty_gives is None else [(empty, parts.empty_gives)]
    return Rows(mask._replace(empty=empty), parts.when_empty, overrides=overrides)


def from_stages(
    attention: MatchedAttention, masking: Masking, array: BesideScores, rank: int, keys: int
) -> Rows:
    """Builds the kernel's mask by running the model's masks and biases on scores of zero."""
    stages, zeros = masking.stages, jnp.zeros((*[1] * (rank - 1), keys), FLOAT32)
    operands = [array(x.operand) if x.operand else jnp.ones((), x.dtype) for x in stages]
    operands = [x if stage.keeps_where else ~x for stage, x in zip(stages, operands, strict=True)]
    passes = [x for stage, x in zip(stages, operands, strict=True) if stage.name == "keep"]
    # As one operation, since JAX would hoist a mask's broadcast out of a scan, and so store it.
    steps = [stage._replace(operand=None, fill=None) for stage in stages]
    shift = functools.partial(_shifted, steps, attention.half if masking.has_bias else None)
    values = [lax.stop_gradient(x) for x in (zeros, *operands)]
    dense, first, top, has_scores, is_flat = computed_as(shift, shift(*values), *values)
    if masking.has_bias:
        linear = jax_rules.checkpointed(functools.partial(_with_same_derivative, steps))
        dense = with_tangent_p.bind(dense, linear(first, zeros, *operands))
    names, is_void = [stage.name for stage in stages], top == -jnp.inf
    mask, replaced, hidden = KernelMask(dense), None, None
    if _ADDING.intersection(names):
        mask = mask._replace(lost=has_scores & (abs(top) >= lossy_offset(stages)) & ~is_void)
    if passes:
        replaced = ~has_scores
        mask = mask._replace(empty=is_void | (replaced & is_flat))
        if masking.has_bias and _ADDING.intersection(names[names.index("keep") :]):
            # A bias added after the mask has a gradient even in a fully masked row, so the kernel
            # must compute that row, on all keys.
            is_seen = _all([zeros == 0, *passes]).any((-3, -2), keepdims=True)
            mask, hidden = mask._replace(empty=is_void), ~is_seen
    overrides = [] if all(map(_stays_finite, stages)) else [(is_void, math.nan)]
    if attention.where:
        overrides.append((~array(attention.where).any(-1, keepdims=True), 0))
    return Rows(mask, Scores.REPLACED, replaced, hidden, overrides)


def _shifted(
    stages: list[Stage], half: DType | None, offsets: Array, *operands: Array
) -> list[Array]:
    """Runs the stages, and shifts each row so that its largest entry is zero.

    The shift changes no weight, keeps the digits that matter when a bias is rounded to `half`, and
    leaves no row without a key. Returns that bias, or without `half` a boolean mask. Then, for each
    row: the index and value of its largest entry, whether a score survives there, and whether all
    its entries are equal.
    """
    passes = jnp.ones(offsets.shape, bool)
    for stage, operand in zip(stages, operands, strict=True):
        offsets = to(offsets, stage.dtype)
        if stage.name == "keep":
            offsets, passes = jnp.where(operand, offsets, stage.number), passes & operand
        elif stage.name == "scale":
            offsets *= stage.number
        elif stage.name != "cast":
            offsets = offsets + operand if stage.name == "add" else offsets - operand
    offsets = to(offsets, FLOAT32)
    top, first = offsets.max(-1, keepdims=True), offsets.argmax(-1, keepdims=True)
    # XLA may compute the offsets anew for each reader, and fuse a product with another sum. So no
    # entry need equal `top`, and the largest minus `top` need not be zero.
    best, filled = (
        offsets.max(-1, keepdims=True, initial=-jnp.inf, where=x) for x in (passes, ~passes)
    )
    has_scores = passes.any(-1, keepdims=True) & (best >= filled)
    is_top = offsets >= top
    shifted = jnp.where(is_top & (top < jnp.inf), 0, offsets - jnp.where(top == -jnp.inf, 0, top))
    dense = jnp.maximum(shifted, signature.lowest_bias(half)) if half else is_top
    return [dense, first, top, has_scores, offsets.min(-1, keepdims=True) >= top]


def _with_same_derivative(
    stages: list[Stage], first: Array, total: Array, *operands: Array
) -> Array:
    """An array with the derivative of the `_shifted` bias, which needs no bias as a residual.

    The shift is differentiated too, which removes the nonzero sum that a kernel's rounding leaves
    in a row's gradient. A bias with a large offset would multiply that sum.
    """
    for stage, operand in zip(stages, operands, strict=True):
        if stage.name in _ADDING:
            term = to(operand, FLOAT32)  # an infinite one would give NaNs, and trip `debug_nans`
            term = with_tangent_p.bind(
                jnp.nan_to_num(lax.stop_gradient(term), posinf=0, neginf=0), term
            )
            total = total + term if stage.name == "add" else total - term
        elif stage.name != "cast":
            total *= stage.number if stage.name == "scale" else operand.astype(FLOAT32)
    is_first = lax.broadcasted_iota(first.dtype, total.shape, total.ndim - 1) == first
    return total - (total * is_first.astype(FLOAT32)).sum(-1, keepdims=True)


def _stays_finite(stage: Stage) -> bool:
    return stage.name == "scale" or (stage.name == "keep" and math.isfinite(stage.number))


def with_modes(
    mask: KernelMask, window: Window, queries: int, keys: int, *, may_guess: bool, is_proved: bool
) -> tuple[KernelMask, Window]:
    """Adds `unwindowed` and `lengths` to a mask, and returns it with the window to try.

    Args:
      may_guess: whether the device's kernel gains from modes that are chosen at run time.
      is_proved: whether `window` is part of the mask. Otherwise `mask` alone decides.
    """
    if not (parts := mask.kept()):
        return mask, window
    rank, may_guess = parts[0].ndim, may_guess and keys >= MIN_KEYS_TO_BRANCH
    is_square = mask.dense is not None and mask.dense.shape[-2:] == (queries, keys) == (keys, keys)
    if may_guess and is_square and not window.is_limited:
        window, is_proved = Window(ahead=0), False
    near = window.kept(rank, keys) if window.is_limited else jnp.ones((1,) * rank, bool)
    bias = to(mask.dense, FLOAT32) if mask.dense is not None and mask.has_bias else None
    kept = _all(parts) if bias is None else ~(bias <= MASKED)
    if is_proved:
        kept &= near
    elif window.is_limited:
        outside = (kept & ~near).any(-1, keepdims=True)
        mask = mask._replace(unwindowed=outside if mask.empty is None else outside & ~mask.empty)
    if may_guess and (window.is_causal or not window.is_limited):
        own, position = (-4, -3, -2, -1), lax.broadcasted_iota(jnp.int32, kept.shape, rank - 1)
        lengths = jnp.where(kept, position + 1, 0).max(own, keepdims=True)
        misfits = [kept != near & (position < lengths), mask.empty, mask.lost]
        misfits += [] if bias is None else [kept & (bias != 0)]
        fits = _all([~x.any(own, keepdims=True) for x in misfits if x is not None])
        mask = mask._replace(lengths=jnp.where(fits, lengths, 0))
    found = {name: getattr(mask, name) for name in ("empty", "unwindowed", "lost", "lengths")}
    return mask._replace(
        **{
            k: primitives.name_p.bind(x, name=mask_tests.NAME)
            for k, x in found.items()
            if x is not None
        }
    ), window
