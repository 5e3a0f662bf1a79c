"""`gradients=scaled`: finding the span of a converted jaxpr in which cotangents are fp16.

    y    = half_matmul x w              y    = scaled_cotangents[half_matmul] x w
    loss = mean (cross_entropy y)  ->   loss = mean (cross_entropy y)

The span ends at the last fp16 values, and not with the call. The cotangent of a loss is 1, which
says nothing of how small its mean makes the others.
"""

import functools
import numbers
from collections.abc import Hashable, Iterable, Iterator, Sequence

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Var

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._context import TraceContext
from mpjax._dtypes import FLOAT16
from mpjax._engine.jaxprs import anchors, calls, equations, inlining, kinds, linearity
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.passes import remat
from mpjax._engine.primitives.chunks import in_chunks_p
from mpjax._engine.primitives.cotangent_scaling import Scaling, with_scaled_cotangents
from mpjax._engine.primitives.half_matmul import half_matmul_p

# Set by `mpjax.grad`, whose scale must still be able to cure an overflow by backing off.
under_loss_scale = TraceContext(False)


class Unscalable(Exception):
    """Its text says why."""


def rewritten(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """In the same form, with its fp16 cotangents scaled."""
    body = jax_internals.body_of(jaxpr)
    leading, last, after = _split_at_last_half(body)
    before, span = _split_at_first_half(leading)
    read = {*equations.inputs_of(after), *equations.variables(body.outvars)}
    outputs = [var for eqn in span for var in eqn.outvars if var in read]
    if any(map(equations.is_inexact, outputs)):
        # A small result that is not the last, such as a router's loss, says little of the others.
        early = (var for eqn in span if eqn not in last for var in eqn.outvars)
        means = {var for var in early if var in read and equations.is_vector(var)}
        span = [eqn if means.isdisjoint(eqn.outvars) else _entered(eqn) for eqn in span]
        span = _scaled(span, outputs, means, body)
    return jax_internals.with_body(jaxpr, body.replace(eqns=[*before, *span, *after]))


def _entered(eqn: JaxprEqn) -> JaxprEqn:
    """With a span inside, if it may hold a loss."""
    is_entered = calls.may_hold_a_loss(eqn) and not remat.is_ours(eqn)
    return calls.map_bodies(eqn, lambda body: rewritten(body.jaxpr)) if is_entered else eqn


def _scaled(
    span: list[JaxprEqn], outputs: list[Var], means: set[Var], like: Jaxpr
) -> list[JaxprEqn]:
    inner = equations.jaxpr_of(equations.inputs_of(span), outputs, span, like)
    scaling = _scaling(inner, frozenset(n for n, var in enumerate(outputs) if var in means))
    fn = with_scaled_cotangents(functools.partial(jax_internals.evaluate, inner), scaling)
    site = max(span, key=lambda eqn: any(map(_varies, eqn.outvars)))
    with jax_internals.as_when_traced(site):
        traced = jax_internals.trace_on_types(
            anchors.with_our_rule(fn), [var.aval for var in inner.invars], like
        )
    source = site.source_info.replace(name_stack=source_info_util.new_name_stack())
    call = site.replace(invars=list(inner.invars), outvars=outputs, source_info=source)
    return _inlined(call, traced)


def _split_at_last_half(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], set[JaxprEqn], list[JaxprEqn]]:
    """The fp16 equations with all that must run before them; the last of those; and the rest."""
    pending, needed, is_ordered = list(jaxpr.eqns), set[Var](), False
    leading, last, after = list[JaxprEqn](), set[JaxprEqn](), list[JaxprEqn]()
    while pending:
        eqn = pending.pop()
        is_anchored = bool(anchors.of([eqn]))
        leads = not needed.isdisjoint(eqn.outvars) or (is_ordered and is_anchored)
        if not leads and _is_half(eqn):
            if remat.is_ours(eqn):  # it may hold both an fp16 result and the loss
                pending += _inlined(eqn, eqn.params["jaxpr"])
                continue
            if _is_a_weighted_sum(eqn):
                after += _scaled([eqn], list(eqn.outvars), set(), jaxpr)[::-1]
                continue
            _require_no_hidden_loss(eqn)
            has_half_ends = any(map(_is_float16, eqn.invars + eqn.outvars))
            only_narrows = equations.is_conversion(eqn) and not _is_float16(eqn.invars[0])
            leads = (has_half_ends or not calls.may_hold_a_loss(eqn)) and not only_narrows
            last.add(eqn := _entered(eqn))
        if leads:
            needed.update(equations.variables(eqn.invars))
            is_ordered |= is_anchored
        (leading if leads else after).append(eqn)
    return leading[::-1], last, after[::-1]


def _is_a_weighted_sum(eqn: JaxprEqn) -> bool:
    """Such as `losses @ weights`. It gets a span of its own, since it may take a mean."""
    return (
        eqn.primitive is half_matmul_p
        and equations.is_vector(eqn.outvars[0])
        and all(map(equations.is_float32, (*eqn.invars[:2], *eqn.outvars)))
    )


