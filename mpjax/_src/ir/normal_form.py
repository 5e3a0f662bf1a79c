"""The normal form of a jaxpr: one spelling for each operation, so that a pass needs one pattern.

    c = jit[name=silu] a                   b = logistic a;  c = mul a b
    c = add bias y                    ->   c = add y bias
    d = custom_jvp_call[name=relu] c       d = relu c

Plain calls are inlined, the larger operand of a sum or product comes first, and `jax.nn.relu` is
one primitive. A checkpoint has no operand that it does not read. The marks on parameters are taken
out and remembered.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import calls, equations, kinds, regions
from mpjax._src.ir.define import relu_p
from mpjax._src.ir.kinds import COMMUTATIVE, Kind

_SCOPE = "jit("


def is_plain(eqn: JaxprEqn) -> bool:
    """Whether an equation is a call that may be inlined: one without effects or shardings."""
    if not kinds.is_a(eqn, Kind.PLAIN) or eqn.effects or not jax_internals.has_no_shardings(eqn):
        return False
    # Calls such as `jax.random.normal` stay whole: inlining gains nothing, and their bits change
    # with XLA's fusion.
    return calls.holds_a_matmul(eqn) or not any(
        step.primitive.name.startswith("random_") for step in calls.steps(eqn)
    )


def is_plain_when_not_differentiated(eqn: JaxprEqn) -> bool:
    """Like `is_plain`, but for inference, where checkpoints and custom rules do not matter."""
    has_rule = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    is_wrapper = kinds.is_a(eqn, Kind.REMAT) or (has_rule and calls.holds_a_matmul(eqn))
    return is_plain(eqn) or (is_wrapper and not eqn.effects)


def inline(
    eqns: Sequence[JaxprEqn], outvars: Sequence[Atom], should_inline: Callable[[JaxprEqn], bool]
) -> tuple[list[JaxprEqn], list[Atom]]:
    """Inlines calls at any depth. Returns the new equations and the outputs.

    The inputs, and the results of the other equations, remain the same variables.
    """
    renamed: dict[Var, Atom] = {}
    inlined = []
    for eqn in eqns:
        eqn = equations.substituted(eqn, renamed)
        if should_inline(eqn):
            body, outputs = inline(*expand(eqn, next(calls.bodies(eqn)).jaxpr), should_inline)
            inlined += body
            renamed.update(zip(eqn.outvars, outputs, strict=True))
        else:
            inlined.append(eqn)
    return inlined, equations.substitute(outvars, renamed)


def expand(call: JaxprEqn, callee: AnyJaxpr) -> tuple[list[JaxprEqn], list[Atom]]:
    """Returns the equations and outputs of `callee`, in new variables, on the call's operands."""
    body = jax_internals.body_of(callee)
    renamed: dict[Var, Atom] = dict(zip(body.invars, call.invars, strict=True))
    eqns = []
    for var, value in zip(body.constvars, jax_internals.consts_of(callee), strict=True):
        renamed[var] = copy = Var(var.aval)
        eqns.append(equations.new_eqn(call, primitives.copy_p, [Literal(value, var.aval)], copy))
    scopes = call.source_info.name_stack
    if call.primitive.name == "jit":
        scopes = scopes.extend(f"{_SCOPE}{call.params['name']})")
    # JAX's own helpers are traced once and cached, so their tracebacks lead to their first caller.
    # Their equations get this call's source line instead.
    source_of = (lambda _: call) if jax_internals.is_from_jax(body) else (lambda eqn: eqn)
    for eqn in body.eqns:
        outputs = [Var(var.aval) for var in eqn.outvars]
        source = source_of(eqn).source_info.replace(name_stack=scopes + eqn.source_info.name_stack)
        inputs = equations.substitute(eqn.invars, renamed)
        eqns.append(eqn.replace(invars=inputs, outvars=outputs, source_info=source))
        renamed.update(zip(eqn.outvars, outputs, strict=True))
    return eqns, equations.substitute(body.outvars, renamed)


