"""Widening a stack of half weights inside its loop, one layer at a time.

    w32 = convert w16
    y   = scan[body] x w32   ->   y = scan[convert; body] x w16

Neither the stack nor its gradient then exists in fp32. Each element of that gradient is rounded in
the turn that makes it, which gives what rounding them all afterwards gave.
"""

from collections.abc import Iterable

from jax.extend.core import JaxprEqn

from mpjax._src.compat import jax_internals
from mpjax._src.ir import equations, kinds, rounding
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.kinds import Kind
from mpjax._src.passes import boundaries
from mpjax._src.rewrite.editor import Editor


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if eqn.primitive.name == "scan":
            first = sum(jax_internals.scan_operand_counts(eqn))
        elif kinds.is_a(eqn, Kind.REMAT):
            first = 0  # or the widened weight would be saved for the backward pass
        else:
            continue
        halves = {
            n: half
            for n, atom in enumerate(eqn.invars)
            if n >= first and (half := rounding.half_behind(graph, atom))
        }
        if halves and graph.region(eqn).origin is not None:
            new = edit.replace(eqn, details=_taken_from_grad(graph, eqn, halves))
            boundaries.narrow(new, halves, {})


def _taken_from_grad(graph: Graph, eqn: JaxprEqn, places: Iterable[int]) -> tuple[str, ...]:
    """The ids of the arrays whose rounding is done here for `mpjax.grad`."""
    firsts = equations.variables(rounding.first_copy(graph, eqn.invars[n]) for n in places)
    return tuple(str(id(graph.consts[x])) for x in firsts if x in graph.place.widened_by_grad)
