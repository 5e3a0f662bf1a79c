"""Computing the gradient of a recurrent weight as one matmul after the loop.

    h = scan[h -> tanh (half_matmul h w)] w h   ->   h = custom_jvp_call[the same scan] w h

Autodiff would add each turn's product into an fp32 sum, reading and writing the whole weight every
time. The derivative rule keeps each turn's cotangent instead, and multiplies them all at once.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from mpjax._compat import jax_internals
from mpjax._engine.editor import Editor
from mpjax._engine.jaxprs import anchors, calls, equations, kinds
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.view import View
from mpjax._engine.primitives.half_matmul import half_matmul_p
from mpjax._engine.primitives.half_softmax import half_softmax_p
from mpjax._engine.primitives.identities import remat_barrier_p
from mpjax._engine.primitives.recurrence import Product, Recurrence

_FIT_KINDS = Kind.MATMUL | Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION | Kind.DECISION
_FIT_PRIMITIVES = half_matmul_p, half_softmax_p, remat_barrier_p


def run(graph: Graph, edit: Editor) -> None:
    if graph.place.in_derivative_rule or graph.place.is_eager:
        return
    for eqn in graph.eqns:
        if eqn.primitive.name != "scan":
            continue
        body = jax_internals.body_of(eqn.params["jaxpr"])
        consts, carried = jax_internals.scan_operand_counts(eqn)
        invariant = _invariant(body, consts)
        scanned = {id(var): n for n, var in enumerate(body.invars) if n >= consts + carried}
        products = [
            Product(step, side, scanned.get(id(step.invars[3 - side])))
            for step in body.eqns
            for side in (0, 1)
            if _is_recurrent(step, side, invariant)
        ]
        if not products:
            continue
        if reason := _obstacle(eqn, body):
            edit.note(eqn, reason)
        elif not (products := [each for each in products if _pays(each)]):
            edit.note(eqn, "each turn's cotangent is larger than the weight")
        else:
            _defer(edit, eqn, products)


def _invariant(body: Jaxpr, consts: int) -> set[Var]:
    invariant = set(body.invars[:consts])
    for eqn in body.eqns:
        if not eqn.effects and invariant.issuperset(equations.variables(eqn.invars)):
            invariant.update(eqn.outvars)
    return invariant


def _is_recurrent(eqn: JaxprEqn, side: int, invariant: set[Var]) -> bool:
    if eqn.primitive is not half_matmul_p or len(eqn.invars) != 4:
        return False
    weight, other = eqn.invars[side], eqn.invars[1 - side]
    return (
        isinstance(weight, Var)
        and isinstance(other, Var)
        and weight in invariant
        and other not in invariant
        and eqn.params["matmul"].op.name == "dot_general"
        and eqn.params["matmul"].weights[side]
    )


def _obstacle(eqn: JaxprEqn, body: Jaxpr) -> str | None:
    if eqn.effects or body.is_high or body.constvars:
        return "the loop has effects, or holds hijax values"
    if jax.export.is_symbolic_dim(length := eqn.params["length"]) or length < 2:
        return "the loop may have one turn at most"
    if any(jax_internals.has_typed_sharding(atom.aval) for atom in eqn.invars):
        return "its shardings are explicit, or it is under shard_map"
    if step := next(filter(None, map(_unfit_step, body.eqns)), None):
        return f"its cell holds {kinds.name_of(step)}"
    return None


def _unfit_step(eqn: JaxprEqn) -> JaxprEqn | None:
    """The rule linearizes the cell before a `vmap` batches it. Not every primitive allows that."""
    if anchors.has_own_rule(eqn):
        return eqn
    if kinds.is_a(eqn, Kind.PLAIN | Kind.REMAT) or eqn.primitive.name == "custom_jvp_call":
        return next(filter(None, map(_unfit_step, calls.held_by(eqn))), None)
    is_fit = kinds.is_a(eqn, _FIT_KINDS) or eqn.primitive in _FIT_PRIMITIVES
    return None if is_fit or not any(map(equations.is_inexact, eqn.invars)) else eqn


def _pays(product: Product) -> bool:
    eqn = product.eqn
    return equations.size(eqn.outvars[0]) <= equations.size(eqn.invars[product.side])


def _defer(edit: Editor, eqn: JaxprEqn, products: Sequence[Product]) -> None:
    body = jax_internals.body_of(eqn.params["jaxpr"])
    weights = [product.eqn.invars[product.side] for product in products]
    hoisted = View(body.eqns, body.outvars).ancestors(weights)
    # Only a bare cell is cheap to run again.
    cell = set(body.eqns).difference(hoisted)
    steps = (step for each in cell for step in calls.steps(each))
    count = sum(x.primitive is half_matmul_p or kinds.is_a(x, Kind.MATMUL) for x in steps)
    call = Recurrence(eqn, hoisted, products, recomputes=count == len(products))
    traced = edit.trace(anchors.with_our_rule(call), [x.aval for x in eqn.invars], eqn)
    edit.replace(eqn).splice(traced, eqn.invars, eqn.outvars)
