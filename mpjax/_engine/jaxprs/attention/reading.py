"""Reading a candidate as `softmax(q @ k * scale + bias, mask) @ v`, or declining it.

It follows the axes of the scores from the first matmul to the second, so their order is no matter.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from mpjax._dtypes import BFLOAT16, FLOAT32, HALF, DType
from mpjax._engine.jaxprs import equations, kinds, treatments
from mpjax._engine.jaxprs.attention import axes
from mpjax._engine.jaxprs.attention.axes import Axis, Layout
from mpjax._engine.jaxprs.attention.candidates import Candidate, Division, Link, with_body
from mpjax._engine.jaxprs.attention.masks import Masks
from mpjax._engine.jaxprs.equations import Atom
from mpjax._engine.jaxprs.flags import Role
from mpjax._engine.jaxprs.graph import Graph
from mpjax._engine.jaxprs.kinds import Kind
from mpjax._engine.jaxprs.view import View
from mpjax._engine.primitives.half_matmul import free_axes

# On a query, key or value these must stay, for a checkpoint policy or a partitioner to see.
_ANNOTATIONS = ("name", "sharding_constraint")
_MOST_DESCENDANTS = 256  # so that no search goes through the whole program
_REARRANGED = "its axes are rearranged in a way that mpjax cannot follow"


class Declined(Exception):
    """Its text says why a kernel cannot take this attention."""


class Operand(NamedTuple):
    atom: Atom
    layout: Layout
    steps: tuple[JaxprEqn, ...] = ()  # from it to what the model reads, all told by the layout


class Stage(NamedTuple):
    """One thing that is done to the scores.

    "scale" is by a constant, and "mul" and "div" by an array. "add" and "sub" are biases, "keep" is
    a mask, "cast" changes their dtype, and "shift" takes away a figure of each row's own.
    """

    name: str
    operand: Operand | None = None
    number: float = 0  # the factor; or for "keep", what takes the place of a masked score
    dtype: DType = FLOAT32
    keeps_where: bool = True
    fill: Atom | None = None  # where the number of a "keep" comes from


@dataclasses.dataclass
class Reading:
    query: Operand
    key: Operand
    value: Operand
    result: Layout
    half: DType
    scale: float  # that has been taken out of the query and the key
    prescales: tuple[float, float]  # by which they are multiplied before they are rounded
    stages: list[Stage]
    where: Operand | None  # of the softmax: a row that it empties gives zeros
    keys: list[Axis]
    features: list[Axis]  # of the query and the key
    value_features: list[Axis]


def read(graph: Graph, found: Candidate, masks: Masks) -> Reading:
    """Raises `Declined` unless a kernel would compute the same function."""
    view, softmax, dot = with_body(graph, found.softmax), found.softmax, found.scores
    half = _half_dtype(graph, found)
    atoms = *dot.invars, *found.result.eqn.invars
    if not all(isinstance(n, int) and n > 0 for x in atoms for n in equations.shape(x)):
        raise Declined("its sizes are symbolic, or zero")
    if found.has_sinks:
        raise Declined("it has sinks: its softmax sums more than its scores")
    if not softmax.axes:
        raise Declined("its softmax is in a form that mpjax cannot read")
    sides, layout, features = _of_scores(dot)
    derived = _descendants(graph, found)
    stages = []
    for step in found.before:
        stages += _stages(view, masks, step, layout)
        layout = _moved(step, layout)
    keys = axes.of(layout[n] for n in softmax.axes)
    totals = tuple(each for n, each in enumerate(layout) if n not in softmax.axes)
    where = next((source(masks, Operand(mask, layout)) for mask in softmax.masks), None)
    for step in found.after:
        layout = _moved_only(step, layout)
    value, result, value_features = _of_result(found.result, layout, keys)
    if found.division:
        result = _divided(found.division, result, totals)
    finest = axes.of([keys])
    query, key = sorted(sides, key=lambda side: bool(keys) and finest[0] in axes.of(side.layout))
    if not set(finest) <= set(axes.of(key.layout)) - set(axes.of(query.layout)):
        raise Declined("its softmax is not over the keys alone")
    if any(graph.role(each.atom).is_parameter for each in (key, value)):
        raise Declined("its keys or values are parameters, whose gradients are wanted in fp32")
    others = [value, where, *(stage.operand for stage in stages if stage.name != "shift")]
    _require_private(found, derived, others)
    treatment = graph.treatment(dot)
    factors = treatment.prescales if treatment else (1.0, 1.0)
    prescales = factors if query is sides[0] else factors[::-1]
    (query, query_scale), (key, key_scale) = (_unscaled(graph, x, half) for x in (query, key))
    return Reading(
        query, key, value, result, half, query_scale * key_scale, prescales, stages, where,
        keys, features, value_features,
    )  # fmt: skip


def _half_dtype(graph: Graph, found: Candidate) -> DType:
    halves: set[DType] = set()
    for eqn in (found.scores, found.result.eqn):
        treatment = graph.treatment(eqn)
        if treatment and treatment.reason == treatments.ALREADY_HALF:
            halves.update(map(equations.dtype, eqn.invars))
        elif treatment and treatment.half is not None:
            halves.add(treatment.half)
        else:
            reason = treatment and treatment.reason
            raise Declined(f"one of its matmuls stays as written, since {reason}")
    eqns = [found.scores, *(step.eqn for step in found.links)]
    regions = [graph.region(eqn) for eqn in eqns]
    if len(halves) > 1 or not all(r.is_half and r.policy.fused_attention for r in regions):
        raise Declined("its parts have different policies or dtypes")
    return halves.pop()


def _of_scores(dot: JaxprEqn) -> tuple[list[Operand], Layout, list[Axis]]:
    """The two operands, the layout of the scores, and the axes that are summed."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dot.params["dimension_numbers"]
    lhs, rhs = (list(axes.fresh(equations.shape(atom))) for atom in dot.invars)
    for left, right in zip((*lhs_summed, *lhs_batch), (*rhs_summed, *rhs_batch), strict=True):
        rhs[right] = lhs[left]
    sides = [Operand(dot.invars[0], tuple(lhs)), Operand(dot.invars[1], tuple(rhs))]
    return sides, _dot_layout(dot, tuple(lhs), tuple(rhs)), axes.of(lhs[n] for n in lhs_summed)


