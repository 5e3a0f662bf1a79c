"""Finding `softmax(q @ k * scale + bias, mask) @ v` in a graph, however it is written.

`find_candidates` starts at each softmax, and looks for a matmul on either side. `match` then reads
the steps in between, or raises `Declined`. It needs no pattern for each way to write attention,
because it follows the axes of the scores from the first matmul to the second. That tells the
examples, heads, queries and keys apart in any order.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import axes, equations, kinds, rounding
from mpjax._src.ir.axes import Axis, Layout
from mpjax._src.ir.constants import Constants
from mpjax._src.ir.equations import free_axes
from mpjax._src.ir.graph import Graph, Role
from mpjax._src.ir.kinds import Kind
from mpjax._src.ir.view import View
from mpjax._src.passes.softmax import Softmax, is_softmax_call, match_softmax, match_unnormalized
from mpjax._src.rewrite.editor import Declined
from mpjax._src.util.dtypes import BFLOAT16, FLOAT32, HALF, DType

_MAX_STEPS = 24

_MAX_DESCENDANTS = 256  # so that no search goes through the whole program
_REARRANGED = "its axes are rearranged in a way that mpjax cannot follow"


class Link(NamedTuple):
    """One equation on the way from the first matmul to the second."""

    eqn: JaxprEqn
    side: int  # the operand that holds the scores or the weights


class Division(NamedTuple):
    """The division by a softmax's row sums, where the model does it after the second matmul."""

    eqn: JaxprEqn
    side: int  # the operand that holds the row sums
    result_steps: list[Link]  # the steps from the second matmul to the division
    total_steps: list[JaxprEqn]  # the steps from the row sums to the division
    reciprocal: JaxprEqn | None  # the step that inverts the sums, if the model multiplies by 1/sum


class Candidate(NamedTuple):
    """Two matmuls around a softmax, with the steps `before` and `after` that softmax."""

    before: list[Link]
    softmax: Softmax
    after: list[Link]
    scores: JaxprEqn
    result: Link
    division: Division | None
    has_sinks: bool

    @property
    def last(self) -> JaxprEqn:
        """The equation that gives the result of the attention."""
        return (self.division or self.result).eqn

    @property
    def links(self) -> list[Link]:
        """The steps after the first matmul, without those of the softmax."""
        late = [*self.division.result_steps, Link(self.last, 0)] if self.division else []
        return [*self.before, *self.after, self.result, *late]


def find_candidates(graph: Graph) -> Iterator[Candidate]:
    """Finds each softmax with a matmul on either side, and only elementwise steps between.

    The search goes backwards, to find the outermost form first: a softmax with `where` contains a
    plain softmax, which contains an `exp`.
    """
    seen = set()
    for eqn in reversed(graph.eqns):
        if not graph.region(eqn).policy.fused_attention:
            continue
        if (softmax := match_softmax(graph, eqn)) is None and not _may_be_softmax(graph, eqn):
            continue
        if not (after := _to_result(graph, eqn.outvars[0])):
            continue
        division, has_sinks = None, False
        if eqn.primitive.name == "exp" and (late := match_unnormalized(graph, eqn)):
            division = _division(graph, after[-1].eqn, late[0])
            softmax = late[1] if division else None
            has_sinks = not division and _is_added_to(graph, late[0])
        softmax = softmax or Softmax(eqn.invars[0], [], (), [])
        before = _from_scores(View(softmax.body, [], graph), softmax.logits)
        if before and before[0].eqn not in seen:
            seen.add(before[0].eqn)
            adds_keys = any(x.eqn.primitive.name in ("concatenate", "pad") for x in before)
            has_sinks |= adds_keys and any(x.eqn.primitive.name == "slice" for x in after)
            matmuls = before[0].eqn, after[-1]
            yield Candidate(before[1:], softmax, after[:-1], *matmuls, division, has_sinks)


def _onward(graph: Graph, eqn: JaxprEqn) -> Iterator[tuple[list[JaxprEqn], JaxprEqn]]:
    """Each reader of an equation's result, with the layout changes and casts on the way to it."""
    todo: list[list[JaxprEqn]] = [[eqn]]
    for steps in todo:
        for reader in filter(None, graph.readers(steps[-1].outvars[0])):
            yield steps[1:], reader
            moves = kinds.is_a(reader, Kind.LAYOUT) or equations.is_conversion(reader)
            if moves and len(reader.invars) == len(reader.outvars) == 1 and len(todo) < _MAX_STEPS:
                todo.append([*steps, reader])


