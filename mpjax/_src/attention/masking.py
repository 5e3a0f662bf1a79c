"""Planning how a model's masks and biases reach a kernel.

A kernel is fastest with its own modes: a causal or sliding window, key padding and segment ids. So
`split_mask` takes a mask apart into conditions that must all hold, and `plan_masking` assigns each
condition to a mode or to a remaining dense mask.

There is no pattern for each way to write a mask. Instead, each equation of a mask is evaluated on
the few values that its operands can have. If it keeps a score exactly when each operand has certain
values, as `and` does, then its condition splits into one condition for each operand.

Only what can be proved while tracing becomes a mode. A causal mask or a window must be square, and
computed from shapes or constants. One that is an input, or compares positions that are inputs,
stays a dense mask, and one that is summed with other numbers first is a bias. Segment ids have at
most 32 bits. The mask must be made in the same trace: under a policy, or in a loss function that
`whole_loss` traces.

A query may have all its keys masked, as a padded one has. Its row then gets the model's result, and
the model's gradients wherever those are finite. They depend on how the model masks:

- `where` with a finite fill: the mean of the values. Only the values get gradients.
- Adding a huge number such as -1e9, which rounds the scores away: the mean of the values. The query
  and the keys get gradients too, since a sum passes its gradient on.
- Adding a number such as -10,000, which keeps the scores' digits: as if there were no mask.
- `softmax(where=mask)`: zeros, with no gradients.
- `-inf`: NaN. The model's gradients have NaNs there, and ours stay finite.

Such a row differs from the model's in two cases. If the added number is between about -1e6 and
-6e7, the model's row is mostly the rounding noise of that sum, which ours lacks. And if a `where`
has the same fill as a mask inside a bias whose values are unknown, the result is right, but
gradients also flow through the scores that the `where` replaced.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from mpjax._src.attention import matching
from mpjax._src.attention.matching import Declined, MatchedAttention, Operand, Stage
from mpjax._src.attention.signature import Scores, Window
from mpjax._src.ir import axes, equations, kinds
from mpjax._src.ir.axes import Axis
from mpjax._src.ir.constants import MAX_STEPS, Constants, Diagonals, is_arithmetic, tabulate
from mpjax._src.ir.kinds import Kind
from mpjax._src.util.dtypes import FLOAT16, FLOAT32

Keeps: TypeAlias = Callable[[np.ndarray], np.ndarray]

# A logit this far below the others gets no weight. The limit admits BERT's masks, which add -10000.
MASKED = -9000.0


class Test(NamedTuple):
    """The condition that an operand has one of `values`, which is empty if they are unknown."""

    operand: Operand
    values: tuple[float, ...]


class Band(NamedTuple):
    """The condition that `lowest <= row index - column index <= highest`. `None` is no limit."""

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    lowest: int | None
    highest: int | None
    test: Test  # the condition that this band was derived from
    is_whole: bool  # whether `test` holds everywhere inside the band

    def transposed(self) -> "Band":
        lowest, highest = (None if n is None else -n for n in (self.highest, self.lowest))
        return self._replace(rows=self.columns, columns=self.rows, lowest=lowest, highest=highest)


def split_mask(constants: Constants, mask: Operand, keeps: Keeps) -> list[Band | Test]:
    """Splits the condition `keeps(mask)` into several conditions that must all hold.

    If the mask's possible values are known, the original condition holds exactly where they all do.
    """
    found: list[Band | Test] = []
    todo = [(mask, keeps)]
    for operand, keeps in todo:
        operand = matching.source(constants, operand)
        possible = np.array(sorted(constants.few_values(operand.atom) or ()))
        if possible.size and keeps(possible).all():
            continue
        test = Test(operand, tuple(possible[keeps(possible)].tolist()))
        fact = constants.fact(operand.atom)
        eqn = constants.producer(operand.atom) if len(todo) < MAX_STEPS else None
        if eqn and eqn.primitive.name in kinds.VALUE_PRESERVING:
            todo.append((Operand(eqn.invars[0], operand.layout), keeps))
        elif isinstance(fact, Diagonals) and (kept := np.flatnonzero(keeps(fact.values))).size:
            first, last = kept[0], kept[-1]
            lowest = int(fact.distances[first]) if first else None
            highest = int(fact.distances[last]) if last + 1 < fact.values.size else None
            sides = operand.layout[fact.row], operand.layout[fact.column]
            found.append(Band(*sides, lowest, highest, test, kept.size == last - first + 1))
        elif fact is None and eqn and (refused := _refused_values(constants, eqn, keeps)):
            pairs = zip(_operands(eqn, operand), refused, strict=True)
            todo += [(part, _all_but(values)) for part, values in pairs if values.size]
        else:
            found.append(test)
    return found


def _refused_values(constants: Constants, eqn: JaxprEqn, keeps: Keeps) -> list[np.ndarray]:
    """For each operand, the values that mask a score, or `[]` if the operands decide together."""
    operands = [constants.few_values(atom) or () for atom in eqn.invars]
    if not (is_arithmetic(eqn) and all(operands)):
        return []
    cases, results = tabulate(eqn, operands)
    good = cases[:, :0] if results is None else cases[:, keeps(results)]
    if np.isnan(cases).any() or not 0 < good.shape[1] == np.prod([len(set(row)) for row in good]):
        return []
    return list(map(np.setdiff1d, cases, good))


def _all_but(refused: np.ndarray) -> Keeps:
    return lambda values: ~np.isin(values, refused)


def _operands(eqn: JaxprEqn, result: Operand) -> list[Operand]:
    """The operands of an elementwise equation, with layouts that follow from its result's."""
    return [Operand(x, axes.broadcast_from(result.layout, equations.shape(x))) for x in eqn.invars]


