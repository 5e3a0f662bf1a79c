"""Recomputing the fp32 arithmetic between matmuls in the backward pass, in place of saving it.

    y = convert y16
    h = gelu (add y bias)   ->   h, h16 = remat[convert; add; gelu; convert] y16 bias
    h16 = convert h

Left alone, autodiff keeps the fp32 intermediates of every GELU and norm as residuals. Here each
segment of cheap equations becomes a `jax.checkpoint`, whose residuals are its inputs: half matmul
results, for the most part. The forward pass computes the same values.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, partial_eval

from mpjax._src.compat import jax_internals
from mpjax._src.ir import calls, equations, kinds, rounding
from mpjax._src.ir.define import define, with_tangent_p
from mpjax._src.ir.equations import Readers
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.view import View
from mpjax._src.rewrite.editor import Editor
from mpjax._src.util.dtypes import FLOAT32, HALF

Segment = list[JaxprEqn]

_EXTREMES = frozenset({"reduce_max", "reduce_min"})
_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne", "sign"})


def run(graph: Graph, edit: Editor) -> None:
    if not any(map(_is_matmul, graph.eqns)):
        return
    cheap = {eqn for eqn in graph.eqns if _is_cheap(graph, eqn)} - _tie_sensitive(graph)
    segments = list(_segments(graph, cheap))
    parts = [(x, _large_kinds(graph, x) if x[0] in cheap else Kind.UNKNOWN) for x in segments]
    reads = collections.Counter(var for x in segments for var in equations.read_by(x))
    parts = [each for part in parts for each in _with_own_casts(graph, reads, *part)]
    readers = equations.readers((eqn for each, _ in parts for eqn in each), graph.outvars)
    eqns = []
    for segment, found in parts:
        if found:
            edit.note(segment[-1])
        eqns += [_checkpoint(segment, readers, Kind.COSTLY in found)] if found else segment
    edit.replace_all(eqns)


def _segments(graph: Graph, cheap: set[JaxprEqn]) -> Iterator[Segment]:
    """Yields all equations in a valid order: cheap ones in segments, and every other one alone.

    A segment holds the cheap equations that one consumer needs, even if other matmuls stand between
    them in the jaxpr.
    """
    order = {eqn: index for index, eqn in enumerate(graph.eqns)}
    waiting: dict[Var, JaxprEqn] = {}

    def needed_by(atoms: Iterable[jax_internals.Atom], consumer: JaxprEqn | None) -> list[Segment]:
        taken, todo = [], list(equations.variables(atoms))
        while todo:
            if (eqn := waiting.get(todo.pop())) is not None:
                taken.append(eqn)
                for var in eqn.outvars:
                    del waiting[var]
                todo.extend(equations.variables(eqn.invars))
        return _cut_at_streams(graph, sorted(taken, key=order.__getitem__), consumer)

    for eqn in graph.eqns:
        if eqn in cheap:
            waiting.update(dict.fromkeys(eqn.outvars, eqn))
            continue
        groups = [eqn.invars[1:4:2], eqn.invars] if _is_matmul(eqn) else [[x] for x in eqn.invars]
        for atoms in groups:
            yield from needed_by(atoms, eqn)
        yield [eqn]
    yield from needed_by(graph.outvars, None)


def _is_cheap(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether an equation may be recomputed: it is elementwise, a reduction or a layout change."""
    is_call = kinds.is_a(eqn, Kind.CALL) and eqn.primitive.name != "custom_jvp_call"
    if is_call or not graph.may_move(eqn):
        return False
    if eqn.primitive.name == "relu" and equations.dtype(eqn.outvars[0]) in HALF:
        return False  # its residual is its result, which the next matmul saves
    return all(
        kinds.is_a(step, Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION)
        and not kinds.is_a(step, Kind.NO_REMAT)
        and not jax_internals.is_hijax(step)
        for step in calls.steps(eqn)
    )


def _is_matmul(eqn: JaxprEqn | None) -> bool:
    return eqn is not None and eqn.primitive.name in ("half_matmul", "quantized_matmul")


def _cut_at_streams(graph: Graph, eqns: Segment, consumer: JaxprEqn | None) -> list[Segment]:
    """Splits a segment after each large value that later code reads, as XLA stores it anyway."""
    largest = max((equations.size(var) for eqn in eqns for var in eqn.outvars), default=0)
    near = {*eqns, consumer}
    segments: list[Segment] = [[]]
    for eqn in eqns:
        segments[-1].append(eqn)
        large = (var for var in eqn.outvars if equations.size(var) == largest)
        if any(r not in near and not _is_matmul(r) for var in large for r in graph.readers(var)):
            segments.append([])
    return [segment for segment in segments if segment]


def _large_kinds(graph: Graph, segment: Segment) -> Kind:
    """The kinds of a segment's large steps that need residuals. Empty if remat gains nothing."""
    steps = [step for eqn in segment for step in calls.steps(eqn)]
    largest = max((equations.size(var) for step in steps for var in step.outvars), default=0)
    found = Kind.UNKNOWN
    for step in steps:
        out = step.outvars[0]
        is_large = equations.size(out) == largest or rounding.is_activation(out, graph.role(out))
        if is_large and not kinds.is_a(step, Kind.LINEAR):
            found |= kinds.kind_of(step)
    return found


