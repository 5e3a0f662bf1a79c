"""Naming results, parameters and their parts as the user would.

Saying what to change, worst first.

Saying so when much of the work has stayed in fp32.

Weighing all that was found: one verdict, and the advice in order.
"""

import collections
import contextlib
import inspect
import math
import re
from collections.abc import Iterator, Sequence

import jax

from mpjax._src.audit import suggest
from mpjax._src.audit.blame import NOT_FINITE, Blame
from mpjax._src.audit.comparison import Comparison, Loop, Part
from mpjax._src.audit.non_finite import NonFinite
from mpjax._src.audit.program import Program, Subject, locate
from mpjax._src.audit.sites import Cause, Site, Source, half_share
from mpjax._src.audit.study import Measure, Study, errors_of
from mpjax._src.compat import jax_internals
from mpjax._src.frameworks import interface
from mpjax._src.ir.regions import Region
from mpjax._src.util.text import percent


def of(part: Part, subject: Subject, *, is_gradient: bool) -> str:
    index = ", ".join(":" if isinstance(n, slice) else str(n) for n in part.at)
    if is_gradient:
        weight = subject.marked.weights[part.place]
        name = f"the gradient of {_path(weight, subject) or _by_reader(weight, subject.marked)}"
        return f"slice [{index}] of {name}" if index else name
    path = subject.marked.paths[part.place]
    name = f"the result {path}" if path else "the result"
    return f"row [{index}] of {name}" if index else name


def _path(weight: jax.Array, subject: Subject) -> str | None:
    for label, argument in subject.arguments():
        for variable in interface.variables(argument):
            if variable.value is weight:
                path = [*map(str, variable.path)]
                # A place in a list is no name by itself.
                is_unnamed = label and (not path or path[0].isdigit())
                return "/".join([label, *path] if is_unnamed else path)
    # A closure may hold anything, and not all of it can be flattened.
    for function in filter(inspect.isfunction, (x for _, x in subject.arguments())):
        with contextlib.suppress(TypeError, ValueError):
            seen = inspect.getclosurevars(inspect.unwrap(function))
            for variable in interface.variables({**seen.globals, **seen.nonlocals}):
                if variable.value is weight:
                    return "/".join(map(str, variable.path))
    return None


def _by_reader(weight: jax.Array, program: Program) -> str:
    """For one that no path leads to."""
    body, consts = jax_internals.body_of(program.jaxpr), jax_internals.consts_of(program.jaxpr)
    own = {id(var) for var, const in zip(body.constvars, consts, strict=True) if const is weight}
    readers = (eqn for eqn in body.eqns if not own.isdisjoint(map(id, eqn.invars)))
    places = (f" that {locate(eqn, Region().at(eqn)).name} reads" for eqn in readers)
    return f"the array of shape {weight.shape}{next(places, '')}"


_FEW = 8  # kinds of place, where like layers count once
_CAST = "Whether a cast, the model's `dtype` or the policy's output dtype asks for that dtype,"


def on_part(part: Part, name: str) -> str:
    if part.over_typical is not None:
        fault = f"is near zero in fp32, and off by {percent(part.over_typical)} of a typical one"
    elif part.is_flushed:
        fault = "is zero, and in fp32 it is not"
    else:
        fault = f"is off by {percent(part.error)}"
    return f"{name[0].upper()}{name[1:]} {fault}."


def how_to_narrow_down(sites: Sequence[Site]) -> str:
    """Where no culprit is known."""
    policies = {site.region.policy for site in sites if site.region.is_half}
    rewrites = {
        "attention=fused": any(policy.fused_attention for policy in policies),
        "loss=fused": any(policy.fused_loss for policy in policies),
        "gradients=scaled": any(policy.scaled_gradients for policy in policies),
    }
    if options := [option for option, is_on in rewrites.items() if is_on]:
        trial = f"{' and '.join(options)} left out"
    elif all(policy.minimal_passes for policy in policies):
        trial = "parts of it under mpjax.full_precision"
    else:
        trial = "passes=minimal"
    return f"To narrow it down, audit it with {trial}."


