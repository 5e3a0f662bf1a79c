"""The pass that runs attention as one kernel, so that its scores are never stored.

    s = dot_general q k
    s = select_n causal lowest (mul s 0.125)        q16 = convert q; k16 = ...; v16 = ...
    p = softmax s                              ->   o16 = attention[causal, 0.125] q16 k16 v16
    o = dot_general p v                             o   = convert o16

The kernel's own modes take as much of the model's masks and biases as they can: a causal or sliding
window, key padding, and segment ids. The rest becomes one boolean mask or one half bias.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from mpjax._src.attention import kernels, matching, signature
from mpjax._src.attention.masking import MASKED, Masking, Parts, lossy_offset, plan_masking
from mpjax._src.attention.matching import Candidate, Declined, MatchedAttention, Operand, Stage
from mpjax._src.attention.primitives import fused_attention
from mpjax._src.attention.signature import Attention, KernelMask, Scores, for_each_query
from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import format_of, tangent_dtype
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import axes, equations
from mpjax._src.ir.axes import Axis, Layout
from mpjax._src.ir.constants import Constants
from mpjax._src.ir.define import to
from mpjax._src.ir.graph import Graph
from mpjax._src.rewrite.editor import Editor, Note
from mpjax._src.util import devices
from mpjax._src.util.dtypes import FLOAT32, HALF

# The most loop iterations over which a second derivative may sum an operand's cotangent in half.
_MAX_ITERATIONS = 32

BesideScores: TypeAlias = Callable[[Operand], Array]
_ADDING = frozenset({"add", "sub"})
_UNFUSED = "The call runs as it does without attention=fused."


class _Layouts(NamedTuple):
    """The layouts in which the primitive takes and gives its arrays."""

    query: Layout
    key: Layout
    value: Layout
    result: Layout
    scores: Layout


def run(graph: Graph, edit: Editor) -> None:
    for found in reversed(list(matching.find_candidates(graph))):
        try:
            constants = Constants(graph, found.softmax.body)
            attention = matching.match(graph, found, constants)
            _fuse(graph, edit, found, attention, plan_masking(attention, constants))
        except Declined as reason:
            edit.note(found.scores, str(reason))


def _fuse(
    graph: Graph, edit: Editor, found: Candidate, attention: MatchedAttention, masks: Masking
) -> None:
    """Replaces one matched attention with the primitive, or raises `Declined`."""
    shared = _shared(attention)
    # Repeats of the keys and values are undone only along heads. If several axes are shared, the
    # first is the examples, and must be kept.
    kept = [*attention.keys, *attention.features, *attention.value_features, *shared[:-1][:1]]
    key, value = (matching.unrepeated(graph, x, kept) for x in (attention.key, attention.value))
    attention.key, attention.value = key, value
    (out,) = found.last.outvars
    # A factor for each row is multiplied into the query before the query is rounded to half.
    halves = [key, value] if masks.factors else [attention.query, key, value]
    others = [attention.query, *masks.operands] if masks.factors else list(masks.operands)
    half = graph.storage(found.scores, attention.half)
    is_shared = any(graph.role(x.atom).is_shared for x in halves)
    if is_shared and half in HALF and graph.place.iterations > _MAX_ITERATIONS:
        raise Declined("the many iterations of a loop share its queries, keys or values")
    avals = [equations.retyped(x.atom, half).aval for x in halves]
    avals += [x.atom.aval for x in others]
    if jax_internals.is_partly_manual(avals[0]):
        raise Declined("it is under a shard_map that leaves some axes to the compiler")

    details: list[str] = []

    def attend(*arrays: Array) -> list[Array]:
        given = {id(operand): x for operand, x in zip((*halves, *others), arrays, strict=True)}
        result, details[:] = _attend(attention, masks, given, equations.shape(out))
        return [to(result, equations.dtype(out))]

    if (traced := edit.trace(attend, avals, found.last, [out])) is None:
        raise Declined("its explicit shardings do not survive the kernel's layout")
    absorbs, ignores = _accounted(found, attention)
    new = edit.replace(
        found.last, absorbs=absorbs, ignores=ignores, noted=found.scores, details=tuple(details)
    )
    new.add(*found.softmax.body)
    factors = (*attention.prescales, 1.0)[-len(halves) :]
    inputs = [new.copy(new.scale(x.atom, n), half) for x, n in zip(halves, factors, strict=True)]
    first = len(new.eqns)
    new.splice(traced, [*inputs, *(x.atom for x in others)], [out])
    for var in equations.producers(new.eqns[first:]):
        # Without the result's role, the `sums` pass would take this half value for a weight.
        if equations.dtype(var) == attention.half:
            graph.share_facts(var, out)


def _accounted(found: Candidate, attention: MatchedAttention) -> tuple[list[JaxprEqn], list[Atom]]:
    """Returns the equations that the kernel replaces, and the values that it need not read."""
    masks = [x for x in (attention.where, *(stage.operand for stage in attention.stages)) if x]
    operands = attention.query, attention.key, attention.value, *masks
    eqns = [found.scores, *found.softmax.steps, *(step.eqn for step in found.links)]
    eqns += found.division.total_steps if found.division else ()
    eqns += [eqn for operand in operands for eqn in operand.steps]
    fills = [stage.fill for stage in attention.stages if stage.fill is not None]
    inner = set(found.softmax.body)
    ignored = [*found.softmax.shifts, *fills, *(x.atom for x in masks)]
    return [eqn for eqn in eqns if eqn not in inner], ignored


def _shared(attention: MatchedAttention) -> list[Axis]:
    """The axes of the scores along which the keys or values differ too: examples and heads."""
    held = axes.flatten((*attention.key.layout, *attention.value.layout))
    own = axes.flatten([attention.keys, attention.features, attention.value_features])
    order = dict.fromkeys((*axes.flatten(attention.query.layout), *held))
    return [axis for axis in order if axis in held and axis not in own]


def _layouts(attention: MatchedAttention, masks: Masking) -> _Layouts:
    """Sorts the axes of an attention into the primitive's batch, queries, heads and groups."""
    shared, own = _shared(attention), axes.flatten([attention.features, attention.value_features])
    free = [axis for axis in axes.flatten(attention.result) if axis not in (*shared, *own)]
    queries = axes.flatten([masks.queries]) or sorted(free, key=lambda axis: axis.size)[-1:]
    group = tuple(axis for axis in free if axis not in queries)
    # A lone shared axis is the heads, unless it leads a query that has no other axis for heads.
    leads = len(shared) == 1 and axes.flatten(attention.query.layout)[:1] == shared
    is_batch = leads and (bool(group) or len(attention.query.layout) < 4)
    heads = () if is_batch else tuple(shared[-1:])
    batch = tuple((axis,) for axis in shared if axis not in heads)
    keys, features, value_features = attention.keys, attention.features, attention.value_features
    return _Layouts(
        (*batch, tuple(queries), heads, group, features),
        (*batch, keys, heads, features),
        (*batch, keys, heads, value_features),
        (*batch, tuple(queries), heads, group, value_features),
        (*batch, heads, group, tuple(queries), keys),
    )


