"""Weighs all that the runs found into one verdict, and a list of advice with the worst first."""

import collections
import math
import re
from collections.abc import Sequence

from mpjax._src.audit import repairs
from mpjax._src.audit.blame import NOT_FINITE, Blame, find_blame
from mpjax._src.audit.comparison import INTEGER, Baseline, Loop
from mpjax._src.audit.non_finite import READS_HALF, find_non_finite, reads_half
from mpjax._src.audit.parts import Part, find_wrong_parts, flips_explain
from mpjax._src.audit.program import AuditedCall, Program
from mpjax._src.audit.sites import Site, flop_share, locate
from mpjax._src.ir import regions, tables
from mpjax._src.policy import is_set
from mpjax._src.util.text import percent

# With more groups of similar culprits than this, the error is everywhere and none is named.
_MAX_CULPRITS = 8
_LOW_SHARE = 0.5  # a smaller share of the matmul FLOPs in half gets a remark
_NOTABLE_SHARE = 0.1  # the share of the matmul FLOPs that makes one line worth naming
SOUND = "This conversion looks sound."
_NO_POLICY = "Nothing runs in half precision, so there is no conversion to judge."
_FLIPS = "rounding changes discrete choices (a ReLU's sign, a top-k). The rest is ordinary."


class Diagnosis:
    """Runs the converted program against its baseline, and explains the differences.

    Attributes:
      comparisons: the `Comparison` of the outputs, then one of the gradients if there is a loss.
      blamed: the comparison whose error `blame` divides up.
    """

    def __init__(self, baseline: Baseline, real: Program) -> None:
        self._baseline, self._call, self._sites = baseline, baseline.call, baseline.sites
        self.comparisons = found = baseline.compare(real)
        self.first_non_finite = find_non_finite(found, self._call.marked)
        # The gradients are blamed, unless the outputs are further beyond their limit.
        excess = [(each.error or 0) / each.reference.limits.smooth for each in found]
        self.blamed = found[0] if excess[0] > max(excess[-1], 1) else found[-1]
        self.blame = find_blame(self.blamed)
        self._culprits = _culprit_advice(self.blame, f"the {self.blamed.measure}s", self._sites)
        self._parts = [part for each in found for part in find_wrong_parts(each)]
        # Loops come first, because a loop that was stopped explains the other errors. The
        # gradients' run has the loops of both the forward and the backward pass.
        loops = [_loop_advice(loop) for loop in found[-1].loops if loop.is_far_longer]
        self._tables = table_advice(self._call)
        self._faults = [*self._tables, *loops, *self._culprits, *self._part_advice()]

    def advice(self) -> list[str]:
        lines = [*repairs.overflow_repairs(self._sites), *self._faults, *flop_advice(self._sites)]
        first, has_cause = self.first_non_finite, self._baseline.overflows or self._culprits
        if first and (first.in_float32 or not has_cause):
            lines.insert(0, repairs.non_finite_repair(first))
        return list(dict.fromkeys(lines))

    def verdict(self) -> str:
        baseline, sites, first = self._baseline, self._sites, self.first_non_finite
        if first and (first.in_float32 or not baseline.overflows):
            return " ".join([f"Do not trust this run. {first}", *self._culprits[:1], *self._tables])
        if baseline.overflows:
            has_rules = repairs.rules_against_overflow(sites)
            fix = "Use the rules below" if has_rules else "See the advice"
            return f"Do not trust this conversion: values overflow. {fix}, or use bfloat16."
        left_out, low = flop_advice(sites), low_share_remark(sites)
        unmeasured = [READS_HALF] if reads_half(self._call.marked) else []
        if not (flop_share(sites) or self._tables or any(x.sources for x in baseline.references)):
            why = left_out[0] if left_out else _why_nothing_is_half(sites)
            return " ".join([_NO_POLICY, *unmeasured, why])
        errors = [(x.measure, x.error) for x in self.comparisons if x.error is not None]
        off = " and ".join(f"{percent(error)} in the {measure}s" for measure, error in errors)
        facts = [f"Its overall error against fp32 is {off}.", *unmeasured] if off else []
        if baseline.why_no_gradients:
            facts.append(f"(The backward pass was not measured: {baseline.why_no_gradients})")
        # The verdict may end with a line of advice, which the report then does not repeat.
        is_harmless, remarks = self._judge_errors()
        if not is_harmless:
            return " ".join(["Check this conversion.", *facts, *low, *remarks])
        if low or left_out:
            return " ".join(["Check this conversion.", *facts, *remarks, *low, *left_out[:1]])
        return " ".join([SOUND, *facts, *remarks] if errors else remarks)

    def _judge_errors(self) -> tuple[bool, list[str]]:
        """Returns whether the errors are harmless, and sentences that explain them."""
        outputs, found = self.comparisons[0], self.comparisons
        if self._faults:
            return False, self._faults[:1]
        if outputs.error is None:
            shares = (percent(x.changed_share) for x in outputs.choices if x.operation == INTEGER)
            which = next((f"{x} of its integers differ from fp32's" for x in shares), "no arrays")
            remark = f"The function returns no floats ({which}). Audit one that returns logits."
            return True, [remark]
        beyond = [each for each in found if (each.error or 0) > each.reference.limits.rough]
        if beyond and not (beyond[0].measure == "gradient" and flips_explain(beyond[0])):
            return False, [
                "That is more than usual, and it could not be traced to particular lines. "
                "report.rules_for(tolerance) looks for the modules that need more precision."
            ]
        remarks = [f"That is because {_FLIPS}" if beyond else "That is ordinary rounding."]
        for each in found:
            flipped = [x for x in self._parts if x.is_from_flips and x.comparison is each]
            remarks += [f"{_describe(x, self._call)}, because {_FLIPS}" for x in flipped[:1]]
        return True, remarks

    def _part_advice(self) -> list[str]:
        """A line for each array with a wrong part. The worst gets a search for its cause."""
        wrong = sorted((x for x in self._parts if not x.is_from_flips), key=lambda x: -x.severity)
        lines = [f"{_describe(part, self._call)}." for part in wrong]
        if wrong and not (self._culprits or self._baseline.overflows):
            causes = [how_to_narrow_down(self._sites)]
            if wrong[0].over_typical is None:  # a part that is only noise has no relative error
                blame = find_blame(wrong[0].comparison, wrong[0])
                none = "That could not be traced to particular lines."
                causes = _culprit_advice(blame, "it", self._sites) or [none, *causes]
            lines[0] = " ".join([lines[0], *causes])
        return lines


