"""Splitting a mask into the conditions under which it keeps a score, however they were combined.

No spelling is known here. Each step of the mask is run on the few values that its operands can
have. If the results to keep are just those in which each operand has certain values, the condition
falls into one for each operand.

Planning how all that a model does to its attention scores reaches a kernel.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from mpjax._src.attention import matching
from mpjax._src.attention.matching import Declined, MatchedAttention, Operand, Stage
from mpjax._src.attention.operands import Scores, Window
from mpjax._src.compat.jax_internals import Atom
from mpjax._src.ir import axes, constants, equations, kinds
from mpjax._src.ir.axes import Axis
from mpjax._src.ir.constants import MOST_STEPS, Constants, Diagonals
from mpjax._src.ir.kinds import Kind
from mpjax._src.util.dtypes import FLOAT16, FLOAT32

Keeps: TypeAlias = Callable[[np.ndarray], np.ndarray]

_GUESSED_LEVELS, _MOST_GUESSES = np.array([0.0, 1.0]), 8


class Test(NamedTuple):
    """The operand has one of these values. There are none if its levels are not known."""

    operand: Operand
    values: tuple[float, ...]


class Band(NamedTuple):
    """The index along `rows` less that along `columns` lies within these limits."""

    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    lowest: int | None
    highest: int | None
    test: Test  # that it comes from
    is_whole: bool  # the test holds all through the band
    is_proved: bool  # or else it only holds if some unknown arrays have ordinary values

    def transposed(self) -> "Band":
        lowest, highest = (None if n is None else -n for n in (self.highest, self.lowest))
        return self._replace(rows=self.columns, columns=self.rows, lowest=lowest, highest=highest)


def split_mask(known: Constants, operand: Operand, keeps: Keeps) -> list[Band | Test]:
    """If the operand's levels are known, it `keeps` just where all the proved ones hold."""
    return list(_Splitter(known).conditions(operand, keeps, is_proved=True))


class _Splitter:
    def __init__(self, known: Constants) -> None:
        self._known, self._steps_left = known, MOST_STEPS
        self._guesses: dict[JaxprEqn, list[float]] = {}

    def conditions(self, operand: Operand, keeps: Keeps, is_proved: bool) -> Iterator[Band | Test]:
        operand, known = matching.source(self._known, operand), self._known
        levels = np.array(sorted(known.levels(operand.atom) or ()))
        if levels.size and keeps(levels).all():
            return
        test = Test(operand, tuple(levels[keeps(levels)].tolist()))
        fact, eqn = known.fact(operand.atom), known.producer(operand.atom)
        self._steps_left -= 1
        if eqn and eqn.primitive.name in constants.VALUE_PRESERVING and self._steps_left > 0:
            yield from self.conditions(Operand(eqn.invars[0], operand.layout), keeps, is_proved)
            return
        if isinstance(fact, Diagonals) and (kept := np.flatnonzero(keeps(fact.values))).size:
            first, last = kept[0], kept[-1]
            lowest = int(fact.distances[first]) if first else None
            highest = int(fact.distances[last]) if last + 1 < fact.values.size else None
            sides = operand.layout[fact.row], operand.layout[fact.column]
            yield Band(*sides, lowest, highest, test, kept.size == last - first + 1, is_proved)
            return
        is_split = False
        if fact is None and eqn and constants.is_arithmetic(eqn) and self._steps_left > 0:
            cases = constants.combinations(self._levels(atom, MOST_STEPS) for atom in eqn.invars)
            results = constants.computed(eqn, cases)
            good = cases[:, :0] if results is None else cases[:, keeps(results)]
            is_known = all(known.levels(atom) for atom in eqn.invars)
            is_split = is_known and 0 < good.shape[1] == np.prod([len(set(row)) for row in good])
            is_split = is_split and not np.isnan(cases).any()
            for part, every, wanted in zip(_operands(eqn, operand), cases, good, strict=True):
                if wanted.size and (refused := np.setdiff1d(every, wanted)).size:
                    found = self.conditions(part, _all_but(refused), is_proved and is_known)
                    yield from (each for each in found if is_split or isinstance(each, Band))
        if is_proved and not is_split:
            yield test

    def _levels(self, atom: Atom, depth: int) -> list[float]:
        """Those that it has, or would have if each unknown array held zeros and ones."""
        if levels := self._known.levels(atom):
            return list(levels)
        eqn = self._known.producer(self._known.source(atom))
        if eqn is None or not constants.is_arithmetic(eqn) or not depth:
            return _GUESSED_LEVELS.tolist()
        if eqn not in self._guesses:
            cases = constants.combinations(self._levels(x, depth - 1) for x in eqn.invars)
            found = constants.computed(eqn, cases)
            values = np.unique(_GUESSED_LEVELS if found is None else found)
            self._guesses[eqn] = values[:_MOST_GUESSES].tolist()
        return self._guesses[eqn]


