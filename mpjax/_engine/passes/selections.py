"""Selecting elements in half, where the result would be rounded anyway.

    h = relu x            h16 = relu (convert x)
    y = conv h w    ->    h   = convert h16
                          y   = conv h w

Rounding commutes with a ReLU, a max pool, a concatenation and a resize. The backward pass then
reads the copy that the matmul saves.
"""

from jax.extend.core import JaxprEqn

from mpjax._engine.editor import Editor
from mpjax._engine.jaxprs import equations, kinds, rounding
from mpjax._engine.jaxprs.flags import Role
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.primitives.half_max_pool import half_max_pool_p

_MOST_REPEATS = 4


def run(graph: Graph, edit: Editor) -> None:
    if graph.place.in_derivative_rule:
        return
    for eqn in graph.eqns:
        if not selects(graph, eqn) or not graph.region(eqn).is_half:
            continue
        (out,) = eqn.outvars
        if Role.ROUNDED not in graph.role(out):
            continue
        if (half := rounding.half_of_all_readers(graph, out)) is None:
            edit.note(eqn, "its result is read in fp32")
        elif Role.WIDE in graph.role(out) or any(graph.role(x).is_parameter for x in eqn.invars):
            edit.note(eqn, "its cotangent is wanted in fp32")
        elif kinds.is_a(eqn, Kind.POOLING) and Role.UNFIT in graph.role(out):
            edit.note(eqn, "a mask's fill value may not fit")
        else:
            new = edit.replace(eqn)
            operands = [new.copy(x, half) if equations.is_inexact(x) else x for x in eqn.invars]
            primitive = half_max_pool_p if kinds.is_a(eqn, Kind.POOLING) else eqn.primitive
            new.convert(new.emit(primitive, operands, new.like(out, half), **eqn.params), out)


def selects(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether each element of its result is an element of an operand, or zero."""
    if not eqn.outvars or not equations.is_float32(eqn.outvars[0]):
        return False
    if eqn.primitive.name == "gather":
        # Its transpose sums in half, so it may repeat elements only a little, as resizing does.
        (source, indices), (out,) = eqn.invars, eqn.outvars
        is_small = equations.size(out) <= _MOST_REPEATS * equations.size(source)
        return is_small and graph.role(indices) is Role.CONSTANT and not eqn.params["fill_value"]
    return eqn.primitive.name == "concatenate" or rounding.is_relu_or_pool(eqn)
