"""Storing the cotangent before a costly activation function, such as GELU, in half.

    z = add y bias          z = half_cotangent (add y bias)
    h = gelu z        ->    h = gelu z

Both the bias's sum and the matmul's transpose read that cotangent, so XLA would store it in fp32.
"""

from jax.extend.core import JaxprEqn

from mpjax._engine.editor import Editor
from mpjax._engine.jaxprs import equations, kinds, storage
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.primitives.identities import half_cotangent_p

_MOST_STEPS = 32  # of an activation function


def run(graph: Graph, edit: Editor) -> None:
    if graph.place.in_derivative_rule or graph.place.is_eager:
        return
    for eqn in graph.eqns:
        if not _adds_bias(graph, eqn):
            continue
        (out,) = eqn.outvars
        steps = _function_after(graph, out)
        costly = [step for step in steps if kinds.is_a(step, Kind.COSTLY)]
        if not costly:
            continue
        follows_matmul = graph.treatment(graph.producer(eqn.invars[0])) is not None
        if not all(graph.region(step).is_half for step in steps):
            edit.note(eqn, "an fp32 rule or island reads it")
        elif not (follows_matmul or all(kinds.is_a(step, Kind.BOUNDED) for step in costly)):
            edit.note(eqn, "the function's derivative is not bounded")
        else:
            new, half = edit.replace(eqn), graph.region(costly[0]).compute
            new.add(eqn.replace(outvars=[biased := new.like(out)]))
            new.emit(half_cotangent_p, [biased], out, half=half)


def _adds_bias(graph: Graph, eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "add":
        return False
    (value, bias), role = eqn.invars, graph.role(eqn.outvars[0])
    return (
        storage.is_activation(value, graph.role(value))
        and equations.size(value) > equations.size(bias) > 1
        and Role.ROUNDED in role
        and not role & (Role.WIDE | Role.EXACT)
        and not graph.region(eqn).wants_float32
    )


def _function_after(graph: Graph, value: Atom) -> list[JaxprEqn]:
    """The elementwise steps after a value."""
    steps: list[JaxprEqn] = []
    todo = [value]
    while todo and len(steps) < _MOST_STEPS:
        for reader in filter(None, graph.readers(todo.pop())):
            if reader not in steps and kinds.is_a(reader, Kind.ELEMENTWISE | Kind.LAYOUT):
                steps.append(reader)
                todo += reader.outvars
    return steps