def varying_axes(constants: Constants, operand: Operand) -> list[Axis]:
    """The axes along which an operand's values may differ. Along the others it is a broadcast."""
    spec = equations.aval(operand.atom).sharding.spec
    # A sharded dimension counts as varying, since it cannot be sliced to one index.
    found = axes.flatten(
        held for held, sharded in zip(operand.layout, spec, strict=False) if sharded
    )
    todo = [operand]
    for each in todo:
        eqn = constants.producer((smallest := matching.source(constants, each)).atom)
        keeps_values = eqn and eqn.primitive.name in kinds.VALUE_PRESERVING
        is_plain = (keeps_values or kinds.is_a(eqn, Kind.ELEMENTWISE)) and len(todo) < MAX_STEPS
        if eqn and is_plain and eqn.invars and len(eqn.outvars) == 1 and _is_aligned(eqn):
            todo += _operands(eqn, smallest)
        elif eqn and eqn.primitive.name == "iota":
            found += smallest.layout[eqn.params["dimension"]]
        else:
            found += axes.flatten(smallest.layout)
    return found


def _is_aligned(eqn: JaxprEqn) -> bool:
    """Whether each operand is a scalar or has the rank of the result."""
    return all(equations.rank(x) in (0, equations.rank(eqn.outvars[0])) for x in eqn.invars)


def compared_ids(constants: Constants, test: Test) -> list[Operand]:
    """Returns `[a, b]` if a test is `a == b` on integers of at most 32 bits, or else `[]`."""
    eqn = constants.producer(test.operand.atom)
    if eqn is None or (eqn.primitive.name, test.values) not in [("eq", (1.0,)), ("ne", (0.0,))]:
        return []
    dtype = equations.dtype(eqn.invars[0])
    fits = dtype == jnp.bool_ or (jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize <= 4)
    return [matching.source(constants, x) for x in _operands(eqn, test.operand)] if fits else []


def _absorbing_offset(digits: int = jnp.finfo(FLOAT32).nmant) -> float:
    """The size of an offset that rounds away any score, in a float with `digits` mantissa bits."""
    return 2.0 ** (digits + 5)


