"""Running every pass on the jaxprs inside calls, loops and branches, and on derivative rules.

    y = scan[jaxpr=body] x   ->   y = scan[jaxpr=rewritten body] x

JAX traces a custom rule only when it needs it, so this pass wraps the rule, and the wrapper
rewrites it at that time. If a call holds matmuls that cannot be rewritten, the pass records why.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from mpjax._src.compat import jax_internals
from mpjax._src.ir import analysis, calls, evaluation, kinds, regions
from mpjax._src.ir.graph import Graph, Place, Role, Use
from mpjax._src.rewrite.editor import Editor, Rewriter
from mpjax._src.util.trees import Function, map_leaves


def run(graph: Graph, edit: Editor) -> None:
    edit.replace_all([_enter(graph, edit, eqn) for eqn in graph.eqns])


def _enter(graph: Graph, edit: Editor, eqn: JaxprEqn) -> JaxprEqn:
    """The equation with its jaxprs rewritten, and its custom rules set to be rewritten later."""
    is_closed = calls.is_closed(eqn) and graph.region(eqn).is_half
    if is_closed and (reason := calls.reason_out_of_reach(eqn)):
        edit.note(eqn, reason)
    is_softmax = jax_internals.is_jax_function(eqn, "_softmax")
    if is_softmax or not kinds.is_a(eqn, kinds.Kind.CALL | kinds.Kind.SOLVER):
        return eqn

    def rewrite(body: calls.Body) -> jax_internals.AnyJaxpr:
        done = edit.rewriter(body.jaxpr, analysis.place_inside(graph, eqn, body))
        edit.notes += done.notes
        return done.jaxpr

    rules = {
        name: jax_internals.wrap_rule(eqn.params[name], _around(graph, edit.rewriter, eqn, name))
        for name in (*jax_internals.JAXPR_RULES, *jax_internals.PYTHON_RULES)
        if name in eqn.params
    }
    entered = calls.map_bodies(eqn, rewrite)
    return entered.replace(params={**entered.params, **rules}) if rules else entered


def _around(graph: Graph, rewriter: Rewriter, eqn: JaxprEqn, name: str) -> Callable[..., object]:
    """The function that traces and rewrites the rule in the parameter `name` of an equation."""
    region, result_uses = graph.region(eqn), calls.union(map(graph.use, eqn.outvars), Use.OUTPUT)
    if name in jax_internals.BACKWARD_RULES:
        region, result_uses = region._replace(backward=True), Use.OUTPUT
    if name in jax_internals.LINEAR_RULES:
        region = region._replace(holds_derivatives=True)
    # No fp8: a rule's operands may be tangents, and a matmul must stay linear in its tangents.
    region = region._replace(why_not_quantized=regions.OWN_RULE)
    role = calls.union(map(graph.role, eqn.invars), Role.DATA) & Role.INPUT
    place = Place(region, uses=result_uses, input_role=role, in_derivative_rule=True)
    place = place._replace(repetitions=graph.place.repetitions)
    rewrite = _rewrite_jaxpr_rule if name in jax_internals.JAXPR_RULES else _rewrite_python_rule
    return functools.partial(rewrite, rewriter, place)


def _rewrite_jaxpr_rule(rewriter: Rewriter, place: Place, rule: Function, *args: object) -> object:
    """Calls a rule that returns a jaxpr, as JAX stores a `custom_jvp`'s, and rewrites it."""
    with rewriter.resume():
        jaxpr, *rest = rule(*args)
    return rewriter(jaxpr, place).jaxpr, *rest


def _rewrite_python_rule(rewriter: Rewriter, place: Place, rule: Function, *args: object) -> object:
    """Traces a rule that JAX stores as a function, rewrites it, and evaluates it."""
    with rewriter.resume():
        traced = evaluation.trace(lambda: rule(*map_leaves(_as_array, args)))
    return traced.result(jax_internals.evaluate(rewriter(traced.jaxpr, place).jaxpr))


def _as_array(leaf: object) -> object:
    """Converts a NumPy residual, which was a constant of the jaxpr, to a JAX array."""
    is_constant = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
    has_values = getattr(leaf, "dtype", None) != jax.dtypes.float0
    return jnp.asarray(leaf) if is_constant and has_values else leaf
