"""Says how to give a source of rounding more precision, as `rules=` wherever a rule can.

A rule moves a module to fp32, or from fp8 to bf16. `rules_against_overflow` derives its rules from
the magnitudes measured at each site. `rules_for` searches for rules that meet a tolerance, and
checks them by running the call.

`rules_for` goes by the overall errors alone, and not by `parts`. The paths in both kinds of rules
start at the model that the function calls.
"""

import collections
import dataclasses
import fnmatch
import glob
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import jax.numpy as jnp

from mpjax._src.audit.blame import find_blame
from mpjax._src.audit.comparison import Baseline, Comparison
from mpjax._src.audit.non_finite import NonFinite, find_non_finite
from mpjax._src.audit.program import AuditedCall
from mpjax._src.audit.sites import Cause, Site, Source
from mpjax._src.policy import PRESETS, PolicyWithOptions, get_policy, spelling
from mpjax._src.rules import parse_rules
from mpjax._src.util.dtypes import BFLOAT16, HALF, spacing
from mpjax._src.util.text import percent

# The squared error that each source causes. Unlike the errors themselves, these add up.
SquaredErrors: TypeAlias = dict[Source, float]

# Once something overflows, a module with less headroom than this may overflow on another batch.
_WANTED_HEADROOM = 2.0
_CAST = "Find the cast, the layer's `dtype` or the policy's output dtype that causes this, and"


def describe(group: Sequence[Source]) -> str:
    """Names a group of similar sources, as the subject of a sentence."""
    first, others = group[0], len({source.name for source in group}) - 1
    actions = {Cause.MATMUL: "Rounding the matmul", Cause.STORAGE: "Storing the value"}
    what = actions.get(first.cause, f"Working in {first.dtype.name}")
    # Outside modules, the name also has the line in a library that the user's line leads to.
    place = first.name if first.name.startswith(first.line) else first.line
    modules = f"{first.name} and {others} like it" if others else first.name
    return f"{what} at {place}" + (f", in the module {modules}," if first.is_module else "")


def rounding_repair(group: Sequence[Source], sites: Sequence[Site]) -> str:
    """Returns a sentence on how to stop a group of similar sources from rounding."""
    first = group[0]
    if _obeys_rules(first, sites):
        return f"In the model's outermost with_policy, add the rules {_rules_moving(group, sites)}."
    if first.cause is Cause.MODEL:
        return f"{_CAST} make it float32."
    if first.is_quantized:
        return "Wrap it in mpjax.autocast with the policy 'mixed_bfloat16'."
    if first.cause is Cause.STORAGE:
        return "Wrap it in mpjax.full_precision, or add activations=off to the policy."
    return "Wrap it in mpjax.full_precision."


def overflow_repairs(sites: Sequence[Site]) -> Iterator[str]:
    """Yields a sentence of advice for each overflow that no rule can fix."""
    for site in (site for site in _at_risk(sites) if not site.obeys_rules):
        line = site.at.line
        if site.source.cause is Cause.MATMUL or site.is_half_as_stored:
            yield f"Wrap the matmul at {line} in mpjax.full_precision."
        elif site.source.cause is Cause.STORAGE:
            repair = "add activations=off to the policy, or use bfloat16."
            yield f"The value at {line} is too large for float16 under activations=half: {repair}"
        else:
            yield f"The value at {line} does not fit in {site.dtype}. {_CAST} make it float32."


def non_finite_repair(first: NonFinite) -> str:
    """Says where a NaN or inf arises, and what to try."""
    if first.in_float32:
        return f"{first} Check {'the batch and weights' if first.is_given else 'that operation'}."
    return f"{first} Try that operation and those that feed it under mpjax.full_precision."


def rules_against_overflow(sites: Sequence[Site]) -> dict[str, str]:
    return _rules_moving([site.source for site in _at_risk(sites) if site.obeys_rules], sites)


def _at_risk(sites: Sequence[Site]) -> list[Site]:
    """Returns the sites that overflow or nearly do, or `[]` if no site actually overflows."""
    close = [site for site in sites if site.dtype in HALF and site.headroom < _WANTED_HEADROOM]
    return close if any(site.headroom < 1 for site in close) else []


def _obeys_rules(source: Source, sites: Sequence[Site]) -> bool:
    """Whether a rule for its module would stop a source from rounding."""
    if source.cause is not Cause.MODEL:
        return source.is_module
    return any(x.at.name == source.name and x.is_half_as_stored and x.obeys_rules for x in sites)


