"""Selecting and annotating in half, where that loses nothing.

    h = relu x            h16 = relu (convert x)
    y = conv h w    ->    h   = convert h16
                          y   = conv h w

Rounding commutes with a ReLU and a concatenation, and their transposes sum nothing. The backward
pass then reads the copy that the matmul saves.

An annotation, such as `checkpoint_name`, may make XLA store its value. It runs in half if its
operand is half already, as a matmul's result is. Under `activations=half` it does so too if its
result would be rounded anyway.
"""

from jax.extend.core import JaxprEqn

from mpjax._src.ir import equations, kinds, rounding
from mpjax._src.ir.graph import Graph, Role
from mpjax._src.rewrite.editor import Editor


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if not _selects(eqn) or not graph.region(eqn).is_half:
            continue
        (out,) = eqn.outvars
        if Role.ROUNDED not in graph.role(out):
            continue
        half = rounding.half_before_annotation(graph, eqn)
        # The sum of the readers' cotangents is rounded too, which the default must not do.
        if eqn.primitive.name not in kinds.ANNOTATIONS or graph.region(eqn).policy.half_activations:
            half = half or rounding.half_of_all_readers(graph, out)
        if half is None:
            edit.note(eqn, "its result is read in fp32")
        elif Role.WIDE in graph.role(out) or any(graph.role(x).is_shared for x in eqn.invars):
            edit.note(eqn, "its gradient is needed in fp32")
        else:
            new, half = edit.replace(eqn), graph.storage(eqn, half)
            operands = [new.operand(x, half) for x in eqn.invars]
            new.convert(new.emit(eqn.primitive, operands, new.like(out, half), **eqn.params), out)


def _selects(eqn: JaxprEqn) -> bool:
    """Whether an equation is an fp32 ReLU, concatenation or annotation."""
    if eqn.params.get("layout") is not None:  # a stored dtype is lowered with one more dimension
        return False
    is_known = eqn.primitive.name in ("concatenate", "relu", *kinds.ANNOTATIONS)
    return is_known and len(eqn.outvars) == 1 and equations.is_float32(eqn.outvars[0])
