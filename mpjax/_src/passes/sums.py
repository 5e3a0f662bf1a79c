"""Summing a half value's cotangent in fp32, where the model reads that value many times.

                                t32 = convert t16
    y = gather t16 rows   ->    y   = with_tangent (gather t16 rows) (gather t32 rows)

Autodiff sums cotangents in the dtype of their value, and a bf16 sum of similar terms stops growing
after 256 of them. Such sums arise for a gathered table, a broadcast value, a loop's constant, and a
weight that many layers share. Only derivatives read the fp32 copies, so XLA never computes them.
"""

import functools
from collections.abc import Sequence

from jax import Array
from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import calls, equations, evaluation, kinds
from mpjax._src.ir.define import with_tangent_p
from mpjax._src.ir.graph import Graph, Use
from mpjax._src.rewrite.editor import Editor, Replacement
from mpjax._src.util.dtypes import FLOAT32, HALF


def run(graph: Graph, edit: Editor) -> None:
    for eqn in graph.eqns:
        halves = [x for x in equations.variables(eqn.invars) if _may_vary(graph, x)]
        if not halves or graph.region(eqn).origin is None:
            continue
        # An activation has few readers, so its cotangents are added in half, as in a model that is
        # cast by hand.
        shared = [
            x for x in halves if len(graph.readers(x)) > 1 and not graph.role(x).is_activation
        ]
        if _may_repeat(graph, eqn):
            _with_float32_derivative(graph, edit.replace(eqn), eqn)
        elif places := _half_constants(graph, eqn):
            new = edit.replace(eqn)
            inputs = _own_views(new, eqn, shared)
            inputs += [new.copy(eqn.invars[n], FLOAT32) for n in places]
            new.call(functools.partial(_scan, eqn, places), inputs, eqn.outvars)
        elif shared:
            new = edit.replace(eqn)
            new.add(eqn.replace(invars=_own_views(new, eqn, shared)))


def _may_vary(graph: Graph, atom: Atom) -> bool:
    """Whether a value is a half array that may have a derivative."""
    is_array = isinstance(atom, Var) and equations.is_array(atom)
    return is_array and equations.aval(atom).dtype in HALF and bool(graph.role(atom).ancestry)


def _may_repeat(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether a half equation may read one element many times, and so sum its cotangents.

    The shapes cannot rule that out, since a later `vmap` may batch one operand and not another.
    """
    if len(eqn.outvars) != 1 or getattr(eqn.outvars[0].aval, "dtype", None) not in HALF:
        return False
    name, (out,) = eqn.primitive.name, eqn.outvars
    if name in ("broadcast_in_dim", "tile"):
        return equations.size(out) > equations.size(eqn.invars[0])
    has_several = len(set(equations.variables(eqn.invars))) > 1
    # These two are left alone if they update half state, such as a cache.
    if name in ("concatenate", "select_n"):
        return has_several and not graph.use(out) & Use.STORED
    is_arithmetic = kinds.is_a(eqn, kinds.Kind.ELEMENTWISE) and not eqn.params.get("out_dtype")
    return name == "gather" or (has_several and (is_arithmetic or name == "dynamic_slice"))


def _with_float32_derivative(graph: Graph, new: Replacement, eqn: JaxprEqn) -> None:
    """Runs a half equation once more in fp32, and takes the derivative from that run."""
    (out,) = eqn.outvars
    has_residuals = not (kinds.moves(eqn) or kinds.is_a(eqn, kinds.Kind.LINEAR))
    operands, casts, wide = list(eqn.invars), [], new.like(out, FLOAT32)
    for n, x in enumerate(eqn.invars):
        if equations.dtype(x) not in HALF:
            continue
        if has_residuals and isinstance(x, Var) and graph.role(x).is_activation:
            operands[n] = copy = new.like(x, FLOAT32)
            casts.append(equations.conversion(eqn, x, copy))
        else:
            operands[n] = new.copy(x, FLOAT32)
    wide_eqn = eqn.replace(invars=operands, outvars=[wide])
    if casts:  # the checkpoint saves the half activations, and not their fp32 copies
        steps = [*casts, wide_eqn]
        wide_eqn = equations.checkpoint(steps, equations.readers(steps, [wide]))
    new.add(wide_eqn, eqn.replace(outvars=[value := new.like(out)]))
    new.emit(with_tangent_p, [value, wide], out)


def _own_views(new: Replacement, eqn: JaxprEqn, shared: Sequence[Var]) -> list[Atom]:
    """An equation's operands, with each shared one sending its cotangent to an fp32 copy."""
    views: dict[Var, Atom] = {
        x: new.emit(with_tangent_p, [x, new.copy(x, FLOAT32)], new.like(x)) for x in shared
    }
    return equations.substitute(eqn.invars, views)


def _half_constants(graph: Graph, eqn: JaxprEqn) -> list[int]:
    """The positions of a scan's half constants, including carries that never change."""
    if eqn.primitive.name != "scan":
        return []
    count, _ = jax_internals.scan_operand_counts(eqn)
    places = *range(count), *(n for n, _ in calls.unchanged_carries(eqn))
    return [n for n in places if _may_vary(graph, eqn.invars[n])]


def _scan(scan: JaxprEqn, places: Sequence[int], *arrays: Array) -> list[Array]:
    """Runs a scan whose half constants at `places` send their cotangents to fp32 copies.

    `arrays` are its operands, followed by those copies.
    """
    (fixed, _), count = jax_internals.scan_operand_counts(scan), len(scan.invars)
    copies = dict(zip(places, arrays[count:], strict=True))

    def body(*given: Array) -> list[Array]:
        views = {n: with_tangent_p.bind(arrays[n], copy) for n, copy in copies.items()}
        inputs = (views.get(n, x) for n, x in enumerate(given))
        results = jax_internals.evaluate(scan.params["jaxpr"], *inputs)
        return [given[n] if n in copies else x for n, x in enumerate(results, fixed)]

    with jax_internals.transparent_higher_order_primitives():
        return evaluation.scan(scan, body, arrays[:count])
