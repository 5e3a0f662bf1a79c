"""Computing the arrays that a kernel takes in place of the model's masks and biases."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from mpjax._dtypes import FLOAT32
from mpjax._engine.jaxprs.attention.masking import MASKED, Masking, Parts, losing
from mpjax._engine.jaxprs.attention.reading import Operand, Reading, Stage
from mpjax._engine.primitives.attention.operands import KernelMask, Scores, Window, lowest_bias
from mpjax._engine.primitives.define import to

BesideScores: TypeAlias = Callable[[Operand], Array]

_ADDING = frozenset({"add", "sub"})


class Rows(NamedTuple):
    mask: KernelMask
    when_empty: Scores = Scores.REPLACED
    replaced: Array | None = None  # true for a row whose weights all lie on replaced scores
    hidden: Array | None = None  # true for a key whose scores are all replaced
    overrides: Sequence[tuple[Array, float]] = ()  # rows without weights, and what the model gives


def evaluate(
    attention: Reading, masking: Masking, array: BesideScores, rank: int, keys: int
) -> Rows:
    if masking.parts:
        return _of_parts(masking.parts, masking.window, array, rank, keys)
    return _of_stages(attention, masking, array, rank, keys)


def _all(masks: Sequence[Array]) -> Array:
    return functools.reduce(operator.and_, masks)


def _of_parts(parts: Parts, window: Window, array: BesideScores, rank: int, keys: int) -> Rows:
    def holds(x: Array, values: Sequence[float]) -> Array:
        matches = (x == jnp.asarray(value).astype(x.dtype) for value in values)
        return functools.reduce(operator.or_, matches, jnp.zeros_like(x, bool))

    tests = [holds(array(operand), values) for operand, values in parts.tests]
    ids = [array(operand).astype(jnp.int32) for operand in parts.segments or ()]
    if not tests and not ids:
        return Rows(KernelMask())
    of_rows = [test for test in tests if test.shape[-1] == 1]
    of_keys = [test for test in tests if test.shape[-1] != 1]
    by_head = any(math.prod(x.shape[-4:-2]) > 1 for x in ids + of_keys)
    if ids and (by_head or any(x.shape[-2] > 1 for x in of_keys)):  # then ids save nothing
        ids, of_keys = [], [*of_keys, ids[0] == ids[1]]
    mask = KernelMask(_all(of_keys) if of_keys else None, *ids)
    kept = mask.kept()
    if kept and window.is_limited:
        kept.append(window.kept(rank, keys))
    empty = ~_all([*of_rows, *([_all(kept).any(-1, keepdims=True)] if kept else [])])
    overrides = [] if parts.empty_gives is None else [(empty, parts.empty_gives)]
    return Rows(mask._replace(empty=empty), parts.when_empty, overrides=overrides)


def _of_stages(
    attention: Reading, masking: Masking, array: BesideScores, rank: int, keys: int
) -> Rows:
    """Does to scores of zero what the model does to its own.

    Each row is then shifted so that its largest entry is zero. That changes no weight, keeps the
    digits that matter when a bias is rounded, and leaves no row without a key. The shift is
    differentiated: it takes out of a row's gradient the sum that a kernel's rounding leaves there,
    which a bias with a large offset would multiply.
    """
    shape, digits = (*[1] * (rank - 1), keys), jnp.finfo(FLOAT32).nmant
    offsets, passes = jnp.zeros(shape, FLOAT32), jnp.ones(shape, bool)
    for stage in masking.stages:
        operand = array(stage.operand) if stage.operand else jnp.ones((), stage.dtype)
        offsets = to(offsets, stage.dtype)
        if stage.name == "keep":
            kept = operand if stage.keeps_where else ~operand
            offsets, passes = jnp.where(kept, offsets, stage.number), passes & kept
        elif stage.name == "scale":
            offsets *= stage.number
        elif stage.name != "cast":
            offsets = offsets + operand if stage.name == "add" else offsets - operand
        digits = min(digits, jnp.finfo(stage.dtype).nmant)
    offsets = to(offsets, FLOAT32)
    top = offsets.max(-1, keepdims=True)
    has_scores, is_void = (passes & (offsets == top)).any(-1, keepdims=True), top == -jnp.inf
    shifted = jnp.where(is_void, 0, offsets - jnp.where(is_void, 0, top))
    names = [stage.name for stage in masking.stages]
    mask, replaced, hidden = KernelMask(shifted == 0), None, None
    if masking.has_bias:
        mask = KernelMask(jnp.maximum(shifted, lowest_bias(attention.half)))
    if _ADDING.intersection(names):
        mask = mask._replace(lost=has_scores & (abs(top) >= losing(digits)) & ~is_void)
    if "keep" in names:
        replaced = ~has_scores
        is_even = replaced & (shifted == 0).all(-1, keepdims=True)
        mask = mask._replace(empty=is_void | is_even)
        if masking.has_bias and _ADDING.intersection(names[names.index("keep") :]):
            # That bias has a gradient in such a row too, so the kernel must run it, on all keys.
            mask, hidden = mask._replace(empty=is_void), ~passes.any((-3, -2), keepdims=True)
    if masking.window.is_limited:
        strays = ((shifted > MASKED) & ~masking.window.kept(rank, keys)).any(-1, keepdims=True)
        strays = strays if mask.lost is None else strays | mask.lost
        mask = mask._replace(strays=strays if mask.empty is None else strays & ~mask.empty)
    overrides = [] if all(map(_stays_finite, masking.stages)) else [(is_void, math.nan)]
    if attention.where:
        overrides.append((~array(attention.where).any(-1, keepdims=True), 0))
    return Rows(mask, Scores.REPLACED, replaced, hidden, overrides)


def _stays_finite(stage: Stage) -> bool:
    return stage.name == "scale" or (stage.name == "keep" and math.isfinite(stage.number))
