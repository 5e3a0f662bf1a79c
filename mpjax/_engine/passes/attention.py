"""Running attention as one kernel, under `attention=fused`, so that its scores are never stored.

    s = dot_general q k
    s = select_n causal lowest (mul s 0.125)        q16 = convert q; k16 = ...; v16 = ...
    p = softmax s                              ->   o16 = attention[causal, 0.125] q16 k16 v16
    o = dot_general p v                             o   = convert o16

Of the model's masks and biases, the kernel's own modes take what they can: a causal or sliding
window, key padding, and segment ids. The rest becomes one boolean mask or one half bias.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from mpjax._compat import jax_internals
from mpjax._compat.jax_dtypes import format_of, tangent_dtype
from mpjax._dtypes import FLOAT32, HALF
from mpjax._engine import devices
from mpjax._engine.editor import Editor
from mpjax._engine.jaxprs import equations
from mpjax._engine.jaxprs.attention import axes, candidates, kernel_masks, masking, reading
from mpjax._engine.jaxprs.attention.axes import Axis, Layout
from mpjax._engine.jaxprs.attention.candidates import Candidate
from mpjax._engine.jaxprs.attention.masking import Masking
from mpjax._engine.jaxprs.attention.masks import Masks
from mpjax._engine.jaxprs.attention.reading import Declined, Operand, Reading
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.primitives.attention import kernels, rules
from mpjax._engine.primitives.attention.operands import Attention, KernelMask, for_each_query
from mpjax._engine.primitives.define import to
from mpjax._engine.primitives.scale import scale_p

_MOST_TURNS = 32  # over which a second derivative may sum an operand's cotangent in half


class _Layouts(NamedTuple):
    """Those that the primitive takes."""

    query: Layout
    key: Layout
    value: Layout
    result: Layout
    scores: Layout


def run(graph: Graph, edit: Editor) -> None:
    for found in reversed(list(candidates.find(graph))):
        try:
            masks = Masks(graph, found.softmax.body)
            attention = reading.read(graph, found, masks)
            _fuse(graph, edit, found, attention, masking.of(attention, masks))
        except Declined as reason:
            edit.note(found.scores, str(reason))


def _fuse(graph: Graph, edit: Editor, found: Candidate, attention: Reading, masks: Masking) -> None:
    shared = _shared(attention)
    # Only heads may turn out to be repeats. The first of several shared axes is the examples.
    kept = [*attention.keys, *attention.features, *attention.value_features, *shared[:-1][:1]]
    key, value = (reading.unrepeated(graph, x, kept) for x in (attention.key, attention.value))
    attention.key, attention.value = key, value
    layouts, (out,) = _layouts(attention, masks), found.last.outvars
    # A factor for each row joins the query before that is rounded.
    halves = [key, value] if masks.factors else [attention.query, key, value]
    others = [attention.query, *masks.operands] if masks.factors else list(masks.operands)
    half = graph.storage(found.scores, attention.half)
    is_shared = any(graph.role(x.atom).is_shared for x in halves)
    if is_shared and half in HALF and graph.place.turns > _MOST_TURNS:
        raise Declined("the many turns of a loop share its queries, keys or values")
    avals = [equations.retyped(x.atom, half).aval for x in halves]
    avals += [x.atom.aval for x in others]
    if jax_internals.is_partly_manual(avals[0]):
        raise Declined("it is under a shard_map that leaves some axes to the compiler")

    details: list[str] = []

    def attend(*arrays: Array) -> list[Array]:
        given = {id(operand): x for operand, x in zip((*halves, *others), arrays, strict=True)}
        result, details[:] = _attend(attention, masks, layouts, given, equations.shape(out))
        return [to(result, equations.dtype(out))]

    try:
        traced = edit.trace(attend, avals, found.last)
    except jax_internals.ShardingTypeError:
        traced = None
    if traced is None or traced.out_avals[0].str_short() != equations.aval(out).str_short():
        raise Declined("its explicit shardings do not survive the kernel's layout")
    absorbs, ignores = _accounted(found, attention)
    new = edit.replace(
        found.last, absorbs=absorbs, ignores=ignores, noted=found.scores, details=tuple(details)
    )
    new.add(*found.softmax.body)
    factors = (*attention.prescales, 1.0)[-len(halves) :]
    inputs = [
        new.copy(x if n == 1 else new.emit(scale_p, [x], new.like(x), factor=n), half)
        for (x, *_), n in zip(halves, factors, strict=True)
    ]
    first = len(new.eqns)
    new.splice(traced, [*inputs, *(x.atom for x in others)], [out])
    for var in equations.producers(new.eqns[first:]):
        if equations.dtype(var) == attention.half:  # or `sums` would take it for a weight
            graph.share_facts(var, out)


def _accounted(found: Candidate, attention: Reading) -> tuple[list[JaxprEqn], list[Atom]]:
    """The equations that the kernel stands for, and the values that it may do without."""
    masks = [x for x in (attention.where, *(stage.operand for stage in attention.stages)) if x]
    operands = attention.query, attention.key, attention.value, *masks
    eqns = [
        found.scores,
        *found.softmax.steps,
        *(step.eqn for step in found.links),
        *(found.division.of_total if found.division else ()),
    ]
    eqns += [eqn for operand in operands for eqn in operand.steps]
    fills = [stage.fill for stage in attention.stages if stage.fill is not None]
    inner = set(found.softmax.body)
    return [eqn for eqn in eqns if eqn not in inner], [
        *found.softmax.shifts,
        *fills,
        *(x.atom for x in masks),
    ]


def _shared(attention: Reading) -> list[Axis]:
    """The axes of the scores along which the keys or values differ too: examples and heads."""
    held = axes.of((*attention.key.layout, *attention.value.layout))
    own = axes.of([attention.keys, attention.features, attention.value_features])
    order = dict.fromkeys((*axes.of(attention.query.layout), *held))
    return [axis for axis in order if axis in held and axis not in own]


def _layouts(attention: Reading, masks: Masking) -> _Layouts:
    shared, own = _shared(attention), axes.of([attention.features, attention.value_features])
    free = [axis for axis in axes.of(attention.result) if axis not in (*shared, *own)]
    queries = axes.of([masks.queries]) or sorted(free, key=lambda axis: axis.size)[-1:]
    group = tuple(axis for axis in free if axis not in queries)
    # A lone shared axis is the heads, unless it leads a query that has no other axis for heads.
    leads = len(shared) == 1 and axes.of(attention.query.layout)[:1] == shared
    is_batch = leads and (bool(group) or len(attention.query.layout) < 4)
    heads = () if is_batch else tuple(shared[-1:])
    batch = tuple((axis,) for axis in shared if axis not in heads)
    keys, features, value_features = map(
        tuple, (attention.keys, attention.features, attention.value_features)
    )
    return _Layouts(
        (*batch, tuple(queries), heads, group, features),
        (*batch, keys, heads, features),
        (*batch, keys, heads, value_features),
        (*batch, tuple(queries), heads, group, value_features),
        (*batch, heads, group, tuple(queries), keys),
    )


def _attend(
    attention: Reading,
    masks: Masking,
    layouts: _Layouts,
    given: dict[int, Array],
    shape: Sequence[int],
) -> tuple[Array, list[str]]:
    """The result; and in words the form of its mask, and on a CPU the devices that would fuse."""

    def array(operand: Operand, layout: Layout) -> Array:
        return axes.rearranged(jnp.asarray(given[id(operand)]), operand.layout, layout)

    def beside_scores(operand: Operand) -> Array:
        x = jnp.asarray(given[id(operand)])
        narrow = axes.narrowed(x, operand.layout, masks.varying[id(operand)])
        return axes.rearranged(*narrow, layouts.scores, repeat=False)

    query, key, value = (
        array(getattr(attention, name), getattr(layouts, name))
        for name in ("query", "key", "value")
    )
    for operand, divides in masks.factors:
        factor = to(for_each_query(beside_scores(operand)), FLOAT32)
        query = to(query, FLOAT32) / factor if divides else to(query, FLOAT32) * factor
    query = to(query, key.dtype)
    rows = kernel_masks.evaluate(attention, masks, beside_scores, query.ndim, key.shape[-3])
    if (bias := rows.mask.dense) is not None and rows.mask.has_bias:
        rows = rows._replace(mask=rows.mask._replace(dense=to(bias, key.dtype)))
    scale = attention.scale * masks.scale / math.prod(attention.prescales)
    device = devices.of(jax.typeof(query))
    kernel = Attention(scale, masks.window, rows.when_empty, device)
    if rows.replaced is not None:
        query = _replaced(for_each_query(rows.replaced), 0, query)
    if rows.hidden is not None:
        key = _replaced(rows.hidden[..., 0, 0, :].mT[..., None], 0, key)
    inputs = kernel, query, key, value, rows.mask
    halves = jax.tree.map(lambda x: to(x, format_of(x.dtype)), inputs[1:])
    if reason := kernels.obstacle(device, kernel, *halves):
        raise Declined(reason)
    result = rules.bind(*inputs)
    for is_empty, number in rows.overrides:
        result = _replaced(for_each_query(is_empty), number, result)
    elsewhere = kernels.obstacles_elsewhere(kernel, *halves) if device.platform == "cpu" else {}
    details = [_form(kernel, rows.mask), *(name for name, why in elsewhere.items() if not why)]
    return axes.rearranged(result, layouts.result, attention.result).reshape(shape), details


def _replaced(where: Array, number: float, value: Array) -> Array:
    return to(jnp.where(where, number, to(value, tangent_dtype(value.dtype))), value.dtype)


def _form(kernel: Attention, mask: KernelMask) -> str:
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