def lossy_offset(stages: list[Stage]) -> float:
    """The size of an offset that rounds away an ordinary score, which is one within 4 of zero."""
    return 2.0 ** (3 + min(jnp.finfo(x).nmant for x in (FLOAT32, *(s.dtype for s in stages))))


class Parts(NamedTuple):
    """The conditions of a mask other than its window. A score is kept where all of them hold."""

    tests: list[Test]
    segments: tuple[Operand, Operand] | None  # the ids of the queries and of the keys
    when_empty: Scores  # what becomes of the scores in a row that keeps no key
    empty_gives: float | None  # the result of such a row (0 or NaN), if it has no weights at all
    sees_itself: bool = False  # whether each query is sure to keep the key at its own position


class Masking(NamedTuple):
    """The plan for an attention's scale, masks and biases."""

    scale: float
    # Factors of the scores that are known only at run time, each with whether it is a divisor.
    factors: list[tuple[Operand, bool]]
    stages: list[Stage]  # the stages from the first mask or bias on
    has_bias: bool  # false if each score is simply kept or masked
    window: Window  # if `parts` is `None`, a row may turn out at run time to reach beyond it
    queries: tuple[Axis, ...]  # the query axes that the window is measured along
    parts: Parts | None  # if set, these conditions replace `stages`, which are then not run
    # All the arrays that the kernel's mask and the query's factors come from.
    operands: list[Operand]
    varying: dict[int, list[Axis]]  # the `varying_axes` of each operand, keyed by its `id`


def plan_masking(attention: MatchedAttention, constants: Constants) -> Masking:
    """Plans how the stages of an attention reach a kernel, or raises `Declined`."""
    scale, factors, stages = 1.0, list[tuple[Operand, bool]](), list[Stage]()
    keys, where = set(axes.flatten([attention.keys])), attention.where
    last = [Stage("keep", where, -math.inf)] if where else []
    is_shifted = False  # whether the row maximum has been subtracted after a mask or bias
    for stage in (*attention.stages, *last):
        varies_by_key = stage.operand and not keys.isdisjoint(axes.flatten(stage.operand.layout))
        if stage.name in ("mul", "div") and (varies_by_key or stages):
            raise Declined("its scores are scaled for each key, or by a variable after a mask")
        if stage.name == "shift" and varies_by_key:
            raise Declined("its mask, bias or values are computed from its scores")
        if is_shifted and stage.name in ("add", "sub", "keep"):
            # The subtraction resets a fully masked row to zero, so the later mask or bias alone
            # would decide that row's weights.
            raise Declined("the row maximum is subtracted between two masks or biases")
        is_shifted |= stage.name == "shift" and bool(stages)
        if stage.operand and stage.name in ("mul", "div"):
            factors.append((stage.operand, stage.name == "div"))
        elif stage.name in ("add", "sub", "keep") or (stages and stage.name != "shift"):
            stages.append(stage)
        scale *= stage.number if stage.name == "scale" else 1
    for index, stage in enumerate(stages):
        becomes = f"its mask fills scores with {stage.number:g}"
        if stage.name == "keep" and not stage.number * _later_scale(stages, index) <= MASKED:
            raise Declined(f"{becomes}, which is not low enough to give them zero weight")
        if stage.name == "keep" and _may_tie(stage, stages, constants):
            raise Declined(f"{becomes}, which a second, additive mask could equal")
    if factors and attention.half == FLOAT16:
        raise Declined("its scores have a variable scale, which could overflow an fp16 query")
    if factors and axes.size(attention.features) > 4 * axes.size(attention.keys):
        raise Declined("it has few keys and a variable scale, so fusing would save no memory")
    has_bias = _has_bias(stages, constants)
    window, queries, parts = _split(attention, stages, constants, has_bias)
    needed = [stage.operand for stage in stages if stage.operand]
    if parts:
        needed = [*(test.operand for test in parts.tests), *(parts.segments or ())]
    operands = [*(x for x, _ in factors), *needed]
    varying = {id(x): varying_axes(constants, x) for x in operands}
    return Masking(scale, factors, stages, has_bias, window, queries, parts, operands, varying)


