"""One spelling for each operation, so that a pass needs one pattern for it.

c = add bias y                       c = add y bias
d = custom_jvp_call[name=relu] c  -> d = relu c
"""

import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._engine.jaxprs import calls, equations, inlining, regions
from mpjax._engine.jaxprs.regions import Region
from mpjax._engine.primitives.relu import relu_p

COMMUTATIVE = frozenset({"add", "add_any", "max", "min", "mul"})


class NormalForm(NamedTuple):
    jaxpr: Jaxpr
    parameters: frozenset[Var]
    consts: Mapping[Var, object]


_cache: weakref.WeakKeyDictionary[AnyJaxpr, dict[bool, NormalForm]] = weakref.WeakKeyDictionary()


def of(jaxpr: AnyJaxpr, region: Region) -> NormalForm:
    known = _cache.setdefault(jaxpr, {})
    if region.is_minimal not in known:
        known[region.is_minimal] = compute(jaxpr, region, inlining.is_plain)
    return known[region.is_minimal]


def compute(
    jaxpr: AnyJaxpr, region: Region, should_inline: Callable[[JaxprEqn], bool]
) -> NormalForm:
    body = jax_internals.body_of(jaxpr)
    inlined, outvars = inlining.inline(body.eqns, body.outvars, should_inline)
    eqns, parameters = [], set[Var]()
    for eqn in inlined:
        if regions.marks_a_parameter(eqn):
            parameters.update(equations.variables(eqn.invars))
        else:
            eqns.append(_respelled(eqn, region))
    normal = body.replace(eqns=eqns, outvars=outvars, debug_info=body.debug_info)
    consts = dict(zip(body.constvars, jax_internals.consts_of(jaxpr), strict=False))
    return NormalForm(normal, frozenset(parameters), consts)


def _respelled(eqn: JaxprEqn, region: Region) -> JaxprEqn:
    if eqn.primitive.name in COMMUTATIVE:
        first, second = eqn.invars
        if equations.size(first) < equations.size(second):
            return eqn.replace(invars=[second, first])
    elif _is_relu(eqn) and not region.of(eqn).is_minimal:
        return equations.beside(eqn, relu_p, eqn.invars, *eqn.outvars)
    return eqn


def _is_relu(eqn: JaxprEqn) -> bool:
    if not jax_internals.is_jax_function(eqn, "relu") or len(eqn.invars) != 1:
        return False
    steps = list(calls.steps(eqn))
    return (
        [step.primitive.name for step in steps] == ["max"]
        and any(isinstance(atom, Literal) and atom.val == 0 for atom in steps[0].invars)
        and eqn.invars[0].aval == eqn.outvars[0].aval
        and equations.is_float32(eqn.outvars[0])
    )
