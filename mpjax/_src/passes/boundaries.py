"""Passing activations into and out of loops and checkpoints in half.

                              h16 = convert h
    out = scan[body] h   ->   o16 = scan[convert; body; convert] h16
                              out = convert o16

Autodiff saves a checkpoint's inputs, and a loop's carry once for each iteration, so this halves
those residuals. By default the pass applies only to values that every reader rounds anyway. Under
`activations=half` it applies to residual streams too.
"""

from collections.abc import Callable

from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr
from mpjax._src.ir import analysis, calls, equations, kinds, rounding
from mpjax._src.ir.graph import Graph, Port
from mpjax._src.rewrite.editor import Editor, Replacement
from mpjax._src.util.dtypes import DType
from mpjax._src.util.trees import Function

Halves = dict[int, DType]  # maps the index of an operand or result to its half dtype


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        operands, results = choose(graph, eqn, edit.note)
        if operands or results:
            narrow(edit.replace(eqn), operands, results, Replacement.operand)


def choose(
    graph: Graph, eqn: JaxprEqn, decline: Callable[[JaxprEqn, str], None]
) -> tuple[Halves, Halves]:
    """The operands and results of a loop or checkpoint that are to be half, with their dtypes."""
    is_boundary = kinds.is_a(eqn, kinds.Kind.REMAT) or eqn.primitive.name in ("scan", "while")
    if graph.place.in_derivative_rule or not is_boundary or not calls.holds_a_matmul(eqn):
        return {}, {}
    region = graph.region(eqn)

    def half_for(port: Port) -> DType | None:
        atom, role, use, _ = port
        if not rounding.is_activation(atom, role):
            return None
        if half := use.shared_half:
            return graph.storage(eqn, half)
        if reason := rounding.why_not_half(role, use, region):
            decline(eqn, reason)
        return None if reason else graph.storage(eqn, region.compute)

    inputs, outputs = analysis.ports(graph, eqn)
    results = {n: half for n, port in enumerate(outputs) if (half := half_for(port))}
    operands = {n: results[result] for n, result in calls.carries(eqn) if result in results}
    for index, port in list(enumerate(inputs))[count_constants(eqn) :]:
        if not port.is_carried and (half := half_for(port)):
            operands[index] = half
    return operands, results


def count_constants(eqn: JaxprEqn) -> int:
    """How many leading operands of a loop stay fp32, to have their cotangents summed in fp32."""
    if eqn.primitive.name == "scan":
        return jax_internals.scan_operand_counts(eqn)[0]
    return len(eqn.invars) if eqn.primitive.name == "while" else 0


def narrow(
    new: Replacement, operands: Halves, results: Halves, copy: Function = Replacement.copy
) -> None:
    """Makes these operands and results of a call half, and casts them on both sides."""
    eqn = new.original
    inputs = [copy(new, x, operands[n]) if n in operands else x for n, x in enumerate(eqn.invars)]
    outputs = [new.like(x, results[n]) if n in results else x for n, x in enumerate(eqn.outvars)]
    narrowed = calls.map_bodies(eqn, lambda body: _with_casts(eqn, body, operands, results))
    new.add(narrowed.replace(invars=inputs, outvars=outputs))
    for index in results:
        new.convert(outputs[index], eqn.outvars[index])


def _with_casts(call: JaxprEqn, body: calls.Body, operands: Halves, results: Halves) -> AnyJaxpr:
    """A call's jaxpr, changed to take and return these values in half, with casts at both ends."""
    jaxpr = jax_internals.body_of(body.jaxpr)
    site = equations.without_scopes(call)
    invars, outvars = list(jaxpr.invars), list(jaxpr.outvars)
    first, last = [], []
    for position, index in enumerate(body.operands or ()):
        if index in operands:
            wide: Var = invars[position]
            invars[position] = equations.retyped(wide, operands[index])
            first.append(equations.conversion(site, invars[position], wide))
    for index, half in results.items() if body.gives_results else ():
        narrow = equations.retyped(outvars[index], half)
        last.append(equations.conversion(site, outvars[index], narrow))
        outvars[index] = narrow
    new = jaxpr.replace(invars=invars, outvars=outvars, eqns=[*first, *jaxpr.eqns, *last])
    return jax_internals.with_body(body.jaxpr, new)
