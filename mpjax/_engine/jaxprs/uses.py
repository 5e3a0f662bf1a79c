"""Where each value goes: a walk from the outputs backwards, through calls and loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from mpjax._dtypes import BFLOAT16, FLOAT16, DType
from mpjax._engine.jaxprs import (
    anchors,
    calls,
    equations,
    flags,
    kinds,
    matmuls,
    regions,
    treatments,
)
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Use
from mpjax._engine.jaxprs.flow import Flow, Node
from mpjax._engine.jaxprs.kinds import Kind

if TYPE_CHECKING:
    from mpjax._engine.jaxprs.graph import Graph

READ_AS = {BFLOAT16: Use.AS_BFLOAT16, FLOAT16: Use.AS_FLOAT16}
# A carry's cotangent may gain a term in every turn, and a bf16 sum of like terms stops at 256.
_LONG_LOOP = 128
_THROUGH_SUMS = Use.MATMUL | Use.DECISION | Use.PHASE | Use.INDEX


def half_that_all_read(use: Use) -> DType | None:
    """The dtype to which every reader rounds a value, if there is one."""
    return next((half for half, way in READ_AS.items() if use & flags.READINGS == way), None)


def infer(graph: Graph, changed: JaxprEqn | None = None) -> None:
    """For the whole graph, or only inside a call that a pass has changed."""
    flow = Flow(lambda graph: graph.uses, type(graph).use, settled=graph if changed else None)
    given = graph.place.uses
    for n, atom in enumerate(graph.outvars):
        flow.seed((graph, atom), given if isinstance(given, Use) else given[n])
    _add_steps(flow, graph, [changed] if changed else graph.eqns)
    flow.solve()


def _add_steps(flow: Flow[Use], graph: Graph, eqns: Sequence[JaxprEqn]) -> None:
    for eqn in reversed(eqns):
        if kinds.is_a(eqn, Kind.CALL):
            _add_call(flow, graph, eqn)
        else:
            flow.step([(graph, var) for var in eqn.outvars], functools.partial(_step, graph, eqn))


def _step(graph: Graph, eqn: JaxprEqn) -> list[tuple[Node, Use]]:
    result = flags.union(map(graph.use, eqn.outvars), Use.NONE)
    if not (result or eqn.effects):
        return []
    use = _with_stores(graph, eqn, _of_operands(graph, eqn, result), result)
    use &= ~(Use.LAYER | Use.SOFTMAX)
    return [((graph, x), use | _ends(graph, eqn, n, result)) for n, x in enumerate(eqn.invars)]


def _ends(graph: Graph, eqn: JaxprEqn, index: int, result: Use) -> Use:
    """Whether an operand reaches another layer, and whether it reaches a softmax before that."""
    if kinds.is_a(eqn, Kind.MATMUL):
        return result & Use.LAYER if matmuls.only_sums(eqn, index) else Use.LAYER
    if not kinds.is_a(eqn, Kind.ELEMENTWISE | Kind.LAYOUT):
        return result & Use.LAYER
    begins = Use.LOGITS in _begun(graph, eqn)
    return result & (Use.LAYER | Use.SOFTMAX) | (Use.SOFTMAX if begins else Use.NONE)


def _add_call(flow: Flow[Use], graph: Graph, eqn: JaxprEqn) -> None:
    nested, carries = graph.nested(eqn), dict(calls.carries(eqn))
    giving = [inner for body, inner in nested if body.gives_results]
    for body, inner in nested:
        for n, atom in enumerate(inner.outvars):
            for var in [eqn.outvars[n]] if body.gives_results else eqn.outvars:
                flow.link((graph, var), (inner, atom))
            if not body.gives_results:
                flow.seed((inner, atom), flags.OUTPUT)
        _add_steps(flow, inner, inner.eqns)
    for body, inner in nested:
        for n, var in zip(body.operands or (), inner.invars, strict=False):
            if n in carries:  # the next turn reads what this one gives
                output = giving[0], giving[0].outvars[carries[n]]
                flow.step([(inner, var)], functools.partial(_carried, eqn, inner, var, output))
    for body, inner in nested:
        for place, var in enumerate(inner.invars):
            for atom in eqn.invars if body.operands is None else [eqn.invars[body.operands[place]]]:
                flow.link((inner, var), (graph, atom))
    for n, result in carries.items():
        flow.link((graph, eqn.outvars[result]), (graph, eqn.invars[n]))
    # A rule may read any operand, and is traced only later. A branch reads its index itself.
    passed = {n for body, _ in nested for n in body.operands or ()}
    for n, atom in enumerate(eqn.invars):
        if n not in passed or anchors.has_own_rule(eqn):
            flow.seed((graph, atom), Use.AS_FLOAT32)


def _carried(loop: JaxprEqn, body: Graph, var: Atom, output: Node) -> list[tuple[Node, Use]]:
    if not (use := body.use(var)) & flags.STORES:  # half state is the model's own
        is_long = equations.count([loop.params.get("length", 1)]) >= _LONG_LOOP
        use |= Use.RUNNING_SUM | Use.AS_FLOAT32 if Use.CARRY in use else Use.NONE
        use |= Use.RUNNING_SUM if is_long else Use.NONE
    return [(output, use | Use.CARRY)]


def is_a_store(graph: Graph, eqn: JaxprEqn) -> bool:
    """Also the cast after `half.at[i].set(wide)`, for which JAX widens the whole array."""
    made = graph.producer(eqn.invars[0]) if equations.is_conversion(eqn) else None
    is_scatter = made is not None and made.primitive.name == "scatter"
    return (is_scatter and graph.readers(eqn.invars[0]) == [eqn]) or regions.is_a_store(eqn)


def _with_stores(graph: Graph, eqn: JaxprEqn, use: Use, result: Use) -> Use:
    is_cast, unread = equations.is_conversion(eqn), use & ~flags.READINGS
    if is_cast and (half := equations.dtype(eqn.outvars[0])) in READ_AS:
        stores = flags.STORED_IN[half] if is_a_store(graph, eqn) else result & flags.STORES
        return unread | READ_AS[half] | stores
    if result & flags.STORES and (is_cast or kinds.moves(eqn)):  # with which rounding commutes
        return unread | result & (flags.READINGS | flags.STORES)
    return use


def _of_operands(graph: Graph, eqn: JaxprEqn, result: Use) -> Use:
    kind, region = kinds.of(eqn), graph.region(eqn)
    if Kind.LAYOUT in kind:
        return result
    own = Use.BY_FLOAT32_REGION if region.wants_float32 else Use.NONE
    if Kind.MATMUL in kind:
        # Roles may yet keep a short contraction in fp32.
        is_short = matmuls.contraction_length(eqn) <= treatments.FEW_TERMS
        if treatments.obstacle(eqn, region, result) is None:
            is_exact = is_short or region.scales_operands
            reading = Use.AS_FLOAT32 if is_exact else READ_AS[region.compute]
            return Use.MATMUL | Use.UNSCALED | reading
        return Use.MATMUL | result & Use.PHASE | flags.OUTPUT | own
    if not kind or kinds.is_a(eqn, Kind.SOLVER | Kind.KERNEL | Kind.OPAQUE):
        return result & _THROUGH_SUMS | flags.OUTPUT | own
    if Kind.DECISION in kind:
        return result & Use.MATMUL | Use.DECISION | Use.AS_FLOAT32 | Use.UNSCALED | own
    if Kind.REDUCTION in kind:
        # A sum averages the rounding of its terms away, so what needs it exact needs not them.
        return result & _THROUGH_SUMS | Use.AS_FLOAT32 | Use.UNSCALED | own
    passed = result & _passed_on(graph, eqn) | _scaling(graph, eqn, result)
    return passed | _begun(graph, eqn) | Use.AS_FLOAT32 | own


def _passed_on(graph: Graph, eqn: JaxprEqn) -> Use:
    kind, passed = kinds.of(eqn), Use.MATMUL | Use.DECISION | Use.RUNNING_SUM
    if Kind.BOUNDED in kind or equations.dtype(eqn.outvars[0]) == jnp.bool_:
        return passed
    if Kind.COSTLY in kind:
        return passed | Use.PHASE
    if eqn.primitive.name == "relu":
        passed |= Use.CARRY
    if Kind.PRODUCT not in kind:
        return passed | Use.PHASE | Use.INDEX | Use.LOGITS
    # A computed factor is a norm's, a gate or a quantiser's, behind which lie ordinary layers.
    is_fixed = any(_is_fixed(graph, x) or equations.size(graph.source(x)) == 1 for x in eqn.invars)
    return passed | Use.PHASE | (Use.INDEX | Use.LOGITS if is_fixed else Use.NONE)


def _scaling(graph: Graph, eqn: JaxprEqn, result: Use) -> Use:
    """Masks and sums may stand between scores and their scale. A layer's bias may not."""
    onward, other = result & (Use.SCALED | Use.UNSCALED), eqn.invars[-1] if eqn.invars else None
    if other is None or not kinds.is_a(eqn, Kind.PRODUCT | Kind.SUM):
        return onward if eqn.primitive.name == "select_n" else Use.UNSCALED
    is_single = equations.size(source := graph.source(other)) == 1
    if kinds.is_a(eqn, Kind.SUM):
        return Use.UNSCALED if equations.is_vector(source) and not is_single else onward
    if graph.is_near_one(other):
        return onward
    return Use.SCALED if is_single or equations.shape(other)[-1:] == (1,) else Use.UNSCALED


def _begun(graph: Graph, eqn: JaxprEqn) -> Use:
    name, dtype = eqn.primitive.name, equations.dtype(eqn.outvars[0])
    # A complex number may be on its way to exp(1j * x).
    if kinds.is_a(eqn, Kind.PERIODIC) or jnp.issubdtype(dtype, jnp.complexfloating):
        return Use.PHASE
    if name == "convert_element_type" and jnp.issubdtype(dtype, jnp.integer):
        return Use.INDEX
    if name == "eq" and _is_made_by(graph, eqn.invars[1], "reduce_max", "reduce_min"):
        return Use.DECISION
    if name == "exp" and _is_made_by(graph, eqn.invars[0], "sub"):
        return Use.LOGITS
    return Use.NONE


def _is_made_by(graph: Graph, atom: Atom, *names: str) -> bool:
    made = graph.producer(graph.source(atom))
    return made is not None and made.primitive.name in names


def _is_fixed(graph: Graph, atom: Atom) -> bool:
    """Whether it is an input or a constant, and no result of the arithmetic nearby."""
    made = graph.producer(graph.source(atom))
    return made is None or kinds.is_a(made, Kind.LAYOUT) or graph.constant(atom) is not None
