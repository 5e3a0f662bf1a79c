"""Finding few rules, with few FLOPs, that bring a call's errors within a tolerance."""

import collections
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

from mpjax._src.audit import advice, suggest
from mpjax._src.audit.program import Subject
from mpjax._src.audit.sites import Source
from mpjax._src.audit.study import Study, errors_of
from mpjax._src.rules import parse_rules
from mpjax._src.util.dtypes import BFLOAT16, spacing
from mpjax._src.util.text import percent


def rules_for(subject: Subject, tolerance: float) -> dict[str, str]:
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not tolerance > 0:
        raise ValueError(
            f"The tolerance must be a positive number, not {tolerance!r}. It is a relative error: "
            "0.01 means 1%."
        )
    if subject.is_abstract:
        raise ValueError("rules_for runs the model, so audit it with arrays in place of shapes.")
    return _RuleSearch(subject, tolerance).run()


class _Move(NamedTuple):
    module: str
    is_from_format: bool  # to bf16. Any other is to fp32

    @classmethod
    def of(cls, source: Source) -> "_Move":
        return cls(source.name, source.is_quantized)


class _RuleSearch:
    def __init__(self, subject: Subject, tolerance: float) -> None:
        self._subject, self._tolerance, self._study = subject, tolerance, Study(subject)
        self._before = self._study.compare(subject.converted())
        self._errors = errors_of(self._before)
        # Squared errors, which add up: of each source, and of each move that a rule can make.
        self._parts: dict[Source, float] = collections.defaultdict(float)
        self._gains: dict[_Move, float] = collections.defaultdict(float)
        self._sources: dict[_Move, Source] = {}

    def run(self) -> dict[str, str]:
        if not self._errors:
            raise ValueError(
                "The function returns no floating values, so it has no error. Audit one that "
                "returns logits or a loss."
            )
        if (error := max(self._errors.values())) <= self._tolerance:
            return {}
        if (first := self._study.first_non_finite(self._before)) and first.in_float32:
            raise ValueError(f"No rule can help. {advice.on_non_finite(first)}")
        self._apportion()
        moves, error = self._fewest(self._ranked(), error)
        lean = self._without_the_least(moves, self._tolerance**2 - error**2)
        is_enough = len(lean) < len(moves) and self._error_with(lean) <= self._tolerance
        return self._rules(lean if is_enough else moves)

    def _apportion(self) -> None:
        study = self._study
        for measure, error in self._errors.items():
            if error > self._tolerance:
                blame = study.blame(measure, self._before[measure])
                for source, share in blame.shares().items():
                    part = share * error**2 if error < math.inf else blame.errors[source] ** 2
                    self._parts[source] += part
        self._parts.update((site.source, math.inf) for site in study.sites if site.headroom < 1)
        for source, part in self._parts.items():
            if advice.takes_a_rule(source, study.sites):
                self._add(source, part)
                if source.is_quantized:
                    finer = spacing(BFLOAT16) / spacing(source.dtype)
                    self._add(source._replace(dtype=BFLOAT16), part * finer**2)

    def _add(self, source: Source, part: float) -> None:
        self._gains[_Move.of(source)] += part
        self._sources.setdefault(_Move.of(source), source)

    def _ranked(self) -> list[_Move]:
        """By the error that they remove for their cost: their FLOPs, and a little for a rule."""
        flops = collections.Counter[str]()
        for site in self._study.sites:
            flops[site.name] += site.flops
        rule = flops.total() / (4 * len(flops)) if flops.total() else 1
        return sorted(self._gains, key=lambda m: -self._gains[m] / (flops[m.module] + rule))

    def _fewest(self, ranked: list[_Move], error: float) -> tuple[list[_Move], float]:
        """Begins where the estimates say, and bisects on real runs to within a tenth."""
        too_few, enough, count = 0, None, self._estimate(ranked)
        while too_few < count:
            if (found := self._error_with(ranked[:count])) <= self._tolerance:
                enough, error = count, found
            else:
                too_few, error = count, found if enough is None else error
            if enough is None:
                count = min(2 * count, len(ranked))
            else:
                count = (too_few + enough) // 2 if enough - too_few > enough // 10 else 0
        if enough is None:
            raise ValueError(self._what_can(error))
        return ranked[:enough], error

    def _estimate(self, ranked: list[_Move]) -> int:
        left = sum(part for each, part in self._parts.items() if _Move.of(each) not in self._gains)
        for count in range(len(ranked), 0, -1):
            if (left := left + self._gains[ranked[count - 1]]) > self._tolerance**2:
                return count
        return min(1, len(ranked))

    def _without_the_least(self, moves: list[_Move], slack: float) -> list[_Move]:
        """Cheap modules rank high, though they may remove next to nothing."""
        kept = sorted(moves, key=lambda move: -self._gains[move])
        while len(kept) > 1 and (slack := slack - self._gains[kept[-1]]) > 0:
            kept.pop()
        return kept

    def _rules(self, moves: Sequence[_Move]) -> dict[str, str]:
        chosen = set(moves)
        in_order = (source for move, source in self._sources.items() if move in chosen)
        return suggest.moving(in_order, self._study.sites)

    def _error_with(self, moves: Sequence[_Move]) -> float:
        real = self._subject.converted(parse_rules(self._rules(moves), ()))
        return max(found.error or 0 for found in self._study.compare(real).values())

    def _what_can(self, error: float) -> str:
        sites = self._study.sites
        rest = [source for source in self._parts if not advice.takes_a_rule(source, sites)]
        rest.sort(key=lambda source: -self._parts[source])
        causes = (
            f"{advice.described([x])} is beyond rules. {advice.repair([x], sites)}" for x in rest
        )
        repairs = list(dict.fromkeys(causes))[:3] or [
            "That much comes from fp32's own rounding, or from state that is stored in half."
        ]
        left = "With every module in fp32 it is" if self._gains else "No rule applies, and it is"
        return (
            f"Rules cannot bring the error within {percent(self._tolerance)}. {left} "
            f"{percent(error)}. {' '.join(repairs)}"
        )