def _may_tie(keep: Stage, stages: list[Stage], constants: Constants) -> bool:
    """Whether a "keep" stage's fill could tie with scores that have a mask or bias added."""
    huge = _absorbing_offset(jnp.finfo(keep.dtype).nmant)
    added = [s.operand.atom for s in stages if s.operand and s.name in ("add", "sub")]
    is_mask = any(
        abs(value) >= -MASKED for atom in added for value in constants.few_values(atom) or ()
    )
    return bool(added) and math.isfinite(keep.number) and (is_mask or -keep.number < huge)


def _later_scale(stages: list[Stage], index: int) -> float:
    """The product of the constant factors from this stage on."""
    return math.prod(stage.number for stage in stages[index:] if stage.name == "scale")


def _offsets(stages: list[Stage], index: int, values: np.ndarray) -> np.ndarray:
    """What the mask or bias of one stage adds to a logit, where it has these values."""
    stage = stages[index]
    if stage.name == "keep":
        return np.where((values != 0) == stage.keeps_where, 0, -np.inf)
    with np.errstate(over="ignore"):
        return values * _later_scale(stages, index) * (-1 if stage.name == "sub" else 1)


def _has_bias(stages: list[Stage], constants: Constants) -> bool:
    """Whether the stages may do more to a score than keep it or mask it."""
    # Masking offsets that are too small to round a score away. Two different ones could be close
    # enough to share a row's weight.
    mild: set[float] = set()
    for index, stage in enumerate(stages):
        if stage.operand is None:
            continue
        if (possible := constants.few_values(stage.operand.atom)) is None:
            return True
        offsets = set(_offsets(stages, index, np.array(list(possible))).tolist()) - {0}
        lows = {stage.number * _later_scale(stages, index)} if stage.name == "keep" else offsets
        mild.update(low for low in lows if -low < _absorbing_offset())
        if len(mild) > 1 or not all(each <= MASKED for each in offsets):
            return True
    return False


def _split(
    attention: MatchedAttention, stages: list[Stage], constants: Constants, has_bias: bool
) -> tuple[Window, tuple[Axis, ...], Parts | None]:
    """Returns the masks' window, the query axes of that window, and the remaining `Parts`.

    If the parts are `None`, the stages are run as the model wrote them, and the window is checked
    at run time.
    """

    def keeps(index: int, values: np.ndarray) -> np.ndarray:
        return _offsets(stages, index, values) > MASKED

    found = [
        condition
        for index, stage in enumerate(stages)
        if stage.operand
        for condition in split_mask(constants, stage.operand, functools.partial(keeps, index))
    ]
    window, queries, tests = Window(), list[Axis](), list[Test]()
    bands = [each for each in found if isinstance(each, Band)]
    for band in bands:
        rows, limits = _as_window(attention, band)
        if rows and rows == (queries := queries or rows):
            window &= limits
            if band.is_whole and (band.lowest or 0) <= 0 <= (band.highest or 0):
                continue
        tests.append(band.test)
    tests += [each for each in found if isinstance(each, Test)]
    ending = None if has_bias else _masked_row_outcome(attention, stages, constants)
    if not (has_bias or tests):
        return window, tuple(queries), Parts([], None, Scores.REPLACED, None)
    segments, tests = _with_segments(attention, constants, tests, queries)
    # In this case the plain stages already give a fully masked row the softmax of its own scores,
    # in one kernel call.
    needs_no_parts = ending == (Scores.SHIFTED, None) and not (window.is_limited or segments)
    if ending is None or needs_no_parts:
        return (window, tuple(queries), None) if window.is_causal else (Window(), (), None)
    rows = queries or (segments[2] if segments else [])
    sees_itself = bool(segments and not tests and _is_reflexive(attention, *segments))
    return window, tuple(rows), Parts(tests, segments and segments[:2], *ending, sees_itself)