def _dot_layout(dot: JaxprEqn, *operands: Layout) -> Layout:
    _, batch = dimensions = dot.params["dimension_numbers"]
    free = (x[n] for side, x in enumerate(operands) for n in free_axes(dimensions, side, len(x)))
    return *(operands[0][n] for n in batch[0]), *free


def _of_result(step: Link, weights: Layout, keys: list[Axis]) -> tuple[Operand, Layout, list[Axis]]:
    """The values, the layout of the result, and the axes that only the values have."""
    dot, own, other = step.eqn, step.side, 1 - step.side
    summed, batch = dot.params["dimension_numbers"]
    if set(axes.of(weights[n] for n in summed[own])) != set(axes.of([keys])):
        raise Declined("its second matmul does not sum over the axis of its softmax")
    layout = list(axes.fresh(equations.shape(dot.invars[other])))
    shared = ((*summed[side], *batch[side]) for side in (own, other))
    for mine, theirs in zip(*shared, strict=True):
        layout[theirs] = weights[mine]
    features = [axis for axis in axes.of(layout) if axis not in axes.of(weights)]
    operands = (weights, tuple(layout)) if own == 0 else (tuple(layout), weights)
    return Operand(dot.invars[other], tuple(layout)), _dot_layout(dot, *operands), features


def _divided(division: Division, result: Layout, totals: Layout) -> Layout:
    """The layout of the quotient, if each row of the result is divided by its own total."""
    for step in division.of_result:
        result = _moved_only(step, result)
    divisor = axes.broadcast_from(result, equations.shape(division.eqn.invars[division.side]))
    for eqn in reversed(division.of_total):
        if eqn.primitive.name == "stop_gradient":
            raise Declined("its total passes through stop_gradient")
        if not _is_cast(eqn) and eqn is not division.reciprocal:
            divisor = _followed(axes.before(eqn, divisor))
    if [axes.of([each]) for each in divisor] != [axes.of([each]) for each in totals]:
        raise Declined("its result is divided by the totals of other rows")
    return result


def _moved_only(step: Link, layout: Layout) -> Layout:
    if not _only_moves(step.eqn):
        is_dropout = kinds.is_a(step.eqn, Kind.PRODUCT | Kind.SELECTION)
        name = "dropout or other arithmetic" if is_dropout else kinds.name_of(step.eqn)
        raise Declined(f"its weights pass through {name}")
    return _moved(step, layout)


def _is_cast(eqn: JaxprEqn) -> bool:
    return equations.is_conversion(eqn) and equations.dtype(eqn.outvars[0]) in (*HALF, FLOAT32)


def _only_moves(eqn: JaxprEqn) -> bool:
    return _is_cast(eqn) or (kinds.is_a(eqn, Kind.LAYOUT) and eqn.primitive.name != "stop_gradient")


def _moved(step: Link, layout: Layout) -> Layout:
    return _followed(axes.after(step.eqn, layout) if kinds.is_a(step.eqn, Kind.LAYOUT) else layout)


def _followed(layout: Layout | None) -> Layout:
    if layout is None:
        raise Declined(_REARRANGED)
    return layout


