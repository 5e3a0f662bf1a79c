"""Weighing all that was found: one verdict, and the advice in order."""

from mpjax._audit import advice, coverage, findings, names, suggest
from mpjax._audit.comparison import Comparison
from mpjax._audit.parts import Part
from mpjax._audit.program import Subject
from mpjax._audit.study import Measure, Study, errors_of
from mpjax._text import percent

_NO_POLICY = "Nothing runs in half precision, so there is no conversion to judge."
_FLIPS = "rounding flips comparisons or choices: with those held as in fp32, the error is ordinary."


class Diagnosis:
    def __init__(self, subject: Subject, study: Study, found: dict[Measure, Comparison]) -> None:
        self._subject, self._study, self._found = subject, study, found
        self.blamed, self.first_non_finite = study.worst(found), study.first_non_finite(found)
        self.blame = study.blame(self.blamed, found[self.blamed])
        # The run for the gradients has the loops of both directions.
        self.loops = found.get("gradient", found["output"]).loops
        self._culprits = advice.on_culprits(self.blame, f"the {self.blamed}s", study.sites)
        self._judgements = {measure: study.judge(measure, each) for measure, each in found.items()}
        self._parts = self._on_parts()

    def advice(self) -> list[str]:
        study, first = self._study, self.first_non_finite
        is_unexplained = first and (first.in_float32 or not (study.overflows or self._culprits))
        lines = [
            *([advice.on_non_finite(first)] if first and is_unexplained else []),
            *advice.on_overflows(study.sites),
            *self._faults(),
            *coverage.advice(study.sites),
        ]
        return list(dict.fromkeys(lines))

    def verdict(self) -> str:
        study, first = self._study, self.first_non_finite
        if first and (first.in_float32 or not study.overflows):
            return " ".join([f"Do not trust this run. {first}", *self._culprits[:1]])
        if study.overflows:
            cure = (
                "Use the rules below" if suggest.against_overflow(study.sites) else "See the advice"
            )
            return f"Do not trust this conversion: values overflow. {cure}, or use bfloat16."
        left_out = coverage.advice(study.sites)
        rounds = any(reference.sources for reference in study.references.values())
        if not (rounds or findings.half_share(study.sites)):
            return f"{_NO_POLICY} {left_out[0] if left_out else coverage.why_none(study.sites)}"
        errors = errors_of(self._found)
        off = " and ".join(f"its {each}s by {percent(error)}" for each, error in errors.items())
        facts = [f"It differs from fp32: {off}."] if off else []
        if study.why_no_gradients:
            facts.append(f"(The backward pass was not measured: {study.why_no_gradients})")
        is_sound, remarks = self._on_errors(errors)
        if low := coverage.shortfall(study.sites):
            # The verdict ends with a line of advice, which the report then does not repeat.
            remarks = [*remarks, low] if is_sound else [low, *remarks]
        if is_sound and (low or left_out):
            is_sound, remarks = False, [*remarks, *left_out[:1]]
        if is_sound and not errors:
            return " ".join(remarks)
        opening = "This conversion looks sound." if is_sound else "Check this conversion."
        return " ".join([opening, *facts, *remarks])

    def _faults(self) -> list[str]:
        loops = (advice.on_loop(loop) for loop in self.loops if loop.is_far_longer)
        return [*loops, *self._culprits, *self._parts]  # a loop that was stopped explains the rest

    def _on_errors(self, errors: dict[Measure, float]) -> tuple[bool, list[str]]:
        """Whether they are harmless, and what is known of them."""
        study, found = self._study, self._found
        if faults := self._faults():
            return False, faults[:1]
        if not errors:
            changed = [each.changed_share for each in found["output"].choices if each.is_of_results]
            which = "no arrays"
            if changed:
                which = f"{percent(changed[0])} of its integers differ from fp32's"
            return True, [
                f"The function returns no floating values to judge: {which}. Audit its logits."
            ]
        beyond = [each for each, error in errors.items() if error > study.limits(each).rough]
        remarks = [f"That is because {_FLIPS}" if beyond else "That is ordinary rounding."]
        if beyond and not (
            beyond == ["gradient"]
            and self._judgements["gradient"].is_from_flips(study.limits("gradient").rough)
        ):
            return False, [
                "That is more than usual, and no few places were found to cause it. "
                "report.rules_for(tolerance) looks for the modules that need more precision."
            ]
        for measure, judgement in self._judgements.items():
            for part in judgement.tipped[:1]:
                remarks.append(f"{self._described(measure, part)[:-1]}, because {_FLIPS}")
        return True, remarks

    def _on_parts(self) -> list[str]:
        """A line for each array that is wrong. The worst gets a search for its cause."""
        wrong = [(each, part) for each, found in self._judgements.items() for part in found.wrong]
        wrong.sort(key=lambda pair: -pair[1].size_of_error)
        texts = [self._described(*pair) for pair in wrong]
        if wrong and not (self._culprits or self._study.overflows):
            texts[0] = " ".join([texts[0], *self._causes(*wrong[0])])
        return texts

    def _causes(self, measure: Measure, part: Part) -> list[str]:
        sites = self._study.sites
        trial = advice.how_to_narrow_down(sites)
        if part.over_typical is not None:  # it has no size for a search to measure errors by
            return [trial]
        blame = self._study.blame_for(measure, self._found[measure], part)
        causes = advice.on_culprits(blame, "it", sites)
        return causes or ["No few places were found to cause that.", trial]

    def _described(self, measure: Measure, part: Part) -> str:
        name = names.of(part, self._subject, is_gradient=measure == "gradient")
        return advice.on_part(part, name)
