"""Storing the cotangent before a costly activation function, such as GELU, in half.

    z = add y bias          z = half_cotangent (add y bias)
    h = gelu z        ->    h = gelu z

Both the bias's sum and the matmul's transpose read that cotangent, so XLA would store it in fp32.
By default the pass asks that only matmuls read the function's result. The cotangent is then theirs,
which is rounded, times the function's derivative. If the bias ends a norm, that becomes one
`normalise`, which sums the cotangent as it is made.
"""

from jax import lax
from jax.extend.core import JaxprEqn

from mpjax._compat import jax_internals
from mpjax._engine.editor import Editor
from mpjax._engine.jaxprs import equations, kinds, patterns, storage, uses
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role, Use
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.patterns import Op
from mpjax._engine.primitives.identities import half_cotangent_p
from mpjax._engine.primitives.normalise import normalise_p

_MOST_STEPS = 32  # of an activation function
_NORM = Op("add", Op("mul", Op("sub", "x", "mean"), "factor"), "bias")


def run(graph: Graph, edit: Editor) -> None:
    if graph.place.in_derivative_rule or graph.place.is_eager:
        return
    for eqn in graph.eqns:
        if not _ends_a_layer(graph, eqn):
            continue
        (out,) = eqn.outvars
        steps = _function_after(graph, out)
        costly = [step for step in steps if kinds.is_a(step, Kind.COSTLY)]
        if not costly:
            continue
        region = graph.region(costly[0])
        follows_matmul = graph.treatment(graph.producer(eqn.invars[0])) is not None
        if not all(graph.region(step).is_half for step in steps):
            edit.note(eqn, "an fp32 rule or island reads it")
        elif not (follows_matmul or all(kinds.is_a(step, Kind.BOUNDED) for step in costly)):
            edit.note(eqn, "the function's derivative is not bounded")
        elif not (region.policy.half_activations or _feeds_only_matmuls(graph, out, steps)):
            edit.note(eqn, "its cotangent has not been rounded before")
        else:
            absorbed, norm = _norm(graph, out)
            new = edit.replace(eqn, absorbs=absorbed)
            half = graph.storage(costly[0], region.compute)
            made = equations.beside(eqn, normalise_p, norm) if norm else eqn
            new.add(made.replace(outvars=[biased := new.like(out)]))
            new.emit(half_cotangent_p, [biased], out, half=half, is_cotangent=False)


def _norm(graph: Graph, out: Atom) -> tuple[list[JaxprEqn], list[Atom]]:
    """The steps and operands of a norm that ends here, if all its sums are over the same axes."""
    found = patterns.match(graph, out, _NORM)
    if found is None or jax_internals.has_typed_sharding(out.aval):
        return [], []
    operands = [found[name] for name in ("x", "mean", "factor", "bias")]
    whole, mean, factor, bias = shapes = [equations.shape(x) for x in operands]
    fits = (
        operands[0].aval == out.aval
        and all(map(equations.is_float32, operands))
        and len(set(map(len, shapes))) == 1
        and lax.broadcast_shapes(mean, factor, bias) == factor != whole
    )
    return (found["steps"], operands) if fits else ([], [])


def _is_spread(eqn: JaxprEqn | None) -> bool:
    """Whether it applies a bias or a scale."""
    if eqn is None or not kinds.is_a(eqn, Kind.SUM | Kind.PRODUCT):
        return False
    return equations.size(eqn.invars[0]) > equations.size(eqn.invars[1]) > 1


def _ends_a_layer(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether it adds a bias, or is the last step of a norm that has none."""
    if eqn.primitive.name not in ("add", "mul"):
        return False
    (value, other), (out,) = eqn.invars, eqn.outvars
    role = graph.role(out)
    is_norm = Role.STATISTIC in graph.role(other) and not any(map(_is_spread, graph.readers(out)))
    return (
        storage.is_activation(value, graph.role(value))
        and (_is_spread(eqn) if eqn.primitive.name == "add" else is_norm)
        and Role.ROUNDED in role
        and Role.WIDE not in role
        and not graph.region(eqn).wants_float32
    )


def _feeds_only_matmuls(graph: Graph, value: Atom, steps: list[JaxprEqn]) -> bool:
    """Whether all that leaves the steps goes to half matmuls, as a loop's carry may."""
    return all(
        Use.MATMUL in graph.use(x) if reader is None else _rounds(graph, reader, x)
        for x in (value, *equations.producers(steps))
        for reader in graph.readers(x)
        if reader not in steps
    )


def _rounds(graph: Graph, reader: JaxprEqn, value: Atom) -> bool:
    treatment = graph.treatment(reader)
    return bool(treatment.half if treatment else uses.half_that_all_read(graph.use(value)))


def _function_after(graph: Graph, value: Atom) -> list[JaxprEqn]:
    """The elementwise steps after a value, up to one that only half matmuls read."""
    steps: list[JaxprEqn] = []
    todo = [value]
    while todo and len(steps) < _MOST_STEPS:
        for reader in filter(None, graph.readers(todo.pop())):
            if reader not in steps and kinds.is_a(reader, Kind.ELEMENTWISE | Kind.LAYOUT):
                steps.append(reader)
                todo += (x for x in reader.outvars if not uses.half_that_all_read(graph.use(x)))
    return steps