def _division(graph: Graph, matmul: JaxprEqn, total: JaxprEqn) -> Division | None:
    """The equation that divides a matmul's result by the sum `total`, if there is one."""
    divisors: dict[tuple[str, Atom], tuple[list[JaxprEqn], JaxprEqn | None]] = {}
    for steps, reader in _onward(graph, total):
        divisors["div", (total, *steps)[-1].outvars[0]] = steps, None
        for more, _ in _onward(graph, reader) if _is_reciprocal(graph, reader) else ():
            divisors["mul", (reader, *more)[-1].outvars[0]] = [*steps, reader, *more], reader
    for steps, reader in _onward(graph, matmul):
        result, name = (matmul, *steps)[-1].outvars[0], reader.primitive.name
        side = int(reader.invars[0] is result)
        if name != "mul" and (name, side) != ("div", 1):
            continue
        way = isinstance(divisor := reader.invars[side], Var) and divisors.get((name, divisor))
        if way and equations.shape(reader.outvars[0]) == equations.shape(result):
            return Division(reader, side, [Link(step, 0) for step in steps], *way)
    return None


def _is_reciprocal(graph: Graph, eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "div":
        is_as_large = equations.shape(eqn.invars[1]) == equations.shape(eqn.outvars[0])
        return is_as_large and graph.constant(eqn.invars[0]) == 1
    return eqn.primitive.name == "integer_pow" and eqn.params["y"] == -1


def _is_added_to(graph: Graph, total: JaxprEqn) -> bool:
    """Whether more than a small epsilon is added to a softmax's sum, as an attention sink is."""
    sums = (reader for _, reader in _onward(graph, total) if kinds.is_a(reader, Kind.SUM))
    return any(all(not 0 <= (graph.constant(x) or 1) < 1e-3 for x in eqn.invars) for eqn in sums)


def _may_be_softmax(graph: Graph, eqn: JaxprEqn) -> bool:
    """Whether an equation looks like a softmax, so that one which does not match is reported."""
    if eqn.primitive.name != "exp":
        return is_softmax_call(eqn)
    is_summed = any(kinds.is_a(x, Kind.REDUCTION) for x in graph.readers(eqn.outvars[0]))
    return is_summed or graph.made_by(eqn.invars[0], "sub") is not None


def _passes_on(eqn: JaxprEqn, atom: Atom) -> bool:
    """Whether an equation can take the scores as the operand `atom`, and pass them on."""
    # These change the size. They are accepted here so that `match` can report why it declines.
    if eqn.primitive.name in ("concatenate", "pad", "slice", "scatter"):
        return atom is max(eqn.invars, key=equations.size)
    is_plain = kinds.is_a(eqn, Kind.ELEMENTWISE | Kind.LAYOUT) and len(eqn.outvars) == 1
    keeps_size = is_plain and equations.size(atom) == equations.size(eqn.outvars[0])
    return keeps_size and equations.is_inexact(atom)


def _from_scores(view: View, atom: Atom) -> list[Link] | None:
    """The shortest path from a matmul to a value."""
    todo: list[tuple[Atom, list[Link]]] = [(atom, [])]
    seen = set()
    for value, steps in todo:
        if (eqn := view.producer(value)) is None or eqn in seen or len(steps) > _MAX_STEPS:
            continue
        if eqn.primitive is lax.dot_general_p:
            return [Link(eqn, 0), *steps]
        seen.add(eqn)
        todo += [
            (x, [Link(eqn, n), *steps]) for n, x in enumerate(eqn.invars) if _passes_on(eqn, x)
        ]
    return None


def _to_result(graph: Graph, atom: Atom) -> list[Link] | None:
    """The shortest path from a value to a matmul."""
    todo: list[tuple[Atom, list[Link]]] = [(atom, [])]
    seen = set()
    for value, steps in todo:
        for eqn in filter(None, graph.readers(value)):
            way = [*steps, Link(eqn, next(n for n, x in enumerate(eqn.invars) if x is value))]
            if eqn.primitive is lax.dot_general_p:
                return way
            if _passes_on(eqn, value) and eqn not in seen and len(steps) < _MAX_STEPS:
                seen.add(eqn)
                todo.append((eqn.outvars[0], way))
    return None


class Operand(NamedTuple):
    """An array that attention reads, with the logical axes of its dimensions."""

    atom: Atom
    layout: Layout
    # The equations from `atom` to the array that the model reads. The layout accounts for their
    # effect.
    steps: tuple[JaxprEqn, ...] = ()


class Stage(NamedTuple):
    """One operation on the scores, between the first matmul and the softmax.

    `name` says which. "scale" multiplies by a constant, and "mul" and "div" apply an array. "add"
    and "sub" are biases, "keep" is a mask, "cast" changes the dtype, and "shift" subtracts each
    row's maximum.
    """

    name: str
    operand: Operand | None = None
    number: float = 0  # the factor of a "scale", or the fill value of a "keep"
    dtype: DType = FLOAT32
    keeps_where: bool = True
    fill: Atom | None = None  # the atom that holds the fill value of a "keep"


@dataclasses.dataclass
class MatchedAttention:
    """The operands of an attention, and all that is done to its scores."""

    query: Operand
    key: Operand
    value: Operand
    result: Layout
    half: DType
    scale: float  # the constant factors that have been taken out of the query and the key
    prescales: tuple[float, float]  # factors for the query and the key, applied before rounding
    stages: list[Stage]
    where: Operand | None  # the softmax's `where` mask; a row that it masks entirely gives zeros
    keys: tuple[Axis, ...]
    features: tuple[Axis, ...]  # the axes that the first matmul contracts
    value_features: tuple[Axis, ...]


def match(graph: Graph, found: Candidate, constants: Constants) -> MatchedAttention:
    """Analyses a candidate. Raises `Declined` unless a kernel would compute the same function."""
    view, softmax, dot = View(found.softmax.body, [], graph), found.softmax, found.scores
    half = _half_dtype(graph, found)
    atoms = *dot.invars, *found.result.eqn.invars
    if not all(isinstance(n, int) and n > 0 for x in atoms for n in equations.shape(x)):
        raise Declined("its sizes are symbolic, or zero")
    if found.has_sinks:
        raise Declined("it has attention sinks: its softmax sums more than its scores")
    if not softmax.axes:
        raise Declined("its softmax is in a form that mpjax does not recognise")
    sides, layout, features = _score_layouts(dot)
    derived = _descendants(graph, found)
    stages = []
    for step in found.before:
        stages += _stages(view, constants, step, layout)
        layout = _moved(step, layout)
    keys = axes.flatten(layout[n] for n in softmax.axes)
    totals = tuple(each for n, each in enumerate(layout) if n not in softmax.axes)
    where = next((source(constants, Operand(mask, layout)) for mask in softmax.masks), None)
    for step in found.after:
        layout = _moved_only(step, layout)
    value, result, value_features = _result_layouts(found.result, layout, keys)
    if found.division:
        result = _divided(found.division, result, totals)
    finest = axes.flatten([keys])
    query, key = sorted(
        sides, key=lambda side: bool(keys) and finest[0] in axes.flatten(side.layout)
    )
    if not set(finest) <= set(axes.flatten(key.layout)) - set(axes.flatten(query.layout)):
        raise Declined("its softmax is not over the keys alone")
    if any(graph.role(each.atom).is_parameter for each in (key, value)):
        raise Declined("its keys or values are parameters, which need fp32 gradients")
    others = [value, where, *(stage.operand for stage in stages if stage.name != "shift")]
    _require_private(found, derived, others)
    treatment = graph.treatment(dot)
    factors = treatment.prescales if treatment else (1.0, 1.0)
    prescales = factors if query is sides[0] else factors[::-1]
    (query, query_scale), (key, key_scale) = (_unscaled(graph, x, half) for x in (query, key))
    return MatchedAttention(
        query, key, value, result, half, query_scale * key_scale, prescales, stages, where,
        tuple(keys), tuple(features), tuple(value_features),
    )  # fmt: skip


def _half_dtype(graph: Graph, found: Candidate) -> DType:
    """The one half dtype in which both matmuls would run."""
    halves: set[DType] = set()
    for eqn in (found.scores, found.result.eqn):
        treatment = graph.treatment(eqn)
        if treatment and treatment.reason == rounding.ALREADY_HALF:
            halves.update(map(equations.dtype, eqn.invars))
        elif treatment and treatment.half is not None:
            halves.add(treatment.half)
        else:
            reason = treatment and treatment.reason
            raise Declined(f"one of its matmuls is not converted, since {reason}")
    eqns = [found.scores, *(step.eqn for step in found.links)]
    regions = [graph.region(eqn) for eqn in eqns]
    if len(halves) > 1 or not all(r.is_half and r.policy.fused_attention for r in regions):
        raise Declined("its operations have different policies or dtypes")
    return halves.pop()


def _score_layouts(dot: JaxprEqn) -> tuple[list[Operand], Layout, list[Axis]]:
    """For the first matmul: its operands, the layout of the scores, and the contracted axes."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dot.params["dimension_numbers"]
    lhs, rhs = (list(axes.fresh(equations.shape(atom))) for atom in dot.invars)
    for left, right in zip((*lhs_summed, *lhs_batch), (*rhs_summed, *rhs_batch), strict=True):
        rhs[right] = lhs[left]
    sides = [Operand(dot.invars[0], tuple(lhs)), Operand(dot.invars[1], tuple(rhs))]
    return sides, _dot_layout(dot, tuple(lhs), tuple(rhs)), axes.flatten(lhs[n] for n in lhs_summed)


def _dot_layout(dot: JaxprEqn, *operands: Layout) -> Layout:
    """The layout of a dot's result, from the layouts of its operands."""
    _, batch = dimensions = dot.params["dimension_numbers"]
    free = (x[n] for side, x in enumerate(operands) for n in free_axes(dimensions, side, len(x)))
    return *(operands[0][n] for n in batch[0]), *free


def _result_layouts(
    step: Link, weights: Layout, keys: list[Axis]
) -> tuple[Operand, Layout, list[Axis]]:
    """For the second matmul: the values, the result's layout, and the values' own axes."""
    dot, own, other = step.eqn, step.side, 1 - step.side
    summed, batch = dot.params["dimension_numbers"]
    if set(axes.flatten(weights[n] for n in summed[own])) != set(axes.flatten([keys])):
        raise Declined("its second matmul does not sum over the axis of its softmax")
    layout = list(axes.fresh(equations.shape(dot.invars[other])))
    shared = ((*summed[side], *batch[side]) for side in (own, other))
    for mine, theirs in zip(*shared, strict=True):
        layout[theirs] = weights[mine]
    features = [axis for axis in axes.flatten(layout) if axis not in axes.flatten(weights)]
    operands = (weights, tuple(layout)) if own == 0 else (tuple(layout), weights)
    return Operand(dot.invars[other], tuple(layout)), _dot_layout(dot, *operands), features


def _divided(division: Division, result: Layout, totals: Layout) -> Layout:
    """The layout of the quotient. Declines unless each row is divided by its own row sum."""
    for step in division.result_steps:
        result = _moved_only(step, result)
    divisor = axes.broadcast_from(result, equations.shape(division.eqn.invars[division.side]))
    for eqn in reversed(division.total_steps):
        if eqn.primitive.name == "stop_gradient":
            raise Declined("the denominator of its softmax passes through stop_gradient")
        if not _is_cast(eqn) and eqn is not division.reciprocal:
            divisor = _followed(axes.before(eqn, divisor))
    if [axes.flatten([each]) for each in divisor] != [axes.flatten([each]) for each in totals]:
        raise Declined("its result is divided by the softmax denominators of other rows")
    return result


def _moved_only(step: Link, layout: Layout) -> Layout:
    """The layout after a step that may only rearrange or cast the attention weights."""
    if not _only_moves(step.eqn):
        is_dropout = kinds.is_a(step.eqn, Kind.PRODUCT | Kind.SELECTION)
        name = "dropout or other arithmetic" if is_dropout else kinds.name_of(step.eqn)
        raise Declined(f"its attention weights pass through {name}")
    return _moved(step, layout)


def _is_cast(eqn: JaxprEqn) -> bool:
    return equations.is_conversion(eqn) and equations.dtype(eqn.outvars[0]) in (*HALF, FLOAT32)


def _only_moves(eqn: JaxprEqn) -> bool:
    return _is_cast(eqn) or (kinds.is_a(eqn, Kind.LAYOUT) and eqn.primitive.name != "stop_gradient")


def _moved(step: Link, layout: Layout) -> Layout:
    """The layout of the scores after a step."""
    return _followed(axes.after(step.eqn, layout) if kinds.is_a(step.eqn, Kind.LAYOUT) else layout)


def _followed(layout: Layout | None) -> Layout:
    if layout is None:
        raise Declined(_REARRANGED)
    return layout


def _stages(view: View, constants: Constants, step: Link, layout: Layout) -> list[Stage]:
    """The stages that one step applies to the scores. A mere change of layout gives none."""
    eqn, name, dtype = step.eqn, step.eqn.primitive.name, equations.dtype(step.eqn.outvars[0])
    if _only_moves(eqn):
        return [Stage("cast", dtype=dtype)] if equations.is_conversion(eqn) else []
    others = [atom for n, atom in enumerate(eqn.invars) if n != step.side]
    if not others:
        raise _unknown_step(eqn)
    first = Operand(others[0], axes.broadcast_from(layout, equations.shape(others[0])))
    if name == "select_n" and len(others) == 2 and equations.dtype(first.atom) == jnp.bool_:
        if (fill := _number(view, others[1])) is None:
            raise Declined("the fill value of its mask is not a constant")
        return [Stage("keep", source(constants, first), fill, dtype, step.side == 2, others[1])]
    if name == "sub" and step.side == 0 and _is_maximum_of(view, first.atom, eqn.invars[0]):
        return [Stage("shift", first)]
    if name in ("add", "mul") or (name in ("sub", "div") and step.side == 0):
        number = view.constant(first.atom)
        if name in ("mul", "div") and number is not None and 0 < number < math.inf:
            return [Stage("scale", number=number if name == "mul" else 1 / number, dtype=dtype)]
        return [Stage(name, source(constants, first), dtype=dtype)]
    raise _unknown_step(eqn)


def _unknown_step(eqn: JaxprEqn) -> Declined:
    if kinds.is_a(eqn, Kind.BOUNDED) or eqn.primitive.name in ("clamp", "max", "min"):
        return Declined("its scores are capped")
    return Declined(f"its scores pass through {kinds.name_of(eqn)}")


def _number(view: View, atom: Atom) -> float | None:
    """The value of a constant, perhaps behind a cast to half, which may make it infinite."""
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
    """Whether a value is the scores' maximum. Subtracting anything else could round them away."""
    made = view.made_by(view.source(atom), "reduce_max")
    return made is not None and made.invars[0] is scores


def source(view: View, operand: Operand, stops: Collection[str] = ()) -> Operand:
    """The smallest array that an operand is a rearrangement or a broadcast of."""
    while (eqn := view.producer(operand.atom)) is not None and len(eqn.invars) == 1:
        if eqn.primitive.name in stops or (layout := axes.before(eqn, operand.layout)) is None:
            break
        operand = Operand(eqn.invars[0], layout, (*operand.steps, eqn))
    return operand


def unrepeated(graph: Graph, operand: Operand, kept: list[Axis]) -> Operand:
    """Keys or values as they were before they were repeated for each query head."""
    smallest = source(graph, operand, kinds.ANNOTATIONS)
    lost = set(axes.flatten(operand.layout)) - set(axes.flatten(smallest.layout))
    return smallest if lost and lost.isdisjoint(axes.flatten([kept])) else operand


def _unscaled(graph: Graph, operand: Operand, half: DType) -> tuple[Operand, float]:
    """Takes a constant factor out of a query or key. Returns the rest, and the factor."""
    smallest = source(graph, operand, kinds.ANNOTATIONS)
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
    """The first matmul and all the equations that depend on it, up to the attention's result."""
    eqns, seen = [found.scores], {found.scores, found.last}
    for eqn in eqns:
        for reader in (r for var in eqn.outvars for r in graph.readers(var)):
            if reader is None or reader.effects or len(eqns) > _MAX_DESCENDANTS:
                raise Declined("its scores or attention weights are also used elsewhere")
            if reader not in seen:
                seen.add(reader)
                eqns.append(reader)
    return eqns


def _require_private(
    found: Candidate, derived: list[JaxprEqn], operands: list[Operand | None]
) -> None:
    """Declines if a mask, a bias or the values are computed from the scores."""
    made: set[Var] = {var for eqn in derived for var in eqn.outvars}
    for eqn in found.softmax.body:
        if not made.isdisjoint(equations.variables(eqn.invars)):
            made.update(eqn.outvars)
    if not made.isdisjoint(equations.variables(each.atom for each in operands if each)):
        raise Declined("its mask, bias or values are computed from its scores")