def _all_but(refused: np.ndarray) -> Keeps:
    return lambda values: ~np.isin(values, refused)


def _operands(eqn: JaxprEqn, result: Operand) -> list[Operand]:
    return [Operand(x, axes.broadcast_from(result.layout, equations.shape(x))) for x in eqn.invars]


def varying_axes(known: Constants, operand: Operand) -> list[Axis]:
    """The axes along which its values may differ. Along the others it is a broadcast in effect."""
    spec = equations.aval(operand.atom).sharding.spec
    # One index of a sharded dimension cannot be taken.
    found = axes.flatten(
        held for held, sharded in zip(operand.layout, spec, strict=False) if sharded
    )
    todo = [operand]
    for each in todo:
        eqn = known.producer((smallest := matching.source(known, each)).atom)
        keeps_values = eqn and eqn.primitive.name in constants.VALUE_PRESERVING
        is_plain = (keeps_values or kinds.is_a(eqn, Kind.ELEMENTWISE)) and len(todo) < MOST_STEPS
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


def compared_ids(known: Constants, test: Test) -> list[Operand]:
    """The two sides, if the test is that integers are equal and int32 can hold them."""
    eqn = known.producer(test.operand.atom)
    if eqn is None or (eqn.primitive.name, test.values) not in [("eq", (1.0,)), ("ne", (0.0,))]:
        return []
    dtype = equations.dtype(eqn.invars[0])
    fits = dtype == jnp.bool_ or (jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize <= 4)
    return [matching.source(known, x) for x in _operands(eqn, test.operand)] if fits else []


# A logit this far below the others has no weight. BERT's own masks go no lower.
MASKED = -9000.0


def _absorbing(digits: int = jnp.finfo(FLOAT32).nmant) -> float:
    """An offset this large leaves no digit of a score."""
    return 2.0 ** (digits + 5)


def losing(digits: int) -> float:
    """One this large leaves none of an ordinary score, which is within 4 of zero."""
    return 2.0 ** (digits + 3)


class Parts(NamedTuple):
    """What is left of a mask beside its window. A score is kept where all of it holds."""

    tests: list[Test]
    segments: tuple[Operand, Operand] | None  # the ids of the queries and of the keys
    when_empty: Scores  # in a row that keeps no key
    empty_gives: float | None  # if such a row has no weights at all


class Masking(NamedTuple):
    scale: float
    factors: list[tuple[Operand, bool]]  # known only at run time; with whether each divides
    stages: list[Stage]  # from the first mask or bias on
    has_bias: bool  # or else each score is kept or masked
    window: Window  # without `parts`, a row may turn out to reach beyond it
    queries: tuple[Axis, ...]  # the rows of the window
    parts: Parts | None  # if they stand for the stages, which are then not run
    operands: list[Operand]  # all that the kernel's mask and query are made from
    varying: dict[int, list[Axis]]  # by the `id` of each of those