def _require_no_hidden_loss(eqn: JaxprEqn) -> None:
    is_closed = anchors.has_own_rule(eqn) or kinds.is_a(eqn, Kind.KERNEL | Kind.OPAQUE)
    if is_closed and any(equations.is_inexact(x) and not equations.shape(x) for x in eqn.outvars):
        raise Unscalable(
            "a custom rule or kernel holds both its last fp16 layer and its loss, so the size of "
            "that layer's cotangents cannot be seen"
        )


def _split_at_first_half(eqns: Sequence[JaxprEqn]) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """Those that can run before all fp16 equations, and the rest."""
    before, span, made, is_ordered = list[JaxprEqn](), list[JaxprEqn](), set[Var](), False
    for eqn in eqns:
        is_anchored = bool(anchors.of([eqn]))
        follows = (is_ordered and is_anchored) or not made.isdisjoint(
            equations.variables(eqn.invars)
        )
        if follows := follows or _is_half(eqn):
            made.update(eqn.outvars)
            is_ordered |= is_anchored
        (span if follows else before).append(eqn)
    return before, span


def _inlined(call: JaxprEqn, callee: AnyJaxpr) -> list[JaxprEqn]:
    """For a callee that makes each of its results. They become the call's own variables."""
    eqns, results = inlining.expand(call, callee)
    renamed = dict(zip(equations.variables(results), call.outvars, strict=True))
    return [
        equations.substituted(eqn, renamed).replace(
            outvars=[renamed.get(x, x) for x in eqn.outvars]
        )
        for eqn in eqns
    ]


def _at_any_depth(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for eqn in eqns:
        yield eqn
        yield from _at_any_depth(calls.held_by(eqn))


def _is_float16(atom: Atom) -> bool:
    return equations.is_array(atom) and equations.dtype(atom) == FLOAT16


def _is_half(eqn: JaxprEqn) -> bool:
    return any(
        any(map(_is_float16, each.invars + each.outvars)) or each.params.get("half") is FLOAT16
        for each in _at_any_depth([eqn])
    )


def _varies(var: Var) -> bool:
    return equations.is_array(var) and bool(equations.aval(var).manual_axis_type.varying)


def _scaling(span: Jaxpr, means: frozenset[int]) -> Scaling:
    steps = [step for eqn in span.eqns for step in calls.steps(eqn)]
    if not all(equations.is_array(x) for eqn in steps for x in eqn.invars + eqn.outvars):
        raise Unscalable("a Ref is read or written among its fp16 layers")
    if hijax := next((eqn for eqn in steps if jax_internals.hijax_primitive(eqn)), None):
        raise Unscalable(f"the hijax primitive {kinds.name_of(hijax)} is among its fp16 layers")
    if any(jax_internals.defers_a_sum(equations.aval(var)) for var in span.outvars):
        raise Unscalable("the sharding of a result is reduced or unreduced")
    own = list(_at_any_depth(span.eqns))
    fused = [eqn.params["work"] for eqn in own if eqn.primitive is in_chunks_p]
    own += _at_any_depth(eqn for work in fused for eqn in work.absorbed)
    pullbacks = [jax_internals.body_of(_pullback(eqn)) for eqn in own if _has_a_derivative(eqn)]
    both_ways = [*span.eqns, *(eqn for pullback in pullbacks for eqn in pullback.eqns)]
    return Scaling(
        means=means,
        sums_in_half=any(map(_sums_in_half, own)),
        under_loss_scale=under_loss_scale.value,
        maps_tangents=not any(eqn.primitive.name in ("cond", "custom_vjp_call") for eqn in own),
        axes=_axes_of(both_ways),
        may_repeat=not any(map(jax_internals.has_side_effects, both_ways))
        and not any(jax_internals.defers_a_sum(equations.aval(var)) for var in span.invars),
    )


def _has_a_derivative(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") and anchors.has_own_rule(
        eqn
    )


def _pullback(eqn: JaxprEqn) -> AnyJaxpr:
    rule = f"the custom rule of {jax_internals.function_of(eqn.params['call_jaxpr'])}"
    try:
        pullback = linearity.pullback_of(eqn)
    except Exception as error:  # the rule is the model's own code, and may not be meant to run
        raise Unscalable(f"{rule} raises {type(error).__name__}") from error
    if not linearity.is_linear(pullback, len(eqn.invars)):
        raise Unscalable(
            f"{rule} is not linear in its cotangent, so a scale would change its result"
        )
    return pullback


def _sums_in_half(eqn: JaxprEqn) -> bool:
    """cuDNN gives a kernel's gradient in fp16, and so does a matmul that the model made half."""
    if eqn.primitive is half_matmul_p:
        return eqn.params["matmul"].op is jax.lax.conv_general_dilated_p
    return eqn.primitive is jax.lax.conv_general_dilated_p or (
        kinds.is_a(eqn, Kind.MATMUL) and any(map(_is_float16, eqn.invars))
    )


def _axes_of(eqns: Iterable[JaxprEqn]) -> frozenset[Hashable]:
    """Those that the equations' collectives name, without the ones that they bind themselves."""
    found = set[Hashable]()
    for eqn in eqns:
        named = jax.tree.leaves([eqn.params.get(key) for key in ("axes", "axis_name")])
        inner = _axes_of(calls.held_by(eqn)) - jax_internals.axes_bound_by(eqn)
        found.update(inner, (axis for axis in named if not isinstance(axis, numbers.Integral)))
    return frozenset(found)