def rules_for(call: AuditedCall, tolerance: float) -> dict[str, str]:
    """Finds few rules, with few FLOPs, that bring a call's errors within a tolerance."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not tolerance > 0:
        raise ValueError(
            f"The tolerance must be a positive number, not {tolerance!r}. It is a relative error: "
            "0.01 means 1%."
        )
    if call.is_abstract:
        raise ValueError("rules_for runs the model, so audit it with arrays in place of shapes.")
    baseline = Baseline(call)
    found, sites = baseline.compare(call.converted()), baseline.sites
    if found[0].error is None:
        raise ValueError(
            "The function returns no floating values, so it has no error. Audit one that "
            "returns logits or a loss."
        )
    if (error := max(each.error or 0 for each in found)) <= tolerance:
        return {}
    if (first := find_non_finite(found, call.marked)) and first.in_float32:
        raise ValueError(f"No rule can help with these arrays. {non_finite_repair(first)}")
    squared = _squared_errors(found, sites, tolerance)
    gains, rest = _gains_of_rules(squared, sites)

    def rules(chosen: Sequence[Source]) -> dict[str, str]:
        return _rules_moving([source for source in gains if source in chosen], sites)

    def error_with(chosen: Sequence[Source]) -> float:
        real = call.converted(parse_rules(rules(chosen), ()))
        return max(each.error or 0 for each in baseline.compare(real))

    ranked = _by_gain_for_cost(gains, sites)
    guess = len(_without_small_gains(ranked, gains, tolerance**2 - rest))
    count, error = _fewest(lambda n: error_with(ranked[:n]), tolerance, guess, len(ranked), error)
    if error > tolerance:
        raise ValueError(_why_rules_fail(squared, sites, tolerance, error))
    # Cheap modules rank high, though they may remove next to nothing.
    by_gain = sorted(ranked[:count], key=lambda source: -gains[source])
    lean = _without_small_gains(by_gain, gains, tolerance**2 - error**2)
    return rules(lean if len(lean) < count and error_with(lean) <= tolerance else by_gain)


def _squared_errors(found: list[Comparison], sites: list[Site], tolerance: float) -> SquaredErrors:
    """Returns the squared error that each source adds to the errors above `tolerance`.

    A source that overflows gets infinity.
    """
    squared: SquaredErrors = collections.defaultdict(float)
    for each in found:
        if (error := each.error or 0) > tolerance:
            blame = find_blame(each)
            for source, share in blame.shares().items():
                own = blame.errors[source]
                squared[source] += share * error**2 if error < math.inf else own**2
    return squared | {site.source: math.inf for site in sites if site.headroom < 1}


def _gains_of_rules(squared: SquaredErrors, sites: list[Site]) -> tuple[SquaredErrors, float]:
    """Returns the squared error that each possible rule removes, and what no rule removes.

    A rule is represented by the first source in its module. An fp8 module has two, since one rule
    can take it to bf16 and another to fp32.
    """
    firsts: dict[tuple[str, bool], Source] = {}
    gains: SquaredErrors = collections.defaultdict(float)

    def add(source: Source, gain: float) -> None:
        gains[firsts.setdefault((source.name, source.is_quantized), source)] += gain

    for source in (source for source in squared if _obeys_rules(source, sites)):
        add(source, squared[source])
        if source.is_quantized:
            finer = spacing(BFLOAT16) / spacing(source.dtype)
            add(source._replace(dtype=BFLOAT16), squared[source] * finer**2)
    return gains, sum(squared[x] for x in squared if (x.name, x.is_quantized) not in firsts)


def _by_gain_for_cost(gains: SquaredErrors, sites: list[Site]) -> list[Source]:
    """Ranks the rules by gain per cost. The cost is the module's FLOPs plus a fixed overhead."""
    flops = collections.Counter[str]()
    for site in sites:
        flops[site.at.name] += site.flops
    overhead = flops.total() / (4 * len(flops)) if flops.total() else 1
    return sorted(gains, key=lambda source: -gains[source] / (flops[source.name] + overhead))


def _without_small_gains(ranked: list[Source], gains: SquaredErrors, slack: float) -> list[Source]:
    """Drops rules from the end, but not the first, while their gains together are below `slack`."""
    kept = list(ranked)
    while len(kept) > 1 and (slack := slack - gains[kept[-1]]) > 0:
        kept.pop()
    return kept