def plan_masking(attention: MatchedAttention, masks: Constants) -> Masking:
    scale, factors, stages = 1.0, list[tuple[Operand, bool]](), list[Stage]()
    keys, where = set(axes.flatten([attention.keys])), attention.where
    last = [Stage("keep", where, -math.inf)] if where else []
    is_shifted = False  # after a mask
    for stage in (*attention.stages, *last):
        varies_by_key = stage.operand and not keys.isdisjoint(axes.flatten(stage.operand.layout))
        if stage.name in ("mul", "div") and (varies_by_key or stages):
            raise Declined("its scores have a factor for each key, or a variable one after a mask")
        if stage.name == "shift" and varies_by_key:
            raise Declined("its mask, bias or values are computed from its scores")
        if is_shifted and stage.name in ("add", "sub", "keep"):
            # A row that was masked whole is then zero, and follows what comes next.
            raise Declined("its maximum is subtracted between two masks or biases")
        is_shifted |= stage.name == "shift" and bool(stages)
        if stage.operand and stage.name in ("mul", "div"):
            factors.append((stage.operand, stage.name == "div"))
        elif stage.name in ("add", "sub", "keep") or (stages and stage.name != "shift"):
            stages.append(stage)
        scale *= stage.number if stage.name == "scale" else 1
    for index, stage in enumerate(stages):
        becomes = f"a masked score becomes {stage.number:g}"
        if stage.name == "keep" and not stage.number * _later_scale(stages, index) <= MASKED:
            raise Declined(f"{becomes}, which leaves it some weight")
        if stage.name == "keep" and _may_tie(stage, stages, masks):
            raise Declined(f"{becomes}, which an added mask could equal")
    if factors and attention.half == FLOAT16:
        raise Declined("a variable factor of its scores could overflow an fp16 query")
    has_bias = _has_bias(stages, masks)
    window, queries, parts = _split(attention, stages, masks, has_bias)
    needed = [stage.operand for stage in stages if stage.operand]
    if parts:
        needed = [*(test.operand for test in parts.tests), *(parts.segments or ())]
    operands = [*(x for x, _ in factors), *needed]
    varying = {id(x): varying_axes(masks, x) for x in operands}
    return Masking(scale, factors, stages, has_bias, window, queries, parts, operands, varying)


def _may_tie(keep: Stage, stages: list[Stage], masks: Constants) -> bool:
    """Whether a row could share its weight between replaced scores and others."""
    huge = _absorbing(jnp.finfo(keep.dtype).nmant)
    added = [s.operand.atom for s in stages if s.operand and s.name in ("add", "sub")]
    is_mask = any(abs(level) >= -MASKED for atom in added for level in masks.levels(atom) or ())
    return bool(added) and math.isfinite(keep.number) and (is_mask or -keep.number < huge)


def _later_scale(stages: list[Stage], index: int) -> float:
    return math.prod(stage.number for stage in stages[index:] if stage.name == "scale")


def _offsets(stages: list[Stage], index: int, values: np.ndarray) -> np.ndarray:
    """What a mask or a bias with these values does to a logit."""
    stage = stages[index]
    if stage.name == "keep":
        return np.where((values != 0) == stage.keeps_where, 0, -np.inf)
    with np.errstate(over="ignore"):
        return values * _later_scale(stages, index) * (-1 if stage.name == "sub" else 1)


def _has_bias(stages: list[Stage], masks: Constants) -> bool:
    mild: set[float] = set()  # two such levels could be close enough to share a row's weight
    for index, stage in enumerate(stages):
        if stage.operand is None:
            continue
        if (levels := masks.levels(stage.operand.atom)) is None:
            return True
        offsets = set(_offsets(stages, index, np.array(list(levels))).tolist()) - {0}
        lows = {stage.number * _later_scale(stages, index)} if stage.name == "keep" else offsets
        mild.update(low for low in lows if -low < _absorbing())
        if len(mild) > 1 or not all(each <= MASKED for each in offsets):
            return True
    return False


def _split(
    attention: MatchedAttention, stages: list[Stage], masks: Constants, has_bias: bool
) -> tuple[Window, tuple[Axis, ...], Parts | None]:
    def keeps(index: int, values: np.ndarray) -> np.ndarray:
        return _offsets(stages, index, values) > MASKED

    found = [
        condition
        for index, stage in enumerate(stages)
        if stage.operand
        for condition in split_mask(masks, stage.operand, functools.partial(keeps, index))
    ]
    window, queries, tests = Window(), list[Axis](), list[Test]()
    bands = [each for each in found if isinstance(each, Band)]
    likely = Window()  # a run-time check must bear this one out
    for band in bands:
        rows, limits = _as_window(attention, band)
        if rows and rows == (queries := queries or rows):
            likely &= limits
            window &= limits if band.is_proved else Window()
            if band.is_whole and (band.lowest or 0) <= 0 <= (band.highest or 0):
                continue
        if band.is_proved:
            tests.append(band.test)
    tests += [each for each in found if isinstance(each, Test)]
    ending = None if has_bias or window != likely else _masked_row_outcome(attention, stages, masks)
    if not (has_bias or tests):
        return window, tuple(queries), Parts([], None, Scores.REPLACED, None)
    segments, tests = _with_segments(attention, masks, tests, queries)
    # With one run, a kernel then gives such a row its own scores.
    needs_no_parts = ending == (Scores.SHIFTED, None) and not (window.is_limited or segments)
    if ending is None or needs_no_parts:
        return (likely, tuple(queries), None) if likely.is_causal else (Window(), (), None)
    rows = queries or (segments[2] if segments else [])
    return window, tuple(rows), Parts(tests, segments and segments[:2], *ending)