def _attend(
    attention: MatchedAttention, masks: Masking, given: dict[int, Array], shape: Sequence[int]
) -> tuple[Array, list[str]]:
    """Calls the primitive on the model's arrays. `given` maps each operand's `id` to its array.

    Returns the result, and details for `audit`: the form of the mask, and on a CPU the devices that
    would fuse it.
    """
    layouts = _layouts(attention, masks)

    def array(operand: Operand, layout: Layout) -> Array:
        return axes.rearranged(jnp.asarray(given[id(operand)]), operand.layout, layout)

    def beside_scores(operand: Operand) -> Array:
        """A mask or bias in the layout of the scores, with the size 1 where it does not vary."""
        x = jnp.asarray(given[id(operand)])
        narrow = axes.narrowed(x, operand.layout, masks.varying[id(operand)])
        return axes.rearranged(*narrow, layouts.scores, repeat=False)

    operands = attention.query, attention.key, attention.value
    query, key, value = map(array, operands, layouts[:3])
    for operand, divides in masks.factors:
        factor = to(for_each_query(beside_scores(operand)), FLOAT32)
        query = to(query, FLOAT32) / factor if divides else to(query, FLOAT32) * factor
    query = to(query, key.dtype)
    if masks.parts:
        rows = _mask_from_parts(masks.parts, masks.window, beside_scores, query.ndim, key.shape[-3])
    else:
        rows = _mask_from_stages(attention, masks, beside_scores, query.ndim, key.shape[-3])
    if (bias := rows.mask.dense) is not None and rows.mask.has_bias:
        rows = rows._replace(mask=rows.mask._replace(dense=to(bias, key.dtype)))
    scale = attention.scale * masks.scale / math.prod(attention.prescales)
    device = devices.device_for(jax.typeof(query))
    kernel = Attention(scale, masks.window, rows.when_empty, device)
    if rows.replaced is not None:
        query = _replaced(for_each_query(rows.replaced), 0, query)
    if rows.hidden is not None:
        key = _replaced(rows.hidden[..., 0, 0, :].mT[..., None], 0, key)
    inputs = signature.Inputs(query, key, value, rows.mask)
    halves = jax.tree.map(lambda x: to(x, format_of(x.dtype)), inputs)
    if reason := kernels.obstacle(device, kernel, halves):
        raise Declined(reason)
    result = fused_attention(kernel, *inputs)
    for is_empty, number in rows.overrides:
        result = _replaced(for_each_query(is_empty), number, result)
    elsewhere = kernels.obstacles_elsewhere(kernel, halves) if device.platform == "cpu" else {}
    details = [_form(kernel, rows.mask), *(name for name, why in elsewhere.items() if not why)]
    return axes.rearranged(result, layouts.result, attention.result).reshape(shape), details