def table_advice(call: AuditedCall) -> list[str]:
    """Names the fixed tables that are stored in half. No run shows those, as both read the same."""
    return tables.warnings_for(call.marked.jaxpr, locate=lambda e: locate(e, regions.Region()).line)


def _describe(part: Part, call: AuditedCall) -> str:
    """Says which part it is and how wrong, as a sentence without its full stop."""
    if part.comparison.measure == "gradient":
        unit, name = "Slice", f"gradient of {call.weight_name(call.marked.weights[part.array])}"
    else:
        unit, name = "Row", f"result {call.marked.paths[part.array]}".strip()
    index = ", ".join(":" if isinstance(n, slice) else str(n) for n in part.at)
    name = f"{unit} [{index}] of the {name}" if index else f"The {name}"
    if (share := part.over_typical) is not None:
        return f"{name} is near zero in fp32, but its error is {percent(share)} of the typical size"
    if part.is_zero:
        return f"{name} is zero, but is not zero in fp32"
    return f"{name} is off by {percent(part.error)}"


def _culprit_advice(blame: Blame, what: str, sites: Sequence[Site]) -> list[str]:
    """Returns a line for each group of similar culprits, if a few groups cause most of the error.

    `what` names the affected values in those lines.
    """
    groups, shares, lines = collections.defaultdict(list), blame.shares(), []
    for source in blame.culprits:
        family = re.sub(r"\d+", "", source.name) if source.is_module else ""
        groups[family, source.line, source.cause].append(source)
    if len(groups) > _MAX_CULPRITS or sum(shares[source] for source in blame.culprits) < 0.5:
        return []
    for group in groups.values():
        error = math.hypot(*(blame.errors[source] for source in group))
        is_finite, repair = error < NOT_FINITE, repairs.rounding_repair(group, sites)
        effect = f"changes {what} by {percent(error)}" if is_finite else "leads to a NaN or inf"
        lines.append((-error, f"{repairs.describe(group)} {effect}. {repair}"))
    return [line for _, line in sorted(lines)]