def _with_own_casts(
    graph: Graph, reads: Mapping[Var, int], segment: Segment, found: Kind
) -> Iterator[tuple[Segment, Kind]]:
    """Gives a segment its own upcasts of the half activations that it reads.

    Its checkpoint then saves them in half, and not as the fp32 copy that another segment made.
    """
    renamed: dict[Var, Var] = {}
    casts = []
    for var in equations.inputs_of(segment) if found else ():
        cast = graph.producer(var)
        upcasts = cast and (equations.is_upcast(cast) or cast.primitive.name == "rescale")
        if not (cast and upcasts and rounding.is_activation(var, graph.role(var))):
            continue
        half, *others = cast.invars
        if reads[var] > 2 and equations.aval(half).dtype in HALF:
            # Three or more cotangents must be summed in fp32. `with_tangent` sends this segment's
            # cotangent to the original upcast, where that sum is taken.
            if others:
                continue
            view = equations.new_eqn(cast, with_tangent_p, [half, var], half := Var(half.aval))
            yield [view], Kind.UNKNOWN
        renamed[var] = Var(var.aval)
        casts.append(cast.replace(invars=[half, *others], outvars=[renamed[var]]))
    yield [*casts, *(equations.substituted(eqn, renamed) for eqn in segment)], found


def _checkpoint(segment: Segment, readers: Readers, is_costly: bool) -> JaxprEqn:
    """A segment as one checkpoint. It saves its inputs and the results of its reductions."""
    whole = equations.checkpoint(segment, readers, _is_reduction)
    body = whole.params["jaxpr"]
    binders, barriers = list(body.invars), []
    largest = max(equations.size(var) for eqn in segment for var in eqn.outvars)
    for index, var in enumerate(body.invars):
        # Without a barrier, XLA would store a costly fp32 result rather than compute it again.
        is_large = equations.size(var) == largest and equations.dtype(var) in (*HALF, FLOAT32)
        if is_costly and is_large:
            binders[index] = raw = Var(var.aval)
            barriers.append(
                equations.new_eqn(segment[0], remat_barrier_p, [raw], var, raised=False)
            )
    guarded = equations.jaxpr_of(binders, body.outvars, [*barriers, *segment])
    return whole.replace(params={**whole.params, "jaxpr": guarded})


def _is_reduction(primitive: Primitive, *_: object, **__: object) -> bool:
    return Kind.REDUCTION in kinds.KINDS.get(primitive.name, Kind.UNKNOWN)


def _tie_sensitive(view: View) -> set[JaxprEqn]:
    """The equations that test values for exact equality with a maximum or minimum.

    XLA may fuse a recomputation differently, and so round it differently. Then no element equals
    the saved maximum, and a gradient is silently lost. So these equations are never recomputed.
    """
    return _differentiated_extremes(view) | _comparisons_with_extremes(view)


def _differentiated_extremes(view: View) -> set[JaxprEqn]:
    """The maxima and minima that have a derivative, unlike the maximum in a softmax."""

    def is_active(eqn: JaxprEqn, read: list[Var]) -> bool:
        matters = any(map(equations.is_inexact, read)) or bool(eqn.effects)
        return matters and eqn.primitive.name != "stop_gradient"

    active = equations.upstream(view.eqns, view.outvars, is_active)
    return {eqn for eqn in active if eqn.primitive.name in _EXTREMES}


def _comparisons_with_extremes(view: View) -> set[JaxprEqn]:
    """The comparisons that read a maximum or minimum, or a value cheaply computed from one."""
    extremes, found = set[Var](), set()
    for eqn in view.eqns:
        name, operands = eqn.primitive.name, list(equations.variables(eqn.invars))
        if name in _EXTREMES or name == "reduce_window_max" or kinds.is_a(eqn, Kind.DECISION):
            extremes.update(filter(equations.is_inexact, eqn.outvars))
        elif not extremes.isdisjoint(operands):
            if name in _COMPARISONS or (name in ("clamp", "max", "min") and len(operands) > 1):
                found.add(eqn)
            if kinds.is_a(eqn, Kind.LAYOUT | Kind.ELEMENTWISE) and not kinds.is_a(eqn, Kind.COSTLY):
                extremes.update(filter(equations.is_inexact, eqn.outvars))
    return found


def _raise_in_recomputation(
    _policy: object, unknown: Sequence[bool], present: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn, list[bool], list[bool], list[Var]]:
    """The partial evaluation rule that turns the barrier on only in the recomputation."""
    raised = eqn.replace(params={"raised": True})
    residuals = [] if present[0] else [x for x in eqn.invars if isinstance(x, Var)]
    return (None if unknown[0] else eqn), raised, list(unknown), [True], residuals


# Keeps XLA from merging a recomputation with the original. `jax.checkpoint`'s own barrier would
# also cover the fp32 cotangents, and so force them into memory.
remat_barrier_p = define(
    "remat_barrier", lambda _, x, raised: lax.optimization_barrier(x) if raised else x
)
ad.defjvp(remat_barrier_p, lambda tangent, _, raised: tangent)
ad.primitive_transposes[remat_barrier_p] = lambda cotangent, _, raised: [cotangent]
batching.defvectorized(remat_barrier_p)
partial_eval.partial_eval_jaxpr_custom_rules[remat_barrier_p] = _raise_in_recomputation
