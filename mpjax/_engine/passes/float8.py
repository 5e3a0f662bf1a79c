"""Running the matmuls of wide layers in fp8, as their treatments say.

                             x8, ex = quantize (convert x)
                             w8, ew = quantize w
    y = dot_general x w  ->  y16    = float8_matmul x w x8 w8 ex ew
                             y      = convert y16

A tensor is quantised once, for all the layers that read it.
"""

import functools

from jax import lax

from mpjax._dtypes import BFLOAT16, E4M3
from mpjax._engine.editor import Editor, Replacement, essential
from mpjax._engine.jaxprs import equations
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.primitives import scaled
from mpjax._engine.primitives.define import pinning
from mpjax._engine.primitives.float8_matmul import float8_matmul_p
from mpjax._engine.primitives.half_matmul import Matmul


@essential
def run(graph: Graph, edit: Editor) -> None:
    copies: dict[int, list[Atom]] = {}
    for eqn in graph.eqns:
        if (treatment := graph.treatment(eqn)) is None:
            continue
        if treatment.float8_weight is None:
            if treatment.why_not_float8:
                edit.note(eqn, treatment.why_not_float8)
            continue
        new, (out,) = edit.replace(eqn), eqn.outvars
        for side, operand in enumerate(eqn.invars):
            if id(operand) not in copies:
                is_weight = side == treatment.float8_weight
                copies[id(operand)] = _quantized(edit, new, operand, is_weight)
        values, exponents = zip(*(copies[id(operand)] for operand in eqn.invars), strict=True)
        result = out if equations.dtype(out) == BFLOAT16 else equations.retyped(out, BFLOAT16)
        matmul = Matmul.of(eqn, BFLOAT16, treatment.weights)
        operands = [*eqn.invars, *values, *exponents]
        new.emit(float8_matmul_p, operands, result, matmul=matmul, sides=(0, 1))
        if result is not out:
            new.convert(result, out)


def _quantized(edit: Editor, new: Replacement, operand: Atom, is_weight: bool) -> list[Atom]:
    if (made := edit.graph.producer(operand)) and made.primitive is scaled.dequantize_p:
        return made.invars
    if not is_weight and equations.is_float32(operand):
        # It is read twice, for its scale and its values, so XLA may store it in between.
        half = new.copy(operand, BFLOAT16)
        operand = new.emit(lax.reduce_precision_p, [half], new.like(half), **pinning(BFLOAT16))
    quantize = functools.partial(scaled.quantize, dtype=E4M3)
    return new.splice(edit.trace(quantize, [operand.aval], new.original), [operand])
