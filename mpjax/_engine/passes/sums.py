"""Summing a half value's cotangent in fp32, where the model reads that value many times.

                                t32 = convert t16
    y = gather t16 rows   ->    y   = with_tangent (gather t16 rows) (gather t32 rows)

Autodiff sums cotangents in the dtype of their value, and a bf16 sum of like terms stops growing at
256 of them. The same goes for a bias or scale, a loop's constant, and a weight that many layers
share. Only derivatives read the fp32 copies, so XLA never computes them.
"""

import functools
from collections.abc import Sequence

from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32, HALF
from mpjax._engine.editor import Editor, Replacement
from mpjax._engine.jaxprs import equations, kinds
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.primitives.identities import with_tangent_p


def run(graph: Graph, edit: Editor) -> None:
    if graph.place.is_eager:
        return
    for eqn in graph.eqns:
        halves = [x for x in equations.variables(eqn.invars) if _may_vary(graph, x)]
        if not halves or graph.region(eqn).origin is None:
            continue
        weights = [x for x in halves if not graph.role(x).is_activation]
        shared = [x for x in weights if len(graph.readers(x)) > 1]
        if _repeats(eqn, has_weight=bool(weights)):
            _beside_a_wide_twin(graph, edit.replace(eqn), eqn)
        elif places := _half_constants(graph, eqn):
            new = edit.replace(eqn)
            inputs = [
                *_own_views(new, eqn, shared),
                *(new.copy(eqn.invars[n], FLOAT32) for n in places),
            ]
            traced = edit.trace(
                functools.partial(_scan, eqn, places), [x.aval for x in inputs], eqn
            )
            new.splice(traced, inputs, eqn.outvars)
        elif shared:
            new = edit.replace(eqn)
            new.add(eqn.replace(invars=_own_views(new, eqn, shared)))


def _may_vary(graph: Graph, atom: Atom) -> bool:
    is_array = isinstance(atom, Var) and equations.is_array(atom)
    return is_array and equations.dtype(atom) in HALF and bool(graph.role(atom).ancestry)


def _repeats(eqn: JaxprEqn, *, has_weight: bool) -> bool:
    """An elementwise step may broadcast a weight, also by way of a `vmap` that is yet to come."""
    if len(eqn.outvars) != 1 or equations.dtype(eqn.outvars[0]) not in HALF:
        return False
    if eqn.primitive.name in ("broadcast_in_dim", "tile"):
        return has_weight and equations.size(eqn.outvars[0]) > equations.size(eqn.invars[0])
    is_arithmetic = kinds.is_a(eqn, Kind.SUM | Kind.PRODUCT) and not eqn.params.get("out_dtype")
    return eqn.primitive.name == "gather" or (has_weight and is_arithmetic)


def _beside_a_wide_twin(graph: Graph, new: Replacement, eqn: JaxprEqn) -> None:
    (out,) = eqn.outvars
    operands, casts, wide = list(eqn.invars), [], new.like(out, FLOAT32)
    for n, x in enumerate(eqn.invars):
        if isinstance(x, Var) and graph.role(x).is_activation and kinds.is_a(eqn, Kind.PRODUCT):
            operands[n] = copy = new.like(x, FLOAT32)
            casts.append(equations.conversion(eqn, x, copy))
        elif equations.dtype(x) in HALF:
            operands[n] = new.copy(x, FLOAT32)
    twin = eqn.replace(invars=operands, outvars=[wide])
    if casts:  # so that the activation is saved in half
        steps = [*casts, twin]
        twin = equations.checkpoint(steps, equations.readers(steps, [wide]), graph.original)
    new.add(twin, eqn.replace(outvars=[value := new.like(out)]))
    new.emit(with_tangent_p, [value, wide], out)


def _own_views(new: Replacement, eqn: JaxprEqn, shared: Sequence[Var]) -> list[Atom]:
    views: dict[Var, Atom] = {
        x: new.emit(with_tangent_p, [x, new.copy(x, FLOAT32)], new.like(x)) for x in shared
    }
    return equations.substitute(eqn.invars, views)


def _half_constants(graph: Graph, eqn: JaxprEqn) -> list[int]:
    count = jax_internals.scan_operand_counts(eqn)[0] if eqn.primitive.name == "scan" else 0
    return [n for n in range(count) if _may_vary(graph, eqn.invars[n])]


def _scan(scan: JaxprEqn, places: Sequence[int], *arrays: Array) -> list[Array]:
    """The scan on its operands, which are followed by the fp32 copies of the constants there."""
    fixed, carried = jax_internals.scan_operand_counts(scan)
    operands, copies = (
        arrays[: -len(places)],
        dict(zip(places, arrays[-len(places) :], strict=True)),
    )

    def turn(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        consts = [
            with_tangent_p.bind(x, copies[n]) if n in copies else x
            for n, x in enumerate(operands[:fixed])
        ]
        results = jax_internals.evaluate(scan.params["jaxpr"], *consts, *carry, *xs)
        return results[:carried], results[carried:]

    start, xs = list(operands[fixed : fixed + carried]), list(operands[fixed + carried :])
    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    with jax_internals.transparent_higher_order_primitives():
        carry, ys = lax.scan(turn, start, xs, **options)
    return [*carry, *ys]
