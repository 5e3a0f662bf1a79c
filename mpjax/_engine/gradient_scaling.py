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
from mpjax._engine.primitives.cotangent_scaling import SLACK, Scaling, with_scaled_cotangents

# Set by `mpjax.grad`, whose scale must still be able to cure an overflow by backing off.
under_loss_scale = TraceContext(False)


class Declined(Exception):
    """Its text says why."""


def rewritten(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """In the same form, with its fp16 cotangents scaled."""
    body = jax_internals.body_of(jaxpr)
    leading, after = _split_at_last_half(body.eqns)
    before, span = _split_at_first_half(leading)
    read = {*equations.inputs_of(after), *equations.variables(body.outvars)}
    outputs = [var for eqn in span for var in eqn.outvars if var in read]
    if not any(map(equations.is_inexact, outputs)):
        return jax_internals.with_body(jaxpr, body.replace(eqns=[*leading, *after]))
    inner = equations.jaxpr_of(equations.inputs_of(span), outputs, span, body)
    fn = with_scaled_cotangents(functools.partial(jax_internals.evaluate, inner), _scaling(inner))
    site = max(span, key=lambda eqn: any(map(_varies, eqn.outvars)))
    with jax_internals.as_when_traced(site):
        traced = jax_internals.trace_on_types(fn, [var.aval for var in inner.invars], body)
    source = site.source_info.replace(name_stack=source_info_util.new_name_stack())
    call = site.replace(invars=list(inner.invars), outvars=outputs, source_info=source)
    eqns = [*before, *_inlined(call, traced), *after]
    return jax_internals.with_body(jaxpr, body.replace(eqns=eqns))


def _split_at_last_half(eqns: Sequence[JaxprEqn]) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """The fp16 equations with all that must run before them, and the rest."""
    pending, needed, is_ordered = list(eqns), set[Var](), False
    leading, after = list[JaxprEqn](), list[JaxprEqn]()
    while pending:
        eqn = pending.pop()
        is_anchored = bool(anchors.of([eqn]))
        leads = not needed.isdisjoint(eqn.outvars) or (is_ordered and is_anchored)
        if not leads and _is_half(eqn):
            if remat.is_ours(eqn):  # it may hold both an fp16 result and the loss
                pending += _inlined(eqn, eqn.params["jaxpr"])
                continue
            if calls.may_hold_a_loss(eqn) and not any(map(_is_float16, eqn.invars + eqn.outvars)):
                eqn = calls.map_bodies(eqn, lambda body: rewritten(body.jaxpr))
            else:
                leads = not equations.is_conversion(eqn) or _is_float16(eqn.invars[0])
        if leads:
            needed.update(equations.variables(eqn.invars))
            is_ordered |= is_anchored
        (leading if leads else after).append(eqn)
    return leading[::-1], after[::-1]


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


def _scaling(span: Jaxpr) -> Scaling:
    if not all(map(equations.is_array, (*span.invars, *span.outvars))):
        raise Declined("a Ref is read or written among its fp16 layers")
    if any(jax_internals.defers_a_sum(equations.aval(var)) for var in span.outvars):
        raise Declined("the sharding of a result is reduced or unreduced")
    own = list(_at_any_depth(span.eqns))
    backward = [jax_internals.body_of(_pullback(eqn)) for eqn in own if _has_a_derivative(eqn)]
    producers = equations.producers(span.eqns)
    return Scaling(
        means=frozenset(
            n
            for n, var in enumerate(span.outvars)
            if equations.is_vector(var) and any(calls.bodies(producers[var]))
        ),
        sums_in_half=any(map(_sums_in_half, own)),
        slack=SLACK if under_loss_scale.value else 0,
        axes=_axes_of([*span.eqns, *(eqn for each in backward for eqn in each.eqns)]),
        may_repeat=not anchors.of(span.eqns)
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
        raise Declined(f"{rule} raises {type(error).__name__}") from error
    if not linearity.is_linear(pullback, len(eqn.invars)):
        raise Declined(f"{rule} is not linear in its cotangent, so a scale would change its result")
    return pullback


def _sums_in_half(eqn: JaxprEqn) -> bool:
    """cuDNN gives a kernel's gradient in fp16, and so does a matmul that the model made half."""
    if eqn.primitive.name == "half_matmul":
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