def on_culprits(blame: Blame, what: str, sites: Sequence[Site]) -> list[str]:
    """Nothing, unless a few places cause most of the error."""
    kinds: dict[tuple[str, str, Cause], list[Source]] = {}
    for source in blame.culprits:
        family = re.sub(r"\d+", "", source.name) if source.is_module else ""
        kinds.setdefault((family, source.line, source.cause), []).append(source)
    shares = blame.shares()
    if len(kinds) > _FEW or sum(shares[source] for source in blame.culprits) < 0.5:
        return []
    texts = []
    for group in kinds.values():
        error = math.hypot(*(blame.errors[source] for source in group))
        is_finite = error < NOT_FINITE
        effect = f"puts {what} off by {percent(error)}" if is_finite else "leads to a NaN or inf"
        texts.append((-error, f"{described(group)} {effect}. {repair(group, sites)}"))
    return [text for _, text in sorted(texts)]


def described(group: Sequence[Source]) -> str:
    first, others = group[0], len({source.name for source in group}) - 1
    what = {
        Cause.MATMUL: "Rounding the matmul",
        Cause.STORAGE: "Storing the value",
        Cause.MODEL: f"Working in {first.dtype.name}",
    }[first.cause]
    modules = f"{first.name} and {others} like it" if others else first.name
    # Outside modules, the name also has the line in a library that the user's line leads to.
    place = first.name if first.name.startswith(first.line) else first.line
    return (
        f"{what} at {place}, in the module {modules}," if first.is_module else f"{what} at {place}"
    )


def repair(group: Sequence[Source], sites: Sequence[Site]) -> str:
    first = group[0]
    if takes_a_rule(first, sites):
        return f"Give the whole model's with_policy the rules {suggest.moving(group, sites)}."
    if first.cause is Cause.MODEL:
        return f"{_CAST} make it float32."
    if first.is_quantized:
        return "Wrap it in mpjax.autocast with the policy 'mixed_bfloat16'."
    if first.cause is Cause.STORAGE:
        return "Wrap it in mpjax.full_precision, or leave out activations=half."
    return "Wrap it in mpjax.full_precision."


def takes_a_rule(source: Source, sites: Sequence[Site]) -> bool:
    if source.cause is Cause.MODEL:
        return any(s.name == source.name and s.is_half_as_stored and s.takes_a_rule for s in sites)
    return source.is_module


def on_overflows(sites: Sequence[Site]) -> Iterator[str]:
    """What to do where no suggested rule helps."""
    for site in suggest.at_risk(sites):
        if site.takes_a_rule:
            continue
        if site.source.cause is Cause.MATMUL or site.is_half_as_stored:
            yield f"Wrap the matmul at {site.line} in mpjax.full_precision."
        elif site.source.cause is Cause.STORAGE:
            yield (
                f"activations=half stores the value at {site.line} in float16: leave the option "
                "out, or use bfloat16."
            )
        else:
            yield (
                f"The value at {site.line} does not fit in {site.dtype.name}. {_CAST} make that "
                "float32."
            )


def on_non_finite(first: NonFinite) -> str:
    if first.in_float32:
        return f"{first} Check {'the batch and the weights' if first.is_given else 'that step'}."
    return f"{first} Try that step, and those that feed it, under mpjax.full_precision."


def on_loop(loop: Loop) -> str:
    turns = f"had not ended after {loop.turns:,}" if loop.was_stopped else f"takes {loop.turns:,}"
    return (
        f"The loop at {loop.line} {turns} turns, and takes {loop.turns_in_float32:,} in fp32. "
        "Loosen its tolerance if it has one, or wrap the loop in mpjax.full_precision."
    )


_LOW_SHARE = 0.5
_NOTABLE = 0.1  # of the FLOPs


def shortfall(sites: Sequence[Site]) -> str | None:
    share = half_share(sites)
    if share >= _LOW_SHARE or not any(site.flops for site in sites):
        return None
    return f"Only {percent(share)} of its matmul FLOPs run in half precision."


def why_none(sites: Sequence[Site]) -> str:
    if not sites:
        return "It runs no matmul for a policy to convert."
    has_policy = any(site.region.origin is not None for site in sites)
    return "The table says why." if has_policy else "Give the model a half policy first."


