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
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from mpjax._src.attention import kernel_mask, kernels, matching, signature
from mpjax._src.attention.kernel_mask import BesideScores
from mpjax._src.attention.masking import Masking, plan_masking
from mpjax._src.attention.matching import Candidate, Declined, MatchedAttention, Operand
from mpjax._src.attention.primitives import attention_p, fused_attention
from mpjax._src.attention.signature import Attention, KernelMask, for_each_query
from mpjax._src.compat import jax_internals, jax_rules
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
        raise Declined("a long loop reuses the same queries, keys or values in each iteration")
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
        raise Declined("its explicit shardings do not fit the kernel's layout")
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
    details: list[str] = []
    small = {id(operand): beside_scores(operand) for operand in masks.operands}
    call: Callable[..., Array] = functools.partial(
        _call_kernel, attention, masks, lambda x: small[id(x)], details
    )
    # A bias that joins smaller arrays can be as large as the scores. It is made again, not saved.
    whole = math.prod(jnp.broadcast_shapes(*(x.shape for x in small.values())))
    if masks.has_bias and sum(x.size * x.dtype.itemsize for x in small.values()) < 2 * whole:
        call = jax_rules.checkpointed(call, saved=attention_p)
    result = call(to(query, key.dtype), key, value)
    return axes.rearranged(result, layouts.result, attention.result).reshape(shape), details


def _call_kernel(
    attention: MatchedAttention,
    masks: Masking,
    beside_scores: BesideScores,
    details: list[str],
    *arrays: Array,
) -> Array:
    """Attends with a query, key and value in the primitive's layouts, and fills in `details`."""
    query, key, value = arrays
    if masks.parts:
        rows = kernel_mask.from_parts(
            masks.parts, masks.window, beside_scores, query.ndim, key.shape[-3]
        )
    else:
        rows = kernel_mask.from_stages(attention, masks, beside_scores, query.ndim, key.shape[-3])
    scale = attention.scale * masks.scale / math.prod(attention.prescales)
    device, mask = devices.device_for(jax.typeof(query)), rows.mask
    if mask.dense is not None and mask.has_bias:
        mask = mask._replace(dense=to(mask.dense, key.dtype))
    # Splash attention skips the masked blocks of any mask by itself.
    known = {"may_guess": device.platform != "tpu", "is_proved": masks.parts is not None}
    mask, window = kernel_mask.with_modes(
        mask, masks.window, query.shape[-4], key.shape[-3], **known
    )
    kernel = Attention(scale, window, rows.when_empty, device)
    if rows.replaced is not None:
        query = _replaced(for_each_query(rows.replaced), 0, query)
    if rows.hidden is not None:
        key = _replaced(rows.hidden[..., 0, 0, :].mT[..., None], 0, key)
    inputs = signature.Inputs(query, key, value, mask)
    halves = jax.tree.map(lambda x: to(x, format_of(x.dtype)), inputs)
    if reason := kernels.obstacle(device, kernel, halves):
        raise Declined(reason)
    result = fused_attention(kernel, *inputs)
    for is_empty, number in rows.overrides:
        result = _replaced(for_each_query(is_empty), number, result)
    elsewhere = kernels.obstacles_elsewhere(kernel, halves) if device.platform == "cpu" else {}
    details[:] = _form(masks.window, mask), *(name for name, why in elsewhere.items() if not why)
    return result


def _replaced(where: Array, number: float, value: Array) -> Array:
    return to(jnp.where(where, number, to(value, tangent_dtype(value.dtype))), value.dtype)


def _form(window: signature.Window, mask: KernelMask) -> str:
    """The kinds of mask that are known while tracing, in words."""
    dense = mask.dense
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