def _fewest(
    error_with: Callable[[int], float], tolerance: float, count: int, most: int, error: float
) -> tuple[int, float]:
    """Returns the fewest rules that meet the tolerance, to within a tenth, and their error.

    If even `most` rules do not meet it, that count is returned with its error.

    Each trial runs the model, so the search starts from the estimate `count`, doubles it, and then
    bisects.
    """
    too_few = 0
    while too_few < count and (error := error_with(count)) > tolerance:
        too_few, count = count, min(2 * count, most)
    while count - too_few > max(count // 10, 1):
        if (found := error_with(middle := (too_few + count) // 2)) <= tolerance:
            count, error = middle, found
        else:
            too_few = middle
    return count, error


def _why_rules_fail(squared: SquaredErrors, sites: list[Site], wanted: float, error: float) -> str:
    """The message for a tolerance that is out of reach, with the three worst causes."""
    rest = sorted((x for x in squared if not _obeys_rules(x, sites)), key=lambda x: -squared[x])
    causes = (f"{describe([x])} needs a code change. {rounding_repair([x], sites)}" for x in rest)
    repairs = " ".join(list(dict.fromkeys(causes))[:3])
    otherwise = "That much comes from fp32's own rounding, or from half-precision state."
    left = "With every module in fp32" if len(rest) < len(squared) else "No rule applies, and"
    return (
        f"Rules cannot bring the error within {percent(wanted)}. {left} the error is "
        f"{percent(error)}. {repairs or otherwise}"
    )


def _rules_moving(sources: Iterable[Source], sites: Sequence[Site]) -> dict[str, str]:
    """Returns few rules that give these sources' modules more precision, and change no others."""
    as_stored = {site.at.name for site in sites if site.is_half_as_stored}
    # A module that needs fp32 gets it, though its quantised matmuls need only bf16.
    in_order = sorted(sources, key=lambda source: not source.is_quantized)
    moved = {x.name: _spelled(_finer_policy(x, x.name in as_stored)) for x in in_order}
    others = [x for x in sites if x.matmul and x.region.path and x.at.name not in moved]
    # A rule also applies to submodules, so it must not match an ancestor of the other modules.
    ruled = (x.at.name.split("/") for x in others if x.obeys_rules or x.reason is None)
    spared = {"/".join(names[: end + 1]) for names in ruled for end in range(len(names))}
    rules = {}
    for policy in dict.fromkeys(moved.values()):
        paths = [path for path in moved if moved[path] == policy]
        rules.update(dict.fromkeys(_covering(paths, (spared | set(moved)) - set(paths)), policy))
    for children in [pattern + "/*" for pattern in rules]:
        policies = {x.region.policy for x in others if fnmatch.fnmatchcase(x.at.name, children)}
        if len(policies) == 1 and (kept := policies.pop()).compute_dtype in HALF:
            rules[children] = _spelled(kept)
    return rules


def _finer_policy(source: Source, is_half_as_stored: bool) -> PolicyWithOptions:
    """Returns the more precise policy that a rule should give to a source's module.

    It keeps `params=keep`, unless the half parameters are the reason for the rounding.
    """
    if source.is_quantized:
        return dataclasses.replace(source.policy, format=None)
    dtype = None if source.policy.param_dtype is None and not is_half_as_stored else jnp.float32
    return PolicyWithOptions(dtype, jnp.float32, dtype)


def _spelled(policy: PolicyWithOptions) -> str:
    """A policy as a user would write it, starting with a preset if one fits."""
    text = spelling(policy)
    for preset in ("float32", *PRESETS):
        if text.startswith(start := spelling(get_policy(preset))):
            return preset + text.removeprefix(start)
    return text


def _covering(paths: list[str], spared: set[str]) -> Iterator[str]:
    """Greedily picks patterns that match all of `paths` and none of `spared`."""
    uncovered = paths
    while uncovered:
        patterns = (p for p in _patterns(uncovered[0], paths) if not _matching(p, spared))
        yield (best := max(patterns, key=lambda pattern: len(_matching(pattern, uncovered))))
        uncovered = [path for path in uncovered if not fnmatch.fnmatchcase(path, best)]


def _matching(pattern: str, paths: Iterable[str]) -> list[str]:
    return [path for path in paths if fnmatch.fnmatchcase(path, pattern)]


def _patterns(path: str, wanted: Sequence[str]) -> Iterator[str]:
    """Patterns that match `path`, and perhaps more of `wanted`. The plainest come first."""
    yield glob.escape(path)
    names = glob.escape(path).split("/")
    for start in reversed(range(1, len(names))):
        yield re.sub(r"\d+", "*", "/".join(["*", *names[start:]]))
    yield re.sub(r"\d+", "*", glob.escape(path))
    for digit in re.finditer(r"\d(?!\d)", path):
        before, after = path[: digit.start()], path[digit.end() :]
        siblings = "".join(d for d in "0123456789" if before + d + after in wanted)
        yield f"{glob.escape(before)}[{siblings}]{glob.escape(after)}"
    for end in reversed(range(1, len(names))):
        yield "/".join([*names[:end], "*"])