def _stages(view: View, masks: Masks, step: Link, layout: Layout) -> list[Stage]:
    eqn, name, dtype = step.eqn, step.eqn.primitive.name, equations.dtype(step.eqn.outvars[0])
    if _only_moves(eqn):
        return [Stage("cast", dtype=dtype)] if equations.is_conversion(eqn) else []
    others = [atom for n, atom in enumerate(eqn.invars) if n != step.side]
    if not others:
        raise _unknown_step(eqn)
    first = Operand(others[0], axes.broadcast_from(layout, equations.shape(others[0])))
    if name == "select_n" and len(others) == 2 and equations.dtype(first.atom) == jnp.bool_:
        if (fill := _number(view, others[1])) is None:
            raise Declined("what takes the place of a masked score is not a constant")
        return [Stage("keep", source(masks, first), fill, dtype, step.side == 2, others[1])]
    if name == "sub" and step.side == 0 and _is_maximum_of(view, first.atom, eqn.invars[0]):
        return [Stage("shift", first)]
    if name in ("add", "mul") or (name in ("sub", "div") and step.side == 0):
        number = view.constant(first.atom)
        if name in ("mul", "div") and number is not None and 0 < number < math.inf:
            return [Stage("scale", number=number if name == "mul" else 1 / number, dtype=dtype)]
        return [Stage(name, source(masks, first), dtype=dtype)]
    raise _unknown_step(eqn)


def _unknown_step(eqn: JaxprEqn) -> Declined:
    if kinds.is_a(eqn, Kind.BOUNDED) or eqn.primitive.name in ("clamp", "max", "min"):
        return Declined("its scores are capped")
    return Declined(f"its scores pass through {kinds.name_of(eqn)}")


def _number(view: View, atom: Atom) -> float | None:
    """A constant, perhaps behind a cast to half, which may make it infinite."""
    atom = view.source(atom)
    made = view.producer(atom)
    if made is None or not equations.is_conversion(made):
        return view.constant(atom)
    number = _number(view, made.invars[0])
    limit = float(jnp.finfo(equations.dtype(atom)).max) if equations.is_inexact(atom) else None
    if number is None or limit is None:
        return None
    return number if abs(number) <= limit else math.copysign(math.inf, number)


def _is_maximum_of(view: View, atom: Atom, scores: Atom) -> bool:
    """Any other figure of masked scores could be large enough to swallow them."""
    made = view.producer(view.source(atom))
    return made is not None and made.primitive.name == "reduce_max" and made.invars[0] is scores


def source(view: View, operand: Operand, stops: Collection[str] = ()) -> Operand:
    """The smallest array that it is a rearrangement or a broadcast of."""
    while (eqn := view.producer(operand.atom)) is not None and len(eqn.invars) == 1:
        if eqn.primitive.name in stops or (layout := axes.before(eqn, operand.layout)) is None:
            break
        operand = Operand(eqn.invars[0], layout, (*operand.steps, eqn))
    return operand


def unrepeated(graph: Graph, operand: Operand, kept: list[Axis]) -> Operand:
    """Keys or values as they were before they were repeated for each query head."""
    smallest = source(graph, operand, _ANNOTATIONS)
    lost = set(axes.of(operand.layout)) - set(axes.of(smallest.layout))
    return smallest if lost and lost.isdisjoint(axes.of([kept])) else operand


def _unscaled(graph: Graph, operand: Operand, half: DType) -> tuple[Operand, float]:
    """A layer's result, and the constant that the model multiplies it by."""
    smallest = source(graph, operand, _ANNOTATIONS)
    eqn = graph.producer(smallest.atom)
    if eqn is None or not kinds.is_a(eqn, Kind.PRODUCT) or not graph.region(eqn).is_half:
        return operand, 1.0
    (value, factor), out = eqn.invars, eqn.outvars[0]
    number = graph.constant(factor)
    # An fp32 value may fit fp16 only once it is scaled.
    is_rounded = Role.ROUNDED in graph.role(value)
    fits = equations.dtype(value) == half or (half == BFLOAT16 and is_rounded)
    if number is None or not 0 < number < math.inf or not fits or value.aval != out.aval:
        return operand, 1.0
    scale = number if eqn.primitive.name == "mul" else 1 / number
    return Operand(value, smallest.layout, (*smallest.steps, eqn)), scale


def _descendants(graph: Graph, found: Candidate) -> list[JaxprEqn]:
    """The first matmul and what follows from it, up to the result."""
    eqns, seen = [found.scores], {found.scores, found.last}
    for eqn in eqns:
        for reader in (r for var in eqn.outvars for r in graph.readers(var)):
            if reader is None or reader.effects or len(eqns) > _MOST_DESCENDANTS:
                raise Declined("its scores or weights are read elsewhere")
            if reader not in seen:
                seen.add(reader)
                eqns.append(reader)
    return eqns


def _require_private(
    found: Candidate, derived: list[JaxprEqn], operands: list[Operand | None]
) -> None:
    """No other input of the kernel may follow from the scores."""
    made: set[Var] = {var for eqn in derived for var in eqn.outvars}
    for eqn in found.softmax.body:
        if not made.isdisjoint(equations.variables(eqn.invars)):
            made.update(eqn.outvars)
    if not made.isdisjoint(equations.variables(each.atom for each in operands if each)):
        raise Declined("its mask, bias or values are computed from its scores")
