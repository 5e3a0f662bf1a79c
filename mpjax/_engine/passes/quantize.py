"""Running the matmuls of wide layers in fp8, if the policy asks for that.

                             x8, ex = quantize (convert x)
                             w8, ew = quantize w
    y = dot_general x w  ->  y16    = quantized_matmul x w x8 w8 ex ew
                             y      = rescale y16 (ex + ew)

A tensor is quantised once, for all the layers that read it.
"""

import functools

from jax import Array, lax
from jax.core import ShapedArray

from mpjax._dtypes import BFLOAT16
from mpjax._engine.editor import Editor, Replacement, essential
from mpjax._engine.jaxprs import equations
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.primitives import float8, scaled
from mpjax._engine.primitives.define import pinning
from mpjax._engine.primitives.half_matmul import Matmul
from mpjax._engine.primitives.quantized_matmul import quantized_matmul_p, rescale_p
from mpjax._engine.primitives.scaled import Quantizer


@essential
def run(graph: Graph, edit: Editor) -> None:
    copies: dict[tuple[int, Quantizer], list[Atom]] = {}
    for eqn in graph.eqns:
        if (treatment := graph.treatment(eqn)) is None:
            continue
        if treatment.quantized_weight is None:
            if treatment.why_not_quantized:
                edit.note(eqn, treatment.why_not_quantized)
            continue
        new, (out,), pairs = edit.replace(eqn), eqn.outvars, []
        for side, operand in enumerate(eqn.invars):
            is_weight = side == treatment.quantized_weight
            quantizer = float8.of_operand(eqn, side, is_weight=is_weight)
            if (key := (id(operand), quantizer)) not in copies:
                copies[key] = _quantized(edit, new, operand, quantizer, is_weight)
            pairs.append(copies[key])
        values, exponents = zip(*pairs, strict=True)
        result = equations.retyped(out, BFLOAT16)
        matmul = Matmul.of(eqn, BFLOAT16, treatment.weights)
        operands = [*eqn.invars, *values, *exponents]
        new.emit(quantized_matmul_p, operands, result, matmul=matmul, sides=(0, 1))
        of_product = functools.partial(_exponent_of_product, matmul, equations.aval(out))
        traced = edit.trace(of_product, [x.aval for x in exponents], eqn)
        new.emit(
            rescale_p, [result, *new.splice(traced, exponents)], out, dtype=equations.dtype(out)
        )


def _exponent_of_product(matmul: Matmul, product: ShapedArray, *exponents: Array) -> list[Array]:
    return [float8.exponent_of_product(matmul, product, *exponents)]


def _quantized(
    edit: Editor, new: Replacement, operand: Atom, quantizer: Quantizer, is_weight: bool
) -> list[Atom]:
    if (made := edit.graph.producer(operand)) and made.primitive is scaled.dequantize_p:
        return made.invars
    if not is_weight and equations.is_float32(operand):
        # It is read twice, for its scale and its values, so XLA may store it in between.
        half = new.copy(operand, BFLOAT16)
        operand = new.emit(lax.reduce_precision_p, [half], new.like(half), **pinning(BFLOAT16))
    return new.splice(edit.trace(lambda x: quantizer(x), [operand.aval], new.original), [operand])
