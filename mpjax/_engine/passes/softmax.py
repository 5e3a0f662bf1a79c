"""Differentiating attention's softmax through the half copy that the next matmul saves anyway.

    e = exp (sub s (max s))        p16 = half_softmax s
    p = div e (sum e)         ->   p   = convert p16
    y = dot_general p v            y   = dot_general p v

Otherwise the backward pass would keep the scores too, and they are the largest activations.
"""

from mpjax._engine.editor import Editor
from mpjax._engine.jaxprs import equations, softmaxes, uses
from mpjax._engine.jaxprs.flags import Role
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.primitives.half_softmax import half_softmax_p


def run(graph: Graph, edit: Editor) -> None:
    if graph.place.in_derivative_rule:
        return
    for eqn in graph.eqns:
        if (found := softmaxes.ending_in(graph, eqn)) is None:
            if softmaxes.is_call(eqn):
                edit.note(eqn, "vmap has rearranged its mask")
            continue
        (out,), region = eqn.outvars, graph.region(eqn)
        if not equations.is_float32(out):
            continue
        if not region.is_half or Role.WIDE in graph.role(out):
            edit.note(eqn, "an fp32 rule or island makes it")
        elif graph.role(out).is_shared:
            edit.note(eqn, "its cotangent is wanted in fp32")
        elif (half := uses.half_that_all_read(graph.use(out))) is None:
            edit.note(eqn, "its result is read in fp32")
        else:
            new = edit.replace(eqn, absorbs=found.steps, ignores=found.shifts)
            new.add(*found.body)
            stored = new.like(out, half := graph.storage(eqn, half))
            may_round = region.policy.half_activations
            params = {"axes": found.axes, "half": half, "rounds_logits": may_round}
            new.emit(half_softmax_p, [found.logits, *found.masks], stored, **params)
            new.convert(stored, out)
