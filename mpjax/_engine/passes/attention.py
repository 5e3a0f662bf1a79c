"""Running attention as one kernel, under `attention=fused`, so that its scores are never stored.

    s = dot_general q k
    s = select_n causal lowest (mul s 0.125)        q16 = convert q; k16 = ...; v16 = ...
    p = softmax s                              ->   o16 = attention[causal, 0.125] q16 k16 v16
    o = dot_general p v                             o   = convert o16

The model's masks and biases become one of three things: the kernel's causal mode, one boolean
mask, or one half bias.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32
from mpjax._engine import devices
from mpjax._engine.editor import Editor
from mpjax._engine.jaxprs import equations
from mpjax._engine.jaxprs.attention import axes, candidates, masking, reading
from mpjax._engine.jaxprs.attention.axes import Axis, Layout
from mpjax._engine.jaxprs.attention.candidates import Candidate
from mpjax._engine.jaxprs.attention.masking import Form, Masking
from mpjax._engine.jaxprs.attention.masks import Masks
from mpjax._engine.jaxprs.attention.reading import Declined, Operand, Reading
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.primitives.attention import blind_rows, kernels, rules, unfused
from mpjax._engine.primitives.define import to
from mpjax._engine.primitives.scale import scale_p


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
            attention = reading.read(graph, found)
            masks = Masks(graph, found.softmax.body)
            _fuse(graph, edit, found, attention, masking.of(attention, masks))
        except Declined as reason:
            edit.note(found.scores, str(reason))


def _fuse(graph: Graph, edit: Editor, found: Candidate, attention: Reading, masks: Masking) -> None:
    shared = _shared(attention)
    # Only heads may turn out to be repeats. The first of several shared axes is the examples.
    kept = [*attention.keys, *attention.features, *attention.value_features, *shared[:-1][:1]]
    key, value = (reading.unrepeated(graph, x, kept) for x in (attention.key, attention.value))
    attention.key, attention.value = key, value
    layouts, (out,) = _layouts(attention, masks), found.result.eqn.outvars
    # A factor for each row joins the query before that is rounded.
    halves = [key, value] if masks.factors else [attention.query, key, value]
    others = [attention.query, *masks.operands] if masks.factors else list(masks.operands)
    avals = [equations.retyped(x.atom, attention.half).aval for x in halves]
    avals += [x.atom.aval for x in others]
    if jax_internals.is_partly_manual(avals[0]):
        raise Declined("it is under a shard_map that leaves some axes to the compiler")

    def attend(*arrays: Array) -> list[Array]:
        given = {id(operand): x for operand, x in zip((*halves, *others), arrays, strict=True)}
        result = _attend(attention, masks, layouts, given, equations.shape(out))
        return [to(result, equations.dtype(out))]

    try:
        traced = edit.trace(attend, avals, found.result.eqn)
    except jax_internals.ShardingTypeError:
        traced = None
    if traced is None or traced.out_avals[0].str_short() != equations.aval(out).str_short():
        raise Declined("its explicit shardings do not survive the kernel's layout")
    absorbs, ignores = _accounted(found, attention)
    new = edit.replace(found.result.eqn, absorbs=absorbs, ignores=ignores, noted=found.scores)
    new.add(*found.softmax.body)
    factors = (*attention.prescales, 1.0)[-len(halves) :]
    inputs = [
        new.copy(x if n == 1 else new.emit(scale_p, [x], new.like(x), factor=n), attention.half)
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
        *(step.eqn for step in (*found.before, *found.after)),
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
) -> Array:
    def array(operand: Operand, layout: Layout, repeat: bool = True) -> Array:
        return axes.rearranged(
            jnp.asarray(given[id(operand)]), operand.layout, layout, repeat=repeat
        )

    def for_each_query(rows: Array) -> Array:
        return jnp.moveaxis(rows, -2, -4)

    beside_scores = functools.partial(array, layout=layouts.scores, repeat=False)
    query, key, value = (
        array(getattr(attention, name), getattr(layouts, name))
        for name in ("query", "key", "value")
    )
    for operand, divides in masks.factors:
        factor = to(for_each_query(beside_scores(operand)), FLOAT32)
        query = to(query, FLOAT32) / factor if divides else to(query, FLOAT32) * factor
    query, mask, rows = to(query, attention.half), [], None
    if masks.form in (Form.BOOLEAN, Form.BIAS):
        rows = masking.evaluate(attention, masks, beside_scores, key.shape[-3])
        mask = [rows.mask]
    types = list(map(jax.typeof, (query, key, value, *mask)))
    if reason := kernels.obstacle(devices.of(types[0]), *types):
        raise Declined(reason)
    scale = attention.scale * masks.scale / math.prod(attention.prescales)
    kernel = unfused.Attention(scale, masks.form is Form.CAUSAL)
    if rows is None:
        result = rules.bind(kernel, query, key, value)
    else:
        lost = None if rows.lose_scores is None else for_each_query(rows.lose_scores)
        result = blind_rows.attend(
            kernel, for_each_query(rows.see_scores), lost, query, key, value, *mask
        )
    for is_empty, number in rows.overrides if rows else ():
        result = jnp.where(for_each_query(is_empty), number, result)
    return axes.rearranged(result, layouts.result, attention.result).reshape(shape)