def _is_reflexive(attention: MatchedAttention, a: Operand, b: Operand, queries: list[Axis]) -> bool:
    """Whether the ids of the queries and of the keys are one array, read in the same way."""
    pairs = ([axes.flatten([x]) for x in pair] for pair in zip(a.layout, b.layout, strict=True))
    crossed = [queries, axes.flatten([attention.keys])]
    return a.atom is b.atom and all(pair[0] == pair[1] or pair == crossed for pair in pairs)


def _as_window(attention: MatchedAttention, band: Band) -> tuple[list[Axis], Window]:
    """Returns a band's query axes and its `Window`. The axes are empty if it is not a window."""
    keys = axes.flatten([attention.keys])
    band = band if axes.flatten([band.columns]) == keys else band.transposed()
    rows = axes.flatten([band.rows])
    others = axes.flatten((*attention.key.layout, *attention.value.layout))
    is_square = axes.flatten([band.columns]) == keys and axes.size(rows) == axes.size(keys)
    # The kernels require that each query sees its own position.
    behind = None if band.highest is None else max(band.highest, 0)
    ahead = None if band.lowest is None else max(-band.lowest, 0)
    return rows if is_square and set(rows).isdisjoint(others) else [], Window(behind, ahead)


def _with_segments(
    attention: MatchedAttention, constants: Constants, tests: list[Test], queries: list[Axis]
) -> tuple[tuple[Operand, Operand, list[Axis]] | None, list[Test]]:
    """Finds a test that compares the segment ids of queries and keys.

    Returns `(query ids, key ids, query axes)` or `None`, and the other tests.
    """
    keys = set(axes.flatten([attention.keys]))
    shared = set(axes.flatten((*attention.key.layout, *attention.value.layout)))
    for test in tests:
        sides = compared_ids(constants, test)
        for query_ids, key_ids in (sides, sides[::-1]) if sides else ():
            along, across = (
                axes.flatten([varying_axes(constants, x)]) for x in (query_ids, key_ids)
            )
            rows = [
                axis for axis in axes.flatten(attention.query.layout) if axis in set(along) - shared
            ]
            is_pair = keys.isdisjoint(along) and keys <= set(across) <= shared
            if is_pair and len(rows) == 1 and rows == (queries or rows):
                return (query_ids, key_ids, rows), [each for each in tests if each is not test]
    return None, tests


def _masked_row_outcome(
    attention: MatchedAttention, stages: list[Stage], constants: Constants
) -> tuple[Scores, float | None] | None:
    """Returns `when_empty` and `empty_gives` of `Parts`, which describe a fully masked row.

    Returns `None` if the outcome depends on which mask covers which key.
    """
    if attention.where and sum(stage.operand is not None for stage in stages) > 1:
        return None
    # The logits that a score of zero can become, each with whether it still depends on the score.
    logits = {(0.0, True)}
    for stage in stages:
        possible = (constants.few_values(stage.operand.atom) if stage.operand else None) or [0.0]
        logits = {_after(stage, *each, value) for each in logits for value in possible}
        if len(logits) > 4:
            return None
    if len(masked := logits - {(0.0, True)}) != 1:
        return None
    ((logit, has_score),) = masked
    if not math.isfinite(logit):
        return Scores.REPLACED, 0.0 if attention.where else math.nan
    is_lost = -logit >= lossy_offset(stages)
    return (Scores.LOST if is_lost else Scores.SHIFTED) if has_score else Scores.REPLACED, None


def _after(stage: Stage, logit: float, has_score: bool, value: float) -> tuple[float, bool]:
    """Applies one stage, whose operand has this value, to a logit and its `has_score` flag."""
    if stage.name == "keep" and bool(value) != stage.keeps_where:
        logit, has_score = stage.number, False
    logit += {"add": value, "sub": -value}.get(stage.name, 0)
    with np.errstate(over="ignore"):
        logit = float(
            np.asarray(logit * (stage.number if stage.name == "scale" else 1), stage.dtype)
        )
    return logit, has_score and math.isfinite(logit)