def _as_window(attention: MatchedAttention, band: Band) -> tuple[list[Axis], Window]:
    """The axes of its queries, if it stands between queries and as many keys, and its limits."""
    keys = axes.flatten([attention.keys])
    band = band if axes.flatten([band.columns]) == keys else band.transposed()
    rows, others = (
        axes.flatten([band.rows]),
        axes.flatten((*attention.key.layout, *attention.value.layout)),
    )
    is_square = axes.flatten([band.columns]) == keys and axes.size(rows) == axes.size(keys)
    # The kernels want each query to see its own position.
    behind = None if band.highest is None else max(band.highest, 0)
    ahead = None if band.lowest is None else max(-band.lowest, 0)
    return rows if is_square and set(rows).isdisjoint(others) else [], Window(behind, ahead)


def _with_segments(
    attention: MatchedAttention, masks: Constants, tests: list[Test], queries: list[Axis]
) -> tuple[tuple[Operand, Operand, list[Axis]] | None, list[Test]]:
    """The ids of queries and keys that a test compares, with the queries' axes; and the rest."""
    keys = set(axes.flatten([attention.keys]))
    shared = set(axes.flatten((*attention.key.layout, *attention.value.layout)))
    for test in tests:
        sides = compared_ids(masks, test)
        for of_queries, of_keys in (sides, sides[::-1]) if sides else ():
            along, across = (axes.flatten([varying_axes(masks, x)]) for x in (of_queries, of_keys))
            rows = [
                axis for axis in axes.flatten(attention.query.layout) if axis in set(along) - shared
            ]
            is_pair = keys.isdisjoint(along) and keys <= set(across) <= shared
            if is_pair and len(rows) == 1 and rows == (queries or rows):
                return (of_queries, of_keys, rows), [each for each in tests if each is not test]
    return None, tests


def _masked_row_outcome(
    attention: MatchedAttention, stages: list[Stage], masks: Constants
) -> tuple[Scores, float | None] | None:
    """What becomes of a row that keeps no key, if it is the same whichever mask covers which."""
    if attention.where and sum(stage.operand is not None for stage in stages) > 1:
        return None
    logits = {(0.0, True)}  # from a score of zero, each with whether the score is still in it
    for stage in stages:
        levels = (masks.levels(stage.operand.atom) if stage.operand else None) or [0.0]
        logits = {_after(stage, *each, level) for each in logits for level in levels}
        if len(logits) > 4:
            return None
    if len(masked := logits - {(0.0, True)}) != 1:
        return None
    ((logit, has_score),) = masked
    if not math.isfinite(logit):
        return Scores.REPLACED, 0.0 if attention.where else math.nan
    digits = min(jnp.finfo(dtype).nmant for dtype in (FLOAT32, *(s.dtype for s in stages)))
    is_lost = -logit >= losing(digits)
    return (Scores.LOST if is_lost else Scores.SHIFTED) if has_score else Scores.REPLACED, None


def _after(stage: Stage, logit: float, has_score: bool, level: float) -> tuple[float, bool]:
    if stage.name == "keep" and bool(level) != stage.keeps_where:
        logit, has_score = stage.number, False
    logit += {"add": level, "sub": -level}.get(stage.name, 0)
    with np.errstate(over="ignore"):
        logit = float(
            np.asarray(logit * (stage.number if stage.name == "scale" else 1), stage.dtype)
        )
    return logit, has_score and math.isfinite(logit)
