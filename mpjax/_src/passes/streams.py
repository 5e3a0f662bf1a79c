"""Storing in half, under `activations=half`, the activations that stay live across a matmul.

                            exact = add x y
    h = add x y             h16   = half_sum exact
    z = conv (norm h)  ->   h     = convert h16
    o = add h z             z     = conv (norm h)
                            o     = add h z

Residual streams, skip connections and gated activations are such values. So is a sum that must be
stored while a norm computes its statistics. Their cotangents are then stored in half too.

That has the risks of converting by hand: a small step on a large value is lost, and an fp16 stream
can overflow. An input that is added to a stream is rounded with it. `rounding.why_not_half` lists
what stays in fp32.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

from jax import Array, lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import ad

from mpjax._src.compat.jax_dtypes import format_of, is_stored
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import calls, define, equations, kinds, rounding
from mpjax._src.ir.define import Linear, Tangent, pinned, to
from mpjax._src.ir.graph import Graph
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.regions import Region
from mpjax._src.passes.cotangents import half_cotangent_p, with_half_cotangent
from mpjax._src.rewrite.editor import Editor
from mpjax._src.util.dtypes import DType


def run(graph: Graph, edit: Editor) -> None:
    for eqn, region, obstacle in find(graph):
        if obstacle:
            edit.note(eqn, obstacle)
        else:
            _store(graph, edit, eqn, region)


def find(graph: Graph) -> Iterator[tuple[JaxprEqn, Region, str | None]]:
    """Yields each equation whose result could be stored in half, its region, and any obstacle."""
    is_asked = any(graph.region(eqn).policy.half_activations for eqn in graph.eqns)
    if graph.place.in_derivative_rule or not is_asked:
        return
    depths, normalised = _depths(graph), _normalised(graph)
    for eqn in graph.eqns:
        if len(eqn.outvars) != 1 or kinds.is_a(eqn, Kind.MATMUL) or equations.is_upcast(eqn):
            continue
        (out,) = eqn.outvars
        role, use, readers = graph.role(out), graph.use(out), graph.readers(out)
        if len(readers) < 2 or not rounding.is_activation(out, role) or use.shared_half:
            continue
        waits = any(r and not graph.treatment(r) and depths[r] > depths[eqn] for r in readers)
        scaled = _scaled_sum(graph, eqn)
        if waits or (out in normalised and _joins_activations(graph, scaled or eqn)):
            region, obstacle = rounding.storing(graph, eqn, out)
            yield eqn, region, obstacle
            if scaled and not obstacle:
                yield scaled, *rounding.storing(graph, scaled, scaled.outvars[0])


def _scaled_sum(graph: Graph, eqn: JaxprEqn) -> JaxprEqn | None:
    """The sum in `(x + y) / sqrt(2)`, if a matmul's kernel computes it, so storing it is free."""
    if not kinds.is_a(eqn, Kind.PRODUCT) or not graph.is_near_one(eqn.invars[1]):
        return None
    made = graph.producer(eqn.invars[0]) if graph.readers(eqn.invars[0]) == [eqn] else None
    return made if made and _epilogue(graph, made) else None


def _depths(graph: Graph) -> dict[JaxprEqn, int]:
    """How many matmuls, one after another, must run before each equation can."""
    depths: dict[JaxprEqn, int] = {}
    after: dict[Var, int] = {}
    for eqn in graph.eqns:
        depths[eqn] = max((after.get(var, 0) for var in equations.variables(eqn.invars)), default=0)
        after.update(dict.fromkeys(eqn.outvars, depths[eqn] + calls.holds_a_matmul(eqn)))
    return depths


def _normalised(graph: Graph) -> set[Var]:
    """The values that a reduction reads, so that their other readers must wait for it."""

    def takes(eqn: JaxprEqn, read: list[Var]) -> bool:
        passes_on = kinds.is_a(eqn, Kind.LAYOUT) and eqn.outvars[0] in read
        return passes_on or kinds.is_a(eqn, Kind.REDUCTION)

    return equations.read_by(equations.upstream(graph.eqns, (), takes))


