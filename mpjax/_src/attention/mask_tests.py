"""The pass that moves the tests of a mask's values out of a checkpoint.

    y = remat[n = name (reduce mask); attention q k v mask n] mask

    ->  n = name (reduce mask)
        y = remat[attention q k v mask n] n mask

The results are small, and take passes over the whole mask. The backward pass then does not repeat
them. Outside the checkpoints, XLA merges those of all layers, and JAX hoists them out of a scan.
"""

from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat import jax_internals
from mpjax._src.ir import calls, equations, kinds
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.kinds import Kind
from mpjax._src.rewrite.editor import Editor

NAME = "mpjax.mask"  # the `checkpoint_name` of such a result


def run(graph: Graph, edit: Editor) -> None:
    for eqn in (eqn for eqn in graph.eqns if eqn.primitive.name == "remat2"):
        body = eqn.params["jaxpr"]
        named = (x for x in body.eqns if x.primitive.name == "name" and x.params["name"] == NAME)
        moved = [x for x in named if all(map(_is_cheap, equations.ancestors(body.eqns, x.invars)))]
        if not (moved and all(map(equations.is_array, eqn.invars))):
            continue
        found: list[Var] = [x.outvars[0] for x in moved]
        tests = body.replace(eqns=equations.ancestors(body.eqns, found), outvars=found)
        new = edit.replace(eqn)
        results = new.splice(tests, eqn.invars)
        rest, info = [x for x in body.eqns if x not in moved], body.debug_info.with_unknown_names()
        body = body.replace(eqns=rest, invars=[*found, *body.invars], debug_info=info)
        call = eqn.replace(params={**eqn.params, "jaxpr": body})
        new.add(jax_internals.with_more_operands(call, 0, results))


def _is_cheap(eqn: JaxprEqn) -> bool:
    plain = Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION
    others = "argmax", "computed_as", "reduce_and", "reduce_or"
    return all(kinds.is_a(x, plain) or x.primitive.name in others for x in calls.steps(eqn))
