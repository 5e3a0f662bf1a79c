"""Making a causal mask again inside each loop or checkpoint that it is passed to.

    m = ge (iota 0) (iota 1)
    y = scan[m -> attention m] m   ->   y = scan[_ -> attention (ge (iota 0) (iota 1))] m

The `attention` pass sees one jaxpr at a time, and can then prove there that the mask is causal.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from mpjax._compat import jax_internals
from mpjax._compat.jax_internals import AnyJaxpr
from mpjax._engine.editor import Editor, Replacement
from mpjax._engine.jaxprs import calls, equations, kinds
from mpjax._engine.jaxprs.attention.masks import Masks, Triangle
from mpjax._engine.jaxprs.calls import Body
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind

_ENTERED = "cond", "jit", "scan", "while"


def run(graph: Graph, edit: Editor) -> None:
    masks = Masks(graph)
    for eqn in graph.eqns:
        is_entered = kinds.is_a(eqn, Kind.REMAT) or eqn.primitive.name in _ENTERED
        regions = calls.regions_in(graph.region(eqn), eqn)
        if not is_entered or not any(region.policy.fused_attention for region in regions):
            continue
        candidates = {n: eqn.invars[n] for n in _unchanging(eqn)}
        facts = {n: masks.fact(x) for n, x in candidates.items() if not graph.role(x).is_parameter}
        if known := {n: fact for n, fact in facts.items() if isinstance(fact, Triangle)}:
            with_masks = functools.partial(_with_masks, edit, eqn, known)
            edit.replace(eqn).add(calls.map_bodies(eqn, with_masks))


def _unchanging(eqn: JaxprEqn) -> list[int]:
    """The operands but for what a scan slices, and for what a loop may change."""
    is_scan, carries = eqn.primitive.name == "scan", dict(calls.carries(eqn))
    count = jax_internals.scan_operand_counts(eqn)[0] if is_scan else len(eqn.invars)
    found = [n for n in range(count) if n not in carries]
    return found + [n for n, _ in calls.unchanged_carries(eqn)]


def _with_masks(edit: Editor, call: JaxprEqn, known: dict[int, Triangle], body: Body) -> AnyJaxpr:
    jaxpr, renamed = jax_internals.body_of(body.jaxpr), dict[Var, Atom]()
    inside = call.source_info.replace(name_stack=source_info_util.new_name_stack())
    new = Replacement(edit.graph, call.replace(primitive=lax.copy_p, source_info=inside), (), ())
    for var, operand in zip(jaxpr.invars, body.operands or (), strict=False):
        if operand in known:
            build = functools.partial(_built, known[operand], equations.aval(var))
            (mask,) = new.splice(edit.trace(build, [], call), [])
            if mask.aval.str_short() == var.aval.str_short():
                renamed[var] = mask
    eqns = [*new.eqns, *(equations.substituted(eqn, renamed) for eqn in jaxpr.eqns)]
    return jax_internals.with_body(body.jaxpr, jaxpr.replace(eqns=eqns))


def _built(mask: Triangle, aval: ShapedArray) -> list[Array]:
    row, column = (lax.broadcasted_iota(jnp.int32, aval.shape, n) for n in mask[:2])
    lower, upper = (lax.full(aval.shape, value, aval.dtype) for value in mask[3:])
    return [lax.select(row - column >= mask.offset, lower, upper)]
