"""Where each value comes from: a walk from the inputs forwards, through calls and loops.

A layer's result is `ROUNDED`. It becomes `EXACT` when the model mixes fp32 data into it, or adds a
step that may be small. Only what the program computes counts, and never where it was written.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from jax.extend.core import JaxprEqn, Literal

from mpjax._engine.jaxprs import calls, equations, flags, kinds, matmuls, treatments
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role
from mpjax._engine.jaxprs.flow import Flow, Node
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.regions import Origin
from mpjax._engine.jaxprs.treatments import Treatment

if TYPE_CHECKING:
    from mpjax._engine.jaxprs.graph import Graph

_LARGEST_FLOAT16 = 65504
_ACTIVE = Role.ROUNDED | Role.EMBEDDED
_CONTENTS = ~(flags.FROM_STATE | Role.COMBINED)
_NORMALISED_AWAY = Role.BIASED | Role.SCALED | Role.EXACT | Role.UNFIT | Role.WIDE


def lookup(graph: Graph, atom: Atom) -> Role:
    if isinstance(atom, Literal):
        if equations.shape(atom):
            return flags.INPUT
        is_huge = equations.is_inexact(atom) and _LARGEST_FLOAT16 < abs(atom.val) < math.inf
        return Role.UNFIT if is_huge else Role.CONSTANT
    return flags.PARAMETER if atom in graph.parameters else graph.roles.get(atom, flags.INPUT)


def infer(graph: Graph) -> None:
    graph.roles.update(zip(graph.invars, graph.place.roles or (), strict=False))
    _add_steps(flow := _flow(), graph)
    flow.solve()


def infer_inside(graph: Graph, call: JaxprEqn) -> None:
    _add_call(flow := _flow(settled=graph), graph, call)
    flow.solve()


def _flow(settled: Graph | None = None) -> Flow[Role]:
    return Flow(lambda graph: graph.roles, lookup, settled)


def _add_steps(flow: Flow[Role], graph: Graph) -> None:
    for eqn in graph.eqns:
        if kinds.is_a(eqn, Kind.CALL):
            _add_call(flow, graph, eqn)
        else:
            flow.step([(graph, atom) for atom in eqn.invars], functools.partial(_step, graph, eqn))


def _step(graph: Graph, eqn: JaxprEqn) -> list[tuple[Node, Role]]:
    operands = [lookup(graph, atom) for atom in eqn.invars]
    role = flags.union(operands, Role.CONSTANT).ancestry
    if kinds.is_a(eqn, Kind.MATMUL):
        treatment = graph.treatments[eqn.outvars[0]] = treatments.decide(graph, eqn, operands)
        role |= Role.LAYERS | _of_matmul(graph, eqn, treatment)
        role |= Role.COMBINED if role.is_parameter else Role.CONSTANT
    else:
        role |= _contents(graph, eqn, operands) & _CONTENTS | _of_state(graph, eqn, operands)
        role |= _of_terms(eqn, operands)
    return [((graph, var), role) for var in eqn.outvars]


def _add_call(flow: Flow[Role], graph: Graph, eqn: JaxprEqn) -> None:
    nested, carries = graph.nested(eqn), dict(calls.carries(eqn))
    giving = [inner for body, inner in nested if body.gives_results]
    for body, inner in nested:
        for n, var in zip(body.operands or (), inner.invars, strict=False):
            flow.link((graph, eqn.invars[n]), (inner, var))
        _add_steps(flow, inner)
    for body, inner in nested:
        for n, var in zip(body.operands or (), inner.invars, strict=False):
            if n in carries:  # the next turn reads what this one gives
                flow.link((giving[0], giving[0].outvars[carries[n]]), (inner, var))
    for inner in giving:
        for atom, var in zip(inner.outvars, eqn.outvars, strict=True):
            flow.link((inner, atom), (graph, var))
    for n, result in carries.items():
        flow.link((graph, eqn.invars[n]), (graph, eqn.outvars[result]))
    if not giving:
        flow.step([(graph, atom) for atom in eqn.invars], functools.partial(_unknown, graph, eqn))


def _unknown(graph: Graph, eqn: JaxprEqn) -> list[tuple[Node, Role]]:
    role = flags.union(map(graph.role, eqn.invars), flags.INPUT).ancestry | Role.EXACT
    return [((graph, var), role) for var in eqn.outvars]


def _of_matmul(graph: Graph, eqn: JaxprEqn, treatment: Treatment) -> Role:
    if treatment.half is None:
        return Role.EXACT | (Role.WIDE if graph.region(eqn).wants_float32 else Role.CONSTANT)
    if treatment.has_float32_result:
        return Role.EXACT
    return Role.ROUNDED | (Role.CONVOLVED if matmuls.is_convolution(eqn) else Role.CONSTANT)


def _of_terms(eqn: JaxprEqn, roles: list[Role]) -> Role:
    if not any(map(equations.is_inexact, eqn.outvars)):
        return Role.CONSTANT
    pairs = zip(eqn.invars, roles, strict=True)
    arrays = {id(atom) for atom, role in pairs if role.ancestry and equations.is_inexact(atom)}
    if len(arrays) > 1 and not kinds.is_a(eqn, Kind.LAYOUT):
        return Role.COMBINED
    return flags.union(roles, Role.CONSTANT) & Role.COMBINED


def _of_state(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Role:
    if equations.is_widening(eqn):
        half = equations.dtype(eqn.invars[0])
        is_state = flags.STORED_IN[half] in graph.use(eqn.outvars[0])
        return flags.HELD_IN[half] if is_state else Role.CONSTANT
    is_moved = kinds.moves(eqn) or equations.is_conversion(eqn)
    if not (is_moved and any(map(equations.is_float32, eqn.outvars))):
        return Role.CONSTANT
    return flags.union(roles, Role.CONSTANT) & flags.FROM_STATE


def _contents(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Role:
    kind, region = kinds.of(eqn), graph.region(eqn)
    # Indices and predicates choose among values, and put nothing of their own into them.
    floats = [
        role for atom, role in zip(eqn.invars, roles, strict=True) if equations.is_inexact(atom)
    ]
    held = flags.union(floats, Role.CONSTANT)
    if eqn.primitive.name == "gather" and not held & _ACTIVE:
        is_table = held.is_parameter or not region.knows_parameters
        return held | Role.LAYERS | (Role.EMBEDDED if is_table and region.is_half else held)
    if Kind.LAYOUT in kind:
        joins_input = held & _ACTIVE and any(Role.DATA in r and not r & _ACTIVE for r in floats)
        return held | Role.UNFIT if joins_input else held
    if Kind.REDUCTION in kind:
        return Role.STATISTIC
    if region.wants_float32:
        return Role.EXACT | Role.WIDE
    if not held & _ACTIVE:
        if Kind.PRODUCT in kind and _scales_a_statistic(roles):
            return held | Role.SCALED
        return held if floats else Role.EXACT if any(roles) else Role.CONSTANT
    held &= ~Role.STATISTIC
    if region.origin is Origin.BATCHNORM:
        return held & ~_NORMALISED_AWAY | Role.BIASED
    if Kind.SUM in kind:
        return _of_sum(graph, eqn, roles)
    if Kind.PRODUCT in kind:
        return _of_product(graph, eqn, roles)
    return held if kind & (Kind.ELEMENTWISE | Kind.POOLING) else held | Role.EXACT


def _of_sum(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Role:
    side = 0 if roles[0] & _ACTIVE else 1
    main, other, term = roles[side], roles[1 - side], graph.source(eqn.invars[1 - side])
    if other & _ACTIVE:
        # In `state + dt * f(state)`, half precision could drop the steps.
        has_steps = Role.SCALED in main | other
        return (main | other) & ~Role.SCALED | (Role.EXACT if has_steps else Role.CONSTANT)
    if Role.STATISTIC in other:
        return main
    main |= other & (Role.WIDE | Role.UNFIT)
    may_be_bias = other.is_parameter or not graph.region(eqn).knows_parameters
    is_vector = equations.is_vector(term) and 1 < equations.size(term) < equations.size(
        eqn.outvars[0]
    )
    is_bias = may_be_bias and is_vector and Role.BIASED not in main
    return main | (Role.BIASED if is_bias else Role.EXACT)


def _of_product(graph: Graph, eqn: JaxprEqn, roles: list[Role]) -> Role:
    side = 0 if roles[0] & _ACTIVE else 1
    main, other = roles[side], roles[1 - side]
    if other & _ACTIVE:
        # The product is as coarse as its coarser factor. A gate may be nearly shut, but a value
        # that gates itself, as in SiLU, is no smaller than after any other activation function.
        gated = (main | other) & ~Role.EXACT | main & other & Role.EXACT
        is_self_gated = _argument(graph, eqn.invars[0]) is _argument(graph, eqn.invars[1])
        return gated if is_self_gated else gated | Role.SCALED
    if Role.STATISTIC in other:
        return main & ~_NORMALISED_AWAY | other & Role.SCALED
    if graph.is_near_one(eqn.invars[1 - side]):
        return main
    return main | Role.SCALED | other & Role.UNFIT


def _scales_a_statistic(roles: list[Role]) -> bool:
    """Whether it joins a norm's factor with an array, such as a learned scale or a step size."""
    others = [role for role in roles if Role.STATISTIC not in role]
    return len(others) == 1 and bool(others[0].ancestry)


def _argument(graph: Graph, atom: Atom, depth: int = 8) -> Atom:
    """The earliest value from which a few elementwise steps and constants alone make this one."""
    eqn = graph.producer(atom)
    if eqn is None or not depth or not kinds.is_a(eqn, Kind.ELEMENTWISE):
        return atom
    varying = {x for x in equations.variables(eqn.invars) if graph.constant(x) is None}
    found = {_argument(graph, x, depth - 1) for x in varying}
    return found.pop() if len(found) == 1 else atom
