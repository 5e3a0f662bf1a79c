"""Running matmuls and convolutions on half operands, as their treatments say.

                             x16 = convert x
                             w16 = convert w
    y = dot_general x w  ->  y16 = half_matmul x w x16 w16
                             y   = convert y16

Every variable keeps its type. XLA fuses the casts into the arithmetic around them.
"""

import dataclasses

from jax.extend.core import JaxprEqn

from mpjax._compat import jax_internals
from mpjax._compat.jax_dtypes import STORED_FLOAT16
from mpjax._dtypes import FLOAT32, HALF, DType
from mpjax._engine.editor import Editor, Replacement, essential
from mpjax._engine.jaxprs import equations
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.treatments import Treatment
from mpjax._engine.primitives.half_matmul import Matmul, half_matmul_p
from mpjax._engine.primitives.half_softmax import half_softmax_p
from mpjax._engine.primitives.scale import scale_p


@essential
def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if (treatment := graph.treatment(eqn)) is None:
            continue
        if treatment.half is not None:
            half = graph.storage(eqn, treatment.half)
            # On JAX 0.10 an extended dtype cannot have a reduced sharding.
            is_reduced = any(jax_internals.defers_a_sum(equations.aval(x)) for x in eqn.invars)
            if graph.region(eqn).scales_operands or (is_reduced and half is STORED_FLOAT16):
                half = FLOAT32  # the primitive then scales and rounds its operands itself
            _convert(graph, edit.replace(eqn), eqn, treatment, half)
        elif graph.region(eqn).is_half:
            edit.note(eqn, treatment.reason)


def _convert(
    graph: Graph, new: Replacement, eqn: JaxprEqn, treatment: Treatment, half: DType
) -> None:
    (out,) = eqn.outvars
    operands = [
        x if factor == 1 else new.emit(scale_p, [x], new.like(x), factor=factor)
        for x, factor in zip(eqn.invars[:2], treatment.prescales, strict=True)
    ]
    copies = [new.copy(atom, half) for atom in operands]
    # Integer weights have no derivative.
    operands = [a if equations.is_inexact(a) else b for a, b in zip(operands, copies, strict=True)]
    dtype = FLOAT32 if treatment.has_float32_result else half
    result = equations.retyped(out, dtype)
    result = out if result.aval == out.aval and treatment.prescale == 1 else result
    matmul = dataclasses.replace(
        Matmul.of(eqn, dtype, treatment.weights),
        fractions=tuple(_is_a_softmax(graph, x) for x in eqn.invars[:2]),
        shared=tuple(half in HALF and _may_be_shared(graph, x) for x in eqn.invars[:2]),
    )
    new.emit(half_matmul_p, [*operands, *copies, *eqn.invars[2:]], result, matmul=matmul)
    if treatment.prescale != 1:
        new.convert(result, scaled := new.like(out))
        new.emit(scale_p, [scaled], out, factor=1 / treatment.prescale)
    elif result is not out:
        new.convert(result, out)


def _may_be_shared(graph: Graph, operand: Atom) -> bool:
    """A weight or an input may be the constant of a loop around the policy, which is not seen.

    If it came in half, such a loop sums its first derivative in half too.
    """
    role, made = graph.role(operand), graph.producer(graph.source(operand))
    was_half = made is not None and equations.is_widening(made)
    return Role.PER_TURN not in role or not (role.is_activation or was_half)


def _is_a_softmax(graph: Graph, operand: Atom) -> bool:
    cast = graph.producer(operand)
    made = graph.producer(cast.invars[0]) if cast and equations.is_widening(cast) else None
    return made is not None and made.primitive is half_softmax_p