def how_to_narrow_down(sites: Sequence[Site]) -> str:
    """Suggests the next audit to try, for an error whose cause was not found."""
    policies = {site.region.policy for site in sites if site.region.is_half}
    rewrites = "attention=fused", "loss=fused", "gradients=scaled"
    if options := [x for x in rewrites if any(is_set(policy, x) for policy in policies)]:
        trial = f"{' and '.join(options)} left out"
    elif all(policy.minimal_passes for policy in policies):
        trial = "some of its layers under mpjax.full_precision"
    else:
        trial = "passes=minimal"
    return f"To narrow it down, audit it with {trial}."


def _loop_advice(loop: Loop) -> str:
    verb = "had not ended after" if loop.was_stopped else "takes"
    return (
        f"The loop at {loop.line} {verb} {loop.turns:,} iterations, and takes "
        f"{loop.turns_in_float32:,} in fp32. Loosen its tolerance if it has one, or wrap the loop "
        "in mpjax.full_precision."
    )


def low_share_remark(sites: Sequence[Site]) -> list[str]:
    """One sentence if most matmul FLOPs stay in fp32, and otherwise none."""
    is_low = (share := flop_share(sites)) < _LOW_SHARE and any(site.flops for site in sites)
    return [f"Only {percent(share)} of its matmul FLOPs run in half precision."] if is_low else []


def _why_nothing_is_half(sites: Sequence[Site]) -> str:
    if not sites:
        return "It runs no matmul for a policy to convert."
    has_policy = any(site.region.origin is not None for site in sites)
    return "The table says why." if has_policy else "Give the model a bf16 or fp16 policy first."


def flop_advice(sites: Sequence[Site]) -> list[str]:
    """Returns advice on the matmul FLOPs that stay in fp32.

    It names the kernels that get fp32 operands. If few FLOPs are in half, it also names the other
    large matmuls, except those that the user put under an fp32 policy.
    """
    total, is_low = sum(site.flops for site in sites), bool(low_share_remark(sites))
    kernels, others = (collections.Counter[tuple[str, str | None]]() for _ in range(2))
    has_policy = any(site.region.is_half for site in sites)
    for site in (site for site in sites if site.flops and not site.is_narrow):
        if site.is_given_float32 and site.region.is_half:
            kernels[site.at.line, site.region.compute.name] += site.flops
        elif is_low and has_policy and (site.region.is_half or site.region.origin is None):
            others[site.at.line, site.reason] += site.flops
    lines = [
        f"The kernel at {line} gets fp32 operands, so {percent(flops / total)} of the matmul FLOPs "
        "stay in fp32: a policy cannot change the inside of a kernel. Cast its operands to "
        f"{dtype} just before the call."
        for (line, dtype), flops in kernels.most_common()
        if is_low or flops >= _NOTABLE_SHARE * total
    ]
    for (line, reason), flops in others.most_common():
        if flops >= _NOTABLE_SHARE * total or not lines:
            share = percent(flops / total)
            lines.append(f"{share} of the matmul FLOPs, at {line}, are not converted: {reason}.")
    return lines