def _replaced(where: Array, number: float, value: Array) -> Array:
    return to(jnp.where(where, number, to(value, tangent_dtype(value.dtype))), value.dtype)


def _form(kernel: Attention, mask: KernelMask) -> str:
    """The kinds of mask that the kernel gets, in words."""
    window, dense = kernel.window, mask.dense
    is_padding = dense is not None and not mask.has_bias and math.prod(dense.shape[-4:-1]) == 1
    has_parts = {
        "causal": window.is_causal,
        "window": window.behind is not None or bool(window.ahead),
        "segments": mask.query_ids is not None,
        "key padding": is_padding,
        "mask": dense is not None and not (is_padding or mask.has_bias),
        "bias": mask.has_bias,
    }
    return " + ".join(name for name, has in has_parts.items() if has) or "unmasked"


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


def _mask_from_parts(
    parts: Parts, window: signature.Window, array: BesideScores, rank: int, keys: int
) -> Rows:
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
    kept = mask.kept()
    if kept and window.is_limited:
        kept.append(window.kept(rank, keys))
    empty = ~_all([*per_row, *([_all(kept).any(-1, keepdims=True)] if kept else [])])
    overrides = [] if parts.empty_gives is None else [(empty, parts.empty_gives)]
    return Rows(mask._replace(empty=empty), parts.when_empty, overrides=overrides)


def _mask_from_stages(
    attention: MatchedAttention, masking: Masking, array: BesideScores, rank: int, keys: int
) -> Rows:
    """Builds the kernel's mask by running the model's masks and biases on scores of zero.

    Each row is then shifted so that its largest entry is zero. The shift changes no weight, keeps
    the digits that matter when a bias is rounded, and leaves no row without a key. The shift is
    also differentiated, which removes the nonzero sum that a kernel's rounding leaves in a row's
    gradient. A bias with a large offset would multiply that sum.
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
        mask = KernelMask(jnp.maximum(shifted, signature.lowest_bias(attention.half)))
    if _ADDING.intersection(names):
        mask = mask._replace(lost=has_scores & (abs(top) >= lossy_offset(digits)) & ~is_void)
    if "keep" in names:
        replaced = ~has_scores
        is_even = replaced & (shifted == 0).all(-1, keepdims=True)
        mask = mask._replace(empty=is_void | is_even)
        if masking.has_bias and _ADDING.intersection(names[names.index("keep") :]):
            # A bias added after the mask has a gradient even in a fully masked row, so the kernel
            # must compute that row, on all keys.
            mask, hidden = mask._replace(empty=is_void), ~passes.any((-3, -2), keepdims=True)
    if masking.window.is_limited:
        outside = ((shifted > MASKED) & ~masking.window.kept(rank, keys)).any(-1, keepdims=True)
        outside = outside if mask.lost is None else outside | mask.lost
        mask = mask._replace(unwindowed=outside if mask.empty is None else outside & ~mask.empty)
    overrides = [] if all(map(_stays_finite, masking.stages)) else [(is_void, math.nan)]
    if attention.where:
        overrides.append((~array(attention.where).any(-1, keepdims=True), 0))
    return Rows(mask, Scores.REPLACED, replaced, hidden, overrides)


def _stays_finite(stage: Stage) -> bool:
    return stage.name == "scale" or (stage.name == "keep" and math.isfinite(stage.number))


def attention_warnings(notes: Sequence[Note], is_part: bool) -> Iterator[str]:
    """The warnings for a call in which no attention was fused."""
    notes = [note for note in notes if "attention" not in note.region.policy.silent]
    attentions = [note.reason for note in notes if note.name == "attention"]
    policies = {note.region.policy for note in notes if note.name == "matmuls"}
    if attentions and None not in attentions:
        reasons = " or ".join(map(str, dict.fromkeys(attentions)))
        yield f"mpjax found attention and could fuse none of it, because {reasons}. {_UNFUSED}"
    elif not (attentions or is_part) and any(policy.fused_attention for policy in policies):
        yield f"mpjax found no attention to fuse: no softmax stands between two matmuls. {_UNFUSED}"