def _joins_activations(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether an equation joins several activations, as a residual sum does.

    A value that comes from a single half array need not be stored, since XLA recomputes it.
    """
    joined = [atom for atom in eqn.invars if rounding.is_activation(atom, graph.role(atom))]
    return len(joined) > 1 and (kinds.is_a(eqn, Kind.SUM) or eqn.primitive.name == "concatenate")


def _store(graph: Graph, edit: Editor, eqn: JaxprEqn, region: Region) -> None:
    """Rounds an equation's result to half, and upcasts it again for its readers."""
    (out,), half = eqn.outvars, graph.storage(eqn, region.compute)
    if terms := _epilogue(graph, eqn):
        new = edit.replace(eqn, absorbs=_sums(graph, eqn)[0])
        new.convert(new.emit(half_sum_p, terms, new.like(out, half), half=half), out)
        return
    new = edit.replace(eqn)
    new.add(eqn.replace(outvars=[exact := new.like(out)]))
    # The `selections` pass will move the ReLU between these two casts.
    if eqn.primitive.name == "relu":
        new.convert(new.copy(exact, half), stored := new.like(out))
        new.emit(half_cotangent_p, [stored], out, half=half, is_cotangent=False)
    else:
        new.convert(new.emit(half_sum_p, [exact], new.like(out, half), half=half), out)


def _sums(graph: Graph, eqn: JaxprEqn, depth: int = 2) -> tuple[list[JaxprEqn], list[Atom]]:
    """Lists an `add` and the nested `add`s that only it reads, and then all their terms."""
    sums, terms = [eqn], list[Atom]()
    for atom in eqn.invars:
        inner = graph.made_by(atom, "add") if depth and graph.readers(atom) == [eqn] else None
        if inner and graph.region(inner).is_half:
            more, parts = _sums(graph, inner, depth - 1)
            sums, terms = sums + more, terms + parts
        else:
            terms.append(atom)
    return sums, terms


def _epilogue(graph: Graph, eqn: JaxprEqn) -> list[Atom]:
    """The terms of a sum, with a half matmul's result first, or `[]` if it has no such term.

    The matmul's kernel may add the other terms in its epilogue.
    """
    if eqn.primitive.name != "add":
        return []
    (out,), (_, terms) = eqn.outvars, _sums(graph, eqn)
    terms.sort(key=lambda term: not graph.treatment(graph.producer(term)))
    treatment = graph.treatment(graph.producer(terms[0]))
    has_one_rank = all(equations.rank(term) == equations.rank(out) for term in terms)
    fits = treatment and treatment.half is not None and terms[0].aval == out.aval and has_one_rank
    return terms if fits else []


def _sum(platform: str, *terms: Array, half: DType) -> Array:
    """The lowering of `half_sum`: the sum of a matmul's result and other terms, as a half value."""
    half = format_of(half)
    if platform == "gpu" and len(terms) > 1:
        # cuDNN and cuBLAS add half terms to their fp32 accumulator, so the sum needs no kernel.
        return functools.reduce(operator.add, (to(term, half) for term in terms))
    return pinned(to(functools.reduce(operator.add, terms), half))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, half: DType
) -> tuple[Array, Array]:
    first, *others = tangents
    terms = [ad.instantiate_zeros(first), *(t for t in others if not isinstance(t, ad.Zero))]
    total = functools.reduce(lax.add, terms)
    total = with_half_cotangent(total, half=half) if is_stored(half) else pinned(to(total, half))
    return half_sum_p.bind(*primals, half=half), total


def _transpose(cotangent: Tangent, *terms: Linear, half: DType) -> list[Array | None]:
    return define.unbroadcast(terms, [ad.instantiate_zeros(cotangent)] * len(terms))


# `half_sum(*terms)` adds fp32 terms of one rank, and returns the sum in half. The first term has
# the result's shape.
half_sum_p = define.define("half_sum", _sum, define.in_half)
ad.primitive_jvps[half_sum_p] = _jvp
ad.primitive_transposes[half_sum_p] = _transpose
define.batch_in_front(half_sum_p)
