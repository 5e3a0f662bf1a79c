"""Turning all that a model does to its attention scores into the one mask that a kernel takes."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mpjax._dtypes import FLOAT16, FLOAT32
from mpjax._engine.jaxprs.attention import axes
from mpjax._engine.jaxprs.attention.axes import Axis
from mpjax._engine.jaxprs.attention.masks import Masks, Triangle
from mpjax._engine.jaxprs.attention.reading import Declined, Operand, Reading, Stage
from mpjax._engine.primitives.attention.unfused import lowest_bias
from mpjax._engine.primitives.define import to

# A logit this far below the others has no weight. BERT's own masks go no lower.
_MASKED = -9000.0


def _absorbing(digits: int = jnp.finfo(FLOAT32).nmant) -> float:
    """An offset this large leaves no digit of a score."""
    return 2.0 ** (digits + 5)


class Form(enum.Enum):
    NONE = enum.auto()
    CAUSAL = enum.auto()
    BOOLEAN = enum.auto()
    BIAS = enum.auto()


class Masking(NamedTuple):
    form: Form
    scale: float
    factors: list[tuple[Operand, bool]]  # known only at run time; with whether each divides
    stages: list[Stage]  # from the first mask or bias on
    queries: tuple[Axis, ...]  # the rows of a causal mask
    operands: list[Operand]  # all that the kernel's mask and query are made from


class Rows(NamedTuple):
    mask: Array
    see_scores: Array  # false for a row whose weights do not depend on its scores
    lose_scores: Array | None  # true for such a row if its scores are only lost in a sum
    overrides: list[tuple[Array, float]]  # rows without any weights, and what the model gives there


def of(attention: Reading, masks: Masks) -> Masking:
    scale, factors, stages = 1.0, list[tuple[Operand, bool]](), list[Stage]()
    keys, where = set(axes.of([attention.keys])), attention.where
    last = [Stage("keep", where, -math.inf)] if where else []
    is_shifted = False  # after a mask
    for stage in (*attention.stages, *last):
        varies_by_key = stage.operand and not keys.isdisjoint(axes.of(stage.operand.layout))
        if stage.name in ("mul", "div") and (varies_by_key or stages):
            raise Declined("its scores have a factor for each key, or a variable one after a mask")
        if stage.name == "shift" and varies_by_key:
            raise Declined("its mask, bias or values are computed from its scores")
        if is_shifted and stage.name in ("add", "sub", "keep"):
            # A row that was masked whole is then zero, and follows what comes next.
            raise Declined("its maximum is subtracted between two masks or biases")
        is_shifted |= stage.name == "shift" and bool(stages)
        if stage.operand and stage.name in ("mul", "div"):
            factors.append((stage.operand, stage.name == "div"))
        elif stage.name in ("add", "sub", "keep") or (stages and stage.name != "shift"):
            stages.append(stage)
        scale *= stage.number if stage.name == "scale" else 1
    for index, stage in enumerate(stages):
        becomes = f"a masked score becomes {stage.number:g}"
        if stage.name == "keep" and not stage.number * _later_scale(stages, index) <= _MASKED:
            raise Declined(f"{becomes}, which leaves it some weight")
        if stage.name == "keep" and _may_tie(stage, stages, masks):
            raise Declined(f"{becomes}, which an added mask could equal")
    if factors and attention.half == FLOAT16:
        raise Declined("a variable factor of its scores could overflow an fp16 query")
    form, queries = _form(attention, stages, masks)
    needed = [s.operand for s in stages if s.operand and form in (Form.BOOLEAN, Form.BIAS)]
    return Masking(form, scale, factors, stages, queries, [*(x for x, _ in factors), *needed])


def _may_tie(keep: Stage, stages: list[Stage], masks: Masks) -> bool:
    """Whether a row could share its weight between replaced scores and others."""
    absorbing = _absorbing(jnp.finfo(keep.dtype).nmant)
    added = [s.operand.atom for s in stages if s.operand and s.name in ("add", "sub")]
    is_mask = any(abs(level) >= -_MASKED for atom in added for level in masks.levels(atom) or ())
    return bool(added) and math.isfinite(keep.number) and (is_mask or -keep.number < absorbing)


def _later_scale(stages: list[Stage], index: int) -> float:
    return math.prod(stage.number for stage in stages[index:] if stage.name == "scale")


def _form(attention: Reading, stages: list[Stage], masks: Masks) -> tuple[Form, tuple[Axis, ...]]:
    rows: set[tuple[Axis, ...] | None] = set()
    mild: set[float] = set()  # two such levels could be close enough to share a row's weight
    for index, stage in enumerate(stages):
        if stage.operand is None:
            continue
        factor = _later_scale(stages, index) * (-1 if stage.name == "sub" else 1)

        def offset(value: float, stage: Stage = stage, factor: float = factor) -> float:
            if stage.name == "keep":
                return 0 if bool(value) == stage.keeps_where else -math.inf
            return value * factor

        levels = masks.levels(stage.operand.atom)
        offsets = {math.nan} if levels is None else set(map(offset, levels)) - {0}
        lows = {stage.number * factor} if stage.name == "keep" else offsets
        mild.update(low for low in lows if -low < _absorbing())
        if len(offsets) > 1 or len(mild) > 1 or not all(each <= _MASKED for each in offsets):
            return Form.BIAS, ()
        if offsets:
            rows.add(_causal_rows(attention, stage.operand, masks, offset))
    if not rows:
        return Form.NONE, ()
    queries = rows.pop()
    return (Form.CAUSAL, queries) if queries and not rows else (Form.BOOLEAN, ())


def _causal_rows(
    attention: Reading, operand: Operand, masks: Masks, offset: Callable[[float], float]
) -> tuple[Axis, ...] | None:
    """The axes of the queries, if each query keeps just the keys up to its own position."""
    fact, keys = masks.fact(operand.atom), axes.of([attention.keys])
    if not isinstance(fact, Triangle):
        return None
    fact = fact if axes.of([operand.layout[fact.column]]) == keys else fact.transposed()
    rows, columns = (axes.of([operand.layout[n]]) for n in fact[:2])
    others = axes.of((*attention.key.layout, *attention.value.layout))
    is_square = columns == keys and axes.size(rows) == axes.size(keys)
    is_lower = fact.offset == 0 and offset(fact.lower) == 0
    return tuple(rows) if is_square and is_lower and set(rows).isdisjoint(others) else None


def evaluate(
    attention: Reading, masking: Masking, array: Callable[[Operand], Array], keys: int
) -> Rows:
    """Does to scores of zero what the model does to its own.

    Each row is then shifted so that its largest entry is zero. That changes no weight, keeps the
    digits that matter when a bias is rounded, and leaves no row without a key.
    """
    offsets, passes = jnp.zeros(keys, FLOAT32), jnp.ones(keys, bool)
    digits = jnp.finfo(FLOAT32).nmant
    for stage in masking.stages:
        operand = array(stage.operand) if stage.operand else jnp.ones((), stage.dtype)
        offsets = lax.expand_dims(to(offsets, stage.dtype), range(operand.ndim - offsets.ndim))
        passes = lax.expand_dims(passes, range(offsets.ndim - passes.ndim))
        if stage.name == "keep":
            kept = operand if stage.keeps_where else ~operand
            offsets, passes = jnp.where(kept, offsets, stage.number), passes & kept
        elif stage.name == "scale":
            offsets *= stage.number
        elif stage.name != "cast":
            offsets = offsets + operand if stage.name == "add" else offsets - operand
        digits = min(digits, jnp.finfo(stage.dtype).nmant)
    offsets = to(offsets, FLOAT32)
    top = lax.stop_gradient(offsets.max(-1, keepdims=True))
    has_scores, is_empty = (passes & (offsets == top)).any(-1, keepdims=True), top == -jnp.inf
    see_scores = has_scores & (abs(top) < _absorbing(digits))
    adds = any(stage.name in ("add", "sub") for stage in masking.stages)
    lose_scores = has_scores & ~see_scores & ~is_empty if adds else None
    shifted = jnp.where(is_empty, 0, offsets - jnp.where(is_empty, 0, top))
    overrides = [] if all(map(_stays_finite, masking.stages)) else [(is_empty, math.nan)]
    if attention.where:
        overrides.append((~array(attention.where).any(-1, keepdims=True), 0))
    if masking.form is Form.BOOLEAN:
        return Rows(shifted == 0, see_scores, lose_scores, overrides)
    bias = to(jnp.maximum(shifted, lowest_bias(attention.half)), attention.half)
    return Rows(bias, see_scores, lose_scores, overrides)


def _stays_finite(stage: Stage) -> bool:
    return stage.name == "scale" or (stage.name == "keep" and math.isfinite(stage.number))
