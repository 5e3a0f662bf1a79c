"""Recomputing the fp32 arithmetic between matmuls in the backward pass, in place of saving it.

    y = convert y16
    h = gelu (add y bias)   ->   h, h16 = remat[convert; add; gelu; convert] y16 bias
    h16 = convert h

Left alone, autodiff keeps the fp32 intermediates of every GELU and norm as residuals. Here each
stretch of cheap equations becomes a `jax.checkpoint`, whose residuals are its inputs: half matmul
results, for the most part. The forward pass computes the same values.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping

from jax.extend.core import JaxprEqn, Primitive, Var

from mpjax._compat import jax_internals
from mpjax._dtypes import FLOAT32, HALF
from mpjax._engine.editor import Editor
from mpjax._engine.jaxprs import calls, equations, kinds, storage, ties
from mpjax._engine.jaxprs.equations import Atom, Readers
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.primitives.half_matmul import half_matmul_p
from mpjax._engine.primitives.identities import remat_barrier_p, with_tangent_p
from mpjax._engine.primitives.quantized_matmul import quantized_matmul_p, rescale_p

Stretch = list[JaxprEqn]


def run(graph: Graph, edit: Editor) -> None:
    place = graph.place
    if place.in_derivative_rule or place.is_eager or not any(map(_is_matmul, graph.eqns)):
        return
    cheap = {eqn for eqn in graph.eqns if _is_cheap(graph, eqn)} - ties.find(graph)
    stretches = list(_stretches(graph, cheap))
    parts = [(x, _large_kinds(graph, x) if x[0] in cheap else Kind.UNKNOWN) for x in stretches]
    reads = collections.Counter(var for x in stretches for var in _read_by(x))
    parts = [each for part in parts for each in _with_own_casts(graph, reads, *part)]
    readers = equations.readers((eqn for each, _ in parts for eqn in each), graph.outvars)
    eqns = []
    for stretch, found in parts:
        if found:
            edit.note(stretch[-1])
        eqns += [_checkpoint(graph, stretch, readers, Kind.COSTLY in found)] if found else stretch
    edit.replace_all(eqns)


def _stretches(graph: Graph, cheap: set[JaxprEqn]) -> Iterator[Stretch]:
    """All equations in a valid order: the cheap ones in runs, and each of the others alone.

    A run is all that one consumer needs, even if other matmuls stand between its equations.
    """
    order = {eqn: index for index, eqn in enumerate(graph.eqns)}
    waiting: dict[Var, JaxprEqn] = {}

    def needed_by(atoms: Iterable[Atom], consumer: JaxprEqn | None) -> list[Stretch]:
        taken, todo = [], list(equations.variables(atoms))
        while todo:
            if (eqn := waiting.get(todo.pop())) is not None:
                taken.append(eqn)
                for var in eqn.outvars:
                    del waiting[var]
                todo.extend(equations.variables(eqn.invars))
        return _cut_at_streams(graph, sorted(taken, key=order.__getitem__), consumer)

    for eqn in graph.eqns:
        if eqn in cheap:
            waiting.update(dict.fromkeys(eqn.outvars, eqn))
            continue
        groups = [eqn.invars[1:4:2], eqn.invars] if _is_matmul(eqn) else [[x] for x in eqn.invars]
        for atoms in groups:
            yield from needed_by(atoms, eqn)
        yield [eqn]
    yield from needed_by(graph.outvars, None)


def _is_cheap(graph: Graph, eqn: JaxprEqn) -> bool:
    is_call = kinds.is_a(eqn, Kind.CALL) and eqn.primitive.name != "custom_jvp_call"
    if is_call or not graph.may_move(eqn):
        return False
    if eqn.primitive.name == "relu" and equations.dtype(eqn.outvars[0]) in HALF:
        return False  # its residual is its result, which the next matmul saves
    return all(
        kinds.is_a(step, Kind.LAYOUT | Kind.ELEMENTWISE | Kind.REDUCTION)
        and not kinds.is_a(step, Kind.PINNED)
        and not jax_internals.is_hijax(step)
        for step in calls.steps(eqn)
    )


def _is_matmul(eqn: JaxprEqn | None) -> bool:
    return eqn is not None and eqn.primitive in (half_matmul_p, quantized_matmul_p)


def _cut_at_streams(graph: Graph, eqns: Stretch, consumer: JaxprEqn | None) -> list[Stretch]:
    """Starts a new stretch after a large value that later code reads, and so is stored anyway."""
    largest = max((equations.size(var) for eqn in eqns for var in eqn.outvars), default=0)
    near = {*eqns, consumer}
    stretches: list[Stretch] = [[]]
    for eqn in eqns:
        stretches[-1].append(eqn)
        large = (var for var in eqn.outvars if equations.size(var) == largest)
        if any(r not in near and not _is_matmul(r) for var in large for r in graph.readers(var)):
            stretches.append([])
    return [stretch for stretch in stretches if stretch]


def _large_kinds(graph: Graph, stretch: Stretch) -> Kind:
    """The kinds of its large steps that need residuals. None, if remat would gain nothing."""
    steps = [step for eqn in stretch for step in calls.steps(eqn)]
    largest = max((equations.size(var) for step in steps for var in step.outvars), default=0)
    found = Kind.UNKNOWN
    for step in steps:
        out = step.outvars[0]
        is_large = equations.size(out) == largest or storage.is_activation(out, graph.role(out))
        if is_large and not kinds.is_a(step, Kind.LINEAR):
            found |= kinds.of(step)
    return found


def _read_by(stretch: Stretch) -> set[Var]:
    return {var for eqn in stretch for var in equations.variables(eqn.invars)}


def _with_own_casts(
    graph: Graph, reads: Mapping[Var, int], stretch: Stretch, found: Kind
) -> Iterator[tuple[Stretch, Kind]]:
    """Widens again the half activations that another stretch widened, to save them as half."""
    renamed: dict[Var, Var] = {}
    casts = []
    for var in equations.inputs_of(stretch) if found else ():
        cast = graph.producer(var)
        widens = cast and (equations.is_widening(cast) or cast.primitive is rescale_p)
        if not (cast and widens and storage.is_activation(var, graph.role(var))):
            continue
        half, *others = cast.invars
        if reads[var] > 2 and equations.aval(half).dtype in HALF:
            # So many cotangents must be summed in fp32, where they pass by the first cast.
            if others:
                continue
            view = equations.beside(cast, with_tangent_p, [half, var], half := Var(half.aval))
            yield [view], Kind.UNKNOWN
        renamed[var] = Var(var.aval)
        casts.append(cast.replace(invars=[half, *others], outvars=[renamed[var]]))
    yield [*casts, *(equations.substituted(eqn, renamed) for eqn in stretch)], found


def _checkpoint(graph: Graph, stretch: Stretch, readers: Readers, is_costly: bool) -> JaxprEqn:
    whole = equations.checkpoint(stretch, readers, graph.original, _is_reduction)
    body = whole.params["jaxpr"]
    binders, barriers = list(body.invars), []
    largest = max(equations.size(var) for eqn in stretch for var in eqn.outvars)
    for index, var in enumerate(body.invars):
        # XLA would sooner store a costly fp32 result than compute it again.
        is_large = equations.size(var) == largest and equations.dtype(var) in (*HALF, FLOAT32)
        if is_costly and is_large:
            binders[index] = raw = Var(var.aval)
            barriers.append(equations.beside(stretch[0], remat_barrier_p, [raw], var, raised=False))
    guarded = equations.jaxpr_of(binders, body.outvars, [*barriers, *stretch], body)
    return whole.replace(params={**whole.params, "jaxpr": guarded})


def _is_reduction(primitive: Primitive, *_: object, **__: object) -> bool:
    return Kind.REDUCTION in kinds.KINDS.get(primitive.name, Kind.UNKNOWN)
