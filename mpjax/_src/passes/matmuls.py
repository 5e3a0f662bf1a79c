"""Running matmuls and convolutions on half operands, as the `Treatment` of each says.

                             x16 = convert x
                             w16 = convert w
    y = dot_general x w  ->  y16 = half_matmul x w x16 w16
                             y   = convert y16

Every variable keeps its type. XLA fuses the casts into the arithmetic around them.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import is_stored
from mpjax._src.ir import equations, kinds, rounding
from mpjax._src.ir.define import scale_p
from mpjax._src.ir.graph import Graph, Role, Treatment
from mpjax._src.ir.kinds import Kind
from mpjax._src.passes.half_matmul import Matmul, half_matmul_p
from mpjax._src.rewrite.editor import Editor, Note, Replacement
from mpjax._src.util.dtypes import FLOAT32, HALF, DType

CONVERTING = "attention", "loss", "matmuls", "quantize"
_FLOAT32 = "If you intend fp32, use full_precision or the policy 'float32'."
JET = f"mpjax found jax.experimental.jet running, and so leaves all matmuls in fp32. {_FLOAT32}"


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        if (treatment := graph.treatment(eqn)) is None:
            continue
        if treatment.half is not None:
            half = graph.storage(eqn, treatment.half)
            # On JAX 0.10 an extended dtype cannot have a reduced sharding.
            is_reduced = any(jax_internals.defers_a_sum(equations.aval(x)) for x in eqn.invars)
            if graph.region(eqn).scales_operands or (is_reduced and is_stored(half)):
                half = FLOAT32  # the primitive then scales and rounds its operands itself
            _convert(graph, edit.replace(eqn), treatment, half)
        elif graph.region(eqn).is_half:
            edit.note(eqn, treatment.reason)


def _convert(graph: Graph, new: Replacement, treatment: Treatment, half: DType) -> None:
    """Builds the `half_matmul` for one matmul, with the casts and scales around it."""
    eqn, (out,) = new.original, new.original.outvars
    operands = list(map(new.scale, eqn.invars[:2], treatment.prescales))
    copies = [new.copy(atom, half) for atom in operands]
    # Integer weights have no derivative.
    operands = [a if equations.is_inexact(a) else b for a, b in zip(operands, copies, strict=True)]
    dtype = FLOAT32 if treatment.has_float32_result else half
    result = equations.retyped(out, dtype)
    result = out if result.aval == out.aval and treatment.prescale == 1 else result
    matmul = dataclasses.replace(
        Matmul.from_eqn(eqn, dtype, treatment.weights),
        half=treatment.half,
        fractions=tuple(_is_a_softmax(graph, x) for x in eqn.invars[:2]),
        shared=tuple(half in HALF and _may_be_shared(graph, x) for x in eqn.invars[:2]),
    )
    new.emit(half_matmul_p, [*operands, *copies, *eqn.invars[2:]], result, matmul=matmul)
    if treatment.prescale != 1:
        new.convert(result, scaled := new.like(out))
        new.emit(scale_p, [scaled], out, factor=1 / treatment.prescale)
    elif result is not out:
        new.convert(result, out)


def _may_be_shared(graph: Graph, operand: jax_internals.Atom) -> bool:
    """Whether an operand may be the same in all iterations of a loop.

    A weight or an input may be a constant of a loop around the policy, which mpjax cannot see. An
    operand that came in half does not count, since such a loop sums even its first derivative in
    half.
    """
    role, was_half = graph.role(operand), graph.upcast_from(graph.source(operand))
    return Role.PER_ITERATION not in role or not (role.is_activation or was_half)


def _is_a_softmax(graph: Graph, operand: jax_internals.Atom) -> bool:
    """Whether an operand is the result of a `half_softmax`, and so at most 1."""
    half = graph.upcast_from(operand)
    return bool(half and graph.made_by(half, "half_softmax"))


def matmul_warnings(notes: Sequence[Note]) -> Iterator[str]:
    """The warnings for a call in which all matmuls, or those inside a kernel, stayed in fp32."""
    outcomes = collections.Counter(note.reason for note in notes if note.name == "matmuls")
    closed = [note for note in notes if note.name == "bodies"]
    kernels = [note for note in closed if kinds.is_a(note.eqn, Kind.KERNEL)]
    outcomes.update(note.reason for note in kernels)
    outcomes.update(None for note in notes if note.name in CONVERTING and note.reason is None)
    for reason in dict.fromkeys(x.reason for x in closed if not kinds.is_a(x.eqn, Kind.KERNEL)):
        yield f"mpjax found a matmul that it cannot convert, because {reason}. {_FLOAT32}"
    places = dict.fromkeys(equations.source_line(x.eqn) for x in kernels if _gets_float32(x))
    cast = ""
    if places:
        cast = (
            "A kernel computes in the dtypes that it is given, so cast its operands to "
            f"{kernels[0].region.compute} where it is called ({', '.join(places)}). "
        )
    if outcomes and not (outcomes[None] or outcomes[rounding.ALREADY_HALF]):
        reasons = " or ".join(map(str, outcomes))
        repair = "Remove `precision=` from the model and unset jax_default_matmul_precision. "
        repair = repair if "precision=" in reasons else ""
        yield (
            f"mpjax found {outcomes.total()} matmul(s) under a bf16 or fp16 policy and could "
            f"convert none, because {reasons}. {repair}{cast}{_FLOAT32}"
        )
    elif cast:
        yield f"mpjax found a Pallas or other kernel whose matmuls run in fp32. {cast}{_FLOAT32}"


def _gets_float32(note: Note) -> bool:
    """Whether a kernel is passed fp32 operands.

    A kernel that is passed two matrices narrower than fp32 is assumed to have chosen fp32 itself.
    """
    dtypes = [equations.dtype(x) for x in note.eqn.invars if not equations.is_vector(x)]
    return sum(dtype != np.bool_ and dtype.itemsize < 4 for dtype in dtypes) < 2