def outermost_call(eqn: JaxprEqn) -> tuple[str, ...] | None:
    """The scopes down to the outermost jitted function that an equation was inlined from."""
    scopes = tuple(jax_internals.scope_names(eqn))
    depth = next((n for n, name in enumerate(scopes) if name.startswith(_SCOPE)), None)
    return None if depth is None else scopes[: depth + 1]


class NormalForm(NamedTuple):
    """A jaxpr, its variables that are marked as parameters, and the values of its constants."""

    jaxpr: Jaxpr
    parameters: frozenset[Var]
    consts: Mapping[Var, object]


_cache: weakref.WeakKeyDictionary[AnyJaxpr, dict[bool, NormalForm]] = weakref.WeakKeyDictionary()


def normalize(jaxpr: AnyJaxpr, region: regions.Region) -> NormalForm:
    """The normal form of a jaxpr that lies in this region. It is cached."""
    known = _cache.setdefault(jaxpr, {})
    if region.is_minimal not in known:
        known[region.is_minimal] = normalize_uncached(jaxpr, region, is_plain)
    return known[region.is_minimal]


def normalize_uncached(
    jaxpr: AnyJaxpr, region: regions.Region, should_inline: Callable[[JaxprEqn], bool]
) -> NormalForm:
    """The normal form of a jaxpr, with the caller's own choice of the calls to inline."""
    body = jax_internals.body_of(jaxpr)
    inlined, outvars = inline(body.eqns, body.outvars, should_inline)
    eqns, parameters = [], set[Var]()
    for eqn in inlined:
        if regions.marks_a_parameter(eqn):
            parameters.update(equations.variables(eqn.invars))
        else:
            eqns.append(_respelled(eqn, region))
    normal = body.replace(eqns=eqns, outvars=outvars, debug_info=body.debug_info)
    consts = dict(zip(body.constvars, jax_internals.consts_of(jaxpr), strict=False))
    return NormalForm(normal, frozenset(parameters), consts)


def _respelled(eqn: JaxprEqn, region: regions.Region) -> JaxprEqn:
    if eqn.primitive.name in COMMUTATIVE:
        first, second = eqn.invars
        if equations.size(first) < equations.size(second):
            return eqn.replace(invars=[second, first])
    elif _is_relu(eqn) and not region.at(eqn).is_minimal:
        return equations.new_eqn(eqn, relu_p, eqn.invars, *eqn.outvars)
    elif eqn.primitive.name == "remat2" and isinstance(eqn.params["prevent_cse"], bool):
        return eqn if eqn.effects else _without_unread_operands(eqn)
    return eqn


def _without_unread_operands(remat: JaxprEqn) -> JaxprEqn:
    """Haiku passes each checkpoint all the parameters, so it would count as a reader of each."""
    body = remat.params["jaxpr"]
    read = {*map(id, body.outvars), *(id(atom) for eqn in body.eqns for atom in eqn.invars)}
    if all(is_read := [id(var) in read for var in body.invars]):
        return remat
    inputs = list(compress(body.invars, is_read))
    params = {
        **remat.params,
        "jaxpr": body.replace(invars=inputs, debug_info=jax_internals.UNNAMED),
    }
    return remat.replace(invars=list(compress(remat.invars, is_read)), params=params)


def _is_relu(eqn: JaxprEqn) -> bool:
    """Whether an equation is a call of `jax.nn.relu`, in fp32 and with JAX's own rule."""
    if not jax_internals.is_jax_function(eqn, "relu") or len(eqn.invars) != 1:
        return False
    steps = list(calls.steps(eqn))
    return (
        [step.primitive.name for step in steps] == ["max"]
        and any(isinstance(atom, Literal) and atom.val == 0 for atom in steps[0].invars)
        and eqn.invars[0].aval == eqn.outvars[0].aval
        and equations.is_float32(eqn.outvars[0])
    )
