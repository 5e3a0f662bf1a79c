"""Where each value comes from: a walk from the inputs forwards, through calls and loops.

Only what the program computes counts, and never where it was written.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jax.extend.core import JaxprEqn, Literal

from mpjax._compat import jax_internals
from mpjax._engine.jaxprs import calls, equations, flags, kinds, treatments
from mpjax._engine.jaxprs.calls import Body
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
_INHERITED = Role.PARAMETERS | Role.LAYERS | flags.INPUT
_NORMALISED_AWAY = Role.UNFIT | Role.WIDE


def lookup(graph: Graph, atom: Atom) -> Role:
    if isinstance(atom, Literal):
        if equations.shape(atom):
            return Role.DATA
        is_huge = equations.is_inexact(atom) and _LARGEST_FLOAT16 < abs(atom.val) < math.inf
        return Role.UNFIT if is_huge else Role.CONSTANT
    role = graph.roles.get(atom, graph.place.input_role)
    return Role.PARAMETERS | role & Role.PER_TURN if atom in graph.parameters else role


def inside(call: JaxprEqn, roles: list[Role]) -> list[Role]:
    """From the roles of a call's operands, those that they have in its body."""
    # JAX hoists a whole scan that reads only constants of an outer one.
    if call.primitive.name != "scan" or not any(Role.PER_TURN in role for role in roles):
        return roles
    consts, carried = jax_internals.scan_operand_counts(call)
    # The slices of a stack are constants of an outer scan if the stack is.
    return [role & ~Role.PER_TURN for role in roles[:consts]] + [
        role if n >= carried and role.ancestry else role | Role.PER_TURN
        for n, role in enumerate(roles[consts:])
    ]


def infer(graph: Graph, changed: JaxprEqn | None = None) -> None:
    """For the whole graph, or only inside a call that a pass has changed."""
    flow = Flow(lambda graph: graph.roles, lookup, settled=graph if changed else None)
    graph.roles.update(zip(graph.invars, graph.place.roles or (), strict=False))
    _add_steps(flow, graph, [changed] if changed else graph.eqns)
    flow.solve()


def _add_steps(flow: Flow[Role], graph: Graph, eqns: Sequence[JaxprEqn]) -> None:
    for eqn in eqns:
        if kinds.is_a(eqn, Kind.CALL):
            _add_call(flow, graph, eqn)
        else:
            flow.step([(graph, atom) for atom in eqn.invars], functools.partial(_step, graph, eqn))


def _step(graph: Graph, eqn: JaxprEqn) -> list[tuple[Node, Role]]:
    operands = [lookup(graph, atom) for atom in eqn.invars]
    role = flags.union(operands, Role.CONSTANT) & _INHERITED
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
    operands = [(graph, atom) for atom in eqn.invars]
    for body, inner in nested:
        flow.step(operands, functools.partial(_entering, graph, eqn, body, inner))
        _add_steps(flow, inner, inner.eqns)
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
        flow.step(operands, functools.partial(_unknown, graph, eqn))


def _entering(graph: Graph, eqn: JaxprEqn, body: Body, inner: Graph) -> list[tuple[Node, Role]]:
    roles = inside(eqn, list(map(graph.role, eqn.invars)))
    return [((inner, x), roles[n]) for n, x in zip(body.operands or (), inner.invars, strict=False)]


def _unknown(graph: Graph, eqn: JaxprEqn) -> list[tuple[Node, Role]]:
    role = flags.union(map(graph.role, eqn.invars), flags.INPUT) & _INHERITED
    return [((graph, var), role) for var in eqn.outvars]


def _of_matmul(graph: Graph, eqn: JaxprEqn, treatment: Treatment) -> Role:
    if treatment.half is None:
        return Role.WIDE if graph.region(eqn).wants_float32 else Role.CONSTANT
    return Role.CONSTANT if treatment.has_float32_result else Role.ROUNDED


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
        # Any other array may hold data, such as angles or coordinates.
        is_table = held.is_parameter and region.is_half
        return held | Role.LAYERS | (Role.EMBEDDED if is_table else held)
    if Kind.LAYOUT in kind:
        joins_input = held & _ACTIVE and any(Role.DATA in r and not r & _ACTIVE for r in floats)
        return held | Role.UNFIT if joins_input else held
    if Kind.REDUCTION in kind:
        return Role.STATISTIC
    if region.wants_float32:
        return Role.WIDE
    if not held & _ACTIVE:
        return held
    is_norm = Kind.PRODUCT in kind and any(Role.STATISTIC in r and not r & _ACTIVE for r in roles)
    if is_norm or region.origin is Origin.BATCHNORM:
        held &= ~_NORMALISED_AWAY
    return held & ~Role.STATISTIC