def advice(sites: Sequence[Site]) -> list[str]:
    """On kernels, and if the share is low, on all else that no rule has put in fp32."""
    total, is_low = sum(site.flops for site in sites), shortfall(sites) is not None
    kernels, others = (collections.Counter[tuple[str, str | None]]() for _ in range(2))
    has_policy = any(site.region.is_half for site in sites)
    for site in sites:
        if site.is_narrow or not site.flops:
            continue
        if site.is_given_float32 and site.region.is_half:
            kernels[site.line, site.region.compute.name] += site.flops
        elif is_low and has_policy and (site.region.is_half or site.region.origin is None):
            others[site.line, site.reason] += site.flops
    texts = [
        f"The kernel at {line} gets fp32 operands, so {percent(flops / total)} of the matmul FLOPs "
        f"stay in fp32: a policy does not enter a kernel. Cast its operands to {dtype} just before "
        "the call, or keep the cast that the model had there."
        for (line, dtype), flops in kernels.most_common()
        if is_low or flops >= _NOTABLE * total
    ]
    return texts + [
        f"{percent(flops / total)} of the matmul FLOPs, at {line}, are not in half: {reason}."
        for rank, ((line, reason), flops) in enumerate(others.most_common())
        if flops >= _NOTABLE * total or not (rank or texts)
    ]


_NO_POLICY = "Nothing runs in half precision, so there is no conversion to judge."
_FLIPS = "rounding flips comparisons or choices: with those held as in fp32, the error is ordinary."


class Diagnosis:
    def __init__(self, subject: Subject, study: Study, found: dict[Measure, Comparison]) -> None:
        self._subject, self._study, self._found = subject, study, found
        self.blamed, self.first_non_finite = study.worst(found), study.first_non_finite(found)
        self.blame = study.blame(self.blamed, found[self.blamed])
        # The run for the gradients has the loops of both directions.
        self.loops = found.get("gradient", found["output"]).loops
        self._culprits = on_culprits(self.blame, f"the {self.blamed}s", study.sites)
        self._judgements = {measure: study.judge(measure, each) for measure, each in found.items()}
        self._parts = self._on_parts()

    def advice(self) -> list[str]:
        study, first = self._study, self.first_non_finite
        is_unexplained = first and (first.in_float32 or not (study.overflows or self._culprits))
        lines = [
            *([on_non_finite(first)] if first and is_unexplained else []),
            *on_overflows(study.sites),
            *self._faults(),
            *advice(study.sites),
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
        left_out = advice(study.sites)
        rounds = any(reference.sources for reference in study.references.values())
        if not (rounds or half_share(study.sites)):
            return f"{_NO_POLICY} {left_out[0] if left_out else why_none(study.sites)}"
        errors = errors_of(self._found)
        off = " and ".join(f"its {each}s by {percent(error)}" for each, error in errors.items())
        facts = [f"It differs from fp32: {off}."] if off else []
        if study.why_no_gradients:
            facts.append(f"(The backward pass was not measured: {study.why_no_gradients})")
        is_sound, remarks = self._on_errors(errors)
        if low := shortfall(study.sites):
            # The verdict ends with a line of advice, which the report then does not repeat.
            remarks = [*remarks, low] if is_sound else [low, *remarks]
        if is_sound and (low or left_out):
            is_sound, remarks = False, [*remarks, *left_out[:1]]
        if is_sound and not errors:
            return " ".join(remarks)
        opening = "This conversion looks sound." if is_sound else "Check this conversion."
        return " ".join([opening, *facts, *remarks])

    def _faults(self) -> list[str]:
        loops = (on_loop(loop) for loop in self.loops if loop.is_far_longer)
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
        trial = how_to_narrow_down(sites)
        if part.over_typical is not None:  # it has no size for a search to measure errors by
            return [trial]
        blame = self._study.blame_for(measure, self._found[measure], part)
        causes = on_culprits(blame, "it", sites)
        return causes or ["No few places were found to cause that.", trial]

    def _described(self, measure: Measure, part: Part) -> str:
        name = of(part, self._subject, is_gradient=measure == "gradient")
        return on_part(part, name)
